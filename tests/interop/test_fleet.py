"""Buckets and the shared tier against a real S3 server, with a process for each machine."""

import os
import shutil
import time

import obstore
import pytest

import fetchd
from fetchd.errors import AuthError, NotFoundError
from tests.support.checkpoints import (
    assert_same_tensors,
    deeplearn_files,
    random_tensors,
    read_npz,
    safetensors_bytes,
)
from tests.support.seaweedfs import PUBLIC_BUCKET, READER_KEY, running_seaweedfs

pytestmark = pytest.mark.interop

TENSORS = random_tensors({f"layer{number}": (1 << 20,) for number in range(5)})
FILE = safetensors_bytes(TENSORS)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS (`weed`) is not on PATH")
    folder = tmp_path_factory.mktemp("seaweedfs")
    with running_seaweedfs(folder) as running:
        yield running
    shutil.rmtree(folder)


@pytest.fixture
def s3(server, monkeypatch, cache_dir):
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    return server


@pytest.fixture
def prefix(s3, monkeypatch):
    name = os.urandom(4).hex()
    monkeypatch.setenv("FETCHD_SHARED", f"s3://bucket/{name}")
    return name


@pytest.fixture
def start_machine(start_cli, prefix, tmp_path):
    return lambda url, **env: start_cli(
        "pull", url, "--cache-dir", tmp_path / os.urandom(4).hex(), env=env
    )


def finished(machine):
    """What it wrote to stderr, once its tensors have been checked."""
    path, messages = machine.communicate()
    assert machine.returncode == 0, messages
    assert_same_tensors(read_npz(path.strip()), TENSORS)
    return messages


async def test_a_bucket_is_a_source(s3, monkeypatch):
    for name, data in deeplearn_files(TENSORS).items():
        obstore.put(s3.store(), f"a b+é%41/{name}", data)
    assert_same_tensors(await fetchd.load_checkpoint("s3://bucket/a b+é%41"), TENSORS)
    with pytest.raises(NotFoundError):
        await fetchd.pull("s3://bucket/absent/")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-made-up-key")
    with pytest.raises(AuthError):
        await fetchd.pull("s3://bucket/a b+é%41")


async def test_a_public_bucket_needs_no_keys(s3, monkeypatch):
    obstore.put(s3.store(PUBLIC_BUCKET), "net/model.safetensors", FILE)
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    entry = await fetchd.pull(f"s3://{PUBLIC_BUCKET}/net/")
    assert_same_tensors(read_npz(entry.path), TENSORS)
    assert not entry.record.used_credentials


def test_six_machines_fetch_once(origin, s3, prefix, start_machine):
    url = origin.add("model.safetensors", FILE)
    origin.total_rate = len(FILE) / 2
    messages = [finished(machine) for machine in [start_machine(url) for _ in range(6)]]
    assert origin.bytes_sent() < 1.2 * len(FILE)
    assert not any("shared bucket" in each for each in messages)
    assert [key.split("/")[3] for key in s3.keys(prefix)] == ["blobs", "blobs", "tags"]


def test_a_killed_holder_is_taken_over(origin, start_machine):
    url = origin.add("model.safetensors", FILE)
    stall = origin.hang(times=1)
    holder = start_machine(url)
    origin.wait_until(lambda: stall.hits)
    holder.kill()
    began = time.monotonic()
    messages = [finished(machine) for machine in [start_machine(url) for _ in range(2)]]
    assert time.monotonic() - began < 45
    assert origin.bytes_sent() < 1.2 * len(FILE)
    assert all(f"Waiting for process {holder.pid}" in each for each in messages)


def test_a_lease_is_renewed_while_its_holder_works(origin, s3, prefix, start_machine):
    stall = origin.hang(times=1)
    holder = start_machine(origin.add("model.safetensors", FILE))
    origin.wait_until(lambda: stall.hits)
    (lease,), bodies = s3.keys(prefix), set()
    while len(bodies) < 3:
        bodies.add(bytes(obstore.get(s3.store(), lease).bytes()))
        time.sleep(0.1)
    origin.resume()
    assert "shared bucket" not in finished(holder)


def test_a_damaged_object_is_replaced(origin, s3, prefix, start_machine):
    url = origin.add("model.safetensors", FILE)
    finished(start_machine(url))
    key = max(s3.keys(prefix), key=lambda key: obstore.head(s3.store(), key)["size"])
    good = bytes(obstore.get(s3.store(), key).bytes())
    obstore.put(s3.store(), key, good[:9_000_000] + b"damage" + good[9_000_006:])
    assert "damaged" in finished(start_machine(url))
    assert bytes(obstore.get(s3.store(), key).bytes()) == good


def test_keys_that_only_read_cost_one_warning(origin, start_machine):
    machine = start_machine(origin.add("model.safetensors", FILE), AWS_ACCESS_KEY_ID=READER_KEY)
    assert finished(machine).count("refuses this machine's writes") == 1
