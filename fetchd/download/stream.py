"""A span of one file as an unbroken run of bytes, however often its connection fails.

Every reply is held to the file's first: by its validator where that proves anything, and otherwise
by its bytes. pulls/consistency.py has the argument.
"""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Self

from msgspec.structs import replace
from zlib_ng.zlib_ng import crc32, crc32_combine

from fetchd.errors import IntegrityError
from fetchd.model.impostors import may_be_page, refuse_impostor
from fetchd.model.version import RECENT_SECONDS, Digest, Version
from fetchd.net.digests import DigestCheck
from fetchd.net.retry import OriginChangedError, Retrier, TransientError
from fetchd.net.workers.messages import Portion
from fetchd.origins.base import Origin, Pourer, Reply
from fetchd.runtime.sharing import shared

_TELLING_BYTES = 8192  # Enough to know an HTML page, however small the chunks that it comes in.
_WORTH_RESTARTING_BYTES = 4 << 20
_MAX_SETTLING_SECONDS = RECENT_SECONDS + 1  # For all of a pull's files together.

Run = tuple[int, int, int]  # Start, stop and CRC.


@dataclass(slots=True, eq=False)
class RemoteFile:
    """One file at an origin, and what one attempt at a pull has learned of it."""

    origin: Origin
    reference: str
    expected_size: int | None = None  # What its manifest implies.
    version: Version | None = None
    has_ranges: bool | None = None
    packed_sha256: str | None = None
    pinned_sha256: str | None = None  # What the caller says that it must be.
    wants_sha256: bool = False  # Even if there is none to compare it with.
    check: DigestCheck | None = None  # Once it has begun.
    passed_earlier: bool = False  # Its bytes come from an entry that passed the same digest.
    headers_only: bool = False  # No weights will be read, so ranges need no validator.
    is_identified: bool = False  # Any change to the file would change what `version` states.
    is_journaled: bool = False  # The journal has its version.
    # Of a file that is not tied: how far it has been read, and the CRC of that much.
    seen_bytes: int = 0
    seen_crc: int = 0

    @property
    def url(self) -> str:
        return self.origin.shown(self.reference)

    @property
    def size(self) -> int | None:
        stated = self.version.size if self.version else None
        return self.expected_size if stated is None else stated

    @property
    def digest(self) -> Digest | None:
        return self.version.digest if self.version else None

    @property
    def is_tied(self) -> bool:
        """Can separate ranges be held to one version?"""
        version = self.version
        if self.origin.commit or (version and version.has_identifying_digest):
            return True
        return bool(version and self.is_identified and version.strong_validator)

    def is_same_as(self, earlier: Version | None) -> bool:
        """Are the bytes that an earlier pull got still this file's?"""
        if not (self.is_identified and self.version and earlier):
            return False
        return self.version.unchanged_since(earlier)

    @property
    def can_split(self) -> bool:
        return self.has_ranges is not False and (self.is_tied or self.headers_only)

    @property
    def must_pass(self) -> bool:
        """Is its digest worth all of its bytes, however few are wanted?"""
        return bool(self.pinned_sha256) or self.origin.requires_digests

    @property
    def awaits_check(self) -> bool:
        is_wanted = self.pinned_sha256 or self.digest or self.wants_sha256
        return bool(is_wanted) and not (self.check or self.passed_earlier)

    @property
    def is_checked(self) -> bool:
        """Against a digest that the origin or the caller stated."""
        has_passed = self.check and self.check.has_passed and (self.pinned_sha256 or self.digest)
        return self.passed_earlier or bool(has_passed)

    def begin_check(self) -> DigestCheck:
        """For when every byte of the file is at hand, or on its way."""
        # A stored .gz that is served as a coding has been unpacked, but is pinned as it is stored.
        pinned = None if self.pinned_sha256 == self.packed_sha256 else self.pinned_sha256
        self.check = DigestCheck(
            self.url, self.size, self.digest, pinned, wants_sha256=self.wants_sha256
        )
        return self.check

    def refuse_impostor(self, head: bytes) -> None:
        origin = self.origin
        is_stored = origin.has_commits or origin.has_exact_validators
        is_page = may_be_page(origin.name(self.reference), is_from_a_store=is_stored)
        refuse_impostor(
            head, self.url, allows_page=is_page and self.expected_size in (None, self.size)
        )

    def wrong_size(self, found: int | str) -> IntegrityError:
        expected = self.expected_size if self.expected_size is not None else self.size
        return IntegrityError(
            f"{self.url} has {found} bytes where {expected} are expected. "
            "It is damaged at the origin, or belongs to another version.",
            url=self.url,
        )


