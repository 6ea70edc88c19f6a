"""When the bucket's copy is taken, and when the origin overrules it."""

import asyncio
import threading
import time

import numpy as np
import pytest

import fetchd
from fetchd.errors import AuthError, NetworkError, NotFoundError
from fetchd.publishing import bucket as target
from tests.support.checkpoints import (
    deeplearn_files,
    many_tensors,
    random_tensors,
    safetensors_bytes,
)
from tests.support.fleet import FILE, RETRAINED, TENSORS, together, until, weights_key, weights_sent


async def test_side_files_and_many_parts_travel(origin, bucket, pull, monkeypatch):
    monkeypatch.setattr(target, "PART_BYTES", 200_000)
    sides = {"docs/card.html": b"<html><body>", "empty": b"", "config.json": b"{}"}
    url = origin.add_all("net", deeplearn_files(TENSORS) | sides)
    await pull(url, files=list(sides))
    origin.reset_log()
    second = await pull(url, files=list(sides))
    assert {name: path.read_bytes() for name, path in second.entry.files.items()} == sides
    assert origin.bytes_sent() == 0
    assert second.events[-1].downloaded_bytes >= second.entry.disk_bytes


async def test_selections_do_not_replace_each_other(origin, pull, url):
    for _ in range(2):
        origin.reset_log()
        await pull(url, {"a": TENSORS["a"]}, include=["a"])
        await pull(url)
    assert origin.bytes_sent() == 0


@pytest.mark.parametrize("stored", ["npz", "ann1"])
async def test_a_taken_copy_is_the_same_file(origin, bucket, tmp_path, stored, monkeypatch):
    monkeypatch.setattr(target, "PART_BYTES", 20_000)
    tensors = many_tensors(2000) | random_tensors({"empty": (0, 3)})
    tensors["a page"] = np.frombuffer(b"<html><body>....", "<f4")
    url = origin.add("m.safetensors", safetensors_bytes(tensors))
    first = await fetchd.pull(url, format=stored, cache_dir=tmp_path / "first")
    origin.reset_log()
    second = await fetchd.pull(url, format=stored, cache_dir=tmp_path / "second")
    assert (second.path.read_bytes(), origin.bytes_sent()) == (first.path.read_bytes(), 0)


async def test_an_interrupted_copy_resumes(bucket, pull, origin):
    tensors = random_tensors({"w": (1 << 20,)})
    url = origin.add("m.safetensors", safetensors_bytes(tensors))
    await pull(url, tensors)
    key = weights_key(bucket)
    bucket.add(key, bucket[key], modified=time.time() - 60)
    stall = bucket.server.stall(f"bucket/{key}", at=len(bucket[key]) - 1000, times=1)
    running = asyncio.ensure_future(pull(url, tensors, on="one"))
    await until(lambda: stall.hits and bucket.server.concurrency == 1)
    await asyncio.sleep(0.3)
    running.cancel()
    await asyncio.wait([running])
    bucket.server.reset_log()
    await pull(url, tensors, on="one")
    assert 0 < bucket.server.bytes_sent("*/blobs/*") < len(bucket[key]) / 2


async def test_a_local_hit_leaves_the_bucket_alone(bucket, pull, url):
    await pull(url, on="one")
    bucket.server.reset_log()
    await pull(url, on="one")
    assert bucket.server.log == []


async def test_a_new_machine_never_gets_the_old_weights(origin, bucket, pull):
    origin.cache_control = "max-age=3600"
    url = origin.add_all("net", deeplearn_files(TENSORS))
    await pull(url)
    origin.add_all("net", deeplearn_files(RETRAINED), modified=time.time() - 60)
    await pull(url, RETRAINED)
    assert not weights_sent(bucket)
    origin.reset_log()
    assert (await pull(url, RETRAINED)).entry.record.fresh_until > time.time()
    assert origin.bytes_sent() == 0


async def test_a_fleet_with_old_copies_fetches_new_weights_once(origin, bucket, pull, url):
    for machine in "xyz":
        await pull(url, on=machine)
    origin.add("m.safetensors", safetensors_bytes(RETRAINED), modified=time.time() - 60)
    origin.reset_log()
    await asyncio.gather(*(pull(url, RETRAINED, on=machine) for machine in "xyz"))
    assert origin.bytes_sent() < 1.2 * len(FILE)


@pytest.mark.parametrize("has_validators", [True, False])
async def test_what_cannot_be_revalidated_serves_waiters_alone(
    origin, bucket, pull, has_validators
):
    if not has_validators:
        origin.etag, origin.last_modified = None, False
    url = origin.add("m.safetensors", FILE, modified=time.time() + 60)
    await together(origin, bucket, [pull(url) for _ in range(3)])
    # Without validators, those who came after the download began can only share a second one.
    assert origin.bytes_sent() < (1.2 if has_validators else 2.4) * len(FILE)
    bucket.server.reset_log()
    await pull(url)
    assert not weights_sent(bucket)


async def test_a_waiter_notices_a_young_file_that_changed(origin, bucket, pull):
    url = origin.add("m.safetensors", FILE, modified=time.time() + 60)
    may_finish = threading.Event()
    bucket.server.alter("*/blobs/*", lambda _, reply: may_finish.wait(20) and reply)
    holder = asyncio.ensure_future(pull(url))
    await until(lambda: bucket.named("/blobs/"))
    origin.add("m.safetensors", safetensors_bytes(RETRAINED))
    bucket.server.reset_log()
    waiter = asyncio.ensure_future(pull(url, RETRAINED))
    await until(lambda: len(bucket.server.requests("*/tags/*")) > 1)
    may_finish.set()
    assert (await holder).warnings == []
    assert (await waiter).waited


async def test_the_bucket_stands_in_for_an_origin_that_is_down(origin, pull, url):
    await pull(url)
    origin.stop()
    result = await pull(url)
    assert result.entry.stale
    assert (len(result.warnings), result.events[-1].outcome) == (1, "stale")
    with pytest.raises(NetworkError):
        await pull(url, refresh=True, settings={"retries": 0})


@pytest.mark.parametrize(("status", "error"), [(404, NotFoundError), (403, AuthError)])
async def test_what_the_origin_withdrew_is_not_served(origin, bucket, pull, url, status, error):
    await pull(url)
    origin.fail("*", status)
    with pytest.raises(error):
        await pull(url)
    assert bucket.named("/lease") == []
