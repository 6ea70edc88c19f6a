"""Keeps the cache within its limit, least recently used first.

It deletes only what is provably fetchd's, and keeps whatever it has a doubt about: an entry whose
pins or last use cannot be read, or have changed since it was chosen.

A survey reads every record. The eviction that follows a pull in a large cache goes by the ledger,
which the last survey filled in, and reads only the entries that it may remove.

In checkpoints/, a file is fetchd's if the record of that folder's id names it. Elsewhere it must
have a name that fetchd gives. No link is followed, and a folder goes only once it is empty.
"""

import contextlib
import errno
import fcntl
import functools
import itertools
import math
import os
import stat
import time
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from fetchd.cache import staging
from fetchd.cache.blobs import shareable
from fetchd.cache.layout import HASH_NAME, KEY_NAME, is_format_1
from fetchd.cache.ledger import QUEUE_LENGTH, Tally
from fetchd.cache.records import RECORD_NAMES, files_without_a_record
from fetchd.cache.removal import TICKET_PREFIX, cancel_removal
from fetchd.cache.store import Cache
from fetchd.cache.usage import Usage
from fetchd.errors import StorageError
from fetchd.model.entry import Entry
from fetchd.runtime.disk import bytes_used, is_real_folder, names_in, storage_errors

GRACE_SECONDS = 3600  # A path that was printed stays valid for at least this long.
SUPERSEDED_KEPT = 2
RESUMABLE_SECONDS = 7 * 86400
SURVEYED_ENTRIES = 32  # So few cost little to read after each pull.
_SURVEY_SECONDS = 86400
_SURVEY_SECONDS_WHEN_OVER = 600  # What was loaded at the last survey may be free by now.
_TICKET_NAME = rf"{TICKET_PREFIX}[0-9a-f-]+\.[0-9a-f]{{16}}"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EINVAL, errno.EBADF)


# "recent": it would go, but was used in the last hour. "wanted": no rule is against it.
Reason = Literal["pinned", "loaded", "unreadable", "recent", "wanted"]


class Spared(NamedTuple):
    entry: Entry
    reason: Reason


class Pruned(msgspec.Struct, frozen=True):
    """What an eviction removed, or in a dry run would remove."""

    entries: list[Entry]
    leftovers: list[Path]  # Unfinished pulls, entries that cannot be read, and unused blobs.
    freed_bytes: int
    over_limit_bytes: int  # What is pinned, loaded or recently used exceeds the limit by this.
    spared: list[Spared] = []  # Only `prune` tells these.


class _Rules(msgspec.Struct, frozen=True):
    limit_bytes: int
    grace_seconds: float = GRACE_SECONDS
    max_idle_seconds: float = math.inf
    is_asked_for: bool = False  # If not, what a pull or release 0.1.0 could still use is kept.


def prune(
    cache: Cache,
    *,
    max_bytes: int | None = None,
    older_than_seconds: float | None = None,
    dry_run: bool = False,
) -> Pruned:
    """Evict at a user's request. A size or an age that they give outranks the hour of grace."""
    rules = _Rules(
        limit_bytes=cache.limit_bytes if max_bytes is None else max_bytes,
        grace_seconds=GRACE_SECONDS if max_bytes is None else 0,
        max_idle_seconds=math.inf if older_than_seconds is None else older_than_seconds,
        is_asked_for=True,
    )
    survey = _Survey(cache, rules, writes=not dry_run)
    pruned = survey.outcome(survey.victims) if dry_run else survey.carry_out()
    return msgspec.structs.replace(pruned, spared=list(survey.spared(pruned)))


def evict(cache: Cache) -> Pruned:
    """Evict down to the cache's limit, as each pull does when it is done."""
    rules = _Rules(cache.limit_bytes)
    tally = _read_tally(cache)
    if tally.count <= SURVEYED_ENTRIES or not _is_recent(tally, _SURVEY_SECONDS):
        return _Survey(cache, rules).carry_out()
    gone = _remove(cache, _unfinished(cache, rules)) + _evict_queued(cache, rules, tally)
    tally = _read_tally(cache)
    excess = max(0, tally.total_bytes - rules.limit_bytes)
    rest = Pruned([], [], 0, excess)
    if not tally.surveyed_at or (excess and _may_find_more(cache, tally)):
        rest = _Survey(cache, rules).carry_out()
    freed = sum(each.freed_bytes for each in gone) + rest.freed_bytes
    entries, leftovers = _kinds_of(gone)
    return Pruned(entries + rest.entries, leftovers + rest.leftovers, freed, rest.over_limit_bytes)


