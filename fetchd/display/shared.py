"""The library's display. All calls of a process share it, whatever their threads and loops."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator

from fetchd.display.progress import Board, Canvas, Row
from fetchd.events import Event, Finished


class SharedRow(Row):
    """A call may go on after its pull, to load or write what that brought."""

    def __init__(self, board: Board, source: str, activity: str) -> None:
        super().__init__(source)
        self.erased = board.erased
        self._activity = activity

    def __call__(self, event: Event) -> None:
        super().__call__(event)
        if isinstance(event, Finished) and self._activity:
            self.completed_bytes, self.total_bytes, self.status = 0, None, None

    def amount(self) -> str:
        is_counting = self.completed_bytes or self.total_bytes
        return super().amount() if is_counting or not self._activity else self._activity


class _SharedBoard(Board):
    def _paint(self) -> None:
        if canvas := _maybe_canvas():
            self._animate(canvas)


_lock = threading.Lock()
_board: Board | None = None


@contextlib.contextmanager
def shared_row(source: str, activity: str) -> Iterator[SharedRow]:
    """The first row opens the display, and the last one closes it. Both block."""
    global _board
    with _lock:
        board = _board or _SharedBoard()
        board.rows.append(row := SharedRow(board, source, activity))
        _board = _board or board.__enter__()
    try:
        yield row
    finally:
        with _lock:
            with board.erased():  # The caller may be about to print.
                board.rows.remove(row)
            if not board.rows:
                _board = None
                board.__exit__()


def _maybe_canvas() -> Canvas | None:
    """Whoever runs in a kernel has imported IPython. A kernel's stderr may be a terminal too."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    if get_shell and hasattr(get_shell(), "kernel"):
        from fetchd.display.notebook import Cell

        return Cell()
    if not _has_terminal():
        return None
    from fetchd.display.bars import Bars

    return Bars(skipped_lines=1)


def _has_terminal() -> bool:
    try:
        return os.isatty(sys.stderr.fileno())
    except (AttributeError, OSError, ValueError):  # The program has closed or replaced stderr.
        return False


def _forget() -> None:
    """A forked child has none of the threads."""
    global _board, _lock
    _board, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget)
