"""Which version of a file an origin sent, and how far that statement can be trusted."""

import msgspec

RACY_SECONDS = 2  # Last-Modified counts whole seconds: a file this young can change unseen.


class Digest(msgspec.Struct, frozen=True, gc=False, array_like=True):
    algorithm: str  # A hashlib name, or "git-sha1".
    hex: str


class Version(msgspec.Struct, frozen=True, gc=False, array_like=True):
    size: int | None = None
    etag: str | None = None
    last_modified: str | None = None
    modified_at: float | None = None  # Last-Modified and Date, both on the origin's clock.
    seen_at: float | None = None
    fresh_until: float = 0  # From max-age, on this machine's clock.
    digest: Digest | None = None
    location: str | None = None  # A hash of the path that a redirect led to.
    absent: bool = False  # The file was looked for, and the result depends on its not being there.

    @property
    def is_racy(self) -> bool:
        if self.modified_at is None or self.seen_at is None:
            return False
        return self.seen_at - self.modified_at <= RACY_SECONDS

    @property
    def can_revalidate(self) -> bool:
        """Will a conditional request show whether the file has changed?"""
        return bool(self.etag or self.last_modified) and not self.is_racy

    @property
    def can_compare(self) -> bool:
        """Can a later reply prove that the file is still this one?"""
        return self.absent or self.can_revalidate or self.digest is not None

    @property
    def strong_validator(self) -> str | None:
        """What ties separate ranges to this version."""
        if self.etag and not self.etag.startswith("W/"):
            return self.etag
        return None if self.is_racy else self.last_modified

    def for_resuming(self) -> "Version":
        """A strong ETag ties ranges across a restart as it does within a pull, however young the
        file, unless it only spells out the date, as nginx's does."""
        etag, seconds = self.strong_validator, int(self.modified_at or 0)
        if not (self.is_racy and etag) or f"{seconds:x}" in etag.lower() or str(seconds) in etag:
            return self
        return msgspec.structs.replace(self, last_modified=None, modified_at=None)

    def same_file(self, other: "Version") -> bool:
        """Does nothing tell the two apart? Enough for two replies within one pull."""
        if None not in (self.size, other.size) and self.size != other.size:
            return False
        if self._digests_compare(other):
            return self.digest == other.digest
        if self.etag and other.etag:
            return self.etag.removeprefix("W/") == other.etag.removeprefix("W/")
        if self.last_modified and other.last_modified:
            return self.last_modified == other.last_modified
        return self.absent == other.absent

    def unchanged_since(self, earlier: "Version") -> bool:
        """Is this provably the file that an earlier pull saw?"""
        if not self.same_file(earlier):
            return False
        if self.absent or self._digests_compare(earlier):
            return True
        compared = (self.etag and earlier.etag) or (self.last_modified and earlier.last_modified)
        return bool(compared) and earlier.can_revalidate and self.location == earlier.location

    def _digests_compare(self, other: "Version") -> bool:
        mine, theirs = self.digest, other.digest
        return mine is not None and theirs is not None and mine.algorithm == theirs.algorithm
