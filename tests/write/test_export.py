"""`export` and `save_checkpoint` write exact files, whole or not at all, in bounded memory."""

import errno
import json
import os
import signal
import stat
import subprocess
import sys
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import fetchd
from tests.support.ann1 import read_ann1
from tests.support.caching import failing_with, only, pull_expecting, serve, version
from tests.support.checkpoints import (
    assert_same_tensors,
    read_npz,
    safetensors_bytes,
    sharded_safetensors_files,
    write_files,
)

pytestmark = pytest.mark.usefixtures("cache_dir")

V1 = version(1)
MIXED = {"weight": V1["a"], "wide": V1["b"].astype("f8"), "ids": np.arange(5)}
READERS = {"npz": read_npz, "ann1": read_ann1, "safetensors": safetensors.numpy.load_file}


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.mark.parametrize("second", READERS)
@pytest.mark.parametrize("first", READERS)
def test_every_format_is_saved_and_converts_to_every_other(out, first, second):
    saved = fetchd.save_checkpoint_sync(V1, out / f"saved.{first}")
    assert_same_tensors(READERS[first](saved), V1)
    exported = fetchd.export_sync(saved, out / f"new/exported.{second.upper()}", exclude="b")
    assert_same_tensors(READERS[second](exported), only(V1, "a", "c"))


@pytest.mark.parametrize("dtype", ["float16", " FP16", np.float16, np.dtype("f2")])
def test_a_dtype_casts_the_floats_and_nothing_else(origin, out, dtype):
    halves = MIXED | {name: MIXED[name].astype("f2") for name in ("weight", "wide")}
    url = origin.add("model.safetensors", safetensors_bytes(MIXED))
    assert_same_tensors(read_npz(fetchd.export_sync(url, out / "a.npz", dtype=dtype)), halves)
    saved = fetchd.save_checkpoint_sync(MIXED, out / "b.npz", dtype=dtype)
    assert_same_tensors(read_npz(saved), halves)
    pull_expecting(url, MIXED)


@pytest.mark.parametrize("dtype", [float, ml_dtypes.bfloat16, "half"])
def test_saving_and_loading_understand_a_dtype_alike(out, dtype):
    plain = fetchd.save_checkpoint_sync(V1, out / "plain.npz")
    cast = fetchd.save_checkpoint_sync(V1, out / "cast.npz", dtype=dtype)
    assert_same_tensors(
        fetchd.load_checkpoint_sync(cast), fetchd.load_checkpoint_sync(plain, dtype=dtype)
    )


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("model.pt", {}),
        ("model.npz", {"format": "ann1"}),
        ("model.npz", {"dtype": "int8"}),
        ("model.npz", {"dtype": 16}),
        ("pipe.npz", {}),
    ],
)
def test_a_bad_destination_is_refused_before_anything_is_fetched(origin, out, name, keywords):
    os.mkfifo(out / "pipe.npz")
    with pytest.raises(fetchd.UsageError):
        fetchd.export_sync(serve(origin, V1), out / name, **keywords)
    assert not origin.log


@pytest.mark.parametrize("name", ["", "-"])
def test_no_name_is_not_taken_for_one(out, monkeypatch, name):
    monkeypatch.chdir(out)
    with pytest.raises(fetchd.UsageError, match="Name a file"):
        fetchd.save_checkpoint_sync(V1, name, format="npz")


def test_a_folder_gets_the_weights_and_the_side_files(origin, out):
    origin.add_all("ckpt", {"config.json": "{}", "pooling/config.json": "[]"})
    files = ["config.json", "pooling/config.json"]
    path = fetchd.export_sync(serve(origin, V1), f"{out}/model/", files=files)
    assert_same_tensors(safetensors.numpy.load_file(path), V1)
    found = {str(each.relative_to(path.parent)) for each in out.rglob("*") if each.is_file()}
    assert found == {"model.safetensors", *files}
    assert (path.parent / files[1]).read_text() == "[]"


