"""The push that follows a download."""

import asyncio
import time

import pytest

import fetchd
from fetchd.fleet import bucket as store
from fetchd.publishing import bucket as target
from tests.support.bucket import MockBucket, error
from tests.support.checkpoints import safetensors_bytes
from tests.support.fleet import FILE, RETRAINED, TENSORS, is_upload, until, weights_key


async def test_a_copy_is_a_published_version(bucket, pull, url, tmp_path, monkeypatch):
    entry = (await pull(url)).entry
    (tag,) = bucket.named("/tags/")
    assert tag.startswith("fleet/v3/")
    monkeypatch.delenv("FETCHD_SHARED")
    folder = await fetchd.get(f"s3://bucket/{tag}", cache_dir=tmp_path / "plain")
    assert (folder / "model.npz").read_bytes() == entry.path.read_bytes()


async def test_a_new_copy_takes_the_place_of_the_old_with_no_listing(origin, bucket, pull, url):
    """To those who may not list it, S3 also answers 403 for a key that is absent."""
    bucket.may_list = False
    bucket.server.alter(
        "bucket/*", lambda _, reply: error(403, "AccessDenied") if reply.status == 404 else reply
    )
    assert (await pull(url)).warnings == []
    earlier = set(bucket.named("/blobs/"))
    origin.add("m.safetensors", safetensors_bytes(RETRAINED), modified=time.time() - 60)
    for _ in range(2):
        origin.reset_log()
        assert (await pull(url, RETRAINED)).warnings == []
    assert (origin.bytes_sent(), len(bucket.keys), earlier & bucket.keys) == (0, 3, set())


async def test_a_failed_download_leaves_nothing(origin, bucket, pull, url):
    stall = origin.stall("*", at=len(FILE) - 100_000, times=1)
    running = asyncio.ensure_future(pull(url))
    await until(lambda: stall.hits)
    origin.remove("m.safetensors")
    origin.stop()
    origin.start()
    with pytest.raises(fetchd.FetchdError):
        await running
    assert bucket.keys == set()


async def test_a_failed_upload_leaves_no_copy(bucket, pull, url, monkeypatch):
    monkeypatch.setattr(target, "PART_BYTES", 200_000)
    bucket.server.fail("*", 400, when=lambda each: "partNumber=3" in each.query)
    assert len((await pull(url)).warnings) == 1
    assert bucket.named("/tags/") + bucket.named("/lease") == []


async def test_slow_writes_are_waited_for_while_reads_are_answered(bucket, pull, url, monkeypatch):
    monkeypatch.setattr(store, "PATIENCE_SECONDS", 0.7)
    bucket.server.slow("*", 1.2, when=is_upload)
    assert (await pull(url)).warnings == []
    assert weights_key(bucket)


async def test_a_private_ca_serves_for_writes_too(make_origin, pull, url, ca_bundle, monkeypatch):
    secure = MockBucket(make_origin(tls=True), monkeypatch)
    assert (await pull(url, settings={"ca_bundle": ca_bundle})).warnings == []
    assert secure.named("/tags/")


@pytest.mark.parametrize("suffix", ["", "manifest.json", "tags/one.json"])
async def test_a_published_source_is_not_uploaded(origin, bucket, pull, tmp_path, suffix):
    await fetchd.publish(TENSORS, str(folder := tmp_path / "site"), tag="one")
    paths = (path for path in folder.rglob("*") if path.is_file())
    url = origin.add_all("run", {str(p.relative_to(folder)): p.read_bytes() for p in paths})
    results = await asyncio.gather(*(pull(url + suffix) for _ in range(3)))
    assert [each.warnings for each in results] == [[]] * 3
    assert (bucket.keys, list(filter(is_upload, bucket.server.log))) == (set(), [])
