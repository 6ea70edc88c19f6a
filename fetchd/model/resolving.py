"""Finds tensors and parameters by the names that a graph uses for them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from fetchd.errors import NotFoundError, UsageError
from fetchd.model.graph import Edge, Graph, Node

T = TypeVar("T")

_PASSES_ITS_INPUT_ON = frozenset({"Identity", "Enter", "Snapshot", "StopGradient"})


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
    constant = _constant_behind(scope, edges[input])
    if constant is None:
        return default
    name = constant.weights.get("value", constant.name)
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
        if node.op == "Const":
            return node
        if node.op not in _PASSES_ITS_INPUT_ON or not node.inputs:
            break
        edge = node.inputs[0]
    return None
