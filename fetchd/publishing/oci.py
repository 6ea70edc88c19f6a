"""oci:// as a target. A version is a ModelPack artifact, and a tag moves in one request.

Patches are the layers of a second manifest, whose `subject` is the model, so other clients download
only the files. If a copy or a clean-up drops that manifest, followers fetch the full files.
"""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import AsyncIterator, Callable, Mapping
from urllib.parse import urljoin

from msgspec.structs import replace

from fetchd.config import Settings
from fetchd.errors import (
    AuthError,
    FetchdError,
    FormatError,
    NetworkError,
    NotFoundError,
    UsageError,
)
from fetchd.events import OnEvent, Reporter
from fetchd.model.manifest import Blob
from fetchd.model.publication import Publication, PublishedManifest, StoredBlob
from fetchd.net import urls
from fetchd.net.connections import Body, Connections
from fetchd.net.requester import Policy, Requester
from fetchd.net.response import Response
from fetchd.net.retry import Retrier, TransientError
from fetchd.origins.oci.artifact import (
    MANIFEST_TYPE,
    Packed,
    as_carried,
    blob_of,
    is_packed_here,
    listed_in,
    pack_model,
    pack_patches,
    pack_step,
    read_manifest,
)
from fetchd.origins.oci.client import Access, RegistryClient
from fetchd.origins.oci.origin import OciOrigin
from fetchd.origins.source import Source
from fetchd.publishing.target import Content, IncompleteError, Target
from fetchd.runtime.threads import in_thread, off_loop, run_all

_AT_ONCE = 16
_CHUNK_BYTES = 4 << 20
_FRESH_TAGS_SECONDS = 1.0  # No request deletes a manifest only if it has no tag.
_STORING_SECONDS = 900.0  # After the last byte, a registry may copy the whole blob.
_UPLOAD_SECONDS = 7 * 24 * 3600.0  # Only a stall ends an upload.


