"""Each tensor's NaN and inf counts, and the range, mean and deviation of its other values."""

import functools
import math
import re
from collections import defaultdict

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
from fetchd.model.local import Weights
from fetchd.model.stats import Moments, Stats, pooled
from fetchd.runtime.threads import in_thread, thread_exit_stack

SAMPLE_ITEMS = 4096  # A histogram is of about so many values, evenly spread over a large tensor.
_DOT_ITEMS = 512  # BLAS starts threads of its own for long rows, and numpy holds the GIL for few.
_FLOATS_IN_DESCRIPTOR = re.compile(r"'[<>|=][fc]\d+'")  # Of a dtype that only numpy has.
_ONES = np.ones(_DOT_ITEMS)
_MAX_CANCELLATION = 1e4  # Of the squared mean over the variance. It costs that much of 16 digits.


async def measure(weights: Weights, bins: int) -> dict[str, Stats]:
    async with thread_exit_stack() as opened:
        reader = await in_thread(lambda: opened.enter_context(RowReader(weights)))
        numeric = ((tensor, None) for tensor in reader.stored if is_numeric(tensor.dtype))
        batches = await in_thread(lambda: batches_of(numeric))
        results = await on_cores(functools.partial(_measure_batch, reader, bins), batches)
        await in_thread(reader.finish)
    return await in_thread(lambda: _gathered(reader, batches, results, bins))


_Part = tuple[Moments, Array]  # Of a run of a large tensor, with its sample.


def _measure_batch(reader: RowReader, bins: int, batch: Batch) -> list[Stats] | _Part:
    values = reader.numbers_in(reader.bytes_of(batch), batch)
    if values.dtype.kind == "c":
        values = np.where(np.isnan(values), np.nan, np.abs(values.astype(np.complex128)))
    moments = _moments_of(values)
    total = math.prod(reader.tensors[batch.names[0]].shape)
    sample = values[:, :: _stride_for(total)] if bins else values[:, :0]
    if batch.count < total:
        return moments[0], sample.copy()
    return list(map(Moments.stats, moments, _histograms(sample, moments, bins)))


def _gathered(
    reader: RowReader, batches: list[Batch], results: list[list[Stats] | _Part], bins: int
) -> dict[str, Stats]:
    stats = {tensor.name: _without_reading(tensor.dtype) for tensor in reader.stored}
    parts = defaultdict(list)
    for batch, result in zip(batches, results, strict=True):
        if isinstance(result, list):
            stats.update(zip(batch.names, result, strict=True))
        else:
            parts[batch.names[0]].append(result)
    for name, pairs in parts.items():
        whole = pooled(moments for moments, _ in pairs)
        sample = np.concatenate([sample for _, sample in pairs], axis=1)
        stats[name] = whole.stats(_histograms(sample, [whole], bins)[0])
    return stats


@functools.cache
def _without_reading(dtype: str) -> Stats:
    return Stats(None, None) if _FLOATS_IN_DESCRIPTOR.search(dtype) else Stats()


def _moments_of(values: Array) -> list[Moments]:
    """Of each row. Plain sums in float64 do for nearly all, and the others are done again."""
    count = values.shape[1]
    lows, highs = values.min(axis=1), values.max(axis=1)
    wide = values.astype(np.float64, copy=False)
    means = _sums(wide, squared=False) / count
    squares = _sums(wide, squared=True) / count
    variances = squares - means**2
    is_constant = (lows == highs) & np.isfinite(lows)
    is_sound = (variances * _MAX_CANCELLATION > squares) & (squares > 1e-280) & (squares < 1e280)
    offsets = np.where(is_constant, 0, means)
    deviations = np.sqrt(np.where(is_sound, variances, 0))
    columns = (np.where(is_constant, lows, 0), offsets, deviations, lows, highs)
    moments = [Moments(count, *row) for row in zip(*(c.tolist() for c in columns), strict=True)]
    if (others := np.flatnonzero(~(is_sound | is_constant))).size:
        for row, each in zip(others, _careful_moments(values[others]), strict=True):
            moments[row] = each
    return moments


def _careful_moments(values: Array) -> list[Moments]:
    """For rows with NaN or inf, a mean far from zero, or values whose squares do not fit."""
    is_finite = np.isfinite(values)
    counts, nans = count_in_rows(is_finite), count_in_rows(np.isnan(values))
    if values.dtype.kind == "f":
        masked = np.where(is_finite, values, np.nan)
        lows, highs = np.fmin.reduce(masked, axis=1), np.fmax.reduce(masked, axis=1)
        bases = np.clip(0, lows, highs)  # The nearest to zero, so that no distance overflows.
        wide = np.where(is_finite, values, bases[:, None]).astype(np.float64) - bases[:, None]
    else:
        bases = lows = values.min(axis=1)
        highs = values.max(axis=1)
        wide = (values - bases[:, None]).view(f"u{values.itemsize}").astype(np.float64)
    _, exponents = np.frexp(np.maximum(wide.max(axis=1), -wide.min(axis=1)))
    np.ldexp(wide, -exponents[:, None], out=wide)
    means = wide.sum(axis=1) / counts
    wide -= means[:, None]
    wide *= is_finite
    deviations = np.sqrt(_sums(wide, squared=True) / counts)
    scaled_back = np.ldexp(means, exponents), np.ldexp(deviations, exponents)
    columns = (counts, bases, *scaled_back, lows, highs, nans, values.shape[1] - counts - nans)
    return [Moments(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]


def _sums(rows: Array, *, squared: bool) -> Array:
    cut = rows.shape[1] // _DOT_ITEMS * _DOT_ITEMS
    head, tail = rows[:, :cut].reshape(len(rows), -1, _DOT_ITEMS), rows[:, cut:]
    by_head, by_tail = (head, tail) if squared else (_ONES, _ONES[: tail.shape[1]])
    sums: Array = np.vecdot(head, by_head).sum(axis=1) + np.vecdot(tail, by_tail)
    return sums


def _stride_for(count: int) -> int:
    """It shares no factor with the count, so it meets every column."""
    stride = max(1, count // SAMPLE_ITEMS)
    while math.gcd(stride, count) > 1:
        stride += 1
    return stride


def _histograms(samples: Array, moments: list[Moments], bins: int) -> list[tuple[int, ...]]:
    if not bins:
        return [()] * len(moments)
    lows, highs = np.array([(each.min, each.max) for each in moments], float).T[:, :, None] / 2
    with np.errstate(all="ignore"):  # Halves, since a range may be wider than the largest float.
        shares = np.where(highs > lows, (samples.astype(float) / 2 - lows) / (highs - lows), 0.5)
        places = (shares * bins).astype(np.intp).clip(0, bins - 1)
    places += np.arange(len(moments))[:, None] * bins
    counts = np.bincount(places[np.isfinite(samples)], minlength=len(moments) * bins)
    counts = counts.reshape(-1, bins)
    # A sample may miss the extremes, and they are what one looks for.
    counts[:, [0, -1]] = np.maximum(counts[:, [0, -1]], highs > lows)
    return list(map(tuple, counts.tolist()))
