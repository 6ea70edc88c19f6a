"""Keeps the watched checkpoints pinned and fresh. A failure leaves the last good copy in place.

A failing watch is tried again after 10 seconds, and then after pauses that double.
"""

import asyncio
import time
from collections.abc import Mapping

from fetchd.config import Settings, Watch
from fetchd.daemon.guard import OriginGuard
from fetchd.daemon.jobs import Jobs
from fetchd.daemon.problems import problem_of
from fetchd.daemon.puller import Puller
from fetchd.errors import FetchdError, UsageError
from fetchd.model.request import Request
from fetchd.origins.source import parse_source
from fetchd.remote.messages import WatchReport, to_datetime
from fetchd.runtime.pauses import pause_seconds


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


class Watches:
    """One task for each watch, which pulls it at its interval."""

    def __init__(self, jobs: Jobs, puller: Puller) -> None:
        self._jobs, self._puller = jobs, puller
        self._tasks: dict[Watch, asyncio.Task[None]] = {}
        self.reports: dict[Watch, WatchReport] = {}

    def keep(self, wanted: Mapping[Watch, str]) -> None:
        """Watch these and no others. One that is failing is tried again at once."""
        for watch, report in list(self.reports.items()):
            if watch not in wanted or report.failures:
                self._tasks.pop(watch).cancel()
                del self.reports[watch]
        for watch, source in wanted.items():
            if watch not in self._tasks:
                self.reports[watch] = WatchReport(source, watch.interval)
                self._tasks[watch] = asyncio.create_task(self._watch(watch, self.reports[watch]))

    async def _watch(self, watch: Watch, report: WatchReport) -> None:
        while True:
            report.next_at = None
            await self._check(_request_of(watch), report)
            seconds = pause_seconds(watch.interval, report.failures)
            report.next_at = to_datetime(time.time() + seconds)
            await asyncio.sleep(seconds)

    async def _check(self, request: Request, report: WatchReport) -> None:
        try:
            job = await self._jobs.submit(request, remember=False)
            entry = await job.result()
        except FetchdError as error:
            report.checkpoint = await asyncio.to_thread(self._puller.pin_last_good, request)
            report.failures, report.error = report.failures + 1, problem_of(error)
        else:
            report.checkpoint, report.checked_at = entry.id, to_datetime(time.time())
            report.failures, report.error = 0, None
