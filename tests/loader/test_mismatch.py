"""What a MismatchError says, and that what it suggests works when it is pasted."""

import pickle

import numpy as np
import pytest

import fetchd

LEAVES = ("dense.weight", "dense.bias", "LayerNorm.weight", "LayerNorm.bias")
NAMES = [f"encoder.layer.{number}.{leaf}" for number in range(100) for leaf in LEAVES]


def old_spelling(name):
    return name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")


def numbered(names):
    return {name: np.full(2, number + 1, "f4") for number, name in enumerate(names)}


def zeros(names):
    return {name: np.zeros(2, "f4") for name in names}


@pytest.fixture
def refusal(tmp_path, cache_dir):
    def load(tensors, target, **keywords):
        path = fetchd.save_checkpoint_sync(tensors, tmp_path / "m.safetensors")
        with pytest.raises(fetchd.MismatchError) as raised:
            fetchd.load_into_sync(target, path, **keywords)
        assert len(str(raised.value)) < 1500
        return raised.value

    return load


@pytest.mark.parametrize(
    ("stored", "wanted", "code"),
    [
        ("module.{}".format, str, "prefix='module.'"),
        (str, "_orig_mod.{}".format, "prefix='_orig_mod.'"),
        ("state_dict.module.{}".format, str, "prefix='state_dict.module.'"),
        ("module.{}".format, "_orig_mod.{}".format, ".replace('module.', '_orig_mod.')"),
        (old_spelling, str, ".replace('.gamma', '.weight').replace('.beta', '.bias')"),
        (str, old_spelling, ".replace('LayerNorm.bias', 'LayerNorm.beta')"),
        (lambda name: f"bert.{old_spelling(name)}", str, "prefix='bert.', rename="),
        (lambda name: name.replace("dense.", "dense._orig_mod."), str, "('_orig_mod.', '')"),
        ("it's\n[1]\\.{}".format, str, "prefix="),
    ],
)
def test_the_suggestion_can_be_pasted(refusal, tmp_path, stored, wanted, code):
    error = refusal(numbered(map(stored, NAMES)), zeros(map(wanted, NAMES)))
    pasted = str(error).partition("To make it fit, pass: ")[2]
    assert code in pasted
    for keywords in (eval(f"dict({pasted})"), pickle.loads(pickle.dumps(error)).suggestion):
        target = zeros(map(wanted, NAMES))
        fetchd.load_into_sync(target, tmp_path / "m.safetensors", **keywords)
        assert [array[0] for array in target.values()] == list(range(1, 401))


def test_the_message_has_counts_and_the_attributes_have_all(refusal):
    others = [f"other_{number}" for number in range(1000)]
    error = refusal(numbered(others), zeros(NAMES))
    assert "Missing from the checkpoint (400 of 400): 'encoder.layer.0.dense.weight'," in str(error)
    assert "and 997 more." in str(error)
    assert (error.missing, sorted(error.unexpected)) == (NAMES, sorted(others))
    assert error.suggestion is None


def test_many_shapes_and_long_names_are_cut_short(refusal):
    names = [name * 50 for name in NAMES]
    error = refusal(numbered(names), {name: np.zeros(3, "f4") for name in names})
    assert len(error.problems) == 400
    assert "has 397 more" in str(error)


def test_what_a_suggestion_leaves_out_is_named(refusal, tmp_path):
    target = zeros([*NAMES, "head.weight", "head.bias"])
    error = refusal(numbered([*map(old_spelling, NAMES), "cls.a.bias", "cls.b"]), target)
    assert "skips 'cls.a.bias', 'cls.b', and loads nothing into 'head.weight'," in str(error)
    assert error.suggestion["ignore"] == ["cls.*", "head.*"]
    fetchd.load_into_sync(target, tmp_path / "m.safetensors", **error.suggestion)
    assert [array[0] for array in target.values()] == [*range(1, 401), 0, 0]


def test_what_would_not_fit_is_not_suggested(refusal):
    target = zeros(NAMES) | {NAMES[7]: np.zeros(3, "f4")}
    error = refusal(numbered(map("module.{}".format, NAMES)), target)
    assert error.suggestion is None
    assert f"with prefix='module.', but: {NAMES[7]!r} has shape (2,)" in str(error)


def test_a_smaller_model_is_not_made_to_fit(refusal):
    error = refusal(numbered(map("module.{}".format, NAMES[:300])), zeros(NAMES))
    assert error.suggestion is None
    assert "prefix='module.', but: It still lacks 'encoder.layer.75." in str(error)


def test_no_choice_is_made_between_two_copies(refusal):
    both = [f"{copy}.{name}" for copy in ("ema", "model") for name in NAMES]
    error = refusal(numbered(both), zeros(NAMES))
    assert "prefix='ema.' or with prefix='model.'" in str(error)
    assert error.suggestion is None


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [("query.weight", "key.weight"), ("h.0.fc.weight", "h.1.fc.weight"), ("a.kernel", "a.weight")],
)
def test_layers_are_not_paired_for_their_shapes(refusal, stored, wanted):
    assert refusal(numbered([stored]), zeros([wanted])).suggestion is None


def test_a_wrong_prefix_is_corrected(refusal):
    assert refusal(numbered(NAMES), zeros(NAMES), prefix="module.").suggestion == {"prefix": ""}
