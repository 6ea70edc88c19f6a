"""Runs async calls for blocking callers, also those inside a running loop or a forked child.

The call runs on a private loop thread. Its blocking steps come back to the caller's own thread,
which is idle anyway and holds what torch keeps per thread: the current device and stream.
"""

import asyncio
import contextlib
import contextvars
import functools
import queue
import threading
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from fetchd.model.tasks import as_job, in_thread

P = ParamSpec("P")
T = TypeVar("T")

_Errands = queue.SimpleQueue[Callable[[], None] | None]
_caller: contextvars.ContextVar[_Errands | None] = contextvars.ContextVar("caller", default=None)


async def off_loop(work: Callable[..., T], *args: Any, **keywords: Any) -> T:
    """Run blocking work on the blocked caller's thread if there is one, else on a new thread."""
    bound = functools.partial(work, *args, **keywords)
    errands = _caller.get()
    if errands is None:
        return await in_thread(bound)
    errand, outcome = as_job(bound)
    errands.put(errand)
    return await outcome


def run_blocking(call: Coroutine[Any, Any, T]) -> T:
    """Each call gets a loop and a thread that end with it, so a fork inherits neither."""
    errands: _Errands = queue.SimpleQueue()
    context = contextvars.copy_context()
    context.run(_caller.set, errands)
    loop = asyncio.new_event_loop()
    task = loop.create_task(call, context=context)

    def drive() -> None:
        try:
            with contextlib.suppress(BaseException):  # The caller takes it from the task.
                loop.run_until_complete(task)
            loop.run_until_complete(loop.shutdown_asyncgens())
        finally:
            loop.close()
            errands.put(None)

    thread = threading.Thread(target=drive, name="fetchd-loop", daemon=True)
    try:
        thread.start()
        for errand in iter(errands.get, None):
            errand()
    except BaseException:  # Ctrl-C: let the pull put its partial work away first.
        with contextlib.suppress(RuntimeError):  # The loop has closed already.
            loop.call_soon_threadsafe(task.cancel)
        with contextlib.suppress(RuntimeError):  # It has yet to start, and will then stop at once.
            thread.join()
        raise
    thread.join()
    return task.result()


def blocking(call: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """The `_sync` twin of an async function."""

    @functools.wraps(call)
    def twin(*args: P.args, **keywords: P.kwargs) -> T:
        return run_blocking(call(*args, **keywords))

    twin.__name__ = twin.__qualname__ = f"{call.__name__}_sync"
    return twin
