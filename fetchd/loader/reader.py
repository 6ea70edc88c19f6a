"""An entry's files, mapped or read with their CRCs checked. No edit of the memory reaches them.

A block that is a whole tensor is checked as it is read. Only whole tensors have a stored CRC, so
those of smaller blocks are kept, and whoever reads blocks must end with `finish_checks`. That
combines them, and reads what a slice left out.
"""

import functools
import heapq
import itertools
import math
import mmap
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from io import FileIO
from types import TracebackType
from typing import Self

from msgspec.structs import replace
from zlib_ng.zlib_ng import crc32, crc32_combine

from fetchd.cache.removal import EntryFile, open_entry
from fetchd.errors import IntegrityError, StorageError
from fetchd.loader import chunks, maps
from fetchd.loader.chunks import (
    FILE_STRIDE,
    Block,
    Chunk,
    Part,
    alignment_of,
    offset_of,
    pack,
    room_for,
)
from fetchd.loader.options import Options, maybe_rows, windows_for
from fetchd.model.local import NO_CRC, LocalWeights, Weights
from fetchd.model.tensors import StoredTensor
from fetchd.model.views import View
from fetchd.runtime.disk import unreadable
from fetchd.runtime.spans import CHUNK_BYTES
from fetchd.runtime.threads import usable_cores

Span = tuple[int, int]  # A start in a tensor, and a size.
Crcs = dict[Part, int]
Maps = dict[int, mmap.mmap]  # By the file's number.

MAX_OPEN_FILES = 8  # Beside those that are being read.
MAX_MAPS = 4096  # Linux gives a process 65,530, for every purpose.
READERS = 14  # One thread copies a few GB/s out of the page cache, and a GPU takes fifty.


class Checksums:
    """Compares what one load reads with the CRCs in the entry's record."""

    def __init__(self, entry: Weights) -> None:
        self._entry = entry
        self.of_parts: Crcs = {}

    def take(self, block: Block, crc: int) -> None:
        if block.tensor.crc == NO_CRC:
            return
        if _is_part(block):
            self.of_parts[block.part] = crc
        else:
            self.require(block.tensor, crc)

    def take_all(self, blocks: Sequence[tuple[Block, int]], buffer: memoryview) -> None:
        """Blocks at their positions in a chunk's buffer."""
        checked = (placed for placed in blocks if placed[0].tensor.crc != NO_CRC)
        for are_parts, group in itertools.groupby(checked, lambda placed: _is_part(placed[0])):
            run = list(group)
            if are_parts or not _are_sound(run, buffer):
                for block, position in run:
                    self.take(block, crc32(buffer[position : position + block.nbytes]))

    def require(self, tensor: StoredTensor, crc: int, where: str = "") -> None:
        if crc == tensor.crc:
            return
        entry = self._entry
        if isinstance(entry, LocalWeights):
            problem = f"in {entry.source}: its CRC-32 is not the stated one. Get a good copy"
        else:
            repair = f"Run `fetchd verify --repair {entry.id}`{where}"
            problem = f"in the cached copy of {entry.source}. {repair}"
        message = f"{tensor.name!r} is damaged {problem}."
        raise IntegrityError(message, url=entry.source, variable=tensor.name)

    def finish(
        self,
        blocks: Iterable[Block],
        read: Callable[[list[Block]], None],
        of_other_ranks: Crcs | None = None,
    ) -> None:
        """Check the tensors that came in parts. `read` must `take` the blocks that it is given."""
        spans: dict[StoredTensor, list[Span]] = defaultdict(list)
        for block in filter(_is_part, blocks):
            if block.tensor.crc != NO_CRC:
                spans[block.tensor].append(block.part[1:])
        others = of_other_ranks or {}
        sizes = {(name, start): size for name, start, size in others}
        covers = {tensor: list(_cover(tensor, used, sizes)) for tensor, used in spans.items()}
        unread = [
            Block(tensor, offset_of(tensor) + part[1], part[2], ())
            for tensor, cover in covers.items()
            for part in cover
            if part not in self.of_parts and part not in others
        ]
        if unread:
            read(unread)
        for tensor, cover in covers.items():
            crc = 0
            for part in cover:
                known = self.of_parts if part in self.of_parts else others
                crc = crc32_combine(crc, known[part], part[2])
            self.require(tensor, crc, " on every rank's machine" if others else "")


def _is_part(block: Block) -> bool:
    return block.nbytes < block.tensor.nbytes


def _are_sound(run: list[tuple[Block, int]], buffer: memoryview) -> bool:
    """Check whole tensors in one pass, since a pass for each would wait for the GIL each time."""
    start = reached = run[0][1]
    expected = 0
    for block, position in run:
        expected = crc32(buffer[reached:position], expected)
        expected = crc32_combine(expected, block.tensor.crc, block.nbytes)
        reached = position + block.nbytes
    return crc32(buffer[start:reached]) == expected


