"""The event loop never waits for a disk: no public call makes a file call on the loop's thread."""

import asyncio
import fcntl
import os
import ssl
import threading
from os import fstat

import numpy as np
import pytest

import fetchd
from fetchd.cache.records import find_damage
from fetchd.events import Finished, Status
from tests.support.bucket import MockBucket
from tests.support.caching import bodies_sent, flip_byte, retrain, serve, unfinished, version
from tests.support.checkpoints import assert_same_tensors, read_npz, safetensors_bytes
from tests.support.children import child_pull
from tests.support.fleet import FILE, TENSORS, until
from tests.support.hub import GOOD_TOKEN, start_hub
from tests.support.loop_watcher import no_file_calls
from tests.support.pulls import KINDS, Served

pytestmark = pytest.mark.usefixtures("quick_retries")

V1 = version(1, elements=10_000)


async def pull(url, expected=V1, outcome="downloaded", **keywords):
    """A watched pull, which must take the way that its test means it to."""
    events = []
    with no_file_calls():
        entry = await fetchd.pull(url, on_event=events.append, **keywords)
    assert [each.outcome for each in events if isinstance(each, Finished)] == [outcome]
    assert_same_tensors(read_npz(entry.path), expected)
    return entry


@pytest.fixture
async def cached(origin):
    """The URL of a checkpoint that has been pulled."""
    await fetchd.pull(url := serve(origin, V1))
    origin.reset_log()
    return url


FILE_CALLS = {
    "open": lambda path, _: open(path).close(),
    "listdir": lambda path, _: list(map(os.listdir, [path.parent])),
    "stat": lambda path, _: path.exists(),
    "fstat": lambda _, file: fstat(file.fileno()),
    "statvfs": lambda path, _: os.statvfs(path),
    "access": lambda path, _: os.access(path, os.R_OK),
    "read": lambda _, file: os.read(file.fileno(), 1),
    "pread": lambda _, file: os.pread(file.fileno(), 1, 0),
    "write": lambda _, file: file.write(b"x"),
    "pwrite": lambda _, file: os.pwrite(file.fileno(), b"x", 0),
    "fsync": lambda _, file: os.fsync(file.fileno()),
    "flock": lambda _, file: fcntl.flock(file, fcntl.LOCK_SH),
    "close": lambda _, file: file.close(),
    "verify_paths": lambda *_: ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_default_verify_paths(),
}


@pytest.mark.parametrize("name", FILE_CALLS)
async def test_the_watcher_names_a_call_on_the_loop_and_allows_it_on_a_thread(tmp_path, name):
    async def careless():
        FILE_CALLS[name](path, file)

    with (path := tmp_path / "file").open("w+b") as file:
        named = pytest.raises(AssertionError, match=rf"(?s){name} at\n.*in careless")
        with named, no_file_calls():
            await asyncio.create_task(careless())
    with path.open("w+b") as file, no_file_calls():
        await asyncio.to_thread(FILE_CALLS[name], path, file)


@pytest.mark.parametrize("ranges", [True, False], ids=["ranges", "no ranges"])
@pytest.mark.parametrize("kind", KINDS)
async def test_a_cold_pull(make_origin, kind, ranges):
    served = Served(make_origin(ranges=ranges), kind, size=400_000)
    await pull(served.url, served.tensors)


@pytest.mark.parametrize("variable", ["FETCHD_CA_BUNDLE", "SSL_CERT_FILE"])
async def test_a_pull_over_tls(make_origin, ca_bundle, monkeypatch, variable):
    monkeypatch.setenv(variable, str(ca_bundle))
    await pull(serve(make_origin(tls=True), V1))


async def test_a_pull_from_the_hub_with_a_token_file(make_origin, monkeypatch, tmp_path):
    hub = start_hub(make_origin, monkeypatch)
    (tmp_path / "token").write_text(GOOD_TOKEN)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    files = {"model.safetensors": safetensors_bytes(V1), "config.json": b"{}"}
    hub.publish("org/name", files, private=True)
    await pull("hf://org/name")
    await pull("hf://org/name", outcome="up to date", refresh=True)
    hub.publish("org/name", files | {"model.safetensors": FILE}, ref="other")
    await pull("hf://org/name@other", TENSORS)


