"""Keeps the cache within its limit, least recently used first. It only ever unlinks."""

import contextlib
import fcntl
import shutil
import time
from pathlib import Path

import msgspec

from fetchd.cache.disk import bytes_used, names_in, storage_errors
from fetchd.cache.staging import idle_seconds, is_abandoned
from fetchd.cache.store import Cache
from fetchd.model.entry import Entry

GRACE_SECONDS = 3600  # A path that was printed stays valid for at least this long.
RESUMABLE_SECONDS = 7 * 86400


class Pruned(msgspec.Struct, frozen=True):
    entries: list[Entry]
    freed_bytes: int
    over_limit_bytes: int  # What is pinned, loaded or recently used exceeds the limit by this.


def prune(
    cache: Cache,
    *,
    max_bytes: int | None = None,
    older_than_seconds: float | None = None,
    dry_run: bool = False,
) -> Pruned:
    """What a user asked for. A size or an age that they give outranks the hour of grace."""
    explicit = max_bytes is not None or older_than_seconds is not None
    return _collect(
        cache,
        limit_bytes=cache.limit_bytes if max_bytes is None else max_bytes,
        max_idle_seconds=older_than_seconds,
        grace_seconds=0 if explicit else GRACE_SECONDS,
        resumable_seconds=0,
        dry_run=dry_run,
    )


def evict(cache: Cache, *, incoming_bytes: int = 0) -> Pruned:
    """What a pull does by itself."""
    return _collect(
        cache, cache.limit_bytes - incoming_bytes, None, GRACE_SECONDS, RESUMABLE_SECONDS
    )


def _collect(
    cache: Cache,
    limit_bytes: int,
    max_idle_seconds: float | None,
    grace_seconds: float,
    resumable_seconds: float,
    dry_run: bool = False,
) -> Pruned:
    entries = sorted(cache.entries(), key=cache.last_used)
    leftovers = _leftovers(cache, entries, resumable_seconds)
    freed = sum(map(bytes_used, leftovers))
    current = {id_ for family in names_in(cache.keys) for id_ in cache.current_ids(family).values()}
    excess = sum(entry.disk_bytes for entry in entries) - limit_bytes
    doomed = []
    for entry in sorted(entries, key=lambda entry: entry.id in current):  # Old versions first.
        idle = time.time() - cache.last_used(entry)
        expired = max_idle_seconds is not None and idle >= max_idle_seconds
        superseded = entry.id not in current and idle >= GRACE_SECONDS
        unwanted = excess > 0 or expired or superseded
        recent = grace_seconds > 0 and idle < grace_seconds
        if unwanted and not (recent or cache.is_pinned(entry) or _is_loaded(entry)):
            doomed.append(entry)
            excess -= entry.disk_bytes
            freed += entry.disk_bytes
    if not dry_run:
        with storage_errors(cache.root):
            for folder in leftovers:
                shutil.rmtree(folder, ignore_errors=True)
            for entry in doomed:
                cache.remove(entry)
            _drop_unused_names(cache)
    return Pruned(doomed, freed, max(0, excess))


def _leftovers(cache: Cache, entries: list[Entry], resumable_seconds: float) -> list[Path]:
    """Partial pulls that nobody will finish, and entries whose record is gone or damaged."""
    partial = [cache.staging / name for name in names_in(cache.staging)]
    unreadable = set(names_in(cache.checkpoints)) - {entry.id for entry in entries}
    return [
        folder
        for folder in partial
        if idle_seconds(folder)
        >= (resumable_seconds if is_abandoned(folder) else RESUMABLE_SECONDS)
    ] + [
        cache.checkpoints / name
        for name in unreadable
        if idle_seconds(cache.checkpoints / name) >= GRACE_SECONDS and not cache.by_id(name)
    ]


def _drop_unused_names(cache: Cache) -> None:
    for folder, remove in ((cache.locks, Path.unlink), (cache.keys, Path.rmdir)):
        for name in names_in(folder):
            with contextlib.suppress(OSError):  # rmdir refuses a family that still has keys.
                if time.time() - (folder / name).stat().st_mtime > GRACE_SECONDS:
                    remove(folder / name)


def _is_loaded(entry: Entry) -> bool:
    """`Entry.open` holds a shared lock for as long as its file or a map of it lives."""
    try:
        with entry.path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
