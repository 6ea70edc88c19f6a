"""Copies an entry's files for the user. They appear together, checked, or not at all."""

import contextlib
import fcntl
import os
import posixpath
import sys
from collections.abc import Mapping
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from fetchd.cache.records import distrust
from fetchd.cache.removal import open_entry
from fetchd.cache.store import is_inside_a_cache
from fetchd.errors import IntegrityError, UsageError
from fetchd.model.entry import Entry
from fetchd.origins.hub.rivals import rivals_in
from fetchd.runtime.disk import fsync_path, local_path, storage_errors
from fetchd.runtime.spans import CutShortError, DiskSpan, SpanReader
from fetchd.write.export import NewFile, swap

_FICLONE = 0x40049409  # Python names it from 3.12 on.
_MAX_OPEN_FILES = 64


class CopyDestination:
    """The PATH of `get -o PATH`. It is checked before anything is fetched."""

    def __init__(self, out: str, *, is_shared: bool = False) -> None:
        """`is_shared`: several sources go into it, each under its own name, as with `cp`."""
        if out in ("", "-", "/dev/stdout"):
            raise UsageError("Name a file or a folder to write. The output cannot be a stream.")
        out = local_path(out, "The output")
        self._path = Path(out).absolute()
        self._is_shared = is_shared
        self._is_folder = is_shared or out.endswith("/") or os.path.isdir(self._path)
        self._taken: dict[Path, str] = {}
        _require_outside_caches(self._path / "file" if self._is_folder else self._path)

    def copy(self, entry: Entry, *, wants_all: bool = False) -> Path:
        """Gives the copy of `entry.path`. `wants_all`: side files were asked for by name."""
        names, main = list(entry.stored_files), entry.main_path
        is_lone_file = not wants_all and {*names} - {*entry.files} <= {main}
        if entry.record.is_folder:
            folder = self._path / _folder_name(entry) if self._is_shared else self._path
            shown, targets = folder, {name: folder / name for name in names}
        elif is_lone_file and not self._is_folder and main in names:
            folder, shown, targets = self._path.parent, self._path, {main: self._path}
        else:
            names_main = not self._is_folder and self._path.name == main
            folder = self._path.parent if names_main else self._path
            shown, targets = folder / main, {name: folder / name for name in names}
        written = [path.relative_to(folder).as_posix() for path in targets.values()]
        if rivals := rivals_in(folder, written):
            raise UsageError(
                f"A loader may take {rivals[0]} in place of the new {main}, so nothing was "
                "written. Remove that file, or name another folder."
            )
        self._claim(entry, targets)
        _copy_together(entry, targets)
        return shown

    def _claim(self, entry: Entry, targets: Mapping[str, Path]) -> None:
        files = entry.record.files
        for name, path in targets.items():
            if self._taken.get(path, files[name].sha256) != files[name].sha256:
                raise UsageError(f"Two sources would write {path}. Give each its own -o.")
        for folder in {path.parent for path in targets.values()}:
            _require_outside_caches(folder / "file")
            nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
            if not os.path.isdir(nearest):
                raise UsageError(f"{nearest} is not a folder, and {entry.source} needs one there.")
        self._taken |= {path: files[name].sha256 for name, path in targets.items()}


def _folder_name(entry: Entry) -> str:
    name = posixpath.basename(entry.source.partition("?")[0].rstrip("/"))
    return entry.id if name in ("", ".", "..") else name


def _require_outside_caches(path: Path) -> None:
    if is_inside_a_cache(path):
        raise UsageError(
            f"{path.parent} is inside a cache, whose files never change. Write elsewhere."
        )


class _Copy(NewFile):
    def flush(self) -> None:
        super().flush()
        with contextlib.suppress(OSError):  # It has the mode of the file that it replaces.
            self.temporary.chmod(self.temporary.stat().st_mode | 0o200)

    def release(self) -> None:
        """Wait under the hidden name, which takes no descriptor."""
        if self._unnamed is not None:
            self._link(self._hidden)
            os.close(self._unnamed)
            self._unnamed, self.temporary = None, self._hidden


def _copy_together(entry: Entry, targets: Mapping[str, Path]) -> None:
    """The main file comes last, so a loader never finds it beside another version's files."""
    if not targets:
        return
    with contextlib.ExitStack() as opened:
        opened.enter_context(open_entry(entry))  # Keeps eviction away.
        copies: list[NewFile] = []
        for name in sorted(targets, key=lambda name: name == entry.main_path):
            with storage_errors(targets[name]):
                copy = opened.enter_context(contextlib.closing(_Copy(targets[name])))
                copy_checked(entry, name, copy.temporary)
                copy.flush()
                if len(copies) >= _MAX_OPEN_FILES:
                    copy.release()
            copies.append(copy)
        with storage_errors(copies[-1].path):
            if len(copies) > 1:
                swap(copies)
            else:
                copies[0].publish()
            for folder in {path.parent for path in targets.values()}:
                fsync_path(folder)


def copy_checked(entry: Entry, name: str, target: Path) -> None:
    source, stored, crc = entry.stored_files[name], entry.record.files[name], 0
    with open(target, "wb") as file, SpanReader() as reader, contextlib.suppress(CutShortError):
        is_clone = _maybe_clone(source, file.fileno(), stored.size)
        for chunk in reader.chunks(DiskSpan(target if is_clone else source, 0, stored.size)):
            crc = crc32(chunk, crc)
            if not is_clone:
                file.write(chunk)
        if crc == stored.crc:
            return
    raise damaged(entry, name)


def damaged(entry: Entry, name: str) -> IntegrityError:
    """The next hit then checks the entry too, and fetches it again."""
    distrust(entry, [name])
    message = f"The cached {name} is damaged. Run `fetchd verify --repair {entry.id}`."
    return IntegrityError(message, url=entry.source)


def _maybe_clone(source: Path, target: int, size: int) -> bool:
    """A reflink shares blocks until either file is written. Btrfs, XFS and ZFS have them."""
    with contextlib.suppress(OSError), open(source, "rb") as file:
        if sys.platform == "linux" and os.fstat(file.fileno()).st_size == size:
            fcntl.ioctl(target, _FICLONE, file.fileno())
            return True
    return False