async def test_a_pull_from_a_bucket(make_origin, monkeypatch):
    url = MockBucket(make_origin(), monkeypatch).add("m.safetensors", FILE)
    await pull(url, TENSORS)
    await pull(url, TENSORS, "up to date")


@pytest.mark.parametrize("elements", [100, 500_000])
@pytest.mark.parametrize("kind", KINDS)
async def test_a_pull_of_a_local_file(tmp_path, kind, elements):
    for name, data in (files := KINDS[kind](tensors := version(1, elements))).items():
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    await pull(tmp_path / next(iter(files)), tensors)


async def test_a_pull_of_a_local_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "model.safetensors").write_bytes(FILE)
    os.utime(folder / "model.safetensors", (1e9, 1e9))
    await pull(folder, TENSORS)
    await pull(folder, TENSORS, "up to date")


async def test_a_hit(cached):
    await pull(cached, outcome="up to date", offline=True)


async def test_a_revalidation(cached, origin):
    await pull(cached, outcome="up to date")
    assert origin.log


async def test_a_stale_copy(cached, origin):
    origin.fail("*", 503)
    await pull(cached, outcome="stale")


async def test_a_changed_shard(cached, origin):
    await pull(cached, retrain(origin, V1, "b"))
    assert bodies_sent(origin) == {"b"}


@pytest.mark.parametrize("offline", [True, False])
async def test_a_pin(cached, cache_dir, offline):
    await pull(cached, outcome="up to date", pin=True, offline=offline)
    assert list(cache_dir.glob("v2/pins/*"))


async def test_a_selection_from_the_origin_and_then_a_wider_one(origin):
    await pull(url := serve(origin, V1), {"a": V1["a"]}, include="a")
    await pull(url)


async def test_a_selection_and_another_format_from_the_cache(cached):
    await pull(cached, {"a": V1["a"]}, "up to date", include="a")
    with no_file_calls():
        entry = await fetchd.pull(cached, format="ann1")
    assert entry.path.suffix == ".ann1"


@pytest.mark.parametrize("kind", KINDS)
async def test_describe(origin, kind):
    served = Served(origin, kind)
    with no_file_calls():
        cold = await fetchd.describe(served.url)
        await fetchd.pull(served.url)
        warm = await fetchd.describe(served.url)
    assert list(cold.tensors) == list(warm.tensors) == list(served.tensors)


async def test_diff_and_stats(origin, tmp_path):
    url, path = origin.add("m.safetensors", FILE), tmp_path / "m.safetensors"
    path.write_bytes(FILE)
    with no_file_calls():
        difference = await fetchd.diff(url, path)
        described = await fetchd.describe(path, stats=True)
    assert difference.unchanged_count == len(described.stats) > 0


@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize("name", ["out.npz", "out/"])
async def test_an_export_and_another_over_it(origin, tmp_path, name, dtype):
    url = origin.add_all("ckpt", {"model.safetensors": FILE, "config.json": "{}", "vocab": "a"})
    with no_file_calls():
        for files in (["config.json", "vocab"], []):
            path = await fetchd.export(url, f"{tmp_path}/{name}", dtype=dtype, files=files)
    assert path.is_file()


async def test_save_checkpoint(tmp_path):
    with no_file_calls():
        path = await fetchd.save_checkpoint(V1, tmp_path / "saved.npz")
    assert_same_tensors(read_npz(path), V1)


@pytest.mark.parametrize("has_unnamed_files", [True, False])
async def test_a_failed_save_cleans_up(tmp_path, monkeypatch, has_unnamed_files):
    if not has_unnamed_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    with no_file_calls(), pytest.raises(fetchd.FormatError):
        await fetchd.save_checkpoint({"a": np.float32([1e9])}, tmp_path / "a.npz", dtype="float16")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("call", ["listdir", "pwrite", "fsync"])
