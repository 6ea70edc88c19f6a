"""Buckets and the shared tier, against SeaweedFS on loopback. `weed` must be on PATH.

Every machine is a process on this one, so they share its cores and its disk with the bucket.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import obstore

from benchmarks import inputs
from benchmarks.harness import FETCHD, GIB, Bench, Result, python
from tests.support.origin import Origin
from tests.support.seaweedfs import running_seaweedfs

MACHINES = 8
FLEET_BYTES = 500_000_000
ORIGIN_BYTES_PER_SECOND = 50_000_000

OBSTORE_GET = """
import obstore.store
store = obstore.store.S3Store("bucket", client_options={"allow_http": True, "timeout": "600s"})
with open("model.safetensors", "wb") as file:
    for chunk in obstore.get(store, "model.safetensors"):
        file.write(chunk)
"""


def checkpoint(folder, size):
    name = inputs.write_safetensors(folder, inputs.weights(inputs.mixed_sizes(100, size / 100)))
    return folder / name


def bucket_source(bench, server):
    path = checkpoint(bench.folder / "source", GIB)
    obstore.put(server.store(), path.name, path)
    path.unlink()
    peers = {"obstore.get, sync": (f"{python(OBSTORE_GET)} && sync", 1)}
    bench.race("1 GiB from s3://", f"{FETCHD} pull s3://bucket/{path.name}", peers)


def fleet(bench):
    """One run each way: the cap on the origin, and not chance, sets the slower time."""
    path = checkpoint(bench.folder / "fleet", FLEET_BYTES)
    with Origin(total_rate=ORIGIN_BYTES_PER_SECOND) as origin:
        pull = f"{FETCHD} pull {origin.add(path.name, path)} --cache-dir machine{{}}"
        everyone = f"seq {MACHINES} | xargs -P {MACHINES} -I{{}} {pull}"
        shared = bench.seconds(f"export FETCHD_SHARED=s3://bucket/shared; {everyone}")
        copies = origin.bytes_sent() / path.stat().st_size
        alone = bench.seconds(everyone)
    work = f"{MACHINES} machines, 500 MB, origin at 50 MB/s"
    print(Result(work, "no shared tier", shared, alone, 4))
    print(f"  the origin sent {copies:.2f} times the checkpoint; target under 1.2")


def main():
    if not shutil.which("weed"):
        sys.exit("This needs SeaweedFS: put `weed` on PATH.")
    with tempfile.TemporaryDirectory(prefix="fetchd-bench-") as name:
        (store := Path(name, "store")).mkdir()
        with running_seaweedfs(store) as server:
            bench = Bench(Path(name), server.environment)
            bucket_source(bench, server)
            fleet(bench)


if __name__ == "__main__":
    main()
