"""One file's bytes, wherever they are. Format readers see nothing else of the world."""

from pathlib import Path
from typing import Protocol

import msgspec


class DiskSpan(msgspec.Struct, frozen=True, gc=False):
    """Bytes of a local file."""

    path: Path
    start: int
    stop: int  # Exclusive, as everywhere. Only the Range header counts otherwise.

    @property
    def size(self) -> int:
        return self.stop - self.start


class ByteSource(Protocol):
    """A file at an origin, or one unpacked from it. An absent one raises NotFoundError."""

    @property
    def url(self) -> str:
        """Where it is, redacted: for messages only."""

    @property
    def name(self) -> str:
        """The last part of its path, unescaped. Never use it as a local path."""

    async def size(self) -> int:
        """Costs a request, the first time that anything is asked of this file."""

    async def read(self, start: int, stop: int) -> bytes:
        """Short only at the end of the file. The first 64 KiB come with the first request;
        any other span may cost one of its own, so gather reads and merge near ones."""

    async def spool(self) -> DiskSpan:
        """Bring the whole file to disk, for formats that must be scanned."""

    def sibling(self, path: str, *, size: int | None = None, literal: bool = False) -> "ByteSource":
        """The file that this one names by `path`, at no cost. Where a manifest implies the size,
        state it: `size()` is then free, and the transfer holds the origin to it. A `literal` path
        is a file's name, in which "?" and "%" mean nothing."""

    def scratch_path(self) -> Path:
        """A new path to unpack into. It is removed when the pull ends."""
