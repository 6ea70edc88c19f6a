"""The connections that a client keeps, by host, and the proxies and CAs that they go by.

aiohttp's exceptions end here. Their text can hold a whole signed URL, so none is passed on.
"""

import asyncio
import contextlib
import functools
import ipaddress
import os
import resource
import ssl
import sys
import urllib.request
from collections import deque
from collections.abc import AsyncIterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol
from urllib.parse import urlsplit

import aiohttp
from aiohttp.abc import AbstractResolver
from yarl import URL

from fetchd.config import Settings
from fetchd.errors import AuthError, FetchdError, NetworkError, UsageError
from fetchd.net.exchange import AbandonedError, AiohttpExchange, Exchange
from fetchd.net.limiter import ConnectThrottle, HostLimiter, RateLimiter, Watchdog
from fetchd.net.requester import Workload
from fetchd.net.retry import TransientError
from fetchd.net.trust import trust_context, why_untrusted
from fetchd.net.urls import site_of
from fetchd.net.workers.pool import WorkerPool
from fetchd.release import VERSION

_HEADERS = {"User-Agent": f"fetchd/{VERSION}", "Accept": "*/*", "Accept-Encoding": "identity"}
_MAX_HEADER_BYTES = 128 << 10
_READ_BUFFER_BYTES = 128 << 10  # aiohttp stops reading a connection at twice this.
_MAX_REMEMBERED_CUTS = 256
_CONNECTIONS_UNDER_A_RATE_LIMIT = 8  # Each one's socket buffer fills at full speed.
_MAX_IDLE_CONNECTIONS = 256
_MAX_REMEMBERED_HOSTS = 256

Body = bytes | AsyncIterable[bytes]


class Guard(Protocol):
    """Both methods refuse by raising a FetchdError."""

    def check_url(self, url: str) -> None:
        """Called before every request, redirects included."""

    def resolver(self) -> AbstractResolver:
        """Gives the addresses that connections are made to."""


@dataclass(frozen=True)
class DirectRoute:
    """How a site is reached without a proxy."""

    socket: str | None = None  # The path of a Unix socket to connect to.
    is_placeholder: bool = False  # The site is no place on the web, so no other may lead to it.


@dataclass
class _Host:
    """Each host has sessions of its own, since aiohttp can close idle connections no other way."""

    limiter: HostLimiter
    throttle: ConnectThrottle | None = None  # If it speaks HTTP/1.0.
    # By whether each request gets a connection of its own.
    sessions: dict[bool, aiohttp.ClientSession] = field(default_factory=dict)
    most_connections: int = 0  # That those sessions can have open.


