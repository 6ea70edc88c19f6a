"""TensorFlow Lite (LiteRT): the tensors that have data. Quantized ones keep their integers.

The metadata has each one's `scale` and `zero_point`. These are lists where it has an `axis`. One
that is quantized by blocks names two tensors instead, as `scale_tensor` and `zero_point_tensor`.
"""

import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from fetchd.formats.buffers import as_buffer, length_prefixed
from fetchd.formats.checks import (
    Budget,
    check_limit,
    check_tensor_count,
    checked_info,
    checked_name,
    malformed,
    storable,
    unreadable_dtype,
)
from fetchd.formats.cursor import Cursor, walk
from fetchd.formats.flatbuffers import FlatBuffer, Table
from fetchd.formats.local import piece
from fetchd.formats.sparse import dense_chunks
from fetchd.model import limits
from fetchd.model.plan import Annotations, ByteSource, Plan, PlannedTensor, Wanted
from fetchd.model.tensors import DTYPES, QUANTIZATION, STRING, TensorInfo
from fetchd.runtime.spans import DiskSpan, JoinedSpans, read_chunks

_DTYPES = (
    "float32", "float16", "int32", "uint8", "int64", STRING, "bool", "int16", "complex64", "int8",
    "float64", "complex128", "uint64", "resource", "variant", "uint32", "uint16", "int4",
    "bfloat16", "int2", "uint4", "float8_e4m3fn", "float8_e5m2",
)  # fmt: skip

# The schema's field numbers, by table.
_VERSION, _SUBGRAPHS, _DESCRIPTION, _BUFFERS, _METADATA = 0, 2, 3, 4, 6
_TENSORS, _INPUTS, _OUTPUTS = 0, 1, 2
_SHAPE, _TYPE, _BUFFER, _NAME, _QUANTIZATION, _SPARSITY, _EXTERNAL_BUFFER = 0, 1, 2, 3, 4, 6, 10
_DATA, _OFFSET, _SIZE = 0, 1, 2
_SCALE, _ZERO_POINT, _DETAILS_TYPE, _DETAILS, _AXIS = 2, 3, 4, 5, 6
_SCALES_TENSOR, _ZERO_POINTS_TENSOR, _BLOCK_SIZE, _AXES = 0, 1, 2, 3
_ORDER, _BLOCK_MAP, _DIMENSIONS = 0, 1, 2
_IS_SPARSE, _DENSE_SIZE, _SEGMENTS, _INDICES = 0, 1, 3, 5

_BY_BLOCKS = (2, 3)  # The details whose scales and zero points are tensors.
_INDEX_CODES = {1: "i", 2: "H", 3: "B"}
_MAX_TEXT_BYTES = 1024  # Longer metadata is a FlatBuffer of its own.
_MAX_TAIL_BYTES = 256 * 1024  # Of the tables that lie past every tensor's.
_MAGIC, _MAGIC_AT = b"TFL3", 4


async def read_tflite(source: ByteSource, head: bytes, wanted: Wanted) -> Plan:
    return await walk(source, lambda cursor: _Model(source, cursor).plan(wanted), head)


