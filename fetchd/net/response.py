"""One request, followed through its redirects by hand so that credentials stay with their host."""

import contextlib
import re
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from urllib.parse import urljoin

import aiohttp

from fetchd.errors import FormatError, NetworkError
from fetchd.model.limits import MAX_REDIRECTS
from fetchd.net import urls
from fetchd.net.connections import Body, Connections, translate
from fetchd.net.cookies import Cookies, after_reply, with_cookies
from fetchd.net.exchange import AbandonedError, Exchange, WriteError
from fetchd.net.headers import Headers, retry_after, whole_number
from fetchd.net.limiter import HostLimiter, Permit
from fetchd.net.requester import Requester
from fetchd.net.retry import TransientError
from fetchd.net.workers.messages import TURN_SECONDS, Portion, Written
from fetchd.net.workers.worker import WorkerExchange

HeadersFor = Callable[[str], Mapping[str, str]]  # The headers for a hop, given its URL.
Stops = Callable[[Headers, str], bool]  # Is this redirect, to this URL, all that was wanted?
Diagnose = Callable[["Response"], Awaitable[None]]  # Raises if no retry can mend a server's error.

_REDIRECTS = {301, 302, 303, 307, 308}
_BUSY = {429, 503}
_REASON_BYTES = 4096
_BROKEN = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, AbandonedError)
_POUR_BYTES = 8 << 20
_TELLING_SPEED_BYTES = 256 << 10  # How fast less than this came says little of a connection.
_LAGGING_SHARE = 0.2  # Of its siblings' speed.
_LAGGING_SECONDS = 1.5  # TCP's slow start is over by then.
_LAGGING_SECONDS_GROWTH = 0.25  # With each cut: where many are called for, they do not help.


