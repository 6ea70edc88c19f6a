"""Descriptions of tensors, apart from their values."""

import msgspec


class TensorInfo(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """A tensor in its final form: C order and little-endian, as `dtypes.py` describes."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int


class StoredTensor(TensorInfo, frozen=True, gc=False, array_like=True):
    """A tensor in a finished file."""

    offset: int
    crc: int  # CRC-32 of its `nbytes` bytes.