class OciTarget(Target):
    """The destination's own tag, or `latest`, names the latest version."""

    def __init__(self, source: Source, settings: Settings, emit: OnEvent) -> None:
        self.url = source.url
        self._idle_seconds = settings.idle_timeout
        self._connections = Connections(settings)
        requester = Requester(Reporter(self.url, emit), Policy(settings.retries))
        access = Access({"pull", "push"})
        self._client = RegistryClient(source, requester, self._connections, {}, access)
        self._origin, self._name = OciOrigin(self._client), self._client.name
        self._displaced = ""  # The SHA-256 of the version that lost its tag to this push.
        if self._name.digest or self._name.path:
            raise UsageError("A destination in a registry is oci://REGISTRY/NAME[:TAG].")

    def url_of(self, tag: str) -> str:
        return f"{self._name.root}:{tag}"

    async def has(self, blob: Blob) -> bool:
        url = f"{self._client.api}blobs/sha256:{blob.sha256}"
        with contextlib.suppress(NotFoundError):
            return bool(await self._retrier().run(lambda: self._ask("HEAD", url)))
        return False

    async def put(self, blob: StoredBlob, content: Content) -> None:
        async def upload() -> None:
            loop = asyncio.get_running_loop()
            try:
                async with asyncio.timeout(None) as stall:

                    def allow(seconds: float) -> None:
                        with contextlib.suppress(RuntimeError):  # The request has ended.
                            stall.reschedule(loop.time() + seconds)

                    body = _FileBody(content, self._idle_seconds, allow)
                    await self._upload(blob, body, _UPLOAD_SECONDS)
            except TimeoutError:
                stalled = NetworkError(f"An upload to {self.url} stalled.", url=self.url)
                raise TransientError(stalled) from None
            except (TransientError, FetchdError) as error:
                raise body.failure or error from None

        await self._retrier().run(upload)

    async def latest(self) -> Publication | None:
        with contextlib.suppress(NotFoundError, FormatError):
            publication = await self._origin.read_version("")
            return None if publication.archives else publication
        return None

    async def commit(self, publication: Publication, tag: str | None) -> str:
        """A registry removes a manifest with all its tags. So no tag is left to one that a removal
        may have judged old: a version that was overtaken becomes a new one, after the latest."""
        manifest = publication.manifest
        if not all(await run_all(map(self.has, manifest.blobs), _AT_ONCE)):
            raise self._incomplete()
        tags = [tag] if tag and tag != self._name.tag else []
        with contextlib.suppress(NotFoundError):
            self._displaced = blob_of(await self._origin.read_text(tags[0])).sha256 if tags else ""
        latest = await self.latest()
        if latest and latest.manifest == manifest and await self._is_own(latest):
            await self._put_texts(latest.text, tags)
            if not (now := await self.latest()) or now.sha256 == latest.sha256:
                return latest.sha256
            latest = now
        packed = await self._pack(manifest, latest)
        try:
            await self._put_manifest(packed, [*tags, self._name.tag])
        except FetchdError as error:
            # It has lost an earlier version's layer, or takes only the types that it knows.
            if not (manifest.unsent and error.status in (400, 404, 405, 415)):
                raise
            self._client.requester.report.notice(f"The full weights are sent instead. {error}")
            raise self._incomplete() from None
        if manifest.patches and not manifest.unsent:
            patches = pack_patches(manifest.patches.values(), blob_of(packed.text))
            try:
                await self._put_manifest(patches, [_digest_of(patches.text)])
            except FetchdError as error:  # Some registries take only the types that they know.
                self._client.requester.report.notice(f"Its patches may not last. {error}")
        return blob_of(packed.text).sha256

    async def prune(self, keep: int) -> int:
        """Only manifests go. A registry collects the layers that none of them names."""
        removed, tagged, stale_at = 0, set[str](), -math.inf
        # The oldest first, since only its successor leads to a version.
        for version in reversed(await self._old_versions(keep)):
            # Only now: a publisher writes a version's tags before another version can follow it.
            if time.monotonic() >= stale_at:
                tagged, stale_at = await self._tagged(), time.monotonic() + _FRESH_TAGS_SECONDS
            if version.sha256 in tagged or not await self._is_own(version):
                continue
            if version.manifest.patches and not version.manifest.unsent:
                patches = pack_patches(version.manifest.patches.values(), blob_of(version.text))
                await self._delete(patches.text)
            await self._delete(version.text)
            removed += 1
        return removed

    async def close(self) -> None:
        await self._connections.close()

    async def _pack(self, manifest: PublishedManifest, latest: Publication | None) -> Packed:
        if not manifest.unsent:
            following = replace(manifest, previous=latest.sha256) if latest else manifest
            return await off_loop(pack_model, following, self._model_name)
        is_next = latest and latest.sha256 == manifest.previous and await self._is_own(latest)
        if not (latest and is_next and (step := await off_loop(pack_step, manifest, latest))):
            raise self._incomplete()
        await self._put_small(as_carried(latest.text))
        return step

    @property
    def _model_name(self) -> str:
        return self._name.repository.rpartition("/")[2]

    async def _is_own(self, version: Publication) -> bool:
        return await off_loop(is_packed_here, version, self._model_name)

    def _incomplete(self) -> IncompleteError:
        message = f"{self.url} lacks a part of the new version. Push it again."
        return IncompleteError(message, url=self.url)

    async def _tagged(self) -> set[str]:
        """The SHA-256 of each manifest that a tag leads to, directly or through indexes."""
        found = set[str]()

        async def follow(name: str) -> None:
            with contextlib.suppress(NotFoundError):
                text = await self._origin.read_text(name)
                found.add(blob_of(text).sha256)
                for sha256 in await off_loop(listed_in, text):
                    if sha256 not in found:
                        await follow(f"sha256:{sha256}")

        await run_all(map(follow, await self._client.list_tags()), _AT_ONCE)
        return found

    async def _old_versions(self, keep: int) -> list[Publication]:
        """The newest first. A registry lists none, so each is found through its successor."""
        seen = {""}

        async def line(sha256: str) -> list[Publication]:
            found = []
            while sha256 not in seen:
                seen.add(sha256)
                if version := await self._maybe_version(sha256):
                    found.append(version)
                    sha256 = version.manifest.previous or ""
            return found

        latest = await self.latest()
        old = (await line(latest.sha256 if latest else ""))[keep:]
        if self._displaced not in seen:  # Earlier removals cut it off, or it is another tag's past.
            await run_all(map(line, await self._tagged()), _AT_ONCE)
        return old + await line(self._displaced)

    async def _maybe_version(self, sha256: str) -> Publication | None:
        with contextlib.suppress(NotFoundError, FormatError):
            text = await self._origin.read_text(f"sha256:{sha256}")
            found = await off_loop(read_manifest, text, sha256, self.url)
            return None if isinstance(found, str) or found.archives else found
        return None

    async def _delete(self, text: bytes) -> None:
        url = f"{self._client.api}manifests/{_digest_of(text)}"
        try:
            with contextlib.suppress(NotFoundError):
                await self._retrier().run(lambda: self._ask("DELETE", url))
        except FetchdError as error:
            if error.status not in (400, 401, 403, 405):
                raise
            raise AuthError(
                f"The new version is at {self.url}, but the registry refuses to delete old ones "
                f"(HTTP {error.status}). Allow deletes for your login, or leave keep out.",
                url=self.url,
                status=error.status,
            ) from None

    async def _put_manifest(self, packed: Packed, names: list[str]) -> None:
        await self._put_small(packed.config)
        await self._put_texts(packed.text, names)

    async def _put_texts(self, text: bytes, names: list[str]) -> None:
        for name in names:
            url, headers = f"{self._client.api}manifests/{name}", {"Content-Type": MANIFEST_TYPE}
            await self._retrier().run(functools.partial(self._ask, "PUT", url, headers, text))

    async def _put_small(self, data: bytes) -> None:
        if not await self.has(blob := blob_of(data)):
            await self._retrier().run(lambda: self._upload(blob, data))

    async def _upload(self, blob: Blob, body: Body, seconds: float | None = None) -> None:
        """In one request, since registries disagree about the sizes of pieces."""
        begun = await self._ask("POST", f"{self._client.api}blobs/uploads/", body=b"")
        url = ""
        with contextlib.suppress(KeyError, ValueError):
            url = urls.normalise(urljoin(begun.url, begun.headers["Location"]))
        if not url.startswith(("https:", begun.url.partition("/")[0])):
            message = f"{self.url} names no HTTPS address for an upload."
            raise NetworkError(f"{message} Its proxy may lack X-Forwarded-Proto.", url=self.url)
        url += f"{'&' if '?' in url else '?'}digest=sha256:{blob.sha256}"
        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(blob.size)}
        try:
            await self._ask("PUT", url, headers, body if blob.size else b"", seconds)
        except NotFoundError:  # It has lapsed, or the registry was restarted.
            lost = NetworkError(f"{self.url} has forgotten an upload.", url=self.url)
            raise TransientError(lost) from None
        except NetworkError as error:
            if blob.size or error.status != 400:
                raise
            advice = "Some registries take no empty file. Leave those out with --without."
            raise NetworkError(f"{error} {advice}", url=self.url, status=400) from None

    async def _ask(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str] | None = None,
        body: Body | None = None,
        seconds: float | None = None,
    ) -> Response:
        reply = await self._client.authorized(
            url, self.url, headers, method, body=body, timeout_seconds=seconds
        )
        with contextlib.closing(reply):
            if reply.status >= 300:
                reply.patience_seconds = self._idle_seconds
                raise await self._client.refusal(reply)
        return reply

    def _retrier(self) -> Retrier:
        return Retrier(self._client.requester)


def _digest_of(text: bytes) -> str:
    return f"sha256:{blob_of(text).sha256}"


class _FileBody:
    """A file's bytes, from the start each time that they are sent."""

    def __init__(
        self, content: Content, idle_seconds: float, allow: Callable[[float], None]
    ) -> None:
        self.failure: FetchdError | None = None  # aiohttp would turn it into one of its own.
        self._content, self._idle_seconds, self._allow = content, idle_seconds, allow
        allow(_STORING_SECONDS)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = self._content.chunks(_CHUNK_BYTES)
        try:
            while chunk := await in_thread(lambda: next(chunks, b"")):
                for start in range(0, len(chunk), _CHUNK_BYTES // 16):
                    self._allow(self._idle_seconds)
                    yield chunk[start : start + _CHUNK_BYTES // 16]
        except FetchdError as error:
            self.failure = error
            raise
        self._allow(_STORING_SECONDS)
