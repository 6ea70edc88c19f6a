"""A target of static files, over anything that can read, write, list and delete them.

There is no lock. A commit and a removal each leave a claim in claims/ and only then look for the
other's, so at least one sees the other: the removal spares what is needed, or the commit waits.

A blob's name does not show who wrote it. So each upload first leaves an empty receipt in receipts/,
and only a blob that has one is ever removed.

A commit claims the blobs that it needs, checks that they are there, and then writes its manifest to
versions/, to its tag and last to manifest.json. A claim lapses after CLAIM_SECONDS, or when its
process is provably dead.

This needs listings that show a write at once, as those of a disk, S3 and Google's store do. Of two
publishers, the last to finish has the latest version, and `keep` may spare up to twice as many.
"""

import asyncio
import contextlib
import hashlib
import json
import math
import os
import re
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterable
from pathlib import Path

import msgspec

from fetchd.cache.staging import is_abandoned, machine_id
from fetchd.errors import FetchdError, FormatError, NetworkError, UsageError
from fetchd.model.publication import (
    LATEST,
    MAX_LINEAGE_BYTES,
    Publication,
    StoredBlob,
    is_publication,
    tag_key,
    version_key,
)
from fetchd.publishing.target import Content, IncompleteError, Target
from fetchd.runtime.threads import in_thread, run_all

# A claim's owner acts on it for half as long as others honour it, which covers a late request.
CLAIM_SECONDS = 120.0
UNFINISHED_SECONDS = 24 * 3600.0  # Until then, blobs that no version names may await their commit.
_POLL_SECONDS = 0.05
_AT_ONCE = 16
_OWNER = r"(?P<owner>[0-9a-f]{8}\.[0-9]{1,9}\.[0-9a-f]{16})"
_VERSION_KEY = re.compile(r"versions/(?P<sha256>[0-9a-f]{64})\.json")
_TAG_KEY = re.compile(r"tags/(?!\._).*\.json")  # macOS keeps a file's attributes in ._NAME.
_CLAIM_KEY = re.compile(rf"claims/claim\.{_OWNER}")
_RECEIPT_KEY = re.compile(rf"receipts/(?P<blob>[0-9a-f]{{64}}(\.[a-z]+)?)\.{_OWNER}")


