"""What a tensor's values are like, and how the figures of its parts add up. No numpy here."""

import math
from collections.abc import Iterable

import msgspec


class Stats(msgspec.Struct, frozen=True, gc=False):
    """The range, mean and deviation are of the finite values, and None if there is none.
    Quantized values are dequantized, and complex ones count by their magnitude.
    `nan` and `inf` are None for floats that fetchd does not read: long doubles, and in records."""

    nan: int | None = 0
    inf: int | None = 0
    min: int | float | None = None
    max: int | float | None = None
    mean: float | None = None
    std: float | None = None  # Of the population, as numpy's.
    histogram: tuple[int, ...] = ()  # Equal bins from min to max, of a sample of a large tensor.


class Moments(msgspec.Struct, frozen=True, gc=False):
    """The mean is `base + offset`, which keeps a small spread around a large value."""

    count: int  # Of finite values. If 0, only `nan` and `inf` mean anything.
    base: int | float
    offset: float
    std: float
    min: int | float
    max: int | float
    nan: int = 0
    inf: int = 0

    @classmethod
    def of(cls, stats: Stats, size: int) -> "Moments":
        nan, inf = stats.nan or 0, stats.inf or 0
        count = 0 if stats.mean is None else size - nan - inf
        figures = (stats.mean or 0, 0, stats.std or 0, stats.min or 0, stats.max or 0)
        return cls(count, *figures, nan, inf)

    def stats(self, histogram: tuple[int, ...] = ()) -> Stats:
        if not self.count:
            return Stats(self.nan, self.inf)
        mean = self.base + self.offset
        return Stats(self.nan, self.inf, self.min, self.max, mean, self.std, histogram)


def pooled(parts: Iterable[Moments]) -> Moments:
    parts = list(parts)
    nan, inf = sum(part.nan for part in parts), sum(part.inf for part in parts)
    if not (parts := [part for part in parts if part.count]):
        return Moments(0, 0, 0, 0, 0, 0, nan, inf)
    low, high = min(part.min for part in parts), max(part.max for part in parts)
    count, base = sum(part.count for part in parts), min(max(low, 0), high)
    shares = [(part.count / count, part.base - base + part.offset, part.std) for part in parts]
    # Halves, since two means may be further apart than the largest float.
    half = math.fsum(share * mean / 2 for share, mean, _ in shares)
    spreads = (
        math.sqrt(share) * math.hypot(mean / 2 - half, std / 2) for share, mean, std in shares
    )
    return Moments(count, base, 2 * half, 2 * math.hypot(*spreads), low, high, nan, inf)
