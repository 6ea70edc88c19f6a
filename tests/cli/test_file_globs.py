"""`get --only`, `--with` and `--without`, beside the cache, ids, locks and bundles."""

import json
import re
import shlex
from pathlib import Path

import pytest

import fetchd
from fetchd.cli.main import run
from tests.support.bucket import MockBucket
from tests.support.caching import version
from tests.support.checkpoints import safetensors_bytes
from tests.support.hub import start_hub

URL = "hf://org/name"
USUAL = {"model.safetensors", "config.json", "tokenizer.json"}
FILES = dict.fromkeys([*USUAL, "notes/a.md", "notes/b.md", "x.h5"], b"{}")
FILES["model.safetensors"] = safetensors_bytes(version(1, elements=10_000))


@pytest.fixture(autouse=True)
def hub(make_origin, monkeypatch, tmp_path, quick_retries):
    monkeypatch.chdir(tmp_path)
    hub = start_hub(make_origin, monkeypatch)
    hub.publish("org/name", FILES)
    return hub


@pytest.fixture
def say(capsys):
    def say(typed, exit_code=0):
        outcome, printed = run(shlex.split(typed)), capsys.readouterr()
        assert outcome == exit_code, printed.err
        return (printed.err if exit_code else printed.out).strip()

    return say


@pytest.fixture
def got(say):
    def got(typed):
        folder = Path(say(f"get {typed}"))
        return {str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file()}

    return got


@pytest.fixture(params=["from the origin", "from the cache"])
def part(request, say):
    """The id of an entry that has no weights."""
    if request.param == "from the cache":
        say(f"get {URL}")
    return Path(say(f"get {URL} --only '*.json'")).parent.name


def test_a_part_that_is_bundled_by_its_id_does_not_pass_for_the_whole(part, say, got):
    say(f"bundle part.tar {part}")
    say("import part.tar --cache-dir far")
    assert got(f"{URL} --only '*.json' --offline --cache-dir far") == USUAL - {"model.safetensors"}
    assert "Only a part" in say(f"get {URL} --offline --cache-dir far", exit_code=9)
    assert got(f"{URL} --cache-dir far") == USUAL


def test_a_part_of_a_part_does_not_pass_for_a_part_of_the_whole(part, say, got):
    assert got(f"{part} --without tokenizer.json") == {"config.json"}
    say(f"bundle part.tar {part} --without tokenizer.json")
    say("import part.tar --cache-dir far")
    for cache in ("", "--cache-dir far"):
        assert got(f"{URL} --without tokenizer.json {cache}") == USUAL - {"tokenizer.json"}


def test_a_part_is_repaired_without_the_weights(part, say, hub):
    config = Path(say(f"get {part}"), "config.json")
    config.chmod(0o644)
    config.write_bytes(b"[]")
    hub.cdn.reset_log()
    say(f"verify --repair {part}")
    assert config.read_bytes() == b"{}"
    assert hub.cdn.bytes_sent() == 0


@pytest.mark.parametrize(
    ("globs", "exit_code", "reason"),
    [
        ("--only '*.nope'", 3, "matches '*.nope'"),
        ("--only '*.nope' --only '*.nada'", 2, "--only leaves out all"),
        ("--without '*'", 2, "--without leaves out all"),
        ("--only '*.md' --lock fetchd.lock", 2, "--only leaves out all"),
    ],
)
def test_globs_that_leave_nothing_of_a_cached_copy(say, globs, exit_code, reason):
    say(f"lock {URL}")
    say(f"get {URL}")
    assert reason in say(f"get {URL} {globs}", exit_code)


def test_a_last_slash_means_a_folders_files(got):
    notes = {"notes/a.md", "notes/b.md"}
    assert got(f"{URL} --only ./notes/") == notes
    assert got(f"{URL} --with notes/") == USUAL | notes
    assert got(f"{URL} --with '*' --without notes/") == FILES.keys() - notes


def test_ls_tells_the_globs(say):
    for globs in ("", "--only '*.json' --only x.h5", "--with '*' --without '*.md'"):
        say(f"get {URL} {globs}")
    notes = sorted(re.findall("original(.*), shares", say("ls")))
    assert notes == ["", ", only *.json x.h5", ", with *, without *.md"]
    assert {"only": [], "with": ["*"], "without": ["*.md"]} in [
        each["file_globs"] for each in json.loads(say("ls --json"))
    ]


@pytest.mark.parametrize("path", ["fetchd.lock", "'my models.lock'"])
def test_a_lock_that_lacks_something_gives_the_command_that_adds_it(say, got, path):
    def follow(typed):
        say(re.search("`fetchd (.*?)`", say(f"get {typed}", exit_code=2))[1])
        return got(typed)

    say(f"lock {URL}/config.json --lock {path}")
    assert follow(f"{URL} --with 'notes/*' --lock {path}") == USUAL | {"notes/a.md", "notes/b.md"}
    assert follow(f"{URL} --with x.h5 --lock {path}") == FILES.keys()


def test_a_shared_bucket_keeps_a_part_and_the_whole_apart(make_origin, monkeypatch, hub, got):
    monkeypatch.setenv("FETCHD_SHARED", "s3://bucket/fleet")
    MockBucket(make_origin(), monkeypatch)
    for machine in "ab":
        hub.cdn.reset_log()
        assert got(f"{URL} --only '*.safetensors' --cache-dir {machine}1") == {"model.safetensors"}
        assert got(f"{URL} --only '*.json' --cache-dir {machine}2") == USUAL - {"model.safetensors"}
        assert got(f"{URL} --cache-dir {machine}3") == USUAL
        assert bool(hub.cdn.bytes_sent()) == (machine == "a")


def test_the_library_takes_only_as_the_command_does(say):
    folder = fetchd.get_sync(URL, only="*.json", without="tokenizer.json")
    assert [path.name for path in folder.iterdir()] == ["config.json"]
    assert say(f"get {URL} --only '*.json' --without tokenizer.json --offline") == str(folder)
    assert {path.name for path in fetchd.get_sync(URL).iterdir()} == USUAL


def test_the_keyword_of_huggingface_hub_leads_to_only():
    with pytest.raises(TypeError, match="only="):
        fetchd.get_sync(URL, allow_patterns="*.json")


@pytest.mark.parametrize("verb", [f"get {URL}", f"lock {URL}", f"push {URL} out/"])
@pytest.mark.parametrize("glob", ["!*.json", "./!*.json"])
def test_a_glob_to_leave_out_never_passes_for_one_to_take(say, verb, glob):
    assert "cannot start with '!'" in say(f"{verb} --without '{glob}'", 2)


def test_ls_tells_a_few_of_many_globs(say):
    say(f"get {URL} --without a --without b --without c --without d --without e")
    assert "without a b c and 2 more" in say("ls")


def test_the_library_refuses_such_a_glob_too():
    with pytest.raises(fetchd.UsageError, match="cannot start with '!'"):
        fetchd.get_sync(URL, without="!*.json")
    with pytest.raises(fetchd.UsageError, match="cannot start with '!'"):
        fetchd.push_sync(URL, "out/", without="!*.json")


def test_a_name_that_starts_with_the_mark_is_taken_like_any_other(hub, got):
    hub.publish("org/name", FILES | {"!a.json": b"{}"})
    assert got(f"{URL} --only '*.json'") == {"!a.json", "config.json", "tokenizer.json"}
    assert got(f"{URL} --only '!*'") == {"!a.json"}
