"""Loading into models that exist."""

import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn

import fetchd
from fetchd.loader.matching import holds
from fetchd.model.arrays import numpy_dtype
from fetchd.model.tensors import DTYPES
from tests.loader.bits import assert_same_bits, random_bits


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 8)
        self.rnn = nn.GRU(8, 8)
        self.norm = nn.BatchNorm1d(8)
        self.head = nn.Linear(8, 50)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.norm(self.rnn(self.embed(ids))[0]))


def without(tensors, *names):
    return {name: tensor for name, tensor in tensors.items() if name not in names}


@pytest.fixture
def trained():
    torch.manual_seed(0)
    model = Tied()
    model(torch.arange(10))  # Moves the running statistics.
    return model.eval()


@pytest.fixture
def path(saved, trained):
    return saved(without(trained.state_dict(), "head.weight"))


async def test_fills_a_module_in_place(path, trained, device, tiny_chunks):
    model = Tied().to(device)
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    report = await fetchd.load_into(model, path)
    assert_same_bits(model.state_dict(), trained.state_dict())
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses
    assert (report.missing, report.unexpected) == ([], [])
    assert report.tied == {"head.weight": "embed.weight"}


def test_materialises_a_meta_module_and_keeps_its_ties(path, trained, device):
    with torch.device("meta"):
        model = Tied().eval()
        model.head.bias.requires_grad = False
        model.embed.weight.note = "kept"
        fetchd.load_into_sync(model, path, device=device)
    assert model.head.weight is model.embed.weight
    assert (model.embed.weight.requires_grad, model.head.bias.requires_grad) == (True, False)
    assert model.embed.weight.note == "kept"
    ids = torch.arange(5, device=device)
    torch.testing.assert_close(model(ids), trained.to(device)(ids))
    model.train()(ids).sum().backward()
    assert model.embed.weight.grad.device.type == device


def test_a_named_device_moves_the_module(path, trained, device):
    model = Tied()
    fetchd.load_into_sync(model, path, device=device)
    assert {tensor.device.type for tensor in model.state_dict().values()} == {device}
    assert_same_bits(model.state_dict(), trained.state_dict())
    assert model.head.weight is model.embed.weight


def test_a_module_across_devices_stays_where_it_is(path, trained, device):
    model = Tied()
    model.norm.to(device)
    fetchd.load_into_sync(model, path)
    assert (model.norm.weight.device.type, model.head.bias.device.type) == (device, "cpu")
    assert_same_bits(model.state_dict(), trained.state_dict())


def test_anything_left_on_meta_is_an_error(saved, trained):
    with torch.device("meta"):
        model = Tied()
        model.register_buffer("table", torch.ones(2), persistent=False)
    partial = saved(without(trained.state_dict(), "head.bias"))
    with pytest.raises(fetchd.MismatchError, match=r"meta device.*'head.bias', 'table'"):
        fetchd.load_into_sync(model, partial, strict=False)
    assert all(parameter.is_meta for parameter in model.parameters())


def test_every_difference_is_listed_and_nothing_is_changed(saved, trained):
    tensors = without(trained.state_dict(), "norm.bias", "rnn.bias_hh_l0") | {
        "extra": torch.ones(1),
        "head.bias": torch.ones(49),
        "norm.weight": torch.ones(8, dtype=torch.float64),
        "head.weight": torch.ones(50, 8),
    }
    model = Tied()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(fetchd.MismatchError) as raised:
        fetchd.load_into_sync(model, saved(tensors))
    for difference in (
        f"Missing from the checkpoint (2 of {len(model.state_dict())}): "
        "'rnn.bias_hh_l0', 'norm.bias'.",
        f"Not in the target (1 of {len(tensors)}): 'extra'.",
        "'head.bias' has shape (49,) in the checkpoint and (50,) in the target.",
        "'norm.weight' is float64, and would lose values as float32",
        "'embed.weight' and 'head.weight' are tied in the target, but differ",
    ):
        assert difference in str(raised.value)
    assert_same_bits(model.state_dict(), before)


