"""`fetchd pull`. What is ready in the cache is answered without asyncio or aiohttp."""

from collections.abc import Sequence
from typing import Any

import click

from fetchd.cache.store import Cache
from fetchd.cli import options, output
from fetchd.cli.options import Invocation, verb
from fetchd.errors import FetchdError, UsageError
from fetchd.model.description import checkpoint_report
from fetchd.model.entry import Entry
from fetchd.model.request import Request
from fetchd.pulls.lookup import take_hit, under_lock


@verb(
    "pull",
    "path=$(fetchd pull https://example.com/models/charrnn/)",
    "fetchd pull hf://openai/whisper-tiny --include 'model.encoder.*'",
    'fetchd pull https://example.com/model.json --header "Authorization: Bearer $TOKEN"',
)
@options.sources_argument(required=True)
@click.option(
    "--format",
    type=click.Choice(["npz", "ann1"], case_sensitive=False),
    help="The cached file's format.  [default: npz]",
)
@options.selection_options
@options.origin_options
@options.download_options
@options.fetch_options
def pull(
    invocation: Invocation, sources: tuple[str, ...], detach: bool, dry_run: bool, **asked: Any
) -> int:
    """Fetch checkpoints into the cache, and print each one's path on a line of its own.

    The tensors go into one file, whatever format they were published in. For the published files,
    use `fetchd get`.

    A cached copy is checked against its origin, and only what changed is fetched. If the origin
    gives no answer, you get that copy and a warning. An interrupted pull goes on where it stopped.
    A source that fails does not stop the others.
    """
    requests = requests_for(invocation, sources, asked)
    if (exit_code := maybe_leave_unfetched(invocation, requests, detach, dry_run)) is not None:
        return exit_code
    return _pull(invocation, requests)


def requests_for(
    invocation: Invocation, sources: Sequence[str], asked: dict[str, Any]
) -> list[Request]:
    if asked["sha256"] and len(sources) > 1:
        raise UsageError("--sha256 is the digest of one file, so give it one source.")
    return [Request(source, offline=invocation.settings.offline, **asked) for source in sources]


def maybe_leave_unfetched(
    invocation: Invocation, requests: list[Request], detach: bool, dry_run: bool
) -> int | None:
    """The exit code of --detach or --dry-run, if either was given."""
    if detach and dry_run:
        raise UsageError("--detach and --dry-run contradict each other. Give one.")
    if detach or dry_run:
        return (_detach if detach else _preview)(invocation, requests)
    return None


def fetch_all(invocation: Invocation, requests: list[Request]) -> Sequence[Entry | FetchdError]:
    if (entries := _ready_entries(invocation, requests)) is not None:
        return entries
    from fetchd.cli.running import run_each

    return run_each(invocation, requests, lambda client, *job: client.fetch(*job))


def _pull(invocation: Invocation, requests: list[Request]) -> int:
    results = fetch_all(invocation, requests)
    for entry in results:
        if isinstance(entry, FetchdError):
            continue
        if invocation.json:
            output.print_json(checkpoint_report(entry))
        else:
            output.print_path(entry.path)
    return output.exit_code(results)


def _ready_entries(invocation: Invocation, requests: list[Request]) -> list[Entry] | None:
    """The answers, if every one of them is in the cache and needs no word from its origin."""
    if invocation.settings.daemon:
        return None
    cache = Cache(invocation.settings.cache_dir)
    entries = []
    try:
        for request in requests:
            if (entry := take_hit(cache, request, invocation.settings)) is None:
                return None
            entries.append(entry)
    except FetchdError:
        return None  # A full pull reports it, and still pulls the other sources.
    for entry in entries:
        invocation.tell(f"{entry.source}: already cached")
    return entries


def _preview(invocation: Invocation, requests: list[Request]) -> int:
    from fetchd.cli.running import run_each
    from fetchd.pulls.unfinished import unfinished_pulls

    pulls = unfinished_pulls(Cache(invocation.settings.cache_dir))
    resumable = [each for each in pulls if each.will_resume and not each.is_running]
    results = run_each(invocation, requests, lambda client, request, _: client.preview(request))
    for preview in results:
        if isinstance(preview, FetchdError):
            continue
        if invocation.json:
            output.print_json(preview)
            continue
        tensors = f"{output.counted(preview.tensor_count, 'tensor')}, " * bool(preview.tensor_count)
        total, needed = map(output.format_size, (preview.total_bytes, preview.download_bytes))
        for begun in [each for each in resumable if each.is_of(preview.source)][:1]:
            needed += f", less up to {output.format_size(begun.completed_bytes)} of a stopped pull"
        output.print_wrapped([f"{preview.source}: {tensors}{total}; would download {needed}"])
    return output.exit_code(results)


def _detach(invocation: Invocation, requests: list[Request]) -> int:
    from fetchd.cli.commands.daemon import detach

    for request in requests:
        job = detach(invocation.settings, under_lock(request, invocation.settings))
        if invocation.json:
            output.print_json(job)
        else:
            output.print_lines([job["id"]])
    invocation.tell("The daemon has taken over. `fetchd ps` shows its progress.")
    return 0
