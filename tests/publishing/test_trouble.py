"""Kills, removals that overtake others, and what else a destination may hold."""

import asyncio
import functools
import itertools
import json
import os
import shutil
import signal
import tracemalloc

import numpy as np
import pytest

import fetchd
from fetchd.errors import FormatError, IntegrityError, NetworkError, UsageError
from fetchd.model.manifest import Blob
from fetchd.model.publication import LAYOUT, Publication, PublishedManifest
from fetchd.publishing.folder import FolderTarget
from fetchd.publishing.push import PushOptions, push_files
from tests.support.children import child_pull, die_before_call, exit_code
from tests.support.loop_watcher import no_file_calls

pytestmark = pytest.mark.usefixtures("quick_retries")


def step(number):
    return {"w": np.arange(50_000, dtype="i4") + number}


async def step_at(url, **keywords):
    weights = await fetchd.load_checkpoint(url, **keywords)
    np.testing.assert_array_equal(weights["w"], step(weights["w"][0])["w"])
    return weights["w"][0]


async def test_a_kill_at_any_step_leaves_a_whole_version(tmp_path):
    await fetchd.publish(step(1), tmp_path / "start")
    seen = set()
    for number in itertools.count():
        folder = shutil.copytree(tmp_path / "start", tmp_path / str(number))
        publish = functools.partial(fetchd.publish_sync, destination=folder, tag="t", keep=1)
        fault = (die_before_call, number, ("link", "replace", "unlink"))
        with child_pull(step(2), tmp_path / "own", fault, call=publish) as process:
            if not (code := exit_code(process)):
                break
        assert code == -signal.SIGKILL
        seen.add(await step_at(folder))
        await fetchd.publish(step(1), folder, tag="t", keep=1)  # What the dead one was removing.
        assert await step_at(folder) == 1
        assert not list(folder.glob("claims/*"))
        named = Publication.parse((folder / "manifest.json").read_bytes(), "").manifest.blobs
        assert {*folder.glob("blobs/*")} == {folder / blob.key for blob in named}
        assert {path.name[:64] for path in folder.glob("receipts/*")} == {b.sha256 for b in named}
    assert seen == {1, 2}
    assert not list(tmp_path.glob("own/v2/staging/*"))


async def test_a_commit_waits_for_a_removal_of_what_it_needs(tmp_path, monkeypatch):
    folder, delete = tmp_path / "published", FolderTarget.delete
    is_removing, may_remove = asyncio.Event(), asyncio.Event()

    async def held_up(self, key):
        if key.startswith("blobs/"):
            is_removing.set()
            await may_remove.wait()
        await delete(self, key)

    monkeypatch.setattr(FolderTarget, "delete", held_up)
    await fetchd.publish(step(1), folder)
    remover = asyncio.create_task(fetchd.publish(step(2), folder, keep=1))
    await is_removing.wait()
    second = asyncio.create_task(fetchd.publish(step(1), folder))
    assert not (await asyncio.wait([second], timeout=0.5))[0]
    may_remove.set()
    await asyncio.gather(remover, second)
    assert await step_at(folder) == 1


async def test_a_claim_from_another_machine_lapses(tmp_path):
    await fetchd.publish(step(1), folder := tmp_path / "published")
    (blob,) = folder.glob("blobs/*")
    claim = folder / f"claims/claim.00000000.1.{'0' * 16}"
    claim.write_text(f'{{"needs": [], "removes": ["blobs/{blob.name}"]}}')
    os.utime(claim, (0, 0))
    await fetchd.publish(step(1), folder, tag="again")
    assert not claim.exists()


async def test_a_pull_whose_version_is_removed_takes_the_next(tmp_path, origin):
    for number in (1, 2):
        await fetchd.publish(step(number), tmp_path / str(number))
    url = origin.add_all("run", tmp_path / "2")
    origin.add("run/manifest.json", (tmp_path / "1/manifest.json").read_bytes())
    latest = (tmp_path / "2/manifest.json").read_bytes()
    origin.hook("run/blobs/*", lambda _: origin.add("run/manifest.json", latest) and None)
    assert await step_at(url) == 2


async def test_a_plain_folder_that_becomes_a_destination_is_followed(tmp_path):
    folder = tmp_path / "model"
    await fetchd.save_checkpoint(step(1), folder / "model.safetensors")
    await fetchd.publish(step(3), folder / "inner")
    assert (await fetchd.get(folder, files="*") / "inner/manifest.json").exists()
    assert await step_at(folder) == 1
    with pytest.raises(UsageError, match="its own destination"):
        await fetchd.push(folder, folder)
    await fetchd.publish(step(2), folder)
    assert await step_at(folder) == await step_at(folder, mmap=False) == 2


