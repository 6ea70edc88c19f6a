"""The places in an output file, and filling them from bytes that are already on this machine."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from fetchd.errors import IntegrityError
from fetchd.model.plan import PlannedTensor
from fetchd.model.source import DiskSpan
from fetchd.model.spans import SpanReader
from fetchd.model.tasks import in_thread, run_all
from fetchd.transfer.writing import SpanWriter

_MAX_THREADS = 8
_BYTES_WORTH_A_THREAD = 1 << 20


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
                variable=name,
            )
        self.crc = crc


class Copier:
    """One thread's means to fill slots."""

    def __init__(self, reader: SpanReader, writer: SpanWriter, stopped: threading.Event) -> None:
        self.stopped = stopped
        self._reader = reader
        self._writer = writer

    def copy(self, spans: Sequence[DiskSpan], slot: Slot) -> int:
        """Write final bytes to a slot, and give their CRC."""
        return self._write((chunk for span in spans for chunk in self._reader.chunks(span)), slot)

    def fill(self, spans: Sequence[DiskSpan], slot: Slot) -> None:
        """Fill a slot from its tensor's source bytes."""
        tensor = slot.tensor
        try:
            decoded = tensor.codec and tensor.codec.decode(spans, tensor.info)
            crc = self._write(decoded, slot) if decoded else self.copy(spans, slot)
        except EOFError as error:
            message = f"{error} was cut short while it was read. Try again."
            raise IntegrityError(message, variable=tensor.info.name) from None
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
    count = min(_MAX_THREADS, os.cpu_count() or 1, max(1, large), len(slots))
    await run_all(in_thread(work, stopped.set) for _ in range(count))
