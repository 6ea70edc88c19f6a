"""Reads tensors as rows of numbers, a bounded batch at a time and on every core.

A batch is a run of one large tensor, or many small ones of one kind with a row for each. So the
cost of a numpy call is spread over many values, whatever the checkpoint is made of.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import msgspec
import numpy as np

from fetchd.loader.chunks import Block, offset_of, pack
from fetchd.loader.options import Options
from fetchd.loader.reader import WeightsFile
from fetchd.model.arrays import Array, numpy_dtype, unpack_bits
from fetchd.model.local import Weights
from fetchd.model.tensors import (
    BLOCK_TYPES,
    DTYPES,
    PACKED,
    STRING_PREFIX_BYTES,
    StoredTensor,
    TensorInfo,
    byte_count,
    is_descriptor,
)
from fetchd.runtime.threads import check_cancelled, in_thread, run_all, usable_cores

T = TypeVar("T")

BATCH_ITEMS = 1 << 19  # A multiple of every block's. With fewer, threads wait for the GIL.
_BATCH_BYTES = 8 << 20
_MAX_ROWS = 4096
_MAX_THREADS = 8  # Each holds some 20 MB, and more would only wait for memory.


class Batch(msgspec.Struct, frozen=True):
    """The same run of items in each of some tensors."""

    names: Sequence[str]
    first: int
    count: int


def is_numeric(dtype: str) -> bool:
    """Six-bit floats are not: no format gives their bits an order."""
    return dtype in BLOCK_TYPES or (dtype in DTYPES and DTYPES[dtype].bits != 6)


def item_count(tensor: TensorInfo) -> int:
    """Its values if they can be told apart by their place, and otherwise its bytes."""
    has_items = is_numeric(tensor.dtype) or is_descriptor(tensor.dtype)
    return math.prod(tensor.shape) if has_items and tensor.nbytes else tensor.nbytes


def batches_of(tensors: Iterable[tuple[TensorInfo, Hashable]]) -> list[Batch]:
    """Tensors share a batch only if the values beside them are equal too."""
    kinds = defaultdict(list)
    for tensor, also in tensors:
        kinds[tensor.dtype, tensor.shape, tensor.nbytes, also].append(tensor.name)
    batches = []
    for (dtype, shape, nbytes, _), names in kinds.items():
        if not (count := item_count(TensorInfo("", dtype, shape, nbytes))):
            continue
        step = min(BATCH_ITEMS, max(1, _BATCH_BYTES * count // nbytes))
        height = min(_MAX_ROWS, max(1, step // count))
        batches += [
            Batch(names[row : row + height], first, min(step, count - first))
            for row in range(0, len(names), height)
            for first in range(0, count, step)
        ]
    return batches


async def on_cores(work: Callable[[Batch], T], batches: Sequence[Batch]) -> list[T]:
    """The results, in the order of the batches."""
    results: dict[int, T] = {}
    waiting = iter(range(len(batches)))

    def run() -> None:
        with np.errstate(all="ignore"):
            for number in waiting:
                check_cancelled()
                results[number] = work(batches[number])

    threads = min(usable_cores(), _MAX_THREADS, len(batches))
    await run_all(in_thread(run) for _ in range(threads))
    return [results[number] for number in range(len(batches))]


class RowReader(WeightsFile):
    """Whoever reads must end with `finish`, which checks the CRCs of the large tensors."""

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights, Options())
        self.tensors = {tensor.name: tensor for tensor in self.stored}
        self._parts: list[Block] = []

    def finish(self) -> None:
        self.finish_checks(sorted(self._parts, key=lambda block: block.offset))

    def bytes_of(self, batch: Batch) -> Array:
        """A row of uint8 for each tensor."""
        tensors = [self.tensors[name] for name in batch.names]
        start = _bytes_before(tensors[0], batch.first)
        size = _bytes_before(tensors[0], batch.first + batch.count) - start
        if len(tensors) == 1:
            return self._part(tensors[0], start, size)[None]
        rows = []
        for chunk in pack((Block(t, offset_of(t), size, ()) for t in tensors), _BATCH_BYTES + size):
            data = np.empty(chunk.nbytes, np.uint8)
            self.read_chunk(chunk, data.data)
            from_any_byte = np.lib.stride_tricks.sliding_window_view(data, size)
            rows.append(from_any_byte[[position for _, position in chunk.blocks]])
        return np.concatenate(rows) if rows[1:] else rows[0]

    def _part(self, tensor: StoredTensor, start: int, size: int) -> Array:
        data, block = np.empty(size, np.uint8), Block(tensor, offset_of(tensor) + start, size, ())
        self.read_block(block, data.data)
        self._parts.append(block)
        return data

    def numbers_in(self, rows: Array, batch: Batch) -> Array:
        """The exact values, in a type that numpy computes with quickly."""
        dtype = self.tensors[batch.names[0]].dtype
        if dtype in BLOCK_TYPES:
            return np.stack(
                [self._dequantized(*each, batch) for each in zip(rows, batch.names, strict=True)]
            )
        if dtype == "bfloat16":
            halves: Array = np.left_shift(rows.view(np.uint16), 16, dtype=np.uint32)
            return halves.view(np.float32)
        if dtype == "bool":
            return rows.clip(max=1)
        if dtype in PACKED:
            shape = len(rows), rows.shape[1] * 8 // DTYPES[dtype].bits
            rows = unpack_bits(rows, dtype, shape).view(np.uint8)[:, : batch.count]
        elif not DTYPES[dtype].is_float or DTYPES[dtype].bits > 16:
            return rows.view(numpy_dtype(dtype))
        patterns: Array = rows.view(np.uint16 if dtype == "float16" else np.uint8)
        return _value_table(dtype).take(patterns, mode="wrap")

    def _dequantized(self, row: Array, name: str, batch: Batch) -> Array:
        from fetchd.formats.dequantize import dequantize

        tensor = self.tensors[name]
        first = batch.first // BLOCK_TYPES[tensor.dtype].block_items
        chunks = dequantize(row.data, tensor, first, self.entry.metadata)
        return np.concatenate([np.frombuffer(chunk, np.float32) for chunk in chunks])

    def strings_of(self, name: str) -> Iterator[bytes]:
        tensor, held = self.tensors[name], bytearray()
        for start in range(0, tensor.nbytes, BATCH_ITEMS):
            check_cancelled()
            held += self._part(tensor, start, min(BATCH_ITEMS, tensor.nbytes - start)).data
            while len(held) >= STRING_PREFIX_BYTES:
                stop = STRING_PREFIX_BYTES + int.from_bytes(held[:STRING_PREFIX_BYTES], "little")
                if stop > len(held):
                    break
                yield bytes(held[STRING_PREFIX_BYTES:stop])
                del held[:stop]


def _bytes_before(tensor: TensorInfo, item: int) -> int:
    if is_numeric(tensor.dtype):
        return byte_count(tensor.dtype, (item,))
    return item * (tensor.nbytes // item_count(tensor))


@functools.cache
def _value_table(dtype: str) -> Array:
    """The value of each bit pattern of a narrow type. numpy's own casts of those are slower."""
    bits = DTYPES[dtype].bits
    patterns = np.arange(2**bits, dtype=np.uint16 if bits > 8 else np.uint8)
    wide = np.float32 if DTYPES[dtype].is_float else np.int8
    return patterns.view(numpy_dtype(dtype)).astype(wide)


def count_in_rows(marks: Array) -> Array:
    """numpy counts a flat array ten times as fast as along an axis."""
    if len(marks) < marks.shape[1] // 8:
        return np.array(list(map(np.count_nonzero, marks)))
    counts: Array = np.count_nonzero(marks, axis=1)
    return counts
