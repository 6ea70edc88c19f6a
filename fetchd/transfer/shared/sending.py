"""Puts an entry in the bucket: its object first, close behind the download, and its label last.

The object is hashed on the way. It does not exist until its last part is in, and that is sent only
once the entry is published and has the very bytes that went ahead.
"""

import asyncio
import contextlib
import hashlib
import itertools
import math
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import obstore
from zlib_ng.zlib_ng import crc32

from fetchd.errors import FetchdError
from fetchd.formats.codecs import read_chunks
from fetchd.model.entry import Entry
from fetchd.origins.bucket_access import Store
from fetchd.transfer.assembly import Assembly
from fetchd.transfer.shared import parcel
from fetchd.transfer.shared.store import SharedStore
from fetchd.transfer.workspace import Workspace

PART_BYTES = 8 << 20
_MAX_PARTS = 9_000  # S3 takes 10,000.
_PARTS_AT_ONCE = 8
_SLOWEST_BYTES_PER_SECOND = 2_000_000  # Below this, sharing would hold a pull up for too long.
_POLL_SECONDS = 0.01


class Upload:
    def __init__(
        self, shared: SharedStore, fetched: asyncio.Future[Entry], is_wanted: Callable[[], bool]
    ) -> None:
        self._fetched = fetched
        self._shared = shared
        self._is_wanted = is_wanted
        self._name = os.urandom(parcel.NAME_BYTES)
        self._stopped = threading.Event()
        self._is_overtaken = False  # The pull started over, so what went ahead is of no use.

    async def run(self, workspace: Workspace) -> None:
        """Ends when the entry is in the bucket. Cancel it if the download fails."""
        try:
            while not (self._entry or workspace.assembly):
                await asyncio.sleep(_POLL_SECONDS)
            digest = await self._send_ahead(workspace)
            entry = await asyncio.shield(self._fetched)
            if self._is_wanted():
                chunks = read_chunks(parcel.spans(entry), chunk_bytes=PART_BYTES)
                await self._label(entry, digest or await self._put(chunks, entry.disk_bytes))
        finally:
            self._stopped.set()

    @property
    def _entry(self) -> Entry | None:
        return self._fetched.result() if self._fetched.done() else None

    async def _send_ahead(self, workspace: Workspace) -> bytes | None:
        assembly = workspace.assembly
        size = sum(slot.tensor.info.nbytes for slot in assembly.slots) if assembly else 0
        if self._entry or not (assembly and size > PART_BYTES and self._is_wanted()):
            return None
        try:
            return await self._put(self._following(assembly, workspace.staging.data), size)
        except FetchdError:
            if not self._is_overtaken:
                raise
        return None

    def _following(self, assembly: Assembly, path: Path) -> Iterator[bytes]:
        slots = [slot for slot in assembly.slots if slot.path == path and slot.tensor.info.nbytes]
        sent = []
        self._is_overtaken = True  # If the file is gone, it has been published meanwhile.
        with path.open("rb", buffering=0) as file:
            self._is_overtaken = False
            for slot in sorted(slots, key=lambda slot: slot.offset):
                size, crc = slot.tensor.info.nbytes, 0
                for start in range(0, size, PART_BYTES):
                    stop = min(size, start + PART_BYTES)
                    self._wait(lambda: assembly.filled_bytes(slot) >= stop)  # noqa: B023
                    chunk = os.pread(file.fileno(), stop - start, slot.offset + start)
                    crc = crc32(chunk, crc)
                    yield chunk
                sent.append((slot.offset, size, crc))
        self._wait(lambda: False)
        assert self._entry
        if sent != [(each.offset, each.nbytes, each.crc) for each in parcel.in_order(self._entry)]:
            self._is_overtaken = True
            raise InterruptedError
        yield from read_chunks(parcel.spans(self._entry)[len(sent) :], chunk_bytes=PART_BYTES)

    def _wait(self, is_ready: Callable[[], bool]) -> None:
        """Until that holds, or the entry is published."""
        while not (self._entry or is_ready()):
            if self._stopped.wait(_POLL_SECONDS):
                raise InterruptedError
        if not self._is_wanted():
            self._is_overtaken = True
            raise InterruptedError

    async def _put(self, chunks: Iterator[bytes], size: int) -> bytes:
        """Gives the object's SHA-256."""
        part_bytes, sha256 = max(PART_BYTES, math.ceil(size / _MAX_PARTS)), hashlib.sha256()

        def hashed() -> Iterator[bytes]:
            for chunk in itertools.chain([parcel.MAGIC], chunks):
                if self._stopped.is_set():
                    raise InterruptedError
                sha256.update(chunk)
                yield chunk

        def put(store: Store) -> None:
            obstore.put(
                store,
                self._shared.object_key(self._name),
                hashed(),
                use_multipart=size > part_bytes,
                chunk_size=part_bytes,
                max_concurrency=_PARTS_AT_ONCE,
            )

        in_flight = min(size, part_bytes * _PARTS_AT_ONCE)
        await self._shared.write(put, extra_seconds=in_flight // _SLOWEST_BYTES_PER_SECOND)
        return sha256.digest()

    async def _label(self, entry: Entry, digest: bytes) -> None:
        shared, label = self._shared, parcel.write_label(entry.record, self._name, digest)
        replaced = parcel.object_name(await shared.read_label())
        await shared.write(
            lambda store: obstore.put(store, shared.label_key, label, use_multipart=False),
            extra_seconds=len(label) // _SLOWEST_BYTES_PER_SECOND,
        )
        if replaced:
            with contextlib.suppress(FetchdError):  # The lifecycle rule will.
                await shared.write(lambda store: obstore.delete(store, shared.object_key(replaced)))
