"""An entry goes to the bucket by a push, and comes back by a `get` of that published version."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator
from pathlib import Path

from fetchd.cache.publish import publish
from fetchd.cache.removal import open_entry
from fetchd.cache.staging import Staging
from fetchd.cache.store import Cache
from fetchd.errors import FetchdError, FormatError, NotFoundError
from fetchd.events import Event, Progress, Reporter
from fetchd.fleet.bucket import CONNECTIONS, SharedBucket
from fetchd.fleet.copy import MAX_RECORD_BYTES, RECORD, files_of, names_of, read_copy
from fetchd.model.entry import Entry
from fetchd.model.request import Request, Selection
from fetchd.net.requester import Requester
from fetchd.origins.published import FoundManifest
from fetchd.origins.source import parse_source
from fetchd.publishing.push import PushOptions, push_files
from fetchd.pulls import lookup
from fetchd.pulls.arrivals import publish_originals
from fetchd.pulls.build import download
from fetchd.pulls.context import PullContext
from fetchd.pulls.convert import read_files
from fetchd.pulls.layers import UnpackingOrigin
from fetchd.pulls.source_files import ReadMode, SourceFile, SourceFiles
from fetchd.runtime.spans import DiskSpan
from fetchd.runtime.threads import in_thread, run_all, thread_exit_stack


async def send(context: PullContext, bucket: SharedBucket, entry: Entry) -> None:
    async with thread_exit_stack() as opened:
        await in_thread(lambda: opened.enter_context(open_entry(entry)))  # Keeps eviction away.
        files = await in_thread(lambda: files_of(entry, context.workspace.staging.scratch_path()))
        await push_files(bucket, files, RECORD, PushOptions(tag=entry.record.format))


async def read_record(context: PullContext, bucket: SharedBucket, found: FoundManifest) -> Entry:
    manifest = found.publication.manifest
    if manifest.main_file != RECORD or manifest.files[RECORD].size > MAX_RECORD_BYTES:
        raise FormatError("The version is no copy of an entry.")
    async with _getting(context, bucket, found) as (_, files):
        data = await (await _opened(bucket, files, RECORD)).read(0, MAX_RECORD_BYTES)
    return await in_thread(lambda: read_copy(data, manifest.files))


async def receive(
    context: PullContext, bucket: SharedBucket, found: FoundManifest, copy: Entry
) -> Entry:
    """Publishes the version's files under `copy`'s record."""
    staging, record, names = context.workspace.staging, copy.record, names_of(copy)
    paths = list(map(staging.side_path, names))

    def put_in_place() -> None:
        for name in sorted(record.files, key=len):  # "files/x" moves to where "x" was.
            staging.side_path(f"files/{name}").rename(staging.side_path(name))

    def discard() -> None:
        for path in (*paths, *map(staging.side_path, record.files)):
            path.unlink(missing_ok=True)

    try:
        async with _getting(context, bucket, found) as (get, files):
            # So that no room is made for a size that is a lie.
            await run_all((_opened(bucket, files, name) for name in names), CONNECTIONS)
            await download(get, files, publish=lambda _draft, _cache, got: Entry(got, Path()))
        if record.format == "original":
            await in_thread(put_in_place)
            if record.is_one_file and len(record.files) > 1:
                await _require_one_file(staging, copy)
            return await publish_originals(context, copy)
    except FetchdError:  # The origin's files will need the room.
        await in_thread(discard)
        raise
    return await in_thread(lambda: publish(context.cache, staging, record, paths))


async def _require_one_file(staging: Staging, copy: Entry) -> None:
    """Or the digest of an index would pass for a pin of the shards that it names."""
    name = copy.main_path
    alone = {name: DiskSpan(staging.side_path(name), 0, copy.record.files[name].size)}
    try:
        with contextlib.suppress(FormatError):  # `get` takes files that hold no tensors too.
            await read_files(staging, name, copy.source, alone, Selection())
    except NotFoundError:
        raise FormatError("The copy's main file names others.") from None


async def _opened(bucket: SharedBucket, files: SourceFiles, name: str) -> SourceFile:
    file = files.get(files.origin.folder + name)
    await bucket.promptly(file.open())
    return file


@contextlib.asynccontextmanager
async def _getting(
    context: PullContext, bucket: SharedBucket, found: FoundManifest
) -> AsyncIterator[tuple[PullContext, SourceFiles]]:
    """A pull of that version alone, in this pull's workspace, which has its room and resumes it."""

    def relay(event: Event) -> None:
        if isinstance(event, Progress):
            context.report.emit(event)

    request = Request(found.reference, "original", sha256=found.publication.sha256)
    source = await in_thread(lambda: parse_source(request.url))
    get = dataclasses.replace(
        context,
        request=request,
        source=source,
        key=lookup.key_for(source, request),
        mode=ReadMode(needs_weights=True, needs_all=True),
        settings=bucket.for_reading,
        cache=Cache(context.workspace.staging.scratch_path()),  # Empty, so no entry stands in.
        origins=bucket.origins,
        requester=Requester(Reporter(context.report.url, relay), bucket.policy),
    )
    try:
        async with get.attempt() as files:
            files.move_to(UnpackingOrigin(files, found, get.cache, "original", {}))
            yield get, files
    finally:
        context.requester.stats.downloaded_bytes += get.requester.stats.downloaded_bytes
