"""The client of a daemon. Its callers meet the same errors and events as in a direct pull."""

import asyncio
import contextlib
import dataclasses
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote

import aiohttp
import msgspec
from msgspec.structs import replace

from fetchd.cache.records import read_entry
from fetchd.cache.store import Pin
from fetchd.config import Settings
from fetchd.errors import AuthError, FetchdError, NetworkError, UsageError
from fetchd.events import Event, Notice, OnEvent
from fetchd.model.description import CheckpointReport, Description, NeedsDownloadError, Preview
from fetchd.model.entry import Entry
from fetchd.model.request import Request, Selection
from fetchd.net.trust import trust_context
from fetchd.origins.daemon import SOCKET_SITE, daemon_socket
from fetchd.origins.source import parse_source
from fetchd.remote.messages import NDJSON, SERVER_HEADER, VIEW_NAMES, Problem, PullRequest

T = TypeVar("T")

SILENCE_SECONDS = 120  # A daemon at work repeats its progress far more often than this.


class _Failure(Problem, tag_field="event", tag="error"):
    """The last line of a stream whose pull failed."""


class _Success(msgspec.Struct, tag_field="event", tag="checkpoint"):
    """The last line of a stream whose pull succeeded. Its other fields are a CheckpointReport."""


class OutdatedDaemonError(UsageError):
    """The daemon is of a release that does not know a part of the request."""


_UNKNOWN_TO_IT = re.compile(r"unknown field `|Invalid enum value '(any|original)'")
_LINE = msgspec.json.Decoder(Event | _Failure | _Success)


@dataclasses.dataclass(frozen=True)
class RemoteCheckpoint:
    """A checkpoint in the daemon's cache."""

    report: CheckpointReport
    entry: Entry | None  # Where this process can read the daemon's files.
    request: Request  # Otherwise this pulls a copy.

    def as_original(self, copy: Entry) -> Entry:
        """A copy goes by the daemon's names, since every later call that gives them goes there."""
        report = self.report
        if report["format"] == "original":  # Its record is the daemon's already.
            record = replace(copy.record, id=report["id"])
            return _as_reported(dataclasses.replace(copy, record=record), report)
        record = replace(
            copy.record,
            selection=Selection.of(report["include"], report["exclude"]),
            id=report["id"],
            source=report["source"],
            source_format=report["source_format"],
            main_file=report["entry_file"],
            digests_checked=report["digests_checked"],
        )
        return _as_reported(dataclasses.replace(copy, record=record), report)


