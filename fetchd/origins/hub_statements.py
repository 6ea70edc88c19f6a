"""What the Hub states about files, in its API and in its headers. A mirror may leave out any part.

A false digest would fail a good pull, so one is taken only where its meaning is certain.
"""

import re
from collections.abc import Sequence

import msgspec

from fetchd.model.version import Digest
from fetchd.origins.headers import Headers, whole_number
from fetchd.origins.hub_names import is_commit


class Stated(msgspec.Struct, frozen=True):
    size: int | None = None
    digest: Digest | None = None


Listing = dict[str, Stated]  # By path in the repository.


class _Lfs(msgspec.Struct):
    oid: str | None = None
    sha256: str | None = None
    size: int | None = None


class Row(msgspec.Struct, rename="camel"):
    """One file. A tree and a revision's `siblings` have different words for the same things."""

    type: str = "file"
    path: str = ""
    rfilename: str = ""
    size: int | None = None
    oid: str | None = None
    blob_id: str | None = None
    lfs: _Lfs | None = None


class Revision(msgspec.Struct):
    sha: str | None = None
    private: bool | None = None
    gated: bool | str | None = None
    siblings: list[Row] | None = None

    @property
    def is_restricted(self) -> bool | None:
        if self.private or self.gated:
            return True
        return None if None in (self.private, self.gated) else False


def listing_of(rows: Sequence[Row]) -> Listing:
    # Where no file is marked as LFS, the marks may have been dropped, and an oid be a pointer's.
    marks_lfs = any(row.lfs for row in rows)
    listing = {}
    for row in rows:
        if row.lfs:
            stated = Stated(row.lfs.size or row.size, _digest(row.lfs.sha256 or row.lfs.oid, 64))
        else:
            stated = Stated(row.size, _digest(row.blob_id or row.oid, 40) if marks_lfs else None)
        path = row.rfilename or row.path
        if row.type == "file" and _is_plain(path):
            listing[path] = stated
    return listing


def commit_in(hops: Sequence[Headers]) -> str | None:
    stated = (hop.get("X-Repo-Commit", "").lower() for hop in hops)
    return next(filter(is_commit, stated), None)


def stated_in(hops: Sequence[Headers]) -> Stated:
    """A CDN's ETag can look just like a SHA-256, so an ETag counts only beside the Hub's commit."""
    sizes = (whole_number(hop.get("X-Linked-Size")) for hop in hops)
    digests = [_digest(hop.get("X-Linked-Etag"), 40, 64) for hop in hops]
    for hop in hops:
        if commit_in([hop]):
            # On a redirect, 40 digits would be the hash of an LFS pointer.
            digest = _digest(hop.get("ETag"), 64, 64 if "Location" in hop else 40)
            digests.append(digest if digest != _digest(hop.get("X-Xet-Hash"), 64) else None)
    return Stated(next(filter(None, sizes), None), next(filter(None, digests), None))


def _digest(text: str | None, *lengths: int) -> Digest | None:
    digits = (text or "").removeprefix("W/").strip('"').lower()
    if len(digits) not in lengths or not re.fullmatch("0*[1-9a-f][0-9a-f]*", digits):
        return None
    return Digest("sha256" if len(digits) == 64 else "git-sha1", digits)


def _is_plain(path: str) -> bool:
    """A listed path may become a side file's, which must stay inside its folder."""
    return path.isprintable() and "\\" not in path and not {"", ".", ".."} & {*path.split("/")}