class _Model:
    def __init__(self, source: ByteSource, cursor: Cursor) -> None:
        self._source, self._url, self._size = source, source.url, cursor.size
        self._file = FlatBuffer(cursor)
        self._root = self._file.root()
        self._growth = Budget.for_growth(cursor.size, source.url)
        self._scales = Budget("count of scales", limits.MAX_SCALES, source.url)
        self._names: dict[tuple[int, int], str] = {}  # By subgraph and tensor.

    def plan(self, wanted: Wanted) -> Plan:
        tensors, skipped, quantization = [], [], {}
        for name, (subgraph, tensor) in self._constants().items():
            if not wanted(name):
                skipped.append(name)
                continue
            tensors.append(self._planned(name, tensor))
            if found := self._quantization(tensor, subgraph):
                quantization[name] = found
        metadata = self._metadata() | ({QUANTIZATION: quantization} if quantization else {})
        annotations = Annotations(storable(metadata))
        return Plan("tflite", self._source, tensors, skipped, annotations, stop=self._next_model())

    def _next_model(self) -> int | None:
        """A FlatBuffer does not state its length, so another shows only by its magic number."""
        start = self._file.reach + _MAGIC_AT
        if start >= self._size:
            return None
        at = self._file.read(start, min(self._size - start, _MAX_TAIL_BYTES)).find(_MAGIC)
        return None if at < 0 else start + at - _MAGIC_AT

    def _constants(self) -> dict[str, tuple[int, Table]]:
        """Names need not be there, nor differ. A second tensor of one name gets "#2"."""
        constants: dict[str, tuple[int, Table]] = {}
        uses: dict[str, int] = {}
        for number, subgraph in enumerate(self._root.tables(_SUBGRAPHS)):
            check_tensor_count(len(self._names) + subgraph.vector(_TENSORS)[1], self._url)
            for index, tensor in enumerate(subgraph.tables(_TENSORS)):
                buffer = tensor.number(_BUFFER, "I")
                if not (self._span(buffer)[1] or tensor.number(_EXTERNAL_BUFFER, "I")):
                    continue
                stated = checked_name(tensor.text(_NAME) or f"tensor_{index}", self._url)
                name = stated
                while name in constants:
                    uses[stated] = uses.get(stated, 1) + 1
                    name = f"{stated}#{uses[stated]}"
                constants[name], self._names[number, index] = (number, tensor), name
        return constants

    def _span(self, number: int) -> tuple[int, int]:
        """A buffer's start and size. Past 2 GB, the data follows the FlatBuffer."""
        if not (buffer := self._root.table_at(_BUFFERS, number)):
            if number:
                raise malformed(self._url, f"it names buffer {number:,}, which it lacks")
            return 0, 0
        if (offset := buffer.number(_OFFSET, "Q")) <= 1:
            return buffer.vector(_DATA)
        self._file.require(offset, size := buffer.number(_SIZE, "Q"))
        return offset, size

    def _planned(self, name: str, tensor: Table) -> PlannedTensor:
        if tensor.number(_EXTERNAL_BUFFER, "I"):
            raise malformed(self._url, "its data is in another file, which is refused", name)
        if (dtype := _dtype_of(tensor)) not in (*DTYPES, STRING):
            raise unreadable_dtype(self._url, dtype, name)
        info = checked_info(name, dtype, tensor.numbers(_SHAPE, "i"), self._url)
        start, size = self._span(tensor.number(_BUFFER, "I"))
        pieces = (piece(self._source, start, start + size),)
        if dtype == STRING and size >= info.nbytes + _Strings.EXTRA_BYTES:
            info = msgspec.structs.replace(info, nbytes=size - _Strings.EXTRA_BYTES)
            return PlannedTensor(info, pieces, _Strings(self._source))
        if dtype != STRING and (sparsity := tensor.table(_SPARSITY)):
            return self._sparse(info, sparsity, start, size)
        if dtype == STRING or size != info.nbytes:
            reason = f"{dtype} of shape {list(info.shape)} does not take {size:,} bytes"
            raise malformed(self._url, reason, name)
        return PlannedTensor(info, pieces)

    def _sparse(self, info: TensorInfo, sparsity: Table, start: int, size: int) -> PlannedTensor:
        url, name = self._url, info.name
        if DTYPES[info.dtype].bits < 8:
            raise unreadable_dtype(url, f"sparse {info.dtype}", name)
        count = math.prod(filter(None, info.shape))
        limit = min(limits.FREE_SPARSE_ITEMS + limits.MAX_EXPANSION * size, limits.MAX_SPARSE_ITEMS)
        check_limit("count of sparse elements", count, limit, url, name)
        self._growth.spend(info.nbytes)
        dimensions = list(itertools.islice(sparsity.tables(_DIMENSIONS), 2 * limits.MAX_RANK))
        spans, levels = [(start, size)], []
        try:
            axes = _traversed_axes(info.shape, sparsity, dimensions)
            for (length, stride), dimension in zip(axes, dimensions, strict=True):
                arrays = []
                for number in (_SEGMENTS, _INDICES) if dimension.number(_IS_SPARSE, "b") else ():
                    code = _INDEX_CODES[dimension.number(number - 1, "B")]
                    holder = dimension.table(number)
                    first, items = holder.vector(0, struct.calcsize(code)) if holder else (0, 0)
                    spans.append((first, items * struct.calcsize(code)))
                    arrays.append((code, spans[-1][1]))
                levels.append(_Level(length, stride, tuple(arrays)))
        except (LookupError, ValueError):
            raise _misfit(url, name) from None
        pieces = tuple(piece(self._source, first, first + count) for first, count in spans)
        return PlannedTensor(info, pieces, _Sparse(self._source, size, tuple(levels)))

    def _quantization(self, tensor: Table, subgraph: int) -> dict[str, Any]:
        """A value is (stored - zero_point) * scale."""
        if not (stated := tensor.table(_QUANTIZATION)):
            return {}
        if stated.number(_DETAILS_TYPE, "B") in _BY_BLOCKS and (details := stated.table(_DETAILS)):
            scales, zero_points = (
                self._names.get((subgraph, details.number(number, "i")))
                for number in (_SCALES_TENSOR, _ZERO_POINTS_TENSOR)
            )
            found = {"scale_tensor": scales, "zero_point_tensor": zero_points}
            axes = details.numbers(_AXES, "i") or [stated.number(_AXIS, "i")]
            return found | {"block_size": details.number(_BLOCK_SIZE, "i"), "axes": axes}
        self._scales.spend(max(stated.vector(_SCALE)[1], stated.vector(_ZERO_POINT)[1]))
        if not (scale := stated.numbers(_SCALE, "f")):
            return {}
        zero_point = stated.numbers(_ZERO_POINT, "q") or [0]
        if len(scale) == len(zero_point) == 1:
            return {"scale": scale[0], "zero_point": zero_point[0]}
        zero_point *= len(scale) if len(zero_point) == 1 else 1  # One may stand for all.
        return {"scale": scale, "zero_point": zero_point, "axis": stated.number(_AXIS, "i")}

    def _metadata(self) -> dict[str, Any]:
        metadata: dict[str, Any] = {}
        for entry in self._root.tables(_METADATA):
            start, size = self._span(entry.number(1, "I"))
            if size <= _MAX_TEXT_BYTES:
                text = self._file.read(start, size).rstrip(b"\0").decode(errors="surrogateescape")
                metadata |= {entry.text(0): text} if text.isprintable() else {}
        metadata["version"] = self._root.number(_VERSION, "I")
        metadata["description"] = self._root.text(_DESCRIPTION)
        if main := self._root.table_at(_SUBGRAPHS, 0):
            for key, number in (("inputs", _INPUTS), ("outputs", _OUTPUTS)):
                ends = (main.table_at(_TENSORS, index) for index in main.numbers(number, "i"))
                metadata[key] = [self._described(tensor) for tensor in ends if tensor]
        return metadata

    def _described(self, tensor: Table) -> dict[str, Any]:
        name, shape = tensor.text(_NAME), tensor.numbers(_SHAPE, "i")
        described = {"name": name, "dtype": _dtype_of(tensor), "shape": shape}
        return described | self._quantization(tensor, 0)


