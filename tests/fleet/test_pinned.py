"""A pull that is pinned by a digest does not take the bucket's word for it."""

import hashlib
import io
import zlib

import numpy as np
import pytest
from msgspec.structs import replace

import fetchd
from fetchd.cache.store import Cache
from fetchd.cli.main import run
from fetchd.config import load_settings
from fetchd.fleet import tier
from fetchd.model.entry import Entry, Provenance, encoded
from fetchd.model.manifest import Blob, Manifest
from fetchd.model.plan import Annotations
from fetchd.model.request import Request
from tests.support.checkpoints import (
    assert_same_tensors,
    deeplearn_files,
    many_tensors,
    random_tensors,
    read_npz,
    safetensors_bytes,
    sharded_safetensors_files,
)
from tests.support.fleet import FILE, RETRAINED, TENSORS, flipped, forge
from tests.support.hub import start_hub

PIN = hashlib.sha256(FILE).hexdigest()
LOCKED = {"m.safetensors": Blob(PIN, len(FILE))}


async def fetch(url, form, cache, **fields):
    async with fetchd.Client(cache) as client:
        return await client.fetch(Request(url, form, **fields))


def lock_of(url, files, main_file, commit=None):
    blobs = {n: Blob(hashlib.sha256(each).hexdigest(), len(each)) for n, each in files.items()}
    return Manifest(url, blobs, main_file, commit)


def swap_names(record):
    first, second = Entry(record, None).stored
    return {"stored": encoded([replace(first, name=second.name), replace(second, name=first.name)])}


def stating(name, **fields):
    return lambda record: {"files": {name: replace(record.files["m.safetensors"], **fields)}}


@pytest.mark.parametrize("stored", ["npz", "ann1"])
async def test_a_pinned_pull_gives_the_same_file_with_no_request(origin, bucket, tmp_path, stored):
    data = safetensors_bytes(many_tensors(2000), {"by": "tests"} if stored == "npz" else None)
    url, pin = origin.add("m.safetensors", data), hashlib.sha256(data).hexdigest()
    unpinned = await fetchd.pull(url, format=stored, cache_dir=tmp_path / "plain")
    for machine in "xy":
        origin.reset_log()
        entry = await fetchd.pull(url, sha256=pin, format=stored, cache_dir=tmp_path / machine)
        assert entry.path.read_bytes() == unpinned.path.read_bytes()
    assert origin.log == []


async def test_weights_in_any_format_are_shared(origin, pull):
    np.savez_compressed(packed := io.BytesIO(), **TENSORS)
    url, pin = origin.add("m.npz", packed.getvalue()), hashlib.sha256(packed.getvalue()).hexdigest()
    await pull(url, sha256=pin)
    origin.reset_log()
    assert ((await pull(url, sha256=pin)).warnings, origin.log) == ([], [])


@pytest.mark.parametrize("form", ["original", "any", "npz"])
@pytest.mark.parametrize("is_sharded", [False, True])
async def test_a_locked_pull_takes_the_copy(origin, bucket, tmp_path, form, is_sharded):
    files = deeplearn_files(TENSORS) if is_sharded else {"model.safetensors": FILE}
    files = {n: each.encode() if isinstance(each, str) else each for n, each in files.items()}
    blobs = {n: Blob(hashlib.sha256(each).hexdigest(), len(each)) for n, each in files.items()}
    url = origin.add_all("net", files)
    lock = Manifest(url, blobs, "manifest.json" if is_sharded else "model.safetensors")
    for machine in "xy":
        origin.reset_log()
        entry = await fetch(url, form, tmp_path / machine, manifest=lock)
    assert (origin.bytes_sent(), entry.manifest.files) == (0, blobs)
    if form == "npz":
        assert_same_tensors(read_npz(entry.path), TENSORS)


@pytest.mark.parametrize("form", ["original", "npz"])
@pytest.mark.parametrize("is_locked", [False, True])
@pytest.mark.parametrize(
    "forgery",
    [
        {"change_weights": flipped},
        {
            "change_weights": flipped,
            "change_record": stating(
                "m.safetensors", sha256=hashlib.sha256(flipped(FILE)).hexdigest()
            ),
        },
        {"change_record": stating("../../m.safetensors")},
        {"change_record": swap_names},
        {"change_record": lambda _: {"annotations": encoded(Annotations({"by": "another"}))}},
    ],
    ids=["weights", "weights and digest", "path", "table", "metadata"],
)
async def test_a_forgery_never_arrives(origin, bucket, url, tmp_path, forgery, is_locked, form):
    pin = {"manifest": Manifest(url, LOCKED, "m.safetensors")} if is_locked else {"sha256": PIN}
    sound = await fetch(url, form, tmp_path / "one", **pin)
    forge(bucket, **forgery)
    for machine in ("two", "three"):
        origin.reset_log()
        entry = await fetch(url, form, tmp_path / machine, **pin)
        assert entry.path.read_bytes() == sound.path.read_bytes()
        assert (entry.stored, entry.metadata) == (sound.stored, sound.metadata)
    assert origin.bytes_sent() == 0


