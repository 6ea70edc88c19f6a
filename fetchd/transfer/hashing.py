"""Hashes a file from the disk, in source order, close behind its download."""

import threading

from fetchd.model.source import DiskSpan
from fetchd.model.spans import SpanReader
from fetchd.origins.digests import DigestCheck
from fetchd.transfer.placement import Placement

_CHUNK_BYTES = 4 << 20  # After each, the hasher must win the GIL back from the download.
_STRIDE_BYTES = 16 << 20
_POLL_SECONDS = (0.002, 0.05)  # A file that is not being fetched yet is looked at less and less.


def hash_landed(placement: Placement, size: int, check: DigestCheck, reader: SpanReader) -> None:
    """For a file that has all landed."""
    _hash(placement.landed_from(0, size), check, reader)
    check.finish()


def follow(placement: Placement, size: int, check: DigestCheck, stopped: threading.Event) -> None:
    """Returns once every byte has landed and the digests hold, or when `stopped` is set."""
    position, pause = 0, _POLL_SECONDS[0]
    with SpanReader(_CHUNK_BYTES) as reader:
        while position < size:
            spans = placement.landed_from(position, min(size, position + _STRIDE_BYTES))
            pause = _POLL_SECONDS[0] if spans else min(pause * 1.5, _POLL_SECONDS[1])
            if stopped.wait(0 if spans else pause):
                return
            _hash(spans, check, reader)
            position += sum(span.size for span in spans)
    check.finish()


def _hash(spans: list[DiskSpan], check: DigestCheck, reader: SpanReader) -> None:
    for span in spans:
        for chunk in reader.chunks(span):
            check.update(chunk)