async def test_no_file_call_is_made_on_the_loop(tmp_path, s3_destination):
    with no_file_calls():
        for number in (1, 2):
            await fetchd.publish(step(number), tmp_path / "published", keep=1)
            await fetchd.push(tmp_path / "published", s3_destination, keep=1)
            await fetchd.pull(s3_destination, cache_dir=tmp_path / "follower")


async def test_a_publisher_downloads_none_of_its_own_weights(bucket, s3_destination):
    for number in (1, 2, 3):
        done = await fetchd.publish(step(number), s3_destination, full_every=9)
    assert done.sent_bytes == done.patch_bytes < 1000
    assert bucket.server.bytes_sent("bucket/*blobs/*") == 0


async def test_keep_counts_the_versions_that_a_slow_publisher_never_saw(tmp_path, content):
    target, overtaking = FolderTarget(tmp_path / "published"), []

    def push(data, make_patches=None, **options):
        files = {"w.bin": content(data)}
        return push_files(target, files, "", PushOptions(**options), make_patches)

    async def be_overtaken(*_):
        for age, data in [(30, b"two"), (20, b"three"), (10, b"four")]:
            overtaking.append(target.root / f"versions/{(await push(data)).sha256}.json")
            os.utime(overtaking[-1], (0, overtaking[-1].stat().st_mtime - age))
        return {}

    os.utime(target.root / f"versions/{(await push(b'one')).sha256}.json", (0, 0))
    await push(b"slow", be_overtaken, keep=3)
    assert [path.exists() for path in overtaking] == [False, True, True]
    assert {b"three", b"four", b"slow"} <= {p.read_bytes() for p in target.root.glob("blobs/*")}


async def test_a_commit_waits_for_a_deletion_that_may_yet_arrive(tmp_path, monkeypatch):
    folder, delete, late = tmp_path / "published", FolderTarget.delete, []

    async def times_out(self, key):
        if key.startswith("blobs/"):
            late.append(folder / key)
            raise NetworkError("No answer came.")
        await delete(self, key)

    monkeypatch.setattr(FolderTarget, "delete", times_out)
    await fetchd.publish(step(1), folder)
    with pytest.raises(NetworkError):
        await fetchd.publish(step(2), folder, keep=1)
    again = asyncio.create_task(fetchd.publish(step(1), folder))
    await asyncio.wait([again], timeout=1)
    for path in late:
        path.unlink()
    for claim in folder.glob(f"claims/*.{os.getpid()}.*"):
        if b'"needs":[]' in claim.read_bytes():
            os.utime(claim, (0, 0))
    await again
    assert await step_at(folder) == 1


async def test_a_version_that_no_reader_would_take_is_not_committed(tmp_path, content):
    await fetchd.publish(step(1), folder := tmp_path / "published")
    with pytest.raises(FormatError, match="not a file's path"):
        await push_files(FolderTarget(folder), {"a\\b.bin": content(b"a")}, "", PushOptions())
    assert await step_at(folder) == 1


def test_a_manifest_of_deep_paths_takes_little_memory():
    files = {f"{number}/" + "a/" * 2000 + "w": Blob("0" * 64, 1) for number in range(20)}
    text = Publication.of(PublishedManifest(fetchd_layout=LAYOUT, files=files)).text
    tracemalloc.start()
    try:
        Publication.parse(text, "manifest.json")
        assert tracemalloc.get_traced_memory()[1] < 20 * len(text)
    finally:
        tracemalloc.stop()


async def test_only_so_many_bytes_of_earlier_manifests_are_read(tmp_path, monkeypatch):
    async def publish(folder):
        for number in range(6):
            await fetchd.publish(step(number), folder, full_every=99, cache_dir=tmp_path / "own")

    await publish(tmp_path / "long")
    for module in ("pulls.patches", "publishing.static"):
        monkeypatch.setattr(f"fetchd.{module}.MAX_LINEAGE_BYTES", 1000, raising=False)
    with pytest.raises(IntegrityError, match="only as a patch"):
        await step_at(tmp_path / "long")
    await publish(tmp_path / "short")
    assert await step_at(tmp_path / "short") == 5


async def test_no_secret_of_a_source_reaches_the_destination(tmp_path, origin):
    path = await fetchd.save_checkpoint(step(1), tmp_path / "w.safetensors")
    url = origin.add("w.safetensors", path.read_bytes()) + "?token=hush"
    await fetchd.push(url, folder := tmp_path / "published", headers={"X-Key": "hush"}, tag="t")
    assert not [each for each in folder.rglob("*.json") if b"hush" in each.read_bytes()]
    assert await step_at(folder) == 1


