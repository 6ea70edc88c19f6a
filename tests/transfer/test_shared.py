"""The shared tier against a mock bucket. A machine is a client with a cache of its own."""

import asyncio
import itertools
import json
import subprocess
import sys
import threading
import time
from dataclasses import dataclass

import pytest
from msgspec.structs import replace

import fetchd
from fetchd.cache.damage import find_damage
from fetchd.cache.records import decode_record, encode_record
from fetchd.config import load_settings
from fetchd.config.settings import Credential
from fetchd.errors import AuthError, NetworkError, NotFoundError, UsageError
from fetchd.events import Notice, Status
from fetchd.model.entry import Entry, Provenance, SideFile, encoded
from fetchd.model.version import Version
from fetchd.transfer.shared import lease, sending, store
from tests.support.bucket import MockBucket
from tests.support.checkpoints import (
    assert_same_tensors,
    deeplearn_files,
    random_tensors,
    read_npz,
    safetensors_bytes,
)
from tests.support.hub import GOOD_TOKEN, start_hub

SHAPES = {"a": (1 << 18,), "b": (300, 500)}
TENSORS, RETRAINED = random_tensors(SHAPES), random_tensors(SHAPES, seed=1)
FILE = safetensors_bytes(TENSORS)


@dataclass
class Pulled:
    entry: Entry
    events: list

    @property
    def warnings(self):
        return [event.message for event in self.events if isinstance(event, Notice)]

    @property
    def waited(self):
        return any(isinstance(each, Status) and each.state == "waiting" for each in self.events)


@pytest.fixture
def bucket(make_origin, monkeypatch):
    monkeypatch.setenv("FETCHD_SHARED", "s3://bucket/fleet")
    return MockBucket(make_origin(), monkeypatch)


@pytest.fixture
def url(origin):
    return origin.add("m.safetensors", FILE)


@pytest.fixture
def pull(bucket, tmp_path):
    """Pulls on a new machine, or on the one that is named, and checks what arrives."""
    numbers = itertools.count()

    async def pull(url, expected=TENSORS, *, on=None, settings=None, **keywords):
        events, cache = [], tmp_path / str(on or next(numbers))
        changed = replace(load_settings(), **settings or {})
        async with fetchd.Client(cache, settings=changed) as client:
            entry = await client.pull(url, on_event=events.append, **keywords)
        assert_same_tensors(read_npz(entry.path), expected)
        assert find_damage(entry) == []
        return Pulled(entry, events)

    return pull


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


async def together(origin, bucket, pulls):
    """The origin sends no weights until every machine has looked in the bucket."""
    origin.hang("*", times=1)
    bucket.server.reset_log()
    running = [asyncio.ensure_future(each) for each in pulls]
    await until(
        lambda: len({r.connection for r in bucket.server.requests("*/labels/*")}) >= len(running)
    )
    await until(lambda: bucket.named("leases") and any(r.status is None for r in origin.log))
    await asyncio.sleep(0.15)
    origin.resume()
    return await asyncio.gather(*running)


async def test_machines_that_start_together_fetch_once(origin, bucket, pull, url):
    results = await together(origin, bucket, [pull(url) for _ in range(5)])
    assert origin.bytes_sent() == len(FILE)
    assert sum(each.waited for each in results) == 4
    assert [each.warnings for each in results] == [[]] * 5
    assert len({each.entry.id for each in results}) == 1
    assert bucket.named("leases") == []


async def test_side_files_and_many_parts_travel(origin, bucket, pull, monkeypatch):
    monkeypatch.setattr(sending, "PART_BYTES", 200_000)
    sides = {"docs/card.html": b"<html><body>", "empty": b"", "config.json": b"{}"}
    url = origin.add_all("net", deeplearn_files(TENSORS) | sides)
    await pull(url, files=list(sides))
    origin.reset_log()
    second = await pull(url, files=list(sides))
    assert {name: path.read_bytes() for name, path in second.entry.files.items()} == sides
    assert origin.bytes_sent() == 0
    assert second.events[-1].downloaded_bytes >= second.entry.disk_bytes


