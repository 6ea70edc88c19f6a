"""The pull that requests are made for: its rules, its counts, and the credentials that it sent."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from urllib.parse import unquote

from fetchd.events import Reporter
from fetchd.net.limiter import HostLimiter
from fetchd.net.urls import MASK


@dataclass(frozen=True)
class Policy:
    """How one attempt at a pull asks its origin."""

    retries: int
    has_fallback: bool = False  # A cached copy stands in if the origin never answers.
    bypasses_caches: bool = False  # Proxies and CDNs are to ask the origin, not answer for it.
    trusts_validators: bool = True  # False where replicas state different ones for equal bytes.
    longest_wait: float | None = None  # Seconds. A host that asks for more is given up.


@dataclass
class Workload:
    """The size of the downloads that a pull has under way."""

    size: int = 0
    extents: int = 0  # How many places on disk those bytes go to.

    @contextlib.contextmanager
    def including(self, size: int, extents: int) -> Iterator[None]:
        self.size, self.extents = self.size + size, self.extents + extents
        try:
            yield
        finally:
            self.size, self.extents = self.size - size, self.extents - extents


@dataclass(eq=False)
class PullStats:
    """What has become of one pull's requests. Limiters share a host fairly among these."""

    answered: bool = False
    was_refused: bool = False  # A host had too much to do for one of them.
    unanswered_requests: int = 0  # Sent, so not those that wait in a queue of ours.
    silent_seconds: float = 0
    limiter: HostLimiter | None = None  # Of the host that gave the latest final reply.
    downloaded_bytes: int = 0
    laggards_cut: int = 0  # Replies that were given up for being slower than their siblings.
    workload: Workload = field(default_factory=Workload)


class CredentialLog:
    """Decides whether a pull needed credentials, which keeps its weights out of shared places."""

    def __init__(self) -> None:
        self._secrets: set[str] = set()
        self._is_private = self._has_sent_token = self._is_public = False

    @property
    def were_needed(self) -> bool:
        return self._is_private or (self._has_sent_token and not self._is_public)

    def note(self, secrets: Iterable[str] = ()) -> None:
        """Credentials were given for this source."""
        self._is_private = True
        self._secrets.update(secrets)

    def note_token(self, secrets: Iterable[str] = ()) -> None:
        """A token goes with every request to its service, so it counts unless `note_access`
        shows that the source is open to all."""
        self._has_sent_token = True
        self._secrets.update(secrets)

    def note_access(self, *, is_public: bool) -> None:
        """The service has said who may read the source."""
        self._is_public = is_public
        self._is_private |= not is_public

    def masked(self, text: str, more: Iterable[str] = ()) -> str:
        words = {word for secret in (*self._secrets, *more) for word in secret.split()}
        for word in sorted(words | set(map(unquote, words)), key=len, reverse=True):
            if len(word) >= 4:
                text = text.replace(word, MASK)
        return text


@dataclass(frozen=True)
class Requester:
    """One attempt at a pull, as the network sees it. Attempts differ only in their policy."""

    report: Reporter
    policy: Policy
    stats: PullStats = field(default_factory=PullStats)
    credentials: CredentialLog = field(default_factory=CredentialLog)

    @property
    def is_impatient(self) -> bool:
        """Could a cached copy stand in, for an origin that has not answered yet?"""
        return self.policy.has_fallback and not self.stats.answered
