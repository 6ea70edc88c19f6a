"""What `load_into` needs to know of the thing that it fills, whatever the framework."""

from collections.abc import Container, Hashable, Mapping
from typing import TYPE_CHECKING, Protocol

import msgspec

from fetchd.loader.reader import WeightsFile
from fetchd.model.plan import Wanted
from fetchd.model.tensors import StoredTensor, TensorInfo

if TYPE_CHECKING:
    from fetchd.loader.torch.ranks import Ranks


class ModelTensor(msgspec.Struct, frozen=True, gc=False):
    dtype: str
    shape: tuple[int, ...]
    identity: Hashable  # Equal for tied tensors.
    is_meta: bool = False


class ModelTensors(msgspec.Struct, frozen=True):
    """The tensors that a model has, and the names that need not match."""

    tensors: dict[str, ModelTensor]
    may_be_missing: Wanted
    may_be_unexpected: Wanted
    unsaved_on_meta: list[str] = []  # No checkpoint fills these, and they have no values.


class Pairing(msgspec.Struct, frozen=True):
    """Where a checkpoint's tensors go."""

    target: ModelTensors
    stored: dict[str, StoredTensor]  # By the target's name.
    strays: dict[str, str]  # The checkpoint's names that have no place, by what they became.
    made: list[TensorInfo] = []  # The target's names for which its own hooks computed values,
    excused: Container[str] = ()  # and those for which they want none.
    uses_any: bool = False  # They took something from the checkpoint.
    refusal: str = ""
    has_touched: bool = False  # Those hooks may have changed the target.


def pair_by_name(offered: Mapping[str, StoredTensor], target: ModelTensors) -> Pairing:
    stored = {name: tensor for name, tensor in offered.items() if name in target.tensors}
    strays = {name: tensor.name for name, tensor in offered.items() if name not in stored}
    return Pairing(target, stored, strays)


class Receiver(Protocol):
    """A model, or a dict that stands for one."""

    def describe(self) -> ModelTensors: ...

    def offered(self, file: WeightsFile) -> list[StoredTensor]:
        """The file's tensors as this framework counts them."""

    def pair(
        self,
        file: WeightsFile,
        offered: dict[str, StoredTensor],
        target: ModelTensors,
        keeps: Wanted,
    ) -> Pairing:
        """`target` is what `describe` gave."""

    def fill(
        self, file: WeightsFile, sources: dict[str, StoredTensor], ranks: "Ranks | None"
    ) -> None:
        """Copy each of `sources` into the target's tensor of that name."""


def is_private(name: str) -> bool:
    """go4ml names inputs and the like "_input", and never saves them."""
    return name.startswith("_") and "." not in name
