"""`fetchd ls`, `rm`, `pin`, `unpin`, `prune` and `verify`."""

import json
import os
import subprocess
import time

import pytest

import fetchd
from tests.support.checkpoints import (
    assert_same_tensors,
    random_tensors,
    read_npz,
    safetensors_bytes,
)
from tests.support.daemon import DaemonProcess
from tests.support.hub import start_hub


@pytest.fixture
def pull(origin, cache_dir):
    def pull(name, elements=10, idle_days=0):
        data = safetensors_bytes(random_tensors({"w": (elements,)}))
        entry = fetchd.pull_sync(origin.add(f"{name}.safetensors", data))
        os.utime(entry.folder, (time.time() - 86400 * idle_days,) * 2)
        return entry

    return pull


@pytest.fixture
def cached_ids(ok):
    return lambda *flags: ok("ls", "-q", *flags).split()


def test_an_absent_cache_lists_as_empty_and_is_not_made(ok, cache_dir):
    assert ok("ls", "--json") == ok("verify", "--json") == "[]"
    assert ok("prune") == "Freed 0 B."
    assert not cache_dir.exists()


def test_ls_sorts_and_describes(ok, pull, cached_ids):
    large, small = pull("large", 10**6, idle_days=3), pull("small")
    assert cached_ids() == [small.id, large.id]
    assert cached_ids("--sort", "size", "--limit", "1") == cached_ids(large.source) == [large.id]
    row = " ".join(ok("list").splitlines()[2].split())
    assert row == f"{large.source} {large.id} 4.0 MB 1 just now 3 days ago"


def test_rm_takes_ids_and_sources(ok, pull, cached_ids):
    old, new, other, kept = pull("a"), pull("a", 20), pull("b"), pull("c")
    assert "old version" in ok("ls", old.id)
    assert f"Would remove {other.id}" in ok("rm", other.id, "--dry-run")
    report = json.loads(ok("rm", new.source, other.id, "--json"))
    assert report["freed_bytes"] == old.disk_bytes + new.disk_bytes + other.disk_bytes
    assert cached_ids() == [kept.id]


def test_rm_with_a_mistyped_name_removes_nothing(run_cli, pull):
    entry = pull("a")
    assert run_cli("rm", entry.id, "0123456789ab").returncode == 9
    assert entry.path.exists()


def test_rm_all_needs_a_yes_and_spares_pins(run_cli, ok, pull, cached_ids):
    pinned, other = pull("a"), pull("b")
    ok("pin", pinned.id)
    assert run_cli("rm", "--all", stdin=subprocess.DEVNULL).returncode == 2
    assert ok("rm", "--all", "--yes", "-q") == other.id
    assert cached_ids() == [pinned.id]


def test_an_ids_pin_stays_and_a_sources_moves_on(ok, pull, cached_ids):
    first, second = pull("a"), pull("a", 20)
    ok("pin", first.id, second.source)
    third = pull("a", 30)
    ok("prune", "--max-size", "0")
    pins = {each["id"]: each["pinned_by"] for each in json.loads(ok("ls", "--json"))}
    assert pins == {first.id: ["id"], third.id: ["source"]}
    assert "pinned by id" in ok("ls", first.id)
    ok("unpin", first.id)
    ok("prune", "--max-size", "0")
    assert cached_ids() == [third.id]
    ok("pull", "--pin", third.id)
    pull("a", 40)
    assert len(ok("unpin", third.source, "-q").split()) == 2
    ok("prune", "--max-size", "0")
    assert cached_ids() == []


def test_prune_by_age_and_size_spares_pins(run_cli, ok, pull, cached_ids):
    pinned, idle, recent = pull("a", idle_days=50), pull("b", idle_days=40), pull("c", idle_days=2)
    ok("pin", pinned.source)
    assert ok("prune", "--older-than", "30d", "--dry-run", "-q") == idle.id
    assert ok("prune", "--older-than", "30d", "-q") == idle.id
    result = run_cli("prune", "--max-size", "0", "-q")
    assert result.stdout.split() == [recent.id]
    assert "pinned or in use" in result.stderr
    ok("unpin", pinned.id)
    ok("prune", "--max-size", "0")
    assert cached_ids() == []


