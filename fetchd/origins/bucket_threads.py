"""Runs obstore's blocking calls so that none can hold a pull up.

In the child of a process that has used obstore, its requests never end, not even by their time
limit. So unlike `in_thread`, this leaves a thread behind when its caller gives up.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def detached(work: Callable[[], T]) -> asyncio.Future[T]:
    outcome: Future[T] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

    threading.Thread(target=run, name="fetchd-bucket", daemon=True).start()
    return asyncio.wrap_future(outcome)
