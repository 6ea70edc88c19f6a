"""Every route, once. The router and /openapi.json are both made from this table."""

import functools
import inspect
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from aiohttp import web

from fetchd.daemon.auth import Needs
from fetchd.daemon.routes import changes, checkpoints, files, mirror, pulls, status
from fetchd.daemon.routes.payloads import json_reply
from fetchd.daemon.service import Service
from fetchd.model.description import CachedCheckpoint, Description, Preview
from fetchd.model.request import Request
from fetchd.release import VERSION
from fetchd.remote.messages import (
    NDJSON,
    PROBLEM_JSON,
    VIEW_NAMES,
    Changes,
    CheckpointChange,
    Checkpoints,
    Health,
    JobReport,
    Link,
    LinkRequest,
    MirrorLinkRequest,
    MirrorReport,
    Problem,
    PullRequest,
    Pulls,
)

JSON = "application/json"
BYTES = "application/octet-stream"
CHECKPOINT = "/v1/checkpoints/{id}"
LINK = "/v1/links/{grant}"
STATUS = Needs.TOKEN_OR_STATUS_KEY

Content = type | str  # A type that is sent as JSON, or a media type.
Schemas = Mapping[type, dict[str, Any]]

_GLOBS = {"type": "array", "items": {"type": "string"}}
_COUNT = {"type": "integer", "minimum": 0}
_QUERY = {
    "after": ("The cursor of the last reply.", _COUNT),
    "wait": ("How many seconds to wait for a change, if there is none yet.", _COUNT),
    "include": ("Take only the tensors that match one of these globs.", _GLOBS),
    "exclude": ("Leave out the tensors that match one of these globs.", _GLOBS),
    "format": ("The bytes alone, or with an npy header.", {"enum": ["raw", "npy"]}),
    "tensors": ("False leaves the tensors out of the reply.", {"type": "boolean"}),
    "download": ("False gives 204 where a file would be fetched whole.", {"type": "boolean"}),
    "follow": ("Move the pin on to each new version of the source.", {"type": "boolean"}),
}
_SECURITY_SCHEMES = {
    "token": {"type": "http", "scheme": "bearer"},
    "statusKey": {"type": "apiKey", "in": "query", "name": "key"},
}
_SECURITY = {Needs.TOKEN: ["token"], Needs.TOKEN_OR_STATUS_KEY: ["token", "statusKey"]}


@dataclass(frozen=True)
class Route:
    """A method and a path, their handler, and what /openapi.json says of them."""

    method: str
    pattern: str
    handler: Callable[[Service, web.Request], Awaitable[web.StreamResponse]]
    replies: Mapping[int, Sequence[Content]]
    needs: Needs = Needs.TOKEN
    body: type | None = None
    query: Sequence[str] = ()
    has_bare_errors: bool = False  # TensorFlow.js would decode an error's body as weights.

    @property
    def path(self) -> str:
        return re.sub(r":[^}]*", "", self.pattern)


def describe_api(routes: Sequence[Route]) -> dict[str, Any]:
    replies = [each for route in routes for contents in route.replies.values() for each in contents]
    mentioned = [Problem, *replies, *(route.body for route in routes)]
    kinds = list(dict.fromkeys(each for each in mentioned if isinstance(each, type)))
    references, components = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    schemas = dict(zip(kinds, references, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "fetchd", "version": VERSION},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": _SECURITY_SCHEMES},
    }


def _operation(route: Route, schemas: Schemas) -> dict[str, Any]:
    responses = {
        str(status): {"description": "Success.", "content": _content(contents, schemas)}
        for status, contents in route.replies.items()
    }
    problem = {} if route.has_bare_errors else {PROBLEM_JSON: {"schema": schemas[Problem]}}
    responses["4XX"] = {"description": "Refused, or not found.", "content": problem}
    responses["5XX"] = {"description": "The origin or the daemon failed.", "content": problem}
    summary, _, description = (inspect.getdoc(route.handler) or "").partition("\n\n")
    operation = {
        "summary": summary,
        "description": description,
        "parameters": _parameters(route),
        "security": [{scheme: []} for scheme in _SECURITY.get(route.needs, [])],
        "responses": responses,
    }
    if route.body:
        operation["requestBody"] = {"required": True, "content": _content([route.body], schemas)}
    return operation