def flip_a_byte(entry, name):
    entry.path.chmod(0o600)
    with entry.path.open("r+b") as file:
        offset = entry.tensors[name].offset
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


def test_verify_names_the_damaged_tensor_and_repairs_it(run_cli, ok, url, tensors):
    entry = fetchd.pull_sync(url)
    assert ok("verify").split() == [entry.id, "ok", entry.source]
    flip_a_byte(entry, "dense/bias")
    result = run_cli("verify", "--json")
    assert result.returncode == 6
    assert json.loads(result.stdout)[0]["damaged"] == ["dense/bias"]
    assert json.loads(result.stderr)["variable"] == "dense/bias"
    [report] = json.loads(ok("verify", "--repair", "--json"))
    assert report["status"] == "repaired"
    assert_same_tensors(read_npz(report["path"]), tensors)
    assert ok("verify", "-q") == ""


def test_a_repair_takes_the_credentials_again(run_cli, ok, origin, url, tensors):
    origin.required_headers = {"X-Key": "k"}
    flip_a_byte(fetchd.pull_sync(url, headers={"X-Key": "k"}), "dense/bias")
    assert run_cli("verify", "--repair").returncode != 0
    [report] = json.loads(ok("verify", url, "--repair", "--header", "X-Key: k", "--json"))
    assert_same_tensors(read_npz(report["path"]), tensors)


def test_with_a_daemon_the_verbs_act_on_its_cache(
    run_cli, ok, url, tmp_path, cache_dir, monkeypatch
):
    with DaemonProcess(tmp_path / "daemons-cache") as daemon:
        daemon.start()
        monkeypatch.setenv("FETCHD_DAEMON", str(daemon.socket))
        assert ok("pull", url).startswith(str(daemon.cache_dir))
        ok("pin", f"{url}manifest.json")
        [listed] = json.loads(ok("ls", "--json"))
        assert listed["pinned_by"] == ["source"]
        assert json.loads(
            ok("ls", "--json", "--cache-dir", daemon.cache_dir, env={"FETCHD_DAEMON": ""})
        ) == [listed]
        assert run_cli("rm", f"{url}model.json/").returncode == 9
        assert ok("rm", listed["id"], "-q") == listed["id"]
        assert ok("ls", "-q") == ""
    assert not cache_dir.exists()


def test_a_daemon_counts_a_shared_file_once(run_cli, ok, origin, tmp_path, monkeypatch):
    data = safetensors_bytes(random_tensors({"w": (10**6,)}))
    first, second = (origin.add(f"{name}/model.safetensors", data) for name in "ab")

    def freed(*arguments):
        return json.loads(ok("rm", *arguments, "--json"))["freed_bytes"]

    with DaemonProcess(tmp_path / "daemons-cache") as daemon:
        daemon.start()
        monkeypatch.setenv("FETCHD_DAEMON", str(daemon.socket))
        ok("get", first, second)
        listing = run_cli("ls")
        assert listing.stdout.count("shares 4.0 MB") == 2
        assert "2 checkpoints, 4.0 MB of" in listing.stderr
        assert freed("--all", "--dry-run") == len(data)
        assert [freed(first), freed(second)] == [0, len(data)]


def test_ls_tells_a_sources_commits_apart(ok, make_origin, monkeypatch, cache_dir):
    hub, commits = start_hub(make_origin, monkeypatch), []
    for seed, verb in enumerate(("get", "pull")):  # Each is the current one of its form.
        assert not commits or commits[0][:12] not in ok("ls")
        data = safetensors_bytes(random_tensors({"w": (3,)}, seed=seed))
        commits.append(hub.publish("org/name", {"model.safetensors": data}))
        ok(verb, "hf://org/name")
    assert all(f"at {commit[:12]}" in ok("ls") for commit in commits)


def test_prune_says_that_it_leaves_a_daemons_cache_alone(run_cli, monkeypatch, tmp_path):
    assert "daemon" not in run_cli("prune").stderr
    monkeypatch.setenv("FETCHD_DAEMON", str(tmp_path / "socket"))
    assert "For the daemon's" in run_cli("prune").stderr
