"""`fetchd get`, as a shell and a person see it."""

import json
import os
import resource
from pathlib import Path

import pytest

import fetchd
from tests.support.checkpoints import many_tensors, safetensors_bytes, sharded_safetensors_files
from tests.support.daemon import DaemonProcess
from tests.support.hub import start_hub

URL = "hf://org/name"
FILES = {
    "model.safetensors": safetensors_bytes(many_tensors(4)),
    "config.json": b"{}",
    "1_Pooling/config.json": b'{"mean": true}',
}
SHARDED = sharded_safetensors_files(many_tensors(4))
INDEX = "model.safetensors.index.json"


@pytest.fixture
def hub(make_origin, monkeypatch):
    hub = start_hub(make_origin, monkeypatch)
    hub.commit = hub.publish("org/name", FILES | {"onnx/model.onnx": b"\x08\x07graph"})
    return hub


def contents(folder):
    paths = (path for path in Path(folder).rglob("*") if not path.is_dir())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def test_each_source_gets_a_line_and_a_failure_stops_no_other(run_cli, hub):
    result = run_cli("get", URL, "hf://org/absent", f"{URL}/onnx/model.onnx")
    folder, file = map(Path, result.stdout.splitlines())
    assert result.returncode == 3
    assert contents(folder) == FILES
    assert (file.name, file.read_bytes()) == ("model.onnx", b"\x08\x07graph")


def test_with_without_json_and_pin(ok, hub):
    asked = ("--with", "onnx/model.onnx", "--without", "1_*", "--pin", "--json")
    report = json.loads(ok("get", URL, *asked))
    assert {*contents(report["path"])} == {"model.safetensors", "config.json", "onnx/model.onnx"}
    assert (report["format"], report["commit"]) == ("original", hub.commit)
    assert '"pinned":true' in ok("ls", "--json")


def test_the_daemon_takes_it_over_and_hands_it_on(ok, hub, tmp_path, monkeypatch):
    with DaemonProcess(tmp_path / "served") as daemon:
        monkeypatch.setenv("FETCHD_SOCKET", str(daemon.start().socket))
        assert ok("get", URL, "--detach") in ok("ps", "--json") + daemon.log
        monkeypatch.setenv("FETCHD_DAEMON", str(daemon.socket))
        report = json.loads(ok("get", URL, "--hub-cache", "-o", tmp_path / "out", "--json"))
    assert contents(report["path"]) == contents(report["hub_snapshot"]) == FILES
    assert hub.cdn.bytes_sent() == len(FILES["model.safetensors"])


def test_a_dry_run_writes_nothing(ok, hub, tmp_path):
    assert "would download" in ok("get", URL, "--dry-run", "-o", tmp_path / "out", "--hub-cache")
    assert not (tmp_path / "out").exists()
    assert not (Path.home() / ".cache/huggingface").exists()


@pytest.mark.parametrize("more", [(), ("--hub-cache",)])
def test_a_hit_imports_nothing_of_the_network(ok, run_cli, hub, more):
    path = ok("get", URL)
    result = run_cli("get", f"{URL}@{hub.commit}", *more, env={"PYTHONPROFILEIMPORTTIME": 1})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.stdout == f"{path}\n"
    assert "click" in imported
    assert not {"aiohttp", "numpy", *([] if more else ["asyncio"])} & imported


@pytest.mark.parametrize(
    "arguments",
    [
        (URL, "--detach", "-o", "out"),
        (URL, "--detach", "--hub-cache"),
        (URL, "-o", "-"),
        (URL, "-o", "s3://bucket/out"),
        ("model.npz", "--hub-cache"),
    ],
)
def test_wrong_options_are_refused_before_any_request(run_cli, hub, arguments):
    assert run_cli("get", *arguments).returncode == 2
    assert not hub.site.requests()


def test_a_copy_is_the_users_own_and_spares_what_else_is_there(ok, hub, tmp_path):
    cached, out = Path(ok("get", URL)), tmp_path / "out"
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    os.link(cached / "model.safetensors", out / "model.safetensors")
    (out / "config.json").symlink_to(cached / "config.json")

    assert ok("get", URL, "-o", out) == str(out)

    assert contents(out) == FILES | {"notes.txt": b"mine"}
    for name in FILES:
        status = (out / name).lstat()
        assert (status.st_nlink, status.st_mode & 0o170200) == (1, 0o100200)
        (out / name).write_bytes(b"edited")
    assert contents(cached) == FILES


