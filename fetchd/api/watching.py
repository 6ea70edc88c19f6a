"""Follows a source from version to version.

A watcher works only while its caller waits for the next version. So a slow caller misses some and
queues none, and one who leaves the loop leaves no task, thread or open file behind.
"""

import asyncio
import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, Self, cast

from msgspec.structs import replace

from fetchd.api.dispatch import Call, Dispatcher
from fetchd.api.keywords import PullKeywords
from fetchd.api.loads import Blocking, checkpoint_loader, with_callers_gpu
from fetchd.cache.eviction import evict_left_behind
from fetchd.config import Settings
from fetchd.errors import FetchdError, NetworkError, StorageError, UsageError
from fetchd.events import Notice
from fetchd.model.entry import Entry, JustRemovedError
from fetchd.net.urls import redact
from fetchd.runtime.pauses import pause_seconds
from fetchd.runtime.threads import off_loop, run_blocking, thread_exit_stack

MAX_BACKOFF_SECONDS = 60

_COMMON = {"device": "auto", "dtype": None, "overflow": None, "slices": None}
_TO_LOAD = _COMMON | {"framework": "numpy", "mmap": True}
_TO_UPDATE = _COMMON | {"strict": True, "prefix": "", "rename": None, "ignore": (), "mutex": None}


@dataclasses.dataclass(frozen=True)
class Session:
    """What a client lends a watcher while that waits for one version."""

    settings: Settings
    dispatcher: Dispatcher
    call: Call


Opener = Callable[[PullKeywords], AbstractAsyncContextManager[Session]]
Take = Callable[[Entry], Awaitable[Any]]


class Watcher:
    """What `watch` gives. Unlike a generator, it can go on after an error or a timeout."""

    def __init__(
        self, opener: Opener, interval: float, into: Any, keywords: dict[str, Any]
    ) -> None:
        if not (isinstance(interval, int | float) and 0 < interval < math.inf):
            raise UsageError(f"interval is a number of seconds above 0, not {interval!r}.")
        usual = _TO_LOAD if into is None else _TO_UPDATE
        if unknown := keywords.keys() - {*usual, *PullKeywords.__optional_keys__}:
            case = "without" if into is None else "with"
            raise TypeError(f"unexpected keyword argument {min(unknown)!r} {case} into=")
        self._options = {name: keywords.pop(name, default) for name, default in usual.items()}
        self._open = functools.partial(opener, cast(PullKeywords, keywords))
        self._interval, self._into = float(interval), into
        self._last: Entry | None = None
        self._copies: dict[str, None] = {}  # The ids here of what was copied from a daemon.
        self._due = 0.0
        self._failures, self._complaint = 0, ""
        self._is_closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if self._is_closed:
            raise StopAsyncIteration
        async with self._open() as session:
            blocking = functools.partial(off_loop, with_callers_gpu())
            take = await blocking(self._prepare, session, blocking)
            while True:
                entry = await self._next_version(session)
                with contextlib.suppress(JustRemovedError):
                    return await self._take(take, entry)

    async def aclose(self) -> None:
        self._is_closed = True

    async def _take(self, take: Take, entry: Entry) -> Any:
        """A version that was refused counts as seen. One that was interrupted comes again."""
        try:
            result = await take(entry)
        except FetchdError as error:
            if not isinstance(error, JustRemovedError):
                self._last = entry
            raise
        self._last = entry
        return result

    async def _next_version(self, session: Session) -> Entry:
        while True:
            await asyncio.sleep(self._due - time.monotonic())
            began = time.monotonic()
            try:
                entry = await self._check(session)
            except FetchdError as error:
                if not self._may_pass(error):
                    raise
                self._failures, entry, began = self._failures + 1, None, time.monotonic()
                self._complain(session.call, error)
            else:
                self._failures, self._complaint = 0, ""
            self._due = began + pause_seconds(self._interval, self._failures, MAX_BACKOFF_SECONDS)
            if entry and not (self._last and _is_same_version(self._last, entry)):
                await off_loop(self._drop_old_copies, session.call, entry)
                return entry

    async def _check(self, session: Session) -> Entry:
        """The first is a load's, for which a cached copy may stand in. Later ones always ask."""
        call, request = session.call, session.call.request
        if self._last and not (request.offline or session.settings.offline):
            request = replace(request, refresh=True)
        request = replace(request, watched=True)
        return await session.dispatcher.fetch_tensors(Call(request, call.cache, call.emit))

    def _may_pass(self, error: FetchdError) -> bool:
        """Until a first version, the source may be mistyped, so only an outage is waited out."""
        if self._last is None:
            return isinstance(error, NetworkError)
        # One that names a URL is about what lies there, such as two models during an upload.
        return bool(error.url) or not isinstance(error, UsageError)

    def _complain(self, call: Call, error: FetchdError) -> None:
        if self._complaint != error.code:
            self._complaint = error.code
            url = self._last.source if self._last else error.url or redact(call.request.url)
            call.emit(Notice(url, f"A check failed, and the watch goes on. {error}"))

    def _drop_old_copies(self, call: Call, latest: Entry) -> None:
        """The cache takes each copy of a daemon's entry for a source of its own."""
        if latest.folder.name != latest.id:
            self._copies.pop(latest.folder.name, None)
            with contextlib.suppress(StorageError, OSError):
                old = call.cache.entries(list(self._copies))
                self._copies = dict.fromkeys(entry.id for entry in old)
                evict_left_behind(call.cache, old, latest)
            self._copies[latest.folder.name] = None

    def _prepare(self, session: Session, blocking: Blocking) -> Take:
        """Blocks. Whatever is wrong with the arguments shows before anything is fetched."""
        if self._into is not None:
            return _updater(self._into, blocking, **self._options)
        load, _ = checkpoint_loader(session.settings, session.call, **self._options)
        return lambda entry: blocking(load, entry, None)


