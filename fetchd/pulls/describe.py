"""Answers about a checkpoint that need its headers alone: `show`, `diff` and `--dry-run`."""

import dataclasses
import hashlib
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from fetchd.errors import NotCachedError
from fetchd.formats.checks import distinct_bytes
from fetchd.model.description import Description, FileInfo, NeedsDownloadError, Preview
from fetchd.model.entry import Entry
from fetchd.model.local import Weights
from fetchd.model.manifest import folder_of, path_in
from fetchd.model.plan import Piece, Plan
from fetchd.model.request import Request
from fetchd.model.summary import find_ties, ties_of
from fetchd.model.tensors import TensorInfo
from fetchd.model.version import Version
from fetchd.origins.base import Listed
from fetchd.origins.companions import side_candidates
from fetchd.pulls import lookup, reuse
from fetchd.pulls.adopt import find_snapshots, from_snapshots
from fetchd.pulls.choose import choose
from fetchd.pulls.context import PullContext
from fetchd.pulls.convert import stored_plan
from fetchd.pulls.discover import find_plan
from fetchd.pulls.locked import choose_locked
from fetchd.pulls.named import references_used
from fetchd.pulls.patches import PatchingOrigin
from fetchd.pulls.published import if_published
from fetchd.pulls.pull import confirm, find_copy
from fetchd.pulls.revalidate import may_stand_in
from fetchd.pulls.source_files import SourceFile, SourceFiles, files_of
from fetchd.pulls.workspace import Workspace
from fetchd.runtime.threads import in_thread, run_all

T = TypeVar("T")

_INDEX_SUFFIX = ".index.json"
_SMALL_SPOOL_BYTES = 1 << 20


class _HeadersOnly(Workspace):
    def create_spool(self, size: int, path: Path) -> None:
        if not 0 < size <= _SMALL_SPOOL_BYTES:
            raise NeedsDownloadError
        super().create_spool(size, path)


async def describe(context: PullContext) -> Description:
    return await _describe(context, opens_all=False)


async def describe_for_digests(context: PullContext) -> Description:
    """With every digest that the origin states. Raises NeedsDownloadError."""
    url = context.source.display
    workspace = _HeadersOnly(context.settings, context.cache, context.key, url, publishes=False)
    try:
        return await _describe(dataclasses.replace(context, workspace=workspace), opens_all=True)
    finally:
        if workspace.is_open:
            await in_thread(lambda: workspace.close(keeps_work=False))


async def _describe(context: PullContext, *, opens_all: bool) -> Description:
    async def from_origin(files: SourceFiles, request: Request, _: list[Entry]) -> Description:
        if request.manifest:
            chosen = await choose_locked(files, replace(request, format="npz"), set())
            main_file, plan, listed = chosen.main_file, chosen.plan, chosen.listing
        else:
            found = await find_plan(files, request)
            main_file, plan = found.main_file, found.plan
            listed = found.search.folder.listing if found.search else None
        used = [files.get(reference) for reference in sorted(references_used(files, main_file))]
        if opens_all and files.origin.commit:
            await run_all(file.open() for file in used)
        return await in_thread(lambda: _of_origin(files, plan, main_file, used, listed or {}))

    found = await _copy_or(context, from_origin)
    if isinstance(found, Description):
        return found
    plan = await stored_plan(context, found, context.request.selection)
    return await in_thread(lambda: _of_copy(lookup.as_named(found, context.source), plan))


async def preview(context: PullContext) -> Preview:
    found = await _copy_or(context, lambda *given: _preview_download(context, *given))
    if isinstance(found, Preview):
        return found
    if context.request.form == "original":
        return Preview(found.source, found.record.tensor_count, found.disk_bytes, 0)
    tensors = (await stored_plan(context, found, context.request.selection)).tensors
    return Preview(found.source, len(tensors), sum(each.info.nbytes for each in tensors), 0)


async def _copy_or(
    context: PullContext, from_origin: Callable[[SourceFiles, Request, list[Entry]], Awaitable[T]]
) -> Entry | T:
    try:
        copy = await find_copy(context)
    except NotCachedError:
        if not (snapshots := await find_snapshots(context)):
            raise

        async def read(offline: PullContext) -> T:
            async with offline.attempt() as files:
                return await from_origin(files, context.request, [])

        return await from_snapshots(context, snapshots, read)
    if copy and lookup.needs_no_origin(copy, context.source, context.request):
        return copy
    has_fallback = may_stand_in(context, copy)
    async with context.attempt([copy] if copy else [], has_fallback=has_fallback) as files:
        if good := copy and await confirm(context, copy, files):
            return good
        files.build_on(cached := await reuse.reusable_entries(context))
        return await if_published(
            context, files, context.request, lambda held: from_origin(files, held, cached)
        )


def describe_weights(weights: Weights) -> Description:
    """Blocks."""
    tensors = {t.name: TensorInfo(t.name, t.dtype, t.shape, t.nbytes) for t in weights.stored}
    facts = (weights.source, weights.source_format, tensors, weights.metadata, weights.graph)
    description = Description(*facts, weights.stale, ties=ties_of(weights))
    if isinstance(weights, Entry):
        return _with_files_of(weights, description)
    sizes = {os.path.basename(path): stamp[1] for path, stamp in weights.stamps.items() if stamp}
    files = {path: FileInfo(size, is_side=path in weights.files) for path, size in sizes.items()}
    return replace(description, files=files)


def _of_plan(source: str, plan: Plan) -> Description:
    tensors = {tensor.info.name: tensor.info for tensor in plan.tensors}
    # Equal reprs mean equal codecs, and not every codec has a hash.
    ties = find_ties((each.info, (each.pieces, repr(each.codec))) for each in plan.tensors)
    notes = plan.annotations
    return Description(source, plan.format, tensors, notes.metadata, notes.graph, ties=ties)


