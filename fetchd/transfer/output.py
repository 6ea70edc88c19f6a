"""One output file, laid out first and then filled: the cache's, or an export."""

import contextlib
import os
import threading
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from fetchd.formats.layouts import lay_out
from fetchd.model.plan import Plan
from fetchd.model.source import DiskSpan
from fetchd.model.tasks import in_thread, task_group
from fetchd.transfer.slots import Copier, Slot, on_threads
from fetchd.transfer.writing import SpanWriter, reserve

_FLUSH_PAUSE_SECONDS = 0.05


@contextlib.asynccontextmanager
async def flushing(path: Path) -> AsyncIterator[None]:
    """Send the file to the disk as it fills, so that its last fsync has little left to do."""
    done = threading.Event()

    def keep_flushing() -> None:
        flush = getattr(os, "fdatasync", os.fsync)  # macOS has only the second.
        with path.open("rb") as file:
            while not done.wait(_FLUSH_PAUSE_SECONDS):
                flush(file.fileno())

    async with task_group() as group:
        group.create_task(in_thread(keep_flushing, done.set))
        yield
        done.set()


class Output:
    def __init__(self, path: Path, file_format: str, plan: Plan) -> None:
        """Refuses what the format cannot hold. Nothing is written until `open`."""
        self._layout = lay_out(file_format, [each.info for each in plan.tensors], plan.annotations)
        self._path = path
        self.size = self._layout.size
        places = zip(plan.tensors, self._layout.offsets, strict=True)
        self.slots = [Slot(tensor, path, offset) for tensor, offset in places]

    def open(self) -> list[Slot]:
        with self._path.open("ab") as file:
            file.truncate(self.size)
            reserve(file.fileno(), self.size)
        return self.slots

    def flushing(self) -> contextlib.AbstractAsyncContextManager[None]:
        return flushing(self._path)

    async def fill_locally(self, slots: Sequence[Slot]) -> None:
        """For a plan whose bytes are all on this machine."""

        def fill(copier: Copier, slot: Slot) -> None:
            copier.fill([each for each in slot.tensor.pieces if isinstance(each, DiskSpan)], slot)

        async with self.flushing():
            await on_threads(slots, fill)

    def write_frame(self) -> int:
        """Write all that lies between the filled slots, and give its CRC."""
        frame_crc = 0
        with SpanWriter() as writer:
            for offset, literal in self._layout.literals([slot.crc or 0 for slot in self.slots]):
                writer.write(self._path, offset, literal)
                frame_crc = crc32(literal, frame_crc)
        return frame_crc
