"""Casts a plan's floats as they are copied. Each is rounded once, to nearest, ties to even."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from fetchd.errors import FormatError
from fetchd.formats.codecs import checked, read_chunks, whole_items
from fetchd.model.arrays import FLOAT4, Array, numpy_dtype, unpack_bits
from fetchd.model.dtypes import DTYPES, byte_count, float_dtype_named
from fetchd.model.plan import Codec, Plan, PlannedTensor
from fetchd.model.source import DiskSpan
from fetchd.model.tensors import TensorInfo


@dataclass(frozen=True)
class _Cast:
    original: TensorInfo
    codec: Codec | None
    crc: int | None
    dtype: str

    def decode(self, spans: Sequence[DiskSpan], tensor: TensorInfo) -> Iterator[bytes | memoryview]:
        original, target = self.original, numpy_dtype(self.dtype)
        chunks = self.codec.decode(spans, original) if self.codec else read_chunks(spans)
        source, left = numpy_dtype(original.dtype), tensor.nbytes // target.itemsize
        chunks = checked(chunks, original.nbytes, self.crc, original.name)
        for chunk in whole_items(chunks, source.itemsize):
            if original.dtype == FLOAT4:
                values = unpack_bits(chunk, FLOAT4, (min(2 * len(chunk), left),))
            else:
                values = np.frombuffer(chunk, source)
            left -= values.size
            yield _rounded(values, self.dtype).view(np.uint8).data


def _rounded(values: Array, dtype: str) -> Array:
    with np.errstate(all="ignore"):
        if DTYPES[dtype].npy is None:  # ml_dtypes rounds correctly from float32 alone.
            wide = values.dtype == np.float64
            values = _rounded_to_odd(values) if wide else values.astype(np.float32, copy=False)
        return values.astype(numpy_dtype(dtype))


def _rounded_to_odd(values: Array) -> Array:
    """float32 whose last bit records any inexactness, so that rounding it again is harmless."""
    narrow = values.astype(np.float32)
    inexact, overshot = narrow != values, np.abs(narrow) > np.abs(values)
    bits = narrow.view(np.uint32)
    bits -= overshot
    bits |= inexact
    return narrow


def _cast_tensor(tensor: PlannedTensor, dtype: str) -> PlannedTensor:
    info = tensor.info
    known = DTYPES.get(info.dtype)
    if known is None or not known.is_float or info.dtype == dtype:
        return tensor
    if known.bits < 8 and info.dtype != FLOAT4:
        message = f"Cannot cast {info.name!r}: {info.dtype} has no agreed bit order. --exclude it."
        raise FormatError(message, variable=info.name)
    cast = TensorInfo(info.name, dtype, info.shape, byte_count(dtype, info.shape))
    return PlannedTensor(cast, tensor.pieces, _Cast(info, tensor.codec, tensor.crc, dtype))


def cast_plan(plan: Plan, dtype: str) -> Plan:
    """The plan with every float tensor in `dtype`, and all others as they were."""
    dtype = float_dtype_named(dtype)
    tensors = [_cast_tensor(tensor, dtype) for tensor in plan.tensors]
    return msgspec.structs.replace(plan, tensors=tensors)
