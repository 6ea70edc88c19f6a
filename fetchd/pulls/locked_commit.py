"""Whether a pull at a locked commit becomes the version that callers without the lock get."""

import contextlib
import dataclasses

from fetchd.cache.store import Cache, Pin
from fetchd.errors import FetchdError
from fetchd.model.entry import Entry
from fetchd.origins.source import source_for
from fetchd.pulls.adopt import silence_of
from fetchd.pulls.context import PullContext
from fetchd.pulls.pull import Fetch
from fetchd.pulls.source_files import SourceFiles
from fetchd.runtime.threads import in_thread


class KeepingNewer(Cache):
    """A cache for a pull at a locked commit, which its branch may have left long ago. Callers
    without the lock keep the version that they have, and its pin."""

    def make_current(self, entry: Entry) -> None:
        kin = self.of_source(entry.record.key.source_key)
        if all(each.commit == entry.commit for each in kin):
            super().make_current(entry)

    def pin(self, entry: Entry, pin: Pin = "source") -> None:
        """No pin passes to it."""


def current_if_latest(fetch: Fetch, cache: Cache) -> Fetch:
    """A locked commit that its branch is still at is published in `cache` like any new version."""

    async def fetch_locked(context: PullContext, files: SourceFiles) -> Entry:
        if await _replaces_older(context):
            context = dataclasses.replace(context, cache=cache)
        return await fetch(context, files)

    return fetch_locked


async def _replaces_older(context: PullContext) -> bool:
    """Commits have no order of their own, so this asks where the branch is."""
    assert context.request.manifest
    commit = context.request.manifest.commit
    kin = await in_thread(lambda: context.cache.of_source(context.key.source_key))
    if all(each.commit == commit for each in kin):
        return False
    branch = await in_thread(lambda: source_for(context.request, context.settings))
    with contextlib.suppress(FetchdError):  # The branch may be gone, and the commit still there.
        async with dataclasses.replace(context, source=branch).attempt(has_fallback=True) as files:
            return not await silence_of(files.origin) and files.origin.commit == commit
    return False