def _dtype_of(tensor: Table) -> str:
    number = tensor.number(_TYPE, "B")
    return _DTYPES[number] if number < len(_DTYPES) else f"TFLite's type {number}"


def _misfit(url: str, name: str) -> Exception:
    return malformed(url, "its sparse layout does not fit its shape and values", name)


def _traversed_axes(
    shape: tuple[int, ...], sparsity: Table, dimensions: list[Table]
) -> list[tuple[int, int]]:
    """The length and dense stride of each axis, in stored order. A blocked axis counts as two."""
    order, blocked = sparsity.numbers(_ORDER, "i"), sparsity.numbers(_BLOCK_MAP, "i")
    axes = [(length, math.prod(shape[n + 1 :])) for n, length in enumerate(shape)]
    if sorted(order) != list(range(len(dimensions))) or len(order) != len(axes) + len(blocked):
        raise ValueError
    for axis in blocked:
        block = dimensions[order.index(len(axes))].number(_DENSE_SIZE, "i")
        length, stride = axes[axis]
        if block < 1 or length % block or not 0 <= axis < len(shape):
            raise ValueError
        axes[axis] = length // block, stride * block
        axes.append((block, stride))
    return [axes[axis] for axis in order]


class _Level(msgspec.Struct, frozen=True):
    length: int
    stride: int
    arrays: tuple[tuple[str, int], ...]  # If sparse: the type and size of its segments and indices.


