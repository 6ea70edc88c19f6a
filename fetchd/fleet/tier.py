"""Between the local cache and the origin: take the bucket's copy, wait for it, or make it.

Whatever the bucket does, the pull's result is the one that it would have had without. So a copy is
revalidated before its body is fetched, and any trouble costs one warning and nothing more.
"""

import asyncio
import contextlib
import dataclasses
from collections.abc import Iterator

from msgspec.structs import replace

from fetchd.cache.store import Cache
from fetchd.errors import (
    FetchdError,
    FormatError,
    IntegrityError,
    NotFoundError,
    StorageError,
    UsageError,
    means_absent,
)
from fetchd.fleet.bucket import SharedBucket
from fetchd.fleet.copy import copy_name, is_as_pinned
from fetchd.fleet.lease import Lease
from fetchd.fleet.transfer import read_record, receive, send
from fetchd.fleet.vouch import vouched_for
from fetchd.model.entry import Entry
from fetchd.model.request import Form
from fetchd.net.retry import OriginChangedError, UnreachableError
from fetchd.origins.published import FoundManifest, PublishedOrigin
from fetchd.pulls import lookup
from fetchd.pulls.build import download
from fetchd.pulls.context import PullContext
from fetchd.pulls.convert import convert
from fetchd.pulls.source_files import SourceFiles
from fetchd.runtime.threads import in_thread

_QUIET_UPLOAD_SECONDS = 3


def _as_shared(context: PullContext) -> PullContext:
    """A digest is of a source's own files, so a pinned pull shares those. If they are only to
    be converted, they stay in its workspace, and go with that."""
    if not context.request.has_digests:
        return context
    request, cache = replace(context.request, format="original"), context.cache
    if context.request.format not in ("original", "any"):
        (cache := Cache(context.workspace.staging.scratch_path())).create()
    key = lookup.key_for(context.source, request)
    return dataclasses.replace(context, request=request, key=key, cache=cache)


def _holds_a_published_version(context: PullContext) -> bool:
    """This reads the cache."""
    return any(each.record.destination for each in lookup.relatives(context.cache, context.source))


def _forms_for(context: PullContext) -> list[Form]:
    """A load takes either form. If it has an earlier version it keeps to that one's, whose pin
    then moves on. This reads the cache."""
    request, source = context.request, context.source
    if request.format != "any" or not request.selection.is_everything:
        return [request.form]
    forms: list[Form] = ["original", "npz"]
    keys = {entry.record.key for entry in lookup.relatives(context.cache, source)}
    held = [form for form in forms if lookup.key_for(source, replace(request, format=form)) in keys]
    return held or forms


