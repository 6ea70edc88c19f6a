"""Keeps the cache within its limit, least recently used first. It only ever unlinks."""

import contextlib
import fcntl
import math
import shutil
import time
from pathlib import Path

import msgspec

from fetchd.cache import staging
from fetchd.cache.disk import bytes_used, names_in, storage_errors
from fetchd.cache.store import Cache
from fetchd.model.entry import Entry

GRACE_SECONDS = 3600  # A path that was printed stays valid for at least this long.
RESUMABLE_SECONDS = 7 * 86400
SILENT_SECONDS = 600  # A pull that is still at work writes more often than this.


class Pruned(msgspec.Struct, frozen=True):
    entries: list[Entry]
    leftovers: list[Path]  # Unfinished pulls, and entries that cannot be read.
    freed_bytes: int
    over_limit_bytes: int  # What is pinned, loaded or recently used exceeds the limit by this.


class _Rules(msgspec.Struct, frozen=True):
    limit_bytes: int
    grace_seconds: float = GRACE_SECONDS
    max_idle_seconds: float = math.inf
    keeps_resumable: bool = True


def prune(
    cache: Cache,
    *,
    max_bytes: int | None = None,
    older_than_seconds: float | None = None,
    dry_run: bool = False,
) -> Pruned:
    """What a user asked for. A size or an age that they give outranks the hour of grace."""
    rules = _Rules(
        limit_bytes=cache.limit_bytes if max_bytes is None else max_bytes,
        grace_seconds=GRACE_SECONDS if max_bytes is None else 0,
        max_idle_seconds=math.inf if older_than_seconds is None else older_than_seconds,
        keeps_resumable=False,
    )
    chosen = _choose(cache, rules)
    return chosen if dry_run else _remove(cache, chosen)


def evict(cache: Cache) -> Pruned:
    """What a pull does by itself when it is done."""
    return _remove(cache, _choose(cache, _Rules(cache.limit_bytes)))


def make_room(cache: Cache, incoming_bytes: int, lacking_bytes: int) -> None:
    """Evict now what would go after a pull anyway, but only if the pull then fits on the disk."""
    chosen = _choose(cache, _Rules(cache.limit_bytes - incoming_bytes))
    if chosen.freed_bytes >= lacking_bytes:
        _remove(cache, chosen)


def _choose(cache: Cache, rules: _Rules) -> Pruned:
    entries = cache.entries()
    current = {id_ for family in names_in(cache.keys) for id_ in cache.current_ids(family).values()}
    idle = {entry.id: max(0, time.time() - cache.last_used(entry)) for entry in entries}
    excess = sum(entry.disk_bytes for entry in entries) - rules.limit_bytes
    doomed = []
    # Old versions go first.
    for entry in sorted(entries, key=lambda entry: (entry.id in current, -idle[entry.id])):
        is_unwanted = (
            idle[entry.id] >= rules.max_idle_seconds
            or (idle[entry.id] >= rules.grace_seconds and excess > 0)
            or (idle[entry.id] >= GRACE_SECONDS and entry.id not in current)
        )
        if is_unwanted and not (cache.is_pinned(entry) or _is_loaded(entry)):
            doomed.append(entry)
            excess -= entry.disk_bytes
    leftovers = [each for each in staging.all_folders(cache) if _is_leftover(cache, each, rules)]
    leftovers += _long_unreadable(cache, set(idle))
    freed = sum(entry.disk_bytes for entry in doomed) + sum(map(bytes_used, leftovers))
    return Pruned(doomed, leftovers, freed, max(0, excess))


def _is_leftover(cache: Cache, folder: Path, rules: _Rules) -> bool:
    """Partial work goes once its writer is gone or silent, unless a pull may yet resume it."""
    idle = staging.idle_seconds(folder)
    if idle < SILENT_SECONDS and not staging.is_abandoned(folder):
        return False
    is_overtaken = cache.published_at(staging.key_of(folder)) >= time.time() - idle
    return is_overtaken or idle >= RESUMABLE_SECONDS or not rules.keeps_resumable


def _long_unreadable(cache: Cache, readable: set[str]) -> list[Path]:
    folders = [cache.checkpoints / name for name in set(names_in(cache.checkpoints)) - readable]
    return [
        folder
        for folder in folders
        if staging.idle_seconds(folder) >= GRACE_SECONDS and not cache.by_id(folder.name)
    ]


def _remove(cache: Cache, chosen: Pruned) -> Pruned:
    with storage_errors(cache.root):
        for folder in chosen.leftovers:
            if folder.parent == cache.staging:
                staging.sweep(folder)
            else:
                shutil.rmtree(folder, ignore_errors=True)
        for entry in chosen.entries:
            cache.remove(entry)
        _drop_unused_names(cache)
    return chosen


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