def evict_superseded(cache: Cache, latest: Entry) -> None:
    """A published or watched source can have a new version every second, so the hour of grace
    covers only the last few."""
    key = latest.record.key
    versions = [each for each in cache.versions_of(key.source_key) if each.record.key == key]
    evict_left_behind(cache, [each for each in versions if not cache.is_current(each)], latest)


def evict_left_behind(cache: Cache, versions: list[Entry], latest: Entry) -> None:
    """A lock on a file that `latest` shares says nothing of an older entry. One on its
    `files_folder` does."""
    shared = {file.sha256 for file in latest.record.files.values()}
    old = sorted(_candidates(cache, versions), key=lambda each: each.last_used)
    for _, last_used, entry in old[:-SUPERSEDED_KEPT]:
        files = entry.record.files
        spared = {entry.stored_files[name] for name in files if files[name].sha256 in shared}
        is_needed = functools.partial(_is_needed, cache, entry, last_used, spared)
        if not is_needed():
            cache.remove_unless(entry, is_needed)


def make_room(cache: Cache, incoming_bytes: int, lacking_bytes: int) -> None:
    """Evict now what would go after a pull anyway, but only if the pull then fits on the disk."""
    survey = _Survey(cache, _Rules(cache.limit_bytes - incoming_bytes))
    if survey.outcome(survey.victims).freed_bytes >= lacking_bytes:
        survey.carry_out()


class _Victim(msgspec.Struct, frozen=True):
    what: Entry | Path
    freed_bytes: int
    remove: Callable[[], bool]  # Looks again first, and gives False if it is spared.


class _Candidate(NamedTuple):
    is_current: bool  # Old versions go first.
    last_used: float
    entry: Entry


def _kinds_of(victims: list[_Victim]) -> tuple[list[Entry], list[Path]]:
    entries = [each.what for each in victims if isinstance(each.what, Entry)]
    return entries, [each.what for each in victims if isinstance(each.what, Path)]


class _Survey:
    """One look at everything in the cache, and what the rules would remove."""

    def __init__(self, cache: Cache, rules: _Rules, *, writes: bool = True) -> None:
        self._cache, self._rules = cache, rules
        # A blob is made after its entry, so one that is listed first has its entry listed too.
        self._blobs = {digest: cache.blobs.status(digest) for digest in cache.blobs.digests()}
        with cache.ledger.open() if writes else contextlib.nullcontext(Tally("")) as self._before:
            ids = cache.ids()
        self._entries = cache.entries(ids)
        self._usage = Usage(cache, self._entries)
        self._candidates = sorted(_candidates(cache, self._entries), key=lambda each: each[:2])
        self.victims = [
            *_unfinished(cache, rules),
            *_unrecorded(cache, set(ids) - {entry.id for entry in self._entries}),
            *self._unused_blobs(),
            *self._unwanted(),
        ]

    def outcome(self, gone: list[_Victim]) -> Pruned:
        entries, leftovers = _kinds_of(gone)
        self._usage.restore()
        released = [self._usage.release(entry.id) for entry in entries]
        freed = sum(each.freed_bytes for each in gone) + sum(each.disk_bytes for each in released)
        left = self._usage.total_bytes - sum(each.cache_bytes for each in released)
        return Pruned(entries, leftovers, freed, max(0, left - self._rules.limit_bytes))

    def carry_out(self) -> Pruned:
        try:
            gone = _remove(self._cache, self.victims)
        finally:
            _drop_unused_names(self._cache)
        pruned = self.outcome(gone)
        removed = {entry.id for entry in pruned.entries}
        self._candidates = [each for each in self._candidates if each.entry.id not in removed]
        with contextlib.suppress(OSError, StorageError):
            self._mend_indexes()
        self._fill_ledger()
        return pruned

    def spared(self, pruned: Pruned) -> Iterator[Spared]:
        gone = {entry.id for entry in pruned.entries}
        for is_current, last_used, entry in self._candidates:
            if entry.id not in gone:
                is_due = pruned.over_limit_bytes or not is_current
                reason = _why_needed(self._cache, entry, last_used)
                yield Spared(entry, reason or ("recent" if is_due else "wanted"))

    def _unused_blobs(self) -> Iterator[_Victim]:
        blobs = self._cache.blobs
        for digest, status in list(self._blobs.items()):
            if status and not self._usage.holds(status):
                del self._blobs[digest]
                size = status.st_size * (status.st_nlink == 1)
                yield _Victim(blobs.folder / digest, size, functools.partial(blobs.drop, digest))

    def _unwanted(self) -> Iterator[_Victim]:
        cache, rules = self._cache, self._rules
        excess = self._usage.total_bytes - rules.limit_bytes
        for candidate in self._candidates:
            _, last_used, entry = candidate
            is_needed = functools.partial(_is_needed, cache, entry, last_used)
            if _is_unwanted(cache, rules, candidate, excess) and not is_needed():
                yield _Victim(entry, 0, functools.partial(cache.remove_unless, entry, is_needed))
                excess -= self._usage.release(entry.id).cache_bytes

    def _mend_indexes(self) -> None:
        """After a kill, or a copy of the cache that kept no links or no empty files."""
        cache = self._cache
        cache.index.of_format_1()
        for _, _, entry in self._candidates:
            if not is_format_1(entry.folder):
                cache.index.add(entry.record)
                cache.blobs.add(entry, {each for each, _ in shareable(entry)} - self._blobs.keys())

    def _fill_ledger(self) -> None:
        cache, before = self._cache, self._before
        old, current = dict[str, float](), dict[str, float]()
        for is_current, last_used, entry in self._candidates if self._is_large else ():
            queue = current if is_current else old
            if len(queue) < QUEUE_LENGTH and not _is_needed(cache, entry, last_used):
                queue[entry.id] = last_used
        with cache.ledger.open() as tally:
            if tally.epoch == before.epoch:
                tally.base_bytes = self._usage.total_bytes - before.added_bytes
                tally.base_count = len(self._entries) - before.added_count
                tally.old = old | {k: v for k, v in tally.old.items() if k not in before.old}
                tally.current, tally.has_more = current, len(current) == QUEUE_LENGTH
                tally.surveyed_at = time.time() if self._is_large else 0

    @property
    def _is_large(self) -> bool:
        return len(self._entries) > SURVEYED_ENTRIES


