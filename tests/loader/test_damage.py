"""No load copies a rotted tensor out of the cache."""

import os

import numpy as np
import pytest
import torch

import fetchd
from tests.loader.bits import rot

SHAPES = {"before": (5,), "small": (8, 6), "after": (7,), "large": (300, 200)}


def zeros(make):
    return {name: make(shape) for name, shape in SHAPES.items()}


def checkpoint(**keywords):
    return lambda source: fetchd.load_checkpoint_sync(source, device="cpu", **keywords)


def sliced(index, **keywords):
    return checkpoint(slices={"small": index, "large": index}, **keywords)


WAYS = {
    "numpy": checkpoint(mmap=False),
    "numpy cast": checkpoint(dtype="float16"),
    "numpy columns": sliced((..., slice(2))),
    "numpy rows": sliced(slice(-3, None), mmap=False),
    "numpy into": lambda source: fetchd.load_into_sync(zeros(np.zeros), source),
    "torch": checkpoint(framework="torch", mmap=False),
    "torch cast": checkpoint(framework="torch", dtype="bfloat16"),
    "torch steps": sliced(slice(1, None, 2), framework="torch"),
    "torch into": lambda source: fetchd.load_into_sync(zeros(torch.zeros), source),
    "jax": checkpoint(framework="jax"),
    "jax rows": sliced(slice(-3, None), framework="jax"),
}


@pytest.fixture
def entry(saved):
    return fetchd.pull_sync(saved(zeros(torch.ones)))


@pytest.mark.parametrize("chunk_bytes", [1024, 160_000, 8 << 20])
@pytest.mark.parametrize("name", ["small", "large"])
@pytest.mark.parametrize("way", WAYS)
def test_a_load_that_copies_names_the_tensor_and_the_repair(
    entry, monkeypatch, way, name, chunk_bytes
):
    monkeypatch.setattr("fetchd.loader.chunks.CHUNK_BYTES", chunk_bytes)
    WAYS[way](entry.id)
    rot(entry, name, -24)
    with pytest.raises(fetchd.IntegrityError, match=f"'{name}'.*--repair {entry.id}") as error:
        WAYS[way](entry.id)
    assert error.value.variable == name


def test_what_was_on_meta_stays_there(entry, device, tiny_chunks):
    rot(entry, "large")
    target = {name: torch.empty(shape, device="meta") for name, shape in SHAPES.items()}
    with pytest.raises(fetchd.IntegrityError):
        fetchd.load_into_sync(target, entry.id, device=device)
    assert all(tensor.is_meta for tensor in target.values())


def test_strings_are_checked(tmp_path):
    words = {"words": np.array([b"one", b"two"], dtype=object)}
    entry = fetchd.pull_sync(fetchd.save_checkpoint_sync(words, tmp_path / "words.npz"))
    rot(entry, "words")
    with pytest.raises(fetchd.IntegrityError, match="'words'"):
        fetchd.load_checkpoint_sync(entry.id)


def test_a_data_set_is_checked(tmp_path):
    labels = tmp_path / "train-labels-idx1-ubyte"
    images = tmp_path / "train-images-idx3-ubyte"
    labels.write_bytes(b"\0\0\x08\x01" + (2).to_bytes(4) + bytes(2))
    images.write_bytes(b"\0\0\x08\x03" + (2).to_bytes(4) * 3 + bytes(8))
    os.utime(images, (0, 0))  # A brand new file would be read again, in place of the rotted copy.
    assert len(fetchd.load_dataset_sync(tmp_path)) == 2
    entry = fetchd.pull_sync(images)
    rot(entry, *entry.tensors)
    with pytest.raises(fetchd.IntegrityError, match="damaged"):
        fetchd.load_dataset_sync(tmp_path, offline=True)
