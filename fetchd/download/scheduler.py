"""Fetches what placements lack: small files whole, large ones in parallel ranges.

A file's first request goes alone, since its reply tells whether there are ranges, and of which
version. That is often the request for its header. Ranges are then handed out in file order, so
that a hasher can keep close behind.
Where a host gives few connections or counts requests, each request takes a run of ranges.
"""

import asyncio
import contextlib
import contextvars
import functools
import heapq
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from fetchd.download.extents import Placement
from fetchd.download.stream import Stream
from fetchd.download.writer import ChunkWriter
from fetchd.errors import FetchdError
from fetchd.net.digests import DigestCheck
from fetchd.net.limiter import FEW_CONNECTIONS, HostLimiter
from fetchd.net.requester import Workload
from fetchd.runtime import intervals
from fetchd.runtime.intervals import Interval
from fetchd.runtime.spans import DiskSpan, SpanReader
from fetchd.runtime.threads import in_thread, task_group, usable_cores

MERGE_GAP_BYTES = 64 << 10  # Fetching this much more is cheaper than another request.
_MIN_RANGE_BYTES = 1 << 20
_MAX_RANGE_BYTES = 16 << 20
_RANGES_PER_PULL = 512  # With fewer, a hasher waits too long for its first bytes.
_LARGE_BYTES = 64 << 20
_MAX_WORTHWHILE_BYTES = 32 << 20
_ROUNDS = 4  # Requests for each connection: 128 connections take single ranges.
_MAX_IN_FLIGHT_BYTES = 128 * _MAX_RANGE_BYTES
# The writer spends time on each extent, so where they are tiny, more connections only fill buffers.
_MAX_IN_FLIGHT_EXTENTS = 16 << 10
_MAX_HASHERS = 8  # Each takes a thread.
_MAX_LOCAL_FETCHERS = 8  # A disk has no latency to hide, and each fetcher holds a chunk.
_CHUNK_BYTES = 4 << 20  # After each, the hasher must win the GIL back from the download.
_STRIDE_BYTES = 16 << 20
_POLL_SECONDS = (0.002, 0.05)  # A file that is not being fetched yet is looked at less and less.

# For whoever reads files while they arrive. It is told of each placement that a pull in its context
# begins to fetch, and given a call that puts a span of it first. Both run on the pull's loop.
OnPlacement = Callable[[Placement, Callable[[int, int], None]], object]
on_placement = contextvars.ContextVar[OnPlacement | None]("on_placement", default=None)


def ranges_for(missing: Iterable[Interval], range_bytes: int) -> list[Interval]:
    """Join spans that are near each other, and cut the result into even ranges."""
    joined = intervals.union(missing, within=MERGE_GAP_BYTES)
    return [each for span in joined for each in intervals.split(span, range_bytes)]


def run_length(ranges: list[Interval], first: int, most_bytes: int) -> int:
    """How many ranges from `first` on make one span of at most `most_bytes`. At least one."""
    last, end = first, ranges[first][0] + most_bytes
    while last + 1 < len(ranges) and ranges[last][1] == ranges[last + 1][0]:
        if ranges[last + 1][1] > end:
            break
        last += 1
    return last - first + 1


@dataclass(slots=True)
class _Work:
    placement: Placement
    ranges: list[Interval]
    unfinished: int = 1
    last_limiter: HostLimiter | None = None  # Of the host that its latest reply came from.
    is_moving: bool = False  # That was another host than before, so it cost a new connection.
    is_coming_whole: bool = False  # The origin has stopped honouring ranges.
    begun: list[Interval] = field(default_factory=list)  # Ranges that have a stream of their own.
    last_check: Callable[[SpanReader], None] | None = None

    @property
    def width(self) -> int | None:
        """The connections to plan for. Before its first reply, a file goes by the pull's latest."""
        limiter = self.last_limiter or self.placement.file.origin.requester.stats.limiter
        if limiter is None:
            return None
        return min(limiter.width, FEW_CONNECTIONS) if self.is_moving else limiter.width

    def note_reply(self) -> None:
        limiter = self.placement.file.origin.requester.stats.limiter
        self.is_moving, self.last_limiter = self.last_limiter not in (None, limiter), limiter


