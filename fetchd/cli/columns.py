"""Lays tables and sentences out in a terminal's columns, so that no id or command is split.

A cell that is too long for its column pushes the rest of its row to the next line, as in `df`.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

GAP = INDENT = "  "
WIDEST_COLUMN = 80  # A longer cell does not widen its column.
NARROWEST_COLUMN = 13  # To which one is squeezed. An id fits, and so does "5 minutes ago".
MOST_LINES_OF_A_WORD = 3  # A longer one loses its middle.


class Column(NamedTuple):
    title: str
    is_numeric: bool
    is_optional: bool  # It is left out where there is no room.
    is_remark: bool  # It is the last, and takes the room that is left or a line below its row.

    @classmethod
    def of(cls, heading: str) -> "Column":
        title = heading.lstrip("?>~")
        marks = heading.removesuffix(title)
        return cls(title, ">" in marks, "?" in marks, "~" in marks)


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def table_lines(
    headings: Sequence[str], rows: Iterable[Sequence[str]], room: int | None
) -> Iterator[str]:
    """With no `room`, as for a pipe, each row is one line and has every cell whole."""
    columns = list(map(Column.of, headings))
    table = [[column.title for column in columns], *rows]
    sizes = [_sizes_of([row[index] for row in table]) for index in range(len(columns))]
    widths = _widths(columns, sizes, room)
    template = GAP.join(
        f"{{{index}:{'>' if columns[index].is_numeric else '<'}{width or ''}}}"
        for index, width in widths.items()
    )
    full_length = len(template.format(*[""] * len(columns)))
    for number, row in enumerate(table):
        line = template.format(*row)
        is_plain = line.isascii() and (room is None or len(line) == full_length <= room)
        if is_plain:  # Nearly every row, at a fifth of the cost.
            yield line.rstrip()
            continue
        cells = [
            _Cell(row[index], width, columns[index].is_numeric) for index, width in widths.items()
        ]
        line = GAP.join(map(_Cell.padded, cells)).rstrip()
        if room is None or (width_of(line) <= room and all(map(_Cell.fits, cells[:-1]))):
            yield line
        else:
            is_unheaded = number == 0 and columns[-1].is_remark
            yield from _row_lines(cells[:-1] if is_unheaded else cells, room)


def _sizes_of(cells: list[str]) -> set[int]:
    return set(map(len if all(map(str.isascii, cells)) else width_of, cells))


def wrapped(text: str, room: int) -> list[str]:
    """Breaks at spaces, but not in a `command`. What is longer than a line is left for the terminal
    to fold, so that it can still be copied in one piece."""
    return _filled(re.findall(r"(?:`[^`]*`|\S)+\s*", text), room, room - len(INDENT), INDENT)


class _Cell(NamedTuple):
    text: str
    width: int  # Of its column.
    is_numeric: bool

    def fits(self) -> bool:
        return width_of(self.text) <= self.width

    def padded(self) -> str:
        spaces = " " * (self.width - width_of(self.text))
        return spaces + self.text if self.is_numeric else self.text + spaces


def _widths(columns: list[Column], sizes: list[set[int]], room: int | None) -> dict[int, int]:
    """By index, for the columns that are shown. `sizes` are those of each column's cells."""

    def within(index: int, limit: int) -> int:
        return max([len(columns[index].title), *(each for each in sizes[index] if each <= limit)])

    def excess() -> int:
        return sum(widths.values()) + len(GAP) * (len(widths) - 1) - room if room else 0

    widths = {index: within(index, WIDEST_COLUMN) for index in range(len(columns))}
    for index in reversed(range(len(columns))):
        if columns[index].is_optional and excess() > 0:
            del widths[index]
    if columns[-1].is_remark:
        widths[len(columns) - 1] = 0
    while excess() > len(GAP) * columns[-1].is_remark:
        narrower = {
            index: within(index, width - 1)
            for index, width in widths.items()
            if width > max(NARROWEST_COLUMN, len(columns[index].title))
        }
        if not narrower:
            break
        widest = max(narrower, key=lambda index: (not columns[index].is_numeric, widths[index]))
        widths[widest] = narrower[widest]
    return widths


def _row_lines(cells: list[_Cell], room: int) -> list[str]:
    lines = [""]
    starts = itertools.accumulate((cell.width + len(GAP) for cell in cells), initial=0)
    for cell, start in zip(cells, starts, strict=False):
        text = cell.padded().rstrip()
        if not text:
            continue
        if start + width_of(text) > room:
            start, text = len(INDENT) if start else 0, cell.text
        if lines[-1] and width_of(lines[-1]) + len(GAP) > start:
            lines.append("")
        first, *rest = _folded(text, max(1, room - start))
        lines[-1] += " " * (start - width_of(lines[-1])) + first
        lines += [" " * start + line for line in rest]
    return lines


def _folded(text: str, room: int) -> list[str]:
    if width_of(text) <= room:
        return [text]
    words = re.findall(r"\S+\s*", text)
    return _filled((piece for word in words for piece in _pieces(word, room)), room, room)


def _pieces(word: str, room: int) -> list[str]:
    """A name breaks after a slash or a dot where it can, which keeps a commit in it whole."""
    if width_of(word.rstrip()) <= room:
        return [word]
    if len(word) > (most := MOST_LINES_OF_A_WORD * room):
        word = f"{word[: most // 3]}...{word[-most // 3 :]}"
    parts = re.split("(?<=[/.@])", word)
    return [piece for part in parts for piece in ([part] if width_of(part) <= room else part)]


def _filled(pieces: Iterable[str], first_room: int, room: int, indent: str = "") -> list[str]:
    lines = [""]
    for piece in pieces:
        limit = room if lines[1:] else first_room
        if lines[-1] and width_of((lines[-1] + piece).rstrip()) > limit:
            lines.append("")
        lines[-1] += piece
    return [indent * bool(number) + line.rstrip() for number, line in enumerate(lines)]
