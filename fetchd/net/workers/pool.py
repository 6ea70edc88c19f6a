"""A client's workers: when they start, how many, and which gets a request.

They are only ever a faster way. Whatever none can take at this moment goes through aiohttp.
"""

import asyncio
import functools
import math
import os
import socket
import sys
import time
from collections.abc import Callable, Mapping

from aiohttp import BasicAuth
from aiohttp.abc import AbstractResolver
from yarl import URL

from fetchd.config import Settings
from fetchd.errors import FetchdError
from fetchd.net.requester import Workload
from fetchd.net.workers.messages import IDLE_SECONDS, Address, Declined, Fields, Route
from fetchd.net.workers.worker import Worker, WorkerExchange
from fetchd.runtime.threads import usable_cores

_BYTES_PER_WORKER = 128 << 20  # Starting one costs what receiving about 100 MB does.
_MIN_MEAN_EXTENT_BYTES = 128 << 10  # Below this, the orders cost more than the bytes.
_MAX_WORKERS = 8
_SHUNNED_SECONDS = 60
_ADDRESS_SECONDS = 10


def workers_for(workload: Workload, cores: int) -> int:
    """Half the cores are left for the kernel's part, for digests and for the event loop."""
    if workload.size < workload.extents * _MIN_MEAN_EXTENT_BYTES:
        return 0
    return min(workload.size // _BYTES_PER_WORKER, max(1, cores // 2), _MAX_WORKERS)


class WorkerPool:
    """Starts workers for the pulls that gain from them, and ends them when none is left."""

    def __init__(
        self, settings: Settings, resolver: Callable[[], AbstractResolver], max_connections: int
    ) -> None:
        """A worker has at most so many connections in use, each with a file, and as many idle."""
        self._settings = settings
        self._resolver = functools.cache(resolver)
        self._max_connections = max_connections
        self._cores = usable_cores()
        self._workers: list[Worker] = []
        self._lives: set[asyncio.Task[None]] = set()
        self._addresses: dict[tuple[str, int], asyncio.Task[tuple[Address, ...]]] = {}
        self._declined: set[Route] = set()
        self._shunned_until = 0.0
        self._retiring: asyncio.TimerHandle | None = None
        self._was_used = False

    def load(self) -> float:
        """The share of a core that the least busy worker uses. Infinite while all are starting."""
        loads = (each.load if each.exchanges else 0 for each in self._workers if each.is_ready)
        return min(loads, default=math.inf if self._workers else 0)

    async def get(
        self,
        url: URL,
        headers: Mapping[str, str],
        proxy: str | None,
        connect_seconds: float,
    ) -> WorkerExchange | None:
        via = URL(proxy) if proxy else url
        if proxy and via.scheme != "http":
            return None
        if self._settings.workers:
            for worker in list(self._workers):
                await worker.has_settled.wait()
        if not (addresses := await self._resolve(via.raw_host or "", via.port or 0)):
            return None
        route, target, fields = _request(url, via, headers, addresses)
        ready = (each for each in self._workers if each.is_ready)
        least_used = min(ready, key=lambda each: len(each.exchanges), default=None)
        if least_used is None or route in self._declined:
            return None
        if len(least_used.exchanges) >= self._max_connections:
            return None
        answer = await least_used.get(route, target, fields, connect_seconds)
        if not isinstance(answer, Declined):
            return answer
        if answer.is_lasting:
            self._declined.add(route)
        return None

    async def close(self) -> None:
        self._retire()
        await asyncio.gather(*self._lives, return_exceptions=True)

    def start_for(self, workload: Workload) -> bool:
        """Says whether workers should take a request of the pull that has this ahead of it."""
        settings = self._settings
        wanted = (
            workers_for(workload, self._cores) if settings.workers is None else settings.workers
        )
        if not (wanted and workload.extents and _runs_python(sys.executable or "")):
            return False
        while len(self._workers) < wanted and time.monotonic() >= self._shunned_until:
            worker = Worker(
                settings.ca_bundle, self._max_connections, settings.idle_timeout, self._lose
            )
            self._workers.append(worker)
            self._lives.add(worker.life)
            worker.life.add_done_callback(self._lives.discard)
        self._was_used = True
        if not self._retiring:
            self._retire_if_idle()
        return bool(self._workers)

    def _lose(self, worker: Worker) -> None:
        """Whatever ended it, such as a lack of memory, would likely end the next one too."""
        self._workers.remove(worker)
        self._shunned_until = time.monotonic() + _SHUNNED_SECONDS

    def _retire_if_idle(self) -> None:
        if self._was_used or any(each.exchanges for each in self._workers):
            self._was_used, loop = False, asyncio.get_running_loop()
            self._retiring = loop.call_later(IDLE_SECONDS, self._retire_if_idle)
        else:
            self._retire()

    def _retire(self) -> None:
        if self._retiring:
            self._retiring.cancel()
            self._retiring = None
        while self._workers:
            self._workers.pop().stop()
        self._declined.clear()

    async def _resolve(self, host: str, port: int) -> tuple[Address, ...]:
        """Workers look up no name, so the guard sees every address that they connect to."""
        if not (lookup := self._addresses.get((host, port))):
            lookup = self._addresses[host, port] = asyncio.create_task(self._look_up(host, port))
            lookup.get_loop().call_later(_ADDRESS_SECONDS, self._addresses.pop, (host, port))
        return await asyncio.shield(lookup)

    async def _look_up(self, host: str, port: int) -> tuple[Address, ...]:
        try:
            answers = await self._resolver().resolve(host, port, socket.AF_UNSPEC)
        except (OSError, FetchdError):  # aiohttp will meet the same, and report it.
            return ()
        return tuple(sorted((int(each["family"]), each["host"], port) for each in answers))


def _request(
    url: URL, via: URL, headers: Mapping[str, str], addresses: tuple[Address, ...]
) -> tuple[Route, bytes, Fields]:
    """`via` is the proxy, or the URL itself."""
    fields, login = _encoded({"Host": url.host_port_subcomponent or "", **headers}), {}
    if via is not url and (auth := BasicAuth.from_url(via)):
        login["Proxy-Authorization"] = auth.encode()
    if url.scheme == "http":
        target = url.raw_path_qs if via is url else str(url)
        return Route(addresses, None, None), target.encode(), fields + _encoded(login)
    site = f"{url.host_subcomponent}:{url.port}"
    tunnel = None if via is url else (site.encode(), tuple(_encoded({"Host": site, **login})))
    name = (url.raw_host or "").rstrip(".")
    return Route(addresses, tunnel, name), url.raw_path_qs.encode(), fields


def _encoded(headers: Mapping[str, str]) -> Fields:
    """Of names that differ only in case, the last counts."""
    latest = {name.lower(): (name, value) for name, value in headers.items()}
    return [(n.encode(), v.encode(errors="surrogateescape")) for n, v in latest.values()]


def _runs_python(executable: str) -> bool:
    """In a frozen program or under uWSGI, it would start that program again."""
    return os.path.basename(executable).lower().startswith("python")
