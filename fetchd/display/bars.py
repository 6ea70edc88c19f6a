"""Progress bars, in a module of their own because rich is slow to import.

Each frame is one write that draws below the cursor and puts it back. So whatever the program prints
meanwhile is kept, and a kill leaves the terminal in order. Names go in as text, never as markup.
"""

import os
import sys
from collections.abc import Sequence

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeRemainingColumn,
    TransferSpeedColumn,
)
from rich.table import Column

from fetchd.display.progress import Row
from fetchd.errors import printable

RATE_WINDOW_SECONDS = 3
MARGIN = 3  # A line that wrapped would scroll the screen under the saved cursor.

_SAVE, _RESTORE, _ERASE_ONWARD = "\x1b7", "\x1b8", "\x1b[J"
_DOWN, _UP = "\x1bD", "\x1bM"  # Both keep the column. At the foot, going down scrolls.


class Bars:
    """The bars at the foot of the terminal, one for each row.

    Args:
        skipped_lines: 1 leaves the cursor's line to the program, which may have a bar of its own.
    """

    frame_seconds = 0.1

    def __init__(self, skipped_lines: int = 0) -> None:
        self._skipped = [""] * skipped_lines
        self._tasks: dict[Row, TaskID] = {}
        self._descriptor = sys.stderr.fileno()
        self._terminal = Console(stderr=True, force_jupyter=False)
        self._canvas = Console(stderr=True, force_jupyter=False)
        self._is_drawn = False
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=None, table_column=Column(ratio=1)),
            TextColumn("{task.fields[amount]}", justify="right", markup=False),
            TransferSpeedColumn(Column(no_wrap=True, justify="right", min_width=10)),
            TimeRemainingColumn(compact=True, table_column=Column(no_wrap=True)),
            console=self._canvas,
            speed_estimate_period=RATE_WINDOW_SECONDS,
            expand=True,
        )

    def draw(self, rows: Sequence[Row]) -> None:
        self._canvas.width = max(1, self._terminal.width - MARGIN)
        rows = rows[: max(1, self._terminal.height - MARGIN)]
        for row in self._tasks.keys() - rows:
            self._progress.remove_task(self._tasks.pop(row))
        for row in rows:
            if row not in self._tasks:
                # What a resumed pull already has is no part of its speed.
                task = self._progress.add_task("", True, None, row.completed_bytes, amount="")
                self._tasks[row] = task
            self._progress.update(
                self._tasks[row],
                description=self._shortened(row.label),
                completed=row.completed_bytes,
                total=row.total_bytes,
                amount=row.caption(),
            )
        with self._canvas.capture() as frame:
            self._canvas.print(self._progress)
        lines = [*self._skipped, *frame.get().splitlines()][: self._terminal.height]
        room, text = len(lines) - 1, "\r\n".join(lines)
        self._write(f"{_ERASE_ONWARD}{_DOWN * room}{_UP * room}{_SAVE}{text}{_RESTORE}")
        self._is_drawn = True

    def erase(self) -> None:
        if self._is_drawn:
            self._write(_ERASE_ONWARD)
            self._is_drawn = False

    def _write(self, text: str) -> None:
        """Past sys.stderr, whose buffer and wrappers are the program's."""
        if not self._terminal.is_dumb_terminal and not self._is_in_background():
            os.write(self._descriptor, text.encode(self._canvas.encoding, "replace"))

    def _is_in_background(self) -> bool:
        try:
            return os.tcgetpgrp(self._descriptor) != os.getpgrp()
        except OSError:  # The terminal does not control this process.
            return False

    def _shortened(self, label: str) -> str:
        """Its end, which is what tells one source from another."""
        text, room = printable(label), max(12, self._canvas.width // 3)
        return text if len(text) <= room else f"...{text[3 - room :]}"
