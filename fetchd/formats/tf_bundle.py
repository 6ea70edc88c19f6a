"""A TensorFlow checkpoint: PREFIX.index says where tensors lie in PREFIX.data-0000K-of-0000N.

Each tensor is checked against its CRC-32C. A partitioned variable comes whole, under its one name.
Variants, such as a data iterator's state, are left out, and dtypes under eight bits are not read.
"""

import itertools
import math
import posixpath
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import msgspec
from awscrt.checksums import crc32c  # type: ignore[import-untyped]

from fetchd.errors import FetchdError
from fetchd.formats import leveldb
from fetchd.formats.buffers import as_buffer, length_prefixed, zeros
from fetchd.formats.checks import (
    check_limit,
    check_tensor_count,
    checked_info,
    damaged,
    left_out_notices,
    malformed,
    no_checkpoint,
    unless_absent,
    unreadable_dtype,
    wrong_size,
)
from fetchd.formats.cursor import Cursor, walk
from fetchd.formats.local import piece
from fetchd.formats.protobuf import DELIMITED, FIXED32, VARINT, fields, signed, varint
from fetchd.formats.sniff import not_readable
from fetchd.model import limits
from fetchd.model.plan import Annotations, ByteSource, Plan, PlannedTensor, Wanted
from fetchd.model.tensors import DTYPES, LEFT_OUT, STRING, TensorInfo
from fetchd.runtime.spans import DiskSpan, JoinedSpans, read_chunks
from fetchd.runtime.threads import check_cancelled, in_thread, run_all

# Quantized types (11 to 13, 15 and 16) are their integers: the scales are other variables.
_DTYPES = {
    1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 7: STRING,
    8: "complex64", 9: "int64", 10: "bool", 11: "int8", 12: "uint8", 13: "int32", 14: "bfloat16",
    15: "int16", 16: "uint16", 17: "uint16", 18: "complex128", 19: "float16", 22: "uint32",
    23: "uint64", 24: "float8_e5m2", 25: "float8_e4m3fn", 26: "float8_e4m3fnuz",
    28: "float8_e5m2fnuz",
}  # fmt: skip
_OPAQUE = (20, 21)  # Resources and variants, such as the state of a data iterator.
_UINT32 = struct.Struct("<I")

_Extents = tuple[tuple[int, int], ...]  # For each axis a start and a length, which is -1 for all.


class _Entry(msgspec.Struct):
    dtype: int = 0
    shape: list[int] = []
    shard: int = 0
    offset: int = 0
    size: int = 0
    crc: int = 0
    slices: list[_Extents] = []  # Of a partitioned variable. Each has an entry of its own.


class _Part(msgspec.Struct, frozen=True):
    """What is stored of a tensor in one place: all of it, or one slice."""

    origin: tuple[int, ...]
    entry: _Entry


class _Index(msgspec.Struct):
    shard_count: int = 0
    variables: list[tuple[TensorInfo, list[_Part]]] = []
    skipped: list[str] = []
    opaque: dict[str, _Entry] = {}


async def read_bundle(source: ByteSource, head: bytes, wanted: Wanted) -> Plan:
    url, size = source.url, await source.size()
    check_limit("size in bytes", size, limits.MAX_BUNDLE_INDEX_BYTES, url)
    table = head if len(head) == size else await source.read(0, size)
    index = await in_thread(lambda: _parse_index(table, url, wanted))
    prefix = re.sub(r"(?i)\.index$", "", source.name)

    def shard(number: int) -> ByteSource:
        return source.sibling(f"{prefix}.data-{number:05}-of-{index.shard_count:05}", literal=True)

    for number in {entry.shard for name, entry in index.opaque.items() if wanted(name)}:
        shard(number)  # So that `get` keeps it.
    uses = await in_thread(lambda: _uses_by_shard(index))
    shards = {number: shard(number) for number in uses}
    sizes = await run_all(_string_sizes(shards[number], uses[number]) for number in uses)
    tensors = await in_thread(lambda: _planned(source, index, shards, sizes))
    opaque = dict.fromkeys(index.opaque, "a variant or resource of TensorFlow's own")
    annotations = Annotations({LEFT_OUT: opaque} if opaque else {})
    notices = left_out_notices(opaque, wanted, url)
    return Plan("tensorflow", source, tensors, index.skipped, annotations, notices)


