"""`fetchd env`, which shows each setting and no secret, and `fetchd completion`."""

import os
import sys

import click
from click.shell_completion import get_completion_class

from fetchd.cli import output
from fetchd.cli.options import Invocation, verb
from fetchd.config import Credential, Settings, Watch, read_layers
from fetchd.config.layers import settings_files, variable_name
from fetchd.release import VERSION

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
HIDDEN = "***"
SIZES = ("max_size", "limit_rate")
SECRETS = ("token", "HF_TOKEN")
OTHERS_VARIABLES = (
    "HF_TOKEN",
    "HF_PROFILE",
    "HF_HOME",
    "HF_ENDPOINT",
    "HF_HUB_OFFLINE",
    "HF_HUB_DOWNLOAD_TIMEOUT",
    "HF_HUB_ETAG_TIMEOUT",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "AWS_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
)


@verb("env", "fetchd env", "fetchd env --json | jq -r .settings.cache_dir.value")
def env(invocation: Invocation) -> None:
    """Show each setting and where it came from. Secrets are masked."""
    settings = _settings(invocation)
    files = settings_files(invocation.config)
    variables = {name: _shown(name, os.environ[name]) for name in _others_variables()}
    if invocation.json:
        about = {"version": VERSION, "python": sys.version.split()[0]}
        output.print_json(about | {"files": files, "settings": settings, "variables": variables})
        return
    rows = [(name, _text(name, it["value"]), str(it["origin"])) for name, it in settings.items()]
    rows += [(name, str(value), "environment") for name, value in variables.items()]
    if invocation.quiet:
        output.print_lines(f"{name}={value}" for name, value, _ in rows)
        return
    output.print_table(["SETTING", "VALUE", "~FROM"], rows)
    listed = (f"{file}{'' if os.path.exists(file) else ' (absent)'}" for file in files)
    output.print_wrapped(["", f"fetchd {VERSION}. Settings files: {', '.join(listed)}"])


def _settings(invocation: Invocation) -> dict[str, dict[str, object]]:
    origins = {
        name: variable_name(name) if layer.origin == "environment" else layer.origin
        for layer in reversed(read_layers(invocation.config, **invocation.flags))
        for name in layer.values
    }
    return {
        name: {
            "value": _shown(name, getattr(invocation.settings, name)),
            "origin": origins.get(name, "default"),
        }
        for name in Settings.__struct_fields__
    }


def _others_variables() -> list[str]:
    return sorted(n for n in os.environ if n in OTHERS_VARIABLES or n.lower().endswith("_proxy"))


def _shown(name: str, value: object) -> object:
    match value:
        case str() if name in SECRETS:
            return HIDDEN
        case str():
            return output.masked(value)
        case tuple():
            return [_shown(name, item) for item in value]
        case Credential():
            return f"{output.masked(value.prefix)} ({', '.join(value.headers)})"
        case Watch():
            return output.masked(value.url)
    return value


def _text(name: str, value: object) -> str:
    match value:
        case None if name == "max_size":
            return "a fifth of the volume"
        case None | []:
            return "-"
        case bool():
            return str(value).lower()
        case int() if name in SIZES:
            return output.format_size(value)
        case list():
            return ", ".join(value)
        case float() | int() if name.endswith("_timeout"):
            return f"{value:g}s"
    return str(value)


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
        output.print_json({"script": script})
    else:
        click.echo(script)