@pytest.mark.parametrize(
    ("entry", "written"),
    [
        ("adapter_model.safetensors", "adapter_model.safetensors"),
        ("diffusion_pytorch_model.fp16.safetensors", "diffusion_pytorch_model.safetensors"),
        ("step-900.safetensors", "model.safetensors"),
    ],
)
def test_a_folder_gets_the_name_that_its_library_looks_for(origin, out, entry, written):
    fetchd.export_sync(origin.add(entry, safetensors_bytes(V1)), out)
    assert os.listdir(out) == [written]


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_a_folder_that_is_cast_says_so_in_its_config(origin, out, key):
    origin.add("ckpt/config.json", json.dumps({key: "float32", "size": 3}))
    fetchd.export_sync(serve(origin, V1), out, files="config.json", dtype="bf16")
    assert json.loads((out / "config.json").read_text()) == {key: "bfloat16", "size": 3}


def test_a_side_file_with_the_name_of_the_weights_is_refused(origin, out):
    origin.add("ckpt/model.safetensors", b"another file")
    with pytest.raises(fetchd.UsageError, match="side file"):
        fetchd.export_sync(serve(origin, V1), out, files="model.safetensors")
    assert os.listdir(out) == []


def test_a_folder_whose_index_would_lead_to_older_weights_is_refused(origin, out):
    older = write_files(out, sharded_safetensors_files(version(2)))
    with pytest.raises(fetchd.UsageError, match=r"model\.safetensors\.index\.json"):
        fetchd.export_sync(serve(origin, V1), older)
    assert not (out / "model.safetensors").exists()
    fetchd.export_sync(older, out / "model.safetensors")  # Merging shards, under a name of choice.


def test_exporting_onto_the_source_itself_is_safe_and_keeps_its_mode(out):
    source = fetchd.save_checkpoint_sync(V1, out / "model.safetensors")
    source.chmod(0o600)
    fetchd.export_sync(source, source, dtype="float16")
    pull_expecting(source, {name: array.astype("f2") for name, array in V1.items()})
    assert stat.S_IMODE(source.stat().st_mode) == 0o600


def test_nothing_is_written_over_a_cached_file(origin, tmp_path):
    url = serve(origin, V1)
    edited = fetchd.load_checkpoint_sync(url, cache_dir=tmp_path / "another")
    edited["a"] += 1
    (tmp_path / "link").symlink_to(edited.path.parent)
    for target in (edited.path, tmp_path / "link/model.npz", edited.path.parent):
        with pytest.raises(fetchd.UsageError, match="inside a cache"):
            fetchd.save_checkpoint_sync(edited, target)
    (tmp_path / "link.npz").symlink_to(edited.path)
    fetchd.save_checkpoint_sync(edited, tmp_path / "link.npz")
    pull_expecting(url, V1, cache_dir=tmp_path / "another")


@pytest.mark.parametrize("call", ["pwrite", "fsync", "replace"])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(out, monkeypatch, call):
    (out / "model.npz").write_text("old")
    monkeypatch.setattr(os, call, failing_with(errno.ENOSPC))
    with pytest.raises(fetchd.StorageError, match=r"model\.npz"):
        fetchd.save_checkpoint_sync(V1, out / "model.npz")
    assert {path.name: path.read_text() for path in out.iterdir()} == {"model.npz": "old"}


def test_what_a_format_cannot_hold_is_refused_by_name(out):
    with pytest.raises(fetchd.FormatError) as refusal:
        fetchd.save_checkpoint_sync(MIXED, out / "model.ann1", dtype="float32")
    assert refusal.value.variable == "ids"
    assert not list(out.iterdir())


def test_metadata_is_saved_or_refused_but_never_dropped(out):
    saved = fetchd.save_checkpoint_sync(V1, out / "a.npz", metadata={"step": [7]})
    assert fetchd.describe_sync(saved).metadata == {"step": [7]}
    saved = fetchd.save_checkpoint_sync(V1, out / "a.safetensors", metadata={"step": "7"})
    with safetensors.safe_open(saved, "numpy") as file:
        assert file.metadata() == {"step": "7"}
    for name, step in [("b.safetensors", 7), ("b.ann1", "7")]:
        with pytest.raises(fetchd.FormatError, match="'step'"):
            fetchd.save_checkpoint_sync(V1, out / name, metadata={"step": step})


