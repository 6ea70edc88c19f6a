"""A response's bytes, as literals and spans of one cached file. No copy of it is ever made."""

import bisect
import hashlib
import os
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter

from fetchd.errors import StorageError
from fetchd.model.layout import Layout
from fetchd.model.tensors import StoredTensor

PART_OVERHEAD_BYTES = 50

Part = bytes | int  # The bytes themselves, or where in the file they start.


@dataclass(slots=True)
class Body:
    parts: Sequence[Part]
    bounds: Sequence[int]  # Part i is the body's bytes from bounds[i] to bounds[i + 1].
    etag: str
    content_type: str = "application/octet-stream"
    memory_bytes: int = 0  # Roughly, for those that are kept.

    @property
    def size(self) -> int:
        return self.bounds[-1]

    def pieces(self, start: int, stop: int) -> Iterator[memoryview | range]:
        """Some of the body, in order: literal bytes, and ranges of the file."""
        index = bisect.bisect_right(self.bounds, start) - 1
        while start < stop:
            part, base = self.parts[index], self.bounds[index]
            index += 1
            end = min(stop, self.bounds[index])
            if isinstance(part, int):
                yield range(part + start - base, part + end - base)
            else:
                yield memoryview(part)[start - base : end - base]
            start = end

    def read(self, fd: int, start: int, stop: int) -> bytes:
        if len(self.parts) == 1 and isinstance(self.parts[0], int):  # A tensor: the usual request.
            data = os.pread(fd, stop - start, self.parts[0] + start)
        else:
            data = b"".join(
                os.pread(fd, len(piece), piece.start) if isinstance(piece, range) else piece
                for piece in self.pieces(start, stop)
            )
        if len(data) != stop - start:
            raise cut_short()
        return data


def cut_short() -> StorageError:
    return StorageError("A cached file is shorter than it was. Run `fetchd verify --repair`.")


def span_body(start: int, size: int, etag: str, prefix: bytes = b"") -> Body:
    if prefix:
        return Body((prefix, start), (0, len(prefix), len(prefix) + size), etag)
    return Body((start,), (0, size), etag)


def json_body(text: bytes) -> Body:
    return Body((text,), (0, len(text)), _etag([text]), "application/json", len(text))


def layout_body(layout: Layout, tensors: Sequence[StoredTensor]) -> Body:
    crcs = array("L", (tensor.crc for tensor in tensors))
    literals = [literal for literal in layout.literals(crcs) if literal[1]]
    slots = [
        (offset, tensor.offset)
        for offset, tensor in zip(layout.offsets, tensors, strict=True)
        if tensor.nbytes
    ]
    placed: list[tuple[int, Part]] = sorted([*literals, *slots], key=itemgetter(0))
    bounds = array("Q", [*map(itemgetter(0), placed), layout.size])
    etag = _etag([crcs.tobytes(), *map(itemgetter(1), literals)])
    memory_bytes = PART_OVERHEAD_BYTES * len(placed) + sum(len(data) for _, data in literals)
    return Body(list(map(itemgetter(1), placed)), bounds, etag, memory_bytes=memory_bytes)


def _etag(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return f'"{digest.hexdigest()[:24]}"'
