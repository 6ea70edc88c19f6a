"""The way into the shared tier. Its libraries are imported only by a pull that will use them."""

import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from fetchd.errors import UsageError
from fetchd.events import Notice
from fetchd.model.entry import Entry
from fetchd.transfer.files import Files

if TYPE_CHECKING:
    from fetchd.transfer.pull import Pull


async def through_shared_tier(
    pull: "Pull", files: Files, download: Callable[[Files], Awaitable[Entry]]
) -> Entry:
    """`download` fetches from the origin. It is all that happens if no bucket is set."""
    # With a daemon, this is a copy of its file, and only the daemon knows if that is private.
    if pull.settings.shared is None or pull.source.is_local or pull.settings.daemon:
        return await download(files)
    url = _bucket_url(pull.settings.shared)
    try:
        # First, for its message when obstore is not installed.
        import fetchd.origins.bucket_access  # noqa: F401
        from fetchd.transfer.shared.tier import SharedTier

        tier = SharedTier(pull, files, url)
    except UsageError as error:
        message = f"The shared bucket {url} cannot be used, so this pull goes on without it."
        pull.contact.emit(Notice(pull.contact.url, f"{message} {error}"))
        return await download(files)
    return await tier.obtain(download)


def _bucket_url(text: str) -> str:
    match = re.fullmatch(r"(?i)(s3|gs)://([a-z0-9][a-z0-9_.-]*(?:/.*)?)", text.strip())
    parts = list(filter(None, match[2].split("/"))) if match else []
    if not match or not text.strip().isprintable() or {".", ".."} & set(parts):
        raise UsageError("shared: Name a bucket, as in s3://bucket/prefix or gs://bucket/prefix.")
    return f"{match[1].lower()}://{'/'.join(parts)}"
