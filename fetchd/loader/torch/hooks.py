"""Runs a module's own `load_state_dict`, to learn where its hooks send each tensor.

The hooks get tensors of the right shapes that are read from the file only if their values are used,
and copies into the module are noted and put off. So a hook that renames costs no memory, and the
module is unchanged until all has been checked. A hook that looks at a weight gets it loaded first.

Hooks are told their module's `_version` if the checkpoint has it, as a PyTorch file or an npz from
`save_checkpoint` may. Otherwise, as with torch's own load, they take it for the oldest kind.
"""

import contextlib
import copy
import warnings
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fetchd.errors import FetchdError, UsageError
from fetchd.formats.cast import fitted, may_overflow
from fetchd.loader.options import shape_of
from fetchd.loader.reader import WeightsFile
from fetchd.loader.torch.identity import identity_of, is_plain, storage_of
from fetchd.loader.torch.load import fill_tensors
from fetchd.loader.torch.pipeline import CPU
from fetchd.model.plan import Wanted
from fetchd.model.tensors import StoredTensor, any_dtype_name

Value = StoredTensor | torch.Tensor  # As it is in the file, or as a hook made it.

# The norms only excuse or refuse names, which `match` does too.
_USUAL_LOADS = {kind._load_from_state_dict for kind in (nn.Module, _NormBase, _InstanceNorm)}
# Attributes are views or facts, and neither they nor these methods touch a value.
_BLIND = {
    *("__get__", "__len__", "__hash__", "detach", "dim", "element_size", "is_complex"),
    *("is_contiguous", "is_floating_point", "ndimension", "nelement", "numel", "size", "stride"),
}


def has_hooks(root: nn.Module) -> bool:
    """Could `load_state_dict` do other than copy each tensor to its name?"""
    return _function(root.load_state_dict) is not nn.Module.load_state_dict or any(
        module._load_state_dict_pre_hooks
        or module._load_state_dict_post_hooks
        or _function(module._load_from_state_dict) not in _USUAL_LOADS
        for module in root.modules()
    )


def _function(method: Any) -> Any:
    return getattr(method, "__func__", method)