def test_memory_does_not_grow_with_the_file(out):
    large = {"w": np.broadcast_to(np.float32(1), (96, 2**18))}
    tracemalloc.start()
    try:
        saved = fetchd.save_checkpoint_sync(large, out / "a.safetensors")
        exported = fetchd.export_sync(saved, out / "b.npz", dtype="float16")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < large["w"].nbytes / 2
    assert (read_npz(exported)["w"] == 1).all()


@pytest.mark.parametrize(
    "url",
    [
        "s3://bucket/v7/",
        " GS://bucket/m.npz",
        "https://user:secret@host/m.npz",
        "simplecache::s3://bucket/m.npz",
        "file://host/m.npz",
        Path("s3://bucket/m.npz"),
        Path("/work") / "s3://bucket/m.npz",
    ],
    ids=str,
)
def test_a_url_is_no_destination(origin, out, monkeypatch, url):
    monkeypatch.chdir(out)
    url = Path(str(url).replace("/work", str(out))) if isinstance(url, Path) else url
    with pytest.raises(fetchd.UsageError, match="not a URL") as refusal:
        fetchd.export_sync(serve(origin, V1), url)
    with pytest.raises(fetchd.UsageError, match="not a URL"):
        fetchd.save_checkpoint_sync(V1, url)
    assert "secret" not in str(refusal.value)
    assert (origin.log, os.listdir(out)) == ([], [])


def test_file_urls_and_names_with_colons_are_paths(out, monkeypatch):
    monkeypatch.chdir(out)
    for given, written in [
        ((out / "a b.npz").as_uri(), "a b.npz"),
        (Path((out / "b.npz").as_uri()), "b.npz"),
        (f"file://localhost{out}/c/", "c/model.safetensors"),
        ("run:7/12:30.npz", "run:7/12:30.npz"),
        ("./s3:/m.npz", "s3:/m.npz"),
    ]:
        assert fetchd.save_checkpoint_sync(V1, given) == out / written
        assert (out / written).is_file()


def test_the_command_refuses_overflow_and_urls_with_their_exit_codes(out):
    source = fetchd.save_checkpoint_sync({"w": np.float32([1e6])}, out / "source.npz")

    def export(*arguments):
        command = [sys.executable, "-m", "fetchd", "export", source, *arguments]
        return subprocess.run(command, cwd=out, capture_output=True, check=False).returncode

    assert export("s3://bucket/v7/") == 2
    assert export("new/half.npz", "--dtype", "float16") == 7
    assert os.listdir(out) == ["source.npz"]
    assert export("half.npz", "--dtype", "float16", "--overflow", "saturate") == 0
    assert read_npz(out / "half.npz")["w"] == 65504


KILLED_SAVE = """
import os, signal, sys, fetchd
path, call, has_unnamed_files = sys.argv[1:]
if has_unnamed_files == "False":
    vars(os).pop("O_TMPFILE", None)
setattr(os, call, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
fetchd.save_checkpoint_sync({"w": [1.0]}, path)
"""


def save_and_be_killed(path, call, has_unnamed_files=True):
    command = [sys.executable, "-c", KILLED_SAVE, path, call, str(has_unnamed_files)]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has unnamed files")
@pytest.mark.parametrize(("name", "call"), [("m.npz", "fsync"), ("new/folder/", "pwrite")])
def test_a_killed_save_leaves_nothing(out, name, call):
    save_and_be_killed(f"{out}/{name}", call)
    assert os.listdir(out) == []


@pytest.mark.parametrize(("call", "has_unnamed_files"), [("replace", True), ("pwrite", False)])
def test_what_a_kill_must_leave_goes_with_the_next_save(out, call, has_unnamed_files):
    (out / "m.npz").write_text("old")
    save_and_be_killed(out / "m.npz", call, has_unnamed_files)
    assert (out / "m.npz").read_text() == "old"
    (left,) = (path.name for path in out.glob(".*"))
    _, _, machine, pid, _ = left.split(".")
    alive = left.replace(f".{pid}.", f".{os.getpid()}.")
    kept = {alive, left.replace(machine, "0" * 8), f"{left}.mine", ".0123456789abcdef.tmp"}
    for name in kept:
        (out / name).touch()
    fetchd.save_checkpoint_sync(V1, out / "other.npz")
    assert set(os.listdir(out)) == {"m.npz", "other.npz", *kept}


