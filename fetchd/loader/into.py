"""`load_into`: pairs a checkpoint's tensors with a target's, and fills those in place."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from fetchd.errors import MismatchError, UsageError
from fetchd.loader.numpy import fill_arrays, on_device
from fetchd.loader.options import Options, shape_of, tidy_device
from fetchd.loader.quantized import open_weights
from fetchd.loader.reader import WeightsFile
from fetchd.loader.receiver import (
    ModelTensor,
    ModelTensors,
    Pairing,
    Receiver,
    is_private,
    pair_by_name,
)
from fetchd.model.arrays import Array, dtype_name
from fetchd.model.local import Weights
from fetchd.model.plan import Wanted
from fetchd.model.request import Selection
from fetchd.model.tensors import BLOCK_TYPES, DTYPES, STRING, StoredTensor, TensorInfo, is_float

if TYPE_CHECKING:
    from fetchd.loader.torch.ranks import Ranks


Rename = Mapping[str, str | None] | Callable[[str], str | None]


class LoadReport(msgspec.Struct, frozen=True):
    """What `load_into` did not simply copy."""

    missing: list[str]  # The target's names that nothing was loaded into.
    unexpected: list[str]  # The checkpoint's names that have no place in the target.
    tied: dict[str, str]  # A name of the target to the one whose loading filled it too.


class Rules(msgspec.Struct, frozen=True):
    """How the caller wants names to be matched."""

    strict: bool
    prefix: str
    rename: Callable[[str], str | None]
    keeps: Wanted


class Match(msgspec.Struct, frozen=True):
    sources: dict[str, StoredTensor]  # By the target's name, with one name for each tie.
    report: LoadReport


def check_rules(strict: bool, prefix: str, rename: Rename | None, ignore: Iterable[str]) -> Rules:
    table = rename if isinstance(rename, Mapping) else {}
    if rename is not None and rename is not table and not callable(rename):
        raise UsageError("rename must be a dict or a function, from old names to new.")
    globs = (ignore,) if isinstance(ignore, str) else tuple(ignore or ())
    return Rules(
        strict,
        prefix or "",
        rename if callable(rename) else lambda name: table.get(name, name),
        Selection(exclude=globs).matcher(),
    )


def receiver_for(target: Any, device: Any) -> Receiver:
    device = tidy_device(device)
    values = list(target.values()) if isinstance(target, Mapping) else None
    if values is not None and all(isinstance(value, np.ndarray) for value in values):
        on_device(device)
        return _Arrays(target)
    torch = sys.modules.get("torch")  # Whoever holds one of its objects has imported it.
    if torch and (
        isinstance(target, torch.nn.Module)
        or (values and all(isinstance(value, torch.Tensor) for value in values))
    ):
        from fetchd.loader.torch.into import TorchReceiver

        return TorchReceiver(target, device)
    raise UsageError(
        "load_into(target, url) fills a torch module, a dict of torch tensors or a dict of numpy "
        f"arrays, and this {type(target).__name__} is none of them. Use load_checkpoint."
    )


def load_entry_into(
    receiver: Receiver, rules: Rules, options: Options, entry: Weights, ranks: "Ranks | None" = None
) -> LoadReport:
    with open_weights(entry, options) as file:
        found = match(file, receiver, rules)
        receiver.fill(file, found.sources, ranks)
    return found.report


def match(file: WeightsFile, receiver: Receiver, rules: Rules) -> Match:
    """Raises MismatchError, with every difference, unless the load can go ahead."""
    target = receiver.describe()
    offered, problems = _offers(receiver.offered(file), target, rules)
    pairing = receiver.pair(file, offered, target, rules.keeps)
    target, pairs, made = pairing.target, pairing.stored, {t.name: t for t in pairing.made}
    problems += filter(None, [pairing.refusal])
    problems += filter(None, (_misfit(file, n, t, target.tensors[n]) for n, t in pairs.items()))
    problems += filter(None, (_misfit(file, n, t, target.tensors[n]) for n, t in made.items()))
    sources, tied, conflicts = _untie(file, pairs, target)
    filled = {*sources, *tied, *made}
    unfilled = [name for name in target.tensors if name not in filled]
    needed = (name for name in unfilled if name not in pairing.excused)
    missing = [name for name in needed if rules.keeps(name) and not target.may_be_missing(name)]
    strays = ((new, old) for new, old in pairing.strays.items() if rules.keeps(new))
    unexpected = [old for new, old in strays if not any(map(target.may_be_unexpected, (new, old)))]
    on_meta = [name for name in unfilled if target.tensors[name].is_meta] + target.unsaved_on_meta

    problems += conflicts
    is_hopeless = not (pairs or pairing.uses_any or pairing.refusal)
    if is_hopeless:
        problems.insert(0, "No name matches; prefix= or rename= can map one naming to the other.")
    if rules.strict or is_hopeless:
        problems += _listed("Missing from the checkpoint", missing)
        problems += _listed("Not in the target", unexpected)
    if not pairing.refusal:
        title = "Would be left on the meta device, so build them on a real one"
        problems += _listed(title, on_meta)
    if problems:
        source = file.entry.source
        state = "its own hooks may have changed" if pairing.has_touched else "is unchanged"
        message = f"{source} does not fit the target, which {state}. {' '.join(problems)}"
        raise MismatchError(message, url=source)
    return Match(sources, LoadReport(missing, unexpected, tied))


def _listed(title: str, names: list[str]) -> list[str]:
    return [f"{title}: {', '.join(map(repr, names))}."] if names else []


def _offers(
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


class _Arrays:
    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays
        for name, array in arrays.items():
            if not array.flags.writeable:
                raise UsageError(f"The target's array {name!r} is read-only.", variable=name)

    def describe(self) -> ModelTensors:
        tensors = {name: _describe(array) for name, array in self._arrays.items()}
        return ModelTensors(tensors, is_private, lambda _: False)

    def offered(self, file: WeightsFile) -> list[StoredTensor]:
        return file.stored

    def pair(
        self,
        file: WeightsFile,
        offered: dict[str, StoredTensor],
        target: ModelTensors,
        keeps: Wanted,
    ) -> Pairing:
        return pair_by_name(offered, target)

    def fill(
        self, file: WeightsFile, sources: dict[str, StoredTensor], ranks: "Ranks | None"
    ) -> None:
        arrays = {tensor.name: self._arrays[name] for name, tensor in sources.items()}
        fill_arrays(file, list(sources.values()), arrays, ranks)


def _describe(array: Array) -> ModelTensor:
    dtype = STRING if array.dtype.hasobject else dtype_name(array.dtype)
    memory = (array.ctypes.data, array.shape, array.strides, dtype)
    return ModelTensor(dtype, array.shape, memory if array.size else id(array))
