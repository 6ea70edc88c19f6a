"""Results go to stdout and everything else to stderr. No control character goes to either."""

import itertools
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import TextIO

import click

from fetchd.cli import columns
from fetchd.errors import FetchdError, NotCachedError, NotFoundError, UsageError, printable
from fetchd.wording import counted as counted
from fetchd.wording import format_size as format_size
from fetchd.wording import masked as masked

WIDE_TERMINAL = 120  # Columns.

# Asked after an error: the command line that its user is likely to have meant.
advice = ContextVar[Callable[[], str | None]]("advice", default=lambda: None)


def print_lines(lines: Iterable[str]) -> None:
    """Many at a write: with PYTHONUNBUFFERED, as in most containers, each is a system call."""
    waiting = map(printable, lines)
    while some := list(itertools.islice(waiting, 1000)):
        sys.stdout.write("\n".join(some) + "\n")
    sys.stdout.flush()


def print_path(path: os.PathLike[str]) -> None:
    """Byte for byte, because a shell will open it."""
    sys.stdout.buffer.write(os.fsencode(path) + b"\n")
    sys.stdout.buffer.flush()


def print_json(value: object) -> None:
    """One line, all ASCII: JSON itself lets through characters that terminals act on."""
    import msgspec

    text = msgspec.json.encode(value, enc_hook=os.fspath).decode()
    if not text.isascii() or "\x7f" in text:
        text = re.sub(r"[^ -~]+", lambda match: json.dumps(match[0])[1:-1], text)
    print(text, flush=True)  # noqa: T201


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Aligned columns, fitted to a terminal. A heading that starts with ">" is that of a column of
    numbers. Where the terminal is too narrow, a column marked "?" is left out, and the cells of a
    last one marked "~" go below their rows."""
    cells = (row if "".join(row).isprintable() else list(map(printable, row)) for row in rows)
    lines = columns.table_lines(headings, cells, room_on(sys.stdout))
    click.secho(next(lines), bold=True, color=_color())
    print_lines(lines)


def print_wrapped(lines: Iterable[str]) -> None:
    """For lines with ids in them, which a terminal would break anywhere."""
    print_lines(part for line in lines for part in _wrapped(line, sys.stdout))


def room_on(stream: TextIO) -> int | None:
    """A terminal's width, or None for anything else."""
    try:
        width = os.get_terminal_size(stream.fileno()).columns
    except (OSError, ValueError):
        return None
    stated = os.environ.get("COLUMNS", "")
    return (int(stated) if stated.isdecimal() else 0) or width or 80


def _wrapped(text: str, stream: TextIO) -> list[str]:
    room = room_on(stream)
    return columns.wrapped(printable(text), room) if room else [printable(text)]


def note(message: str, *, wraps: bool = True) -> None:
    click.echo("\n".join(_wrapped(message, sys.stderr)) if wraps else printable(message), err=True)


def warn(message: str, *, as_json: bool = False) -> None:
    _diagnose("warning", "yellow", {"message": message}, as_json)


def report_error(error: FetchdError, *, as_json: bool) -> None:
    details = {"url": error.url, "status": error.status, "variable": error.variable}
    message = str(error)
    is_misunderstood = isinstance(error, UsageError | NotFoundError | NotCachedError)
    if is_misunderstood and (better := advice.get()()):
        message = f"{message.removesuffix('.')}. {better}"
    fields = {"code": error.code, "message": message, "exit_code": error.exit_code}
    _diagnose("error", "red", fields | details, as_json)


def exit_code(results: Iterable[object]) -> int:
    """That of the first failure among the results of several sources."""
    return next((each.exit_code for each in results if isinstance(each, FetchdError)), 0)


def _diagnose(level: str, hue: str, fields: dict[str, object], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps({"level": level, **fields}), err=True)
    else:
        label = click.style(f"{level}:", fg=hue, bold=True)
        text = "\n".join(_wrapped(f"{level}: {fields['message']}", sys.stderr))
        click.echo(label + text.removeprefix(f"{level}:"), err=True, color=_color())


def _color() -> bool | None:
    """None leaves it to click, which styles terminals only."""
    return False if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb" else None


def format_age(timestamp: float) -> str:
    elapsed = time.time() - timestamp
    is_brief = (room_on(sys.stdout) or WIDE_TERMINAL) < WIDE_TERMINAL
    for unit, seconds in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if elapsed >= seconds:
            count = int(elapsed // seconds)
            return f"{count}{unit[0]} ago" if is_brief else f"{counted(count, unit)} ago"
    return "just now"
