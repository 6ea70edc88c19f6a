"""The pulls that have ended. Routine work never pushes a failure out of sight."""

import hashlib
from typing import NamedTuple

import msgspec

from fetchd.model.request import Request
from fetchd.origins.source import Source
from fetchd.remote.messages import JobReport

MAX_RECENT = 100
MAX_OLDER_FAILURES = 100


class _Ended(NamedTuple):
    report: JobReport
    aim: bytes


class History:
    """The recent pulls, and before those the ones that failed or gave a stale copy."""

    def __init__(self) -> None:
        self._ended: list[_Ended] = []

    @property
    def reports(self) -> list[JobReport]:
        """The newest first."""
        return [each.report for each in self._ended]

    def add(self, report: JobReport, aim: bytes) -> None:
        new = _Ended(report, aim)
        if report.state == "done" and not _went_wrong(new):
            for earlier in filter(_went_wrong, self._ended):
                earlier.report.is_mended |= earlier.aim == aim
        if is_idle_check(report):
            return
        kept = [new, *(each for each in self._ended if not _repeats(new, each))]
        failures = list(filter(_went_wrong, kept[MAX_RECENT:]))
        self._ended = kept[:MAX_RECENT] + failures[:MAX_OLDER_FAILURES]


def aim_of(request: Request, source: Source) -> bytes:
    """Equal for pulls that ask for the same thing, with whatever credentials. Reports cannot tell
    that, since they mask queries and cut lists short."""
    files = sorted(set(request.files)), sorted(set(request.without)), request.alone
    version = request.sha256, request.manifest, request.offline
    aim = source.source_key, source.display, request.form, request.selection, files, version
    return hashlib.sha256(msgspec.msgpack.encode(aim, order="sorted")).digest()


def is_idle_check(report: JobReport) -> bool:
    """These would crowd out all else, so they are neither listed nor logged."""
    return report.is_check and report.state == "done" and report.outcome == "up to date"


def _went_wrong(ended: _Ended) -> bool:
    return ended.report.state == "failed" or ended.report.outcome == "stale"


def _repeats(new: _Ended, old: _Ended) -> bool:
    """Of a watch's failed checks, only the last is worth keeping."""
    are_failed_checks = all(each.report.is_check and _went_wrong(each) for each in (new, old))
    return are_failed_checks and new.aim == old.aim
