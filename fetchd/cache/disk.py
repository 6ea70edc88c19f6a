"""Durable writes, and the one place where a disk's failure becomes a StorageError."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from fetchd.errors import StorageError


@contextlib.contextmanager
def storage_errors(place: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            hint = "Free some space, for example with `fetchd prune`."
        else:
            hint = "Check its permissions, or choose another place."
        raise StorageError(f"Cannot write to {place}: {error.strerror or error}. {hint}") from None


def fsync_path(path: Path) -> None:
    """Flush a file, or a folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary path, which replaces `path` durably if the block succeeds."""
    temporary = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        yield temporary
        fsync_path(temporary)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise
    fsync_path(path.parent)


def names_in(folder: Path) -> list[str]:
    """A folder's finished names. A cache that does not exist yet is an empty one."""
    try:
        return [name for name in os.listdir(folder) if not name.startswith(".")]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise StorageError(f"Cannot read {folder}: {error.strerror}.") from None


def bytes_used(path: Path) -> int:
    """What a file or a folder takes on disk, counting only the written parts of sparse files."""
    total = 0
    with contextlib.suppress(OSError):  # It may be removed meanwhile.
        for file in path.rglob("*") if path.is_dir() else [path]:
            if stat.S_ISREG((status := file.lstat()).st_mode):
                total += min(status.st_size, status.st_blocks * 512)
    return total
