"""A folder as a target. Each file gets its name only once it is whole and flushed."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from fetchd.cache.store import is_inside_a_cache
from fetchd.errors import UsageError
from fetchd.model.publication import LATEST, StoredBlob
from fetchd.publishing.static import StaticTarget
from fetchd.publishing.target import Content
from fetchd.runtime.disk import contents_of, fsync_path, names_in, status_of, storage_errors
from fetchd.runtime.threads import check_cancelled, in_thread
from fetchd.write.export import NewFile


class FolderTarget(StaticTarget):
    def __init__(self, root: Path) -> None:
        """Blocks."""
        if not next(each for each in (root, *root.parents) if each.exists()).is_dir():
            raise UsageError(f"{root} is not a folder, and cannot be made one.")
        if is_inside_a_cache(root / LATEST):
            raise UsageError(f"{root} is inside a cache. Choose another place.")
        self.root = root
        self.url = f"{root}/"

    async def upload(self, blob: StoredBlob, content: Content) -> None:
        await in_thread(lambda: self._write(blob.key, content.chunks()))

    async def read(self, key: str) -> bytes | None:
        return await in_thread(lambda: contents_of(self.root / key))

    async def write(self, key: str, data: bytes) -> None:
        await in_thread(lambda: self._write(key, [data]))

    async def size_of(self, key: str) -> int | None:
        status = await in_thread(lambda: status_of(self.root / key, follow_symlinks=True))
        return status.st_size if status else None

    async def list_dates(self, folder: str) -> dict[str, float]:
        def dates() -> dict[str, float]:
            keys = (f"{folder}/{name}" for name in names_in(self.root / folder))
            return {key: found.st_mtime for key in keys if (found := status_of(self.root / key))}

        return await in_thread(dates)

    async def delete(self, key: str) -> None:
        with storage_errors(self.root):
            await in_thread(lambda: (self.root / key).unlink(missing_ok=True))

    def _write(self, key: str, chunks: Iterable[bytes]) -> None:
        path = self.root / key
        with storage_errors(self.root):
            if not path.parent.is_dir():
                path.parent.mkdir(parents=True, exist_ok=True)
                fsync_path(path.parent.parent)
            with contextlib.closing(NewFile(path)) as new:
                with new.temporary.open("wb") as file:
                    for chunk in chunks:
                        check_cancelled()
                        file.write(chunk)
                new.flush()
                new.publish()
            fsync_path(path.parent)
