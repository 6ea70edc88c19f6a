"""The one thread that puts arriving bytes in their places, with their CRCs.

Chunks are handed over as they arrive, so a killed pull loses next to nothing. One thread is
enough: the kernel lets only one write to a file at a time.
"""

import functools
import queue
import threading
from collections.abc import Callable, Mapping

from zlib_ng.zlib_ng import crc32

from fetchd.model.spans import SpanReader
from fetchd.model.tasks import as_job, in_thread
from fetchd.transfer.journal import Journal
from fetchd.transfer.meter import Meter
from fetchd.transfer.placement import Placement
from fetchd.transfer.stream import Stream
from fetchd.transfer.writing import SpanWriter

MAX_QUEUED_BYTES = 16 << 20
_MAX_UNJOURNALED_BYTES = 1 << 20

# Once glibc has seen a block this large freed, it reuses the memory of chunks. Until then it hands
# it back to the kernel and faults it in again, which can cost a sixth of a pull.
bytes(MAX_QUEUED_BYTES)


class Sink:
    def __init__(self, journal: Journal, meter: Meter) -> None:
        self._journal = journal
        self._meter = meter
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._reader = SpanReader()
        self._writer = SpanWriter()
        self._queued_bytes = self._handled_bytes = 0  # Each is counted by one thread alone.
        self._unjournaled_bytes = 0
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="fetchd-sink", daemon=True)
        self._thread.start()

    async def put(self, placement: Placement, offset: int, chunk: bytes) -> None:
        """Bytes that have no place, or have landed already, are dropped."""
        self._queued_bytes += len(chunk)
        self._jobs.put(functools.partial(self._store_counted, placement, offset, chunk))
        if self._failure or self._queued_bytes - self._handled_bytes > MAX_QUEUED_BYTES:
            await self.drain()

    async def prefill(self, held: Mapping[Placement, dict[int, bytes]]) -> None:
        """Write what is in memory, before an earlier pull's bytes are restored and could take its
        place: these are the bytes that the plan was read from, or that a digest has vouched for."""
        for placement, chunks in held.items():
            for offset, chunk in chunks.items():
                self._jobs.put(functools.partial(self._store, placement, offset, chunk))
        await self.drain()

    async def pour(self, stream: Stream, placement: Placement) -> None:
        while chunk := await stream.read():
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

    def _run(self) -> None:
        for job in iter(self._jobs.get, None):
            self._guarded(job)
            if self._jobs.empty() or self._unjournaled_bytes >= _MAX_UNJOURNALED_BYTES:
                self._guarded(self._write_journal)
        self._guarded(self._write_journal)
        self._guarded(self._reader.close)
        self._guarded(self._writer.close)

    def _write_journal(self) -> None:
        """Only now do bytes count as progress, so a kill loses none that has been shown."""
        self._journal.write()
        self._meter.written_bytes += self._unjournaled_bytes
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
        view, end, written = memoryview(chunk), offset + len(chunk), 0
        for extent in placement.overlapping(offset, end):
            for start, stop in extent.gaps(offset, end):
                part = view[start - offset : stop - offset]
                crc = crc32(part)
                self._writer.write(extent.path, extent.offset + start - extent.start, part)
                extent.land(start, stop, crc)
                self._journal.note(placement.file, start, stop, crc)
                written += stop - start
        return written
