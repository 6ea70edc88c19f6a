"""What `export` returns for a folder goes straight to transformers' `from_pretrained`."""

import json

import pytest

import fetchd

pytestmark = [pytest.mark.interop, pytest.mark.usefixtures("cache_dir")]

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2}


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize("stored", ["shards", "bin", "named bin"])
def test_a_tied_model_comes_back_whole(origin, tmp_path, caplog, stored, dtype):
    import safetensors
    import torch
    import transformers

    from tests.support.models import assert_same_model

    auto, folder = transformers.AutoModelForCausalLM, tmp_path / "source"
    config = transformers.LlamaConfig(**SIZES, vocab_size=64, tie_word_embeddings=True)
    model = auto.from_config(config)
    model.generation_config.update(max_length=7)
    model.save_pretrained(folder, max_shard_size="4KB")
    if stored != "shards":
        for path in folder.glob("model*"):
            path.unlink()
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    url = origin.add_all("model", folder) + "pytorch_model.bin" * (stored == "named bin")
    fetchd.pull_sync(url)  # This copy has no config.

    for offline in (False, True):
        out = fetchd.export_sync(url, tmp_path / f"out-{offline}", dtype=dtype, offline=offline)

        loaded = auto.from_pretrained(out)
        assert_same_model(loaded, auto.from_pretrained(folder, dtype=dtype))
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
        assert loaded.generation_config.max_length == 7
        assert safetensors.safe_open(out / "model.safetensors", "pt").metadata()["format"] == "pt"
    assert not [record for record in caplog.records if record.name == "fetchd"]


def test_a_cast_reaches_the_configs_of_a_models_parts(tmp_path):
    import torch
    import transformers

    part = SIZES | {"dtype": "float32"}
    config = transformers.CLIPConfig(text_config=part, vision_config=part)
    transformers.CLIPModel(config).save_pretrained(tmp_path / "clip")

    out = fetchd.export_sync(tmp_path / "clip", tmp_path / "half", dtype="float16")

    assert json.loads((out / "config.json").read_text())["text_config"]["dtype"] == "float16"
    assert transformers.CLIPTextModel.from_pretrained(out).dtype == torch.float16


def test_a_hub_model_generates_from_its_export(tmp_path):
    import transformers

    repository = "distilbert/distilgpt2"
    out = fetchd.export_sync(f"hf://{repository}", tmp_path / "distilgpt2")

    ours, theirs = (
        transformers.pipeline("text-generation", str(each))("Hi", max_new_tokens=5, do_sample=False)
        for each in (out, repository)
    )
    assert ours == theirs
