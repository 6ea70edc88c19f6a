"""What `push` wrote, as an origin over whichever origin serves its static files.

The manifest's SHA-256 is the commit. A reference is a file's path under the source, though the
file itself lies in blobs/. No validator is trusted, since every file has a digest.
"""

import contextlib
import dataclasses
from abc import abstractmethod

from msgspec.structs import replace

from fetchd.errors import FetchdError, IntegrityError, NotFoundError, means_absent
from fetchd.model.manifest import Manifest
from fetchd.model.publication import (
    LATEST,
    MAX_MANIFEST_BYTES,
    Publication,
    StoredBlob,
    is_publication,
    root_of,
    version_key,
)
from fetchd.model.version import Digest, Version
from fetchd.net.retry import OriginChangedError, Retrier
from fetchd.origins.base import Listed, Origin, Reply, Unchanged

_READS_OF_A_REPLACED_FILE = 5


@dataclasses.dataclass(frozen=True)
class FoundManifest:
    reference: str
    publication: Publication
    is_personal: bool
    root: str  # What its blobs and its earlier versions lie under.
    inside: str = ""  # The path of the one file or subfolder that the source names, if it does.


class ManifestHost(Origin):
    """An origin that serves blobs, and has manifests of a kind of its own."""

    pinned: str | None = None  # The SHA-256 of the only manifest that will do. It needs no tag.

    @abstractmethod
    async def find_manifest(self, reference: str) -> FoundManifest | None:
        """An earlier version's if the reference is one, and otherwise the source's."""


async def manifest_reference(origin: Origin) -> str:
    """Where a source's manifest is, if it was published."""
    named = await origin.main_file()
    return named if named and named.endswith(".json") else origin.folder + LATEST


async def maybe_manifest(origin: Origin, reference: str) -> FoundManifest | None:
    """One request, and never a conditional one: two versions can share a second and a size."""
    if isinstance(origin, ManifestHost):
        return await origin.find_manifest(reference)

    async def read() -> FoundManifest | None:
        with contextlib.closing(await origin.get(reference, None)) as reply:
            text = bytearray()
            while len(text) <= MAX_MANIFEST_BYTES and (chunk := await reply.read()):
                text += chunk
        if not is_publication(bytes(text[:256])):
            return None
        publication = Publication.parse(bytes(text), origin.shown(reference))
        return FoundManifest(reference, publication, reply.version.is_personal, root_of(reference))

    try:
        for _ in range(_READS_OF_A_REPLACED_FILE):
            with contextlib.suppress(OriginChangedError):
                return await Retrier(origin.requester).run(read)
        raise OriginChangedError(origin.shown(reference))
    except FetchdError as error:
        if not means_absent(error):
            raise
    return None


async def maybe_untagged(origin: Origin, reference: str, commit: str) -> FoundManifest | None:
    """A locked version in the place of its tag, which may be gone."""
    found = await maybe_manifest(origin, root_of(reference) + version_key(commit))
    return dataclasses.replace(found, reference=reference) if found else None


