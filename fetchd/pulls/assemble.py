"""Fills slots in one pass. Bytes in their final form go from the socket straight to their slot.

The rest go to their file's spool and are decoded as they land. A byte that several tensors need
has one place too, and the others take it from there. Where a file has a digest, the bytes between
tensors go to the spool too, so that the hasher finds all of it on disk.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from zlib_ng.zlib_ng import crc32_combine

from fetchd.cache.staging import Staging
from fetchd.download.downloader import Downloader
from fetchd.download.extents import Extent, Placement
from fetchd.download.scheduler import MERGE_GAP_BYTES
from fetchd.errors import FetchdError, FormatError, IntegrityError
from fetchd.model.plan import Piece
from fetchd.pulls.source_files import SourceFile, file_of, files_of
from fetchd.runtime import intervals
from fetchd.runtime.intervals import Interval
from fetchd.runtime.spans import DiskSpan
from fetchd.runtime.threads import in_thread, task_group
from fetchd.write.output import Copier, Slot, on_threads

BATCH_FILES = 4096  # Connections idle at the end of each batch, so far more than there are of them.
_POLL_SECONDS = 0.003


@dataclass(slots=True)
class _Use:
    """One slot's use of one span of a file."""

    piece: Piece
    slot: Slot
    offset: int  # Where the span belongs, if it needs no decoding.


class Assembly:
    """Fills slots a batch at a time, since placing all of very many files takes too much memory.

    `slots` may include filled ones. `main_file` is placed even if no tensor lies in it.
    """

    def __init__(
        self, staging: Staging, slots: Sequence[Slot], main_file: SourceFile, wants_all: bool
    ) -> None:
        self.spool_bytes = self._later_bytes = 0
        self._later: list[Callable[[], _Batch]] = []
        for part, has_main in _independent_parts(slots, main_file):
            also = [main_file] if has_main else []
            self._later.insert(0, functools.partial(_Batch, staging, part, also, wants_all))
        for place in self._later:  # Each is measured. The first to run comes last, and stays.
            self._batch = place()
            self.spool_bytes += self._batch.spool_bytes
            self._later_bytes += self._batch.planned_bytes
        self._later.pop()
        self.planned_bytes = self._later_bytes

    async def run(self, downloader: Downloader) -> None:
        while True:
            self._later_bytes -= self._batch.planned_bytes
            await self._batch.run(downloader, self._later_bytes)
            if not self._later:
                return
            self._batch = await in_thread(self._later.pop())


class _Batch:
    """Where each source span of some slots goes, and the download and decoding that put it there.

    `also`: files to check against a pinned digest even if no slot uses them.
    """

    def __init__(
        self, staging: Staging, slots: Sequence[Slot], also: list[SourceFile], wants_all: bool
    ) -> None:
        self.spool_bytes = 0
        self._slots = slots
        self._staging = staging
        self._wants_all = wants_all
        uses = _uses_by_file(slots)
        for file in also:
            if file.remote.must_pass and file.remote.awaits_check:
                uses.setdefault(file, [])
        self._indirect = {slot for slot in slots if not _is_as_stored(slot)}
        for each in uses.values():
            _leave_one_place(each, self._indirect)
        self._placements = {file: self._place(file, each) for file, each in uses.items()}
        self.planned_bytes = sum(each.planned_bytes for each in self._placements.values())

    async def run(self, downloader: Downloader, later_bytes: int) -> None:
        placements = self._placements
        await downloader.prepare({placements[f]: f.hand_over() for f in placements}, later_bytes)
        async with task_group() as group:
            decoding = group.create_task(self._decode())
            await downloader.fetch(list(placements.values()))
        if failure := decoding.result():
            raise failure
        for slot in self._slots:
            if slot.crc is None and slot not in self._indirect:
                slot.filled(_joined_crc(self._extents(slot)))

    def _extents(self, slot: Slot) -> Iterator[Extent]:
        """Of a direct slot, in its order."""
        for piece in slot.tensor.pieces:
            if isinstance(piece, Piece) and piece.start < piece.stop:
                yield self._placements[file_of(piece)].extent_at(piece.start)

    async def _decode(self) -> FetchdError | None:
        """Bytes that cannot be decoded may have been damaged on the way. If a digest can show
        that, the error is held back: a failed digest names the true cause, and earns a retry."""
        unfilled = [slot for slot in self._slots if slot.crc is None and slot in self._indirect]
        try:
            await on_threads(unfilled, self._fill_when_landed)
        except (FormatError, IntegrityError) as error:
            if not any(file.remote.check for file in self._placements):
                raise
            return error
        return None

    def _place(self, file: SourceFile, uses: list[_Use]) -> Placement:
        extents, spooled = [], []
        for use in uses:
            start, stop, slot = use.piece.start, use.piece.stop, use.slot
            if start == stop:
                continue
            if slot not in self._indirect:
                extents.append(Extent(start, stop, slot.path, use.offset))
                if slot.crc is not None:
                    extents[-1].land(start, stop, 0)
            elif slot.crc is None:
                spooled.append((start, stop))
        spooled = _without(intervals.union(spooled), extents)
        if file.remote.awaits_check:
            spooled = intervals.union(spooled + self._gaps_for_digest(file, uses, extents, spooled))
        if spooled:
            self.spool_bytes += intervals.length(spooled)
            spool = self._staging.spool_path(file.remote.reference)
            extents += [Extent(start, stop, spool, start) for start, stop in spooled]
            extents.sort(key=lambda extent: extent.start)
        variable = next(filter(None, (use.slot.tensor.variable for use in uses)), None)
        return Placement(file.remote, extents, variable)

    def _gaps_for_digest(
        self, file: SourceFile, uses: list[_Use], extents: list[Extent], spooled: list[Interval]
    ) -> list[Interval]:
        """The rest of the file, if it is worth fetching in order to check the digest."""
        size = file.remote.size or 0
        covered = [*intervals.joined((each.start, each.stop) for each in extents), *spooled]
        held = [(start, start + len(data)) for start, data in file.held.items()]
        unseen = intervals.length(intervals.gaps(sorted(covered + held), 0, size))
        fetches_all = self._wants_all and all(use.slot.crc is None for use in uses)
        if file.remote.must_pass or fetches_all or unseen <= MERGE_GAP_BYTES:
            return intervals.gaps(sorted(covered), 0, size)
        return []

    def _fill_when_landed(self, copier: Copier, slot: Slot) -> None:
        spans = []
        for piece in slot.tensor.pieces:
            while (landed := self._on_disk(piece)) is None:
                if copier.stopped.wait(_POLL_SECONDS):
                    return
            spans += landed
        copier.fill(spans, slot)

    def _on_disk(self, piece: Piece | DiskSpan) -> list[DiskSpan] | None:
        if isinstance(piece, DiskSpan):
            return [piece]
        if whole := file_of(piece).on_disk:
            return [DiskSpan(whole.path, piece.start, piece.stop)]
        spans = self._placements[file_of(piece)].landed_from(piece.start, piece.stop)
        return spans if sum(span.size for span in spans) == piece.stop - piece.start else None


