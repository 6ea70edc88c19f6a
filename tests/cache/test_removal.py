"""fetchd deletes only what it made, and only while nobody needs it."""

import contextlib
import errno
import fcntl
import itertools
import os
import shutil
import threading
import time
from pathlib import Path

import pytest

import fetchd
from fetchd.cache.eviction import evict, prune
from fetchd.cache.records import find_damage
from fetchd.cache.removal import open_entry
from fetchd.cache.staging import Staging
from fetchd.cache.store import Cache
from tests.support.caching import (
    DAY,
    assert_untouched,
    cached_ids,
    edit_byte,
    failing_with,
    make_old,
    plant_users_files,
    pull_expecting,
    refusing_writes,
    retrain,
    serve,
    unfinished,
    version,
)

V1 = version(1)
CALLS = [(os, name) for name in ("stat", "listdir", "mkdir", "rename", "unlink", "rmdir")]
CALLS += [(fcntl, "flock"), (Path, "read_bytes"), (Path, "open")]


@pytest.fixture
def cache(cache_dir):
    return Cache(cache_dir, max_bytes=1)


@pytest.fixture
def entry(origin, cache_dir):
    origin.add("ckpt/sub/vocab.txt", "a b c")
    return fetchd.pull_sync(serve(origin, V1), files="sub/vocab.txt")


@pytest.mark.parametrize(
    "command",
    [("prune", "--max-size", "0"), ("rm", "--all", "-y"), ("verify", "--repair")],
    ids=lambda command: command[0],
)
def test_a_users_files_outlive_every_command(entry, cache_dir, run_cli, command):
    planted = plant_users_files(entry)
    edit_byte(entry.path, entry.tensors["a"].offset)
    make_old(cache_dir, 30 * DAY)
    assert run_cli(*command).returncode == 0
    assert_untouched(planted)
    assert entry.path.exists() == (command[0] == "verify")
    assert pull_expecting(entry.source, V1, files="sub/vocab.txt").path == entry.path
    assert_untouched(planted)


def test_nothing_is_deleted_through_a_link(entry, cache, tmp_path):
    moved = (entry.folder / "files").rename(tmp_path / "moved")
    (entry.folder / "files").symlink_to(moved)
    cache.remove(entry)
    assert (entry.folder / "files/sub/vocab.txt").read_text() == "a b c"
    assert not entry.path.exists()


def test_an_entry_that_was_moved_and_linked_is_the_users(entry, cache, tmp_path):
    entry.folder.symlink_to(entry.folder.rename(tmp_path / "moved"))
    assert not prune(cache, max_bytes=0).entries
    with pytest.raises(fetchd.StorageError, match="is a link"):
        cache.remove(entry)
    assert not find_damage(entry)


def test_a_users_file_in_unfinished_work_stays_where_it_is(entry, cache):
    first = Staging.create(cache, entry.record.key, resume=False)
    first.journal.write_text("work")
    first.keep()
    (folder,) = unfinished(cache.root)
    (folder / "spools/notes.txt").write_text("mine")
    second = Staging.create(cache, entry.record.key, resume=True)
    assert second.journal.read_text() == "work"
    second.discard()
    prune(cache)
    assert [path for path in cache.staging.rglob("*") if path.is_file()] == [
        folder / "spools/notes.txt"
    ]


def test_a_pinned_entry_stays_when_its_record_is_damaged(entry, cache):
    cache.pin(entry)
    (entry.folder / "record").write_bytes(b"")
    make_old(cache.root, DAY)
    prune(cache, max_bytes=0)
    assert entry.path.exists()


@contextlib.contextmanager
def at_step(number, act, *, also_after=False):
    """Call `act` at this file call of this thread. Gives a list that holds its result."""
    steps, results, thread = itertools.count(), [], threading.current_thread()

    def step():
        if threading.current_thread() is thread and next(steps) == number:
            results.append(None)
            results[0] = act()

    def counted(function):
        def call(*arguments, **keywords):
            step()
            result = function(*arguments, **keywords)
            if also_after and function.__name__ == "flock":
                step()
            return result

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in CALLS:
            patch.setattr(owner, name, counted(getattr(owner, name)))
        yield results


