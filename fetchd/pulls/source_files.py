"""An origin's files as the ByteSources that format readers use.

What a reader reads is held in memory and later written to its place, so no byte is fetched twice.
"""

import asyncio
import re
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from fetchd.cache.records import Part, is_damaged
from fetchd.download.downloader import Downloader, Held
from fetchd.download.extents import UNBOUNDED
from fetchd.download.journal import Journal
from fetchd.download.stream import RemoteFile, Stream
from fetchd.download.writer import ProgressCounter
from fetchd.errors import FetchdError, means_absent
from fetchd.formats.sniff import HEAD_BYTES
from fetchd.model.entry import Entry, Provenance, StoredFile
from fetchd.model.plan import Piece, PlannedTensor
from fetchd.model.publication import LATEST, is_publication
from fetchd.model.version import Version
from fetchd.net.digests import DigestMismatchError
from fetchd.net.retry import OriginChangedError
from fetchd.origins.base import Origin
from fetchd.pulls.workspace import Workspace
from fetchd.runtime.spans import DiskSpan, SpanReader, read_chunks
from fetchd.runtime.threads import in_thread, run_all

MAX_STORED_HEADER_BYTES = 8 << 20  # In one entry's record.
_JSON_HEAD_BYTES = 2 << 20  # It is read whole anyway, so most need no second round trip.
_MAX_HELD_BYTES = 48 << 20  # Over all files. Headers that readers ask for come on top.
_MAX_HELD_BODY_BYTES = 4 << 20
_MAX_HELD_SPANS = 256
_MIN_SHOWN_BYTES = 16 << 10  # A small manifest would fill the bar before the weights begin.
_NOTHING_HELD: Held = {}

_JSON = re.compile(rb"(\xef\xbb\xbf)?\s*[\[{][^\0]{7}")
_PACKED = (b"\x1f\x8b", b"\xfd7zXZ")
_MAX_PACKED_MANIFEST_BYTES = 1 << 20


class DamagedCopyError(DigestMismatchError):
    """A cached file fails its own CRC, which casts no doubt on the rest of its entry."""


class PublishedError(OriginChangedError):
    """The source turns out to be what `push` wrote. pulls/published.py starts over with that."""

    def __init__(self, reference: str, url: str) -> None:
        super().__init__(url)
        self.reference = reference


@dataclass(frozen=True)
class ReadMode:
    """What a pull's files are read for."""

    needs_weights: bool  # If not, headers are all that is read, and they need no proof of version.
    needs_all: bool  # No selection, so every shard that is opened will be needed whole.


