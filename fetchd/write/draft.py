"""An entry's files while they are being filled, and the record of what went into them.

Every byte that comes from a source has a slot. In an npz or ANN1 file those are the tensors. A file
that is kept as it was published is tiled: by its tensors where they lie in their final form, and
by plain runs of bytes for the rest. A tie or a view is *borrowed*: others hold its bytes.
"""

import contextlib
import hashlib
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from zlib_ng.zlib_ng import crc32_combine

from fetchd.cache.publish import publish
from fetchd.cache.staging import Staging
from fetchd.cache.store import Cache
from fetchd.model.entry import Entry, Record, StoredFile, encoded
from fetchd.model.plan import Piece, Plan, PlannedTensor
from fetchd.model.request import Form
from fetchd.model.table import encode_table
from fetchd.model.tensors import DTYPES, StoredTensor, TensorInfo
from fetchd.model.views import View
from fetchd.runtime import intervals
from fetchd.runtime.disk import is_text
from fetchd.runtime.spans import DiskSpan, reserve
from fetchd.write.output import Copier, Output, Slot, flushing, on_threads

_MAPPABLE_FORMATS = ("safetensors", "gguf", "pytorch-zip", "torchscript")
_MAX_VIEW_BYTES = 128 << 20
_WORTH_FLUSHING_BYTES = 8 << 20


@dataclass(frozen=True, slots=True)
class KeptFile:
    """A source's file that an entry is to hold as it is."""

    name: str
    whole: Piece | DiskSpan
    reference: str
    is_side: bool = True

    def as_tensor(self, start: int = 0, stop: int | None = None) -> PlannedTensor:
        """A run of its bytes, so that it takes the same path as any tensor."""
        part = replace(self.whole, start=start, stop=self.whole.stop if stop is None else stop)
        size = part.stop - start
        return PlannedTensor(
            TensorInfo(self.name, "uint8", (size,), size), (part,), is_file_run=True
        )


def is_mappable(plan: Plan, kept: Sequence[KeptFile]) -> bool:
    """Can every tensor be used where it lies in one of these files?"""
    return _is_worth_mapping(plan) and _lies_in(plan, kept)


def _is_worth_mapping(plan: Plan) -> bool:
    """Every load copies the views. Past a point it is better that an npz has them in order."""
    copied = sum(tensor.info.nbytes for tensor in plan.tensors if tensor.codec)
    return plan.format in _MAPPABLE_FORMATS and copied <= _MAX_VIEW_BYTES


def _lies_in(plan: Plan, kept: Sequence[KeptFile]) -> bool:
    """Is each tensor a run of one of these files in its final form, or a view of one?"""
    homes = {_home(file.whole) for file in kept}
    return all(
        len(tensor.pieces) == 1
        and _home(tensor.pieces[0]) in homes
        and (not tensor.codec or _strides(tensor) is not None)
        for tensor in plan.tensors
    )


def _strides(tensor: PlannedTensor) -> tuple[int, ...] | None:
    """If it is a view that a row can describe."""
    view, info = tensor.codec, tensor.info
    if isinstance(view, View) and info.dtype in DTYPES and DTYPES[info.dtype].bits >= 8:
        return view.strides
    return None


def _borrowed(slots: Sequence[Slot]) -> dict[Slot, Slot | None]:
    """Those of one file's tensors that cannot tile it, each with the tile that equals it if any."""
    borrowed: dict[Slot, Slot | None] = {}
    tile, reach = None, 0
    for slot in sorted(slots, key=lambda slot: (slot.offset, -slot.tensor.info.nbytes)):
        size = slot.tensor.info.nbytes
        if slot.tensor.codec:
            borrowed[slot] = None
        elif size and slot.offset >= reach:
            tile, reach = slot, slot.offset + size
        elif size and tile:
            borrowed[slot] = (
                tile if (tile.offset, reach) == (slot.offset, slot.offset + size) else None
            )
    return borrowed


