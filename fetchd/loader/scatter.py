"""Copies a chunk's pieces to their tensors, on the device, with the casts and slices they need."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable

import torch

from fetchd.loader.chunks import Chunk
from fetchd.model.tensors import StoredTensor

Destination = Callable[[StoredTensor], torch.Tensor]

# One kernel copies a whole list of these. Other dtypes have no such kernel in some releases.
_BATCHED = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@functools.lru_cache(maxsize=1024)
def strides_of(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(itertools.accumulate(reversed(shape), operator.mul, initial=1))[-2::-1]


def scatter(destination: Destination, chunk: Chunk, staged: torch.Tensor) -> None:
    typed: dict[str, tuple[torch.Tensor, int]] = {}
    base = int(staged.storage_offset())
    batches: defaultdict[tuple[str, torch.dtype], tuple[list[torch.Tensor], list[torch.Tensor]]]
    batches = defaultdict(lambda: ([], []))
    for piece, position in chunk.pieces:
        dtype = piece.tensor.dtype
        if dtype not in typed:
            elements = staged.view(getattr(torch, dtype))
            typed[dtype] = elements, elements.itemsize
        elements, itemsize = typed[dtype]
        first = (base + position) // itemsize
        block = elements.as_strided(piece.shape, strides_of(piece.shape), first)
        place = destination(piece.tensor)
        places, blocks = batches[dtype, place.dtype]
        places.append(place[piece.into] if piece.into else place)
        blocks.append(block[piece.take] if piece.take else block)
    for places, blocks in batches.values():
        _copy(places, blocks)


def _copy(places: list[torch.Tensor], blocks: list[torch.Tensor]) -> None:
    dtypes = {places[0].dtype, blocks[0].dtype}
    if len(dtypes) == 1 and not dtypes <= _BATCHED and (bits := _INTEGERS.get(places[0].itemsize)):
        _copy([place.view(bits) for place in places], [block.view(bits) for block in blocks])
    elif len(places) > 1 and dtypes <= _BATCHED:
        torch._foreach_copy_(places, blocks)
    else:
        for place, block in zip(places, blocks, strict=True):
            place.copy_(block)
