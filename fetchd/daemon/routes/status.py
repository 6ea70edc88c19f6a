"""How the daemon is doing: for a supervisor, for Prometheus and for a person."""

import asyncio
import base64
import hashlib
from pathlib import Path

import aiofiles
from aiohttp import web
from prometheus_client.exposition import choose_encoder

from fetchd.cache.usage import total_bytes
from fetchd.daemon.routes.payloads import json_reply
from fetchd.daemon.service import Service
from fetchd.remote.messages import Health

_PAGE_FOLDER = Path(__file__).parent.parent / "page"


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
    page, policy = await _page_and_policy()
    headers = {
        "Content-Security-Policy": policy,
        "Referrer-Policy": "no-referrer",  # The page's URL holds its key.
        "Cache-Control": "no-store",
    }
    return web.Response(text=page, content_type="text/html", headers=headers)


async def _page_and_policy() -> tuple[str, str]:
    """One file with its style and script inside, and a policy that lets nothing else run."""
    page = await _read_page_file("index.html")
    policy = "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'"
    for tag, name in (("style", "style.css"), ("script", "script.js")):
        text = await _read_page_file(name)
        page = page.replace(f"<{tag}></{tag}>", f"<{tag}>{text}</{tag}>")
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        policy += f"; {tag}-src 'sha256-{digest}'"
    return page, policy


async def _read_page_file(name: str) -> str:
    async with aiofiles.open(_PAGE_FOLDER / name, encoding="utf-8") as file:
        return await file.read()