class Draft:
    """An entry that is not published yet. Its methods touch the disk, so call them on a thread."""

    def __init__(self, staging: Staging, form: Form, plan: Plan, kept: Sequence[KeptFile]) -> None:
        self.kept = {file.name: file for file in kept}
        self._staging = staging
        self._plan = plan
        self._output = None if form == "original" else Output(staging.data, form, plan)
        is_tiled = not self._output and _lies_in(plan, kept)
        self._is_mappable = bool(self._output) or (is_tiled and _is_worth_mapping(plan))
        self._paths = {name: staging.side_path(name) for name in self.kept}
        self._linked: set[str] = set()
        self._twin: tuple[Entry, Path] | None = None
        homes = {_home(file.whole): self._paths[file.name] for file in kept}
        self.tensor_slots = self._output.slots if self._output else []
        if is_tiled:
            starts = ((tensor, tensor.pieces[0]) for tensor in plan.tensors)
            self.tensor_slots = [Slot(each, homes[_home(at)], at.start) for each, at in starts]
        inside: dict[Path, list[Slot]] = defaultdict(list)
        for slot in () if self._output else self.tensor_slots:
            inside[slot.path].append(slot)
        self.borrowed = {s: twin for each in inside.values() for s, twin in _borrowed(each).items()}
        own = {n: [s for s in inside[p] if s not in self.borrowed] for n, p in self._paths.items()}
        rest = {name: self._rest(name, own[name]) for name in self.kept}
        self._inside = {name: inside[path] for name, path in self._paths.items()}
        self._tiles = {name: own[name] + rest[name] for name in self.kept}
        self.slots = self.tensor_slots + [slot for each in rest.values() for slot in each]

    @property
    def size(self) -> int:
        """The bytes that it adds to the disk."""
        own = sum(self._size(name) for name in self.kept.keys() - self._linked)
        return own + (self._output.size if self._output and not self._twin else 0)

    @property
    def whole_files(self) -> set[Slot]:
        """The slots that are a kept file each. Theirs are the fingerprints that `contents` uses."""
        return {tiles[0] for tiles in self._tiles.values() if len(tiles) == 1}

    @property
    def own_slots(self) -> list[Slot]:
        """Those that bytes are written to."""
        return [slot for slot in self.slots if slot not in self.borrowed]

    def link(self, name: str, existing: Path) -> None:
        """Share a file's bytes, where the disk allows it. People edit text in place, so that is
        copied. The link is scratch: a pull that resumes must never write through it."""
        if is_text(name) or not (path := self._link_to(existing)):
            return
        self._paths[name] = path
        self._linked.add(name)
        for slot in self._tiles[name] + self._inside[name]:
            slot.path = path

    def link_output(self, twin: Entry) -> bool:
        """Share the file of a sound entry that has the very same tensors and layout."""
        if not (path := self._link_to(twin.path)):
            return False
        self._twin = twin, path
        for slot, stored in zip(self.tensor_slots, twin.table, strict=True):
            slot.path, slot.crc = path, stored.crc
        return True

    def open(self) -> None:
        for name in self.kept.keys() - self._linked:
            with self._paths[name].open("ab") as file:
                file.truncate(self._size(name))
                reserve(file.fileno(), self._size(name))
        if self._output and not self._twin:
            self._output.open()

    async def read_linked(self) -> None:
        """Linked files are filled already. Their slots lack only their CRCs."""
        await on_threads([s for name in self._linked for s in self._tiles[name]], Copier.confirm)

    async def read_borrowed(self) -> None:
        """Once all other slots are filled, these lack only their CRCs too."""
        if not self._is_mappable:
            return
        await on_threads([s for s, twin in self.borrowed.items() if not twin], Copier.confirm)
        for slot, twin in self.borrowed.items():
            slot.crc = twin.crc if twin else slot.crc

    @contextlib.asynccontextmanager
    async def flushing(self) -> AsyncIterator[None]:
        own = self.kept.keys() - self._linked
        paths = [self._paths[name] for name in own if self._size(name) >= _WORTH_FLUSHING_BYTES]
        if self._output and not self._twin:
            paths.append(self._staging.data)
        async with flushing(*paths):
            yield

    def sha256(self, name: str) -> str:
        with self._paths[name].open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def contents(
        self, fingerprints: Mapping[Slot, int], sha256s: Mapping[str, str | None]
    ) -> dict[str, Any]:
        """Finish the files, and give the fields of the record that describe what is in them. A
        file whose digest is not given is read for it."""
        plan, output = self._plan, self._output
        numbers = {} if output else {path: n for n, path in enumerate(self._paths.values())}
        frame_crc = (
            self._twin[0].record.frame_crc if self._twin else output and output.write_frame()
        )
        rows = self.tensor_slots if self._is_mappable else []
        return {
            "size": output.size if output else 0,
            "frame_crc": frame_crc or 0,
            "tensor_count": len(plan.tensors),
            "is_mappable": self._is_mappable,
            "stored": encode_table(
                (_row(slot, numbers.get(slot.path, 0), is_copy=bool(output)) for slot in rows),
                (position for position, slot in enumerate(rows) if slot in self.borrowed),
            ),
            "skipped": encoded(plan.skipped),
            "annotations": encoded(plan.annotations),
            "files": {
                name: self._stored_file(name, fingerprints, sha256s.get(name)) for name in self.kept
            },
        }

    def publish(self, cache: Cache, record: Record, *, current: bool = True) -> Entry:
        own = [self._twin[1] if self._twin else self._staging.data] if self._output else []
        return publish(cache, self._staging, record, [*own, *self._paths.values()], current=current)

    def _size(self, name: str) -> int:
        return self.kept[name].whole.stop

    def _rest(self, name: str, tensors: list[Slot]) -> list[Slot]:
        """Slots for the bytes that are no tensor. An empty file gets one too, to be asked for."""
        file, size = self.kept[name], self._size(name)
        ordered = sorted(tensors, key=lambda slot: slot.offset)
        taken = ((slot.offset, slot.offset + slot.tensor.info.nbytes) for slot in ordered)
        runs = intervals.gaps(taken, 0, size) if size else [(0, 0)]
        return [Slot(file.as_tensor(*run), self._paths[name], run[0]) for run in runs]

    def _link_to(self, existing: Path) -> Path | None:
        with contextlib.suppress(OSError):  # Another volume, or another user's file.
            os.link(existing, path := self._staging.scratch_path())
            return path
        return None

    def _stored_file(
        self, name: str, fingerprints: Mapping[Slot, int], sha256: str | None
    ) -> StoredFile:
        file, tiles, crc = self.kept[name], self._tiles[name], 0
        for slot in sorted(tiles, key=lambda slot: slot.offset):
            crc = crc32_combine(crc, slot.crc or 0, slot.tensor.info.nbytes)
        return StoredFile(
            size=self._size(name),
            crc=crc,
            fingerprint=fingerprints.get(tiles[0], 0) if len(tiles) == 1 else 0,
            sha256=sha256 or self.sha256(name),
            reference=file.reference,
            is_side=file.is_side,
        )


def _home(piece: Piece | DiskSpan) -> object:
    return piece.path if isinstance(piece, DiskSpan) else piece.source


def _row(slot: Slot, file: int, *, is_copy: bool) -> StoredTensor:
    info, strides = slot.tensor.info, None if is_copy else _strides(slot.tensor)
    assert slot.crc is not None
    return StoredTensor(
        info.name, info.dtype, info.shape, info.nbytes, slot.offset, slot.crc, file, strides
    )
