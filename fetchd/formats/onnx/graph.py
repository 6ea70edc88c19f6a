"""An ONNX model's graphs: the tensors that they hold, under unique names, and their nodes.

ONNX's edges name values. Here an edge names the node that makes the value, or else an input or a
tensor.

Where several graphs use a tensor's name, the main graph keeps it and the others get their path in
front, as in "If_0/then_branch/k". A tensor in the attribute of any node but a Constant is not read.
"""

import struct
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping
from typing import Any

from fetchd.formats import protobuf
from fetchd.formats.checks import GraphBudget, check_limit, malformed, storable
from fetchd.formats.cursor import Cursor
from fetchd.formats.onnx.messages import Message, last
from fetchd.formats.onnx.tensors import DTYPE_NAMES, dtype_of, split_strings
from fetchd.model.graph import Edge, Graph, Node, Port
from fetchd.model.tensors import STRING

_OWN_DOMAINS = ("", "ai.onnx")
# By an attribute's type, its field. A writer may leave out a zero or an empty list.
_FIELDS = {1: "f", 2: "i", 3: "s", 6: "floats", 7: "ints", 8: "strings"}
_ZEROS = {"f": bytes(4), "i": bytes(1), "s": bytes(4)}
_TENSOR_FIELDS = ("t", "sparse_tensor", "tensors", "sparse_tensors")
# How a Constant's plain attribute would lie in a tensor.
_AS_TENSOR = {
    "f": ("float32", "float_data"),
    "i": ("int64", "int64_data"),
    "s": (STRING, "string_data"),
}
_MAX_NAME_CHARACTERS = 1024  # Of the path to a subgraph, which each of its tensors may repeat.


