"""Answers about a checkpoint that need its headers alone: `show` and `--dry-run`."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from fetchd.errors import NotCachedError
from fetchd.formats.checks import distinct_bytes
from fetchd.model.description import Description, Preview
from fetchd.model.entry import Entry
from fetchd.model.plan import Piece, Plan
from fetchd.model.request import Request
from fetchd.pulls import lookup, reuse
from fetchd.pulls.adopt import find_snapshots, from_snapshots
from fetchd.pulls.choose import choose
from fetchd.pulls.context import PullContext
from fetchd.pulls.convert import stored_plan
from fetchd.pulls.discover import find_plan
from fetchd.pulls.patches import PatchingOrigin
from fetchd.pulls.published import if_published
from fetchd.pulls.pull import confirm, find_copy
from fetchd.pulls.revalidate import may_stand_in
from fetchd.pulls.source_files import SourceFiles, files_of
from fetchd.runtime.threads import in_thread, run_all

T = TypeVar("T")


async def describe(context: PullContext) -> Description:
    async def from_origin(files: SourceFiles, request: Request, _: list[Entry]) -> Description:
        return _description(context.source.display, (await find_plan(files, request)).plan)

    found = await _copy_or(context, from_origin)
    if isinstance(found, Description):
        return found
    plan = await stored_plan(context, found, context.request.selection)
    return await in_thread(lambda: _description(found.source, plan, stale=found.stale))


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


def _description(source: str, plan: Plan, *, stale: bool = False) -> Description:
    tensors = {tensor.info.name: tensor.info for tensor in plan.tensors}
    notes = plan.annotations
    return Description(source, plan.format, tensors, notes.metadata, notes.graph, stale)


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
