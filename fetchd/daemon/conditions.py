"""Decides which bytes of a body a request gets, from its Range and its preconditions."""

import re
from collections.abc import Mapping

from aiohttp import web

_ONE_RANGE = re.compile(r"bytes\s*=\s*([0-9]{0,30})-([0-9]{0,30})\s*", re.IGNORECASE)


def choose_bytes(headers: Mapping[str, str], etag: str, size: int) -> tuple[int, int, int]:
    """The status, start and stop. A Range that is not one plain range is ignored, as it may be."""
    if (tags := headers.get("If-Match")) and not _tags(tags) & {"*", etag}:
        raise web.HTTPPreconditionFailed
    if (tags := headers.get("If-None-Match")) and _tags(tags) & {"*", etag, f"W/{etag}"}:
        return 304, 0, 0
    wanted = headers.get("Range")
    match = _ONE_RANGE.fullmatch(wanted) if wanted and size else None
    if match is None or headers.get("If-Range", etag) != etag:
        return 200, 0, size
    first, last = match.groups()
    if not (first or last) or (first and last and int(last) < int(first)):
        return 200, 0, size
    start = int(first) if first else max(0, size - int(last))
    if start >= size:
        raise web.HTTPRequestRangeNotSatisfiable(headers={"Content-Range": f"bytes */{size}"})
    return 206, start, min(size, int(last) + 1) if first and last else size


def _tags(header: str) -> set[str]:
    return {tag.strip() for tag in header.split(",")}