class Sink(Protocol):
    """Where a stream's bytes belong on disk."""

    def portions(self, start: int, stop: int) -> list[Portion]:
        """For the bytes of a span in order, or for the first of them."""

    def landed(self, runs: list[Run]) -> None:
        """Each run fills the start of one portion."""


class Stream:
    """Bytes from `start` up to `stop` or the end of the file. With `known`, none if unchanged."""

    def __init__(
        self, file: RemoteFile, start: int, stop: int | None, known: Version | None = None
    ) -> None:
        self.position = start
        self.stop = stop
        self.is_unchanged = False
        self.is_whole = False  # The reply runs from the file's first byte to its last.
        self._file = file
        self._known = known
        self._retrier = Retrier(file.origin.requester)
        self._stalls = 0
        self._reply: Reply | None = None
        self._reply_position = self._asked_from = 0
        self._head = b""
        self._repeated_crc = 0  # Of the bytes that this reply has in common with earlier ones.

    async def __aenter__(self) -> Self:
        try:
            await self._retrier.run(self._request)
        except BaseException:
            self._close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._close()

    async def read(self, sink: Sink | None = None) -> bytes:
        """The next bytes, which end at the `position` after the call; none at the end.

        Bytes that need no look go straight to the `sink` where they can, and are not given."""
        while not self.is_unchanged and (self.stop is None or self.position < self.stop):
            try:
                reply = self._reply or await self._request()
                if sink and reply.pourer and await self._pour(reply.pourer, sink):
                    continue
                if chunk := await reply.read():
                    if wanted := self._take(chunk):
                        return wanted
                elif self._has_ended(reply):
                    break
                continue
            except TransientError as error:
                failure = error
            self._close()
            self._stalls += 1
            await self._retrier.wait_after(failure)
        return b""

    async def read_past(self, count: int, on_read: Callable[[int], None] | None = None) -> bytes:
        """All that is left, or a little over `count` bytes of it."""
        chunks = []
        while count >= 0 and (chunk := await self.read()):
            chunks.append(chunk)
            count -= len(chunk)
            if on_read:
                on_read(len(chunk))
        return b"".join(chunks)

    def _span(self) -> tuple[int, int | None] | None:
        is_all = self.position == 0 and self.stop is None
        if is_all or (self._file.version and not self._file.can_split):
            return None
        return self.position, self.stop

    async def _request(self) -> Reply:
        self._close()
        file, span = self._file, self._span()
        if file.version is None:
            reply = await self._first_reply(span)
        else:
            reply = self._reply = await file.origin.get(file.reference, span, tied_to=file.version)
            _hold_to_version(file, file.version, reply.version)
        self._reply_position, self._repeated_crc = reply.start, 0
        self._asked_from = self.position
        self.is_unchanged = reply.is_unchanged
        self.is_whole = not (reply.is_range or reply.is_unchanged)
        if span and not reply.is_unchanged:
            file.has_ranges = reply.is_range
        await self._check_size(reply)
        if file.can_split or (file.size or math.inf) <= _WORTH_RESTARTING_BYTES:
            reply.expect_speed(self._stalls)
        return reply

    async def _first_reply(self, span: tuple[int, int | None] | None) -> Reply:
        """Learn the file's version, and whether that proves anything."""
        file, origin = self._file, self._file.origin
        settled_dates = set(origin.settled_dates)
        reply = self._reply = await origin.get(file.reference, span, known=self._known)
        version = reply.version
        is_settled = origin.has_exact_validators or not version.is_too_recent
        is_settled |= version.modified_at in settled_dates
        if not (is_settled or version.has_identifying_digest or file.headers_only) and (
            seconds := _seconds_to_settle(origin, version)
        ):
            self._close()
            message = f"{file.url} was written just now. Waiting to see that it is finished."
            origin.requester.report.status("waiting", message)
            await asyncio.sleep(seconds)
            origin.settled_dates.add(version.modified_at)
            reply = self._reply = await origin.get(file.reference, span)
            is_settled = reply.version.same_file(version) or not reply.version.is_too_recent
            # A later pull still takes it as young: such a file is often about to be written again.
            version = replace(reply.version, seen_at=version.seen_at)
        file.version = shared(version)
        file.is_identified = bool(origin.commit or version.has_identifying_digest) or (
            version.has_validator and is_settled and origin.requester.policy.trusts_validators
        )
        return reply

    async def _check_size(self, reply: Reply) -> None:
        file, stated = self._file, reply.version.size
        if stated is None or file.expected_size in (None, stated):
            return
        if reply.start == 0 and not reply.is_unchanged:
            file.refuse_impostor(await reply.read())
        raise file.wrong_size(stated)

    async def _pour(self, pourer: Pourer, sink: Sink) -> bool:
        """False if the next bytes are for `_take` to see, or the reply has ended."""
        file, start = self._file, self.position
        most = start + pourer.pour_bytes
        stop = min(most, file.size or 0, self.stop or most)
        is_repeat = start < file.seen_bytes and not file.is_tied
        if is_repeat or not _TELLING_BYTES <= start == self._reply_position < stop:
            return False
        portions = sink.portions(start, stop)
        if (written := await pourer.pour(portions)) is None:
            return False
        runs = []
        for (count, crc), (_, path, _) in zip(written, portions, strict=False):
            if path:
                runs.append((self.position, self.position + count, crc))
            if self.position == file.seen_bytes and not file.is_tied:
                file.seen_bytes += count
                file.seen_crc = crc32_combine(file.seen_crc, crc, count)
            self.position = self._reply_position = self.position + count
            self._retrier.failures = 0
        sink.landed(runs)
        return True

    def _take(self, chunk: bytes) -> bytes:
        """The part of the reply's next chunk that is wanted."""
        file, offset = self._file, self._reply_position
        self._reply_position += len(chunk)
        if offset < _TELLING_BYTES and offset <= len(self._head):
            self._head = self._head[:offset] + chunk if offset else chunk[:_TELLING_BYTES]
            file.refuse_impostor(self._head)
        if file.size is not None and self._reply_position > file.size:
            raise file.wrong_size(f"over {file.size}")
        if offset <= file.seen_bytes and not file.is_tied:
            self._compare_with_seen(chunk, file.seen_bytes - offset)
        first = self.position - offset
        if first or (self.stop is not None and self._reply_position > self.stop):
            chunk = chunk[first : None if self.stop is None else self.stop - offset]
        if chunk:
            self.position += len(chunk)
            self._retrier.failures = 0
        return chunk

    def _compare_with_seen(self, chunk: bytes, repeated: int) -> None:
        file = self._file
        if repeated:
            self._repeated_crc = crc32(chunk[:repeated], self._repeated_crc)
            if repeated <= len(chunk) and self._repeated_crc != file.seen_crc:
                raise OriginChangedError(file.url)
        new = memoryview(chunk)[repeated:]
        file.seen_bytes += len(new)
        file.seen_crc = crc32(new, file.seen_crc)

    def _has_ended(self, reply: Reply) -> bool:
        """At the end of a reply: is it the end of the file too?"""
        file, reached = self._file, self._reply_position
        if file.size is None and reached < self.position:
            raise OriginChangedError(file.url)
        if file.size is None or reached >= file.size:
            if file.version and file.version.size is None:
                file.version = replace(file.version, size=reached)
            file.packed_sha256 = reply.packed_sha256
            return True
        if reply.is_range and reached == self.position > self._asked_from:
            self._close()  # The origin caps its ranges: ask for the rest.
            return False
        raise TransientError(file.wrong_size(reached))  # Without a length, a cut looks the same.

    def _close(self) -> None:
        if self._reply:
            self._reply.close()
            self._reply = None


def _hold_to_version(file: RemoteFile, first: Version, later: Version) -> None:
    if file.origin.commit:
        return
    if not (first.same_file(later) if file.is_identified else first.same_size(later)):
        raise OriginChangedError(file.url)
    if not file.is_identified:  # Its bytes are compared, so the latest reply speaks for them.
        file.version = replace(later, size=first.size if later.size is None else later.size)


def _seconds_to_settle(origin: Origin, young: Version) -> float:
    """How long until another write would get another date. 0 if the pull has waited enough."""
    age = (young.seen_at or 0) - (young.modified_at or 0)
    seconds, now = RECENT_SECONDS - max(0, age), time.monotonic()
    origin.settling_since = origin.settling_since or now
    return seconds if now + seconds <= origin.settling_since + _MAX_SETTLING_SECONDS else 0
