"""The connections that a client keeps: its sessions, a gate for each host, proxies and trust.

aiohttp's exceptions end here. Their text can hold a whole signed URL, so none is passed on.
"""

import asyncio
import contextlib
import functools
import os
import resource
import ssl
import sys
from collections import deque
from collections.abc import Mapping

import aiohttp
from propcache.api import cached_property
from yarl import URL

from fetchd.config import Settings
from fetchd.errors import AuthError, FetchdError, NetworkError, UsageError
from fetchd.origins.gate import Gate
from fetchd.origins.guard import Guard
from fetchd.origins.pacing import Doorway, Pace, Watchdog
from fetchd.origins.proxies import proxy_for
from fetchd.origins.retrying import TransientError
from fetchd.origins.urls import normalise, site_of
from fetchd.release import VERSION

SOCKET_SITE = "http://fetchd.invalid"  # Stands for the Unix socket of the daemon in the settings.
_HEADERS = {"User-Agent": f"fetchd/{VERSION}", "Accept-Encoding": "identity"}
_MAX_HEADER_BYTES = 128 << 10
_READ_BUFFER_BYTES = 128 << 10  # aiohttp stops reading a connection at twice this.
_MAX_REMEMBERED_CUTS = 256
_CONNECTIONS_UNDER_A_RATE_LIMIT = 8  # Each one's socket buffer fills at full speed.


class Connections:
    def __init__(self, settings: Settings, guard: Guard | None = None) -> None:
        self.settings = settings
        self.guard = guard
        self.pace = Pace(settings.limit_rate) if settings.limit_rate else None
        self.watchdog = Watchdog(min(1, settings.idle_timeout / 4))
        self.ceiling = min(settings.connections, _connections_within_descriptor_limit())
        if self.pace:
            self.ceiling = min(self.ceiling, _CONNECTIONS_UNDER_A_RATE_LIMIT)
        self._gates: dict[str, Gate] = {}
        self._doorways: dict[str, Doorway] = {}  # For hosts that speak HTTP/1.0.
        self._proxy = functools.lru_cache(proxy_for)
        # By Unix socket, and by whether each request gets a connection of its own.
        self._sessions: dict[tuple[str | None, bool], aiohttp.ClientSession] = {}
        self._cut = deque[int](maxlen=_MAX_REMEMBERED_CUTS)  # Requests, hashed.

    def gate(self, url: str) -> Gate:
        site = site_of(url)
        if site not in self._gates:
            self._gates[site] = Gate(self.ceiling, is_tls=site.startswith("https:"))
        return self._gates[site]

    async def send(
        self, method: str, url: str, headers: Mapping[str, str], shown: str, wait_seconds: float
    ) -> aiohttp.ClientResponse:
        """One request, without redirects. `shown` is the URL that errors name."""
        if self.guard:
            self.guard.check_url(url)
        patience, doorway = self._first_connect_timeout(url), self._doorways.get(site_of(url))
        while True:
            try:
                async with (
                    doorway.passing() if doorway else contextlib.nullcontext(),
                    asyncio.timeout(patience + wait_seconds),
                ):
                    response = await self._request(method, url, headers, patience)
                if not doorway and response.version == aiohttp.HttpVersion10:
                    self._doorways.setdefault(site_of(url), Doorway())
                return response
            except aiohttp.ConnectionTimeoutError as error:
                if patience < self.settings.connect_timeout:
                    patience = min(patience * 2, self.settings.connect_timeout)
                    continue
                failure = translate(error, shown, url)
            except (aiohttp.ClientError, OSError) as error:
                failure = translate(error, shown, url)
            raise failure

    async def close(self) -> None:
        while self._sessions:
            await self._sessions.popitem()[1].close()

    def _first_connect_timeout(self, url: str) -> float:
        """A small server drops a burst of connections, and the kernel waits a second to try each
        again. Once we know how near the host is, we can do so sooner."""
        latency = self.gate(url).latency_seconds
        if latency is None or url.startswith("https:"):
            return self.settings.connect_timeout
        return min(0.1 + 2 * latency, self.settings.connect_timeout)

    async def _request(
        self, method: str, url: str, headers: Mapping[str, str], connect_seconds: float
    ) -> aiohttp.ClientResponse:
        site = site_of(url)
        socket = daemon_socket(self.settings) if site == SOCKET_SITE else None
        # All the idle connections may have died together, so a retry does not take the next one.
        request = hash((url, headers.get("Range")))
        if was_cut := request in self._cut:
            self._cut.remove(request)
        if (socket, was_cut) not in self._sessions:
            self._sessions[socket, was_cut] = self._open_session(socket, single_use=was_cut)
        try:
            return await self._sessions[socket, was_cut].request(
                method,
                URL(url, encoded=True),
                headers=headers,
                allow_redirects=False,
                proxy=None if socket or site == self._daemon_site else self._proxy(site),
                ssl=self._trust if url.startswith("https:") else True,
                timeout=aiohttp.ClientTimeout(sock_connect=connect_seconds),
            )
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
            self._cut.append(request)
            raise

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

    @cached_property
    def _daemon_site(self) -> str | None:
        """A daemon is reached directly, so that no proxy sees its token."""
        with contextlib.suppress(ValueError):
            return site_of(normalise(self.settings.daemon or ""))
        return None

    @cached_property
    def _trust(self) -> ssl.SSLContext:
        return trust_context(self.settings)


def trust_context(settings: Settings) -> ssl.SSLContext:
    if sys.platform == "darwin":  # Elsewhere OpenSSL reads the system's store by itself.
        import truststore

        context: ssl.SSLContext = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    else:
        context = ssl.create_default_context()
    if bundle := settings.ca_bundle:
        try:
            context.load_verify_locations(bundle)
        except OSError as error:
            raise UsageError(f"Cannot use the CA bundle {bundle}: {error.strerror}") from None
    return context


def daemon_socket(settings: Settings) -> str | None:
    """The path in the `daemon` setting, unless that is a URL."""
    if not settings.daemon or settings.daemon.lower().startswith(("http://", "https://")):
        return None
    return os.path.expanduser(settings.daemon.removeprefix("unix://").removeprefix("unix:"))


def _connections_within_descriptor_limit() -> int:
    """A pull that is redirected keeps connections to two hosts, and it needs files too."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else max(1, limit // 4)


def translate(error: BaseException, shown: str, url: str) -> FetchdError | TransientError:
    def failure(cause: str) -> NetworkError:
        via = "" if shown.startswith(site_of(url)) else f" (at {site_of(url)})"
        return NetworkError(f"Cannot fetch {shown}{via}: {cause}.", url=shown)

    match error:
        case aiohttp.ClientConnectorCertificateError():
            reason = getattr(error.certificate_error, "verify_message", "not trusted")
            advice = "For a private CA, set FETCHD_CA_BUNDLE"
            return failure(f"its certificate is bad ({reason.rstrip('.')}). {advice}")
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
