"""The library's values at a prompt and in a notebook."""

import pprint

import numpy as np
import pytest
import rich.pretty

import fetchd
from fetchd.model.graph import Graph, Node, Port
from tests.support.gguf_files import gguf_bytes
from tests.support.kernel import running_kernel

HOSTILE = "<script>\x1b[2J" + "x" * 5000


@pytest.fixture
def path(tmp_path, cache_dir):
    names = [HOSTILE, *(f"layers.{number}.weight" for number in range(999))]
    tensors = {name: np.ones((4, 5), "f4") for name in names}
    return fetchd.save_checkpoint_sync(tensors, tmp_path / "m.npz")


@pytest.mark.parametrize("show", [repr, str, pprint.pformat, rich.pretty.pretty_repr])
def test_every_value_is_short(path, show):
    graph = Graph({str(n): Node(str(n), "Add") for n in range(1000)}, [Port(HOSTILE)], [])
    values = {
        "1,000 tensors, 20.0K parameters, 80.0 kB": fetchd.load_checkpoint_sync(path),
        "m.npz": fetchd.pull_sync(path),
        "npz, 1,000 tensors": fetchd.describe_sync(path),
        "no differences": fetchd.diff_sync(path, path),
        "1,000 nodes": graph,
        "missing=[]": fetchd.load_into_sync(
            {"layers.0.weight": np.zeros((4, 5))}, path, strict=False
        ),
    }
    for words, value in values.items():
        text = show(value)
        assert words in text
        assert len(text) < 1500
        assert len(text.splitlines()) <= 8
        assert "\x1b" not in text


def test_a_checkpoint_tells_what_it_holds_now(path):
    checkpoint = fetchd.load_checkpoint_sync(path, dtype="float16", include="layers.7.*")
    checkpoint["step"] = 5
    assert repr(checkpoint).splitlines() == [
        f"<Checkpoint {path}: 2 tensors, 20 parameters, 40 B",
        "  layers.7.weight  float16  (4, 5)",
        "  step             int      (0,)>",
    ]
    assert repr(fetchd.Checkpoint()) == "<Checkpoint: 0 tensors, 0 parameters, 0 B>"


def test_quantized_blocks_count_as_their_values(origin, cache_dir):
    url = origin.add("m.gguf", gguf_bytes([], [(b"w", (256, 64), 2, 0)], bytes(64 * 144)))
    assert "16.4K parameters, 9.2 kB\n  w  q4_0  (64, 256)" in repr(
        fetchd.load_checkpoint_sync(url)
    )


def test_a_notebook_gets_a_bounded_table_of_text(path):
    with running_kernel() as kernel:
        call = f"import fetchd\nfetchd.load_checkpoint_sync({str(path)!r}, progress=False)"
        (result,) = kernel.run(call)
        (described,) = kernel.run(call.replace("load_checkpoint", "describe"))
    assert described["data"]["text/html"].count("<tr>") == 202
    text, html = result["data"]["text/plain"], result["data"]["text/html"]
    assert text.endswith("... and 994 more>")
    assert html.count("<tr>") == 202
    assert "... and 800 more" in html
    assert "&lt;script&gt;" in html
    assert "<script" not in html
