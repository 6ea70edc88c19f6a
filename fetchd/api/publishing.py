"""Brings a push its files, and the earlier files that its patches start from.

A publisher finds those as any follower does: in its cache, as an entry of the destination.
"""

import contextlib
import dataclasses
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from fetchd.api.dispatch import Call, Dispatcher
from fetchd.api.loads import Loads
from fetchd.cache import staging
from fetchd.cache.removal import open_entry
from fetchd.cache.store import Cache
from fetchd.config import Settings
from fetchd.errors import FetchdError, StorageError, UsageError
from fetchd.events import OnEvent, Progress, Reporter
from fetchd.model.entry import Entry, Key
from fetchd.model.manifest import path_in
from fetchd.model.plan import Plan
from fetchd.model.publication import Publication, StoredBlob
from fetchd.model.request import Request
from fetchd.origins.registry import Origins
from fetchd.origins.source import Source, source_for
from fetchd.publishing.folder import FolderTarget
from fetchd.publishing.patches import make_patches, patchable
from fetchd.publishing.push import Files, Published, PushOptions, contents_of_entry, push_files
from fetchd.publishing.registry import open_target
from fetchd.publishing.shards import write_shards
from fetchd.publishing.target import Content, Target
from fetchd.pulls.choose import choose
from fetchd.pulls.consistency import require_one_version
from fetchd.pulls.context import PullContext, open_context
from fetchd.pulls.pull import pull
from fetchd.pulls.workspace import Workspace
from fetchd.runtime.disk import storage_errors
from fetchd.runtime.threads import in_thread, run_all, thread_exit_stack, usable_cores

_FILES_HASHED_AT_ONCE = 8


@dataclass(frozen=True)
class Publisher:
    """One push. `held` keeps the entries that it reads from eviction."""

    settings: Settings
    call: Call
    target: Target
    options: PushOptions
    origins: Origins
    workspace: Workspace
    held: contextlib.ExitStack

    async def push(self, dispatcher: Dispatcher) -> Published:
        if source := await Loads(self.settings, dispatcher).maybe_local(_unformed(self.call)):
            return await self._push_in_place(source)
        entry = await dispatcher.fetch(self.call)
        return await self._push_own(await self._contents(entry), entry.main_path)

    async def publish(self, plan: Plan) -> Published:
        if not plan.tensors:
            raise UsageError("There are no tensors to publish.")
        size = sum(tensor.info.nbytes for tensor in plan.tensors)
        await in_thread(self.workspace.open)
        await in_thread(lambda: self.workspace.require_space(size))
        files = await write_shards(plan, self._new_path)
        return await self._push_own(files, next(iter(files)))

    async def _push_in_place(self, source: Source) -> Published:
        """Local files are sent from where they lie."""
        request = self.call.request.cleaned()
        if await in_thread(lambda: _is_same_folder(source.url, self.target.url)):
            raise UsageError(
                f"{source.display} cannot be its own destination. Name another folder."
            )
        async with (
            self._context(request, source, self.call.emit, needs_weights=False) as context,
            context.attempt() as files,
        ):
            chosen = await choose(files, request, set())
            await run_all(files.get(file.reference).open() for file in chosen.kept)
            jobs = (_content_of(Path(file.reference)) for file in chosen.kept)
            contents = await run_all(jobs, min(_FILES_HASHED_AT_ONCE, usable_cores()))
            await require_one_version(files)
        by_name = {file.name: each for file, each in zip(chosen.kept, contents, strict=True)}
        main_file = path_in(chosen.folder, chosen.main_file.remote.reference) or ""
        return await self._push_files(by_name, main_file)

    async def _push_own(self, files: Files, main_file: str) -> Published:
        """Files that nobody edits are linked into the cache, to spare the next push a download."""
        done = await self._push_files(files, main_file)
        is_at_hand = isinstance(self.target, FolderTarget) and self.options.full_every == 1
        if not is_at_hand:
            with contextlib.suppress(FetchdError):
                await self._pull({f.blob.sha256: f.path for f in files.values()}, done.sha256)
        return done

    async def _push_files(self, files: Files, main_file: str) -> Published:
        report = Reporter(self.target.url, self.call.emit)
        report.emit(Progress(report.url, 0, None))  # Patches come first, and take a while.
        return await push_files(self.target, files, main_file, self.options, self._patches, report)

    async def _patches(self, previous: Publication, files: Files) -> Files:
        paths = await in_thread(lambda: patchable(previous, files))
        try:
            bases = await self._bases(previous, [*paths.values()]) if paths else {}
            stated = previous.manifest.files
            sound = {was: base for was, base in bases.items() if base.blob == stated.get(was)}
            pairs = {path: (sound[was], files[path]) for path, was in paths.items() if was in sound}
            return await make_patches(pairs, self._new_path)
        except FetchdError as error:
            Reporter(self.target.url, self.call.emit).notice(f"No patch was made. {error}")
            return {}

    async def _bases(self, previous: Publication, paths: list[str]) -> Files:
        target, manifest = self.target, previous.manifest
        if not isinstance(target, FolderTarget) or self.options.full_every > 1 or manifest.unsent:
            return await self._contents(await self._pull({}))
        keys = (StoredBlob.of(manifest.files[path], path).key for path in paths)
        found = await run_all((_content_of(target.root / k) for k in keys), _FILES_HASHED_AT_ONCE)
        return dict(zip(paths, found, strict=True))

    async def _pull(self, seeds: Mapping[str, Path], sha256: str | None = None) -> Entry:
        """The destination's latest version."""
        request = Request(self.target.url, "original", sha256=sha256)
        source = await in_thread(lambda: source_for(request, self.settings))

        @contextlib.asynccontextmanager
        async def opening() -> AsyncIterator[PullContext]:
            async with self._context(request, source, lambda _: None) as context:
                yield dataclasses.replace(context, seeds=seeds)

        return await pull(opening())

    def _context(
        self, request: Request, source: Source, emit: OnEvent, *, needs_weights: bool = True
    ) -> AbstractAsyncContextManager[PullContext]:
        settings, cache = self.settings, self.call.cache
        return open_context(
            settings, cache, self.origins, request, source, emit, needs_weights=needs_weights
        )

    async def _contents(self, entry: Entry) -> Files:
        await in_thread(lambda: self.held.enter_context(open_entry(entry)))
        return contents_of_entry(entry)

    def _new_path(self) -> Path:
        return self.workspace.open().scratch_path()


