"""One name's folder in the shared bucket, asked with little patience: a pull can do without it.

    PREFIX/v3/NAME/tags/FORM.json   the manifest of the latest copy in each form
    PREFIX/v3/NAME/blobs/SHA256     its files
    PREFIX/v3/NAME/lease            present while a machine is fetching, in whatever form

Earlier releases use v1/ and v2/, which this one never touches.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

from msgspec.structs import replace

from fetchd.config import Settings
from fetchd.errors import AuthError, FetchdError, NetworkError
from fetchd.events import Reporter
from fetchd.model.publication import Publication, StoredBlob, tag_key
from fetchd.net.requester import Policy, Requester
from fetchd.origins.bucket.origin import BucketOrigin
from fetchd.origins.published import FoundManifest, maybe_manifest
from fetchd.origins.registry import Origins
from fetchd.origins.source import parse_source
from fetchd.publishing.bucket import BucketTarget
from fetchd.publishing.stores import Store, exceptions, obstore
from fetchd.runtime.threads import run_all

T = TypeVar("T")

PATIENCE_SECONDS = 4.0
WRITE_SECONDS = 20.0  # While reads are answered: a store that is busy or starting is slow to write.
CONNECTIONS = 16  # A whole fleet shares this one host.
_RETRIES = 2
_SLOWEST_BYTES_PER_SECOND = 2_000_000  # Below this, sharing would hold a pull up for too long.


class SharedBucket(BucketTarget):
    """A target that keeps one version for each tag, and is never listed: a fleet may not have that
    right. So it makes no claims. A copy that loses a blob to a race is only fetched again."""

    can_prune = False
    policy = Policy(_RETRIES, longest_wait=WRITE_SECONDS)

    def __init__(self, settings: Settings, url: str, name: str) -> None:
        source = parse_source(f"{url}/v3/{name}/")
        super().__init__(source, replace(settings, idle_timeout=WRITE_SECONDS, retries=_RETRIES))
        self.for_reading = replace(
            settings,
            connections=min(settings.connections, CONNECTIONS),
            connect_timeout=PATIENCE_SECONDS / 2,
            idle_timeout=PATIENCE_SECONDS,
        )
        # The bucket is the operator's own choice, so no guard stands in front of it.
        self.origins = Origins(self.for_reading, None)
        self.lease_key = f"{self._prefix}lease"
        requester = Requester(Reporter(url, lambda _: None), self.policy)
        self._origin = BucketOrigin(source, requester, self.origins.connections, {})
        self._bucket = self._origin.bucket  # Reads learn its region, and writes need that.
        self._is_silent = False

    async def tagged(self, tag: str) -> FoundManifest | None:
        """Without obstore, so that a forked child may ask."""
        return await self.promptly(maybe_manifest(self._origin, self.url_of(tag)))

    async def latest(self) -> None:
        """A copy follows no other."""

    async def has(self, blob: StoredBlob) -> bool:
        """What is there may be the damaged blob that this copy is to replace, or soon expire."""
        return False

    async def commit(self, publication: Publication, tag: str | None) -> str:
        assert tag
        earlier = None
        with contextlib.suppress(FetchdError):
            earlier = await self.tagged(tag)
        await self.write(tag_key(tag), publication.text)
        replaced = earlier.publication.manifest.blobs if earlier else ()
        keys = {blob.key for blob in replaced} - {blob.key for blob in publication.manifest.blobs}
        with contextlib.suppress(FetchdError):  # The lifecycle rule will.
            await run_all(map(self.delete, keys), CONNECTIONS)
        return publication.sha256

    async def close(self) -> None:
        await self.origins.close()

    async def promptly(self, answer: Awaitable[T]) -> T:
        try:
            return await asyncio.wait_for(answer, PATIENCE_SECONDS)
        except TimeoutError:
            self._is_silent = True
            raise _silence() from None

    async def ask(self, operation: Callable[[Store], T]) -> T:
        return await self.promptly(super()._call(operation))

    async def change(self, operation: Callable[[Store], T]) -> T:
        return await self._call(operation)

    async def _call(self, operation: Callable[[Store], T], seconds: float | None = None) -> T:
        """A slow write is waited for only while reads are answered."""
        if self._is_silent:
            raise _silence()
        writing = asyncio.ensure_future(super()._call(operation, seconds))
        try:
            while not (await asyncio.wait([writing], timeout=PATIENCE_SECONDS / 2))[0]:
                await self.ask(self._sign_of_life)
            return writing.result()
        except AuthError:
            raise NetworkError("It refuses this machine's writes.") from None
        finally:
            if not writing.cancel() and not writing.cancelled():
                writing.exception()  # Another error may outrank it.

    def _sign_of_life(self, store: Store) -> None:
        with contextlib.suppress(FileNotFoundError, exceptions.PermissionDeniedError):
            obstore.head(store, self.lease_key)

    def _part_seconds(self, blob: StoredBlob) -> float:
        return min(3 * WRITE_SECONDS, WRITE_SECONDS + blob.size // _SLOWEST_BYTES_PER_SECOND)


def _silence() -> NetworkError:
    return NetworkError(f"It gave no answer in {PATIENCE_SECONDS:g} s.")
