"""Strided views: tensors whose elements lie in another order than C's, or apart, or many times.

They are read and never mapped, since a local file that is cut short would kill the process.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import msgspec

from fetchd.errors import IntegrityError
from fetchd.model.tensors import DTYPES, StoredTensor, TensorInfo, byte_count
from fetchd.runtime.spans import DiskSpan, JoinedSpans, SpanReader, crc_of

Axes = tuple[int, ...]
ReadInto = Callable[[memoryview, int], None]  # Fills a buffer with the bytes from a position on.

_BLOCK_BYTES = 8 << 20
_FREE_GAP_BYTES = 16 << 10  # Reading through this much is cheaper than another system call.


class View(msgspec.Struct, frozen=True):
    """The codec for a view. Its spans reach from its first element to the end of its last."""

    item_bytes: int
    shape: Axes
    strides: Axes  # In elements, and none negative.
    crc: int | None = None  # Of the spans, where the source states it.

    @classmethod
    def of(cls, row: StoredTensor) -> "View | None":
        if row.strides is None:
            return None
        return cls(DTYPES[row.dtype].bits // 8, row.shape, row.strides)

    @staticmethod
    def can_read(row: StoredTensor) -> bool:
        """Of a row with strides, which may come from anyone."""
        strides, bits = row.strides or (), DTYPES[row.dtype].bits if row.dtype in DTYPES else 0
        return (
            bits >= 8
            and len(strides) == len(row.shape)
            and min(strides + row.shape, default=0) >= 0
            and row.nbytes == byte_count(row.dtype, row.shape)
        )

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes

    @property
    def spanned_bytes(self) -> int:
        return _reach(self.shape, self.strides) * self.item_bytes

    @property
    def is_contiguous(self) -> bool:
        return _is_contiguous(self.shape, self.strides)

    def decode(self, spans: Sequence[DiskSpan], tensor: TensorInfo) -> Iterator[bytes | memoryview]:
        require_crc(spans, self.crc, tensor.name)
        with JoinedSpans(spans) as stored:
            yield from in_blocks(lambda to, at: self.read(stored.read_into, to, at), self.nbytes)

    def read(self, stored: ReadInto, buffer: memoryview, start: int) -> None:
        """Fill a buffer with whole elements in C order, from byte `start` of that order on."""
        if self.is_contiguous:
            return stored(buffer, start)
        first, count = start // self.item_bytes, len(buffer) // self.item_bytes
        for corner, shape in boxes_of(self.shape, first, count):
            size = math.prod(shape) * self.item_bytes
            self._gather(stored, buffer[:size], shape, sum(map(int.__mul__, corner, self.strides)))
            buffer = buffer[size:]
        return None

    def _gather(self, stored: ReadInto, buffer: memoryview, shape: Axes, offset: int) -> None:
        """Read in the order of the file, and only then turn the axes, which is done in tiles."""
        import numpy as np

        from fetchd.model.arrays import Array, transpose_into
        from fetchd.runtime.threads import check_cancelled  # A cached hit imports no asyncio.

        size = self.item_bytes
        dtype = np.dtype(f"u{size}" if size <= 8 else f"V{size}")
        order = sorted(range(len(shape)), key=lambda axis: -self.strides[axis])
        strides = tuple(self.strides[axis] for axis in order)

        def fill(place: Array, offset: int) -> None:
            check_cancelled()
            spanned = _reach(place.shape, strides) * size
            if _is_contiguous(place.shape, strides):
                stored(place.reshape(-1).view(np.uint8).data, offset * size)
            elif spanned <= 2 * place.nbytes + _FREE_GAP_BYTES:
                data = np.empty(spanned, np.uint8)
                stored(data.data, offset * size)
                place[...] = np.ndarray(place.shape, dtype, data, 0, [size * s for s in strides])
            else:
                axis = next(axis for axis, length in enumerate(place.shape) if length > 1)
                if strides[axis] * size > _FREE_GAP_BYTES and _is_contiguous(
                    place.shape[axis + 1 :], strides[axis + 1 :]
                ):  # Halving would end in the same reads, at several times the cost.
                    rows = place.reshape(place.shape[axis], -1).view(np.uint8)
                    for number, row in enumerate(rows):
                        stored(row.data, (offset + number * strides[axis]) * size)
                    return
                middle, outer = place.shape[axis] // 2, (slice(None),) * axis
                fill(place[(*outer, slice(middle))], offset)
                fill(place[(*outer, slice(middle, None))], offset + middle * strides[axis])

        as_stored = np.empty([shape[axis] for axis in order], dtype)
        fill(as_stored, offset)
        transpose_into(np.ndarray(shape, dtype, buffer), as_stored.transpose(np.argsort(order)))


def in_blocks(read: ReadInto, size: int) -> Iterator[memoryview]:
    for start in range(0, size, _BLOCK_BYTES):
        buffer = memoryview(bytearray(min(_BLOCK_BYTES, size - start)))
        read(buffer, start)
        yield buffer


def require_crc(spans: Sequence[DiskSpan], crc: int | None, name: str) -> None:
    if crc is None:
        return
    with SpanReader(min(sum(span.size for span in spans), 1 << 20)) as reader:
        if crc_of(reader, list(spans)) != crc:
            message = f"{name!r} is damaged: its CRC-32 is not the stated one. Get a good copy."
            raise IntegrityError(message, variable=name)


def c_strides(shape: Axes) -> Axes:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def boxes_of(shape: Axes, first: int, count: int) -> Iterator[tuple[Axes, Axes]]:
    """A run of elements in C order as a few boxes, each a corner and a shape."""
    sizes = c_strides(shape)
    while count:
        axis = next(axis for axis, size in enumerate(sizes) if size <= count and not first % size)
        corner = tuple(first // size % length for size, length in zip(sizes, shape, strict=True))
        rows = min(count // sizes[axis], shape[axis] - corner[axis])
        yield corner, (*(1,) * axis, rows, *shape[axis + 1 :])
        first, count = first + rows * sizes[axis], count - rows * sizes[axis]


def _reach(shape: Axes, strides: Axes) -> int:
    """Elements from the first to the last."""
    if 0 in shape:
        return 0
    return 1 + sum((length - 1) * step for length, step in zip(shape, strides, strict=True))


def _is_contiguous(shape: Axes, strides: Axes) -> bool:
    expected = 1
    for length, step in zip(reversed(shape), reversed(strides), strict=True):
        if length > 1 and step != expected:
            return 0 in shape
        expected *= length
    return True