@pytest.fixture
def halfway(origin, bucket, pull, monkeypatch):
    """Starts a pull, and holds its origin up once the first parts are in the bucket."""
    monkeypatch.setattr(sending, "PART_BYTES", 200_000)

    async def start(expected):
        url = origin.add("m.safetensors", FILE)
        origin.stall("*", at=len(FILE) - 100_000, times=1)
        running = asyncio.ensure_future(pull(url, expected))
        await until(lambda: sum("partNumber" in each.query for each in bucket.server.log) > 3)
        assert bucket.named("objects") == []
        return url, running

    return start


async def test_the_upload_keeps_up_with_the_download(origin, bucket, pull, halfway):
    url, running = await halfway(TENSORS)
    origin.resume()
    await running
    assert sum(each.query.startswith("uploads") for each in bucket.server.log) == 1
    origin.reset_log()
    assert ((await pull(url)).warnings, origin.bytes_sent()) == ([], 0)


async def test_an_upload_starts_over_with_its_download(origin, pull, halfway):
    url, running = await halfway(RETRAINED)
    origin.add("m.safetensors", safetensors_bytes(RETRAINED), modified=time.time() - 60)
    origin.clear_faults()
    origin.stop()
    origin.start()
    assert (await running).warnings == []
    origin.reset_log()
    assert ((await pull(url, RETRAINED)).warnings, origin.bytes_sent()) == ([], 0)


async def test_a_failed_download_leaves_no_object(origin, bucket, halfway):
    _, running = await halfway(TENSORS)
    origin.remove("m.safetensors")
    origin.stop()
    origin.start()
    with pytest.raises(fetchd.FetchdError):
        await running
    assert bucket.keys == set()


async def test_slow_writes_are_waited_for_while_reads_are_answered(bucket, pull, url, monkeypatch):
    monkeypatch.setattr(store, "PATIENCE_SECONDS", 0.7)
    bucket.server.slow("*", 1.2, when=is_upload)
    assert (await pull(url)).warnings == []
    assert bucket.named("labels")


