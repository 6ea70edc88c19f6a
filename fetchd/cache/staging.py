"""Folders for unfinished pulls. Each has one writer, whose name it bears.

A later pull takes a folder over only if it was given up or its writer is provably dead. From any
other it copies, because a lock may have done nothing and the writer may still be at work.
"""

import contextlib
import hashlib
import itertools
import os
import re
import shutil
import socket
import tempfile
import time
from io import FileIO
from pathlib import Path
from typing import NamedTuple

import msgspec

from fetchd.cache.layout import HASH_NAME, KEY_NAME, Layout, Rooms
from fetchd.errors import StorageError
from fetchd.model.entry import Key
from fetchd.runtime.disk import bytes_used, contents_of, names_in, status_of

SILENT_SECONDS = 600  # A pull that is still at work writes more often than this.
_NOBODY = "nobody.0"
_COPY_BYTES = 1 << 20
_FOLDER_NAME = rf"(\w+\.nobody\.0|{KEY_NAME}\.(nobody|[0-9a-f]{{8}})\.[0-9]+)\.[0-9a-f]+"
_OWN_NAMES = {"spools": HASH_NAME, "scratch": "[0-9]+"}


class Label(msgspec.Struct, frozen=True):
    """What a folder's work is for, so that people can be told."""

    source: str  # Redacted.
    total_bytes: int | None = None


class Staging:
    """The folder of one unfinished pull: its output file, journal, spools and scratch files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.data = folder / "data"  # Becomes the entry's file.
        self.journal = folder / "journal"
        self.label = folder / "label"
        self._spools = folder / "spools"
        self._scratch = folder / "scratch"  # Not worth resuming.
        self._numbers = itertools.count()

    @classmethod
    def create(cls, cache: Layout, key: Key, *, resume: bool) -> "Staging":
        cache.create()
        folder = cache.staging / f"{key}.{machine_id()}.{os.getpid()}.{os.urandom(4).hex()}"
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
        staging._clear_scratch()
        for part in (staging._spools, staging._scratch):
            part.mkdir(parents=True, exist_ok=True)
        return staging

    def write_label(self, label: Label) -> None:
        with contextlib.suppress(OSError):  # A pull does not depend on it.
            self.label.write_bytes(msgspec.json.encode(label))

    def scratch_path(self) -> Path:
        return self._scratch / str(next(self._numbers))

    def spool_path(self, reference: str) -> Path:
        """A sparse copy of a source file, for its bytes that have no slot of their own."""
        return self._spools / hashlib.sha256(reference.encode()).hexdigest()[:24]

    def side_path(self, name: str) -> Path:
        return self.spool_path(f"side file {name}")

    def with_scratch(self, paths: set[Path]) -> list[Path]:
        """These files and the scratch folder, with nothing named twice."""
        return [self._scratch, *(path for path in paths if path.parent != self._scratch)]

    def keep(self) -> None:
        """Leave the work for the next pull of this key, if there is any."""
        with contextlib.suppress(OSError):
            if self.journal.stat().st_size:
                self._clear_scratch()
                if not contents(self.folder).has_foreign:
                    _disown(self.folder, key_of(self.folder))
        self.discard()

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            _delete(contents(self.folder).own)
        for folder in (self._spools, self._scratch, self.folder):
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _clear_scratch(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            _delete([path for path in contents(self.folder).own if path.parent == self._scratch])


class Contents(NamedTuple):
    """What is in a staging folder."""

    own: list[Path]  # What fetchd put there.
    has_foreign: bool  # It holds a user's files too, so it must not be renamed.


def contents(folder: Path) -> Contents:
    own, has_foreign = [], False
    for item in list(os.scandir(folder)):
        if item.name in _OWN_NAMES and item.is_dir(follow_symlinks=False):
            items, pattern = list(os.scandir(item)), _OWN_NAMES[item.name]
        else:
            items, pattern = [item], "data|journal|label"
        for each in items:
            may_be_folder = item.name == "scratch"  # An entry that is about to be published.
            is_plain = not each.is_symlink() and (may_be_folder or each.is_file())
            if is_plain and re.fullmatch(pattern, each.name):
                own.append(Path(each))
            else:
                has_foreign = True
    return Contents(own, has_foreign)


def _delete(paths: list[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def label_of(folder: Path) -> Label | None:
    with contextlib.suppress(ValueError, StorageError):
        return msgspec.json.decode(contents_of(Staging(folder).label) or b"", type=Label)
    return None


def key_of(folder: Path) -> str:
    return folder.name.partition(".")[0]


def sweep(folder: Path) -> bool:
    """Remove another writer's work. The folder is renamed first, so that a writer that was only
    paused finds all of its work gone, and cannot publish a part of it."""
    try:
        if not contents(folder).has_foreign:
            folder = _disown(folder, "swept")
        elif not is_abandoned(folder):
            return False
    except OSError:  # A full disk may refuse even a rename.
        if not is_abandoned(folder):
            return False
    Staging(folder).discard()
    return True


def _disown(folder: Path, key: str) -> Path:
    return folder.rename(folder.with_name(f"{key}.{_NOBODY}.{os.urandom(4).hex()}"))


def is_at_work(folder: Path) -> bool:
    return idle_seconds(folder) < SILENT_SECONDS and not is_abandoned(folder)


def is_abandoned(folder: Path) -> bool:
    owner = folder.name.partition(".")[2].rpartition(".")[0]
    machine, _, pid = owner.partition(".")
    if machine != machine_id() or not pid.isdigit():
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
    statuses = map(status_of, (folder, Staging(folder).journal, Staging(folder).data))
    latest = max((status.st_mtime for status in statuses if status), default=time.time())
    return max(0, time.time() - latest)  # A file server's clock may be ahead.


def all_folders(cache: Rooms) -> list[Path]:
    folders = [cache.staging / name for name in names_in(cache.staging, _FOLDER_NAME)]
    return [folder for folder in folders if not os.path.islink(folder)]


def folders_of(cache: Layout, key: Key) -> list[Path]:
    return [folder for folder in all_folders(cache) if key_of(folder) == str(key)]


def machine_id() -> str:
    """Equal for two processes only if they can see each other's process ids."""
    facts = [socket.gethostname()]
    with contextlib.suppress(OSError):  # Linux alone has these, and containers.
        facts.append(os.readlink("/proc/self/ns/pid"))
        facts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:8]


def _work_done(folder: Path) -> int:
    return bytes_used(Staging(folder).journal)


def _inherit(cache: Layout, key: Key, folder: Path) -> None:
    for earlier in sorted(folders_of(cache, key), key=_work_done, reverse=True):
        try:
            own, has_foreign = contents(earlier)
            if is_abandoned(earlier) and os.access(earlier, os.W_OK) and not has_foreign:
                earlier.rename(folder)
            else:  # What is torn by copying fails its CRC in the journal, and is fetched.
                for path in own:
                    if path.parent.name != "scratch":
                        _copy_sparse(path, folder / path.relative_to(earlier))
        except OSError:
            Staging(folder).discard()
        else:
            return


def _copy_sparse(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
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
