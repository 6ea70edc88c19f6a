"""Puts an entry in the bucket: its object first, hashed on the way, and its label last."""

import hashlib
import math
import threading
from collections.abc import Iterator

import obstore

from fetchd.model.entry import Entry
from fetchd.origins.bucket_access import Store
from fetchd.transfer.shared.parcel import parts, write_label
from fetchd.transfer.shared.store import SharedStore

PART_BYTES = 8 << 20
_MAX_PARTS = 9_000  # S3 takes 10,000.
_PARTS_AT_ONCE = 8
_SLOWEST_BYTES_PER_SECOND = 4_000_000  # Below this, sharing would hold a pull up for too long.


async def send(shared: SharedStore, entry: Entry) -> None:
    size, stopped = entry.disk_bytes, threading.Event()
    part_bytes = max(PART_BYTES, math.ceil(size / _MAX_PARTS))

    def upload(store: Store) -> bytes:
        sha256 = hashlib.sha256()

        def hashed() -> Iterator[bytes]:
            for chunk in _chunks(entry):
                if stopped.is_set():
                    raise InterruptedError
                sha256.update(chunk)
                yield chunk

        obstore.put(
            store,
            shared.object_key(entry.id),
            hashed(),
            use_multipart=size > part_bytes,
            chunk_size=part_bytes,
            max_concurrency=_PARTS_AT_ONCE,
        )
        return sha256.digest()

    seconds = min(size, part_bytes * _PARTS_AT_ONCE) // _SLOWEST_BYTES_PER_SECOND
    digest = await shared.call(upload, extra_seconds=seconds, stop=stopped.set)
    label = write_label(entry.record, digest)
    await shared.call(
        lambda store: obstore.put(store, shared.label_key, label, use_multipart=False),
        extra_seconds=len(label) // _SLOWEST_BYTES_PER_SECOND,
    )


def _chunks(entry: Entry) -> Iterator[bytes]:
    side_files = entry.files
    for name, _ in parts(entry.record):
        with entry.open() if name is None else side_files[name].open("rb") as file:
            while chunk := file.read(PART_BYTES):
                yield chunk
