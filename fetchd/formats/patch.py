"""A lossless patch from one file to another, for weights that have moved a little. It blocks.

    patch   MAGIC, the base's size and the result's (uint64), then a record for each 2 MiB block
    record  a width (uint8) and a length (uint32). Width 0: the block is as it was
            frames, each a length (uint32) and zstd: the gaps, then each byte plane of the changes

A block is read as little-endian integers of that width. A change is the zigzagged difference of
two. A gap byte skips that many and then names one, except that 255 only skips; with no gaps, all
have a change. The two files line up at their ends, so a header may grow.

A patch is untrusted: the block bounds the memory, and only a digest shows that a result is right.
"""

import itertools
import struct
import sys
from array import array
from collections.abc import Generator, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from fetchd.errors import IntegrityError
from fetchd.runtime.spans import DiskSpan, JoinedSpans
from fetchd.runtime.threads import check_cancelled

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAGIC = b"fetchdP1"
BLOCK_BYTES = 2 << 20
MAX_GROWTH_BYTES = 16 << 20
WORTHWHILE_SHARE = 2 / 3  # A larger patch saves less than it costs to apply.

_HEAD, _RECORD, _FRAME = struct.Struct("<8sQQ"), struct.Struct("<BI"), struct.Struct("<I")
_WIDTHS = (2, 4, 1)
_SKIP = 255
_MAX_RECORD_BYTES = 3 * BLOCK_BYTES
_BLOCKS_BETWEEN_TRIALS = 32
_SAMPLED_BLOCKS = 8
# The bytes are close to random, so short matches only disturb the entropy coder.
_PACKING: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.hash_log: 6,
    zstd.CompressionParameter.min_match: 7,
}
_UNPACKING: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 22}

Bytes = np.ndarray[Any, np.dtype[np.uint8]]


class BadPatchError(IntegrityError):
    def __init__(self, reason: str = "it is malformed") -> None:
        super().__init__(f"A patch cannot be used: {reason}.")


