"""One count of bytes for a whole pull, reported a few times a second."""

import asyncio

from fetchd.events import Progress
from fetchd.origins.retrying import Contact
from fetchd.transfer.placement import Placement

_TICK_SECONDS = 0.1


class Meter:
    def __init__(self, contact: Contact) -> None:
        self.written_bytes = 0  # Counted by the sink's thread.
        self._contact = contact
        self._planned_bytes = 0
        self._kept_bytes = 0
        self._unsized_files = 0
        self._reported: Progress | None = None

    def expect(self, placements: list[Placement]) -> None:
        planned = sum(placement.planned_bytes for placement in placements)
        missing = sum(stop - start for each in placements for start, stop in each.missing())
        self._planned_bytes += planned
        self._kept_bytes += planned - missing

    def begin_unsized(self, kept_bytes: int) -> None:
        self._kept_bytes += kept_bytes
        self._unsized_files += 1

    def end_unsized(self, size: int) -> None:
        self._unsized_files -= 1
        self._planned_bytes += size

    def report(self) -> None:
        total = None if self._unsized_files else self._planned_bytes
        progress = Progress(self._contact.url, self._kept_bytes + self.written_bytes, total)
        if progress != self._reported and total != 0:
            self._reported = progress
            self._contact.emit(progress)

    async def keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self.report()