def at_each_step_of_eviction(entry, cache, act):
    """Stops an evictor at each step in turn. Yields what `act` gave, once it has gone on."""
    start = shutil.copytree(cache.root, cache.root.with_name("start"))
    for number in itertools.count():
        shutil.rmtree(cache.root)
        shutil.copytree(start, cache.root)
        os.utime(entry.folder, (time.time() - DAY,) * 2)
        with (
            at_step(number, act, also_after=True) as results,
            contextlib.suppress(fetchd.StorageError),
        ):
            evict(cache)
        if not results:
            assert number > 20
            return
        yield results[0]


@pytest.mark.parametrize("pin", [False, True])
def test_a_pull_has_its_entry_wherever_the_evictor_is_stopped(entry, cache, pin):
    def pull():
        return fetchd.pull_sync(entry.source, files="sub/vocab.txt", pin=pin)

    for pulled in at_each_step_of_eviction(entry, cache, pull):
        assert not find_damage(cache.by_id(pulled.id))
        assert (cache.is_current(pulled), cache.is_pinned(pulled)) == (True, pin)


def test_a_new_version_keeps_its_pointer_wherever_the_evictor_is_stopped(origin, entry, cache):
    retrain(origin, V1)
    for pulled in at_each_step_of_eviction(entry, cache, lambda: fetchd.pull_sync(entry.source)):
        assert cache.is_current(pulled)


def test_what_is_opened_in_time_stays(entry, cache):
    def load():
        with contextlib.suppress(fetchd.NotCachedError):
            return open_entry(entry)

    for file in filter(None, at_each_step_of_eviction(entry, cache, load)):
        with file:
            assert not find_damage(entry)


def test_a_load_that_meets_an_evictors_probe_is_still_protected(entry, cache, origin):
    with entry.path.open("rb") as probe:
        fcntl.flock(probe, fcntl.LOCK_EX)
        before = set(threading.enumerate())
        file = open_entry(entry)
        waiting = set(threading.enumerate()) - before
    for thread in waiting:
        thread.join(10)
    with file:
        assert not prune(cache, max_bytes=0).entries


def test_on_a_full_disk_a_pin_holds_or_fails(entry, cache, monkeypatch):
    monkeypatch.setattr("fetchd.cache.removal.ticket", failing_with(errno.ENOSPC))

    def pin():
        with contextlib.suppress(fetchd.NotCachedError):
            return fetchd.pull_sync(entry.id, pin=True)

    outcomes = [
        (pinned is not None, entry.path.exists())
        for pinned in at_each_step_of_eviction(entry, cache, pin)
    ]
    assert {(True, True), (False, False)} <= set(outcomes)
    assert (True, False) not in outcomes


def test_removal_needs_no_room(entry, cache):
    with refusing_writes(cache.root, errno.ENOSPC, allow=["os.remove", "os.rmdir"]):
        cache.remove(entry)
    assert not entry.folder.exists()


@pytest.mark.parametrize("held_by", ["source", "id", "load"])
def test_no_failed_call_loses_what_is_held(entry, cache, held_by):
    with (
        open_entry(entry)
        if held_by == "load"
        else contextlib.nullcontext(cache.pin(entry, held_by))
    ):
        for number in itertools.count():
            os.utime(entry.folder, (time.time() - DAY,) * 2)
            with (
                at_step(number, failing_with(errno.ESTALE)) as failed,
                contextlib.suppress(fetchd.StorageError),
            ):
                evict(cache)
            assert cached_ids(cache.root) == {entry.id}
            if not failed:
                break
    assert number > 8


def test_a_failed_read_is_not_reported_as_absence(entry, monkeypatch):
    monkeypatch.setattr(Path, "open", failing_with(errno.EMFILE))
    for name in (entry.id, entry.source):
        with pytest.raises(fetchd.StorageError, match="Too many open files"):
            fetchd.pull_sync(name, offline=True)
