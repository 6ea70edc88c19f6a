"""The header of an npy file, written without numpy."""

import functools
import struct

from fetchd.model.dtypes import DTYPES, STRING
from fetchd.model.tensors import TensorInfo

MAGIC = b"\x93NUMPY"
ALIGNMENT = 64


def numpy_lacks(dtype: str) -> bool:
    return dtype == STRING or (dtype in DTYPES and DTYPES[dtype].npy is None)


def npy_header(tensor: TensorInfo) -> bytes:
    """What goes before the tensor's bytes.

    A dtype that numpy lacks is declared as void, which nobody can mistake for integers. Strings
    and packed elements have no fixed size in bytes, so they are declared flat.
    """
    known = DTYPES.get(tensor.dtype)
    if known and known.bits >= 8:
        return _header(repr(known.npy or f"|V{known.bits // 8}"), tensor.shape)
    if numpy_lacks(tensor.dtype):
        return _header("'|V1'", (tensor.nbytes,))
    return _header(tensor.dtype, tensor.shape)


@functools.lru_cache(maxsize=1024)
def _header(descr: str, shape: tuple[int, ...]) -> bytes:
    text = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}, }}".encode()
    version, layout = (1, "<6sBxH") if text.isascii() and len(text) < 65000 else (3, "<6sBxI")
    text += b" " * (-(struct.calcsize(layout) + len(text) + 1) % ALIGNMENT) + b"\n"
    return struct.pack(layout, MAGIC, version, len(text)) + text
