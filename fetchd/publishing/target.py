"""What a push asks of any destination. tests/publishing/test_targets.py holds each to it."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from fetchd.errors import IntegrityError
from fetchd.model.manifest import Blob
from fetchd.model.publication import Publication, StoredBlob
from fetchd.runtime.disk import unreadable
from fetchd.runtime.spans import CHUNK_BYTES, DiskSpan, SpanReader, read_chunks
from fetchd.runtime.threads import check_cancelled


class IncompleteError(IntegrityError):
    """A version needs something that the destination lacks, so it was not committed."""


@dataclass(frozen=True)
class Content:
    """A local file, with the digests that it had when it was first read."""

    path: Path
    blob: Blob
    crc: int
    # Told, on any thread, how far `chunks` has been read.
    on_read: Callable[[int], object] = field(default=lambda _: None, compare=False)

    @classmethod
    def of(cls, path: Path) -> "Content":
        """Blocks."""
        sha256, crc = hashlib.sha256(), 0
        try:
            size = path.stat().st_size
            with SpanReader() as reader:
                for chunk in reader.chunks(DiskSpan(path, 0, size)):
                    check_cancelled()
                    sha256.update(chunk)
                    crc = crc32(chunk, crc)
        except OSError as error:
            raise unreadable(path, error) from None
        return cls(path, Blob(sha256.hexdigest(), size), crc)

    def chunks(self, chunk_bytes: int = CHUNK_BYTES) -> Iterator[bytes]:
        """Blocks. If the file has changed, IntegrityError comes in place of the last chunk."""
        crc, left = 0, self.blob.size
        try:
            for chunk in read_chunks([DiskSpan(self.path, 0, left)], chunk_bytes=chunk_bytes):
                crc, left = crc32(chunk, crc), left - len(chunk)
                if not left and crc != self.crc:
                    raise IntegrityError(
                        f"{self.path} has changed since it was hashed. Push it again once it is "
                        "finished, or if it is in the cache, run `fetchd verify --repair`."
                    )
                yield chunk
                self.on_read(self.blob.size - left)
        except OSError as error:
            raise unreadable(self.path, error) from None


class Target(ABC):
    """A destination, for the length of one push. Blobs go first, and the manifest last."""

    url: str  # As a source, its latest version. It holds no secret.

    @abstractmethod
    async def has(self, blob: StoredBlob) -> bool: ...

    @abstractmethod
    async def put(self, blob: StoredBlob, content: Content) -> None:
        """The blob appears whole or not at all."""

    @abstractmethod
    async def commit(self, publication: Publication, tag: str | None) -> str:
        """Make it the latest version in one step, and give the SHA-256 that pins it.

        Raises IncompleteError, and changes nothing for readers, if a blob of it is absent.
        """

    @abstractmethod
    def url_of(self, tag: str) -> str:
        """The source that names a tag."""

    async def latest(self) -> Publication | None:
        """The version that the next one follows. Without one, a version gets no patches."""
        return None

    @abstractmethod
    async def prune(self, keep: int) -> int:
        """Remove all but the last `keep` versions and the tagged ones, and say how many went."""

    async def close(self) -> None:  # noqa: B027
        """Give up its connections."""
