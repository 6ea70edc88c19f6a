"""Loads into tensors that already exist, with no second copy of them in memory."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from fetchd.errors import UsageError
from fetchd.loader.files import WeightsFile
from fetchd.loader.for_numpy import fill_arrays, on_device
from fetchd.loader.matching import LoadReport, Match, Rules, Slot, Target, match
from fetchd.loader.options import Options, tidy_device
from fetchd.model.arrays import Array, dtype_name
from fetchd.model.dtypes import STRING
from fetchd.model.entry import Entry
from fetchd.model.tensors import StoredTensor

if TYPE_CHECKING:
    from fetchd.loader.ranks import Ranks


class Receiver(Protocol):
    """A model, or a dict that stands for one."""

    def describe(self) -> Target: ...

    def offered(self, file: WeightsFile) -> list[StoredTensor]:
        """The file's tensors as this framework counts them."""

    def fill(self, file: WeightsFile, found: Match, ranks: "Ranks | None") -> None: ...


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
        from fetchd.loader.into_torch import TorchReceiver

        return TorchReceiver(target, device)
    raise UsageError(
        "load_into(target, url) fills a torch module, a dict of torch tensors or a dict of numpy "
        f"arrays, and this {type(target).__name__} is none of them. Use load_checkpoint."
    )


def load_entry_into(
    receiver: Receiver, rules: Rules, options: Options, entry: Entry, ranks: "Ranks | None" = None
) -> LoadReport:
    with WeightsFile(entry, options) as file:
        found = match(file, receiver.offered(file), receiver.describe(), rules)
        receiver.fill(file, found, ranks)
    return found.report


def is_private(name: str) -> bool:
    """go4ml names inputs and the like "_input", and never saves them."""
    return name.startswith("_") and "." not in name


class _Arrays:
    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays
        for name, array in arrays.items():
            if not array.flags.writeable:
                raise UsageError(f"The target's array {name!r} is read-only.", variable=name)

    def describe(self) -> Target:
        slots = {name: _slot(array) for name, array in self._arrays.items()}
        return Target(slots, is_private, lambda _: False)

    def offered(self, file: WeightsFile) -> list[StoredTensor]:
        return file.entry.stored

    def fill(self, file: WeightsFile, found: Match, ranks: "Ranks | None") -> None:
        arrays = {tensor.name: self._arrays[name] for name, tensor in found.sources.items()}
        fill_arrays(file, list(found.sources.values()), arrays, ranks)


def _slot(array: Array) -> Slot:
    dtype = STRING if array.dtype.hasobject else dtype_name(array.dtype)
    memory = (array.ctypes.data, array.shape, array.strides, dtype)
    return Slot(dtype, array.shape, memory if array.size else id(array))
