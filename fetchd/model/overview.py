"""How many tensors look at a prompt and in a notebook: their totals, and a bounded list."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from html import escape

from fetchd.errors import printable
from fetchd.model.summary import summarize
from fetchd.model.tensors import TensorInfo
from fetchd.wording import clipped, format_size

TEXT_ROWS, TABLE_ROWS = 6, 200
_HEADINGS = ("name", "dtype", "shape", "size")
_LEFT = 'style="text-align: left"'  # Jupyter aligns cells to the right.


@dataclass(frozen=True)
class Overview:
    kind: str
    source: str
    tensors: Sequence[TensorInfo]
    tied: Collection[str] = ()
    stale: bool = False

    def text(self) -> str:
        rows = [_cells(tensor)[:3] for tensor in self.tensors[:TEXT_ROWS]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n  ".join([f"<{self._title()}", *lines, *self._rest(TEXT_ROWS)]) + ">"

    def html(self) -> str:
        rows = [_row("th", _HEADINGS), *(_row("td", _cells(t)) for t in self.tensors[:TABLE_ROWS])]
        rows += [_row("td", [note]) for note in self._rest(TABLE_ROWS)]
        return (
            f'<p>{escape(self._title())}</p><div style="max-height: 24em; overflow: auto">'
            f"<table><thead>{rows[0]}</thead><tbody>{''.join(rows[1:])}</tbody></table></div>"
        )

    def _title(self) -> str:
        source = f" {_shown(self.source)}" if self.source else ""
        return f"{self.kind}{source}: {summarize(self.tensors, self.tied)}{', stale' * self.stale}"

    def _rest(self, shown: int) -> list[str]:
        rest = len(self.tensors) - shown
        return [f"... and {rest:,} more"] if rest > 0 else []


def _cells(tensor: TensorInfo) -> list[str]:
    texts = (tensor.name, tensor.dtype, str(tensor.shape), format_size(tensor.nbytes))
    return list(map(_shown, texts))


def _shown(text: str) -> str:
    return clipped(printable(text))


def _row(tag: str, cells: Sequence[str]) -> str:
    """In <code>, a notebook does not take $...$ for mathematics."""
    inner = (f"<code>{escape(cell)}</code>" if tag == "td" else cell for cell in cells)
    return f"<tr>{''.join(f'<{tag} {_LEFT}>{each}</{tag}>' for each in inner)}</tr>"
