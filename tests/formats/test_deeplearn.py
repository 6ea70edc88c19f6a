"""The deeplearn.js reader."""

import pytest

from fetchd.errors import FormatError
from tests.support.checkpoints import deeplearn_files, random_tensors
from tests.support.sources import materialise
from tests.support.tfjs_models import plan_of


async def test_a_plan_needs_only_the_manifest(tmp_path):
    tensors = random_tensors()
    plan = await plan_of(tmp_path, deeplearn_files(tensors))
    assert plan.entry.traffic.opened == {"manifest.json"}
    assert [(t.info.name, t.info.shape) for t in plan.tensors] == [
        (name, array.shape) for name, array in tensors.items()
    ]
    assert all(t.pieces[0].source.stated_size == t.info.nbytes for t in plan.tensors)
    assert materialise(plan) == {name: array.tobytes() for name, array in tensors.items()}


@pytest.mark.parametrize("name", ["model", "weightsManifest", "modelTopology", "layers", ""])
async def test_a_variable_may_be_named_like_another_formats_key(tmp_path, name):
    manifest = {name: {"filename": "w", "shape": []}}
    plan = await plan_of(tmp_path, {"manifest.json": manifest, "w": b"abcd"})
    assert materialise(plan) == {name: b"abcd"}


@pytest.mark.parametrize(
    ("variable", "cause"),
    [
        ({"filename": "b", "shape": [-1]}, "negative"),
        ({"filename": "b", "shape": [10**18]}, "limit"),
        ({"filename": "b", "shape": [2.5]}, "whole"),
        ({"filename": "b"}, "shape"),
        ({"shape": [1]}, "filename"),
        ("b", "filename"),
        ({"filename": 7, "shape": [1]}, "not text"),
        ({"filename": "\ud800", "shape": [1]}, "not text"),
        ({"filename": "b", "shape": [1], "dtype": "int32"}, "dtype"),
        ({"filename": "a", "shape": [2]}, "shares its file"),
    ],
)
async def test_a_bad_variable_is_refused_by_name_and_can_be_excluded(tmp_path, variable, cause):
    files = {"manifest.json": {"good": {"filename": "a", "shape": [1]}, "bad": variable}}
    with pytest.raises(FormatError, match=cause) as raised:
        await plan_of(tmp_path, files)
    assert raised.value.variable == "bad"
    assert (await plan_of(tmp_path, files, "good".__eq__)).skipped == ["bad"]


async def test_an_axis_may_be_written_with_a_point(tmp_path):
    plan = await plan_of(tmp_path, {"manifest.json": {"w": {"filename": "w", "shape": [2.0]}}})
    assert repr(plan.tensors[0].info.shape) == "(2,)"


async def test_variables_that_share_a_file_share_its_source(tmp_path):
    manifest = {"a": {"filename": "w", "shape": [2]}, "b": {"filename": "w", "shape": [1, 2]}}
    first, second = (await plan_of(tmp_path, {"manifest.json": manifest})).tensors
    assert first.pieces[0].source is second.pieces[0].source
