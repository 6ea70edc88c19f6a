"""The verbs for the daemon: `serve`, `ps` and `url`, and the work of `pull --detach`."""

import math
import sys
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click
import msgspec

from fetchd.cli import options, output
from fetchd.cli.options import Invocation, verb
from fetchd.config import Settings, parse_duration
from fetchd.errors import NetworkError, UsageError
from fetchd.model.request import Request

if TYPE_CHECKING:
    from fetchd.remote.client import Daemon

T = TypeVar("T")

START_SECONDS = 10  # A script runs `url --hub` or `pull --detach` right after `fetchd serve &`.

socket_option = click.option(
    "--socket", metavar="PATH", help="The daemon's Unix socket.  [env: FETCHD_SOCKET]"
)


@verb("serve", "fetchd serve", "fetchd serve --listen 127.0.0.1:9000 --config daemon.toml")
@click.option(
    "--listen",
    metavar="HOST:PORT",
    help="The TCP address.  [default: 127.0.0.1:7878; env: FETCHD_LISTEN]",
)
@socket_option
def serve(invocation: Invocation) -> None:
    """Run the daemon: an HTTP API over the cache, a Hub mirror, and a status page.

    It stays in the foreground, and logs to stderr. Set FETCHD_DAEMON to its socket or URL to have
    other commands download through it. `fetchd url --hub` gives the mirror's address, and
    `fetchd url --status` the page's.

    The socket is open to its owner alone. TCP needs a token: FETCHD_TOKEN, or else a random one in
    ~/.local/state/fetchd/token. Whoever has either can read and remove all of the cache. To serve
    other machines, also set tls_cert, tls_key and allowed_hosts in the file of --config.

    SIGHUP makes it read its settings again. SIGTERM or Ctrl-C stops it; unfinished pulls go on at
    the next start.
    """
    import asyncio

    from fetchd.daemon.server import run_daemon

    def show_link(url: str) -> None:
        if sys.stderr.isatty():  # The link is a key, and anything but a terminal may be a log.
            invocation.tell(f"The status page is at {url}", wraps=False)

    _log_to_stderr(invocation)
    asyncio.run(run_daemon(invocation.settings, invocation.read_settings, show_link))


