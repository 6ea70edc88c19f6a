"""`load_pretrained` against `from_pretrained`, with tiny random models on a loopback Hub."""

import asyncio
import json
import pickle

import pytest
import torch

import fetchd
from tests.support.checkpoints import many_tensors, safetensors_bytes
from tests.support.gguf_files import gguf_sample
from tests.support.hub import start_hub
from tests.support.models import assert_same_model
from tests.support.rot import flip_bit

transformers = pytest.importorskip("transformers")

URL = "hf://org/tiny"
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "vocab_size": 64}
T5 = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 64}
KINDS = {
    "llama": ("AutoModelForCausalLM", SIZES | {"tie_word_embeddings": True}),
    "bert": ("AutoModelForMaskedLM", SIZES),
    "t5": ("AutoModelForSeq2SeqLM", T5),
}
Causal = transformers.AutoModelForCausalLM


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def save(folder, kind="llama", dtype=torch.bfloat16):
    name, sizes = KINDS[kind]
    auto = getattr(transformers, name)
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **sizes)).to(dtype)
    if model.can_generate():
        model.generation_config.update(max_length=7, repetition_penalty=1.5)
    model.save_pretrained(folder, max_shard_size="4KB")
    return auto


@pytest.fixture
def hub(make_origin, monkeypatch):
    return start_hub(make_origin, monkeypatch)


@pytest.fixture
def publish(hub, folder):
    return lambda: hub.publish("org/tiny", {p.name: p.read_bytes() for p in folder.iterdir()})


@pytest.mark.parametrize("dtype", [None, "auto", torch.float16])
@pytest.mark.parametrize("kind", KINDS)
def test_the_same_model_online_and_offline(folder, publish, cache_dir, kind, dtype):
    auto = save(folder, kind)
    publish()
    expected = auto.from_pretrained(folder, dtype=dtype)
    assert_same_model(fetchd.load_pretrained_sync(auto, URL, dtype=dtype), expected)
    again = fetchd.load_pretrained_sync(type(expected), URL, dtype=dtype, offline=True)
    assert_same_model(again, expected)
    assert not list(cache_dir.rglob("*.npz"))


def test_tensors_under_a_converters_names_build_no_random_model(folder, cache_dir):
    transformers.AutoConfig.for_model("llama", **SIZES).save_pretrained(folder)
    (folder / "model.gguf").write_bytes(gguf_sample())
    with pytest.raises(fetchd.FormatError, match="gguf_file="):
        fetchd.load_pretrained_sync(Causal, folder / "model.gguf")


@pytest.mark.parametrize("kind", KINDS)
def test_a_training_checkpoint_builds_no_random_model(folder, cache_dir, kind):
    auto = save(folder, kind)
    torch.save({"state_dict": auto.from_pretrained(folder).state_dict()}, folder / "last.ckpt")
    for path in folder.glob("model*"):
        path.unlink()
    with pytest.raises(fetchd.MismatchError, match=r"'state_dict\..*load_into with prefix="):
        fetchd.load_pretrained_sync(auto, folder)


def test_what_transformers_cannot_read_is_not_blamed_on_the_cache(folder, cache_dir):
    transformers.AutoConfig.for_model("llama", **SIZES).save_pretrained(folder)
    with pytest.raises(fetchd.NotFoundError, match=r"no file named model\.safetensors"):
        fetchd.load_pretrained_sync(Causal, folder)
    save(folder)
    (folder / "config.json").write_text("{")
    with pytest.raises(fetchd.FormatError, match="not a valid JSON"):
        fetchd.load_pretrained_sync(Causal, folder)


def test_a_damaged_bin_is_a_format_error(folder, cache_dir):
    save(folder)
    to_bin(folder)
    (path := folder / "pytorch_model.bin").write_bytes(path.read_bytes()[:-100])
    with pytest.raises(fetchd.FormatError, match="cut short"):
        fetchd.load_pretrained_sync(Causal, folder)


