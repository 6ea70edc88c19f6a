"""From a source to its plan: finding the main file, and reading it."""

import contextlib

import msgspec

from fetchd.errors import (
    FetchdError,
    FormatError,
    IntegrityError,
    NotFoundError,
    UsageError,
    means_absent,
)
from fetchd.formats.registry import read_plan
from fetchd.model.contents import USUAL_NAMES, WeightSet, listed
from fetchd.model.impostors import NoCheckpointError, PageError
from fetchd.model.plan import Plan
from fetchd.model.request import Request
from fetchd.pulls.search import Search, as_prefix, maybe_bundle_index
from fetchd.pulls.source_files import SourceFile, SourceFiles
from fetchd.runtime.threads import in_thread

_MAX_SUSPECT_BYTES = 64 << 20  # Fetched only to learn why a header makes no sense.


class Discovered(msgspec.Struct, frozen=True):
    """What a source turned out to be."""

    main_file: SourceFile  # The file that the source led to.
    plan: Plan
    search: Search | None = None  # If that found it in a folder, by any rule but a config's word.
    weights: WeightSet | None = None  # What the search found.


async def find_plan(files: SourceFiles, request: Request) -> Discovered:
    await files.origin.resolve()
    try:
        return await _file_or_folder(files, request)
    except FetchdError as error:
        return await read_main(files, await as_prefix(files, error), request)


async def _file_or_folder(files: SourceFiles, request: Request) -> Discovered:
    origin = files.origin
    failure: FetchdError | None = None
    if named := await origin.main_file():
        try:
            return await read_main(files, named, request)
        except FetchdError as error:
            # Without its last slash, a folder gives a redirect, a listing, 403 or 404.
            is_about_it = error.url == origin.shown(named)
            if not (is_about_it and (means_absent(error) or isinstance(error, FormatError))):
                raise
            if not await origin.may_be_folder():
                raise
            failure = error
        files.drop(named)
    return await _in_folder(files, request, failure)


async def _in_folder(
    files: SourceFiles, request: Request, as_file: FetchdError | None
) -> Discovered:
    origin, search = files.origin, Search(files)
    sets, folder = await search.run(), search.folder
    if search.configured:
        return await read_main(files, search.configured, request)
    if not sets:
        raise await _nothing_in(files, request, search, as_file)
    url, first = origin.source.display, sets[0].paths[0]
    if all(each.lacks_index for each in sets):
        raise NotFoundError(
            f"{url} holds shards of a checkpoint, such as {first}, and no index that lists them "
            "all. Its upload may be unfinished. To get only what one shard holds, name it.",
            url=url,
        )
    if sets[1:] or "/" in first:
        are_deeper = all("/" in each.name for each in sets)
        state = "has its checkpoints in subfolders" if are_deeper else "holds several checkpoints"
        choices = listed(origin.shown(folder.reference_of(each.paths[0])) for each in sets)
        raise UsageError(f"{url} {state}. Name one: {choices}.", url=url)
    found = await read_main(files, folder.reference_of(first), request)
    search.report_passed_over()
    return Discovered(found.main_file, found.plan, search, sets[0])


async def _nothing_in(
    files: SourceFiles, request: Request, search: Search, as_file: FetchdError | None
) -> FetchdError:
    folder, url = search.folder, files.origin.source.display
    failures = [*filter(None, [as_file]), *folder.refusals]
    if search.passed_over and not isinstance(as_file, FormatError):
        # Its reader says what it is.
        await read_main(files, folder.reference_of(search.passed_over[0]), request)
    if telling := [each for each in failures if not isinstance(each, NotFoundError)]:
        return telling[0]
    status = failures[0].status if failures else None
    if not folder.sizes and (doubt := files.origin.source.doubt):
        return NotFoundError(f"Nothing was found at {url}. {doubt}", url=url, status=status)
    if folder.is_listed:
        state = f"It holds {listed(folder.sizes)}" if folder.sizes else "It is absent or empty"
    else:
        state = "It has no listing that shows one"
    return NotFoundError(
        f"No checkpoint was found at {url}{f' (HTTP {status})' if status else ''}. {state}, and "
        "has no model.safetensors, pytorch_model.bin, model.json or the like. "
        "Check the source, or name the main file.",
        url=url,
        status=status,
    )


async def leads_to(files: SourceFiles, reference: str) -> bool:
    """Could the source mean this file? Only one with an unusual name costs a search."""
    origin = files.origin
    if reference in (await origin.main_file(), maybe_bundle_index(origin)):
        return True
    if not await origin.may_be_folder():
        return False
    if reference in (origin.folder + name for name in USUAL_NAMES):
        return True
    with contextlib.suppress(FetchdError):
        sets = await (search := Search(files)).run()
        found = [search.folder.reference_of(each.paths[0]) for each in sets]
        return [reference] in (found, [search.configured])
    return False


async def read_main(files: SourceFiles, reference: str, request: Request) -> Discovered:
    main_file, selection = files.get(reference), request.selection
    main_file.pin(request.sha256)
    await main_file.open(keeps_body=files.mode.needs_weights)
    try:
        plan = await read_plan(main_file, selection.matcher())
    except FetchdError as error:
        if type(error) in (FormatError, NoCheckpointError, PageError, IntegrityError):
            await _rule_out_damage(files, error.url)
        raise
    names = [tensor.info.name for tensor in plan.tensors] + plan.skipped
    if not selection.is_everything:
        await in_thread(lambda: selection.choose(names, files.origin.source.display))
    for notice in plan.notices:
        files.origin.requester.report.notice(notice)
    return Discovered(main_file, plan)


async def _rule_out_damage(files: SourceFiles, blamed_url: str | None) -> None:
    """A header is read before its file's digest can be checked. If that fails, it is the cause."""
    suspects = [f for f in files.by_reference.values() if f.was_read and f.awaits_check]
    room = _MAX_SUSPECT_BYTES
    for file in sorted(suspects, key=lambda file: file.url != blamed_url):
        size = file.remote.size
        if file.on_disk:
            await file.check_on_disk()
        elif size is not None and size <= room:
            room -= size
            await file.spool()
