"""The one thread that puts arriving bytes in their places, and the progress that it makes.

Chunks are handed over as they arrive, so a killed pull loses next to nothing. What a worker has
written passes through here too, to be recorded: this thread alone changes extents and the journal.
"""

import asyncio
import functools
import queue
import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from fetchd.download.extents import Placement
from fetchd.download.journal import Journal
from fetchd.download.stream import Run, Stream
from fetchd.events import Progress, Reporter
from fetchd.net.workers.messages import Portion
from fetchd.runtime import intervals
from fetchd.runtime.spans import SpanReader, SpanWriter
from fetchd.runtime.threads import as_job, in_thread

_TICK_SECONDS = 0.1

MAX_QUEUED_BYTES = 16 << 20
_MAX_UNJOURNALED_BYTES = 1 << 20

# Once glibc has seen a block this large freed, it reuses the memory of chunks. Until then it hands
# it back to the kernel and faults it in again, which can cost a sixth of a pull.
bytes(MAX_QUEUED_BYTES)


class ProgressCounter:
    """One count of bytes for a whole pull, reported a few times a second."""

    def __init__(self, report: Reporter) -> None:
        self.written_bytes = 0  # Counted by the writer's thread.
        self._report = report
        self._planned_bytes = 0
        self._later_bytes = 0  # Of placements that are yet to be made.
        self._kept_bytes = 0
        self._unsized_files = 0
        # Small files that come whole while the plan is made. The plan counts their bytes again.
        self._early_bytes = self._early_total = 0
        self._early_at = time.monotonic()
        self._reported: Progress | None = None

    def expect(self, placements: list[Placement], later_bytes: int = 0) -> None:
        self._later_bytes = later_bytes
        planned = sum(placement.planned_bytes for placement in placements)
        missing = sum(intervals.length(each.missing()) for each in placements)
        self._planned_bytes += planned
        self._kept_bytes += planned - missing

    def expect_early(self, size: int) -> None:
        self._early_total += size

    def count_early(self, count: int) -> None:
        """This reports by itself, since there may be no downloader yet."""
        self._early_bytes += count
        if (now := time.monotonic()) - self._early_at >= _TICK_SECONDS:
            self._early_at = now
            self.report()

    def begin_unsized(self, kept_bytes: int) -> None:
        self._kept_bytes += kept_bytes
        self._unsized_files += 1

    def end_unsized(self, size: int) -> None:
        self._unsized_files -= 1
        self._planned_bytes += size

    def report(self) -> None:
        planned = max(self._planned_bytes + self._later_bytes, self._early_total)
        completed = max(self._kept_bytes + self.written_bytes, self._early_bytes)
        total = None if self._unsized_files else planned
        progress = Progress(self._report.url, completed, total)
        if progress != self._reported and total != 0:
            self._reported = progress
            self._report.emit(progress)

    async def keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self.report()


class _Sink(NamedTuple):
    portions: Callable[[int, int], list[Portion]]
    landed: Callable[[list[Run]], None]


class ChunkWriter:
    """Writes chunks to their extents on a thread, with their CRCs, and journals them."""

    def __init__(self, journal: Journal, progress: ProgressCounter) -> None:
        self._journal = journal
        self._progress = progress
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._reader = SpanReader()
        self._files = SpanWriter()
        self._queued_bytes = self._handled_bytes = 0  # Each is counted by one thread alone.
        self._unjournaled_bytes = 0
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="fetchd-writer", daemon=True)
        self._thread.start()

    async def put(self, placement: Placement, offset: int, chunk: bytes) -> None:
        """Bytes that have no place, or have landed already, are dropped."""
        self._queued_bytes += len(chunk)
        self._jobs.put(functools.partial(self._store_counted, placement, offset, chunk))
        if self._failure or self._queued_bytes - self._handled_bytes > MAX_QUEUED_BYTES:
            await self.drain()

    async def prefill(self, held: Mapping[Placement, Mapping[int, bytes]]) -> None:
        """Write what is in memory, before an earlier pull's bytes are restored and could take its
        place: these are the bytes that the plan was read from, or that a digest has vouched for."""
        for placement, chunks in held.items():
            for offset, chunk in chunks.items():
                self._jobs.put(functools.partial(self._store, placement, offset, chunk))
        await self.drain()

    async def pour(self, stream: Stream, placement: Placement) -> None:
        sink = _Sink(placement.portions, functools.partial(self._note_landed, placement))
        while chunk := await stream.read(sink):
            await self.put(placement, stream.position - len(chunk), chunk)

    async def drain(self, then: Callable[[SpanReader], object] = lambda _: None) -> None:
        """Wait until all that was put is written and journaled, and `then` has been called."""

        def finish() -> None:
            if self._failure:
                raise self._failure
            self._write_journal()
            then(self._reader)

        job, done = as_job(finish)
        self._jobs.put(job)
        await done

    async def close(self) -> None:
        """What has arrived is still written: after Ctrl-C it is work that need not be redone."""
        self._jobs.put(None)
        await in_thread(self._thread.join)

    def _note_landed(self, placement: Placement, runs: list[Run]) -> None:
        if self._failure:
            raise self._failure
        if runs:
            self._jobs.put(functools.partial(self._land, placement, runs))

    def _land(self, placement: Placement, runs: list[Run]) -> None:
        for start, stop, crc in runs:
            placement.extent_at(start).land(start, stop, crc)
            self._journal.note(placement.file, start, stop, crc)
            self._unjournaled_bytes += stop - start

    def _run(self) -> None:
        for job in iter(self._jobs.get, None):
            self._guarded(job)
            if self._jobs.empty() or self._unjournaled_bytes >= _MAX_UNJOURNALED_BYTES:
                self._guarded(self._write_journal)
        self._guarded(self._write_journal)
        self._guarded(self._reader.close)
        self._guarded(self._files.close)

    def _write_journal(self) -> None:
        """Only now do bytes count as progress, so a kill loses none that has been shown."""
        self._journal.write()
        self._progress.written_bytes += self._unjournaled_bytes
        self._unjournaled_bytes = 0

    def _guarded(self, job: Callable[[], object]) -> None:
        try:
            job()
        except Exception as error:
            self._failure = self._failure or error

    def _store_counted(self, placement: Placement, offset: int, chunk: bytes) -> None:
        self._handled_bytes += len(chunk)
        self._unjournaled_bytes += self._store(placement, offset, chunk)

    def _store(self, placement: Placement, offset: int, chunk: bytes) -> int:
        view, written = memoryview(chunk), 0
        for extent, start, stop in placement.to_write(offset, offset + len(chunk)):
            part = view[start - offset : stop - offset]
            crc = crc32(part)
            self._files.write(extent.path, extent.offset + start - extent.start, part)
            extent.land(start, stop, crc)
            self._journal.note(placement.file, start, stop, crc)
            written += stop - start
        return written
