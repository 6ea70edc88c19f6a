"""What a pull reports. Progress bars, NDJSON, logs and metrics all read this one stream."""

from collections.abc import Callable
from typing import Literal

import msgspec

Outcome = Literal["downloaded", "up to date", "stale"]


class _Event(msgspec.Struct, frozen=True, tag_field="event", tag=str.lower):
    url: str  # The source, redacted.


class Progress(_Event, frozen=True):
    """One count for the whole pull. It never passes the total, which is None while unknown."""

    completed_bytes: int
    total_bytes: int | None


class Status(_Event, frozen=True):
    """Why the count stands still."""

    state: Literal["waiting", "retrying", "verifying"]
    message: str


class Notice(_Event, frozen=True):
    """A warning: the pull goes on, but its caller should know this."""

    message: str


class Finished(_Event, frozen=True):
    """The last event of a pull that succeeded."""

    id: str
    outcome: Outcome
    downloaded_bytes: int


Event = Progress | Status | Notice | Finished
OnEvent = Callable[[Event], object]
