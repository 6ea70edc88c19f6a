"""Everything about a checkpoint but its weights, and where to get those."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import msgspec

from fetchd.model.graph import Graph
from fetchd.model.source import ByteSource, DiskSpan
from fetchd.model.tensors import TensorInfo

Wanted = Callable[[str], bool]  # Is the tensor of this name selected?


class Piece(msgspec.Struct, frozen=True):  # Its source leads back to it, so it needs the collector.
    """A span of a file that is yet to be fetched."""

    source: ByteSource
    start: int
    stop: int


class Codec(Protocol):
    """Turns source bytes into final ones. Equal `repr`s must mean equal decoding."""

    def decode(self, spans: Sequence[DiskSpan], tensor: TensorInfo) -> Iterator[bytes | memoryview]:
        """Yield exactly `tensor.nbytes` bytes in bounded chunks. Runs on a thread."""


class PlannedTensor(msgspec.Struct, frozen=True):
    info: TensorInfo
    pieces: tuple[Piece | DiskSpan, ...]  # In order. A DiskSpan is already spooled or unpacked.
    codec: Codec | None = None  # None: the pieces are the final bytes.
    crc: int | None = None  # CRC-32 of the final bytes, where the source states it.


class Annotations(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a checkpoint holds beside tensors. All of it can be written as JSON."""

    metadata: dict[str, Any] = {}
    graph: Graph | None = None
    tfjs_model: dict[str, Any] | None = None  # model.json without its weightsManifest.


class Plan(msgspec.Struct, frozen=True):
    format: str
    entry: ByteSource | None  # The file that side files lie beside; None for a local plan.
    tensors: list[PlannedTensor]  # The wanted ones, in the checkpoint's order.
    skipped: list[str] = []  # The names of all the others.
    annotations: Annotations = Annotations()
