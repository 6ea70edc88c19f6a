"""One graph type for TensorFlow.js and Hailo. fetchd describes graphs and never runs them."""

from typing import Any

import msgspec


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
