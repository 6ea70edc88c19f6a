"""`watch` gives the current version and each new one, whatever happens to the origin."""

import asyncio
import contextlib
import gc
import os
import threading
import time

import numpy as np
import pytest

import fetchd
from fetchd.events import Finished, Notice
from tests.support.caching import crc_twin, flip_byte, retrain, serve, version
from tests.support.checkpoints import assert_same_tensors, safetensors_bytes
from tests.support.daemon import daemon_in_loop
from tests.support.fleet import until
from tests.support.hub import start_hub
from tests.support.loop_watcher import no_file_calls

pytestmark = pytest.mark.usefixtures("quick_retries")

V1, V2, V3 = map(version, (1, 2, 3))
OFTEN = 0.01


def put(origin, tensors, **keywords):
    data = safetensors_bytes(tensors)
    return origin.add("m.safetensors", data, modified=time.time() - 60, **keywords)


async def following(watcher):
    return await asyncio.wait_for(anext(watcher), 30)


async def idle_checks(watcher, events, count=3):
    """Wait through some checks, which must give nothing, and then cancel the wait."""
    events.clear()
    task = asyncio.create_task(anext(watcher))
    await until(lambda: task.done() or sum(type(e) is Finished for e in events) >= count)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


def blank(tensors=V1, dtype=None):
    return {name: np.zeros_like(array, dtype) for name, array in tensors.items()}


def entries_in(cache):
    return len(list(cache.glob("v2/checkpoints/*")))


@pytest.fixture(params=["file", "shards", "local", "hub", "published", "no validators"])
def deploy(request, make_origin, monkeypatch, tmp_path):
    """Puts tensors at one source, and gives that."""
    kind, path = request.param, tmp_path / "m.safetensors"
    habits = {"etag": None, "last_modified": False} if kind == "no validators" else {}
    origin, hub = make_origin(**habits), kind == "hub" and start_hub(make_origin, monkeypatch)

    def deploy(tensors):
        if kind == "published":
            return fetchd.publish_sync(tensors, tmp_path / "run", cache_dir=tmp_path / "own").url
        if kind == "hub":
            hub.publish("org/name", {"model.safetensors": safetensors_bytes(tensors)})
            return "hf://org/name"
        if kind == "local":
            path.write_bytes(safetensors_bytes(tensors))
            os.utime(path, (time.time() - 60,) * 2)
            return path
        if kind == "shards":
            return serve(origin, tensors, modified=time.time() - 60)
        return put(origin, tensors, headers={} if habits else {"Cache-Control": "max-age=3600"})

    return deploy


async def test_each_version_comes_once_and_missed_ones_are_skipped(deploy):
    events = []
    watcher = fetchd.watch(deploy(V1), interval=OFTEN, on_event=events.append)
    assert_same_tensors(first := await following(watcher), V1)
    await idle_checks(watcher, events)
    deploy(V2)
    deploy(V3)
    assert_same_tensors(await following(watcher), V3)
    deploy(V1)
    assert_same_tensors(await following(watcher), V1)
    assert_same_tensors(first, V1)


def test_the_blocking_twin_holds_nothing_between_versions(origin):
    versions = [V1, V2, V3]
    for weights in (watcher := fetchd.watch_sync(put(origin, V1), interval=OFTEN)):
        assert_same_tensors(weights, versions.pop(0))
        origin.wait_until(lambda: not any("fetchd" in t.name for t in threading.enumerate()), 5)
        if versions:
            put(origin, versions[0])
        else:
            watcher.close()
    assert not versions


async def test_a_client_watches_and_leaves_the_loop_free(origin):
    model, url = blank(), serve(origin, V1)
    gc.collect()  # Earlier tests' maps close their files.
    async with fetchd.Client() as client:
        with no_file_calls():
            loaded = await following(client.watch(url, include="b"))
            report = await following(client.watch(url, into=model))
    assert (list(loaded), report.missing) == (["b"], [])
    assert_same_tensors(model, V1)


async def test_a_change_that_keeps_the_crcs_is_a_version(origin):
    watcher = fetchd.watch(put(origin, V1), interval=OFTEN)
    await following(watcher)
    put(origin, twin := V1 | {"a": crc_twin(V1["a"])})
    assert_same_tensors(await following(watcher), twin)


async def test_another_form_in_the_cache_is_no_version(origin):
    events, url = [], put(origin, V1)
    watcher = fetchd.watch(url, interval=OFTEN, on_event=events.append)
    await following(watcher)
    await fetchd.pull(url)
    await idle_checks(watcher, events)


async def test_an_idle_check_of_a_published_source_is_one_request(origin, tmp_path):
    await fetchd.publish(V1, tmp_path / "run", cache_dir=tmp_path / "own")
    events, url = [], origin.add_all("run", tmp_path / "run")
    watcher = fetchd.watch(url, interval=OFTEN, on_event=events.append)
    await following(watcher)
    origin.reset_log()
    await idle_checks(watcher, events, 5)
    assert {request.path for request in origin.log} == {"run/manifest.json"}
    assert len(origin.log) - len(events) in (0, 1)  # The last may have been cancelled.


