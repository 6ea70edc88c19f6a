"""The daemon's pulls. Equal requests share them, and they go on when their callers hang up.

Only MAX_RUNNING pulls hold a permit to run, but a small pull should not queue behind large ones,
and its size is not known beforehand. So a pull that waits for a permit runs on trial meanwhile. A
trial is stopped, with its work kept, if it proves large, or if it is slow and others await a trial.
"""

import asyncio
import contextlib
import hashlib
import re
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any

import aiofiles
import aiofiles.os
import msgspec

from fetchd.api.singleflight import SharedPull, SharedPulls, Start
from fetchd.daemon import paths
from fetchd.daemon.changes import Feed
from fetchd.daemon.history import History, aim_of, is_idle_check
from fetchd.daemon.metrics import Metrics
from fetchd.daemon.problems import (
    BusyError,
    CancelledPullError,
    StoppingError,
    log,
    problem_of,
    report_bug,
)
from fetchd.daemon.puller import Puller
from fetchd.errors import FetchdError, NotFoundError, printable
from fetchd.events import Event, Finished, Notice, OnEvent, Progress, Status
from fetchd.model.entry import Entry
from fetchd.model.request import Request
from fetchd.origins.source import Source
from fetchd.remote.messages import Choice, JobReport, to_datetime

HEARTBEAT_SECONDS = 15
MAX_UNREAD_EVENTS = 256
MAX_WARNINGS = 4
SILENCE_SECONDS = 3  # From then on, a report says that nothing is coming.

MAX_TRIALS = 32
TRIAL_SECONDS = 5.0  # Longer than an origin may be silent before a cached copy stands in.
SMALL_BYTES = 32 << 20
_POLL_SECONDS = 0.1

MAX_RUNNING = 16
MAX_UNFINISHED = 256

_BACKLOG_NAME = re.compile(r"[0-9a-f]{12}\.json")


class Follower:
    """The events of a job that one caller has yet to read."""

    def __init__(self) -> None:
        self.unread = deque[Event]()
        self.woken = asyncio.Event()

    def on_event(self, event: Event) -> None:
        """A caller that falls behind misses counts and states, but never a warning."""
        unread = self.unread
        if unread and isinstance(event, Progress) and isinstance(unread[-1], Progress):
            unread.pop()
        unread.append(event)
        if len(unread) > MAX_UNREAD_EVENTS and not isinstance(event, Notice):
            unread.remove(next(each for each in unread if not isinstance(each, Notice)))
        self.woken.set()


class Job:
    """One pull as the API shows it: its report, its followers and its result."""

    def __init__(self, report: JobReport, pull: SharedPull) -> None:
        self.report, self.pull = report, pull
        self.started_at = self._advanced_at = time.monotonic()
        self.finds_latest = False
        self.followers: set[Follower] = set()
        self._result: Entry | FetchdError | None = None
        self._ended = asyncio.Event()
        pull.listen(self._note)

    def _note(self, event: Event) -> None:
        report = self.report
        if isinstance(event, Progress):
            if event.completed_bytes != report.completed_bytes:
                self._advanced_at = time.monotonic()
            report.completed_bytes, report.total_bytes = event.completed_bytes, event.total_bytes
            report.message = None
        elif isinstance(event, Status):
            report.message = event.message
        elif isinstance(event, Notice):
            report.warnings = (*report.warnings, event.message)[-MAX_WARNINGS:]

    def begin(self) -> None:
        self.report.state, self._advanced_at = "running", time.monotonic()

    def report_now(self) -> JobReport:
        """An origin that hangs causes no event, so only the clock can tell of it."""
        report, silence = self.report, time.monotonic() - self._advanced_at
        if report.state != "running" or report.message or silence < SILENCE_SECONDS:
            return report
        message = f"Nothing has come from the origin for {silence:.0f} s."
        return msgspec.structs.replace(report, message=message)

    def end(self, result: Entry | FetchdError) -> None:
        self._result, self.report.message = result, None
        self.report.ended_at = to_datetime(time.time())
        if isinstance(result, Entry):
            self.report.state, self.report.checkpoint = "done", result.id
        else:
            self.report.state = "cancelled" if result.code == "cancelled" else "failed"
            self.report.error = problem_of(result)
        self._ended.set()
        for follower in self.followers:
            follower.woken.set()

    async def result(self) -> Entry:
        await self._ended.wait()
        if isinstance(self._result, FetchdError):
            raise self._result.with_traceback(None)
        assert self._result is not None
        return self._result

    @contextlib.contextmanager
    def followed(self) -> Iterator[Follower]:
        follower = Follower()
        self.pull.listen(follower.on_event)
        self.followers.add(follower)
        try:
            yield follower
        finally:
            self.followers.remove(follower)
            self.pull.forget(follower.on_event)

    async def events(self, follower: Follower) -> AsyncIterator[Event]:
        """Until the job ends. In a silence the count is repeated, to show that the pull lives."""
        while follower.unread or not self._ended.is_set():
            if follower.unread:
                yield follower.unread.popleft()
                continue
            follower.woken.clear()
            try:
                await asyncio.wait_for(follower.woken.wait(), HEARTBEAT_SECONDS)
            except TimeoutError:
                yield self._progress()

    def _progress(self) -> Progress:
        return Progress(self.report.url, self.report.completed_bytes, self.report.total_bytes)