def _content(contents: Sequence[Content], schemas: Schemas) -> dict[str, Any]:
    return dict(
        (each, {}) if isinstance(each, str) else (JSON, {"schema": schemas[each]})
        for each in contents
    )


def _parameters(route: Route) -> list[dict[str, Any]]:
    in_path = [
        {
            "name": name,
            "in": "path",
            "required": True,
            "schema": {"type": "integer", "minimum": 0} if name == "index" else {"type": "string"},
        }
        for name in re.findall(r"\{(\w+)", route.pattern)
    ]
    in_query = [
        {"name": name, "in": "query", "description": _QUERY[name][0], "schema": _QUERY[name][1]}
        for name in route.query
    ]
    return in_path + in_query


async def get_openapi(service: Service, request: web.Request) -> web.Response:
    """This description."""
    return json_reply(describe_api(ROUTES))


def _folder(prefix: str, needs: Needs) -> Iterator[Route]:
    """The router tries these in order, so the busiest come first."""

    def file(name: str, *types: str) -> functools.partial[Route]:
        replies = {200: types, 206: types, 304: ()}
        return functools.partial(Route, "GET", f"{prefix}/{name}", replies=replies, needs=needs)

    yield file("tensors/{name:(?s:.*)}", BYTES)(files.get_tensor, query=("format",))
    yield file("shards/{index:[0-9]+}", BYTES)(files.get_shard, has_bare_errors=True)
    for name in VIEW_NAMES:
        view = file(name, JSON if name.endswith(".json") else BYTES)
        yield view(files.get_view, query=("include", "exclude"))
    yield file("files/{file:(?s:.*)}", BYTES, JSON)(files.get_any_file)
    yield file("{file:(?s:.*)}", BYTES, JSON)(files.get_file)


_DESCRIBED = {200: (CachedCheckpoint,)}

ROUTES = (
    *_folder(CHECKPOINT, Needs.TOKEN),
    *_folder(LINK, Needs.LINK),
    Route("OPTIONS", LINK + "/{file:(?s:.*)}", files.preflight, {204: ()}, Needs.LINK),
    Route("POST", "/v1/links", checkpoints.make_link, {201: (Link,)}, body=LinkRequest),
    Route("GET", "/v1/checkpoints", checkpoints.list_checkpoints, {200: (Checkpoints,)}, STATUS),
    Route("GET", CHECKPOINT, checkpoints.show_checkpoint, _DESCRIBED, STATUS, query=("tensors",)),
    Route(
        "PATCH",
        CHECKPOINT,
        checkpoints.change_checkpoint,
        _DESCRIBED,
        body=CheckpointChange,
        query=("tensors", "follow"),
    ),
    Route("GET", "/v1/records/{id}", checkpoints.get_record, {200: (BYTES,)}),
    Route("DELETE", CHECKPOINT, checkpoints.remove_checkpoint, {204: ()}),
    Route(
        "POST",
        "/v1/pulls",
        pulls.start_pull,
        {200: (CachedCheckpoint, NDJSON), 202: (JobReport,)},
        body=PullRequest,
        query=("tensors",),
    ),
    Route("GET", "/v1/pulls", pulls.list_pulls, {200: (Pulls,)}, STATUS),
    Route("DELETE", "/v1/pulls/{job}", pulls.cancel_pull, {204: ()}),
    Route(
        "GET",
        "/v1/changes",
        changes.list_changes,
        {200: (Changes, NDJSON)},
        query=("after", "wait"),
    ),
    Route(
        "POST",
        "/v1/descriptions",
        pulls.describe,
        {200: (Description,), 204: ()},
        body=Request,
        query=("download",),
    ),
    Route("POST", "/v1/previews", pulls.preview, {200: (Preview,)}, body=Request),
    Route("GET", "/v1/mirror", mirror.get_report, {200: (MirrorReport,)}, STATUS),
    Route("POST", "/v1/mirror/links", mirror.make_link, {201: (Link,)}, body=MirrorLinkRequest),
    Route("GET", "/healthz", status.get_health, {200: (Health,)}, Needs.NOTHING),
    Route("GET", "/metrics", status.get_metrics, {200: ("text/plain",)}),
    Route("GET", "/openapi.json", get_openapi, {200: (JSON,)}),
    Route("GET", "/", status.get_page, {200: ("text/html",)}, STATUS),
)