class Connections:
    """A pool of connections and a limiter for each host, which all of a client's pulls share."""

    def __init__(
        self,
        settings: Settings,
        guard: Guard | None = None,
        routes: Mapping[str, DirectRoute] | None = None,
    ) -> None:
        self.settings = settings
        self.guard = guard
        self.routes = routes or {}  # By site.
        self.rate_limiter = RateLimiter(settings.limit_rate) if settings.limit_rate else None
        self.watchdog = Watchdog(min(1, settings.idle_timeout / 4))
        self.ceiling = min(settings.connections, _connections_within_descriptor_limit())
        if self.rate_limiter:
            self.ceiling = min(self.ceiling, _CONNECTIONS_UNDER_A_RATE_LIMIT)
        self._max_idle = min(_MAX_IDLE_CONNECTIONS, _connections_within_descriptor_limit())
        resolver = guard.resolver if guard else aiohttp.DefaultResolver
        self._workers = WorkerPool(settings, resolver, self._max_idle)
        self._hosts: dict[str, _Host] = {}  # The least recently used comes first.
        self._closing: set[asyncio.Task[None]] = set()
        self._proxy = functools.lru_cache(_proxy_for)
        self._cut = deque[int](maxlen=_MAX_REMEMBERED_CUTS)  # Requests that were cut off, hashed.
        self._trust: ssl.SSLContext | None = None
        self._loading_trust = asyncio.Lock()

    def limiter(self, url: str) -> HostLimiter:
        site = site_of(url)
        host = self._hosts.pop(site, None)
        self._hosts[site] = host or _Host(
            HostLimiter(
                self.ceiling,
                self._workers.load,
                is_tls=site.startswith("https:"),
                on_idle=self._shed_idle_hosts,
            )
        )
        return self._hosts[site].limiter

    async def send(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        shown: str,
        wait_seconds: float,
        workload: Workload,
        body: Body | None = None,
    ) -> Exchange:
        """One request, for which the caller holds a permit. Errors name the URL `shown`."""
        if self.guard:
            self.guard.check_url(url)
        if url.startswith("https:") and not self._trust:
            await self._load_trust()
        host = self._hosts[site_of(url)]
        host.most_connections = max(host.most_connections, host.limiter.active)
        patience, throttle = self._first_connect_timeout(url), host.throttle
        failure: FetchdError | TransientError
        while True:
            try:
                async with (
                    throttle.passing() if throttle else contextlib.nullcontext(),
                    asyncio.timeout(patience + wait_seconds),
                ):
                    exchange = (
                        method == "GET" and await self._ask_worker(workload, url, headers, patience)
                    ) or await self._request(host, method, url, headers, patience, body)
                if not host.throttle and exchange.is_http10:
                    host.throttle = ConnectThrottle()
                return exchange
            except aiohttp.ConnectionTimeoutError as error:
                if patience < self.settings.connect_timeout:
                    patience = min(patience * 2, self.settings.connect_timeout)
                    continue
                failure = translate(error, shown, url)
            except aiohttp.ClientConnectorCertificateError as error:
                cause = await asyncio.to_thread(
                    why_untrusted, error.certificate_error, self.settings.ca_bundle
                )
                failure = _failure(cause, shown, url)
            except (aiohttp.ClientError, OSError) as error:
                failure = translate(error, shown, url)
            raise failure

    async def close(self) -> None:
        for host in self._hosts.values():
            self._disconnect(host)
        await asyncio.gather(self._workers.close(), *self._closing)

    async def _load_trust(self) -> None:
        async with self._loading_trust:
            self._trust = self._trust or await asyncio.to_thread(
                trust_context, self.settings.ca_bundle
            )

    def _shed_idle_hosts(self) -> None:
        """Some services redirect each request to a host that is never seen again."""
        idle = {site: host for site, host in self._hosts.items() if host.limiter.is_idle}
        excess = sum(host.most_connections for host in idle.values()) - self._max_idle
        for site, host in idle.items():
            is_forgotten = len(self._hosts) > _MAX_REMEMBERED_HOSTS
            if excess <= 0 and not is_forgotten:
                break
            excess -= host.most_connections
            self._disconnect(host)
            if is_forgotten:
                del self._hosts[site]

    def _disconnect(self, host: _Host) -> None:
        host.most_connections = 0
        while host.sessions:
            closing = asyncio.create_task(host.sessions.popitem()[1].close())
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)

    def _first_connect_timeout(self, url: str) -> float:
        """A small server drops a burst of connections, and the kernel waits a second to try each
        again. Once we know how near the host is, we can do so sooner."""
        latency = self.limiter(url).latency_seconds
        if latency is None or url.startswith("https:"):
            return self.settings.connect_timeout
        return min(0.1 + 2 * latency, self.settings.connect_timeout)

    async def _ask_worker(
        self, workload: Workload, url: str, headers: Mapping[str, str], connect_seconds: float
    ) -> Exchange | None:
        if not self._workers.start_for(workload) or (site := site_of(url)) in self.routes:
            return None
        return await self._workers.get(
            URL(url, encoded=True), {**_HEADERS, **headers}, self._proxy(site), connect_seconds
        )

    async def _request(
        self,
        host: _Host,
        method: str,
        url: str,
        headers: Mapping[str, str],
        connect_seconds: float,
        body: Body | None,
    ) -> Exchange:
        site = site_of(url)
        route = self.routes.get(site)
        # All the idle connections may have died together, so a retry does not take the next one.
        request = hash((url, headers.get("Range")))
        if was_cut := request in self._cut:
            self._cut.remove(request)
        if was_cut not in host.sessions:
            host.sessions[was_cut] = self._open_session(
                route.socket if route else None, single_use=was_cut
            )
        try:
            response = await host.sessions[was_cut].request(
                method,
                URL(url, encoded=True),
                headers=headers,
                data=body,
                allow_redirects=False,
                proxy=None if route else self._proxy(site),
                ssl=self._trust if self._trust and url.startswith("https:") else True,
                timeout=aiohttp.ClientTimeout(sock_connect=connect_seconds),
            )
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
            self._cut.append(request)
            raise
        return AiohttpExchange(response)

    def _open_session(self, socket: str | None, *, single_use: bool) -> aiohttp.ClientSession:
        resolver = self.guard.resolver() if self.guard else None
        return aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(socket, limit=0, force_close=single_use)
            if socket
            else aiohttp.TCPConnector(limit=0, resolver=resolver, force_close=single_use),
            headers=_HEADERS,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            read_bufsize=_READ_BUFFER_BYTES,
            max_line_size=_MAX_HEADER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
        )


