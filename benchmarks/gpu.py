"""From a hot cache to a GPU: fetchd against its peers and against a plain pinned copy.

    pip install flashpack safetensors==0.8.0
    pip install --no-deps --target /tmp/next safetensors==0.9.0rc1
    python -m benchmarks.gpu --safetensors-next /tmp/next

Each loader runs in a process of its own, with CUDA already started. Its first load is shown apart
from the median of the later ones, and torch's device memory is released before every load. Needs
about 26 GB of disk, and as much free RAM to keep the files hot.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import safetensors
import safetensors.torch
import torch

import fetchd
from benchmarks.harness import verdict

SMALL_SHAPES = [(256, 512), (512, 512), (768, 512), (64, 1024)]
WORKLOADS = {"large": [(8192, 8192)] * 64, "small": SMALL_SHAPES * 5000}
DEVICE = "cuda:0"
REPEATS = 7


def with_fetchd(folder):
    source, cache = folder / "model.safetensors", folder / "cache"
    return fetchd.load_checkpoint_sync(
        source, framework="torch", device=DEVICE, offline=True, cache_dir=cache
    )


def with_load_file(folder):
    return safetensors.torch.load_file(folder / "model.safetensors", device=DEVICE)


def with_prefetch(folder):
    file = safetensors.safe_open(folder / "model.safetensors", "pt", device=DEVICE)
    with file, file.prefetch() as tensors:
        return dict(tensors)


def with_flashpack(folder):
    from flashpack.deserialization import iterate_from_flash_tensor, read_flashpack_file

    storage, metadata = read_flashpack_file(str(folder / "model.flashpack"), device=DEVICE)
    return dict(iterate_from_flash_tensor(storage, metadata))


LOADERS = {
    "fetchd": with_fetchd,
    "safetensors load_file": with_load_file,
    "safetensors prefetch": with_prefetch,
    "flashpack": with_flashpack,
}
TARGETS = {
    "safetensors load_file": 2,
    "safetensors prefetch": 1,
    "flashpack": 1,
    "pinned copy": 0.8,
}


def timed(work):
    torch.cuda.empty_cache()
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    return time.perf_counter() - start, result


def checksum(tensors):
    sums = [tensors[name].view(torch.int32).sum() for name in sorted(tensors)]
    return hash(tuple(torch.stack(sums).tolist()))


def time_here(loader, folder):
    torch.zeros(1, device=DEVICE)
    seconds = []
    for _ in range(1 + REPEATS):
        tensors = None
        elapsed, tensors = timed(lambda: LOADERS[loader](folder))
        seconds.append(elapsed)
    version = safetensors.__version__ if "safetensors" in loader else ""
    print(json.dumps({"seconds": seconds, "checksum": checksum(tensors), "version": version}))


def time_in_a_process(loader, folder, first_on_path=None):
    paths = filter(None, [first_on_path, os.getenv("PYTHONPATH")])
    command = [sys.executable, "-m", "benchmarks.gpu", "--time", loader, str(folder)]
    output = subprocess.check_output(
        command, env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    )
    return json.loads(output.splitlines()[-1])


def pinned_copy_seconds(nbytes):
    host = torch.randint(256, (1 << 30,), dtype=torch.uint8).pin_memory()
    device = torch.empty_like(host, device=DEVICE)
    runs = [timed(lambda: device.copy_(host, non_blocking=True))[0] for _ in range(1 + REPEATS)]
    return [seconds * nbytes / host.nbytes for seconds in runs]


def write_files(shapes, folder, has_flashpack):
    """Returns the tensors' size and checksum."""
    torch.manual_seed(0)
    tensors = {
        f"model.layers.{number}.weight": torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)
        for number, shape in enumerate(shapes)
    }
    expected = checksum(tensors)
    tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    if has_flashpack:
        import flashpack

        flashpack.pack_to_file(tensors, str(folder / "model.flashpack"), None)
    os.sync()
    fetchd.pull_sync(folder / "model.safetensors", cache_dir=folder / "cache")
    return sum(tensor.nbytes for tensor in tensors.values()), expected


def compare(name, folder, safetensors_next):
    has_flashpack = importlib.util.find_spec("flashpack") is not None
    nbytes, expected = write_files(WORKLOADS[name], folder, has_flashpack)
    results = {loader: time_in_a_process(loader, folder) for loader in list(LOADERS)[:2]}
    if safetensors_next:
        loader = "safetensors prefetch"
        results[loader] = time_in_a_process(loader, folder, safetensors_next)
    if has_flashpack:
        results["flashpack"] = time_in_a_process("flashpack", folder)
    if wrong := [loader for loader, result in results.items() if result["checksum"] != expected]:
        sys.exit(f"Wrong values from {', '.join(wrong)}.")
    results["pinned copy"] = {"seconds": pinned_copy_seconds(nbytes), "version": ""}
    print(f"\n{len(WORKLOADS[name]):,} {name} tensors, {nbytes / 1e9:.2f} GB of bfloat16")
    report(results, nbytes)


def report(results, nbytes):
    print(f"{'':33}{'first':>8}{'median':>9}{'range':>14}{'GB/s':>7}   fetchd's speed against it")
    our_first, *our_rest = results["fetchd"]["seconds"]
    for loader, result in results.items():
        first, *rest = result["seconds"]
        median = statistics.median(rest)
        spread = f"{min(rest):.3f}-{max(rest):.3f}"
        line = f"{loader + ' ' + result['version']:33}{first:7.3f}s{median:8.3f}s{spread:>14}"
        line += f"{nbytes / median / 1e9:7.1f}"
        if target := TARGETS.get(loader):
            ratio = median / statistics.median(our_rest)
            line += f"   {ratio:.2f}x{verdict(ratio, target)}; first load {first / our_first:.2f}x"
        print(line, flush=True)
    for loader in TARGETS.keys() - results.keys():
        print(f"{loader:33}not measured: see --help")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--safetensors-next", help="a folder that holds safetensors 0.9")
    parser.add_argument("--only", choices=WORKLOADS)
    parser.add_argument("--time", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU.")
    if arguments.time:
        time_here(arguments.time[0], Path(arguments.time[1]))
        return
    print(
        f"{torch.cuda.get_device_name(DEVICE)}, {os.cpu_count()} cores, torch {torch.__version__}"
    )
    for name in [arguments.only] if arguments.only else WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, Path(folder), arguments.safetensors_next)


if __name__ == "__main__":
    main()
