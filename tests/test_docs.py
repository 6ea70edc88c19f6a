"""Runs the manual's examples, page by page, against loopback servers, and follows its links."""

import ast
import asyncio
import gzip
import inspect
import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fetchd
from fetchd.config import load_settings
from tests.support import pytorch_files
from tests.support import tfjs_models as tfjs
from tests.support.checkpoints import deeplearn_files, random_tensors, safetensors_bytes
from tests.support.daemon import TOKEN, DaemonProcess
from tests.support.gguf_files import gguf_bytes
from tests.support.hdf5_files import keras_bytes
from tests.support.hub import start_hub
from tests.support.onnx_files import field, model, tensor
from tests.support.tensorflow_files import bundle_of

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])

# An example that matches is passed over. Those that only need more than this test has, such as a
# bucket or transformers, have their like in tests/interop.
CANNOT_RUN = re.compile(
    r"""\bmake\ | pip\ install | git\ clone | \.venv/ | -m\ benchmarks  # The checkout's own tools.
      | \binstall\ - | systemctl | kubectl | /usr/local/  # They change the machine.
      | s3:// | gs:// | oci:// | ollama:// | \baws\b | transformers | torch\.distributed | cuda""",
    re.VERBOSE,
)
LEAVES_LOOPBACK = re.compile(r"https?://(?!127\.0\.0\.1:|huggingface\.co/)")  # The Hub is a mock.
EXAMPLE_ID, USUAL_DAEMON = "3f9a1c0be27d", "localhost:7878"
LAYERS = {"up.weight": (512, 2), "down.weight": (2, 512)}


def examples_in(page):
    blocks = re.findall(r"(?ms)^```(sh|python|toml)\n(.*?)^```", page.read_text())
    return [(kind, code) for kind, code in blocks if kind == "toml" or not CANNOT_RUN.search(code)]


def weights(*names):
    return safetensors_bytes(random_tensors(dict.fromkeys(names, (2, 2))))


def layers_model():
    layers = [
        tfjs.layer("InputLayer", "image", batch_input_shape=[None, 3]),
        tfjs.layer("Conv2D", "conv1", tfjs.keras_2_call(["image", 0, 0])),
        tfjs.layer("Concatenate", "concat", tfjs.keras_2_call(["conv1", 0, 0]), axis=1),
    ]
    topology = tfjs.functional("net", layers, [["image", 0, 0]], [["concat", 0, 0]])
    shapes = {"conv1/kernel": (3, 3), "counter": (), **LAYERS}
    group = [tfjs.floats(name, *shape) for name, shape in shapes.items()]
    return tfjs.encoded(tfjs.model_files(group, modelTopology=topology))


def idx(*shape):
    header = struct.pack(f">3sB{len(shape)}I", b"\0\0\x08", len(shape), *shape)
    return gzip.compress(header + np.zeros(shape, "u1").tobytes())


@pytest.fixture
def site(origin):
    """What the manual calls https://example.com/."""
    for name, data in (layers_model() | {"model.safetensors": weights("w")}).items():
        origin.add(name, data)
    origin.add_all("models/charrnn", deeplearn_files(random_tensors()) | {"vocab.json": "{}"})
    origin.add("model-Q4_0.gguf", gguf_bytes([], [(b"w", (256, 64), 2, 0)], bytes(64 * 144)))
    origin.add("model.onnx", model(field(5, tensor(b"embeddings.w", 1, [], field(4, 1.0)))))
    split = {"train-images-idx3-ubyte.gz": idx(3, 2, 2), "train-labels-idx1-ubyte.gz": idx(3)}
    state = {"state_dict": {"w": pytorch_files.tensor(np.ones(2))}, "epoch": 1}
    origin.add("last.ckpt", pytorch_files.torch_zip(state))
    origin.add("model.keras", keras_bytes({"w": np.ones(2)}))
    for name, data in bundle_of({"w": np.ones(2, "f4"), "w/adam_m": np.ones(2, "f4")}).items():
        origin.add("bert_model.ckpt." + name.rpartition(".")[2], data)
    origin.add_all("mnist", split)
    return origin


