"""Turns a failed command line that was typed as for `hf` into the one that fetchd takes."""

import os
import posixpath
import re
import shlex
from dataclasses import dataclass, field

import click
from msgspec.structs import replace

from fetchd.errors import UsageError
from fetchd.model.manifest import is_glob, looks_like_files
from fetchd.origins.hub import names
from fetchd.origins.hub.names import HubName
from fetchd.origins.source import parse_source
from fetchd.wording import masked

# The options of `hf download` that take a value, and then those that take none.
_VALUED = (
    *("--revision", "--repo-type", "--type", "--local-dir", "--include", "--exclude", "--token"),
    *("--profile", "--max-workers", "--format", "--local-dir-use-symlinks"),
    "--only",  # That of `get`, which other verbs lack.
)
_IDLE = ("--no-force-download", "--no-dry-run", "--no-truncate", "--resume-download")
_SWITCHES = ("--force-download", *_IDLE)
_RENAMED = {"--force-download": "--refresh", "--max-workers": "--connections"}
_AS_FILES = {"--include": "--with", "--only": "--with", "--exclude": "--without"}
_SECRETS = {
    "--token": "Put the token in HF_TOKEN, or run `hf auth login`.",
    "--profile": "Put the profile's name in HF_PROFILE.",
    "--header": "Add your --header again.",
}
_NO_SOURCES = ("out", "destination", "path", "shell")  # Arguments, by their names.
_USUAL_FILES = "It takes one set of weights with its config and tokenizer; --with '*' takes all."
_MORE_FILES = "To get the model's usual files as well, write --with in place of --only."


@dataclass
class _Line:
    """A command line, taken apart."""

    command: click.Command
    words: list[str] = field(default_factory=list)
    options: list[list[str]] = field(default_factory=list)  # A flag, with its value if it has one.
    remarks: list[str] = field(default_factory=list)

    def values(self, *flags: str) -> list[str]:
        return [value for flag, *values in self.options if flag in flags for value in values]

    def take(self, *flags: str) -> list[str]:
        values = self.values(*flags)
        self.options = [option for option in self.options if option[0] not in flags]
        return values

    def text(self) -> str:
        options = (word for option in self.options for word in option)
        words = [*map(masked, self.words), *(masked(w) if "://" in w else w for w in options)]
        return shlex.join(["fetchd", self.command.name or "", *words])


def advice(
    command: click.Command, get: click.Command, arguments: list[str], *, is_download: bool = False
) -> str | None:
    """What to run in place of `command` with these arguments. None if they show no habit.

    `is_download`: they are those of `hf download`, so the first is a repository whatever it is.
    """
    line = _parsed(command, arguments)
    own = _options_of(command)
    is_mistyped = any(each[0] not in (*own, *_VALUED, *_SWITCHES) for each in line.options)
    if not line.words or (is_mistyped and not is_download):
        return None
    is_plain = not is_download and all(flag in own for flag, *_ in line.options)
    if is_plain and any(map(_is_in_a_folder, filter(_on_hub, line.words))):
        return None  # More likely a mistyped path than a stranger's repository.
    for flag in _SECRETS:  # A secret is never printed.
        line.remarks += [_SECRETS[flag] for _ in line.take(flag)]
    typed = line.text()
    hub = _on_hub(line.words[0], is_download)
    if hub and command.name in ("get", "pull") and (is_download or _asks_for_files(line)):
        line.command = get
        _as_download(line, hub)
    else:
        _respell(line)
    _translate_options(line)
    if line.text() == typed and not (is_download or set(line.remarks) - {_SECRETS["--header"]}):
        return None
    return " ".join([f"Run `{line.text()}`.", *dict.fromkeys(line.remarks)])


def _options_of(command: click.Command) -> dict[str, click.Option]:
    own = (each for each in command.params if isinstance(each, click.Option))
    return {flag: option for option in own for flag in option.opts}


def _parsed(command: click.Command, arguments: list[str]) -> _Line:
    line, own, rest = _Line(command), _options_of(command), iter(arguments)
    for word in rest:
        if word == "--":
            line.words += rest
        elif not word.startswith("-"):
            line.words.append(word)
        else:
            flag, _, value = word.partition("=") if word[1:2] == "-" else (word[:2], "", word[2:])
            has_value = not own[flag].is_flag if flag in own else flag in _VALUED
            flag = "--header" if flag == "-H" else flag
            line.options.append([flag, value or next(rest, "")] if has_value else [flag])
    return line


