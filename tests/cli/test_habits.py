"""A line typed as for `hf` is answered with a command, and that command is then run."""

import json
import re
import shlex
from pathlib import Path

import pytest

import fetchd
from fetchd.cli.main import run
from tests.support.caching import version
from tests.support.checkpoints import safetensors_bytes
from tests.support.hub import start_hub
from tests.support.origin_replies import Reply

WEIGHTS = safetensors_bytes(version(1))
FILES = {"model.safetensors": WEIGHTS, "config.json": b"{}", "a b/it's.txt": b"x", "x.h5": b"h"}
USUAL = {"model.safetensors", "config.json"}


@pytest.fixture(autouse=True)
def hub(make_origin, monkeypatch, tmp_path, quick_retries):
    monkeypatch.chdir(tmp_path)
    hub = start_hub(make_origin, monkeypatch)
    hub.publish("org/name", FILES)
    hub.publish("org/name", FILES | {"vocab.txt": b"v"}, ref="next/one")
    hub.publish("datasets/org/set", {"art/a.csv": b"1", "b.csv": b"2"})
    return hub


@pytest.fixture
def refusal(capsys):
    def refuse(typed, exit_code=None):
        assert run(shlex.split(typed)) in ([exit_code] if exit_code else [2, 3])
        return capsys.readouterr().err

    return refuse


@pytest.fixture
def follow(refusal, capsys):
    def follow(typed):
        program, *advised = shlex.split(re.search("Run `(.*?)`", refusal(typed))[1])
        assert (program, run(advised)) == ("fetchd", 0)
        return capsys.readouterr().out.strip()

    return follow


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        ("org/name", USUAL),
        ("get org/name", USUAL),
        ("get hf:/org/name", USUAL),
        ("get huggingface.co/org/name", USUAL),
        ("download org/name --force-download --max-workers 2 --no-truncate", USUAL),
        ("download org/name --revision next/one", USUAL | {"vocab.txt"}),
        ("""download org/name config.json "a b/it's.txt" """, {"config.json", "a b/it's.txt"}),
        ("download org/name 'a b/' --local-dir 'my dir'", {"a b/it's.txt"}),
        ("download org/name --include '*.json' '*.h5' '*.absent'", {"config.json", "x.h5"}),
        ("download org/name --include '*' --exclude '*.h5'", FILES.keys() - {"x.h5"}),
        ("download org/set --repo-type dataset", {"art/a.csv", "b.csv"}),
        ("download --type=dataset org/set art/", {"art/a.csv"}),
        ("pull hf://org/name --include '*.safetensors'", {"model.safetensors"}),
        ("pull hf://org/name --local-dir out", USUAL),
        ("get org/name --include 'v?cab.*' --revision=next/one --local-dir=o", {"vocab.txt"}),
    ],
)
def test_the_advised_command_gives_the_files(follow, typed, names):
    folder = Path(follow(typed))
    assert {str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file()} == names


def test_one_file_keeps_its_path_in_the_local_dir(follow):
    path = follow("""download org/name "a b/it's.txt" --local-dir out""")
    assert Path(path) == Path("out/a b/it's.txt").absolute()


def test_other_verbs_stay(follow):
    assert "name@next%2Fone/model" in follow("show org/name model.safetensors --revision next/one")
    assert follow("pull org/name --revision next/one --format ann1").endswith("model.ann1")
    assert follow("export org/name --local-dir out").endswith("out/model.safetensors")


@pytest.mark.parametrize("flag", ["--only", "--include"])
def test_a_lock_is_said_to_take_more_than_the_named_files(refusal, follow, flag):
    assert "usual files too" in refusal(f"lock org/name {flag} '*.h5'")
    assert "x.h5" in json.loads(follow(f"lock org/name {flag} '*.h5' --json"))["digests"]


def test_no_secret_is_repeated(refusal):
    said = refusal("download org/name --token hf_sesame -H 'Key: sesame' -HOther:sesame")
    assert "HF_TOKEN" in said
    said += refusal("--token hf_sesame download org/name")
    assert "sesame" not in said + refusal("pull 'https://u:sesame@host/x?sesame' --revision v1")


def test_advice_is_part_of_the_one_error(refusal):
    error = json.loads(refusal("pull org/name --json", exit_code=3))
    assert "`fetchd pull hf://org/name --json`" in error["message"]


@pytest.mark.parametrize(
    "typed", ["pull runs/model.npz", "pull ./org/name", "pull hf://org/name --include no.weight"]
)
def test_other_mistakes_get_no_advice(refusal, typed):
    assert "Run `" not in refusal(typed, exit_code=3)


def test_a_typo_in_a_folder_that_exists_is_not_sent_to_the_hub(refusal):
    Path("org").mkdir()
    assert "Run `" not in refusal("get org/name --json", exit_code=3)
    assert "Run `fetchd get hf://org/name@v1`" in refusal("get org/name --revision v1")
    for twice in ("org/name org/name", "hf://org/name org/name"):
        assert "diff hf://org/name@v1 hf://org/name`" in refusal(f"diff {twice} --revision v1")


def test_the_library_spells_a_bare_name():
    with pytest.raises(fetchd.NotFoundError, match="hf://org/name"):
        fetchd.load_checkpoint_sync("org/name")


@pytest.mark.parametrize("typed", ["pull {}", "get {}", "show {}", "get {}/config.json"])
def test_a_mistyped_revision_is_named_when_a_mirror_gives_no_reason(monkeypatch, refusal, typed):
    monkeypatch.setattr("tests.support.hub._error", lambda status, *_: Reply(status))
    assert "no revision 'mian'" in refusal(typed.format("hf://org/name@mian"), exit_code=3)


def test_a_part_of_a_name_is_completed_and_removes_nothing(follow, refusal):
    entry_id = Path(follow("get org/name")).parent.name
    assert f"Did you mean {entry_id}?" in refusal(f"rm {entry_id[:5]}", exit_code=9)
    assert "Did you mean hf://org/name?" in refusal("rm name", exit_code=9)
