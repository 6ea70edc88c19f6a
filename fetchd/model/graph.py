"""One graph type for TensorFlow.js, ONNX and Hailo, and the lookup of tensors and parameters in it.

fetchd describes graphs and never runs them.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import msgspec

from fetchd.errors import NotFoundError, UsageError
from fetchd.wording import ShortRepr, counted, examples

T = TypeVar("T")

_MAX_ROLE_PARTS = 8  # "forward_lstm/lstm_cell/kernel" has three.
_PASSES_ITS_INPUT_ON = frozenset({"Identity", "Enter", "Snapshot", "StopGradient"})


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


class Graph(ShortRepr, msgspec.Struct, frozen=True, omit_defaults=True):
    nodes: dict[str, Node]
    inputs: list[Port]
    outputs: list[Port]
    name: str | None = None
    subgraphs: dict[str, "Graph"] = {}  # Functions, the initializer and nested models, by name.

    def __repr__(self) -> str:
        inputs = examples([port.name for port in self.inputs])
        outputs = examples([port.name for port in self.outputs])
        sizes = f"{counted(len(self.nodes), 'node')}, {counted(len(self.subgraphs), 'subgraph')}"
        return f"<Graph: {sizes}, inputs [{inputs}], outputs [{outputs}]>"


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


class UnknownNameError(NotFoundError, KeyError):
    """A checkpoint is a dict, so a name that it lacks is a KeyError too."""

    __str__ = NotFoundError.__str__  # KeyError's would put the message in quotes.


def resolve(tensors: Mapping[str, T], name: str, contexts: Iterable[str] = ()) -> T:
    """Find "name", "name:0" or "^name"; first as "name-context", the contexts innermost first."""
    contexts = [contexts] if isinstance(contexts, str) else contexts
    node = name.removeprefix("^").removesuffix(":0")
    in_context = [f"{node}-{context}" if context else node for context in contexts]
    for candidate in (*in_context, name, node, f"{node}:0"):
        if candidate in tensors:
            return tensors[candidate]
    raise UnknownNameError(f"The checkpoint has no tensor {name!r}.", variable=name)


def param(
    graph: Graph | None,
    tensors: Mapping[str, Any],
    node: str,
    *,
    attr: str | None = None,
    input: int | None = None,  # noqa: A002
    default: Any = None,
) -> Any:
    """A node's attribute `attr`, or else the value of its constant `input`, or else `default`."""
    if attr is None and input is None:
        raise UsageError("param needs attr=, input= or both.")
    scope = _scope_of(graph, node)
    found = scope.nodes[node]
    if attr is not None and attr in found.attrs:
        return found.attrs[attr]
    edges = [edge for edge in found.inputs if not edge.control]
    if input is None or not -len(edges) <= input < len(edges):
        return default
    name = edges[input].node  # In ONNX an input may be a tensor, with no node of its own.
    if constant := _constant_behind(scope, edges[input]):
        name = constant.weights.get("value", constant.name)
    elif name in scope.nodes or name not in found.weights.values():
        return default
    if name not in tensors:  # The default would be a wrong answer: the graph has its own.
        message = f"Input {input} of {node!r} is the constant {name!r}, which was not loaded."
        raise UnknownNameError(message, variable=name)
    return tensors[name].tolist()


def _scope_of(graph: Graph | None, node: str) -> Graph:
    """The graph that holds `node`: the main one, or else the only subgraph that does."""
    if graph is None:
        raise UnknownNameError(f"The checkpoint has no graph, so no node {node!r}.", variable=node)
    if node in graph.nodes:
        return graph
    holders = [subgraph for subgraph in _subgraphs(graph) if node in subgraph.nodes]
    if not holders:
        message = f"The graph has no node {node!r}; `fetchd show --graph` lists them."
        raise UnknownNameError(message, variable=node)
    if len(holders) > 1:
        message = f"Several subgraphs have a node {node!r}. Look it up in graph.subgraphs."
        raise UsageError(message, variable=node)
    return holders[0]


def _subgraphs(graph: Graph) -> Iterator[Graph]:
    for subgraph in graph.subgraphs.values():
        yield subgraph
        yield from _subgraphs(subgraph)


def _constant_behind(graph: Graph, edge: Edge) -> Node | None:
    for _ in graph.nodes:  # No path is longer, unless it is a cycle.
        node = graph.nodes.get(edge.node)
        if node is None or edge.index or edge.control:
            break
        if node.op in ("Const", "Constant"):
            return node
        if node.op not in _PASSES_ITS_INPUT_ON or not node.inputs:
            break
        edge = node.inputs[0]
    return None
