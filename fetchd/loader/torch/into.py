"""Fills a torch module or a dict of tensors, and gives memory to what was built on meta."""

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fetchd.errors import UsageError
from fetchd.loader.reader import WeightsFile
from fetchd.loader.receiver import ModelTensor, ModelTensors, Pairing, is_private, pair_by_name
from fetchd.loader.torch.hooks import Rehearsal, copy_made, dtype_needed, has_hooks
from fetchd.loader.torch.identity import identity_of, is_plain, storage_of
from fetchd.loader.torch.load import fill_tensors, find_device, has_dtype, in_pairs
from fetchd.loader.torch.scatter import freeing_on_error
from fetchd.model.arrays import FLOAT4_PAIRS
from fetchd.model.plan import Wanted
from fetchd.model.tensors import StoredTensor, TensorInfo, any_dtype_name

if TYPE_CHECKING:
    from fetchd.loader.torch.ranks import Ranks

BATCH_COUNTER = r"(^|\.)num_batches_tracked$"  # BatchNorm's, which older checkpoints lack.


class TorchReceiver:
    """The `Receiver` for a torch module or a dict of tensors."""

    def __init__(self, target: Any, device: Any) -> None:
        self._target = target
        self._is_module = isinstance(target, nn.Module)
        self._made: dict[str, torch.Tensor] = {}  # Values that the module's hooks computed.
        self._loaded: set[str] = set()  # Names that were filled early, for those hooks to use.
        self._survey()
        weights = target.parameters() if self._is_module else self._state.values()
        real = next((weight.device for weight in weights if not weight.is_meta), None)
        self._device = real if real and device == "auto" else find_device(device)
        self._moves = self._is_module and (real is None or device != "auto")

    def _survey(self) -> None:
        state = self._target.state_dict(keep_vars=True) if self._is_module else self._target
        self._state = {name: t for name, t in state.items() if isinstance(t, torch.Tensor)}
        self._members = _members(self._target) if self._is_module else self._state
        for name, tensor in self._state.items():
            if not is_plain(tensor):
                message = f"The target's {name!r} is lazy, sparse, quantized or sharded."
                raise UsageError(f"{message} Use load_checkpoint.", variable=name)
        storages = {storage_of(tensor) for tensor in self._members.values() if is_plain(tensor)}
        for name, tensor in self._state.items():
            if storage_of(tensor) not in storages:  # Filling a copy would load nothing.
                message = f"The target's {name!r} is computed by its state_dict."
                raise UsageError(f"{message} Use load_checkpoint.", variable=name)

    def describe(self) -> ModelTensors:
        tensors = {
            name: ModelTensor(any_dtype_name(t.dtype), tuple(t.shape), identity_of(t), t.is_meta)
            for name, t in self._state.items()
        }
        if not self._is_module:
            return ModelTensors(tensors, is_private, lambda _: False)
        saved = {place.identity for place in tensors.values()}
        members = self._members.items()
        unsaved = [name for name, t in members if t.is_meta and identity_of(t) not in saved]
        return ModelTensors(tensors, *_declared_ignorable(self._target, self._members), unsaved)

    def offered(self, file: WeightsFile) -> list[StoredTensor]:
        return [in_pairs(file, tensor) for tensor in file.stored]

    def pair(
        self,
        file: WeightsFile,
        offered: dict[str, StoredTensor],
        target: ModelTensors,
        keeps: Wanted,
    ) -> Pairing:
        self._made, self._loaded = {}, set()
        unfilled = (n for n, t in target.tensors.items() if t.is_meta and n not in offered)
        lacks_counter = any(re.search(BATCH_COUNTER, name) for name in unfilled)
        if not (self._is_module and (lacks_counter or has_hooks(self._target))):
            return pair_by_name(offered, target)
        usable = {n: t for n, t in offered.items() if t.dtype == FLOAT4_PAIRS or has_dtype(t.dtype)}
        rehearsal = Rehearsal(file, self._state, keeps)
        rehearsal.run(self._target, usable)
        self._survey()  # A hook may resize a tensor, or put another in its place.
        return self._pairing_after(rehearsal, offered, usable)

    def _pairing_after(
        self,
        rehearsal: Rehearsal,
        offered: dict[str, StoredTensor],
        usable: dict[str, StoredTensor],
    ) -> Pairing:
        target = self.describe()
        others = pair_by_name({n: t for n, t in offered.items() if n not in usable}, target)
        missing, unexpected = rehearsal.missing, rehearsal.unexpected
        if missing is None:  # torch's own load never ended, so it has made no lists.
            missing = [] if rehearsal.refusal else list(self._state)
            unused = [name for name, tensor in usable.items() if tensor.name not in rehearsal.used]
            unexpected = [] if rehearsal.refusal else unused
        # torch lists members, which a state_dict hook may call by other names.
        absent = set(missing)
        lacking = {identity_of(self._members[name]) for name in absent & self._members.keys()}
        ties, stored, made = defaultdict(list), others.stored, []
        for name, described in target.tensors.items():
            ties[described.identity].append(name)
        for identity, names in ties.items():
            if not (values := rehearsal.given.get(identity)):
                continue
            first, place = names[0], self._state[names[0]]
            if not rehearsal.is_put_off(place):
                self._loaded.update(names)
            if isinstance(last := values[-1], torch.Tensor):
                self._made[first], dtype = last, dtype_needed(last, place)
                made += [TensorInfo(name, dtype, tuple(last.shape), 0) for name in names]
            else:
                found = [name for name in names if name not in absent] or names
                sources = (each for each in reversed(values) if isinstance(each, StoredTensor))
                stored.update(zip(reversed(found), sources, strict=False))
        strays = {name: offered[name].name if name in offered else name for name in unexpected}
        return Pairing(
            target,
            stored,
            others.strays | strays,
            made,
            {n for n, t in target.tensors.items() if n not in absent and t.identity not in lacking},
            bool(rehearsal.used),
            rehearsal.refusal,
            rehearsal.has_touched,
        )

    def fill(
        self, file: WeightsFile, sources: dict[str, StoredTensor], ranks: "Ranks | None"
    ) -> None:
        """What was on meta joins the target only once filled, so a failure leaves it there."""
        sources = {name: tensor for name, tensor in sources.items() if name not in self._loaded}
        made = {name: values for name, values in self._made.items() if name not in self._loaded}
        on_meta = {n: self._state[n] for n in (*sources, *made) if self._state[n].is_meta}
        dtypes = {name: _new_dtype(tensor, file.options.dtype) for name, tensor in on_meta.items()}
        fresh: dict[str, torch.Tensor] = {}

        def needed_bytes() -> int:
            sizes = (t.numel() * dtypes.get(n, t.dtype).itemsize for n, t in self._state.items())
            return sum(size for n, size in zip(self._state, sizes, strict=True) if n in sources)

        with freeing_on_error(fresh, self._device, needed_bytes):
            for name, tensor in on_meta.items():
                fresh[name] = torch.empty_like(tensor, dtype=dtypes[name], device=self._device)
            if self._moves and not on_meta:
                self._move()
            self._copy(file, sources, fresh, ranks)
            for name, values in made.items():
                copy_made(name, fresh.get(name, self._state[name]), values, file.options.overflow)
            if on_meta:
                file.require_unchanged()
                self._adopt({identity_of(on_meta[name]): fresh[name] for name in fresh})
                if self._moves:
                    self._move()

    def _move(self) -> None:
        if any(tensor.device != self._device for tensor in _members(self._target).values()):
            self._target.to(self._device)
            self._state = self._target.state_dict(keep_vars=True)  # Buffers are new objects.

    def _copy(
        self,
        file: WeightsFile,
        sources: dict[str, StoredTensor],
        fresh: dict[str, torch.Tensor],
        ranks: "Ranks | None",
    ) -> None:
        places = {t.name: fresh.get(name, self._state[name]) for name, t in sources.items()}
        by_device = defaultdict(list)
        for tensor in sources.values():
            by_device[self._device if ranks else places[tensor.name].device].append(tensor)
        torch.autograd.graph.increment_version(list(places.values()))  # Raw copies do not.
        try:
            with torch.inference_mode():  # The one mode in which every tensor may be written.
                for device, stored in by_device.items():
                    fill_tensors(file, stored, lambda tensor: places[tensor.name], device, ranks)
        finally:
            places.clear()

    def _adopt(self, filled: dict[Hashable, torch.Tensor]) -> None:
        """Put each filled tensor wherever its meta one is, so that ties hold."""
        made: dict[int, torch.Tensor] = {}
        for name, old in self._members.items():
            if not old.is_meta:
                continue
            if id(old) not in made:
                made[id(old)] = _dressed_as(old, filled[identity_of(old)])
            if self._is_module:
                owner, _, attribute = name.rpartition(".")
                setattr(self._target.get_submodule(owner), attribute, made[id(old)])
            else:
                self._target[name] = made[id(old)]