class Backlog:
    """The unfinished pulls, one file each, so that they go on after a restart. It holds no secret.

    `add` and `discard` return at once. A job's changes reach the disk in the order they were made.
    """

    def __init__(self, cache_root: Path) -> None:
        cache = hashlib.sha256(bytes(cache_root)).hexdigest()[:16]
        self._folder = paths.state_folder() / "unfinished" / cache
        self._changes: dict[str, asyncio.Task[None]] = {}  # Each job's latest, until it is made.

    def add(self, job: str, request: Request, source: Source) -> None:
        if not (request.headers or source.has_secrets):
            self._change(job, request)

    def discard(self, job: str) -> None:
        self._change(job, None)

    async def flush(self) -> None:
        """Wait until the changes made so far are on the disk."""
        if self._changes:
            await asyncio.wait(list(self._changes.values()))

    async def read(self) -> dict[str, Request]:
        """The oldest first."""
        try:
            names = await aiofiles.os.listdir(self._folder)
        except OSError:
            return {}
        found = []
        for path in (self._folder / name for name in names if _BACKLOG_NAME.fullmatch(name)):
            try:
                async with aiofiles.open(path, "rb") as file:
                    request = msgspec.json.decode(await file.read(), type=Request)
                found.append((await aiofiles.os.path.getmtime(path), path.stem, request))
            except OSError as error:
                log.warning(
                    "Cannot read %s: %s. It stays for the next start.", path, error.strerror
                )
            except msgspec.DecodeError:
                log.warning("Cannot read %s, so that pull does not go on.", path)
                self.discard(path.stem)
        return {job: request for _, job, request in sorted(found)}

    def _change(self, job: str, request: Request | None) -> None:
        earlier = self._changes.get(job)

        async def change() -> None:
            if earlier:
                await asyncio.wait([earlier])
            await self._store(self._folder / f"{job}.json", request)
            if self._changes[job] is asyncio.current_task():
                del self._changes[job]

        self._changes[job] = asyncio.create_task(change())

    async def _store(self, path: Path, request: Request | None) -> None:
        if request is None:
            with contextlib.suppress(OSError):
                await aiofiles.os.unlink(path)
            return
        try:
            await paths.write_private(path, msgspec.json.encode(request))
        except OSError as error:
            log.warning("Cannot note a pull in %s: %s.", self._folder, error.strerror)


