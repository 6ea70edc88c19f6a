"""`load_into` ends where the module's own `load_state_dict` would."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations

import fetchd


def rand(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape)))


def normed():
    return nn.Sequential(parametrizations.weight_norm(nn.Linear(3, 2)))


OLD_NORMED = {"0.weight_g": rand(2, 1), "0.weight_v": rand(2, 3), "0.bias": rand(2)}
LINEAR = {"weight": rand(2, 3), "bias": rand(2)}


def before(hook, make=lambda: nn.Linear(3, 2)):
    def made():
        module = make()
        module.register_load_state_dict_pre_hook(lambda module, state, *_: hook(module, state))
        return module

    return made


def after(hook):
    def made():
        module = nn.Linear(3, 2)
        module.register_load_state_dict_post_hook(hook)
        return module

    return made


def split(_, state):
    fused = state.pop("fused")
    state["weight"], state["bias"] = fused[:, :3], fused[:, 3]


def old_spectral_state():
    return {"weight": rand(2, 3) / 2, "weight_orig": rand(2, 3), "weight_u": rand(2)}


class Versioned(nn.Linear):
    """Version 1 stored the weight halved."""

    _version = 2

    def __init__(self):
        super().__init__(3, 2)

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}weight"] = state[f"{prefix}weight"] * 2
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Afterwards(nn.Linear):
    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)
        self.bias.data.add_(self.weight.sum().item())


class ByHand(nn.Linear):
    def load_state_dict(self, state, strict=True):
        self.weight.data.copy_(state["w"].T)
        self.bias.data.copy_(state["b"])


def two_biases():
    return nn.ParameterDict({"a": torch.zeros(2), "b": torch.zeros(2)})


def observer():
    return torch.ao.quantization.PerChannelMinMaxObserver()


ANYWHERE = {
    "weight norm": (normed, OLD_NORMED),
    "weight norm, new names": (normed, normed().state_dict()),
    "a split": (before(split), {"fused": rand(2, 4)}),
    "an edit in place": (before(lambda _, state: state["bias"].neg_()), LINEAR),
    "a default": (
        before(lambda _, state: state.update(bias=torch.ones(2))),
        {"weight": rand(2, 3)},
    ),
    "a dropped key": (before(lambda _, state: state.pop("old")), LINEAR | {"old": rand(1)}),
    "one for two": (
        before(lambda _, state: state.update(b=state["a"]), two_biases),
        {"a": rand(2)},
    ),
    "a swap": (
        before(lambda _, state: state.update(a=state["b"], b=state["a"]), two_biases),
        {"a": rand(2), "b": -rand(2)},
    ),
    "no version": (Versioned, LINEAR),
    "a batch norm of version 1": (
        lambda: nn.BatchNorm1d(2),
        dict.fromkeys(("weight", "bias", "running_mean", "running_var"), rand(2)),
    ),
    "a wrapper": (lambda: checkpoint_wrapper(nn.Linear(3, 2)), LINEAR),
    "its own load_state_dict": (lambda: ByHand(3, 2), {"w": rand(3, 2), "b": rand(2)}),
    "an old spectral norm": (
        lambda: nn.utils.spectral_norm(nn.Linear(3, 2, bias=False)),
        old_spectral_state(),
    ),
}
NOT_ON_META = {
    "work after the copy": (lambda: Afterwards(3, 2), LINEAR),
    "a post hook": (after(lambda module, _: module.weight.data.mul_(3) is None or None), LINEAR),
    "an excused key": (after(lambda _, keys: keys.missing_keys.clear()), {"bias": rand(2)}),
    "a resized buffer": (observer, {"eps": rand(1), "min_val": -rand(4), "max_val": rand(4)}),
    "a new parameter": (
        before(lambda module, state: setattr(module, "bias", nn.Parameter(state["bias"]))),
        LINEAR | {"bias": rand(5)},
    ),
}


def by_torch(make, state):
    torch.manual_seed(0)
    module = make()
    module.load_state_dict(copy.deepcopy(dict(state)))
    torch.manual_seed(0)
    return module.state_dict()


def assert_same(module, expected):
    torch.testing.assert_close(module.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("case", ANYWHERE | NOT_ON_META)
def test_the_result_is_torchs(saved, case):
    make, state = (ANYWHERE | NOT_ON_META)[case]
    expected = by_torch(make, state)
    report = fetchd.load_into_sync(module := make(), saved(state))
    assert_same(module, expected)
    assert (report.missing, report.unexpected) == ([], [])


@pytest.mark.parametrize("case", ANYWHERE)
def test_so_it_is_on_meta(saved, case):
    make, state = ANYWHERE[case]
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        module = make()
    fetchd.load_into_sync(module, saved(state), device="cpu")
    assert_same(module, by_torch(make, state))


def test_a_meta_module_that_uses_its_weights_is_refused(saved):
    with pytest.raises(fetchd.UsageError, match="real one"):
        fetchd.load_into_sync(Afterwards(3, 2, device="meta"), saved(LINEAR))


def test_a_renamed_tensor_is_read_once_and_straight_into_place(saved, reads):
    fetchd.load_into_sync(normed(), saved(OLD_NORMED))
    assert len(reads) == 1


def test_a_tensor_that_a_hook_keeps_has_its_values(saved):
    module = before(lambda module, state: vars(module).update(kept=state.pop("table")))()
    fetchd.load_into_sync(module, saved(LINEAR | {"table": rand(9, 9)}))
    assert module.kept.equal(rand(9, 9))


@pytest.mark.parametrize(
    ("state", "words"),
    [
        (OLD_NORMED | {"0.weight_v": rand(2, 4), "x": rand(1)}, "size mismatch.*original1.*'x'"),
        (OLD_NORMED | {"0.weight_v": rand(2, 3).double()}, "original1' is float64"),
        ({"0.weight_v": rand(2, 3), "0.bias": rand(2)}, "Missing.*original0.*Not in.*weight_v"),
        ({"other": rand(2)}, "No name matches"),
    ],
)
def test_a_mismatch_leaves_the_module_as_it_was(saved, state, words):
    module = normed()
    was = copy.deepcopy(module.state_dict())
    with pytest.raises(fetchd.MismatchError, match=f"is unchanged.*{words}"):
        fetchd.load_into_sync(module, saved(state))
    assert_same(module, was)
    assert not module._load_state_dict_post_hooks


def test_a_mismatch_admits_what_hooks_may_have_done(saved):
    with pytest.raises(fetchd.MismatchError, match="may have changed"):
        fetchd.load_into_sync(Afterwards(3, 2), saved(LINEAR | {"x": rand(1)}))


def test_a_wrapper_hides_no_missing_weight(saved):
    with pytest.raises(fetchd.MismatchError, match=r"Missing from the checkpoint .*: 'weight'"):
        fetchd.load_into_sync(checkpoint_wrapper(nn.Linear(3, 2)), saved({"bias": rand(2)}))


def test_computed_values_are_not_narrowed_unasked(saved):
    path, module = saved({"fused": rand(2, 4) * 1e6}), before(split)().half()
    with pytest.raises(fetchd.MismatchError, match="would lose values"):
        fetchd.load_into_sync(module, path)
    with pytest.raises(fetchd.FormatError, match="float16 ends"):
        fetchd.load_into_sync(module, path, dtype="float16")


def test_ties_hold_and_must_agree(saved):
    def tied():
        module = two_biases()
        module["b"] = module["a"]
        return module

    module = before(lambda _, state: state.update(b=state.pop("old")), tied)()
    assert fetchd.load_into_sync(module, saved({"old": rand(2)})).tied == {"a": "b"}
    assert module["a"].equal(rand(2))
    with pytest.raises(fetchd.MismatchError, match="tied in the target, but differ"):
        fetchd.load_into_sync(module, saved({"old": rand(2), "a": -rand(2)}))


def test_the_keywords_apply_around_the_hooks(saved):
    state = {f"net.{name}": t for name, t in OLD_NORMED.items()} | {"net.0.weight_v": rand(4, 3)}
    module = normed()
    scale = module[0].parametrizations.weight.original0.clone()
    slices = {"net.0.weight_v": slice(2, 4)}
    fetchd.load_into_sync(module, saved(state), prefix="net.", ignore="*.original0", slices=slices)
    assert module[0].parametrizations.weight.original1.equal(rand(4, 3)[2:])
    assert module[0].parametrizations.weight.original0.equal(scale)


def test_damage_that_a_hook_meets_is_an_integrity_error(tmp_path):
    np.savez(path := tmp_path / "w.npz", fused=rand(2, 4).numpy())
    path.write_bytes(path.read_bytes().replace(rand(2, 4).numpy().tobytes(), bytes(32)))
    with pytest.raises(fetchd.IntegrityError, match="fused"):
        fetchd.load_into_sync(before(split)(), path)


@pytest.mark.parametrize("prefix", ["", "model."])
@pytest.mark.parametrize(
    ("save", "name"), [(torch.save, "w.pt"), (fetchd.save_checkpoint_sync, "w.npz")]
)
def test_a_stated_version_spares_its_migration(origin, tmp_path, save, name, prefix):
    state = nn.Sequential(Versioned()).state_dict()
    save({"model": state} if prefix else state, tmp_path / name)
    for source in (tmp_path / name, origin.add(name, tmp_path / name)):
        fetchd.load_into_sync(module := nn.Sequential(Versioned()), source, prefix=prefix)
        assert_same(module, state)


def test_usual_versions_add_nothing_to_an_npz(tmp_path):
    state = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1)).state_dict()
    with np.load(fetchd.save_checkpoint_sync(state, tmp_path / "w.npz")) as arrays:
        assert list(arrays) == list(state)
