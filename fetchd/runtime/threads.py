"""Tasks and threads, with one rule: nothing that a call starts outlives the call.

The call runs on a private loop thread. Its blocking steps come back to the caller's own thread,
which is idle anyway and holds what torch keeps per thread: the current device and stream.
"""

import asyncio
import contextlib
import contextvars
import functools
import itertools
import os
import queue
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

T = TypeVar("T")

_TURN_SECONDS = 0.005

_cancelled = contextvars.ContextVar[threading.Event | None]("cancelled", default=None)


P = ParamSpec("P")

_Errands = queue.SimpleQueue[Callable[[], None] | None]
_caller: contextvars.ContextVar[_Errands | None] = contextvars.ContextVar("caller", default=None)


def usable_cores() -> int:
    """A job scheduler or `taskset` may grant fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@contextlib.asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """A TaskGroup that raises its first error itself, not a group."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except BaseExceptionGroup as errors:
        first = errors.exceptions[0]
    else:
        return
    raise first


async def run_all(coroutines: Iterable[Coroutine[Any, Any, T]], limit: int = 256) -> list[T]:
    """Run up to `limit` at a time and give the results in order. The first error stops the rest.

    A generator is asked for each coroutine when its turn comes, so what it loops over must not
    change meanwhile."""
    waiting = iter(coroutines)
    made = list(coroutines) if isinstance(coroutines, Collection) else []
    first: list[Coroutine[Any, Any, T]] = []
    ordered = itertools.chain(first, waiting)
    results: list[Any] = []

    async def work() -> None:
        for coroutine in ordered:
            index = len(results)
            results.append(None)
            results[index] = await coroutine

    try:
        first.extend(itertools.islice(waiting, limit))
        async with task_group() as group:
            for _ in first:
                group.create_task(work())
    finally:
        for unstarted in (made or first)[len(results) :]:
            unstarted.close()
    return results


async def in_turns(items: Iterable[T]) -> AsyncIterator[T]:
    """For a long loop over what belongs to the event loop: other tasks get turns meanwhile."""
    began = time.monotonic()
    for item in items:
        yield item
        if time.monotonic() - began > _TURN_SECONDS:
            await asyncio.sleep(0)
            began = time.monotonic()


def as_job(
    work: Callable[[], T], caught: type[BaseException] = Exception
) -> tuple[Callable[[], None], asyncio.Future[T]]:
    """A job for another thread to call, and its outcome. If that is cancelled, so is the job."""
    outcome: Future[T] = Future()

    def job() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except StopIteration as error:  # asyncio cannot pass it on, and would wait for ever.
                failure = RuntimeError("a job raised StopIteration")
                failure.__cause__ = error
                outcome.set_exception(failure)
            except caught as error:
                outcome.set_exception(error)

    return job, asyncio.wrap_future(outcome)


def detached(work: Callable[[], T]) -> asyncio.Future[T]:
    """The exception to the rule: a thread that is left behind if its caller gives up.

    It is for calls that cannot be interrupted, such as obstore's requests.
    """
    job, outcome = as_job(work, BaseException)
    threading.Thread(target=job, name="fetchd-worker", daemon=True).start()
    return outcome


async def in_thread(work: Callable[[], T], stop: Callable[[], object] | None = None) -> T:
    """Run `work` on a thread of its own, so that long jobs starve no pool.

    On cancellation this calls `stop` and waits for the thread, so that clean-up never races it.
    Long work ends early by calling `check_cancelled`.
    """
    cancelled = threading.Event()

    def run() -> T:
        _cancelled.set(cancelled)
        return work()

    finished = detached(run)
    try:
        await asyncio.wait([finished])
    except asyncio.CancelledError:
        cancelled.set()
        if stop:
            stop()
        while not finished.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([finished])
        finished.exception()  # The cancellation outranks it.
        raise
    return finished.result()


@contextlib.asynccontextmanager
async def thread_exit_stack() -> AsyncIterator[contextlib.ExitStack]:
    """An ExitStack that is unwound on a thread, even after a cancellation.

    Closing a large file that has no name left takes as long as deleting it. Open each file and put
    it on the stack in one `in_thread` call, so that no cancellation comes between the two.
    """
    stack = contextlib.ExitStack()
    try:
        yield stack
    finally:
        await in_thread(stack.close)


def check_cancelled() -> None:
    """Raise CancelledError if this thread is `in_thread`'s, and its caller was cancelled."""
    if (cancelled := _cancelled.get()) and cancelled.is_set():
        raise asyncio.CancelledError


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
