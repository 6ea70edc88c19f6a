"""One count of bytes for all of a push's uploads."""

import asyncio
import contextlib
import dataclasses
import functools
from collections.abc import AsyncIterator, Mapping

from fetchd.events import Progress, Reporter
from fetchd.model.publication import StoredBlob
from fetchd.publishing.target import Content

_TICK_SECONDS = 0.1

Uploads = Mapping[StoredBlob, Content]


@contextlib.asynccontextmanager
async def reporting(uploads: Uploads, report: Reporter | None) -> AsyncIterator[Uploads]:
    """Gives the same contents, whose bytes count as a target reads them."""
    if not (report and (total := sum(blob.size for blob in uploads))):
        yield uploads
        return
    read, told = dict.fromkeys(uploads, 0), -1

    def tell() -> None:
        nonlocal told
        # An upload that starts over does not take the count back.
        if (count := sum(read.values())) > told:
            told = count
            report.emit(Progress(report.url, count, total))

    async def keep_telling() -> None:
        while told < total:
            await asyncio.sleep(_TICK_SECONDS)
            tell()
        report.status("waiting", "The last bytes are on their way.")

    tell()
    telling = asyncio.create_task(keep_telling())
    try:
        yield {
            blob: dataclasses.replace(each, on_read=functools.partial(read.__setitem__, blob))
            for blob, each in uploads.items()
        }
    finally:
        telling.cancel()
    read.update({blob: blob.size for blob in uploads})
    tell()
