"""Gives each tensor an allocation of its own, on a thread that runs ahead of the transfers.

torch asks the driver for memory once in every 2 MiB of small tensors. For thousands of them that
takes longer than their bytes do, so it has to overlap, and without holding the interpreter.
"""

import contextlib
import functools
import math
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from fetchd.loader.refusals import out_of_memory
from fetchd.loader.scatter import BATCHED, Destination, strides_of
from fetchd.model.tensors import StoredTensor

Kind = tuple[tuple[int, ...], torch.dtype]

SMALL_BYTES = 1 << 20
BATCH = 512


@contextlib.contextmanager
def allocating(
    stored: list[StoredTensor], kind_of: Callable[[StoredTensor], Kind], device: torch.device
) -> Iterator[Destination]:
    """Yields the way to each tensor, which is quickest when they are asked for in order."""
    tensors: dict[str, torch.Tensor] = {}
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def needed_bytes() -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in map(kind_of, stored))

    def allocate(first: int) -> None:
        batch = stored[first : first + BATCH]
        names = (tensor.name for tensor in batch)
        tensors.update(zip(names, maker.make(list(map(kind_of, batch))), strict=True))

    def destination(tensor: StoredTensor) -> torch.Tensor:
        while tensor.name not in tensors:
            next(batches)
        return tensors[tensor.name]

    setup = functools.partial(torch.cuda.set_stream, stream) if stream else None
    with freeing_on_error(tensors, device, needed_bytes), contextlib.ExitStack() as stack:
        maker = stack.enter_context(contextlib.closing(_Maker(device)))
        allocator = ThreadPoolExecutor(1, "fetchd-allocate", setup)
        stack.callback(allocator.shutdown, cancel_futures=True)
        batches = allocator.map(allocate, range(0, len(stored), BATCH))
        yield destination


class _Maker:
    """torch has no `empty` for a list, but negating a list allocates one in a single call."""

    def __init__(self, device: torch.device) -> None:
        size = SMALL_BYTES if device.type == "cuda" else 0
        self._scratch = torch.empty(size, dtype=torch.uint8, device=device)
        self._maybe_pattern = functools.cache(functools.partial(_maybe_pattern, self._scratch))

    def make(self, kinds: list[Kind]) -> list[torch.Tensor]:
        patterns = list(map(self._maybe_pattern, kinds))
        small = [pattern for pattern in patterns if pattern is not None]
        made, device = iter(torch._foreach_neg(small) if small else ()), self._scratch.device
        return [
            torch.empty(shape, dtype=dtype, device=device) if pattern is None else next(made)
            for pattern, (shape, dtype) in zip(patterns, kinds, strict=True)
        ]

    def close(self) -> None:
        self._scratch.untyped_storage().resize_(0)  # A traceback may still hold the patterns.


def _maybe_pattern(scratch: torch.Tensor, kind: Kind) -> torch.Tensor | None:
    shape, dtype = kind
    if dtype in BATCHED and 0 < math.prod(shape) * dtype.itemsize <= scratch.nbytes:
        return scratch.view(dtype).as_strided(shape, strides_of(shape))
    return None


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
