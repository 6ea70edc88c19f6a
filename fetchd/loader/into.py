"""`load_into`: pairs a checkpoint's tensors with a target's, and fills those in place."""

import reprlib
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from fetchd.errors import UsageError
from fetchd.loader.matching import Rules as Rules
from fetchd.loader.matching import examine, offers
from fetchd.loader.numpy import fill_arrays, on_device
from fetchd.loader.options import Options, tidy_device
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
from fetchd.model.tensors import STRING, StoredTensor
from fetchd.wording import ShortRepr

if TYPE_CHECKING:
    from fetchd.loader.torch.ranks import Ranks


Rename = Mapping[str, str | None] | Callable[[str], str | None]


class LoadReport(ShortRepr, msgspec.Struct, frozen=True):
    """What `load_into` did not simply copy."""

    missing: list[str]  # The target's names that nothing was loaded into.
    unexpected: list[str]  # The checkpoint's names that have no place in the target.
    tied: dict[str, str]  # A name of the target to the one whose loading filled it too.

    def __repr__(self) -> str:
        brief = reprlib.Repr()
        brief.maxlevel, brief.maxstring = 1, 120
        fields = (f"{name}={brief.repr(getattr(self, name))}" for name in self.__struct_fields__)
        return f"{type(self).__name__}({', '.join(fields)})"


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
    advice = "The target comes first." if isinstance(target, str) else "Use load_checkpoint."
    raise UsageError(
        "load_into(target, url) fills a torch module, a dict of torch tensors or a dict of numpy "
        f"arrays, and this {type(target).__name__} is none of them. {advice}"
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
    target, stored = receiver.describe(), receiver.offered(file)
    offered, clashes = offers(stored, target, rules)
    pairing = receiver.pair(file, offered, target, rules.keeps)
    found = examine(file, pairing, rules, clashes)
    if not found.allows(rules):
        from fetchd.loader.mismatch import mismatch_error

        raise mismatch_error(file, stored, pairing, rules, found)
    return Match(found.sources, LoadReport(found.missing, found.unexpected, found.tied))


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