class SourceFiles:
    """Every file that one attempt at a pull has touched."""

    def __init__(
        self,
        origin: Origin,
        mode: ReadMode,
        workspace: Workspace,
        connections: int,
        damaged: Collection[str | None],
    ) -> None:
        """`damaged`: the URLs that an earlier attempt found damaged. No local copy stands in."""
        self.damaged = damaged
        self.origin = origin
        self.mode = mode
        self.workspace = workspace
        self.progress = ProgressCounter(origin.requester.report)
        self.began = time.time()
        self.absent: set[str] = set()
        self._passed_over: set[str] = set()
        self.by_reference: dict[str, SourceFile] = {}
        self._cached: list[Entry] = []
        self._connections = connections
        self._downloader: Downloader | None = None
        self._room = _MAX_HELD_BYTES
        self._opening = asyncio.Lock()

    def move_to(self, origin: Origin) -> None:
        """Forget every file, and take them from another origin."""
        self.origin, self.by_reference, self.absent, self._passed_over = origin, {}, set(), set()

    def build_on(self, entries: Iterable[Entry]) -> None:
        """Files that these came from are asked for conditionally, and their headers recalled."""
        self._cached += entries

    @property
    def earlier(self) -> Iterator[Provenance]:
        return (entry.provenance for entry in self._cached)

    @property
    def resumable(self) -> dict[str, Version]:
        """The files that an interrupted pull left bytes of. Empty until there is a downloader."""
        return self._downloader.journal.versions if self._downloader else {}

    async def downloader(self) -> Downloader:
        async with self._opening:
            if self._downloader is None:
                journal = await in_thread(lambda: Journal(self.workspace.open().journal))
                self._downloader = Downloader(
                    journal, self.origin.requester, self._connections, self.progress
                )
        return self._downloader

    async def close(self) -> None:
        if self._downloader:
            await self._downloader.close()

    def get(self, reference: str, size: int | None = None) -> "SourceFile":
        file = self.by_reference.get(reference)
        if file is None:
            file = self.by_reference[reference] = SourceFile(self, reference)
            file.remote.expected_size = self.origin.stated_size(reference)
        if size is not None:
            file.expect_size(size)
        return file

    def known_version(self, reference: str) -> Version | None:
        stored = (provenance.versions.get(reference) for provenance in self.earlier)
        known = self.resumable.get(reference) or next(filter(None, stored), None)
        return known if known and known.can_revalidate else None

    def holders(self, reference: str) -> list[Entry]:
        """The cached entries that keep some version of a file as it was published."""
        return [entry for entry in self._cached if reference in entry.by_reference]

    async def find_on_disk(self) -> None:
        """Ask about each file that this machine may have already."""
        if self.origin.has_local_copies or any(entry.record.files for entry in self._cached):
            await run_all(file.find_on_disk() for file in list(self.by_reference.values()))

    def versions(self) -> dict[str, Version]:
        files = self.by_reference.items()
        versions = {ref: version for ref, file in files if (version := file.remote.version)}
        absent = self.absent | (self._passed_over - versions.keys())
        versions.update(dict.fromkeys(sorted(absent), Version(absent=True)))
        return versions

    def drop(self, reference: str) -> None:
        """Act as if a file had never been asked for."""
        self.by_reference.pop(reference, None)
        self.absent.discard(reference)
        self._passed_over.discard(reference)

    def pass_over(self, reference: str) -> None:
        """It has a checkpoint's name and is none, so its version is stored as absent."""
        self.drop(reference)
        self._passed_over.add(reference)

    def reference_of(self, url: str | None) -> str | None:
        """Of the file that an error names."""
        return next((ref for ref, file in self.by_reference.items() if file.url == url), None)

    def take_room(self, count: int) -> bool:
        fits = count <= self._room
        self._room -= count * fits
        return fits


