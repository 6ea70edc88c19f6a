"""Finds the checkpoint that a folder means: by the rules for names, and then by content.

The search moves on from a file that is absent, or is plainly something else, such as an HTML page
or another program's JSON. It fails at one that is damaged, empty or a Git LFS pointer, since the
next file may hold other weights.
"""

import asyncio
import contextlib
import posixpath
import re
from collections.abc import Callable, Sequence

from fetchd.errors import FetchdError, FormatError, means_absent
from fetchd.formats.checks import fetch_json, unless_absent
from fetchd.formats.registry import read_any
from fetchd.formats.sniff import HEAD_BYTES, maybe_identify, starts_as
from fetchd.formats.transformers_config import weights_in
from fetchd.model import contents
from fetchd.model.contents import WeightSet
from fetchd.model.formats import BY_NAME
from fetchd.model.impostors import NoCheckpointError, PageError
from fetchd.origins.base import Origin
from fetchd.origins.companions import PIPELINE_INDEX
from fetchd.origins.source import MAIN_NAMES
from fetchd.pulls.folder import Folder
from fetchd.pulls.source_files import SourceFile, SourceFiles
from fetchd.runtime.threads import in_thread, run_all

CONFIG = "config.json"

_MAX_CHOICES_OPENED = 16
_SURE_MANIFEST = re.compile(rb'"(weight_map|weightsManifest|modelTopology|net_params|shape)"\s*:')
_TEXT = re.compile(rb"(?:[\t\n\r -~]|[\xc2-\xf4](?:[\x80-\xbf]{1,3}|\Z))++")


async def is_no_checkpoint(file: SourceFile, *, keeps_body: bool = False) -> bool:
    """Is it plainly something else? What may be a damaged checkpoint is not, since to pass over
    that would give other weights than were meant. So is not an empty file, or an LFS pointer."""
    try:
        await file.open(keeps_body=keeps_body)
        head = await file.read(0, HEAD_BYTES)
        file.remote.refuse_impostor(head)  # A copy on disk has not been through that check.
    except PageError:
        return True
    if (found := maybe_identify(head)) is None:
        return bool(head) and (contents.has_vague_name(file.name) or bool(_TEXT.fullmatch(head)))
    if found.name != "json" or _SURE_MANIFEST.search(head):
        return False
    try:
        await fetch_json(file)
    except FormatError:
        return contents.has_vague_name(file.name)
    try:
        await read_any(file, lambda _: False)
    except FormatError as error:
        return isinstance(error, NoCheckpointError) and error.url == file.url
    return False


def maybe_bundle_index(origin: Origin) -> str | None:
    """TensorFlow names a checkpoint by the prefix of its files, which is itself no file."""
    prefix = origin.folder.removesuffix("/")
    name = posixpath.basename(prefix)
    is_other_file = contents.has_checkpoint_name(name) and not name.endswith(".ckpt")
    if origin.source.is_folder or is_other_file or not prefix:
        return None
    return f"{prefix}.index"


async def as_prefix(files: SourceFiles, failure: FetchdError) -> str:
    """For a source that has led nowhere: the index of the bundle that it names, or that error."""
    index = maybe_bundle_index(files.origin)
    if index and means_absent(failure) and not failure.variable:
        head = await unless_absent(files.get(index).read(0, HEAD_BYTES))
        if starts_as(BY_NAME["tensorflow"], head or b""):
            return index
    raise failure