def _on_hub(word: str, is_certain: bool = False) -> HubName | None:
    """The place on the Hub that a word names, or was meant to."""
    try:
        if is_certain and "://" not in word:
            has_owner = "/" in word
            link = f"{names.DEFAULT_ENDPOINT}/{word}/tree/main"
            return names.maybe_bare(word) or (
                names.parse_uri(f"hf://{word}") if has_owner else names.maybe_link(link)
            )
        source = parse_source(word)
        uri = source.url if source.kind == "hub" else source.meant
        return names.parse_uri(uri) if uri else None
    except UsageError:
        return None


def _is_in_a_folder(word: str) -> bool:
    return os.path.isdir(os.path.dirname(word))


def _is_file_name(word: str) -> bool:
    """Of a file in the repository before it, as opposed to one more source."""
    is_elsewhere = "://" in word or word.startswith((".", "/", "~")) or os.path.lexists(word)
    is_bare_name = bool(re.fullmatch(r"[A-Z]+", word))  # LICENSE
    return not is_elsewhere and (looks_like_files(word) or word.endswith("/") or is_bare_name)


def _asks_for_files(line: _Line) -> bool:
    globs = line.values("--include", "--exclude")
    if not all(map(_is_file_name, line.words[1:])):
        return False
    selects_files = line.command.name == "get" or any(map(looks_like_files, globs))
    return bool(line.words[1:] or line.values("--local-dir") or (globs and selects_files))


def _with_options(line: _Line, hub: HubName) -> HubName:
    for kind in line.values("--repo-type", "--type"):
        hub = replace(hub, kind=f"{kind.strip().lower().removesuffix('s')}s")
    for revision in filter(None, line.values("--revision")):
        hub = replace(hub, revision=revision.strip())
    return hub


def _as_download(line: _Line, hub: HubName) -> None:
    """`hf download` takes just the files that are named, and keeps their paths in --local-dir."""
    hub = _with_options(line, hub)
    only = [*filter(None, [hub.path]), *line.words[1:], *line.take("--include")]
    without = line.take("--exclude")
    is_one_file = len(only) == 1 and not (is_glob(only[0]) or only[0].endswith("/") or without)
    path = only.pop() if is_one_file else ""
    added = [["--only", each] for each in only] + [["--without", each] for each in without]
    if only and hub.kind == "models":
        line.remarks.append(_MORE_FILES)
    elif not (path or only or line.values("--with", "--only")):
        if hub.kind == "models":
            line.remarks.append(_USUAL_FILES)
        else:
            added.insert(0, ["--with", "*"])
    for folder in line.take("--local-dir")[-1:]:
        added.append(["-o", posixpath.join(os.path.expanduser(folder) or ".", path)])
    line.words, line.options = [hub.uri(path)], added + line.options


def _respell(line: _Line) -> None:
    """The verb stays, and each source gets its hf:// and its revision."""
    slots = [each for each in line.command.params if isinstance(each, click.Argument)]
    takes_one = len(slots) == 1 and slots[0].nargs == 1
    for place, word in enumerate(line.words):
        slot = slots[min(place, len(slots) - 1)] if slots else None
        if slot and slot.name not in _NO_SOURCES and (hub := _on_hub(word)):
            meant = _with_options(line, hub)
            if takes_one and len(line.words) == 2 and not hub.path and _is_file_name(line.words[1]):
                meant = replace(meant, path=line.words.pop())
            if meant != hub or "://" not in word:
                line.words[place] = meant.uri(meant.path)
            if line.command.name == "diff" and hub == _on_hub(line.words[-1]):
                line.take("--revision")  # It is to be compared with the usual one.
    if line.command.name == "export" and len(line.words) == 1:
        line.words += [posixpath.join(each, "") for each in line.take("--local-dir")[-1:]]
    elif "-o" in _options_of(line.command):
        line.options += [["-o", posixpath.join(each, "")] for each in line.take("--local-dir")]


def _translate_options(line: _Line) -> None:
    own, typed = _options_of(line.command), line.options
    line.options = []
    is_on_hub = any(map(_on_hub, line.words))
    for flag, *value in typed:
        if flag == "--format" and value[0] in ("json", "quiet"):
            line.options.append([f"--{value[0]}"])
        elif flag in ("--include", "--exclude") and flag in own and looks_like_files(value[0]):
            line.remarks.append(f"It needs no {flag} to find the weights.")
        elif flag in own:
            line.options.append([flag, *value])
        elif (other := (_RENAMED | _AS_FILES).get(flag)) in own:
            line.options.append([other, *value])
            line.remarks += ["That takes the model's usual files too."] * (other == "--with")
        elif flag not in _IDLE and not (is_on_hub and flag in _VALUED and flag != "--local-dir"):
            line.remarks.append(f"That leaves out {flag}, which does not apply.")
