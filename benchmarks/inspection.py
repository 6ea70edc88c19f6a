"""`diff` and `show --stats` on local files in the page cache, against safetensors and numpy."""

import shutil

import ml_dtypes  # noqa: F401 (It gives numpy bfloat16.)
import numpy as np
from safetensors.numpy import save_file

from benchmarks import inputs
from benchmarks.harness import FETCHD, PEERS, python

# Each has its dtype, its tensors' sizes in bytes, and a target.
INPUTS = {
    "2 GB of float32": ("float32", inputs.mixed_sizes(200, 10**7), 2),
    "2 GB of bfloat16": ("bfloat16", inputs.mixed_sizes(200, 10**7), 2),
    "2 GB of float16": ("float16", inputs.mixed_sizes(200, 10**7), 2),
    "one tensor of 1 GB": ("float32", [10**9], None),
    "200,000 tensors": ("float32", [1024] * 200_000, None),
    "5 MB": ("float32", inputs.mixed_sizes(50, 10**5), None),
}


def write_versions(folder, dtype, sizes):
    """A model, the same with one tensor changed, and one in which nearly every value has moved."""
    folder.mkdir()
    random, width = np.random.default_rng(0), np.dtype(dtype).itemsize
    tensors = {
        f"layers.{number}.weight": random.standard_normal(size // width, np.float32).astype(dtype)
        for number, size in enumerate(sizes)
    }
    paths = [folder / f"{name}.safetensors" for name in ("base", "edited", "tuned")]
    save_file(tensors, paths[0])
    tensors["layers.0.weight"][0] += 1
    save_file(tensors, paths[1])
    for array in tensors.values():
        array.view(f"u{width}")[...] += 1
    save_file(tensors, paths[2])
    return paths


def race(bench, title, dtype, sizes, target):
    base, edited, tuned = write_versions(folder := bench.folder / dtype, dtype, sizes)

    def against(work, command, call, job):
        peer = {"a script": (f"{PEERS} {job}", target)}
        bench.race(f"{work}, {title}", ours := f"{FETCHD} {command} --json", peer)
        bench.race("  in the library", python(f"import fetchd; fetchd.{call}"), peer)
        peaks = (bench.peak_megabytes(f"{each} >/dev/null") for each in (ours, f"{PEERS} {job}"))
        print("{:46}{:6.0f} MB {:6.0f} MB".format("  peak memory", *peaks), flush=True)

    against(
        "stats", f"show {base} --stats", f"describe_sync('{base}', stats=True)", f"stats {base}"
    )
    for work, other in {"diff, all changed": tuned, "diff, one changed": edited}.items():
        job = f"diff {base} {other}"
        against(work, job, f"diff_sync('{base}', '{other}')", job)
    shutil.rmtree(folder)


def inspect(bench, _):
    for title, given in INPUTS.items():
        race(bench, title, *given)
