"""s3:// and gs:// as a target. An object exists only once its last part is in."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from fetchd import forks
from fetchd.config import Settings
from fetchd.errors import AuthError, FetchdError, NetworkError, NotFoundError
from fetchd.model.publication import MAX_MANIFEST_BYTES, StoredBlob
from fetchd.origins.bucket.credentials import Bucket
from fetchd.origins.source import Source
from fetchd.publishing.static import StaticTarget
from fetchd.publishing.stores import Store, exceptions, obstore, open_store
from fetchd.publishing.target import Content
from fetchd.runtime.threads import detached

T = TypeVar("T")

PART_BYTES = 8 << 20
_MAX_PARTS = 9_000  # S3 takes 10,000.
_PARTS_AT_ONCE = 6
_PART_SECONDS = 1800.0  # A slow link is shared by all the parts that are on their way.


class BucketTarget(StaticTarget):
    def __init__(self, source: Source, settings: Settings) -> None:
        """Blocks, since it reads the cloud's profile files."""
        self.url = f"{source.url.removesuffix('/')}/"
        self._bucket = Bucket(source, settings, may_sign=True)
        self._prefix = self.url.removeprefix(self._bucket.root)
        self._settings = settings
        self._stores: dict[float | None, Store] = {}

    async def upload(self, blob: StoredBlob, content: Content) -> None:
        part_bytes = max(PART_BYTES, math.ceil(blob.size / _MAX_PARTS))
        stopped, failures = threading.Event(), list[FetchdError]()

        def parts() -> Iterator[bytes]:
            try:
                for chunk in content.chunks(part_bytes):
                    if stopped.is_set():
                        raise InterruptedError
                    yield chunk
            except FetchdError as error:  # obstore would turn it into one of its own.
                failures.append(error)
                raise InterruptedError from None

        def send(store: Store) -> None:
            is_large = blob.size > part_bytes
            obstore.put(
                store,
                self._prefix + blob.key,
                parts() if is_large else b"".join(parts()),
                use_multipart=is_large,
                chunk_size=part_bytes,
                max_concurrency=_PARTS_AT_ONCE,
            )

        try:
            await self._call(send, self._part_seconds(blob))
        except NetworkError as error:
            raise (failures or [error])[0] from None
        finally:
            stopped.set()

    def _part_seconds(self, blob: StoredBlob) -> float:
        return _PART_SECONDS

    async def read(self, key: str) -> bytes | None:
        def read(store: Store) -> bytes:
            reply = obstore.get(store, self._prefix + key)
            return bytes(reply.bytes()) if reply.meta["size"] <= MAX_MANIFEST_BYTES else b""

        with contextlib.suppress(NotFoundError):
            return await self._call(read)
        return None

    async def write(self, key: str, data: bytes) -> None:
        # Or Google would serve a public manifest from its own cache for an hour.
        attributes = {"Cache-Control": "no-cache"}
        await self._call(
            lambda store: obstore.put(
                store, self._prefix + key, data, use_multipart=False, attributes=attributes
            )
        )

    async def size_of(self, key: str) -> int | None:
        with contextlib.suppress(NotFoundError):
            return await self._call(lambda store: obstore.head(store, self._prefix + key)["size"])
        return None

    async def list_dates(self, folder: str) -> dict[str, float]:
        prefix = f"{self._prefix}{folder}/"
        listed = await self._call(lambda store: obstore.list_with_delimiter(store, prefix))
        return {
            f"{folder}/{each['path'].rpartition('/')[2]}": each["last_modified"].timestamp()
            for each in listed["objects"]
        }

    async def delete(self, key: str) -> None:
        with contextlib.suppress(NotFoundError):
            await self._call(lambda store: obstore.delete(store, self._prefix + key))

    async def _call(self, operation: Callable[[Store], T], seconds: float | None = None) -> T:
        """obstore's errors are not passed on: their text may quote the request's credentials."""
        bucket, url = self._bucket, self.url
        if forks.has_inherited_obstore():
            raise NetworkError(forks.ADVICE, url=url)
        await bucket.keys()  # A login that fails leaves the bucket unsigned.
        was_signed = bucket.is_signed
        if seconds not in self._stores:
            limit, retries = seconds or self._settings.idle_timeout, self._settings.retries
            # Signing a part would hash it a second time. Every reader checks its blob's digest.
            more = {"unsigned_payload": True} if bucket.is_s3 and seconds else {}
            opening = functools.partial(open_store, bucket, limit, retries, **more)
            self._stores[seconds] = await detached(opening)
        store = self._stores[seconds]
        try:
            return await detached(lambda: operation(store))
        except FileNotFoundError:
            raise NotFoundError(f"{url} was not found. Create its bucket.", url=url) from None
        except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError):
            if bucket.may_ask_instance:
                await bucket.ask_instance()
            if bucket.is_signed == was_signed:
                advice = "A push needs to read, write, list and delete there."
                advice = advice if was_signed else bucket.advice
                raise AuthError(f"Access to {url} was refused. {advice}", url=url) from None
        except (exceptions.BaseError, OSError, NotImplementedError, ValueError):
            message = f"A request to {url} failed. Check the endpoint and the bucket's region."
            raise NetworkError(message, url=url) from None
        self._stores.clear()
        return await self._call(operation, seconds)
