"""From entries to a bundle's index, and back. An imported record is made from the checked files.

It has digests and no validators: an ETag from a bundle would vouch, at the origin, for bytes that
the origin never sent.
"""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import quote

from msgspec.structs import replace

from fetchd.cache.eviction import evict
from fetchd.cache.store import Cache, Pin
from fetchd.config import Settings
from fetchd.errors import FormatError, IntegrityError, NotFoundError, StorageError, UsageError
from fetchd.model.entry import Entry, Provenance, Record, encoded
from fetchd.model.manifest import Blob, Locked
from fetchd.model.plan import Plan
from fetchd.model.request import Request, Selection
from fetchd.model.version import Digest, Version
from fetchd.net import urls
from fetchd.origins.source import MAIN_NAMES, Source, parse_source, source_for
from fetchd.pulls import lookup
from fetchd.pulls.convert import fill_draft, read_files
from fetchd.pulls.lockfile import LockFile
from fetchd.pulls.workspace import Workspace
from fetchd.runtime.disk import storage_errors
from fetchd.runtime.spans import DiskSpan
from fetchd.runtime.threads import in_thread, run_all, thread_exit_stack, usable_cores
from fetchd.write.bundle import Bundle, Bundled, open_bundle
from fetchd.write.draft import Draft, KeptFile
from fetchd.write.output import flushing

_MAX_FILES_AT_ONCE = 8


def bundled(entry: Entry, request: Request, lock: LockFile | None) -> Bundled:
    """What the index says of an entry of originals, which `request` gave."""
    source, more, without = parse_source(request.url), request.files, request.without
    if source.is_id:  # Or a part of a source would be imported as the whole.
        more, without = entry.record.more, entry.record.without
    if lock:
        locked = lock.require(source)
        more, without = locked.more, locked.without + without
    manifest = Locked.of(lookup.manifest_of(entry, source), more, without)
    name = entry.record.key.source_key if source.is_id else lookup.hashed(source)
    has_query = lookup.has_query(parse_source(manifest.source))
    told = entry.provenance
    return Bundled(manifest, told.usual, told.listing, name * has_query, told.sizes, told.is_public)


@dataclass(frozen=True)
class _Staged:
    draft: Draft
    record: Record


async def import_bundle(path: Path, settings: Settings, *, pin: bool = False) -> list[Entry]:
    """Every source is checked, and held to the settings' lock, before the first is published."""
    cache = Cache(settings.cache_dir, settings.max_size)
    # A source's pin would move on from the locked version.
    kind: Pin = "id" if settings.lock else "source"

    def publish(staged: _Staged) -> Entry:
        entry = staged.draft.publish(cache, staged.record)
        cache.use(entry, kind if pin else None)
        return entry

    with storage_errors(cache.root):
        async with thread_exit_stack() as stack:
            bundle = await in_thread(lambda: stack.enter_context(open_bundle(path)))
            asked = await in_thread(lambda: [_admit(each, settings) for each in bundle.sources])
            staged = []
            for number, (source, request) in enumerate(asked):
                key = lookup.work_key(source, request)
                workspace = Workspace(settings, cache, key, source.display, publishes=True)
                stack.callback(_discard, workspace)
                staged.append(await _stage(bundle, number, source, request, workspace))
            entries = await in_thread(lambda: list(map(publish, staged)))
    with contextlib.suppress(StorageError, OSError):  # The import itself has succeeded.
        await in_thread(lambda: evict(cache))
    return entries


def _discard(workspace: Workspace) -> None:
    if workspace.is_open:
        workspace.close(keeps_work=False)


def _admit(each: Bundled, settings: Settings) -> tuple[Source, Request]:
    """The `get` that the files answer."""
    manifest = each.manifest
    request = Request(manifest.source, "original", files=manifest.more, without=manifest.without)
    try:
        request, source = request.cleaned(), source_for(request, settings)
        if source.is_id or source.display != manifest.source:
            raise UsageError("A source is not spelled as fetchd writes it.")
        # Any other source's commit is the SHA-256 of a published manifest.
        if manifest.commit and not (source.has_revisions or len(manifest.commit) == 64):
            raise UsageError(f"{source.display} can have no commit.")
        if (source.digest or lookup.commit_of(source)) not in (None, manifest.commit):
            raise UsageError(f"{source.display} is said to be of another commit.")
    except UsageError as error:
        raise FormatError(f"The bundle's index is not valid. {error}") from None
    if settings.lock:
        locked = LockFile(settings.lock).require(source)
        if locked.commit != manifest.commit or manifest.files.items() - locked.files.items():
            message = f"The bundle holds another version of {source.display} than {settings.lock}."
            raise IntegrityError(f"{message} Nothing was imported.", url=source.display)
    return source, request


