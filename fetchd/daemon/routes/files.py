"""A checkpoint's folder: its views, tensors and files. A link opens the same folder."""

import itertools

from aiohttp import web

from fetchd.daemon.auth import CORS
from fetchd.daemon.problems import AbsentViewError, UnfitViewError
from fetchd.daemon.service import Service
from fetchd.daemon.views import ServedEntry
from fetchd.errors import FormatError, NotFoundError, UsageError
from fetchd.formats.npz.npy import npy_header
from fetchd.model.entry import Entry
from fetchd.model.request import Request
from fetchd.model.tensors import StoredTensor
from fetchd.remote.messages import VIEW_NAMES
from fetchd.write.body import Segment, segment_body


async def get_tensor(service: Service, request: web.Request) -> web.StreamResponse:
    """One tensor: its little-endian bytes in C order, or an npy file."""
    served, name = await _served(service, request), request.match_info["name"]
    if _means_original(request, served, f"tensors/{name}"):
        return await _send_file(service, request, served, f"tensors/{name}")
    checkpoint, served = served.entry.id, await _with_tensors(service, served)
    tensor = served.tensors.get(name)
    if tensor is None:
        raise NotFoundError(f"{checkpoint} has no tensor {name!r}.", variable=name)
    form = request.query.get("format", "raw").lower() if request.query_string else "raw"
    if form not in ("raw", "npy"):
        raise UsageError("A tensor's ?format= is raw or npy.")
    return await _send_tensor(service, request, served, tensor, form)


async def get_shard(service: Service, request: web.Request) -> web.StreamResponse:
    """A file that manifest.json or model.json names. Its errors have no body."""
    served, index = await _served(service, request), request.match_info["index"]
    if _means_original(request, served, f"shards/{index}"):
        return await _send_file(service, request, served, f"shards/{index}")
    served = await _with_tensors(service, served)
    stored = served.entry.stored
    if not (index.isdecimal() and len(index) < 10 and int(index) < len(stored)):
        raise NotFoundError(f"{served.entry.id} has no such shard.")
    return await _send_tensor(service, request, served, stored[int(index)], "raw")


async def get_view(service: Service, request: web.Request) -> web.StreamResponse:
    """The checkpoint in this format. Without globs, an original file of this name comes first.

    It is sent straight from the cached files. Where those are originals that cannot be mapped, the
    first request makes an npz in the cache.
    """
    served, name = await _served(service, request), request.path.rpartition("/")[2]
    if _means_original(request, served, name):
        return await _send_file(service, request, served, name)
    served = await _with_tensors(service, served)
    include, exclude = request.query.getall("include", []), request.query.getall("exclude", [])
    try:
        async with service.views.using(served.entry, name, include, exclude) as body:
            return await service.sender.send(request, body, served)
    except FormatError as error:
        kind = AbsentViewError if name.endswith(".json") else UnfitViewError
        raise kind(str(error), variable=error.variable) from None


async def get_file(service: Service, request: web.Request) -> web.StreamResponse:
    """A file as it was published, such as config.json. Repr-Digest states its SHA-256."""
    served = await _served(service, request)
    return await _send_file(service, request, served, request.match_info["file"])


async def get_any_file(service: Service, request: web.Request) -> web.StreamResponse:
    """Any file of an entry of originals, also one that has the name of a view or a route."""
    served, name = await _served(service, request), request.match_info["file"]
    if served.entry.record.format != "original" or name not in served.numbers:
        name = f"files/{name}"  # The source may have a folder of this route's name.
    return await _send_file(service, request, served, name)


async def preflight(service: Service, request: web.Request) -> web.Response:
    """What a page of another origin may ask through a link."""
    headers = {
        "Access-Control-Allow-Methods": "GET, HEAD",
        "Access-Control-Allow-Headers": "*",
        "Access-Control-Allow-Private-Network": "true",
        "Access-Control-Max-Age": "3600",
    }
    return web.Response(status=204, headers=CORS | headers)


async def _served(service: Service, request: web.Request) -> ServedEntry:
    found = request.match_info
    checkpoint = found["id"] if "id" in found else service.access.scope_of(found["grant"])
    return await service.entries.get(checkpoint)


def _means_original(request: web.Request, served: ServedEntry, name: str) -> bool:
    """The folder of an entry of originals reads as its source's did, unless a view is asked for."""
    if served.entry.record.format != "original" or name not in served.numbers:
        return False
    return not request.query.keys() & {"include", "exclude", "format"}


async def _with_tensors(service: Service, served: ServedEntry) -> ServedEntry:
    async def make_npz(checkpoint: str) -> Entry:
        job = await service.jobs.submit(Request(checkpoint, "npz"), remember=False)
        return await job.result()

    return await service.entries.with_tensors(served, make_npz)


async def _send_file(
    service: Service, request: web.Request, served: ServedEntry, name: str
) -> web.StreamResponse:
    if name not in served.numbers:
        views = VIEW_NAMES if served.entry.record.source_format else ()
        names = ", ".join(dict.fromkeys([*views, *itertools.islice(served.numbers, 20)]))
        raise NotFoundError(f"{served.entry.id} has no file {name!r}. It has {names}.")
    return await service.sender.send(request, await service.views.of_file(served, name), served)


async def _send_tensor(
    service: Service, request: web.Request, served: ServedEntry, tensor: StoredTensor, form: str
) -> web.StreamResponse:
    etag = f'"{served.entry.id}-{tensor.file}-{tensor.offset:x}-{form}"'
    body = segment_body(Segment.of(tensor), etag, npy_header(tensor) if form == "npy" else b"")
    return await service.sender.send(request, body, served)
