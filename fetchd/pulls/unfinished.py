"""The pulls that have begun and not ended, and how much of each the next pull can use."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from fetchd.cache import staging
from fetchd.cache.layout import Layout
from fetchd.download.journal import Journal
from fetchd.origins.source import parse_source
from fetchd.pulls.lookup import has_query, hashed


class Unfinished(NamedTuple):
    folder: Path
    source: str
    is_running: bool
    completed_bytes: int
    total_bytes: int | None
    will_resume: bool  # Most of the completed bytes need not come again.
    idle_seconds: float

    def is_of(self, source: str) -> bool:
        return self.source.rstrip("/") == source.rstrip("/")

    def is_named_by(self, name: str) -> bool:
        """As it was pulled, or as `ls` prints it. Redacted, two queries look alike."""
        source = parse_source(name)
        if has_query(source) and name != self.source:
            return staging.key_of(self.folder).startswith(hashed(source))
        return self.is_of(source.display)


def unfinished_pulls(cache: Layout) -> list[Unfinished]:
    """The latest first. One that stopped before its first byte is left out."""
    pulls = []
    for folder in staging.all_folders(cache):
        with contextlib.suppress(OSError):  # It may end at any moment.
            if label := staging.label_of(folder):
                pulls.append(_read(folder, label))
    begun = (each for each in pulls if each.completed_bytes or each.is_running)
    return sorted(begun, key=lambda each: each.idle_seconds)


def _read(folder: Path, label: staging.Label) -> Unfinished:
    work = Journal(staging.Staging(folder).journal).work()
    total = label.total_bytes if (label.total_bytes or 0) >= work.written_bytes else None
    return Unfinished(
        folder,
        label.source,
        staging.is_at_work(folder),
        work.written_bytes,
        total,
        2 * work.resumable_bytes > work.written_bytes,
        staging.idle_seconds(folder),
    )
