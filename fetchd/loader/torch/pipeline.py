"""Carries chunks from a file to a device: reader threads, a ring of host buffers, side streams.

Tensors are touched on the caller's thread alone, where its device, stream and grad mode hold. A
host buffer is read into again only after its transfer is known to have ended, and nothing is in
flight when `copy_to_device` returns or raises.

The ring is pinned for the life of the process, and loads take turns at it. It has up to 136 MiB, or
544 MiB for checkpoints of very many tensors. A load borrows 25 to 97 MiB on the device.
"""

import contextlib
import itertools
import mmap
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from fetchd.loader.chunks import Chunk
from fetchd.loader.reader import READERS, WeightsFile

FOR_EVERY_DEVICE = 1  # cudaHostRegisterPortable

Deliver = Callable[[Chunk, torch.Tensor], None]  # The bytes are valid only on the current stream.

CPU = torch.device("cpu")
LANES = 3  # Transfers in flight.
CPU_READERS = 4  # With the CPU as target, their buffers are all the memory that a load adds.
_pinned_ring_lock = threading.Lock()


class HostBuffer:
    """Host memory that one chunk at a time is read into.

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
    """`depth` buffers to read into, and `held` more whose chunks are still on their way."""

    def __init__(self, depth: int, held: int) -> None:
        self._depth, self._count = depth, depth + held
        self.buffers: dict[int, HostBuffer] = {}

    def read_ahead(
        self, file: WeightsFile, wanted: Iterable[Chunk], room: int, device: torch.device
    ) -> Generator[tuple[Chunk, HostBuffer], None, None]:
        """Yield each chunk, in order. Its buffer is reused once `held` more are dealt with."""
        reading: deque[Future[tuple[Chunk, HostBuffer]]] = deque()

        def read(chunk: Chunk, buffer: HostBuffer) -> tuple[Chunk, HostBuffer]:
            file.read_chunk(chunk, buffer.memory)
            if device.type == "cuda":
                buffer.pin(device)
            return chunk, buffer

        with ThreadPoolExecutor(self._depth, "fetchd-read") as readers:
            for place, chunk in zip(itertools.cycle(range(self._count)), wanted):
                if place not in self.buffers or len(self.buffers[place].memory) < room:
                    self.buffers[place] = HostBuffer(room)
                reading.append(readers.submit(read, chunk, self.buffers[place]))
                if len(reading) == self._depth:
                    yield reading.popleft().result()
            while reading:
                yield reading.popleft().result()


_pinned_ring = Ring(READERS, held=LANES)


@torch.inference_mode(False)  # Or it could be written only in that mode.
def byte_buffer(size: int, device: torch.device) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


class _Lane:
    """A side stream, and the buffer on the device that it fills."""

    def __init__(self, room: int, device: torch.device) -> None:
        self._main = torch.cuda.current_stream(device)
        self._side = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._staged = byte_buffer(room, device)
        self._side.wait_stream(self._main)  # Queued work may still use the buffer's memory.
        self._arrived = torch.cuda.Event()  # type: ignore[no-untyped-call]
        self._delivered = torch.cuda.Event()  # type: ignore[no-untyped-call]

    def carry(self, chunk: Chunk, buffer: HostBuffer, deliver: Deliver) -> None:
        torch.cuda.set_stream(self._side)  # The context manager costs several times as much.
        try:
            self._staged[: chunk.nbytes].copy_(buffer.tensor[: chunk.nbytes], non_blocking=True)
        finally:
            torch.cuda.set_stream(self._main)
        self._arrived.record(self._side)
        self._arrived.wait(self._main)
        try:
            deliver(chunk, self._staged)
        finally:
            self._delivered.record(self._main)

    def wait(self) -> None:
        self._delivered.synchronize()


def copy_to_device(
    file: WeightsFile, wanted: Iterable[Chunk], room: int, device: torch.device, deliver: Deliver
) -> None:
    """Hand each chunk to `deliver` in order: in `room` bytes on `device` if CUDA, else the CPU."""
    if device.type != "cuda":
        ready = Ring(CPU_READERS, held=0).read_ahead(file, wanted, room, device)
        with contextlib.closing(ready):
            for chunk, buffer in ready:
                deliver(chunk, buffer.tensor)
        return
    with torch.cuda.device(device), _pinned_ring_lock, contextlib.ExitStack() as stack:
        ready = _pinned_ring.read_ahead(file, wanted, room, device)
        stack.callback(ready.close)
        stack.callback(torch.cuda.current_stream().synchronize)
        lanes = itertools.cycle(_Lane(room, device) for _ in range(LANES))
        for (chunk, buffer), lane in zip(ready, lanes, strict=False):
            lane.wait()  # For the chunk LANES back, whose buffer is the next to be read into.
            lane.carry(chunk, buffer, deliver)
