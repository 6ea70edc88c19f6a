"""Where each byte of a source file goes on disk, and which have got there."""

import bisect
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from zlib_ng.zlib_ng import crc32_combine

from fetchd.download.stream import RemoteFile, Run
from fetchd.net.workers.messages import Portion
from fetchd.runtime import intervals
from fetchd.runtime.intervals import Interval
from fetchd.runtime.spans import DiskSpan

UNBOUNDED = 1 << 62  # The end of a file whose size is not known yet.
_MAX_PORTIONS = 512  # At a time, so that listing them never holds the event loop up.


@dataclass(slots=True, eq=False)
class Extent:
    """Source bytes from `start` to `stop`, which belong at `offset` in `path`."""

    start: int
    stop: int
    path: Path
    offset: int
    # `landed`, or only the CRC once all has. It is replaced and never changed, so any thread may
    # read it while the writer works.
    _state: tuple[Run, ...] | int = ()

    @property
    def landed(self) -> tuple[Run, ...]:
        """The runs that are written, in order."""
        state = self._state
        return ((self.start, self.stop, state),) if isinstance(state, int) else state

    def on_disk(self, start: int, stop: int) -> DiskSpan:
        return DiskSpan(
            self.path, self.offset + start - self.start, self.offset + stop - self.start
        )

    def gaps(self, start: int, stop: int) -> list[Interval]:
        """The parts of a span, within this extent, that have not landed."""
        if isinstance(runs := self._state, int):
            return []
        return intervals.gaps(runs, max(start, self.start), min(stop, self.stop))

    def land(self, start: int, stop: int, crc: int) -> None:
        """Record bytes that filled a gap, joining them to the runs that they touch."""
        runs = self.landed
        first = last = bisect.bisect_left(runs, (start,))
        if first and runs[first - 1][1] == start:
            first -= 1
            start, crc = runs[first][0], crc32_combine(runs[first][2], crc, stop - start)
        if last < len(runs) and runs[last][0] == stop:
            stop, crc = runs[last][1], crc32_combine(crc, runs[last][2], runs[last][1] - stop)
            last += 1
        is_whole = (start, stop) == (self.start, self.stop)
        self._state = crc if is_whole else (*runs[:first], (start, stop, crc), *runs[last:])


class Placement:
    """Where the wanted spans of one source file go."""

    _excluded: Sequence[Interval] = ()

    def __init__(
        self, file: RemoteFile, extents: list[Extent], variable: str | None = None
    ) -> None:
        """The extents are in order, and do not overlap."""
        self.file = file
        self.extents = extents
        self.variable = variable  # The tensor that an error about this file names.
        self._stops = [extent.stop for extent in extents]

    def overlapping(self, start: int, stop: int) -> Iterator[Extent]:
        extents = self.extents
        for index in range(bisect.bisect_right(self._stops, start), len(extents)):
            if extents[index].start >= stop:
                break
            yield extents[index]

    def extent_at(self, position: int) -> Extent:
        return self.extents[bisect.bisect_right(self._stops, position)]

    def missing(self, start: int = 0, stop: int = UNBOUNDED) -> list[Interval]:
        extents = self.overlapping(start, stop)
        return intervals.joined(gap for extent in extents for gap in extent.gaps(start, stop))

    def excluding(self, spans: list[Interval]) -> "Placement":
        """The same extents, for a writer that must leave these spans to others."""
        narrowed = copy.copy(self)
        narrowed._excluded = intervals.union(spans)
        return narrowed

    def to_write(self, start: int, stop: int) -> Iterator[tuple[Extent, int, int]]:
        """The parts of a span that have a place and have not landed, each with its extent."""
        for span in intervals.gaps(self._excluded, start, stop):
            for extent in self.overlapping(*span):
                for first, end in extent.gaps(*span):
                    yield extent, first, end

    def portions(self, start: int, stop: int) -> list[Portion]:
        """`to_write` for a worker, in which the other bytes go nowhere."""
        portions: list[Portion] = []
        for extent, first, end in self.to_write(start, stop):
            if len(portions) >= _MAX_PORTIONS:
                return portions
            if first > start:
                portions.append((first - start, None, 0))
            portions.append((end - first, bytes(extent.path), extent.on_disk(first, end).start))
            start = end
        return portions if start == stop else [*portions, (stop - start, None, 0)]

    def landed_from(self, start: int, stop: int) -> list[DiskSpan]:
        """Where the bytes from `start` on are, as far as they have landed without a gap."""
        spans = []
        for extent in self.overlapping(start, stop):
            gaps = extent.gaps(start, stop)
            reached = gaps[0][0] if gaps else min(stop, extent.stop)
            if reached > start:
                spans.append(extent.on_disk(start, reached))
            if gaps:
                break
            start = reached
        return spans

    @property
    def planned_bytes(self) -> int:
        return sum(extent.stop - extent.start for extent in self.extents)
