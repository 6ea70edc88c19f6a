"""The ways in which the test origin misbehaves.

Each takes a path or a glob ("ckpt/*") and then, to narrow it down:

    times=2    only the first two requests that it could spoil (by default, all)
    skip=1     after letting one pass
    when=lambda request: request.method == "HEAD"

Faults apply in the order that they were added, each to what the one before made of the reply.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from tests.support.origin_replies import Reply, partial_reply


@dataclass
class Rule:
    """Which requests a fault applies to. `hits` counts those that it was applied to."""

    glob: str
    action: Callable
    times: int | None = None
    skip: int = 0
    when: Callable = lambda request: True
    hits: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def covers(self, request):
        glob = self.glob.removeprefix("/")
        return (request.path == glob or fnmatchcase(request.path, glob)) and self.when(request)

    def claim(self):
        with self._lock:
            if self.skip:
                self.skip -= 1
                return False
            if self.times is not None and self.hits >= self.times:
                return False
            self.hits += 1
            return True


class Faults:
    """The part of `Origin` that spoils replies."""

    def hook(self, glob, function, **narrow):
        """Call `function(request)` before the file is looked up. If it returns a Reply, send it."""
        self._hooks.append(rule := Rule(glob, function, **narrow))
        return rule

    def alter(self, glob, function, **narrow):
        """Send `function(request, reply)`. It returns a new Reply, or None where it has no say."""
        self._alterations.append(rule := Rule(glob, function, **narrow))
        return rule

    def clear_faults(self):
        self._hooks, self._alterations = [], []

    def fail(self, glob, status, *, headers=None, body=b"", **narrow):
        """Answer with this status, which may also be a 200 with the wrong body."""
        return self.alter(glob, lambda *_: Reply(status, dict(headers or {}), body), **narrow)

    def redirect(self, glob, to, *, status=302, headers=None, **narrow):
        """`to` is a URL, sent as it is, or a function from the request to one."""

        def send_away(request, _):
            location = to(request) if callable(to) else to
            return Reply(status, {"Location": location, **(headers or {})})

        return self.alter(glob, send_away, **narrow)

    def cut(self, glob, after=0, *, at=None, **narrow):
        """Hang up `after` so many bytes of a body, or on coming to offset `at` of the file."""
        return self.alter(glob, lambda _, reply: _stopped(reply, after, at, False), **narrow)

    def stall(self, glob, after=0, *, at=None, **narrow):
        """Like `cut`, but fall silent until `resume()`."""
        return self.alter(glob, lambda _, reply: _stopped(reply, after, at, True), **narrow)

    def drop(self, glob="*", **narrow):
        """Hang up without a word."""
        return self._set(glob, {"stop_after": -1, "stalls": False}, narrow)

    def hang(self, glob="*", **narrow):
        """Take the request and say nothing until `resume()`."""
        return self._set(glob, {"stop_after": -1, "stalls": True}, narrow)

    def drip(self, glob, bytes_per_second, **narrow):
        return self._set(glob, {"rate": bytes_per_second}, narrow)

    def slow(self, glob, seconds, **narrow):
        """Wait before answering."""
        return self._set(glob, {"delay": seconds}, narrow)

    def flip(self, glob, at, **narrow):
        """Invert the byte at this offset of the file in transit. The validators stay the same."""

        def flipped(_, reply):
            if reply.status >= 300 or not 0 <= at - reply.offset < len(reply.body):
                return None
            body = bytearray(reply.body)
            body[at - reply.offset] ^= 0xFF
            return replace(reply, body=body)

        return self.alter(glob, flipped, **narrow)

    def short_range(self, glob, limit, **narrow):
        """Answer a range with its first `limit` bytes, and say so in Content-Range."""
        return self._other_range(
            glob, lambda start, stop: (start, min(stop, start + limit)), narrow
        )

    def wrong_range(self, glob, shift=1, **narrow):
        """Answer a range with one that starts `shift` bytes later, and say so in Content-Range."""
        return self._other_range(glob, lambda start, stop: (max(0, start + shift), stop), narrow)

    def _set(self, glob, changes, narrow):
        return self.alter(glob, lambda _, reply: replace(reply, **changes), **narrow)

    def _other_range(self, glob, move, narrow):
        def moved(request, reply):
            asked = (reply.offset, reply.offset + len(reply.body))
            if reply.status != 206 or move(*asked) == asked:
                return None
            return partial_reply(reply.headers, memoryview(self[request.path]), *move(*asked))

        return self.alter(glob, moved, **narrow)


def _stopped(reply, after, at, stalls):
    """Replies that end before the fault's place are left alone, and do not use up its `times`."""
    count = after if at is None else max(0, at - reply.offset)
    if reply.status >= 300 or count >= len(reply.body):
        return None
    return replace(reply, stop_after=count, stalls=stalls)
