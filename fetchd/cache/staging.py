"""Folders for unfinished pulls. Each has one writer, whose name it bears.

A later pull takes a folder over only if it was given up or its writer is provably dead. From any
other it copies, because a lock may have done nothing and the writer may still be at work.
"""

import contextlib
import hashlib
import itertools
import os
import shutil
import socket
import tempfile
import time
from io import FileIO
from pathlib import Path

from fetchd.cache.disk import bytes_used, names_in
from fetchd.cache.store import Cache
from fetchd.model.entry import Key

_NOBODY = "nobody.0"
_COPY_BYTES = 1 << 20


class Staging:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.data = folder / "data"  # Becomes the entry's file.
        self.journal = folder / "journal"
        self._spools = folder / "spools"
        self._scratch = folder / "scratch"  # Not worth resuming.
        self._numbers = itertools.count()

    @classmethod
    def create(cls, cache: Cache, key: Key, *, resume: bool) -> "Staging":
        cache.create()
        folder = cache.staging / f"{key}.{_machine()}.{os.getpid()}.{os.urandom(4).hex()}"
        if resume:
            _inherit(cache, key, folder)
        return cls._emptied(folder)

    @classmethod
    def temporary(cls) -> "Staging":
        """Outside the cache, for work that will not be published."""
        return cls._emptied(Path(tempfile.mkdtemp(prefix="fetchd-")))

    @classmethod
    def _emptied(cls, folder: Path) -> "Staging":
        staging = cls(folder)
        shutil.rmtree(staging._scratch, ignore_errors=True)
        for part in (staging._spools, staging._scratch):
            part.mkdir(parents=True, exist_ok=True)
        return staging

    def scratch_path(self) -> Path:
        return self._scratch / str(next(self._numbers))

    def spool_path(self, reference: str) -> Path:
        """A sparse copy of a source file, for its bytes that have no slot of their own."""
        return self._spools / hashlib.sha256(reference.encode()).hexdigest()[:24]

    def side_path(self, name: str) -> Path:
        return self.spool_path(f"side file {name}")

    def keep(self) -> None:
        """Leave the work for the next pull of this key, if there is any."""
        with contextlib.suppress(OSError):
            if self.journal.stat().st_size:
                shutil.rmtree(self._scratch, ignore_errors=True)
                _disown(self.folder, key_of(self.folder))
        self.discard()

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def key_of(folder: Path) -> str:
    return folder.name.partition(".")[0]


def sweep(folder: Path) -> None:
    """Remove another writer's folder. It goes by one rename, so that a writer who does wake up
    finds nothing, and never a part of its work that it could publish."""
    with contextlib.suppress(OSError):  # A full disk may refuse even this.
        folder = _disown(folder, "swept")
    shutil.rmtree(folder, ignore_errors=True)


def _disown(folder: Path, key: str) -> Path:
    return folder.rename(folder.with_name(f"{key}.{_NOBODY}.{os.urandom(4).hex()}"))


def is_abandoned(folder: Path) -> bool:
    owner = folder.name.partition(".")[2].rpartition(".")[0]
    machine, _, pid = owner.partition(".")
    if machine != _machine() or not pid.isdigit():
        return owner == _NOBODY
    return _is_dead(int(pid))


def _is_dead(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    with contextlib.suppress(OSError):  # A killed process keeps its id until its parent asks.
        status = Path(f"/proc/{pid}/status").read_bytes()
        return b"\nState:\tZ" in status and b"\nThreads:\t1\n" in status
    return False


def idle_seconds(folder: Path) -> float:
    latest = 0.0
    for path in (folder, Staging(folder).journal, Staging(folder).data):
        with contextlib.suppress(OSError):
            latest = max(latest, path.stat().st_mtime)
    return max(0, time.time() - latest)  # A file server's clock may be ahead.


def all_folders(cache: Cache) -> list[Path]:
    return [cache.staging / name for name in names_in(cache.staging)]


def folders_of(cache: Cache, key: Key) -> list[Path]:
    return [folder for folder in all_folders(cache) if key_of(folder) == str(key)]


def _machine() -> str:
    """Equal for two processes only if they can see each other's process ids."""
    facts = [socket.gethostname()]
    with contextlib.suppress(OSError):  # Linux alone has these, and containers.
        facts.append(os.readlink("/proc/self/ns/pid"))
        facts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:8]


def _work_done(folder: Path) -> int:
    return bytes_used(Staging(folder).journal)


def _inherit(cache: Cache, key: Key, folder: Path) -> None:
    for earlier in sorted(folders_of(cache, key), key=_work_done, reverse=True):
        try:
            if is_abandoned(earlier) and os.access(earlier, os.W_OK):
                earlier.rename(folder)
            else:  # What is torn by copying fails its CRC in the journal, and is fetched.
                ignore = shutil.ignore_patterns("scratch")
                shutil.copytree(earlier, folder, ignore=ignore, copy_function=_copy_sparse)
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)
        else:
            return


def _copy_sparse(source: str, target: str) -> None:
    with open(source, "rb", buffering=0) as reader, open(target, "wb") as writer:
        while _seek_data(reader):
            writer.seek(reader.tell())
            writer.write(reader.read(_COPY_BYTES))


def _seek_data(file: FileIO) -> bool:
    try:
        file.seek(file.tell(), os.SEEK_DATA)
    except OSError:  # Only holes are left.
        return False
    return True
