"""The feed of changes, as a long poll or as a stream."""

import re
from collections.abc import AsyncIterator

import msgspec
from aiohttp import web

from fetchd.daemon.changes import Feed
from fetchd.daemon.jobs import HEARTBEAT_SECONDS
from fetchd.daemon.routes.payloads import json_reply
from fetchd.daemon.routes.pulls import stream, wants_stream
from fetchd.daemon.service import Service
from fetchd.errors import UsageError

MAX_WAIT_SECONDS = 300


async def list_changes(service: Service, request: web.Request) -> web.StreamResponse:
    """List each source's latest version. Under Accept: application/x-ndjson, new ones follow.

    `wait` is at most 300 seconds. A stream has `change` lines, a `heartbeat` every 15 seconds, and
    `stopping` at a shutdown. Pulls by id, digest or lock file, and the mirror's, are left out. A
    restart empties the feed, and old cursors still work.
    """
    feed, cursor, seconds = service.jobs.feed, _number(request, "after"), _number(request, "wait")
    if wants_stream(request) and request.method != "HEAD":
        return await stream(request, _lines(feed, cursor))
    return json_reply(await feed.after(cursor, min(seconds, MAX_WAIT_SECONDS)))


async def _lines(feed: Feed, cursor: int) -> AsyncIterator[bytes]:
    """Writing a heartbeat is also what shows that a reader has gone."""
    seconds = 0
    while not feed.is_closed:
        news = await feed.after(cursor, seconds)
        cursor, seconds = news.cursor, HEARTBEAT_SECONDS
        for change in news.changes:
            yield msgspec.json.encode({"event": "change", **msgspec.structs.asdict(change)})
        if not news.changes:
            yield msgspec.json.encode({"event": "heartbeat", "cursor": cursor})
    yield msgspec.json.encode({"event": "stopping", "cursor": cursor})


def _number(request: web.Request, name: str) -> int:
    text = request.query.get(name, "0").strip()
    if not re.fullmatch(r"[0-9]{1,30}", text):
        raise UsageError(f"?{name}= is a whole number, 0 or more.")
    return int(text)