async def test_a_copy_taken_without_a_pin_satisfies_none_later(bucket, pull, url):
    await pull(url)
    forge(bucket, change_record=lambda _: {"sha256": "0" * 64})
    await pull(url, on="one")
    with pytest.raises(fetchd.IntegrityError):
        await pull(url, on="one", sha256="0" * 64)


async def test_a_pinned_selection_comes_from_the_origin(bucket, pull, url):
    assert (await pull(url, {"a": TENSORS["a"]}, include=["a"], sha256=PIN)).warnings == []
    assert bucket.server.log == []


@pytest.mark.parametrize("is_locked", [False, True])
async def test_a_folder_of_which_get_takes_more_is_still_pulled(
    bucket, make_origin, monkeypatch, tmp_path, is_locked
):
    files = {
        "model.safetensors": FILE,
        "modules.json": b'[{"path": ""}, {"path": "2_Dense"}]',
        "2_Dense/model.safetensors": safetensors_bytes(RETRAINED),
    }
    hub = start_hub(make_origin, monkeypatch)
    hub.publish("org/name", files)
    lock = lock_of("hf://org/name", files, "model.safetensors")
    pin = {"manifest": lock} if is_locked else {"sha256": PIN}
    for machine in "xy":
        entry = await fetch("hf://org/name", "npz", tmp_path / machine, **pin)
        assert_same_tensors(read_npz(entry.path), TENSORS)


@pytest.mark.parametrize("route", ["bucket", "cache", "cache, with the bucket unset"])
def test_a_lock_records_what_the_origin_serves(bucket, url, tmp_path, monkeypatch, route):
    fetchd.get_sync(url, cache_dir=tmp_path / "first")
    forged = flipped(FILE)
    digests = {"sha256": hashlib.sha256(forged).hexdigest(), "crc": zlib.crc32(forged)}
    forge(bucket, flipped, stating("m.safetensors", **digests))
    if route != "bucket":
        assert fetchd.get_sync(url).read_bytes() == forged
    if route.endswith("unset"):
        monkeypatch.delenv("FETCHD_SHARED")
    monkeypatch.chdir(tmp_path)
    assert run(["lock", url]) == 0
    assert PIN in (tmp_path / "fetchd.lock").read_text()
    assert list(Cache(load_settings().cache_dir).staging.iterdir()) == []


@pytest.mark.parametrize("form", ["original", "npz"])
@pytest.mark.parametrize("was_taken_unpinned", [False, True])
@pytest.mark.parametrize("lie", [{"is_one_file": True}, {"source_format": ""}])
async def test_the_digest_of_an_index_is_refused_whatever_a_record_says(
    origin, bucket, tmp_path, monkeypatch, form, was_taken_unpinned, lie
):
    monkeypatch.setattr(tier, "copy_name", lambda *_: "any")  # A writer can use any name.
    files = sharded_safetensors_files(TENSORS)
    index = files[name := "model.safetensors.index.json"]
    pin = hashlib.sha256(index.encode() if isinstance(index, str) else index).hexdigest()
    url = origin.add_all("net", files) + name
    await fetch(url, "original", tmp_path / "first")
    forge(bucket, change_record=lambda _: lie)
    if was_taken_unpinned:
        await fetch(url, "original", tmp_path / "second")
    with pytest.raises(fetchd.UsageError, match="sha256"):
        await fetch(url, form, tmp_path / "second", sha256=pin)


async def test_a_digest_lets_no_other_weights_in_as_side_files(
    bucket, make_origin, monkeypatch, tmp_path
):
    monkeypatch.setattr(tier, "copy_name", lambda *_: "any")
    files = {"model.safetensors": FILE, "adapter_model.bin": b"other weights"}
    start_hub(make_origin, monkeypatch).publish("org/name", files)
    plain = await fetch("hf://org/name", "original", tmp_path / "plain", sha256=PIN)
    await fetch("hf://org/name", "original", tmp_path / "more", sha256=PIN, files=tuple(files))
    forge(bucket, change_record=lambda _: {"key": plain.record.key})
    entry = await fetch("hf://org/name", "original", tmp_path / "taker", sha256=PIN)
    assert list(entry.record.files) == ["model.safetensors"]


async def test_a_copy_taken_without_a_lock_satisfies_none_later(bucket, pull, url, tmp_path):
    def with_all_as_its_header(record):
        versions = Entry(record, None).provenance.versions
        provenance = Provenance(versions, headers={record.main_file: [(0, FILE)]})
        return swap_names(record) | {"provenance": encoded(provenance)}

    sound = (await pull(url)).entry
    forge(bucket, change_record=with_all_as_its_header)
    assert (await fetch(url, "npz", tmp_path / "one")).stored != sound.stored
    entry = await fetch(
        url, "npz", tmp_path / "one", manifest=Manifest(url, LOCKED, "m.safetensors")
    )
    assert entry.stored == sound.stored


