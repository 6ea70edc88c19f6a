"""How many requests a host gets at a time, and how fast and how slowly bodies may arrive.

A far host starts high, so that a pull of one second gains from it. A near one has no latency to
hide, so it starts low. A TLS connection costs as much to open as megabytes cost to receive.
The limit then doubles every few milliseconds, for as long as the receivers have time to spare.

After that it is doubled or halved now and then as a trial, and the change stays if throughput says
so. Every refusal by the host lowers it, and makes all requests wait out one shared pause.

A free permit goes to the pull that holds fewest. If slow replies hold them all, a pull that has
next to none borrows a few beyond the limit, so that it never waits for another's download.
"""

import asyncio
import contextlib
import math
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakKeyDictionary

LOW_START = 4
HIGH_START = 64
FEW_CONNECTIONS = 8
_FAR_SECONDS = 0.01
_FAR_SECONDS_WITH_TLS = 0.03  # The first reply's time includes a handshake.
_RAMP_SECONDS = 0.01
_BUSY_LOOP_SHARE = 0.5  # Past either share of one core, more connections only cost.
_BUSY_PROCESS_SHARE = 0.9
_SATURATED_SHARE = 0.7
_MIN_WINDOW_SECONDS = 0.1
_WINDOWS_BETWEEN_TRIALS = 16
_CLEAR_CHANGE = 1.2  # Smaller differences between two windows are noise.
_REQUEST_WORTH_BYTES = 32 << 10  # So that replies without a body count as throughput too.
_SLOW_REPLY_SECONDS = 0.25
_SPARING_SECONDS = 120
_MAX_BORROWED = 64  # Three quarters are kept for pulls that hold no permit at all.
_QUOTA_PER_CONNECTION = 32  # A download then takes about a sixth of the requests that are left.
_MIN_SPEEDS, _MAX_SPEEDS = 3, 32
_BODY_SECONDS = 0.1
_ROUND_TRIPS_PER_BODY = 4

_SMALL_BACKLOG = 4  # `python -m http.server` listens with 5.
_ACCEPTED_AFTER_SECONDS = 0.005
_SLICE_SECONDS = 0.05


@dataclass(slots=True, eq=False)
class Permit:
    """One request's right to be open."""

    pull: Hashable
    may_borrow: bool
    granted: asyncio.Future[None]
    since: float = 0
    is_borrowed: bool = False


