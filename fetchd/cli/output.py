"""Results go to stdout and everything else to stderr. No control character goes to either."""

import json
import os
import re
import sys
import time
from collections.abc import Iterable, Sequence

import click

from fetchd.errors import FetchdError, printable
from fetchd.wording import counted as counted
from fetchd.wording import format_size as format_size
from fetchd.wording import masked as masked

WIDEST_COLUMN = 80  # A longer cell juts out, so that one long name does not pad every row.


def print_lines(lines: Iterable[str]) -> None:
    sys.stdout.writelines(f"{printable(line)}\n" for line in lines)
    sys.stdout.flush()


def print_path(path: os.PathLike[str]) -> None:
    """Byte for byte, because a shell will open it."""
    sys.stdout.buffer.write(os.fsencode(path) + b"\n")
    sys.stdout.buffer.flush()


def print_json(value: object) -> None:
    """One line, all ASCII: JSON itself lets through characters that terminals act on."""
    import msgspec

    text = msgspec.json.encode(value, enc_hook=os.fspath).decode()
    click.echo(re.sub(r"[^ -~]+", lambda match: json.dumps(match[0])[1:-1], text))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Aligned columns. A heading that starts with ">" is that of a column of numbers."""
    titles = [heading.removeprefix(">") for heading in headings]
    cells = [titles, *(list(map(printable, row)) for row in rows)]
    widths = [min(WIDEST_COLUMN, max(map(len, column))) for column in zip(*cells, strict=True)]
    sides = [">" if heading.startswith(">") else "<" for heading in headings]
    form = "  ".join(f"{{:{side}{width}}}" for side, width in zip(sides, widths, strict=True))
    click.secho(form.format(*titles).rstrip(), bold=True, color=_color())
    print_lines(form.format(*row).rstrip() for row in cells[1:])


def note(message: str) -> None:
    click.echo(printable(message), err=True)


def warn(message: str, *, as_json: bool = False) -> None:
    _diagnose("warning", "yellow", {"message": message}, as_json)


def report_error(error: FetchdError, *, as_json: bool) -> None:
    details = {"url": error.url, "status": error.status, "variable": error.variable}
    fields = {"code": error.code, "message": str(error), "exit_code": error.exit_code}
    _diagnose("error", "red", fields | details, as_json)


def exit_code(results: Iterable[object]) -> int:
    """That of the first failure among the results of several sources."""
    return next((each.exit_code for each in results if isinstance(each, FetchdError)), 0)


def _diagnose(level: str, hue: str, fields: dict[str, object], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps({"level": level, **fields}), err=True)
    else:
        label = click.style(f"{level}:", fg=hue, bold=True)
        click.echo(f"{label} {printable(str(fields['message']))}", err=True, color=_color())


def _color() -> bool | None:
    """None leaves it to click, which styles terminals only."""
    return False if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb" else None


def format_age(timestamp: float) -> str:
    elapsed = time.time() - timestamp
    for unit, seconds in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if elapsed >= seconds:
            return f"{counted(int(elapsed // seconds), unit)} ago"
    return "just now"
