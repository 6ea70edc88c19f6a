"""The entry point. It imports only the verb that was asked for, and ends without a traceback."""

import functools
import gc
import importlib
import os
import re
import sys
from typing import NamedTuple

import click

from fetchd.cli import output
from fetchd.errors import FetchdError, UsageError
from fetchd.release import VERSION

INTERRUPTED = 130
BROKEN_PIPE = 141  # What a shell reports for a program that SIGPIPE ended.


class Verb(NamedTuple):
    where: str  # A module of `commands`, and the command in it.
    section: str
    summary: str


VERBS = {
    "get": Verb("get.get", "Checkpoints", "Fetch files as published, and print their path."),
    "pull": Verb("pull.pull", "Checkpoints", "Fetch the tensors into one npz, and print its path."),
    "show": Verb("show.show", "Checkpoints", "List the tensors or the graph, without pulling."),
    "diff": Verb("diff.diff", "Checkpoints", "Tell which tensors differ between two sources."),
    "export": Verb("export.export", "Checkpoints", "Write as npz, ANN1 or safetensors."),
    "push": Verb("push.push", "Checkpoints", "Publish as a new version, with a patch."),
    "lock": Verb("lock.lock", "Lock files", "Record each source's commit and digests."),
    "sync": Verb("lock.sync", "Lock files", "Fetch and pin all that the lock file names."),
    "bundle": Verb("bundle.bundle", "Lock files", "Write sources to a tar file, for an air gap."),
    "import": Verb("bundle.import_", "Lock files", "Check a bundle, and add it to the cache."),
    "ls": Verb("cache.ls", "Cache", "List what is cached."),
    "rm": Verb("cache.rm", "Cache", "Remove checkpoints."),
    "pin": Verb("cache.pin", "Cache", "Keep checkpoints from being evicted."),
    "unpin": Verb("cache.unpin", "Cache", "Let them be evicted again."),
    "verify": Verb("verify.verify", "Cache", "Check cached files, and repair them."),
    "prune": Verb("cache.prune", "Cache", "Free space."),
    "serve": Verb("daemon.serve", "Daemon", "Run the daemon."),
    "ps": Verb("daemon.ps", "Daemon", "List its pulls."),
    "url": Verb("daemon.url", "Daemon", "Print a read-only link to a checkpoint."),
    "env": Verb("setup.env", "Set-up", "Show each setting and where it came from."),
    "completion": Verb("setup.completion", "Set-up", "Print a shell's completion script."),
}
ALIASES = {"list": "ls"}
# Of the options that may come before the verb. A secret that was taken for one would be printed.
_BEFORE_A_VALUE = ("--cache-dir", "--config", "--token", "--header", "-H")
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN. fetchd uses that token."
OTHERS_VERBS = {
    "download": "Run `fetchd get hf://org/name`.",
    "upload": "`fetchd push SOURCE DEST` publishes to a folder, a bucket or a registry.",
    "cache": "`fetchd ls`, `rm`, `prune` and `verify` work on the cache.",
    "auth": _LOG_IN,
    "login": _LOG_IN,
    "help": "Run `fetchd --help`, or `fetchd VERB --help`.",
    "version": "Run `fetchd --version`.",
}


class Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(VERBS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        verb = VERBS.get(ALIASES.get(cmd_name, cmd_name))
        if verb is None:
            return None
        module, name = verb.where.split(".")
        command: click.Command = getattr(
            importlib.import_module(f"fetchd.cli.commands.{module}"), name
        )
        command.short_help = verb.summary
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for section in dict.fromkeys(verb.section for verb in VERBS.values()):
            rows = [(f"{name:10}", v.summary) for name, v in VERBS.items() if v.section == section]
            with formatter.section(section):
                formatter.write_dl(rows)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in VERBS | ALIASES and not ctx.resilient_parsing:
            import difflib

            if args[0] in OTHERS_VERBS:
                hint = "" if _advice(args) else f" {OTHERS_VERBS[args[0]]}"
                raise UsageError(f"{args[0]!r} is not a command.{hint}")
            close = ["pull SOURCE"] if "/" in args[0] else difflib.get_close_matches(args[0], VERBS)
            hint = f" Did you mean `fetchd {close[0]}`?" if close else ""
            ctx.fail(f"{args[0]!r} is not a command.{hint}")
        return super().resolve_command(ctx, args)


@click.group(
    "fetchd",
    cls=Verbs,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="""\b
Examples:
  fetchd get hf://distilbert/distilgpt2
  fetchd show https://example.com/model.safetensors
  fetchd export hf://openai/whisper-tiny whisper/""",
)
@click.version_option(VERSION, "-V", "--version", message="%(prog)s %(version)s")
def command_line() -> None:
    """From the URL of a model checkpoint to tensors.

    A source is an http(s)://, hf://, s3://, gs://, oci:// or ollama:// URL, a path, or an id that
    `ls` printed. On the Hugging Face Hub it is hf://[datasets/]org/name[@revision][/path].
    `fetchd COMMAND --help` lists a command's options.
    """


def main() -> None:
    gc.set_threshold(50_000)  # Imports and manifests make many objects and next to no garbage.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Or numpy starts threads that only spin.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    exit_code = run(sys.argv[1:])
    gc.freeze()  # Spares the interpreter its last collections.
    sys.exit(exit_code)


def run(arguments: list[str]) -> int:
    output.advice.set(functools.partial(_advice, _verb_first(arguments)))
    try:
        return _dispatch(arguments)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # For the flush at exit.
        return BROKEN_PIPE
    except Exception as error:
        if os.environ.get("FETCHD_DEBUG"):
            raise
        failure = _explained(error)
        if "--exit-code" in arguments:  # Then 1 means that two checkpoints differ.
            failure.exit_code = max(failure.exit_code, UsageError.exit_code)
        output.report_error(failure, as_json="--json" in arguments)
        return failure.exit_code


def _dispatch(arguments: list[str]) -> int:
    """click's own `main` would turn Ctrl-C and a broken pipe into exit code 1."""
    if "_FETCHD_COMPLETE" in os.environ:
        command_line.main(prog_name="fetchd")
    try:
        with command_line.make_context("fetchd", _verb_first(arguments) or ["--help"]) as context:
            return command_line.invoke(context) or 0
    except click.exceptions.Exit as end:
        return end.exit_code


def _verb_first(arguments: list[str]) -> list[str]:
    """`fetchd --cache-dir DIR ls` means `fetchd ls --cache-dir DIR`."""
    place = 0
    while place < len(arguments) and arguments[place].startswith("-"):
        place += 2 if arguments[place] in _BEFORE_A_VALUE else 1
    if place >= len(arguments):
        return arguments
    return [arguments[place], *arguments[:place], *arguments[place + 1 :]]


def _advice(arguments: list[str]) -> str | None:
    """The command to run, if these arguments were typed as for `hf`."""
    from fetchd.cli import habits

    name, *rest = arguments or [""]
    if "/" in name and "://" not in name:  # The verb was left out.
        name, rest = "get", arguments
    context = click.Context(command_line)
    command = command_line.get_command(context, "get" if name == "download" else name)
    get = command_line.get_command(context, "get")
    if not (command and get):
        return None
    return habits.advice(command, get, rest, is_download=name == "download")


def _explained(error: Exception) -> FetchdError:
    if isinstance(error, FetchdError):
        return error
    if isinstance(error, click.UsageError):
        command = error.ctx.command_path if error.ctx else "fetchd"
        message = " ".join(output.masked(error.format_message()).split())
        if output.advice.get()():  # click's own guess at an option would contradict it.
            return UsageError(re.sub(r" \(?(Did you mean|Possible options).*", "", message))
        return UsageError(f"{message} See `{command} --help`.")
    if isinstance(error, OSError) and error.strerror:
        return FetchdError(f"{error.filename or 'Input or output failed'}: {error.strerror}.")
    # The text of an error that nobody foresaw may hold a secret.
    name = type(error).__name__
    return FetchdError(f"A bug in fetchd raised {name}. Set FETCHD_DEBUG=1 to see where.")
