"""`load_checkpoint`: the choice of a framework, and the dict of tensors that it returns."""

import functools
import importlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

from fetchd.errors import DeviceError, UsageError
from fetchd.loader.options import Options, tidy_device
from fetchd.loader.quantized import QuantizedFile, open_weights
from fetchd.loader.reader import WeightsFile
from fetchd.model import graph
from fetchd.model.arrays import Array, dtype_name
from fetchd.model.graph import Graph
from fetchd.model.local import Weights
from fetchd.model.tensors import BLOCK_TYPES, STRING, TensorInfo

if TYPE_CHECKING:
    from fetchd.loader.torch.ranks import Ranks
    from fetchd.model.overview import Overview


FRAMEWORKS = {"numpy": "numpy", "torch": "torch.load", "jax": "jax"}  # Each one's module here.
OTHER_NAMES = {"np": "numpy", "pt": "torch", "pytorch": "torch", "flax": "jax"}


class Checkpoint(dict[str, Any]):
    """Tensors by name, in the checkpoint's order.

    It pickles as a plain `OrderedDict`, so what `torch.save` writes loads without fetchd.
    `jax.tree.map` takes it as it is. Other tree functions, such as `torch.func.grad`, want
    `dict(checkpoint)`.
    """

    _entry: Weights
    _find_path: Callable[[], Path]

    @classmethod
    def of(cls, entry: Weights, tensors: Mapping[str, Any], find_path: Callable[[], Path]) -> Self:
        # The constructor stays dict's, which libraries call when they map over a container.
        checkpoint = cls(tensors)
        checkpoint._entry = entry
        checkpoint._find_path = functools.cache(find_path)
        return checkpoint

    @property
    def path(self) -> Path:
        """A cached npz of just these tensors. If there is none, this blocks while it is made.

        Casts and slices do not apply to it. With a read-only cache it is a temporary file, which
        goes when the process ends.
        """
        return self._find_path()

    @property
    def metadata(self) -> dict[str, Any]:
        return self._entry.metadata

    @property
    def files(self) -> dict[str, Path]:
        """The cached side files, such as config.json, by name."""
        return self._entry.files

    @property
    def stale(self) -> bool:
        """True if the origin gave no answer, and this is the last good copy."""
        return self._entry.stale

    @property
    def graph(self) -> Graph | None:
        return self._entry.graph

    def nested(self) -> dict[Any, Any]:
        """The nested state that `save_checkpoint` was given. Any other file's is a flat dict."""
        from fetchd.formats.nested import STRUCTURE, unflatten

        if STRUCTURE not in self.metadata:
            return dict(self)
        state: dict[Any, Any] = unflatten(self.metadata[STRUCTURE], self, self._entry.source)
        return state

    def resolve(self, name: str, contexts: Iterable[str] = ()) -> Any:
        """The tensor that a graph calls `name`, such as "conv1/kernel:0"."""
        return graph.resolve(self, name, contexts)

    def param(
        self,
        node: str,
        *,
        attr: str | None = None,
        input: int | None = None,  # noqa: A002
        default: Any = None,
    ) -> Any:
        """A node's attribute `attr`, or else the value of its constant `input`, or `default`."""
        return graph.param(self.graph, self, node, attr=attr, input=input, default=default)

    def __repr__(self) -> str:
        return self._overview().text()

    def _repr_html_(self) -> str:
        return self._overview().html()

    def _overview(self) -> "Overview":
        """Of what it holds now, which casts, slices and the caller's edits may have changed."""
        from fetchd.model.overview import Overview
        from fetchd.model.summary import ties_of

        tensors = [_info_of(str(name), value) for name, value in self.items()]
        if not (entry := getattr(self, "_entry", None)):  # A library has mapped over it.
            return Overview("Checkpoint", "", tensors)
        return Overview("Checkpoint", entry.source, tensors, ties_of(entry, self), entry.stale)

    def copy(self) -> Self:
        twin = type(self)(self)
        vars(twin).update(vars(self))
        return twin

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = self.copy()
        twin.update(deepcopy(dict(self), memo))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())


def _info_of(name: str, value: Any) -> TensorInfo:
    try:
        shape, dtype, nbytes = tuple(map(int, value.shape)), value.dtype, int(value.nbytes)
    except (AttributeError, RuntimeError, TypeError):  # It is no tensor, or a sparse one.
        return TensorInfo(name, type(value).__name__, (0,), 0)
    kind = dtype_name(dtype) if getattr(dtype, "names", None) else str(dtype).removeprefix("torch.")
    if block := BLOCK_TYPES.get(kind):
        shape = (*shape[:-1], *(count * block.block_items for count in shape[-1:]))
    return TensorInfo(name, STRING if kind == "object" else kind, shape, nbytes)


class Framework(Protocol):
    """A framework, and a device that it is known to have."""

    name: str
    can_map: bool  # Its tensors can stay in a map of their file.

    def load(self, file: WeightsFile, ranks: "Ranks | None") -> dict[str, Any]:
        """Every tensor of the file, in the checkpoint's order."""

    def put(self, array: Array) -> Any:
        """An array as a tensor on the device. It may share the array's memory."""


def choose_framework(name: str, device: Any) -> Framework:
    spelling = str(name).strip().lower()
    framework = OTHER_NAMES.get(spelling, spelling)
    if framework not in FRAMEWORKS:
        raise UsageError(f"Unknown framework {name!r}. Choose from {', '.join(FRAMEWORKS)}.")
    try:
        importlib.import_module(framework)
    except ImportError as error:
        message = f"Cannot import {framework} ({error}). Run: pip install {framework}"
        raise DeviceError(message) from None
    module = importlib.import_module(f"fetchd.loader.{FRAMEWORKS[framework]}")
    chosen: Framework = module.on_device(tidy_device(device))
    return chosen


def load_entry(
    framework: Framework, options: Options, entry: Weights, ranks: "Ranks | None" = None
) -> dict[str, Any]:
    with open_weights(entry, options) as file:
        # Only numpy has a type for quantized blocks, so with any framework they are its arrays.
        blocks = file.set_blocks_aside() if isinstance(file, QuantizedFile) else {}
        tensors = framework.load(file, ranks)
    if not blocks:
        return tensors
    tensors |= blocks
    return {tensor.name: tensors[tensor.name] for tensor in entry.stored}