async def read_saved_model(source: ByteSource, head: bytes, wanted: Wanted) -> Plan:
    """saved_model.pb is the graph, and the weights are a bundle beside it."""
    if plan := await _read_named(source, "variables/variables.index", wanted):
        return plan
    raise not_readable(
        source.url,
        "a TensorFlow protobuf (.pb) with no variables/variables.index beside it. "
        "Convert it with tensorflowjs_converter",
    )


async def read_checkpoint_state(source: ByteSource, head: bytes, wanted: Wanted) -> Plan:
    """The file `checkpoint` names a folder's latest prefix, often by its writer's absolute path."""
    stated = re.search(rb'model_checkpoint_path:\s*"([^"\n]+)"', head)
    escaped = stated[1] if stated else b""
    path = re.sub(rb"\\([0-3][0-7]{2})", lambda octal: bytes([int(octal[1], 8)]), escaped)
    prefix = posixpath.basename(path.decode(errors="replace").replace("\\", "/"))
    if not (prefix and prefix.isprintable()):
        raise malformed(source.url, "it does not name a checkpoint")
    if plan := await _read_named(source, f"{prefix}.index", wanted):
        return plan
    reason = f"it names {prefix!r}, and no {prefix}.index lies beside it. Name an .index file"
    raise no_checkpoint(source.url, reason)


async def _read_named(source: ByteSource, path: str, wanted: Wanted) -> Plan | None:
    index = source.sibling(path, literal=True)
    if await unless_absent(index.size()) is None:
        return None
    return msgspec.structs.replace(await read_bundle(index, b"", wanted), main_file=source)


def _parse_index(table: bytes, url: str, wanted: Wanted) -> _Index:
    values: dict[bytes, bytes] = {}
    for count, (key, value) in enumerate(leveldb.entries(table, url)):
        check_tensor_count(count, url)
        if key in values:
            raise malformed(url, "the name is a duplicate", key.decode(errors="replace"))
        values[key] = value
    index = _Index(_shard_count(values.pop(b"", b""), url))
    for key in [key for key in values if not key.startswith(b"\0")]:  # Those are slices.
        name, entry = key.decode(errors="backslashreplace"), _parse_entry(values.pop(key), url)
        if entry.dtype in _OPAQUE:
            index.opaque[name] = entry
        elif not wanted(name):
            index.skipped.append(name)
        elif entry.dtype not in _DTYPES:
            raise unreadable_dtype(url, f"TensorFlow's type {entry.dtype}", name)
        else:
            info = checked_info(name, _DTYPES[entry.dtype], entry.shape, url)
            parts = _slices(key, entry, values, url) or [_Part((0,) * len(info.shape), entry)]
            for part in parts:
                _check_part(part.entry, info, index.shard_count, url)
            index.variables.append((info, parts))
    return index


def _numbers(cursor: Cursor, length: int) -> dict[int, int]:
    found = fields(cursor, length)
    return {number: signed(value) for number, wire_type, value in found if wire_type == VARINT}


def _repeated(cursor: Cursor, length: int, field_number: int) -> list[dict[int, int]]:
    """The messages of a field that has one for each axis."""
    found = (
        _numbers(cursor, value)
        for number, wire_type, value in fields(cursor, length)
        if (number, wire_type) == (field_number, DELIMITED)
    )
    return list(itertools.islice(found, limits.MAX_RANK + 1))


def _shard_count(header: bytes, url: str) -> int:
    numbers = _numbers(Cursor(header, url), len(header))
    if numbers.get(2):
        raise malformed(url, "a big-endian machine wrote it, which fetchd does not read")
    if not 0 < numbers.get(1, 0) <= limits.MAX_SHARDS:
        raise malformed(url, f"its count of shards is not from 1 to {limits.MAX_SHARDS:,}")
    return numbers[1]


def _parse_entry(message: bytes, url: str) -> _Entry:
    cursor, entry = Cursor(message, url), _Entry()
    plain = {1: "dtype", 3: "shard", 4: "offset", 5: "size"}
    for number, wire_type, value in fields(cursor, len(message)):
        if wire_type == VARINT and number in plain:
            setattr(entry, plain[number], value)
        elif (number, wire_type) == (2, DELIMITED):
            entry.shape = [axis.get(1, 0) for axis in _repeated(cursor, value, 2)]
        elif (number, wire_type) == (6, FIXED32):
            (entry.crc,) = cursor.unpack(_UINT32)
        elif (number, wire_type) == (7, DELIMITED):
            check_limit("count of slices", len(entry.slices) + 1, limits.MAX_SLICES, url)
            extents = _repeated(cursor, value, 1)
            entry.slices.append(tuple((each.get(1, 0), each.get(2, -1)) for each in extents))
    return entry


