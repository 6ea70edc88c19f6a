"""A registry's repository, as the host of published versions.

It serves manifests and blobs. PublishedOrigin makes files of them, and states each one's digest.
"""

import contextlib
import re
from collections.abc import Mapping

from fetchd.errors import FormatError, IntegrityError, NotFoundError
from fetchd.model.manifest import Blob, path_in
from fetchd.model.publication import Publication
from fetchd.net.response import Response
from fetchd.net.retry import Retrier
from fetchd.origins.http import HttpOrigin
from fetchd.origins.oci.artifact import (
    ACCEPTED_TYPES,
    MAX_MANIFEST_BYTES,
    blob_of,
    carried_in,
    read_manifest,
)
from fetchd.origins.oci.client import RegistryClient
from fetchd.origins.published import FoundManifest, ManifestHost
from fetchd.runtime.threads import off_loop

_ACCEPT = {"Accept": ", ".join(ACCEPTED_TYPES)}


class OciOrigin(HttpOrigin, ManifestHost):
    client: RegistryClient
    requires_digests = True
    _carried: Mapping[str, Blob] = {}  # Earlier manifests that a version has as layers.

    async def find_manifest(self, reference: str) -> FoundManifest | None:
        name = self.client.name
        root = f"{name.root}/"
        if earlier := re.fullmatch(rf"{re.escape(root)}versions/(\w{{64}})\.json", reference):
            with contextlib.suppress(NotFoundError):
                return FoundManifest(reference, await self.read_version(earlier[1]), False, root)
            return None
        try:
            publication = await self.read_version(name.digest)
        except NotFoundError:
            if name.digest or not self.pinned:
                raise
            publication = await self.read_version(self.pinned)
        return FoundManifest(name.artifact, publication, False, root, name.path.rstrip("/"))

    async def read_version(self, sha256: str) -> Publication:
        """Without a digest, the one that the source's tag names now."""
        url = self.client.name.artifact
        if layer := self._carried.get(sha256):
            text = (await self.read_text(f"sha256:{layer.sha256}", "blobs"))[:-1]  # See as_carried.
        else:
            text = await (self.read_text(f"sha256:{sha256}") if sha256 else self._read_tagged())
        sha256 = blob_of(text).sha256
        found = await off_loop(read_manifest, text, sha256, url)
        if isinstance(found, str):
            text = await self.read_text(f"sha256:{found}")
            found = await off_loop(read_manifest, text, sha256, url)
        if isinstance(found, str):
            raise FormatError(f"{url} is an index of an index. Name @sha256:{found}.", url=url)
        if found.manifest.unsent and not layer:
            self._carried = {**self._carried, **await off_loop(carried_in, text)}
        return found

    async def read_text(self, name: str, place: str = "manifests") -> bytes:
        """A manifest, by a tag or a digest. It is held to that digest, or to the stated one."""
        client, shown = self.client, self.client.name.artifact

        async def read() -> bytes:
            reply = await client.authorized(f"{client.api}{place}/{name}", shown, _ACCEPT)
            with contextlib.closing(reply):
                if reply.status != 200:
                    raise await client.refusal(reply)
                text = await reply.read_up_to(MAX_MANIFEST_BYTES)
            expected, found = _sha256_in(name) or _stated_sha256(reply), blob_of(text).sha256
            if expected and expected != found and len(text) <= MAX_MANIFEST_BYTES:
                message = f"The manifest of {shown} has the SHA-256 {found}, not {expected}."
                raise IntegrityError(f"{message} The registry's copy is damaged.", url=shown)
            if name == client.name.tag:
                client.access.tagged = text if expected else b""
            return text

        return await Retrier(self.requester).run(read)

    async def _read_tagged(self) -> bytes:
        """Docker Hub counts each GET of a manifest against a small quota, but no HEAD."""
        client, name = self.client, self.client.name
        if known := client.access.tagged:
            url = f"{client.api}manifests/{name.tag}"
            reply = await Retrier(self.requester).run(
                lambda: client.authorized(url, name.artifact, _ACCEPT, "HEAD")
            )
            reply.close()
            if reply.status == 200 and _stated_sha256(reply) == blob_of(known).sha256:
                return known
        return await self.read_text(name.tag)

    async def main_file(self) -> None:
        return None

    async def locate(self, reference: str) -> str:
        return f"{self.client.api}blobs/sha256:{self.name(reference).partition('.')[0]}"

    async def request(
        self, url: str, shown: str, headers: Mapping[str, str] | None = None, method: str = "GET"
    ) -> Response:
        return await self.client.authorized(url, shown, headers, method)

    def join(self, reference: str, path: str, *, literal: bool = False) -> str:
        joined = reference[: reference.rfind("/") + 1] + path.removeprefix("./")
        if not (literal or path_in(f"{self.client.name.artifact}/", joined)):
            raise FormatError(f"{reference} names a file outside its artifact.", url=reference)
        return joined


def _stated_sha256(reply: Response) -> str:
    return _sha256_in(reply.headers.get("Docker-Content-Digest", ""))


def _sha256_in(digest: str) -> str:
    return digest.removeprefix("sha256:").lower() if digest.startswith("sha256:") else ""