class SourceFile:
    """A RemoteFile as a ByteSource, with those of its bytes that are in memory or spooled."""

    __slots__ = (
        "_files",
        "_is_private",
        "_lock",
        "_stored",
        "_unchecked",
        "held",
        "is_manifest",
        "is_named",
        "on_disk",
        "remote",
        "was_read",
    )

    def __init__(self, files: SourceFiles, reference: str) -> None:
        self.remote = RemoteFile(files.origin, reference, headers_only=not files.mode.needs_weights)
        self.held = _NOTHING_HELD  # Replaced, and never changed.
        self.on_disk: DiskSpan | None = None
        self.was_read = self.is_manifest = self._is_private = False
        self.is_named = False  # By a manifest.
        self._stored: StoredFile | None = None  # What the cache knows of `on_disk`, if it has it.
        self._unchecked = False  # `on_disk` was there before, and may be damaged.
        self._files = files
        self._lock: asyncio.Lock | None = None

    @property
    def url(self) -> str:
        return self.remote.url

    @property
    def name(self) -> str:
        return self.remote.origin.name(self.remote.reference)

    @property
    def is_wanted_whole(self) -> bool:
        mode = self._files.mode
        return mode.needs_weights and (mode.needs_all or self.remote.must_pass)

    def sibling(self, path: str, *, size: int | None = None, literal: bool = False) -> "SourceFile":
        self.is_manifest = True
        reference = self.remote.origin.join(self.remote.reference, path, literal=literal)
        file = self._files.get(reference, size)
        file.is_named = True
        return file

    def scratch_path(self) -> Path:
        return self._files.workspace.open().scratch_path()

    def expect_size(self, size: int) -> None:
        found, self.remote.expected_size = self.remote.size, size
        if found not in (None, size):
            self.remote.refuse_impostor(self.held.get(0, b""))
            raise self.remote.wrong_size(found or 0)

    def hand_over(self) -> Held:
        """The held bytes, to be written to their places. They stay if a record could store them."""
        held = self.held
        if sum(map(len, held.values())) > MAX_STORED_HEADER_BYTES:
            self.held = _NOTHING_HELD
        return held

    def pin(self, sha256: str | None) -> None:
        if sha256 != self.remote.pinned_sha256:
            remote = self.remote
            remote.pinned_sha256, remote.check, remote.passed_earlier = sha256, None, False
            self._check_if_held_whole()

    @property
    def sha256(self) -> str | None:
        """If it is known by now."""
        remote, digest = self.remote, self.remote.digest
        stated = digest.hex if digest and digest.meanings == ["sha256"] else None
        known = (self._stored and self._stored.sha256) or (remote.check and remote.check.sha256)
        return known or (stated if remote.is_checked else None)

    @property
    def linkable(self) -> Path | None:
        """A whole copy that nobody edits. A local source's own file is not one."""
        is_source = not self._stored and self.remote.origin.local_path(self.remote.reference)
        return self.on_disk.path if self.on_disk and not is_source else None

    @property
    def was_on_disk(self) -> bool:
        return self._stored is not None

    @property
    def awaits_check(self) -> bool:
        return self._unchecked or self.remote.awaits_check

    def want_sha256(self) -> None:
        if not self.sha256:
            remote = self.remote
            remote.wants_sha256, remote.check, remote.passed_earlier = True, None, False
            self._check_if_held_whole()

    async def find_on_disk(self) -> None:
        reference, holders = self.remote.reference, self._files.holders(self.remote.reference)
        versions = (entry.provenance.versions.get(reference) for entry in holders)
        if self.remote.version:
            self._take_cached()
        elif reference in self._files.absent:
            return
        elif any(version and version.can_compare for version in versions):
            await self.open()
        else:
            await self._take_local_copy()

    async def check_on_disk(self) -> None:
        """Raises DigestMismatchError if a copy that stood in for the download is damaged."""
        async with self._locked():
            if not self.on_disk:
                return
            if self._stored and self._unchecked:
                await in_thread(self._check_stored)
            if self.remote.awaits_check:
                downloader = await self._files.downloader()
                await downloader.check_in_place(self.remote, self.on_disk.path)
            self._unchecked = False

    async def size(self) -> int:
        if self.remote.size is None:
            await self._open_to_read()
        return (await self.spool()).size if self.remote.size is None else self.remote.size

    async def read(self, start: int, stop: int) -> bytes:
        await self._open_to_read()
        self.was_read = True
        remote = self.remote
        stop = min(stop, UNBOUNDED if remote.size is None else remote.size)
        for first, data in self.held.items():
            if first <= start and stop <= first + len(data):
                return data[start - first : stop - first]
        if start >= stop:
            return b""
        if not self.on_disk and remote.can_split:
            return await self._fetch(start, stop)
        whole = self.on_disk or await self.spool()
        span = DiskSpan(whole.path, min(start, whole.size), min(stop, whole.size))
        data, head = await in_thread(lambda: b"".join(read_chunks([span]))), self.held.get(0, b"")
        # With its header in the record, an npz can be the base of the next version's patch.
        is_header = remote.origin.stated_files and start <= len(head) < stop
        if is_header and self._files.take_room(stop - len(head)):
            self.held = {**self.held, 0: head[:start] + data}
        return data

    async def open(self, *, keeps_body: bool = False) -> Version:
        """Learn the file's version, and take its first bytes along. An origin without ranges
        sends all of it, which with `keeps_body` is spooled and not dropped."""
        async with self._locked():
            if self.remote.version is None:
                try:
                    await self._open(keeps_body)
                except FetchdError as error:
                    if means_absent(error):
                        self._files.absent.add(self.remote.reference)
                    raise
                self._files.absent.discard(self.remote.reference)
        assert self.remote.version
        return self.remote.version

    async def spool(self) -> DiskSpan:
        await self.open(keeps_body=True)
        async with self._locked():
            if self.on_disk is None:
                await self._spool(self.held, None)
        await self.check_on_disk()
        assert self.on_disk
        return self.on_disk

    async def was_spooled(self) -> bool | None:
        earlier = self._files.resumable.get(self.remote.reference)
        if not (earlier and self.remote.is_same_as(earlier)):
            return None
        return await in_thread(self._spool_mark().exists)

    def _spool_mark(self) -> Path:
        return self._files.workspace.staging.spool_path(f"whole {self.remote.reference}")

    async def open_for(self, variable: str | None) -> None:
        """Name the tensor that an error costs."""
        try:
            await self.open()
        except FetchdError as error:
            error.name_variable(variable)
            raise

    async def _open_to_read(self) -> None:
        await self.open(keeps_body=self.is_wanted_whole)

    def _locked(self) -> asyncio.Lock:
        self._lock = self._lock or asyncio.Lock()
        return self._lock

    async def _open(self, keeps_body: bool) -> None:
        if await self._take_local_copy():
            return
        files, remote = self._files, self.remote
        head_bytes = _JSON_HEAD_BYTES if self.name.endswith(".json") else HEAD_BYTES
        head_bytes = min(head_bytes, remote.size or head_bytes)
        if not files.take_room(head_bytes):
            head_bytes = 1
        async with Stream(remote, 0, head_bytes, files.known_version(remote.reference)) as stream:
            if stream.is_whole:
                size, stream.stop = UNBOUNDED if remote.size is None else remote.size, None
                if head_bytes < size <= _MAX_HELD_BODY_BYTES and files.take_room(size):
                    head_bytes = size
            shows = stream.is_whole and _MIN_SHOWN_BYTES < (remote.size or 0) <= head_bytes
            if shows:
                files.progress.expect_early(remote.size or 0)
            head = await stream.read_past(head_bytes, files.progress.count_early if shows else None)
            if is_publication(head) and _stands_for_source(remote):
                raise PublishedError(remote.reference, self.url)
            self._is_private = remote.expected_size is None and _may_be_manifest(head, remote.size)
            if len(head) > head_bytes and keeps_body:
                await self._spool({0: head}, stream)
                return
        self._take_cached()
        if stream.is_unchanged:
            self._recall()
        elif remote.headers_only or _can_build_on(head[:head_bytes], remote):
            self._hold_head(head[:head_bytes])

    async def _take_local_copy(self) -> bool:
        files, remote = self._files, self.remote
        if remote.headers_only or self.url in files.damaged:
            return False
        if not (found := await remote.origin.local_copy(remote.reference)):
            return False
        path, version = found
        if remote.expected_size not in (None, version.size):
            raise remote.wrong_size(version.size or 0)
        remote.version, remote.is_identified = version, True
        if not self._take_cached():
            self.on_disk, self._unchecked = DiskSpan(path, 0, version.size or 0), True
            is_as_pinned = version.digest and remote.pinned_sha256 in (None, version.digest.hex)
            if is_as_pinned and remote.origin.has_checked_copy(remote.reference):
                remote.passed_earlier, self._unchecked = True, False
        return True

    def _take_cached(self) -> bool:
        """An entry's file of this same version passed the origin's digest when it was fetched."""
        remote = self.remote
        if self.on_disk or self.url in self._files.damaged:
            return False
        for entry in self._files.holders(remote.reference):
            name = entry.by_reference[remote.reference]
            stored, version = entry.record.files[name], entry.provenance.versions
            is_as_pinned = remote.pinned_sha256 in (None, stored.sha256)
            if is_as_pinned and remote.is_same_as(version.get(remote.reference)):
                self.on_disk = DiskSpan(entry.stored_files[name], 0, stored.size)
                self._stored, self._unchecked = stored, True
                remote.passed_earlier = bool(remote.digest or remote.pinned_sha256)
                return True
        return False

    def _check_stored(self) -> None:
        assert self.on_disk
        assert self._stored
        with SpanReader() as reader:
            if is_damaged(reader, Part(self.name, [self.on_disk], self._stored.crc)):
                raise DamagedCopyError(f"The cached {self.url} is damaged.", url=self.url)

    def _recall(self) -> None:
        """The spans that an earlier plan was read from are as good as they were."""
        reference = self.remote.reference
        for provenance in self._files.earlier:
            spans = provenance.headers.get(reference)
            if spans and self.remote.is_same_as(provenance.versions[reference]):
                self.held = dict(spans)
                self._hold_head(self.held.get(0, b""))
                return

    def _hold_head(self, head: bytes) -> None:
        self.held = {**self.held, 0: head}
        self._check_if_held_whole()

    def _check_if_held_whole(self) -> None:
        head = self.held.get(0)
        if head is not None and len(head) == self.remote.size and self.remote.awaits_check:
            check = self.remote.begin_check()
            check.update(head)
            check.finish()

    async def _fetch(self, start: int, stop: int) -> bytes:
        head = self.held.get(0, b"")
        extends_head = start <= len(head)
        async with Stream(self.remote, max(start, len(head)), stop) as stream:
            data = await stream.read_past(stop)
        if extends_head:
            self._hold_head(head + data)
            return head[start:] + data
        if len(self.held) < _MAX_HELD_SPANS and self._files.take_room(len(data)):
            self.held = {**self.held, start: data}
        return data

    async def _spool(self, held: Held, begun: Stream | None) -> None:
        """A manifest may list signed URLs, so it is not left behind for a later pull to resume."""
        remote, workspace = self.remote, self._files.workspace
        downloader = await self._files.downloader()
        if local := remote.origin.local_path(remote.reference):
            self.on_disk = await downloader.check_in_place(remote, local)
            return
        staging = workspace.staging
        path = staging.scratch_path() if self._is_private else staging.spool_path(remote.reference)

        def create() -> None:
            workspace.create_spool(remote.size or 0, path)
            self._spool_mark().touch()

        await in_thread(create)
        self.on_disk = await downloader.fetch_whole(remote, path, held, begun)


def file_of(piece: Piece) -> SourceFile:
    """Readers pass on the sources that they were given, so a pull's pieces are all of its files."""
    assert isinstance(piece.source, SourceFile)
    return piece.source


def files_of(tensor: PlannedTensor) -> list[SourceFile]:
    return [file_of(piece) for piece in tensor.pieces if isinstance(piece, Piece)]


def _stands_for_source(file: RemoteFile) -> bool:
    """A manifest elsewhere in a folder, or inside a version, is a file like any other."""
    origin = file.origin
    return not origin.commit and file.reference in (origin.address, origin.folder + LATEST)


def _can_build_on(head: bytes, file: RemoteFile) -> bool:
    """Not if a later reply could be of another version, nor if the head is from a body of unknown
    length: that may have come compressed, with its checksum at the end."""
    size = file.version.size if file.version else None
    return size is not None and (len(head) == size or file.is_tied)


def _may_be_manifest(head: bytes, size: int | None) -> bool:
    is_small = size is None or size <= _MAX_PACKED_MANIFEST_BYTES
    return bool(_JSON.match(head)) or (is_small and head.startswith(_PACKED))
