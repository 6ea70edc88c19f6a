"""The files in a layer that is a tar archive. No name in it is ever used as a path on this disk."""

import hashlib
import io
import tarfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Self

from fetchd.errors import FormatError
from fetchd.model.limits import max_unpacked_bytes
from fetchd.model.manifest import Blob
from fetchd.runtime.inflate import InflateError, Inflater
from fetchd.runtime.spans import CHUNK_BYTES, DiskSpan, read_chunks
from fetchd.runtime.threads import check_cancelled

MAX_MEMBERS = 100_000
_MAX_HEADER_BYTES = 1 << 20  # tarfile reads a long name whole, however long it claims to be.
_MAX_WINDOW_BYTES = 128 << 20
_PACKINGS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}


class Allowance:
    """What is left of the limits, which hold for all of an artifact's layers together."""

    def __init__(self, packed_bytes: int) -> None:
        self._bytes, self._members = max_unpacked_bytes(packed_bytes), MAX_MEMBERS
        self._lock = threading.Lock()

    def take(self, size: int = 0, members: int = 0) -> None:
        with self._lock:
            self._bytes, self._members = self._bytes - size, self._members - members
        if self._members < 0:
            raise ValueError(f"the artifact has over {MAX_MEMBERS:,} members")
        if self._bytes < 0:
            raise ValueError("it expands past the limit")


class _Member(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        """tarfile would take a damaged header for the end, and leave the later files out."""
        try:
            return super().fromtarfile(archive)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError):  # type: ignore[attr-defined]
            raise ValueError("a header is damaged") from None


def unpack(
    layer: DiskSpan, url: str, create: Callable[[int], Path], allowance: Allowance
) -> list[tuple[str, Blob, Path]]:
    """Blocks. `create` makes a file of some size, for a member to be copied to."""
    members, stream = [], _Stream(_plain_chunks(layer), allowance)
    try:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=64 << 10, tarinfo=_Member) as archive:
            for member in archive:
                allowance.take(members=1)
                if member.isdir():
                    continue
                if not member.isreg() or member.issparse():
                    raise ValueError(f"{member.name!r} is not a plain file")
                if not member.name.isprintable():
                    raise ValueError(f"{member.name!r} is not a file's path")
                if not 0 <= member.size <= max_unpacked_bytes(layer.size):
                    raise ValueError("it expands past the limit")
                stream.room = member.size + _MAX_HEADER_BYTES
                path, source = create(member.size), archive.extractfile(member)
                assert source
                blob = Blob(_copy(source, path), member.size)
                members.append((member.name.removeprefix("./"), blob, path))
    except (tarfile.TarError, InflateError, ValueError, RecursionError) as error:
        raise FormatError(f"A layer of {url} cannot be unpacked: {error}.", url=url) from None
    return members


def _copy(source: IO[bytes], path: Path) -> str:
    sha256 = hashlib.sha256()
    with path.open("r+b") as file:
        while chunk := source.read(CHUNK_BYTES):
            sha256.update(chunk)
            file.write(chunk)
    return sha256.hexdigest()


def _plain_chunks(layer: DiskSpan) -> Iterator[bytes]:
    head = b"".join(read_chunks([DiskSpan(layer.path, 0, min(4, layer.size))]))
    packing = next((name for magic, name in _PACKINGS.items() if head.startswith(magic)), None)
    if not packing:
        yield from read_chunks([layer])
        return
    inflater = Inflater(packing, _MAX_WINDOW_BYTES)
    for packed in read_chunks([layer]):
        rest = packed
        while rest or not inflater.needs_input:
            chunk, rest = inflater.step(rest), b""
            yield chunk
    if not inflater.is_complete:
        raise ValueError("it is cut short")


class _Stream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes], allowance: Allowance) -> None:
        self.room = _MAX_HEADER_BYTES  # What may be read until the next file begins.
        self._chunks, self._allowance = filter(None, chunks), allowance
        self._held = io.BytesIO()

    def read(self, size: int = -1) -> bytes:
        check_cancelled()
        if not (data := self._held.read(size)):
            self._held = io.BytesIO(next(self._chunks, b""))
            data = self._held.read(size)
        self._allowance.take(len(data))
        self.room -= len(data)
        if self.room < 0:
            raise ValueError(f"over {_MAX_HEADER_BYTES:,} bytes of headers lie between two files")
        return data
