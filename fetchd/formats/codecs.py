"""Reading spans in bounded chunks, which every codec starts from."""

import os
from collections.abc import Iterator, Sequence

from fetchd.errors import IntegrityError
from fetchd.model.source import DiskSpan

CHUNK_BYTES = 1024**2  # Small enough to stay in the processor's cache from one step to the next.


def read_chunks(
    spans: Sequence[DiskSpan], item_bytes: int = 1, chunk_bytes: int = CHUNK_BYTES
) -> Iterator[bytes]:
    """The spans joined, in chunks of whole items, also where an item straddles two spans."""
    full = max(chunk_bytes // item_bytes, 1) * item_bytes
    chunk = b""
    for span in spans:
        position = span.start
        with open(span.path, "rb", buffering=0) as file:
            while position < span.stop:
                count = min(full - len(chunk), span.stop - position)
                data = os.pread(file.fileno(), count, position)
                if not data:
                    raise IntegrityError(f"{span.path} was cut short while it was read. Try again.")
                position += len(data)
                chunk += data
                if len(chunk) == full:
                    yield chunk
                    chunk = b""
    if chunk:
        yield chunk
