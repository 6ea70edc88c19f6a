"""One graph type for TensorFlow.js and Hailo. fetchd describes graphs and never runs them."""

from typing import Any

import msgspec


class Edge(msgspec.Struct, frozen=True, omit_defaults=True):
    """An input of a node: output `index` of `node`, or with `control` only an ordering."""

    node: str
    index: int = 0
    control: bool = False


class Node(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    op: str
    inputs: list[Edge] = []
    attrs: dict[str, Any] = {}
    weights: dict[str, str] = {}  # A weight's role ("kernel") to its tensor's name.
    activation: str | None = None


class Port(msgspec.Struct, frozen=True):
    """An input or an output of the graph."""

    name: str
    shape: tuple[int, ...] | None = None  # -1 for an unknown axis, None for an unknown rank.


class Graph(msgspec.Struct, frozen=True):
    nodes: dict[str, Node]
    inputs: list[Port]
    outputs: list[Port]
