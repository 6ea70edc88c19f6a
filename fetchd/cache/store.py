"""The cache's entries, keys and pins. A name under checkpoints/ holds a complete, checked entry.

Entries of format 1 are used where they lie, and release 0.1.0 may be using them too. Reading never
needs a write. Any of the cache's folders may hold a user's files too, so nothing is deleted for its
place alone. A read that fails raises StorageError, and is never taken for absence.

A newer version of a format 1 entry goes to v2/, and takes its source's pin along. The old entry
stays pinned for release 0.1.0 until `unpin` or `rm`.
"""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from fetchd.cache.blobs import Blobs
from fetchd.cache.index import Index, destination_group, repository_group
from fetchd.cache.layout import FORMAT_1, FORMAT_2, HASH_NAME, ID_NAME, Layout, Rooms, is_format_1
from fetchd.cache.ledger import QUEUE_LENGTH, Ledger
from fetchd.cache.records import (
    RECORD_NAME,
    RECORD_NAMES,
    files_without_a_record,
    is_whole,
    read_entry,
    replace_record,
)
from fetchd.cache.removal import cancel_removals, is_past_saving, note_use, remove_files, ticket
from fetchd.errors import StorageError
from fetchd.model.description import CacheStatus, checkpoint_report, rfc3339
from fetchd.model.entry import Entry, JustRemovedError, Key, Record
from fetchd.runtime.disk import (
    TEMPORARY_NAME,
    contents_of,
    fsync_path,
    is_real_folder,
    names_in,
    replacing,
    status_of,
    storage_errors,
)

Pin = Literal["source", "id"]  # A source's pin moves to each new version. An id's stays.

_REMOVAL_ATTEMPTS = 100


