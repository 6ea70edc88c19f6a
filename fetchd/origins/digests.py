"""Checks a file's bytes, in order, against the digests that were stated for it."""

import hashlib
from typing import Any

from fetchd.errors import IntegrityError
from fetchd.model.version import Digest


class DigestMismatchError(IntegrityError):
    """The bytes are not those that the origin stated. They may have been damaged on the way."""


class DigestCheck:
    def __init__(
        self, url: str, size: int | None, stated: Digest | None, pinned_sha256: str | None = None
    ) -> None:
        self._url = url
        self._stated = stated
        self._pinned = pinned_sha256
        self._hashers: dict[str, Any] = {"sha256": hashlib.sha256()} if pinned_sha256 else {}
        if stated and stated.algorithm == "git-sha1":
            self._hashers["git-sha1"] = hashlib.sha1(b"blob %d\0" % (size or 0))
        elif stated:
            self._hashers[stated.algorithm] = hashlib.new(stated.algorithm, usedforsecurity=False)

    def update(self, chunk: bytes | memoryview) -> None:
        for hasher in self._hashers.values():
            hasher.update(chunk)

    def finish(self) -> None:
        url, stated = self._url, self._stated
        found = {algorithm: hasher.hexdigest() for algorithm, hasher in self._hashers.items()}
        if stated and found[stated.algorithm] != stated.hex:
            raise DigestMismatchError(
                f"The {stated.algorithm} digest of {url} is {found[stated.algorithm]}, but its "
                f"origin states {stated.hex}. The file is damaged there or on the way.",
                url=url,
            )
        if self._pinned and found["sha256"] != self._pinned:
            raise IntegrityError(
                f"The sha256 digest of {url} is {found['sha256']}, not the {self._pinned} that "
                "was asked for. Check the digest and the URL.",
                url=url,
            )
