"""Lock files and bundles, as the command makes them and as every call then meets them."""

import fnmatch
import hashlib
import io
import json
import tarfile
import tomllib
import urllib.request

import pytest

import fetchd
from fetchd.cache.store import Cache
from fetchd.cli.main import run
from tests.support.caching import pull_expecting, version
from tests.support.checkpoints import safetensors_bytes, sharded_safetensors_files
from tests.support.daemon import DaemonProcess
from tests.support.hub import start_hub
from tests.support.origin_replies import Reply
from tests.support.pulls import KINDS, SECRET, Served

V1, V2 = version(1, elements=100_000), version(2, elements=100_000)
MODEL, LOCK = "hf://org/name", "fetchd.lock"


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch, quick_retries):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def hub(make_origin, monkeypatch):
    return start_hub(make_origin, monkeypatch)


@pytest.fixture
def move(tmp_path, monkeypatch):
    """To another machine, whose cache it gives."""

    def move():
        monkeypatch.setenv("FETCHD_CACHE_DIR", str(tmp_path / "other"))
        return Cache(tmp_path / "other")

    return move


@pytest.fixture
def daemon(hub, tmp_path, monkeypatch):
    with DaemonProcess(tmp_path / "served") as daemon:
        monkeypatch.setenv("FETCHD_DAEMON", str(daemon.start().socket))
        yield daemon


def repository(tensors):
    return sharded_safetensors_files(tensors) | {"config.json": b"{}", "README.md": b"#"}


def test_a_hub_model_is_locked_without_its_weights(hub, tmp_path):
    files = {"model.safetensors": safetensors_bytes(V1), "config.json": b"{}"}
    commit = hub.publish("org/name", files)
    assert run(["lock", MODEL]) == 0
    assert hub.cdn.bytes_sent() < len(files["model.safetensors"]) / 4
    (row,) = tomllib.loads(text := (tmp_path / LOCK).read_text())["sources"]
    assert row["commit"] == commit
    assert row["files"] == {
        name: {"sha256": hashlib.sha256(data).hexdigest(), "size": len(data)}
        for name, data in files.items()
    }
    newer = hub.publish("org/name", repository(V2))
    assert run(["lock", MODEL]) == 0
    assert (tmp_path / LOCK).read_text() == text
    assert run(["lock", "--update"]) == 0
    assert newer in (tmp_path / LOCK).read_text()


def test_an_old_commit_leaves_other_callers_their_version_and_pin(hub, cache_dir):
    commit = hub.publish("org/name", repository(V1))
    assert run(["lock", MODEL, "--with", "README.md"]) == 0
    hub.publish("org/name", repository(V2))
    new = fetchd.pull_sync(MODEL, pin=True)
    assert run(["sync"]) == 0
    hub.reset_logs()
    for url in (MODEL, "hf://ORG/name@main/", f"{MODEL}@{commit}"):
        pull_expecting(url, V1, lock=LOCK)
        assert (fetchd.get_sync(url, lock=LOCK) / "README.md").exists()
    assert fetchd.pull_sync(MODEL, lock=LOCK).commit == commit
    assert not hub.site.log
    assert fetchd.pull_sync(MODEL, offline=True).id == new.id
    assert Cache(cache_dir).pins_of(new) == ["source"]


def test_a_sync_of_the_branchs_own_commit_is_what_other_callers_get(hub):
    for tensors, arguments in ((V1, [MODEL]), (V2, ["--update"])):
        commit = hub.publish("org/name", repository(tensors))
        assert run(["lock", *arguments]) == run(["sync"]) == 0
        assert pull_expecting(MODEL, tensors, offline=True).commit == commit


def test_what_was_pulled_without_the_lock_answers_under_it(hub):
    hub.publish("org/name", repository(V1))
    entry = fetchd.pull_sync(MODEL)
    assert run(["lock", MODEL]) == 0
    hub.reset_logs()
    assert fetchd.pull_sync(MODEL, lock=LOCK).id == entry.id
    assert (fetchd.get_sync(MODEL, lock=LOCK) / "config.json").exists()
    assert not hub.site.log


@pytest.mark.parametrize("kind", KINDS)
def test_a_locked_pull_is_one_pass_and_then_opens_no_connection(origin, move, kind):
    served = Served(origin, kind, size=200_000)
    assert run(["lock", served.url]) == 0
    move()
    origin.reset_log()
    pull_expecting(served.url, served.tensors, lock=LOCK)
    assert origin.bytes_sent() < 1.05 * served.size
    origin.reset_log()
    pull_expecting(served.url, served.tensors, lock=LOCK)
    assert not origin.log


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("file", "at"), [(0, 9), (-1, -30)])
def test_a_changed_byte_is_refused(origin, move, kind, file, at):
    served = Served(origin, kind, size=200_000)
    assert run(["lock", served.url]) == 0
    cache, name = move(), list(served.files)[file]
    data = bytearray(served.files[name])
    data[at] ^= 1
    origin.add(f"ckpt/{name}", bytes(data))
    for verb in (["pull"], ["get"], ["pull", "--include", list(served.tensors)[-1]]):
        assert run([*verb, served.url, "--lock", LOCK]) == 6
    assert not cache.entries()