def _proxy_for(site: str) -> str | None:
    """aiohttp's own `trust_env` would also send netrc's passwords to every hop."""
    parts, proxies = urlsplit(site), urllib.request.getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(parts.netloc):
        return None
    if _is_in_a_network(parts.hostname or "", proxies.get("no", "")):
        return None
    if "://" not in proxy:
        return f"http://{proxy}"
    if not proxy.lower().startswith(("http://", "https://")):
        raise UsageError(f"The proxy for {site} is not an HTTP proxy, so it cannot be used.")
    return proxy


def _is_in_a_network(host: str, no_proxy: str) -> bool:
    """Clusters put ranges such as 10.0.0.0/8 in NO_PROXY. curl reads them, and urllib does not."""
    for each in no_proxy.split(","):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(each.strip(), strict=False):
                return True
    return False


def _connections_within_descriptor_limit() -> int:
    """A pull that is redirected keeps connections to two hosts, and it needs files too."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else max(1, limit // 4)


def _failure(cause: str, shown: str, url: str) -> NetworkError:
    via = "" if shown.startswith(site_of(url)) else f" (at {site_of(url)})"
    return NetworkError(f"Cannot fetch {shown}{via}: {cause}.", url=shown)


def translate(error: BaseException, shown: str, url: str) -> FetchdError | TransientError:
    failure = functools.partial(_failure, shown=shown, url=url)
    match error:
        case AbandonedError():
            return TransientError(failure("the connection was given up"), is_own_doing=True)
        case aiohttp.ClientSSLError():
            return failure("the TLS handshake failed. Check that the port serves HTTPS")
        case aiohttp.InvalidURL():
            return failure("its address, or its proxy's, is not a valid URL")
        case aiohttp.ClientHttpProxyError(status=403 | 407):
            message = f"The proxy refused {shown} (HTTP {error.status}). Check HTTPS_PROXY."
            return AuthError(message, url=shown, status=407)  # A 403 would pass for absence.
        case aiohttp.ClientHttpProxyError():
            cause = f"the proxy answered {error.status}"
        case aiohttp.ClientConnectorDNSError():
            cause = f"the name {error.host} does not resolve"
        case aiohttp.ClientProxyConnectionError():
            cause = f"the proxy {error.host}:{error.port} cannot be reached"
        case TimeoutError():
            cause = "it timed out"
        case OSError(errno=int(number)) if not isinstance(error.__cause__, ssl.SSLError):
            cause = os.strerror(number).lower()
        case aiohttp.ClientResponseError():
            cause = "the reply is not valid HTTP"
        case _:
            cause = "the connection was cut"
    return TransientError(failure(cause))
