"""Takes tensors from a source's cached entries, where the files that they came from are unchanged.

That serves a retrained checkpoint, a wider selection and a repair alike. Every copy is held to
its CRC, so a damaged entry costs a download and nothing more.
"""

import contextlib
import hashlib
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from fetchd.errors import IntegrityError
from fetchd.model.entry import Entry
from fetchd.model.plan import Piece, PlannedTensor
from fetchd.model.request import Form
from fetchd.pulls import lookup
from fetchd.pulls.context import PullContext
from fetchd.pulls.source_files import SourceFile, SourceFiles, file_of, files_of
from fetchd.runtime.spans import DiskSpan
from fetchd.runtime.threads import in_thread, run_all
from fetchd.write.output import Copier, Slot, on_threads


class ReusableSpan(msgspec.Struct, frozen=True, gc=False):
    """Where a cached entry holds the final bytes of a tensor or a side file."""

    entry: Entry
    span: DiskSpan
    crc: int


async def reusable_entries(context: PullContext) -> list[Entry]:
    """The entries that may have some of what a pull needs, the most useful first."""
    cache, source = context.cache, context.source
    # The mirror has looked for whole copies, and a data set gives it thousands of entries.
    needs_no_search = context.request.alone and not source.url.endswith(".safetensors")
    if context.reads_anew or needs_no_search:
        return []
    entries = await in_thread(
        lambda: lookup.relatives(cache, source) + lookup.other_revisions(cache, source)
    )
    has_digests = context.request.has_digests
    return [each for each in entries if not (has_digests and each.record.is_on_trust)]


def shared_as(reusable: Iterable[ReusableSpan | None]) -> Form | None:
    """For the record of an entry that takes these: the least proved form that any came in."""
    forms = {span.entry.record.shared_as for span in reusable if span}
    return min(filter(None, forms), key=lambda form: form == "original", default=None)


def fingerprint_of(tensor: PlannedTensor) -> int:
    """Equal for tensors that are made in the same way from the same spans; 0 if that is unknown."""
    spans = [
        (file_of(piece).remote.reference, piece.start, piece.stop)
        for piece in tensor.pieces
        if isinstance(piece, Piece)
    ]
    if not spans or len(spans) < len(tensor.pieces):
        return 0
    made_from = msgspec.msgpack.encode(
        (tensor.info.dtype, tensor.info.shape, repr(tensor.codec), spans)
    )
    return int.from_bytes(hashlib.blake2b(made_from, digest_size=8).digest())


async def find_reusable(
    tensors: Sequence[PlannedTensor],
    fingerprints: Sequence[int],
    entries: list[Entry],
    files: SourceFiles,
) -> list[ReusableSpan | None]:
    """Ask the origin about each file that there are earlier bytes of, cached or resumable."""
    if not (entries or files.resumable):
        return [None] * len(tensors)
    tables = await in_thread(lambda: list(map(_by_fingerprint, entries)))
    candidates = [[table[each] for table in tables if each in table] for each in fingerprints]
    asked: dict[SourceFile, str | None] = {}
    for tensor, spans in zip(tensors, candidates, strict=True):
        for file in files_of(tensor):
            if _is_worth_asking(file.remote.reference, spans, files):
                asked.setdefault(file, tensor.variable)
    await run_all(file.open_for(variable) for file, variable in asked.items())
    return [
        next((each for each in spans if is_current(each.entry, tensor)), None)
        for tensor, spans in zip(tensors, candidates, strict=True)
    ]


async def copy_reusable(reused: Mapping[Slot, ReusableSpan]) -> None:
    """A slot whose copy fails is left unfilled."""

    def copy(copier: Copier, slot: Slot) -> None:
        source, slot.crc = reused[slot], None
        with contextlib.suppress(OSError, EOFError, IntegrityError):
            if copier.copy([source.span], slot) == source.crc:
                slot.filled(source.crc)

    await on_threads(list(reused), copy)


def inherit_checks(taken: Iterable[tuple[PlannedTensor, Entry | None]]) -> None:
    """A file that comes wholly from entries that passed its digest need not be hashed again."""
    vouched: dict[SourceFile, bool] = {}
    for tensor, entry in taken:
        is_sound = entry is not None and entry.record.digests_checked
        for file in files_of(tensor):
            vouched[file] = is_sound and vouched.get(file, True)
    for file, is_sound in vouched.items():
        file.remote.passed_earlier |= is_sound and not (
            file.remote.pinned_sha256 or file.remote.wants_sha256
        )


def is_current(entry: Entry, tensor: PlannedTensor) -> bool:
    """Are the files of this tensor provably as they were when the entry was made?"""
    versions = entry.provenance.versions
    for file in files_of(tensor):
        if not file.remote.is_same_as(versions.get(file.remote.reference)):
            return False
        if tensor.codec and file.remote.pinned_sha256:
            return False  # Its source bytes are needed for the digest.
    return True


def first_difference(suspect: Entry, sound: Entry) -> str | None:
    """A tensor that two entries made from the same spans, and yet hold other bytes of."""
    table = _by_fingerprint(sound)
    made = zip(suspect.provenance.fingerprints, suspect.table, strict=False)
    differing = (tensor for each, tensor in made if each in table and table[each].crc != tensor.crc)
    return next((tensor.name for tensor in differing), None)


def _is_worth_asking(reference: str, spans: list[ReusableSpan], files: SourceFiles) -> bool:
    """Could the origin's answer prove that earlier bytes of this file are still good?"""
    earlier = [each.entry.provenance.versions.get(reference) for each in spans]
    return any(each and each.can_compare for each in [*earlier, files.resumable.get(reference)])


def _by_fingerprint(entry: Entry) -> dict[int, ReusableSpan]:
    table = {}
    for fingerprint, tensor in zip(entry.provenance.fingerprints, entry.table, strict=False):
        if tensor.strides is None:
            table[fingerprint] = ReusableSpan(entry, entry.span_of(tensor), tensor.crc)
    for name, side in entry.record.files.items():
        span = DiskSpan(entry.stored_files[name], 0, side.size)
        table[side.fingerprint] = ReusableSpan(entry, span, side.crc)
    table.pop(0, None)
    return table
