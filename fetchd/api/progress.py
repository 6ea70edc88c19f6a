"""Where a call's events go when its caller takes none: warnings to the log, progress to the screen.

Until a call has lasted a second, this costs it one timer. It starts no thread and imports nothing.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

from fetchd.events import Event, Notice, OnEvent
from fetchd.runtime.threads import in_thread, thread_exit_stack

if TYPE_CHECKING:
    from fetchd.display.shared import SharedRow

SHOWN_AFTER_SECONDS = 1.0

_log = logging.getLogger("fetchd")


def log_notices(event: Event) -> None:
    if isinstance(event, Notice):
        _log.warning("%s", event.message)


def shown(emit: OnEvent, activity: str = "") -> AbstractAsyncContextManager[None]:
    """Show the block if it lasts. `activity` is what it does while nothing is downloaded."""
    if isinstance(emit, Onlooker) and not emit.is_looking:
        return emit.looking(activity)
    return contextlib.nullcontext()


class Onlooker:
    """The `on_event` of a call that may show progress."""

    def __init__(self, source: str) -> None:
        self.is_looking = False
        self._source = source
        self._missed: dict[type, Event] = {}  # The last of each kind, in the order they came.
        self._row: SharedRow | None = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, Notice):
            with self._row.erased() if self._row else contextlib.nullcontext():
                log_notices(event)
        elif self._row:
            self._row(event)
        else:
            self._missed.pop(type(event), None)
            self._missed[type(event)] = event

    @contextlib.asynccontextmanager
    async def looking(self, activity: str) -> AsyncIterator[None]:
        showing: list[asyncio.Task[None]] = []
        timer = asyncio.get_running_loop().call_later(
            SHOWN_AFTER_SECONDS, lambda: showing.append(asyncio.create_task(self._show(activity)))
        )
        self.is_looking = True
        try:
            yield
        finally:
            timer.cancel()
            if showing and showing[0].cancel():
                await asyncio.wait(showing)  # The bar is gone before the caller prints.
            self.is_looking, self._row, self._missed = False, None, {}

    async def _show(self, activity: str) -> None:
        async with thread_exit_stack() as stack:

            def add_row() -> SharedRow:
                from fetchd.display.shared import shared_row

                return stack.enter_context(shared_row(self._source, activity))

            self._row = await in_thread(add_row)
            for event in self._missed.values():
                self._row(event)
            await asyncio.Event().wait()