def _slices(key: bytes, whole: _Entry, values: dict[bytes, bytes], url: str) -> list[_Part]:
    name, parts = key.decode(errors="replace"), []
    for extents in whole.slices:
        message = values.pop(_slice_key(key, extents), None)
        if message is None or len(extents) != len(whole.shape):
            raise malformed(url, "the index lacks one of its slices", name)
        entry, axes = _parse_entry(message, url), list(zip(extents, whole.shape, strict=True))
        shape = [size if length == -1 else length for (_, length), size in axes]
        if (entry.dtype, entry.shape) != (whole.dtype, shape):
            raise malformed(url, "a slice has another dtype or shape than is stated", name)
        parts.append(_Part(tuple(start for start, _ in extents), entry))
    if parts and not _tile_exactly(parts, whole.shape):
        raise malformed(url, "its slices overlap or leave gaps", name)
    return sorted(parts, key=lambda part: part.origin)


def _slice_key(key: bytes, extents: _Extents) -> bytes:
    """In TensorFlow's ordered code: zero, the name, the rank, and each start and length."""

    def number(value: int) -> bytes:
        size = max(value, ~value).bit_length() // 7 + 1
        ones = (1 << size) - 1 << 7 * size  # They lead, and tell the size.
        return (value % (1 << 8 * size) ^ ones).to_bytes(size)

    escaped = b"\0\xff".join(part.replace(b"\xff", b"\xff\0") for part in key.split(b"\0"))
    rank = bytes([1, len(extents)]) if extents else b"\0"
    return b"\0" + escaped + b"\0\1" + rank + b"".join(map(number, itertools.chain(*extents)))


def _tile_exactly(parts: list[_Part], shape: list[int]) -> bool:
    """They do if all lie inside, none overlap, and together they have the whole's size."""
    import numpy as np

    filled = [part for part in parts if math.prod(part.entry.shape)]
    if sum(math.prod(part.entry.shape) for part in filled) != math.prod(shape) or not all(
        0 <= start <= start + length <= size
        for part in parts
        for start, length, size in zip(part.origin, part.entry.shape, shape, strict=True)
    ):
        return False
    starts = np.array([part.origin for part in filled])
    stops = starts + np.array([part.entry.shape for part in filled])
    for n in range(1, len(filled)):
        check_cancelled()
        if ((starts[:n] < stops[n]) & (starts[n] < stops[:n])).all(axis=1).any():
            return False
    return True


def _check_part(entry: _Entry, info: TensorInfo, shard_count: int, url: str) -> None:
    if entry.shard >= shard_count:
        raise malformed(url, f"it lies in shard {entry.shard:,} of {shard_count:,}", info.name)
    count = math.prod(entry.shape)
    if info.dtype == STRING:
        fits = entry.size >= count + _UINT32.size
    else:
        fits = entry.size == checked_info(info.name, info.dtype, entry.shape, url).nbytes
    if not fits:
        reason = f"{count:,} {info.dtype} values do not take {entry.size:,} bytes"
        raise malformed(url, reason, info.name)


def _uses_by_shard(index: _Index) -> dict[int, list[tuple[TensorInfo, _Entry]]]:
    uses: dict[int, list[tuple[TensorInfo, _Entry]]] = {}
    for info, parts in index.variables:
        for part in parts:
            uses.setdefault(part.entry.shard, []).append((info, part.entry))
    return uses


async def _string_sizes(shard: ByteSource, uses: list[tuple[TensorInfo, _Entry]]) -> dict[int, int]:
    """Check that the shard holds these. Gives each string entry's count of characters, by `id`."""
    try:
        size = await shard.size()
    except FetchdError as error:
        error.name_variable(uses[0][0].name)
        raise

    def measure(cursor: Cursor) -> dict[int, int]:
        sizes, position = {}, 0
        for info, entry in sorted(uses, key=lambda use: (use[1].offset, use[1].size)):
            if entry.offset + entry.size > size:
                raise wrong_size(shard.url, size, entry.offset + entry.size, info.name)
            if entry.size and entry.offset < position:
                raise malformed(shard.url, "it overlaps another tensor", info.name)
            position = max(position, entry.offset + entry.size)
            if info.dtype == STRING:
                sizes[id(entry)] = _text_bytes(cursor, entry, info.name)
        return sizes

    return await walk(shard, measure)


