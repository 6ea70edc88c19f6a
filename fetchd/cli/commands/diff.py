"""`fetchd diff`: which tensors differ between two sources, and by how much."""

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from fetchd.cli import options, output
from fetchd.cli.options import Invocation, verb
from fetchd.model.difference import Change, Difference
from fetchd.wording import format_number

if TYPE_CHECKING:
    from fetchd.api.client import Client
    from fetchd.cli.progress import Display


@verb(
    "diff",
    "fetchd diff hf://org/name@v1 hf://org/name",
    "fetchd diff model.pt model.safetensors --exit-code",
    "fetchd diff s3://runs/policy/tags/step-100.json s3://runs/policy/ --json",
)
@click.argument("a", shell_complete=options.complete_source)
@click.argument("b", shell_complete=options.complete_source)
@click.option(
    "--exit-code", is_flag=True, help="Exit with 1 if they differ. Errors then exit with 2 or more."
)
@options.selection_options
@options.origin_options
@options.transfer_options
def diff(invocation: Invocation, a: str, b: str, exit_code: bool, **asked: Any) -> int:
    """List the tensors that were added, removed and changed from A to B, in any two formats.

    Values are compared as numbers: NaN equals NaN, -0.0 equals 0.0, and quantized ones are
    dequantized. The largest difference is among finite values. Metadata and side files are not
    compared. Files with the same SHA-256 are neither downloaded nor read.
    """
    from fetchd.cli.running import run_with_client

    async def compare(client: "Client", display: "Display") -> Difference:
        tracker = functools.cache(display.tracker)
        return await client.diff(a, b, on_event=lambda event: tracker(event.url)(event), **asked)

    difference = run_with_client(invocation, [a, b], compare)
    _print(difference, invocation)
    return 1 if exit_code and difference else 0


def _print(difference: Difference, invocation: Invocation) -> None:
    if invocation.json:
        output.print_json(difference)
    elif invocation.quiet:
        output.print_lines([*difference.added, *difference.removed, *difference.changed])
    else:
        output.print_lines(f"added    {name}" for name in difference.added)
        output.print_lines(f"removed  {name}" for name in difference.removed)
        if difference.changed:
            output.print_lines([""] if difference.added or difference.removed else [])
            _print_changes(difference.changed)
        output.print_lines([*([""] if difference else []), str(difference)])


def _print_changes(changed: dict[str, Change]) -> None:
    share, note = functools.cache(_share), functools.cache(lambda *kind: ", ".join(_notes(*kind)))
    rows = [
        (
            name,
            share(change.differing_share),
            format_number(change.max_difference),
            note(change.dtype, change.shape, change.non_finite_count),
        )
        for name, change in changed.items()
    ]
    headings = ["CHANGED", ">DIFFER", ">MAX DIFF", "NOTE"]
    output.print_table(headings if any(row[3] for row in rows) else headings[:3], rows)


def _share(share: float | None) -> str:
    """0% and 100% are never the result of rounding."""
    if share is None:
        return "-"
    if 0 < share < 0.00001:
        return "<0.001%"
    return ">99.9%" if 0.999 < share < 1 else f"{100 * share:.3g}%"


def _notes(
    dtypes: tuple[str, str], shapes: Sequence[tuple[int, ...]], non_finite_count: int | None
) -> Iterator[str]:
    if len(set(dtypes)) > 1:
        yield " -> ".join(dtypes)
    if len(set(shapes)) > 1:
        yield " -> ".join(str(list(shape)) for shape in shapes)
    if non_finite_count:
        yield f"{non_finite_count:,} NaN or inf"
