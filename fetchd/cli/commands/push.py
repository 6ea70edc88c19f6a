"""`fetchd push`: a source's files as the next version at a destination."""

from typing import TYPE_CHECKING, Any

import click
import msgspec

from fetchd.cli import options, output
from fetchd.cli.options import Invocation, verb

if TYPE_CHECKING:
    from fetchd.cli.progress import Display
    from fetchd.events import Event, OnEvent


@verb(
    "push",
    "fetchd push ./checkpoint s3://runs/policy/ --tag step-100",
    "fetchd push hf://distilbert/distilgpt2 /srv/www/distilgpt2 --keep 5",
    "fetchd push ./checkpoint oci://registry.example.com/team/policy --tag v1",
)
@options.source_argument
@click.argument("destination", metavar="DEST")
@click.option(
    "--tag",
    metavar="TAG",
    help="Also name this version DEST/tags/TAG.json, or in a registry DEST:TAG. A tag that exists "
    "moves.",
)
@click.option(
    "--keep",
    type=click.IntRange(min=1),
    metavar="N",
    help="Remove all but the last N versions and the tagged ones.  [default: keep all]",
)
@click.option(
    "--full-every",
    type=click.IntRange(min=1),
    default=1,
    metavar="N",
    help="Send full weights every Nth version, and only patches between.  [default: 1]",
)
@options.sha256_option
@options.file_options
@options.origin_options
@options.transfer_options
def push(invocation: Invocation, source: str, destination: str, **asked: Any) -> None:
    """Publish a source's files as the next version at DEST, and print the source that names it.

    DEST is a folder, s3://bucket/prefix/, gs://bucket/prefix/ or oci://registry/name. A bucket
    needs the `cloud` extra, and the right to read, write, list and delete.

    The files are those that `get` takes. What DEST has already is not sent again. Readers see the
    whole version or the one before, and those who hold an earlier one download only a patch. Under
    --full-every, a version between two full ones is lost if one of its patches is.

    As a source, DEST/ is the latest version. The SHA-256 that is printed pins all of its files.

    --offline, --limit-rate and --header apply to SOURCE alone.
    """
    from fetchd.cli.running import run_with_client

    done = run_with_client(
        invocation,
        [source],
        lambda client, display: client.push(
            source, destination, on_event=_in_turn(display, source), **asked
        ),
    )
    if invocation.json:
        output.print_json(msgspec.structs.asdict(done))
        return
    removed = f", removed {done.removed_versions} old" * bool(done.removed_versions)
    invocation.tell(f"Sent {done.sent_bytes:,} bytes{removed}. Pin it with --sha256 {done.sha256}")
    click.echo(done.url)


def _in_turn(display: "Display", source: str) -> "OnEvent":
    """The source's bar, and once that is over the destination's."""
    tracker = display.tracker(source)

    def on_event(event: "Event") -> None:
        nonlocal tracker
        if tracker.is_over:
            tracker = display.tracker(event.url)
        tracker(event)

    return on_event
