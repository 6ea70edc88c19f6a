"""What `get` means by a source, before its globs add files or leave some out."""

import posixpath
from dataclasses import dataclass, field

from fetchd.errors import (
    AuthError,
    FetchdError,
    FormatError,
    NotFoundError,
    UsageError,
    means_absent,
)
from fetchd.model import contents
from fetchd.model.contents import WeightSet
from fetchd.model.impostors import PageError
from fetchd.model.manifest import is_glob, path_in, pick
from fetchd.model.plan import Plan
from fetchd.model.request import Request
from fetchd.origins import companions
from fetchd.origins.source import MAIN_NAMES
from fetchd.pulls.folder import Folder
from fetchd.pulls.named import NO_PLAN, follow, names_in
from fetchd.pulls.search import CONFIG, Search, as_prefix
from fetchd.pulls.source_files import SourceFiles
from fetchd.runtime.threads import in_thread, run_all

_MAX_CHOICES_SHOWN = 60


@dataclass
class Found:
    """Files by their paths in a folder."""

    folder: Folder
    main: str
    weights: dict[str, str]  # With their references, which a manifest may give a query.
    sides: list[str] = field(default_factory=list)
    plan: Plan = NO_PLAN
    is_folder: bool = True  # The source named it.
    has_companions: bool = True
    was_a_choice: bool = False  # Other globs would have led to other weights.


async def find_originals(files: SourceFiles, request: Request) -> Found:
    return await _Finder(files, request).run()


async def add_companions(files: SourceFiles, found: Found, *, may_search: bool) -> None:
    """On the Hub they cost no search. A named file has them only if its folder could mean it."""
    origin, folder = files.origin, found.folder
    found.sides = await origin.default_side_files(folder.reference_of(found.main))
    is_named_so = contents.is_safetensors(found.main) or found.main in contents.PICKLE_NAMES
    is_model = is_named_so or bool(origin.source.main_name)
    if origin.source.has_revisions:
        if found.is_folder:
            await folder.read_listing()
    elif not may_search:
        found.has_companions = not (found.is_folder or is_model)
    elif found.is_folder or is_model:
        if found.is_folder:
            await folder.read_listing()
        found.sides += await folder.side_files()


