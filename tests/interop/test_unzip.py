"""unzip is stricter than numpy about a zip's end records."""

import subprocess

import pytest

from fetchd.formats.memory import plan_from_tensors
from tests.support.sources import write_plan


@pytest.mark.interop
@pytest.mark.parametrize("count", [3, 66_000])
def test_unzip_accepts_our_npz(tmp_path, count):
    plan = plan_from_tensors({f"é{number}": number for number in range(count)}, {"key": "value"})
    write_plan(plan, tmp_path / "model.npz", "npz")
    assert b"No errors" in subprocess.check_output(["unzip", "-tq", tmp_path / "model.npz"])