def test_only_what_is_locked_is_taken_and_only_when_asked(origin, monkeypatch):
    one, other = (origin.add(f"{name}.safetensors", safetensors_bytes(V1)) for name in "ab")
    assert run(["lock", one]) == run(["pull", other]) == 0
    monkeypatch.setenv("FETCHD_LOCK", LOCK)
    for verb in (["get"], ["pull"], ["show"], ["bundle", "b.tar"]):
        assert run([*verb, other]) == 2
    assert run(["pull", one, "--with", "vocab.txt"]) == 2
    with pytest.raises(fetchd.UsageError, match="does not name"):
        fetchd.load_checkpoint_sync(other)


def test_a_local_file_is_held_to_its_lock(tmp_path, move):
    (tmp_path / "m.safetensors").write_bytes(safetensors_bytes(V1))
    assert run(["lock", "m.safetensors"]) == 0
    assert '"./m.safetensors"' in (tmp_path / LOCK).read_text()
    (tmp_path / "m.safetensors").write_bytes(safetensors_bytes(V2))
    move()
    with pytest.raises(fetchd.IntegrityError):
        fetchd.load_checkpoint_sync("m.safetensors", lock=LOCK, mmap=False)


def test_a_lock_file_may_be_saved_by_an_editor(origin, tmp_path):
    url = origin.add("m.safetensors", data := safetensors_bytes(V1))
    assert run(["lock", url]) == 0
    digest, path = hashlib.sha256(data).hexdigest(), tmp_path / LOCK
    text = path.read_text().replace(digest, f" {digest.upper()} ").replace("\n", " \r\n")
    path.write_bytes(text.encode("utf-8-sig"))
    origin.stop()
    pull_expecting(url, V1, lock=path)


def test_no_secret_is_written(origin, tmp_path, move):
    url = origin.add("m.safetensors", safetensors_bytes(V1)) + f"?token={SECRET}"
    assert run(["lock", url]) == run(["bundle", "b.tar", url]) == 0
    assert SECRET.encode() not in (tmp_path / LOCK).read_bytes() + (tmp_path / "b.tar").read_bytes()
    assert (run(["sync"]), run(["sync", url])) == (2, 0)
    move()
    assert run(["import", "b.tar"]) == 0
    pull_expecting(url, V1, offline=True)
    assert run(["pull", url + "2", "--offline"]) == 9


@pytest.mark.parametrize("is_cached", [True, False])
@pytest.mark.parametrize("fetch", [fetchd.get_sync, fetchd.pull_sync])
def test_sha256_of_an_index_is_refused(origin, fetch, is_cached):
    served = Served(origin, "index")
    if is_cached:
        fetch(served.url)
    digest = hashlib.sha256(next(iter(served.files.values()))).hexdigest()
    with pytest.raises(fetchd.UsageError, match="fetchd lock"):
        fetch(served.url, sha256=digest)


@pytest.mark.parametrize("kind", KINDS)
def test_an_imported_source_loads_offline_and_revalidates_online(origin, move, kind):
    served = Served(origin, kind)
    assert run(["bundle", "b.tar", served.url]) == 0
    move()
    assert run(["import", "b.tar"]) == 0
    assert fetchd.get_sync(served.url, offline=True).name == next(iter(served.files))
    pull_expecting(served.url, served.tensors, offline=True)
    origin.add_all("ckpt", KINDS[kind](V2))
    pull_expecting(served.url, V2)


def test_a_bundle_carries_a_lock_across(hub, move):
    commit = hub.publish("org/name", repository(V1))
    assert run(["lock", MODEL]) == 0
    hub.publish("org/name", repository(V2))
    assert run(["bundle", "b.tar", "--lock", LOCK]) == run(["bundle", "new.tar", MODEL]) == 0
    move()
    hub.reset_logs()
    assert run(["import", "new.tar", "--lock", LOCK]) == 6
    assert run(["import", "b.tar", "--lock", LOCK]) == 0
    assert (fetchd.get_sync(MODEL, offline=True) / "config.json").exists()
    pull_expecting(MODEL, V1, lock=LOCK)
    assert fetchd.load_checkpoint_sync(f"{MODEL}@{commit}").keys() == V1.keys()
    assert not hub.site.log
    pull_expecting(MODEL, V2)


