"""Real Hub models, judged by huggingface_hub, safetensors and transformers."""

import subprocess
import sys
from pathlib import Path

import pytest

import fetchd
from tests.support.checkpoints import assert_same_tensors, random_tensors, safetensors_bytes
from tests.support.hub import start_hub

pytestmark = pytest.mark.interop

MODELS = {  # The classes that load the model and prepare its input.
    "distilbert/distilgpt2": ("AutoModelForCausalLM", "AutoTokenizer"),
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", "AutoProcessor"),
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", "AutoTokenizer"),
}

LOAD_WITHOUT_A_NETWORK = """
import sys

def refuse(event, _):
    assert event not in ("socket.connect", "socket.getaddrinfo"), "It went to the network."

sys.addaudithook(refuse)
import torch, transformers

folder, official, model_class, input_class = sys.argv[1:]
load = getattr(transformers, model_class).from_pretrained
model, report = load(folder, output_loading_info=True)
assert not report["missing_keys"], report
ours, theirs = model.state_dict(), load(official).state_dict()
assert ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)
prepare = getattr(transformers, input_class).from_pretrained
ids = [prepare(each)(text="The weights arrived whole.")["input_ids"] for each in (folder, official)]
assert ids[0] == ids[1] and len(ids[0]) > 4, ids
"""


@pytest.fixture(scope="module")
def one_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


def official_folder(repository):
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(repository, allow_patterns=["model.safetensors", "*.json", "*.txt"])
    )


@pytest.mark.parametrize("repository", MODELS)
def test_same_as_the_official_client(repository, one_cache):
    from safetensors.numpy import load_file

    official = official_folder(repository)

    entry = fetchd.pull_sync(f"hf://{repository}", cache_dir=one_cache)

    assert (entry.record.commit, entry.record.digests_checked) == (official.name, True)
    loaded = fetchd.load_checkpoint_sync(entry.id, cache_dir=one_cache)
    assert_same_tensors(loaded, load_file(official / "model.safetensors"))
    assert {"config.json", "tokenizer.json"} <= entry.files.keys()
    for name, path in entry.files.items():
        assert path.read_bytes() == (official / name).read_bytes()


@pytest.mark.parametrize("repository", MODELS)
def test_transformers_loads_an_exported_folder(repository, one_cache, run_cli, tmp_path):
    out = tmp_path / "model"

    exported = run_cli("export", f"hf://{repository}", f"{out}/", "--cache-dir", one_cache)

    assert exported.returncode == 0, exported.stderr
    assert (out / "1_Pooling/config.json").exists() == repository.startswith("sentence")
    arguments = [out, official_folder(repository), *MODELS[repository]]
    subprocess.run([sys.executable, "-c", LOAD_WITHOUT_A_NETWORK, *arguments], check=True)


def test_the_official_client_takes_our_mock_for_the_hub(make_origin, monkeypatch, tmp_path):
    from huggingface_hub import snapshot_download

    files = {"model.safetensors": safetensors_bytes(random_tensors()), "a/config.json": b"{}"}
    hub = start_hub(make_origin, monkeypatch)
    commit = hub.publish("org/name", files)

    folder = Path(
        snapshot_download("org/name", endpoint=hub.endpoint, token=False, cache_dir=tmp_path)
    )

    assert folder.name == commit
    assert {name: (folder / name).read_bytes() for name in files} == files
