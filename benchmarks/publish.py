"""Patches and pushes: `python -m benchmarks.publish [PART...]`. The part `push` needs `weed`."""

import asyncio
import os
import statistics
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np

import fetchd
from benchmarks.harness import FETCHD, MIB, RUNS, Bench, Result, python, verdict
from fetchd.formats.patch import zstd
from tests.support.origin import Origin, certificate_authority

LINK_BYTES_PER_SECOND = 50_000_000
GIGABYTE = 1_000_000_000

HASH_AND_UPLOAD = """
import hashlib, pathlib, obstore.store
path = pathlib.Path({path!r})
hashlib.file_digest(path.open("rb"), "sha256")
store = obstore.store.S3Store("bucket", client_options={{"allow_http": True, "timeout": "600s"}})
obstore.put(store, "peer.safetensors", path)
"""

random = np.random.default_rng(0)


def model(size, tensors=20):
    """bfloat16. Its tensors are turns of one another, which no codec here can see."""
    values = random.standard_normal(size // tensors // 2, np.float32) * 0.02
    values = values.astype(ml_dtypes.bfloat16)
    return {f"layer{n}.weight": np.roll(values, n) for n in range(tensors)}


def nudge(weights):
    """Move 1% of the values by one unit, up or down."""
    for tensor in weights.values():
        places = random.choice(tensor.size, tensor.size // 100, replace=False, shuffle=False)
        tensor.view(np.int16)[places] += random.choice(np.int16([-1, 1]), len(places))


class Run:
    """A publisher, its folder behind a web server, and a follower."""

    def __init__(self, folder, origin):
        self.folder, self.origin = Path(tempfile.mkdtemp(dir=folder)), origin

    def publish(self, weights, **options):
        root = self.folder / "published"
        fetchd.publish_sync(weights, root, cache_dir=self.folder / "publisher", **options)
        self.url = self.origin.add_all(self.folder.name, root)

    def follow(self):
        """Gives the bytes that it downloaded, manifests included."""
        self.origin.log.clear()
        fetchd.load_checkpoint_sync(self.url, cache_dir=self.folder / "follower")
        return self.origin.bytes_sent()


def step_bytes(folder, origin, work, before, after, targets=(None, None)):
    run = Run(folder, origin)
    run.publish(before)
    whole = run.follow()
    run.publish(after)
    ours = run.follow()
    pairs = ((before[name].view(np.uint16), after[name].view(np.uint16)) for name in before)
    xors = [(old ^ new).ravel() for old, new in pairs]
    xor = sum(len(zstd.compress(each.tobytes(), 1)) for each in xors)
    changed = sum(map(np.count_nonzero, xors)) / sum(each.size for each in xors)
    print(f"{work}: {changed:.2%} of the values change, and a follower downloads {ours:,} bytes")
    print(f"  {whole / ours:.3f}x less than a pull{verdict(whole / ours, targets[0])}")
    print(f"  {xor / ours:.2f}x less than XOR and zstd{verdict(xor / ours, targets[1])}")


def sizes(folder):
    before = model(64 * MIB)
    after = {name: each.copy() for name, each in before.items()}
    nudge(after)
    with Origin() as origin:
        step_bytes(folder, origin, "One unit", before, after, (130, 1.6))
        step_bytes(folder, origin, "Other weights", before, model(64 * MIB))


def adamw(folder):
    """The tenth step on a small GPT-2 with float32 masters, trained on this file's text."""
    import torch
    import transformers

    text = torch.tensor(list(Path(__file__).read_bytes()))
    config = transformers.GPT2Config(vocab_size=256, n_positions=64, n_embd=384, n_layer=4)
    for rate in (1e-6, 1e-5):
        torch.manual_seed(0)
        network = transformers.GPT2LMHeadModel(config)
        optimizer, steps = torch.optim.AdamW(network.parameters(), rate), []
        for batch in text[: 10 * 256].view(10, 4, 64):
            optimizer.zero_grad()
            network(batch, labels=batch).loss.backward()
            optimizer.step()
            masters = {name: each.detach().numpy() for name, each in network.named_parameters()}
            steps = [
                *steps[-1:],
                {n: each.astype(ml_dtypes.bfloat16) for n, each in masters.items()},
            ]
        with Origin() as origin:
            step_bytes(folder, origin, f"AdamW at {rate:g}", *steps)


def follow(folder):
    """One pull of each form, since the link sets its time, and the median of the steps."""
    certificate_authority().cert_pem.write_to_path(folder / "ca.pem")
    weights, bench = model(GIGABYTE), Bench(folder, {"FETCHD_CA_BUNDLE": str(folder / "ca.pem")})
    with Origin(tls=True, total_rate=LINK_BYTES_PER_SECOND) as origin:
        run = Run(folder, origin)

        def seconds(verb):
            os.sync()
            began = time.perf_counter()
            bench.run(f"{FETCHD} {verb} {run.url} --cache-dir {run.folder / verb}")
            return time.perf_counter() - began

        run.publish(weights)
        whole = {verb: seconds(verb) for verb in ("get", "pull")}
        steps = {verb: [] for verb in whole}
        for _ in range(RUNS):
            nudge(weights)
            run.publish(weights, keep=1)
            for verb, times in steps.items():
                times.append(seconds(verb))
    for verb, times in steps.items():
        work = f"{verb}: one step of 1 GB at 50 MB/s"
        print(Result(work, "all of it", statistics.median(times), whole[verb], 10))


def push(folder):
    from tests.support.seaweedfs import running_seaweedfs

    path = fetchd.save_checkpoint_sync(model(GIGABYTE), folder / "model.safetensors")
    (folder / "store").mkdir()
    with running_seaweedfs(folder / "store") as server:
        peers = {"SHA-256, obstore.put": (python(HASH_AND_UPLOAD.format(path=str(path))), 1)}
        ours = f"{FETCHD} push {path} s3://bucket/run-$$/"
        Bench(folder, server.environment).race("push 1 GB to s3://", ours, peers)


def heap(folder):
    def peak(work):
        tracemalloc.start()
        work()
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return f"{found / 1e6:.0f} MB"

    # A follower fetches up to eight patches at once, and only the first size has fewer.
    for size in (GIGABYTE // 2, GIGABYTE * 5 // 2, GIGABYTE * 5):
        weights = model(size, tensors=20 * size // GIGABYTE)
        with tempfile.TemporaryDirectory(dir=folder) as name:
            root, cache = Path(name, "published"), Path(name, "cache")

            def publish():
                fetchd.publish_sync(weights, root, cache_dir=cache, keep=1)  # noqa: B023

            def get():
                fetchd.get_sync(root, cache_dir=cache)  # noqa: B023

            def pull():
                fetchd.pull_sync(root, cache_dir=f"{cache}-npz")  # noqa: B023

            for work in (publish, get, pull):
                work()
            nudge(weights)
            peaks = ", ".join(f"{peak(work)} to {work.__name__}" for work in (publish, get, pull))
            print(f"A step of {size / 1e9} GB: heap {peaks}")


def disk(folder):
    weights, root, cache = model(MIB, 4), folder / "published", folder / "follower"

    def megabytes(place):
        statuses = (path.stat() for path in place.rglob("*"))
        return sum({each.st_ino: each.st_blocks for each in statuses}.values()) * 512 / 1e6

    async def versions():
        async with fetchd.Client(cache) as client:
            for version in range(1, 1001):
                nudge(weights)
                await client.publish(weights, root, keep=3, cache_dir=folder / "publisher")
                held = await client.load_checkpoint(root)
                assert all(held[name].tobytes() == each.tobytes() for name, each in weights.items())
                if version in (10, 100, 1000):
                    used = f"follower {megabytes(cache):.1f} MB, folder {megabytes(root):.1f} MB"
                    print(f"After {version} versions of 1 MiB: {used}", flush=True)

    asyncio.run(versions())


PARTS = {part.__name__: part for part in (sizes, adamw, follow, push, heap, disk)}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory(prefix="fetchd-bench-") as name:
            PARTS[part](Path(name))
