"""Which failures are worth another try, and how long to wait for it."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

from fetchd.errors import FetchdError, IntegrityError, NetworkError
from fetchd.net.limiter import HostLimiter
from fetchd.net.requester import Requester

T = TypeVar("T")

MAX_RETRY_AFTER_SECONDS = 300  # The longest window of the Hub's rate limits.
FIRST_ANSWER_SECONDS = 3  # After this, a cached copy stands in for an origin that is silent.
_FIRST_WAIT_SECONDS = 0.1
_MAX_WAIT_SECONDS = 8
_MAX_FREE_RETRIES = 20
_SILENCE_TICK_SECONDS = 0.1


class TransientError(Exception):
    """A failure that may pass. `final` is what the caller gets if it does not."""

    def __init__(
        self,
        final: FetchdError,
        retry_after: float | None = None,
        busy: HostLimiter | None = None,
        *,
        is_own_doing: bool = False,
    ) -> None:
        super().__init__(str(final))
        self.final = final
        self.retry_after = retry_after
        self.busy = busy  # The host, if it said that it has too much to do.
        self.is_own_doing = is_own_doing  # It costs neither a retry nor a wait.
        self.was_one_too_many = False  # The request went beyond the host's limit, on a loan.


class OriginChangedError(IntegrityError):
    """A file changed in the middle of a pull, which then starts over."""

    def __init__(self, url: str) -> None:
        message = f"{url} keeps changing while it is fetched. Try again when its upload is done."
        super().__init__(message, url=url)


class UnreachableError(NetworkError):
    """The origin never answered at all, so a cached copy may stand in for it."""


class Retrier:
    """The retry budget of one request. Progress refills it."""

    def __init__(self, requester: Requester) -> None:
        self.failures = 0
        self._requester = requester
        self._free_retries = _MAX_FREE_RETRIES
        self._replies_seen = 0

    async def run(self, request: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                return await request()
            except TransientError as error:
                failure = error
            await self.wait_after(failure)

    async def wait_after(self, failure: TransientError) -> None:
        if failure.is_own_doing:
            return
        requester = self._requester
        requester.stats.was_refused |= failure.was_one_too_many or failure.busy is not None
        self.failures += not (failure.was_one_too_many or self._others_get_through(failure.busy))
        retries = requester.policy.retries
        longest_wait = requester.policy.longest_wait or MAX_RETRY_AFTER_SECONDS
        if requester.is_impatient:
            retries, longest_wait = min(retries, 1), 1
        asked = failure.retry_after or 0
        if self.failures > retries or asked > longest_wait:
            raise _giving_up(failure.final, asked, requester.stats.answered)
        backoff = min(_MAX_WAIT_SECONDS, _FIRST_WAIT_SECONDS * 2 ** max(0, self.failures - 1))
        wait = asked + backoff * random.uniform(0.5, 1.5)
        if failure.busy:
            failure.busy.pause(asked or wait)
        requester.report.status("retrying", f"{failure.final} Retrying in {wait:.1f} s.")
        await asyncio.sleep(wait)

    def _others_get_through(self, busy: HostLimiter | None) -> bool:
        """Losing the race for a busy host's few places is no sign that the request is hopeless."""
        if busy is None or busy.replies == self._replies_seen or not self._free_retries:
            return False
        first, self._replies_seen = self._replies_seen == 0, busy.replies
        self._free_retries -= 1
        return not first


async def unless_silent(requester: Requester, asking: Awaitable[T]) -> T:
    """Raises UnreachableError if a cached copy can stand in, and the origin gives no answer soon.

    Only the time that a request is out counts. It is counted in ticks, since a clock would also
    run while this process is too busy to read an answer that has come.
    """
    check, stats, url = asyncio.ensure_future(asking), requester.stats, requester.report.url
    stats.silent_seconds = 0
    try:
        while requester.is_impatient and not check.done():
            if stats.silent_seconds >= FIRST_ANSWER_SECONDS:
                message = f"{url} gave no answer in {FIRST_ANSWER_SECONDS} s."
                raise UnreachableError(message, url=url)
            await asyncio.wait([check], timeout=_SILENCE_TICK_SECONDS)
            if stats.unanswered_requests:
                stats.silent_seconds += _SILENCE_TICK_SECONDS
        return await check
    finally:
        if check.cancel():
            await asyncio.wait([check])


def _giving_up(error: FetchdError, retry_after: float, was_answered: bool) -> FetchdError:
    if not isinstance(error, NetworkError):
        return error
    when = f"in {retry_after:.0f} s" if retry_after > 1 else "later"
    message = f"{error} Check the URL and the network, or try again {when}."
    kind = NetworkError if was_answered else UnreachableError
    return kind(message, url=error.url, status=error.status)