async def test_an_idle_check_of_a_local_file_does_not_read_it(tmp_path):
    events, path = [], tmp_path / "m.safetensors"
    path.write_bytes(safetensors_bytes(V1))
    os.utime(path, (1e9, 1e9))
    watcher = fetchd.watch(path, interval=OFTEN, on_event=events.append)
    await following(watcher)
    await idle_checks(watcher, events)
    assert {each.outcome for each in events} == {"up to date"}


TROUBLES = {
    "down": lambda origin: origin.drop(),
    "failing": lambda origin: origin.fail("*", 503),
    "gone": lambda origin: origin.remove("m.safetensors"),
    "half uploaded": lambda origin: origin.add("m.safetensors", safetensors_bytes(V2)[:-9]),
}


@pytest.mark.parametrize("trouble", TROUBLES)
async def test_trouble_is_one_warning_and_the_watch_goes_on(origin, trouble, monkeypatch):
    monkeypatch.setenv("FETCHD_RETRIES", "0")
    events, model = [], blank()
    watcher = fetchd.watch(put(origin, V1), interval=OFTEN, into=model, on_event=events.append)
    await following(watcher)
    TROUBLES[trouble](origin)
    origin.reset_log()
    waiting = asyncio.create_task(following(watcher))
    await until(lambda: waiting.done() or len(origin.log) > 4)
    assert_same_tensors(model, V1)
    origin.clear_faults()
    put(origin, V3)
    await waiting
    assert_same_tensors(model, V3)
    assert sum(isinstance(each, Notice) for each in events) == 1


async def test_a_destination_may_be_published_from_scratch_again(tmp_path):
    events, folder = [], tmp_path / "run"
    await fetchd.publish(V1, folder)
    watcher = fetchd.watch(folder, interval=OFTEN, on_event=events.append)
    await following(watcher)
    (folder / "manifest.json").unlink()  # As during a first upload.
    waiting = asyncio.create_task(following(watcher))
    await until(lambda: waiting.done() or any(isinstance(each, Notice) for each in events))
    await fetchd.publish(V2, folder)
    assert_same_tensors(await waiting, V2)


async def test_an_origin_that_is_down_at_the_start(origin, monkeypatch):
    monkeypatch.setenv("FETCHD_RETRIES", "0")
    events, url = [], put(origin, V1)
    origin.stop()
    waiting = asyncio.create_task(
        following(fetchd.watch(url, interval=OFTEN, on_event=events.append))
    )
    await until(lambda: events)
    origin.start()
    assert not (await waiting).stale
    origin.stop()
    assert (await following(fetchd.watch(url))).stale


async def test_offline_it_follows_the_cache(origin, monkeypatch):
    await fetchd.pull(url := put(origin, V1))
    monkeypatch.setenv("FETCHD_OFFLINE", "1")
    events = []
    watcher = fetchd.watch(url, interval=OFTEN, on_event=events.append)
    await following(watcher)
    put(origin, V2)
    await idle_checks(watcher, events)
    await fetchd.pull(url, refresh=True)
    assert_same_tensors(await following(watcher), V2)


async def test_mistakes_are_errors_at_once(origin):
    url = put(origin, V1)
    for interval in (0, -1, float("nan"), "5", None):
        with pytest.raises(fetchd.UsageError, match="interval"):
            fetchd.watch(url, interval=interval)
    for keywords in ({"strict": False}, {"into": blank(), "framework": "numpy"}, {"group": 1}):
        with pytest.raises(TypeError, match="unexpected keyword"):
            fetchd.watch(url, **keywords)
    for keywords in ({"framework": "x"}, {"into": 3}, {"into": blank(), "mutex": 3}):
        with pytest.raises(fetchd.UsageError):
            await following(fetchd.watch(url, **keywords))
    assert not origin.log
    with pytest.raises(fetchd.NotFoundError):
        await following(fetchd.watch(origin.url("absent.npz")))


async def test_cancelling_a_download_leaves_no_task_and_the_old_model(origin):
    model, tasks = blank(), asyncio.all_tasks()
    watcher = fetchd.watch(serve(origin, V1), interval=OFTEN, into=model)
    await following(watcher)
    newer = retrain(origin, retrain(origin, V1, "a"), "c")
    hang = origin.hang("ckpt/c")
    task = asyncio.create_task(anext(watcher))
    await until(lambda: hang.hits)
    task.cancel()
    await asyncio.wait([task])
    assert (task.cancelled(), asyncio.all_tasks()) == (True, tasks)
    assert_same_tensors(model, V1)
    origin.resume()
    await following(watcher)
    assert_same_tensors(model, newer)


