"""/v1/checkpoints and /v1/links: what the cache holds, and who else may read it."""

import asyncio

import msgspec
from aiohttp import web

from fetchd.cache.store import Cache, Pin, Snapshot, report_of
from fetchd.cache.usage import Usage
from fetchd.daemon.auth import DEFAULT_LINK_SECONDS, STATUS_SCOPE
from fetchd.daemon.routes.payloads import json_reply, read_message
from fetchd.daemon.service import Service
from fetchd.daemon.views import find_entry
from fetchd.errors import UsageError
from fetchd.model.entry import Entry
from fetchd.model.summary import summarize, ties_of
from fetchd.remote.messages import CheckpointChange, Link, LinkRequest, to_datetime
from fetchd.remote.originals import record_to_send


def wants_tensors(request: web.Request) -> bool:
    return flag_of(request, "tensors", "true")


def flag_of(request: web.Request, name: str, default: str) -> bool:
    word = request.query.get(name, default).lower()
    if word not in ("true", "false"):
        raise UsageError(f"?{name}= is true or false.")
    return word == "true"


async def list_checkpoints(service: Service, request: web.Request) -> web.Response:
    """List the cached checkpoints, the last used first, without their tensors."""
    return json_reply(await asyncio.to_thread(_listing, service.cache))


def _listing(cache: Cache) -> bytes:
    cache = Snapshot(cache)
    entries = cache.entries()
    reports = [report_of(cache, entry, tensors=False) for entry in entries]
    reports.sort(key=lambda report: report["last_used"], reverse=True)
    usage = Usage(cache, entries)
    return msgspec.json.encode(
        {
            "checkpoints": reports,
            "total_bytes": usage.total_bytes,
            "limit_bytes": cache.limit_bytes,
            "shares": usage.shares(),
        }
    )


async def show_checkpoint(service: Service, request: web.Request) -> web.Response:
    """Describe a checkpoint and its tensors."""
    return await _described(service.cache, await _named(service, request), request)


async def get_record(service: Service, request: web.Request) -> web.Response:
    """What a fetchd client needs to copy a checkpoint's original files. It is for no other use."""
    body = await asyncio.to_thread(record_to_send, await _named(service, request))
    return web.Response(body=body, headers={"Cache-Control": "no-store"})


async def change_checkpoint(service: Service, request: web.Request) -> web.Response:
    """Pin or unpin this version. With ?follow=true, the pin moves on to each new one."""
    change, entry = await read_message(request, CheckpointChange), await _named(service, request)
    if change.pinned:
        pin: Pin = "source" if flag_of(request, "follow", "false") else "id"
        await asyncio.to_thread(service.cache.pin, entry, pin)
    else:
        await asyncio.to_thread(service.cache.unpin, entry)
    return await _described(service.cache, entry, request)


async def remove_checkpoint(service: Service, request: web.Request) -> web.Response:
    """Remove a checkpoint. Downloads of it that have begun still finish."""
    await asyncio.to_thread(service.cache.remove, await _named(service, request))
    return web.Response(status=204)


async def make_link(service: Service, request: web.Request) -> web.Response:
    """Make a read-only link to one checkpoint's folder, or to the status page."""
    wanted = await read_message(request, LinkRequest)
    if wanted.checkpoint is not None:
        await service.entries.get(wanted.checkpoint)
    return json_reply(link_to(service, wanted), 201)


def link_to(service: Service, wanted: LinkRequest) -> Link:
    seconds = wanted.expires_in or DEFAULT_LINK_SECONDS
    grant, expiry = service.access.grant(wanted.checkpoint or STATUS_SCOPE, seconds)
    # In the path, because ml5 appends names to a folder's URL as text.
    path = f"/v1/links/{grant}/" if wanted.checkpoint else f"/?key={grant}"
    origin = service.listeners.public_url
    return Link(origin and origin + path, path, to_datetime(expiry))


async def _named(service: Service, request: web.Request) -> Entry:
    return await asyncio.to_thread(find_entry, service.cache, request.match_info["id"])


async def _described(cache: Cache, entry: Entry, request: web.Request) -> web.Response:
    return json_reply(await asyncio.to_thread(_description, cache, entry, wants_tensors(request)))


def _description(cache: Cache, entry: Entry, tensors: bool) -> bytes:
    report = report_of(cache, entry, tensors)
    if report.get("tensors"):
        # JavaScript puts an object's numeric keys first, and shapes alone count a tie twice.
        report["tensor_names"] = list(report["tensors"])
        report["parameter_count"] = summarize(entry.stored, ties_of(entry)).parameter_count
    return msgspec.json.encode(report)
