"""The options that several verbs share, and their completion in a shell."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from fetchd.cli import output
from fetchd.config import Settings, load_settings
from fetchd.errors import FetchdError, UsageError, printable
from fetchd.model.request import clean_headers, without_globs

Function = Callable[..., Any]
Decorator = Callable[[Function], Function]


class Invocation:
    """What every verb is handed: its settings, and how its caller wants to be answered."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        """Takes its own options out of `arguments`, and those that are named like a setting."""
        self.config: Path | None = arguments.pop("config")
        self.json: bool = arguments.pop("json")
        self.quiet: bool = arguments.pop("quiet")
        self.shows_progress = not (arguments.pop("no_progress", False) or self.json or self.quiet)
        self.flags = {
            key: arguments.pop(key) for key in arguments.keys() & Settings.__struct_fields__
        }
        if arguments.get("refresh"):
            if self.flags["offline"]:
                raise UsageError("--offline and --refresh contradict each other. Give one.")
            self.flags["offline"] = False
        self.settings = self.read_settings()
        self.shows_progress &= self.settings.progress

    def read_settings(self) -> Settings:
        return load_settings(self.config, **self.flags)

    def tell(self, message: str, *, wraps: bool = True) -> None:
        """Say on stderr what a person would like to know and a script would not."""
        if not (self.quiet or self.json):
            output.note(message, wraps=wraps)


def stacked(*decorators: Decorator) -> Decorator:
    return lambda function: functools.reduce(lambda f, wrap: wrap(f), decorators[::-1], function)


_common_options = stacked(
    click.option("--json", is_flag=True, help="Print results, warnings and errors as JSON."),
    click.option("-q", "--quiet", is_flag=True, help="Print only bare results and problems."),
    click.option(
        "--cache-dir",
        type=click.Path(file_okay=False, readable=False),
        metavar="DIR",
        help="The cache's folder.  [env: FETCHD_CACHE_DIR]",
    ),
    click.option(
        "--config",
        type=click.Path(path_type=Path, readable=False),
        metavar="FILE",
        help="Read this in place of your settings file.  [env: FETCHD_CONFIG]",
    ),
)


def verb(name: str, *examples: str) -> Callable[[Function], click.Command]:
    """Make a command of a function whose first argument is an `Invocation`.

    An option that is named like a setting goes into the settings, and not to the function.
    """

    def decorate(function: Function) -> click.Command:
        @functools.wraps(function, updated=())
        def run(**arguments: Any) -> Any:
            invocation = Invocation(arguments)
            return function(invocation, **arguments)

        epilog = "\n  ".join(["\b\nExamples:", *examples]) if examples else None
        own = click.command()(function).params
        return click.command(name, params=own, epilog=epilog)(_common_options(run))

    return decorate


def parsed_by(parse: Callable[[str], object]) -> Function:
    """A callback for an option whose text one of our own parsers reads."""

    def callback(_: click.Context, option: click.Parameter, text: str | None) -> object:
        try:
            return None if text is None else parse(text)
        except UsageError as error:
            raise UsageError(f"{option.opts[0]}: {error}") from None

    return callback


def _headers(_: click.Context, __: click.Parameter, lines: tuple[str, ...]) -> dict[str, str]:
    """No message here quotes the header: a mistyped one still holds its secret."""
    headers: dict[str, str] = {}
    for line in lines:
        name, _colon, value = line.partition(":")
        if not value.strip():
            raise UsageError("--header: Write it as one argument, in quotes: 'Name: value'.")
        try:
            headers |= clean_headers({name: value})
        except UsageError as error:
            raise UsageError(f"--header: {error}") from None
    return headers


def complete_source(context: click.Context, _: click.Parameter, typed: str) -> list[Any]:
    return cached_names(context, typed)


def sources_argument(*, required: bool) -> Decorator:
    metavar = "SOURCE..." if required else "[SOURCE]..."
    return click.argument(
        "sources", nargs=-1, required=required, metavar=metavar, shell_complete=complete_source
    )


source_argument = click.argument("source", shell_complete=complete_source)

header_option = click.option(
    "--header",
    "-H",
    "headers",
    multiple=True,
    metavar="'K: V'",
    callback=_headers,
    help="Send this header to the source's host, and to no other. Can be repeated.",
)

selection_options = stacked(
    click.option(
        "--include",
        multiple=True,
        metavar="GLOB",
        help="Take only the tensors whose whole name matches. Can be repeated.",
    ),
    click.option(
        "--exclude",
        multiple=True,
        metavar="GLOB",
        help="Leave these tensors out, even if included. Can be repeated.",
    ),
)

lock_option = click.option(
    "--lock",
    type=click.Path(readable=False),
    metavar="FILE",
    help="The lock file that every source must match.  [env: FETCHD_LOCK]",
)

offline_option = click.option(
    "--offline",
    is_flag=True,
    default=None,
    help="Use the cache and open no connection.  [env: FETCHD_OFFLINE]",
)

file_options = stacked(
    click.option(
        "--with",
        "files",
        multiple=True,
        metavar="GLOB",
        help="Take these files too. '*' is all of them. Can be repeated.",
    ),
    click.option(
        "--without",
        multiple=True,
        metavar="GLOB",
        callback=lambda _context, _option, globs: without_globs(globs),
        help="Leave these files out, even if --with names them. Can be repeated.",
    ),
)

origin_options = stacked(
    lock_option,
    header_option,
    offline_option,
    click.option(
        "--refresh",
        is_flag=True,
        help="Ask the origin even if the copy is fresh, and fail if it gives no answer.",
    ),
)

transfer_options = stacked(
    click.option(
        "--connections",
        metavar="N",
        help="The most connections to one host.  [env: FETCHD_CONNECTIONS]",
    ),
    click.option(
        "--limit-rate",
        metavar="SIZE",
        help="The most bytes a second, such as 50MB.  [env: FETCHD_LIMIT_RATE]",
    ),
    click.option("--no-progress", is_flag=True, help="Show no progress."),
)

sha256_option = click.option(
    "--sha256",
    metavar="HEX",
    help="Fail unless the source's file has this digest. For several files, use --lock.",
)

download_options = stacked(
    click.option(
        "--with",
        "files",
        multiple=True,
        metavar="FILE",
        help="Also cache this side file, named from the source's folder. Can be repeated.",
    ),
    sha256_option,
    transfer_options,
)

fetch_options = stacked(
    click.option(
        "--pin", is_flag=True, help="Keep it, and its later versions, from being evicted."
    ),
    click.option("--detach", is_flag=True, help="Leave it to the daemon, and print the job's id."),
    click.option("--dry-run", is_flag=True, help="Say what would be downloaded, and stop."),
)


def cached_names(context: click.Context, typed: str) -> list[CompletionItem]:
    """The cached sources and ids that start with `typed`, or else the shell's own file names."""
    from fetchd.cache.store import Cache

    try:
        settings = load_settings(context.params["config"], cache_dir=context.params["cache_dir"])
        entries = Cache(settings.cache_dir).entries()
    except FetchdError:
        entries = []
    names = {entry.id: entry.source for entry in entries}
    names |= {entry.source: "" for entry in entries}
    offered = [
        CompletionItem(name, help=printable(about) or None)
        for name, about in sorted(names.items())
        if name.startswith(typed) and _is_plain(name)
    ]
    return offered or [CompletionItem(typed, type="file")]


def _is_plain(text: str) -> bool:
    """bash puts a completion on the command line unquoted."""
    return all(char.isalnum() or char in "/:@%+,._-" for char in text)
