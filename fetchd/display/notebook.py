"""Progress in a notebook: plain HTML that is replaced in place, so it needs no widgets."""

import importlib
from collections.abc import Sequence
from html import escape

from fetchd.display.progress import Row
from fetchd.errors import printable

MAX_ROWS = 20


class Cell:
    """One output of the cell that was running when the display opened."""

    frame_seconds = 0.25

    def __init__(self) -> None:
        self._output = importlib.import_module("IPython.display").DisplayHandle()
        self._shown: dict[str, str] | None = None

    def draw(self, rows: Sequence[Row]) -> None:
        rows = rows[:MAX_ROWS]
        text = "\n".join(f"{printable(row.label)}: {row.caption()}" for row in rows)
        self._show({"text/plain": text, "text/html": "".join(map(_bar, rows))})

    def erase(self) -> None:
        if self._shown:
            self.draw([])

    def _show(self, forms: dict[str, str]) -> None:
        if forms != self._shown:
            send = self._output.update if self._shown else self._output.display
            send(forms, raw=True)
            self._shown = forms


def _bar(row: Row) -> str:
    """Without a value, a browser shows a bar that moves to and fro."""
    share = f' value="{row.completed_bytes}" max="{row.total_bytes}"' if row.total_bytes else ""
    label = escape(printable(row.label))
    return f"<div><code>{label}</code> <progress{share}></progress> {escape(row.caption())}</div>"
