"""ANN1, raw and inside go4ml's zip."""

import gzip
import lzma
import zipfile

import numpy as np
import pytest

from fetchd.errors import FormatError, IntegrityError
from tests.support.checkpoints import assert_same_tensors
from tests.support.samples import TENSORS, ann1_bytes, ann1_record, zip_bytes
from tests.support.sources import arrays_of

PARAMS = ann1_bytes(TENSORS)
ONE = np.ones(1, "f4")


async def test_odd_names_and_shapes_are_kept(plan_of):
    tensors = {"_hidden": ONE, "": np.array(2, "f4"), "é": np.zeros((2, 0), "f4"), "out": ONE}
    plan = await plan_of(ann1_bytes(tensors), exclude=["out"])
    del tensors["out"]
    assert_same_tensors(arrays_of(plan), tensors)
    assert plan.skipped == ["out"]


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("pack", [lzma.compress, gzip.compress, bytes])
async def test_a_model_zip(plan_of, method, pack):
    members = {"model/network.yaml": "", "model/params.bin.xz": pack(PARAMS)}
    plan = await plan_of(zip_bytes(members | {"model/symbol.bin.xz": lzma.compress(b"{}")}, method))
    assert_same_tensors(arrays_of(plan), TENSORS)


async def test_several_folders_become_prefixes(plan_of):
    parts = {"encoder": ONE, "decoder": 2 * ONE, "recoder": 3 * ONE}
    members = {
        f"{part}/params.bin.xz": lzma.compress(ann1_bytes({"w": array}))
        for part, array in parts.items()
    }
    expected = {f"{part}/w": array for part, array in parts.items()}
    assert_same_tensors(arrays_of(await plan_of(zip_bytes(members))), expected)


async def test_the_zip_crc_is_checked(plan_of):
    data = zip_bytes({"model/params.bin": ann1_bytes({"w": ONE})})
    with pytest.raises(IntegrityError, match="CRC"):
        await plan_of(data.replace(ONE.tobytes(), bytes(4)))


async def test_trailing_bytes_are_ignored_unless_they_are_a_record(plan_of):
    assert_same_tensors(arrays_of(await plan_of(PARAMS + bytes(50))), TENSORS)
    with pytest.raises(FormatError, match="more than the 3 records"):
        await plan_of(PARAMS + ann1_record(b"extra", ONE))


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (ann1_record(b"w", ONE), "duplicate"),
        (ann1_record(b"\xff", ONE), "not valid Unicode"),
        (ann1_record(b"v", ONE.reshape((1,) * 5)), "rank is 5"),
        (ann1_record(b"v", ONE).replace(b"\1\0\0\0\0\0\x80", b"\2\0\0\0\0\0\x80"), "2 elements"),
        (ann1_record(b"v", ONE)[:-1] + b"-", "no separator"),
    ],
    ids=range(5),
)
async def test_a_bad_record_is_refused(plan_of, record, cause):
    with pytest.raises(FormatError, match=cause):
        await plan_of(b"ANN1\2\0\0\0\n--\n" + ann1_record(b"w", ONE) + record)


async def test_every_cut_is_an_integrity_error(plan_of):
    for size in range(4, len(PARAMS)):
        with pytest.raises(IntegrityError, match="cut short"):
            await plan_of(PARAMS[:size])
