"""Which of a source's files an entry is made from, and which it keeps as they are."""

import contextlib
import os
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from fetchd.errors import FetchdError, FormatError, NotFoundError, UsageError, means_absent
from fetchd.model.manifest import is_glob, path_in, pick, split_only
from fetchd.model.plan import Piece, Plan
from fetchd.model.request import Form, Request, sha256_pins_nothing
from fetchd.origins.base import Listed
from fetchd.origins.companions import PIPELINE_INDEX
from fetchd.origins.hub.names import parse_uri
from fetchd.pulls.discover import Discovered, find_plan, read_main
from fetchd.pulls.folder import Folder
from fetchd.pulls.named import NO_PLAN, names_in, references_used
from fetchd.pulls.originals import (
    Found,
    add_companions,
    find_originals,
    require_matches,
)
from fetchd.pulls.search import CONFIG
from fetchd.pulls.source_files import SourceFile, SourceFiles
from fetchd.runtime.threads import in_thread, run_all
from fetchd.write.draft import KeptFile, is_mappable

# As a usual path. No entry holds it, so one answers only the request that it was made for.
_ASK_THE_ORIGIN = ""
_MAX_NAME_BYTES = 255


@dataclass(frozen=True)
class Chosen:
    form: Form
    main_file: SourceFile
    plan: Plan  # NO_PLAN if no tensors can be read from these files.
    kept: list[KeptFile]
    folder: str  # The reference of the folder that their names are in.
    is_folder: bool  # The source named that folder, and not the main file.
    has_companions: bool  # The config and tokenizer that the folder has were looked for, and kept.
    usual: list[str]  # What `get` would take with no globs.
    listing: Listed | None = None  # Every file in the folder, if the origin lists them.


async def choose(files: SourceFiles, request: Request, carried: set[str]) -> Chosen:
    """`carried`: the side files of the earlier version, which stay if the origin still has them."""
    if request.alone:
        return await _alone(files, request)
    if request.format == "original":
        return await _for_get(files, request)
    return await _for_tensors(files, request, carried)


async def _alone(files: SourceFiles, request: Request) -> Chosen:
    """Whatever its bytes are. With the plan of safetensors, an npz can supply the file."""
    origin = files.origin
    await origin.resolve()
    source = origin.source
    # The Hub would be asked for a listing, to tell a file from a folder, and it rations those.
    reference = parse_uri(source.url).path if source.has_revisions else await origin.main_file()
    if not reference or source.is_folder:
        raise UsageError(f"{source.display} is not a file.", url=source.display)
    file, folder, plan = files.get(reference), Folder.of_file(files, reference), NO_PLAN
    file.pin(request.sha256)
    await file.open(keeps_body=True)
    (name,) = names_in(folder.reference, [reference], file.url)
    if name.endswith(".safetensors"):
        with contextlib.suppress(FormatError):
            plan = (await read_main(files, reference, request)).plan
    _forget_others(files, {reference})
    kept = [KeptFile(name, Piece(file, 0, await file.size()), reference, is_side=False)]
    return Chosen("original", file, plan, kept, folder.reference, False, False, [_ASK_THE_ORIGIN])


async def _for_get(files: SourceFiles, request: Request) -> Chosen:
    found, url = await find_originals(files, request), files.origin.source.display
    if request.sha256 and len(found.weights) > 1:
        raise sha256_pins_nothing(url)
    folder, usual = found.folder, {*found.weights, *found.sides, *files.origin.stated_files}
    if any(map(is_glob, request.files)):
        await folder.read_listing()

    def picked() -> set[str]:
        require_matches(folder, request, url)
        return pick(usual, folder.sizes, request.files, request.without)

    names = await in_thread(picked)
    if not (names if found.is_folder else found.main in names):
        flag = "--only" if split_only(request.without)[0] else "--without"
        raise UsageError(f"{flag} leaves out all that {url} names.", url=url)
    if found.main in names:
        folder.file(found.main).pin(request.sha256)
    elif request.sha256:
        raise UsageError(f"--sha256 pins {found.main}, which --without leaves out.", url=url)
    kept = await _keep(files, found, names, request)
    if not kept:
        raise NotFoundError(f"{url} has none of the files that were asked for.", url=url)
    main = next((file for file in kept if file.name == found.main), kept[0])
    _forget_others(files, {file.reference for file in kept})
    usual -= names - {file.name for file in kept}
    return Chosen(
        "original",
        files.get(main.reference),
        found.plan if names >= found.weights.keys() else NO_PLAN,
        kept,
        folder.reference,
        found.is_folder,
        found.has_companions and not request.without,
        [_ASK_THE_ORIGIN] if found.was_a_choice else sorted(usual),
        folder.listing,
    )


