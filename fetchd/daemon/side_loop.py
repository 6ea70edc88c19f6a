"""A second event loop, on a thread of its own, for the pulls.

One turn of a loop that reads a hundred fast connections takes tens of milliseconds, and planning
a huge manifest takes longer. On this loop, no request waits for either.
"""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from fetchd.model.tasks import in_thread

T = TypeVar("T")


class SideLoop:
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
