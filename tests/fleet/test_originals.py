"""The bucket carries original files."""

import gzip

import fetchd
from tests.support.checkpoints import assert_same_tensors
from tests.support.fleet import FILE, TENSORS, together
from tests.support.hub import start_hub


async def test_eight_machines_that_get_or_load_cost_one_download(origin, bucket, url, tmp_path):
    calls = [fetchd.get, fetchd.load_checkpoint] * 4
    started = [call(url, cache_dir=tmp_path / str(n)) for n, call in enumerate(calls)]
    results = await together(origin, bucket, started)
    assert [path.read_bytes() for path in results[::2]] == [FILE] * 4
    for checkpoint in results[1::2]:
        assert_same_tensors(checkpoint, TENSORS)
    assert origin.bytes_sent() < 1.5 * len(FILE)


async def test_a_load_takes_what_a_pull_shared(origin, pull, url, tmp_path):
    await pull(url)
    origin.reset_log()
    assert_same_tensors(await fetchd.load_checkpoint(url, cache_dir=tmp_path / "other"), TENSORS)
    assert origin.bytes_sent() == 0


async def test_files_of_any_name_and_content_travel(make_origin, monkeypatch, bucket, tmp_path):
    names = ["x", "files/x", "files/files/x", "record", "a b#c?d%20[1].txt", ".hidden", "é/ü.json"]
    files = {name: name.encode() for name in names} | {
        "twin.txt": b"x",
        "packed.gz": gzip.compress(b"text"),
        "manifest.json": b'{"a": 1}',
        "model.safetensors": FILE,
    }
    hub = start_hub(make_origin, monkeypatch)
    hub.publish("org/name", files)
    for machine in "xy":
        hub.cdn.reset_log()
        folder = await fetchd.get("hf://org/name", files=list(files), cache_dir=tmp_path / machine)
        assert {name: (folder / name).read_bytes() for name in files} == files
    assert hub.cdn.log == []
