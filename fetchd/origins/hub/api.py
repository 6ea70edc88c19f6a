"""What the Hub says, in its API, its headers and its refusals. A mirror may leave out any part.

A false digest would fail a good pull, so one is taken only where its meaning is certain.

Without the route for revisions, the commit comes from a file's headers. Without listings, the usual
files are asked for by name. Without digests only sizes are checked, with a warning, and a new
commit fetches everything again.
"""

import re
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from fetchd.errors import AuthError, FetchdError, NotFoundError
from fetchd.model.version import Digest
from fetchd.net.headers import Headers, whole_number
from fetchd.net.response import Response
from fetchd.origins.hub.names import HubName, is_commit

MAX_SURE_SIBLINGS = 999  # The Hub may cut a longer list short, and does not say so.
_MAX_GIT_FILE_BYTES = 10 << 20  # The Hub keeps every larger file in LFS.

_LOG_IN = "set HF_TOKEN or run `hf auth login`"


class Stated(msgspec.Struct, frozen=True):
    size: int | None = None
    digest: Digest | None = None


Listing = dict[str, Stated]  # By path in the repository.


class _Lfs(msgspec.Struct, rename="camel"):
    oid: str | None = None
    sha256: str | None = None
    size: int | None = None
    pointer_size: int | None = None


class Row(msgspec.Struct, rename="camel"):
    """One file. A tree and a revision's `siblings` have different words for the same things."""

    type: str = "file"
    path: str = ""
    rfilename: str = ""
    size: int | None = None
    oid: str | None = None
    blob_id: str | None = None
    lfs: _Lfs | None = None


class Revision(msgspec.Struct, rename="camel"):
    id: str | None = None
    sha: str | None = None
    private: bool | None = None
    gated: bool | str | None = None
    siblings: list[Row] | None = None
    is_partial: bool = False  # fetchd's own mirror, without the Hub, knows only some of the files.

    @property
    def is_restricted(self) -> bool | None:
        if self.private or self.gated:
            return True
        return None if None in (self.private, self.gated) else False


def listing_of(rows: Sequence[Row], commit: str | None, *, marks_lfs: bool = False) -> Listing:
    # Where no file is marked as LFS, the marks may have been dropped, and an oid be a pointer's.
    marks_lfs = marks_lfs or any(row.lfs for row in rows)
    git_hash = "git-sha256" if len(commit or "") == 64 else "git-sha1"
    listing = {}
    for row in rows:
        if row.lfs:
            digest = _digest(row.lfs.sha256 or row.lfs.oid, "sha256")
            stated = Stated(row.lfs.size or row.size, digest)
        else:
            digest = _digest(row.blob_id or row.oid, git_hash) if marks_lfs else None
            stated = Stated(row.size, digest)
        path = row.rfilename or row.path
        if row.type == "file" and _is_plain(path):
            listing[path] = stated
    return listing


def commit_in(hops: Sequence[Headers]) -> str | None:
    stated = (hop.get("X-Repo-Commit", "").lower() for hop in hops)
    return next(filter(is_commit, stated), None)


def length_of(reply: Response) -> int | None:
    """Of the file, if the reply is the file. Servers that do not know it for a HEAD say 0."""
    is_the_file = reply.status == 200 and "Content-Encoding" not in reply.headers
    return (whole_number(reply.headers.get("Content-Length")) or None) if is_the_file else None


def stated_in(hops: Sequence[Headers], commit: str | None, length: int | None) -> Stated:
    """`length` is that of the last reply's body, if that is the file."""
    sizes = (whole_number(hop.get("X-Linked-Size")) for hop in hops)
    size = next(filter(None, sizes), length)
    long_hash = _long_hash(hops, commit, size)
    tags = [hop.get("X-Linked-Etag") for hop in hops]
    digests = [_digest(tag, long_hash) or _digest(tag, "git-sha1") for tag in tags]
    for hop in hops:
        # A CDN's ETag can look just like a SHA-256, so an ETag counts only beside the commit.
        tag = hop.get("ETag") if commit_in([hop]) else None
        if _digits(tag) == _digits(hop.get("X-Xet-Hash")):
            continue
        if "Location" not in hop:
            digests.append(_digest(tag, long_hash) or _digest(tag, "git-sha1"))
        elif len(_digits(tag)) != len(commit or ""):  # Else it is the hash of an LFS pointer.
            digests.append(_digest(tag, "sha256"))
    return Stated(size, next(filter(None, digests), None))


