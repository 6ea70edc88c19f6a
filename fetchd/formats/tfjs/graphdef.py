"""The graph of a TensorFlow.js graph model. What is not understood raises ValueError.

Converters have written two dialects. The newer has strings in base64 and types by name. The older
has lists of byte values and types by number, and spells out every empty list.

Attributes become plain values: text (byte values if it is not UTF-8), numbers, "DT_FLOAT", shapes
as lists, and functions by name. The subgraphs are the library's functions and "modelInitializer".
"""

import base64
import re
import reprlib
from collections.abc import Callable, Container, Iterable
from typing import Any

import msgspec

from fetchd.formats.checks import GraphBudget, storable
from fetchd.model.graph import Edge, Graph, Node, Port, by_name, check_edges

_TYPE_NAMES = (  # In the order of TensorFlow's DataType.
    "INVALID FLOAT DOUBLE INT32 UINT8 INT16 INT8 STRING COMPLEX64 INT64 BOOL QINT8 QUINT8 QINT32 "
    "BFLOAT16 QINT16 QUINT16 UINT16 COMPLEX128 HALF RESOURCE VARIANT UINT32 UINT64"
)
_TYPES = {
    base + number: f"DT_{name}{suffix}"
    for number, name in enumerate(_TYPE_NAMES.split())
    for base, suffix in ((0, ""), (100, "_REF"))
}

INITIALIZER = "modelInitializer"

_EDGE = re.compile(r"(\^?)([^:]+)(?::(\w+))??(?::([0-9]{1,9}))?")
_FUSED_ACTIVATIONS = {
    "Relu": "relu",
    "Relu6": "relu6",
    "Elu": "elu",
    "Prelu": "prelu",
    "LeakyRelu": "leakyrelu",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
    "GeluApproximate": "gelu_approximate",
    "GeluExact": "gelu",
}


class _Axis(msgspec.Struct):
    size: int | str = 0  # Protobuf leaves out a zero.


class _Shape(msgspec.Struct, rename="camel"):
    dim: list[_Axis] = []
    unknown_rank: bool = False


class _Function(msgspec.Struct):
    name: str


def read_attr(attr: dict[str, Any]) -> Any:
    for kind, value in attr.items():
        if kind == "list":
            return _list(value)
        if kind in _READERS:
            return _READERS[kind](value)
    if attr:
        raise ValueError(f"The attribute {reprlib.repr(attr)} is of an unknown kind")
    return None


def read_shape(value: Any) -> list[int] | None:
    shape = msgspec.convert(value, _Shape)
    # Sizes below -1 are TensorFlow's symbols for unknown axes.
    return None if shape.unknown_rank else [max(_integer(axis.size), -1) for axis in shape.dim]


def _list(value: Any) -> list[Any]:
    lists = msgspec.convert(value, dict[str, list[Any]])
    return [read_attr({kind: item}) for kind, items in lists.items() for item in items]


def _string(value: Any) -> str | list[int]:
    if isinstance(value, str):
        data = base64.b64decode(value, validate=True)
    else:
        data = bytes(msgspec.convert(value, list[int]))
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


def _integer(value: Any) -> int:
    number = int(value) if isinstance(value, str) else value
    if type(number) is not int or not -(2**63) <= number < 2**63:
        raise ValueError(f"{reprlib.repr(value)} is not a 64-bit integer")
    return number


def _float(value: Any) -> Any:
    return storable(float(msgspec.convert(value, float | str)))


def _type(value: Any) -> str | int:
    name: str | int = msgspec.convert(value, str | int)
    return _TYPES.get(name, name) if isinstance(name, int) else name


def _tensor(value: Any) -> dict[str, Any]:
    """Usually a dtype and a shape alone, the values being the weight named after the node."""
    fields = dict(msgspec.convert(value, dict[str, Any]))
    dtype, shape = _type(fields.pop("dtype", 0)), read_shape(fields.pop("tensorShape", {}))
    return {"dtype": dtype, "shape": shape} | {key: item for key, item in fields.items() if item}


_READERS: dict[str, Callable[[Any], Any]] = {
    "s": _string,
    "i": _integer,
    "f": _float,
    "b": lambda value: msgspec.convert(value, bool),
    "type": _type,
    "shape": read_shape,
    "tensor": _tensor,
    "func": lambda value: msgspec.convert(value, _Function).name,
    "placeholder": lambda value: msgspec.convert(value, str),
}


class _NodeDef(msgspec.Struct):
    name: str
    op: str
    input: list[str] = []
    attr: dict[str, dict[str, Any]] = {}


class _Argument(msgspec.Struct):
    name: str


class _OpDef(msgspec.Struct, rename="camel"):
    name: str
    input_arg: list[_Argument] = []
    output_arg: list[_Argument] = []


