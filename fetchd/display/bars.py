"""Progress bars, in a module of their own because rich is slow to import.

Names go in as plain text, never as markup.
"""

from collections.abc import Sequence

from rich.console import Console
from rich.live import Live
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
MARGIN = 3  # Room for the echo of Ctrl-C. If that wrapped, a bar would be left on the screen.


class Bars:
    """The bars at the foot of the terminal, one for each row."""

    frame_seconds = 0.1

    def __init__(self) -> None:
        self._tasks: dict[Row, TaskID] = {}
        self._terminal, self._canvas = Console(stderr=True), Console(stderr=True)
        self._live: Live | None = None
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
        if self._live is None:  # A restarted one would erase the lines that were printed since.
            self._live = Live(
                self._progress,
                console=self._canvas,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()
        self._live.refresh()

    def erase(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    def _shortened(self, label: str) -> str:
        """Its end, which is what tells one source from another."""
        text, room = printable(label), max(12, self._canvas.width // 3)
        return text if len(text) <= room else f"...{text[3 - room :]}"