class HostLimiter:
    """Finds how many requests one host should have open, and shares them fairly among pulls."""

    def __init__(
        self,
        ceiling: int,
        worker_load: Callable[[], float] = float,
        *,
        is_tls: bool = False,
        on_idle: Callable[[], None] = lambda: None,
    ) -> None:
        self.limit = min(LOW_START, ceiling)
        self.received_bytes = 0
        self.replies = 0
        self.latency_seconds: float | None = None  # Smoothed time to a reply's headers.
        self.quota: int | None = None  # How many more requests the host says that it will take.
        self.ceiling = ceiling
        self._permits: dict[Permit, None] = {}  # Oldest first.
        self._held = Counter[Hashable]()  # By pull.
        self._waiting: dict[Hashable, deque[Permit]] = {}
        self._lending: asyncio.TimerHandle | None = None
        self._paused_until = self._sparing_until = 0.0
        self._window: tuple[float, int] | None = None  # When it began, and the work done by then.
        self._before_trial: tuple[int, float] | None = None  # The limit and the throughput.
        self._growing = True
        self._rest = 0
        self._worker_load = worker_load
        self._speeds: dict[Permit, tuple[float, float]] = {}  # When noted, and bytes a second.
        self._is_tls = is_tls
        self._on_idle = on_idle
        self._is_far = False  # Until the limit has been raised for it.
        self._is_starting = True
        self._was_refused = False
        self._ramp: asyncio.TimerHandle | None = None

    @property
    def active(self) -> int:
        return len(self._permits)

    @property
    def is_idle(self) -> bool:
        return not (self._permits or self._waiting)

    @property
    def width(self) -> int:
        """How many connections a download should plan for."""
        width = 2 * self.limit if self._was_refused else self.ceiling  # With room for a trial.
        if self.quota is not None:
            width = min(width, max(2, self.quota // _QUOTA_PER_CONNECTION))
        if time.monotonic() < self._sparing_until:
            width = min(width, FEW_CONNECTIONS)
        return min(width, self.ceiling)

    async def enter(
        self, pull: Hashable = None, *, may_borrow: bool = True, heeds_pause: bool = True
    ) -> Permit:
        permit = Permit(pull, may_borrow, asyncio.get_running_loop().create_future())
        self._waiting.setdefault(pull, deque()).append(permit)
        self._admit()
        if self._waiting and not self._ramp:
            self._watch_for_spare_time()
        try:
            await permit.granted
            while heeds_pause and (pause := self._paused_until - time.monotonic()) > 0:
                await asyncio.sleep(pause)
        except asyncio.CancelledError:
            if permit in self._permits:
                self.leave(permit)
            else:
                self._dequeue(permit)
            raise
        return permit

    def leave(self, permit: Permit) -> None:
        self._measure()
        del self._permits[permit]
        self._held[permit.pull] -= 1
        if not self._held[permit.pull]:
            del self._held[permit.pull]
        self._admit()
        if not self._permits:  # The next pull may be of another kind.
            self._is_starting = not self._was_refused
            self._on_idle()

    def _admit(self) -> None:
        self._start_high_if_far()
        while permit := self._next_permit():
            self._dequeue(permit)
            permit.since, permit.is_borrowed = time.monotonic(), self.active >= self.limit
            self._permits[permit] = None
            self._held[permit.pull] += 1
            if not permit.granted.cancelled():  # If it is, `enter` is about to give it back.
                permit.granted.set_result(None)
        if not self._lending and any(self._held[pull] < LOW_START for pull in self._waiting):
            self._lending = asyncio.get_running_loop().call_later(_SLOW_REPLY_SECONDS, self._lend)

    def _lend(self) -> None:
        self._lending = None
        self._admit()

    def _dequeue(self, permit: Permit) -> None:
        queue = self._waiting.pop(permit.pull)
        queue.remove(permit)
        if queue:  # It goes last, so pulls that hold equally many take turns.
            self._waiting[permit.pull] = queue

    def _next_permit(self) -> Permit | None:
        is_full = self.active >= self.limit
        firsts = (queue[0] for queue in self._waiting.values())
        eligible = (permit for permit in firsts if permit.may_borrow or not is_full)
        permit = min(eligible, key=lambda each: self._held[each.pull], default=None)
        return permit if permit and (not is_full or self._can_lend_to(permit.pull)) else None

    def _can_lend_to(self, pull: Hashable) -> bool:
        held = self._held[pull]
        share = self.limit // (len(self._held) + (not held))
        most = _MAX_BORROWED // 4 if held else _MAX_BORROWED
        if held >= max(1, min(share, LOW_START)) or self.active >= self.limit + most:
            return False
        slow_before = time.monotonic() - _SLOW_REPLY_SECONDS
        return sum(permit.since > slow_before for permit in self._permits) < self.limit

    def answered(self, seconds: float) -> None:
        self.replies += 1
        if self.replies == 1:
            self._is_far = seconds > (_FAR_SECONDS_WITH_TLS if self._is_tls else _FAR_SECONDS)
            self._admit()
        self.latency_seconds = 0.9 * (self.latency_seconds or seconds) + 0.1 * seconds

    def note_speed(self, permit: Permit, bytes_per_second: float) -> None:
        self._speeds.pop(permit, None)
        self._speeds[permit] = (time.monotonic(), bytes_per_second)
        if len(self._speeds) > _MAX_SPEEDS:
            del self._speeds[next(iter(self._speeds))]

    def sibling_speed(self, permit: Permit) -> float:
        """Of the bodies that have run beside this one."""
        others = (noted for each, noted in self._speeds.items() if each is not permit)
        return _median(speed for when, speed in others if when > permit.since)

    @property
    def worthwhile_bytes(self) -> int:
        """A body so long that its request and its round trip count for little beside it."""
        seconds = max(_BODY_SECONDS, _ROUND_TRIPS_PER_BODY * (self.latency_seconds or 0))
        return int(seconds * _median(speed for _, speed in self._speeds.values()))

    def _start_high_if_far(self) -> None:
        """Not while a worker starts: it would have to make every connection again."""
        is_full = self.active >= self.limit
        if self._is_far and is_full and not self._was_refused and self._worker_load() < math.inf:
            self._is_far, self.limit = False, max(self.limit, min(HIGH_START, self.ceiling))

    def push_back(self) -> None:
        """One request too many was open. If 60 of 64 are refused, the limit ends at 4."""
        if self.active > 1:
            self._is_starting, self._was_refused = False, True
            self.limit = max(1, min(self.limit, self.active) - 1)
            self._window = self._before_trial = None
            self._growing, self._rest = True, 2

    def pause(self, seconds: float) -> None:
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)

    def spend_sparingly(self, pause_seconds: float) -> None:
        """A host that says when to come back counts requests, even if it states no quota."""
        self._sparing_until = time.monotonic() + pause_seconds + _SPARING_SECONDS

    def _watch_for_spare_time(self) -> None:
        began, loop_before, all_before = time.monotonic(), time.thread_time(), time.process_time()

        def look() -> None:
            self._ramp = None
            if not (self._is_starting and self._waiting):
                return
            span = time.monotonic() - began
            if (
                time.thread_time() - loop_before < _BUSY_LOOP_SHARE * span
                and time.process_time() - all_before < _BUSY_PROCESS_SHARE * span
                and self._worker_load() < _BUSY_LOOP_SHARE
            ):
                self.limit, self._window = min(self.ceiling, self.limit * 2), None
                self._admit()
            self._watch_for_spare_time()

        if self._is_starting and self.limit < self.ceiling:
            self._ramp = asyncio.get_running_loop().call_later(_RAMP_SECONDS, look)

    def _measure(self) -> None:
        now, work = time.monotonic(), self.received_bytes + self.replies * _REQUEST_WORTH_BYTES
        if not self._waiting or self.active != self.limit:
            self._window = None  # The limit is not what holds throughput back.
        elif self._window is None:
            self._window = (now, work)
        elif (span := now - self._window[0]) >= self._window_seconds():
            self._review((work - self._window[1]) / span)
            self._window = (now, work)

    def _window_seconds(self) -> float:
        return max(_MIN_WINDOW_SECONDS, 2 * (self.latency_seconds or 0))

    def _review(self, throughput: float) -> None:
        self._is_starting = False
        if self._before_trial:
            (limit, before), self._before_trial = self._before_trial, None
            if throughput < before * _CLEAR_CHANGE:
                worse = throughput * _CLEAR_CHANGE < before
                if worse or not self._growing:
                    self.limit = limit
                self._rest = 2 if worse and self._growing else _WINDOWS_BETWEEN_TRIALS
                self._growing = not self._growing
        if self._rest:
            self._rest -= 1
            return
        trial = min(self.ceiling, self.limit * 2) if self._growing else max(1, self.limit // 2)
        if self._growing and self._worker_load() > _SATURATED_SHARE:
            return  # More handshakes would only slow the workers.
        if trial == self.limit:
            self._growing, self._rest = not self._growing, _WINDOWS_BETWEEN_TRIALS
        else:
            self._before_trial, self.limit = (self.limit, throughput), trial


def _median(speeds: Iterable[float]) -> float:
    """0 if there are too few to tell."""
    ordered = sorted(speeds)
    return ordered[len(ordered) // 2] if len(ordered) >= _MIN_SPEEDS else 0


class RateLimiter:
    """One rate limit over all connections. Pulls take turns at it, a short slice each."""

    def __init__(self, bytes_per_second: int) -> None:
        self._rate = bytes_per_second
        self._busy_until = 0.0
        self._turns = WeakKeyDictionary[object, asyncio.Lock]()

    @property
    def burst_bytes(self) -> int:
        """How much to take from a connection before spending it."""
        return max(16 << 10, int(self._rate * _SLICE_SECONDS))

    async def spend(self, pull: object, count: int) -> None:
        seconds = count / self._rate
        async with self._turns.setdefault(pull, asyncio.Lock()):
            while seconds > 0:
                now, part = time.monotonic(), min(seconds, _SLICE_SECONDS)
                self._busy_until = max(self._busy_until, now - _SLICE_SECONDS) + part
                seconds -= part
                await asyncio.sleep(self._busy_until - now)


class ConnectThrottle:
    """Lets few requests at a time up to a small server, which drops a burst of connections."""

    def __init__(self) -> None:
        self._permits = asyncio.Semaphore(_SMALL_BACKLOG)

    @contextlib.asynccontextmanager
    async def passing(self) -> AsyncIterator[None]:
        """A permit is free again with the reply, or once the server must have accepted."""
        await self._permits.acquire()
        held = [self._permits]

        def release() -> None:
            if held:
                held.pop().release()

        timer = asyncio.get_running_loop().call_later(_ACCEPTED_AFTER_SECONDS, release)
        try:
            yield
        finally:
            timer.cancel()
            release()


class Watched(Protocol):
    def check_progress(self, seconds: float) -> None: ...


class Watchdog:
    """One timer for all open replies, which costs far less than one for each read."""

    def __init__(self, tick_seconds: float) -> None:
        self._tick_seconds = tick_seconds
        self._watched: set[Watched] = set()
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, reply: Watched) -> None:
        self._watched.add(reply)
        if self._timer is None:
            self._arm()

    def forget(self, reply: Watched) -> None:
        self._watched.discard(reply)
        if self._timer and not self._watched:
            self._timer.cancel()
            self._timer = None

    def _arm(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._tick_seconds, self._tick)

    def _tick(self) -> None:
        self._arm()
        for reply in list(self._watched):
            reply.check_progress(self._tick_seconds)
