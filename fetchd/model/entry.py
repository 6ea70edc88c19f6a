"""A published checkpoint. Its files are complete, checked, and never change again."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from propcache.api import cached_property

from fetchd.errors import FormatError, NotCachedError
from fetchd.model.graph import Graph
from fetchd.model.manifest import Blob, Manifest, folder_of, path_in
from fetchd.model.plan import Annotations, Plan, PlannedTensor
from fetchd.model.request import Form, Selection
from fetchd.model.table import Table, encode_table
from fetchd.model.tensors import StoredTensor, TensorInfo, is_known
from fetchd.model.version import Version
from fetchd.model.views import View
from fetchd.runtime.spans import DiskSpan

_MAX_CALLERS = 8


class JustRemovedError(NotCachedError):
    """Another process removed the entry between its lookup and its use."""

    @classmethod
    def of(cls, entry: "Entry") -> "JustRemovedError":
        message = f"{entry.source} was just removed from the cache. Pull it again."
        return cls(message, url=entry.source)


class UnusableRowError(FormatError, ValueError):
    """A ValueError, as is every other fault in a table."""


def encoded(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.msgpack.encode(value))


class Key(msgspec.Struct, frozen=True):
    """A source, format and selection, hashed, since the source may hold secrets."""

    # Fields are stored under the names that format 1 gave them.
    source_key: str = msgspec.field(name="family")  # The source alone.
    variant: str
    main_name: str = msgspec.field(default="", name="entry_name")  # If the source named it.

    def __str__(self) -> str:
        return f"{self.source_key}-{self.variant}"


class StoredFile(msgspec.Struct, frozen=True):
    """A source's file that an entry holds as it was published."""

    size: int
    crc: int
    fingerprint: int = msgspec.field(default=0, name="recipe")
    sha256: str = ""  # Format 1 has neither this nor a reference.
    reference: str = ""
    is_side: bool = True  # If not, it holds weights, or names the files that do.


class Provenance(msgspec.Struct, frozen=True):
    """What an entry was made from: enough to revalidate it and to reuse its unchanged parts."""

    versions: dict[str, Version] = {}  # By reference, which is a URL without its secrets.
    # For each tensor, a hash of the source spans that it was made from; 0 if unknown.
    fingerprints: list[int] = msgspec.field(default_factory=list, name="recipes")
    headers: dict[str, list[tuple[int, bytes]]] = {}  # The spans that the plan was read from.
    sha256s: dict[str, str] = {}  # By reference, of the files whose digest is known.
    usual: list[str] | None = None  # The paths that `get` takes when it is given no globs.
    listing: list[str] | None = None  # Every path in the folder, if the origin lists them.
    # For the mirror, when it cannot ask the Hub: the listed sizes of the files that are not kept,
    # and whether the Hub was seen to give this to a caller who needed no credentials.
    sizes: dict[str, int] = {}
    is_public: bool = False


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """An entry as it is stored. The large fields stay encoded until they are asked for."""

    id: str
    key: Key
    source: str  # Redacted.
    used_credentials: bool = False  # A header, a query or a password: `source` may not suffice.
    callers: tuple[str, ...] = ("",)  # Each `Source.caller` that it was fetched or confirmed for.
    is_personal: bool = False  # The origin said that other callers may get other files.
    # The reference of the file that the source led to, and its name if folders are tried for it.
    main_file: str = msgspec.field(name="entry_file")
    main_name: str = msgspec.field(default="", name="entry_name")
    folder: str | None = None  # The reference that paths start from, unless it is the main file's.
    is_folder: bool = False  # The source named that folder, and not the main file.
    has_companions: bool = False  # Whatever config and tokenizer that folder has are among `files`.
    is_usual_choice: bool = False  # Its folder means it too, unless a config names another file.
    commit: str | None = None
    destination: str = ""  # The folder's reference, if `push` wrote what the source names.
    other_commits: tuple[str, ...] = ()  # Its source gave these same contents at them too.
    source_format: str  # Empty if no tensors can be read from its files.
    format: Form
    selection: Selection = Selection()
    more: tuple[str, ...] = ()  # Of originals, the globs that chose them, as `pick` takes those.
    without: tuple[str, ...] = ()
    files: dict[str, StoredFile] = {}
    sha256: str | None = None  # Of the main file, where it was checked.
    is_one_file: bool = False  # Side files aside, so the main file's digest pins the weights.
    digests_checked: bool = False  # Every file of weights was checked against a stated digest.
    shared_as: Form | None = None  # The form in which some of its bytes left a shared bucket.
    is_mappable: bool = True  # If not, `stored` is empty, and tensors take a conversion.
    size: int  # Of the npz or ANN1 file, or 0.
    frame_crc: int  # Of that file's bytes outside the tensors.
    tensor_count: int
    created_at: float
    fresh_until: float = 0
    stored: msgspec.Raw  # A Table.
    skipped: msgspec.Raw  # list[str]
    annotations: msgspec.Raw  # Annotations
    provenance: msgspec.Raw  # Provenance

    @property
    def is_on_trust(self) -> bool:
        """Only another machine's word ties its tensors to the source's files and their digests."""
        return self.shared_as not in (None, "original")

    def also_for(self, callers: Iterable[str]) -> "Record":
        """With these callers too, and then only the latest few."""
        return msgspec.structs.replace(
            self, callers=tuple(dict.fromkeys([*self.callers, *callers]))[-_MAX_CALLERS:]
        )


