"""Bounds on how fast bodies may arrive, and how slowly."""

import asyncio
import time
from typing import Protocol


class Pace:
    """One rate limit over all connections."""

    def __init__(self, bytes_per_second: int) -> None:
        self._rate = bytes_per_second
        self._busy_until = 0.0

    async def spend(self, count: int) -> None:
        now = time.monotonic()
        self._busy_until = max(self._busy_until, now - 0.05) + count / self._rate
        await asyncio.sleep(self._busy_until - now)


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
