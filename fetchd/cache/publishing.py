"""Turns finished staging files into an entry that survives a crash at any step.

The order is: write, fsync, rename, fsync the folder, and the key's pointer last. A crash may
leave an entry that no key names, which eviction collects, but never a key without its entry.
"""

import contextlib
import errno
import filecmp
import hashlib
import itertools
import os
from collections.abc import Mapping
from pathlib import Path

import msgspec

from fetchd.cache.damage import find_damage
from fetchd.cache.disk import fsync_path
from fetchd.cache.records import RECORD_NAME, encode_record
from fetchd.cache.staging import Staging
from fetchd.cache.store import Cache
from fetchd.model.entry import Entry, Record


def publish(
    cache: Cache,
    staging: Staging,
    record: Record,
    side_files: Mapping[str, Path],
    *,
    current: bool = True,
) -> Entry:
    """Publish `staging.data` and the side files. The id comes from the contents, so a version
    that is fetched twice keeps its id and its path."""
    for path in (staging.data, *side_files.values()):
        fsync_path(path)  # The slow step comes while a crash still leaves the work resumable.
    draft = Entry(record, staging.scratch_path())
    for name, path in side_files.items():
        draft.files[name].parent.mkdir(parents=True, exist_ok=True)
        path.rename(draft.files[name])
    draft.folder.mkdir(exist_ok=True)
    staging.data.rename(draft.path)
    ids = (_content_id(record, salt) for salt in itertools.count())
    drafts = (Entry(msgspec.structs.replace(record, id=each), draft.folder) for each in ids)
    entry = next(filter(None, (_claim(cache, each) for each in drafts)))
    if current:
        cache.make_current(entry)
    return entry


def _content_id(record: Record, salt: int) -> str:
    files = {name: (file.size, file.crc) for name, file in record.files.items()}
    contents = (record.key, record.stored, record.frame_crc, record.annotations, files, salt)
    return hashlib.sha256(msgspec.msgpack.encode(contents, order="sorted")).hexdigest()[:12]


def _claim(cache: Cache, draft: Entry) -> Entry | None:
    """Publish under the draft's id, or give None if other contents with equal CRCs have it."""
    folder = cache.checkpoints / draft.id
    while True:
        if existing := cache.whole_by_id(draft.id):
            with contextlib.suppress(FileNotFoundError):  # It is being removed.
                if _same_contents(existing, draft):
                    return cache.rewrite(draft.record)
                if not find_damage(existing):
                    return None
        if folder.exists() and (existing or not cache.whole_by_id(draft.id)):
            cache.remove_folder(folder)
            if folder.exists() and not cache.whole_by_id(draft.id):
                return None  # NFS keeps the names of files that are open.
        if _move_in(draft, folder):
            return Entry(draft.record, folder)


def _move_in(draft: Entry, folder: Path) -> bool:
    (draft.folder / RECORD_NAME).write_bytes(encode_record(draft.record))
    for path in (*draft.folder.rglob("*"), draft.folder):
        fsync_path(path)
    try:
        os.rename(draft.folder, folder)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            return False  # Another process got there first.
        raise
    fsync_path(folder.parent)
    return True


def _same_contents(one: Entry, other: Entry) -> bool:
    pairs = [
        (one.path, other.path),
        *((one.files[name], path) for name, path in other.files.items()),
    ]
    return all(filecmp.cmp(first, second, shallow=False) for first, second in pairs)
