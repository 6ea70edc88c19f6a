"""The only way from the daemon to the library's Client, so every pull passes the guard.

Pulls run on an event loop of their own. One pass over a hundred fast connections takes tens of
milliseconds, and planning a huge manifest takes longer: no HTTP request should wait for that.
"""

import asyncio
import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import msgspec

from fetchd.api.client import Client
from fetchd.cache.store import Cache
from fetchd.config import Settings
from fetchd.daemon.guard import OriginGuard
from fetchd.daemon.problems import BusyError, ForbiddenError
from fetchd.errors import FetchdError
from fetchd.events import Event, OnEvent
from fetchd.model.description import Description, Preview
from fetchd.model.entry import Entry
from fetchd.model.request import Request
from fetchd.origins.source import Source, parse_source, source_for
from fetchd.pulls import lookup
from fetchd.runtime.threads import in_thread

T = TypeVar("T")
_Call = Callable[[Client], Coroutine[Any, Any, T]]

MAX_INSPECTIONS = 64  # Descriptions and previews under way at once.


class _LoopThread:
    """An event loop on a thread of its own."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="fetchd-pulls", daemon=True)
        self._thread.start()

    async def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Cancelling this cancels the coroutine, and waits until it has put its work away."""
        started: list[asyncio.Task[T]] = []
        ended: Future[asyncio.Task[T]] = Future()

        def start() -> None:
            started.append(asyncio.create_task(coroutine))
            started[0].add_done_callback(ended.set_result)

        def cancel() -> None:
            self._loop.call_soon_threadsafe(lambda: started[0].cancel())

        self._loop.call_soon_threadsafe(start)
        return (await in_thread(ended.result, stop=cancel)).result()

    async def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        await in_thread(self._thread.join)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()


class Puller:
    """Runs pulls, descriptions and previews with the library's Client, under the guard."""

    def __init__(self, settings: Settings) -> None:
        self._users = Counter[Client]()  # Every client that is open, and how many pulls use it.
        self.configure(settings)
        self._pull_loop = _LoopThread()
        self._inspections = asyncio.Semaphore(MAX_INSPECTIONS)

    def configure(self, settings: Settings) -> None:
        """Pulls that have begun finish under the settings that they began with."""
        settings = msgspec.structs.replace(settings, daemon=None)
        self._guard = OriginGuard(settings.allowed_prefixes)
        self._for_web = self._for_services = Client(settings=settings, guard=self._guard)
        self._for_registries = self._for_web
        if settings.allowed_prefixes:
            # The Hub and the buckets choose their own hosts: only the source's name is limited.
            self._for_services = Client(settings=settings, guard=OriginGuard())
            guard = self._guard.for_registries(settings.http_registries)
            self._for_registries = Client(settings=settings, guard=guard)
        self._users.update({self._for_web: 0, self._for_services: 0, self._for_registries: 0})

    @property
    def cache(self) -> Cache:
        return self._for_web.cache

    async def admit(self, request: Request) -> Source:
        """The request's source, unless the daemon may not pull it."""
        source = await asyncio.to_thread(parse_source, request.url)
        self._guard.check_source(source)
        if "Host" in request.headers:  # It could steer the daemon's credentials to another site.
            raise ForbiddenError("The daemon sets the Host header itself. Leave it out.")
        return source

    async def fetch(self, request: Request, on_event: OnEvent) -> Entry:
        loop = asyncio.get_running_loop()

        def tell(event: Event) -> None:
            loop.call_soon_threadsafe(on_event, event)

        return await self._run(request, lambda client: client.fetch(request, tell))

    async def describe(self, request: Request, for_digests: bool) -> Description:
        return await self._inspect(
            request, lambda client: client.describe_request(request, for_digests=for_digests)
        )

    async def preview(self, request: Request) -> Preview:
        return await self._inspect(request, lambda client: client.preview(request))

    async def _inspect(self, request: Request, call: _Call[T]) -> T:
        if self._inspections.locked():
            raise BusyError(f"{MAX_INSPECTIONS} sources are being looked at. Try again shortly.")
        async with self._inspections:
            return await self._run(request, call)

    async def _run(self, request: Request, call: _Call[T]) -> T:
        # A pull was admitted before, but the settings may have changed while it was queued.
        source = await self.admit(request)
        by_kind = {"web": self._for_web, "oci": self._for_registries}
        client = by_kind.get(source.kind, self._for_services)
        self._users[client] += 1
        try:
            return await self._pull_loop.run(call(client))
        finally:
            self._users[client] -= 1
            await self.close_unused()

    async def ping(self) -> None:
        """Returns unless the pulls' loop is stuck."""
        await self._pull_loop.run(asyncio.sleep(0))

    async def take_hit(self, request: Request) -> Entry | None:
        """The answer, if the cache has it and no origin needs asking."""
        await self.admit(request)
        return await asyncio.to_thread(lookup.take_hit, self.cache, request, self._for_web.settings)

    def pin_last_good(self, request: Request) -> str | None:
        """The id of the cached copy, fresh or not, if there is one. This blocks."""
        settings = self._for_web.settings
        with contextlib.suppress(FetchdError):
            if entry := lookup.find_copy(self.cache, source_for(request, settings), request):
                lookup.use(self.cache, entry, request, settings)
                return entry.id
        return None

    async def close_unused(self) -> None:
        current = (self._for_web, self._for_services, self._for_registries)
        unused = [each for each, users in self._users.items() if not (users or each in current)]
        for client in unused:
            del self._users[client]
        await asyncio.gather(*(self._pull_loop.run(client.close()) for client in unused))

    async def close(self) -> None:
        await asyncio.gather(*(self._pull_loop.run(client.close()) for client in self._users))
        await self._pull_loop.close()