def test_an_import_under_a_lock_pins_that_version(hub, move):
    hub.publish("org/name", repository(V1))
    assert run(["lock", MODEL]) == run(["bundle", "b.tar", "--lock", LOCK]) == 0
    cache = move()
    assert run(["import", "b.tar", "--lock", LOCK, "--pin"]) == 0
    (imported,) = cache.entries()
    hub.publish("org/name", repository(V2))
    assert run(["get", MODEL]) == 0
    assert cache.is_pinned(imported)


@pytest.mark.parametrize("glob", ["*.safetensors*", "*.index.json"])
@pytest.mark.parametrize("verb", [["sync"], ["get", MODEL]])
def test_a_lock_may_leave_weights_out(hub, cache_dir, glob, verb):
    hub.publish("org/name", files := repository(V1))
    assert run(["lock", MODEL, "--without", glob]) == run([*verb, "--lock", LOCK]) == 0
    folder = fetchd.get_sync(MODEL, lock=LOCK, offline=True)
    expected = files.keys() - {"README.md", *fnmatch.filter(files, glob)}
    assert {path.name for path in folder.iterdir()} == expected


def test_two_files_whose_urls_differ_in_a_query_alone_are_not_locked(origin, tmp_path):
    url = origin.add("m.bin", b"1")
    origin.hook("m.bin", lambda request: Reply(200, {}, request.query.encode()))
    assert run(["lock", f"{url}?id=1", f"{url}?id=2"]) == 2
    assert not (tmp_path / LOCK).exists()


@pytest.mark.usefixtures("daemon")
def test_a_link_is_to_the_locked_version(hub, capsys):
    hub.publish("org/name", {"model.safetensors": safetensors_bytes(V1)})
    assert run(["lock", MODEL]) == 0
    hub.publish("org/name", {"model.safetensors": safetensors_bytes(V2)})
    assert run(["url", "--original", MODEL, "--lock", LOCK]) == 0
    with urllib.request.urlopen(capsys.readouterr().out.strip() + "model.safetensors") as response:
        assert response.read() == safetensors_bytes(V1)
    assert run(["url", f"{MODEL}@v2", "--lock", LOCK]) == 2


@pytest.mark.usefixtures("daemon")
@pytest.mark.parametrize("is_in_reach", [True, False])
def test_a_daemon_that_has_the_files_from_a_later_commit_gives_the_locked_one(
    hub, monkeypatch, is_in_reach
):
    if not is_in_reach:
        monkeypatch.setattr("fetchd.remote.client.read_entry", lambda _: None)
    commit = hub.publish("org/name", repository(V1))
    assert run(["lock", MODEL]) == 0
    hub.publish("org/name", repository(V1) | {"README.md": b"# Newer"})
    assert run(["get", MODEL]) == run(["bundle", "b.tar", "--lock", LOCK]) == 0
    assert run(["import", "b.tar", "--lock", LOCK]) == 0
    assert fetchd.pull_sync(MODEL, lock=LOCK).commit == commit


def _escaping(members):
    index = json.loads(members["fetchd-bundle.json"])
    files = index["sources"][1]["manifest"]["files"]
    files["../../outside"] = files.popitem()[1]
    members["fetchd-bundle.json"] = data = json.dumps(index).encode()
    members["SHA256SUMS"] = f"{hashlib.sha256(data).hexdigest()}  fetchd-bundle.json\n".encode()


@pytest.mark.parametrize(
    ("change", "exit_code"),
    [
        (lambda members: None, 0),
        (lambda members: members.update({[*members][-1]: b"2"}), 6),
        (lambda members: members.popitem(), 6),
        (lambda members: members.update({"fetchd-bundle.json": b"{}"}), 6),
        (lambda members: members.update({[*members][-1]: None}), 7),
        (lambda members: members.update({"../outside": b"1"}), 7),
        (_escaping, 7),
    ],
    ids=["repacked", "byte", "missing", "index", "link", "unlisted", "path"],
)
def test_a_bad_bundle_adds_nothing(origin, move, change, exit_code):
    assert run(["bundle", "b.tar", *(origin.add(f"{name}.txt", b"1") for name in "ab")]) == 0
    with tarfile.open("b.tar") as tar:
        members = {each.name: tar.extractfile(each).read() for each in tar}
    change(members)
    with tarfile.open("b.tar", "w") as tar:
        for name, data in members.items():
            member = tarfile.TarInfo(f"./{name}")
            member.size = len(data or b"")
            member.type = tarfile.SYMTYPE if data is None else tarfile.REGTYPE
            tar.addfile(member, io.BytesIO(data or b""))
    cache = move()
    assert run(["import", "b.tar"]) == exit_code
    assert len(cache.entries()) == (0 if exit_code else 2)