def _cover(
    tensor: StoredTensor, used: list[Span], known_sizes: dict[tuple[str, int], int]
) -> Iterator[Part]:
    """Parts that tile a tensor: all that were used, and between them known ones where they fit."""
    name, position = tensor.name, 0
    for start, nbytes in [*used, (tensor.nbytes, 0)]:
        while position < start:
            size = min(known_sizes.get((name, position), chunks.CHUNK_BYTES), start - position)
            yield name, position, size
            position += size
        if nbytes:
            yield name, start, nbytes
        position += nbytes


class _Shared:
    """An open file that is closed once no reader and no map refers to it."""

    def __init__(self, file: FileIO) -> None:
        self.file = file
        weakref.finalize(self, file.close)

    @property
    def lock(self) -> object:
        """What keeps eviction away, with one descriptor."""
        return (isinstance(self.file, EntryFile) and self.file.folder_lock) or self


class WeightsFile:
    """An entry's files, opened on need, with the options and the checksums of one load.

    A tie or a view is shown as a plain tensor in a file of its own, numbered after the real ones.
    So every form of a checkpoint gives the same: tensors in C order that share no memory.
    """

    def __init__(self, entry: Weights, options: Options) -> None:
        self.entry = entry
        self.stored = entry.stored  # As this load sees them.
        self.options = options
        self.windows = windows_for(entry, options.slices)
        self.checksums = Checksums(entry)
        self._sizes = list(entry.sizes)
        self._borrowed: dict[int, StoredTensor] = {}  # By the number of that file.
        if not isinstance(entry, LocalWeights) and entry.table.borrowed:
            self.stored = list(self.stored)
            for position in entry.table.borrowed:
                self.stored[position] = self._apart(self.stored[position])
        self._lies_ready = False  # Every tensor is mapped and aligned.
        self._opened = functools.lru_cache(MAX_OPEN_FILES)(self._open)
        self._first = self._opened(0).lock if self._sizes else None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._opened.cache_clear()
        self._first = None

    def _apart(self, tensor: StoredTensor) -> StoredTensor:
        number, offset = len(self._sizes), tensor.offset % mmap.ALLOCATIONGRANULARITY
        self._borrowed[number] = tensor
        self._sizes.append(offset + tensor.nbytes)
        return replace(tensor, file=number, offset=offset, strides=None)

    def _open(self, number: int) -> _Shared:
        if isinstance(self.entry, LocalWeights):
            try:
                return _Shared(FileIO(self.entry.paths[number]))
            except OSError as error:
                raise unreadable(self.entry.paths[number], error) from None
        file = open_entry(self.entry, number)
        # Touching a map past the end of its file would kill the process.
        if os.fstat(file.fileno()).st_size != self._sizes[number]:
            file.close()
            raise self._wrong_size()
        return _Shared(file)

    def map_files(self) -> Maps:
        """Copy-on-write maps, unless the caller wants none or the file system has none. A local
        file gets none either: its next save would change the tensors, or kill the process."""
        if not self.options.mmap or isinstance(self.entry, LocalWeights):
            return {}
        table = self.entry.table
        numbers = {*table.files, *self._borrowed}
        mapped: Maps = {}
        for number in heapq.nlargest(MAX_MAPS, numbers, self._sizes.__getitem__):
            if memory := self._maybe_map(number):
                mapped[number] = memory
        # The usual case is told from the table's columns, with no step for each tensor.
        widest = max(map(alignment_of, table.dtypes), default=1)
        self._lies_ready = (
            len(mapped) == len(numbers) and math.gcd(widest, *table.offsets) == widest
        )
        return mapped

    def _maybe_map(self, number: int) -> mmap.mmap | None:
        """A tie has a map of its own, so it costs no copy, and an edit reaches no other name."""
        size, start = self._sizes[number], 0
        if tensor := self._borrowed.get(number):
            if tensor.strides is not None:
                return None
            number, start = tensor.file, tensor.offset + tensor.nbytes - size
        return maps.maybe_map(self._opened(number).file, size, self._first, start)

    def split_mappable(
        self, tensors: list[StoredTensor], mapped: Maps
    ) -> tuple[list[StoredTensor], list[StoredTensor]]:
        """Those that are usable where they lie, narrowed to their rows, and all the others."""
        if not mapped:
            return [], tensors
        if not (self.windows or self.options.dtype) and self._lies_ready:
            return tensors, []
        mappable, others = [], []
        for tensor in tensors:
            rows = maybe_rows(tensor, self.windows.get(tensor.name))
            is_as_stored = self.options.final_dtype(tensor.dtype) == tensor.dtype
            if rows and is_as_stored and rows.file in mapped and _is_aligned(rows):
                mappable.append(rows)
            else:
                others.append(tensor)
        return mappable, others

    def read_into(self, buffer: memoryview, offset: int) -> None:
        number, offset = divmod(offset, FILE_STRIDE)
        if tensor := self._borrowed.get(number):
            self._read_borrowed(tensor, buffer, offset - self._sizes[number] + tensor.nbytes)
            return
        shared = self._opened(number)
        while buffer:
            try:
                count = os.preadv(shared.file.fileno(), [buffer], offset)
            except OSError as error:
                raise StorageError(f"Cannot read {shared.file.name}: {error.strerror}.") from None
            if not count:
                raise self._wrong_size()
            buffer, offset = buffer[count:], offset + count

    def _read_borrowed(self, tensor: StoredTensor, buffer: memoryview, start: int) -> None:
        def stored(buffer: memoryview, start: int) -> None:
            WeightsFile.read_into(self, buffer, offset_of(tensor) + start)

        if view := View.of(tensor):
            view.read(stored, buffer, start)
        else:
            stored(buffer, start)

    def read_chunk(self, chunk: Chunk, buffer: memoryview) -> None:
        for read in chunk.reads:
            self.read_into(buffer[read.position : read.position + read.nbytes], read.offset)
        self.checksums.take_all(chunk.blocks, buffer)

    def read_block(self, block: Block, buffer: memoryview) -> None:
        """Each step is checksummed while it is still in the core's own cache."""
        crc = 0
        for start in range(0, len(buffer), CHUNK_BYTES):
            self.read_into(step := buffer[start : start + CHUNK_BYTES], block.offset + start)
            if block.tensor.crc != NO_CRC:
                crc = crc32(step, crc)
        self.checksums.take(block, crc)

    def finish_checks(self, blocks: Iterable[Block], of_other_ranks: Crcs | None = None) -> None:
        self.checksums.finish(blocks, self._read_to_check, of_other_ranks)

    def check(self, tensors: list[StoredTensor]) -> None:
        """For tensors that another library copies out of their map."""
        blocks = list(chunks.cut(tensors, {}))
        self._read_to_check(blocks)
        self.finish_checks(blocks)

    def _read_to_check(self, blocks: list[Block]) -> None:
        on_readers(
            lambda block: self.read_block(block, memoryview(bytearray(block.nbytes))), blocks
        )

    def check_mapped(self, mapped: Maps, tensor: StoredTensor) -> None:
        """For a tensor that is about to be copied out of the map."""
        data = memoryview(mapped[tensor.file])[tensor.offset : tensor.offset + tensor.nbytes]
        self.checksums.require(tensor, crc32(data))

    def crc_of(self, tensor: StoredTensor) -> int:
        """This reads the tensor if its file states none."""
        if tensor.crc != NO_CRC:
            return tensor.crc
        crc, buffer = 0, memoryview(bytearray(min(tensor.nbytes, chunks.CHUNK_BYTES)))
        for start in range(0, tensor.nbytes, chunks.CHUNK_BYTES):
            self.read_into(data := buffer[: tensor.nbytes - start], offset_of(tensor) + start)
            crc = crc32(data, crc)
        return crc

    def require_unchanged(self) -> None:
        """Before a step that cannot be undone."""
        if isinstance(self.entry, LocalWeights) and self.entry.changed_file():
            raise self._wrong_size()

    def _wrong_size(self) -> IntegrityError:
        if isinstance(self.entry, LocalWeights):
            message = f"{self.entry.source} is cut short, or changed while it was read."
            return IntegrityError(message, url=self.entry.source)
        return IntegrityError(
            f"The cached copy of {self.entry.source} has changed size on disk. "
            "Run `fetchd verify --repair`.",
            url=self.entry.source,
        )


def on_readers(read: Callable[[Block], None], blocks: Iterable[Block]) -> None:
    """Call `read` for every block, on threads that each take a chunk's worth at a time."""

    def read_all(chunk: Chunk) -> None:
        for block, _ in chunk.blocks:
            read(block)

    count = min(READERS, 2 * usable_cores())  # More would only evict each other's data.
    with ThreadPoolExecutor(count, "fetchd-read") as readers:
        list(readers.map(read_all, pack(blocks, room_for(0))))


def _is_aligned(tensor: StoredTensor) -> bool:
    return tensor.offset % alignment_of(tensor.dtype) == 0


def first_of_each_dtype(tensors: list[StoredTensor]) -> Collection[StoredTensor]:
    """Enough tensors to check every dtype, and to name one in a refusal."""
    return {tensor.dtype: tensor for tensor in reversed(tensors)}.values()