async def _stage(
    bundle: Bundle, number: int, source: Source, request: Request, workspace: Workspace
) -> _Staged:
    each = bundle.sources[number]
    manifest = each.manifest
    folder = await in_thread(lambda: lookup.folder_for(source, manifest.main_file))

    def create() -> dict[str, DiskSpan]:
        staging, spans, total = workspace.open(), {}, 0
        for name, blob in manifest.files.items():
            total += blob.size  # The files before it have taken no room yet.
            # As a spool, so that nothing is evicted for a bundle that may yet prove bad.
            workspace.create_spool(total, path := staging.scratch_path())
            spans[name] = DiskSpan(path, 0, blob.size)
        return spans

    spans = await in_thread(create)
    jobs = (partial(bundle.extract, number, name, span.path) for name, span in spans.items())
    async with flushing(*(span.path for span in spans.values())):
        await run_all(map(in_thread, jobs), min(_MAX_FILES_AT_ONCE, usable_cores()))
    plan, weights = await _read(workspace, manifest, spans)
    kept = [
        KeptFile(name, span, _reference(source, folder, name), is_side=name not in weights)
        for name, span in spans.items()
    ]
    draft = await fill_draft(workspace, "original", plan, kept)
    record = await in_thread(lambda: _record(each, source, request, folder, plan, draft))
    return _Staged(draft, record)


class _Watched(Mapping[str, DiskSpan]):
    """Notes which files a reader takes: the weights, and those that name them."""

    def __init__(self, spans: dict[str, DiskSpan]) -> None:
        self._spans = spans
        self.taken: set[str] = set()

    def __getitem__(self, name: str) -> DiskSpan:
        span = self._spans[name]
        self.taken.add(name)
        return span

    def __iter__(self) -> Iterator[str]:
        return iter(self._spans)

    def __len__(self) -> int:
        return len(self._spans)


async def _read(
    workspace: Workspace, manifest: Locked, spans: dict[str, DiskSpan]
) -> tuple[Plan, set[str]]:
    """As for `get`, the files need hold no tensors."""
    watched, main_file = _Watched(spans), manifest.main_file
    with contextlib.suppress(FormatError, NotFoundError):
        plan = await read_files(workspace.staging, main_file, manifest.source, watched, Selection())
        return plan, watched.taken
    return Plan("", None, []), {main_file}


def _reference(source: Source, folder: str, name: str) -> str:
    return urls.normalise(folder + quote(name)) if source.kind == "web" else folder + name


def _version(blob: Blob, commit: str | None) -> Version:
    """At a commit, a file's ETag is its digest, so it vouches for no other bytes."""
    return Version(blob.size, blob.sha256 if commit else None, digest=Digest("sha256", blob.sha256))


def _record(
    each: Bundled, source: Source, request: Request, folder: str, plan: Plan, draft: Draft
) -> Record:
    manifest, key = each.manifest, lookup.key_for(source, request)
    if lookup.has_query(source):
        key = replace(key, source_key=lookup.imported_name(source.display, each.cache_name))
    blobs = {file.reference: manifest.files[name] for name, file in draft.kept.items()}
    weights = {name for name, file in draft.kept.items() if not file.is_side}
    main = manifest.files.get(manifest.main_file)
    provenance = Provenance(
        {reference: _version(blob, manifest.commit) for reference, blob in blobs.items()},
        sha256s={reference: blob.sha256 for reference, blob in blobs.items()},
        usual=each.usual,
        listing=each.listing,
        sizes=each.sizes,
        is_public=each.is_public,
    )
    return Record(
        id="",
        key=key,
        source=source.display,
        callers=("", source.caller) if source.caller else ("",),
        main_file=_reference(source, folder, manifest.main_file),
        main_name=source.main_name or manifest.main_file * (manifest.main_file in MAIN_NAMES),
        folder=folder,
        is_folder=not lookup.is_file_named(source, manifest.main_file),
        has_companions=not manifest.without and each.usual is not None,
        commit=manifest.commit,
        source_format=plan.format,
        format="original",
        more=request.more,
        without=request.without,
        sha256=main.sha256 if main else None,
        is_one_file=weights <= {manifest.main_file},
        digests_checked=True,
        created_at=time.time(),
        provenance=encoded(provenance),
        **draft.contents({}, {name: blob.sha256 for name, blob in manifest.files.items()}),
    )