class PublishedOrigin(Origin):
    states_digests = has_exact_validators = replaces_atomically = True

    def __init__(self, host: Origin, found: FoundManifest) -> None:
        super().__init__(host.source, host.requester)
        self.host = host
        host.asks_for_checksums = False  # The manifest has a digest of every file.
        self.caller = host.caller
        self._found = found
        self.requires_digests = host.requires_digests
        self.root, self.inside = found.root, found.inside
        self.is_latest = found.reference == self.root + LATEST
        self._top = self.root if self.is_latest else f"{found.reference}/"
        self._take(found.publication)

    def _take(self, publication: Publication) -> None:
        self.publication, self.commit = publication, publication.sha256
        manifest = publication.manifest
        if not self.inside:
            self.stated_main_file, self.stated_files = manifest.main_file, manifest.files.keys()
        self.paths = {self.join(self._top, path, literal=True): path for path in manifest.files}
        self._blobs = {ref: StoredBlob.of(manifest.files[p], p) for ref, p in self.paths.items()}

    async def go_to(self, commit: str) -> None:
        """For a lock file, which may name a version that the source has since left."""
        if commit != self.commit:
            publication = self.publication.if_named(commit) or await self.maybe_version(commit)
            if not publication:
                url = self.source.display
                raise IntegrityError(
                    f"{url} no longer has the locked version. If you trust the change, "
                    "run `fetchd lock --update`.",
                    url=url,
                )
            self._take(publication)

    async def maybe_version(self, sha256: str) -> Publication | None:
        found = await maybe_manifest(self.host, self.root + version_key(sha256))
        return found.publication.if_named(sha256) if found else None

    def pinned_by(self, sha256: str) -> Manifest:
        """What a digest of the manifest holds a pull to."""
        url, manifest = self.shown(self._found.reference), self.publication.manifest
        if not (publication := self.publication.if_named(sha256)):
            message = f"{url} has the SHA-256 {self.commit}, and {sha256} is expected."
            raise IntegrityError(f"{message} It is another version.", url=url)
        self._take(publication)
        return Manifest(self.source.display, manifest.files, manifest.main_file, self.commit)

    def reference_of(self, blob: StoredBlob) -> str:
        """Of a patch, or of an earlier version's file."""
        self._blobs[self.root + blob.key] = blob
        return self.root + blob.key

    def stated_version(self, reference: str) -> Version:
        if (blob := self._blobs.get(reference)) is None:
            url = self.shown(reference)
            raise NotFoundError(f"{url} is no file of that version.", url=url, status=404)
        digest, is_personal = Digest("sha256", blob.sha256), self._found.is_personal
        return Version(blob.size, f'"{blob.sha256}"', digest=digest, is_personal=is_personal)

    @property
    def folder(self) -> str:
        return f"{self._top}{self.inside}/" if self.inside else self._top

    async def main_file(self) -> str | None:
        return self._top + self.inside if self.inside else None

    async def may_be_folder(self) -> bool:
        return True

    async def list_files(self, folder: str) -> Listed:
        start = len(folder) - len(self._top)
        inside = (ref for ref in self.paths if ref.startswith(folder))
        return {self.paths[ref][start:]: self._blobs[ref].size for ref in inside}

    def stated_size(self, reference: str) -> int | None:
        return self._blobs[reference].size if reference in self._blobs else None

    async def report_credentials(self) -> None:
        await self.host.report_credentials()

    def forget_redirects(self) -> None:
        self.host.forget_redirects()

    def join(self, reference: str, path: str, *, literal: bool = False) -> str:
        return self.host.join(reference, path, literal=literal)

    def shown(self, reference: str) -> str:
        return self.host.shown(reference)

    def name(self, reference: str) -> str:
        return self.host.name(reference)

    async def get(
        self,
        reference: str,
        span: tuple[int, int | None] | None,
        *,
        known: Version | None = None,
        tied_to: Version | None = None,
    ) -> Reply:
        version = self.stated_version(reference)
        if known and known.digest == version.digest:
            return Unchanged(version)
        reply = await self.open_blob(reference, span)
        size = reply.version.size
        reply.version = version if size is None else replace(version, size=size)
        return reply

    async def open_blob(self, reference: str, span: tuple[int, int | None] | None) -> Reply:
        try:
            return await self.host.get(self.root + self._blobs[reference].key, span)
        except FetchdError as error:
            if means_absent(error) and reference in self.paths:
                await self.require_current()
            raise

    async def require_current(self) -> None:
        """`--keep` may have removed a version while it was read. Then the pull starts over."""
        now = await maybe_manifest(self.host, self._found.reference)
        if now and now.publication.sha256 != self._found.publication.sha256:
            raise OriginChangedError(self.source.display)
