"""oci:// as a target. A version is a ModelPack artifact, and a tag moves in one request.

Patches are the layers of a second manifest, whose `subject` is the model, so other clients download
only the files. If a copy or a clean-up drops that manifest, followers fetch the full files.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from urllib.parse import urljoin

from fetchd.config import Settings
from fetchd.errors import FetchdError, FormatError, NetworkError, NotFoundError, UsageError
from fetchd.events import Reporter
from fetchd.model.manifest import Blob
from fetchd.model.publication import Publication, StoredBlob
from fetchd.net import urls
from fetchd.net.connections import Body, Connections
from fetchd.net.requester import Policy, Requester
from fetchd.net.response import Response
from fetchd.net.retry import Retrier, TransientError
from fetchd.origins.oci.artifact import MANIFEST_TYPE, Packed, blob_of, pack_model, pack_patches
from fetchd.origins.oci.client import Access, RegistryClient
from fetchd.origins.oci.origin import OciOrigin
from fetchd.origins.source import Source
from fetchd.publishing.target import Content, IncompleteError, Target
from fetchd.runtime.threads import in_thread, off_loop, run_all

_AT_ONCE = 16
_CHUNK_BYTES = 4 << 20
_STORING_SECONDS = 900.0  # After the last byte, a registry may copy the whole blob.
_UPLOAD_SECONDS = 7 * 24 * 3600.0  # Only a stall ends an upload.


class OciTarget(Target):
    """The destination's own tag, or `latest`, names the latest version."""

    needs_every_file = True

    def __init__(self, source: Source, settings: Settings) -> None:
        self.url = source.url
        self._idle_seconds = settings.idle_timeout
        self._connections = Connections(settings)
        requester = Requester(Reporter(self.url, lambda _: None), Policy(settings.retries))
        self._client = RegistryClient(
            source, requester, self._connections, {}, Access(), "pull,push"
        )
        self._name = self._client.name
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
            publication = await OciOrigin(self._client).read_version("")
            return None if publication.archives else publication
        return None

    async def commit(self, publication: Publication, tag: str | None) -> str:
        manifest = publication.manifest
        if manifest.unsent or not all(await run_all(map(self.has, manifest.blobs), _AT_ONCE)):
            message = f"{self.url} lacks a part of the new version. Push it again."
            raise IncompleteError(message, url=self.url)
        model = await off_loop(pack_model, manifest, self._name.repository.rpartition("/")[2])
        if manifest.patches:
            patches = pack_patches(manifest.patches.values(), model)
            await self._put_manifest(patches, [f"sha256:{blob_of(patches.text).sha256}"])
        await self._put_manifest(model, [*filter(None, [tag]), self._name.tag])
        return blob_of(model.text).sha256

    async def close(self) -> None:
        await self._connections.close()

    async def _put_manifest(self, packed: Packed, names: list[str]) -> None:
        if not await self.has(config := blob_of(packed.config)):
            await self._retrier().run(lambda: self._upload(config, packed.config))

        async def put(name: str) -> None:
            url, headers = f"{self._client.api}manifests/{name}", {"Content-Type": MANIFEST_TYPE}
            await self._retrier().run(lambda: self._ask("PUT", url, headers, packed.text))

        for name in dict.fromkeys(names):
            await put(name)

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
        await self._ask("PUT", url, headers, body if blob.size else b"", seconds)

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