def test_a_folder_with_only_an_adapter_is_left_to_transformers(folder):
    class Base:
        base_model_prefix = "model"

        @classmethod
        def from_pretrained(cls, path, **_):
            raise LookupError(path)

    folder.mkdir()
    (folder / "adapter_config.json").write_text("{}")
    (folder / "adapter_model.safetensors").write_bytes(safetensors_bytes(many_tensors(1)))
    with pytest.raises(LookupError, match=str(folder)):
        fetchd.load_pretrained_sync(Base, folder)


def test_a_cached_npz_needs_no_second_copy(folder, publish, cache_dir):
    save(folder)
    publish()
    fetchd.pull_sync(URL)
    assert_same_model(fetchd.load_pretrained_sync(Causal, URL), Causal.from_pretrained(folder))
    assert not list(cache_dir.rglob("*.safetensors"))


@pytest.mark.parametrize("cls", ["AutoModelForCausalLM", "LlamaForCausalLM"])
@pytest.mark.parametrize("has_generation_file", [True, False])
def test_other_keywords_reach_transformers(folder, publish, cls, has_generation_file):
    save(folder)
    if not has_generation_file:
        (folder / "generation_config.json").unlink()
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"num_beams": 3}))
    publish()
    cls = getattr(transformers, cls)
    keywords = {"attn_implementation": "eager", "use_cache": False, "output_loading_info": True}
    model, info = fetchd.load_pretrained_sync(cls, URL, **keywords)
    expected, expected_info = cls.from_pretrained(folder, **keywords)
    assert_same_model(model, expected)
    assert info == expected_info


async def test_loads_at_once_keep_their_own_dtypes(folder, publish):
    save(folder)
    publish()
    dtypes = [torch.float16, torch.float64, torch.bfloat16]
    async with fetchd.Client() as client:
        models = await asyncio.gather(
            *(client.load_pretrained(Causal, URL, dtype=d) for d in dtypes)
        )
    assert [model.dtype for model in models] == dtypes
    assert torch.get_default_dtype() == torch.float32


def test_a_cast_is_held_to_its_crc(folder, publish):
    save(folder)
    publish()
    entry = fetchd.pull_sync(URL, format="original")
    span = entry.span_of(entry.tensors["model.norm.weight"])
    flip_bit(span.path, span.start)
    with pytest.raises(fetchd.IntegrityError, match=r"'model\.norm\.weight' is damaged"):
        fetchd.load_pretrained_sync(Causal, URL, dtype="float32")


def to_bin(folder):
    state = Causal.from_pretrained(folder).state_dict()
    torch.save(state, folder / "pytorch_model.bin")
    for path in folder.glob("model*"):
        path.unlink()


@pytest.mark.parametrize("is_bin", [False, True])
def test_a_local_folder_is_copied_from_where_it_lies(folder, cache_dir, is_bin):
    save(folder)
    if is_bin:
        to_bin(folder)
    expected = pickle.loads(pickle.dumps(Causal.from_pretrained(folder)))
    model = fetchd.load_pretrained_sync(Causal, folder)
    for path in folder.iterdir():
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    assert_same_model(model, expected)
    assert not list(cache_dir.rglob("*"))


def test_a_repository_with_only_a_bin_loads_from_its_folder(folder, hub, publish, quick_retries):
    save(folder)
    to_bin(folder)
    publish()
    for offline in (False, True):
        model = fetchd.load_pretrained_sync(Causal, URL, offline=offline)
        assert_same_model(model, Causal.from_pretrained(folder))
    hub.site.fail("*", 503)
    assert_same_model(fetchd.load_pretrained_sync(Causal, URL), model)


