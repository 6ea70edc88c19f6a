"""Sends each request to what can answer it: the cache, a pull in this process, or the daemon.

A hit takes one trip to a thread, and imports nothing of the network.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from fetchd.api.keywords import RequestWithLock
from fetchd.api.progress import shown
from fetchd.api.singleflight import SharedPulls
from fetchd.cache.store import Cache
from fetchd.config import Settings
from fetchd.errors import StorageError, UsageError
from fetchd.events import Event, Finished, Notice, OnEvent
from fetchd.model.description import Description, Preview
from fetchd.model.entry import Entry, JustRemovedError
from fetchd.model.request import Request, Selection
from fetchd.net.urls import MASK
from fetchd.origins.registry import Origins
from fetchd.origins.source import Source, parse_source
from fetchd.pulls import lookup
from fetchd.pulls.lockfile import LockFile
from fetchd.runtime.threads import off_loop

if TYPE_CHECKING:
    from fetchd.net.connections import Guard
    from fetchd.pulls.context import PullContext
    from fetchd.remote.client import Daemon, RemoteCheckpoint

_RETRIES_AFTER_REMOVAL = 3


@dataclass(frozen=True)
class Call:
    """A request as its caller made it, with the cache that it is for and where its events go."""

    request: Request
    cache: Cache
    emit: OnEvent

    def asking(self, **fields: Any) -> Call:
        """The same call, with these fields of its request changed."""
        return Call(replace(self.request, **fields), self.cache, self.emit)

    def lock(self, otherwise: Path | None) -> Path | None:
        """Its own lock file, or else that of the settings."""
        return self.request.lock if isinstance(self.request, RequestWithLock) else otherwise


class Dispatcher:
    """Holds what calls share: connections, running pulls and the link to a daemon."""

    def __init__(self, settings: Settings, guard: Guard | None) -> None:
        # A call meets the lock once, so that a daemon's copy and a repair are not held to it.
        self._lock, self._settings = settings.lock, replace(settings, lock=None)
        self._origins = Origins(settings, guard)
        self._shared = SharedPulls()
        self._daemon: Daemon | None = None

    async def close(self) -> None:
        await self._shared.cancel_all()
        await self._origins.close()
        if self._daemon:
            await self._daemon.close()

    async def fetch(self, call: Call) -> Entry:
        call = await self._settled(call)
        async with shown(call.emit):
            if self._settings.daemon and self._is_for_daemon(await self._source(call)):
                return await self._fetch_through_daemon(call)
            return await self._fetch_here(call)

    async def fetch_tensors(self, call: Call) -> Entry:
        """An entry with the selected tensors and no others, in any form unless one is named."""
        request = call.request
        if request.format:
            with contextlib.suppress(StorageError):  # A read-only cache still loads what it holds.
                return await self.fetch(call)
        entry = await self.fetch(call.asking(format="any"))
        if request.selection in (entry.record.selection, Selection()):
            return entry
        return await off_loop(entry.showing, request.selection)

    async def describe(self, call: Call, *, for_digests: bool = False) -> Description:
        call = await self._settled(call)
        if self._is_for_daemon(source := await self._source(call)):
            description = await self._remote().describe(call.request, download=not for_digests)
            if description.stale:
                call.emit(Notice(source.display, "Using the daemon's copy, which may be stale."))
            return description
        from fetchd.pulls.describe import describe, describe_for_digests

        async with shown(call.emit), self._context(call, source, needs_weights=False) as context:
            return await (describe_for_digests if for_digests else describe)(context)

    async def preview(self, call: Call) -> Preview:
        call = await self._settled(call)
        if self._is_for_daemon(source := await self._source(call)):
            return await self._remote().preview(call.request)
        from fetchd.pulls.describe import preview

        async with self._context(call, source, needs_weights=False) as context:
            return await preview(context)

    async def repair(
        self,
        cache: Cache,
        entry: Entry,
        url: str | None,
        headers: Mapping[str, str],
        emit: OnEvent,
    ) -> Entry:
        from fetchd.cache.publish import Unannounced, settle
        from fetchd.pulls.pull import pull_again

        def prepare() -> tuple[Request, bool, list[str]]:
            named = None if url is None or parse_source(url).is_id else url
            may_move_on = bool(named) and cache.is_current(entry)
            cache.touch(entry)
            request = self._request_to_repair(entry, named, headers)
            return request, may_move_on and "id" not in cache.pins_of(entry), cache.ids()

        def conclude(fetched: Entry) -> Entry:
            try:
                return settle(cache, entry, fetched, may_move_on)
            finally:
                if fetched.id not in known and not cache.is_current(fetched):
                    cache.remove_unless(fetched, lambda: cache.is_pinned(fetched))

        request, may_move_on, known = await off_loop(prepare)
        call = Call(request, Unannounced(cache.root, self._settings.max_size), emit)
        fetched = await pull_again(self._context(call, await self._source(call)))
        return fetched if fetched.id == entry.id else await off_loop(conclude, fetched)

    def _request_to_repair(
        self, entry: Entry, url: str | None, headers: Mapping[str, str]
    ) -> Request:
        record, selection = entry.record, entry.record.selection
        if url is None and MASK in record.source:
            message = f"To repair {entry.id}, give its source again: the cache keeps no query."
            raise UsageError(message, url=record.source)
        if self._settings.offline:
            raise UsageError("A repair needs the origin, and fetchd is set to be offline.")
        request = Request(url or record.source, record.format, selection.include, selection.exclude)
        request = replace(request, files=tuple(record.files), without=record.without)
        return replace(request, headers=headers, refresh=True).cleaned()

    async def _fetch_here(self, call: Call) -> Entry:
        for _ in range(_RETRIES_AFTER_REMOVAL):
            with contextlib.suppress(JustRemovedError):
                return await self._fetch_once(call)
        return await self._fetch_once(call)

    async def _fetch_once(self, call: Call) -> Entry:
        request, cache, settings = call.request, call.cache, self._settings

        def look_up() -> tuple[Source, Entry | None]:
            return lookup.source_of(request, settings), lookup.take_hit(cache, request, settings)

        source, entry = await off_loop(look_up)
        if entry:
            call.emit(Finished(source.display, entry.id, "up to date", 0))
            return entry
        unpinned = msgspec.json.encode(replace(request, pin=False), order="sorted")
        entry = await self._shared.join(
            (cache.root, unpinned, source),
            lambda to_all: self._pull(Call(request, cache, to_all), source),
            call.emit,
        )
        await off_loop(lookup.use, cache, entry, request, settings)
        return entry

    async def _pull(self, call: Call, source: Source) -> Entry:
        from fetchd import fleet
        from fetchd.pulls.locked_commit import KeepingNewer, current_if_latest
        from fetchd.pulls.pull import pull

        if not (call.request.manifest and call.request.manifest.commit):
            return await pull(self._context(call, source), fleet.fetch)
        cache = KeepingNewer(call.cache.root, self._settings.max_size)
        opening = self._context(Call(call.request, cache, call.emit), source)
        return await pull(opening, current_if_latest(fleet.fetch, call.cache))

    async def _fetch_through_daemon(self, call: Call) -> Entry:
        held: list[Finished] = []  # A pull is not over before its copy is here.

        def pass_on(event: Event) -> None:
            if isinstance(event, Finished):
                held.append(event)
            else:
                call.emit(event)

        def as_the_original(event: Event) -> None:
            pass_on(replace(event, url=held[0].url))

        remote = await self._remote().pull(call.request, pass_on)
        entry = remote.entry or remote.as_original(
            await self._copy(remote, Call(remote.request.cleaned(), call.cache, as_the_original))
        )
        call.emit(replace(held[0], id=entry.id))
        return entry

    async def _copy(self, remote: RemoteCheckpoint, call: Call) -> Entry:
        if remote.report["format"] != "original":
            return await self._fetch_here(call)
        from fetchd.remote.originals import copy_originals

        record = await self._remote().record(remote.report["id"])
        return await copy_originals(self._context(call, await self._source(call)), record)

    def _context(
        self, call: Call, source: Source, *, needs_weights: bool = True
    ) -> AbstractAsyncContextManager[PullContext]:
        from fetchd.pulls.context import open_context

        return open_context(
            self._settings,
            call.cache,
            self._origins,
            call.request,
            source,
            call.emit,
            needs_weights=needs_weights,
        )

    async def _source(self, call: Call) -> Source:
        """Telling what a source is can read the disk: it may be a path, or need a profile."""
        return await off_loop(lookup.source_of, call.request, self._settings)

    def _is_for_daemon(self, source: Source) -> bool:
        """A daemon takes no local source, so those are always read here."""
        return self._settings.daemon is not None and not source.is_local

    def _remote(self) -> Daemon:
        from fetchd.remote.client import Daemon

        self._daemon = self._daemon or Daemon(self._settings)
        return self._daemon

    async def _settled(self, call: Call) -> Call:
        """A caller's `refresh` outranks the `offline` of the settings."""
        request, lock = call.request, call.lock(self._lock)
        if isinstance(request, RequestWithLock):
            request = request.request()
        if lock and not request.manifest:
            request = await off_loop(lambda: LockFile(lock).hold(request))
        offline = request.offline or (self._settings.offline and not request.refresh)
        return Call(replace(request, offline=offline).cleaned(), call.cache, call.emit)
