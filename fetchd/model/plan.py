"""The values of a pull: a source's bytes, the plan read from them, and an output's layout."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import msgspec

from fetchd.model.graph import Graph
from fetchd.model.tensors import TensorInfo
from fetchd.runtime.spans import DiskSpan

Wanted = Callable[[str], bool]  # Is the tensor of this name selected?


class ByteSource(Protocol):
    """A file at an origin, or one unpacked from it. An absent one raises NotFoundError."""

    @property
    def url(self) -> str:
        """Where it is, redacted: for messages only."""

    @property
    def name(self) -> str:
        """The last part of its path, unescaped. Never use it as a local path."""

    @property
    def is_wanted_whole(self) -> bool:
        """All of its weights will be fetched, so `spool()` fetches nothing in vain."""

    async def size(self) -> int:
        """Costs a request, the first time that anything is asked of this file."""

    async def read(self, start: int, stop: int) -> bytes:
        """Short only at the end of the file. The first 64 KiB come with the first request;
        any other span may cost one of its own, so gather reads and merge near ones."""

    async def spool(self) -> DiskSpan:
        """Bring the whole file to disk, for formats that must be scanned."""

    def sibling(self, path: str, *, size: int | None = None, literal: bool = False) -> "ByteSource":
        """The file that this one names by `path`, at no cost. Where a manifest implies the size,
        state it: `size()` is then free, and the transfer holds the origin to it. A `literal` path
        is a file's name, in which "?" and "%" mean nothing."""

    def scratch_path(self) -> Path:
        """Blocks. A new path to unpack into, which is removed when the pull ends."""


@runtime_checkable
class Resumable(Protocol):
    """A ByteSource that an interrupted pull may have left bytes of."""

    async def was_spooled(self) -> bool | None:
        """Were they on their way to a whole copy, and not to slots? None if it left none."""


# Not gc=False: a source can refer to its own pieces, and only the collector frees such a cycle.
class Piece(msgspec.Struct, frozen=True):
    """A span of a file that is yet to be fetched."""

    source: ByteSource
    start: int
    stop: int


class Codec(Protocol):
    """Turns source bytes into final ones. Equal `repr`s must mean equal decoding."""

    def decode(self, spans: Sequence[DiskSpan], tensor: TensorInfo) -> Iterator[bytes | memoryview]:
        """Yield exactly `tensor.nbytes` bytes in bounded chunks. Runs on a thread."""


class PlannedTensor(msgspec.Struct, frozen=True):
    """A tensor, where its bytes lie in the source, and how they are decoded."""

    info: TensorInfo
    pieces: tuple[Piece | DiskSpan, ...]  # In order. A DiskSpan is already spooled or unpacked.
    codec: Codec | None = None  # None: the pieces are the final bytes.
    crc: int | None = None  # CRC-32 of the final bytes, where the source states it.
    is_file_run: bool = False  # No tensor, but bytes of a kept file, under that file's name.

    @property
    def variable(self) -> str | None:
        """What an error calls it."""
        return None if self.is_file_run else self.info.name


class Annotations(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a checkpoint holds beside tensors. All of it can be written as JSON."""

    metadata: dict[str, Any] = {}
    graph: Graph | None = None
    tfjs_model: dict[str, Any] | None = None  # model.json without its weightsManifest.
    # What torch's modules stated of themselves in a state_dict, by path. Their load hooks ask.
    module_versions: dict[str, dict[str, Any]] = {}


class Plan(msgspec.Struct, frozen=True):
    """What a reader makes of a checkpoint: all that is needed to fetch and store its tensors."""

    format: str
    main_file: ByteSource | None  # Side files lie beside it. None for a local plan.
    tensors: list[PlannedTensor]  # The wanted ones, in the checkpoint's order.
    skipped: list[str] = []  # The names of all the others.
    annotations: Annotations = Annotations()
    notices: list[str] = []  # For the user, such as what the file holds and the plan leaves out.
    stop: int | None = None  # Where it ends in its file, if another checkpoint may follow there.


class Layout(Protocol):
    """Slots for the tensors, and literal bytes for all the rest of the file."""

    @property
    def size(self) -> int: ...

    @property
    def offsets(self) -> Sequence[int]:
        """Where each tensor's slot starts, in the order that the tensors were given."""

    def literals(self, crcs: Sequence[int]) -> Iterator[tuple[int, bytes]]:
        """Every byte outside the slots as (offset, bytes), ascending, given the tensors' CRCs."""


class FixedLayout(msgspec.Struct, frozen=True):
    """The Layout of a file without checksums, whose literal bytes are known from the start."""

    size: int
    offsets: Sequence[int]
    fixed: list[tuple[int, bytes]]

    def literals(self, crcs: Sequence[int]) -> Iterator[tuple[int, bytes]]:
        return iter(self.fixed)
