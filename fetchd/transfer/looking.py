"""Answers about a checkpoint that need its headers alone: `show` and `--dry-run`."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from fetchd.model.description import Description, Preview
from fetchd.model.entry import Entry
from fetchd.model.plan import Piece, Plan
from fetchd.transfer import lookup
from fetchd.transfer.files import Files
from fetchd.transfer.planning import Found, find_plan, plan_side_files
from fetchd.transfer.pull import Pull
from fetchd.transfer.reuse import find_donations, recipe_of

T = TypeVar("T")


async def describe_source(pull: Pull) -> Description:
    async def from_origin(files: Files) -> Description:
        return _description(pull.source.display, (await _plan(pull, files)).plan)

    found = await _copy_or(pull, from_origin)
    if isinstance(found, Description):
        return found
    return _description(found.source, found.plan(pull.request.selection), stale=found.stale)


async def preview_pull(pull: Pull) -> Preview:
    found = await _copy_or(pull, lambda files: _preview_download(pull, files))
    if isinstance(found, Preview):
        return found
    tensors = found.plan(pull.request.selection).tensors
    return Preview(found.source, len(tensors), sum(each.info.nbytes for each in tensors), 0)


async def _copy_or(pull: Pull, from_origin: Callable[[Files], Awaitable[T]]) -> Entry | T:
    with pull.tidying():
        copy = pull.find_copy()
        if copy and lookup.needs_no_origin(copy, pull.source, pull.request):
            return copy
        async with pull.attempt(copy) as files:
            return (copy and await pull.revalidated(copy, files)) or await from_origin(files)


async def _plan(pull: Pull, files: Files) -> Found:
    files.headers_only, files.workspace.publishes = True, False
    return await find_plan(files, pull.request)


def _description(source: str, plan: Plan, *, stale: bool = False) -> Description:
    tensors = {tensor.info.name: tensor.info for tensor in plan.tensors}
    notes = plan.annotations
    return Description(source, plan.format, tensors, notes.metadata, notes.graph, stale)


async def _preview_download(pull: Pull, files: Files) -> Preview:
    found = await _plan(pull, files)
    weights = found.plan.tensors
    tensors = weights + await plan_side_files(files, found, pull.request.files, set())
    donations = await find_donations(tensors, list(map(recipe_of, tensors)), pull.donors(), files)
    spooled = {file: file.on_disk.size for file in files.by_reference.values() if file.on_disk}
    download_bytes = sum(spooled.values()) + sum(
        piece.stop - piece.start
        for tensor, donation in zip(tensors, donations, strict=True)
        for piece in tensor.pieces
        if isinstance(piece, Piece) and not donation and piece.source not in spooled
    )
    total_bytes = sum(tensor.info.nbytes for tensor in weights)
    return Preview(pull.source.display, len(weights), total_bytes, download_bytes)
