"""`fetchd show`: what a checkpoint holds, from its headers where the format allows."""

import itertools
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import Any

import click
import msgspec

from fetchd.cli import options, output
from fetchd.cli.options import Invocation, verb
from fetchd.cli.tree import tree_rows
from fetchd.errors import FormatError, UsageError
from fetchd.model.description import Description, FileInfo
from fetchd.model.graph import Edge, Graph, Node, Port
from fetchd.model.stats import Moments, Stats, pooled
from fetchd.model.summary import short_count
from fetchd.model.tensors import BLOCK_TYPES, DTYPES, TensorInfo
from fetchd.wording import counted, format_number, format_size

LONGEST_VALUE = 60
LONG_LIST = 40  # Of tensors. On a terminal, a longer one is shown as a tree.
MOST_LISTED = 12  # Of files and of ties. --json has them all.
FIGURES = ("nan", "inf", "min", "max", "mean", "std")  # In the order of the fields of Stats.
BINS = 10
BARS, ASCII_BARS = " ▁▂▃▄▅▆▇█", " .:-=+*#@"


@verb(
    "show",
    "fetchd show hf://distilbert/distilgpt2",
    "fetchd show model.safetensors --stats",
    "fetchd show https://example.com/model.json --graph",
    "fetchd show model.safetensors --json | jq .parameter_count",
)
@options.source_argument
@click.option(
    "--tree/--no-tree",
    default=None,
    help="Fold layers that are alike, as in layers.{0..31}.  [default: long lists on a terminal]",
)
@click.option(
    "--stats",
    is_flag=True,
    help="Read every value, and add NaN and inf counts, range, mean and deviation.",
)
@click.option("--graph", is_flag=True, help="Print the graph in place of the tensors.")
@options.selection_options
@options.origin_options
@options.transfer_options
def show(
    invocation: Invocation, source: str, tree: bool | None, stats: bool, graph: bool, **asked: Any
) -> None:
    """List a checkpoint's size, files and tensors, or its graph. Where it can, this reads headers
    alone, except with --stats.

    Every stored number counts as a parameter, buffers and scales too. Tied tensors count once.
    Range, mean and deviation are of the finite values: dequantized, and complex ones by magnitude.
    The histogram runs from the least to the greatest, and is of a sample of a large tensor.
    """
    from fetchd.cli.running import run_with_client

    if graph and (tree or stats):
        raise UsageError("--graph prints no tensors, so it takes neither --tree nor --stats.")
    is_terminal = sys.stdout.isatty()
    bins = BINS if stats and is_terminal and not (tree or invocation.json) else 0
    description = run_with_client(
        invocation,
        [source],
        lambda client, display: client.describe(
            source, stats=stats, bins=bins, on_event=display.tracker(source), **asked
        ),
    )
    if invocation.json:
        output.print_json(_report(description, graph))
    elif graph:
        _print_graph(description, invocation)
    elif invocation.quiet:
        output.print_lines(description.tensors)
    else:
        is_long = is_terminal and not stats and len(description.tensors) > LONG_LIST
        _print_tensors(description, as_tree=is_long if tree is None else tree)


def _report(description: Description, with_graph: bool) -> dict[str, object]:
    summary = description.summary
    tensors: dict[str, dict[str, object]] = {
        name: {"dtype": tensor.dtype, "shape": tensor.shape, "size": tensor.nbytes}
        for name, tensor in description.tensors.items()
    }
    for name, first in description.ties.items():
        tensors[name]["tied_to"] = first
    for name, stats in (description.stats or {}).items():
        tensors[name].update(zip(FIGURES, msgspec.structs.astuple(stats), strict=False))
    report: dict[str, object] = {
        "source": description.source,
        "source_format": description.format,
        "stale": description.stale,
        "commit": description.commit,
        "files": description.files,
        "metadata": description.metadata,
        "tensor_count": summary.tensor_count,
        "parameter_count": summary.parameter_count,
        "size": summary.size,
        "dtypes": summary.dtypes,
        "tensors": tensors,
    }
    return report | {"graph": description.graph} if with_graph else report


