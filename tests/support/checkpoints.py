"""Seeded checkpoints, written without fetchd so that they can judge it."""

import json

import numpy as np

SHAPES = {"dense/kernel": (16, 8), "dense/bias": (8,), "conv/kernel": (3, 3, 2, 4), "step": ()}


def random_tensors(shapes=SHAPES, *, seed=0, dtype="float32"):
    """A dict of arrays, from a dict of shapes."""
    random = np.random.default_rng(seed)
    return {
        name: np.asarray(100 * random.random(shape, "f4")).astype(dtype)
        for name, shape in shapes.items()
    }


def many_tensors(count, elements=16, *, seed=0):
    return random_tensors({f"layer{n}/weight": (elements,) for n in range(count)}, seed=seed)


def shard_name(tensor_name):
    return tensor_name.replace("/", "_")


def deeplearn_files(tensors):
    """manifest.json and a float32 file for each tensor, for `origin.add_all` or `write_files`."""
    manifest = {
        name: {"filename": shard_name(name), "shape": list(array.shape)}
        for name, array in tensors.items()
    }
    shards = {shard_name(name): array.astype("<f4").tobytes() for name, array in tensors.items()}
    return {"manifest.json": json.dumps(manifest).encode(), **shards}


def safetensors_bytes(tensors, metadata=None):
    """A safetensors file with its tensors in the order given."""
    header, offset = {"__metadata__": metadata} if metadata else {}, 0
    for name, array in tensors.items():
        span = [offset, offset := offset + array.nbytes]
        dtype = _safetensors_dtype(array.dtype)
        header[name] = {"dtype": dtype, "shape": list(array.shape), "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return b"".join(
        [len(text).to_bytes(8, "little"), text, *(a.tobytes() for a in tensors.values())]
    )


def sharded_safetensors_files(tensors, shards=2):
    """model.safetensors.index.json and its shards."""
    file_of = {
        name: f"model-{number * shards // len(tensors) + 1:05}-of-{shards:05}.safetensors"
        for number, name in enumerate(tensors)
    }
    files = {
        file: safetensors_bytes({name: tensors[name] for name in tensors if file_of[name] == file})
        for file in dict.fromkeys(file_of.values())
    }
    return {"model.safetensors.index.json": json.dumps({"weight_map": file_of}).encode(), **files}


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def read_npz(path):
    """The ordinary arrays of a cached file, as plain numpy sees them."""
    with np.load(path) as archive:
        return {name: archive[name] for name in archive.files if not name.startswith("__fetchd")}


def assert_same_tensors(actual, expected):
    """Names, dtypes, shapes and every bit."""
    assert sorted(actual) == sorted(expected)
    for name, array in expected.items():
        found = np.asarray(actual[name])
        assert (found.dtype, found.shape) == (array.dtype, array.shape), name
        assert found.tobytes() == array.tobytes(), name


def _safetensors_dtype(dtype):
    named = {
        "bool": "BOOL",
        "bfloat16": "BF16",
        "float8_e4m3fn": "F8_E4M3",
        "float8_e5m2": "F8_E5M2",
    }
    return named.get(dtype.name) or f"{dtype.kind.upper()}{8 * dtype.itemsize}"
