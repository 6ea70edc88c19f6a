"""Runs a verb's async part. Only a verb that needs the network pays for these imports."""

import asyncio
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from msgspec.structs import replace

from fetchd.api.client import Client
from fetchd.cache.store import Cache
from fetchd.cli.options import Invocation
from fetchd.cli.progress import Display, Tracker
from fetchd.errors import FetchdError
from fetchd.model.request import Request
from fetchd.wording import format_size

T = TypeVar("T")


def run_with_client(
    invocation: Invocation, sources: Iterable[str], work: Callable[[Client, Display], Awaitable[T]]
) -> T:
    """Ctrl-C and SIGTERM cancel the work and wait for it, so that a pull records how far it got."""

    async def run(display: Display) -> T:
        task = asyncio.current_task()
        assert task is not None
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        settings = replace(invocation.settings, progress=False)  # `display` shows it.
        async with Client(settings=settings) as client:
            return await work(client, display)

    if not invocation.settings.offline and any("://" in source for source in sources):
        _import_aiohttp_without_roots()
    display = Display(invocation)
    try:
        with display:
            return asyncio.run(run(display))
    except asyncio.CancelledError:
        raise SystemExit(128 + signal.SIGTERM) from None
    except KeyboardInterrupt:
        _tell_what_is_kept(invocation, [row.label for row in display.rows])
        raise


def _tell_what_is_kept(invocation: Invocation, sources: list[str]) -> None:
    from fetchd.pulls.unfinished import unfinished_pulls

    if sys.stderr.isatty():
        invocation.tell("")  # The terminal has echoed ^C.
    stopped = [
        each
        for each in unfinished_pulls(Cache(invocation.settings.cache_dir))
        if not each.is_running and any(map(each.is_of, sources))
    ]
    if invocation.settings.daemon and not stopped and any("://" in each for each in sources):
        invocation.tell("The daemon goes on with what it has begun. See `fetchd ps`.")
    # A local file is quick to read again, and --refresh does that.
    for pull in {each.source: each for each in stopped[::-1] if "://" in each.source}.values():
        sizes = filter(None, (pull.completed_bytes, pull.total_bytes))
        fate = "Run the same command again, and the pull will resume."
        if not pull.will_resume:
            fate = "This server does not let a download go on, so the next pull starts over."
        invocation.tell(f"{pull.source}: stopped at {' of '.join(map(format_size, sizes))}. {fate}")


def run_each(
    invocation: Invocation,
    requests: list[Request],
    work: Callable[[Client, Request, Tracker], Awaitable[T]],
) -> list[T | FetchdError]:
    """All at once. One that fails is reported there and then, and does not stop the others."""

    async def attempt(client: Client, display: Display, request: Request) -> T | FetchdError:
        tracker = display.tracker(request.url)
        try:
            return await work(client, request, tracker)
        except FetchdError as error:
            display.fail(error)
            return error
        finally:
            tracker.is_over = True

    async def attempt_all(client: Client, display: Display) -> list[T | FetchdError]:
        return await asyncio.gather(*(attempt(client, display, each) for each in requests))

    return run_with_client(invocation, (each.url for each in requests), attempt_all)


def _import_aiohttp_without_roots() -> None:
    """Save a fifth of a small pull's time: on import, aiohttp parses the system's roots twice.

    They are for its default TLS context. fetchd brings its own, except to a proxy that speaks TLS.
    """
    proxies = (url for name, url in os.environ.items() if name.lower().endswith("_proxy"))
    if any("https:" in url.lower() for url in proxies):
        return
    users_roots = os.environ.get("SSL_CERT_FILE")
    os.environ["SSL_CERT_FILE"] = os.devnull
    import aiohttp  # noqa: F401

    if users_roots is None:
        del os.environ["SSL_CERT_FILE"]
    else:
        os.environ["SSL_CERT_FILE"] = users_roots
