"""Keeps a row on a canvas for each running call.

Events only update counters. A thread of its own draws them, so a slow screen holds up no pull.
"""

import contextlib
import contextvars
import threading
from collections.abc import Iterator, Sequence
from typing import Protocol, Self

from fetchd.events import Event, Progress, Status
from fetchd.wording import format_size, masked


class Row:
    """The state of one call, and the `on_event` that keeps it."""

    def __init__(self, source: str) -> None:
        self.label = masked(source)
        self.completed_bytes = 0
        self.total_bytes: int | None = None
        self.status: Status | None = None
        self.is_over = False

    def __call__(self, event: Event) -> None:
        self.label = event.url
        match event:
            case Progress():
                if event.completed_bytes != self.completed_bytes:
                    self.status = None
                self.completed_bytes, self.total_bytes = event.completed_bytes, event.total_bytes
            case Status():
                self.status = event

    def amount(self) -> str:
        if not (self.completed_bytes or self.total_bytes):
            return "preparing"  # The bytes of headers are counted only once there is a plan.
        done = format_size(self.completed_bytes)
        return f"{done} of {format_size(self.total_bytes)}" if self.total_bytes else done

    def caption(self) -> str:
        return self.status.state if self.status else self.amount()


class Canvas(Protocol):
    frame_seconds: float

    def draw(self, rows: Sequence[Row]) -> None: ...

    def erase(self) -> None: ...


class Board:
    """The rows, and the thread that shows them while this is open. A subclass has `_paint`."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._canvas: Canvas | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()
        # A kernel tells by the context which cell an output belongs to.
        run = contextvars.copy_context().run
        self._painter = threading.Thread(target=run, args=[self._paint], daemon=True)

    def __enter__(self) -> Self:
        self._painter.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._painter.join()

    @contextlib.contextmanager
    def erased(self) -> Iterator[None]:
        """Room to print. The next frame brings the rows back."""
        with self._lock:
            if self._canvas:
                with contextlib.suppress(OSError):
                    self._canvas.erase()
            yield

    def _running(self) -> list[Row]:
        return [row for row in list(self.rows) if not row.is_over]

    def _paint(self) -> None:
        raise NotImplementedError

    def _animate(self, canvas: Canvas) -> None:
        self._canvas = canvas
        with contextlib.suppress(OSError):  # A screen that has gone fails no pull.
            while not self._closed.is_set():
                with self._lock:
                    canvas.draw(self._running())
                self._closed.wait(canvas.frame_seconds)
            canvas.erase()
