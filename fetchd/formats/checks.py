"""What the formats share: their errors, checks of untrusted values, and JSON within limits.

What passes these checks is safe to allocate, store and show.
"""

import contextlib
import glob
import json
import math
import re
import reprlib
import shlex
from collections import defaultdict
from collections.abc import Awaitable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from fetchd.errors import FetchdError, FormatError, IntegrityError, means_absent, printable
from fetchd.model import limits
from fetchd.model.impostors import NoCheckpointError, refuse_impostor
from fetchd.model.plan import Annotations, ByteSource, Piece, Wanted
from fetchd.model.tensors import (
    BLOCK_TYPES,
    DTYPES,
    LEFT_OUT,
    STRING,
    STRING_PREFIX_BYTES,
    TensorInfo,
)
from fetchd.runtime import intervals
from fetchd.runtime.sharing import shared
from fetchd.runtime.spans import DiskSpan
from fetchd.runtime.threads import check_cancelled, in_thread

T = TypeVar("T")

_RUN_LENGTH = 1 << 16  # Of the members that are decoded together.
_SPACE = r"[ \t\n\r]*+"
_COLON = re.compile(f"{_SPACE}:{_SPACE}")
_OBJECT_START = re.compile(rf'{_SPACE}{{{_SPACE}(?:(?=")|(?P<end>}}){_SPACE}\Z)')
_MEMBER_END = re.compile(rf'{_SPACE}(?:,{_SPACE}(?=")|(?P<end>}}){_SPACE}\Z)')


def _subject(url: str | None, variable: str | None) -> str:
    quoted = None if variable is None else repr(variable[:300])
    return " in ".join(filter(None, (quoted, url)))


def malformed(url: str, reason: str, variable: str | None = None) -> FormatError:
    message = f"Cannot read {_subject(url, variable)}: {reason}."
    return FormatError(message, url=url, variable=variable)


def no_checkpoint(url: str, reason: str) -> FormatError:
    """As `malformed`, for a file that only starts as a checkpoint does."""
    return NoCheckpointError(f"Cannot read {url}: {reason}.", url=url)


def damaged(url: str | None, reason: str, variable: str | None = None) -> IntegrityError:
    message = f"{_subject(url, variable)} is damaged: {reason}. Get a good copy of the file."
    return IntegrityError(message, url=url, variable=variable)


def wrong_size(url: str, actual: int, stated: int, variable: str | None = None) -> IntegrityError:
    fault = "cut short" if actual < stated else "too long"
    reason = f"it is {fault}, with {actual:,} bytes where its header calls for {stated:,}"
    return damaged(url, reason, variable)


def cannot_hold(title: str, tensor: TensorInfo, reason: str) -> FormatError:
    cast = "dequantize it with --dtype, " if tensor.dtype in BLOCK_TYPES else ""
    message = f"{title} cannot hold {tensor.name!r}: {reason}. Use npz, {cast}or --exclude it."
    return FormatError(message, variable=tensor.name)


def check_limit(what: str, value: int, limit: int, url: str, variable: str | None = None) -> None:
    if value > limit:
        raise malformed(url, f"its {what} is {value:,}, past the limit of {limit:,}", variable)


class Budget:
    """A limit on a sum that grows as a file is read."""

    def __init__(self, what: str, limit: int, url: str) -> None:
        self._what, self._limit, self._url = what, limit, url
        self._spent = 0

    @classmethod
    def for_names(cls, url: str) -> "Budget":
        return cls("names' total length", limits.MAX_ALL_NAMES_BYTES, url)

    @classmethod
    def for_metadata(cls, url: str) -> "Budget":
        return cls("size in bytes without weights", limits.MAX_METADATA_BYTES, url)

    @classmethod
    def for_growth(cls, file_bytes: int, url: str) -> "Budget":
        return cls("unpacked size", limits.max_unpacked_bytes(file_bytes), url)

    def spend(self, count: int) -> None:
        self._spent += count
        check_limit(self._what, self._spent, self._limit, self._url)


