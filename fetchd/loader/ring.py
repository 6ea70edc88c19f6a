"""Host buffers, and the threads that read chunks into them ahead of their use."""

import contextlib
import itertools
import mmap
import sys
import weakref
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from fetchd.loader.chunks import Chunk
from fetchd.loader.files import WeightsFile

FOR_EVERY_DEVICE = 1  # cudaHostRegisterPortable


class Slot:
    """One buffer of a ring.

    Asking torch for pinned memory stalls a first load while every page is faulted in, one by one.
    Here the readers do that together, in huge pages, and pinning what is resident is quick.
    """

    def __init__(self, size: int) -> None:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        if sys.platform == "linux":
            memory.madvise(mmap.MADV_DONTFORK)  # A fork could part this process from pinned pages.
            with contextlib.suppress(OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
        self.memory = memoryview(memory)
        self.tensor = torch.frombuffer(memory, dtype=torch.uint8)
        self._needs_pinning = True

    def pin(self, device: torch.device) -> None:
        """If the host refuses, transfers are only slower. CUDA keeps the refusal to this thread."""
        if not self._needs_pinning:
            return
        self._needs_pinning = False
        torch.cuda.set_device(device)  # Or this thread would open a context on the first GPU.
        runtime, address = torch.cuda.cudart(), self.tensor.data_ptr()  # type: ignore[no-untyped-call]
        if not int(runtime.cudaHostRegister(address, len(self.memory), FOR_EVERY_DEVICE)):
            weakref.finalize(self, runtime.cudaHostUnregister, address).atexit = False


class Ring:
    """`depth` slots to read into, and `held` more whose chunks are still on their way."""

    def __init__(self, depth: int, held: int) -> None:
        self._depth, self._count = depth, depth + held
        self.slots: dict[int, Slot] = {}

    def read_ahead(
        self, file: WeightsFile, wanted: Iterable[Chunk], room: int, device: torch.device
    ) -> Generator[tuple[Chunk, Slot], None, None]:
        """Yield each chunk, in order. Its slot is reused once `held` more have been dealt with."""
        reading: deque[Future[tuple[Chunk, Slot]]] = deque()

        def read(chunk: Chunk, slot: Slot) -> tuple[Chunk, Slot]:
            file.read_chunk(chunk, slot.memory)
            if device.type == "cuda":
                slot.pin(device)
            return chunk, slot

        with ThreadPoolExecutor(self._depth, "fetchd-read") as readers:
            for place, chunk in zip(itertools.cycle(range(self._count)), wanted):
                if place not in self.slots or len(self.slots[place].memory) < room:
                    self.slots[place] = Slot(room)
                reading.append(readers.submit(read, chunk, self.slots[place]))
                if len(reading) == self._depth:
                    yield reading.popleft().result()
            while reading:
                yield reading.popleft().result()
