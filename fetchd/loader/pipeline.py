"""Carries chunks from a file to a device: reader threads, a ring of host buffers, side streams.

Tensors are touched on the caller's thread alone, where its device, stream and grad mode hold. A
host buffer is read into again only after its transfer is known to have ended, and nothing is in
flight when `convey` returns or raises.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable

import torch

from fetchd.loader.chunks import Chunk
from fetchd.loader.files import READERS, WeightsFile
from fetchd.loader.ring import Ring, Slot

Deliver = Callable[[Chunk, torch.Tensor], None]  # The bytes are valid only on the current stream.

CPU = torch.device("cpu")
LANES = 3  # Transfers in flight.
CPU_READERS = 4  # With the CPU as target, their buffers are all the memory that a load adds.

_pinned_ring = Ring(READERS, held=LANES)
_pinned_ring_lock = threading.Lock()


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

    def carry(self, chunk: Chunk, slot: Slot, deliver: Deliver) -> None:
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
    file: WeightsFile, wanted: Iterable[Chunk], room: int, device: torch.device, deliver: Deliver
) -> None:
    """Hand each chunk to `deliver` in order: in `room` bytes on `device` if CUDA, else the CPU."""
    if device.type != "cuda":
        ready = Ring(CPU_READERS, held=0).read_ahead(file, wanted, room, device)
        with contextlib.closing(ready):
            for chunk, slot in ready:
                deliver(chunk, slot.tensor)
        return
    with torch.cuda.device(device), _pinned_ring_lock, contextlib.ExitStack() as stack:
        ready = _pinned_ring.read_ahead(file, wanted, room, device)
        stack.callback(ready.close)
        stack.callback(torch.cuda.current_stream().synchronize)
        lanes = itertools.cycle(_Lane(room, device) for _ in range(LANES))
        for (chunk, slot), lane in zip(ready, lanes, strict=False):
            lane.wait()  # For the chunk LANES back, whose slot is the next to be read into.
            lane.carry(chunk, slot, deliver)
