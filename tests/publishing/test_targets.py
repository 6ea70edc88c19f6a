"""What every target must do."""

import asyncio
import contextlib
import os

import numpy as np
import pytest

import fetchd
from fetchd.errors import IntegrityError, NotFoundError, UsageError
from fetchd.model.publication import LAYOUT, Publication, PublishedManifest, StoredBlob
from fetchd.publishing.push import PushOptions, push_files
from fetchd.publishing.static import StaticTarget
from fetchd.publishing.target import IncompleteError


@pytest.fixture
def static(target):
    if not isinstance(target, StaticTarget):
        pytest.skip("It holds no static files.")
    return target


async def push(target, files, **options):
    return await push_files(target, files, "", PushOptions(**options).checked())


def has(target, content):
    return target.has(StoredBlob.of(content.blob))


@pytest.mark.parametrize("size", [0, 1, (8 << 20) + 1])
async def test_a_blob_is_there_once_it_is_put(target, content, size):
    file = content(os.urandom(size))
    assert not await has(target, file)
    await target.put(StoredBlob.of(file.blob), file)
    assert await has(target, file)


@pytest.mark.parametrize("size", [10, (8 << 20) + 1])
async def test_a_file_that_changes_is_not_stored(target, content, size):
    file = content(bytes(size))
    file.path.write_bytes(b"x" + bytes(size - 1))
    with pytest.raises(IntegrityError, match="has changed"):
        await target.put(StoredBlob.of(file.blob), file)
    assert not await has(target, file)


async def test_a_version_that_lacks_a_blob_is_not_committed(target, content):
    manifest = PublishedManifest(fetchd_layout=LAYOUT, files={"a.bin": content(b"a").blob})
    with pytest.raises(IncompleteError):
        await target.commit(Publication.of(manifest), "one")
    assert await target.latest() is None


async def test_what_is_there_is_not_sent_again(target, content):
    first = await push(target, {"a.bin": content(b"aaa")})
    again = await push(target, {"a.bin": content(b"aaa")}, tag="same")
    more = await push(target, {"a.bin": content(b"aaa"), "b.bin": content(b"bb")})
    assert [each.sent_bytes for each in (first, again, more)] == [3, 0, 2]
    assert first.sha256 == again.sha256 != more.sha256


async def test_keep_leaves_the_last_versions_and_the_tagged_ones(destination, tmp_path):
    async def step_of(done):
        """As a newcomer gets it."""
        name = f"versions/{done.sha256}.json"
        if destination.startswith("oci:"):
            name = f"@sha256:{done.sha256}"
        with contextlib.suppress(NotFoundError):
            weights = await fetchd.load_checkpoint(destination + name, cache_dir=tmp_path / name)
            return weights["w"][0]

    def publish(step, **options):
        weights = {"w": np.arange(5000, dtype="i4") + step}
        return fetchd.publish(weights, destination, keep=2, **options)

    done = [await publish(step, tag="best" if step == 1 else None) for step in range(5)]
    assert [each.removed_versions for each in done] == [0, 0, 1, 0, 1]
    assert [await step_of(each) for each in done] == [None, 1, None, 3, 4]
    if destination.startswith(("s3:", "gs:")):
        await asyncio.sleep(1)  # Whole seconds cannot tell what was long ago cut off from the line.
    await publish(5)
    assert (await publish(6, tag="best")).removed_versions == 2


async def test_full_weights_may_go_only_every_third_version(destination, tmp_path):
    weights, sent = {"w": np.random.default_rng(0).random(5000)}, []
    for step in range(5):
        weights["w"][step] += 1
        done = await fetchd.publish(weights, destination, full_every=3, keep=1)
        sent.append(done.sent_bytes >= done.size)
        for cache in ("follower", f"newcomer-{step}"):
            loaded = await fetchd.load_checkpoint(destination, cache_dir=tmp_path / cache)
            assert loaded["w"].tobytes() == weights["w"].tobytes()
    assert sent == [True, False, False, True, False]
    assert (await fetchd.publish(weights, destination, full_every=3)).sha256 == done.sha256


async def test_the_same_weights_again_can_be_sent_in_full(destination):
    weights = {"w": np.random.default_rng(0).random(5000)}
    for step in range(2):
        weights["w"][step] += 1
        await fetchd.publish(weights, destination, full_every=9)
    done = await fetchd.publish(weights, destination, tag="final")
    assert done.sent_bytes == done.size


async def test_keep_spares_tags_shared_blobs_and_the_files_of_others(static, content):
    shared, steps = content(b"config"), [content(b"step %d" % step) for step in range(5)]
    foreign = ["notes.txt", f"blobs/{'0' * 64}", f"versions/{'0' * 64}.json", "tags/mine.json"]
    for key in foreign:
        await static.write(key, b"{}")
    for number, step in enumerate(steps):
        tag = "best" if number == 1 else None
        await push(static, {"c.bin": shared, "w.bin": step}, tag=tag, keep=2)
    assert [await has(static, step) for step in steps] == [False, True, False, True, True]
    assert await has(static, shared)
    assert [await static.read(key) for key in foreign] == [b"{}"] * 4
    assert len(await static.list_dates("versions")) == 4
    assert not await static.list_dates("claims")


async def test_keep_spares_a_blob_that_was_there_before(static, content):
    theirs = content(b"theirs")
    await static.write(StoredBlob.of(theirs.blob).key, b"theirs")
    assert (await push(static, {"w.bin": theirs})).sent_bytes == 0
    assert (await push(static, {"w.bin": content(b"next")}, keep=1)).removed_versions == 1
    assert await has(static, theirs)


async def test_keep_gives_an_unfinished_push_time(static, content, monkeypatch):
    early = content(b"no version names this yet")
    await static.put(StoredBlob.of(early.blob), early)
    await push(static, {"w.bin": content(b"one")}, keep=1)
    assert await has(static, early)
    monkeypatch.setattr("fetchd.publishing.static.UNFINISHED_SECONDS", 0, raising=False)
    await push(static, {"w.bin": content(b"two")}, keep=1)
    assert not await has(static, early)


async def test_another_programs_manifest_is_not_replaced(static, content):
    await static.write("manifest.json", b'{"name": "a web app"}')
    with pytest.raises(UsageError, match="did not write"):
        await push(static, {"a.bin": content(b"a")})


async def test_publishers_that_remove_each_others_blobs_commit_only_whole_versions(target, content):
    """They share three files, so each often finds one there that the other is about to remove."""
    pool = [content(b"weights %d" % number) for number in range(3)]

    async def publisher(name, order):
        for number in order:
            await push(target, {"w.bin": pool[number], "by.txt": content(name)}, keep=1)
            latest = await target.latest()
            is_whole = all([await target.has(blob) for blob in latest.manifest.blobs])
            assert is_whole or (await target.latest()).sha256 != latest.sha256

    await asyncio.gather(publisher(b"a", [0, 1, 2] * 2), publisher(b"b", [2, 1, 0] * 2))
    assert all([await target.has(blob) for blob in (await target.latest()).manifest.blobs])