async def test_ctrl_c_during_the_copy_leaves_one_whole_version(origin, monkeypatch):
    def interrupted(file, tensors, arrays, ranks):
        monkeypatch.setattr("fetchd.loader.into.fill_arrays", fill)
        fill(file, tensors[:1], arrays, ranks)
        raise KeyboardInterrupt

    from fetchd.loader.into import fill_arrays as fill

    monkeypatch.setattr("fetchd.loader.into.fill_arrays", interrupted)
    with pytest.raises(KeyboardInterrupt):
        next(fetchd.watch_sync(put(origin, V1), into=(model := blank())))
    assert_same_tensors(model, V1)


MISFITS = {
    "shape": (V2 | {"c": V2["c"][:5]}, fetchd.MismatchError),
    "name": (V2 | {"d": V2["c"]}, fetchd.MismatchError),
    "overflow": (V2 | {"c": V2["c"] + np.float32(1e9)}, fetchd.FormatError),
}


@pytest.mark.parametrize("misfit", MISFITS)
async def test_a_version_that_does_not_fit_leaves_the_model_as_it_was(origin, misfit):
    events, model, (tensors, error) = [], blank(dtype="f2"), MISFITS[misfit]
    watcher = fetchd.watch(
        put(origin, V1), interval=OFTEN, into=model, dtype="float16", on_event=events.append
    )
    await following(watcher)
    put(origin, tensors)
    with pytest.raises(error):
        await following(watcher)
    await idle_checks(watcher, events)
    assert_same_tensors(model, {name: array.astype("f2") for name, array in V1.items()})
    put(origin, V3)
    await following(watcher)
    assert_same_tensors(model, {name: array.astype("f2") for name, array in V3.items()})


async def test_damage_in_the_cache_leaves_the_model_as_it_was(origin):
    entry = await fetchd.pull(url := put(origin, V1))
    was = entry.path.stat()
    flip_byte(entry.path, entry.tensors["c"].offset)
    os.utime(entry.path, ns=(was.st_atime_ns, was.st_mtime_ns))
    with pytest.raises(fetchd.IntegrityError, match="damaged"):
        await following(fetchd.watch(url, into=(model := blank())))
    assert_same_tensors(model, blank())


@pytest.mark.parametrize("kind", [asyncio.Lock, threading.Lock])
async def test_the_model_changes_only_under_the_mutex(origin, kind):
    events, model, mutex = [], blank(), kind()
    if asyncio.iscoroutine(taken := mutex.acquire()):
        await taken
    watcher = fetchd.watch(put(origin, V1), into=model, mutex=mutex, on_event=events.append)
    waiting = asyncio.create_task(following(watcher))
    try:
        await until(lambda: any(type(each) is Finished for each in events))
        assert not (await asyncio.wait([waiting], timeout=0.3))[0]
        assert_same_tensors(model, blank())
    finally:
        mutex.release()
    await waiting
    assert_same_tensors(model, V1)
    assert not mutex.locked()


async def test_a_watch_that_is_cancelled_at_the_mutex_copies_nothing(origin):
    is_waiting, is_free, model = threading.Event(), threading.Event(), blank()

    @contextlib.contextmanager
    def mutex():
        is_waiting.set()
        is_free.wait(30)
        yield

    task = asyncio.create_task(anext(fetchd.watch(put(origin, V1), into=model, mutex=mutex())))
    await until(is_waiting.is_set)
    task.cancel()
    await asyncio.wait([task], timeout=0.1)
    is_free.set()
    await asyncio.wait([task])
    assert_same_tensors(model, blank())


async def test_old_versions_do_not_pile_up_but_a_loaded_one_stays(deploy, cache_dir):
    watcher = fetchd.watch(deploy(V1), interval=OFTEN)
    first = await following(watcher)
    for seed in range(2, 9):
        deploy(version(seed))
        assert_same_tensors(await following(watcher), version(seed))
    assert entries_in(cache_dir) == 4
    assert_same_tensors(first, V1)


@pytest.mark.parametrize("deploy", ["file", "shards"], indirect=True)
@pytest.mark.parametrize("copies", [False, True], ids=["in place", "copied"])
async def test_through_a_daemon(deploy, copies, tmp_path, cache_dir, monkeypatch):
    if copies:
        monkeypatch.setattr("fetchd.remote.client._readable_entry", lambda _: None)
    events, model = [], blank()
    async with daemon_in_loop(tmp_path / "served") as daemon:
        monkeypatch.setenv("FETCHD_DAEMON", str(daemon.socket))
        watcher = fetchd.watch(deploy(V1), interval=OFTEN, into=model, on_event=events.append)
        for seed in range(1, 8):
            deploy(version(seed))
            await following(watcher)
            assert_same_tensors(model, version(seed))
        await idle_checks(watcher, events)
    assert (entries_in(tmp_path / "served"), entries_in(cache_dir)) == (3, 3 * copies)