def refused(url: str, reason: str, variable: str) -> FormatError:
    """For one tensor of a file whose others can be read."""
    flag = f"--exclude {shlex.quote(glob.escape(variable[:300]))}"
    return malformed(url, f"{reason}. To get the rest, add {flag}", variable)


def unreadable_dtype(url: str, dtype: str, variable: str) -> FormatError:
    return refused(url, f"its dtype, {dtype[:100]}, is not one that fetchd reads", variable)


def left_out_notices(reasons: Mapping[str, str], wanted: Wanted, url: str) -> list[str]:
    """For a plan whose metadata has these under LEFT_OUT: by name, why each has no values."""
    if not (names := list(filter(wanted, reasons))):
        return []
    more = f", and {len(names) - 1:,} more" if names[1:] else ""
    what = f"{names[0][:300]!r}, {reasons[names[0]]}{more}"
    return [printable(f"Left out of {url}: {what}. See {LEFT_OUT} in its metadata.")]


def check_json_size(size: int, url: str) -> None:
    """Call this before reading JSON, so that too much of it is never fetched."""
    check_limit("JSON size in bytes", size, limits.MAX_JSON_BYTES, url)


def check_tensor_count(count: int, url: str) -> None:
    check_limit("tensor count", count, limits.MAX_TENSORS, url)


def check_repeats(pieces: Sequence[Piece | DiskSpan], url: str) -> None:
    """Refuse a manifest that makes a huge checkpoint out of a few bytes, named many times."""
    named = sum(piece.stop - piece.start for piece in pieces)
    if named <= limits.FREE_REPEATED_BYTES:
        return
    distinct = distinct_bytes(pieces)
    if named > (limit := limits.FREE_REPEATED_BYTES + limits.MAX_REPEATS * distinct):
        reason = (
            f"it names the same {distinct:,} bytes over and over, {named:,} in all, "
            f"past the limit of {limit:,}"
        )
        raise malformed(url, reason)


def distinct_bytes(pieces: Iterable[Piece | DiskSpan]) -> int:
    by_file = defaultdict(list)
    for piece in pieces:
        file = piece.source if isinstance(piece, Piece) else piece.path
        by_file[file].append((piece.start, piece.stop))
    return sum(intervals.length(intervals.union(spans)) for spans in by_file.values())


class GraphBudget:
    """Keeps a graph in proportion to what it is read from. Sizes are those of MessagePack."""

    def __init__(self, *read_from: object) -> None:
        size = len(msgspec.msgpack.encode(read_from))
        self._limit = limits.FREE_GRAPH_BYTES + limits.MAX_GRAPH_GROWTH * size
        self._spent = 0

    def spend(self, part: T, copies: int = 1) -> T:
        """Raises ValueError past the limit. Call it as each part is made, not after many."""
        check_cancelled()
        self._spent += copies * len(msgspec.msgpack.encode(part))
        if self._spent > self._limit:
            raise ValueError(
                f"The graph repeats so much that it is past the limit of {self._limit:,} bytes"
            )
        return part


def refuse_duplicates(names: Iterable[str], url: str) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise malformed(url, "the name is a duplicate, and either one could be meant", name)
        seen.add(name)


def parse_json(data: bytes, url: str) -> Any:
    """Parse within the limits. A key that occurs twice in one object is refused by name."""
    with _json_errors(url):
        document = _json_decoder(url).decode(_json_text(data, url))
        _check_depth(document, url)
    return document


