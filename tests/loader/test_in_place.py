"""Loads that copy read a local file where it lies, whole and in one version."""

import gzip
import itertools
import os

import numpy as np
import pytest
import torch

import fetchd
from fetchd.loader.reader import WeightsFile
from tests.support.checkpoints import (
    assert_same_tensors,
    deeplearn_files,
    random_tensors,
    read_npz,
    safetensors_bytes,
    sharded_safetensors_files,
    write_files,
)
from tests.support.rot import flip_bit

SHAPES = {"a": (300, 200), "b": (5,), "c": (300, 200)}
TENSORS = random_tensors(SHAPES)


def write(kind, folder, tensors=TENSORS):
    folder.mkdir(exist_ok=True)
    path = folder / f"weights.{kind}"
    if kind in ("shards", "deeplearn"):
        make = sharded_safetensors_files if kind == "shards" else deeplearn_files
        write_files(folder, make(tensors))
        return folder
    if kind == "packed.npz":
        np.savez_compressed(path, **tensors)
    elif kind == "gz":
        path.write_bytes(gzip.compress(safetensors_bytes(tensors)))
    else:
        fetchd.save_checkpoint_sync(tensors, path)
    return path


def into(source, **keywords):
    target = {name: torch.empty(shape, device="meta") for name, shape in SHAPES.items()}
    fetchd.load_into_sync(target, source, device="cpu", **keywords)
    return {name: tensor.numpy() for name, tensor in target.items()}


def owned(source, **keywords):
    return fetchd.load_checkpoint_sync(source, mmap=False, **keywords)


@pytest.mark.parametrize("load", [into, owned])
@pytest.mark.parametrize(
    "kind", ["safetensors", "shards", "npz", "packed.npz", "ann1", "gz", "deeplearn"]
)
def test_nothing_is_written_to_the_cache(tmp_path, cache_dir, monkeypatch, kind, load):
    source = write(kind, tmp_path / "model")
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    assert_same_tensors(load(source), TENSORS)
    assert not list(cache_dir.rglob("*"))
    assert not list(temporary.iterdir())


@pytest.fixture
def rewrite(tmp_path, monkeypatch):
    """Saves each of `versions` over the model, right after a read of a large tensor."""

    def arrange(kind, versions):
        read_into = WeightsFile.read_into

        def read_then_save(file, buffer, offset):
            read_into(file, buffer, offset)
            if len(buffer) > 1000 and (tensors := next(versions, None)):
                for name, data in sharded_safetensors_files(tensors).items():
                    with open(tmp_path / "model" / name, kind) as shard:
                        shard.write(data)

        monkeypatch.setattr(WeightsFile, "read_into", read_then_save)
        monkeypatch.setattr("fetchd.loader.reader.READERS", 1)
        monkeypatch.setattr("fetchd.pulls.in_place._WAITS_FOR_A_WRITER", (0, 0, 0))
        return write("shards", tmp_path / "model")

    return arrange


@pytest.mark.parametrize("load", [into, owned])
@pytest.mark.parametrize("mode", ["r+b", "wb"])
def test_a_save_in_the_middle_starts_the_load_over(rewrite, mode, load):
    newer = random_tensors(SHAPES, seed=1)
    assert_same_tensors(load(rewrite(mode, iter([newer]))), newer)


def test_a_file_that_keeps_changing_leaves_the_target_on_meta(rewrite):
    source = rewrite("r+b", (random_tensors(SHAPES, seed=n) for n in itertools.count(1)))
    target = {name: torch.empty(shape, device="meta") for name, shape in SHAPES.items()}
    with pytest.raises(fetchd.IntegrityError, match="keeps changing"):
        fetchd.load_into_sync(target, source, device="cpu")
    assert all(tensor.is_meta for tensor in target.values())


def test_the_crcs_that_an_npz_states_are_checked(tmp_path):
    path = write("npz", tmp_path)
    flip_bit(path, path.stat().st_size // 4)
    with pytest.raises(fetchd.IntegrityError, match="'a' is damaged"):
        owned(path)


def test_path_is_of_the_loaded_version_or_refused(tmp_path):
    path = write("safetensors", tmp_path)
    early, late = owned(path, include="b"), owned(path)
    assert_same_tensors(read_npz(early.path), {"b": TENSORS["b"]})
    write("safetensors", tmp_path, random_tensors(SHAPES, seed=1))
    with pytest.raises(fetchd.IntegrityError, match="has changed since"):
        os.fspath(late.path)


def test_a_digest_is_still_checked_and_offline_needs_no_copy(tmp_path):
    path = write("safetensors", tmp_path)
    with pytest.raises(fetchd.IntegrityError):
        into(path, sha256="0" * 64)
    assert_same_tensors(into(path, offline=True), TENSORS)


def test_offline_a_local_file_is_read_while_it_is_there(tmp_path, caplog, monkeypatch):
    path, other = write("safetensors", tmp_path), random_tensors(SHAPES, seed=1)
    os.utime(path, (0, 0))  # The date of a brand new file proves nothing.
    assert fetchd.describe_sync(path, offline=True).tensors.keys() == TENSORS.keys()
    assert_same_tensors(fetchd.load_checkpoint_sync(path, offline=True), TENSORS)
    assert not fetchd.load_checkpoint_sync(path, offline=True).stale
    assert not caplog.messages
    os.utime(write("safetensors", tmp_path, other), (1, 1))
    with monkeypatch.context() as read_only:
        read_only.setattr(os, "access", lambda *_, **__: False)  # No mode keeps root out.
        assert fetchd.load_checkpoint_sync(path, offline=True).stale
    assert_same_tensors(fetchd.load_checkpoint_sync(path, offline=True), other)
    path.unlink()
    for call in (fetchd.load_checkpoint_sync, fetchd.describe_sync, fetchd.pull_sync):
        caplog.clear()
        assert call(path, offline=True).stale
        assert "Using the cached copy" in caplog.text
    assert_same_tensors(into(path, offline=True), other)