class Response:
    """A final reply whose body is still to be read. It holds a permit for its host until closed."""

    def __init__(
        self,
        connections: Connections,
        requester: Requester,
        limiter: HostLimiter,
        permit: Permit,
        exchange: Exchange,
        url: str,
        shown: str,
        patience_seconds: float,
    ) -> None:
        self.url = url  # After redirects, so it may be secret.
        self.shown = shown
        self.status = exchange.status
        self.headers = exchange.headers
        self.redirects: list[Headers] = []  # Of the replies that led here.
        self.cookies: Cookies = {}  # That they set.
        self.next_url: str | None = None  # Of a redirect that was not followed.
        self.patience_seconds = patience_seconds
        self.min_bytes_per_second = 0
        self._connections = connections
        self._requester = requester
        self._limiter = limiter
        self._permit: Permit | None = permit
        self._exchange = exchange
        self._began = time.monotonic()
        self._reading = self._is_pouring = False
        self._received_bytes = self._recent_bytes = 0
        self._slow_seconds = self._lagging_seconds = 0.0
        growth = _LAGGING_SECONDS_GROWTH * requester.stats.laggards_cut
        self._max_lagging_seconds = _LAGGING_SECONDS * (1 + growth)
        connections.watchdog.watch(self)

    async def read(self) -> bytes:
        """The next bytes as they came, or none at the end."""
        self._reading, self._is_pouring = True, False
        try:
            chunk = await self._exchange.read()
        except _BROKEN as error:
            failure = translate(error, self.shown, self.url)
        else:
            self._reading = False
            await self._account(len(chunk))
            return chunk
        raise failure

    @property
    def pour_bytes(self) -> int:
        """The most that one `pour` should be given places for. 0 if this reply cannot pour."""
        if not isinstance(self._exchange, WorkerExchange):
            return 0
        rate_limiter = self._connections.rate_limiter
        return min(_POUR_BYTES, rate_limiter.burst_bytes) if rate_limiter else _POUR_BYTES

    async def pour(self, portions: Sequence[Portion]) -> list[Written] | None:
        """A worker fills the portions in turn with what comes in a moment. None at the end."""
        assert isinstance(self._exchange, WorkerExchange)
        began, self._is_pouring = time.monotonic(), True
        try:
            written = await self._exchange.pour(portions)
        except WriteError as error:
            raise error.error from None
        except _BROKEN as error:
            failure = translate(error, self.shown, self.url)
        else:
            # Any time beyond a turn went to the disk, or to a process that was held up.
            seconds = min(time.monotonic() - began, TURN_SECONDS)
            await self._account(sum(count for count, _ in written or ()))
            self._judge(seconds, has_waited=True)
            return written
        raise failure

    async def read_up_to(self, limit: int) -> bytes:
        """The whole body, or a little over `limit` bytes of a longer one."""
        body = bytearray()
        while len(body) <= limit and (chunk := await self.read()):
            body += chunk
        return bytes(body)

    async def reason(self) -> str:
        """What the server says of an error, without any secret that it may echo."""
        text = self.headers.get("X-Error-Message", "")
        if not text:
            self.patience_seconds = min(self.patience_seconds, 1)
            try:
                body = (await self.read_up_to(_REASON_BYTES)).decode(errors="replace")
            except TransientError:
                return ""
            message = re.search(r'<Message>([^<]*)</Message>|"detail": ?"([^"]*)"', body)
            text = "".join(message.groups("")) if message else "" if "<" in body else body
        values = [each.partition("=")[2] or each for each in self.url.partition("?")[2].split("&")]
        values += self.cookies.values()
        return self._requester.credentials.masked(text, values).strip().rstrip(".")[:200]

    def check_progress(self, seconds: float) -> None:
        """A pour is judged by its answer, since a worker may be waiting for the disk."""
        if not self._is_pouring:
            self._judge(seconds, has_waited=self._reading)

    def close(self) -> None:
        if self._permit:
            self._connections.watchdog.forget(self)
            self._exchange.close()
            self._note_speed(self._permit)
            self._limiter.leave(self._permit)
            self._permit = None

    def _judge(self, seconds: float, *, has_waited: bool) -> None:
        """Cut a body that has stalled, or a range that is far slower than those beside it."""
        assert self._permit
        count, self._recent_bytes = self._recent_bytes, 0
        self._note_speed(self._permit)
        is_slow = has_waited and count <= self.min_bytes_per_second * seconds
        is_replaceable = self.status == 206 and self.min_bytes_per_second and not is_slow
        is_lagging = (has_waited and is_replaceable) and (
            count < _LAGGING_SHARE * self._limiter.sibling_speed(self._permit) * seconds
        )
        self._slow_seconds = self._slow_seconds + seconds if is_slow else 0
        self._lagging_seconds = self._lagging_seconds + seconds if is_lagging else 0
        if self._slow_seconds >= self.patience_seconds:
            self._exchange.fail(TimeoutError())
        elif self._lagging_seconds >= self._max_lagging_seconds:
            self._requester.stats.laggards_cut += 1
            self._exchange.fail(AbandonedError())

    def _note_speed(self, permit: Permit) -> None:
        seconds = time.monotonic() - self._began
        if self._received_bytes >= _TELLING_SPEED_BYTES or seconds >= _LAGGING_SECONDS / 2:
            self._limiter.note_speed(permit, self._received_bytes / seconds)

    async def _account(self, count: int) -> None:
        self._received_bytes += count
        self._recent_bytes += count
        self._requester.stats.downloaded_bytes += count
        self._limiter.received_bytes += count
        if self._connections.rate_limiter and count:
            await self._connections.rate_limiter.spend(self._requester.stats, count)