class Search:
    """One search of the source as a folder. Files that `is_wanted` refuses are never opened."""

    def __init__(
        self,
        files: SourceFiles,
        is_wanted: Callable[[str], bool] = lambda _: True,
        *,
        opens_choices: bool = True,
    ) -> None:
        self.folder = Folder(files, files.origin.folder)
        self.configured: str | None = None  # The reference of the weights that the config names.
        self.has_read_config = False
        self.passed_over: list[str] = []
        self._files = files
        self._is_wanted = is_wanted
        self._opens_choices = opens_choices
        # Release 0.1.0 had one order for the Hub and one for the rest, and both still hold.
        self._is_hub = files.origin.has_commits

    async def run(self) -> list[WeightSet]:
        """More than one is a choice for the user. None also if the weights are `configured`."""
        folder, stated = self.folder, self._files.origin.stated_main_file
        if stated and "/" not in stated and stated != PIPELINE_INDEX:
            await folder.read_listing()
            self.configured = folder.reference_of(stated)
            return []
        if not self._is_hub and (first := await self._first_of(MAIN_NAMES, (1, 3))):
            return first
        await folder.read_listing()
        await self._read_config()
        if self.configured:
            return []
        if folder.is_listed:
            return await self._best_listed()
        if self._is_hub:  # It rations requests, so the commonest names go first here too.
            return await self._first_of(contents.USUAL_NAMES, (1, 3, 7))
        others = [name for name in contents.USUAL_NAMES if name not in MAIN_NAMES]
        if usual := await self._first_of(others, ()):
            return usual
        shown = await self._files.origin.names_on_page(folder.reference)
        folder.sizes = dict.fromkeys(shown) | folder.sizes
        return await self._best_listed()

    def is_all_that_get_takes(self, one: WeightSet) -> bool:
        """Blocks. Or is it a file among others, which `pull` can read all the same?"""
        if contents.is_plainly_a_model(one):
            return True
        return self._files.origin.may_be_model and not contents.is_data(self.folder.sizes, [one])

    def report_passed_over(self) -> None:
        """Other programs' JSON and data under such names are too common to be worth a word."""
        origin = self._files.origin
        for path in self.passed_over:
            if not (path.endswith(".json") or contents.has_vague_name(path)):
                url = origin.shown(self.folder.reference_of(path))
                origin.requester.report.notice(f"{url} is no checkpoint, so it is passed over.")

    async def _read_config(self) -> None:
        """It costs a round trip, which a listing of just one checkpoint spares."""
        folder, config = self.folder, None
        if folder.is_listed:
            sets = await in_thread(lambda: contents.weight_sets(folder.sizes))
            names = [each.name for each in sets if contents.is_safetensors(each.name)]
            if not names or (len(names) == 1 and "/" not in names[0]):
                return
        if await folder.look_for([CONFIG]):
            self.has_read_config = True
            with contextlib.suppress(FormatError):  # It may be another library's.
                config = await unless_absent(fetch_json(folder.file(CONFIG)))
        if name := weights_in(config):
            self.configured = folder.reference_of(name)

    async def _best_listed(self) -> list[WeightSet]:
        def best_left() -> list[WeightSet]:
            sets = contents.weight_sets(self.folder.sizes.keys() - self.passed_over)
            return contents.best_sets(sets, prefers_arrays=self._is_hub)

        while True:
            best = await in_thread(best_left)
            if len(best) > (_MAX_CHOICES_OPENED if self._opens_choices else 1):
                return best
            whole = [each.paths[0] for each in best if not each.lacks_index]
            here = [path for path in whole if "/" not in path and path in self.folder.sizes]
            if len(best) > 1:
                strangers = await run_all(map(self._passes_over_choice, here))
            else:
                strangers = [await self._passes_over(path) for path in here]
            if not any(strangers):
                return best

    async def _first_of(self, names: Sequence[str], cuts: tuple[int, ...]) -> list[WeightSet]:
        """Names are asked for in batches. A file of weights waits for the names that outrank it,
        because to ask an origin without ranges for it is to download it."""
        for start, stop in zip((0, *cuts), (*cuts, None), strict=True):
            if path := await self._first_in_batch(names[start:stop], keeps_body=bool(cuts)):
                return [contents.set_of(path)]
        return []

    async def _first_in_batch(self, names: Sequence[str], *, keeps_body: bool) -> str | None:
        """No failure but absence moves on. What becomes of the later names does not count."""
        folder = self.folder

        async def is_there(name: str) -> bool:
            keeps = keeps_body and self._files.mode.needs_weights and self._is_wanted(name)
            return bool(await folder.look_for([name], keeps_body=keeps))

        probes = {name: asyncio.create_task(is_there(name)) for name in names}
        try:
            for name in names:
                if await probes.pop(name) and not await self._passes_over(name):
                    return name
            return None
        finally:
            for probe in probes.values():
                probe.cancel()
            await asyncio.gather(*probes.values(), return_exceptions=True)
            for name in probes:
                folder.forget(name)

    async def _passes_over(self, path: str) -> bool:
        if not self._is_wanted(path):
            return False
        file, keeps_body = self.folder.file(path), self._files.mode.needs_weights
        if is_stranger := await is_no_checkpoint(file, keeps_body=keeps_body):
            self._pass_over(path)
        return is_stranger

    async def _passes_over_choice(self, path: str) -> bool:
        """Only the one that the user chooses has to be sound."""
        is_stranger = False
        with contextlib.suppress(FetchdError):
            is_stranger = self._is_wanted(path) and await is_no_checkpoint(self.folder.file(path))
        if is_stranger:
            self._pass_over(path)
        return is_stranger

    def _pass_over(self, path: str) -> None:
        self.passed_over.append(path)
        self._files.pass_over(self.folder.reference_of(path))
