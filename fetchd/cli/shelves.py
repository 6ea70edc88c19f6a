"""The cache that `ls`, `rm` and `pin` act on: this machine's, or that of the daemon in use."""

from typing import Any, Protocol

from fetchd.cache.listing import report_of
from fetchd.cache.store import Cache
from fetchd.config import Settings
from fetchd.transfer.lookup import entries_named

Report = dict[str, Any]


class Shelf(Protocol):
    @property
    def limit_bytes(self) -> int: ...

    def reports(self) -> list[Report]: ...

    def named(self, source_or_id: str) -> list[Report]:
        """Raises NotCachedError if there is none."""

    def remove(self, ids: list[str]) -> None: ...

    def set_pinned(self, ids: list[str], pinned: bool) -> None: ...


def open_shelf(settings: Settings) -> Shelf:
    if settings.daemon:
        from fetchd.cli.daemon_shelf import DaemonShelf

        return DaemonShelf(settings)
    return LocalShelf(Cache(settings.cache_dir, settings.max_size))


class LocalShelf:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    @property
    def limit_bytes(self) -> int:
        return self._cache.limit_bytes

    def reports(self) -> list[Report]:
        return [report_of(self._cache, entry) for entry in self._cache.entries()]

    def named(self, source_or_id: str) -> list[Report]:
        return [report_of(self._cache, entry) for entry in entries_named(self._cache, source_or_id)]

    def remove(self, ids: list[str]) -> None:
        for entry in filter(None, map(self._cache.by_id, ids)):
            self._cache.remove(entry)

    def set_pinned(self, ids: list[str], pinned: bool) -> None:
        for entry in filter(None, map(self._cache.by_id, ids)):
            (self._cache.pin if pinned else self._cache.unpin)(entry)