def _candidates(cache: Cache, entries: list[Entry]) -> Iterator[_Candidate]:
    for entry in entries:
        with contextlib.suppress(StorageError):
            yield _Candidate(cache.is_current(entry), cache.last_used(entry), entry)


def _is_unwanted(cache: Cache, rules: _Rules, candidate: _Candidate, excess: int) -> bool:
    idle = max(0, time.time() - candidate.last_used)
    if idle >= rules.max_idle_seconds or (idle >= rules.grace_seconds and excess > 0):
        return True
    if idle >= GRACE_SECONDS and not candidate.is_current:
        with contextlib.suppress(StorageError):
            return rules.is_asked_for or not cache.is_current_in_format_1(candidate.entry)
    return False


def _read_tally(cache: Cache) -> Tally:
    with cache.ledger.open() as tally:
        return tally


def _is_recent(tally: Tally, seconds: float) -> bool:
    return 0 <= time.time() - tally.surveyed_at < seconds


def _evict_queued(cache: Cache, rules: _Rules, tally: Tally) -> list[_Victim]:
    """A use only moves an entry back, so those of the queue that had none are still the oldest."""
    gone = []
    for entry_id, noted in itertools.chain(tally.old.items(), tally.current.items()):
        if time.time() - noted < GRACE_SECONDS:
            continue
        with cache.ledger.open() as now:
            excess = now.total_bytes - rules.limit_bytes
            if not now.surveyed_at or (excess <= 0 and entry_id not in tally.old):
                break
            now.old.pop(entry_id, None)
            now.current.pop(entry_id, None)
        for candidate in _candidates(cache, cache.entries([entry_id])):
            is_current, last_used, entry = candidate
            if is_current and (entry_id in tally.old or last_used > noted):
                continue
            if _is_unwanted(cache, rules, candidate, excess):
                is_needed = functools.partial(_is_needed, cache, entry, last_used)
                remove = functools.partial(cache.remove_unless, entry, is_needed)
                freed = Usage(cache, [entry]).release(entry_id).disk_bytes
                gone += _remove(cache, [_Victim(entry, freed, remove)])
            elif not is_current:
                cache.note_old_version(entry_id)
    return gone


def _may_find_more(cache: Cache, tally: Tally) -> bool:
    """Could a survey evict what the ledger's queue could not?"""
    if not _is_recent(tally, _SURVEY_SECONDS_WHEN_OVER):
        return True
    for entry_id, noted in itertools.islice(tally.current.items(), 1):
        entry = cache.by_id(entry_id)
        return entry is None or cache.last_used(entry) < noted  # Someone has set dates back.
    return tally.has_more


def _is_needed(cache: Cache, entry: Entry, last_used: float, ignored: Container[Path] = ()) -> bool:
    return _why_needed(cache, entry, last_used, ignored) is not None


