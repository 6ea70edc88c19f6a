"""How two checkpoints differ, and how much of that their headers and digests tell."""

import math
from typing import Any

import msgspec

from fetchd.model.description import Description, FileInfo
from fetchd.wording import ShortRepr, counted


class Change(msgspec.Struct, frozen=True, gc=False):
    """A tensor that both have, with another dtype, shape or values.

    Values are compared as numbers: NaN equals NaN, and -0.0 equals 0.0. The figures are None where
    they cannot be compared one by one, as after a change of shape.
    """

    dtype: tuple[str, str]  # Before and after, as is `shape`.
    shape: tuple[tuple[int, ...], tuple[int, ...]]
    differing_count: int | None = None
    differing_share: float | None = None
    max_difference: int | float | None = None  # Among the places that are finite in both.
    non_finite_count: int | None = None  # The differing places that are NaN or inf in either.


class Difference(ShortRepr, msgspec.Struct, frozen=True):
    """From checkpoint `a` to checkpoint `b`. It is true if any tensor differs."""

    a: str  # Redacted, as is `b`.
    b: str
    added: list[str]
    removed: list[str]
    changed: dict[str, Change]
    unchanged_count: int
    stale: bool = False  # An origin gave no answer, and its last good copy was compared.

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed)

    def __str__(self) -> str:
        counts = {"added": self.added, "removed": self.removed, "changed": self.changed}
        parts = [f"{len(names):,} {word}" for word, names in counts.items() if names]
        if not parts:
            return f"no differences in {counted(self.unchanged_count, 'tensor')}"
        return ", ".join([*parts, f"{self.unchanged_count:,} unchanged"])

    def __repr__(self) -> str:
        return f"<Difference from {self.a!r} to {self.b!r}: {self}>"


class Tally(msgspec.Struct, frozen=True, gc=False):
    """What a comparison found in all or a part of a tensor whose values differ."""

    count: int | None
    largest: int | float | None = None
    non_finite: int = 0


def names_to_read(a: Description, b: Description) -> list[str]:
    """Those whose values must be compared. Only a SHA-256 spares one: a CRC proves nothing."""
    if _same_files(a, b):
        return []
    digests_a, digests_b = _shard_digests(a), _shard_digests(b)
    return [
        name
        for name, tensor in a.tensors.items()
        if (other := b.tensors.get(name))
        and tensor.shape == other.shape
        and (tensor.nbytes or other.nbytes)
        and not ((digest := digests_a.get(name)) and digest == digests_b.get(name))
    ]


def _same_files(a: Description, b: Description) -> bool:
    """The main file may have any name, and names the others."""

    def digests(each: Description) -> dict[str, str | None]:
        files = ((path, file) for path, file in each.files.items() if not file.is_side)
        return {"" if path == each.main_file else path: file.sha256 for path, file in files}

    ours = digests(a)
    return a.format == b.format and "" in ours and all(ours.values()) and ours == digests(b)


def _shard_digests(description: Description) -> dict[str, str | None]:
    files = description.files
    return {name: files.get(path, FileInfo()).sha256 for name, path in description.shards.items()}


def difference_of(a: Description, b: Description, tallies: dict[str, Tally]) -> Difference:
    """`tallies` has those of `names_to_read` whose values differ."""
    changed, removed = {}, []
    known: dict[object, Any] = {}  # One object for each kind, of which there are few.
    for name, tensor in a.tensors.items():
        if not (other := b.tensors.get(name)):
            removed.append(name)
            continue
        tally = tallies.get(name)
        if not tally and tensor == other:
            continue
        kinds = (tensor.dtype, other.dtype), (tensor.shape, other.shape)
        dtypes, shapes = known.setdefault(kinds, kinds)
        if tensor.shape != other.shape or (tally and tally.count is None):
            changed[name] = Change(dtypes, shapes)
        elif tally and (count := tally.count):
            share = count / math.prod(tensor.shape)
            changed[name] = Change(dtypes, shapes, count, share, tally.largest, tally.non_finite)
        elif tensor.dtype != other.dtype:
            changed[name] = Change(dtypes, shapes, 0, 0.0, 0.0, 0)
    shared_count = len(a.tensors) - len(removed)
    has_more = len(b.tensors) > shared_count
    added = [name for name in b.tensors if name not in a.tensors] if has_more else []
    unchanged_count = shared_count - len(changed)
    return Difference(
        a.source, b.source, added, removed, changed, unchanged_count, a.stale or b.stale
    )