@pytest.fixture
def hub(make_origin, monkeypatch):
    hub, config = start_hub(make_origin, monkeypatch), {"config.json": b"{}"}
    gpt2 = weights("transformer.wte.weight", "transformer.h.0.attn.bias")
    whisper = weights("model.encoder.conv1.weight", "model.decoder.conv1.bias")
    hub.publish("distilbert/distilgpt2", {"model.safetensors": gpt2} | config)
    hub.publish("openai/whisper-tiny", {"model.safetensors": whisper} | config)
    hub.publish("org/name", {"text_encoder/model.safetensors": gpt2}, ref="v2")
    hub.publish("org/name", {"model.safetensors": gpt2}, ref="refs/pr/4")
    features = fetchd.save_checkpoint_sync(random_tensors(), Path.home() / "features.npz")
    hub.publish("datasets/org/name", {"features.npz": features.read_bytes()})


@pytest.fixture
def daemon(cache_dir, monkeypatch):
    """Stands for `fetchd serve`, on a port that is free."""
    with DaemonProcess(cache_dir) as daemon:
        monkeypatch.setenv("FETCHD_SOCKET", str(daemon.socket))
        (state := Path.home() / ".local/state/fetchd").mkdir(parents=True)
        (state / "token").write_text(TOKEN)
        yield daemon.start()


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """The folders and the file that the examples take for granted."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("TOKEN", "made-up")
    for folder in (".local/share/bash-completion/completions", ".config/fish/completions"):
        (Path.home() / folder).mkdir(parents=True)
    Path("model.safetensors").write_bytes(weights("w"))


def run_shell(code):
    code = re.sub(r"(?m)^(fetchd serve\b|.*completion zsh).*", "", code)
    script = f'curl() {{ command curl --fail "$@"; }}\n{code}'
    command = ["bash", "-euo", "pipefail", "-c", script]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, f"{code}\n{done.stderr}"


async def run_python(code, names):
    for framework in re.findall("torch|jax", code):
        pytest.importorskip(framework)
    program = compile(code, "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if "model" in program.co_names:
        torch = pytest.importorskip("torch")

        layers = {"up": torch.nn.Linear(2, 512, False), "down": torch.nn.Linear(512, 2, False)}
        names.setdefault("model", torch.nn.ModuleDict(layers))
    result = eval(program, names)
    if inspect.iscoroutine(result):
        await result


@pytest.mark.usefixtures("cache_dir", "hub", "shell")
@pytest.mark.parametrize("page", list(filter(examples_in, PAGES)), ids=lambda page: page.name)
async def test_the_examples_run(page, site, tmp_path, request):
    examples, url = examples_in(page), site.url("model.json")
    stand_ins = {
        "https://example.com/": site.url(),
        "/data/cache": str(tmp_path / "data"),
        EXAMPLE_ID: (await fetchd.pull(site.url("model.safetensors"))).id,
    }
    if any("fetchd serve" in code or USUAL_DAEMON in code for _, code in examples):
        stand_ins[USUAL_DAEMON] = request.getfixturevalue("daemon").url.removeprefix("http://")
    names = dict.fromkeys(("url", "encoder_url", "decoder_url"), url)
    names |= {"asyncio": asyncio, "fetchd": fetchd, "folder_url": site.url("mnist/"), "rank": 0}
    for kind, code in examples:
        code = re.sub("|".join(map(re.escape, stand_ins)), lambda old: stand_ins[old[0]], code)
        assert kind == "toml" or not LEAVES_LOOPBACK.search(code), "Use https://example.com/."
        if kind == "sh":
            run_shell(code)
        elif kind == "python":
            await run_python(code, names)
        else:
            (tmp_path / "example.toml").write_text(code)
            load_settings(tmp_path / "example.toml")


def prose_of(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors_in(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_in(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_resolve(page):
    links = re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose_of(page))
    assert [link for link in links if not resolves(link, page)] == []


def test_the_readme_leads_to_every_page():
    readme = prose_of(ROOT / "README.md")
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name}" not in readme
    ] == []
