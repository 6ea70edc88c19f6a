"""Binds the routes to aiohttp. Every request passes the access check, and every error leaves
as a problem.

Each handler is wrapped once, here: aiohttp's middlewares would do the same at a cost per request.
"""

from collections.abc import Mapping

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from fetchd.daemon.access import CORS, Needs
from fetchd.daemon.messages import MAX_BODY_BYTES
from fetchd.daemon.openapi import Route
from fetchd.daemon.problems import problem_of, problem_of_http, report_bug
from fetchd.daemon.routes import ROUTES
from fetchd.daemon.service import Service
from fetchd.errors import FetchdError
from fetchd.remote import PROBLEM_JSON, Problem

_ADVICE = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


def make_app(service: Service) -> web.Application:
    app = web.Application(client_max_size=MAX_BODY_BYTES)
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
            response = _failure(route, problem_of(error), {})
        except web.HTTPException as error:
            response = _failure(route, problem_of_http(error), error.headers)
        except ConnectionError:
            return web.Response(status=400)  # The caller has gone, and nobody reads this.
        except Exception as error:
            response = _failure(route, problem_of(report_bug(error)), {})
        service.metrics.responses[response.status] += 1
        return response

    return handle


def _failure(route: Route, problem: Problem, given: Mapping[str, str]) -> web.Response:
    headers = {name: given[name] for name in ("Allow", "Content-Range") if name in given}
    headers |= {"Cache-Control": "no-store", **_ADVICE.get(problem.status, {})}
    if route.needs is Needs.LINK:
        headers |= CORS
    if route.has_bare_errors:
        return web.Response(status=problem.status, headers=headers)
    body = msgspec.json.encode(problem) + b"\n"
    return web.Response(
        status=problem.status, headers=headers, body=body, content_type=PROBLEM_JSON
    )


async def _unmatched(service: Service, request: web.Request) -> web.StreamResponse:
    allowed: set[str] = set()
    for resource in request.app.router.resources():
        allowed |= (await resource.resolve(request))[1]
    if allowed := allowed - {"*"}:
        raise web.HTTPMethodNotAllowed(request.method, allowed)
    raise web.HTTPNotFound
