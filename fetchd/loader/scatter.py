"""Copies a chunk's pieces to their tensors, on the device, with the casts and slices they need."""

import functools
import itertools
import operator
from collections.abc import Callable

import torch

from fetchd.loader.chunks import Chunk, Piece
from fetchd.model.tensors import StoredTensor

Destination = Callable[[StoredTensor], torch.Tensor]

# One kernel copies a whole list of these. Other dtypes have no such kernel in some releases.
BATCHED = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@functools.lru_cache(maxsize=1024)
def strides_of(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(itertools.accumulate(reversed(shape), operator.mul, initial=1))[-2::-1]


def scatter(destination: Destination, chunk: Chunk, staged: torch.Tensor) -> None:
    batches: dict[tuple[str, torch.dtype], _Batch] = {}
    for piece, position in chunk.pieces:
        place = destination(piece.tensor)
        key = piece.tensor.dtype, place.dtype
        if key not in batches:
            batches[key] = _Batch(staged, getattr(torch, piece.tensor.dtype), place.dtype)
        batches[key].add(piece, position, place)
    for batch in batches.values():
        batch.copy()


class _Batch:
    """The copies from one dtype to one dtype."""

    def __init__(self, staged: torch.Tensor, source: torch.dtype, target: torch.dtype) -> None:
        # Floats go as integers, because the batched kernel rewrites the bits of a NaN.
        self._bits = _INTEGERS.get(source.itemsize) if source == target else None
        self._elements = staged.view(self._bits or source)
        self._base, self._itemsize = int(staged.storage_offset()), source.itemsize
        self._is_batched = bool(self._bits) or {source, target} <= BATCHED
        self._places: list[torch.Tensor] = []
        self._blocks: list[torch.Tensor] = []

    def add(self, piece: Piece, position: int, place: torch.Tensor) -> None:
        first = (self._base + position) // self._itemsize
        block = self._elements.as_strided(piece.shape, strides_of(piece.shape), first)
        place = place.view(self._bits) if self._bits else place
        self._places.append(place[piece.into] if piece.into else place)
        self._blocks.append(block[piece.take] if piece.take else block)

    def copy(self) -> None:
        if self._is_batched and len(self._places) > 1:
            torch._foreach_copy_(self._places, self._blocks)
            return
        for place, block in zip(self._places, self._blocks, strict=True):
            place.copy_(block)