def _heading(description: Description) -> Iterator[str]:
    summary = description.summary
    facts = [description.format, counted(summary.tensor_count, "tensor"), format_size(summary.size)]
    if description.graph:
        facts.append(f"a graph of {counted(len(description.graph.nodes), 'node')}")
    yield description.source
    yield ", ".join(facts)
    exact, short = f"{summary.parameter_count:,}", short_count(summary.parameter_count)
    yield f"parameters: {exact}" + ("" if short == exact else f" ({short})")
    sizes = [f"{dtype} {format_size(share.size)}" for dtype, share in summary.dtypes.items()]
    yield from _listed("dtypes", sizes, most=len(DTYPES) + len(BLOCK_TYPES))
    yield from _listed("tied", [f"{name} = {first}" for name, first in description.ties.items()])
    yield from _listed("commit", [description.commit] if description.commit else [])
    files = sorted(description.files.items(), key=lambda each: each[1].is_side)
    yield from _listed("files", [_file(path, file) for path, file in files])
    if description.stats is not None:
        yield from _non_finite(description.stats)
    yield from _metadata_lines(description)
    yield ""


def _listed(title: str, items: list[str], most: int = MOST_LISTED) -> Iterator[str]:
    if items:
        more = f", and {len(items) - most:,} more" if items[most:] else ""
        yield f"{title}: {', '.join(items[:most])}{more}"


def _file(path: str, file: FileInfo) -> str:
    return path if file.size is None else f"{path} ({format_size(file.size)})"


def _non_finite(stats: Mapping[str, Stats]) -> Iterator[str]:
    names = [name for name, each in stats.items() if each.nan or each.inf]
    yield from _listed("NaN or inf", names or ["none"])
    yield from _listed("not checked", [name for name, each in stats.items() if each.nan is None])


def _metadata_lines(description: Description) -> Iterator[str]:
    """HDF5's groups have attributes of their own, and Keras 2 gives some to every layer."""
    metadata = description.metadata
    are_hdf5 = description.format in ("hdf5", "keras")
    of_groups = {key for key in metadata if are_hdf5 and key.startswith("/")}
    yield from (f"{k}: {short_text(value)}" for k, value in metadata.items() if k not in of_groups)
    if of_groups:
        yield f"--json has the attributes of {counted(len(of_groups), 'HDF5 object')} too"


def _print_graph(description: Description, invocation: Invocation) -> None:
    from fetchd.formats.tfjs.reader import GRAPH_ERROR

    if description.graph is None and (reason := description.metadata.get(GRAPH_ERROR)):
        message = f"fetchd cannot read the graph of {description.source}: {reason}."
        raise FormatError(f"{message} Its tensors can still be pulled.", url=description.source)
    if description.graph is None:
        invocation.tell(f"{description.source} holds no graph.")
    elif invocation.quiet:
        output.print_lines(description.graph.nodes)
    else:
        output.print_lines(_heading(description))
        output.print_lines(graph_lines(description.graph, description.tensors))


