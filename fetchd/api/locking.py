"""What a lock file and a bundle need to know of a source: its manifest, and its original files."""

import contextlib

from msgspec.structs import replace

from fetchd.api.client import Client
from fetchd.cache.staging import Staging
from fetchd.errors import UsageError
from fetchd.events import OnEvent
from fetchd.model.entry import Entry
from fetchd.model.manifest import Manifest
from fetchd.model.request import Request
from fetchd.net.urls import MASK
from fetchd.origins.registry import Origins
from fetchd.origins.source import Source, source_for
from fetchd.pulls import lookup
from fetchd.pulls.context import open_context
from fetchd.pulls.locked import manifest_at_commit
from fetchd.runtime.disk import storage_errors
from fetchd.runtime.threads import in_thread, off_loop


async def fetch_originals(client: Client, request: Request, emit: OnEvent) -> Entry:
    """For a source that may have been read from a lock file."""
    source = await off_loop(source_for, request, client.settings)
    if source.kind == "web" and MASK in source.url.partition("?")[2]:
        message = f"A lock file keeps no query. Give {source.display} in full, as an argument."
        raise UsageError(message, url=source.display)
    return await client.fetch(replace(request, format="original"), emit)


async def take_manifest(client: Client, request: Request, emit: OnEvent) -> Manifest:
    """Of what the origin has now, or offline of what is cached. A stale copy is never locked."""
    source = await off_loop(source_for, request, client.settings)
    if source.is_id:
        message = "An id means nothing on another machine. Lock the source that `fetchd ls` shows."
        raise UsageError(message, url=source.display)
    is_online = not (client.settings.offline or source.is_offline)
    request = replace(request, format="original", refresh=is_online).cleaned()
    if (
        is_online
        and source.has_revisions
        and (found := await _on_hub(client, request, source, emit))
    ):
        return found
    if not (is_online and client.settings.shared) or source.is_local:
        entry = await fetch_originals(client, request, emit)
        if not (is_online and entry.record.shared_as):
            return await off_loop(lookup.manifest_of, entry, source)
    return await _from_the_origin(client, request, source, emit)


async def _from_the_origin(
    client: Client, request: Request, source: Source, emit: OnEvent
) -> Manifest:
    """Into an empty cache. A lock guards against a shared bucket, so it takes nothing from one."""
    key, settings = lookup.key_for(source, request), replace(client.settings, shared=None)
    with storage_errors(client.cache.root):
        staging = await in_thread(lambda: Staging.create(client.cache, key, resume=False))
    try:
        async with Client(staging.scratch_path(), settings=replace(settings, daemon=None)) as alone:
            entry = await fetch_originals(alone, request, emit)
        return await off_loop(lookup.manifest_of, entry, source)
    finally:
        await in_thread(staging.discard)


async def _on_hub(
    client: Client, request: Request, source: Source, emit: OnEvent
) -> Manifest | None:
    settings, origins = client.settings, Origins(client.settings, None)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(origins.close)
        opening = open_context(
            settings, client.cache, origins, request, source, emit, needs_weights=False
        )
        return await manifest_at_commit(await stack.enter_async_context(opening))
