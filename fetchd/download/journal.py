"""What an unfinished pull has written, so that the next one fetches only the rest.

The journal is never flushed. Each run of bytes carries its CRC and is checked against the disk
before it counts, so whatever a crash lost, or a new layout moved, is simply fetched again.
"""

import contextlib
from pathlib import Path
from typing import NamedTuple

import msgspec

from fetchd.download.extents import Placement
from fetchd.download.stream import RemoteFile
from fetchd.model.version import Version
from fetchd.runtime import intervals
from fetchd.runtime.spans import SpanReader, crc_on_disk


class _Begun(msgspec.Struct, array_like=True, tag="file"):
    """Runs of this file that follow are of this version. None forgets the earlier ones."""

    reference: str
    version: Version | None
    has_ranges: bool = True


class _Run(msgspec.Struct, array_like=True, tag="run", gc=False):
    reference: str
    start: int
    stop: int
    crc: int


_ENCODER = msgspec.json.Encoder()
_DECODER = msgspec.json.Decoder(_Begun | _Run)


class Work(NamedTuple):
    written_bytes: int
    resumable_bytes: int  # Those that will not be fetched again, unless the origin changes.


class Journal:
    """The runs that earlier pulls wrote, read from a file, to which new ones are added."""

    def __init__(self, path: Path) -> None:
        self.versions: dict[str, Version] = {}  # Of the files that earlier pulls left bytes of.
        self._path = path
        self._earlier: dict[str, list[_Run]] = {}
        self._without_ranges: set[str] = set()
        self._pending: list[_Begun | _Run] = []
        with contextlib.suppress(FileNotFoundError), path.open("rb") as lines:
            for line in lines:
                with contextlib.suppress(msgspec.DecodeError, ValueError):  # Torn by a crash.
                    self._replay(_DECODER.decode(line))

    def _replay(self, line: _Begun | _Run) -> None:
        reference = line.reference
        if isinstance(line, _Run):
            self._earlier.get(reference, []).append(line)
            return
        (self._without_ranges.discard if line.has_ranges else self._without_ranges.add)(reference)
        earlier = self.versions.pop(reference, None)
        if not (line.version and earlier and line.version.unchanged_since(earlier)):
            self._earlier[reference] = []
        if line.version:
            self.versions[reference] = line.version.for_resuming()

    def work(self) -> Work:
        """Of the earlier pulls."""
        written = resumable = 0
        for reference, version in self.versions.items():
            runs = intervals.union((run.start, run.stop) for run in self._earlier[reference])
            count = intervals.length(runs)
            written += count
            can_go_on = count == version.size or reference not in self._without_ranges
            if can_go_on and version.size is not None and version.unchanged_since(version):
                resumable += count
        return Work(written, resumable)

    def restore(self, placement: Placement, reader: SpanReader) -> None:
        """Count as landed what an earlier pull wrote of this same version."""
        file = placement.file
        earlier = self.versions.get(file.reference)
        if not (earlier and file.is_same_as(earlier)):
            return
        runs = self._earlier.pop(file.reference, [])
        # A reply with no length may be compressed, and then only its end vouches for its start.
        if earlier.size is None and not any(run.stop == file.size for run in runs):
            return
        for run in runs:
            extent = next(placement.overlapping(run.start, run.stop), None)
            is_gap = extent and extent.gaps(run.start, run.stop) == [(run.start, run.stop)]
            if not (extent and is_gap):
                continue
            if crc_on_disk(reader, [extent.on_disk(run.start, run.stop)]) == run.crc:
                extent.land(run.start, run.stop, run.crc)

    def note(self, file: RemoteFile, start: int, stop: int, crc: int) -> None:
        if not file.is_journaled:
            file.is_journaled = True
            self._pending.append(_Begun(file.reference, file.version, file.can_split))
        self._pending.append(_Run(file.reference, start, stop, crc))

    def forget(self, reference: str) -> None:
        self._pending.append(_Begun(reference, None))
        self.write()

    def write(self) -> None:
        if self._pending:
            pending, self._pending = self._pending, []
            with self._path.open("ab") as file:
                file.write(b"\n" + _ENCODER.encode_lines(pending))