def _text_bytes(cursor: Cursor, entry: _Entry, name: str) -> int:
    """Strings are their lengths as varints, a checksum of those, and then their bytes."""
    rest, count = entry.size - _UINT32.size, math.prod(entry.shape)
    if count == 1:  # Every checkpoint has such a one, and its size alone tells its length.
        return next(rest - n for n in range(1, 11) if rest - n < 128**n)
    cursor.position = entry.offset
    total = sum(_lengths(cursor, count))
    if cursor.position - entry.offset + total != rest:
        raise damaged(cursor.url, "its strings do not fill the bytes that it is given", name)
    return total


def _lengths(cursor: Cursor, count: int) -> Iterator[int]:
    for _ in range(count):
        check_cancelled()
        length = varint(cursor)
        check_limit("string's length", length, limits.MAX_STRING_BYTES, cursor.url)
        yield length


def _planned(
    source: ByteSource, index: _Index, shards: dict[int, ByteSource], sizes: list[dict[int, int]]
) -> list[PlannedTensor]:
    text_bytes, tensors = {key: size for each in sizes for key, size in each.items()}, []
    for info, parts in index.variables:
        entries = [part.entry for part in parts]
        if info.dtype == STRING:
            if not _follow_one_another(parts, info):
                raise unreadable_dtype(source.url, "string cut along a later axis", info.name)
            nbytes = info.nbytes + sum(text_bytes[id(entry)] for entry in entries)
            info = msgspec.structs.replace(info, nbytes=nbytes)
        pieces = (piece(shards[e.shard], e.offset, e.offset + e.size) for e in entries)
        tensors.append(PlannedTensor(info, tuple(pieces), _Stored(source, tuple(parts))))
    return tensors


def _follow_one_another(parts: Sequence[_Part], info: TensorInfo) -> bool:
    return all(tuple(part.entry.shape[1:]) == info.shape[1:] for part in parts)


@dataclass(frozen=True)
class _Stored:
    """The codec that holds each part to its CRC-32C, and joins them."""

    source: ByteSource = field(repr=False)
    parts: tuple[_Part, ...]

    def decode(self, spans: Sequence[DiskSpan], tensor: TensorInfo) -> Iterator[bytes | memoryview]:
        joined, sizes = JoinedSpans(spans), [part.entry.size for part in self.parts]
        read = self._strings if tensor.dtype == STRING else self._numbers
        starts = itertools.accumulate(sizes, initial=0)
        streams = (
            read(joined.part(start, start + part.entry.size), part.entry, tensor.name)
            for part, start in zip(self.parts, starts, strict=False)
        )
        if _follow_one_another(self.parts, tensor):
            return itertools.chain.from_iterable(streams)
        return self._placed(streams, tensor)

    def _placed(
        self, streams: Iterator[Iterator[bytes]], tensor: TensorInfo
    ) -> Iterator[bytes | memoryview]:
        import numpy as np

        from fetchd.model.arrays import final_bytes

        dtype, scratch = np.dtype(f"V{DTYPES[tensor.dtype].bits // 8}"), self.source.scratch_path
        whole = zeros(tensor.shape, dtype, scratch)
        for part, stream in zip(self.parts, streams, strict=True):
            shape, values = part.entry.shape, as_buffer(stream, part.entry.size, scratch)
            place = tuple(slice(at, at + n) for at, n in zip(part.origin, shape, strict=True))
            whole[place] = np.ndarray(shape, dtype, values)
        return final_bytes(whole)

    def _numbers(self, spans: list[DiskSpan], entry: _Entry, name: str) -> Iterator[bytes]:
        crc = 0
        for chunk in read_chunks(spans):
            crc = crc32c(chunk, crc)
            yield chunk
        self._check(crc, entry, name)

    def _strings(self, spans: list[DiskSpan], entry: _Entry, name: str) -> Iterator[bytes]:
        """The CRC covers the lengths as 32-bit numbers, and all that follows them."""
        data = as_buffer(read_chunks(spans), entry.size, self.source.scratch_path)
        cursor, count, crc = Cursor(data, self.source.url), math.prod(entry.shape), 0
        for length in _lengths(cursor, count):
            crc = crc32c(_UINT32.pack(length), crc)
        self._check(crc32c(memoryview(data)[cursor.position :], crc), entry, name)
        text, cursor.position = memoryview(data)[cursor.position + _UINT32.size :], 0
        return length_prefixed(_lengths(cursor, count), text)

    def _check(self, crc: int, entry: _Entry, name: str) -> None:
        if leveldb.masked(crc) != entry.crc:
            raise damaged(self.source.url, "its CRC-32C is not the one that is stated", name)