def _log_to_stderr(invocation: Invocation) -> None:
    import json
    import logging

    class JsonLines(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return json.dumps({"level": record.levelname.lower(), "message": record.getMessage()})

    handler = logging.StreamHandler()
    plain = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z")
    handler.setFormatter(JsonLines() if invocation.json else plain)
    logger = logging.getLogger("fetchd.daemon")
    logger.addHandler(handler)
    logger.setLevel(logging.WARNING if invocation.quiet else logging.INFO)


@verb("ps", "fetchd ps", "fetchd ps --cancel 3f9a1c0b7d2e")
@click.option("--cancel", metavar="ID", help="Cancel this pull first. What it fetched is kept.")
@socket_option
def ps(invocation: Invocation, cancel: str | None) -> None:
    """List the daemon's unfinished and recent pulls, and what it watches.

    `fetchd ls` shows the unfinished pulls of a cache with no daemon.
    """

    async def ask(daemon: "Daemon") -> dict[str, Any]:
        if cancel:
            await daemon.cancel(cancel.strip().lower())
        return await daemon.jobs()

    listing = _with_daemon(_settings_of(invocation), ask)
    pulls, watches = listing["pulls"], listing["watches"]
    if invocation.json:
        output.print_json(listing)
    elif invocation.quiet:
        output.print_lines(pull["id"] for pull in pulls)
    else:
        output.print_table(["ID", "STATE", "SOURCE", "~PROGRESS"], map(_pull_row, pulls))
        if watches:
            output.print_lines([""])
            headings = ["CHECKPOINT", "STATE", "WATCHED", "~CHECKS"]
            output.print_table(headings, map(_watch_row, watches))


def _pull_row(pull: dict[str, Any]) -> list[str]:
    if pull["error"]:
        progress = pull["error"]["detail"]
    elif pull["checkpoint"]:
        progress = f"{pull['outcome']}, checkpoint {pull['checkpoint']}"
    else:
        sizes = [pull["completed_bytes"], *filter(None, [pull["total_bytes"]])]
        progress = " of ".join(map(output.format_size, sizes))
        progress += f" ({pull['message']})" if pull["message"] else ""
    return [pull["id"], pull["state"], pull["url"], progress]


def _watch_row(watch: dict[str, Any]) -> list[str]:
    from datetime import datetime

    checks = "checking now"
    if watch["next_at"]:
        seconds = max(0, datetime.fromisoformat(watch["next_at"]).timestamp() - time.time())
        checks = f"next in {seconds:.0f} s" if seconds < 120 else f"next in {seconds / 60:.0f} min"
    if watch["error"]:
        checks += f", after {output.counted(watch['failures'], 'failure')}: "
        checks += watch["error"]["detail"]
    elif message := watch.get("message"):
        checks += f": {message}"
    of_last_check = "failing" if watch["error"] else "fresh" if watch["checked_at"] else "running"
    state = watch.get("state", of_last_check)  # A daemon of release 0.1.0 states none.
    return [watch["checkpoint"] or "-", state, watch["url"], checks]


def _parse_life(text: str) -> float:
    return math.inf if text.strip().lower() == "never" else parse_duration(text)


@verb(
    "url",
    'curl -O "$(fetchd url hf://distilbert/distilgpt2)model.safetensors"',
    "fetchd url https://example.com/model.json --expires 7d",
    'curl -O "$(fetchd url --original hf://distilbert/distilgpt2)tokenizer.json"',
    "fetchd url --status",
    "export HF_ENDPOINT=$(fetchd url --hub)",
)
@click.argument("source", required=False, shell_complete=options.complete_source)
@click.option(
    "--expires",
    metavar="TIME",
    callback=options.parsed_by(_parse_life),
    help="How long the link works, up to 30d. With --hub, any time or 'never'.  "
    "[default: 24h; with --hub, 30d]",
)
@click.option("--status", is_flag=True, help="Link to the status page.")
@click.option("--hub", is_flag=True, help="Print the value for HF_ENDPOINT: the Hub's mirror.")
@options.selection_options
@options.origin_options
@click.option(
    "--with",
    "files",
    multiple=True,
    metavar="FILE",
    help="Also serve this side file. With --original, a glob.",
)
@click.option("--original", is_flag=True, help="Serve the files as published, as `get` takes them.")
@click.option("--without", multiple=True, metavar="GLOB", help="With --original, leave these out.")
@socket_option
def url(
    invocation: Invocation,
    source: str | None,
    expires: float | None,
    status: bool,
    hub: bool,
    original: bool,
    **asked: Any,
) -> None:
    """Have the daemon pull a checkpoint, and print a read-only link to its folder.

    Add model.json, manifest.json, model.npz, model.ann1 or model.safetensors to the link, or
    with --original a file's own name. It needs no token, opens this version only, and may be used
    by any web page. It does not pin the checkpoint.

    With --status or --hub, give no SOURCE. Each link opens just what it is for, and is itself the
    secret. Changing the daemon's token ends them all. The daemon must be running: see
    `fetchd serve`.
    """
    from fetchd.cli.progress import Display
    from fetchd.pulls.lookup import under_lock
    from fetchd.remote.messages import MAX_LINK_SECONDS, MAX_MIRROR_SECONDS

    if bool(source) + status + hub != 1:
        raise UsageError("Give either a source, --status or --hub. See `fetchd url --help`.")
    if expires is not None and not 0 < expires <= (math.inf if hub else MAX_LINK_SECONDS):
        raise UsageError("--expires must be more than 0, and at most 30d except with --hub.")

    async def ask(daemon: "Daemon") -> dict[str, Any]:
        if hub:
            return await daemon.mirror_link(expires and min(expires, MAX_MIRROR_SECONDS))
        if not source:
            return await daemon.link(None, expires)
        request = Request(
            source, "original" if original else None, offline=invocation.settings.offline, **asked
        )
        request = under_lock(request, invocation.settings)
        with Display(invocation) as display:
            checkpoint = await daemon.pull_there(request, display.tracker(source))
        return await daemon.link(checkpoint["id"], expires)

    link = _with_daemon(_settings_of(invocation), ask, START_SECONDS * hub)
    if link["url"] is None:
        raise UsageError("The daemon has no TCP address, which links need. Give it --listen.")
    if invocation.json:
        output.print_json(link)
    else:
        output.print_lines([link["url"]])


def detach(settings: Settings, request: Request) -> dict[str, Any]:
    """Hand a pull to the daemon, and return its job."""
    return _with_daemon(settings, lambda daemon: daemon.submit(request), START_SECONDS)


def _settings_of(invocation: Invocation) -> Settings:
    """As any flag does, --socket outranks the environment's FETCHD_DAEMON."""
    settings = invocation.settings
    return (
        msgspec.structs.replace(settings, daemon=None) if invocation.flags["socket"] else settings
    )


def _with_daemon(
    settings: Settings, ask: Callable[["Daemon"], Awaitable[T]], seconds: float = 0
) -> T:
    """A daemon that does not answer is given `seconds` to start."""
    import asyncio

    from fetchd.daemon.paths import find_daemon
    from fetchd.remote.client import Daemon

    async def run(address: str) -> T:
        async with Daemon(msgspec.structs.replace(settings, daemon=address)) as daemon:
            return await ask(daemon)

    deadline = time.monotonic() + seconds
    while True:
        try:
            return asyncio.run(run(find_daemon(settings)))
        except NetworkError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(0.1)
