"""A pull's folder in the cache, and the space that the pull needs there."""

import shutil
import threading
from pathlib import Path

from fetchd.cache.eviction import make_room
from fetchd.cache.staging import Label, Staging
from fetchd.cache.store import Cache
from fetchd.config import Settings
from fetchd.errors import StorageError
from fetchd.model.entry import Key
from fetchd.runtime.disk import bytes_used


class Workspace:
    """One pull's staging folder, made on first need so that a hit writes nothing.

    Every method touches the disk, so call them on a thread.
    """

    def __init__(
        self, settings: Settings, cache: Cache, key: Key, url: str, *, publishes: bool
    ) -> None:
        """Work that is not published can do without a cache that cannot be written."""
        self._checks_space = settings.check_space
        self._cache = cache
        self._key = key
        self._url = url
        self._publishes = publishes
        self._staging: Staging | None = None
        self._is_temporary = False
        self._whole_spools: set[Path] = set()
        self._opening = threading.Lock()

    @property
    def is_open(self) -> bool:
        return self._staging is not None

    @property
    def staging(self) -> Staging:
        """Only after `open`."""
        assert self._staging
        return self._staging

    def open(self, *, resume: bool = False) -> Staging:
        with self._opening:
            try:
                if not self._staging:
                    self._staging = Staging.create(self._cache, self._key, resume=resume)
                    self.expect(None)
            except (OSError, StorageError):
                if self._publishes:
                    raise
                self._staging, self._is_temporary = Staging.temporary(), True
            return self._staging

    def expect(self, total_bytes: int | None) -> None:
        """Note how much there is to fetch, for `ls`."""
        if self._publishes:
            self.staging.write_label(Label(self._url, total_bytes))

    def close(self, *, keeps_work: bool) -> None:
        (self.staging.keep if keeps_work and not self._is_temporary else self.staging.discard)()

    def require_space(self, needed_bytes: int) -> None:
        """For all that the pull has yet to hold, evicting if that makes it fit."""

        def free_bytes() -> int:
            # Whole files that were spooled or unpacked stay, beside what is needed.
            taken = sum(map(bytes_used, self.staging.with_scratch(self._whole_spools)))
            return self._free_bytes() + max(0, bytes_used(self.staging.folder) - taken)

        if self._checks_space and needed_bytes > (free := free_bytes()):
            make_room(self._cache, needed_bytes, needed_bytes - free)
            self._refuse_unless_fits(needed_bytes, free_bytes())

    def create_spool(self, size: int, path: Path) -> None:
        """For a whole file. This evicts nothing: until the file has been read, nobody knows
        whether the checkpoint that it holds will fit too."""
        self._whole_spools.add(path)
        if self._checks_space:
            self._refuse_unless_fits(size, self._free_bytes() + bytes_used(path))
        path.touch()
        if len(self._whole_spools) == 1:
            self.expect(size or None)

    def _refuse_unless_fits(self, needed_bytes: int, free_bytes: int) -> None:
        if needed_bytes > free_bytes:
            raise StorageError(
                f"{self._url} needs {needed_bytes:,} bytes in {self._cache.root}, and "
                f"{free_bytes:,} are free. Run `fetchd prune --max-size SIZE`, choose another "
                "--cache-dir, or if the volume misreports its space, set FETCHD_CHECK_SPACE=0.",
                url=self._url,
            )

    def _free_bytes(self) -> int:
        return shutil.disk_usage(self.staging.folder).free