class _RangeQueue:
    """Ranges that nobody has asked for yet, as indexes of a file and of a range in it.

    Each lane gives its ranges in file order, and the lanes take turns. So several large files
    arrive side by side, and each has a hasher close behind it.
    """

    def __init__(self, lanes: int) -> None:
        self._lanes: list[list[tuple[int, int]]] = [[] for _ in range(lanes)]  # Heaps.
        self._turns = deque(self._lanes)
        self._next_lanes = itertools.cycle(self._lanes)
        self._lane_of_large: dict[int, list[tuple[int, int]]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._lanes))

    @property
    def next_file(self) -> int:
        return next(filter(None, self._turns))[0][0]

    def push(self, file: int, index: int, *, is_large: bool = False) -> None:
        if is_large:
            self._lane_of_large[file] = next(self._next_lanes)
        heapq.heappush(self._lane_of(file), (file, index))

    def pop(self) -> tuple[int, int]:
        while not self._turns[0]:
            self._turns.rotate(-1)
        self._turns.rotate(-1)
        return heapq.heappop(self._turns[-1])

    def drop_next_of(self, file: int) -> None:
        """Right after one of its ranges was popped."""
        heapq.heappop(self._lane_of(file))

    def ranges_of(self, file: int) -> list[int]:
        return sorted(index for each, index in self._lane_of(file) if each == file)

    def _lane_of(self, file: int) -> list[tuple[int, int]]:
        return self._lane_of_large.get(file, self._lanes[0])


