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
    absent: bool = False  # The file was looked for, and the result depends on its not being there.

    @property
    def is_racy(self) -> bool:
        if self.modified_at is None or self.seen_at is None:
            return False
        return self.seen_at - self.modified_at <= RACY_SECONDS

    @property
    def can_revalidate(self) -> bool:
        """Will a later request show whether the file has changed?"""
        return self.absent or (bool(self.etag or self.last_modified) and not self.is_racy)

    @property
    def strong_validator(self) -> str | None:
        """What ties separate ranges to this version."""
        if self.etag and not self.etag.startswith("W/"):
            return self.etag
        return None if self.is_racy else self.last_modified

    def same_file(self, other: "Version") -> bool:
        if None not in (self.size, other.size) and self.size != other.size:
            return False
        if self.digest and other.digest and self.digest.algorithm == other.digest.algorithm:
            return self.digest == other.digest
        if self.etag and other.etag:
            return self.etag == other.etag
        return (self.etag, self.last_modified, self.absent) == (
            other.etag,
            other.last_modified,
            other.absent,
        )
