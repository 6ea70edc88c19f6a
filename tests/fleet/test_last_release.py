"""Machines with release 0.1.0 and with this one share a bucket, at one download for each."""

import asyncio
import os
import subprocess
import sys
import time

from tests.cache.test_last_release import last_release  # noqa: F401
from tests.support.checkpoints import assert_same_tensors, read_npz, safetensors_bytes
from tests.support.fleet import FILE, RETRAINED, TENSORS


async def test_neither_touches_the_others_copy(origin, bucket, pull, url, last_release, tmp_path):  # noqa: F811
    def pull_as_older(expected):
        cache = tmp_path / os.urandom(4).hex()
        done = subprocess.run(
            [sys.executable, "-m", "fetchd", "pull", url, "--cache-dir", cache],
            cwd=last_release,
            env=os.environ | {"PYTHONPATH": str(last_release)},
            capture_output=True,
            text=True,
            check=True,
        )
        assert "shared bucket" not in done.stderr
        assert_same_tensors(read_npz(done.stdout.strip()), expected)

    for tensors in (TENSORS, RETRAINED):
        age = 60 if tensors is RETRAINED else 120
        origin.add("m.safetensors", safetensors_bytes(tensors), modified=time.time() - age)
        origin.reset_log()
        for _ in range(2):
            await asyncio.to_thread(pull_as_older, tensors)
            assert (await pull(url, tensors)).warnings == []
        assert 2 <= origin.bytes_sent() / len(FILE) < 2.2
    assert sorted(key.split("/")[1] for key in bucket.keys) == ["v1"] * 2 + ["v3"] * 3
