"""From a source to its plan: finding the entry file, reading it, and adding the side files."""

import asyncio

import msgspec

from fetchd.errors import FetchdError, FormatError, IntegrityError, NotFoundError, means_absent
from fetchd.formats.detect import read_plan
from fetchd.model.plan import Piece, Plan, PlannedTensor
from fetchd.model.request import Request
from fetchd.model.tasks import run_all
from fetchd.model.tensors import TensorInfo
from fetchd.transfer.files import Files, SourceFile
from fetchd.transfer.folder_config import configured_entry

_MAX_SUSPECT_BYTES = 64 << 20  # Fetched only to learn why a header makes no sense.


class Found(msgspec.Struct, frozen=True):
    entry: SourceFile  # The file that the source led to.
    plan: Plan


async def find_plan(files: Files, request: Request) -> Found:
    origin = files.origin
    await origin.resolve()
    failure: FetchdError | None = None
    if named := await origin.entry_file():
        try:
            return await _read(files, named, request)
        except FetchdError as error:
            # Without its last slash, a folder gives a redirect, a listing, 403 or 404.
            is_about_it = error.url == origin.shown(named)
            if not (is_about_it and (means_absent(error) or isinstance(error, FormatError))):
                raise
            failure = error
        files.drop(named)
    return await _try_folder(files, request, failure)


async def _try_folder(files: Files, request: Request, as_file: FetchdError | None) -> Found:
    """No failure but absence moves on to the next name."""
    if configured := await configured_entry(files):
        return await _read(files, configured, request)
    references = await files.origin.folder_entries()
    failures = [as_file] if as_file else []
    # The commonest name costs no other request. The file of weights waits for the names that
    # outrank it, because to ask an origin without ranges for it is to download it.
    for batch in (references[:1], references[1:3], references[3:]):
        try:
            found = await _first_present(files, batch, request, failures)
        except FormatError as error:  # If both are, the server gives its one page for every path.
            raise as_file if isinstance(as_file, FormatError) else error from None
        if found:
            return await _read(files, found, request)
    telling = [failure for failure in failures if not isinstance(failure, NotFoundError)]
    if telling or not references:
        raise (telling or failures)[0]
    url, names = files.origin.source.display, ", ".join(map(files.origin.name, references))
    status = failures[0].status
    raise NotFoundError(
        f"No checkpoint was found at {url}{f' (HTTP {status})' if status else ''}. "
        f"As a folder it has none of {names}. Check the source, or name the entry file.",
        url=url,
        status=status,
    )


async def _first_present(
    files: Files, references: list[str], request: Request, failures: list[FetchdError]
) -> str | None:
    """Asks for all at once. What becomes of those after the first that exists does not count."""
    probes = {ref: asyncio.create_task(_pinned(files, ref, request).open()) for ref in references}
    try:
        for reference in references:
            try:
                await probes.pop(reference)
            except FetchdError as error:
                if not means_absent(error):
                    raise
                failures.append(error)
            else:
                return reference
        return None
    finally:
        for probe in probes.values():
            probe.cancel()
        await asyncio.gather(*probes.values(), return_exceptions=True)
        for reference in probes:
            files.drop(reference)


def _pinned(files: Files, reference: str, request: Request) -> SourceFile:
    file = files.get(reference)
    file.pin(request.sha256)
    return file


async def _read(files: Files, reference: str, request: Request) -> Found:
    entry, selection = _pinned(files, reference, request), request.selection
    keeps_bodies = files.keeps_bodies
    await entry.open()
    files.keeps_bodies = keeps_bodies and selection.is_everything  # Other shards may not be needed.
    try:
        plan = await read_plan(entry, selection.matcher())
    except FetchdError as error:
        if type(error) in (FormatError, IntegrityError):
            await _rule_out_damage(files, error.url)
        raise
    finally:
        files.keeps_bodies = keeps_bodies
    names = [tensor.info.name for tensor in plan.tensors] + plan.skipped
    selection.choose(names, files.origin.source.display)
    return Found(entry, plan)


async def _rule_out_damage(files: Files, blamed_url: str | None) -> None:
    """A header is read before its file's digest can be checked. If that fails, it is the cause."""
    suspects = [f for f in files.by_reference.values() if f.was_read and f.remote.awaits_check]
    room = _MAX_SUSPECT_BYTES
    for file in sorted(suspects, key=lambda file: file.url != blamed_url):
        size = file.remote.size
        if size is not None and size <= room:
            room -= size
            await file.spool()


async def plan_side_files(
    files: Files, found: Found, required: tuple[str, ...], optional: set[str]
) -> list[PlannedTensor]:
    """Each side file as a tensor of bytes, so that it takes the same path as any other."""
    beside = found.plan.entry if isinstance(found.plan.entry, SourceFile) else found.entry
    reference = beside.remote.reference
    names = sorted({*required, *optional, *await files.origin.default_side_files(reference)})

    async def plan_one(name: str) -> PlannedTensor | None:
        file = files.get(files.origin.join(reference, name, literal=True))
        try:
            size = await file.size()
        except FetchdError as error:
            if name in required or not means_absent(error):
                raise
            files.absent.discard(file.remote.reference)
            return None
        return PlannedTensor(TensorInfo(name, "uint8", (size,), size), (Piece(file, 0, size),))

    return list(filter(None, await run_all(map(plan_one, names))))
