"""One graph type for TensorFlow.js and Hailo. fetchd describes graphs and never runs them."""

from collections.abc import Iterable
from typing import Any

import msgspec

_MAX_ROLE_PARTS = 8  # "forward_lstm/lstm_cell/kernel" has three.


class Edge(msgspec.Struct, frozen=True, omit_defaults=True):
    """An input of a node: output `index` of `node`, or with `control` only an ordering."""

    node: str
    index: int = 0
    control: bool = False
    output: str | None = None  # TensorFlow functions name an output, and `index` counts within it.


class Node(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    op: str
    inputs: list[Edge] = []
    attrs: dict[str, Any] = {}
    weights: dict[str, str] = {}  # A weight's role ("kernel") to its tensor's name.
    activation: str | None = None


class Port(msgspec.Struct, frozen=True, omit_defaults=True):
    """An input or an output of the graph, named as an edge would name it."""

    name: str
    shape: tuple[int, ...] | None = None  # -1 for an unknown axis, None for an unknown rank.
    index: int = 0
    output: str | None = None
    alias: str | None = None  # What callers of the model call it, as in a signature.


class Graph(msgspec.Struct, frozen=True, omit_defaults=True):
    nodes: dict[str, Node]
    inputs: list[Port]
    outputs: list[Port]
    name: str | None = None
    subgraphs: dict[str, "Graph"] = {}  # Functions, the initializer and nested models, by name.


def by_name(nodes: Iterable[Node]) -> dict[str, Node]:
    """Raises ValueError, as the checks below do: readers decide what a bad graph means."""
    named: dict[str, Node] = {}
    for node in nodes:
        if named.setdefault(node.name, node) is not node:
            raise ValueError(f"Two nodes are named {node.name!r}")
    return named


def check_edges(graph: Graph) -> Graph:
    """Every edge and every output must come from a node or an input."""
    known = graph.nodes.keys() | {port.name for port in graph.inputs}
    taken = [edge.node for node in graph.nodes.values() for edge in node.inputs]
    for name in (*taken, *(port.name for port in graph.outputs)):
        if name not in known:
            raise ValueError(f"The graph takes the result of {name!r}, which it does not hold")
    return graph


def read_port_shape(axes: object) -> tuple[int, ...] | None:
    """From a JSON list, in which an unknown axis is null or negative."""
    sizes: list[int | None] | None = msgspec.convert(axes, list[int | None] | None)
    return None if sizes is None else tuple(-1 if n is None else max(n, -1) for n in sizes)


def weights_under(layers: Iterable[str], tensors: Iterable[str]) -> dict[str, dict[str, str]]:
    """Sort tensors named "layer/role" by layer. Both parts may hold slashes: the longest wins."""
    found: dict[str, dict[str, str]] = {layer: {} for layer in layers}
    for name in tensors:
        layer = name
        for _ in range(min(name.count("/"), _MAX_ROLE_PARTS)):
            layer = layer.rpartition("/")[0]
            if layer in found:
                found[layer][name[len(layer) + 1 :].removesuffix(":0")] = name
                break
    return found
