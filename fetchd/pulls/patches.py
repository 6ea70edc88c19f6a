"""Makes a published version's files from cached ones and patches, where that is the cheapest way.

Nothing here is trusted. A file that is made must pass its digest, or the next way is taken.

Any cached version or tag of the destination can be a base, but a selection of tensors cannot.
"""

import asyncio
import contextlib
import hashlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from zlib_ng.zlib_ng import crc32

from fetchd.cache.store import Cache
from fetchd.errors import (
    AuthError,
    FetchdError,
    FormatError,
    IntegrityError,
    NotFoundError,
    means_absent,
)
from fetchd.formats.safetensors import tensor_order
from fetchd.model.entry import Entry
from fetchd.model.manifest import Blob, path_in
from fetchd.model.publication import MAX_DEPTH, MAX_LINEAGE_BYTES, Patch, Publication, StoredBlob
from fetchd.model.request import Form
from fetchd.model.version import Version
from fetchd.net.workers.messages import Portion, Written
from fetchd.origins.base import Pourer, Reply
from fetchd.origins.local import LocalOrigin
from fetchd.origins.published import FoundManifest, PublishedOrigin
from fetchd.pulls import lookup
from fetchd.pulls.source_files import SourceFile, SourceFiles
from fetchd.runtime.spans import DiskSpan, SpanWriter, reserve
from fetchd.runtime.threads import in_thread, run_all, usable_cores
from fetchd.write.output import flushing

if TYPE_CHECKING:
    from fetchd.formats.patch import Patched

_PATCHES_AT_ONCE = 8
_MAX_FILES_AT_ONCE = 8
_READ_BYTES = 256 << 10
_POUR_BYTES = 16 << 20
_RANGE_BYTES = 2 * _POUR_BYTES
# Another way may do. A host's page in the place of a patch is a FormatError.
_SPOILED = (IntegrityError, FormatError, NotFoundError, AuthError, FileNotFoundError)


@dataclass(frozen=True)
class _Step:
    patch: Patch
    result: Blob


@dataclass(frozen=True)
class _Route:
    """A file to start from, and the patches that lead from it, oldest first."""

    base: StoredBlob | str  # One to download, or the SHA-256 of one that is held.
    steps: list[_Step]

    @property
    def is_one_pass(self) -> bool:
        return len({step.result.size for step in self.steps}) <= 1

    @property
    def blobs(self) -> set[StoredBlob]:
        """Those that are downloaded."""
        patches = {StoredBlob.of(step.patch) for step in self.steps}
        return patches if isinstance(self.base, str) else {self.base, *patches}


@dataclass(frozen=True)
class _Held:
    """A source's file that a cached entry keeps, or whose header and tensors it has."""

    entry: Entry
    reference: str
    is_current: bool  # A pull reuses the tensors of no other entry.

    @property
    def path(self) -> Path | None:
        name = self.entry.by_reference.get(self.reference)
        return None if name is None else self.entry.stored_files[name]

    def spans(self, scratch: Path) -> list[DiskSpan]:
        """Blocks."""
        entry, size = self.entry, self.entry.provenance.versions[self.reference].size or 0
        if self.path:
            return [DiskSpan(self.path, 0, size)]
        head = dict(entry.provenance.headers[self.reference])[0]
        header, names = (head, []) if len(head) == size else tensor_order(head, entry.source)
        scratch.write_bytes(header)
        tensors = (entry.span_of(entry.tensors[name]) for name in names)
        return [DiskSpan(scratch, 0, len(header)), *tensors]


