"""Reads a file while the daemon's pull fetches it. No body completes unless its digest matched.

These clients check nothing, and one that is cut off keeps what it has and resumes. So:

- The last bytes of every body wait for the digest. They also trickle out, all but the very last,
  to keep a waiting client from timing out.
- If the pull starts over, what it had written before is compared with the final file. A body
  that may have had other bytes is cut.
- Before the first unproven byte leaves, a note goes to disk. It is removed only when all such
  bytes have turned out right. While it is there, nobody may resume that file.

A resume is recognised by its `Range: bytes=N-`, and refused with 412. One that uses a closed range,
or goes to another daemon, cannot be recognised.
"""

import asyncio
import contextlib
import hashlib
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from fetchd.cache.store import Cache
from fetchd.daemon.jobs import Jobs
from fetchd.daemon.mirror.holdings import version_of
from fetchd.daemon.mirror.visit import Permit
from fetchd.daemon.problems import log
from fetchd.download.extents import Placement
from fetchd.download.scheduler import on_placement
from fetchd.errors import IntegrityError
from fetchd.model.entry import Entry
from fetchd.pulls.mirrored import request_for
from fetchd.runtime.disk import fsync_paths, names_in, status_of, storage_errors
from fetchd.runtime.spans import DiskSpan, SpanReader, crc_on_disk
from fetchd.runtime.threads import in_thread

HELD_BACK_BYTES = 4096  # At one for each pause, they last for over three hours.
PAUSE_SECONDS = 3.0  # huggingface_hub gives up after ten.
DOUBT_SECONDS = 7 * 24 * 3600
_POLL_SECONDS = 0.01
_AHEAD_BYTES = 16 << 20  # Of what a client waits for, this much is put first.
_MAX_RUN_BYTES = 64 << 20


def _key_of(permit: Permit) -> str:
    text = "\0".join([permit.name.prefix.lower(), permit.name.path, version_of(permit.file)])
    return hashlib.sha256(text.encode()).hexdigest()[:32]


