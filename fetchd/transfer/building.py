"""One attempt at a download: from the source to a published entry."""

import time

from fetchd.cache.store import Cache
from fetchd.errors import StorageError
from fetchd.model.entry import Entry, Key, Provenance, Record
from fetchd.model.plan import Piece, PlannedTensor
from fetchd.model.request import Request
from fetchd.model.tasks import in_thread
from fetchd.origins.sources import ENTRY_NAMES
from fetchd.transfer.assembly import Assembly, file_of
from fetchd.transfer.draft import Draft, encoded
from fetchd.transfer.files import Files
from fetchd.transfer.freshness import fresh_until, require_one_version
from fetchd.transfer.planning import find_plan, plan_side_files
from fetchd.transfer.reuse import copy_donations, find_donations, open_for, recipe_of
from fetchd.transfer.workspace import Workspace

_MAX_STORED_HEADER_BYTES = 8 << 20


async def download_entry(
    cache: Cache, key: Key, request: Request, files: Files, donors: list[Entry]
) -> Entry:
    workspace, origin = files.workspace, files.origin
    files.keeps_bodies = True
    files.resumable = (await in_thread(lambda: workspace.journal)).versions
    found = await find_plan(files, request)
    carried = {name for donor in donors if donor.record.key == key for name in donor.record.files}
    sides = await plan_side_files(files, found, request.files, carried)
    files.keeps_bodies = False
    stored, plan = request.format or "npz", found.plan
    draft = await in_thread(lambda: Draft(workspace.staging, stored, plan, sides))
    tensors = [*plan.tensors, *sides]
    await _require_space(workspace, draft.size, tensors)

    recipes = await in_thread(lambda: list(map(recipe_of, tensors)))
    donations = await find_donations(tensors, recipes, donors, files)
    slots = await in_thread(draft.open)
    async with draft.output.flushing():
        await copy_donations(slots, donations)
        assembly = await in_thread(
            lambda: Assembly(workspace, slots, found.entry, not plan.skipped)
        )
        await _require_space(workspace, draft.size + assembly.spool_bytes, tensors)
        await assembly.run()
    versions = files.versions()
    await require_one_version(files, versions)

    entry_file = found.entry.remote
    weights = {
        file_of(p).remote for each in plan.tensors for p in each.pieces if isinstance(p, Piece)
    }
    digest = entry_file.digest
    stated_sha256 = digest.hex if digest and digest.algorithm == "sha256" else None
    name = origin.name(entry_file.reference)

    def finish() -> Entry:
        record = Record(
            id="",
            key=key,
            source=origin.source.display,
            used_credentials=origin.contact.used_credentials,
            entry_file=entry_file.reference,
            entry_name=name if name in ENTRY_NAMES else "",
            commit=origin.commit,
            source_format=plan.format,
            format=stored,
            selection=request.selection,
            sha256=(request.sha256 or stated_sha256) if entry_file.is_checked else None,
            is_one_file=sum(not version.absent for version in versions.values()) == 1,
            digests_checked=all(file.is_checked for file in weights or [entry_file]),
            created_at=time.time(),
            fresh_until=fresh_until(versions),
            provenance=encoded(Provenance(versions, recipes[: len(plan.tensors)], _headers(files))),
            **draft.contents(recipes),
        )
        return draft.publish(cache, record)

    return await in_thread(finish)


async def _require_space(workspace: Workspace, size: int, tensors: list[PlannedTensor]) -> None:
    try:
        await workspace.require_space(size, workspace.staging.folder)
    except StorageError:  # A wrong shape in a manifest is the likelier cause: let its shard tell.
        largest = max(tensors, key=lambda tensor: tensor.info.nbytes, default=None)
        for piece in largest.pieces if largest else ():
            if largest and isinstance(piece, Piece):
                await open_for(file_of(piece), largest.info.name)
        raise


def _headers(files: Files) -> dict[str, list[tuple[int, bytes]]]:
    """What the plan was read from, so that an unchanged manifest need not be fetched again."""
    headers, room = {}, _MAX_STORED_HEADER_BYTES
    for reference, file in files.by_reference.items():
        spans = file.held.values()
        may_hold_secrets = file.is_manifest and any(b"?" in each or b"@" in each for each in spans)
        size = sum(map(len, spans))
        if file.was_read and not may_hold_secrets and size <= room:
            headers[reference], room = list(file.held.items()), room - size
    return headers