class _Finder:
    def __init__(self, files: SourceFiles, request: Request) -> None:
        self._files = files
        self._origin = files.origin
        self._request = request

    async def run(self) -> Found:
        await self._origin.resolve()
        try:
            return await self._file_or_folder()
        except FetchdError as error:
            return await self._of_named(await as_prefix(self._files, error))

    async def _file_or_folder(self) -> Found:
        origin = self._origin
        if not (named := await origin.main_file()):
            return await self._of_folder(None)
        file = self._files.get(named)
        file.pin(self._request.sha256)
        try:
            await file.open(keeps_body=self._files.mode.needs_weights)
        except FetchdError as error:
            # Without its last slash, a folder gives a redirect, a page, 403 or 404.
            may_be_folder = means_absent(error) or isinstance(error, PageError)
            if not (may_be_folder and await origin.may_be_folder()):
                raise
            self._files.drop(named)
            return await self._of_folder(error)
        return await self._of_named(named)

    async def _of_named(self, named: str) -> Found:
        folder = Folder.of_file(self._files, named)
        if self._origin.source.has_revisions and named.endswith(".onnx"):
            await folder.read_listing()
        found = await self._of_file(folder, named)
        found.is_folder = False
        await add_companions(self._files, found, may_search=self._request.companions)
        return found

    async def _of_file(self, folder: Folder, reference: str) -> Found:
        def is_wanted(each: str) -> bool:
            return self._is_wanted(path_in(folder.reference, each) or "")

        file = self._files.get(reference)
        (main,) = names_in(folder.reference, [reference], file.url)
        neighbours = folder.beside(main) if main.endswith(".onnx") else None
        named = await follow(self._files, file, self._request, is_wanted, neighbours)
        names = await in_thread(lambda: names_in(folder.reference, named.references, file.url))
        return Found(folder, main, names, plan=named.plan)

    def _is_wanted(self, path: str) -> bool:
        return not self._request.without or bool(pick([path], (), (), self._request.without))

    async def _of_folder(self, as_file: FetchdError | None) -> Found:
        has_globs = self._request.files or self._request.without
        search = Search(self._files, self._is_wanted, opens_choices=not has_globs)
        folder = search.folder
        await folder.read_listing()
        if folder.is_listed and (found := await self._of_pipeline(folder)):
            return found
        sets = await search.run()
        is_first = search.configured or any(each.paths[0] in MAIN_NAMES for each in sets)
        found = None if folder.is_listed or is_first else await self._of_pipeline(folder)
        found = found or await self._as_pulled(search, sets) or await self._by_names(search)
        if found is None:
            raise self._nothing_in(folder, as_file)
        projectors = set(filter(companions.is_projector, folder.sizes)) - found.weights.keys()
        if projectors and not projectors & pick((), projectors, self._request.files, ()):
            message = companions.left_out_notice(self._origin.source.display, projectors)
            self._origin.requester.report.notice(message)
        return found

    async def _as_pulled(self, search: Search, sets: list[WeightSet]) -> Found | None:
        """The checkpoint that `pull` would read, so that each form can supply the other."""
        files, origin, folder = self._files, self._origin, search.folder
        if configured := search.configured:
            found = await self._of_file(Folder.of_file(files, configured), configured)
        elif len(sets) != 1 or sets[0].lacks_index or "/" in sets[0].name:
            return None
        elif await in_thread(lambda: search.is_all_that_get_takes(sets[0])):
            found = await self._of_set(folder, sets[0], wants_plan=True)
        else:
            return None
        search.report_passed_over()
        await add_companions(files, found, may_search=True)
        if search.has_read_config and found.folder.reference == folder.reference:
            found.sides.append(CONFIG)
        others = {*contents.visible(folder.sizes)} - {*found.weights, *found.sides, "README.md"}
        if others and not (origin.may_be_model or self._request.files):
            origin.requester.report.notice(
                f"{origin.source.display} also holds {contents.listed(others)}. "
                "To take everything, add --with '*'."
            )
        return found

    async def _of_pipeline(self, folder: Folder) -> Found | None:
        sets, rest = await folder.parts(companions.PIPELINE_INDEX)
        if not sets:
            return None
        found = await self._of_sets(folder, sets)
        found.main = companions.PIPELINE_INDEX
        found.sides = [found.main, *rest]
        return found

    async def _by_names(self, search: Search) -> Found | None:
        """A folder in which `pull` finds no one model: a choice, weights that fetchd cannot read,
        modules alone, or no weights at all."""
        folder = search.folder

        def likely_sets() -> list[WeightSet]:
            """What was passed over may be weights of an unknown format, if no others are here."""
            sets = [each for each in contents.weight_sets(folder.sizes) if not each.is_doubtful]
            sound = [each for each in sets if each.paths[0] not in search.passed_over]
            if any("/" not in each.name for each in sound):
                return sound
            return [each for each in sets if not each.name.endswith(".json")]

        sets = await in_thread(likely_sets)
        if not self._origin.may_be_model or contents.is_data(folder.sizes, sets):
            return await self._of_other_files(folder)
        sides = await folder.side_files()
        modules, in_modules = await folder.parts(companions.MODULE_INDEX)
        parts = {posixpath.dirname(each.name) for each in modules}
        sets = [each for each in sets if posixpath.dirname(each.name) not in parts]
        best = await in_thread(lambda: contents.best_sets(sets))
        taken = await in_thread(lambda: self._settle(folder, sets, best)) if best[1:] else best
        found = await self._of_sets(folder, [*taken, *modules])
        homes = {posixpath.dirname(each.name) for each in taken} - {""}
        beside = (
            p for p in folder.sizes if posixpath.dirname(p) in homes and companions.is_side_file(p)
        )
        found.sides = [*sides, *in_modules, *beside]
        found.was_a_choice = len(best) > 1
        return found

    async def _of_other_files(self, folder: Folder) -> Found | None:
        if folder.is_listed:
            paths = await in_thread(lambda: sorted(contents.visible(folder.sizes)))
        elif paths := await folder.side_files():
            self._origin.requester.report.notice(
                f"{self._origin.source.display} does not list its files, and has no weights under "
                "a usual name. Name any others with --with."
            )
        else:
            paths = await folder.look_for(self._request.files)
        if not paths:
            return None
        names = await in_thread(lambda: {path: folder.reference_of(path) for path in paths})
        return Found(folder, paths[0], names)

    async def _of_sets(self, folder: Folder, sets: list[WeightSet]) -> Found:
        """With no plan, since no load of the folder may take them for its checkpoint."""
        each = await run_all(self._of_set(folder, one, wants_plan=False) for one in sets)
        names = {name: reference for one in each for name, reference in one.weights.items()}
        return Found(folder, each[0].main if each else "", names)

    async def _of_set(self, folder: Folder, one: WeightSet, *, wants_plan: bool) -> Found:
        first = one.paths[0]
        found = Found(folder, first, {})
        if wants_plan or first.endswith((".json", ".onnx", "checkpoint")):
            found = await self._of_file(folder, folder.reference_of(first))
        # An index knows its shards better than their names do.
        paths = one.paths[:1] if first.endswith(".json") else one.paths
        found.weights = {path: folder.reference_of(path) for path in paths} | found.weights
        return found

    def _settle(
        self, folder: Folder, sets: list[WeightSet], best: list[WeightSet]
    ) -> list[WeightSet]:
        """The sets that the globs pick. Raises, with the choices, if they leave it open."""
        request, url = self._request, self._origin.source.display
        require_matches(folder, request, url)
        picked = pick((), folder.sizes, request.files, request.without)
        if taken := [each for each in sets if picked.intersection(each.paths)]:
            return taken
        left = [each for each in best if all(map(self._is_wanted, each.paths))]
        if len(left) <= 1 or self._origin.stated_files:  # A manifest has made the choice.
            return left
        shown = [_with_size(each, folder) for each in left[:_MAX_CHOICES_SHOWN]]
        more = f" and {len(left) - len(shown)} more" if len(left) > len(shown) else ""
        raise UsageError(
            f"{url} holds several sets of weights: {', '.join(shown)}{more}. Choose with --with, "
            f"as in --with '{left[0].paths[0]}', or take everything with --with '*'.",
            url=url,
        )

    def _nothing_in(self, folder: Folder, as_file: FetchdError | None) -> FetchdError:
        url = self._origin.source.display
        failures = [*filter(None, [as_file]), *folder.refusals]
        if telling := [each for each in failures if isinstance(each, AuthError | FormatError)]:
            return telling[0]
        if as_file:
            return as_file
        reason = "There is no such folder, or it is empty. Check the source"
        if not folder.is_listed:
            reason = (
                "It does not list its files, and has no weights, config or tokenizer under a usual "
                "name. Check the source, or name a file"
            )
        if not folder.sizes and (doubt := self._origin.source.doubt):
            reason = doubt.removesuffix(".")
        status = failures[0].status if failures else None
        return NotFoundError(f"No files were found at {url}. {reason}.", url=url, status=status)


def require_matches(folder: Folder, request: Request, url: str) -> None:
    """Blocks for as long as a listing is long."""
    for glob in filter(is_glob, request.files):
        if not folder.is_listed:
            message = f"{url} does not list its files, so {glob!r} cannot be matched."
            raise UsageError(f"{message} Name each file with --with.", url=url)
        if not pick((), folder.sizes, [glob], ()):
            message = (
                f"No file in {url} matches {glob!r}. It holds {contents.listed(folder.sizes)}."
            )
            raise NotFoundError(message, url=url)


def _with_size(one: WeightSet, folder: Folder) -> str:
    size = sum(folder.sizes.get(path) or 0 for path in one.paths)
    return f"{one.paths[0]} ({size / 1e6:,.0f} MB)" if size >= 1e6 else one.paths[0]