def _print_tensors(description: Description, *, as_tree: bool) -> None:
    tensors, stats = description.tensors, description.stats
    if as_tree:
        kinds = {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
        rows = [("  " * row.depth + row.label, row.names) for row in tree_rows(kinds)]
    else:
        rows = [(name, [name]) for name in tensors]
    columns: dict[str, Callable[[list[str]], str]] = {
        "DTYPE": lambda names: tensors[names[0]].dtype,
        "SHAPE": lambda names: str(list(tensors[names[0]].shape)),
    }
    if as_tree:
        columns[">COUNT"] = lambda names: f"{len(names):,}"
    columns[">SIZE"] = lambda names: format_size(sum(tensors[name].nbytes for name in names))
    figures = [] if stats is None else _figures_to_show(stats)
    headings = [f"?{heading}" if figures else heading for heading in columns]
    headings += ["HISTOGRAM" if each == "histogram" else f">{each.upper()}" for each in figures]

    def cells(label: str, names: list[str]) -> list[str]:
        if not names:
            return [label, *[""] * len(headings)]
        plain = [label, *(cell(names) for cell in columns.values())]
        return plain + _stats_cells(description, names, figures) if figures else plain

    output.print_wrapped(_heading(description))
    output.print_table(["NAME", *headings], itertools.starmap(cells, rows))


def _figures_to_show(stats: Mapping[str, Stats]) -> list[str]:
    """A terminal has no room for columns of zeros."""
    if not sys.stdout.isatty():
        return list(FIGURES)
    every = stats.values()
    optional = ("nan", "inf", "histogram")
    empty = [figure for figure in optional if not any(map(attrgetter(figure), every))]
    return [figure for figure in (*FIGURES, "histogram") if figure not in empty]


def _stats_cells(description: Description, names: list[str], figures: list[str]) -> list[str]:
    """A fold's figures are those of all its values together."""
    assert description.stats
    stats = description.stats[names[0]]
    if names[1:] and stats.nan is not None:
        size = math.prod(description.tensors[names[0]].shape)
        stats = pooled(Moments.of(description.stats[name], size) for name in names).stats()
    return [
        _bars(stats.histogram) if figure == "histogram" else format_number(getattr(stats, figure))
        for figure in figures
    ]


def _bars(counts: tuple[int, ...]) -> str:
    """Only an empty bin is blank."""
    bars = BARS if sys.stdout.encoding.lower().startswith("utf") else ASCII_BARS
    most = max((*counts, 1))
    return "".join(bars[math.ceil(count / most * (len(bars) - 1))] for count in counts)


def graph_lines(graph: Graph, tensors: Mapping[str, TensorInfo]) -> Iterator[str]:
    yield from (f"input   {_port(port)}" for port in graph.inputs)
    yield from (f"output  {_port(port)}" for port in graph.outputs)
    yield from ("", f"{counted(len(graph.nodes), 'node')}:")
    for node in graph.nodes.values():
        yield from _node_lines(node, tensors)
    for name, subgraph in graph.subgraphs.items():
        yield from ("", f"subgraph {name}:")
        yield from (line and f"    {line}" for line in graph_lines(subgraph, tensors))


def _node_lines(node: Node, tensors: Mapping[str, TensorInfo]) -> Iterator[str]:
    activation = f" -> {node.activation}" if node.activation else ""
    yield f"{node.name} = {node.op}({', '.join(map(_edge, node.inputs))}){activation}"
    for role, name in node.weights.items():
        tensor = tensors.get(name)
        yield f"    {role}: {name}" + (f"  {tensor.dtype} {list(tensor.shape)}" if tensor else "")
    already_shown = {"name": node.name, "activation": node.activation}
    attributes = [
        f"{key}={short_text(value)}"
        for key, value in node.attrs.items()
        if key not in node.weights and value not in (None, already_shown.get(key))
    ]
    yield from _wrapped(attributes)


def _wrapped(attributes: list[str], width: int = 100) -> Iterator[str]:
    line = ""
    for attribute in attributes:
        if line and len(line) + len(attribute) > width:
            yield line
            line = ""
        line += f"  {attribute}" if line else f"    {attribute}"
    if line:
        yield line


def _port(port: Port) -> str:
    text = _edge(Edge(port.name, port.index, output=port.output))
    if port.shape is not None:
        text += f"  [{', '.join('?' if size < 0 else str(size) for size in port.shape)}]"
    return text if port.alias in (None, port.name) else f"{text}  as {port.alias}"


def _edge(edge: Edge) -> str:
    result = "".join(f":{part}" for part in (edge.output, edge.index) if part)
    return f"{'^' if edge.control else ''}{edge.node}{result}"


def short_text(value: object) -> str:
    """A list that is cut, such as a vocabulary, tells its length."""
    start = value[:LONGEST_VALUE] if isinstance(value, list) else value
    text = value if isinstance(value, str) else msgspec.json.encode(start).decode()
    if len(text) <= LONGEST_VALUE:
        return text
    count = f" ({counted(len(value), 'item')})" if isinstance(value, list) else ""
    return f"{text[: LONGEST_VALUE - 3]}...{count}"
