"""How many requests one host gets at a time.

A far host starts high, so that a pull of one second gains from it. A near one has no latency to
hide, and a TLS connection costs as much to open as megabytes cost to receive, so those start low.
The limit then doubles every few milliseconds, for as long as this process has time to spare.

After that it is doubled or halved now and then as a trial, and the change stays if throughput says
so. Every refusal by the host lowers it, and makes all requests wait out one shared pause.
"""

import asyncio
import time
from collections import deque

LOW_START = 4
HIGH_START = 64
_FAR_SECONDS = 0.01
_RAMP_SECONDS = 0.01
_BUSY_LOOP_SHARE = 0.5  # Past either share of one core, more connections only cost.
_BUSY_PROCESS_SHARE = 0.9
_MIN_WINDOW_SECONDS = 0.1
_WINDOWS_BETWEEN_TRIALS = 16
_CLEAR_CHANGE = 1.2  # Smaller differences between two windows are noise.
_REQUEST_WORTH_BYTES = 32 << 10  # So that replies without a body count as throughput too.


class Gate:
    def __init__(self, ceiling: int, *, is_tls: bool = False) -> None:
        self.limit = min(LOW_START, ceiling)
        self.received_bytes = 0
        self.replies = 0
        self.latency_seconds: float | None = None  # Smoothed time to a reply's headers.
        self._ceiling = ceiling
        self._active = 0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._paused_until = 0.0
        self._window: tuple[float, int] | None = None  # When it began, and the work done by then.
        self._before_trial: tuple[int, float] | None = None  # The limit and the throughput.
        self._growing = True
        self._rest = 0
        self._is_tls = is_tls
        self._is_starting = True
        self._was_refused = False
        self._ramp: asyncio.TimerHandle | None = None

    async def enter(self) -> None:
        if self._active < self.limit and not self._waiting:
            self._active += 1
        else:
            turn = asyncio.get_running_loop().create_future()
            self._waiting.append(turn)
            if not self._ramp:
                self._watch_for_spare_time()
            try:
                await turn
            except asyncio.CancelledError:
                if not turn.cancelled():
                    self.leave()
                raise
        try:
            while (pause := self._paused_until - time.monotonic()) > 0:
                await asyncio.sleep(pause)
        except asyncio.CancelledError:
            self.leave()
            raise

    def leave(self) -> None:
        self._measure()
        self._active -= 1
        self._admit()
        if not self._active:  # The next pull may be of another kind.
            self._is_starting = not self._was_refused

    def _admit(self) -> None:
        while self._waiting and self._active < self.limit:
            turn = self._waiting.popleft()
            if not turn.done():
                self._active += 1
                turn.set_result(None)

    def answered(self, seconds: float) -> None:
        self.replies += 1
        if self.replies == 1 and seconds > _FAR_SECONDS and not (self._is_tls or self._was_refused):
            self.limit = max(self.limit, min(HIGH_START, self._ceiling))
        self.latency_seconds = 0.9 * (self.latency_seconds or seconds) + 0.1 * seconds

    def push_back(self) -> None:
        """One request too many was open. If 60 of 64 are refused, the limit ends at 4."""
        if self._active > 1:
            self._is_starting, self._was_refused = False, True
            self.limit = max(1, min(self.limit, self._active) - 1)
            self._window = self._before_trial = None
            self._growing, self._rest = True, 2

    def pause(self, seconds: float) -> None:
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)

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
            ):
                self.limit, self._window = min(self._ceiling, self.limit * 2), None
                self._admit()
            self._watch_for_spare_time()

        if self._is_starting and self.limit < self._ceiling:
            self._ramp = asyncio.get_running_loop().call_later(_RAMP_SECONDS, look)

    def _measure(self) -> None:
        now, work = time.monotonic(), self.received_bytes + self.replies * _REQUEST_WORTH_BYTES
        if not self._waiting or self._active != self.limit:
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
        trial = min(self._ceiling, self.limit * 2) if self._growing else max(1, self.limit // 2)
        if trial == self.limit:
            self._growing, self._rest = not self._growing, _WINDOWS_BETWEEN_TRIALS
        else:
            self._before_trial, self.limit = (self.limit, throughput), trial