class _Claim(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    needs: frozenset[str]
    removes: frozenset[str]


class _Receipt(msgspec.Struct, frozen=True):
    key: str
    blob_key: str
    owner: str
    date: float


class StaticTarget(Target):
    can_prune = True  # If not, it needs no receipts.

    @abstractmethod
    async def upload(self, blob: StoredBlob, content: Content) -> None:
        """It appears whole or not at all."""

    @abstractmethod
    async def read(self, key: str) -> bytes | None:
        """A small file, or None if it is absent."""

    @abstractmethod
    async def write(self, key: str, data: bytes) -> None:
        """In one step."""

    @abstractmethod
    async def size_of(self, key: str) -> int | None: ...

    @abstractmethod
    async def list_dates(self, folder: str) -> dict[str, float]:
        """When each file directly in a folder was written, by its key and on the store's clock."""

    @abstractmethod
    async def delete(self, key: str) -> None:
        """It may be gone already."""

    def url_of(self, tag: str) -> str:
        return self.url + tag_key(tag)

    async def has(self, blob: StoredBlob) -> bool:
        return await self.size_of(blob.key) == blob.size

    async def put(self, blob: StoredBlob, content: Content) -> None:
        if self.can_prune:
            name = blob.key.removeprefix("blobs/")
            await self.write(f"receipts/{name}.{await _new_owner()}", b"")
        await self.upload(blob, content)

    async def latest(self) -> Publication | None:
        text = await self._own(LATEST)
        return None if text is None else Publication.parse(text, self.url + LATEST)

    async def commit(self, publication: Publication, tag: str | None) -> str:
        pointers = [*([tag_key(tag)] if tag else []), LATEST]
        lineage = await self._lineage(publication)
        needs = _keys_of(lineage)
        async with self._claiming(_Claim(needs, frozenset())) as claim:
            while any(other.removes & needs for other in await self._claims(claim)):
                await asyncio.sleep(_POLL_SECONDS)
            await run_all(map(self._own, pointers))
            sizes = {blob.key: blob.size for each in lineage for blob in each.manifest.blobs}
            sizes |= {version_key(each.sha256): len(each.text) for each in lineage[1:]}
            found = await run_all(map(self.size_of, sizes), _AT_ONCE)
            if found != list(sizes.values()) or len(lineage) <= publication.manifest.depth:
                message = f"{self.url} lacks a part of the new version. Push it again."
                raise IncompleteError(message, url=self.url)
            for key in (version_key(publication.sha256), *pointers):
                await claim.renew()
                await self.write(key, publication.text)
        return publication.sha256

    async def prune(self, keep: int) -> int:
        receipts, versions = await self._receipts(), await self._versions({})
        written = await self._finished_blobs(receipts, _keys_of(versions.values()))
        written |= set(map(version_key, versions))
        if not (doomed := written - await self._kept(versions, keep)):
            return 0
        async with self._claiming(_Claim(frozenset(), doomed)) as claim:
            # Claims before pointers, since a commit withdraws its claim after it has moved them.
            doomed = doomed.difference(*(other.needs for other in await self._claims(claim)))
            doomed -= await self._kept(versions, keep)

            async def remove(key: str) -> None:
                await claim.renew()
                await self.delete(key)

            # In this order, what a kill leaves tells the next removal what is left to do.
            manifests = {key for key in doomed if key.startswith("versions/")}
            spent = {each.key for each in receipts if each.blob_key in doomed}
            for keys in (doomed - manifests, spent, manifests):
                await run_all(map(remove, keys), _AT_ONCE)
        return len(manifests)

    async def _receipts(self) -> list[_Receipt]:
        return [
            _Receipt(key, f"blobs/{match['blob']}", match["owner"], date)
            for key, date in (await self.list_dates("receipts")).items()
            if (match := _RECEIPT_KEY.fullmatch(key))
        ]

    async def _finished_blobs(
        self, receipts: list[_Receipt], committed: frozenset[str]
    ) -> frozenset[str]:
        """The keys of those that fetchd wrote, less what a push may be about to commit."""
        loose = [each for each in receipts if each.blob_key not in committed]
        now = max((await self.list_dates("versions")).values(), default=0) if loose else 0
        young = [each for each in loose if now - each.date < UNFINISHED_SECONDS]
        awaited = {each.blob_key for each in young if not await _is_dead(each.owner)}
        return frozenset(each.blob_key for each in receipts) - awaited

    async def _own(self, key: str) -> bytes | None:
        text = await self.read(key)
        if text is not None and not is_publication(text):
            message = f"{self.url}{key} exists, and fetchd did not write it. Push elsewhere."
            raise UsageError(message, url=self.url)
        return text

    async def _maybe_version(self, sha256: str) -> Publication | None:
        """A file counts only if its name is its own digest."""
        text = await self.read(key := version_key(sha256)) or b""
        try:
            return Publication.parse(text, self.url + key).if_named(sha256)
        except FormatError:
            if is_publication(text) and hashlib.sha256(text).hexdigest() == sha256:
                raise  # It is whole, and a later release's.
        return None

    async def _maybe_tagged(self, key: str) -> Publication | None:
        """Another program's JSON needs nothing, but what a damaged tag needs cannot be told."""
        if (text := await self.read(key)) is None or _is_foreign_json(text):
            return None
        try:
            return Publication.parse(text, self.url + key)
        except FormatError as error:
            message = f"The new version is at {self.url}, but no old one was removed. {error}"
            raise FormatError(f"{message} Restore or delete it.", url=error.url) from None

    async def _lineage(self, publication: Publication) -> list[Publication]:
        """A version and those that its unsent files are made from, as far as a reader gets."""
        lineage, room = [publication], MAX_LINEAGE_BYTES
        for _ in range(publication.manifest.depth):
            previous = lineage[-1].manifest.previous
            found = previous and await self._maybe_version(previous)
            if not found or (room := room - len(found.text)) < 0:
                break
            lineage.append(found)
        return lineage

    async def _versions(self, known: dict[str, Publication]) -> dict[str, Publication]:
        matches = map(_VERSION_KEY.fullmatch, await self.list_dates("versions"))
        new = {match["sha256"] for match in matches if match} - known.keys()
        found = await run_all(map(self._maybe_version, new), _AT_ONCE)
        return known | {each.sha256: each for each in found if each}

    async def _kept(self, versions: dict[str, Publication], keep: int) -> frozenset[str]:
        """What the last versions and the tagged ones need."""
        tags = filter(_TAG_KEY.fullmatch, await self.list_dates("tags"))
        latest, *tagged = await run_all(map(self._maybe_tagged, [LATEST, *tags]), _AT_ONCE)
        versions = await self._versions(versions)

        def line(last: Publication | None, count: int) -> list[Publication]:
            found: list[Publication] = []
            while last and len(found) < count:
                found.append(last)
                last = versions.get(last.manifest.previous or "")
            return found

        # What others commit during a push is not on that push's line, so dates count too.
        listed = await self.list_dates("versions")
        dates = {name: listed[key] for name in versions if (key := version_key(name)) in listed}
        cutoff = sorted(dates.values())[-keep] if len(dates) > keep else -math.inf
        room = keep - sum(date > cutoff for date in dates.values())
        # Where dates tie, as whole seconds do, only its descendants show that a version is old.
        tied = (versions[name] for name, date in dates.items() if date == cutoff)
        newer = Counter(old.sha256 for each in tied for old in line(each, room + 1)[1:])
        recent = [versions[n] for n, date in dates.items() if date >= cutoff and newer[n] < room]
        last = [*line(latest, keep), *recent, *filter(None, tagged)]
        wanted = last if latest else versions.values()
        needed = {one.sha256: one for each in wanted for one in line(each, each.manifest.depth + 1)}
        return _keys_of(needed.values())

    @contextlib.asynccontextmanager
    async def _claiming(self, claim: _Claim) -> AsyncIterator["_HeldClaim"]:
        held = _HeldClaim(self, claim, await _new_owner())
        is_settled = True
        try:
            await held.write()
            yield held
        except (NetworkError, asyncio.CancelledError):
            is_settled = False  # A request may yet arrive, so the claim stays until it lapses.
            raise
        finally:
            if is_settled:
                with contextlib.suppress(FetchdError):  # It lapses.
                    await self.delete(held.key)

    async def _claims(self, own: "_HeldClaim") -> Collection[_Claim]:
        """Those of others that still hold. Ages count from our own, so no two clocks compare."""
        await own.renew()
        dates = await self.list_dates("claims")
        if (written_at := dates.pop(own.key, None)) is None:
            raise NetworkError(f"{self.url} does not list what was just written.", url=self.url)
        now, claims = written_at + own.age_seconds, []
        for key, date in dates.items():
            if (match := _CLAIM_KEY.fullmatch(key)) and (text := await self.read(key)):
                with contextlib.suppress(ValueError):  # Not fetchd's.
                    claim = msgspec.json.decode(text, type=_Claim)
                    if now - date < CLAIM_SECONDS and not await _is_dead(match["owner"]):
                        claims.append(claim)
                    else:
                        await self.delete(key)
        return claims


class _HeldClaim:
    def __init__(self, target: StaticTarget, claim: _Claim, owner: str) -> None:
        self.key = f"claims/claim.{owner}"
        self._target = target
        self._text = msgspec.json.encode(claim)
        self._written_at = time.time()

    @property
    def age_seconds(self) -> float:
        return time.time() - self._written_at

    async def write(self) -> None:
        self._written_at = time.time()
        await self._target.write(self.key, self._text)

    async def renew(self) -> None:
        """Before each step that relies on it. A process that was stopped may have lost it."""
        if self.age_seconds > CLAIM_SECONDS / 2:
            url = self._target.url
            raise NetworkError(f"A change to {url} stalled for too long. Push again.", url=url)
        if self.age_seconds > CLAIM_SECONDS / 8:
            await self.write()


def _is_foreign_json(text: bytes) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        document = json.loads(text)
        return not (isinstance(document, dict) and "fetchd_layout" in document)
    return False


async def _new_owner() -> str:
    """A name that no other file has, and that says which process wrote it."""
    return f"{await in_thread(machine_id)}.{os.getpid()}.{os.urandom(8).hex()}"


async def _is_dead(owner: str) -> bool:
    """Provably, which it can be only on its own machine."""
    return await in_thread(lambda: is_abandoned(Path(f"of.{owner}")))


def _keys_of(publications: Iterable[Publication]) -> frozenset[str]:
    return frozenset(
        key
        for each in publications
        for key in (version_key(each.sha256), *(blob.key for blob in each.manifest.blobs))
    )