class _PullQueue:
    """Lets `count` pulls run with a permit, and up to MAX_TRIALS more on trial."""

    def __init__(self, count: int) -> None:
        self._permits = asyncio.Semaphore(count)
        self._trials = asyncio.Semaphore(MAX_TRIALS)
        self._awaiting_trial = 0

    @property
    def is_full(self) -> bool:
        return self._permits.locked()

    async def run(self, start: Start, emit: OnEvent, on_permit: Callable[[], object]) -> Entry:
        async def take_permit() -> None:
            await self._permits.acquire()
            on_permit()

        permit = asyncio.create_task(take_permit())
        try:
            await asyncio.sleep(0)  # If a permit is free, it is taken by now.
            if not permit.done() and (entry := await self._try(start, emit, permit)):
                return entry
            await asyncio.shield(permit)
            return await start(emit)
        finally:
            if not permit.cancel():
                self._permits.release()

    async def _try(self, start: Start, emit: OnEvent, permit: asyncio.Task[None]) -> Entry | None:
        """Run on trial. None if it was stopped. If its permit comes meanwhile, it just goes on."""
        stop = asyncio.get_running_loop().create_future()

        def watch(event: Event) -> None:
            if _is_large(event) and not stop.done():
                stop.set_result(None)
            emit(event)

        if not await self._await_trial(permit):
            return None
        pull = asyncio.create_task(start(watch))
        try:
            await self._run_trial([pull, permit, stop])
            return await asyncio.shield(pull) if pull.done() or permit.done() else None
        finally:
            pull.cancel()
            await asyncio.gather(pull, return_exceptions=True)

    async def _run_trial(self, ends: list[asyncio.Future[Any]]) -> None:
        """Until one of `ends` comes, or the time is up and another pull awaits a trial."""
        try:
            seconds = TRIAL_SECONDS
            while not (await _any_ends(ends, seconds) or self._awaiting_trial):
                seconds = _POLL_SECONDS
        finally:
            self._trials.release()

    async def _await_trial(self, permit: asyncio.Task[None]) -> bool:
        """False if the permit comes first."""
        trial = asyncio.create_task(self._trials.acquire())
        self._awaiting_trial += 1
        try:
            await _any_ends([trial, permit])
            return trial.done()
        except asyncio.CancelledError:
            if trial.done():
                self._trials.release()
            raise
        finally:
            self._awaiting_trial -= 1
            trial.cancel()