@dataclass(frozen=True)
class _Sparse:
    """The codec for values whose axes are each dense or compressed. The rest is zeros."""

    source: ByteSource = field(repr=False)
    value_bytes: int
    levels: tuple[_Level, ...]

    def decode(self, spans: Sequence[DiskSpan], tensor: TensorInfo) -> Iterator[bytes | memoryview]:
        import numpy as np

        joined, position = JoinedSpans(spans), 0

        def take(dtype: Any, size: int) -> Any:
            nonlocal position
            chunks, position = read_chunks(joined.part(position, position + size)), position + size
            return np.frombuffer(as_buffer(chunks, size, self.source.scratch_path), dtype)

        dtype = np.dtype(f"V{DTYPES[tensor.dtype].bits // 8}")
        try:
            values, places = take(dtype, self.value_bytes), np.zeros(1, np.int32)
            for level in self.levels:
                places = _descend(places, level, *(take(f"<{c}", n) for c, n in level.arrays))
            yield from dense_chunks(places, values, math.prod(tensor.shape))
        except ValueError:
            raise _misfit(self.source.url, tensor.name) from None


def _descend(places: Any, level: _Level, segments: Any = None, indices: Any = None) -> Any:
    """From where each stored row starts in the dense tensor, to where each of its items does."""
    import numpy as np

    if segments is None:
        return np.add.outer(places, np.arange(level.length, dtype=np.int32) * level.stride).ravel()
    if segments.size != places.size + 1 or (segments[0], segments[-1]) != (0, indices.size):
        raise ValueError
    counts = np.diff(segments.astype(np.int64))
    if ((counts < 0) | (counts > level.length)).any():
        raise ValueError
    if ((indices < 0) | (indices >= level.length)).any():
        raise ValueError
    return np.repeat(places, counts) + indices.astype(np.int32) * level.stride


@dataclass(frozen=True)
class _Strings:
    """The codec for a count, the offset of each string and of the end, and then their bytes."""

    EXTRA_BYTES = 8
    source: ByteSource = field(repr=False)

    def decode(self, spans: Sequence[DiskSpan], tensor: TensorInfo) -> Iterator[bytes | memoryview]:
        import numpy as np

        size, count = tensor.nbytes + self.EXTRA_BYTES, math.prod(tensor.shape)
        data = as_buffer(read_chunks(spans), size, self.source.scratch_path)
        header = np.frombuffer(data, "<u4", count + 2)
        starts, stops = header[1:-1], header[2:]
        if (*header[:2], header[-1]) != (count, header.nbytes, size) or (stops < starts).any():
            raise malformed(self.source.url, "its strings do not fill their buffer", tensor.name)
        return length_prefixed(map(int, stops - starts), memoryview(data)[header.nbytes :])
