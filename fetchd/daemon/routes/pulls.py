"""Starting, following and cancelling pulls, and the answers for `show` and `--dry-run`."""

import asyncio
from collections.abc import AsyncIterator

import msgspec
from aiohttp import web

from fetchd.cache.store import report_of
from fetchd.daemon.jobs import Follower, Job
from fetchd.daemon.problems import problem_of
from fetchd.daemon.routes.checkpoints import flag_of, wants_tensors
from fetchd.daemon.routes.payloads import json_reply, read_request
from fetchd.daemon.service import Service
from fetchd.errors import FetchdError
from fetchd.model.description import NeedsDownloadError
from fetchd.model.request import Request
from fetchd.remote.messages import NDJSON, PullRequest, Pulls


async def start_pull(service: Service, request: web.Request) -> web.StreamResponse:
    """Pull a checkpoint. Under Accept: application/x-ndjson, progress comes first.

    The stream's events are `progress`, `status`, `notice` and `finished`, and the last line is
    `checkpoint` or `error`. Progress is repeated after 15 seconds of silence.
    """
    message, tensors = await read_request(request, PullRequest), wants_tensors(request)
    job = await service.jobs.submit(message.request().cleaned())
    if not message.wait:
        accepted = json_reply(job.report, 202)
        await service.jobs.backlog.flush()  # Once it is accepted, a pull outlasts a crash.
        return accepted
    with job.followed() as follower:
        if not wants_stream(request):
            return json_reply(await _checkpoint_json(service, job, tensors))
        return await stream(request, _lines(service, job, follower, tensors))


async def list_pulls(service: Service, request: web.Request) -> web.Response:
    """List the unfinished and recent pulls, and the watches."""
    watches = await service.watches.reports()
    return json_reply(Pulls(service.jobs.reports, watches))


async def cancel_pull(service: Service, request: web.Request) -> web.Response:
    """Cancel a pull, for all who wait for it. What it fetched is kept."""
    await service.jobs.cancel(request.match_info["job"])
    return web.Response(status=204)


async def _checkpoint_json(service: Service, job: Job, tensors: bool, **first: str) -> bytes:
    entry = await job.result()
    return await asyncio.to_thread(
        lambda: msgspec.json.encode(first | report_of(service.cache, entry, tensors))
    )


async def _lines(
    service: Service, job: Job, follower: Follower, tensors: bool
) -> AsyncIterator[bytes]:
    async for event in job.events(follower):
        yield msgspec.json.encode(event)
    yield await _checkpoint_json(service, job, tensors, event="checkpoint")


def wants_stream(request: web.Request) -> bool:
    return NDJSON in request.headers.get("Accept", "").lower()


async def stream(request: web.Request, lines: AsyncIterator[bytes]) -> web.StreamResponse:
    """A failure before the first line still gets its own status. A later one is the last line."""
    first = await anext(lines)
    response = web.StreamResponse(headers={"Content-Type": NDJSON, "X-Accel-Buffering": "no"})
    await response.prepare(request)
    await response.write(first + b"\n")
    try:
        async for line in lines:
            await response.write(line + b"\n")
    except FetchdError as error:
        failure = {"event": "error", **msgspec.structs.asdict(problem_of(error))}
        await response.write(msgspec.json.encode(failure) + b"\n")
    return response


async def describe(service: Service, request: web.Request) -> web.Response:
    """Tell a source's tensors, metadata and graph, without pulling it."""
    asked = (await read_request(request, Request)).cleaned()
    try:
        description = await service.puller.describe(asked, not flag_of(request, "download", "true"))
    except NeedsDownloadError:
        return web.Response(status=204)
    return json_reply(await asyncio.to_thread(msgspec.json.encode, description))


async def preview(service: Service, request: web.Request) -> web.Response:
    """Tell what a pull would download."""
    asked = await read_request(request, Request)
    return json_reply(await service.puller.preview(asked.cleaned()))