@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_a_folder_never_holds_weights_beside_the_other_versions_files(
    tmp_path, out, monkeypatch, has_unnamed_files
):
    """Each step in turn fails. What is there before a step is what a kill would leave."""
    if not has_unnamed_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    names, sets = ["config.json", "pooling/config.json"], []

    def contents():
        files = (path for path in out.rglob("*") if path.is_file())
        return {str(path.relative_to(out)): path.read_bytes() for path in files}

    for number in (2, 1):
        files = dict.fromkeys(names, f"[{number}]".encode())
        files["model.safetensors"] = safetensors_bytes(version(number))
        folder = write_files(tmp_path / str(number), files)
        sets.append(fetchd.pull_sync(folder, files=names).id)
    newer, older = sets
    fetchd.export_sync(newer, out)
    new = contents()
    fetchd.export_sync(older, out)
    old, steps, seen = contents(), [], []

    def watched(call):
        def step(*arguments, **keywords):
            seen.append({name: data for name, data in contents().items() if name in old})
            steps.append(call)
            if len(steps) == failing_step:
                raise OSError(errno.ENOSPC, "No space")
            return call(*arguments, **keywords)

        return step

    for call in ("link", "rename", "replace"):
        monkeypatch.setattr(os, call, watched(getattr(os, call)))
    for failing_step in range(1, 7):  # noqa: B007
        steps.clear()
        with pytest.raises(fetchd.StorageError):
            fetchd.export_sync(newer, out)
        assert contents() == old
    fetchd.export_sync(newer, out)
    assert contents() == new
    assert all(state in (old, new) or "model.safetensors" not in state for state in seen)


def test_an_export_says_what_it_leaves_out_and_what_it_leaves_in_place(out, caplog):
    source = fetchd.save_checkpoint_sync(V1, out / "a.npz", metadata={"step": 7, "by": "me"})
    fetchd.export_sync(source, out / "b.npz")
    assert not caplog.messages
    (out / "config.json").write_text("{}")
    fetchd.export_sync(source, out)
    lost, kept = caplog.messages
    assert "lacks the metadata 'step', which" in lost
    assert "config.json was there before" in kept
    fetchd.export_sync(source, out, format="npz")
    assert "model.safetensors was there before" in caplog.messages[-1]


@pytest.mark.parametrize("name", ["model", "Llama-3.2-1B"])
def test_a_name_without_a_suffix_is_a_folder_and_is_returned(origin, out, name, run_cli):
    url = serve(origin, V1)
    assert fetchd.export_sync(url, out / name) == out / name
    assert run_cli("export", url, out / name).stdout == f"{out / name}\n"
    assert fetchd.export_sync(url, f"{out}/{name}/") == out / name / "model.safetensors"
    assert os.listdir(out / name) == ["model.safetensors"]
    assert fetchd.export_sync(url, out / "plain", format="npz").is_file()


def test_side_files_that_the_user_wrote_or_edited_are_kept(tmp_path, out, caplog):
    def export(text):
        files = dict.fromkeys(["config.json", "vocab.json", "tokenizer.json"], text)
        source = write_files(tmp_path / "in", files | {"model.safetensors": safetensors_bytes(V1)})
        fetchd.export_sync(source, out)
        assert {(out / name).read_bytes() for name in files} == {text}
        return {path.stem: path.read_bytes() for path in out.glob("*.backup-*")}

    write_files(out, {"config.json": b"mine"})
    assert export(b"[1]") == {"config.json": b"mine"}
    (out / "vocab.json").write_bytes(b"edited")
    assert export(b"[22]") == {"config.json": b"mine", "vocab.json": b"edited"}
    assert ["Your file is kept as" in message for message in caplog.messages] == [True, True]


def test_an_id_says_that_it_brings_no_config(tmp_path, out, caplog):
    files = {"config.json": b"{}", "model.safetensors": safetensors_bytes(V1)}
    fetchd.export_sync(fetchd.pull_sync(write_files(tmp_path / "in", files)).id, out)
    assert "Name the source to get them" in caplog.text
