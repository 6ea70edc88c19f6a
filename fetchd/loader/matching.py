"""Tells how a checkpoint's tensors fit a target's, by their names, shapes, dtypes and ties."""

from collections import defaultdict
from collections.abc import Callable

import msgspec
import numpy as np

from fetchd.loader.options import shape_of
from fetchd.loader.reader import WeightsFile
from fetchd.loader.receiver import ModelTensor, ModelTensors, Pairing
from fetchd.model.plan import Wanted
from fetchd.model.tensors import BLOCK_TYPES, DTYPES, StoredTensor, TensorInfo, is_float


class Rules(msgspec.Struct, frozen=True):
    """How the caller wants names to be matched."""

    strict: bool
    prefix: str
    rename: Callable[[str], str | None]
    keeps: Wanted


class Findings(msgspec.Struct, frozen=True):
    sources: dict[str, StoredTensor]  # By the target's name, with one name for each tie.
    tied: dict[str, str]
    missing: list[str]
    unexpected: list[str]
    on_meta: list[str]  # These would be left without values.
    problems: list[str]  # A sentence for each other difference.
    matches_nothing: bool

    def allows(self, rules: Rules) -> bool:
        names_differ = rules.strict and (self.missing or self.unexpected)
        return not (self.problems or self.on_meta or self.matches_nothing or names_differ)


def examine(file: WeightsFile, pairing: Pairing, rules: Rules, clashes: list[str]) -> Findings:
    target, pairs, made = pairing.target, pairing.stored, {t.name: t for t in pairing.made}
    problems = [*clashes, pairing.refusal]
    problems += (_misfit(file, n, t, target.tensors[n]) for n, t in pairs.items())
    problems += (_misfit(file, n, t, target.tensors[n]) for n, t in made.items())
    sources, tied, conflicts = _untie(file, pairs, target)
    filled = {*sources, *tied, *made}
    unfilled = [name for name in target.tensors if name not in filled]
    needed = (name for name in unfilled if name not in pairing.excused)
    strays = ((new, old) for new, old in pairing.strays.items() if rules.keeps(new))
    on_meta = [name for name in unfilled if target.tensors[name].is_meta] + target.unsaved_on_meta
    return Findings(
        sources,
        tied,
        [name for name in needed if rules.keeps(name) and not target.may_be_missing(name)],
        [old for new, old in strays if not any(map(target.may_be_unexpected, (new, old)))],
        [] if pairing.refusal else on_meta,
        list(filter(None, problems + conflicts)),
        not (pairs or pairing.uses_any or pairing.refusal),
    )


def offers(
    stored: list[StoredTensor], target: ModelTensors, rules: Rules
) -> tuple[dict[str, StoredTensor], list[str]]:
    """The checkpoint's tensors under the names that they would have in the target."""
    renamed = [(rules.rename(tensor.name), tensor) for tensor in stored if rules.keeps(tensor.name)]
    named = [(name, tensor) for name, tensor in renamed if name is not None]
    if prefix := rules.prefix:
        stripped = [(name[len(prefix) :], t) for name, t in named if name.startswith(prefix)]
        added = [(prefix + name, tensor) for name, tensor in named]
        ways = filter(None, (stripped, added))
        named = max(ways, key=lambda way: sum(n in target.tensors for n, _ in way), default=[])
    offered: dict[str, StoredTensor] = {}
    problems = []
    for name, tensor in named:
        if rules.keeps(name) and offered.setdefault(name, tensor) is not tensor:
            problems.append(f"{offered[name].name!r} and {tensor.name!r} both become {name!r}.")
    return offered, problems


def _misfit(file: WeightsFile, name: str, tensor: TensorInfo, place: ModelTensor) -> str:
    shape = tensor.shape
    if isinstance(tensor, StoredTensor):
        shape = shape_of(tensor, file.windows.get(tensor.name))
    dtype = file.options.final_dtype(tensor.dtype)
    if dtype in BLOCK_TYPES and is_float(place.dtype):
        return f'{name!r} is {dtype} (dtype="{place.dtype}" dequantizes it).'
    found = []
    if shape != place.shape:
        found.append(
            f"{name!r} has shape {shape} in the checkpoint and {place.shape} in the target."
        )
    takes_the_cast = place.is_meta and file.options.dtype and is_float(place.dtype)
    if not holds(place.dtype, dtype) and not (takes_the_cast and is_float(dtype)):
        can_cast = is_float(dtype) and is_float(place.dtype)
        hint = f' (dtype="{place.dtype}" allows that)' if can_cast else ""
        found.append(f"{name!r} is {dtype}, and would lose values as {place.dtype}{hint}.")
    return " ".join(found)


def holds(wide: str, narrow: str) -> bool:
    """Is every value of `narrow` one of `wide`?"""
    if wide == narrow:
        return True
    if wide not in DTYPES or narrow not in DTYPES:
        return False
    if DTYPES[wide].npy is None:
        return wide == "bfloat16" and DTYPES[narrow].bits <= 8
    if DTYPES[narrow].npy is None:
        has_wide_range = narrow in ("bfloat16", "float8_e8m0fnu")
        return holds(wide, "float32" if has_wide_range else "float16")
    # numpy calls it safe to round 64-bit integers to floats.
    return narrow not in ("int64", "uint64") and bool(np.can_cast(narrow, wide))


def _untie(
    file: WeightsFile, pairs: dict[str, StoredTensor], target: ModelTensors
) -> tuple[dict[str, StoredTensor], dict[str, str], list[str]]:
    """Choose one source for each set of tied names. Any others must hold the same values."""
    ties = defaultdict(list)
    for name, place in target.tensors.items():
        ties[place.identity].append(name)

    def values(name: str) -> object:
        return pairs[name].dtype, file.crc_of(pairs[name]), file.windows.get(pairs[name].name)

    sources, problems = {}, []
    tied: dict[str, str] = {}
    for names in ties.values():
        given = [name for name in names if name in pairs]
        if not given:
            continue
        first = given[0]
        sources[first] = pairs[first]
        tied |= {name: first for name in names if name != first}
        problems += [
            f"{first!r} and {name!r} are tied in the target, but differ in the checkpoint."
            for name in given[1:]
            if values(name) != values(first)
        ]
    return sources, tied, problems
