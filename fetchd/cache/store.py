"""The cache folder. A name under checkpoints/ always holds a complete, checked entry.

    CACHEDIR.TAG
    v1/checkpoints/ID/       model.npz or model.ann1, files/, record
    v1/keys/FAMILY/VARIANT   the id of a key's current version
    v1/pins/KEY              present if the key is pinned
    v1/staging/, v1/locks/   unfinished pulls

No path is stored, so the folder can be moved. Reading never needs a write.
"""

import contextlib
import os
import re
import shutil
from pathlib import Path

from fetchd.cache.disk import fsync_path, names_in, replacing, storage_errors
from fetchd.cache.records import RECORD_NAME, encode_record, is_whole, read_entry
from fetchd.model.entry import Entry, Key, Record

FORMAT_FOLDER = "v1"
_CACHEDIR_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n# fetchd can fetch all this again.\n"


def is_inside_a_cache(path: Path) -> bool:
    """Of any cache, not only the one in use, and also by way of a link to one of its folders."""
    folders = Path(os.path.realpath(path.parent), path.name).parents
    caches = (Cache(folder.parent) for folder in folders if folder.name == FORMAT_FOLDER)
    return any(os.path.isdir(cache.checkpoints) and os.path.isdir(cache.keys) for cache in caches)


class Cache:
    def __init__(self, root: Path, max_bytes: int | None = None) -> None:
        self.root = root
        self._max_bytes = max_bytes
        base = root / FORMAT_FOLDER
        self.checkpoints = base / "checkpoints"
        self.keys = base / "keys"
        self.pins = base / "pins"
        self.staging = base / "staging"
        self.locks = base / "locks"

    @property
    def limit_bytes(self) -> int:
        if self._max_bytes is not None:
            return self._max_bytes
        volume = next(path for path in (self.root, *self.root.parents) if os.path.exists(path))
        return shutil.disk_usage(volume).total // 5

    def create(self) -> None:
        """A new root is private. Inside it the umask rules, so opening the root shares it all."""
        with storage_errors(self.root):
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not os.listdir(self.root):  # Never tell backups to skip a folder of the user's.
                (self.root / "CACHEDIR.TAG").write_text(_CACHEDIR_TAG)
            for folder in (self.checkpoints, self.keys, self.pins, self.staging, self.locks):
                folder.mkdir(parents=True, exist_ok=True)

    def by_id(self, entry_id: str) -> Entry | None:
        is_id = re.fullmatch("[0-9a-f]{12}", entry_id)
        return read_entry(self.checkpoints / entry_id) if is_id else None

    def entries(self) -> list[Entry]:
        """Every entry, old versions included."""
        return list(filter(None, map(self.by_id, sorted(names_in(self.checkpoints)))))

    def unreadable_ids(self) -> list[str]:
        """Entries whose record is gone or damaged. Everything else treats them as absent."""
        return [name for name in sorted(names_in(self.checkpoints)) if not self.by_id(name)]

    def current_ids(self, family: str) -> dict[str, str]:
        """The current id of each of a family's keys, by variant."""
        ids = {}
        for variant in names_in(self.keys / family):
            with contextlib.suppress(OSError, ValueError):
                ids[variant] = (self.keys / family / variant).read_text()
        return ids

    def family(self, family: str) -> list[Entry]:
        """The current entries of one source, newest first, damaged ones too."""
        entries = filter(None, map(self.by_id, self.current_ids(family).values()))
        return sorted(entries, key=lambda entry: entry.record.created_at, reverse=True)

    def is_current(self, entry: Entry) -> bool:
        key = entry.record.key
        return self.current_ids(key.family).get(key.variant) == entry.id

    def make_current(self, entry: Entry) -> None:
        pointer = self._pointer(entry.record.key)
        pointer.parent.mkdir(parents=True, exist_ok=True)
        with replacing(pointer) as temporary:
            temporary.write_text(entry.id)
        fsync_path(self.keys)

    def published_at(self, key: str) -> float:
        """When a key, given as text, last got a version; 0 if it has none."""
        try:
            return self.keys.joinpath(*key.split("-")).stat().st_mtime
        except OSError:
            return 0

    def rewrite(self, record: Record) -> Entry:
        """Replace what is known about an entry. Its files stay as they are."""
        folder = self.checkpoints / record.id
        with replacing(folder / RECORD_NAME) as temporary:
            temporary.write_bytes(encode_record(record))
        return Entry(record, folder)

    def remove(self, entry: Entry) -> None:
        with storage_errors(self.root):
            if self.is_current(entry):
                self._pointer(entry.record.key).unlink(missing_ok=True)
                self.unpin(entry)
            self.remove_folder(entry.folder)

    def remove_folder(self, folder: Path) -> None:
        """Only unlinks, so it works on a full disk, and open maps stay valid."""
        (folder / RECORD_NAME).unlink(missing_ok=True)  # First: the entry is absent from here on.
        shutil.rmtree(folder, ignore_errors=True)

    def pin(self, entry: Entry) -> None:
        with storage_errors(self.root):
            if not self._pin_path(entry).exists():
                self.pins.mkdir(exist_ok=True)
                self._pin_path(entry).touch()
                fsync_path(self.pins)

    def unpin(self, entry: Entry) -> None:
        with storage_errors(self.root):
            self._pin_path(entry).unlink(missing_ok=True)

    def is_pinned(self, entry: Entry) -> bool:
        """A pin follows its key, so it holds the current version only."""
        return os.path.exists(self._pin_path(entry)) and self.is_current(entry)

    def touch(self, entry: Entry) -> None:
        with contextlib.suppress(OSError):  # A read-only cache serves hits all the same.
            os.utime(entry.folder)

    def last_used(self, entry: Entry) -> float:
        try:
            return entry.folder.stat().st_mtime
        except OSError:
            return entry.record.created_at

    def whole_by_id(self, entry_id: str) -> Entry | None:
        entry = self.by_id(entry_id)
        return entry if entry and is_whole(entry) else None

    def _pointer(self, key: Key) -> Path:
        return self.keys / key.family / key.variant

    def _pin_path(self, entry: Entry) -> Path:
        return self.pins / str(entry.record.key)