class Rehearsal(TorchFunctionMode):
    """One `load_state_dict`, of which every operation on a tensor passes through here."""

    def __init__(self, file: WeightsFile, state: Mapping[str, torch.Tensor], keeps: Wanted) -> None:
        super().__init__()
        self.given: dict[Hashable, list[Value]] = {}  # By identity. Tied names give several.
        self.missing: list[str] | None = None  # Both as torch says, if it gets that far.
        self.unexpected: list[str] = []
        self.refusal = ""
        self.has_touched = False
        self.used: set[str] = set()  # The checkpoint's names.
        self._file = file
        self._held = [tensor.detach() for tensor in state.values()]  # No identity is used again.
        self._storages = set(map(storage_of, self._held))
        self._identities = set(map(identity_of, self._held))
        self._wanted = {identity_of(tensor) for name, tensor in state.items() if keeps(name)}
        self._unread: dict[int, tuple[torch.Tensor, StoredTensor]] = {}  # By storage.
        self._put_off: dict[int, dict[Hashable, torch.Tensor]] = defaultdict(dict)  # The same.
        self._destinations: dict[str, Hashable] = {}
        self._failure: FetchdError | None = None

    def run(self, module: Any, offered: Mapping[str, StoredTensor]) -> None:
        tensors: Any = OrderedDict(
            (name, self._stand_in(tensor)) for name, tensor in offered.items()
        )
        tensors._metadata = _versions_for(offered, self._file.entry.annotations.module_versions)
        with module.register_load_state_dict_post_hook(self._note_keys), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*to a meta parameter")
            try:
                with self:
                    module.load_state_dict(tensors, strict=False)
            except Exception as error:
                self.refusal = " ".join(f"Its load_state_dict raised {error!r}.".split(r"\n\t"))
        if self._failure:  # torch turns whatever a copy raises into text.
            raise self._failure
        del tensors
        self._read_kept()
        self._load_replaced(module)

    def is_put_off(self, tensor: torch.Tensor) -> bool:
        return identity_of(tensor) in self._put_off.get(storage_of(tensor), ())

    def _note_keys(self, _: nn.Module, keys: Any) -> None:
        self.missing, self.unexpected = keys.missing_keys, keys.unexpected_keys

    def _stand_in(self, stored: StoredTensor) -> torch.Tensor:
        """Its memory is never touched unless it is read."""
        shape = shape_of(stored, self._file.windows.get(stored.name))
        tensor = torch.empty(shape, dtype=getattr(torch, stored.dtype), device=CPU)
        self._unread[storage_of(tensor)] = tensor.detach(), stored
        return tensor

    def _read_kept(self) -> None:
        """A hook may have kept a tensor without looking at it."""
        unread = [
            (weakref.ref(tensor.untyped_storage()), tensor.dtype, tensor.shape, stored)
            for tensor, stored in self._unread.values()
        ]
        self._unread.clear()
        for reference, dtype, shape, stored in unread:
            if (storage := reference()) is not None:
                tensor = torch.empty(0, dtype=dtype, device=CPU).set_(storage).view(shape)
                self._write(tensor, stored)

    def _load_replaced(self, module: nn.Module) -> None:
        """What a hook took out of the module after its copy may live on elsewhere."""
        state = filter(_is_ordinary, module.state_dict(keep_vars=True).values())
        present = set(map(identity_of, state))
        for places in list(self._put_off.values()):
            for identity in places.keys() - present:
                self._make_real(places[identity])

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        try:
            if func is torch.Tensor.copy_ and self._puts_off(*args[:2]):
                return args[0]
            if getattr(func, "__name__", "") not in _BLIND:
                for leaf in tree_leaves((args, kwargs)):
                    self._make_real(leaf)
        except FetchdError as error:
            self._failure = self._failure or error
            raise
        return func(*args, **(kwargs or {}))

    def _puts_off(self, place: torch.Tensor, source: Any = None) -> bool:
        is_whole = _is_ordinary(source) and is_plain(place) and source.shape == place.shape
        if (
            not is_whole
            or source.is_meta
            or (identity := identity_of(place)) not in self._identities
        ):
            return False
        if identity not in self._wanted:
            return True
        value = self._value_of(source, identity)
        earlier = self.given.get(identity, []) if self.is_put_off(place) else []
        are_stored = all(isinstance(each, StoredTensor) for each in (*earlier, value))
        self.given[identity] = [*earlier, value] if are_stored else [value]
        self._put_off[storage_of(place)][identity] = place.detach()
        return True

    def _value_of(self, source: torch.Tensor, destination: Hashable) -> Value:
        whole, stored = self._unread.get(storage_of(source), (source, None))
        if (
            stored
            and identity_of(whole) == identity_of(source)
            # The loader has one place for each tensor of the file.
            and self._destinations.setdefault(stored.name, destination) == destination
        ):
            self.used.add(stored.name)
            return stored
        self._make_real(source)
        return source.detach().clone()

    def _make_real(self, tensor: Any) -> None:
        """Give it the values that it would have by now, had nothing been put off."""
        if not _is_ordinary(tensor):
            return
        storage = storage_of(tensor)
        self.has_touched |= storage in self._storages
        if unread := self._unread.pop(storage, None):
            self.used.add(unread[1].name)
            self._write(*unread)
        for identity, place in self._put_off.pop(storage, {}).items():
            if place.is_meta:
                raise UsageError(
                    "The target uses its weights while it loads them, so it cannot be on the meta "
                    "device. Build it on a real one."
                )
            self._write(place, self.given[identity][-1])

    def _write(self, place: torch.Tensor, value: Value) -> None:
        if isinstance(value, torch.Tensor):
            copy_made("What a hook computed", place, value, self._file.options.overflow)
            return
        torch.autograd.graph.increment_version(place)
        with torch.inference_mode():
            fill_tensors(self._file, [value], lambda _: place, place.device, None)


@torch.inference_mode()
def copy_made(name: str, place: torch.Tensor, values: torch.Tensor, overflow: str | None) -> None:
    dtype = any_dtype_name(place.dtype)
    if may_overflow(any_dtype_name(values.dtype), dtype):
        values = fitted(torch, values.double(), name, dtype, overflow)
    place.copy_(values)


def dtype_needed(values: torch.Tensor, place: torch.Tensor) -> str:
    """A hook's defaults, such as float32 zeros, fit a narrower weight."""
    with contextlib.suppress(RuntimeError):
        if values.to(place.dtype).to(values.dtype).equal(values):
            return any_dtype_name(place.dtype)
    return any_dtype_name(values.dtype)


def _is_ordinary(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_plain(value)


def _versions_for(offered: Mapping[str, StoredTensor], stated: Mapping[str, Any]) -> dict[str, Any]:
    """The modules' versions, which go by their paths, after `prefix` and `rename`."""
    renamed = {name: tensor.name for name, tensor in offered.items() if name != tensor.name}
    versions = {} if len(renamed) == len(offered) else dict(stated)
    for new, old in renamed.items() if stated else ():
        while new and old:
            new, old = new.rpartition(".")[0], old.rpartition(".")[0]
            if old in stated:
                versions[new] = stated[old]
    return copy.deepcopy(versions)
