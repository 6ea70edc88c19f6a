"""The entries being served, kept decoded so that a request costs one `open` and no parsing."""

import os
import time
from dataclasses import dataclass

from fetchd.cache.store import Cache
from fetchd.daemon.memo import Memo
from fetchd.errors import FetchdError, NotFoundError, StorageError
from fetchd.model.entry import Entry
from fetchd.model.tensors import StoredTensor

MAX_SHELVED = 256
MAX_SHELVED_TENSORS = 500_000
SHELF_SECONDS = 60  # How often a checkpoint in steady use is marked as used.


@dataclass(slots=True)
class Shelved:
    entry: Entry
    tensors: dict[str, StoredTensor]
    path: str
    good_until: float

    def open(self, path: str) -> int:
        """Opening anew each time is what notices that another process removed the entry."""
        try:
            return os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            self.good_until = 0
            raise _absent() from None
        except OSError as error:
            raise StorageError(f"Cannot read {path}: {error.strerror}.") from None


class Shelf:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._memo = Memo[Shelved](MAX_SHELVED, MAX_SHELVED_TENSORS, lambda each: len(each.tensors))

    async def get(self, checkpoint: str) -> Shelved:
        shelved = self._memo.peek(checkpoint)
        if shelved is not None and time.monotonic() < shelved.good_until:
            return shelved
        self._memo.forget(checkpoint)
        return await self._memo.get(checkpoint, lambda: self._load(checkpoint))

    def _load(self, checkpoint: str) -> Shelved:
        entry = find_entry(self._cache, checkpoint)
        self._cache.touch(entry)
        return Shelved(entry, entry.tensors, str(entry.path), time.monotonic() + SHELF_SECONDS)


def find_entry(cache: Cache, checkpoint: str) -> Entry:
    entry = cache.by_id(checkpoint)
    if entry is None:
        raise _absent()
    return entry


def _absent() -> FetchdError:
    return NotFoundError("The daemon has no checkpoint with this id. `fetchd ls` lists them.")