@contextlib.asynccontextmanager
async def open_publisher(
    settings: Settings, call: Call, destination: str, options: PushOptions
) -> AsyncIterator[Publisher]:
    """Whatever is wrong with the arguments shows before anything is fetched."""
    async with contextlib.AsyncExitStack() as stack:
        target = await in_thread(lambda: open_target(destination, settings, call.emit))
        stack.push_async_callback(target.close)
        origins = Origins(settings, None)
        stack.push_async_callback(origins.close)
        held = await stack.enter_async_context(thread_exit_stack())
        await in_thread(lambda: _sweep_killed(call.cache))
        key = Key(os.urandom(12).hex(), os.urandom(12).hex())
        workspace = Workspace(settings, call.cache, key, target.url, publishes=False)
        held.callback(lambda: workspace.close(keeps_work=False) if workspace.is_open else None)
        with storage_errors(call.cache.root):
            yield Publisher(settings, call, target, options.checked(), origins, workspace, held)


def _sweep_killed(cache: Cache) -> None:
    """A killed push leaves a whole model behind. Without a journal, nothing can resume that."""
    with contextlib.suppress(StorageError, OSError):
        for folder in filter(staging.is_abandoned, staging.all_folders(cache)):
            if not staging.Staging(folder).journal.exists():
                staging.sweep(folder)


def _is_same_folder(one: str, other: str) -> bool:
    return os.path.isdir(other) and os.path.realpath(one) == os.path.realpath(other)


def _unformed(call: Call) -> Call:
    """As a load would ask, which is what decides if a source can be read in place."""
    return dataclasses.replace(call, request=replace(call.request, format=None, without=()))


async def _content_of(path: Path) -> Content:
    return await in_thread(lambda: Content.of(path))
