"""One pull: use the cached copy if it is fresh, and otherwise download, one process at a time."""

import contextlib
import dataclasses
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager

from fetchd.cache.eviction import evict, evict_superseded
from fetchd.cache.locks import download_turn
from fetchd.errors import FetchdError, NotCachedError, StorageError
from fetchd.events import Finished, Outcome
from fetchd.model.entry import Entry, Record
from fetchd.origins.hub.cache import Snapshot
from fetchd.pulls import lookup
from fetchd.pulls.adopt import find_snapshots, from_snapshots, silence_of
from fetchd.pulls.build import download
from fetchd.pulls.commits import is_provisional
from fetchd.pulls.context import PullContext
from fetchd.pulls.convert import convert
from fetchd.pulls.revalidate import Changed, Fresh, Unreachable, may_stand_in, revalidate
from fetchd.pulls.source_files import SourceFiles
from fetchd.runtime.threads import in_thread

Opening = AbstractAsyncContextManager[PullContext]
Fetch = Callable[[PullContext, SourceFiles], Awaitable[Entry]]  # Gets what the cache lacks.


async def pull(opening: Opening, fetch: Fetch = download) -> Entry:
    async with opening as context:
        entry, outcome = await _obtain(context, fetch)
        entry = await _in_form(context, entry)
    return await _finish(context, lookup.as_named(entry, context.source), outcome)


async def pull_again(opening: Opening) -> Entry:
    """Download whatever is cached, for a repair. Tensors that pass their CRCs are still reused."""
    async with opening as context, context.attempt() as files, _turn(context):
        await _resume(context)
        entry = await _in_form(context, await download(context, files))
    return await _finish(context, entry, "downloaded")


async def find_copy(context: PullContext) -> Entry | None:
    """Raises NotCachedError if there is none, and the origin may not be asked."""
    return await in_thread(lambda: _find_copy(context))


async def confirm(
    context: PullContext, copy: Entry, files: SourceFiles, *, just_fetched: bool = False
) -> Entry | None:
    """The copy if it is still good, or marked stale if the origin gives no answer at all."""
    needs_no_origin = lookup.needs_no_origin(copy, context.source, context.request)
    if context.request.offline and not needs_no_origin:
        return await _held_against_local_files(context, copy, files)
    match await revalidate(context, copy, files, just_fetched=just_fetched):
        case Fresh() if is_provisional(copy) and not needs_no_origin:
            silence = may_stand_in(context, copy) and await silence_of(files.origin)
            return Unreachable(silence).stale(context, copy) if silence else None
        case Fresh(record) if record is not copy.record:
            return await in_thread(lambda: _renewed(context, copy, record))
        case Fresh():
            return copy
        case Changed():
            return None
        case unreachable:
            return unreachable.stale(context, copy)


async def _held_against_local_files(
    context: PullContext, copy: Entry, files: SourceFiles
) -> Entry | None:
    """Offline, the copy also answers if its files are gone, or the cache can take no other."""

    def can_read_again() -> bool:
        place = copy.record.destination or copy.record.main_file
        return os.path.exists(place) and os.access(context.cache.root, os.W_OK)

    with contextlib.suppress(FetchdError):
        if isinstance(await revalidate(context, copy, files), Fresh):
            return copy
    if await in_thread(can_read_again):
        return None
    context.report.notice(
        f"Using the cached copy of {context.source.display}, since fetchd is set to be offline. "
        "Its files may have changed, or be gone."
    )
    return dataclasses.replace(copy, stale=True)


async def _obtain(context: PullContext, fetch: Fetch) -> tuple[Entry, Outcome]:
    try:
        copy, just_fetched = await find_copy(context), False
    except NotCachedError:
        if not (snapshots := await find_snapshots(context)):
            raise
        return await from_snapshots(context, snapshots, _adopt), "downloaded"
    snapshots = [] if copy else await find_snapshots(context)
    while not (copy and lookup.needs_no_origin(copy, context.source, context.request)):
        has_fallback = may_stand_in(context, copy) or bool(snapshots)
        async with context.attempt([copy] if copy else [], has_fallback=has_fallback) as files:
            if snapshots and (silence := await silence_of(files.origin)):
                if adopted := await _maybe_adopt(context, snapshots):
                    return Unreachable(silence).stale(context, adopted), "stale"
                snapshots = []  # So the Hub is worth waiting for.
                continue
            if copy and (good := await confirm(context, copy, files, just_fetched=just_fetched)):
                return good, "stale" if good.stale else "up to date"
            async with _turn(context):
                latest = await find_copy(context)
                if not latest or (copy and latest.record.created_at == copy.record.created_at):
                    await _resume(context)
                    entry = await fetch(context, files)
                    return entry, "stale" if entry.stale else "downloaded"
        copy, just_fetched = latest, True  # Another process fetched it while this one waited.
    return copy, "up to date"


