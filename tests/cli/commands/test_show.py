"""`fetchd show` and `fetchd export`."""

import contextlib
import hashlib
import json
import os
import pty
import re

import numpy as np
import pytest
from safetensors.numpy import load_file

from fetchd.cli.commands.show import graph_lines
from fetchd.model.graph import Edge, Graph, Node, Port
from fetchd.model.tensors import TensorInfo
from tests.support import tfjs_models as tfjs
from tests.support.checkpoints import assert_same_tensors, random_tensors, safetensors_bytes
from tests.support.hub import start_hub


def test_show_lists_tensors_from_the_header(ok, origin):
    tensors = random_tensors({"weight": (1000, 1000), "b": (3,)})
    url = origin.add("m.safetensors", safetensors_bytes(tensors, {"trained": "yes"}))
    assert ok("show", url).splitlines() == [
        url,
        "safetensors, 2 tensors, 4.0 MB",
        "parameters: 1,000,003 (1.0M)",
        "dtypes: float32 4.0 MB",
        "files: m.safetensors (4.0 MB)",
        "trained: yes",
        "",
        "NAME    DTYPE    SHAPE           SIZE",
        "weight  float32  [1000, 1000]  4.0 MB",
        "b       float32  [3]             12 B",
    ]
    assert origin.bytes_sent() < 100_000
    assert ok("show", url, "-q", "--exclude", "w*") == "b"
    assert json.loads(ok("show", url, "--json"))["tensors"]["weight"]["shape"] == [1000, 1000]


def test_show_gives_the_commit_and_the_files_cached_or_not(ok, make_origin, monkeypatch):
    data = safetensors_bytes({"a": np.ones(3, "f2"), "b": np.ones((2, 2), "i8")})
    files = {"model.safetensors": data, "config.json": b"{}"}
    commit = start_hub(make_origin, monkeypatch).publish("org/m", files)
    cold = json.loads(ok("show", "hf://org/m", "--json"))
    ok("pull", "hf://org/m")
    for report in cold, json.loads(ok("show", "hf://org/m", "--json", "--offline")):
        assert (report["commit"], report["parameter_count"]) == (commit, 7)
        assert {name: each["size"] for name, each in report["dtypes"].items()} == {
            "int64": 32,
            "float16": 6,
        }
        assert report["files"].keys() == files.keys()
        assert report["files"]["model.safetensors"]["sha256"] == hashlib.sha256(data).hexdigest()


def test_stats_are_valid_json(ok, origin):
    tensors = {"w": np.float32([1, 3, np.nan, np.inf]), "lost": np.float32([np.nan])}
    url = origin.add("m.safetensors", safetensors_bytes(tensors))
    report = json.loads(ok("show", url, "--stats", "--json"), parse_constant=pytest.fail)
    figures = {"nan": 1, "inf": 1, "min": 1, "max": 3, "mean": 2, "std": 1}
    assert report["tensors"]["w"] == {"dtype": "float32", "shape": [4], "size": 16} | figures
    assert report["tensors"]["lost"]["mean"] is None


def test_a_terminal_gets_a_tree_and_histograms(ok, start_cli, tmp_path):
    tensors = {f"layers.{number}.w": np.float32([number, 0, 0]) for number in range(50)}
    (path := tmp_path / "m.safetensors").write_bytes(safetensors_bytes(tensors))

    def on_terminal(*flags):
        screen, terminal = pty.openpty()
        start_cli("show", path, *flags, stdout=terminal, env={"PYTHONIOENCODING": "utf-8"})
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as file:
            while chunk := file.read(4096):
                shown += chunk
        return shown.decode()

    assert "layers.{0..49}.w" in on_terminal()
    assert re.search(r"layers.3.w .* 0 +3 +1 +1.414  █ {8}▄", on_terminal("--stats"))
    assert "layers.49.w" in ok("show", path)
    every = np.concatenate(list(tensors.values()))
    folded = ok("show", path, "--tree", "--stats").split()
    assert folded[-3:] == ["49", f"{every.mean():.4g}", f"{every.std():.4g}"]