class _Blocks:
    """A file, lined up with the end of one of `size` bytes, in blocks of whole integers."""

    def __init__(self, file: JoinedSpans, size: int) -> None:
        self._file, self._size = file, size
        self._buffer = np.empty(min(BLOCK_BYTES, size + 3), np.uint8)

    def at(self, start: int, wanted: range | None = None) -> Bytes:
        """Valid until the next call, and only in the `wanted` part of the file."""
        count = min(BLOCK_BYTES, self._size - start)
        block, first = self._buffer[: count + -count % 4], start + self._file.size - self._size
        missing = min(count, max(0, -first))
        block[:missing] = block[count:] = 0
        if wanted:  # A change carries from an integer's low bytes to its high ones.
            missing = max(missing, (wanted.start - start) // 4 * 4)
            count = min(count, wanted.stop - start)
        if missing < count:
            self._file.read_into(block[missing:count].data, first + missing)
        return block


def may_patch(base_size: int, size: int) -> bool:
    return abs(size - base_size) <= min(MAX_GROWTH_BYTES, size // 2)


def write_patch(base: DiskSpan, result: DiskSpan, out: BinaryIO) -> bool:
    """False if it would not be worthwhile. What was written is then of no use."""
    starts, room = range(0, result.size, BLOCK_BYTES), result.size * WORTHWHILE_SHARE
    with JoinedSpans([base]) as old_file, JoinedSpans([result]) as new_file:
        old, new = _Blocks(old_file, result.size), _Blocks(new_file, result.size)

        def records(chosen: range) -> Iterator[bytes]:
            changed, width = 0, 0
            for start in chosen:
                check_cancelled()
                before, after = old.at(start), new.at(start)
                widths = (width,) if changed % _BLOCKS_BETWEEN_TRIALS else _WIDTHS
                record = min((_record(before, after, each) for each in widths), key=len)
                changed, width = changed + bool(record[0]), record[0] or width
                yield record

        if len(starts) > 4 * _SAMPLED_BLOCKS:
            sample = starts[:: len(starts) // _SAMPLED_BLOCKS]
            if sum(map(len, records(sample))) > len(sample) * BLOCK_BYTES * WORTHWHILE_SHARE:
                return False
        for record in itertools.chain([_HEAD.pack(MAGIC, base.size, result.size)], records(starts)):
            if (room := room - out.write(record)) < 0:
                return False
    return True


def _record(before: Bytes, after: Bytes, width: int) -> bytes:
    old, new = before.view(f"<i{width}"), after.view(f"<i{width}")
    differs = old != new
    if not (count := np.count_nonzero(differs)):
        return _RECORD.pack(0, 0)
    gaps = b""
    if count <= len(old) // 2:
        places = np.flatnonzero(differs)
        skips, rests = np.divmod(np.diff(places, prepend=-1).astype(np.int32) - 1, _SKIP)
        ends = np.cumsum(skips + 1)
        coded = np.full(ends[-1], _SKIP, np.uint8)
        coded[ends - 1] = rests
        old, new, gaps = old[places], new[places], coded.tobytes()
    steps = new - old
    planes = ((steps << 1) ^ (steps >> (8 * width - 1))).view(np.uint8).reshape(-1, width).T
    frames = [
        zstd.compress(each, options=_PACKING) for each in (gaps, *(p.tobytes() for p in planes))
    ]
    body = b"".join(_FRAME.pack(len(frame)) + frame for frame in frames)
    return _RECORD.pack(width, len(body)) + body


class Patched:
    """The file that patches make of a base, to be read at any place and by any thread.

    Each patch gives `size` bytes, so only the first can change the size."""

    def __init__(self, base: Sequence[DiskSpan], patches: Sequence[DiskSpan], size: int) -> None:
        self._base, self._patches, self.size = base, patches, size
        base_size = sum(span.size for span in base)
        if size - base_size > MAX_GROWTH_BYTES:
            raise BadPatchError("its result is too large")
        ends = itertools.accumulate((patch.size for patch in patches), initial=0)
        with JoinedSpans(patches) as joined:
            self._bounds = [
                _record_bounds(joined, range(*span), size if number else base_size, size)
                for number, span in enumerate(itertools.pairwise(ends))
            ]

    def chunks(self, start: int, stop: int) -> Generator[memoryview, None, None]:
        """Each is valid until the next."""
        with JoinedSpans(self._base) as base, JoinedSpans(self._patches) as patches:
            old = _Blocks(base, self.size)
            for number in range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)):
                block = old.at(first := number * BLOCK_BYTES, range(start, stop))
                for bounds in self._bounds:
                    check_cancelled()
                    if (length := bounds[number + 1] - bounds[number]) > _RECORD.size:
                        record = _read(patches, bounds[number], length)
                        _apply(block, record[0], record[_RECORD.size :])
                yield block[max(0, start - first) : stop - first].data


def _record_bounds(file: JoinedSpans, patch: range, base_size: int, size: int) -> Sequence[int]:
    head = _HEAD.pack(MAGIC, base_size, size)
    if len(patch) < len(head) or _read(file, patch.start, len(head)) != head:
        raise BadPatchError("it is for other files")
    bounds = array("Q", [patch.start + len(head)])
    for _ in range(0, size, BLOCK_BYTES):
        check_cancelled()
        if bounds[-1] + _RECORD.size > patch.stop:
            raise BadPatchError
        _, length = _RECORD.unpack(_read(file, bounds[-1], _RECORD.size))
        bounds.append(bounds[-1] + _RECORD.size + length)
        if length > _MAX_RECORD_BYTES or bounds[-1] > patch.stop:
            raise BadPatchError
    return bounds


def _read(file: JoinedSpans, start: int, count: int) -> memoryview:
    file.read_into(data := memoryview(bytearray(count)), start)
    return data


def _apply(block: Bytes, width: int, body: memoryview) -> None:
    if width not in _WIDTHS:
        raise BadPatchError
    values = block.view(f"<u{width}")
    gaps, *planes = _frames(body, 1 + width, len(values))
    places: Any = slice(None)
    count = len(values)
    if len(gaps):
        names_one = gaps != _SKIP
        places = np.cumsum(gaps + names_one, dtype=np.intp)[names_one] - 1
        count = len(places)
        if not count or places[-1] >= len(values):
            raise BadPatchError
    if any(len(plane) != count for plane in planes):
        raise BadPatchError
    zigzag = np.stack(planes, axis=1).view(values.dtype).ravel()
    values[places] += (zigzag >> 1) ^ -(zigzag & 1)


def _frames(body: memoryview, count: int, most_bytes: int) -> Iterator[Bytes]:
    for _ in range(count):
        stop = _FRAME.size + int.from_bytes(body[: _FRAME.size], "little")
        frame, body = body[_FRAME.size : stop], body[stop:]
        stream = zstd.ZstdDecompressor(options=_UNPACKING)
        try:
            data = stream.decompress(frame, most_bytes + 1)
        except zstd.ZstdError:
            raise BadPatchError from None
        if not stream.eof or len(data) > most_bytes:
            raise BadPatchError
        yield np.frombuffer(data, np.uint8)