async def test_a_cancelled_save_cleans_up(tmp_path, monkeypatch, call):
    function, has_begun, may_go_on = getattr(os, call), threading.Event(), threading.Event()

    def held_up(*arguments):
        has_begun.set()
        may_go_on.wait(30)
        return function(*arguments)

    monkeypatch.delattr(os, "O_TMPFILE", raising=False)  # So that a leftover has a name.
    monkeypatch.setattr(os, call, held_up)
    with no_file_calls():
        task = asyncio.create_task(fetchd.save_checkpoint(V1, tmp_path / "saved.npz"))
        await until(has_begun.is_set)
        while not task.done():  # Its clean-up is cancelled too.
            task.cancel()
            await asyncio.sleep(0)
            may_go_on.set()
    assert (task.cancelled(), os.listdir(tmp_path)) == (True, [])


@pytest.mark.parametrize("mmap", [True, False])
async def test_load_checkpoint(cached, mmap):
    with no_file_calls():
        loaded = await fetchd.load_checkpoint(cached, mmap=mmap)
    assert_same_tensors(loaded, V1)


async def test_a_client_reads_its_settings_on_a_thread(cached):
    with no_file_calls():
        async with fetchd.Client() as client:
            entry = await client.pull(cached)
    assert entry.path.exists()


async def test_load_into(cached):
    target = {name: np.zeros_like(array) for name, array in V1.items()}
    with no_file_calls():
        await fetchd.load_into(target, cached)
    assert_same_tensors(target, V1)


async def test_a_repair(cached):
    async with fetchd.Client() as client:
        entry = await client.pull(cached)
        flip_byte(entry.path, entry.tensors["b"].offset)
        with no_file_calls():
            await client.repair(entry)
    assert not find_damage(entry)


async def test_a_failed_pull(origin):
    origin.fail("ckpt/c", 404)
    with no_file_calls(), pytest.raises(fetchd.NotFoundError):
        await fetchd.pull(serve(origin, V1))


async def test_a_cancelled_pull_and_the_one_that_resumes_it(origin, cache_dir):
    def has_journal():
        return any(path.stat().st_size for path in cache_dir.glob("v2/staging/*/journal"))

    origin.hang("ckpt/c")
    with no_file_calls():
        task = asyncio.create_task(fetchd.pull(url := serve(origin, V1)))
        await asyncio.to_thread(origin.wait_until, has_journal)
        task.cancel()
        await asyncio.wait([task])
    assert (task.cancelled(), len(unfinished(cache_dir))) == (True, 1)
    origin.resume()
    await pull(url)


async def test_a_holder_of_the_lock_that_shows_life(origin, cache_dir, monkeypatch):
    def has_beaten_thrice():
        beats.update(path.read_bytes() for path in cache_dir.glob("v2/locks/*"))
        return len(beats) > 3

    beats = set()
    monkeypatch.setattr("fetchd.cache.locks.HEARTBEAT_SECONDS", 0.01)
    origin.hang("ckpt/c")
    with no_file_calls():
        task = asyncio.create_task(fetchd.pull(serve(origin, V1)))
        await asyncio.to_thread(origin.wait_until, has_beaten_thrice)
        origin.resume()
        await task


async def test_a_waiter_on_the_lock_of_another_process(origin, cache_dir):
    origin.hang("ckpt/c")
    with child_pull(url := serve(origin, V1), cache_dir):
        await until(lambda: origin.requests("ckpt/c"))
        events = []
        with no_file_calls():
            waiter = asyncio.create_task(fetchd.pull(url, on_event=events.append))
            await until(lambda: any(type(e) is Status and e.state == "waiting" for e in events))
            origin.resume()
            await waiter
    assert origin.bytes_sent("ckpt/?") == 3 * V1["a"].nbytes


async def test_the_shared_bucket(origin, make_origin, monkeypatch, tmp_path):
    monkeypatch.setenv("FETCHD_SHARED", "s3://bucket/fleet")
    bucket = MockBucket(make_origin(), monkeypatch)
    await pull(url := origin.add("m.safetensors", FILE), TENSORS, cache_dir=tmp_path / "first")
    assert bucket.named("/blobs/")
    origin.reset_log()
    await pull(url, TENSORS, cache_dir=tmp_path / "second")
    assert origin.bytes_sent() < len(FILE) / 2