def test_not_strict_reports_but_no_match_at_all_fails(saved):
    model = nn.Linear(2, 2)
    path = saved({"weight": torch.ones(2, 2), "other": torch.ones(1)})
    report = fetchd.load_into_sync(model, path, strict=False)
    assert (report.missing, report.unexpected) == (["bias"], ["other"])
    assert model.weight.min() == 1
    with pytest.raises(fetchd.MismatchError, match=r"No name matches; prefix=.*'weight', 'bias'"):
        fetchd.load_into_sync(model, path, strict=False, include="other")


@pytest.mark.parametrize(
    ("names", "keywords"),
    [
        (["module.0.weight", "module.0.bias"], {"prefix": "module."}),
        (["ema.0.weight", "ema.0.bias", "0.weight", "0.bias"], {"prefix": "ema."}),
        (["weight", "bias"], {"prefix": "0."}),
        (["w", "0.bias", "step"], {"rename": {"w": "0.weight", "step": None}}),
        (["0/weight", "0/bias"], {"rename": lambda name: name.replace("/", ".")}),
        (["0.weight", "0.bias", "adam.m", "adam.v"], {"ignore": "adam.*"}),
    ],
)
def test_names_can_be_mapped(saved, names, keywords):
    model = nn.Sequential(nn.Linear(1, 1))
    values = [torch.tensor([[1.0]]), torch.tensor([2.0]), torch.zeros(1, 1), torch.zeros(1)]
    fetchd.load_into_sync(model, saved(dict(zip(names, values, strict=False))), **keywords)
    assert model(torch.tensor([10.0])).item() == 12


def test_an_ignored_tensor_keeps_its_values(saved):
    model = nn.Linear(2, 2)
    bias = model.bias.tolist()
    path = saved({"weight": torch.ones(2, 2), "bias": torch.ones(9)})
    assert fetchd.load_into_sync(model, path, ignore=["b*"]).missing == []
    assert (model.bias.tolist(), model.weight.min()) == (bias, 1)


def test_two_tensors_cannot_take_one_name(saved):
    path = saved({"a": torch.ones(1), "b": torch.zeros(1)})
    with pytest.raises(fetchd.MismatchError, match="'a' and 'b' both become 'b'"):
        fetchd.load_into_sync({"b": torch.empty(1)}, path, rename={"a": "b"})


def test_rounding_needs_dtype_and_widening_does_not(saved, device):
    weight = torch.linspace(0, 1, 99)
    path = saved({"a": weight, "b": weight, "c": weight})
    kinds = {"a": torch.bfloat16, "b": torch.float32, "c": torch.float64}
    target = {name: torch.empty(99, dtype=dtype, device=device) for name, dtype in kinds.items()}
    with pytest.raises(fetchd.MismatchError, match='dtype="bfloat16" allows that'):
        fetchd.load_into_sync(target, path)
    fetchd.load_into_sync(target, path, dtype="bfloat16")
    assert_same_bits(target, {name: weight.to(dtype) for name, dtype in kinds.items()})


def test_dtype_is_what_meta_tensors_are_made_in(path, trained):
    with torch.device("meta"):
        model = Tied()
    fetchd.load_into_sync(model, path, dtype=torch.float16)
    assert_same_bits(model.state_dict(), trained.half().state_dict())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_holds_agrees_with_trying_every_value():
    real = [name for name, dtype in DTYPES.items() if dtype.bits >= 8 and "complex" not in name]
    for narrow, wide in itertools.product(real, real):
        if narrow == "bool" or DTYPES[narrow].bits > 16 or not holds(wide, narrow):
            continue
        patterns = np.arange(2 ** DTYPES[narrow].bits).astype(f"u{DTYPES[narrow].bits // 8}")
        values = patterns.view(numpy_dtype(narrow)).astype("f8")
        np.testing.assert_array_equal(values.astype(numpy_dtype(wide)).astype("f8"), values)
    assert holds("float32", "bfloat16")
    assert not holds("float64", "int64")


def test_strided_targets_and_slices(saved, device, tiny_chunks):
    tensors = {"conv": random_bits((8, 30, 5, 5)), "t": random_bits((64, 40), torch.bfloat16)}
    target = {
        "conv": torch.empty(8, 30, 5, 5, device=device, memory_format=torch.channels_last),
        "t": torch.empty(20, 64, dtype=torch.bfloat16, device=device).T,
    }
    fetchd.load_into_sync(target, saved(tensors), slices={"t": (..., slice(20, 40))})
    assert_same_bits(target, tensors | {"t": tensors["t"][:, 20:]})


