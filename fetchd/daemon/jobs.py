"""The daemon's pulls. Equal requests share one job, which goes on when its callers hang up."""

import asyncio
import contextlib
import secrets
import time
from collections import deque
from dataclasses import dataclass

import msgspec

from fetchd.daemon.backlog import Backlog
from fetchd.daemon.job import Job, JobReport
from fetchd.daemon.metrics import Metrics
from fetchd.daemon.problems import BusyError, CancelledPullError, StoppingError, log, report_bug
from fetchd.daemon.puller import Puller
from fetchd.errors import FetchdError, NotFoundError, printable
from fetchd.model.entry import Entry
from fetchd.model.request import Request

MAX_RUNNING = 16
MAX_UNFINISHED = 256
MAX_REMEMBERED = 100


@dataclass
class _Unfinished:
    job: Job
    task: asyncio.Task[Entry]


class Jobs:
    def __init__(self, puller: Puller, metrics: Metrics) -> None:
        self._puller, self._metrics = puller, metrics
        self._backlog = Backlog(puller.cache.root)
        self._unfinished: dict[bytes, _Unfinished] = {}
        self._recent: deque[JobReport] = deque(maxlen=MAX_REMEMBERED)
        self._turns = asyncio.Semaphore(MAX_RUNNING)
        self._stopping = False
        metrics.unfinished_pulls.set_function(lambda: len(self._unfinished))

    @property
    def reports(self) -> list[JobReport]:
        """The unfinished in the order they came, then the finished, newest first."""
        return [*(each.job.report for each in self._unfinished.values()), *self._recent]

    def submit(self, request: Request, *, remember: bool = True, name: str | None = None) -> Job:
        source = self._puller.admit(request)
        key = msgspec.msgpack.encode(request, order="sorted")
        if key in self._unfinished:
            return self._unfinished[key].job
        if self._stopping:
            raise _stopping()
        if len(self._unfinished) >= MAX_UNFINISHED:
            raise BusyError(f"{MAX_UNFINISHED} pulls are running or queued. Try again later.")
        job = Job(name or secrets.token_hex(6), source)
        if remember:
            self._backlog.add(job.report.id, request)
        task, started = asyncio.create_task(self._run(job, request)), time.monotonic()
        task.add_done_callback(lambda _: self._finish(key, time.monotonic() - started))
        self._unfinished[key] = _Unfinished(job, task)
        return job

    def resume(self) -> None:
        for name, request in self._backlog.read().items():
            self._backlog.discard(name)
            try:
                self.submit(request, name=name)
            except FetchdError as error:
                log.warning("An unfinished pull does not go on. %s", error)

    async def cancel(self, name: str) -> None:
        """Cancelling a pull that has ended does nothing."""
        if not any(report.id == name for report in self.reports):
            raise NotFoundError("The daemon has no such pull. `fetchd ps` lists them.")
        await _cancel([each for each in self._unfinished.values() if each.job.report.id == name])

    async def stop(self, grace_seconds: float) -> None:
        """Give pulls that a caller waits for some time. The others go on at the next start."""
        self._stopping = True
        await _cancel([each for each in self._unfinished.values() if not each.job.followers])
        if self._unfinished:
            await asyncio.wait([e.task for e in self._unfinished.values()], timeout=grace_seconds)
        await _cancel(list(self._unfinished.values()))

    async def _run(self, job: Job, request: Request) -> Entry:
        jumps_queue = self._turns.locked() and await self._puller.has_fresh(request)
        async with contextlib.nullcontext() if jumps_queue else self._turns:
            job.report.state = "running"
            return await self._puller.fetch(request, job.on_event)

    def _finish(self, key: bytes, seconds: float) -> None:
        ended = self._unfinished.pop(key)
        job, result = ended.job, self._result_of(ended.task)
        job.end(result)
        if not isinstance(result, StoppingError):
            self._backlog.discard(job.report.id)
        self._recent.appendleft(job.report)
        self._record(job, seconds)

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
        self._metrics.downloaded_bytes.inc(job.downloaded_bytes)
        self._metrics.pull_seconds.observe(seconds)
        prefix = f"pull {printable(report.url)}: {outcome} after {seconds:.2f} s"
        if report.error:
            log.warning("%s: %s", prefix, report.error.detail)
        else:
            log.info("%s: id %s, %d bytes fetched", prefix, report.checkpoint, job.downloaded_bytes)


async def _cancel(chosen: list[_Unfinished]) -> None:
    for each in chosen:
        each.task.cancel()
    if chosen:
        await asyncio.wait([each.task for each in chosen])


def _stopping() -> StoppingError:
    return StoppingError("The daemon is stopping. Ask again once it is back: the work is kept.")