class SharedTier:
    """One pull's dealings with the shared bucket."""

    def __init__(self, context: PullContext, files: SourceFiles, url: str) -> None:
        self._alone = context  # For a download that is not shared.
        self._context = _as_shared(context)
        self._files = files
        self._url = url
        name = copy_name(lookup.work_key(context.source, context.request), context.request)
        self._forms = _forms_for(self._context)
        self._was_published = _holds_a_published_version(context)
        self._bucket = SharedBucket(context.settings, url, name)
        self._lease = Lease(self._bucket, lambda: self._is_usable and self._may_share)
        self._seen: dict[Form, str] = {}  # The digests of the manifests that were last looked at.
        self._is_usable = True
        self._has_warned = False

    async def obtain(self) -> Entry:
        async with contextlib.AsyncExitStack() as afterwards:
            afterwards.push_async_callback(self._bucket.close)
            afterwards.push_async_callback(self._lease.release)
            try:
                is_kept_out = await self._is_kept_out()
            except UnreachableError:  # The origin is, so a stale copy is the most that can be had.
                if self._may_share and (copy := await self._take()):
                    return await self._kept(copy)
                raise
            if is_kept_out:
                return await download(self._alone, self._files)
            if self._context.request == self._alone.request:
                return await self._take_or_wait() or await self._share()
            entry = await self._originals()
        if entry and lookup.answers(entry, self._alone.source, self._alone.request):
            return await self._kept(entry)
        async with self._alone.attempt() as files:
            return await download(self._alone, files)

    async def _originals(self) -> Entry | None:
        """None where `get` fails and a pull may not: a folder or a lock may mean more to it than
        the one checkpoint that is asked for."""
        try:
            return await self._take_or_wait() or await self._share()
        except UsageError:
            return None
        except (IntegrityError, NotFoundError):
            if (lock := self._alone.request.manifest) and len(lock.files) > 1:
                return None
            raise

    async def _kept(self, entry: Entry) -> Entry:
        """In the caller's own cache."""
        if self._context.cache is self._alone.cache:
            return entry
        made = await convert(self._alone, entry)
        await in_thread(lambda: self._alone.cache.make_current(made))
        return dataclasses.replace(made, stale=entry.stale)

    async def _is_kept_out(self) -> bool:
        origin, request = self._files.origin, self._context.request
        if origin.requires_digests or self._was_published or isinstance(origin, PublishedOrigin):
            return True
        if request.has_digests and not request.selection.is_everything:
            return True  # It could be checked only by taking all of every file.
        await origin.resolve()
        return not self._context.settings.share_private and await origin.takes_credentials()

    @property
    def _may_share(self) -> bool:
        """A published source has digests that a copy cannot be held to, and patches that cost
        less. Like a shard's credentials, that may show only once the download has begun."""
        context = self._context
        is_private = (
            context.requester.credentials.were_needed and not context.settings.share_private
        )
        return not (is_private or isinstance(self._files.origin, PublishedOrigin))

    async def _take_or_wait(self) -> Entry | None:
        """None if this machine is to fetch. The manifest is read once more after winning the lease,
        since the last holder may have finished just before."""
        lease, announced = self._lease, ""
        while not (entry := await self._take()):
            if not (self._is_usable and self._may_share and lease.is_worth_waiting):
                break
            with self._tolerating():
                if not await lease.try_take():
                    if lease.holder != announced:
                        announced = lease.holder
                        self._report(f"Waiting for {announced}, which is fetching this to share.")
                    await lease.pause()
                elif not await lease.is_exclusive():
                    self._warn("ignores conditional writes, so machines may fetch side by side.")
        return entry

    async def _take(self) -> Entry | None:
        """The bucket's copy, if there is a new one and it is good."""
        for form in self._forms:
            if entry := await self._take_as(form):
                return entry
        return None

    async def _take_as(self, form: Form) -> Entry | None:
        context, earlier, found, copy = self._context, self._seen.get(form), None, None
        if self._is_usable:
            with self._tolerating(), self._passing_over():
                self._seen[form] = ""
                if found := await self._bucket.tagged(form):
                    self._seen[form] = found.publication.sha256
                if found and found.publication.sha256 != earlier:
                    copy = await self._record_of(found, form)
        if not (found and copy):
            return None
        copy = await vouched_for(context, self._files, copy, just_fetched=earlier is not None)
        if copy is None:
            return None
        with self._tolerating(), self._passing_over():
            entry = await receive(context, self._bucket, found, copy)
            return dataclasses.replace(entry, stale=copy.stale)
        return None

    async def _record_of(self, found: FoundManifest, form: Form) -> Entry:
        copy = await read_record(self._context, self._bucket, found)
        if copy.record.format != form or not is_as_pinned(copy, self._context.request):
            raise FormatError("The copy is of something else.")
        return copy

    async def _share(self) -> Entry:
        if not (self._is_usable and self._may_share):
            return await download(self._alone, self._files)
        entry = await download(self._context, self._files)
        is_takeable = not entry.record.destination and is_as_pinned(entry, self._context.request)
        if self._may_share and is_takeable:
            message = f"Waiting for the upload to {self._url}."
            note = asyncio.get_running_loop().call_later(
                _QUIET_UPLOAD_SECONDS, self._report, message
            )
            try:
                await send(self._context, self._bucket, entry)
            except (FetchdError, OSError) as error:  # The pull itself has succeeded.
                self._give_up(error)
            finally:
                note.cancel()
        return entry

    @contextlib.contextmanager
    def _passing_over(self) -> Iterator[None]:
        """A copy may be replaced while it is read, or lose a file to the lifecycle rule."""
        try:
            yield
        except OriginChangedError:
            pass
        except (IntegrityError, FormatError):
            self._warn("holds a damaged copy of this, which is passed over.")
        except FetchdError as error:
            if not means_absent(error):
                raise

    @contextlib.contextmanager
    def _tolerating(self) -> Iterator[None]:
        """For dealings with the bucket alone. The origin's errors are the caller's to see."""
        try:
            yield
        except StorageError:
            raise
        except FetchdError as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self._is_usable = False
        self._warn(f"cannot be used, so this pull goes on without it. {error}")

    def _warn(self, trouble: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._context.report.notice(f"The shared bucket {self._url} {trouble}")

    def _report(self, message: str) -> None:
        self._context.report.status("waiting", message)
