"""Flax's MessagePack: one tree, with each array as an extension value. Arrays are skipped over.

An array that Flax cut into chunks comes whole. Python's numbers, text and lists are metadata.
Dtypes under eight bits are not read.
"""

import math
import posixpath
import struct
from collections.abc import Iterator
from typing import Any

import msgspec

from fetchd.formats.checks import (
    Budget,
    check_limit,
    checked_info,
    checked_name,
    left_out_notices,
    malformed,
    no_checkpoint,
    storable,
    unreadable_dtype,
)
from fetchd.formats.cursor import Cursor, walk
from fetchd.formats.local import piece
from fetchd.formats.unpack import unpacked_name
from fetchd.model import limits
from fetchd.model.plan import Annotations, ByteSource, Plan, PlannedTensor, Wanted
from fetchd.model.tensors import DTYPES, LEFT_OUT
from fetchd.runtime.threads import check_cancelled

_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3  # Flax's extension types.
_CHUNKED = "__msgpack_chunked_array__"
_PLACEHOLDER = "PLACEHOLDER://"  # Orbax leaves this for an array that it stores elsewhere.

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
# By first byte: the kind of value, and how its length, or the number itself, follows.
_HEADERS = {
    first + index: (kind, struct.Struct(f">{code}"))
    for kind, first, codes in (
        ("bytes", 0xC4, "BHI"),
        ("extension", 0xC7, "BHI"),
        ("plain", 0xCA, "fdBHIQbhiq"),
        ("text", 0xD9, "BHI"),
        ("list", 0xDC, "HI"),
        ("map", 0xDE, "HI"),
    )
    for index, code in enumerate(codes)
}


class _Array(msgspec.Struct, frozen=True):
    shape: Any
    dtype: Any
    spans: tuple[tuple[int, int], ...]


async def read_flax(source: ByteSource, head: bytes, wanted: Wanted) -> Plan:
    return await walk(source, lambda cursor: _plan(source, cursor, wanted), head)


def _plan(source: ByteSource, cursor: Cursor, wanted: Wanted) -> Plan:
    url, tensors, skipped, metadata = source.url, [], [], dict[str, Any]()
    tree = _Parser(cursor).value(0)
    if isinstance(tree, _Array) or _is_chunked(tree):
        tree = {posixpath.splitext(unpacked_name(source.name))[0]: tree}
    names = Budget.for_names(url)
    for name, leaf in _leaves(tree, "", url):
        names.spend(len(name))
        if not isinstance(leaf, _Array):
            if name in metadata:
                raise malformed(url, "two paths have this name", name)
            metadata[name] = leaf
        elif wanted(name):
            tensors.append(_planned(source, name, leaf))
        else:
            skipped.append(name)
    if not (tensors or skipped):
        raise no_checkpoint(url, "it is MessagePack that holds no arrays, so it is no checkpoint")
    absent = {
        name: "an array that Orbax stored elsewhere"
        for name, value in metadata.items()
        if str(value).startswith(_PLACEHOLDER)
    }
    annotations = Annotations(storable(metadata | ({LEFT_OUT: absent} if absent else {})))
    notices = left_out_notices(absent, wanted, url)
    return Plan("flax", source, tensors, skipped, annotations, notices, stop=cursor.position)


def _leaves(branch: Any, prefix: str, url: str) -> Iterator[tuple[str, Any]]:
    for key, value in branch.items() if isinstance(branch, dict) else enumerate(branch):
        name = checked_name(f"{prefix}{key}", url)
        if _is_chunked(value):
            yield name, _unchunked(value, name, url)
        elif isinstance(value, dict) or (isinstance(value, list) and _has_branches(value)):
            yield from _leaves(value, f"{name}.", url)
        else:
            yield name, value


def _has_branches(items: list[Any]) -> bool:
    return any(isinstance(item, dict | list | _Array) for item in items)


def _is_chunked(value: Any) -> bool:
    return isinstance(value, dict) and _CHUNKED in value


