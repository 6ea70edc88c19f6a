"""Brings a load its tensors: from an entry, or from a local file where it lies."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from fetchd.api.dispatch import Call, Dispatcher
from fetchd.config import Settings
from fetchd.errors import (
    FetchdError,
    FormatError,
    NetworkError,
    NotCachedError,
    NotFoundError,
    StorageError,
)
from fetchd.events import Notice
from fetchd.model.local import LocalWeights, Weights
from fetchd.model.publication import is_published_here
from fetchd.origins.hub.rivals import refuse_rivals
from fetchd.origins.registry import Origins
from fetchd.origins.source import Source, source_for
from fetchd.pulls import lookup
from fetchd.runtime.threads import in_thread, off_loop, task_group

if TYPE_CHECKING:
    from fetchd.loader.checkpoint import Checkpoint
    from fetchd.loader.options import Slices
    from fetchd.loader.torch.pretrained import Pretrained
    from fetchd.loader.torch.ranks import Ranks

T = TypeVar("T")

Blocking = Callable[..., Awaitable[Any]]  # `off_loop`, with the caller's GPU.

# What makes a load's result, and whether that copies every tensor.
Prepared = tuple[Callable[[Weights, "Ranks | None"], T], bool]


@dataclasses.dataclass(frozen=True)
class Loads:
    settings: Settings
    dispatcher: Dispatcher

    async def copying(self, call: Call, use: Callable[[Weights], Awaitable[T]]) -> T:
        """For a load that keeps nothing in a map."""
        if source := await self.maybe_local(call):
            return await self._in_place(call, source, use)
        return await use(await self.dispatcher.fetch_tensors(call))

    async def pretrained(self, call: Call, model: Pretrained, blocking: Blocking) -> Any:
        call = call.asking(companions=True)
        source = await self.maybe_local(call)
        is_local_folder = source is not None and await off_loop(os.path.isdir, source.url)
        has_tensors, refusal = False, None

        async with task_group() as group:
            warming = group.create_task(in_thread(model.warm_up))

            async def from_tensors(weights: Weights) -> Any:
                nonlocal has_tensors
                has_tensors = True
                await warming
                result = await blocking(model.maybe_from_tensors, weights)
                return _with_notices(result, model, call, weights.source)

            try:
                built = await self.copying(call, from_tensors) if model.takes_tensors else None
            except (FormatError, NotFoundError, NotCachedError) as error:
                # Unless fetchd found tensors, the folder may have weights that it cannot read.
                if has_tensors or (source and not is_local_folder):
                    raise
                built, refusal = None, error
            except NetworkError:  # A cached folder of such weights is the last good copy.
                if call.request.refresh or not await self._has_folder(call):
                    raise
                built = None
        if built is not None:
            return built
        folder = source if is_local_folder else None
        try:
            return await self._from_folder(call, folder, model, blocking)
        except Exception as error:
            is_unreadable = isinstance(error, StorageError) or not isinstance(error, FetchdError)
            if is_unreadable and isinstance(refusal, FormatError):  # It says what is wrong.
                raise refusal from error
            raise

    async def _has_folder(self, call: Call) -> bool:
        with contextlib.suppress(FetchdError):
            cached = call.asking(format="original", offline=True)
            await self.dispatcher.fetch(dataclasses.replace(cached, emit=lambda _: None))
            return True
        return False

    async def _from_folder(
        self, call: Call, source: Source | None, model: Pretrained, blocking: Blocking
    ) -> Any:
        """`source` is given if it is a local folder."""
        if source:
            folder = Path(source.url)

            def build(_: LocalWeights) -> Awaitable[Any]:
                return blocking(lambda: model.from_folder(folder, source.display, may_change=True))

            result = await self._in_place(call, source, build, whole_folder=True)
            return _with_notices(result, model, call, source.display)
        entry = await self.dispatcher.fetch(call.asking(format="original"))
        await off_loop(refuse_rivals, entry)
        folder = entry.path if entry.record.is_folder else entry.path.parent
        result = await blocking(lambda: model.from_folder(folder, entry.source, may_change=False))
        return _with_notices(result, model, call, entry.source)

    async def maybe_local(self, call: Call) -> Source | None:
        """None too if the call asks for what only the cache can give."""
        request = call.request.cleaned()
        is_locked = call.lock(self.settings.lock)
        if request.format or request.pin or request.sha256 or request.manifest or is_locked:
            return None
        source = await off_loop(source_for, request, self.settings)
        if not source.is_local or await off_loop(is_published_here, source.url):
            return None
        if request.offline or (self.settings.offline and not request.refresh):
            any_form = call.asking(format="any").request.cleaned()
            if await off_loop(lookup.find_copy, call.cache, source, any_form):
                return None  # Offline, a cached copy comes first.
        return source

    async def _in_place(
        self,
        call: Call,
        source: Source,
        use: Callable[[LocalWeights], Awaitable[T]],
        *,
        whole_folder: bool = False,
    ) -> T:
        from fetchd.pulls.context import open_context
        from fetchd.pulls.in_place import at_folder, at_tensors, read_in_place

        settings, request = self.settings, call.request.cleaned()
        origins = Origins(settings, None)
        async with open_context(
            settings, call.cache, origins, request, source, call.emit, needs_weights=False
        ) as context:
            return await read_in_place(context, at_folder if whole_folder else at_tensors, use)


def _with_notices(result: T, model: Pretrained, call: Call, source: str) -> T:
    for notice in model.notices:
        call.emit(Notice(source, notice))
    return result


def checkpoint_loader(
    settings: Settings,
    call: Call,
    framework: str,
    device: Any,
    dtype: Any,
    overflow: str | None,
    slices: Slices | None,
    mmap: bool,
) -> Prepared[Checkpoint]:
    """Blocks, since it imports the framework."""
    from fetchd.api.npz_path import path_finder
    from fetchd.loader.checkpoint import Checkpoint, choose_framework, load_entry
    from fetchd.loader.options import check_options

    options = check_options(dtype, overflow, slices, mmap)
    chosen = choose_framework(framework, device)

    def load(entry: Weights, ranks: Ranks | None) -> Checkpoint:
        find_path = path_finder(settings, call.cache, call.request, entry)
        return Checkpoint.of(entry, load_entry(chosen, options, entry, ranks), find_path)

    return load, not (mmap and chosen.can_map)


def with_callers_gpu() -> Callable[..., Any]:
    """A way to call a function on another thread with this one's CUDA device and stream.

    Under a `_sync` twin this thread has the defaults, and the function runs on the caller's own.
    """
    torch = sys.modules.get("torch")
    cuda: Any = getattr(torch, "cuda", None)
    stream = cuda.current_stream() if cuda and cuda.is_initialized() else None

    def call(function: Callable[..., T], *arguments: Any) -> T:
        if stream is None or stream == cuda.default_stream(0):
            return function(*arguments)
        with cuda.device(stream.device), cuda.stream(stream):
            return function(*arguments)

    return call
