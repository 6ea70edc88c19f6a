"""Keeps the watched checkpoints pinned and fresh. A failure leaves the last good copy in place.

A failing watch is tried again after 10 seconds, and then after pauses that double.
"""

import asyncio
import contextlib
import time
from collections.abc import Mapping

from msgspec.structs import replace

from fetchd.cache.records import has_its_sizes
from fetchd.config import Settings, Watch
from fetchd.daemon.guard import OriginGuard
from fetchd.daemon.jobs import Job, Jobs
from fetchd.daemon.problems import problem_of
from fetchd.daemon.puller import Puller
from fetchd.errors import FetchdError, StorageError, UsageError
from fetchd.model.request import Request
from fetchd.origins.source import parse_source
from fetchd.remote.messages import Choice, WatchReport, to_datetime
from fetchd.runtime.pauses import pause_seconds

QUICK_CHECK_SECONDS = 1  # A watch stays fresh through a check that takes no longer.
_REMOVED = "Its copy was removed or damaged. The next check fetches it again."


def _request_of(watch: Watch) -> Request:
    """With `refresh`, an origin that is down counts as a failure and not as a stale success."""
    chosen = (watch.format, watch.include, watch.exclude, watch.files)
    return Request(watch.url, *chosen, without=watch.without, refresh=True, pin=True, watched=True)


async def check_watches(settings: Settings) -> dict[Watch, str]:
    """Each watch with its redacted source. Raises UsageError for one that may not be pulled."""
    guard, names = OriginGuard(settings.allowed_prefixes), {}
    for number, watch in enumerate(settings.watch, 1):
        try:
            source = await asyncio.to_thread(parse_source, _request_of(watch).cleaned().url)
            guard.check_source(source)
        except FetchdError as error:
            raise UsageError(f"watch: table {number}: {error}") from None
        names[watch] = source.display
    return names


class _Watcher:
    """One watch's task, which pulls it at its interval."""

    def __init__(self, watch: Watch, source: str, jobs: Jobs, puller: Puller) -> None:
        self._request, self._jobs, self._puller = _request_of(watch), jobs, puller
        self._job: Job | None = None  # During a check.
        self.report = WatchReport(source, Choice.of(self._request), watch.interval)
        self.task = asyncio.create_task(self._run())

    async def report_now(self) -> WatchReport:
        """How the last check ended may no longer be the truth."""
        report = replace(self.report)
        if report.checkpoint and not await asyncio.to_thread(self._is_cached, report.checkpoint):
            report.checkpoint, report.message = None, _REMOVED
            report.state = "failing" if report.error else "missing"
        job = self._job
        if job and not report.error and time.monotonic() - job.started_at > QUICK_CHECK_SECONDS:
            report.message = job.report_now().message
            report.state = "waiting" if report.message else "running"
        return report

    def _is_cached(self, checkpoint: str) -> bool:
        """It is asked every second, so it reads no weights."""
        with contextlib.suppress(StorageError):
            entry = self._puller.cache.by_id(checkpoint)
            return entry is not None and has_its_sizes(entry)
        return False

    async def _run(self) -> None:
        report = self.report
        while True:
            report.next_at = None
            await self._check()
            seconds = pause_seconds(report.interval_seconds, report.failures)
            report.next_at = to_datetime(time.time() + seconds)
            await asyncio.sleep(seconds)

    async def _check(self) -> None:
        request, report = self._request, self.report
        try:
            self._job = await self._jobs.submit(request, remember=False)
            entry = await self._job.result()
        except FetchdError as error:
            report.checkpoint = await asyncio.to_thread(self._puller.pin_last_good, request)
            report.failures, report.error = report.failures + 1, problem_of(error)
        else:
            report.checkpoint, report.checked_at = entry.id, to_datetime(time.time())
            report.failures, report.error = 0, None
        self._job, report.state = None, "failing" if report.error else "fresh"


class Watches:
    """The watches that the settings name."""

    def __init__(self, jobs: Jobs, puller: Puller) -> None:
        self._jobs, self._puller = jobs, puller
        self._watchers: dict[Watch, _Watcher] = {}

    @property
    def failing_count(self) -> int:
        return sum(1 for each in self._watchers.values() if each.report.failures)

    async def reports(self) -> list[WatchReport]:
        return [await each.report_now() for each in list(self._watchers.values())]

    def keep(self, wanted: Mapping[Watch, str]) -> None:
        """Watch these and no others. One that is failing is tried again at once."""
        for watch, watcher in list(self._watchers.items()):
            if watch not in wanted or watcher.report.failures:
                self._watchers.pop(watch).task.cancel()
        for watch, source in wanted.items():
            if watch not in self._watchers:
                self._watchers[watch] = _Watcher(watch, source, self._jobs, self._puller)
