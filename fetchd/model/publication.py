"""One published version, and where its parts lie in a folder or a bucket.

manifest.json           the latest version
tags/TAG.json           a tagged one
versions/SHA256.json    each version, by the digest of its manifest
blobs/SHA256[.SUFFIX]   files and patches
receipts/, claims/      for publishers alone: see publishing/static.py
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import msgspec

from fetchd.errors import FormatError, UsageError
from fetchd.model.manifest import Blob, Manifest, clean_sha256

LATEST = "manifest.json"
MAX_MANIFEST_BYTES = 32 << 20
MAX_DEPTH = 1000
MAX_LINEAGE_BYTES = 128 << 20  # Of the earlier manifests that one pull holds in memory.
LAYOUT = 1

# A program that sorts the keys puts the depth first.
_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*("depth"\s*:\s*\d+\s*,\s*)?"fetchd_layout"\s*:')
_ONE_VERSION = re.compile(r"/(?:tags/[\w.-]+|versions/[0-9a-f]{64})\.json\Z")
_OWN_FOLDERS = ("blobs/", "claims/", "receipts/", "tags/", "versions/")
_TELLING_KEY = re.compile(r"(receipts|versions)/[0-9a-f]{64}\.")  # Other stores have blobs/ too.
_TAG = re.compile(r"\w[\w.-]{0,127}", re.ASCII)  # As in a registry.


class StoredBlob(Blob, frozen=True, gc=False):
    """A blob at a destination. The suffix lets other programs know a file of weights."""

    suffix: str = ""

    @classmethod
    def of(cls, blob: Blob, path: str = "") -> "StoredBlob":
        return cls(blob.sha256, blob.size, ".safetensors" * path.endswith(".safetensors"))

    @property
    def key(self) -> str:
        return f"blobs/{self.sha256}{self.suffix}"


class Patch(Blob, frozen=True, gc=False):
    """A blob that makes a file from one of the previous version."""

    base: str  # That one's SHA-256.


class PublishedManifest(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """It names no source and no destination, so a copy of the folder is as good as the folder."""

    fetchd_layout: int  # First, so that a file's first bytes tell what it is.
    files: dict[str, Blob]
    main_file: str = ""
    previous: str | None = None  # The SHA-256 of that version's manifest.
    patches: dict[str, Patch] = {}  # By the path of the file that each makes.
    unsent: tuple[str, ...] = ()  # The files that only patches lead to.
    depth: int = 0  # How many earlier versions it takes to make those.

    @property
    def blobs(self) -> set[StoredBlob]:
        """Those that a destination holds of this version."""
        sent = self.files.keys() - set(self.unsent)
        files = {StoredBlob.of(self.files[path], path) for path in sent}
        return files | set(map(StoredBlob.of, self.patches.values()))


@dataclass(frozen=True)
class Publication:
    """A manifest with its exact bytes, whose digest names the version and pins all of it."""

    manifest: PublishedManifest
    text: bytes
    sha256: str
    archives: tuple[Blob, ...] = ()  # A registry's tar layers, which hold further files.

    @classmethod
    def of(cls, manifest: PublishedManifest) -> Self:
        text = msgspec.json.encode(manifest) + b"\n"
        return cls(manifest, text, hashlib.sha256(text).hexdigest())

    @classmethod
    def parse(cls, text: bytes, url: str) -> Self:
        try:
            manifest = _checked(text)
        except (ValueError, RecursionError) as error:
            message = f"{url} is not a usable manifest: {str(error).rstrip('.')}."
            raise FormatError(message, url=url) from None
        return cls(manifest, text, hashlib.sha256(text).hexdigest())

    def if_named(self, sha256: str) -> Self | None:
        """It as that digest names it. Git or an editor may have saved it with other spacing."""
        found = self if self.sha256 == sha256 else self.of(self.manifest)
        return found if found.sha256 == sha256 else None


def is_publication(head: bytes) -> bool:
    return _START.match(head) is not None


def is_published_here(path: str) -> bool:
    """Blocks. Is a local source a manifest, or a folder with one?"""
    manifest = os.path.join(path, LATEST) if os.path.isdir(path) else path
    if os.path.isfile(manifest):  # Opening a pipe would hang.
        with contextlib.suppress(OSError), open(manifest, "rb") as file:
            return is_publication(file.read(256))
    return False


def awaits_manifest(paths: Collection[str]) -> bool:
    """Is a folder with these files a destination whose first push has not finished?"""
    is_all_own = all(path.startswith((*_OWN_FOLDERS, ".")) for path in paths)
    return is_all_own and any(map(_TELLING_KEY.match, paths))


def names_one_version(reference: str) -> bool:
    return _ONE_VERSION.search(reference) is not None


def root_of(reference: str) -> str:
    """The destination that a manifest lies in, with its last slash."""
    return _ONE_VERSION.sub("/", reference).rpartition("/")[0] + "/"


def version_key(sha256: str) -> str:
    return f"versions/{sha256}.json"


def tag_key(tag: str) -> str:
    return f"tags/{tag}.json"


def clean_tag(tag: str) -> str:
    if not (isinstance(tag, str) and _TAG.fullmatch(tag.strip())):
        raise UsageError(
            f"The tag {tag!r} must be up to 128 letters, digits, '_', '.' and '-', "
            "and start with neither of the last two."
        )
    return tag.strip()


def _checked(text: bytes) -> PublishedManifest:
    if len(text) > MAX_MANIFEST_BYTES:
        raise ValueError(f"it is over {MAX_MANIFEST_BYTES:,} bytes")
    manifest = msgspec.json.decode(text.removeprefix(b"\xef\xbb\xbf"), type=PublishedManifest)
    if manifest.fetchd_layout != LAYOUT:
        raise ValueError(f"it has layout {manifest.fetchd_layout}. Upgrade fetchd")
    files = Manifest("", manifest.files).cleaned().files
    named = {*manifest.patches, *manifest.unsent, *filter(None, [manifest.main_file])}
    if not named <= files.keys():
        raise ValueError(f"{min(named - files.keys())!r} is not among its files")
    if not 0 <= manifest.depth <= MAX_DEPTH:
        raise ValueError(f"its depth is not between 0 and {MAX_DEPTH}")
    patches = {
        path: Patch(clean_sha256(patch.sha256), max(0, patch.size), clean_sha256(patch.base))
        for path, patch in manifest.patches.items()
    }
    previous = None if manifest.previous is None else clean_sha256(manifest.previous)
    return msgspec.structs.replace(manifest, files=files, patches=patches, previous=previous)
