"""The engine's front: it puts spans of an origin's files in their places, and can resume."""

import asyncio
from collections.abc import Mapping
from pathlib import Path

from fetchd.download.extents import UNBOUNDED, Extent, Placement
from fetchd.download.journal import Journal
from fetchd.download.scheduler import Scheduler
from fetchd.download.stream import RemoteFile, Stream
from fetchd.download.writer import ChunkWriter, ProgressCounter
from fetchd.net.requester import Requester
from fetchd.runtime.spans import DiskSpan, SpanReader
from fetchd.runtime.threads import in_thread

Held = Mapping[int, bytes]  # Bytes of a file that are in memory already, by where they start.


class Downloader:
    """Downloads for one attempt at a pull, with one journal, one writer and one count of bytes."""

    def __init__(
        self, journal: Journal, requester: Requester, connections: int, progress: ProgressCounter
    ) -> None:
        self.journal = journal
        self._report = requester.report
        self._workload = requester.stats.workload
        self._connections = connections
        self._progress = progress
        self._writer = ChunkWriter(journal, self._progress)
        self._reporting = asyncio.create_task(self._progress.keep_reporting())

    async def prepare(self, placements: Mapping[Placement, Held], later_bytes: int = 0) -> None:
        """Land what needs no download: bytes in memory, and then those of an earlier pull.
        `later_bytes` are planned for further calls, and count towards the total already."""
        await self._writer.prefill(placements)
        if self.journal.versions:
            await in_thread(lambda: self._restore(list(placements)))
        self._progress.expect(list(placements), later_bytes)

    async def fetch(self, placements: list[Placement]) -> None:
        """Download all that prepared placements lack, and check the digests of whole files."""
        scheduler = Scheduler(self._writer, self._connections, self._workload)
        await scheduler.run(
            placements, lambda: self._report.status("verifying", "Checking the digest.")
        )
        self._progress.report()

    async def fetch_whole(
        self, file: RemoteFile, path: Path, held: Held, begun: Stream | None
    ) -> DiskSpan:
        """Copy a file to `path`. `begun` is a reply that has the rest of it."""
        placement = _whole(file, path)
        (extent,) = placement.extents
        if file.size is None:
            await self._writer.prefill({placement: held})
            self._progress.begin_unsized(sum(map(len, held.values())))
            extent.stop = await self._pour_to_end(placement, begun)
            self._progress.end_unsized(extent.stop)
        elif begun:
            await self._writer.prefill({placement: held})
            self._progress.expect([placement])
            await self._pour_to_end(placement, begun)
        else:
            await self.prepare({placement: held})
        await self.fetch([placement])
        return DiskSpan(path, 0, extent.stop)

    async def check_in_place(self, file: RemoteFile, path: Path) -> DiskSpan:
        """For a file that is on this machine already."""
        placement, size = _whole(file, path), file.size or 0
        placement.extents[0].land(0, size, 0)
        await self.fetch([placement])
        return DiskSpan(path, 0, size)

    async def forget(self, reference: str) -> None:
        """Strike a file from the journal, so that none of its bytes are resumed."""
        await self.close()
        await in_thread(lambda: self.journal.forget(reference))

    async def close(self) -> None:
        self._reporting.cancel()
        await self._writer.close()

    def _restore(self, placements: list[Placement]) -> None:
        with SpanReader() as reader:
            for placement in placements:
                self.journal.restore(placement, reader)

    async def _pour_to_end(self, placement: Placement, stream: Stream | None) -> int:
        if stream is None:
            async with Stream(placement.file, 0, None) as new:
                return await self._pour_to_end(placement, new)
        await self._writer.pour(stream, placement)
        await self._writer.drain()
        return stream.position


def _whole(file: RemoteFile, path: Path) -> Placement:
    return Placement(file, [Extent(0, UNBOUNDED if file.size is None else file.size, path, 0)])
