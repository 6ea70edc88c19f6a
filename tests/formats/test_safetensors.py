"""safetensors, with the official library as the oracle."""

import json

import numpy as np
import pytest
import safetensors
import safetensors.numpy

from fetchd.errors import FormatError, IntegrityError
from fetchd.model.tensors import DTYPES
from tests.support.checkpoints import (
    assert_same_tensors,
    many_tensors,
    safetensors_bytes,
)
from tests.support.samples import TENSORS, framed
from tests.support.sources import arrays_of, materialise, write_plan


def entry(start, stop, dtype="U8", shape=None):
    shape = [stop - start] if shape is None else shape
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


async def test_every_dtype_is_read_and_written(plan_of, tmp_path):
    header, size = {}, 0
    for name, dtype in DTYPES.items():
        if dtype.safetensors:
            header[name] = entry(size, size := size + dtype.bits, dtype.safetensors, [2, 4])
    data = framed(header, np.random.default_rng(0).bytes(size))
    official = dict(safetensors.deserialize(data))
    plan = await plan_of(data)
    assert len(official) == 22
    assert [tensor.info.dtype for tensor in plan.tensors] == list(header)
    assert materialise(plan) == {name: tensor["data"] for name, tensor in official.items()}
    write_plan(plan, tmp_path / "out", "safetensors")
    assert dict(safetensors.deserialize((tmp_path / "out").read_bytes())) == official


async def test_what_the_library_writes_is_read(plan_of):
    tensors = TENSORS | {"": np.zeros((0, 3), "i8"), "\0": np.ones(3, "u1")}
    plan = await plan_of(safetensors.numpy.save(tensors, {"format": "pt"}))
    assert_same_tensors(arrays_of(plan), tensors)
    assert plan.annotations.metadata == {"format": "pt"}


async def test_its_looseness_is_allowed_too(plan_of):
    header = {"__metadata__": None, "b": entry(1, 3) | {"extra": 1}, "a": entry(0, 1)}
    plan = await plan_of(framed(b" " + json.dumps(header).encode() + b"\n\n", b"xyz"))
    assert materialise(plan) == {"b": b"yz", "a": b"x"}


async def test_only_the_header_is_read(plan_of):
    data = safetensors_bytes(many_tensors(2000, 256))
    plan = await plan_of(data, include=["layer7/*"])
    assert (len(plan.tensors), len(plan.skipped)) == (1, 1999)
    [(_, _, stop)] = plan.main_file.traffic.reads
    assert stop == len(data) - 2000 * 1024


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (entry(1, 4), "overlaps"),
        (entry(1, 1), "overlaps"),
        (entry(3, 4), "gap"),
        (entry(2, 4, "F32", [1]), "does not fill"),
        (entry(2, 4, "F4", [3]), "does not fill"),
        (entry(2, 4, "F128"), "unknown"),
        (entry(2, 4, ["U8"]), "unknown"),
        (entry(4, 2, shape=[2]), "ascending"),
        (entry(2.0, 4.0, shape=[2]), "whole numbers"),
        (entry(2, 4, shape=[-1, -2]), "negative"),
        ({"dtype": "U8"}, "needs"),
        (None, "needs"),
    ],
)
async def test_a_bad_entry_is_refused_by_name_even_if_unwanted(plan_of, bad, cause):
    with pytest.raises(FormatError, match=cause) as caught:
        await plan_of(framed({"a": entry(0, 2), "bad": bad}, bytes(4)), exclude=["bad"])
    assert caught.value.variable == "bad"


async def test_a_duplicate_is_refused(plan_of):
    text = json.dumps({"w": entry(0, 1), "v": entry(1, 2)}).replace('"v"', '"w"')
    with pytest.raises(FormatError, match=r"'w' in .* duplicate"):
        await plan_of(framed(text.encode(), bytes(2)))


@pytest.mark.parametrize(
    ("size", "fault"), [(20, "cut short"), (-2, "cut short"), (None, "too long")]
)
async def test_a_wrong_size_is_an_integrity_error(plan_of, size, fault):
    with pytest.raises(IntegrityError, match=fault):
        await plan_of((safetensors_bytes(TENSORS) + b"\0")[:size])


@pytest.mark.parametrize(
    ("odd", "reason"),
    [
        (entry(4, 5, shape=[2]), "does not fill"),
        (entry(4, 6, shape=[2.0]), "whole numbers"),
        (entry(4, 6, "U7"), "unknown"),
        (entry(-2, 0), "overlaps"),
    ],
)
async def test_each_of_many_like_tensors_is_checked(plan_of, odd, reason):
    header = {"a": entry(0, 2), "b": entry(2, 4), "odd": odd, "z": entry(6, 8)}
    with pytest.raises(FormatError, match=f"'odd'.*{reason}"):
        await plan_of(framed(json.dumps(header, separators=(",", ":")).encode(), bytes(8)))