class Cache(Layout):
    """One cache folder: its entries, the keys that name them, and pins. Its methods block."""

    def __init__(self, root: Path, max_bytes: int | None = None) -> None:
        super().__init__(root)
        self._max_bytes = max_bytes
        self.index = Index(self)
        self.blobs = Blobs(self, self.index)
        self.ledger = Ledger(self)

    @property
    def limit_bytes(self) -> int:
        if self._max_bytes is not None:
            return self._max_bytes
        volume = next(path for path in (self.root, *self.root.parents) if os.path.exists(path))
        return shutil.disk_usage(volume).total // 5

    def _formats_of(self, entry_id: str) -> Sequence[Rooms]:
        """Those in which to look for its folder."""
        return self.formats

    def by_id(self, entry_id: str) -> Entry | None:
        if not re.fullmatch(ID_NAME, entry_id):
            return None
        found = (read_entry(rooms.checkpoints / entry_id) for rooms in self._formats_of(entry_id))
        return next(filter(None, found), None)

    def copies_of(self, entry: Entry) -> list[Entry]:
        """An entry that was adopted from format 1 has a folder in each format, the older first."""
        other = self if is_format_1(entry.folder) else self.format_1
        copy = other in self._formats_of(entry.id) and read_entry(other.checkpoints / entry.id)
        if not copy:
            return [entry]
        return [entry, copy] if other is self else [copy, entry]

    def ids(self) -> list[str]:
        """The names that may be entries."""
        return sorted({n for rooms in self.formats for n in names_in(rooms.checkpoints, ID_NAME)})

    def entries(self, ids: Iterable[str] | None = None) -> list[Entry]:
        """Every entry that can be read, old versions included, or those of these ids."""
        entries = []
        for entry_id in self.ids() if ids is None else ids:
            with contextlib.suppress(StorageError):
                entries.append(self.by_id(entry_id))
        return list(filter(None, entries))

    def unreadable_ids(self) -> list[str]:
        return list(filter(self.has_lost_its_record, self.ids()))

    def has_lost_its_record(self, entry_id: str) -> bool:
        return self.unrecorded_folder(entry_id) is not None

    def unrecorded_folder(self, entry_id: str) -> Path | None:
        """That of an entry whose record is damaged, but no folder of the user's: a key, or what is
        left of the record, must name it. Lookups treat such an entry as absent."""
        if self.by_id(entry_id):
            return None
        id_field = b"\xa2id\xac" + entry_id.encode()  # As MessagePack has it.
        for folder in (rooms.checkpoints / entry_id for rooms in self.formats):
            if is_real_folder(folder) and any(map(status_of, files_without_a_record(folder))):
                remains = contents_of(folder / RECORD_NAME) or b""
                if id_field in remains or self._keys_naming(entry_id):
                    return folder
        return None

    def _keys_naming(self, entry_id: str) -> list[Key]:
        return [
            key
            for rooms in self.formats
            for source_key in names_in(rooms.keys, HASH_NAME)
            for key in _keys_in(rooms, source_key)
            if rooms.id_named_by(key) == entry_id
        ]

    def current_of(self, key: Key) -> list[Entry]:
        """A key's current version. There are two if release 0.1.0 has fetched one since ours."""
        own_id, older_id = self.id_named_by(key), self.format_1.id_named_by(key)
        own, older = self.by_id(own_id), None if older_id == own_id else self.by_id(older_id)
        if own and older and older.record.created_at <= own.record.created_at:
            return [own]
        return list(filter(None, [older, own]))

    def of_source(self, source_key: str) -> list[Entry]:
        """The current entries of one source, newest first, damaged ones too."""
        keys = dict.fromkeys(key for rooms in self.formats for key in _keys_in(rooms, source_key))
        entries = [entry for key in keys for entry in self.current_of(key)]
        return sorted(entries, key=lambda entry: entry.record.created_at, reverse=True)

    def versions_of(self, source_key: str) -> list[Entry]:
        """Every entry of one source, old versions included."""
        ids = {*self.index.ids(source_key), *(each.id for each in self.of_source(source_key))}
        return [e for e in self.entries(sorted(ids)) if e.record.key.source_key == source_key]

    def of_repository(self, source: str) -> list[Entry]:
        """Every entry from the Hub repository of this source, on whatever endpoint."""
        group = repository_group(source)
        return self.entries(self.index.ids(group)) if group else []

    def of_destination(self, root: str) -> list[Entry]:
        """Every entry of what was pushed to one place, under whatever tag."""
        return self.entries(self.index.ids(destination_group(root)))

    def is_current(self, entry: Entry) -> bool:
        key = entry.record.key
        if self.id_named_by(key) == entry.id:
            return True
        return self.is_current_in_format_1(entry) and entry.id in (
            each.id for each in self.current_of(key)
        )

    def is_current_in_format_1(self, entry: Entry) -> bool:
        """Is it what release 0.1.0 would hand out?"""
        return self.format_1.id_named_by(entry.record.key) == entry.id

    def make_current(self, entry: Entry) -> None:
        key = entry.record.key
        pointer, previous = self.pointer(key), self.id_named_by(key)
        if not is_format_1(entry.folder) and status_of(self.format_1.pins / str(key)):
            _put_pin(self.pins / str(key))  # Release 0.1.0 drops its pin with its own entry.
        while True:
            pointer.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError), replacing(pointer) as temporary:
                temporary.write_text(entry.id)
            cancel_removals(entry)
            if status_of(pointer):  # If not, a remover of the previous version deleted it.
                break
        fsync_path(self.keys)
        if previous and previous != entry.id:
            self.note_old_version(previous)

    def note_old_version(self, entry_id: str) -> None:
        """So that eviction comes to it without a survey."""
        with self.ledger.open() as tally:
            if len(tally.old) < 4 * QUEUE_LENGTH:
                tally.old[entry_id] = tally.current.pop(entry_id, time.time())

    def published_at(self, key: str) -> float:
        """When a key, given as text, last got a version; 0 if it has none."""
        times = [0.0]
        for rooms in self.formats:
            with contextlib.suppress(OSError):
                times.append(rooms.keys.joinpath(*key.split("-")).stat().st_mtime)
        return max(times)

    def rewrite(self, record: Record) -> Entry:
        """Replace what is known about an entry. Its files stay as they are."""
        earlier = self.by_id(record.id)
        if record.commit and earlier and not record.destination:
            record = _with_commits_of(earlier.record, record)
        entry = Entry(record, earlier.folder if earlier else self.checkpoints / record.id)
        replace_record(entry)
        return entry

    def remove(self, entry: Entry) -> None:
        """Remove an entry at a user's request, so its pins go too."""
        key = entry.record.key
        pins = [rooms.pins / entry.id for rooms in self.formats]
        if self.is_current(entry):
            pins.append(self.pins / str(key))
            older_id = self.format_1.id_named_by(key)
            if older_id == entry.id or not self.by_id(older_id):  # Or it holds that one still.
                pins.append(self.format_1.pins / str(key))
        self.remove_folder(entry.folder)
        self._drop_pins(pins)
        self._drop_dangling_pointers(key)

    def remove_folder(self, folder: Path) -> None:
        """Remove an entry even if it is in use, and leave its pins. Open maps stay valid."""
        for _ in range(_REMOVAL_ATTEMPTS):
            entry = self.by_id(folder.name)
            if not entry or self._remove_copies(entry, lambda: False):
                return
        raise StorageError(f"Cannot remove {folder}: other processes keep using it. Try again.")

    def remove_unless(self, entry: Entry, is_needed: Callable[[], bool]) -> bool:
        """Remove an entry, unless it is needed now or comes to be before it has gone."""
        if is_removed := self._remove_copies(entry, is_needed):
            self._drop_dangling_pointers(entry.record.key)
        return is_removed

    def remove_unrecorded(self, entry_id: str, is_needed: Callable[[], bool]) -> bool:
        if not (folder := self.unrecorded_folder(entry_id)):
            return False
        keys = self._keys_naming(entry_id)
        with storage_errors(self.root):
            is_removed = remove_files(
                _rooms_of(folder).staging,
                str(keys[0]) if keys else entry_id,
                folder,
                files_without_a_record(folder),
                lambda: is_needed() or not self.has_lost_its_record(entry_id),
            )
        if is_removed:
            with contextlib.suppress(OSError):
                folder.rmdir()
            self.blobs.drop_unlinked()
        return is_removed

    def _remove_copies(self, entry: Entry, unless: Callable[[], bool]) -> bool:
        return all(self._remove_files(each, unless) for each in self.copies_of(entry))

    def _remove_files(self, entry: Entry, unless: Callable[[], bool]) -> bool:
        """The record goes last, so that it still says what is fetchd's after a crash."""
        folder, key = entry.folder, str(entry.record.key)
        with storage_errors(self.root):
            if folder.is_symlink():
                raise StorageError(f"{folder} is a link that fetchd did not make. Remove it.")
            names = [*names_in(folder, TEMPORARY_NAME), *RECORD_NAMES]
            files = [*entry.paths, *(folder / name for name in names)]
            blobs = self.blobs.held_by(entry)
            statuses = filter(None, map(status_of, entry.paths))
            size = sum(status.st_size for status in statuses if status.st_nlink == 1)
            if not remove_files(_rooms_of(folder).staging, key, folder, files, unless):
                return False
            size += sum(
                s.st_size for each, s in blobs.items() if self.blobs.release(each, entry.id)
            )
            with self.ledger.open() as tally, contextlib.suppress(OSError):
                tally.add(-size, -1)
                folder.rmdir()  # Refused if it holds something of the user's.
            self._unindex(entry)
        return True

    def _unindex(self, entry: Entry) -> None:
        if not is_format_1(entry.folder):
            self.index.discard(entry.record)
            if status_of(entry.folder / RECORD_NAME):  # It was published again meanwhile.
                self.index.add(entry.record)

    def _drop_dangling_pointers(self, key: Key) -> None:
        for rooms in self.formats:
            with contextlib.suppress(OSError, StorageError):
                if status_of(rooms.pointer(key)):
                    self._drop_if_dangling(rooms, key)

    def _drop_if_dangling(self, rooms: Rooms, key: Key) -> None:
        with ticket(rooms.staging, str(key)) as delete:
            named = rooms.id_named_by(key)
            if not any(status_of(each.checkpoints / named / RECORD_NAME) for each in self.formats):
                delete(rooms.pointer(key))

    def pin(self, entry: Entry, pin: Pin = "source") -> None:
        """Once this returns, the entry is there and no evictor takes it, however far it had got."""
        key, is_older = entry.record.key, is_format_1(entry.folder)
        # The one kind of pin that release 0.1.0 respects.
        is_shared = is_older and pin == "source" and self.is_current_in_format_1(entry)
        rooms = self.format_1 if is_shared else self
        with storage_errors(self.root):
            _put_pin(rooms.pins / (entry.id if pin == "id" else str(key)))
            cancel_removals(entry)
            self.require(entry)
            if is_older and not is_shared:
                self._adopt(entry)
            if pin == "source" and not self.current_of(key):
                self.make_current(entry)  # Or the pin would hold nothing.
                self.require(entry)

    def _adopt(self, entry: Entry) -> None:
        from fetchd.cache.adoption import adopt  # A hit does without its imports.

        if len(self.copies_of(entry)) == 1:
            adopt(self, self.index, self.by_id(entry.id) or entry)
        key = entry.record.key
        if self.is_current(entry) and not self.by_id(self.id_named_by(key)):
            self.make_current(entry)  # The pointer of format 1 goes with the folder there.

    def unpin(self, entry: Entry) -> None:
        """Drop whatever pins hold it."""
        key, pins = str(entry.record.key), [rooms.pins / entry.id for rooms in self.formats]
        if self.is_current(entry):
            pins += [rooms.pins / key for rooms in self.formats]
        elif self.is_current_in_format_1(entry) and status_of(self.format_1.pins / key):
            with storage_errors(self.root):
                _put_pin(self.pins / key)  # For the newer version, which stays pinned.
            pins.append(self.format_1.pins / key)
        self._drop_pins(pins)
        with self.ledger.open() as tally:
            tally.surveyed_at = 0  # The last survey left it out of what can be evicted.

    def _drop_pins(self, paths: list[Path]) -> None:
        with storage_errors(self.root):
            for path in filter(status_of, paths):
                path.unlink(missing_ok=True)

    def _has_pin(self, name: str) -> bool:
        return any(status_of(rooms.pins / name) for rooms in self.formats)

    def follows(self, key: Key) -> bool:
        """Is the key pinned, so that the pin follows it to each new version?"""
        return self._has_pin(str(key))

    def pins_of(self, entry: Entry) -> list[Pin]:
        """What release 0.1.0 holds as pinned stays so, whatever has been fetched since."""
        pins: list[Pin] = []
        key = entry.record.key
        if self.follows(key) and (
            self.is_current(entry)
            or (self.is_current_in_format_1(entry) and status_of(self.format_1.pins / str(key)))
        ):
            pins.append("source")
        if self._has_pin(entry.id):
            pins.append("id")
        return pins

    def is_pinned(self, entry: Entry) -> bool:
        return bool(self.pins_of(entry))

    def is_id_pinned(self, entry_id: str) -> bool:
        """For an entry that has lost its record."""
        return any(map(self._has_pin, [entry_id, *map(str, self._keys_naming(entry_id))]))

    def awaits_pin(self, entry: Entry) -> bool:
        """Is it a pinned key's next version, whose publisher has yet to move the pointer?"""
        key = entry.record.key
        current = self.current_of(key) if self.follows(key) else []
        return bool(current) and current[-1].record.created_at < entry.record.created_at

    def touch(self, entry: Entry) -> None:
        note_use(entry)

    def require(self, entry: Entry) -> None:
        """After a touch or a pin: raises JustRemovedError if that came too late."""
        paths = [*entry.paths, entry.folder / RECORD_NAME]
        if is_past_saving(entry.folder) or not all(map(status_of, paths)):
            raise JustRemovedError.of(entry)

    def use(self, entry: Entry, pin: Pin | None = None) -> None:
        """The last step before an entry is handed out. Raises JustRemovedError."""
        self.touch(entry)
        if pin:
            self.pin(entry, pin)
        else:
            self.require(entry)

    def last_used(self, entry: Entry) -> float:
        folders = (rooms.checkpoints / entry.id for rooms in self._formats_of(entry.id))
        statuses = filter(None, (status_of(each, follow_symlinks=True) for each in folders))
        return max((status.st_mtime for status in statuses), default=entry.record.created_at)

    def whole_by_id(self, entry_id: str) -> Entry | None:
        entry = self.by_id(entry_id)
        return entry if entry and is_whole(entry) else None


