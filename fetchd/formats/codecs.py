"""The codec for stored arrays, and the steps on streams of chunks that codecs are built from."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from fetchd.formats.checks import damaged
from fetchd.formats.unpack import expand, write_scratch
from fetchd.model.plan import ByteSource
from fetchd.model.tensors import TensorInfo
from fetchd.model.views import c_strides
from fetchd.runtime.spans import Chunks, DiskSpan, JoinedSpans, read_chunks

_IN_MEMORY_BYTES = 16 * 1024**2

_Box = tuple[range, ...]  # Of each axis.


@dataclass(frozen=True)
class StoredArray:
    """The codec for an array that follows a header and is packed, big-endian or in Fortran order.

    The spans hold header and values together, since a packing and a CRC cover both.
    """

    source: ByteSource = field(repr=False)
    header_bytes: int
    packing: str | None = None
    crc: int | None = None
    stored_dtype: str | None = None  # Where its byte order is not the final one.
    fortran: bool = False

    def decode(self, spans: Sequence[DiskSpan], tensor: TensorInfo) -> Iterator[bytes | memoryview]:
        chunks: Chunks = read_chunks(spans)
        if self.packing:
            chunks = expand(chunks, self.packing, self.source.url, tensor.name)
        size = self.header_bytes + tensor.nbytes
        chunks = checked(chunks, size, self.crc, tensor.name, self.source.url)
        chunks = _skipping(chunks, self.header_bytes)
        if self.stored_dtype and tensor.nbytes:
            chunks = _swapped(chunks, self.stored_dtype)
        if self.fortran and tensor.nbytes:
            chunks = _transposed(chunks, tensor, self.source.scratch_path)
        yield from chunks


def _swapped(chunks: Chunks, stored_dtype: str) -> Iterator[bytes | memoryview]:
    import numpy as np

    from fetchd.model.arrays import final_bytes, numpy_dtype

    dtype = numpy_dtype(stored_dtype)
    for chunk in whole_items(chunks, dtype.itemsize):
        yield from final_bytes(np.frombuffer(chunk, dtype))


def _transposed(
    chunks: Chunks, tensor: TensorInfo, scratch_path: Callable[[], Path]
) -> Iterator[bytes | memoryview]:
    """Every row draws on the whole array, so a large one goes by way of the disk. Each slab of
    columns is turned as it arrives. Some rows of such a slab are then one read."""
    import numpy as np

    from fetchd.model.arrays import final_bytes, numpy_dtype

    dtype = numpy_dtype(tensor.dtype)
    most = max(1, _IN_MEMORY_BYTES // dtype.itemsize)
    slabs = [box[::-1] for box in _boxes(tensor.shape[::-1], most)]
    sizes = [math.prod(map(len, slab)) * dtype.itemsize for slab in slabs]
    turned = itertools.chain.from_iterable(
        final_bytes(np.ndarray(tuple(map(len, slab)), dtype, data, order="F"))
        for slab, data in zip(slabs, _cut(chunks, sizes), strict=True)
    )
    if not slabs[1:]:
        yield from turned
        return
    span, item = write_scratch(turned, scratch_path()), np.dtype(f"V{dtype.itemsize}")
    with JoinedSpans([span]) as stored:
        for box in _boxes(tensor.shape, most):
            rows = np.empty(tuple(map(len, box)), item)
            for slab, start in zip(slabs, itertools.accumulate(sizes, initial=0), strict=False):
                if all(both := tuple(map(_overlap, box, slab))):
                    part = np.empty(tuple(map(len, both)), item)
                    corner = [each.start for each in _index(both, slab)]
                    skipped = int(np.ravel_multi_index(corner, tuple(map(len, slab))))
                    stored.read_into(part.ravel().view("u1").data, start + skipped * item.itemsize)
                    rows[_index(both, box)] = part
            yield rows.ravel().view("u1").data
    span.path.unlink()


def _boxes(shape: tuple[int, ...], most: int) -> Iterator[_Box]:
    """Runs in C order of at most so many items."""
    sizes = c_strides(shape)
    axis = next(axis for axis, size in enumerate(sizes) if size <= most)
    step, inner = most // sizes[axis], tuple(map(range, shape[axis + 1 :]))
    for *outer, start in itertools.product(*map(range, shape[:axis]), range(0, shape[axis], step)):
        rows = range(shape[axis])[start : start + step]
        yield *(range(place, place + 1) for place in outer), rows, *inner


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _index(part: _Box, box: _Box) -> tuple[slice, ...]:
    pairs = zip(part, box, strict=True)
    return tuple(slice(each.start - axis.start, each.stop - axis.start) for each, axis in pairs)


def _cut(chunks: Chunks, sizes: list[int]) -> Iterator[bytearray]:
    """The same stream in pieces of these sizes, which add up to its own."""
    waiting, data, filled = iter(sizes), bytearray(), 0
    for chunk in chunks:
        rest = memoryview(chunk)
        while rest:
            if filled == len(data):
                data, filled = bytearray(next(waiting)), 0
            count = min(len(rest), len(data) - filled)
            memoryview(data)[filled : filled + count] = rest[:count]
            rest, filled = rest[count:], filled + count
            if filled == len(data):
                yield data


def whole_items(chunks: Chunks, item_bytes: int) -> Iterator[bytes | memoryview]:
    """The same stream, cut only between items."""
    held = bytearray()
    for chunk in chunks:
        if not held and len(chunk) % item_bytes == 0:
            yield chunk
            continue
        held += chunk
        if whole := len(held) - len(held) % item_bytes:
            yield bytes(held[:whole])
            del held[:whole]


def _skipping(chunks: Chunks, count: int) -> Iterator[bytes | memoryview]:
    """The stream without its first `count` bytes."""
    for chunk in chunks:
        if count < len(chunk):
            yield memoryview(chunk)[count:]
        count = max(count - len(chunk), 0)


def checked(
    chunks: Chunks, size: int, crc: int | None, name: str, url: str | None = None
) -> Iterator[bytes | memoryview]:
    """The same stream, held to its stated size and CRC. No byte past `size` gets through."""
    seen = running = 0
    for chunk in chunks:
        seen += len(chunk)
        if seen > size:
            raise damaged(url, f"it holds more than the {size:,} bytes that are stated", name)
        if crc is not None:
            running = crc32(chunk, running)
        yield chunk
    if seen < size:
        raise damaged(url, f"it is cut short, at {seen:,} of {size:,} bytes", name)
    if crc not in (None, running):
        raise damaged(url, "its CRC-32 is not the one that is stated", name)