def _members(module: nn.Module) -> dict[str, torch.Tensor]:
    """By their true paths, which a wrapper's own methods may shorten."""
    return dict(
        itertools.chain(
            nn.Module.named_parameters(module, remove_duplicate=False),
            nn.Module.named_buffers(module, remove_duplicate=False),
            _meta_attributes(module),
        )
    )


def _meta_attributes(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Tensors that were never registered. One with a grad_fn is made afresh by a forward hook."""
    for path, owner in module.named_modules():
        for name, value in vars(owner).items():
            if type(value) is torch.Tensor and value.is_meta and value.grad_fn is None:
                yield f"{path}.{name}".removeprefix("."), value


def _new_dtype(tensor: torch.Tensor, cast: str | None) -> torch.dtype:
    return getattr(torch, cast) if cast and tensor.is_floating_point() else tensor.dtype


def _dressed_as(old: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    new = torch.Tensor._make_subclass(type(old), values, old.requires_grad)
    vars(new).update(vars(old))
    return new


def _declared_ignorable(module: nn.Module, members: Iterable[str]) -> tuple[Wanted, Wanted]:
    """The missing and the unexpected names that torch's and transformers' loading pass over."""
    missing = [BATCH_COUNTER, *(getattr(module, "_keys_to_ignore_on_load_missing", None) or ())]
    unexpected = list(getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ())
    if hasattr(module, "_keys_to_ignore_on_load_unexpected"):
        once_saved = ("rotary_emb.inv_freq", "position_ids")
        unexpected += [f"{end}$" for end in once_saved if any(n.endswith(end) for n in members)]
    return _searcher(missing), _searcher(unexpected)


def _searcher(patterns: list[str]) -> Wanted:
    return lambda name: any(re.search(pattern, name) for pattern in patterns)
