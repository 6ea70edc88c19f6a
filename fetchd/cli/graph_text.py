"""A graph as text: a line for each node, with its weights and attributes beneath."""

from collections.abc import Iterator, Mapping

import msgspec

from fetchd.cli.output import counted
from fetchd.model.graph import Edge, Graph, Node, Port
from fetchd.model.tensors import TensorInfo

LONGEST_VALUE = 60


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
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    return text if len(text) <= LONGEST_VALUE else f"{text[: LONGEST_VALUE - 3]}..."
