"""`export` and `save_checkpoint` write exact files, whole or not at all, in bounded memory."""

import errno
import json
import os
import stat
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import fetchd
from tests.support.ann1 import read_ann1
from tests.support.caching import failing_with, only, pull_expecting, serve, version
from tests.support.checkpoints import (
    assert_same_tensors,
    read_npz,
    safetensors_bytes,
    sharded_safetensors_files,
    write_files,
)

pytestmark = pytest.mark.usefixtures("cache_dir")

V1 = version(1)
MIXED = {"weight": V1["a"], "wide": V1["b"].astype("f8"), "ids": np.arange(5)}
READERS = {"npz": read_npz, "ann1": read_ann1, "safetensors": safetensors.numpy.load_file}


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.mark.parametrize("second", READERS)
@pytest.mark.parametrize("first", READERS)
def test_every_format_is_saved_and_converts_to_every_other(out, first, second):
    saved = fetchd.save_checkpoint_sync(V1, out / f"saved.{first}")
    assert_same_tensors(READERS[first](saved), V1)
    exported = fetchd.export_sync(saved, out / f"new/exported.{second.upper()}", exclude="b")
    assert_same_tensors(READERS[second](exported), only(V1, "a", "c"))


@pytest.mark.parametrize("dtype", ["float16", " FP16", np.float16, np.dtype("f2")])
def test_a_dtype_casts_the_floats_and_nothing_else(origin, out, dtype):
    halves = MIXED | {name: MIXED[name].astype("f2") for name in ("weight", "wide")}
    url = origin.add("model.safetensors", safetensors_bytes(MIXED))
    assert_same_tensors(read_npz(fetchd.export_sync(url, out / "a.npz", dtype=dtype)), halves)
    saved = fetchd.save_checkpoint_sync(MIXED, out / "b.npz", dtype=dtype)
    assert_same_tensors(read_npz(saved), halves)
    pull_expecting(url, MIXED)


@pytest.mark.parametrize("dtype", [float, ml_dtypes.bfloat16, "half"])
def test_saving_and_loading_understand_a_dtype_alike(out, dtype):
    plain = fetchd.save_checkpoint_sync(V1, out / "plain.npz")
    cast = fetchd.save_checkpoint_sync(V1, out / "cast.npz", dtype=dtype)
    assert_same_tensors(
        fetchd.load_checkpoint_sync(cast), fetchd.load_checkpoint_sync(plain, dtype=dtype)
    )


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("model.pt", {}),
        ("model.npz", {"format": "ann1"}),
        ("model.npz", {"dtype": "int8"}),
        ("model.npz", {"dtype": 16}),
        ("pipe.npz", {}),
    ],
)
def test_a_bad_destination_is_refused_before_anything_is_fetched(origin, out, name, keywords):
    os.mkfifo(out / "pipe.npz")
    with pytest.raises(fetchd.UsageError):
        fetchd.export_sync(serve(origin, V1), out / name, **keywords)
    assert not origin.log


@pytest.mark.parametrize("name", ["", "-"])
def test_no_name_is_not_taken_for_one(out, monkeypatch, name):
    monkeypatch.chdir(out)
    with pytest.raises(fetchd.UsageError, match="Name a file"):
        fetchd.save_checkpoint_sync(V1, name, format="npz")


def test_a_folder_gets_the_weights_and_the_side_files(origin, out):
    origin.add_all("ckpt", {"config.json": "{}", "pooling/config.json": "[]"})
    files = ["config.json", "pooling/config.json"]
    path = fetchd.export_sync(serve(origin, V1), f"{out}/model/", files=files)
    assert_same_tensors(safetensors.numpy.load_file(path), V1)
    found = {str(each.relative_to(path.parent)) for each in out.rglob("*") if each.is_file()}
    assert found == {"model.safetensors", *files}
    assert (path.parent / files[1]).read_text() == "[]"


@pytest.mark.parametrize(
    ("entry", "written"),
    [
        ("adapter_model.safetensors", "adapter_model.safetensors"),
        ("diffusion_pytorch_model.fp16.safetensors", "diffusion_pytorch_model.safetensors"),
        ("step-900.safetensors", "model.safetensors"),
    ],
)
def test_a_folder_gets_the_name_that_its_library_looks_for(origin, out, entry, written):
    fetchd.export_sync(origin.add(entry, safetensors_bytes(V1)), out)
    assert os.listdir(out) == [written]


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_a_folder_that_is_cast_says_so_in_its_config(origin, out, key):
    origin.add("ckpt/config.json", json.dumps({key: "float32", "size": 3}))
    fetchd.export_sync(serve(origin, V1), out, files="config.json", dtype="bf16")
    assert json.loads((out / "config.json").read_text()) == {key: "bfloat16", "size": 3}


