"""Concurrency with one rule: nothing that a call starts outlives the call."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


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
    """Run up to `limit` at a time and give the results in order. The first error stops the rest."""
    waiting = list(coroutines)
    numbered = enumerate(waiting)
    results: dict[int, T] = {}

    async def work() -> None:
        for index, coroutine in numbered:
            results[index] = await coroutine

    try:
        async with task_group() as group:
            for _ in range(min(limit, len(waiting))):
                group.create_task(work())
    finally:
        for _, unstarted in numbered:
            unstarted.close()
    return [results[index] for index in range(len(waiting))]


def as_job(
    work: Callable[[], T], caught: type[BaseException] = Exception
) -> tuple[Callable[[], None], asyncio.Future[T]]:
    """A job for another thread to call, and its outcome. If that is cancelled, so is the job."""
    outcome: Future[T] = Future()

    def job() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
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
    """
    finished = detached(work)
    try:
        return await asyncio.shield(finished)
    except asyncio.CancelledError:
        if stop:
            stop()
        while not finished.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([finished])
        finished.exception()  # The cancellation outranks it.
        raise
