"""A snapshot in huggingface_hub's cache as an origin, for when the Hub may not or cannot be asked.

It chooses files as the Hub's own origin does, and never opens a socket. Its versions have no ETag,
since no server has stated them. That marks the entry as one that may lack files.

Digests come from the snapshot's listing, or else from its blobs' names. With neither there are
none, and the user is warned. A daemon works for others, so it uses a snapshot only under a prefix
in its `credentials`.
"""

import contextlib
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from fetchd.errors import FetchdError, NotCachedError, NotFoundError
from fetchd.model.version import Version
from fetchd.net.connections import Connections
from fetchd.net.requester import Requester
from fetchd.origins import companions
from fetchd.origins.base import Reply
from fetchd.origins.hub.api import Listing, Stated
from fetchd.origins.hub.cache import HeldFile, Snapshot
from fetchd.origins.hub.client import HubClient
from fetchd.origins.hub.origin import HubOrigin
from fetchd.origins.local import LocalOrigin
from fetchd.origins.source import Source
from fetchd.runtime.disk import is_text
from fetchd.runtime.threads import in_thread

_SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d+)-of-(?P<count>\d{1,9})(?P<suffix>\.[^/]+)")


class _NoClient(HubClient):
    async def request(self, url: str, shown: str, *_: Any, **__: Any) -> NoReturn:
        raise NotCachedError(f"Only the Hub can tell more of {shown}.", url=shown)


class SnapshotOrigin(HubOrigin):
    def __init__(
        self,
        source: Source,
        requester: Requester,
        connections: Connections,
        headers: Mapping[str, str],
        snapshot: Snapshot,
        *,
        needs_side_files: bool,
    ) -> None:
        """Without `needs_side_files`, those that were never downloaded are left out."""
        super().__init__(_NoClient(source, requester, connections, headers))
        self.commit = snapshot.commit
        self._snapshot = snapshot
        self._disk = LocalOrigin(source, requester)
        self._is_resolved = self._has_asked_revision = True
        self._needs_side_files = needs_side_files

    async def resolve(self) -> None:
        """With no listing, only names show that a download was cut off, or took a tokenizer alone.
        What it left must not pass for a model."""
        snapshot = self._snapshot
        if snapshot.lists_all or not self.may_be_model or self.hub.path in snapshot.files:
            return
        if lacking := await in_thread(lambda: _what_is_lacking(snapshot, self.folder)):
            raise NotCachedError(f"It lacks {lacking}.", url=self.source.display)

    async def local_copy(self, reference: str) -> tuple[Path, Version] | None:
        file = self._snapshot.files.get(reference)
        return (file.path, Version(file.size, digest=file.digest)) if file and file.path else None

    async def get(
        self,
        reference: str,
        span: tuple[int, int | None] | None,
        *,
        known: Version | None = None,
        tied_to: Version | None = None,
    ) -> Reply:
        if not (found := await self.local_copy(reference)):
            raise await self._lacking(reference)
        reply = await self._disk.get(str(found[0]), span)
        reply.version = found[1]
        return reply

    async def _list(self) -> Listing:
        if self._listing is None:
            files = self._snapshot.files
            self._listing = {
                path: Stated(file.size, file.digest)
                for path, file in files.items()
                if file.path or self._needs_side_files or not _is_side_file(path)
            }
        return self._listing

    async def _learn_headers(self, reference: str) -> None:
        if not await self.local_copy(reference):
            raise await self._lacking(reference)

    async def _lacking(self, reference: str) -> FetchdError:
        message, url = f"It lacks {reference}.", self.shown(reference)
        if reference in await self._list():
            return NotCachedError(message, url=url)
        return NotFoundError(message, url=url, status=404)


def _is_side_file(path: str) -> bool:
    return bool(companions.side_candidates([path.rpartition("/")[2]]))


def _what_is_lacking(snapshot: Snapshot, folder: str) -> str | None:
    files = {
        path.removeprefix(folder): file
        for path, file in snapshot.files.items()
        if path.startswith(folder)
    }
    if not _has_weights(files):
        return "the weights"
    numbers = defaultdict(set)
    for shard in filter(None, map(_SHARD.fullmatch, files)):
        numbers[shard["stem"], int(shard["count"]), shard["suffix"]].add(shard["number"])
    indexes = [path for path in files if ".index." in path]
    for (stem, count, suffix), present in numbers.items():
        has_index = any(path.startswith(posixpath.splitext(stem)[0]) for path in indexes)
        if len(present) < count:
            return f"{count - len(present)} of the {count} shards of {stem}"
        if count > 1 and suffix.endswith(".safetensors") and not has_index:
            return f"the index of the shards of {stem}"
    for part in _parts_named_in(files.get(companions.PIPELINE_INDEX)):
        inside = [path for path in files if path.startswith(f"{part}/")]
        if not inside or inside == [f"{part}/config.json"]:
            return f"the files of {part}/"
    return None


def _has_weights(paths: Collection[str]) -> bool:
    others = {*paths} - {*companions.side_candidates(paths)}
    return any(path.endswith(".safetensors") for path in paths) or not all(
        is_text(path) or path.startswith(".") for path in others
    )


def _parts_named_in(index: HeldFile | None) -> list[str]:
    with contextlib.suppress(OSError, ValueError):  # Its digest will tell of any damage.
        if index and index.path:
            return list(companions.parts_in(msgspec.json.decode(index.path.read_bytes())))
    return []
