"""`fetchd diff`."""

import json

import numpy as np
import pytest

from tests.support.checkpoints import safetensors_bytes
from tests.support.samples import npz_bytes

NAME = "new\x1b[2J"


@pytest.fixture
def versions(tmp_path, origin):
    ones = np.ones(4, "f4")
    before = {"same": ones, "gone": ones, "w": ones, "cut": ones, "half": ones}
    after = {"same": ones, NAME: ones, "w": np.float32([1, 1, 1.5, np.nan]), "cut": ones[:2]}
    (path := tmp_path / "a.npz").write_bytes(npz_bytes(before))
    return path, origin.add("b.safetensors", safetensors_bytes(after | {"half": ones.astype("f2")}))


def test_a_person_gets_a_table(ok, versions):
    assert ok("diff", *versions).splitlines() == [
        "added    new\\x1b[2J",
        "removed  gone",
        "",
        "CHANGED  DIFFER  MAX DIFF  NOTE",
        "w           50%       0.5  1 NaN or inf",
        "cut           -         -  [4] -> [2]",
        "half         0%         0  float32 -> float16",
        "",
        "1 added, 1 removed, 3 changed, 1 unchanged",
    ]


def test_a_script_gets_json_and_an_exit_code(run_cli, versions):
    done = run_cli("diff", *versions, "--json", "--exit-code")
    report = json.loads(done.stdout, parse_constant=pytest.fail)
    assert done.returncode == 1
    assert (report["added"], report["removed"], report["unchanged_count"]) == ([NAME], ["gone"], 1)
    assert report["changed"]["w"] == {
        "dtype": ["float32", "float32"],
        "shape": [[4], [4]],
        "differing_count": 2,
        "differing_share": 0.5,
        "max_difference": 0.5,
        "non_finite_count": 1,
    }


def test_no_error_looks_like_a_difference(ok, run_cli, versions):
    path = versions[0]
    assert ok("diff", path, path, "--exit-code") == "no differences in 5 tensors"
    assert run_cli("diff", path, path.with_name("absent.npz"), "--exit-code").returncode == 3
    with open("/dev/full", "w") as full:
        done = run_cli("diff", path, path, "--exit-code", stdout=full, env={"PYTHONUNBUFFERED": 1})
    assert done.returncode == 2
