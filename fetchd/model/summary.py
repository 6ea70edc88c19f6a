"""A checkpoint in a few numbers, from its headers alone. This imports no numpy."""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterable

import msgspec

from fetchd.model.entry import Entry
from fetchd.model.local import Weights
from fetchd.model.tensors import STRING, TensorInfo
from fetchd.wording import counted, format_size


class Share(msgspec.Struct, frozen=True):
    """The tensors of one dtype."""

    tensor_count: int
    parameter_count: int
    size: int


class Summary(msgspec.Struct, frozen=True):
    """Every number in a tensor is a parameter: no file tells buffers and scales from weights.
    A quantized block counts as the values that it stands for, and tied tensors count once."""

    tensor_count: int
    parameter_count: int
    size: int
    dtypes: dict[str, Share]  # The largest first.

    def __str__(self) -> str:
        parameters = f"{short_count(self.parameter_count)} parameter"
        parameters += "" if self.parameter_count == 1 else "s"
        return f"{counted(self.tensor_count, 'tensor')}, {parameters}, {format_size(self.size)}"


def summarize(tensors: Iterable[TensorInfo], tied: Collection[str] = ()) -> Summary:
    """`tied` names those that repeat another's bytes."""
    counts: Counter[str] = Counter()
    parameters: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    kinds = Counter((each.dtype, each.shape, each.nbytes, each.name in tied) for each in tensors)
    for (dtype, shape, nbytes, is_tied), count in kinds.items():
        counts[dtype] += count
        sizes[dtype] += 0 if is_tied else count * nbytes
        parameters[dtype] += 0 if is_tied or dtype == STRING else count * math.prod(shape)
    dtypes = {
        dtype: Share(counts[dtype], parameters[dtype], size) for dtype, size in sizes.most_common()
    }
    return Summary(counts.total(), parameters.total(), sizes.total(), dtypes)


def find_ties(places: Iterable[tuple[TensorInfo, Hashable]]) -> dict[str, str]:
    """Each tensor that is read from the same place as an earlier one, with that one's name."""
    firsts: dict[Hashable, str] = {}
    ties = {}
    for tensor, place in places:
        first = firsts.setdefault((place, tensor.dtype, tensor.shape), tensor.name)
        if first != tensor.name and tensor.nbytes:
            ties[tensor.name] = first
    return ties


def ties_of(weights: Weights, names: Collection[str] | None = None) -> dict[str, str]:
    """Among `names`, or all. An npz stores a tie twice, and only its fingerprints tell."""
    stored = weights.stored
    prints = weights.provenance.fingerprints if isinstance(weights, Entry) else []
    if not prints and len({each.offset for each in stored}) == len(stored):
        return {}
    return find_ties(
        (each, fingerprint or (each.file, each.offset, each.strides))
        for each, fingerprint in zip(
            stored, prints if len(prints) == len(stored) else bytes(len(stored)), strict=True
        )
        if names is None or each.name in names
    )


def short_count(count: int) -> str:
    """As model cards write it: 124.4M, 7.2B."""
    if count < 10_000:
        return f"{count:,}"
    value = float(count)
    for unit in "KMBT":  # noqa: B007
        value /= 1000
        if value < 999.95:
            break
    return f"{value:.1f}{unit}"