@dataclass(frozen=True, repr=False)
class Entry:
    """A checkpoint in the cache."""

    record: Record
    folder: Path
    stale: bool = False  # The origin gave no answer, and this is the last good copy.

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def source(self) -> str:
        return self.record.source

    @property
    def path(self) -> Path:
        """The npz or ANN1 file. Of originals, the file or the folder that the source named."""
        if self.record.format != "original":
            return self.folder / f"model.{self.record.format}"
        return self.folder / "files" / ("" if self.record.is_folder else self.main_path)

    @property
    def files_folder(self) -> Path:
        return self.folder / "files"

    @cached_property
    def stored_files(self) -> dict[str, Path]:
        """Every file that is kept as it was published, by its path in the source's folder."""
        return {name: self.files_folder / name for name in self.record.files}

    @cached_property
    def files(self) -> dict[str, Path]:
        """The side files among those."""
        files = self.record.files
        return {name: path for name, path in self.stored_files.items() if files[name].is_side}

    @cached_property
    def paths(self) -> list[Path]:
        """All of its files: the npz or ANN1 one, if it has one, and then `stored_files`."""
        own = [] if self.record.format == "original" else [self.path]
        return [*own, *self.stored_files.values()]

    @property
    def sizes(self) -> list[int]:
        """Of `paths`."""
        own = [] if self.record.format == "original" else [self.record.size]
        return [*own, *(file.size for file in self.record.files.values())]

    @property
    def source_format(self) -> str:
        return self.record.source_format

    @property
    def commit(self) -> str | None:
        return self.record.commit

    @property
    def folder_reference(self) -> str:
        record = self.record
        return folder_of(record.main_file) if record.folder is None else record.folder

    @property
    def main_path(self) -> str:
        return path_in(self.folder_reference, self.record.main_file) or ""

    @cached_property
    def weights_references(self) -> list[str]:
        """The source's files that the tensors and their plan came from."""
        folder, versions = self.folder_reference, self.provenance.versions
        present = (reference for reference, version in versions.items() if not version.absent)
        return [each for each in present if path_in(folder, each) not in self.files]

    @property
    def weights_paths(self) -> list[str]:
        """Empty for a file that lies outside the source's folder."""
        return [path_in(self.folder_reference, each) or "" for each in self.weights_references]

    @cached_property
    def by_reference(self) -> dict[str, str]:
        """The names of `stored_files`."""
        return {file.reference: name for name, file in self.record.files.items()}

    @cached_property
    def manifest(self) -> Manifest:
        """The source's files whose SHA-256 is known, whether or not they are kept as they were."""
        provenance, blobs = self.provenance, {}
        for reference, sha256 in provenance.sha256s.items():
            if path := path_in(self.folder_reference, reference):
                blobs[path] = Blob(sha256, provenance.versions[reference].size or 0)
        for path, file in self.record.files.items():
            if file.sha256:
                blobs[path] = Blob(file.sha256, file.size)
        return Manifest(self.source, dict(sorted(blobs.items())), self.main_path, self.commit)

    @property
    def disk_bytes(self) -> int:
        return self.record.size + sum(file.size for file in self.record.files.values())

    @cached_property
    def table(self) -> Table:
        """The tensors in the checkpoint's order, which need not be the file's.

        All rows come through here, so this is where those are refused that the format can hold
        and that no loader reads yet. Taken for plain tensors, they would give wrong values.
        """
        table = Table(self.record.stored)
        file_count = len(self.record.files) + (self.record.format != "original")
        if unknown := [dtype for dtype in set(table.dtypes) if not is_known(dtype)]:
            problem = f"tensors of type {min(unknown)!r}"
        elif (table.has_views or table.borrowed) and not self._can_read_views(table):
            problem = "strided views of an unknown kind"
        elif max(table.files, default=-1) >= file_count:
            problem = "tensors outside its files"
        else:
            return table
        raise UnusableRowError(
            f"The cached copy of {self.source} has {problem}, which this release cannot read. "
            f"Upgrade fetchd, or remove it with `fetchd rm {self.id}`.",
            url=self.source,
        )

    def _can_read_views(self, table: Table) -> bool:
        if self.record.format != "original":
            return False
        views = (
            {n: row for n, row in enumerate(table) if row.strides is not None}
            if table.has_views
            else {}
        )
        return views.keys() <= set(table.borrowed) and all(map(View.can_read, views.values()))

    @cached_property
    def stored(self) -> list[StoredTensor]:
        """Every row of `table`, made once, for callers that go over them several times."""
        return list(self.table)

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        return dict(zip(self.table.names, self.stored, strict=True))

    @cached_property
    def skipped(self) -> list[str]:
        """The names that the source has and the selection left out."""
        return msgspec.msgpack.decode(self.record.skipped, type=list[str])

    @cached_property
    def annotations(self) -> Annotations:
        return msgspec.msgpack.decode(self.record.annotations, type=Annotations)

    @cached_property
    def provenance(self) -> Provenance:
        return msgspec.msgpack.decode(self.record.provenance, type=Provenance)

    @property
    def metadata(self) -> dict[str, Any]:
        return self.annotations.metadata

    @property
    def graph(self) -> Graph | None:
        return self.annotations.graph

    def span_of(self, tensor: StoredTensor) -> DiskSpan:
        """For a view this is not its final bytes, but what `View.of` it decodes."""
        size = view.spanned_bytes if (view := View.of(tensor)) else tensor.nbytes
        return DiskSpan(self.paths[tensor.file], tensor.offset, tensor.offset + size)

    def plan(self, selection: Selection) -> Plan:
        """The plan that copies the selected tensors out of this entry, checking their CRCs."""
        names = [*self.tensors, *self.skipped]
        chosen = set(selection.choose(names, self.source)) & self.tensors.keys()
        tensors = [
            PlannedTensor(
                TensorInfo(tensor.name, tensor.dtype, tensor.shape, tensor.nbytes),
                (self.span_of(tensor),),
                View.of(tensor),
                tensor.crc,
            )
            for tensor in self.stored
            if tensor.name in chosen
        ]
        skipped = [name for name in names if name not in chosen]
        return Plan(self.record.source_format, None, tensors, skipped, self.annotations)

    def showing(self, selection: Selection) -> "Entry":
        """The same file, with the tensors outside a selection hidden."""
        plan = self.plan(selection)
        names = [tensor.info.name for tensor in plan.tensors]
        borrowed = {self.table.names[position] for position in self.table.borrowed}
        record = msgspec.structs.replace(
            self.record,
            selection=selection,
            tensor_count=len(plan.tensors),
            stored=encode_table(
                map(self.tensors.__getitem__, names),
                (position for position, name in enumerate(names) if name in borrowed),
            ),
            skipped=encoded(plan.skipped),
        )
        return Entry(record, self.folder, self.stale)

    def __repr__(self) -> str:
        return f"Entry(id={self.id!r}, source={self.source!r}, path={str(self.path)!r})"