def _of_origin(
    files: SourceFiles, plan: Plan, main_file: SourceFile, used: list[SourceFile], listed: Listed
) -> Description:
    folder = folder_of(main_file.remote.reference)
    paths = {file: _shown_path(folder, file.remote.reference) for file in used}
    found = {path: FileInfo(listed[path], is_side=True) for path in sorted(side_candidates(listed))}
    for file, path in paths.items():
        remote = file.remote
        sha256 = remote.pinned_sha256 or _sha256(remote.version, file.held.get(0))
        found[path] = FileInfo(remote.size, sha256)
    shards = {}
    if _has_whole_shards(plan.format, paths[main_file]):
        homes = ((each.info.name, files_of(each)) for each in plan.tensors)
        shards = {name: paths[home[0]] for name, home in homes if len(set(home)) == 1}
    return replace(
        _of_plan(files.origin.source.display, plan),
        commit=files.origin.commit,
        files=found,
        main_file=paths[main_file] if len(set(paths.values())) == len(paths) else "",
        shards=shards,
    )


def _of_copy(entry: Entry, plan: Plan) -> Description:
    description = _of_plan(entry.source, plan)
    ties = ties_of(entry, description.tensors) if entry.record.is_mappable else description.ties
    return _with_files_of(entry, replace(description, stale=entry.stale, ties=ties))


def _with_files_of(entry: Entry, description: Description) -> Description:
    provenance, stored = entry.provenance, entry.record.files
    heads = {reference: dict(spans).get(0) for reference, spans in provenance.headers.items()}
    kept = {file.reference: file.sha256 for file in stored.values()}
    files = {
        path: FileInfo(stored[path].size, stored[path].sha256 or None, True) for path in entry.files
    }
    for reference in entry.weights_references:
        version = provenance.versions[reference]
        known = kept.get(reference) or provenance.sha256s.get(reference)
        sha256 = known or _sha256(version, heads.get(reference))
        files[_shown_path(entry.folder_reference, reference)] = FileInfo(version.size, sha256)
    main_file, shards = entry.main_path, {}
    if _has_whole_shards(entry.source_format, main_file):
        homes = _homes_in(entry, heads.get(entry.record.main_file))
        shards = {name: homes[name] for name in description.tensors if name in homes}
    if len(files) < len(entry.files) + len(entry.weights_references):
        main_file, shards = "", {}  # Files that differ only in their queries share a path.
    return replace(
        description, commit=entry.commit, files=files, main_file=main_file, shards=shards
    )


def _homes_in(entry: Entry, main_head: bytes | None) -> dict[str, str]:
    """Each tensor's file in the source. An npz knows that only from the index in its record."""
    if entry.record.format == "original":
        paths = list(entry.record.files)
        return {tensor.name: paths[tensor.file] for tensor in entry.stored}
    if not entry.main_path.endswith(_INDEX_SUFFIX):
        is_alone = len(entry.weights_references) == 1
        return dict.fromkeys(entry.table.names, entry.main_path) if is_alone else {}
    try:
        return msgspec.json.decode(main_head or b"", type=_Index).weight_map
    except ValueError:
        return {}


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def _has_whole_shards(source_format: str, main_path: str) -> bool:
    """Is each file a checkpoint in itself? If not, another may say what its bytes mean."""
    is_indexed = source_format in ("pytorch-zip", "pytorch-legacy") and main_path.endswith(
        _INDEX_SUFFIX
    )
    return is_indexed or source_format in ("safetensors", "gguf")


def _sha256(version: Version | None, head: bytes | None) -> str | None:
    """What the origin states, or that of a small file that was read whole, as an index is."""
    if version and version.digest and version.digest.meanings == ["sha256"]:
        return version.digest.hex
    is_whole = version and head and len(head) == version.size
    return hashlib.sha256(head or b"").hexdigest() if is_whole else None


def _shown_path(folder: str, reference: str) -> str:
    return path_in(folder, reference) or reference.partition("?")[0]


async def _preview_download(
    context: PullContext, files: SourceFiles, request: Request, cached: list[Entry]
) -> Preview:
    chosen = await choose(files, request, set())
    await files.find_on_disk()
    kept = [file.as_tensor() for file in chosen.kept]
    weights = kept if chosen.form == "original" else chosen.plan.tensors
    tensors = kept if chosen.form == "original" else weights + kept
    fingerprints = await in_thread(lambda: list(map(reuse.fingerprint_of, tensors)))
    reusable = await reuse.find_reusable(tensors, fingerprints, cached, files)
    spooled = {file: file.on_disk.size for file in files.by_reference.values() if file.on_disk}
    if files.origin.has_local_copies:
        present = [file for ref, file in files.by_reference.items() if ref not in files.absent]
        copies = await run_all(files.origin.local_copy(file.remote.reference) for file in present)
        spooled |= {file: 0 for file, copy in zip(present, copies, strict=True) if copy}
    if isinstance(origin := files.origin, PatchingOrigin):
        needed = list({file for tensor in tensors for file in files_of(tensor)})
        costs = await run_all(origin.patched_bytes(file.remote.reference) for file in needed)
        spooled |= {f: cost for f, cost in zip(needed, costs, strict=True) if cost is not None}
    download_bytes = sum(
        size for file, size in spooled.items() if not file.was_on_disk
    ) + distinct_bytes(
        piece
        for tensor, span in zip(tensors, reusable, strict=True)
        for piece in tensor.pieces
        if isinstance(piece, Piece) and not span and piece.source not in spooled
    )
    total_bytes = sum(tensor.info.nbytes for tensor in weights)
    return Preview(context.source.display, len(chosen.plan.tensors), total_bytes, download_bytes)
