"""Hub models through `load_pretrained` and `load_into` are what `from_pretrained` gives."""

import socket

import pytest

import fetchd

pytestmark = pytest.mark.interop

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModelForCausalLM",
    "google-bert/bert-base-cased": "AutoModelForMaskedLM",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
    "google/vit-base-patch16-224": "AutoModelForImageClassification",
    "openai/whisper-tiny": "AutoModelForSpeechSeq2Seq",
}


@pytest.fixture(scope="module")
def one_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


def outputs_of(model):
    """The tokens that it generates with its own settings, or else its logits."""
    import torch

    torch.manual_seed(0)
    inputs = {
        "input_ids": torch.randint(100, 1000, (1, 8)),
        "pixel_values": torch.randn(1, 3, 224, 224),
        "input_features": torch.randn(1, 80, 3000),
    }[model.main_input_name]
    with torch.no_grad():
        if model.can_generate():
            return model.generate(inputs, max_new_tokens=8)
        return model(inputs).logits


@pytest.mark.parametrize("repository", MODELS)
def test_load_pretrained_gives_the_same_model(repository, one_cache, monkeypatch):
    import torch
    import transformers

    from tests.support.models import assert_same_model

    def refuse(*_):
        pytest.fail("An offline load opened a connection.")

    auto, url = getattr(transformers, MODELS[repository]), f"hf://{repository}"
    expected = auto.from_pretrained(repository)

    model = fetchd.load_pretrained_sync(auto, url, cache_dir=one_cache)

    assert_same_model(model, expected)
    assert torch.equal(outputs_of(model), outputs_of(expected))
    monkeypatch.setattr(socket.socket, "connect", refuse)
    model = fetchd.load_pretrained_sync(auto, url, cache_dir=one_cache, offline=True)
    assert_same_model(model, expected)


@pytest.mark.parametrize("built_on", ["meta", "cpu"])
def test_load_into_gives_the_same_logits(built_on, one_cache):
    import torch
    import transformers

    auto, repository = transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small"
    device = "cuda" if torch.cuda.is_available() else "cpu"
    url = f"hf://{repository}"
    folder = fetchd.get_sync(url, cache_dir=one_cache)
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


@pytest.mark.parametrize("name", ["BertModel", "BertForMaskedLM"])
def test_what_a_mismatch_suggests_gives_the_same_model(name, one_cache):
    import transformers

    repository, cls = "google-bert/bert-base-cased", getattr(transformers, name)
    expected = cls.from_pretrained(repository)
    model = cls(expected.config)
    with pytest.raises(fetchd.MismatchError) as raised:
        fetchd.load_into_sync(model, f"hf://{repository}", cache_dir=one_cache)
    message = str(raised.value)
    assert len(message) < 1200

    pasted = eval(f"dict({message.rpartition('pass: ')[2]})")
    fetchd.load_into_sync(model, f"hf://{repository}", cache_dir=one_cache, **pasted)

    ours, theirs = model.state_dict(), expected.state_dict()
    assert all(ours[key].equal(theirs[key]) for key in theirs)
