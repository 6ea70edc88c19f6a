"""Pulls through the public library, and checkpoints that between them take every path."""

import base64
import gzip
import hashlib
import json
import zipfile

import pytest

import fetchd
from tests.support import checkpoints, samples, tfjs_models
from tests.support.checkpoints import assert_same_tensors, many_tensors, read_npz

MIB = 2**20
SECRET = "s3cr3t-t0ken"


def _tfjs(tensors):
    weights = [tfjs_models.weight(*each) for each in tensors.items()]
    third = sum(array.nbytes for array in tensors.values()) // 3 + 1
    return tfjs_models.encoded(tfjs_models.model_files(weights, shard_bytes=third))


# Each gives files with the entry first. The last file ends in weights, or in what covers them.
KINDS = {
    "shards": checkpoints.deeplearn_files,
    "straddling shards": _tfjs,
    "index": checkpoints.sharded_safetensors_files,
    "safetensors": lambda each: {"m.safetensors": checkpoints.safetensors_bytes(each)},
    "npz": lambda each: {"m.npz": samples.npz_bytes(each)},
    "deflated": lambda each: {"m.npz": samples.npz_bytes(each, zipfile.ZIP_DEFLATED)},
    "scanned": lambda each: {"m.ann1": samples.ann1_bytes(each)},
    "packed": lambda each: {"m.gz": gzip.compress(checkpoints.safetensors_bytes(each), 1)},
}


class Served:
    """A checkpoint at an origin, in the folder "ckpt". `last` is the path of its last file."""

    def __init__(self, origin, kind="shards", count=3, size=400, headers=lambda data: {}):
        self.tensors = many_tensors(count, size // 4)
        self.files = KINDS[kind](self.tensors)
        for name, data in self.files.items():
            origin.add(f"ckpt/{name}", data, headers=headers(data))
        names = list(self.files)
        self.entry, self.last = f"ckpt/{names[0]}", f"ckpt/{names[-1]}"
        self.url = origin.url(self.entry)
        self.size = sum(map(len, self.files.values()))

    async def arrives(self, url=None, **keywords):
        entry = await fetchd.pull(url or self.url, **keywords)
        included = keywords.get("include") or self.tensors
        assert_same_tensors(read_npz(entry.path), {name: self.tensors[name] for name in included})
        return entry

    async def fails(self, kind, url=None, **keywords):
        return await refused(kind, url or self.url, **keywords)


async def refused(kind, url, **keywords):
    """The error of a pull that publishes nothing."""
    async with fetchd.Client() as client:
        with pytest.raises(kind) as caught:
            await client.pull(url, **keywords)
        assert not client.cache.entries()
    return caught.value


def encoded_digest(data, algorithm="sha256"):
    return base64.b64encode(hashlib.new(algorithm, data).digest()).decode()


def repr_digest(data):
    return {"Repr-Digest": f"sha-256=:{encoded_digest(data)}:"}


def manifest(**shapes_and_files):
    """A manifest.json from name=(shape, filename)."""
    variables = shapes_and_files.items()
    return json.dumps({n: {"shape": shape, "filename": file} for n, (shape, file) in variables})
