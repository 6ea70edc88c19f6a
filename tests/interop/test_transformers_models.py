"""Hub models through `load_into` give the logits that `from_pretrained` gives."""

import pytest

import fetchd

pytestmark = pytest.mark.interop

MODELS = {
    "distilbert/distilgpt2": "AutoModelForCausalLM",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
}


@pytest.fixture(scope="module")
def one_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.mark.parametrize("built_on", ["meta", "cpu"])
@pytest.mark.parametrize("repository", MODELS)
def test_same_logits_as_from_pretrained(repository, built_on, one_cache):
    import torch
    import transformers

    auto = getattr(transformers, MODELS[repository])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    url = f"hf://{repository}"
    folder = fetchd.pull_sync(url, cache_dir=one_cache).files["config.json"].parent
    with torch.device(built_on):
        model = auto.from_config(transformers.AutoConfig.from_pretrained(folder)).eval()

    report = fetchd.load_into_sync(model, url, device=device, offline=True, cache_dir=one_cache)

    assert "lm_head.weight" in report.tied
    assert model.lm_head.weight is model.get_input_embeddings().weight
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer("The weights arrived whole.", return_tensors="pt").input_ids.to(device)
    with torch.no_grad():
        expected = auto.from_pretrained(repository).to(device)(ids, labels=ids).logits
        assert torch.equal(model(ids, labels=ids).logits, expected)
