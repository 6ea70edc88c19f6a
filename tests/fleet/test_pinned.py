"""A pull that is pinned by a digest does not take the bucket's word for it."""

import hashlib
import io

import numpy as np
import pytest
from msgspec.structs import replace

import fetchd
from fetchd.model.entry import Entry, encoded
from fetchd.model.manifest import Blob, Manifest
from fetchd.model.plan import Annotations
from fetchd.model.request import Request
from tests.support.checkpoints import (
    assert_same_tensors,
    deeplearn_files,
    many_tensors,
    read_npz,
    safetensors_bytes,
)
from tests.support.fleet import FILE, RETRAINED, TENSORS, flipped, forge
from tests.support.hub import start_hub

PIN = hashlib.sha256(FILE).hexdigest()
LOCKED = {"m.safetensors": Blob(PIN, len(FILE))}


async def fetch(url, form, cache, **fields):
    async with fetchd.Client(cache) as client:
        return await client.fetch(Request(url, form, **fields))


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
    blobs = {n: Blob(hashlib.sha256(each).hexdigest(), len(each)) for n, each in files.items()}
    lock = Manifest("hf://org/name", blobs, "model.safetensors")
    pin = {"manifest": lock} if is_locked else {"sha256": PIN}
    for machine in "xy":
        entry = await fetch("hf://org/name", "npz", tmp_path / machine, **pin)
        assert_same_tensors(read_npz(entry.path), TENSORS)