class Daemon:
    """The daemon that `settings.daemon` names, by a socket's path or a URL."""

    def __init__(self, settings: Settings) -> None:
        if not settings.daemon:
            raise UsageError("No daemon is named. Set FETCHD_DAEMON to its socket or its URL.")
        self._settings = settings
        self._session: aiohttp.ClientSession | None = None
        self._connecting = asyncio.Lock()
        self.socket = daemon_socket(settings)
        self._headers = {}
        if self.socket is None:
            self._origin = self._address = settings.daemon.rstrip("/")
            if set("@?#") & set(self._origin):
                raise UsageError("FETCHD_DAEMON takes a plain URL. Put the token in FETCHD_TOKEN.")
            if settings.token:
                self._headers["Authorization"] = f"Bearer {settings.token}"
        elif re.fullmatch(r"[^/]*:\d+/?", self.socket):
            raise UsageError(f"FETCHD_DAEMON needs its scheme, as in http://{self.socket}.")
        else:
            self._origin, self._address = SOCKET_SITE, self.socket

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            await session.close()

    async def pull(self, request: Request, on_event: OnEvent | None = None) -> RemoteCheckpoint:
        """Wait for the daemon to pull. It goes on even if this call is cancelled."""
        report = await self.pull_there(request, on_event)
        entry = await asyncio.to_thread(_readable_entry, report)
        held = Selection.of(report["include"], report["exclude"])
        if (
            entry is None
            and request.format == "any"
            and request.selection not in (held, Selection())
        ):
            # A load of a few tensors should not copy them all.
            part = Request(report["id"], None, request.include, request.exclude)
            report = await self.pull_there(part) | {"stale": report["stale"]}
        if entry is None and report["format"] != "original":
            _refuse_hidden(report["files"])
        return RemoteCheckpoint(report, entry, self._copy_request(report, request))

    async def pull_there(
        self, request: Request, on_event: OnEvent | None = None
    ) -> CheckpointReport:
        """`pull`, for a caller who does not need the files."""
        try:
            return await self._follow(request, on_event)
        except OutdatedDaemonError:
            if request.format == "original" or request.manifest:
                raise
        if request.companions and on_event:
            message = "The daemon is too old to bring a folder's config and tokenizer. Upgrade it."
            on_event(Notice((await asyncio.to_thread(parse_source, request.url)).display, message))
        form = None if request.format == "any" else request.format
        plain = replace(request, format=form, companions=False, watched=False)
        return await self._follow(plain, on_event)

    async def record(self, checkpoint: str) -> bytes:
        """See `remote.originals`."""
        async with self._ask("GET", f"/v1/records/{checkpoint}", None, "*/*") as response:
            return await response.read()

    async def describe(self, request: Request, *, download: bool = True) -> Description:
        path = "/v1/descriptions" if download else "/v1/descriptions?download=false"
        return await self._inspect(path, request, Description)

    async def preview(self, request: Request) -> Preview:
        return await self._inspect("/v1/previews", request, Preview)

    async def submit(self, request: Request) -> dict[str, Any]:
        """Start a pull in the background, and return its job."""
        detached = PullRequest(**msgspec.structs.asdict(request), wait=False)
        return await self._call("POST", "/v1/pulls", detached)

    async def jobs(self) -> dict[str, Any]:
        """The daemon's "pulls", unfinished and recent, and its "watches"."""
        return await self._call("GET", "/v1/pulls")

    async def cancel(self, job: str) -> None:
        await self._call("DELETE", f"/v1/pulls/{quote(job, safe='')}")

    async def link(self, checkpoint: str | None, seconds: float | None = None) -> dict[str, Any]:
        """A read-only link to a checkpoint's folder, or for None to the status page."""
        body = {"checkpoint": checkpoint, "expires_in": seconds}
        return await self._link("/v1/links", body)

    async def mirror_link(self, seconds: float | None = None) -> dict[str, Any]:
        """The endpoint of the Hub's mirror, with a key to it."""
        return await self._link("/v1/mirror/links", {"expires_in": seconds})

    async def _link(self, route: str, body: dict[str, Any]) -> dict[str, Any]:
        link = await self._call("POST", route, body)
        if self.socket is None:  # Behind a proxy, the daemon cannot know its own URL.
            link["url"] = self._origin + link["path"]
        return link

    async def checkpoints(self) -> dict[str, Any]:
        """The daemon's "checkpoints", their "total_bytes" and the cache's "limit_bytes"."""
        return await self._call("GET", "/v1/checkpoints")

    async def remove(self, checkpoint: str) -> None:
        await self._call("DELETE", _checkpoint_path(checkpoint))

    async def set_pin(self, checkpoint: str, pin: Pin | None) -> dict[str, Any]:
        """None unpins it. Gives the checkpoint as it is then."""
        query = "?tensors=false&follow=true" if pin == "source" else "?tensors=false"
        return await self._call(
            "PATCH", _checkpoint_path(checkpoint) + query, {"pinned": bool(pin)}
        )

    def _copy_request(self, checkpoint: CheckpointReport, asked: Request) -> Request:
        folder = self._origin + _checkpoint_path(checkpoint["id"])
        if checkpoint["format"] == "original":
            return Request(f"{folder}/files/", "original", headers=self._headers)
        return Request(
            f"{folder}/model.npz",
            format=None if asked.format == "any" else asked.format,
            files=tuple(checkpoint["files"]),
            headers=self._headers,
        )

    async def _follow(self, request: Request, on_event: OnEvent | None) -> CheckpointReport:
        async with contextlib.aclosing(self._pull_lines(request)) as lines:
            async for line in lines:
                if isinstance(line, _Failure):
                    raise line.error()
                if isinstance(line, dict):
                    return line
                if on_event is not None:
                    on_event(line)
        raise self._lost()

    async def _pull_lines(
        self, request: Request
    ) -> AsyncGenerator[Event | _Failure | CheckpointReport, None]:
        async with self._ask("POST", "/v1/pulls?tensors=false", request, NDJSON) as response:
            async for text in response.content:
                line = _LINE.decode(text)
                is_report = isinstance(line, _Success)
                yield msgspec.json.decode(text, type=CheckpointReport) if is_report else line

    async def _inspect(self, path: str, request: Request, kind: type[T]) -> T:
        """No progress comes meanwhile, and a source that must be scanned can take long."""
        async with self._ask("POST", path, request, "application/json", None) as response:
            if response.status == 204:
                raise NeedsDownloadError
            return msgspec.json.decode(await response.read(), type=kind)

    async def _call(self, method: str, path: str, body: object = None) -> dict[str, Any]:
        async with self._ask(method, path, body, "application/json") as response:
            if response.status == 204:
                return {}
            return msgspec.json.decode(await response.read(), type=dict[str, Any])

    @contextlib.asynccontextmanager
    async def _ask(
        self,
        method: str,
        path: str,
        body: object,
        accept: str,
        silence_seconds: float | None = SILENCE_SECONDS,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        headers = {**self._headers, "Accept": accept, "Content-Type": "application/json"}
        if isinstance(body, Request) and (server := await asyncio.to_thread(server_of, body.url)):
            headers[SERVER_HEADER] = server
        session = await self._connected()
        try:
            async with session.request(
                method,
                self._origin + path,
                data=None if body is None else msgspec.json.encode(body),
                headers=headers,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(
                    sock_connect=self._settings.connect_timeout, sock_read=silence_seconds
                ),
            ) as response:
                if response.status >= 300:
                    raise self._refusal(msgspec.json.decode(await response.read(), type=Problem))
                yield response
        except aiohttp.InvalidURL:
            raise UsageError(f"FETCHD_DAEMON is not a valid URL: {self._address}") from None
        except aiohttp.ClientConnectorError as error:
            raise self._unreachable(error) from None
        except (aiohttp.ClientError, TimeoutError):
            raise self._lost() from None
        except msgspec.DecodeError:
            message = f"What answers at {self._address} is no fetchd daemon. Check FETCHD_DAEMON."
            raise NetworkError(message) from None

    async def _connected(self) -> aiohttp.ClientSession:
        async with self._connecting:
            if self._session is None:
                self._session = aiohttp.ClientSession(
                    connector=await self._connector(),
                    read_bufsize=1024**2,  # Also bounds a line.
                )
            return self._session

    async def _connector(self) -> aiohttp.BaseConnector:
        if self.socket is not None:
            return aiohttp.UnixConnector(self.socket, limit=0)
        trust = await asyncio.to_thread(trust_context, self._settings.ca_bundle)
        return aiohttp.TCPConnector(ssl=trust, limit=0)

    def _refusal(self, problem: Problem) -> FetchdError:
        if problem.status == 400 and _UNKNOWN_TO_IT.search(problem.detail):
            return OutdatedDaemonError(
                f"The daemon at {self._address} is too old for `get` and lock files. "
                "Upgrade fetchd there and restart it, or unset FETCHD_DAEMON."
            )
        return problem.error()

    def _unreachable(self, error: aiohttp.ClientConnectorError) -> FetchdError:
        if isinstance(error, aiohttp.ClientSSLError):
            return NetworkError(
                f"TLS failed with the daemon at {self._address}: {error.os_error}. "
                "If its certificate is private, set ca_bundle."
            )
        if isinstance(error.os_error, PermissionError):
            return AuthError(f"You may not open {self._address}. Ask to join its group.")
        return NetworkError(
            f"No daemon answers at {self._address}. "
            "Start one with `fetchd serve`, or correct or unset FETCHD_DAEMON."
        )

    def _lost(self) -> FetchdError:
        return NetworkError(
            f"The daemon at {self._address} stopped answering. Check its log, and try again."
        )


def server_of(url: str) -> str | None:
    """The name of the server that a bucket's URL means here. This may read AWS profiles."""
    server = parse_source(url).server
    return server.name if server else None


def _refuse_hidden(side_files: Iterable[str]) -> None:
    if hidden := list(filter(_is_hidden_by_a_route, side_files)):
        raise UsageError(
            f"The daemon serves a view of its own as {min(hidden)}, so it cannot pass on that "
            "side file with an npz. Use `get`, leave it out, or pull without FETCHD_DAEMON."
        )


def _is_hidden_by_a_route(side_file: str) -> bool:
    return side_file in VIEW_NAMES or bool(re.match(r"tensors/|shards/[0-9]+\Z", side_file))


def _checkpoint_path(checkpoint: str) -> str:
    return f"/v1/checkpoints/{quote(checkpoint, safe='')}"


def _folder_of(checkpoint: CheckpointReport) -> Path:
    path = Path(checkpoint["path"])
    return next((each for each in reversed(path.parents) if each.name == checkpoint["id"]), path)


def _as_reported(entry: Entry, checkpoint: CheckpointReport) -> Entry:
    """One entry answers for every commit that has its files, and one of originals for a folder
    and for its main file. The report says which was asked for."""
    record = replace(entry.record, commit=checkpoint["commit"])
    if record.format == "original":
        is_folder = Path(checkpoint["path"]).parent == _folder_of(checkpoint)
        record = replace(record, is_folder=is_folder)
    return dataclasses.replace(entry, record=record, stale=checkpoint["stale"])


def _readable_entry(checkpoint: CheckpointReport) -> Entry | None:
    try:
        entry = read_entry(_folder_of(checkpoint))
    except (OSError, FetchdError):
        return None
    if entry is None or entry.id != checkpoint["id"]:
        return None
    if not all(os.access(path, os.R_OK) for path in entry.paths):
        return None
    return _as_reported(entry, checkpoint)
