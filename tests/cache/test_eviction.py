"""The cache keeps to its limit, and spares what is pinned, loaded or was just used."""

import gc
import shutil

import pytest

import fetchd
from fetchd.cache.eviction import prune
from fetchd.cache.store import Cache
from fetchd.events import Notice
from tests.support.caching import (
    DAY,
    HOUR,
    MINUTE,
    cached_ids,
    make_old,
    pull_expecting,
    retrain,
    serve,
    unfinished,
    version,
)
from tests.support.checkpoints import assert_same_tensors
from tests.support.children import child_pull, exit_code

V1 = version(1, elements=8000)  # Just under 100 kB in the cache.


@pytest.fixture
def cache(cache_dir):
    return Cache(cache_dir)


@pytest.fixture
def cached(origin, cache_dir):
    def pull(folder, idle_seconds, **keywords):
        entry = fetchd.pull_sync(serve(origin, V1, folder), **keywords)
        make_old(entry.folder, idle_seconds)
        return entry

    return pull


def test_the_default_limit_is_a_fifth_of_the_volume(cache, tmp_path):
    assert cache.limit_bytes == shutil.disk_usage(tmp_path).total // 5


def test_the_least_recently_used_goes_first(cached, cache_dir, monkeypatch):
    used_again, _, newer = cached("a", 3 * DAY), cached("b", 2 * DAY), cached("c", DAY)
    fetchd.pull_sync(used_again.source, offline=True)
    monkeypatch.setenv("FETCHD_MAX_SIZE", "300kB")
    newest = cached("d", 0)
    assert cached_ids(cache_dir) == {used_again.id, newer.id, newest.id}


def test_when_nothing_can_go_the_limit_is_exceeded_with_a_warning(cached, cache_dir, monkeypatch):
    pinned, recent = cached("pinned", DAY, pin=True), cached("recent", 59 * MINUTE)
    loaded = cached("loaded", 0)
    tensor = fetchd.load_checkpoint_sync(loaded.id)["a"]
    make_old(loaded.folder, DAY)
    monkeypatch.setenv("FETCHD_MAX_SIZE", "1kB")
    events = []
    newest = cached("newest", 0, on_event=events.append)
    assert cached_ids(cache_dir) == {pinned.id, recent.id, loaded.id, newest.id}
    assert any(isinstance(event, Notice) and "over its limit" in event.message for event in events)
    del tensor
    gc.collect()
    assert [entry.id for entry in prune(Cache(cache_dir, 1000)).entries] == [loaded.id]


def test_a_pin_follows_its_key_and_the_old_version_is_collected(origin, cached, cache, cache_dir):
    old = cached("ckpt", 0, pin=True)
    new = pull_expecting(old.source, retrain(origin, V1))
    assert (cache.is_pinned(old), cache.is_pinned(new)) == (False, True)
    assert not prune(cache).entries  # A path that was printed lasts for an hour.
    make_old(cache_dir, 2 * HOUR)
    other = cached("other", 0)
    assert cached_ids(cache_dir) == {new.id, other.id}
    prune(cache, max_bytes=0)
    assert cached_ids(cache_dir) == {new.id}
    cache.unpin(new)
    prune(cache, max_bytes=0)
    assert not cached_ids(cache_dir)


def test_a_pin_follows_a_request_that_another_spelling_used_to_answer(origin, cached, cache):
    url = cached("ckpt", 0).source + "manifest.json"
    fetchd.pull_sync(url, pin=True)
    assert cache.is_pinned(pull_expecting(url, retrain(origin, V1)))


def test_a_copy_is_not_evicted_while_it_is_revalidated(origin, cached, cache_dir):
    entry = cached("ckpt", DAY)
    origin.hook("ckpt/c", lambda _: prune(Cache(cache_dir, max_bytes=1)))
    pull_expecting(entry.source, V1)


def test_old_versions_go_before_current_ones(origin, cached, cache):
    cached("other", DAY)
    old = cached("ckpt", 0)
    pull_expecting(old.source, retrain(origin, V1))
    assert [entry.id for entry in prune(cache, max_bytes=200_000).entries] == [old.id]


def test_an_age_removes_what_is_that_old_and_nothing_that_was_just_used(cached, cache_dir):
    old, recent = cached("old", 20 * MINUTE), cached("recent", MINUTE)
    over_its_limit = Cache(cache_dir, max_bytes=1000)
    pruned = prune(over_its_limit, older_than_seconds=10 * MINUTE, dry_run=True)
    assert (pruned.entries[0].id, pruned.freed_bytes) == (old.id, old.disk_bytes)
    assert cached_ids(cache_dir) == {old.id, recent.id}
    prune(over_its_limit, older_than_seconds=10 * MINUTE)
    assert cached_ids(cache_dir) == {recent.id}


def test_pruning_leaves_a_running_pull_alone(origin, cache, cache_dir):
    origin.hang("ckpt/c")
    with child_pull(url := serve(origin, V1), cache_dir) as process:
        origin.wait_until(lambda: origin.requests("ckpt/c"))
        prune(cache, max_bytes=0)
        assert unfinished(cache_dir)
        origin.resume()
        assert exit_code(process) == 0
    pull_expecting(url, V1, offline=True)


def test_an_entry_without_a_record_is_collected(cached, cache):
    entry = cached("ckpt", 0)
    (entry.folder / "record").unlink()
    make_old(entry.folder, 2 * HOUR)
    assert prune(cache).freed_bytes == entry.disk_bytes
    assert not entry.folder.exists()


def test_loaded_tensors_outlive_updates_and_removal_and_edits_stay_private(origin, cache):
    url = serve(origin, V1)
    kept, edited = fetchd.load_checkpoint_sync(url), fetchd.load_checkpoint_sync(url)
    edited["a"][:] = 0
    pull_expecting(url, retrain(origin, V1))
    for entry in cache.entries():
        cache.remove(entry)
    assert not kept.path.exists()
    assert_same_tensors(kept, V1)


def test_rm_of_a_source_takes_every_copy_of_it_and_no_other(origin, cached, cache_dir, run_cli):
    other, url = cached("ckpt2", 0), cached("ckpt", 0, pin=True).source
    fetchd.pull_sync(url, include="a", format="ann1")
    retrain(origin, V1)
    fetchd.pull_sync(url + "manifest.json")
    assert len(cached_ids(cache_dir)) == 4
    assert run_cli("rm", url).returncode == 0
    assert cached_ids(cache_dir) == {other.id}
    assert not Cache(cache_dir).is_pinned(fetchd.pull_sync(url))