def _independent_parts(
    slots: Sequence[Slot], main_file: SourceFile
) -> Iterator[tuple[Sequence[Slot], bool]]:
    """Runs of slots that have no file in common, and whether the main file belongs to each."""
    last_uses = {file: n for n, slot in enumerate(slots) for file in files_of(slot.tensor)}
    main_use, start, reach, files = last_uses.get(main_file, 0), 0, 0, set()
    for n, slot in enumerate(slots[:-1] if len(last_uses) > BATCH_FILES else ()):
        for file in files_of(slot.tensor):
            files.add(file)
            reach = max(reach, last_uses[file])
        if reach <= n and len(files) >= BATCH_FILES:
            yield slots[start : n + 1], start <= main_use <= n
            start, files = n + 1, set()
    yield slots[start:], start <= main_use


def _uses_by_file(slots: Sequence[Slot]) -> dict[SourceFile, list[_Use]]:
    uses: dict[SourceFile, list[_Use]] = defaultdict(list)
    for slot in slots:
        offset = slot.offset
        for piece in slot.tensor.pieces:
            if isinstance(piece, Piece) and not file_of(piece).on_disk:
                uses[file_of(piece)].append(_Use(piece, slot, offset))
            offset += piece.stop - piece.start
    for each in uses.values():
        each.sort(key=lambda use: (use.piece.start, -use.piece.stop))
    return uses


def _leave_one_place(uses: list[_Use], indirect: set[Slot]) -> None:
    """Of slots that share bytes, the first gets them from the socket, and the others copy."""
    reach = 0
    for use in uses:
        if use.slot in indirect or use.piece.start == use.piece.stop:
            continue
        if use.piece.start < reach:
            indirect.add(use.slot)
        else:
            reach = use.piece.stop


def _without(runs: list[Interval], extents: list[Extent]) -> list[Interval]:
    if not (runs and extents):
        return runs
    free = intervals.gaps(runs, 0, runs[-1][1])
    return intervals.gaps(sorted([*free, *((e.start, e.stop) for e in extents)]), 0, runs[-1][1])


def _is_as_stored(slot: Slot) -> bool:
    """Are its final bytes just as they will come from the origin?"""
    pieces = slot.tensor.pieces
    if (
        slot.tensor.codec
        or sum(piece.stop - piece.start for piece in pieces) != slot.tensor.info.nbytes
    ):
        return False
    files = [file_of(piece) for piece in pieces if isinstance(piece, Piece)]
    return len(files) == len(pieces) and not any(file.on_disk for file in files)


def _joined_crc(extents: Iterable[Extent]) -> int:
    crc = 0
    for extent in extents:
        ((start, stop, run_crc),) = extent.landed
        assert (start, stop) == (extent.start, extent.stop)
        crc = crc32_combine(crc, run_crc, stop - start)
    return crc
