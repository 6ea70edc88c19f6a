"""One output file, laid out first and then filled: the cache's, or an export."""

import contextlib
import itertools
import os
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from fetchd.errors import IntegrityError
from fetchd.formats.registry import lay_out
from fetchd.model.plan import Plan, PlannedTensor
from fetchd.runtime.spans import CutShortError, DiskSpan, SpanReader, SpanWriter, reserve
from fetchd.runtime.threads import in_thread, run_all, task_group, usable_cores

_MAX_THREADS = 8
_BYTES_WORTH_A_THREAD = 1 << 20
_FLUSH_PAUSE_SECONDS = 0.05


@dataclass(slots=True, eq=False)
class Slot:
    """Where one tensor, or one side file, is to be."""

    tensor: PlannedTensor
    path: Path
    offset: int
    crc: int | None = None  # Set once it is filled.

    def filled(self, crc: int) -> None:
        name = self.tensor.info.name
        if self.tensor.crc not in (None, crc):
            raise IntegrityError(
                f"{name!r} is damaged: its CRC-32 is not the one that is stated. Get a good copy, "
                "or for a cached one run `fetchd verify --repair`.",
                variable=self.tensor.variable,
            )
        self.crc = crc


class Output:
    """A file of tensors in one format: a slot for each, and the frame around the slots."""

    def __init__(self, path: Path, file_format: str, plan: Plan) -> None:
        """Refuses what the format cannot hold. Nothing is written until `open`."""
        self._layout = lay_out(file_format, [each.info for each in plan.tensors], plan.annotations)
        self.path = path
        self.size = self._layout.size
        places = zip(plan.tensors, self._layout.offsets, strict=True)
        self.slots = [Slot(tensor, path, offset) for tensor, offset in places]

    def open(self) -> list[Slot]:
        with self.path.open("ab") as file:
            file.truncate(self.size)
            reserve(file.fileno(), self.size)
        return self.slots

    def write_frame(self) -> int:
        """Write all that lies between the filled slots, and give its CRC."""
        frame_crc = 0
        with SpanWriter() as writer:
            for offset, literal in self._layout.literals([slot.crc or 0 for slot in self.slots]):
                writer.write(self.path, offset, literal)
                frame_crc = crc32(literal, frame_crc)
        return frame_crc


class Copier:
    """Copies bytes from local files into slots. Each thread has its own."""

    def __init__(self, reader: SpanReader, writer: SpanWriter, stopped: threading.Event) -> None:
        self.stopped = stopped
        self._reader = reader
        self._writer = writer

    def copy(self, spans: Sequence[DiskSpan], slot: Slot) -> int:
        """Write final bytes to a slot, and give their CRC."""
        return self._write((chunk for span in spans for chunk in self._reader.chunks(span)), slot)

    def confirm(self, slot: Slot) -> None:
        """Take the CRC of a slot that holds its source's bytes already."""
        tensor, crc = slot.tensor, 0
        size = sum(piece.stop - piece.start for piece in tensor.pieces)
        span = DiskSpan(slot.path, slot.offset, slot.offset + size)
        decoded = tensor.codec and tensor.codec.decode([span], tensor.info)
        for chunk in decoded or self._reader.chunks(span):
            if self.stopped.is_set():
                return
            crc = crc32(chunk, crc)
        slot.filled(crc)

    def fill(self, spans: Sequence[DiskSpan], slot: Slot) -> None:
        """Fill a slot from its tensor's source bytes."""
        tensor = slot.tensor
        try:
            decoded = tensor.codec and tensor.codec.decode(spans, tensor.info)
            crc = self._write(decoded, slot) if decoded else self.copy(spans, slot)
        except CutShortError as error:
            raise IntegrityError(str(error), variable=tensor.variable) from None
        slot.filled(crc)

    def _write(self, chunks: Iterable[bytes | memoryview], slot: Slot) -> int:
        crc, position, end = 0, slot.offset, slot.offset + slot.tensor.info.nbytes
        for chunk in chunks:
            view = memoryview(chunk).cast("B") if len(chunk) else b""
            if self.stopped.is_set() or position + len(view) > end:
                position = -1
                break
            crc = crc32(view, crc)
            self._writer.write(slot.path, position, view)
            position += len(view)
        if position != end:
            name = slot.tensor.info.name
            raise IntegrityError(f"{name!r} does not have the size that is stated.", variable=name)
        return crc


async def fill_locally(slots: Sequence[Slot]) -> None:
    """For a plan whose bytes are all on this machine."""

    def fill(copier: Copier, slot: Slot) -> None:
        copier.fill([each for each in slot.tensor.pieces if isinstance(each, DiskSpan)], slot)

    await on_threads(slots, fill)


async def on_threads(slots: Sequence[Slot], fill: Callable[[Copier, Slot], None]) -> None:
    """Call `fill` for each slot, in order, on a few threads."""
    waiting, stopped = iter(slots), threading.Event()

    def work() -> None:
        with SpanReader() as reader, SpanWriter() as writer:
            copier = Copier(reader, writer, stopped)
            for slot in waiting:
                if stopped.is_set():
                    return
                fill(copier, slot)

    large = sum(slot.tensor.info.nbytes >= _BYTES_WORTH_A_THREAD for slot in slots)
    count = min(_MAX_THREADS, usable_cores(), max(1, large), len(slots))
    await run_all(in_thread(work, stopped.set) for _ in range(count))


@contextlib.asynccontextmanager
async def flushing(*paths: Path) -> AsyncIterator[None]:
    """Send files to the disk as they fill, so that their last fsync has little left to do."""
    done = threading.Event()

    def keep_flushing() -> None:
        flush = getattr(os, "fdatasync", os.fsync)  # macOS has only the second.
        while not done.wait(_FLUSH_PAUSE_SECONDS):
            for path in itertools.takewhile(lambda _: not done.is_set(), paths):
                with path.open("rb") as file:
                    flush(file.fileno())

    async with task_group() as group:
        group.create_task(in_thread(keep_flushing, done.set))
        yield
        done.set()
