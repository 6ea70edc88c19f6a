"""Reads spans of local files through one reused buffer."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from fetchd.model.source import DiskSpan

CHUNK_BYTES = 1 << 20  # Stays in the CPU's cache between the read, the checksum and the write.


class SpanReader:
    """For one thread. It keeps its latest file open, as spans of one file come in runs."""

    def __init__(self, chunk_bytes: int = CHUNK_BYTES) -> None:
        self._buffer = memoryview(bytearray(chunk_bytes))
        self._path: Path | None = None
        self._descriptor = -1

    def chunks(self, span: DiskSpan) -> Iterator[memoryview]:
        """Each chunk is valid until the next. Raises EOFError if the file is too short."""
        if span.path is not self._path:
            self.close()
            self._descriptor = os.open(span.path, os.O_RDONLY)
            self._path = span.path
        position = span.start
        while position < span.stop:
            count = os.preadv(self._descriptor, [self._buffer[: span.stop - position]], position)
            if not count:
                raise EOFError(span.path)
            position += count
            yield self._buffer[:count]

    def close(self) -> None:
        if self._path is not None:
            os.close(self._descriptor)
            self._path = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
