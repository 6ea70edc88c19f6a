"""Carries chunks from a file to a device: reader threads, a ring of host buffers, side streams.

Readers only read. Every torch call is made on the caller's thread, where its device, stream and
grad mode hold and nothing competes for the interpreter. A host buffer is read into again only
after its transfer is known to have ended, and nothing is in flight when `convey` returns or raises.
"""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from fetchd.loader import chunks
from fetchd.loader.chunks import Chunk
from fetchd.loader.files import READERS, WeightsFile

Deliver = Callable[[Chunk, torch.Tensor], None]  # The bytes are valid only on the current stream.

CPU = torch.device("cpu")
LANES = 4  # Transfers in flight.
CPU_READERS = 4  # With the CPU as target, the ring is all the memory that a load adds.


class _Slot:
    """One buffer of the ring."""

    def __init__(self, *, pinned: bool) -> None:
        self.tensor = _pinned_bytes() if pinned else chunk_buffer(CPU)
        self.memory = self.tensor.numpy().data


_pinned_ring: list[_Slot] = []  # Pinning is slow, so these last as long as the process.
_pinned_ring_lock = threading.Lock()


@torch.inference_mode(False)  # Or it could be written only in that mode.
def chunk_buffer(device: torch.device, count: int = 1) -> torch.Tensor:
    return torch.empty(count * chunks.CHUNK_BYTES, dtype=torch.uint8, device=device)


def _pinned_bytes() -> torch.Tensor:
    try:
        return torch.empty(chunks.CHUNK_BYTES, dtype=torch.uint8, device=CPU, pin_memory=True)
    except RuntimeError:  # The host allows no more. Transfers from plain memory are only slower.
        return chunk_buffer(CPU)


class _Lane:
    """A side stream, and the buffer on the device that it fills."""

    def __init__(self, device: torch.device) -> None:
        self._main = torch.cuda.current_stream(device)
        self._side = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._staged = chunk_buffer(device)
        self._side.wait_stream(self._main)  # Queued work may still use the buffer's memory.
        self._arrived = torch.cuda.Event()  # type: ignore[no-untyped-call]
        self._delivered = torch.cuda.Event()  # type: ignore[no-untyped-call]

    def carry(self, chunk: Chunk, slot: _Slot, deliver: Deliver) -> None:
        torch.cuda.set_stream(self._side)  # The context manager costs several times as much.
        try:
            self._staged[: chunk.nbytes].copy_(slot.tensor[: chunk.nbytes], non_blocking=True)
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


def convey(
    file: WeightsFile, wanted: Iterable[Chunk], device: torch.device, deliver: Deliver
) -> None:
    """Hand each chunk's bytes to `deliver`, in order: on `device` if it is CUDA, else the CPU."""
    if device.type != "cuda":
        with contextlib.closing(_read_ahead(file, wanted, [], CPU_READERS, held=0)) as ready:
            for chunk, slot in ready:
                deliver(chunk, slot.tensor)
        return
    with torch.cuda.device(device), _pinned_ring_lock, contextlib.ExitStack() as stack:
        ready = _read_ahead(file, wanted, _pinned_ring, READERS, held=LANES)
        stack.callback(ready.close)
        stack.callback(torch.cuda.current_stream().synchronize)
        lanes = itertools.cycle(_Lane(device) for _ in range(LANES))
        for lane, (chunk, slot) in zip(lanes, ready, strict=False):
            lane.wait()  # For the chunk LANES back, whose slot is the next to be read into.
            lane.carry(chunk, slot, deliver)


def _read_ahead(
    file: WeightsFile, wanted: Iterable[Chunk], ring: list[_Slot], depth: int, *, held: int
) -> Generator[tuple[Chunk, _Slot], None, None]:
    """Yield chunks as they are read. The slots of the last `held` before it are left alone."""
    reading: deque[tuple[Chunk, _Slot, Future[None]]] = deque()

    def oldest() -> tuple[Chunk, _Slot]:
        chunk, slot, read = reading.popleft()
        read.result()
        return chunk, slot

    with ThreadPoolExecutor(depth, "fetchd-read") as readers:
        for place, chunk in zip(itertools.cycle(range(depth + held)), wanted):
            if place == len(ring):
                ring.append(_Slot(pinned=ring is _pinned_ring))
            slot = ring[place]
            reading.append((chunk, slot, readers.submit(file.read_chunk, chunk, slot.memory)))
            if len(reading) == depth:
                yield oldest()
        while reading:
            yield oldest()