async def _any_ends(futures: list[asyncio.Future[Any]], seconds: float | None = None) -> bool:
    done, _ = await asyncio.wait(futures, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    return bool(done)


def _is_large(event: Event) -> bool:
    """By what is left to fetch: a few changed shards of a large checkpoint are a small pull."""
    if not isinstance(event, Progress):
        return False
    done, total = event.completed_bytes, event.total_bytes
    return (done if total is None else total - done) > SMALL_BYTES


class Jobs:
    """Every job: starts, cancels and resumes them, and remembers the recent ones."""

    def __init__(self, puller: Puller, metrics: Metrics) -> None:
        self._puller, self._metrics = puller, metrics
        self.backlog = Backlog(puller.cache.root)
        self.feed = Feed()
        self._pulls = SharedPulls()
        self._unfinished: dict[SharedPull, Job] = {}
        self._history = History()
        self._queue = _PullQueue(MAX_RUNNING)
        self._stopping = False
        metrics.unfinished_pulls.set_function(lambda: len(self._unfinished))

    @property
    def reports(self) -> list[JobReport]:
        """The unfinished in the order they came, then the finished, newest first."""
        return [*(job.report_now() for job in self._unfinished.values()), *self._history.reports]

    async def submit(
        self, request: Request, *, remember: bool = True, name: str | None = None
    ) -> Job:
        """A new job has not begun when this returns, so its caller misses no event."""
        source = await self._puller.admit(request)
        key = msgspec.msgpack.encode(request, order="sorted")
        if self._stopping:
            raise _stopping()
        if key not in self._pulls.unfinished and len(self._pulls.unfinished) >= MAX_UNFINISHED:
            raise BusyError(f"{MAX_UNFINISHED} pulls are running or queued. Try again later.")
        pull = self._pulls.pull_for(key, lambda emit: self._run(job, request, emit))
        if pull in self._unfinished:
            return self._unfinished[pull]
        name, now = name or secrets.token_hex(6), to_datetime(time.time())
        job: Job = Job(
            JobReport(name, source.display, Choice.of(request), now, request.watched), pull
        )
        self._unfinished[pull] = job
        aim = aim_of(request, source)
        pull.task.add_done_callback(lambda _: self._finish(job, aim))
        # The others name a version, which may be an old one, or are the mirror's single files.
        job.finds_latest = not (source.is_id or request.manifest or request.sha256 or request.alone)
        if remember and not request.watched:  # A watcher asks again by itself.
            self.backlog.add(job.report.id, request, source)
        return job

    async def resume(self) -> None:
        for name, request in (await self.backlog.read()).items():
            try:
                if (await self.submit(request, name=name)).report.id == name:
                    continue  # Otherwise it has joined an equal pull.
            except FetchdError as error:
                log.warning("An unfinished pull does not go on. %s", error)
            self.backlog.discard(name)

    async def cancel(self, name: str) -> None:
        """An equal pull goes with it. Cancelling one that has ended does nothing."""
        if not any(report.id == name for report in self.reports):
            raise NotFoundError("The daemon has no such pull. `fetchd ps` lists them.")
        for pulls in self._pulls.unfinished.values():
            if any(self._unfinished[pull].report.id == name for pull in pulls):
                await _cancel(list(pulls))
                break
        await self.backlog.flush()

    async def stop(self, grace_seconds: float) -> None:
        """Give pulls that a caller waits for some time. The others go on at the next start."""
        self._stopping = True
        self.feed.close()
        for pulls in self._pulls.unfinished.values():
            if not any(self._unfinished[pull].followers for pull in pulls):
                for pull in pulls:
                    pull.cancel()
        if self._unfinished:
            await asyncio.wait([pull.task for pull in self._unfinished], timeout=grace_seconds)
        await _cancel(list(self._unfinished))
        await self.backlog.flush()

    async def _run(self, job: Job, request: Request, emit: OnEvent) -> Entry:
        def tell(event: Event) -> None:
            if isinstance(event, Finished):
                job.report.outcome = event.outcome
                job.report.downloaded_bytes = event.downloaded_bytes
            emit(event)

        if self._queue.is_full and (entry := await self._puller.take_hit(request)):
            tell(Finished(job.report.url, entry.id, "up to date", 0))
            return entry
        return await self._queue.run(lambda to: self._puller.fetch(request, to), tell, job.begin)

    def _finish(self, job: Job, aim: bytes) -> None:
        del self._unfinished[job.pull]
        result = self._result_of(job.pull.task)
        job.end(result)
        if job.finds_latest and isinstance(result, Entry):
            self.feed.note(result)
        if not isinstance(result, StoppingError):
            self.backlog.discard(job.report.id)
        self._history.add(job.report, aim)
        self._record(job, time.monotonic() - job.started_at)

    def _result_of(self, task: asyncio.Task[Entry]) -> Entry | FetchdError:
        try:
            return task.result()
        except asyncio.CancelledError:
            message = "The pull was cancelled. Asking again resumes it."
            return _stopping() if self._stopping else CancelledPullError(message)
        except FetchdError as error:
            return error
        except Exception as error:
            return report_bug(error)

    def _record(self, job: Job, seconds: float) -> None:
        report = job.report
        outcome = report.error.code if report.error else report.outcome or "done"
        self._metrics.pulls.labels(outcome.replace(" ", "-")).inc()
        self._metrics.downloaded_bytes.inc(report.downloaded_bytes)
        self._metrics.pull_seconds.observe(seconds)
        if is_idle_check(report):
            return
        prefix = f"pull {printable(report.url)}: {outcome} after {seconds:.2f} s"
        if report.error:
            log.warning("%s: %s", prefix, report.error.detail)
        else:
            log.info(
                "%s: id %s, %d bytes fetched", prefix, report.checkpoint, report.downloaded_bytes
            )


async def _cancel(pulls: list[SharedPull]) -> None:
    for pull in pulls:
        pull.cancel()
    if pulls:
        await asyncio.wait([pull.task for pull in pulls])


def _stopping() -> StoppingError:
    return StoppingError("The daemon is stopping. Ask again once it is back: the work is kept.")