async def send(
    connections: Connections,
    requester: Requester,
    url: str,
    headers_for: HeadersFor,
    *,
    shown: str,
    timeout_seconds: float,
    cookies: Cookies,
    method: str = "GET",
    stops: Stops | None = None,
    diagnose: Diagnose | None = None,
    body: Body | None = None,
) -> Response:
    """Raises TransientError for a status that may pass. The caller judges any other.

    A body goes to `url` alone, so a redirect is then the reply."""
    redirects: list[Headers] = []
    stats = requester.stats
    for _ in range(MAX_REDIRECTS + 1):
        _refuse_foreign_socket(connections, requester.report.url, url)
        limiter, headers = connections.limiter(url), with_cookies(headers_for(url), cookies, url)
        permit = await limiter.enter(
            stats, may_borrow=not stats.was_refused, heeds_pause=_heeds_pause(requester, headers)
        )
        began = time.monotonic()
        stats.unanswered_requests += 1
        try:
            exchange = await connections.send(
                method, url, headers, shown, timeout_seconds, stats.workload, body
            )
        except BaseException as error:
            if isinstance(error, TransientError):
                error.was_one_too_many = permit.is_borrowed
                limiter.push_back()
            limiter.leave(permit)
            raise
        finally:
            stats.unanswered_requests -= 1
        reply = Response(
            connections, requester, limiter, permit, exchange, url, shown, timeout_seconds
        )
        reply.cookies = cookies
        limiter.quota = _requests_left(reply.headers)
        if reply.status in (408, 429) or reply.status >= 500:
            with contextlib.closing(reply):
                if diagnose:
                    await diagnose(reply)
                raise _transient_failure(reply, limiter, permit)
        limiter.answered(time.monotonic() - began)
        stats.silent_seconds = 0
        if reply.status not in _REDIRECTS or "Location" not in reply.headers or body is not None:
            stats.answered, stats.limiter, reply.redirects = True, limiter, redirects
            return reply
        reply.close()
        reply.cookies = cookies = after_reply(cookies, url, reply.headers)
        url = _next_hop(url, reply.headers["Location"], shown)
        if stops and stops(reply.headers, url):
            stats.answered, reply.redirects, reply.next_url = True, redirects, url
            return reply
        redirects.append(reply.headers)
    raise FormatError(f"{shown} redirects more than {MAX_REDIRECTS} times.", url=shown)


def _refuse_foreign_socket(connections: Connections, source_url: str, url: str) -> None:
    """No redirect or manifest from elsewhere may lead to a Unix socket of this machine."""
    site = urls.site_of(url)
    route = connections.routes.get(site)
    if route and route.is_placeholder and not source_url.startswith(f"{site}/"):
        message = f"{source_url} leads to {site}, which is no place on the web."
        raise FormatError(message, url=source_url)


def _heeds_pause(requester: Requester, headers: Mapping[str, str]) -> bool:
    """Revalidating a cached copy skips a pause that the host imposed on some other pull."""
    is_conditional = "If-None-Match" in headers or "If-Modified-Since" in headers
    revalidates = requester.is_impatient or (requester.policy.has_fallback and is_conditional)
    return requester.stats.was_refused or not revalidates


def _requests_left(headers: Headers) -> int | None:
    """Zenodo and GitHub have the first header. The others are from drafts of the IETF's."""
    left = headers.get("X-RateLimit-Remaining") or headers.get("RateLimit-Remaining")
    if not left and (match := re.search(r"\br=(\d+)", headers.get("RateLimit", ""))):
        left = match[1]
    return whole_number(left)


def _transient_failure(reply: Response, limiter: HostLimiter, permit: Permit) -> TransientError:
    busy, pause = reply.status in _BUSY, retry_after(reply.headers)
    if busy:
        limiter.push_back()
    if reply.status == 429 and pause:
        limiter.spend_sparingly(pause)
    message = f"Cannot fetch {reply.shown}: the server answered {reply.status}."
    final = NetworkError(message, url=reply.shown, status=reply.status)
    failure = TransientError(final, pause, limiter if busy else None)
    failure.was_one_too_many = busy and permit.is_borrowed
    return failure


def _next_hop(url: str, location: str, shown: str) -> str:
    try:
        hop = urls.normalise(urljoin(url, location))
    except ValueError:
        hop = None
    if hop is None:
        raise FormatError(f"{shown} redirects to something other than an HTTP URL.", url=shown)
    if url.startswith("https:") and hop.startswith("http:"):
        message = f"{shown} redirects from HTTPS to plain HTTP, at {urls.site_of(hop)}."
        raise NetworkError(f"{message} Pull from there directly if you trust it.", url=shown)
    return hop
