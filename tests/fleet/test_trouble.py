"""Whatever is wrong with the bucket or its contents, the pull is right."""

import asyncio
import time

import pytest
from msgspec.structs import replace

from fetchd.errors import UsageError
from fetchd.fleet import bucket as store
from fetchd.model.entry import Entry, Provenance, StoredFile, encoded
from fetchd.model.version import Version
from fetchd.pulls import workspace
from tests.support.children import run_forked
from tests.support.fleet import FILE, SHAPES, flipped, forge, is_upload, weights_key


def test_a_forked_child_takes_a_copy_and_leaves_obstore_alone(bucket, url, tmp_path, origin):
    warnings = run_forked(
        parent=f"fetchd.pull_sync({url!r}, cache_dir='parent')",
        child=f"""
            fetchd.pull_sync({url!r}, cache_dir="taker")
            fetchd.pull_sync({url!r}, cache_dir="fetcher", include=["b"])
        """,
        cwd=tmp_path,
    )
    (warning,) = warnings.splitlines()
    assert "spawn" in warning
    assert origin.bytes_sent() < 1.5 * len(FILE)


def test_a_child_that_is_the_first_to_need_the_bucket_shares(bucket, url, tmp_path):
    warnings = run_forked(child=f"fetchd.pull_sync({url!r}, cache_dir='child')", cwd=tmp_path)
    assert (warnings, len(bucket.named("/tags/"))) == ("", 1)


@pytest.mark.parametrize(
    ("kind", "damage", "warnings"),
    [
        ("weights", flipped, 1),
        ("weights", lambda data: data[:-1], 1),
        ("weights", lambda _: b"<html><body>", 1),
        ("weights", None, 0),
        ("record", lambda data: data[:20] + bytes(8) + data[28:], 1),
        ("record", None, 0),
        ("manifest", lambda data: data[:-9], 1),
        ("manifest", lambda data: data.replace(b'"record"', b'"other"'), 1),
        ("manifest", lambda _: b"<html><body>", 0),
    ],
)
async def test_damage_is_passed_over_and_replaced(
    origin, bucket, pull, url, kind, damage, warnings
):
    await pull(url)
    (record,) = set(bucket.named("/blobs/")) - {weights := weights_key(bucket)}
    key = {"weights": weights, "record": record, "manifest": bucket.named("/tags/")[0]}[kind]
    bucket.add(key, damage(bucket[key])) if damage else bucket.remove(key)
    assert len((await pull(url)).warnings) == warnings
    origin.reset_log()
    assert ((await pull(url)).warnings, origin.bytes_sent()) == ([], 0)


async def test_no_room_is_made_for_a_size_that_is_a_lie(bucket, pull, url, monkeypatch):
    await pull(url)
    forge(bucket, change_record=lambda _: {"size": 1 << 50}, stated_size=1 << 50)
    monkeypatch.setattr(workspace, "make_room", lambda *_: pytest.fail("It evicts."))
    (warning,) = (await pull(url)).warnings
    assert "damaged" in warning


@pytest.mark.parametrize("status", [400, 429, 503])
async def test_a_bucket_that_fails_halfway_through_a_copy_costs_one_warning(
    bucket, pull, url, status
):
    await pull(url)
    later = {"Retry-After": "200"}
    bucket.server.fail("*/blobs/*", status, headers=later, when=lambda each: not is_start(each))
    assert len((await asyncio.wait_for(pull(url), 15)).warnings) == 1


def is_start(request):
    return (request.headers["Range"] or "").startswith("bytes=0-")


def with_tensor(record, **changes):
    first, *rest = Entry(record, None).stored
    return {"stored": encoded([replace(first, **changes), *rest])}


def with_version(record, reference):
    versions = Entry(record, None).provenance.versions | {reference: Version(etag='"x"')}
    return {"provenance": encoded(Provenance(versions))}


@pytest.mark.parametrize(
    "change",
    [
        lambda _: {"files": {"../../../escaped": StoredFile(0, 0)}},
        lambda _: {"files": {"a": StoredFile(0, 0), "a/b": StoredFile(0, 0)}},
        lambda _: {"files": {"x" * 300: StoredFile(0, 0)}},
        lambda _: {"id": "../../other"},
        lambda _: {"size": 1 << 60},
        lambda _: {"format": "ann1"},
        lambda _: {"destination": "s3://bucket/elsewhere/"},
        lambda _: {"provenance": encoded(Provenance())},
        lambda _: {"annotations": encoded("text")},
        lambda record: {"key": replace(record.key, source_key="../..")},
        lambda record: with_version(record, "/etc/passwd"),
        lambda record: with_tensor(record, offset=record.size),
        lambda record: with_tensor(record, shape=(7,)),
        lambda record: with_tensor(record, offset=record.size - 4 * SHAPES["a"][0]),
        lambda record: with_tensor(record, dtype="'|O'", shape=(1 << 17,)),
        lambda record: with_tensor(record, dtype="nonsense("),
    ],
)
async def test_a_record_is_not_taken_at_its_word(origin, bucket, pull, url, change, tmp_path):
    await pull(url)
    forge(bucket, change_record=change)
    origin.reset_log()
    await pull(url)
    assert origin.bytes_sent() == len(FILE)
    assert list(tmp_path.rglob("escaped")) == []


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


@pytest.mark.parametrize("setting", ["bucket/prefix", "https://example.test/", "s3://b/../x"])
async def test_a_setting_that_names_no_bucket_is_bad_usage(pull, url, setting):
    with pytest.raises(UsageError, match="s3://bucket/prefix"):
        await pull(url, settings={"shared": setting})


async def test_the_setting_may_be_typed_loosely(origin, pull, url):
    await pull(url)
    origin.reset_log()
    await pull(url, settings={"shared": " S3://bucket/fleet/ "})
    assert origin.bytes_sent() == 0