def test_a_side_file_with_the_name_of_the_weights_is_refused(origin, out):
    origin.add("ckpt/model.safetensors", b"another file")
    with pytest.raises(fetchd.UsageError, match="side file"):
        fetchd.export_sync(serve(origin, V1), out, files="model.safetensors")
    assert os.listdir(out) == []


def test_a_folder_whose_index_would_lead_to_older_weights_is_refused(origin, out):
    older = write_files(out, sharded_safetensors_files(version(2)))
    with pytest.raises(fetchd.UsageError, match=r"model\.safetensors\.index\.json"):
        fetchd.export_sync(serve(origin, V1), older)
    assert not (out / "model.safetensors").exists()
    fetchd.export_sync(older, out / "model.safetensors")  # Merging shards, under a name of choice.


def test_exporting_onto_the_source_itself_is_safe_and_keeps_its_mode(out):
    source = fetchd.save_checkpoint_sync(V1, out / "model.safetensors")
    source.chmod(0o600)
    fetchd.export_sync(source, source, dtype="float16")
    pull_expecting(source, {name: array.astype("f2") for name, array in V1.items()})
    assert stat.S_IMODE(source.stat().st_mode) == 0o600


def test_nothing_is_written_over_a_cached_file(origin, tmp_path):
    url = serve(origin, V1)
    edited = fetchd.load_checkpoint_sync(url, cache_dir=tmp_path / "another")
    edited["a"] += 1
    (tmp_path / "link").symlink_to(edited.path.parent)
    for target in (edited.path, tmp_path / "link/model.npz", edited.path.parent):
        with pytest.raises(fetchd.UsageError, match="inside a cache"):
            fetchd.save_checkpoint_sync(edited, target)
    (tmp_path / "link.npz").symlink_to(edited.path)
    fetchd.save_checkpoint_sync(edited, tmp_path / "link.npz")
    pull_expecting(url, V1, cache_dir=tmp_path / "another")


@pytest.mark.parametrize("call", ["pwrite", "fsync", "replace"])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(out, monkeypatch, call):
    (out / "model.npz").write_text("old")
    monkeypatch.setattr(os, call, failing_with(errno.ENOSPC))
    with pytest.raises(fetchd.StorageError, match=r"model\.npz"):
        fetchd.save_checkpoint_sync(V1, out / "model.npz")
    assert {path.name: path.read_text() for path in out.iterdir()} == {"model.npz": "old"}


def test_what_a_format_cannot_hold_is_refused_by_name(out):
    with pytest.raises(fetchd.FormatError) as refusal:
        fetchd.save_checkpoint_sync(MIXED, out / "model.ann1", dtype="float32")
    assert refusal.value.variable == "ids"
    assert not list(out.iterdir())


def test_metadata_is_saved_or_refused_but_never_dropped(out):
    saved = fetchd.save_checkpoint_sync(V1, out / "a.npz", metadata={"step": [7]})
    assert fetchd.describe_sync(saved).metadata == {"step": [7]}
    saved = fetchd.save_checkpoint_sync(V1, out / "a.safetensors", metadata={"step": "7"})
    with safetensors.safe_open(saved, "numpy") as file:
        assert file.metadata() == {"step": "7"}
    for name, step in [("b.safetensors", 7), ("b.ann1", "7")]:
        with pytest.raises(fetchd.FormatError, match="'step'"):
            fetchd.save_checkpoint_sync(V1, out / name, metadata={"step": step})


def test_memory_does_not_grow_with_the_file(out):
    large = {"w": np.broadcast_to(np.float32(1), (96, 2**18))}
    tracemalloc.start()
    try:
        saved = fetchd.save_checkpoint_sync(large, out / "a.safetensors")
        exported = fetchd.export_sync(saved, out / "b.npz", dtype="float16")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < large["w"].nbytes / 2
    assert (read_npz(exported)["w"] == 1).all()