class _PatchedReply:
    """A span of a file that is patched on its way to the disk, by one thread for each core."""

    is_range, is_unchanged = True, False
    packed_sha256: str | None = None

    def __init__(
        self,
        file: "Patched",
        version: Version,
        span: tuple[int, int | None],
        working: asyncio.Semaphore,
    ) -> None:
        self._file, self.version, self._working = file, version, working
        self.start = self._position = span[0]
        self._stop = file.size if span[1] is None else min(file.size, span[1])
        self.pourer: Pourer | None = self

    @property
    def pour_bytes(self) -> int:
        return _POUR_BYTES - self._position % _POUR_BYTES

    async def read(self) -> bytes:
        """For the few bytes that a pull has to see, such as a header."""
        start, stop = self._position, min(self._stop, self._position + _READ_BYTES)
        if start >= stop:
            return b""
        self._position = stop
        async with self._working:
            return await in_thread(lambda: b"".join(map(bytes, self._file.chunks(start, stop))))

    async def pour(self, portions: Sequence[Portion]) -> list[Written] | None:
        if self._position >= self._stop:
            return None
        async with self._working:
            return await in_thread(lambda: self._write(portions))

    def _write(self, portions: Sequence[Portion]) -> list[Written]:
        start, written, rest = self._position, [], memoryview(b"")
        self._position += sum(size for size, _, _ in portions)
        chunks = self._file.chunks(start, self._position)
        with contextlib.closing(chunks), SpanWriter() as files:
            for size, path, offset in portions:
                count = crc = 0
                while count < size:
                    rest = rest or next(chunks)
                    part, rest = rest[: size - count], rest[size - count :]
                    if path:
                        files.write(Path(os.fsdecode(path)), offset + count, part)
                    count, crc = count + len(part), crc32(part, crc)
                written.append((size, crc))
        return written

    def expect_speed(self, stalls: int) -> None:
        """There is no connection to replace."""

    def close(self) -> None:
        """Nothing stays open between reads."""


