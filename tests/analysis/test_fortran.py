"""Tensors in Fortran order are turned in bounded memory."""

import subprocess
import sys

import numpy as np
import pytest

import fetchd
from fetchd.formats import codecs

pytestmark = pytest.mark.usefixtures("cache_dir")

PEAK = """
import fetchd, pathlib, re, sys
fetchd.describe_sync(sys.argv[1], stats=True)
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.parametrize("shape", [(37, 23), (2, 300), (300, 2), (5, 7, 11), (40, 1, 3, 9)])
@pytest.mark.parametrize("dtype", ["f4", ">i2", "U3", "c16"])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_every_value_finds_its_place(shape, dtype, save, tmp_path, monkeypatch):
    monkeypatch.setattr(codecs, "_IN_MEMORY_BYTES", 200)
    array = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    save(tmp_path / "f.npz", w=np.asfortranarray(array))
    np.savez(tmp_path / "c.npz", w=array)
    assert not fetchd.diff_sync(tmp_path / "f.npz", tmp_path / "c.npz")


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_memory_does_not_grow_with_the_tensor(tmp_path):
    def peak_kilobytes(columns):
        np.lib.format.open_memmap(tmp_path / "f.npy", "w+", "f4", (8000, columns), True)
        command = [sys.executable, "-c", PEAK, tmp_path / "f.npy"]
        return int(subprocess.check_output(command))

    assert peak_kilobytes(8000) < peak_kilobytes(2000) + 90_000
