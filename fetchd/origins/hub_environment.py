"""The variables of huggingface_hub, read as it reads them. Nothing is kept between pulls."""

import math
import os
from pathlib import Path

import msgspec

from fetchd.errors import UsageError
from fetchd.origins import urls

DEFAULT_ENDPOINT = "https://huggingface.co"


class Endpoint(msgspec.Struct, frozen=True):
    url: str  # Normalised, with any path prefix and no last slash.
    login: tuple[str, str] | None


class Token(msgspec.Struct, frozen=True):
    secret: str
    place: str  # Where it came from, for messages.

    def __repr__(self) -> str:
        return f"Token(from {self.place})"


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _is_true(text: str) -> bool:
    return text.upper() in ("1", "ON", "YES", "TRUE")


def is_offline() -> bool:
    return _is_true(_variable("HF_HUB_OFFLINE") or _variable("TRANSFORMERS_OFFLINE"))


def read_endpoint() -> Endpoint:
    text = _variable("HF_ENDPOINT") or DEFAULT_ENDPOINT
    try:
        url = urls.normalise(text)
    except ValueError:
        url = ""
    if not url or "?" in url:
        raise UsageError("HF_ENDPOINT must be an http(s):// URL with no query, or be unset.")
    return Endpoint(url.rstrip("/"), urls.login_of(text))


def read_timeout(name: str, default: float) -> float:
    try:
        seconds = float(_variable(name) or default)
    except ValueError:
        seconds = 0
    if not 0 < seconds < math.inf:
        raise UsageError(f"{name} must be a number of seconds above zero, or be unset.")
    return seconds


def read_token() -> Token | None:
    if _is_true(_variable("HF_HUB_DISABLE_IMPLICIT_TOKEN")):
        return None
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        if secret := _variable(name):
            return _checked(Token(secret, name))
    path = _token_path()
    try:
        secret = path.read_text("utf-8-sig", errors="replace").strip()
    except OSError:  # A service often runs with a home that it may not read.
        return None
    return _checked(Token(secret, str(path))) if secret else None


def _token_path() -> Path:
    home = _variable("HF_HOME") or f"{_variable('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    path = _variable("HF_TOKEN_PATH") or f"{home}/token"
    return Path(os.path.expandvars(os.path.expanduser(path)))


def _checked(token: Token) -> Token:
    if not (token.secret.isascii() and token.secret.isprintable()):
        raise UsageError(
            f"The Hub token in {token.place} has a character that no token has. Copy it again."
        )
    return token