@pytest.mark.parametrize(
    ("source", "out", "printed", "written"),
    [
        (f"{URL}/onnx/model.onnx", "a/b.onnx", "a/b.onnx", ["a/b.onnx"]),
        (f"{URL}/onnx/model.onnx", "a/", "a/model.onnx", ["a/model.onnx"]),
        (f"{URL}/model.safetensors", "w.safetensors", "w.safetensors", ["w.safetensors"]),
        (f"hf://org/big/{INDEX}", "a", f"a/{INDEX}", [f"a/{name}" for name in SHARDED]),
        (f"hf://org/big/{INDEX}", f"a/{INDEX}", f"a/{INDEX}", [f"a/{name}" for name in SHARDED]),
    ],
)
def test_where_a_file_is_copied_to(ok, hub, tmp_path, source, out, printed, written):
    hub.publish("org/big", SHARDED)
    assert ok("get", source, "-o", f"{tmp_path}/out/{out}") == f"{tmp_path}/out/{printed}"
    assert {*contents(tmp_path / "out")} == {*written}


def test_several_sources_are_copied_under_their_own_names(run_cli, hub, tmp_path):
    hub.publish("other/name", FILES | {"config.json": b"[]"})
    sources = (URL, f"{URL}/onnx/model.onnx", "hf://other/name")
    result = run_cli("get", *sources, "-o", tmp_path / "out")
    assert result.stdout.split() == [f"{tmp_path}/out/name", f"{tmp_path}/out/model.onnx"]
    assert (result.returncode, contents(tmp_path / "out/name")) == (2, FILES)


def test_shards_are_not_put_beside_an_older_single_file(run_cli, hub, tmp_path):
    hub.publish("org/big", SHARDED)
    assert "warning" not in run_cli("get", URL, "-o", tmp_path / "out").stderr
    result = run_cli("get", "hf://org/big", "-o", tmp_path / "out")
    assert (result.returncode, "out/model.safetensors in place" in result.stderr) == (2, True)
    assert contents(tmp_path / "out") == FILES


@pytest.mark.parametrize(
    ("published", "earlier", "is_named"),
    [
        ("pytorch_model.bin", "model.safetensors", True),
        ("pytorch_model.bin", INDEX, True),
        ("unet/diffusion_pytorch_model.bin", "unet/diffusion_pytorch_model.safetensors", True),
        ("model.safetensors", "adapter_config.json", True),
        ("model.safetensors", "pytorch_model.bin", False),
    ],
)
def test_what_a_loader_would_prefer_stops_the_copy(
    run_cli, hub, tmp_path, published, earlier, is_named
):
    hub.publish("org/other", {published: FILES["model.safetensors"], "config.json": b"{}"})
    earlier = tmp_path / "out" / earlier
    earlier.parent.mkdir(parents=True)
    earlier.touch()
    result = run_cli("get", "hf://org/other", "--with", "*", "-o", tmp_path / "out")
    assert (result.returncode, str(earlier) in result.stderr) == (2 * is_named, is_named)
    assert (tmp_path / "out" / published).exists() != is_named


def test_an_adapter_that_was_saved_into_the_cached_folder_is_refused(ok, run_cli, hub):
    folder = Path(ok("get", URL))
    (folder / "notes.txt").touch()
    assert "warning" not in run_cli("get", URL).stderr
    (folder / "adapter_config.json").touch()
    result = run_cli("get", URL)
    assert (result.returncode, result.stdout) == (6, "")
    assert f"{folder}/adapter_config.json is not from {URL}" in result.stderr
    with pytest.raises(fetchd.IntegrityError, match="Move it out"):
        fetchd.get_sync(URL)
    assert (folder / "adapter_config.json").exists()


def test_no_copy_goes_into_a_cache(ok, run_cli, hub, tmp_path):
    cached = Path(ok("get", URL))
    (tmp_path / "out").mkdir()
    (tmp_path / "out/1_Pooling").symlink_to(cached)
    for out in (cached, cached / "new", tmp_path / "out"):
        result = run_cli("get", URL, "-o", out)
        assert (result.returncode, "inside a cache" in result.stderr) == (2, True)
    assert contents(cached) == FILES


def test_rot_is_not_copied_and_changes_nothing(ok, run_cli, hub, tmp_path):
    weights, out = Path(ok("get", URL), "model.safetensors"), tmp_path / "out"
    status = weights.stat()
    weights.chmod(0o644)
    weights.write_bytes(weights.read_bytes()[:-4] + b"rot!")
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    out.mkdir()
    (out / "config.json").write_text("old")

    assert run_cli("get", URL, "-o", out).returncode == 6
    assert contents(out) == {"config.json": b"old"}
    assert contents(ok("get", URL, "-o", out)) == FILES


def test_a_copy_takes_more_files_than_there_are_descriptors(ok, hub, tmp_path):
    files = FILES | {f"vocab{number}.txt": b"%d" % number for number in range(150)}
    hub.publish("org/many", files)
    ok("get", "hf://org/many")

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))

    out = ok("get", "hf://org/many", "--offline", "-o", tmp_path / "out", preexec_fn=limit)
    assert contents(out) == files
