"""One bucket: its address, and the URLs that obstore signs for its objects."""

import asyncio
import re
import time
from datetime import timedelta
from typing import Any
from urllib.parse import quote

from fetchd import forks
from fetchd.config import Settings
from fetchd.errors import AuthError, UsageError
from fetchd.model.tasks import detached
from fetchd.origins import bucket_environment

try:
    import obstore
    from obstore.exceptions import BaseError
    from obstore.store import GCSStore, S3Store
except ModuleNotFoundError:
    raise UsageError(
        's3:// and gs:// need the cloud extra: run `pip install ".[cloud]"` in fetchd\'s clone, '
        "or `pip install obstore`."
    ) from None

Store = S3Store | GCSStore

REUSE_SECONDS = 60  # Well inside the five minutes by which obstore renews temporary keys early.
_SIGNED_FOR = timedelta(hours=1)  # Leaves room for a clock that is wrong.
_MAX_KEPT_URLS = 256
_ROLE_SECONDS = 10
_INSTANCE_SECONDS = 1  # Outside a cloud nothing answers, and a refusal should still come quickly.


async def _sign_remotely(signer: Store, key: str) -> str:
    async with asyncio.timeout(_ROLE_SECONDS):
        return await detached(lambda: obstore.sign(signer, "GET", key, _SIGNED_FOR))


class Bucket:
    def __init__(self, url: str, settings: Settings, *, may_sign: bool = True) -> None:
        """`url` is s3://NAME or gs://NAME, with or without a key."""
        self._scheme, _, path = url.partition("://")
        self._name = path.partition("/")[0]
        if self._scheme not in ("s3", "gs") or not re.fullmatch(r"\w[\w.-]*", self._name, re.ASCII):
            raise UsageError("A bucket is named as in s3://bucket/key or gs://bucket/key.")
        self.root = f"{self._scheme}://{self._name}/"
        self._environment = environment = (
            bucket_environment.aws_environment()
            if self._scheme == "s3"
            else bucket_environment.google_environment()
        )
        self.region = environment.region
        self.is_signed = may_sign and environment.has_keys
        self.may_ask_instance = may_sign and environment.may_ask_instance
        self.advice = environment.advice
        if self.may_ask_instance and forks.has_inherited_obstore():
            self.may_ask_instance = False
            self.advice += f" The machine's role was not tried, as {forks.ADVICE}"
        self._ca_bundle = settings.ca_bundle
        self._signer: Store | None = None
        self._signed: dict[str, tuple[str, float]] = {}

    @property
    def endpoint(self) -> str:
        if custom := self._environment.endpoint:
            return custom
        if self._scheme == "gs":
            return bucket_environment.GOOGLE_ENDPOINT
        china = ".cn" if self.region.startswith("cn-") else ""
        return bucket_environment.AWS_ENDPOINT.format(region=self.region) + china

    def move_to(self, region: str) -> None:
        if region != self.region and bucket_environment.is_region(region):
            self.region, self._signer, self._signed = region, None, {}

    async def url_for(self, key: str) -> str:
        if not self.is_signed:
            folder = "" if self._environment.is_virtual_hosted else f"/{self._name}"
            return f"{self.endpoint}{folder}/{quote(key)}"
        signed = self._signed  # A move replaces it, so a URL for the old region is never kept.
        url, signed_at = signed.get(key, ("", 0.0))
        if not url or time.monotonic() - signed_at >= REUSE_SECONDS:
            url = await self._sign(key)
            if len(signed) >= _MAX_KEPT_URLS:
                signed.clear()
            signed[key] = (url, time.monotonic())
        return url

    def forget_signature(self, key: str) -> None:
        self._signed.pop(key, None)

    async def ask_instance(self) -> None:
        """Sign from now on with the role of this machine, if it is a cloud's and has one."""
        if self.may_ask_instance:
            try:
                signer = self._open(signed=True, timeout_seconds=_INSTANCE_SECONDS, retries=0)
                await _sign_remotely(signer, "probe")
            except (BaseError, OSError):
                pass
            else:
                self.is_signed, self._signer = True, signer
            self.may_ask_instance = False

    def store(self, timeout_seconds: float) -> Store:
        """For writing. The time limit is for each request, with its body."""
        return self._open(signed=self.is_signed, timeout_seconds=timeout_seconds, retries=2)

    async def _sign(self, key: str) -> str:
        if {"", ".", ".."} & set(key.split("/")) or not key.isprintable():
            message = f"{self.root}{key} cannot be signed: its key has an empty, . or .. part."
            raise UsageError(message, url=self.root + key)
        if self._environment.has_role and forks.has_inherited_obstore():
            message = f"Cannot get the role's keys for {self.root}, as {forks.ADVICE}"
            raise AuthError(message, url=self.root + key)
        signer = self._signer = self._signer or self.store(_ROLE_SECONDS)
        try:  # Keys that are at hand sign in microseconds. A role's may have to be fetched.
            if "access_key_id" in self._environment.config:
                return obstore.sign(signer, "GET", key, _SIGNED_FOR)
            return await _sign_remotely(signer, key)
        except (BaseError, OSError):  # Its text may quote a token.
            message = f"Cannot get keys for {self.root} from the role or account that is set."
            raise AuthError(f"{message} {self.advice}", url=self.root + key) from None

    def _open(self, *, signed: bool, timeout_seconds: float, retries: int) -> Store:
        limit = timedelta(seconds=timeout_seconds)
        client: Any = {"timeout": limit, "allow_http": self.endpoint.startswith("http:")}
        retry: Any = {"max_retries": retries, "retry_timeout": timedelta(seconds=2)}
        config: Any = {**self._environment.config, "skip_signature": not signed}
        try:
            if self._ca_bundle:
                client["root_certificate"] = self._ca_bundle.read_bytes()
            if self._scheme == "gs":
                config["base_url"] = self.endpoint
                return GCSStore(
                    self._name, config=config, client_options=client, retry_config=retry
                )
            config["endpoint"], config["region"] = self.endpoint, self.region
            config["virtual_hosted_style_request"] = self._environment.is_virtual_hosted
            return S3Store(self._name, config=config, client_options=client, retry_config=retry)
        except (BaseError, OSError, ValueError):
            names = "AWS_*" if self._scheme == "s3" else "GOOGLE_*"
            message = f"Cannot open {self.root}. Check the {names} variables and the CA bundle."
            raise UsageError(message, url=self.root) from None