class Doubts:
    """The files of which a client may hold wrong bytes. Its methods block."""

    def __init__(self, cache: Cache) -> None:
        self._folder = cache.base / "mirror" / "doubts"

    def has(self, key: str) -> bool:
        status = status_of(self._folder / key)
        return status is not None and time.time() - status.st_mtime < DOUBT_SECONDS

    def add(self, key: str) -> bool:
        """False if it was in doubt already."""
        with storage_errors(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            for each in names_in(self._folder, "[0-9a-f]{32}"):
                if not self.has(each):
                    self.remove(each)
            is_new = not self.has(key)
            (self._folder / key).touch()
            fsync_paths([self._folder, self._folder.parent])
        return is_new

    def remove(self, key: str) -> None:
        with contextlib.suppress(OSError):
            (self._folder / key).unlink()


@dataclass
class _Copy:
    """What one attempt at the pull writes."""

    placement: Placement
    hurry: Callable[[int, int], object]
    fd: int | None = None  # Stays None if it cannot be read as one file.
    is_sound: bool = False  # All that it has landed is known to be right.

    @property
    def path(self) -> Path | None:
        extents = self.placement.extents
        is_flat = all(
            each.path == extents[0].path and each.offset == each.start for each in extents
        )
        return extents[0].path if extents and is_flat else None


class Download:
    """One pull of one file, which any number of clients read."""

    def __init__(self, permit: Permit, jobs: Jobs, doubts: Doubts) -> None:
        self._permit, self._doubts, self._key = permit, doubts, _key_of(permit)
        self._copies: list[_Copy] = []
        self._final: int | None = None  # A descriptor of the whole file, once it is proven.
        self._changed = asyncio.Event()
        self._hurried: set[int] = set()  # Since the last look.
        self._noting: asyncio.Task[bool] | None = None  # The doubt. True if it is only our own.
        self._files, self._users = contextlib.ExitStack(), 1
        self.task = asyncio.create_task(self._run(jobs))

    async def owns_the_doubt(self) -> bool:
        """Then whoever resumes has no bytes but those that this download is yet to judge."""
        return self._noting is not None and await asyncio.shield(self._noting)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keeps the descriptors that `runs` gives open."""
        self._users += 1
        try:
            yield
        finally:
            self._release()

    async def until_readable(self, span: range) -> bool:
        """Wait for the span's first bytes. False if the pull has ended, and the cache has them."""
        while not self.task.done():
            if self._landed(span).stop > span.start:
                return True
            await self._changed.wait()
        return False

    async def runs(self, span: range, *, waits: bool) -> AsyncIterator[tuple[int, range]]:
        """A descriptor and bytes in it, until the span is used up. Unless the caller `waits` for
        the digest, it gets each byte as it lands. Raises if the body must not complete."""
        # Whoever starts further in may hold bytes of any earlier attempt.
        first, sent_at = 0 if span.start else max(0, len(self._copies) - 1), time.monotonic()
        if waits and self._final is None:
            self._noting = self._noting or asyncio.create_task(self._note_doubt())
            await asyncio.shield(self._noting)
        while span:
            if self._final is not None and all(each.is_sound for each in self._copies[first:]):
                yield self._final, span
                return
            if self.task.done():
                self.task.result()
                raise IntegrityError(f"{self._shown} arrived damaged at first. Ask for it again.")
            run, fd = self._landed(span), self._copies[-1].fd
            if waits:
                is_due = time.monotonic() - sent_at >= PAUSE_SECONDS
                run = run[:-HELD_BACK_BYTES] or run[: is_due and len(span) > 1]
            if run and fd is not None:
                yield fd, run
                span, sent_at = span[len(run) :], time.monotonic()
            else:
                await self._changed.wait()

    @property
    def _shown(self) -> str:
        return self._permit.name.uri(self._permit.name.path)

    def _landed(self, span: range) -> range:
        """The start of the span, as far as it can be read now. What follows that is put first."""
        copy = self._copies[-1] if self._copies else None
        if copy is None or copy.fd is None:
            return span[:0]
        spans = copy.placement.landed_from(span.start, span[:_MAX_RUN_BYTES].stop)
        count = sum(each.size for each in spans)
        awaited = span[count : count + _AHEAD_BYTES]
        if count <= HELD_BACK_BYTES and awaited and awaited.start not in self._hurried:
            self._hurried.add(awaited.start)
            copy.hurry(awaited.start, awaited.stop)
        return span[:count]

    async def _note_doubt(self) -> bool:
        return await asyncio.to_thread(self._doubts.add, self._key)

    async def _run(self, jobs: Jobs) -> Entry:
        pulling = asyncio.create_task(self._pull(jobs))
        try:
            while not (await asyncio.wait([pulling], timeout=_POLL_SECONDS))[0]:
                await self._look()
                self._wake()
            entry = pulling.result()
            await in_thread(lambda: self._judge(entry))
            is_sound = all(each.is_sound for each in self._copies)
            if is_sound and await self.owns_the_doubt():
                await asyncio.to_thread(self._doubts.remove, self._key)
            return entry
        finally:
            pulling.cancel()
            self._wake()
            self._release()

    async def _pull(self, jobs: Jobs) -> Entry:
        name, size = self._permit.name, self._permit.file.stated.size

        def follow(placement: Placement, hurry: Callable[[int, int], None]) -> None:
            loop = asyncio.get_running_loop()

            def hurry_there(start: int, stop: int) -> None:
                loop.call_soon_threadsafe(hurry, start, stop)

            if placement.file.reference == name.path and placement.planned_bytes == size:
                self._copies.append(_Copy(placement, hurry_there))

        on_placement.set(follow)
        request = replace(request_for(name), headers=self._permit.asker.headers)
        job = await jobs.submit(request.cleaned(), remember=False)
        return await job.result()

    async def _look(self) -> None:
        """Open what the pull has begun to write, and see whether that has passed."""
        if not self._copies:
            return
        copy = self._copies[-1]
        if copy.fd is None and (path := copy.path):
            with contextlib.suppress(OSError):  # It has been published already.
                copy.fd = await asyncio.to_thread(self._open, path)
        file, digest = copy.placement.file, self._permit.file.stated.digest
        has_passed = file.check and file.check.has_passed
        if copy.fd is not None and has_passed and digest and file.digest == digest:
            copy.is_sound, self._final = True, copy.fd

    def _judge(self, entry: Entry) -> None:
        """This blocks."""
        path, stated = self._permit.name.path, self._permit.file.stated
        stored, version = (
            entry.record.files[entry.by_reference[path]],
            entry.provenance.versions[path],
        )
        digests = (stored.sha256, version.digest and version.digest.hex)
        is_wrong = stated.digest and stated.digest.hex not in digests
        if is_wrong or stated.size not in (None, stored.size):
            raise IntegrityError(f"The Hub states two different versions of {self._shown}.")
        with SpanReader() as reader, storage_errors(entry.folder):
            for copy in self._copies:
                check = copy.placement.file.check
                if check and check.has_failed:  # Its CRCs are of what came, not of what was read.
                    continue
                runs = (run for extent in copy.placement.extents for run in extent.landed)
                copy.is_sound = (check and check.sha256) == stored.sha256 or all(
                    crc_on_disk(reader, [DiskSpan(entry.path, start, stop)]) == crc
                    for start, stop, crc in runs
                )
            self._final = self._open(entry.path)
        if self._noting and not all(each.is_sound for each in self._copies):
            log.warning("%s arrived damaged at first. Its clients must start again.", self._shown)

    def _open(self, path: Path) -> int:
        fd = os.open(path, os.O_RDONLY)
        self._files.callback(os.close, fd)
        return fd

    def _wake(self) -> None:
        self._hurried.clear()
        self._changed.set()
        self._changed = asyncio.Event()

    def _release(self) -> None:
        self._users -= 1
        if not self._users:  # Closing a large file that has lost its name is slow.
            asyncio.get_running_loop().run_in_executor(None, self._files.close)


class Downloads:
    """A file has one download, which goes on when its clients hang up."""

    def __init__(self, jobs: Jobs, cache: Cache) -> None:
        self._jobs, self._doubts = jobs, Doubts(cache)
        self._running: dict[str, Download] = {}

    def running(self, permit: Permit) -> Download | None:
        download = self._running.get(_key_of(permit))
        return download if download and not download.task.done() else None

    def start(self, permit: Permit) -> Download:
        key = _key_of(permit)
        download = self._running[key] = Download(permit, self._jobs, self._doubts)

        def forget(task: asyncio.Task[Entry]) -> None:
            if self._running.get(key) is download:
                del self._running[key]
            if not task.cancelled():
                task.exception()  # The job has logged it.

        download.task.add_done_callback(forget)
        return download

    async def is_beyond_doubt(self, permit: Permit) -> bool:
        return not await asyncio.to_thread(self._doubts.has, _key_of(permit))

    async def may_resume(self, permit: Permit) -> bool:
        """Through the running download, which cuts whom it cannot vouch for."""
        if await self.is_beyond_doubt(permit):
            return True
        download = self.running(permit)
        if download and await download.owns_the_doubt() and self.running(permit) is download:
            return True
        return await self.is_beyond_doubt(permit)  # It may have ended well meanwhile.

    async def close(self) -> None:
        """After the jobs have stopped."""
        await asyncio.gather(*(d.task for d in self._running.values()), return_exceptions=True)