@pytest.mark.parametrize("shards", [1, 2])
def test_bin_weights_are_mapped_and_never_given_to_torch(folder, origin, monkeypatch, shards):
    save(folder)
    expected = Causal.from_pretrained(folder)
    to_bin(folder)
    if shards > 1:
        state = torch.load(folder / "pytorch_model.bin")
        (folder / "pytorch_model.bin").unlink()
        homes = {name: f"pytorch_model-{n % shards}.bin" for n, name in enumerate(state)}
        for home in set(homes.values()):
            torch.save({name: state[name] for name in state if homes[name] == home}, folder / home)
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    monkeypatch.setattr(torch, "load", None)
    url = origin.add_all("model", folder)
    fetchd.get_sync(url)
    origin.reset_log()
    assert_same_model(fetchd.load_pretrained_sync(Causal, url), expected)
    assert not origin.bytes_sent("*.bin")
    assert not list(fetchd.pull_sync(url, format="original").folder.parent.rglob("*.npz"))


def test_a_web_folder_loads(folder, origin):
    save(folder)
    for path in folder.iterdir():
        origin.add(f"model/{path.name}", path.read_bytes())
    model = fetchd.load_pretrained_sync(Causal, origin.url("model/"))
    assert_same_model(model, Causal.from_pretrained(folder))


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_bin_runs_no_code(folder, tmp_path):
    save(folder)
    to_bin(folder)
    torch.save({"weight": Touch(tmp_path / "ran")}, folder / "pytorch_model.bin")
    with pytest.raises(fetchd.FormatError, match="holds no tensors"):
        fetchd.load_pretrained_sync(Causal, folder / "pytorch_model.bin")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("cls", "keywords", "kind", "words"),
    [
        (URL, {}, fetchd.UsageError, "has from_pretrained"),
        (torch.nn.Linear, {}, fetchd.UsageError, "and Linear has none"),
        (Causal, {"revision": "v2"}, fetchd.UsageError, "@REVISION"),
        (Causal, {"dtype": "int4"}, fetchd.UsageError, "Cannot cast"),
        (Causal, {"device": "cuda:99"}, fetchd.DeviceError, "no device"),
    ],
)
def test_mistakes_are_named_before_any_request(origin, cls, keywords, kind, words):
    with pytest.raises(kind, match=words):
        fetchd.load_pretrained_sync(cls, origin.url("model/"), **keywords)
    assert not origin.requests()


def test_weights_without_a_config_are_refused(folder, publish):
    save(folder)
    (folder / "config.json").unlink()
    publish()
    with pytest.raises(fetchd.NotFoundError, match=r"no config\.json"):
        fetchd.load_pretrained_sync(Causal, URL)


def test_a_missing_part_is_a_warning_that_names_the_source(folder, cache_dir):
    save(folder)
    events = []
    fetchd.load_pretrained_sync(Causal, folder, on_event=events.append)
    fetchd.load_pretrained_sync(Causal, folder, exclude="*.mlp.*", on_event=events.append)
    (notice,) = (event for event in events if isinstance(event, fetchd.events.Notice))
    assert notice.message.startswith(f"{folder} lacks 3 tensors of LlamaForCausalLM: 'model.")


@pytest.mark.parametrize("is_local", [True, False])
@pytest.mark.parametrize("keywords", [{}, {"use_safetensors": True}])
def test_other_names_are_told_whoever_reads_the_weights(
    folder, publish, cache_dir, caplog, keywords, is_local
):
    save(folder)
    state = Causal.from_pretrained(folder).state_dict()
    for path in folder.glob("model*"):
        path.unlink()

    def load(rename):
        fetchd.save_checkpoint_sync({rename(name): each for name, each in state.items()}, folder)
        publish()
        return fetchd.load_pretrained_sync(Causal, folder if is_local else URL, **keywords)

    load(lambda name: name.replace("mlp.", "mlp._orig_mod."))
    assert "untrained. The model has no place for 'model.layers.0.mlp._orig_mod." in caplog.text
    with pytest.raises(fetchd.MismatchError, match=r"no place for '_orig_mod\."):
        load(lambda name: f"_orig_mod.{name}")
