"""A folder at an origin: listed where the origin allows it, and otherwise asked name by name."""

import contextlib
import posixpath
from collections.abc import Iterable

from fetchd.errors import FetchdError, FormatError, NotFoundError, means_absent
from fetchd.formats.checks import fetch_json, unless_absent
from fetchd.model import contents
from fetchd.model.impostors import PageError
from fetchd.model.publication import LATEST, awaits_manifest
from fetchd.origins import companions
from fetchd.origins.base import Listed
from fetchd.pulls.source_files import SourceFile, SourceFiles
from fetchd.runtime.threads import in_thread, run_all


class Folder:
    """What one attempt at a pull knows of a folder's files."""

    def __init__(self, files: SourceFiles, reference: str) -> None:
        self.reference = reference
        self.sizes: Listed = {}  # Of the files that are known to be there.
        self.is_listed = False  # They are all that there are.
        self.refusals: list[FetchdError] = []  # Of the names that were asked for in vain.
        self._files = files
        self._asked: set[str] = set()

    @classmethod
    def of_file(cls, files: SourceFiles, reference: str) -> "Folder":
        return cls(files, reference[: reference.rfind("/") + 1])

    @property
    def listing(self) -> Listed | None:
        return self.sizes if self.is_listed else None

    def reference_of(self, path: str) -> str:
        return self._files.origin.join(self.reference, path, literal=True)

    def file(self, path: str) -> SourceFile:
        return self._files.get(self.reference_of(path))

    def beside(self, path: str) -> list[str] | None:
        """The listed paths in a file's folder, from there."""
        start = path[: path.rfind("/") + 1]
        inside = (each.removeprefix(start) for each in self.sizes if each.startswith(start))
        return list(inside) if self.is_listed else None

    async def read_listing(self) -> None:
        if not self.is_listed:
            listed = await self._files.origin.list_files(self.reference)
            if listed and awaits_manifest(listed):  # A blob would pass for the whole version.
                url = self._files.origin.source.display
                raise NotFoundError(
                    f"{url} has no {LATEST}, so no latest version. A push to it may still be "
                    "running. If one was stopped, run it again.",
                    url=url,
                )
            if listed is not None:
                self.sizes, self.is_listed = listed, True

    async def look_for(self, paths: Iterable[str], *, keeps_body: bool = False) -> list[str]:
        """Those that are there, in their order."""
        paths = list(dict.fromkeys(paths))
        if not self.is_listed:
            await run_all(self._ask(path, keeps_body) for path in paths if path not in self._asked)
        return [path for path in paths if path in self.sizes]

    def forget(self, path: str) -> None:
        """Act as if it had never been asked for."""
        if path in self._asked:
            self._asked.remove(path)
            self.sizes.pop(path, None)
            self._files.drop(self.reference_of(path))

    async def side_files(self) -> list[str]:
        """The config and the tokenizer."""
        await self.look_for(companions.SIDE_NAMES, keeps_body=self._files.mode.needs_weights)
        if not self.is_listed:
            await self.parts(companions.MODULE_INDEX)
        candidates = await in_thread(lambda: companions.side_candidates(self.sizes))
        taken = companions.small_enough({path: self.sizes[path] for path in candidates})
        if too_large := {*candidates} - {*taken}:
            origin = self._files.origin
            message = companions.left_out_notice(origin.shown(self.reference), too_large)
            origin.requester.report.notice(message)
        return taken

    async def parts(self, index: str) -> tuple[list[contents.WeightSet], list[str]]:
        """The weights and the other files of the subfolders that an index names."""
        document = None
        if await self.look_for([index]):
            with contextlib.suppress(FormatError):  # It may be another library's.
                document = await unless_absent(fetch_json(self.file(index)))
        parts = companions.parts_in(document)
        await self.look_for(
            posixpath.join(part, name)
            for part, kind in parts.items()
            for name in companions.names_in_part(kind)
        )
        found = await in_thread(lambda: [companions.part_of(self.sizes, part) for part in parts])
        return [each for each, _ in found if each], [path for _, rest in found for path in rest]

    async def _ask(self, path: str, keeps_body: bool) -> None:
        self._asked.add(path)
        file = self.file(path)
        try:
            await file.open(keeps_body=keeps_body)
        except FetchdError as error:
            # Some servers answer every name that they lack with one page, or with a 400 or 401.
            if isinstance(error, PageError) or (self.sizes and error.status in (400, 401)):
                is_candidate = isinstance(error, PageError) and contents.has_checkpoint_name(path)
                (self._files.pass_over if is_candidate else self._files.drop)(file.remote.reference)
            elif not means_absent(error):
                raise
            self.refusals.append(error)
        else:
            self.sizes[path] = file.remote.size
