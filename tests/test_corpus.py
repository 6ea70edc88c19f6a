"""Real checkpoints give their reference values, through every kind of origin."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

import fetchd
from tests.conftest import CORPUS
from tests.support.ann1 import read_ann1
from tests.support.checkpoints import read_npz

NAMES = sorted(path.stem for path in Path(CORPUS or "absent").glob("expected/*.json"))
HABITS = {
    "ranges": {},
    "no ranges": {"ranges": False},
    "bare": {"ranges": False, "etag": None, "last_modified": False, "content_length": False},
    "compressing": {"gzip": True},
    "local": None,
}


def summary(tensors):
    def describe(array):
        is_text = array.dtype == object
        data = b"\0".join(array.ravel()) if is_text else np.ascontiguousarray(array).tobytes()
        return {
            "dtype": "string" if is_text else array.dtype.name,
            "shape": list(array.shape),
            "sha256": hashlib.sha256(data).hexdigest(),
        }

    return {name: describe(array) for name, array in tensors.items()}


def expected_of(corpus, name):
    return json.loads((corpus / "expected" / f"{name}.json").read_text())


@pytest.mark.parametrize("habits", HABITS)
@pytest.mark.parametrize("name", NAMES)
async def test_checkpoint_gives_its_reference_values(corpus, make_origin, cache_dir, name, habits):
    expected = expected_of(corpus, name)
    url = f"{corpus / name}/"
    if HABITS[habits] is not None:
        url = make_origin(**HABITS[habits]).add_all(name, corpus / name)
    url += expected["entry"]
    if expected.get("pickled"):
        with pytest.raises(fetchd.FormatError, match="--exclude") as refused:
            await fetchd.pull(url)
        assert refused.value.variable in expected["pickled"]
        return
    first = await fetchd.load_checkpoint(url)
    assert summary(first) == expected["tensors"]
    assert (await fetchd.pull(url)).path == first.path
    assert list((await fetchd.describe(url)).tensors) == list(first)


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("dl-")])
def test_the_command_writes_files_that_others_read(corpus, origin, run_cli, name):
    url, expected = origin.add_all(name, corpus / name), expected_of(corpus, name)["tensors"]
    assert summary(read_npz(run_cli("pull", url).stdout.strip())) == expected
    ann1 = run_cli("pull", url.rstrip("/"), "--format", "ann1").stdout.strip()
    assert summary(read_ann1(Path(ann1))) == expected
