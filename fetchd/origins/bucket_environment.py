"""Where a bucket's service is and which keys sign for it, as far as this machine says outright.

Nothing here opens a socket. Given no keys, obstore would go on to ask the cloud's metadata address,
so `has_keys` is true only where it is sure to stop before that.
"""

import configparser
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from fetchd.errors import UsageError
from fetchd.origins import urls

AWS_ENDPOINT = "https://s3.{region}.amazonaws.com"
GOOGLE_ENDPOINT = "https://storage.googleapis.com"

# Roles that a container platform hands out. obstore needs every variable of one group.
_AWS_ROLES = (
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
)
_AWS_KEYS = ("access_key_id", "secret_access_key", "session_token")
_AWS_LOGINS = ("role_arn", "sso_session", "sso_start_url", "login_session", "credential_process")


@dataclass(frozen=True)
class Environment:
    advice: str  # How to supply keys.
    endpoint: str | None = None  # Set only if it is not the cloud's own.
    region: str = "us-east-1"
    is_virtual_hosted: bool = False  # `endpoint` names the bucket already.
    has_keys: bool = False
    has_role: bool = False  # The keys are a container's, and have to be fetched.
    may_ask_instance: bool = False
    config: dict[str, Any] = field(default_factory=dict, repr=False)  # For obstore.


def aws_environment() -> Environment:
    profile = _aws_profile()
    custom = _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    endpoint = _endpoint(custom or profile.get("endpoint_url"), "AWS_ENDPOINT_URL")
    region = _variable("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region") or "us-east-1"
    if not is_region(region):
        raise UsageError(f"{region!r} is not the name of a region. Check AWS_REGION.")
    keys = _aws_keys(profile)
    has_keys = keys is not None and not _is_on("AWS_SKIP_SIGNATURE")
    needs_login = any(name in profile for name in _AWS_LOGINS)
    if needs_login:
        advice = (
            'For this AWS profile, run: eval "$(aws configure export-credentials --format env)"'
        )
    else:
        advice = (
            "If it is private, set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
        )
    config: dict[str, Any] = {**(keys or {}), "disable_bulk_delete": True}
    if metadata := _variable("AWS_EC2_METADATA_SERVICE_ENDPOINT"):
        config["metadata_endpoint"] = metadata.rstrip("/")
    is_barred = _is_on("AWS_EC2_METADATA_DISABLED") or _is_on("AWS_SKIP_SIGNATURE")
    return Environment(
        advice,
        endpoint,
        region,
        is_virtual_hosted=bool(endpoint) and _is_on("AWS_VIRTUAL_HOSTED_STYLE_REQUEST"),
        has_keys=has_keys,
        has_role=has_keys and not keys,
        may_ask_instance=not (has_keys or endpoint or needs_login or is_barred),
        config=config,
    )


def google_environment() -> Environment:
    """Only a service account can sign a URL. A person's own login cannot."""
    account = _google_account()
    custom = _variable("GOOGLE_BASE_URL", "STORAGE_EMULATOR_HOST") or account.get("gcs_base_url")
    endpoint = _endpoint(custom, "GOOGLE_BASE_URL")
    can_sign = bool(account.get("private_key")) and not account.get("disable_oauth")
    has_keys = can_sign and not _is_on("GOOGLE_SKIP_SIGNATURE")
    is_barred = _is_on("NO_GCE_CHECK") or _is_on("GOOGLE_SKIP_SIGNATURE")
    return Environment(
        "If it is private, set GOOGLE_APPLICATION_CREDENTIALS to a service account's key file, "
        'or pass --header "Authorization: Bearer $(gcloud auth print-access-token)".',
        endpoint,
        has_keys=has_keys,
        may_ask_instance=not (account or endpoint or is_barred),
    )


def is_region(text: str) -> bool:
    """A region becomes part of a host's name."""
    return re.fullmatch(r"[\w-]{1,64}", text, re.ASCII) is not None


def _variable(*names: str) -> str | None:
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)


def _is_on(name: str) -> bool:
    return (_variable(name) or "").lower() in ("1", "true", "yes", "y", "on")


def _endpoint(text: str | None, variable: str) -> str | None:
    try:
        return urls.normalise(str(text)).partition("?")[0].rstrip("/") if text else None
    except ValueError:
        message = f"The bucket's endpoint must be an http:// or https:// URL. Check {variable}."
        raise UsageError(message) from None


def _aws_keys(profile: dict[str, str]) -> dict[str, str] | None:
    """In the order of AWS's own tools. For a role there are none to pass: obstore gets them."""
    given = {name: value for name in _AWS_KEYS if (value := _variable(f"AWS_{name.upper()}"))}
    stored = {name: value for name in _AWS_KEYS if (value := profile.get(f"aws_{name}"))}
    for keys in (given, stored):
        if "access_key_id" in keys and "secret_access_key" in keys:
            return keys
        if "access_key_id" in keys or "secret_access_key" in keys:
            raise UsageError("Set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or neither.")
    return {} if any(all(map(_variable, role)) for role in _AWS_ROLES) else None


def _aws_profile() -> dict[str, str]:
    name = _variable("AWS_PROFILE", "AWS_DEFAULT_PROFILE") or "default"
    config = _sections(_variable("AWS_CONFIG_FILE") or "~/.aws/config")
    credentials = _sections(_variable("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials")
    found = [config.get(name), config.get(f"profile {name}"), credentials.get(name)]
    if name != "default" and found == [None] * 3:
        raise UsageError(f"AWS_PROFILE is {name!r}, and ~/.aws has no such profile.")
    return {key: value for section in found for key, value in (section or {}).items()}


def _sections(path: str) -> dict[str, dict[str, str]]:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        parser.read(os.path.expanduser(path), encoding="utf-8-sig")
    except (configparser.Error, UnicodeError):  # Its text would quote a line, which may be a key.
        raise UsageError(f"{path} is not a valid INI file.") from None
    return {" ".join(name.split()): dict(parser[name]) for name in parser.sections()}


def _google_account() -> dict[str, Any]:
    text = _variable("GOOGLE_SERVICE_ACCOUNT_KEY")
    named = _variable(
        "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH", "GOOGLE_APPLICATION_CREDENTIALS"
    )
    path = Path(
        named or os.path.expanduser("~/.config/gcloud/application_default_credentials.json")
    )
    if not (text or named or os.path.exists(path)):
        return {}
    try:
        return msgspec.json.decode(text or path.read_bytes(), type=dict[str, Any])
    except (OSError, msgspec.DecodeError):
        place = "GOOGLE_SERVICE_ACCOUNT_KEY" if text else path
        raise UsageError(f"Cannot read Google credentials, as JSON, from {place}.") from None