class PatchingOrigin(PublishedOrigin):
    def __init__(
        self,
        files: SourceFiles,
        found: FoundManifest,
        cache: Cache,
        form: Form,
        seeds: Mapping[str, Path],
    ) -> None:
        """`seeds`: files by SHA-256, which the publisher of this version has at hand."""
        super().__init__(files.origin, found)
        self._files, self._cache, self._form, self._seeds = files, cache, form, seeds
        self._disk = LocalOrigin(self.source, self.requester)
        self._held: dict[str, _Held] | None = None
        self._held_paths: set[str] = set()
        self._earlier: dict[str, Publication | None] = {}
        self._earlier_bytes = 0
        self._made: dict[str, Path] = {}
        self.streamed: dict[str, Patched] = {}  # By reference. The pull must check their digests.
        self._locks: dict[str, asyncio.Lock] = {}
        self._looking = asyncio.Lock()
        self._working = asyncio.Semaphore(min(_MAX_FILES_AT_ONCE, usable_cores()))
        self._downloading = asyncio.Semaphore(_PATCHES_AT_ONCE)  # Over all files.
        self._has_warned = False

    def has_checked_copy(self, reference: str) -> bool:
        return self.stated_version(reference).etag in self._made

    def least_range_bytes(self, reference: str) -> int:
        """Where two ranges meet inside a block of a patch, both decode all of it."""
        return _RANGE_BYTES if reference in self.streamed else 0

    async def local_copy(self, reference: str) -> tuple[Path, Version] | None:
        if (path := self.paths.get(reference)) is None:
            return None
        version, sha256 = self.stated_version(reference), self._blob(path).sha256
        holder = (await self._holdings()).get(sha256) if sha256 not in self._seeds else None
        # What was made comes first, since `has_checked_copy` vouches for that alone.
        if found := self._made.get(version.etag or "") or self._seeds.get(sha256):
            return found, version
        if holder and holder.path:
            return holder.path, version
        is_reusable = holder and holder.is_current and holder.reference == reference
        if is_reusable and self._form != "original":
            return None  # Its tensors are reused as they are.
        if await self._maybe_stream(reference, path):
            return None
        copy = await self._maybe_make(reference, path)
        return (copy, version) if copy else None

    async def open_blob(self, reference: str, span: tuple[int, int | None] | None) -> Reply:
        if file := self.streamed.get(reference):
            version = self.stated_version(reference)
            return _PatchedReply(file, version, span or (0, None), self._working)
        path = self.paths.get(reference)
        if path is None or path not in self.publication.manifest.unsent:
            return await super().open_blob(reference, span)
        if span and (peeked := await self._maybe_peek(path, *span)):
            return _PatchedReply(peeked, self.stated_version(reference), span, self._working)
        if copy := await self._maybe_make(reference, path):
            return await self._disk.get(str(copy), span)
        await self.require_current()
        url = self.shown(reference)
        raise IntegrityError(
            f"{url} was published only as a patch, and one that leads to it is missing or "
            "damaged. Publish the version again with full weights.",
            url=url,
        )

    async def patched_bytes(self, reference: str) -> int | None:
        """What a pull would download in place of a file. None if it takes the file itself."""
        held, path = await self._holdings(), self.paths.get(reference)
        route = path and await self._route(path, held if self._may_hold(path) else {})
        return sum(blob.size for blob in route.blobs) if route else None

    def _blob(self, path: str) -> Blob:
        return self.publication.manifest.files[path]

    def _may_hold(self, path: str) -> bool:
        """An earlier version of this file, perhaps under a name that has since gone."""
        if path in self._held_paths:
            return True
        gone = self._held_paths - self.publication.manifest.files.keys()
        return any(PurePosixPath(each).suffix == PurePosixPath(path).suffix for each in gone)

    async def _maybe_stream(self, reference: str, path: str) -> bool:
        """An npz needs no copy of the file, so a first attempt patches it on the way there."""
        files, held = self._files, await self._holdings()
        is_read_once = self._form != "original" and files.mode.needs_all and not files.damaged
        if reference in self.streamed or not (is_read_once and path.endswith(".safetensors")):
            return reference in self.streamed
        route = await self._route(path, held) if self._may_hold(path) else None
        if route and route.is_one_pass:
            with contextlib.suppress(*_SPOILED):
                self.streamed[reference] = await self._open(path, *await self._gather(route, held))
        return reference in self.streamed

    async def _maybe_peek(self, path: str, start: int, stop: int | None) -> "Patched | None":
        """For a header: a file that is right in that span, from the same span of its base."""
        if self._files.mode.needs_weights or stop is None:
            return None
        held, size = await self._holdings(), self._blob(path).size
        route = await self._route(path, held if self._may_hold(path) else {})
        if not (route and route.is_one_pass):
            return None
        with contextlib.suppress(*_SPOILED):
            if isinstance(base := route.base, str):
                return await self._open(path, *await self._gather(route, held))
            # The files line up at their ends, and an integer may begin before the span.
            first, end = (max(0, each + base.size - size) for each in (start // 4 * 4, stop))
            data = await SourceFile(self._files, self.reference_of(base)).read(first, end)
            sparse = await in_thread(lambda: self._files.workspace.open().scratch_path())
            await in_thread(lambda: _write_at(sparse, first, data))
            patches = await self._download_patches(route)
            return await self._open(path, [DiskSpan(sparse, 0, base.size)], patches)
        return None

    async def _open(self, path: str, base: list[DiskSpan], patches: list[DiskSpan]) -> "Patched":
        def prepare() -> "Patched":
            from fetchd.formats.patch import Patched

            return Patched(base, patches, self._blob(path).size)

        return await in_thread(prepare)

    async def _maybe_make(self, reference: str, path: str) -> Path | None:
        """None if the full file is the cheapest way that is left."""
        name = self.stated_version(reference).etag or ""
        async with self._locks.setdefault(name, asyncio.Lock()):
            held = await self._holdings()
            for bases in [held, {}] if self._may_hold(path) else [{}]:
                if name in self._made or not (route := await self._route(path, bases)):
                    break
                try:
                    self._made[name] = await self._follow(route, bases, self._blob(path))
                except (FetchdError, FileNotFoundError) as error:
                    if not _is_about_a_route(error):
                        raise
                    self._warn(path, error)
        return self._made.get(name)

    def _warn(self, path: str, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            self.requester.report.notice(f"{path} could not be patched. {error}")

    async def _route(self, path: str, held: Mapping[str, _Held]) -> _Route | None:
        """Goes back through the versions for as long as that could lead to a cheaper way."""
        manifest, steps, cost = self.publication.manifest, list[_Step](), 0
        wanted, best, best_cost = manifest.files[path].sha256, None, float("inf")
        if wanted in held:
            return _Route(wanted, [])
        for _ in range(MAX_DEPTH + 1):
            names = itertools.chain([path] if path in manifest.files else [], manifest.files)
            if not (path := next((n for n in names if manifest.files[n].sha256 == wanted), "")):
                break
            file = manifest.files[path]
            if path not in manifest.unsent and cost + file.size < best_cost:
                best, best_cost = _Route(StoredBlob.of(file, path), steps), cost + file.size
            if best and not held:
                break
            if patch := manifest.patches.get(path):
                steps, cost, wanted = [_Step(patch, file), *steps], cost + patch.size, patch.base
            if cost >= best_cost:
                break
            if wanted in held:
                return _Route(wanted, steps)
            if not (previous := await self._maybe_earlier(manifest.previous)):
                break
            manifest = previous.manifest
            cost += len(previous.text) // len(manifest.files)
        return best if best and best.steps else None

    async def _maybe_earlier(self, sha256: str | None) -> Publication | None:
        async with self._looking:
            if sha256 and sha256 not in self._earlier and self._earlier_bytes < MAX_LINEAGE_BYTES:
                self._earlier[sha256] = None
                with contextlib.suppress(FormatError):
                    self._earlier[sha256] = found = await self.maybe_version(sha256)
                    self._earlier_bytes += len(found.text) if found else 0
        return self._earlier.get(sha256 or "")

    async def _gather(
        self, route: _Route, held: Mapping[str, _Held]
    ) -> tuple[list[DiskSpan], list[DiskSpan]]:
        """The base, and each step's patch."""
        staging = await in_thread(self._files.workspace.open)
        patches = await self._download_patches(route)
        if not isinstance(route.base, str):
            return [await self._download(route.base)], patches
        holder = held[route.base]
        return await in_thread(lambda: holder.spans(staging.scratch_path())), patches

    async def _download_patches(self, route: _Route) -> list[DiskSpan]:
        jobs = (self._download(StoredBlob.of(step.patch)) for step in route.steps)
        return await run_all(jobs, _PATCHES_AT_ONCE)

    async def _follow(self, route: _Route, held: Mapping[str, _Held], wanted: Blob) -> Path:
        """One pass takes all the patches in a row whose results have one size."""
        base, patches = await self._gather(route, held)
        results, first, made = [step.result for step in route.steps], 0, None
        for stop in range(1, len(results)):
            if results[stop].size != results[stop - 1].size:
                earlier, made = (
                    made,
                    await self._apply(base, patches[first:stop], results[stop - 1]),
                )
                base, first = [DiskSpan(made, 0, results[stop - 1].size)], stop
                if earlier:
                    await in_thread(earlier.unlink)
        return await self._apply(base, patches[first:], wanted)

    async def _download(self, blob: StoredBlob) -> DiskSpan:
        reference = self.reference_of(blob)
        async with self._locks.setdefault(reference, asyncio.Lock()):  # Two files may share it.
            if reference not in self._made:
                file = SourceFile(self._files, reference)
                file.expect_size(blob.size)
                async with self._downloading:
                    self._made[reference] = (await file.spool()).path
        return DiskSpan(self._made[reference], 0, blob.size)

    async def _apply(self, base: list[DiskSpan], patches: list[DiskSpan], result: Blob) -> Path:
        workspace = self._files.workspace

        def create() -> Path:
            path = workspace.staging.scratch_path()
            workspace.create_spool(result.size, path)
            return path

        def write() -> None:
            from fetchd.formats.patch import BadPatchError, Patched  # It brings numpy along.

            sha256 = hashlib.sha256()
            with path.open("r+b") as file:
                reserve(file.fileno(), result.size)
                for chunk in Patched(base, patches, result.size).chunks(0, result.size):
                    sha256.update(chunk)
                    file.write(chunk)
            if sha256.hexdigest() != result.sha256:
                raise BadPatchError("its result does not have the version's digest")

        async with self._working:
            path = await in_thread(create)
            try:
                async with flushing(*[path] * (self._form == "original")):
                    await in_thread(write)
            except (IntegrityError, FileNotFoundError):
                await in_thread(path.unlink)
                raise
        return path

    async def _holdings(self) -> dict[str, _Held]:
        async with self._looking:
            if self._held is None:
                self._held = dict(await in_thread(lambda: list(self._find_held())))
        return self._held

    def _find_held(self) -> Iterator[tuple[str, _Held]]:
        """By SHA-256, the best last. Only the entries of this destination count."""
        source, own = self.source, lookup.hashed(self.source)
        entries = [
            entry
            for entry in self._cache.of_destination(self.root)
            if lookup.is_own(entry, source) or entry.record.key.source_key == own
        ]
        entries.sort(key=lambda each: (each.record.format == "original", each.record.created_at))
        for entry in entries:
            is_current = self._cache.is_current(entry)
            rebuilt = entry.weights_references if lookup.can_rebuild(entry) else ()
            for reference in (*rebuilt, *entry.by_reference):
                version = entry.provenance.versions.get(reference)
                if version and version.digest:
                    self._held_paths.add(path_in(entry.folder_reference, reference) or "")
                    yield version.digest.hex, _Held(entry, reference, is_current)


def _write_at(path: Path, offset: int, data: bytes) -> None:
    with SpanWriter() as files:
        files.write(path, offset, data)


def _is_about_a_route(error: Exception) -> bool:
    """A patch or a base is absent or wrong. A full disk or a dead origin would stop any way."""
    kinds = FileNotFoundError | NotFoundError | IntegrityError | FormatError
    return isinstance(error, kinds) or (isinstance(error, FetchdError) and means_absent(error))