class BlockingWatcher(Iterator[Any]):
    """What `watch_sync` gives."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def __next__(self) -> Any:
        try:
            return run_blocking(self._watcher.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    def close(self) -> None:
        run_blocking(self._watcher.aclose())


def _updater(target: Any, blocking: Blocking, *, device: Any, mutex: Any, **given: Any) -> Take:
    from fetchd.loader.into import check_rules, receiver_for
    from fetchd.loader.options import check_options
    from fetchd.loader.updates import open_checked, update

    rules = check_rules(given["strict"], given["prefix"], given["rename"], given["ignore"])
    options = check_options(given["dtype"], given["overflow"], given["slices"])
    receiver_for(target, device)
    on_loop: Any = contextlib.nullcontext()
    on_thread: Any = contextlib.nullcontext()
    if isinstance(mutex, AbstractAsyncContextManager):
        on_loop = mutex
    elif isinstance(mutex, contextlib.AbstractContextManager):
        on_thread = mutex
    elif mutex is not None:
        raise UsageError("mutex is a lock, such as an asyncio.Lock or a threading.Lock.")

    async def take(entry: Entry) -> Any:
        async with thread_exit_stack() as held:
            file = await blocking(lambda: held.enter_context(open_checked(entry, options)))
            async with on_loop:
                # The model is looked at anew, as its owner may have moved it during the wait.
                return await blocking(
                    lambda: update(receiver_for(target, device), rules, entry, file, on_thread)
                )

    return take


def _is_same_version(last: Entry, now: Entry) -> bool:
    """A version has another id in each form, and any other call may add a form to the cache."""
    if last.record.key.variant == now.record.key.variant:
        return last.id == now.id
    return _contents(last) == _contents(now)


def _contents(entry: Entry) -> object:
    return {t.name: (t.dtype, t.shape, t.crc) for t in entry.stored}, entry.metadata