def test_a_state_dict_keeps_its_ties_and_inference_tensors_are_filled(path, trained):
    with torch.inference_mode():
        model = Tied()
    assert fetchd.load_into_sync(model.state_dict(), path).tied == {"head.weight": "embed.weight"}
    assert_same_bits(model.state_dict(), trained.state_dict())


def test_fills_a_dict_of_arrays_as_go4ml_does(saved, tiny_chunks):
    tensors = {"w": torch.rand(40, 30), "b": torch.rand(30)}
    arrays = {"w": np.zeros((40, 30), "f4", order="F"), "b": np.zeros(30), "_input": np.zeros(3)}
    fetchd.load_into_sync(arrays, saved(tensors), format="ann1")
    assert_same_bits(without(arrays, "_input"), tensors | {"b": tensors["b"].double()})
    with pytest.raises(fetchd.MismatchError, match=r"Missing from the checkpoint .*: 'c'"):
        fetchd.load_into_sync(arrays | {"c": np.zeros(1)}, saved(tensors))


def test_keys_that_the_model_declares_ignorable(saved):
    model = nn.Linear(1, 1)
    model._keys_to_ignore_on_load_missing = [r"^bias$"]
    model._keys_to_ignore_on_load_unexpected = [r"h\.\d+\.mask"]
    path = saved({"weight": torch.ones(1, 1), "body.h.0.mask": torch.ones(1)})
    report = fetchd.load_into_sync(model, path)
    assert (report.missing, report.unexpected, model.weight.item()) == ([], [], 1)


def test_ignorable_keys_are_known_by_their_new_names_too(saved):
    model = nn.Linear(1, 1, bias=False)
    model._keys_to_ignore_on_load_unexpected = [r"^mask$"]
    path = saved({"body.weight": torch.ones(1, 1), "body.mask": torch.ones(1)})
    assert fetchd.load_into_sync(model, path, prefix="body.").unexpected == []


def test_batch_norms_counter_may_be_missing_as_in_load_state_dict(saved, trained):
    path = saved(without(trained.state_dict(), "norm.num_batches_tracked"))
    assert fetchd.load_into_sync(Tied(), path).missing == []


def test_an_unregistered_tensor_is_not_left_on_meta(path):
    with torch.device("meta"):
        model = Tied()
        model.rnn.mask = torch.ones(2)
    with pytest.raises(fetchd.MismatchError, match=r"meta device.*: 'rnn.mask'\.$"):
        fetchd.load_into_sync(model, path)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_weights_that_a_forward_hook_makes_may_be_on_meta(saved, wrap):
    trained = wrap(nn.Linear(2, 2)).eval()
    with torch.device("meta"):
        model = wrap(nn.Linear(2, 2)).eval()
    fetchd.load_into_sync(model, saved(trained.state_dict()), device="cpu")
    torch.testing.assert_close(model(torch.ones(2)), trained(torch.ones(2)))


def with_computed_state():
    model = nn.Linear(1, 1)
    model.register_state_dict_post_hook(lambda _, state, *__: state.update(bias=state["bias"] * 2))
    return model


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: "model", "fills a torch module"),
        (lambda: {"w": [1.0]}, "fills a torch module"),
        (lambda: {"w": np.broadcast_to(1.0, 3)}, "'w' is read-only"),
        (lambda: nn.LazyLinear(2), "'weight' is lazy"),
        (with_computed_state, "'bias' is computed"),
    ],
)
def test_targets_that_cannot_be_filled_are_refused_before_any_request(origin, make, words):
    with pytest.raises(fetchd.UsageError, match=words):
        fetchd.load_into_sync(make(), origin.url("model.npz"))
    assert not origin.requests()


def test_large_parameters_stay_resizable_and_autograd_sees_the_change(saved, device):
    model = nn.Linear(300, 300, bias=False, device=device)
    loss = model(torch.ones(300, device=device, requires_grad=True)).sum()
    tensors = {"weight": random_bits((300, 300))}
    fetchd.load_into_sync(model, saved(tensors))
    assert model.weight.untyped_storage().resizable()
    assert_same_bits(model.state_dict(), tensors)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