async def _for_tensors(files: SourceFiles, request: Request, carried: set[str]) -> Chosen:
    discovered = await find_plan(files, request)
    main_file, plan = discovered.main_file, discovered.plan
    beside = (plan.main_file if isinstance(plan.main_file, SourceFile) else main_file).remote
    search, used = discovered.search, references_used(files, main_file)
    folder = Folder.of_file(files, beside.reference)
    folder = search.folder if search and search.folder.reference == folder.reference else folder
    if request.sha256 and any(files.get(each).is_named for each in used):
        raise sha256_pins_nothing(files.origin.source.display)
    found = Found(folder, files.origin.name(beside.reference), {}, plan=plan)
    found.is_folder = await files.origin.main_file() != main_file.remote.reference
    await add_companions(files, found, may_search=request.companions)
    usual = {*filter(None, (path_in(folder.reference, each) for each in used)), *found.sides}
    if CONFIG in usual and not folder.file(CONFIG).is_named and found.is_folder:
        found.sides.append(CONFIG)  # The search has read it.
    get_takes_more = await _get_takes_more(discovered, folder, usual)
    form = request.form
    if request.format == "any" and request.selection.is_everything and not get_takes_more:
        found.weights = await in_thread(lambda: _mappable_files(files, found, used))
        form = "original" if found.weights else form
    names = {*request.files, *(usual if found.weights else [*carried, *found.sides])}
    kept = await _keep(files, found, names, request)
    _forget_others(files, used | {file.reference for file in kept})
    usual -= names - {file.name for file in kept}
    return Chosen(
        form,
        main_file,
        plan,
        kept,
        folder.reference,
        found.is_folder,
        found.has_companions,
        [_ASK_THE_ORIGIN] if get_takes_more else sorted({*usual, *files.origin.stated_files}),
        folder.listing,
    )


async def _get_takes_more(discovered: Discovered, folder: Folder, read: set[str]) -> bool:
    """Is the checkpoint only a part of what `get` makes of its folder?"""
    if PIPELINE_INDEX in folder.sizes and (await folder.parts(PIPELINE_INDEX))[0]:
        return True
    if not (search := discovered.search) or not (weights := discovered.weights):
        return False
    is_whole = weights.paths[0].endswith(".json") or read.issuperset(weights.paths)
    return not (is_whole and await in_thread(lambda: search.is_all_that_get_takes(weights)))


def _mappable_files(files: SourceFiles, found: Found, used: set[str]) -> dict[str, str]:
    """The files that a load can use as they lie, or none if it needs an npz."""
    with contextlib.suppress(FormatError):
        names = names_in(found.folder.reference, used, "")
        _refuse_clashes(files, names)
        whole = [KeptFile(name, Piece(files.get(ref), 0, 0), ref) for name, ref in names.items()]
        if is_mappable(found.plan, whole):
            return names
    return {}


async def _keep(
    files: SourceFiles, found: Found, names: Collection[str], request: Request
) -> list[KeptFile]:
    """A side file that was not asked for by name may turn out to be absent."""
    sides, asked = set(found.sides), set(request.files)

    async def keep(name: str) -> KeptFile | None:
        reference = found.weights.get(name) or found.folder.reference_of(name)
        file, is_side = files.get(reference), name in sides or name not in found.weights
        try:
            if file.remote.size is None:
                await file.open(keeps_body=files.mode.needs_weights)
            return KeptFile(name, Piece(file, 0, await file.size()), reference, is_side)
        except FetchdError as error:
            if name in asked or not (is_side and means_absent(error)):
                raise
            files.drop(reference)
            return None

    await in_thread(lambda: _refuse_clashes(files, names))
    return list(filter(None, await run_all(map(keep, sorted(names)))))


def _forget_others(files: SourceFiles, needed: set[str]) -> None:
    """They were only looked at, or an earlier version had them. What is absent still counts."""
    for reference in files.by_reference.keys() - needed - files.absent:
        files.drop(reference)


def _refuse_clashes(files: SourceFiles, names: Collection[str]) -> None:
    """Blocks. An origin can have names that no one folder on this disk can hold."""
    url, folded = files.origin.source.display, dict[str, str]()

    def refusal(reason: str) -> FormatError:
        return FormatError(f"{url} has {reason}. Leave one out with --without.", url=url)

    for name in sorted(names):
        parts = name.split("/")
        if any(len(part.encode()) > _MAX_NAME_BYTES for part in parts):
            message = f"{url} has a file whose name is too long for a disk: {name!r}."
            raise FormatError(f"{message} Leave it out with --without.", url=url)
        for count in range(1, len(parts)):
            if (parent := "/".join(parts[:count])) in names:
                raise refusal(f"both a file {parent!r} and a folder of that name, with {name!r}")
        other = folded.setdefault(unicodedata.normalize("NFC", name).casefold(), name)
        if other != name and _ignores_case(files.workspace.open().journal.parent):
            raise refusal(f"{other!r} and {name!r}, which are one name on the cache's disk")


def _ignores_case(folder: Path) -> bool:
    other = str(folder).swapcase()
    return os.path.exists(other) and os.path.samefile(folder, other)
