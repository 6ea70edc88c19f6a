"""The settings and their defaults. Several hold secrets, so a `repr` shows next to nothing.

A new setting needs a field here and a reader in `readers.py`.
"""

from pathlib import Path
from typing import Literal

import msgspec
import platformdirs


class Discreet(msgspec.Struct, frozen=True):
    def __repr__(self) -> str:
        return f"{type(self).__name__}(...)"

    def __rich_repr__(self) -> list[tuple[str, object]]:
        """Notebooks and rich's tracebacks would otherwise list every field."""
        return []


class Credential(Discreet, frozen=True):
    """Headers for the URLs that start with `prefix`, and for no others."""

    prefix: str
    headers: dict[str, str] = {}


class Watch(Discreet, frozen=True):
    """A checkpoint that the daemon keeps pinned and fresh."""

    url: str
    interval: float = 3600  # Seconds.
    format: Literal["npz", "ann1", "original"] = "npz"
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    without: tuple[str, ...] = ()  # For the original form.


def _default_cache_dir() -> Path:
    return platformdirs.user_cache_path("fetchd").absolute()


class Settings(Discreet, frozen=True, kw_only=True):
    cache_dir: Path = msgspec.field(default_factory=_default_cache_dir)
    max_size: int | None = None  # Bytes. None: a fifth of the volume.
    check_space: bool = True
    progress: bool = True  # Bars, from the command and from long library calls.

    lock: Path | None = None  # Every source must be as this lock file has it.
    offline: bool = False
    connections: int = 128  # The most for one host.
    workers: int | None = None  # Processes that receive weights. None: as many as help.
    limit_rate: int | None = None  # Bytes a second.
    retries: int = 5
    connect_timeout: float = 10  # Seconds.
    idle_timeout: float = 30
    ca_bundle: Path | None = None
    credentials: tuple[Credential, ...] = ()
    http_registries: tuple[str, ...] = ("localhost", "127.0.0.1", "[::1]")
    token_hosts: tuple[str, ...] = ()

    shared: str | None = None  # s3://bucket/prefix
    share_private: bool = False

    daemon: str | None = None  # A socket's path, or a URL.
    token: str | None = None

    # For `fetchd serve`.
    listen: str | None = None
    socket: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    allowed_hosts: tuple[str, ...] = ()
    allowed_prefixes: tuple[str, ...] = ()
    mirror_ttl: float = 60  # Seconds that the Hub's word on a branch, or on a token, holds.
    mirror_unchecked_range: int = 0  # Bytes. A range up to this size does not wait for a digest.
    watch: tuple[Watch, ...] = ()
