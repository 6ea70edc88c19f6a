"""`diff` and `show --stats` on local files in the page cache, against safetensors and numpy."""

import shutil
import statistics

import ml_dtypes  # noqa: F401 (It gives numpy bfloat16.)
import numpy as np
from safetensors.numpy import save_file

from benchmarks import inputs
from benchmarks.harness import FETCHD, PEERS, RUNS, Result, python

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


def race(bench, title, paths, target):
    base, edited, tuned = paths

    def against(work, command, call, job):
        commands = f"{FETCHD} {command} --json", python(f"import fetchd; fetchd.{call}"), job
        rounds = [list(map(bench.seconds, commands)) for _ in range(RUNS)]
        ours, library, peer = map(statistics.median, zip(*rounds, strict=True))
        print(Result(f"{work}, {title}", "a script", ours, peer, target))
        print(Result("  in the library", "a script", library, peer, target))
        peaks = (bench.peak_megabytes(f"{each} >/dev/null") for each in commands[::2])
        print("{:46}{:6.0f} MB {:6.0f} MB".format("  peak memory", *peaks), flush=True)

    call = f"describe_sync('{base}', stats=True)"
    against("stats", f"show {base} --stats", call, f"{PEERS} stats {base}")
    for work, other in {"diff, all changed": tuned, "diff, one changed": edited}.items():
        command = f"diff {base} {other}"
        against(work, command, f"diff_sync('{base}', '{other}')", f"{PEERS} {command}")


def inspect(bench, _):
    for title, (dtype, sizes, target) in INPUTS.items():
        race(bench, title, write_versions(bench.folder / dtype, dtype, sizes), target)
        shutil.rmtree(bench.folder / dtype)
