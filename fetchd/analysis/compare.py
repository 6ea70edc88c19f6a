"""Compares the values of tensors that have one name and shape in two checkpoints."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from fetchd.analysis.values import (
    Batch,
    RowReader,
    batches_of,
    count_in_rows,
    is_numeric,
    on_cores,
)
from fetchd.model.arrays import Array
from fetchd.model.difference import Tally
from fetchd.model.local import Weights
from fetchd.model.tensors import AFFINE_TYPES, DTYPES, STRING
from fetchd.runtime.threads import in_thread, thread_exit_stack

_Found = list[tuple[str, Tally]]


async def compare(before: Weights, after: Weights, names: Iterable[str]) -> dict[str, Tally]:
    """Those of the named tensors whose values differ."""
    async with thread_exit_stack() as opened:
        a = await in_thread(lambda: opened.enter_context(RowReader(before)))
        b = await in_thread(lambda: opened.enter_context(RowReader(after)))
        batches, others = await in_thread(lambda: _sort_out(a, b, names))
        found = await on_cores(functools.partial(_compare_batch, a, b), batches)
        await in_thread(a.finish)
        await in_thread(b.finish)
    return await in_thread(lambda: _added_up(itertools.chain(others, *found)))


def _sort_out(a: RowReader, b: RowReader, names: Iterable[str]) -> tuple[list[Batch], _Found]:
    """The batches to read, and the tallies of the tensors that have none."""
    batched, found = [], []
    for name in names:
        ours, theirs = a.tensors[name], b.tensors[name]
        if ours.dtype == theirs.dtype == STRING:
            pairs = itertools.zip_longest(a.strings_of(name), b.strings_of(name))
            found.append((name, Tally(sum(one != other for one, other in pairs))))
        elif ours.dtype == theirs.dtype or (is_numeric(ours.dtype) and is_numeric(theirs.dtype)):
            batched.append((ours, theirs.dtype))
        else:
            found.append((name, Tally(None)))
    return batches_of(batched), found


def _added_up(found: Iterable[tuple[str, Tally]]) -> dict[str, Tally]:
    tallies: dict[str, Tally] = {}
    parts = defaultdict(list)
    for name, tally in found:
        if tallies.setdefault(name, tally) is not tally and tally.count:
            parts[name].append(tally)
    for name, later in parts.items():
        every = [tallies[name], *later]
        largest = max((each.largest for each in every if each.largest is not None), default=None)
        non_finite = sum(each.non_finite for each in every)
        tallies[name] = Tally(sum(each.count or 0 for each in every), largest, non_finite)
    return tallies


def _compare_batch(a: RowReader, b: RowReader, batch: Batch) -> _Found:
    ours, theirs = a.bytes_of(batch), b.bytes_of(batch)
    dtype, other_dtype = (reader.tensors[batch.names[0]].dtype for reader in (a, b))
    # The scales of an affine type lie in the metadata, so its bytes do not tell.
    if dtype == other_dtype and dtype not in AFFINE_TYPES and _are_equal(ours, theirs):
        return []
    if is_numeric(dtype):
        tallies = _tallies(a.numbers_in(ours, batch), b.numbers_in(theirs, batch))
    else:
        differs = (ours != theirs).reshape(len(ours), batch.count, -1).any(axis=2)
        counts = count_in_rows(differs).tolist()  # Of bytes, for six-bit floats.
        tallies = [Tally(None if count and dtype in DTYPES else count) for count in counts]
    return [each for each in zip(batch.names, tallies, strict=True) if each[1].count != 0]


def _are_equal(ours: Array, theirs: Array) -> bool:
    """Trained weights differ in their first few values already."""
    word = np.uint8 if ours.size % 8 else np.uint64
    ours, theirs = ours.reshape(-1).view(word), theirs.reshape(-1).view(word)
    return ours[:64].tobytes() == theirs[:64].tobytes() and not (ours != theirs).any()


def _tallies(ours: Array, theirs: Array) -> list[Tally]:
    """Of each row."""
    common = _common_type(ours.dtype, theirs.dtype)
    ours, theirs = ours.astype(common, copy=False), theirs.astype(common, copy=False)
    counts = count_in_rows(ours != theirs)
    if common.kind in "iu":  # What wraps around as a signed number is right as an unsigned one.
        gaps = np.maximum(ours, theirs) - np.minimum(ours, theirs)
        largest = gaps.view(f"u{common.itemsize}").max(axis=1)
    elif common.kind == "c":
        largest = np.abs(ours - theirs).max(axis=1).astype(np.float64)
    else:
        gaps = ours - theirs
        largest = np.maximum(gaps.max(axis=1), -gaps.min(axis=1)).astype(np.float64)
    tallies = list(map(Tally, counts.tolist(), largest.tolist()))
    if (rows := np.flatnonzero(~np.isfinite(largest))).size:
        for row, tally in zip(rows, _careful_tallies(ours[rows], theirs[rows]), strict=True):
            tallies[row] = tally
    return tallies


def _careful_tallies(ours: Array, theirs: Array) -> list[Tally]:
    """For rows with NaN or inf, or a difference that is too large for their type."""
    differs = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    is_finite = np.isfinite(ours) & np.isfinite(theirs)
    gaps = np.abs(np.subtract(ours, theirs, dtype=np.promote_types(ours.dtype, np.float64)))
    largest = np.where(is_finite, gaps, 0).max(axis=1).astype(np.float64)
    columns = count_in_rows(differs), largest, count_in_rows(differs & ~is_finite)
    return [
        Tally(count, gap if count > non_finite else None, non_finite)
        for count, gap, non_finite in zip(*(column.tolist() for column in columns), strict=True)
    ]


@functools.cache
def _common_type(one: np.dtype, other: np.dtype) -> np.dtype:
    """numpy's own choice would round 64-bit integers."""
    common = np.promote_types(one, other)
    has_long_integers = any(each.kind in "iu" and each.itemsize == 8 for each in (one, other))
    is_rounding = common.kind in "fc" and has_long_integers
    return np.promote_types(common, np.longdouble) if is_rounding else common
