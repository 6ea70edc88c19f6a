"""Tensors and their dtypes, described apart from their values. This imports no numpy.

A dtype is a string: one of the names below, which are numpy's and ml_dtypes', or

- "string": for each element a little-endian uint32 count and then that many bytes;
- the `repr` of a little-endian npy descr, for what only numpy has: "'<U5'", "[('a', '<f4')]";
- a key of `BLOCK_TYPES`, such as "q4_0". The shape counts values, not blocks.

Elements under eight bits are packed, as in safetensors and ONNX.
"""

import math
from typing import Any

import msgspec

from fetchd.errors import UsageError

STRING = "string"
STRING_PREFIX_BYTES = 4  # The count before each element.


class DType(msgspec.Struct, frozen=True):
    bits: int
    npy: str | None  # None where plain numpy lacks it.
    safetensors: str | None
    is_float: bool = False


class BlockType(msgspec.Struct, frozen=True):
    """A quantized dtype: each run of `block_items` along the last axis takes `block_bytes`."""

    block_items: int
    block_bytes: int

    def shape_in_blocks(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if self.block_items == 1:  # It may be a scalar.
            return shape
        return (*shape[:-1], math.prod(shape[-1:]) // self.block_items)

    def shape_in_items(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if self.block_items == 1:
            return shape
        return (*shape[:-1], math.prod(shape[-1:]) * self.block_items)

    def fills_rows(self, shape: tuple[int, ...]) -> bool:
        return math.prod(shape[-1:]) % self.block_items == 0


DTYPES = {
    "bool": DType(8, "|b1", "BOOL"),
    "uint8": DType(8, "|u1", "U8"),
    "int8": DType(8, "|i1", "I8"),
    "uint16": DType(16, "<u2", "U16"),
    "int16": DType(16, "<i2", "I16"),
    "uint32": DType(32, "<u4", "U32"),
    "int32": DType(32, "<i4", "I32"),
    "uint64": DType(64, "<u8", "U64"),
    "int64": DType(64, "<i8", "I64"),
    "float16": DType(16, "<f2", "F16", is_float=True),
    "float32": DType(32, "<f4", "F32", is_float=True),
    "float64": DType(64, "<f8", "F64", is_float=True),
    "complex64": DType(64, "<c8", "C64"),
    "complex128": DType(128, "<c16", None),
    "bfloat16": DType(16, None, "BF16", is_float=True),
    "float8_e5m2": DType(8, None, "F8_E5M2", is_float=True),
    "float8_e4m3fn": DType(8, None, "F8_E4M3", is_float=True),
    "float8_e8m0fnu": DType(8, None, "F8_E8M0", is_float=True),
    "float8_e4m3fnuz": DType(8, None, "F8_E4M3FNUZ", is_float=True),
    "float8_e5m2fnuz": DType(8, None, "F8_E5M2FNUZ", is_float=True),
    "float6_e2m3fn": DType(6, None, "F6_E2M3", is_float=True),
    "float6_e3m2fn": DType(6, None, "F6_E3M2", is_float=True),
    "float4_e2m1fn": DType(4, None, "F4", is_float=True),
    "uint4": DType(4, None, None),
    "int4": DType(4, None, None),
    "uint2": DType(2, None, None),
    "int2": DType(2, None, None),
}
# Each loads with a byte to an element. Six-bit floats do not: safetensors gives them no bit order.
PACKED = tuple(name for name, dtype in DTYPES.items() if dtype.bits in (2, 4))

# PyTorch's. A value is (stored - zero_point) * scale, and the metadata has those by name.
AFFINE_TYPES = {"qint8": "int8", "quint8": "uint8", "qint32": "int32"}

# Keys of the metadata. Each maps tensors' names: to those two numbers, or to why it has no values.
QUANTIZATION = "__quantization__"
LEFT_OUT = "__left_out__"

# Those, and ggml's under its names.
BLOCK_TYPES = {
    **{name: BlockType(1, DTYPES[stored].bits // 8) for name, stored in AFFINE_TYPES.items()},
    "q4_0": BlockType(32, 18),
    "q4_1": BlockType(32, 20),
    "q5_0": BlockType(32, 22),
    "q5_1": BlockType(32, 24),
    "q8_0": BlockType(32, 34),
    "q8_1": BlockType(32, 36),
    "iq4_nl": BlockType(32, 18),
    "mxfp4": BlockType(32, 17),
    "nvfp4": BlockType(64, 36),
    "q2_0": BlockType(64, 18),
    "q1_0": BlockType(128, 18),
    "q2_k": BlockType(256, 84),
    "q3_k": BlockType(256, 110),
    "q4_k": BlockType(256, 144),
    "q5_k": BlockType(256, 176),
    "q6_k": BlockType(256, 210),
    "q8_k": BlockType(256, 292),
    "iq1_s": BlockType(256, 50),
    "iq1_m": BlockType(256, 56),
    "iq2_xxs": BlockType(256, 66),
    "iq2_xs": BlockType(256, 74),
    "iq2_s": BlockType(256, 82),
    "iq3_xxs": BlockType(256, 98),
    "iq3_s": BlockType(256, 110),
    "iq4_xs": BlockType(256, 136),
    "tq1_0": BlockType(256, 54),
    "tq2_0": BlockType(256, 66),
}


_FLOAT_SPELLINGS = {
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "float32": ("fp32", "f32", "float", "single"),
    "float64": ("fp64", "f64", "double"),
    "float8_e5m2": ("fp8_e5m2", "f8_e5m2"),
    "float8_e4m3fn": ("fp8_e4m3fn", "fp8_e4m3", "f8_e4m3"),
    "float8_e5m2fnuz": ("fp8_e5m2fnuz", "f8_e5m2fnuz"),
    "float8_e4m3fnuz": ("fp8_e4m3fnuz", "f8_e4m3fnuz"),
}


class TensorInfo(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """A tensor in its final form: C order and little-endian, as the top of this file describes."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int


class StoredTensor(TensorInfo, frozen=True, gc=False, array_like=True):
    """A tensor in a finished file. Several may share bytes.

    A view, which has `strides`, starts at `offset` too. Its `nbytes` and `crc` are those of its
    values in C order, so they are the same in every form, and do not describe a run of the file.
    """

    offset: int
    crc: int  # CRC-32 of its final bytes.
    file: int = 0  # Which of its entry's `paths` it lies in.
    strides: tuple[int, ...] | None = None  # In elements, and none negative. None is C order.


def is_float(dtype: str) -> bool:
    return dtype in DTYPES and DTYPES[dtype].is_float


def is_descriptor(dtype: str) -> bool:
    """True for a dtype that only numpy has, which goes by its npy descriptor."""
    return dtype.startswith(("'", "[", "("))


def is_known(dtype: str) -> bool:
    """False for a name that only a later release knows."""
    return dtype in (*DTYPES, *BLOCK_TYPES, STRING) or is_descriptor(dtype)


def byte_count(dtype: str, shape: tuple[int, ...]) -> int:
    """The `nbytes` of a tensor whose dtype is in `DTYPES`, or is a block type."""
    count = math.prod(shape)
    if block := BLOCK_TYPES.get(dtype):
        return -(-count // block.block_items) * block.block_bytes
    return (count * DTYPES[dtype].bits + 7) // 8


def any_dtype_name(dtype: Any) -> str:
    """The name of a dtype of numpy, torch or jax."""
    if isinstance(dtype, str) or type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    import numpy as np

    try:
        return str(np.dtype(dtype).name)
    except TypeError:
        raise UsageError(f"dtype must be a float type or its name, not {dtype!r}.") from None


def float_dtype_named(text: str) -> str:
    """The dtype to cast floats to, from any usual spelling: "BF16", "half", "torch.float32"."""
    spelling = text.strip().lower().rpartition(".")[2]
    for name, others in _FLOAT_SPELLINGS.items():
        if spelling == name or spelling in others:
            return name
    raise UsageError(f"Cannot cast to {text!r}. Choose from {', '.join(_FLOAT_SPELLINGS)}.")


def check_overflow(overflow: str | None) -> str | None:
    choice = None if overflow is None else str(overflow).strip().lower()
    if choice not in (None, "inf", "saturate"):
        raise UsageError(f'overflow is "inf" or "saturate", not {overflow!r}.')
    return choice