class Snapshot(Cache):
    """For reading every entry. It lists the ids and pins once, instead of looking for each in both
    formats. So it misses later changes, and must never decide a removal."""

    def __init__(self, cache: Cache) -> None:
        super().__init__(cache.root, cache._max_bytes)
        self._pins = {name for rooms in self.formats for name in names_in(rooms.pins)}
        self._found: dict[str, list[Rooms]] = {}
        for rooms in self.formats:
            for entry_id in names_in(rooms.checkpoints, ID_NAME):
                self._found.setdefault(entry_id, []).append(rooms)

    def ids(self) -> list[str]:
        return sorted(self._found)

    def _formats_of(self, entry_id: str) -> Sequence[Rooms]:
        return self._found.get(entry_id, ())

    def _has_pin(self, name: str) -> bool:
        return name in self._pins


def _rooms_of(folder: Path) -> Rooms:
    return Rooms(folder.parent.parent)


def _keys_in(rooms: Rooms, source_key: str) -> list[Key]:
    return [Key(source_key, variant) for variant in names_in(rooms.keys / source_key, HASH_NAME)]


def _put_pin(path: Path) -> None:
    if not status_of(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        fsync_path(path.parent)


def report_of(cache: Cache, entry: Entry, tensors: bool = False) -> dict[str, Any]:
    pins = cache.pins_of(entry)
    status: CacheStatus = {
        "pinned": bool(pins),
        "pinned_by": pins,
        "current": cache.is_current(entry),
        "last_used": rfc3339(cache.last_used(entry)),
    }
    return {**checkpoint_report(entry, tensors=tensors), **status}


def is_inside_a_cache(path: Path) -> bool:
    """Of any cache, not only the one in use, and also by way of a link to one of its folders."""
    folders = Path(os.path.realpath(path.parent), path.name).parents
    found = (Rooms(folder) for folder in folders if folder.name in (FORMAT_1, FORMAT_2))
    return any(os.path.isdir(rooms.checkpoints) and os.path.isdir(rooms.keys) for rooms in found)


def _with_commits_of(earlier: Record, record: Record) -> Record:
    """A commit that changes only a README, say, does not make the one before it uncached."""
    if earlier.main_file != record.main_file:
        return record
    others = filter(None, {earlier.commit, *earlier.other_commits} - {record.commit})
    at_them_all = record.is_usual_choice and earlier.is_usual_choice
    return replace(record, other_commits=tuple(sorted(others)), is_usual_choice=at_them_all)
