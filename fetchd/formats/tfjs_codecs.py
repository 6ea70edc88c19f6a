"""Undoes TensorFlow.js's quantization, with the very bits that TensorFlow.js gives."""

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from fetchd.formats.codecs import CHUNK_BYTES, read_chunks
from fetchd.model.source import DiskSpan
from fetchd.model.tensors import TensorInfo

if TYPE_CHECKING:
    from numpy.typing import NDArray

_CHUNK_ELEMENTS = CHUNK_BYTES // 4  # Every result is four bytes wide.


class Affine(msgspec.Struct, frozen=True):
    """`level * scale + min`, worked out in float64 as JavaScript does, and then narrowed."""

    item_bytes: Literal[1, 2]
    scale: float
    min: float

    def decode(self, spans: Sequence[DiskSpan], tensor: TensorInfo) -> Iterator[memoryview]:
        import numpy as np

        chunks = _levels(spans, self.item_bytes)
        level_count = 256**self.item_bytes
        if tensor.nbytes // 4 < level_count:  # A table would be more work than the tensor.
            return (_bytes_of(self._values(levels, tensor.dtype)) for levels in chunks)
        return _looked_up(self._values(np.arange(level_count), tensor.dtype), chunks)

    def _values(self, levels: "NDArray[Any]", dtype: str) -> "NDArray[Any]":
        import numpy as np

        with np.errstate(all="ignore"):  # Overflow has a defined result here.
            exact = levels.astype(np.float64) * self.scale + self.min
            if dtype == "float32":
                return exact.astype("<f4")
            # Math.round sends ties upwards. An Int32Array wraps, and holds infinity as 0.
            below = np.floor(exact)
            wrapped = np.nan_to_num(np.fmod(below + (exact - below >= 0.5), 2**32))
            return wrapped.astype(np.int64).astype("<i4")  # type: ignore[no-any-return]


class Half(msgspec.Struct, frozen=True):
    """float16 widened to float32."""

    item_bytes: Literal[2] = 2

    def decode(self, spans: Sequence[DiskSpan], tensor: TensorInfo) -> Iterator[memoryview]:
        return _looked_up(_widened_halves(), _levels(spans, self.item_bytes))


@functools.cache
def _widened_halves() -> "NDArray[Any]":
    import numpy as np

    bits = np.arange(2**16, dtype="<u4")
    halves = bits.astype("<u2").view("<f2")
    # Some processors set a NaN's quiet bit as they convert it. TensorFlow.js only moves bits.
    nans = (bits & 0x8000) << 16 | 0x7F800000 | (bits & 0x3FF) << 13
    with np.errstate(invalid="ignore"):
        return np.where(np.isnan(halves), nans, halves.astype("<f4").view("<u4"))


def _levels(spans: Sequence[DiskSpan], item_bytes: int) -> Iterator["NDArray[Any]"]:
    import numpy as np

    for chunk in read_chunks(spans, item_bytes, _CHUNK_ELEMENTS * item_bytes):
        yield np.frombuffer(chunk, f"<u{item_bytes}")


def _looked_up(table: "NDArray[Any]", chunks: Iterator["NDArray[Any]"]) -> Iterator[memoryview]:
    # Every level is in the table; "clip" only spares numpy its slower bounds check.
    return (_bytes_of(table.take(levels, mode="clip")) for levels in chunks)


def _bytes_of(values: "NDArray[Any]") -> memoryview:
    return values.view("u1").data