class Scope:
    """The main graph, a function, or a graph in an attribute."""

    def __init__(self, message: Message, path: str, url: str) -> None:
        check_limit("subgraph's path length", len(path), _MAX_NAME_CHARACTERS, url)
        self._message, self._path, self._url = message, path, url
        initializers = [(last(each, "name"), each) for each in message.get("initializer", ())]
        initializers += [
            (last(last(each, "values", {}), "name"), each)
            for each in message.get("sparse_initializer", ())
        ]
        self._own = {name for name, _ in initializers}
        self._contents: list[tuple[str, Message] | Scope] = [*initializers]
        self._nodes = self._named_nodes()
        self._children: dict[str, Scope] = {}
        self._constants: dict[str, str] = {}  # By node, its tensor's name.
        for name, node in self._nodes.items():
            is_constant = _operator(node) == "Constant" and "output" in node
            for attribute in node.get("attribute", ()):
                for key, graph in _graphs_in(attribute, name):
                    self.add(key, graph)
                if is_constant and (tensor := self._as_tensor(attribute)) is not None:
                    self._constants[name] = node["output"][0]
                    self._contents.append((node["output"][0], tensor))

    def add(self, key: str, message: Message) -> None:
        if key in self._children:
            raise malformed(self._url, f"two of its subgraphs are {key[:200]!r}")
        self._children[key] = Scope(message, f"{self._path}{key}/", self._url)
        self._contents.append(self._children[key])

    def _named_nodes(self) -> dict[str, Message]:
        """A node's name is optional and may repeat. Its first output's then stands in."""
        nodes: dict[str, Message] = {}
        values = self._own | {name for name, _ in self._ports("input")}
        for number, node in enumerate(self._message.get("node", ())):
            names = (last(node, "name"), *node.get("output", ())[:1])
            name = next((n for n in names if n and n not in nodes and n not in values), None)
            name = name or f"{last(node, 'op_type')}#{number}"
            if nodes.setdefault(name, node) is not node:
                raise malformed(self._url, f"two of its nodes are named {name[:200]!r}")
        return nodes

    def _ports(self, field: str) -> Iterator[tuple[str, tuple[int, ...] | None]]:
        for port in self._message.get(field, ()):
            if isinstance(port, str):  # A function's have no types.
                yield port, None
                continue
            shape = last(last(last(port, "type", {}), "tensor_type", {}), "shape", None)
            axes = (max(last(axis, "dim_value", -1), -1) for axis in (shape or {}).get("dim", ()))
            yield last(port, "name"), None if shape is None else tuple(axes)

    def _held(self) -> Iterator[tuple["Scope", str, Message]]:
        for each in self._contents:
            yield from each._held() if isinstance(each, Scope) else [(self, *each)]

    def repeated_names(self) -> set[str]:
        """Sibling branches and functions may each use a name."""
        counts = Counter(name for _, name, _ in self._held())
        return {name for name, count in counts.items() if count > 1}

    def _full_name(self, name: str, repeated: set[str]) -> str:
        return self._path + name if name in repeated else name

    def tensors(self, repeated: set[str]) -> Iterator[tuple[str, Message]]:
        return ((scope._full_name(name, repeated), each) for scope, name, each in self._held())

    def graph(self, repeated: set[str], budget: GraphBudget, outer: ChainMap[str, Any]) -> Graph:
        """`outer` has the values of the graphs around: each one's Edge, or its tensor's name."""
        inputs = [
            Port(name, shape) for name, shape in self._ports("input") if name not in self._own
        ]
        values = outer.new_child({port.name: Edge(port.name) for port in inputs})
        values.update((name, self._full_name(name, repeated)) for name in self._own)
        for name, node in self._nodes.items():
            outputs = enumerate(node.get("output", ()))
            values.update((value, Edge(name, index)) for index, value in outputs if value)
        nodes = {name: self._node(name, values, repeated, budget) for name in self._nodes}
        ports = []
        for name, shape in self._ports("output"):
            edge = _edge(values, name)
            ports.append(budget.spend(Port(edge.node, shape, edge.index, alias=name)))
        subgraphs = {
            budget.spend(key): child.graph(repeated, budget, values)
            for key, child in self._children.items()
        }
        return Graph(nodes, inputs, ports, last(self._message, "name") or None, subgraphs)

    def _node(
        self, name: str, values: Mapping[str, Any], repeated: set[str], budget: GraphBudget
    ) -> Node:
        node = self._nodes[name]
        if name in self._constants:
            value = self._full_name(self._constants[name], repeated)
            return budget.spend(Node(name, "Constant", weights={"value": value}))
        edges, weights = [], {}
        for position, value in enumerate(node.get("input", ())):
            edges.append(budget.spend(_edge(values, value)))
            if isinstance(values.get(value), str):
                weights[f"input {position}"] = edges[-1].node
        attrs = {last(each, "name"): self._value(each, name) for each in node.get("attribute", ())}
        return Node(name, _operator(node), edges, attrs, weights)

    def _value(self, attribute: Message, node: str) -> Any:
        if "omitted" in attribute:
            return f"<{last(attribute, 'omitted'):,} bytes>"
        if "ref_attr_name" in attribute:
            return f"@{last(attribute, 'ref_attr_name')}"
        if keys := [key for key, _ in _graphs_in(attribute, node)]:
            return keys[0] if "g" in attribute else keys
        if tensors := [each for field in _TENSOR_FIELDS for each in attribute.get(field, ())]:
            return " ".join(
                f"<{dtype_of(last(each, 'values', each))} {each.get('dims', [])}>"
                for each in tensors
            )
        if not (field := _plain_field(attribute)):
            return None
        items = self._items(attribute, field)
        return items if len(field) > 1 else items[-1]

    def _items(self, attribute: Message, field: str) -> list[Any]:
        data, url = _plain_bytes(attribute, field), self._url
        if field.startswith("s"):
            return [each.decode(errors="backslashreplace") for each in split_strings(data)]
        if field.startswith("i"):
            return list(protobuf.integers(Cursor(data, url), protobuf.DELIMITED, len(data)))
        if len(data) % 4:
            raise malformed(url, "one of its attributes holds part of a float")
        return list(storable(list(struct.unpack(f"<{len(data) // 4}f", data))))

    def _as_tensor(self, attribute: Message) -> Message | None:
        """A Constant's value. In a function it may have none, and take the caller's."""
        if tensors := attribute.get("t") or attribute.get("sparse_tensor"):
            tensor: Message = tensors[-1]
            return tensor
        if "ref_attr_name" in attribute or not (field := _plain_field(attribute)):
            return None
        dtype, typed = _AS_TENSOR[field[0]]
        return {
            "data_type": [DTYPE_NAMES.index(dtype)],
            "dims": [len(self._items(attribute, field))] if len(field) > 1 else [],
            typed: [_plain_bytes(attribute, field)],
        }


def _operator(node: Message) -> str:
    domain, name = last(node, "domain"), last(node, "op_type")
    return str(name) if domain in _OWN_DOMAINS else f"{domain}.{name}"


def _plain_field(attribute: Message) -> str | None:
    """The name of a single value's field is one letter."""
    present = (field for field in _FIELDS.values() if field in attribute)
    return _FIELDS.get(last(attribute, "type", 0)) or next(present, None)


def _plain_bytes(attribute: Message, field: str) -> bytes:
    return bytes(last(attribute, field, b"")) or _ZEROS.get(field, b"")


def _graphs_in(attribute: Message, node: str) -> Iterator[tuple[str, Message]]:
    if "g" in attribute:
        yield f"{node}/{last(attribute, 'name')}", last(attribute, "g")
    for number, graph in enumerate(attribute.get("graphs", ())):
        yield f"{node}/{last(attribute, 'name')}/{number}", graph


def _edge(values: Mapping[str, Any], name: str) -> Edge:
    """An optional input that is left out has an empty name."""
    found = values.get(name, name)
    return found if isinstance(found, Edge) else Edge(found)