def json_members(data: bytes, url: str, title: str, usual: Any) -> Iterator[tuple[str, Any]]:
    """`parse_json` for an object, a few members at a time: parsed whole, a header takes ten times
    the memory of its text. Values that fit the Struct `usual` may come as one, which is quicker."""
    with _json_errors(url):
        text, decode = _json_text(data, url), _json_decoder(url).raw_decode
        if not (mark := _OBJECT_START.match(text)):
            parse_json(data, url)
            raise malformed(url, f"its {title} is not a JSON object")
        seen: set[str] = set()
        tried = mark.end()  # The first member is often the odd one.
        while not mark["end"]:
            start, members = mark.end(), None
            if start > tried:
                stop = text.rfind('},"', start, start + _RUN_LENGTH) + 1
                members = _maybe_usual(text[start:stop], usual)
                tried = stop or start + _RUN_LENGTH
            if not members:
                name, start = decode(text, start)
                value, stop = decode(text, _expect(_COLON, "':'", text, start).end())
                if stop - start > limits.MAX_JSON_DEPTH:
                    _check_depth([value], url)
                members = {name: value}
            if not seen.isdisjoint(members):
                refuse_duplicates([*seen, *members], url)
            seen.update(members)
            yield from members.items()
            mark = _expect(_MEMBER_END, "another member or the end", text, stop)


def _maybe_usual(run: str, usual: Any) -> dict[str, Any] | None:
    """msgspec passes over repeated and unknown keys, so its result must be as long as the text."""
    try:
        data = f"{{{run}}}".encode()
        members = msgspec.json.decode(data, type=dict[str, usual])
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    return members if len(msgspec.json.encode(members)) == len(data) else None


def _expect(pattern: re.Pattern[str], what: str, text: str, position: int) -> re.Match[str]:
    if not (match := pattern.match(text, position)):
        raise json.JSONDecodeError(f"Expecting {what}", text, position)
    return match


def _json_text(data: bytes, url: str) -> str:
    check_json_size(len(data), url)
    if len(data) > limits.MAX_JSON_VALUES:
        values = sum(map(data.count, b",[{"))
        check_limit("count of JSON values", values, limits.MAX_JSON_VALUES, url)
    return data.decode(json.detect_encoding(data), "surrogatepass")


def _json_decoder(url: str) -> json.JSONDecoder:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        check_cancelled()
        members = dict(pairs)
        if len(members) < len(pairs):
            refuse_duplicates((key for key, _ in pairs), url)
        return members

    return json.JSONDecoder(object_pairs_hook=unique)


