"""Equal calls on one client share one pull, which lasts as long as any of them waits for it."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from typing import Any

from fetchd.events import Event, OnEvent
from fetchd.model.entry import Entry

Start = Callable[[OnEvent], Coroutine[Any, Any, Entry]]


class _Shared:
    def __init__(self, start: Start) -> None:
        self.waiters: dict[asyncio.Future[Entry], OnEvent] = {}
        self.task = asyncio.create_task(start(self._emit))
        self.task.add_done_callback(self._settle)

    def _emit(self, event: Event) -> None:
        for waiter, on_event in self._waiting():
            try:
                on_event(event)
            except BaseException as error:  # One caller's callback fails that caller alone.
                waiter.set_exception(error)

    def _settle(self, task: asyncio.Task[Entry]) -> None:
        error = None if task.cancelled() else task.exception()
        for waiter, _ in self._waiting():
            if task.cancelled():
                waiter.cancel()
            elif error:
                waiter.set_exception(error)
            else:
                waiter.set_result(task.result())

    def _waiting(self) -> list[tuple[asyncio.Future[Entry], OnEvent]]:
        return [each for each in self.waiters.items() if not each[0].done()]


class SharedPulls:
    def __init__(self) -> None:
        self._running: dict[Hashable, _Shared] = {}

    async def join(self, identity: Hashable, start: Start, on_event: OnEvent) -> Entry:
        shared = self._running.get(identity)
        if shared is None or shared.task.done():
            shared = self._running[identity] = _Shared(start)
        waiter: asyncio.Future[Entry] = asyncio.get_running_loop().create_future()
        shared.waiters[waiter] = on_event
        try:
            return await waiter
        finally:
            del shared.waiters[waiter]
            if not shared.waiters:
                if self._running.get(identity) is shared:
                    del self._running[identity]
                if shared.task.cancel():
                    await asyncio.wait([shared.task])

    async def cancel_all(self) -> None:
        if tasks := [shared.task for shared in self._running.values() if shared.task.cancel()]:
            await asyncio.wait(tasks)
