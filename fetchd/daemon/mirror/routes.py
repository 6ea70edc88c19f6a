"""The Hub's routes, under /hub/KEY. Errors are written as the Hub writes them, for its clients.

Files are served under `resolve`, and the API's `revision`, `refs`, `auth-check`, `tree` and
`paths-info`. A tree comes on one page, without Xet hashes. Any other read gets 404, a write 405, a
busy daemon's caller 429, and a loop of mirrors 508.
"""

import asyncio
import posixpath
import re
import secrets
from collections.abc import Callable
from urllib.parse import parse_qs

import msgspec
from aiohttp import web

from fetchd.cache.store import Cache
from fetchd.config import Settings
from fetchd.daemon.auth import HUB_SCOPE, Access, Needs
from fetchd.daemon.guard import OriginGuard
from fetchd.daemon.jobs import Jobs
from fetchd.daemon.mirror import trees
from fetchd.daemon.mirror.answers import PAUSE_SECONDS, Answers
from fetchd.daemon.mirror.downloads import Downloads
from fetchd.daemon.mirror.files import Files
from fetchd.daemon.mirror.holdings import Holdings
from fetchd.daemon.mirror.upstream import Answer, Asker, RefusedError, Upstream
from fetchd.daemon.mirror.visit import Desk, Visit
from fetchd.daemon.problems import (
    ForbiddenError,
    TooLargeError,
    problem_of,
    problem_of_http,
    report_bug,
)
from fetchd.daemon.serve import Sender
from fetchd.daemon.views import ServedEntries, Views
from fetchd.errors import FetchdError, UsageError
from fetchd.model.manifest import path_in
from fetchd.model.request import clean_headers
from fetchd.net import urls
from fetchd.origins.hub.names import (
    DEFAULT_ENDPOINT,
    HubName,
    is_true,
    maybe_link,
    parse_uri,
    variable,
)
from fetchd.remote.messages import MirrorReport
from fetchd.runtime.threads import run_all

MIRROR_PATTERN = "/hub/{grant}{rest:(?s:.*)}"
MAX_PATHS_BYTES = 1 << 20
LOOP_DETECTED = 508
MAX_HOPS = 16  # They go upstream with questions whose answers all callers share.

_KIND = r"(?P<kind>models|datasets|spaces|kernels)"
_PLACE = r"/(?P<revision>refs/pr/\d+|refs/convert/[^/]+|[^/]+)(?:/(?P<path>.*))?"
# A repository may lack its owner. Where both readings fit, the first that is listed wins.
_ROUTES = [
    re.compile(pattern.replace("REPOSITORY", f"(?P<repository>{repository})"))
    for pattern, repository in (
        (rf"/api/{_KIND}/REPOSITORY/(?P<route>revision|tree|paths-info){_PLACE}", "[^/]+/[^/]+"),
        (rf"/api/{_KIND}/REPOSITORY/(?P<route>revision|tree|paths-info){_PLACE}", "[^/]+"),
        (rf"/api/{_KIND}/REPOSITORY/(?P<route>refs|auth-check)", "[^/]+(?:/[^/]+)?"),
        (rf"/api/{_KIND}/REPOSITORY/?", "[^/]+(?:/[^/]+)?"),
        (rf"/(?!api/)(?:{_KIND}/)?+REPOSITORY/(?P<route>resolve){_PLACE}", "[^/]+(?:/[^/]+)?"),
    )
]
_READ_ONLY = (
    "This is fetchd's mirror of the Hub, which is read-only. To write, unset HF_ENDPOINT or give "
    "HfApi the Hub's own endpoint."
)
_NO_ROUTE = (
    "This is fetchd's mirror of the Hub, which serves the files and listings of repositories and "
    "nothing else. For this call, unset HF_ENDPOINT."
)


def parse(path: str) -> tuple[str, HubName] | None:
    """`path` follows the endpoint, and is still escaped."""
    match = next(filter(None, (each.fullmatch(path) for each in _ROUTES)), None)
    if match is None:
        return None
    parts = {key: text for key, text in match.groupdict().items() if text}
    kind, revision = parts.get("kind", "models"), parts.get("revision", "main")
    place = f"{kind}/{parts['repository']}/tree/{revision}/{parts.get('path', '')}"
    if name := maybe_link(f"{DEFAULT_ENDPOINT}/{place}"):
        name = msgspec.structs.replace(name, path=name.path.rstrip("/"))
    # Its pull goes by this spelling, which must not mean anything else.
    if not name or parse_uri(name.uri(name.path).strip()) != name:
        raise UsageError("That is no name of a repository, revision or file.")
    if name.path and not path_in("", name.path):
        raise UsageError("No file here can have a backslash, or a name of over 255 bytes.")
    return parts.get("route", "revision"), name


def refuse_own_endpoint(own_url: str | None) -> None:
    """A shell that has exported the mirror's endpoint passes it on to the next `fetchd serve`.
    Loops that are longer, or go by another name, are found by the Via header."""
    if own_url and variable("HF_ENDPOINT").startswith(f"{own_url}/hub/"):
        raise UsageError(
            "HF_ENDPOINT names this daemon's own mirror, which cannot be its upstream. "
            "Start it as `HF_ENDPOINT= fetchd serve`."
        )