class _FunctionDef(msgspec.Struct, rename="camel"):
    signature: _OpDef
    node_def: list[_NodeDef] = []
    ret: dict[str, str] = {}


class _Library(msgspec.Struct):
    function: list[_FunctionDef] = []


class _GraphDef(msgspec.Struct):
    node: list[_NodeDef] = []
    library: _Library | None = None


class _TensorInfo(msgspec.Struct, rename="camel"):
    name: str
    tensor_shape: dict[str, Any] | None = None


class _Signature(msgspec.Struct):
    inputs: dict[str, _TensorInfo] = {}
    outputs: dict[str, _TensorInfo] = {}


def read_graph(model: dict[str, Any], weight_names: Container[str], budget: GraphBudget) -> Graph:
    graph = _read_graph_def(model["modelTopology"], _read_signature(model), weight_names, budget)
    if model.get(INITIALIZER):
        signature = msgspec.convert(model.get("initializerSignature") or {}, _Signature)
        graph.subgraphs[INITIALIZER] = _read_graph_def(
            model[INITIALIZER], signature, weight_names, budget
        )
    return graph


def _read_signature(model: dict[str, Any]) -> _Signature:
    older = model.get("userDefinedMetadata")  # Where it has one, TensorFlow.js prefers this.
    signature = older.get("signature") if isinstance(older, dict) else None
    return msgspec.convert(signature or model.get("signature") or {}, _Signature)


def _read_graph_def(
    value: Any, signature: _Signature, weight_names: Container[str], budget: GraphBudget
) -> Graph:
    definition = msgspec.convert(value, _GraphDef)
    nodes = by_name(budget.spend(_read_node(node, weight_names)) for node in definition.node)
    inputs = _signed_ports(signature.inputs, nodes, budget) or [
        _port(Edge(name), nodes) for name, node in nodes.items() if _is_placeholder(node)
    ]
    consumed = {edge.node for node in nodes.values() for edge in node.inputs}
    outputs = _signed_ports(signature.outputs, nodes, budget) or [
        _port(Edge(name), nodes) for name in nodes if name not in consumed
    ]
    functions = {
        function.signature.name: _read_function(function, weight_names, budget)
        for function in (definition.library or _Library()).function
    }
    return check_edges(Graph(nodes, inputs, outputs, subgraphs=functions))


def _read_function(
    function: _FunctionDef, weight_names: Container[str], budget: GraphBudget
) -> Graph:
    signature = function.signature
    nodes = by_name(budget.spend(_read_node(node, weight_names)) for node in function.node_def)
    inputs = [Port(argument.name) for argument in signature.input_arg]
    outputs = [
        budget.spend(_port(_read_edge(function.ret.get(argument.name, "")), nodes, argument.name))
        for argument in signature.output_arg
    ]
    return check_edges(Graph(nodes, inputs, outputs, signature.name))


def _read_node(node: _NodeDef, weight_names: Container[str]) -> Node:
    attrs = {key: read_attr(attr) for key, attr in node.attr.items()}
    weights = {"value": node.name} if node.op == "Const" and node.name in weight_names else {}
    inputs = [_read_edge(text) for text in node.input]
    return Node(node.name, node.op, inputs, attrs, weights, _fused_activation(attrs))


def _fused_activation(attrs: dict[str, Any]) -> str | None:
    match attrs.get("fused_ops"):
        case [*_, str(last)]:
            return _FUSED_ACTIVATIONS.get(last)
    return None


def _read_edge(text: str) -> Edge:
    """Read "n", "n:2", "^n", or inside a function "n:output:0"."""
    match = _EDGE.fullmatch(text)
    if match is None:
        raise ValueError(f"{text!r} does not name a node's output")
    control, node, output, index = match.groups()
    return Edge(node, int(index or 0), bool(control), output)


def _is_placeholder(node: Node) -> bool:
    return node.op.startswith("Placeholder")


def _signed_ports(
    tensors: dict[str, _TensorInfo], nodes: dict[str, Node], budget: GraphBudget
) -> list[Port]:
    ports: Iterable[Port] = (
        budget.spend(_port(_read_edge(tensor.name), nodes, alias, tensor.tensor_shape))
        for alias, tensor in tensors.items()
    )
    return [port for port in ports if port.name in nodes]  # Converters prune unused inputs.


def _port(
    edge: Edge, nodes: dict[str, Node], alias: str | None = None, stated_shape: Any = None
) -> Port:
    node = nodes.get(edge.node)
    shape = None
    if stated_shape is not None:
        shape = read_shape(stated_shape)
    elif node is not None and _is_placeholder(node):
        shape = msgspec.convert(node.attrs.get("shape"), list[int] | None)
    return Port(edge.node, None if shape is None else tuple(shape), edge.index, edge.output, alias)