def _long_hash(hops: Sequence[Headers], commit: str | None, size: int | None) -> str:
    """What 64 digits are. In a SHA-256 repository, git's hash of a file has as many as LFS's."""
    if commit and len(commit) < 64:
        return "sha256"
    if any("/api/resolve-cache/" in hop.get("Location", "") for hop in hops):
        return "git-sha256"
    is_lfs = any("X-Linked-Size" in hop for hop in hops) or (size or 0) > _MAX_GIT_FILE_BYTES
    return "sha256" if is_lfs or not commit else "sha256|git-sha256"


def _digits(text: str | None) -> str:
    return (text or "").removeprefix("W/").strip('"').lower()


def _digest(text: str | None, algorithm: str) -> Digest | None:
    digits, length = _digits(text), 40 if algorithm == "git-sha1" else 64
    is_hash = len(digits) == length and re.fullmatch("0*[1-9a-f][0-9a-f]*", digits)
    return Digest(algorithm, digits) if is_hash else None


def _is_plain(path: str) -> bool:
    """A listed path may become a side file's, which must stay inside its folder."""
    return path.isprintable() and "\\" not in path and not {"", ".", ".."} & {*path.split("/")}


def is_explained(reply: Response) -> bool:
    """The Hub says what it refuses. A mirror that lacks a route or a method says nothing."""
    return reply.status == 401 or any(
        name in reply.headers for name in ("X-Error-Code", "X-Error-Message")
    )


def rejects_token(reply: Response) -> bool:
    """Of a reply to a request that had one."""
    said = reply.headers.get("X-Error-Message", "")
    is_about_it = "Invalid credentials" in said or "expired" in said
    return reply.status == 401 and (is_about_it or "X-Error-Code" not in reply.headers)


async def maybe_refusal(
    reply: Response, name: HubName, endpoint: str, token_place: str | None, lapse: str
) -> FetchdError | None:
    """`token_place` says where the token came from, if one was sent. `lapse` says why the
    user's was not."""
    url, status, code = reply.shown, reply.status, reply.headers.get("X-Error-Code")
    repository = replace(name, revision="main").uri("")
    token = f"the token from {token_place}"
    reason = await reply.reason() if status in (401, 403) else ""
    answer = f"HTTP {status}: {reason}" if reason else f"HTTP {status}"
    error: type[FetchdError] = NotFoundError
    if lapse and (status in (401, 403) or code == "RepoNotFound"):
        error = AuthError
        state = "is gated" if code == "GatedRepo" else "is private or does not exist"
        message = f"{repository} {state}, and {lapse}. Run `hf auth login` to get a new one."
    elif token_place and rejects_token(reply):
        error = AuthError
        message = (
            f"The Hub rejects {token} ({answer}). It is wrong, expired or revoked: "
            "replace it, or remove it to pull a public repository."
        )
    elif code == "GatedRepo":
        error = AuthError
        state = f"{token} has no access to it" if token_place else "no token was sent"
        step = "with that token's account" if token_place else f"and {_LOG_IN}"
        page = f"{endpoint}/{name.prefix}"
        message = f"{repository} is gated, and {state}. Ask for access at {page} {step}."
    elif code == "RepoNotFound" or (code is None and "Invalid username" in reason):
        hidden = f"and {token} cannot see it" if token_place else f"and needs a token: {_LOG_IN}"
        message = (
            f"{repository} was not found. Either it does not exist, or it is private {hidden}."
        )
    elif code == "RevisionNotFound":
        message = f"{repository} has no branch, tag or commit {name.revision!r}."
    elif code == "EntryNotFound":
        message = f"{url} was not found: the repository has no such file. Check the path."
    elif status in (404, 410):
        step = f"{name.doubt} Or check the path." if name.doubt else "Check the name and path."
        message = f"{url} was not found (HTTP {status}). {step}"
    elif status in (401, 403):
        error = AuthError
        step = f"Check that {token} may read it" if token_place else f"If it is private, {_LOG_IN}"
        message = f"Access to {url} was refused ({answer}). {step}."
    else:
        return None
    return error(message, url=url, status=status)