class Mirror:
    """The mirror's parts, under the settings in force."""

    def __init__(
        self,
        settings: Settings,
        cache: Cache,
        jobs: Jobs,
        serving: tuple[ServedEntries, Views, Sender],
        access: Callable[[], Access],
    ) -> None:
        self.report = MirrorReport()
        self._cache, self._serving, self._access = cache, serving, access
        self._holdings, self._downloads = Holdings(cache, serving[0]), Downloads(jobs, cache)
        self._name = f"fetchd-{secrets.token_hex(8)}"
        self._files = self._under(settings)

    async def configure(self, settings: Settings) -> None:
        """The answers in memory go, since other credentials may be in force."""
        earlier, self._files = self._files, self._under(settings)
        await earlier.desk.answers.close(PAUSE_SECONDS)

    async def close(self) -> None:
        await asyncio.gather(self._files.desk.answers.close(0), self._downloads.close())

    async def handle(self, request: web.Request) -> web.StreamResponse:
        try:
            answer = await self._answer(request)
        except RefusedError as error:
            answer = error.answer
        except FetchdError as error:
            answer = _as_the_hubs(error)
        except web.HTTPException as error:
            answer = Answer.refusing(error.status, problem_of_http(error).detail)
            answer.headers |= {k: v for k, v in error.headers.items() if k == "Content-Range"}
        except ConnectionError:
            answer = Answer(400, b"")  # The caller has gone, and nobody reads this.
        except Exception as error:
            answer = _as_the_hubs(report_bug(error))
        if not isinstance(answer, Answer):
            return answer
        headers = {"Content-Type": "application/json", "Cache-Control": "no-store"}
        headers |= {"Retry-After": str(PAUSE_SECONDS)} if answer.status == 429 else {}
        return web.Response(
            status=answer.status, body=answer.body, headers=headers | answer.headers
        )

    def _under(self, settings: Settings) -> Files:
        answers = Answers(Upstream(settings), self._cache, self.report)
        guard = OriginGuard(settings.allowed_prefixes)
        desk = Desk(answers, self._holdings, guard, settings.mirror_ttl, self.report)
        return Files(desk, self._downloads, *self._serving, settings.mirror_unchecked_range)

    async def _answer(self, request: web.Request) -> Answer | web.StreamResponse:
        files, caller = self._files, self._caller_of(request)
        found = parse("/" + "/".join(request.rel_url.raw_path.split("/")[3:]))
        methods = ("POST",) if found and found[0] == "paths-info" else ("GET", "HEAD")
        if request.method not in methods:
            answer = Answer.refusing(405, _READ_ONLY)
            answer.headers["Allow"] = ", ".join(methods)
            return answer
        # transformers takes a 404 for `commits` to mean that it cannot have weights converted.
        if found is None or (found[0] == "resolve" and not found[1].path):
            return Answer.refusing(404, _NO_ROUTE)
        route, name = found
        visit, query = await Visit.begin(files.desk, name, caller), request.query
        if route == "resolve":
            return await files.answer(request, visit)
        if route == "tree":
            is_recursive, is_expanded = (is_true(query.get(k, "")) for k in ("recursive", "expand"))
            return await visit.tree(name.path, is_recursive=is_recursive, is_expanded=is_expanded)
        if route == "paths-info":
            return await _paths_info(request, visit)
        if route == "revision":
            return await visit.describe(urls.escape(request.rel_url.raw_query_string))
        if route == "refs":
            return await visit.refs(urls.escape(request.rel_url.raw_query_string))
        return await visit.check_access()

    def _caller_of(self, request: web.Request) -> Asker:
        access = self._access()
        access.check(request, Needs.LINK)
        if access.scope_of(request.match_info["grant"], "--hub") != HUB_SCOPE:
            raise ForbiddenError("This key does not open the mirror. Run `fetchd url --hub`.")
        via = re.findall("fetchd-[0-9a-f]{16}", ",".join(request.headers.getall("Via", ())))
        if self._name in via or len(via) > MAX_HOPS:
            raise RefusedError(Answer.refusing(LOOP_DETECTED, "The mirror has asked itself."))
        # The daemon's token is not the Hub's to see.
        given = "" if access.has_token(request) else request.headers.get("Authorization", "")
        return Asker(clean_headers({"Authorization": given})["Authorization"], (*via, self._name))


class _Paths(msgspec.Struct):
    paths: list[str] | str = []
    expand: bool = False


async def _paths_info(request: web.Request, visit: Visit) -> Answer:
    """From the trees of the paths' folders, which other calls share."""
    if (request.content_length or 0) > MAX_PATHS_BYTES or "Transfer-Encoding" in request.headers:
        raise TooLargeError(f"Send the paths with a length, of at most {MAX_PATHS_BYTES:,} bytes.")
    body = await request.read()
    try:
        if request.content_type == "application/json":
            asked = msgspec.json.decode(body, type=_Paths)
        else:
            form = parse_qs(body.decode())
            asked = _Paths(form.get("paths", []), any(map(is_true, form.get("expand", []))))
    except ValueError:
        raise UsageError("The body names `paths`, as a form or as JSON.") from None
    given = [asked.paths] if isinstance(asked.paths, str) else asked.paths
    paths = {path for each in given if (path := path_in("", each.strip("/")))}

    async def rows_in(folder: str) -> list[object]:
        try:
            tree = await visit.tree(folder, is_recursive=False, is_expanded=asked.expand)
        except RefusedError as error:
            if folder and error.answer.code == "EntryNotFound":
                return []
            raise
        return list(await asyncio.to_thread(trees.rows_of, tree, paths))

    folders = sorted({posixpath.dirname(path) for path in paths} or {""})
    found = await run_all(map(rows_in, folders), 8)
    return Answer(200, msgspec.json.encode([row for rows in found for row in rows]))


def _as_the_hubs(error: FetchdError) -> Answer:
    """The upstream's own status where there is one. These clients retry a 429, but no 503."""
    status, message = problem_of(error).status, str(error)
    if error.code == "stopping":
        status = 429
    elif error.status and error.status >= 400:
        status = error.status
    if status == LOOP_DETECTED:
        message = "The mirror's HF_ENDPOINT leads back to the mirror itself."
    return Answer.refusing(status, message)
