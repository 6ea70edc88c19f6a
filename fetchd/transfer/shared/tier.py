"""Between the local cache and the origin: take the bucket's copy, wait for it, or make it.

Whatever the bucket does, the pull's result is the one that it would have had without. So a copy is
revalidated before its body is fetched, and any trouble costs one warning and nothing more.
"""

import asyncio
import contextlib
import dataclasses
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from fetchd.errors import (
    FetchdError,
    FormatError,
    IntegrityError,
    NetworkError,
    StorageError,
    means_absent,
    printable,
)
from fetchd.events import Notice, Status
from fetchd.model.entry import Entry
from fetchd.model.tasks import in_thread, task_group
from fetchd.transfer.files import Files
from fetchd.transfer.shared.checking import vouched_for
from fetchd.transfer.shared.lease import Lease
from fetchd.transfer.shared.parcel import Parcel, parcel_name, read_label
from fetchd.transfer.shared.privacy import takes_credentials
from fetchd.transfer.shared.proving import can_prove
from fetchd.transfer.shared.receiving import receive
from fetchd.transfer.shared.sending import Upload
from fetchd.transfer.shared.store import SharedStore

if TYPE_CHECKING:
    from fetchd.transfer.pull import Pull

_QUIET_UPLOAD_SECONDS = 3


class SharedTier:
    """For one pull."""

    def __init__(self, pull: "Pull", files: Files, url: str) -> None:
        self._pull = pull
        self._files = files
        self._url = url
        self._store = SharedStore(pull.settings, url, parcel_name(pull.key, pull.request))
        self._lease = Lease(self._store, lambda: self._is_usable and self._may_share)
        self._label: bytes | None = None  # The last that was looked at.
        self._is_usable = True
        self._has_warned = False

    async def obtain(self, download: Callable[[Files], Awaitable[Entry]]) -> Entry:
        async with contextlib.AsyncExitStack() as afterwards:
            afterwards.push_async_callback(self._store.connections.close)
            afterwards.push_async_callback(self._lease.release)
            try:
                is_kept_out = await self._is_kept_out()
            except NetworkError:  # The origin's, so a stale copy is the most that can be had.
                may_be_stale = self._pull.contact.unreachable and self._may_share
                if may_be_stale and (copy := await self._take()):
                    return copy
                raise
            if is_kept_out:
                return await download(self._files)
            return await self._take_or_wait() or await self._share(download)

    async def _is_kept_out(self) -> bool:
        return not self._pull.settings.share_private and await takes_credentials(self._files.origin)

    @property
    def _may_share(self) -> bool:
        return self._pull.settings.share_private or not self._pull.contact.used_credentials

    async def _take_or_wait(self) -> Entry | None:
        """None if this machine is to fetch. The label is read once more after winning the lease,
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
        earlier = self._label
        if self._is_usable:
            with self._tolerating():
                self._label = await self._store.read_label()
        if not (label := self._label) or label == earlier:
            return None
        parcel = await in_thread(lambda: read_label(label))
        if parcel is None:
            self._warn("holds a damaged record of this, which is passed over.")
            return None
        copy = await vouched_for(
            self._pull, self._files, parcel.entry, just_fetched=earlier is not None
        )
        if copy is None:
            return None
        if copy.record.sha256 and not can_prove(copy, copy.record.sha256):
            self._is_usable = False
            self._warn("holds a copy that cannot be checked against sha256, which is passed over.")
            return None
        entry = await self._receive(replace(parcel, entry=copy))
        return entry and dataclasses.replace(entry, stale=copy.stale)

    async def _receive(self, parcel: Parcel) -> Entry | None:
        pull, before = self._pull, self._store.contact.downloaded_bytes
        with self._tolerating():
            try:
                async with pull.attempt() as files:
                    return await receive(self._store, parcel, pull.cache, files)
            except (IntegrityError, FormatError):
                self._warn("holds a damaged copy of this, which is passed over.")
            except FetchdError as error:
                if not means_absent(error):  # A lifecycle rule may take the object first.
                    raise
            finally:
                pull.contact.downloaded_bytes += self._store.contact.downloaded_bytes - before
        return None

    async def _share(self, download: Callable[[Files], Awaitable[Entry]]) -> Entry:
        if not self._is_usable:
            return await download(self._files)
        fetched: asyncio.Future[Entry] = asyncio.get_running_loop().create_future()
        async with task_group() as group:
            uploading = group.create_task(self._upload(fetched))
            fetched.set_result(await download(self._files))
            if not (await asyncio.wait([uploading], timeout=_QUIET_UPLOAD_SECONDS))[0]:
                self._report(f"Waiting for the upload to {self._url}.")
        return fetched.result()

    async def _upload(self, fetched: asyncio.Future[Entry]) -> None:
        with self._tolerating():
            await Upload(self._store, fetched, lambda: self._may_share).run(self._files.workspace)

    @contextlib.contextmanager
    def _tolerating(self) -> Iterator[None]:
        """For dealings with the bucket alone. The origin's errors are the caller's to see."""
        try:
            yield
        except StorageError:
            raise
        except FetchdError as error:
            self._is_usable = False
            self._warn(f"cannot be used, so this pull goes on without it. {error}")

    def _warn(self, trouble: str) -> None:
        if not self._has_warned:
            self._has_warned, contact = True, self._pull.contact
            contact.emit(Notice(contact.url, f"The shared bucket {self._url} {trouble}"))

    def _report(self, message: str) -> None:
        contact = self._pull.contact
        contact.emit(Status(contact.url, "waiting", printable(message)))