def test_the_attributes_of_keras_2s_layers_take_one_line(ok, corpus):
    heading = ok("show", corpus.with_name("corpus-2") / "h5-keras2-xception").partition("\n\n")[0]
    assert "keras_version: 2.0.5" in heading
    assert "weight_names" not in heading


@pytest.mark.parametrize("flags", [[], ["-q"], ["--json"], ["--tree", "--stats"]])
def test_control_characters_in_names_are_escaped(ok, origin, flags):
    name = "[bold]a\x1b]0;b\x07\x9b\x7f\u202e\r"
    url = origin.add("m.safetensors", safetensors_bytes({name: np.zeros(1)}, {name: name}))
    shown = ok("show", url, *flags)
    assert "[bold]a\\" in shown
    assert shown.replace("\n", "").isprintable()
    if flags == ["--json"]:
        assert list(json.loads(shown)["tensors"]) == [name]


def test_a_graph_reads_like_a_program():
    inputs = [Edge("image"), Edge("split", 1), Edge("ready", control=True)]
    conv = Node(
        "conv", "Conv2D", inputs, {"strides": [1, 1], "pad": "same"}, {"kernel": "k"}, "relu"
    )
    graph = Graph({"conv": conv}, [Port("image", (-1, 28))], [Port("conv")])
    assert list(graph_lines(graph, {"k": TensorInfo("k", "float32", (3, 3), 36)})) == [
        "input   image  [?, 28]",
        "output  conv",
        "",
        "1 node:",
        "conv = Conv2D(image, split:1, ^ready) -> relu",
        "    kernel: k  float32 [3, 3]",
        "    strides=[1,1]  pad=same",
    ]


def test_show_graph(run_cli, ok, origin, url):
    nodes = [{"name": "x", "op": "Placeholder"}, {"name": "y", "op": "Relu", "input": ["x"]}]
    model = {"format": "graph-model", "modelTopology": {"node": nodes}, "weightsManifest": []}
    model_url = origin.add("model.json", json.dumps(model))
    assert "y = Relu(x)" in ok("show", model_url, "--graph")
    assert (
        json.loads(ok("show", model_url, "--graph", "--json"))["graph"]["nodes"]["y"]["op"]
        == "Relu"
    )
    assert "holds no graph" in run_cli("show", url, "--graph").stderr


def test_show_graph_tells_subgraphs_results_and_aliases(ok, origin):
    files = tfjs.model_files([tfjs.floats("count")], **tfjs.graph_def())
    lines = ok("show", origin.add_all("model", tfjs.encoded(files)), "--graph").splitlines()
    assert "output  loop:1  [?, 3]  as result:0" in lines
    assert "    top = TopKV2(arg, f/one:output)" in lines[lines.index("subgraph f:") :]
    assert "subgraph modelInitializer:" in lines
    assert not [line for line in lines if "value=" in line]  # A constant's weight says as much.


def test_show_graph_says_why_a_topology_gave_none(run_cli, origin):
    model = {"modelTopology": {"node": [{"name": "y", "op": "Relu", "input": ["gone"]}]}}
    done = run_cli("show", origin.add("model.json", json.dumps(model)), "--graph")
    assert done.returncode == 7
    assert "'gone'" in done.stderr


def test_export_casts_selects_and_prints_the_path(ok, url, tensors, tmp_path):
    out = tmp_path / "half.safetensors"
    assert ok("export", url, out, "--dtype", "float16", "--include", "dense/bias") == str(out)
    assert_same_tensors(load_file(out), {"dense/bias": tensors["dense/bias"].astype("float16")})


def test_export_to_a_folder_adds_the_side_files(ok, origin, url, tensors, tmp_path):
    origin.add("ckpt/vocab.json", b"{}")
    ok("export", url, f"{tmp_path}/out/", "--with", "vocab.json")
    assert_same_tensors(load_file(tmp_path / "out/model.safetensors"), tensors)
    assert (tmp_path / "out/vocab.json").read_bytes() == b"{}"
