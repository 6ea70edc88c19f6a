"""What callers are told of a checkpoint. The command and the daemon print the same JSON."""

import posixpath
import time
from typing import Any, Literal, NotRequired, TypedDict

import msgspec

from fetchd.model.entry import Entry
from fetchd.model.graph import Graph
from fetchd.model.manifest import split_only
from fetchd.model.stats import Stats
from fetchd.model.summary import Summary, summarize
from fetchd.model.tensors import TensorInfo
from fetchd.wording import ShortRepr


class FileInfo(msgspec.Struct, frozen=True):
    """One of a source's files, as far as that is known without a download."""

    size: int | None = None
    sha256: str | None = None
    is_side: bool = False  # If not, it holds weights, or names the files that do.


class Description(ShortRepr, msgspec.Struct, frozen=True):
    """What a source holds."""

    source: str  # Redacted.
    format: str
    tensors: dict[str, TensorInfo]
    metadata: dict[str, Any]
    graph: Graph | None
    stale: bool = False  # The origin gave no answer, and this describes the last good copy.
    commit: str | None = None
    files: dict[str, FileInfo] = {}  # By path in the source's folder.
    main_file: str = ""
    shards: dict[str, str] = {}  # Each tensor's file, where that file alone decides its values.
    ties: dict[str, str] = {}  # The tensors that are an earlier one under another name.
    stats: dict[str, Stats] | None = None  # Of each tensor, if they were asked for.

    @property
    def summary(self) -> Summary:
        """The counts of tensors and parameters, and the size, in all and by dtype."""
        return summarize(self.tensors.values(), self.ties)

    @property
    def parameter_count(self) -> int:
        return self.summary.parameter_count

    def __repr__(self) -> str:
        return f"<Description of {self.source!r}: {self.format}, {self.summary}>"

    def _repr_html_(self) -> str:
        from fetchd.model.overview import Overview

        tensors = list(self.tensors.values())
        return Overview("Description of", self.source, tensors, self.ties, self.stale).html()


class NeedsDownloadError(Exception):
    """A file must be fetched whole to be described, and its caller would rather pull it."""


class Preview(msgspec.Struct, frozen=True):
    """What a pull would do."""

    source: str  # Redacted.
    tensor_count: int
    total_bytes: int
    download_bytes: int


class TensorReport(TypedDict):
    dtype: str
    shape: list[int]


class BlobReport(TypedDict):
    sha256: str
    size: int


class _Contents(TypedDict):
    id: str
    source: str  # Redacted.
    path: str
    format: str
    size: int
    stale: bool
    files: dict[str, str]
    created_at: str
    tensor_count: int
    tensors: NotRequired[dict[str, TensorReport]]


class CheckpointReport(_Contents):
    """What an entry tells of itself."""

    source_format: str
    entry_file: str  # The main file's name.
    include: list[str]
    exclude: list[str]
    file_globs: NotRequired[dict[str, list[str]]]  # Those of `get`: "only", "with" and "without".
    commit: str | None
    digests_checked: bool
    digests: NotRequired[dict[str, BlobReport]]  # Of the source's files, where they are known.


class CacheStatus(TypedDict):
    """What only the cache knows of an entry. Listings add it to the entry's report."""

    pinned: bool
    pinned_by: list[Literal["source", "id"]]
    current: bool
    last_used: str


class CachedCheckpoint(_Contents, CacheStatus):
    """The lasting fields of a checkpoint. Replies hold more, and later ones may add others."""


def rfc3339(timestamp: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(timestamp))


def file_globs(more: tuple[str, ...], without: tuple[str, ...]) -> dict[str, list[str]]:
    """By the flags of `get` that they stand for."""
    only, others = split_only(without)
    return {"only": only, "with": [] if only else list(more), "without": others}


def checkpoint_report(entry: Entry, *, tensors: bool = True) -> CheckpointReport:
    record = entry.record
    report: CheckpointReport = {
        "id": entry.id,
        "source": entry.source,
        "path": str(entry.path),
        "format": record.format,
        "source_format": record.source_format,
        "entry_file": posixpath.basename(record.main_file.partition("?")[0]),
        "size": entry.disk_bytes,
        "stale": entry.stale,
        "include": list(record.selection.include),
        "exclude": list(record.selection.exclude),
        "file_globs": file_globs(record.more, record.without),
        "files": {name: str(path) for name, path in entry.files.items()},
        "commit": record.commit,
        "digests_checked": record.digests_checked,
        "digests": msgspec.to_builtins(entry.manifest.files),
        "created_at": rfc3339(record.created_at),
        "tensor_count": record.tensor_count,
    }
    if tensors:
        report["tensors"] = {
            tensor.name: {"dtype": tensor.dtype, "shape": list(tensor.shape)}
            for tensor in entry.stored
        }
    return report