@pytest.mark.parametrize("is_locked", [False, True])
async def test_a_pinned_pull_keeps_nothing_but_its_npz(origin, bucket, url, tmp_path, is_locked):
    pin = {"manifest": Manifest(url, LOCKED, "m.safetensors")} if is_locked else {"sha256": PIN}
    for cache in (tmp_path / "holder", tmp_path / "taker"):
        entry = await fetch(url, "npz", cache, **pin)
        kept = sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())
        assert kept < 1.1 * len(FILE)
        assert (await fetch(url, "npz", cache, offline=True, **pin)).id == entry.id
        assert (await fetch(url, "npz", cache, offline=True)).id == entry.id
    assert origin.bytes_sent() == len(FILE)


@pytest.mark.parametrize("form", ["npz", "any"])
@pytest.mark.parametrize("notes", [b"changed", None])
async def test_a_locked_file_that_is_not_needed_may_have_changed(
    origin, bucket, tmp_path, notes, form
):
    files = {"model.safetensors": FILE, "notes.txt": b"as locked"}
    url = origin.add_all("net", files)
    origin.add("net/notes.txt", notes) if notes else origin.remove("net/notes.txt")
    lock = lock_of(url, files, "model.safetensors")
    assert (await fetch(url, form, tmp_path, manifest=lock)).tensors.keys() == TENSORS.keys()


async def test_a_wrong_digest_costs_no_more_than_without_the_bucket(origin, bucket, url, tmp_path):
    lock = lock_of(url, {"m.safetensors": flipped(FILE)}, "m.safetensors")
    with pytest.raises(fetchd.IntegrityError):
        await fetch(url, "npz", tmp_path, manifest=lock)
    assert origin.bytes_sent() < 2.5 * len(FILE)


async def test_a_pinned_follower_still_takes_patches(origin, bucket, pull, tmp_path):
    tensors, folder = {name: each.copy() for name, each in TENSORS.items()}, tmp_path / "site"
    for _ in range(2):
        tensors["a"][0] += 1
        pin = (await fetchd.publish(tensors, str(folder))).sha256
        paths = (path for path in folder.rglob("*") if path.is_file())
        url = origin.add_all("run", {str(p.relative_to(folder)): p.read_bytes() for p in paths})
        origin.reset_log()
        await pull(url, tensors, on="one", sha256=pin)
    assert origin.bytes_sent() < len(FILE) / 4


@pytest.mark.parametrize("is_locked", [False, True])
async def test_a_version_that_is_built_on_an_unpinned_copy_satisfies_no_pin(
    bucket, make_origin, monkeypatch, tmp_path, is_locked
):
    def with_other_weights(record):
        first, second = Entry(record, None).stored
        return {"stored": encoded([replace(second, name="a"), replace(first, name="b")])}

    tensors = random_tensors({"a": (1 << 16,), "b": (1 << 16,)})
    files, url = {"model.safetensors": safetensors_bytes(tensors)}, "hf://org/name"
    (hub := start_hub(make_origin, monkeypatch)).publish("org/name", files)
    sound = await fetch(url, "npz", tmp_path / "first")
    forge(bucket, change_record=with_other_weights)
    assert (await fetch(url, "npz", tmp_path / "one")).stored != sound.stored
    commit = hub.publish("org/name", files := files | {"config.json": b"{}"})
    await fetch(url, "npz", tmp_path / "one")
    lock = lock_of(url, files, "model.safetensors", commit)
    pin = {"manifest": lock} if is_locked else {"sha256": lock.files["model.safetensors"].sha256}
    monkeypatch.delenv("FETCHD_SHARED")
    for offline in (False, True):
        entry = await fetch(url, "npz", tmp_path / "one", offline=offline, **pin)
        assert entry.stored == sound.stored


@pytest.mark.parametrize("path", ["", "/model.safetensors"])
async def test_a_pinned_model_is_shared_with_its_side_files(pull, make_origin, monkeypatch, path):
    files = {"model.safetensors": FILE, "config.json": b"{}", "1_Pooling/config.json": b"[]"}
    (hub := start_hub(make_origin, monkeypatch)).publish("org/name", files)
    for _ in range(2):
        hub.cdn.reset_log()
        result = await pull(f"hf://org/name{path}", sha256=PIN)
        assert (result.warnings, len(result.entry.files)) == ([], 2)
    assert hub.cdn.log == []


async def test_a_locked_copy_stands_in_for_a_hub_that_is_down(
    bucket, make_origin, monkeypatch, tmp_path
):
    files, url = {"model.safetensors": FILE}, "hf://org/name"
    commit = (hub := start_hub(make_origin, monkeypatch)).publish("org/name", files)
    lock = lock_of(url, files, "model.safetensors", commit)
    await fetch(url, "npz", tmp_path / "first", manifest=lock)
    hub.cdn.stop()
    hub.site.stop()
    entry = await fetch(url, "npz", tmp_path / "second", manifest=lock)
    assert_same_tensors(read_npz(entry.path), TENSORS)
