"""What the daemon and its clients say to each other. /openapi.json is made from these types.

A checkpoint's own JSON is in `model.description`, since the command prints it too.
"""

from datetime import UTC, datetime
from typing import Annotated, Literal, Self

import msgspec

from fetchd import errors
from fetchd.cache.usage import Share
from fetchd.errors import AuthError, FetchdError, NetworkError, UsageError
from fetchd.events import Outcome
from fetchd.model.description import CachedCheckpoint, file_globs
from fetchd.model.request import Request
from fetchd.wording import clipped

SERVER_HEADER = "Fetchd-Bucket-Server"  # The daemon has to mean the same one by s3:// or gs://.
NDJSON = "application/x-ndjson"
PROBLEM_JSON = "application/problem+json"
MAX_LINK_SECONDS = 30 * 24 * 3600
MAX_MIRROR_SECONDS = 36525 * 24 * 3600  # A century, which stands for never.
MAX_REPORTED_GLOBS = 20
VIEW_NAMES = ("model.npz", "model.ann1", "model.safetensors", "manifest.json", "model.json")

_ERROR_CLASSES: dict[str, type[FetchdError]] = {
    **{kind.code: kind for kind in vars(errors).values() if hasattr(kind, "code")},
    "unauthorized": AuthError,
    "forbidden": UsageError,
    "too-large": UsageError,
    "busy": NetworkError,
    "stopping": NetworkError,
}


class Problem(msgspec.Struct, kw_only=True):
    """An error, as RFC 9457 writes it."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    code: str
    url: str | None = None
    origin_status: int | None = None
    variable: str | None = None

    def error(self) -> FetchdError:
        kind = _ERROR_CLASSES.get(self.code, FetchdError)
        return kind(self.detail, url=self.url, status=self.origin_status, variable=self.variable)


class PullRequest(Request, frozen=True):
    """A source, and the options of `fetchd pull`.

    The format `original` keeps files as `fetchd get` does, with `files` and `without` as globs, and
    `any` takes what a load would. `alone` keeps one original file and no others. `companions` keeps
    a folder's config and tokenizer beside an npz. `watched` keeps only the last three versions.
    `manifest` is a lock file's entry, which the pull must match. In `without`, `!GLOB` leaves out
    every file that no such glob matches, as `get --only` does.
    """

    wait: bool = True

    def request(self) -> Request:
        return Request(**{name: getattr(self, name) for name in Request.__struct_fields__})


class Choice(msgspec.Struct, frozen=True):
    """What was asked of a source. A list keeps its first 20 items, and an item 120 characters."""

    format: str
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    file_globs: dict[str, list[str]]

    @classmethod
    def of(cls, request: Request) -> Self:
        lists = (request.include, request.exclude, request.files, request.without)
        cut = (tuple(map(clipped, each[:MAX_REPORTED_GLOBS])) for each in lists)
        include, exclude, files, without = cut
        return cls(request.form, include, exclude, file_globs(files, without))


class JobReport(msgspec.Struct):
    """A pull, unfinished or recent."""

    id: str
    url: str
    choice: Choice
    submitted_at: datetime
    is_check: bool = False  # A watch asked for it.
    state: Literal["queued", "running", "done", "failed", "cancelled"] = "queued"
    completed_bytes: int = 0
    total_bytes: int | None = None
    message: str | None = None  # Why the count stands still.
    checkpoint: str | None = None
    outcome: Outcome | None = None
    downloaded_bytes: int = 0  # Once it is done. Bytes that were at hand do not count.
    error: Problem | None = None
    warnings: tuple[str, ...] = ()  # The last few. One says why a copy is stale.
    ended_at: datetime | None = None
    is_mended: bool = False  # It failed or was stale, and a later pull of the same succeeded.


class WatchReport(msgspec.Struct):
    """A checkpoint that the daemon keeps fresh."""

    url: str
    choice: Choice
    interval_seconds: float
    state: Literal["running", "waiting", "fresh", "failing", "missing"] = "running"
    message: str | None = None  # Why it is waiting, or that its copy is missing.
    checkpoint: str | None = None  # The last good copy.
    checked_at: datetime | None = None
    next_at: datetime | None = None  # None during a pull.
    failures: int = 0  # In a row.
    error: Problem | None = None


class Pulls(msgspec.Struct):
    pulls: list[JobReport]
    watches: list[WatchReport]


class Change(msgspec.Struct, kw_only=True):
    """A version that a pull found."""

    cursor: int
    url: str
    format: str
    checkpoint: str
    previous: str | None  # Null for the first since the daemon started.
    found_at: datetime


class Changes(msgspec.Struct):
    changes: list[Change]
    cursor: int  # The next request's `after`.


class MirrorReport(msgspec.Struct):
    """What the Hub's mirror has done since the daemon started."""

    hits: int = 0  # Requests for a file's bytes that started no download.
    misses: int = 0
    saved_bytes: int = 0  # That the hits asked for.
    upstream_questions: int = 0  # About names, listings and access.
    stale_answers: int = 0  # That stood in for the Hub's.


class Checkpoints(msgspec.Struct):
    checkpoints: list[CachedCheckpoint]
    total_bytes: int
    limit_bytes: int
    shares: list[Share]


class CheckpointChange(msgspec.Struct, forbid_unknown_fields=True):
    pinned: bool


class LinkRequest(msgspec.Struct, forbid_unknown_fields=True):
    """A checkpoint's id, or null for the status page; and the link's life in seconds."""

    checkpoint: str | None
    expires_in: Annotated[float, msgspec.Meta(gt=0, le=MAX_LINK_SECONDS)] | None = None


class MirrorLinkRequest(msgspec.Struct, forbid_unknown_fields=True):
    """The key's life in seconds."""

    expires_in: Annotated[float, msgspec.Meta(gt=0, le=MAX_MIRROR_SECONDS)] | None = None


class Link(msgspec.Struct):
    """`url` is null if the daemon listens on no TCP address."""

    url: str | None
    path: str
    expires_at: datetime


class Health(msgspec.Struct):
    status: str = "ok"


def to_datetime(timestamp: float) -> datetime:
    return datetime.fromtimestamp(round(timestamp), UTC)
