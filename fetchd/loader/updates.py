"""Updates a model that is in use. All that could fail is tried before the first value is copied."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from fetchd.cache.removal import open_entry
from fetchd.formats.cast import may_overflow, rounded
from fetchd.loader.chunks import Block, cut
from fetchd.loader.into import LoadReport, Rules, match
from fetchd.loader.numpy import view_at
from fetchd.loader.options import Options
from fetchd.loader.quantized import open_weights
from fetchd.loader.reader import WeightsFile, on_readers
from fetchd.loader.receiver import Receiver
from fetchd.model.arrays import numpy_dtype
from fetchd.model.entry import Entry
from fetchd.model.tensors import StoredTensor
from fetchd.runtime.threads import check_cancelled


class UpdateReport(LoadReport, frozen=True):
    """A `LoadReport`, with the version that the model now has."""

    id: str
    metadata: dict[str, Any]
    stale: bool


@contextlib.contextmanager
def open_checked(entry: Entry, options: Options) -> Iterator[WeightsFile]:
    """Every tensor has passed its CRC, and eviction spares every file that holds one."""
    with contextlib.ExitStack() as held:
        for number in set(entry.table.files):
            held.enter_context(open_entry(entry, number))
        file = held.enter_context(open_weights(entry, options))
        file.check(file.stored)
        yield file


def update(
    receiver: Receiver,
    rules: Rules,
    entry: Entry,
    file: WeightsFile,
    mutex: AbstractContextManager[object],
) -> UpdateReport:
    with mutex:  # A module's load hooks run in `match`.
        check_cancelled()  # The wait may have been long.
        found = match(file, receiver, rules)
        _refuse_overflow(file, receiver, found.sources)
        try:
            receiver.fill(file, found.sources, None)
        except KeyboardInterrupt:  # One Ctrl-C must not leave a mix of two versions.
            receiver.fill(file, found.sources, None)
            raise
    report = found.report
    return UpdateReport(
        report.missing, report.unexpected, report.tied, entry.id, entry.metadata, entry.stale
    )


def _refuse_overflow(
    file: WeightsFile, receiver: Receiver, sources: dict[str, StoredTensor]
) -> None:
    cast = file.options.dtype
    if not cast or file.options.overflow:
        return
    places = receiver.describe().tensors
    dtypes = {t.name: cast if places[n].is_meta else places[n].dtype for n, t in sources.items()}

    def try_cast(block: Block) -> None:
        tensor, data = block.tensor, np.empty(block.nbytes, np.uint8)
        file.read_into(data.data, block.offset)
        values = np.ndarray(block.shape, numpy_dtype(tensor.dtype), data)
        rounded(view_at(values, block.take), tensor, dtypes[tensor.name], None)

    narrowed = (each for each in sources.values() if may_overflow(each.dtype, dtypes[each.name]))
    on_readers(try_cast, cut(narrowed, file.windows))
