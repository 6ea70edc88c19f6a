"""GGUF, versions 1 to 3, in either byte order, and its split files. Only headers are read.

Of a key that occurs twice the first value counts. A split file other than the first gives only its
own tensors. A big-endian file may hold only the block types that llama.cpp's converter swaps.
"""

import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fetchd.formats import checks
from fetchd.formats.checks import check_limit, malformed
from fetchd.formats.cursor import Cursor, walk
from fetchd.formats.local import piece
from fetchd.model import limits
from fetchd.model.plan import Annotations, ByteSource, Plan, PlannedTensor, Wanted
from fetchd.model.tensors import BLOCK_TYPES, DTYPES, TensorInfo, byte_count
from fetchd.runtime.spans import DiskSpan, read_chunks
from fetchd.runtime.threads import check_cancelled, in_thread, run_all

_MAGIC = b"GGUF"
_DTYPES = {
    0: "float32", 1: "float16", 2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0", 9: "q8_1",
    10: "q2_k", 11: "q3_k", 12: "q4_k", 13: "q5_k", 14: "q6_k", 15: "q8_k", 16: "iq2_xxs",
    17: "iq2_xs", 18: "iq3_xxs", 19: "iq1_s", 20: "iq4_nl", 21: "iq3_s", 22: "iq2_s", 23: "iq4_xs",
    24: "int8", 25: "int16", 26: "int32", 27: "int64", 28: "float64", 29: "iq1_m", 30: "bfloat16",
    34: "tq1_0", 35: "tq2_0", 39: "mxfp4", 40: "nvfp4", 41: "q1_0", 42: "q2_0",
}  # fmt: skip
# The types of metadata, as `struct` spells them.
_NUMBERS = {**dict(enumerate("BbHhIif?")), 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9

# Where a block has its two-byte scales. llama.cpp's converter defines no other big-endian blocks.
_SCALES = {"q4_0": (0,), "q8_0": (0,), "q4_k": (0, 2), "q6_k": (208,), "mxfp4": (), "nvfp4": ()}

_ALIGNMENT = "general.alignment"
_SPLIT_NUMBER, _SPLIT_COUNT, _SPLIT_TENSORS = "split.no", "split.count", "split.tensors.count"
_FIRST_SPLIT = re.compile(r"(?s)(.*-)(0*1)(-of-[0-9]+.*)")
_SPLITS_AT_ONCE = 16


class _Record(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int


@dataclass(frozen=True)
class _File:
    source: ByteSource
    metadata: dict[str, Any]
    tensors: list[PlannedTensor]
    skipped: list[str]
    stop: int | None  # Where another GGUF starts in the same file.

    def setting(self, key: str, default: int) -> int:
        return _setting(self.metadata, key, default, self.source.url)


async def read_gguf(source: ByteSource, head: bytes, wanted: Wanted) -> Plan:
    """The first of several files stands for all. A later one gives its own tensors."""
    first = await _read_file(source, head, wanted)
    files, count = [first], first.setting(_SPLIT_COUNT, 1)
    if count > 1 and first.setting(_SPLIT_NUMBER, 0) == 0:
        check_limit("count of split files", count, limits.MAX_GGUF_SPLITS, source.url)
        later = (_read_split(source, number, count, wanted) for number in range(1, count))
        files += await run_all(later, _SPLITS_AT_ONCE)
        found = sum(len(file.tensors) + len(file.skipped) for file in files)
        if (stated := first.setting(_SPLIT_TENSORS, found)) != found:
            reason = f"its {count} files hold {found:,} tensors, where it states {stated:,}"
            raise malformed(source.url, reason)

    def join() -> Plan:
        tensors = [tensor for file in files for tensor in file.tensors]
        skipped = [name for file in files for name in file.skipped]
        return Plan("gguf", source, tensors, skipped, Annotations(first.metadata), stop=first.stop)

    return await in_thread(join)


async def _read_split(first: ByteSource, number: int, count: int, wanted: Wanted) -> _File:
    if not (name := _FIRST_SPLIT.fullmatch(first.name)):
        reason = (
            f"it is the first of {count} files, and its name does not lead to the others. "
            f"Name them NAME-00001-of-{count:05}.gguf and so on"
        )
        raise malformed(first.url, reason)
    source = first.sibling(f"{name[1]}{number + 1:0{len(name[2])}}{name[3]}", literal=True)
    file = await _read_file(source, b"", wanted)
    if (file.setting(_SPLIT_NUMBER, 0), file.setting(_SPLIT_COUNT, 1)) != (number, count):
        raise malformed(source.url, f"it does not say that it is file {number + 1} of {count}")
    file.metadata.clear()
    return file


async def _read_file(source: ByteSource, head: bytes, wanted: Wanted) -> _File:
    return await walk(source, lambda cursor: _plan_file(source, cursor, wanted), head)


def _plan_file(source: ByteSource, cursor: Cursor, wanted: Wanted) -> _File:
    header, url = _Header(cursor), source.url
    metadata = header.metadata()
    records = [header.record() for _ in range(header.tensor_count)]
    alignment = _setting(metadata, _ALIGNMENT, 32, url)
    if alignment.bit_count() != 1:
        raise malformed(url, f"its alignment, {alignment}, is not a power of two")
    data_start = cursor.position + -cursor.position % alignment

    tensors, skipped = [], []
    for name, shape, type_id, offset in records:
        if not wanted(name):
            skipped.append(name)
            continue
        if type_id not in _DTYPES:
            reason = f"its ggml type, {type_id}, is retired or unknown. --exclude it"
            raise malformed(url, reason, name)
        if offset % alignment:
            raise malformed(url, f"its offset, {offset:,}, is not aligned to {alignment}", name)
        info = checks.checked_info(name, _DTYPES[type_id], shape, url)
        start = data_start + offset if info.nbytes else 0
        if start + info.nbytes > cursor.size:
            raise checks.wrong_size(url, cursor.size, start + info.nbytes, name)
        codec = _maybe_swap(info, url) if header.is_big_endian else None
        tensors.append(PlannedTensor(info, (piece(source, start, start + info.nbytes),), codec))
    stop = _next_file(cursor, records, data_start, alignment)
    return _File(source, metadata, tensors, skipped, stop)


def _next_file(cursor: Cursor, records: list[_Record], start: int, alignment: int) -> int | None:
    """llama.cpp ignores what follows the last tensor, and so does fetchd unless it is a GGUF."""
    end = start
    if records:
        last = max(records, key=lambda record: (record.offset, all(record.shape)))
        if last.type_id not in _DTYPES:
            return None
        end += last.offset + byte_count(_DTYPES[last.type_id], last.shape)
    for stop in (end, end + -end % alignment):
        cursor.position = stop
        if stop + len(_MAGIC) <= cursor.size and cursor.read(len(_MAGIC)) == _MAGIC:
            return stop
    return None


def _setting(metadata: dict[str, Any], key: str, default: int, url: str) -> int:
    value = metadata.get(key, default)
    if type(value) is not int or value < 0:
        raise malformed(url, f"its {key} is not a whole number")
    return value


class _Header:
    """Reads a header's parts in their order, and keeps it within the limits."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor, self._url, self._values = cursor, cursor.url, 0
        if cursor.read(len(_MAGIC)) != _MAGIC:
            raise malformed(self._url, "it is not a GGUF file")
        stated = cursor.read(4)
        self.is_big_endian = stated.startswith(b"\0\0")  # Nothing else tells.
        version = int.from_bytes(stated, "big" if self.is_big_endian else "little")
        if version not in (1, 2, 3):
            raise malformed(self._url, f"its GGUF version is {version}, and fetchd reads 1 to 3")
        self._order = ">" if self.is_big_endian else "<"
        self._size_code = "I" if version == 1 else "Q"
        self._size = struct.Struct(self._order + self._size_code)
        self.tensor_count, self._pair_count = self._numbers(self._size_code, 2)
        checks.check_tensor_count(self.tensor_count, self._url)

    def metadata(self) -> dict[str, Any]:
        """Some writers repeat a key. The first counts, unless it decides where tensors lie."""
        check_limit("count of metadata keys", self._pair_count, limits.MAX_GGUF_KEYS, self._url)
        metadata: dict[str, Any] = {}
        for _ in range(self._pair_count):
            key = self._string()
            (value,) = self._items(self._number("I"), 1, 0)
            is_layout = key in (_ALIGNMENT, _SPLIT_NUMBER, _SPLIT_COUNT)
            if metadata.setdefault(key, value) != value and is_layout:
                raise malformed(self._url, f"it has two values for {key}")
        return metadata

    def record(self) -> _Record:
        name = checks.checked_name(self._string("surrogateescape"), self._url)
        rank = self._number("I")
        check_limit("rank", rank, limits.MAX_RANK, self._url, name)
        shape = self._numbers(self._size_code, rank)[::-1]  # The fastest axis comes first.
        return _Record(name, shape, self._number("I"), self._number("Q"))

    def _items(self, kind: int, count: int, depth: int) -> list[Any]:
        check_cancelled()
        self._values += count
        check_limit("count of metadata values", self._values, limits.MAX_GGUF_VALUES, self._url)
        if kind == _STRING:
            return self._strings(count)
        if kind == _ARRAY:
            check_limit("depth of arrays", depth + 1, limits.MAX_GGUF_DEPTH, self._url)
            self._values += 3 * count  # A list takes the time and memory of several values.
            return [
                self._items(self._number("I"), self._number(self._size_code), depth + 1)
                for _ in range(count)
            ]
        if kind not in _NUMBERS:
            raise malformed(self._url, f"its metadata has a value of the unknown type {kind}")
        numbers = list(self._numbers(_NUMBERS[kind], count))
        is_finite = _NUMBERS[kind] not in "fd" or 0 * sum(numbers) == 0
        return numbers if is_finite else checks.storable(numbers)

    def _strings(self, count: int) -> list[str]:
        """A vocabulary has hundreds of thousands, so this loops within the cursor's window."""
        cursor, unpack, width = self._cursor, self._size.unpack_from, self._size.size
        strings: list[str] = []
        add = strings.append
        while len(strings) < count:
            add(self._string())
            if len(strings) == count:
                break
            data, first = cursor.window()
            at, end = first, len(data)
            for _ in range(count - len(strings)):
                start = at + width
                if start > end or (stop := start + unpack(data, at)[0]) > end:
                    break
                add(data[start:stop].decode("utf-8", "backslashreplace"))
                at = stop
            cursor.position += at - first
        return strings

    def _string(self, errors: str = "backslashreplace") -> str:
        return self._read(self._number(self._size_code)).decode(errors=errors)

    def _number(self, code: str) -> int:
        return int(self._numbers(code, 1)[0])

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        data = self._read(count * struct.calcsize(self._order + code))
        return struct.unpack(f"{self._order}{count}{code}", data)

    def _read(self, count: int) -> bytes:
        size = self._cursor.position + count
        check_limit("header's size in bytes", size, limits.MAX_GGUF_HEADER_BYTES, self._url)
        return self._cursor.read(count)


def _maybe_swap(info: TensorInfo, url: str) -> "_Swapped | None":
    if block := BLOCK_TYPES.get(info.dtype):
        if info.dtype not in _SCALES:
            reason = f"{info.dtype} has no agreed big-endian form. Use a little-endian file"
            raise malformed(url, reason, info.name)
        return _Swapped(block.block_bytes, _SCALES[info.dtype], 2) if _SCALES[info.dtype] else None
    width = DTYPES[info.dtype].bits // 8
    return _Swapped(width, (0,), width) if width > 1 else None


@dataclass(frozen=True)
class _Swapped:
    """The codec that reverses the numbers of `width` bytes at `starts` in each item."""

    item_bytes: int
    starts: tuple[int, ...]
    width: int

    def decode(self, spans: Sequence[DiskSpan], tensor: TensorInfo) -> Iterator[bytes | memoryview]:
        import numpy as np

        for chunk in read_chunks(spans, self.item_bytes):
            items = np.frombuffer(bytearray(chunk), np.uint8).reshape(-1, self.item_bytes)
            for start in self.starts:
                items[:, start : start + self.width].view(f"u{self.width}").byteswap(inplace=True)
            yield items.reshape(-1).data
