"""The pulls that have ended. Routine work never pushes a failure out of sight."""

from fetchd.remote.messages import JobReport

MAX_RECENT = 100
MAX_OLDER_FAILURES = 100


class History:
    """The recent pulls, and before those the ones that failed or gave a stale copy."""

    def __init__(self) -> None:
        self.reports: list[JobReport] = []  # The newest first.

    def add(self, report: JobReport) -> None:
        has_succeeded = report.state == "done" and not _went_wrong(report)
        for earlier in filter(_went_wrong, self.reports):
            earlier.is_mended |= has_succeeded and _asks_alike(report, earlier)
        if is_idle_check(report):
            return
        kept = [report, *(each for each in self.reports if not _repeats(report, each))]
        failures = list(filter(_went_wrong, kept[MAX_RECENT:]))
        self.reports = kept[:MAX_RECENT] + failures[:MAX_OLDER_FAILURES]


def is_idle_check(report: JobReport) -> bool:
    """These would crowd out all else, so they are neither listed nor logged."""
    return report.is_check and report.state == "done" and report.outcome == "up to date"


def _went_wrong(report: JobReport) -> bool:
    return report.state == "failed" or report.outcome == "stale"


def _asks_alike(new: JobReport, old: JobReport) -> bool:
    return (new.url, new.choice) == (old.url, old.choice)


def _repeats(new: JobReport, old: JobReport) -> bool:
    """Of a watch's failed checks, only the last is worth keeping."""
    return all(each.is_check and _went_wrong(each) for each in (new, old)) and _asks_alike(new, old)
