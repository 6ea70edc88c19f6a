"""How the daemon is doing: for a supervisor, for Prometheus and for a person."""

import asyncio

from aiohttp import web
from prometheus_client.exposition import choose_encoder

from fetchd.cache.usage import total_bytes
from fetchd.daemon.routes.payloads import json_reply
from fetchd.daemon.service import Service
from fetchd.remote.messages import Health


async def get_health(service: Service, request: web.Request) -> web.Response:
    """Answers as long as the daemon does."""
    return json_reply(Health())


async def get_metrics(service: Service, request: web.Request) -> web.Response:
    """Prometheus metrics."""
    metrics, cache = service.metrics, service.cache
    entries = await asyncio.to_thread(cache.entries)
    metrics.checkpoints.set(len(entries))
    metrics.cache_bytes.set(await asyncio.to_thread(total_bytes, cache, entries))
    metrics.cache_limit_bytes.set(await asyncio.to_thread(lambda: cache.limit_bytes))
    metrics.failing_watches.set(service.watches.failing_count)
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    body = await asyncio.to_thread(encode, metrics.registry)  # The process's are read from /proc.
    return web.Response(body=body, headers={"Content-Type": content_type})


async def get_page(service: Service, request: web.Request) -> web.Response:
    """The status page."""
    return service.page.reply()
