"""IDX, the format of MNIST and its kin: one big-endian array, named after its file.

Where a compressed file over 64 KiB holds several arrays, `show` and a selection see only the first.
"""

import struct

from fetchd.formats.checks import check_limit, checked_info, wrong_size
from fetchd.formats.codecs import StoredArray
from fetchd.formats.local import piece, spooled
from fetchd.formats.sniff import HEAD_BYTES
from fetchd.formats.unpack import unpack_limit, unpacked_name
from fetchd.model.plan import ByteSource, Plan, PlannedTensor, Wanted
from fetchd.model.tensors import DTYPES, TensorInfo

_DTYPES = {0x8: "uint8", 0x9: "int8", 0xB: "int16", 0xC: "int32", 0xD: "float32", 0xE: "float64"}


def _parse_header(source: ByteSource, head: bytes) -> tuple[int, TensorInfo]:
    """The header's size, and the array."""
    dtype, rank = _DTYPES[head[2]], head[3]
    header_bytes = 4 + 4 * rank
    if len(head) < header_bytes:
        raise wrong_size(source.url, len(head), header_bytes)
    shape = struct.unpack_from(f">{rank}I", head, 4)
    return header_bytes, checked_info(unpacked_name(source.name), dtype, shape, source.url)


async def is_one_array(packed: ByteSource, head: bytes, packing: str) -> bool:
    """Does no second array follow, as far as that shows without unpacking the file?

    A gzip stream ends in its content's size. Where the end is at hand and states another, or the
    packing states none, only unpacking can tell.
    """
    header_bytes, info = _parse_header(packed, head)
    check_limit("unpacked size", info.nbytes, await unpack_limit(packed), packed.url)
    size = await packed.size()
    if size > HEAD_BYTES and not packed.is_wanted_whole:
        return True
    if packing != "gzip" or size <= HEAD_BYTES:
        return False
    stated = await (await spooled(packed)).read(size - 4, size)
    return int.from_bytes(stated, "little") == (header_bytes + info.nbytes) % 2**32


async def read_idx(
    source: ByteSource, head: bytes, wanted: Wanted, packing: str | None = None
) -> Plan:
    """`head` is already unpacked. The rest unpacks straight into the output, with no copy."""
    header_bytes, info = _parse_header(source, head)
    size, dtype = await source.size(), DTYPES[info.dtype]
    stop = size if packing else header_bytes + info.nbytes
    if size < stop:
        raise wrong_size(source.url, size, stop)
    if not wanted(info.name):
        return Plan("idx", source, [], [info.name], stop=stop)

    stored_dtype = repr(dtype.npy).replace("<", ">") if dtype.bits > 8 else None
    if packing or stored_dtype:
        codec = StoredArray(source, header_bytes, packing, stored_dtype=stored_dtype)
        tensor = PlannedTensor(info, (piece(source, 0, stop),), codec)
    else:
        tensor = PlannedTensor(info, (piece(source, header_bytes, stop),))
    return Plan("idx", source, [tensor], stop=stop)
