"""`fetchd get`. What is ready in the cache is answered without asyncio or aiohttp."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from fetchd.cli import options, output
from fetchd.cli.commands.pull import fetch_all, maybe_leave_unfetched, requests_for
from fetchd.cli.options import Invocation, verb
from fetchd.errors import FetchdError, UsageError
from fetchd.model.description import checkpoint_report
from fetchd.model.entry import Entry
from fetchd.model.request import Request, only_globs
from fetchd.origins.hub.rivals import refuse_rivals


@verb(
    "get",
    "folder=$(fetchd get hf://distilbert/distilgpt2)",
    "fetchd get hf://openai/whisper-tiny@main --only '*.json' -o whisper/",
    "fetchd get hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx -o model.onnx",
    "fetchd get hf://openai/whisper-tiny --with '*' --without '*.h5' --hub-cache",
)
@options.sources_argument(required=True)
@click.option(
    "--only",
    multiple=True,
    metavar="GLOB",
    help="Take just these files of a folder or repository. Can be repeated.",
)
@options.file_options
@click.option(
    "--output",
    "-o",
    "out",
    type=click.Path(readable=False),
    metavar="PATH",
    help="Make a copy that is your own, and print its path. Write a folder as DIR/.",
)
@click.option("--hub-cache", is_flag=True, help="Also link it into huggingface_hub's cache.")
@options.origin_options
@options.sha256_option
@options.transfer_options
@options.fetch_options
def get(
    invocation: Invocation,
    sources: tuple[str, ...],
    only: tuple[str, ...],
    out: str | None,
    hub_cache: bool,
    detach: bool,
    dry_run: bool,
    **asked: Any,
) -> int:
    """Fetch files as they were published, and print each source's path on a line of its own.

    A file has the shards that it names beside it. A folder or repository gives one set of weights,
    with its config and tokenizer. A GLOB matches a file's whole path, and * matches slashes too.
    DIR/ means all of that folder.

    The files are in the cache, and read-only. An interrupted download goes on where it stopped.
    """
    if detach and (out is not None or hub_cache):
        raise UsageError("--detach does not wait for the files, which -o and --hub-cache need.")
    asked["files"], others = only_globs(only, asked["files"])
    asked["without"] += others
    requests = requests_for(invocation, sources, asked | {"format": "original"})
    delivery = _Delivery(invocation, sources, out, hub_cache)
    if (exit_code := maybe_leave_unfetched(invocation, requests, detach, dry_run)) is not None:
        return exit_code
    entries = fetch_all(invocation, requests)
    return output.exit_code(list(map(delivery.deliver, requests, entries)))


class _Delivery:
    """What follows a fetch. Whatever is wrong with its options shows before one."""

    def __init__(
        self, invocation: Invocation, sources: Sequence[str], out: str | None, hub_cache: bool
    ) -> None:
        self._invocation = invocation
        self._hub_cache = hub_cache
        self._destination = None
        if out is not None:
            from fetchd.write.copy import CopyDestination

            self._destination = CopyDestination(out, is_shared=len(sources) > 1)
        if hub_cache:
            from fetchd.write.hub_cache import require_hub_source

            for source in sources:
                require_hub_source(source)

    def deliver(self, request: Request, entry: Entry | FetchdError) -> FetchdError | None:
        """One that fails is reported, and does not stop the others."""
        if isinstance(entry, FetchdError):
            return entry
        try:
            places = self._place(request, entry)
        except FetchdError as error:
            output.report_error(error, as_json=self._invocation.json)
            return error
        if self._invocation.json:
            output.print_json({**checkpoint_report(entry), **places})
        else:
            output.print_path(places["path"])
        return None

    def _place(self, request: Request, entry: Entry) -> dict[str, Path]:
        places = {"path": entry.path}
        if self._hub_cache:
            from fetchd.write.hub_cache import link_into_hub_cache

            places["hub_snapshot"] = link_into_hub_cache(entry, request.url, self._warn)
            self._invocation.tell(f"{entry.source}: in {places['hub_snapshot']}")
        if self._destination:
            places["path"] = self._destination.copy(entry, wants_all=bool(request.files))
        else:
            refuse_rivals(entry)
        return places

    def _warn(self, message: str) -> None:
        output.warn(message, as_json=self._invocation.json)
