"""The daemon's life: listen, serve, reload on SIGHUP, and drain on SIGTERM.

Each handler is wrapped once, to check access and to turn an error into a problem. aiohttp's
middlewares would do the same at a cost per request.
"""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import sys
from collections.abc import AsyncIterator, Callable, Mapping

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from fetchd.config import Settings
from fetchd.daemon import paths, systemd
from fetchd.daemon.auth import CORS, Access, Needs
from fetchd.daemon.listeners import Listeners
from fetchd.daemon.mirror.routes import MIRROR_PATTERN, refuse_own_endpoint
from fetchd.daemon.problems import log, problem_of, problem_of_http, report_bug
from fetchd.daemon.routes.checkpoints import link_to
from fetchd.daemon.routes.payloads import MAX_LOCKED_BODY_BYTES
from fetchd.daemon.routes.table import ROUTES, Route
from fetchd.daemon.service import Service
from fetchd.daemon.status_page import StatusPage
from fetchd.daemon.watches import check_watches
from fetchd.errors import FetchdError
from fetchd.remote.messages import PROBLEM_JSON, LinkRequest, Problem
from fetchd.runtime.threads import in_thread

PULL_GRACE_SECONDS = 5
DRAIN_SECONDS = 30
IDLE_CONNECTION_SECONDS = 120
# Python's default. The command raises it, which would let ended pulls keep their buffers for long.
COLLECTOR_THRESHOLD = 700
SWITCH_SECONDS = 0.001  # A request waits this long for a busy thread, after each system call.
MOST_OPEN_FILES = 10240  # macOS allows no more.

# aiohttp would log a request that it cannot parse, with the token in it.
_SILENT = logging.Logger("aiohttp", logging.CRITICAL)

_ADVICE = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


@contextlib.asynccontextmanager
async def serving(settings: Settings) -> AsyncIterator[Service]:
    """Leaving drains: no new connection is taken, and those at work get time to finish."""
    async with _listening(settings) as listeners:
        refuse_own_endpoint(listeners.public_url)
        watches = await check_watches(settings)
        service = Service(
            settings, listeners, await Access.load(settings), await in_thread(StatusPage)
        )
        runner = web.AppRunner(
            _make_app(service),
            access_log=None,
            logger=_SILENT,
            auto_decompress=False,
            keepalive_timeout=IDLE_CONNECTION_SECONDS,
            max_line_size=64 * 1024,  # Room for the longest tensor name, escaped.
            shutdown_timeout=DRAIN_SECONDS / 2,  # aiohttp waits this long twice.
        )
        await runner.setup()
        try:
            assert runner.server
            await service.jobs.resume()
            service.watches.keep(watches)
            with listeners.accepting(runner.server):
                yield service
        finally:
            service.watches.keep({})
            await asyncio.gather(service.jobs.stop(PULL_GRACE_SECONDS), runner.cleanup())
            await service.mirror.close()
            await service.puller.close()


@contextlib.asynccontextmanager
async def _listening(settings: Settings) -> AsyncIterator[Listeners]:
    listeners = Listeners(settings)
    try:
        await in_thread(listeners.open)
        yield listeners
    finally:
        await in_thread(listeners.close)


async def run_daemon(
    settings: Settings, read_settings: Callable[[], Settings], show_link: Callable[[str], None]
) -> None:
    """Serve until SIGTERM or SIGINT. `show_link` gets the status page's link, which is secret."""
    _allow_many_files()
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.set_threshold(COLLECTOR_THRESHOLD)
    signals = asyncio.Queue[int]()
    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        loop.add_signal_handler(number, signals.put_nowait, number)
    async with serving(settings) as service:
        watchdog = asyncio.create_task(systemd.feed_watchdog(service.puller.ping))
        gc.freeze()  # A full collection of all the modules would stall every request.
        _announce(service, show_link)
        systemd.notify("READY=1")
        while await signals.get() == signal.SIGHUP:
            systemd.notify_reloading()
            await service.reload(read_settings)
            systemd.notify("READY=1")
        systemd.notify("STOPPING=1")
        log.info("Stopping.")
        for number in (signal.SIGTERM, signal.SIGINT):  # A second one ends the process at once.
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)
        watchdog.cancel()


def _announce(service: Service, show_link: Callable[[str], None]) -> None:
    log.info("The cache is %s", service.cache.root)
    if service.listeners.tcp and not service.settings.token:
        log.info("The token is in %s", paths.state_folder() / "token")
    for address in service.listeners.addresses:
        log.info("Listening on %s", address)
    if url := link_to(service, LinkRequest(None)).url:
        show_link(url)


def _allow_many_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MOST_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, MOST_OPEN_FILES)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _make_app(service: Service) -> web.Application:
    app = web.Application(client_max_size=MAX_LOCKED_BODY_BYTES)

    async def as_the_hub(request: web.Request) -> web.StreamResponse:
        response = await service.mirror.handle(request)
        service.metrics.responses[response.status] += 1
        return response

    app.router.add_route("*", MIRROR_PATTERN, as_the_hub)
    for route in ROUTES:
        handler = _guarded(service, route)
        for method in ("GET", "HEAD") if route.method == "GET" else (route.method,):
            app.router.add_route(method, route.pattern, handler)
    app.router.add_route("*", "/{any:(?s:.*)}", _guarded(service, Route("*", "", _unmatched, {})))
    return app


def _guarded(service: Service, route: Route) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            service.access.check(request, route.needs)
            response = await route.handler(service, request)
        except FetchdError as error:
            response = _failure(service, route, request, problem_of(error), {})
        except web.HTTPException as error:
            response = _failure(service, route, request, problem_of_http(error), error.headers)
        except ConnectionError:
            return web.Response(status=400)  # The caller has gone, and nobody reads this.
        except Exception as error:
            response = _failure(service, route, request, problem_of(report_bug(error)), {})
        service.metrics.responses[response.status] += 1
        return response

    return handle


def _failure(
    service: Service, route: Route, request: web.Request, problem: Problem, given: Mapping[str, str]
) -> web.Response:
    headers = {name: given[name] for name in ("Allow", "Content-Range") if name in given}
    headers |= {"Cache-Control": "no-store", **_ADVICE.get(problem.status, {})}
    if route.needs is Needs.LINK:
        headers |= CORS
    if route.has_bare_errors:
        return web.Response(status=problem.status, headers=headers)
    if route.pattern == "/" and "text/html" in request.headers.get("Accept", "").lower():
        refusal = service.page.refusal(problem)
        refusal.headers.update(headers)
        return refusal
    body = msgspec.json.encode(problem) + b"\n"
    return web.Response(
        status=problem.status, headers=headers, body=body, content_type=PROBLEM_JSON
    )


async def _unmatched(service: Service, request: web.Request) -> web.StreamResponse:
    allowed: set[str] = set()
    for each in request.app.router.resources():
        allowed |= (await each.resolve(request))[1]
    if allowed := allowed - {"*"}:
        raise web.HTTPMethodNotAllowed(request.method, allowed)
    raise web.HTTPNotFound
