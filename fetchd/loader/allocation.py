"""Gives each tensor an allocation of its own, on a thread that runs ahead of the transfers.

torch asks the driver for memory once in every 2 MiB of small tensors. For thousands of them that
takes longer than their bytes do, so it has to overlap, and without holding the interpreter.
"""

import contextlib
import functools
import itertools
import math
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch

from fetchd.loader.refusals import out_of_memory
from fetchd.loader.scatter import BATCHED, Destination, strides_of
from fetchd.model.tensors import StoredTensor

Kind = tuple[tuple[int, ...], torch.dtype]

SMALL_BYTES = 1 << 20
BATCH = 128


@contextlib.contextmanager
def allocating(kinds: Mapping[str, Kind], device: torch.device) -> Iterator[Destination]:
    """Yields the way to each tensor, which is quickest when asked in the order of `kinds`."""
    tensors: dict[str, torch.Tensor] = {}
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def needed_bytes() -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in kinds.values())

    @functools.cache
    def pattern(kind: Kind) -> torch.Tensor | None:
        shape, dtype = kind
        is_small = 0 < math.prod(shape) * dtype.itemsize <= SMALL_BYTES
        if not is_small or dtype not in BATCHED:
            return None
        return scratch().view(dtype).as_strided(shape, strides_of(shape))

    @functools.cache
    def scratch() -> torch.Tensor:
        return torch.empty(SMALL_BYTES, dtype=torch.uint8, device=device)

    def allocate(names: list[str]) -> None:
        patterns = {name: pattern(kinds[name]) if stream else None for name in names}
        small = {name: like for name, like in patterns.items() if like is not None}
        if small:  # torch has no `empty` for a list, but this allocates one in a single call.
            tensors.update(zip(small, torch._foreach_neg(list(small.values())), strict=True))
        for name in patterns.keys() - small.keys():
            tensors[name] = torch.empty(kinds[name][0], dtype=kinds[name][1], device=device)

    def destination(tensor: StoredTensor) -> torch.Tensor:
        while tensor.name not in tensors:
            next(batches)
        return tensors[tensor.name]

    setup = functools.partial(torch.cuda.set_stream, stream) if stream else None
    allocator = ThreadPoolExecutor(1, "fetchd-allocate", setup)
    with freeing_on_error(tensors, device, needed_bytes):
        try:
            names = iter(kinds)
            batches = allocator.map(
                allocate, iter(lambda: list(itertools.islice(names, BATCH)), [])
            )
            yield destination
        finally:
            allocator.shutdown(cancel_futures=True)
            pattern.cache_clear()
            scratch.cache_clear()


@contextlib.contextmanager
def freeing_on_error(
    taken: dict[str, torch.Tensor], device: torch.device, needed_bytes: Callable[[], int]
) -> Iterator[None]:
    """Give the device its memory back, even while the caller keeps the exception."""
    try:
        yield
    except BaseException as error:
        taken.clear()
        traceback.clear_frames(error.__traceback__)
        if not isinstance(error, torch.OutOfMemoryError):
            raise
        torch.cuda.empty_cache()
        raise out_of_memory(str(device), needed_bytes()) from None