def _why_needed(
    cache: Cache, entry: Entry, last_used: float, ignored: Container[Path] = ()
) -> Reason | None:
    try:
        paths = (
            path for copy in cache.copies_of(entry) for path in (copy.files_folder, *copy.paths)
        )
        if cache.awaits_pin(entry) or cache.is_pinned(entry):
            return "pinned"
        if not is_real_folder(entry.folder):
            return "unreadable"
        if any(_is_loaded(path) for path in paths if path not in ignored):
            return "loaded"
        return "recent" if cache.last_used(entry) > last_used else None
    except (OSError, StorageError):
        return "unreadable"


def _is_loaded(path: Path) -> bool:
    """`open_entry` holds a shared lock for as long as its file or a map of it lives. A lock is
    on the file and not on its name, so it spares every entry that shares the file."""
    with contextlib.suppress(FileNotFoundError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in _NO_LOCKS
        finally:
            os.close(descriptor)
    return False


def _bytes_freed_by(paths: list[Path]) -> int:
    total = 0
    for path in paths:
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := path.lstat()).st_mode) and status.st_nlink == 1:
                total += status.st_size
    return total


def _unfinished(cache: Cache, rules: _Rules) -> list[_Victim]:
    victims = []
    for folder in (each for rooms in cache.formats for each in staging.all_folders(rooms)):
        with contextlib.suppress(OSError, StorageError):
            if _is_leftover(cache, folder, rules):
                size = unfinished_bytes(folder)
                victims.append(
                    _Victim(folder, size, functools.partial(_sweep, cache, folder, rules))
                )
    return victims


def unfinished_bytes(folder: Path) -> int:
    """What removing a staging folder frees."""
    with contextlib.suppress(FileNotFoundError):  # Another pull has taken it over.
        return sum(map(_unshared_bytes, staging.contents(folder).own))
    return 0


def _unshared_bytes(path: Path) -> int:
    """Unfinished work may hold links to the files of entries."""
    files = path.rglob("*") if path.is_dir() else [path]
    return sum(bytes_used(each) for each in files if _bytes_freed_by([each]))


def _unrecorded(cache: Cache, ids: set[str]) -> list[_Victim]:
    victims = []
    for entry_id in ids:
        with contextlib.suppress(OSError, StorageError):
            folder = cache.unrecorded_folder(entry_id)
            if folder and not _is_unrecorded_needed(cache, folder):
                is_needed = functools.partial(_is_unrecorded_needed, cache, folder)
                files = set(files_without_a_record(folder)) - {folder / n for n in RECORD_NAMES}
                remove = functools.partial(cache.remove_unrecorded, entry_id, is_needed)
                victims.append(_Victim(folder, _bytes_freed_by(list(files)), remove))
    return victims


def _is_leftover(cache: Cache, folder: Path, rules: _Rules) -> bool:
    """Partial work goes once its writer is gone or silent, unless a pull may yet resume it."""
    if staging.is_at_work(folder):
        return False
    idle = staging.idle_seconds(folder)
    is_overtaken = cache.published_at(staging.key_of(folder)) >= time.time() - idle
    return is_overtaken or idle >= RESUMABLE_SECONDS or rules.is_asked_for


def _sweep(cache: Cache, folder: Path, rules: _Rules) -> bool:
    return _is_leftover(cache, folder, rules) and staging.sweep(folder)


def _is_unrecorded_needed(cache: Cache, folder: Path) -> bool:
    return staging.idle_seconds(folder) < GRACE_SECONDS or cache.is_id_pinned(folder.name)


def _remove(cache: Cache, victims: list[_Victim]) -> list[_Victim]:
    """One that cannot be removed does not keep the others. If none can, that is an error."""
    gone, failure = [], None
    for each in victims:
        try:
            with storage_errors(cache.root):
                if each.remove():
                    gone.append(each)
        except StorageError as error:
            failure = error
    if failure and not gone:
        raise failure
    return gone


def _drop_unused_names(cache: Cache) -> None:
    kinds: list[tuple[Path, str, float, Callable[[Path], object]]] = [
        (cache.locks, KEY_NAME, GRACE_SECONDS, _drop_lock),
        (cache.keys, HASH_NAME, GRACE_SECONDS, Path.rmdir),  # Refused if it still has keys.
        *((rooms.staging, _TICKET_NAME, 60, cancel_removal) for rooms in cache.formats),
    ]
    for folder, pattern, seconds, remove in kinds:
        for name in names_in(folder, pattern):
            with contextlib.suppress(OSError):
                status = (folder / name).lstat()
                if time.time() - status.st_mtime > seconds and not stat.S_ISLNK(status.st_mode):
                    remove(folder / name)


def _drop_lock(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(8) in (b"", b"process "):
            path.unlink()