async def test_keep_spares_another_publishers_version_whose_date_ties(tmp_path, content):
    target = FolderTarget(tmp_path / "published")

    def push(data, make_patches=None):
        return push_files(target, {"w.bin": content(data)}, "", PushOptions(), make_patches)

    async def be_overtaken(*_):
        await push(b"fast")
        return {}

    await push(b"one")
    await push(b"two")
    await push(b"slow", be_overtaken)
    for path in target.root.glob("versions/*"):
        os.utime(path, (1e9, 1e9))
    assert await target.prune(2) == 1
    assert {p.read_bytes() for p in target.root.glob("blobs/*")} == {b"two", b"fast", b"slow"}


RESAVED = {
    "BOM and CRLF": lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
    "sorted": lambda text: json.dumps(json.loads(text), indent=2, sort_keys=True).encode(),
}


@pytest.mark.parametrize("resave", RESAVED)
async def test_manifests_that_were_saved_again_are_the_same_versions(tmp_path, run_cli, resave):
    folder, lock = tmp_path / "published", tmp_path / "lock"
    for number in (1, 2, 3):
        done = await fetchd.publish(step(number), folder, tag="t", full_every=9)
    assert run_cli("lock", done.url, "--lock", lock).returncode == 0
    for path in folder.rglob("*.json"):
        path.write_bytes(RESAVED[resave](path.read_bytes()))
    assert await step_at(folder, sha256=done.sha256, cache_dir=tmp_path / "pinned") == 3
    await fetchd.publish(step(4), folder, keep=1)
    assert await step_at(done.url, lock=lock, cache_dir=tmp_path / "locked") == 3


@pytest.mark.parametrize("damage", [lambda _: b"", lambda text: text.decode().encode("utf-16")])
async def test_keep_removes_nothing_while_a_tag_cannot_be_read(tmp_path, damage):
    await fetchd.publish(step(1), folder := tmp_path / "published", tag="best")
    text = (tag := folder / "tags/best.json").read_bytes()
    tag.write_bytes(damage(text))
    with pytest.raises(FormatError, match=r"new version is at .*best\.json"):
        await fetchd.publish(step(2), folder, keep=1)
    tag.write_bytes(text)
    tag.with_name("._best.json").write_bytes(b"\0\5\26\7")
    assert (await fetchd.publish(step(3), folder, keep=1)).removed_versions == 1
    assert await step_at(tag) == 1


async def test_a_damaged_old_manifest_stops_no_push(tmp_path):
    first = await fetchd.publish(step(1), folder := tmp_path / "published")
    os.truncate(folder / f"versions/{first.sha256}.json", 60)
    await fetchd.publish(step(2), folder, keep=1, full_every=9)
    assert await step_at(folder, cache_dir=tmp_path / "newcomer") == 2


@pytest.mark.parametrize("is_served", [False, True])
async def test_a_locked_version_outlasts_its_tag(tmp_path, origin, run_cli, is_served):
    folder, lock = tmp_path / "published", tmp_path / "lock"
    await fetchd.publish(step(1), folder, tag="t")
    await fetchd.publish(step(2), folder)
    origin.add_all("run", folder)
    url = origin.url("run/tags/t.json") if is_served else folder / "tags/t.json"
    assert run_cli("lock", url, "--lock", lock).returncode == 0
    origin.remove("run/tags/t.json")
    (folder / "tags/t.json").unlink()
    assert await step_at(url, lock=lock, cache_dir=tmp_path / "loader") == 1
    assert run_cli("sync", "--lock", lock, "--cache-dir", tmp_path / "synced").returncode == 0


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("tags/", "is reserved"),
        ("run/tags/best.json", "names a version. Push to s3://bucket/run/,"),
        ("run/manifest.json", "names a version"),
        ("run//policy", "in its path"),
    ],
)
async def test_a_destination_that_readers_would_misread_is_refused(bucket, name, cause):
    with pytest.raises(UsageError, match=cause):
        await fetchd.publish(step(1), f"s3://bucket/{name}")
    assert not bucket.server.log


async def test_small_files_do_not_wait_for_each_other(tmp_path, content, monkeypatch):
    upload, all_begun = FolderTarget.upload, asyncio.Barrier(12)

    async def far_away(self, blob, content):
        await asyncio.wait_for(all_begun.wait(), 30)
        await upload(self, blob, content)

    monkeypatch.setattr(FolderTarget, "upload", far_away)
    files = {f"{number}.bin": content(bytes([number])) for number in range(all_begun.parties)}
    done = await push_files(FolderTarget(tmp_path / "published"), files, "", PushOptions())
    assert done.sent_bytes == len(files)
