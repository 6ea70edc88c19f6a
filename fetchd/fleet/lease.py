"""Which machine fetches. The lease only saves work: two holders at once do no harm.

It is taken by a create-only PUT and renewed by a conditional one with a new body. A waiter that
sees one body for EXPIRY_SECONDS on its own clock takes over, so no two clocks need agree.
"""

import asyncio
import contextlib
import itertools
import os
import random
import socket
import time
from collections.abc import Callable, Mapping
from typing import Any

import obstore
from obstore import exceptions

from fetchd.errors import FetchdError
from fetchd.fleet.bucket import SharedBucket
from fetchd.publishing.stores import Store

RENEW_SECONDS = 4.0
EXPIRY_SECONDS = 20.0
MAX_RIVALS = 3  # If that many came to nothing, queueing up to fail in turn helps nobody.
_POLL_SECONDS = (0.03, 1.0)
_POLLS_PER_WAIT = 64  # So a waiter loses a small part of the time that it has waited anyway.
_MAX_LEASE_BYTES = 512
_LAST_WRITE_SECONDS = 2


class Lease:
    def __init__(self, bucket: SharedBucket, is_wanted: Callable[[], bool]) -> None:
        """A held lease is given up as soon as `is_wanted` is false."""
        self.holder = ""  # The latest rival, as it names itself.
        self._bucket = bucket
        self._is_wanted = is_wanted
        self._name = f"process {os.getpid()} on {socket.gethostname()}\n{os.urandom(8).hex()}"
        self._beats = itertools.count()
        self._held: Any = None  # The condition for the next renewal.
        self._taking: asyncio.Task[bool] | None = None
        self._keeper: asyncio.Task[None] | None = None
        self._done = asyncio.Event()
        self._rivals: set[str] = set()
        self._races_lost = 0
        self._sighting = ("", 0.0)  # A body, and since when it has been the same.
        self._began = time.monotonic()

    @property
    def is_held(self) -> bool:
        return self._held is not None

    @property
    def is_worth_waiting(self) -> bool:
        return not self.is_held and max(len(self._rivals), self._races_lost) <= MAX_RIVALS

    async def try_take(self) -> bool:
        mode: Any = "create"
        if found := await self._bucket.ask(self._read):
            body, mode = found
            if not self._is_abandoned(body):
                return False
        self._taking = asyncio.create_task(
            self._bucket.change(lambda store: self._write(store, mode))
        )
        if not await asyncio.shield(self._taking):
            self._races_lost += 1
            return False
        self._keeper = asyncio.create_task(self._keep())
        return True

    async def is_exclusive(self) -> bool:
        """For the holder. Some stores accept any conditional write, and say nothing."""
        return not await self._bucket.change(lambda store: self._write(store, "create"))

    async def pause(self) -> None:
        shortest, longest = _POLL_SECONDS
        seconds = min(longest, max(shortest, (time.monotonic() - self._began) / _POLLS_PER_WAIT))
        await asyncio.sleep(seconds * random.uniform(0.5, 1.5))

    async def release(self) -> None:
        self._done.set()
        if self._taking:  # A write that was under way at a Ctrl-C may yet win the lease.
            with contextlib.suppress(FetchdError, TimeoutError):
                await asyncio.wait_for(self._taking, _LAST_WRITE_SECONDS)
        await (self._keeper or self._delete())

    def _is_abandoned(self, body: str) -> bool:
        name = body.rpartition("\n")[0]
        if name == self._name:  # Our own write, whose reply was lost.
            return True
        self._rivals.add(name)
        self.holder = name.partition("\n")[0] or "another machine"
        if body != self._sighting[0] or not self._sighting[1]:
            self._sighting = (body, time.monotonic())
        return time.monotonic() - self._sighting[1] >= EXPIRY_SECONDS

    async def _keep(self) -> None:
        renewed_at = time.monotonic()
        while self.is_held and self._is_wanted() and not self._done.is_set():
            if time.monotonic() - renewed_at >= RENEW_SECONDS:
                with contextlib.suppress(FetchdError):  # The next renewal may get through.
                    await self._bucket.change(self._renew)
                renewed_at = time.monotonic()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._done.wait(), _POLL_SECONDS[0])
        await self._delete()

    async def _delete(self) -> None:
        if self.is_held:
            self._held = None
            with contextlib.suppress(FetchdError):  # It expires by itself.
                await self._bucket.change(
                    lambda store: obstore.delete(store, self._bucket.lease_key)
                )

    def _read(self, store: Store) -> tuple[str, Any] | None:
        # To those who may not list it, a bucket answers 403 for a key that is absent.
        with contextlib.suppress(FileNotFoundError, exceptions.PermissionDeniedError):
            reply = obstore.get(store, self._bucket.lease_key)
            body = bytes(reply.bytes()) if (meta := reply.meta)["size"] <= _MAX_LEASE_BYTES else b""
            return body.decode(errors="replace"), _condition(meta)
        return None

    def _renew(self, store: Store) -> None:
        if self._write(store, self._held):
            return
        found = self._read(store)  # Taken over, or written by a try whose reply was lost.
        self._held = found[1] if found and found[0].startswith(self._name) else None

    def _write(self, store: Store, mode: Any) -> bool:
        body = f"{self._name}\n{next(self._beats)}".encode()
        try:
            self._held = _condition(obstore.put(store, self._bucket.lease_key, body, mode=mode))
        except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
            return False
        return True


def _condition(written: Mapping[str, Any]) -> dict[str, str]:
    """S3 compares the ETag, and Google the version."""
    return {name: written[name] for name in ("e_tag", "version") if written[name]}