async def _adopt(context: PullContext) -> Entry:
    async with context.attempt() as files, _turn(context):
        await _resume(context)
        entry = await download(context, files)
    snapshot = context.snapshot
    if snapshot and not snapshot.lists_all and context.request.format == "original":
        context.report.notice(
            f"Taken from {snapshot.folder}, which holds only the files that were once asked for."
        )
    return entry


async def _maybe_adopt(context: PullContext, snapshots: list[Snapshot]) -> Entry | None:
    with contextlib.suppress(NotCachedError):
        return await from_snapshots(context, snapshots, _adopt)
    return None


def _find_copy(context: PullContext) -> Entry | None:
    cache, source = context.cache, context.source
    if copy := lookup.find_copy(cache, source, context.request):
        cache.touch(copy)  # Or another process could evict it while it is revalidated.
    elif lookup.is_out_of_reach(source, context.request):
        hint = "Pull it once while online."
        if context.request.manifest:
            hint = "It is locked to one version. Run `fetchd sync` once while online."
        kin = lookup.relatives(cache, source)
        if any(each.record.without or not each.record.selection.is_everything for each in kin):
            hint = f"Only a part of it is, which `fetchd ls` shows. {hint}"
        if others := [each.id for each in kin if not lookup.is_own(each, source)]:
            hint = f"{others[0]} was fetched with other credentials. Give those, or that id."
        raise lookup.not_cached(source, hint)
    return copy


async def _in_form(context: PullContext, entry: Entry) -> Entry:
    if await _is_exact(context, entry):
        return entry
    made = await convert(context, entry)
    if entry.record.destination and not context.source.is_id:  # It may be a new version too.
        with contextlib.suppress(StorageError, OSError):
            await in_thread(lambda: evict_superseded(context.cache, entry))
    return dataclasses.replace(made, stale=entry.stale)


async def _is_exact(context: PullContext, entry: Entry) -> bool:
    """A selection goes through every tensor's name, which is too slow for the event loop."""
    request, source = context.request, context.source
    if request.selection.is_everything:
        return lookup.is_exact(entry, request, source)
    return await in_thread(lambda: lookup.is_exact(entry, request, source))


def _renewed(context: PullContext, copy: Entry, record: Record) -> Entry:
    with contextlib.suppress(OSError):  # A read-only cache serves hits all the same.
        return context.cache.rewrite(record)
    return copy


@contextlib.asynccontextmanager
async def _turn(context: PullContext) -> AsyncIterator[None]:
    def report_waiting(holder: str) -> None:
        context.report.status("waiting", f"Waiting for {holder}, which is fetching this.")

    await in_thread(context.cache.create)
    async with download_turn(
        context.cache.locks / str(lookup.work_key(context.source, context.request)), report_waiting
    ):
        yield


async def _resume(context: PullContext) -> None:
    await in_thread(lambda: context.workspace.open(resume=not context.reads_anew))


async def _finish(context: PullContext, entry: Entry, outcome: Outcome) -> Entry:
    if context.workspace.is_open and (excess := await in_thread(lambda: _evict(context, entry))):
        context.report.notice(
            f"The cache is {excess:,} bytes over its limit: all that it holds is pinned, "
            "loaded or was used in the last hour. Raise max_size, or run `fetchd rm`."
        )
    downloaded_bytes = context.requester.stats.downloaded_bytes
    context.report.emit(Finished(context.report.url, entry.id, outcome, downloaded_bytes))
    return entry


def _evict(context: PullContext, new: Entry) -> int:
    """Gives how far the cache is over its limit even so."""
    context.cache.touch(new)
    with contextlib.suppress(StorageError, OSError):  # The pull itself has succeeded.
        if new.record.destination or context.request.watched:
            evict_superseded(context.cache, new)
        return evict(context.cache).over_limit_bytes
    return 0
