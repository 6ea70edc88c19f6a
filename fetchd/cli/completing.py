"""Shell completion: the script that a shell loads, and the names that it offers."""

import click
from click.shell_completion import CompletionItem, get_completion_class

from fetchd.cli.options import Invocation, verb
from fetchd.cli.output import print_json
from fetchd.config import load_settings
from fetchd.errors import FetchdError, printable

# bash ends a word at each colon, so click's own script would see a URL in pieces.
BASH_WHOLE_WORDS = """
_fetchd_whole_words() {
    local line=${COMP_LINE:0:COMP_POINT} COMP_WORDS COMP_CWORD
    read -ra COMP_WORDS <<< "$line"
    [[ $line == *' ' ]] && COMP_WORDS+=('')
    COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
    _fetchd_completion "$@"
    local word=${COMP_WORDS[COMP_CWORD]}
    COMPREPLY=("${COMPREPLY[@]#"${word%"${word##*:}"}"}")
}
complete -o nosort -F _fetchd_whole_words fetchd"""


@verb(
    "completion",
    "fetchd completion bash > ~/.local/share/bash-completion/completions/fetchd",
    "fetchd completion fish > ~/.config/fish/completions/fetchd.fish",
    'eval "$(fetchd completion zsh)"',
)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
def completion(invocation: Invocation, shell: str) -> None:
    """Print the script that completes verbs, options, cached sources and ids."""
    root = click.get_current_context().find_root()
    completer = get_completion_class(shell)
    assert completer is not None
    script = completer(root.command, {}, "fetchd", "_FETCHD_COMPLETE").source()
    script += BASH_WHOLE_WORDS if shell == "bash" else ""
    if invocation.json:
        print_json({"script": script})
    else:
        click.echo(script)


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