@contextlib.contextmanager
def _json_errors(url: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise _too_deep(url) from None
    except ValueError as error:
        raise malformed(url, f"it is not valid JSON ({error})") from None


def _check_depth(document: Any, url: str) -> None:
    if _is_deeper_than(limits.MAX_JSON_DEPTH, document):
        raise _too_deep(url)


def _too_deep(url: str) -> FormatError:
    return malformed(url, f"its JSON is nested past the depth limit of {limits.MAX_JSON_DEPTH}")


def _is_deeper_than(depth: int, document: Any) -> bool:
    level = [[document]]
    for _ in range(depth + 1):
        check_cancelled()
        level = [
            child.values() if type(child) is dict else child  # type: ignore[misc]
            for children in level
            for child in children
            if type(child) in (dict, list)
        ]
        if not level:
            return False
    return True


def check_annotations(annotations: Annotations, url: str) -> None:
    """JSON allows lone surrogates and integers of any size, which nothing downstream can store."""
    try:
        msgspec.msgpack.encode(annotations)
    except UnicodeEncodeError:
        raise malformed(url, "its metadata or graph has text that is not valid Unicode") from None
    except OverflowError:
        raise malformed(url, "its metadata or graph has an integer wider than 64 bits") from None


def checked_name(name: object, url: str) -> str:
    check_cancelled()  # Every reader calls this for each tensor, so all stop when cancelled.
    if not isinstance(name, str):
        raise malformed(url, f"a tensor's name is {reprlib.repr(name)}, which is not text")
    try:
        size = len(name.encode())
    except UnicodeEncodeError:
        escaped = name[:100].encode(errors="backslashreplace").decode()
        raise malformed(url, "its name is not valid Unicode", escaped) from None
    if size > limits.MAX_NAME_BYTES:
        check_limit("name's length", size, limits.MAX_NAME_BYTES, url, name[:100])
    return name


def checked_info(
    name: object, dtype: str, shape: object, url: str, *, item_bytes: int | None = None
) -> TensorInfo:
    """Describe a tensor from untrusted values.

    `item_bytes` is for the dtypes that only numpy has. For strings `nbytes` covers the length
    prefixes alone, and the caller replaces it once it has scanned them.
    """
    name = checked_name(name, url)
    if not isinstance(shape, list | tuple):
        raise malformed(url, f"its shape {reprlib.repr(shape)} is not a list of sizes", name)
    check_limit("rank", len(shape), limits.MAX_RANK, url, name)
    for axis in shape:
        if type(axis) is not int or axis < 0:
            reason = f"its shape {reprlib.repr(shape)} must hold whole numbers, none negative"
            raise malformed(url, reason, name)
    if block := BLOCK_TYPES.get(dtype):
        if not block.fills_rows(tuple(shape)):
            reason = f"the rows of its shape {tuple(shape)} are not whole blocks of {dtype}"
            raise malformed(url, reason, name)
        in_blocks = block.shape_in_blocks(tuple(shape))
        blocks = checked_info(name, "", in_blocks, url, item_bytes=block.block_bytes)
        return TensorInfo(name, dtype, tuple(shape), blocks.nbytes)
    if dtype == STRING:
        item_bytes = STRING_PREFIX_BYTES
    bits = DTYPES[dtype].bits if item_bytes is None else 8 * item_bytes
    count = math.prod(shape)
    # An empty tensor's other axes count too: numpy refuses to make one whose strides overflow.
    if (count or math.prod(filter(None, shape))) * (bits or 8) > 8 * limits.MAX_TENSOR_BYTES:
        reason = f"its shape is past the limit of {limits.MAX_TENSOR_BYTES:,} bytes for one tensor"
        raise malformed(url, reason, name)
    return TensorInfo(name, dtype, *shared((tuple(shape), (count * bits + 7) // 8)))


async def fetch_json(source: ByteSource) -> Any:
    size = await source.size()
    check_json_size(size, source.url)
    data = await source.read(0, size)
    refuse_impostor(data, source.url)
    return await in_thread(lambda: parse_json(data, source.url))


async def unless_absent(reading: Awaitable[T]) -> T | None:
    """For a file that need not exist."""
    try:
        return await reading
    except FetchdError as error:
        if not means_absent(error):
            raise
        return None


def checked_path(path: object, url: str, variable: str | None = None) -> str:
    """A file's name from a manifest. Where it may lead is for `ByteSource.sibling` to say."""
    if not isinstance(path, str) or not path or "\0" in path or _escaped(path) != path:
        raise malformed(url, "a file's name is missing, or is not text", variable)
    return path


def whole_axes(shape: object) -> object:
    """To JavaScript 10.0 is 10, so manifests that spell a shape that way load there."""
    if not isinstance(shape, list):
        return shape
    return [int(axis) if type(axis) is float and axis.is_integer() else axis for axis in shape]


def storable(value: Any) -> Any:
    """The same JSON value, less what msgpack or strict JSON cannot hold.

    Non-finite numbers become "NaN", "Infinity" and "-Infinity", as in protobuf's JSON. Integers
    past 64 bits become floats, as in JavaScript. Lone surrogates become their escapes.
    """
    # Nearly every document is fine as it is, and these two say so far sooner than a walk.
    with contextlib.suppress(OverflowError, UnicodeEncodeError):
        msgspec.msgpack.encode(value)
        if msgspec.json.decode(msgspec.json.encode(value)) == value:
            return value
    return _rewritten(value)


def _rewritten(value: Any) -> Any:
    match value:
        case dict():
            return {_escaped(key): _rewritten(item) for key, item in value.items()}
        case list():
            return [_rewritten(item) for item in value]
        case str():
            return _escaped(value)
        case int() if not -(2**63) <= value < 2**64:
            return _rewritten(float(str(value)))  # By way of text, overflow gives infinity.
        case float() if value - value != 0:
            return json.dumps(value)
    return value


def _escaped(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