def test_a_forked_child_does_not_hang(bucket, url, tmp_path, origin):
    script = f"""
import os, signal, fetchd, fetchd.transfer.shared.store as store
fetchd.pull_sync({url!r}, cache_dir="parent")
store.PATIENCE_SECONDS = 0.5
if not os.fork():
    signal.alarm(20)
    fetchd.pull_sync({url!r}, cache_dir="taker")
    fetchd.pull_sync({url!r}, cache_dir="fetcher", include=["b"])
    os._exit(0)
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert origin.bytes_sent() < 1.5 * len(FILE)


async def test_selections_do_not_replace_each_other(origin, pull, url):
    for _ in range(2):
        origin.reset_log()
        await pull(url, {"a": TENSORS["a"]}, include=["a"])
        await pull(url)
    assert origin.bytes_sent() == 0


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
    assert bucket.server.bytes_sent("*/objects/*") == 0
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
    assert origin.bytes_sent() < 1.2 * len(FILE)
    bucket.server.reset_log()
    await pull(url)
    assert bucket.server.bytes_sent("*/objects/*") == 0


async def test_a_waiter_notices_a_young_file_that_changed(origin, bucket, pull):
    url = origin.add("m.safetensors", FILE, modified=time.time() + 60)
    may_finish = threading.Event()
    bucket.server.alter("*/objects/*", lambda _, reply: may_finish.wait(20) and reply)
    holder = asyncio.ensure_future(pull(url))
    await until(lambda: bucket.named("objects"))
    origin.add("m.safetensors", safetensors_bytes(RETRAINED))
    bucket.server.reset_log()
    waiter = asyncio.ensure_future(pull(url, RETRAINED))
    await until(lambda: len(bucket.server.requests("*/labels/*")) > 1)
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
    assert bucket.named("leases") == []


def flipped(data):
    return data[:1000] + bytes([data[1000] ^ 1]) + data[1001:]


@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        ("objects", flipped),
        ("objects", lambda data: data[:-1]),
        ("objects", lambda _: b"<html><body>"),
        ("objects", None),
        ("labels", lambda data: data[:-1]),
        ("labels", lambda data: data[:16] + bytes(32) + data[48:]),
    ],
)
async def test_damage_is_passed_over_and_replaced(origin, bucket, pull, url, kind, damage):
    await pull(url)
    (key,) = bucket.named(kind)
    bucket.add(key, damage(bucket[key])) if damage else bucket.remove(key)
    assert len((await pull(url)).warnings) == bool(damage)
    origin.reset_log()
    assert (await pull(url)).warnings == []
    assert (origin.bytes_sent(), len(bucket.named("objects"))) == (0, 1)


def with_tensor(record, **changes):
    first, *rest = Entry(record, None).stored
    return {"stored": encoded([replace(first, **changes), *rest])}


def with_version(record, reference):
    versions = Entry(record, None).provenance.versions | {reference: Version(etag='"x"')}
    return {"provenance": encoded(Provenance(versions))}


@pytest.mark.parametrize(
    "forge",
    [
        lambda _: {"files": {"../../../escaped": SideFile(0, 0)}},
        lambda _: {"files": {"a": SideFile(0, 0), "a/b": SideFile(0, 0)}},
        lambda _: {"files": {"x" * 300: SideFile(0, 0)}},
        lambda _: {"id": "../../other"},
        lambda _: {"size": 1 << 60},
        lambda _: {"format": "ann1"},
        lambda _: {"provenance": encoded(Provenance())},
        lambda _: {"annotations": encoded("text")},
        lambda record: {"key": replace(record.key, family="../..")},
        lambda record: with_version(record, "/etc/passwd"),
        lambda record: with_tensor(record, offset=record.size),
        lambda record: with_tensor(record, shape=(7,)),
        lambda record: with_tensor(record, offset=record.size - 4 * SHAPES["a"][0]),
        lambda record: with_tensor(record, dtype="'|O'", shape=(1 << 17,)),
        lambda record: with_tensor(record, dtype="nonsense("),
    ],
)
async def test_a_label_is_not_taken_at_its_word(origin, bucket, pull, url, forge, tmp_path):
    await pull(url)
    (key,) = bucket.named("labels")
    record = decode_record(bucket[key][48:])
    bucket.add(key, bucket[key][:48] + encode_record(replace(record, **forge(record))))
    origin.reset_log()
    await pull(url)
    assert origin.bytes_sent() == len(FILE)
    assert list(tmp_path.rglob("escaped")) == []


def is_upload(request):
    return request.method == "PUT" and "/objects/" in request.path


@pytest.mark.parametrize(
    "spoil",
    [
        lambda bucket: bucket.server.stop(),
        lambda bucket: bucket.server.hang(),
        lambda bucket: bucket.server.hang(when=is_upload),
        lambda bucket: bucket.server.fail("*", 503, headers={"Retry-After": "200"}),
        lambda bucket: bucket.server.fail("*", 501, when=lambda each: each.method == "PUT"),
        lambda bucket: bucket.signers.clear(),
        lambda bucket: setattr(bucket, "is_read_only", True),
        lambda bucket: setattr(bucket, "is_blind", True),
    ],
    ids=["down", "silent", "stalls", "busy", "no conditions", "bad keys", "read-only", "blind"],
)
async def test_trouble_with_the_bucket_costs_one_warning(bucket, pull, url, spoil, monkeypatch):
    monkeypatch.setattr(store, "PATIENCE_SECONDS", 0.7)
    monkeypatch.setattr(store, "WRITE_SECONDS", 2.1)
    spoil(bucket)
    began = time.monotonic()
    (warning,) = (await pull(url)).warnings
    assert "s3://bucket/fleet" in warning
    assert time.monotonic() - began < 10


async def test_a_read_only_machine_takes_what_is_there(origin, bucket, pull, url):
    await pull(url)
    bucket.is_read_only = True
    origin.reset_log()
    assert ((await pull(url)).warnings, origin.bytes_sent()) == ([], 0)


async def test_a_dead_holder_is_taken_over_once(origin, bucket, pull, url, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.8)
    await pull(url)
    (key,) = bucket.named("labels")
    bucket.remove(key)
    bucket.add(key.replace("labels", "leases"), b"process 1 on \x1b[2Jgone\nabc\n7")
    origin.reset_log()
    results = await asyncio.gather(*(pull(url) for _ in range(3)))
    assert origin.bytes_sent() == len(FILE)
    assert all(each.waited and "\x1b" not in each.events[0].message for each in results)


async def test_a_slow_holder_keeps_its_lease(origin, pull, url, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.8)
    origin.slow("*", 1.6, times=1)
    await asyncio.gather(pull(url), pull(url))
    assert origin.bytes_sent() == len(FILE)


async def test_a_cancelled_holder_gives_up_its_lease(origin, bucket, pull, url):
    stalled = origin.hang(times=1)
    holder = asyncio.ensure_future(pull(url))
    await until(lambda: stalled.hits)
    assert bucket.named("leases")
    holder.cancel()
    await asyncio.wait([holder])
    assert bucket.keys == set()


async def test_machines_do_not_queue_up_to_fail(origin, pull):
    origin.delay = 0.3
    pulls = [pull(origin.url("gone.npz")) for _ in range(10)]
    errors = await asyncio.gather(*pulls, return_exceptions=True)
    assert {type(each) for each in errors} == {NotFoundError}
    assert origin.peak_concurrency > 1


PRIVATE = {
    "header": lambda url: (url, {"headers": {"Authorization": "Bearer sesame"}}),
    "signed URL": lambda url: (f"{url}?X-Amz-Signature=sesame", {}),
    "password": lambda url: (url.replace("://", "://me:sesame@"), {}),
}


@pytest.mark.parametrize("kind", PRIVATE)
async def test_credentials_keep_a_pull_from_the_bucket(origin, bucket, pull, url, kind):
    url, keywords = PRIVATE[kind](url)
    await pull(url, **keywords)
    assert bucket.server.log == []
    for _ in range(2):
        origin.reset_log()
        await pull(url, settings={"share_private": True}, **keywords)
    assert origin.bytes_sent() == 0
    assert not any(b"sesame" in bucket[key] for key in bucket.keys)


async def test_so_do_configured_headers_bucket_keys_and_local_files(
    origin, bucket, pull, url, tmp_path
):
    await pull(url, settings={"credentials": (Credential(origin.url(), {"X-Key": "sesame"}),)})
    await pull(bucket.add("private/m.safetensors", FILE))
    (tmp_path / "m.safetensors").write_bytes(FILE)
    await pull(tmp_path / "m.safetensors")
    assert bucket.server.requests("bucket/fleet/*") == []


@pytest.mark.parametrize("path", ["", "/model.safetensors"])
async def test_of_the_hub_only_open_repositories_go_in(
    bucket, pull, make_origin, monkeypatch, path
):
    hub = start_hub(make_origin, monkeypatch)
    monkeypatch.setenv("HF_TOKEN", GOOD_TOKEN)
    files = {"model.safetensors": FILE, "config.json": b"{}"}
    for access in ("private", "gated"):
        hub.publish(f"org/{access}", files, **{access: True})
        await pull(f"hf://org/{access}{path}")
    assert bucket.server.log == []

    hub.publish("org/open", files)
    await pull(f"hf://org/open{path}")
    hub.publish("org/open", files | {"model.safetensors": safetensors_bytes(RETRAINED)})
    await pull(f"hf://org/open{path}", RETRAINED)
    hub.cdn.reset_log()
    assert list((await pull(f"hf://org/open{path}", RETRAINED)).entry.files) == ["config.json"]
    assert hub.cdn.log == []


async def test_credentials_in_a_manifest_end_the_lease_at_once(origin, bucket, pull):
    files = deeplearn_files(TENSORS)
    manifest = json.loads(files["manifest.json"])
    manifest["a"]["filename"] += "?X-Amz-Signature=sesame"
    url = origin.add_all("net", files | {"manifest.json": json.dumps(manifest)})
    shard = origin.hang("net/a", times=1)
    running = asyncio.ensure_future(pull(url))
    await until(lambda: shard.hits and not bucket.keys)
    origin.resume()
    await running
    assert bucket.keys == set()


async def test_a_shared_private_copy_still_takes_the_origins_consent(origin, pull, url):
    origin.required_headers = {"X-Key": "sesame"}
    await pull(url, settings={"share_private": True}, headers=origin.required_headers)
    with pytest.raises(AuthError):
        await pull(url, settings={"share_private": True})


@pytest.mark.parametrize("setting", ["bucket/prefix", "https://example.test/", "s3://b/../x"])
async def test_a_setting_that_names_no_bucket_is_bad_usage(pull, url, setting):
    with pytest.raises(UsageError, match="s3://bucket/prefix"):
        await pull(url, settings={"shared": setting})


async def test_the_setting_may_be_typed_loosely(origin, pull, url):
    await pull(url)
    origin.reset_log()
    await pull(url, settings={"shared": " S3://bucket/fleet/ "})
    assert origin.bytes_sent() == 0
