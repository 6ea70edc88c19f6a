"""`fetchd export`: a checkpoint as a file of the user's own."""

from typing import Any

import click

from fetchd.cli import options, output
from fetchd.cli.options import Invocation, verb


@verb(
    "export",
    "fetchd export https://example.com/model.json model.safetensors",
    "fetchd export model.safetensors half.npz --dtype float16",
    "fetchd export hf://distilbert/distilgpt2 distilgpt2",
)
@options.source_argument
@click.argument("out", type=click.Path(readable=False))
@click.option(
    "--format",
    type=click.Choice(["npz", "ann1", "safetensors"], case_sensitive=False),
    help="What to write.  [default: by OUT's suffix]",
)
@click.option("--dtype", metavar="TYPE", help="Cast the floats, to float16 or bfloat16, say.")
@click.option(
    "--overflow",
    type=click.Choice(["inf", "saturate"], case_sensitive=False),
    help="What a value too large for --dtype becomes: infinite, or the type's largest.  "
    "[default: it is refused]",
)
@options.selection_options
@options.origin_options
@options.download_options
def export(invocation: Invocation, source: str, out: str, **asked: Any) -> None:
    """Write a checkpoint to OUT, and print its path.

    OUT's suffix picks the format. A name without one is a folder that from_pretrained loads, with
    model.safetensors, the config and the tokenizer. For DIR/, the path of the weights is printed.

    In a folder, weights named adapter_model or diffusion_pytorch_model keep that name, and
    config.json follows --dtype. Other files stay. A folder with an index of other shards is
    refused. Weights of the same name are replaced. A side file of yours that is replaced is kept as
    NAME.backup-*.

    OUT is a local path, and a failed export leaves it as it was. A warning names any metadata or
    graph that the format cannot hold. --dtype leaves integers alone.
    """
    from fetchd.cli.running import run_with_client

    path = run_with_client(
        invocation,
        [source],
        lambda client, display: client.export(
            source, out, on_event=display.tracker(source), **asked
        ),
    )
    if invocation.json:
        output.print_json({"path": path})
    else:
        output.print_path(path)
