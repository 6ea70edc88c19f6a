"""Time and memory as the job grows: each should keep in line with it."""

from benchmarks import inputs
from benchmarks.features import library
from benchmarks.harness import FETCHD, MIB


def scale(bench, nginx):
    jobs = {
        "20,000 tensors of 1 KiB": (inputs.write_safetensors, [1024] * 20_000),
        "200,000 tensors of 1 KiB": (inputs.write_safetensors, [1024] * 200_000),
        "20,000 shards of 1 KiB": (inputs.write_deeplearn, [1024] * 20_000),
        "200,000 shards of 1 KiB": (inputs.write_deeplearn, [1024] * 200_000),
        "0.5 GiB in 4 tensors": (inputs.write_safetensors, [128 * MIB] * 4),
        "5 GiB in 40 tensors": (inputs.write_safetensors, [128 * MIB] * 40),
    }
    for number, (work, (write, sizes)) in enumerate(jobs.items()):
        write(nginx.www / str(number), inputs.weights(sizes))
        url = nginx.url("near", f"{number}/")
        with nginx.serving():
            megabytes, pull = bench.peak_megabytes(f"{FETCHD} pull {url}"), f"{FETCHD} pull {url}"
            seconds = bench.seconds(pull)
            load = bench.seconds(library(f"load_checkpoint_sync({url!r}, offline=True)"), pull)
        print(
            f"{work:46}pull {seconds:6.2f} s, {megabytes:4.0f} MB; load {load:5.2f} s", flush=True
        )