def _unchunked(parts: dict[str, Any], name: str, url: str) -> _Array:
    """An array over 1 GiB is a map of its shape and its flat chunks, each keyed "0", "1" and on."""
    try:
        shape, chunks = (
            [parts[key][str(n)] for n in range(len(parts[key]))] for key in ("shape", "chunks")
        )
        (dtype,) = {chunk.dtype for chunk in chunks}
        return _Array(shape, dtype, tuple(span for chunk in chunks for span in chunk.spans))
    except (LookupError, TypeError, AttributeError, ValueError):
        raise malformed(url, "it needs a shape, and chunks of one dtype", name) from None


def _planned(source: ByteSource, name: str, array: _Array) -> PlannedTensor:
    # numpy gives a narrower type a byte for each element, which is not how fetchd stores it.
    if array.dtype not in DTYPES or DTYPES[array.dtype].bits < 8:
        raise unreadable_dtype(source.url, array.dtype, name)
    info = checked_info(name, array.dtype, array.shape, source.url)
    if (size := sum(stop - start for start, stop in array.spans)) != info.nbytes:
        reason = f"its {math.prod(info.shape):,} {info.dtype} values do not take {size:,} bytes"
        raise malformed(source.url, reason, name)
    return PlannedTensor(info, tuple(piece(source, *span) for span in array.spans))


class _Parser:
    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._url = cursor.url
        self._values = Budget("count of values", limits.MAX_MSGPACK_VALUES, cursor.url)
        self._text = Budget.for_metadata(cursor.url)

    def _header(self) -> tuple[str, Any]:
        first = self._cursor.byte()
        if first < 0x80 or first >= 0xE0:
            return "plain", first - 2 * (first & 0x80)
        if first < 0xA0:
            return "map" if first < 0x90 else "list", first & 0x0F
        if first < 0xC0:
            return "text", first & 0x1F
        if first in _CONSTANTS:
            return "plain", _CONSTANTS[first]
        if 0xD4 <= first <= 0xD8:
            return "extension", 1 << first - 0xD4
        if first not in _HEADERS:
            raise malformed(self._url, f"byte {self._cursor.position - 1:,} is not MessagePack")
        kind, layout = _HEADERS[first]
        return kind, self._cursor.unpack(layout)[0]

    def value(self, depth: int) -> Any:
        kind, count = self._header()
        if kind == "plain":
            return count
        self._cursor.require(count)
        if kind in ("text", "bytes"):
            self._text.spend(count)
            return self._cursor.read(count).decode(errors="backslashreplace")
        check_cancelled()
        check_limit("depth", depth + 1, limits.MAX_TREE_DEPTH, self._url)
        if kind == "extension":
            return self._extension(count, depth + 1)
        self._values.spend(count)
        if kind == "list":
            return [self.value(depth + 1) for _ in range(count)]
        return self._map(count, depth + 1)

    def _map(self, count: int, depth: int) -> dict[str, Any]:
        members = {}
        for _ in range(count):
            if not isinstance(key := self.value(depth), str | int | float | None):
                raise malformed(self._url, "a key in it is neither text nor a number")
            if str(key) in members:
                raise malformed(self._url, "the key occurs twice in one map", str(key))
            members[str(key)] = self.value(depth)
        return members

    def _extension(self, size: int, depth: int) -> Any:
        cursor = self._cursor
        code, start = cursor.byte(), cursor.position
        value: Any = None
        if code == _COMPLEX:
            value = self.value(depth)
        elif code in (_ARRAY, _SCALAR) and self._header() == ("list", 3):
            shape, dtype = self.value(depth), self.value(depth)
            kind, count = self._header()
            if kind in ("bytes", "text") and isinstance(dtype, str):
                value = _Array(shape, dtype, ((cursor.skip(count), cursor.position),))
        if value is None or cursor.position != start + size:
            raise malformed(self._url, f"the value at byte {start:,} is not one that Flax writes")
        return value
