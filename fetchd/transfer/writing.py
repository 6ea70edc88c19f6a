"""Positioned writes to a few files."""

import os
import sys
from pathlib import Path
from typing import Self

_MAX_OPEN_FILES = 16
_BYTES_WORTH_RESERVING = 32 << 20


def reserve(descriptor: int, size: int) -> None:
    """Allocate a file's blocks in one go, which makes writing them a tenth cheaper.

    An interrupted pull keeps them all, so this is done only where there is room to spare.
    Where a volume cannot, `os.posix_fallocate` would write to every block. This call just fails.
    """
    volume = os.fstatvfs(descriptor)
    spare_bytes = volume.f_bavail * volume.f_frsize // 4
    if sys.platform == "linux" and _BYTES_WORTH_RESERVING <= size <= spare_bytes:
        import ctypes

        ctypes.CDLL(None).fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))


class SpanWriter:
    """For one thread."""

    def __init__(self) -> None:
        self._descriptors: dict[Path, int] = {}

    def write(self, path: Path, offset: int, data: bytes | memoryview) -> None:
        descriptor = self._descriptors.get(path)
        if descriptor is None:
            if len(self._descriptors) >= _MAX_OPEN_FILES:
                self.close()
            descriptor = self._descriptors[path] = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        while (written := os.pwrite(descriptor, data, offset)) < len(data):
            data, offset = memoryview(data)[written:], offset + written

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