class _Readers:
    """The hashers' buffers. No more can be at work than there are cores, so there are no more."""

    def __init__(self, total_bytes: int) -> None:
        self._chunk_bytes = min(_CHUNK_BYTES, max(_MIN_RANGE_BYTES // 4, total_bytes // 16))
        self._places = threading.Semaphore(usable_cores())
        self._idle: list[SpanReader] = []

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[SpanReader]:
        with self._places:
            try:
                reader = self._idle.pop()
            except IndexError:
                reader = SpanReader(self._chunk_bytes)
            with reader:
                yield reader
            self._idle.append(reader)


class Scheduler:
    """Shares the ranges that placements lack among fetching tasks, and hashes behind them."""

    def __init__(self, writer: ChunkWriter, connections: int, workload: Workload) -> None:
        self._workload = workload
        self._writer = writer
        self._max_fetchers = connections
        self._fetcher_count = 0
        self._total_bytes = self._unasked_bytes = 0
        self._works: list[_Work] = []
        self._hashing: list[asyncio.Task[None]] = []
        self._hasher_places = asyncio.Semaphore(_MAX_HASHERS)

    async def run(self, placements: list[Placement], on_hashing: Callable[[], object]) -> None:
        """`on_hashing` is called if all has arrived while digests are still being checked."""
        missing = [placement.missing() for placement in placements]
        sizes = list(map(intervals.length, missing))
        total = sum(sizes)
        range_bytes = min(_MAX_RANGE_BYTES, max(_MIN_RANGE_BYTES, total // _RANGES_PER_PULL))
        self._total_bytes = self._unasked_bytes = total
        self._readers = _Readers(sum(placement.planned_bytes for placement in placements))
        large_files = sum(size >= _LARGE_BYTES for size in sizes)
        self._queue = _RangeQueue(lanes=max(1, min(large_files, _MAX_HASHERS)))
        for placement, spans, size in zip(placements, missing, sizes, strict=True):
            self._queue.push(len(self._works), 0, is_large=size >= _LARGE_BYTES)
            least = placement.file.origin.least_range_bytes(placement.file.reference)
            self._works.append(_Work(placement, ranges_for(spans, max(range_bytes, least))))
            if tell := on_placement.get():
                tell(placement, functools.partial(self._hurry, len(self._works) - 1))
        ranges = sum(len(work.ranges) or 1 for work in self._works)
        extents = sum(len(placement.extents) for placement in placements) or 1
        useful = max(FEW_CONNECTIONS, _MAX_IN_FLIGHT_EXTENTS * ranges // extents)
        self._max_fetchers = min(self._max_fetchers, useful)
        if placements and placements[0].file.origin.source.is_local:
            self._max_fetchers = min(self._max_fetchers, _MAX_LOCAL_FETCHERS)
        async with task_group() as self._hashers:
            with self._workload.including(total, extents):
                async with task_group() as self._fetchers:
                    self._add_fetchers()
            await self._writer.drain()
            if not all(hasher.done() for hasher in self._hashing):
                on_hashing()

    def _hurry(self, number: int, start: int, stop: int) -> None:
        """Fetch the queued ranges that a span touches now. Each leaves an empty one behind."""
        work = self._works[number]
        for index in filter(None, self._queue.ranges_of(number)):
            first, end = work.ranges[index]
            if max(first, start) < min(end, stop):
                work.ranges[index] = (end, end)
                fetching = self._fetch_span(work, first, end)
                try:
                    self._fetchers.create_task(fetching)
                except RuntimeError:  # The pull has failed, or was cancelled.
                    fetching.close()

    def _add_fetchers(self) -> None:
        for _ in range(min(self._fetchers_wanted() - self._fetcher_count, len(self._queue))):
            self._fetcher_count += 1
            self._fetchers.create_task(self._work())

    def _fetchers_wanted(self) -> int:
        width = self._works[self._queue.next_file].width if self._queue else None
        return min(self._max_fetchers, width or self._max_fetchers)

    def _take_run(self, work: _Work, index: int) -> int:
        """Make the range at `index` as long as suits its host, and say how many it now covers."""
        ranges, count = work.ranges, 1
        if width := work.width:
            usual = min(self._total_bytes // _ROUNDS, _MAX_IN_FLIGHT_BYTES)
            # Runs shorten towards the end, so that connections and the hasher finish together.
            in_flight = min(usual, max(usual // 4, self._unasked_bytes))
            count = run_length(ranges, index, max(in_flight // width, self._worthwhile(work)))
        ranges[index] = (ranges[index][0], ranges[index + count - 1][1])
        self._unasked_bytes -= ranges[index][1] - ranges[index][0]
        return count

    def _worthwhile(self, work: _Work) -> int:
        """Fast connections take more at a time, as long as that leaves work for each."""
        if not (limiter := work.last_limiter) or self._total_bytes < _LARGE_BYTES:
            return 0
        share = self._unasked_bytes // (2 * limiter.limit)
        return min(limiter.worthwhile_bytes, share, _MAX_WORTHWHILE_BYTES)

    async def _work(self) -> None:
        while self._queue and self._fetcher_count <= self._fetchers_wanted():
            number, index = self._queue.pop()
            work = self._works[number]
            try:
                await (self._fetch_range(number, index) if index else self._lead(number))
                work.unfinished -= 1
                if not work.unfinished and work.last_check:
                    await self._writer.drain(work.last_check)
            except FetchdError as error:
                error.name_variable(work.placement.variable)
                raise
            self._add_fetchers()
        self._fetcher_count -= 1

    async def _lead(self, number: int) -> None:
        work = self._works[number]
        file, ranges = work.placement.file, work.ranges
        if not ranges and file.version:
            self._start_check(work)
            return
        if ranges:
            del ranges[1 : self._take_run(work, 0)]
        if ranges[1:] and file.has_ranges and file.can_split:
            self._start_check(work)
            self._share_out(number)
            await self._fetch_span(work, *ranges[0])
            return
        # An empty file is asked for too: it must exist, and be empty.
        start, stop = ranges[0] if ranges else (0, 1)
        is_all = start == 0 and stop >= (file.size or 0)
        async with Stream(file, start, None if is_all else stop) as stream:
            work.note_reply()
            self._start_check(work)
            if stream.is_whole:
                stream.stop = self._end_of_whole(work)
            elif file.can_split:
                work.begun.append((start, stop))
                self._share_out(number)
            if stream.is_whole or file.can_split or is_all:
                await self._writer.pour(stream, work.placement)
                return
        # Nothing would tie ranges together.
        async with Stream(file, 0, self._end_of_whole(work)) as stream:
            await self._writer.pour(stream, work.placement)

    def _end_of_whole(self, work: _Work) -> int | None:
        """A reply that states no length is read to its end, to learn whether its size is right."""
        file, last = work.placement.file, work.ranges[-1][1] if work.ranges else None
        is_sized = file.version and file.version.size is not None
        return last if is_sized and last != file.size else None

    def _share_out(self, number: int) -> None:
        work = self._works[number]
        for index in range(1, len(work.ranges)):
            work.unfinished += 1
            self._queue.push(number, index)
        self._add_fetchers()

    async def _fetch_range(self, number: int, index: int) -> None:
        """If replies come whole after all, the first serves every range, and the others go."""
        work = self._works[number]
        for _ in range(self._take_run(work, index) - 1):
            self._queue.drop_next_of(number)  # The rest of the run.
            work.unfinished -= 1
        await self._fetch_span(work, *work.ranges[index])

    async def _fetch_span(self, work: _Work, start: int, stop: int) -> None:
        if work.is_coming_whole or start == stop:
            return
        async with Stream(work.placement.file, start, stop) as stream:
            work.note_reply()
            if work.is_coming_whole:
                return
            placement = work.placement
            if stream.is_whole:
                work.is_coming_whole = True
                stream.position, stream.stop = 0, self._end_of_whole(work)
                # With two writers, a byte on disk might not be the one that was hashed.
                placement = placement.excluding(work.begun)
            else:
                work.begun.append((start, stop))
            await self._writer.pour(stream, placement)

    def _start_check(self, work: _Work) -> None:
        placement, size = work.placement, work.placement.file.size
        if not placement.file.awaits_check or placement.planned_bytes != size:
            return
        check = placement.file.begin_check()
        if size <= _MIN_RANGE_BYTES:  # Not worth a thread.
            work.last_check = functools.partial(hash_landed, placement, size, check)
        else:
            hasher = self._hashers.create_task(self._hash(placement, size, check))
            self._hashing.append(hasher)

    async def _hash(self, placement: Placement, size: int, check: DigestCheck) -> None:
        stop = threading.Event()
        try:
            async with self._hasher_places:
                await in_thread(
                    lambda: follow(placement, size, check, self._readers, stop), stop.set
                )
        except FetchdError as error:
            error.name_variable(placement.variable)
            raise


def hash_landed(placement: Placement, size: int, check: DigestCheck, reader: SpanReader) -> None:
    """For a file that has all landed."""
    _hash(placement.landed_from(0, size), check, reader)
    check.finish()


def follow(
    placement: Placement, size: int, check: DigestCheck, readers: _Readers, stopped: threading.Event
) -> None:
    """Returns once every byte has landed and the digests hold, or when `stopped` is set."""
    position, pause = 0, _POLL_SECONDS[0]
    while position < size:
        spans = placement.landed_from(position, min(size, position + _STRIDE_BYTES))
        pause = _POLL_SECONDS[0] if spans else min(pause * 1.5, _POLL_SECONDS[1])
        if stopped.wait(0 if spans else pause):
            return
        if spans:
            with readers.borrowed() as reader:
                _hash(spans, check, reader)
        position += sum(span.size for span in spans)
    check.finish()


def _hash(spans: list[DiskSpan], check: DigestCheck, reader: SpanReader) -> None:
    for span in spans:
        for chunk in reader.chunks(span):
            check.update(chunk)
