"""Hailo: a .har archive, or its files lying loose with the .hn or .metadata.json as main file.

The metadata names the graph, and its state says which of the model's npz files goes with it.

No real .har or npz was available, so archives are tested on made-up ones, against Netron's reader.

A node's attributes are its layer's `params`, `input_shapes`, `output_shapes` and `original_names`.
The checkpoint's metadata has `state`, `sdk_version`, the rest of that file, and `net_params`.
"""

import functools
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from fetchd.errors import NotFoundError
from fetchd.formats.checks import (
    GraphBudget,
    checked_path,
    fetch_json,
    malformed,
    storable,
    unless_absent,
)
from fetchd.formats.npz.reader import read_npz
from fetchd.formats.tar import open_tar
from fetchd.model.graph import Edge, Graph, Node, Port, check_edges, read_port_shape, weights_under
from fetchd.model.plan import Annotations, ByteSource, Plan, Wanted
from fetchd.runtime.threads import in_thread

_METADATA = ".metadata.json"
_DEFAULT_NPZ = ".npz"
_NPZ_BY_STATE = {
    "fp_optimized_model": ".fpo.npz",
    "quantized_model": ".q.npz",
    "compiled_model": ".q.npz",
}
_MAIN_FILE_SUFFIX = re.compile(r"(\.native|\.fp|\.metadata)?\.[^.]*\Z", re.IGNORECASE)

_Beside = Callable[[str], ByteSource]  # The file of this name beside the main file.


class _HnLayer(msgspec.Struct):
    type: str
    input: list[str] = []
    output: list[str] = []  # One for each consumer, even where they all take the same result.
    input_shapes: list[Any] = []
    output_shapes: list[Any] = []
    original_names: list[Any] | None = None
    params: dict[str, Any] | None = None


class _Network(msgspec.Struct):
    """A .hn file."""

    layers: dict[str, _HnLayer]
    name: str | None = None
    net_params: dict[str, Any] = {}


async def read_loose(source: ByteSource, document: Any, wanted: Wanted) -> Plan:
    return await _read_model(
        source, source.name, document, functools.partial(source.sibling, literal=True), wanted
    )


async def read_har(source: ByteSource, head: bytes, wanted: Wanted) -> Plan:
    members = (await open_tar(source)).members
    folder, main_name = posixpath.split(_main_member(list(members), source.url))

    in_any_case = {path.lower(): member for path, member in members.items()}
    opened = []

    def beside(name: str) -> ByteSource:
        path = posixpath.normpath(posixpath.join(folder, name))
        member = members.get(path) or in_any_case.get(path.lower())
        if member is None:
            raise NotFoundError(f"{source.url} has no member {name!r}.", url=source.url)
        opened.append(name)
        return member

    document = await fetch_json(beside(main_name))
    plan = await _read_model(source, main_name, document, beside, wanted)
    if (strays := _ending(members, ".npz")) and not _ending(opened, ".npz"):
        reason = f"nothing says that {strays[0]} holds the weights of {main_name}"
        raise malformed(source.url, f"{reason}. Unpack it, and pull that file or rename it")
    return plan


def _is_metadata(document: Any) -> bool:
    return isinstance(document, dict) and all(
        isinstance(document.get(key), str) for key in ("state", "hn")
    )


def _ending(names: Iterable[str], *suffixes: str) -> list[str]:
    return [name for name in names if name.lower().endswith(suffixes)]


def _main_member(names: list[str], url: str) -> str:
    ending = functools.partial(_ending, names)
    candidates = ending(_METADATA)
    if not candidates:
        if ending(".hn") and ending(*_NPZ_BY_STATE.values()):
            raise malformed(
                url, f"it lacks the {_METADATA} that says which of its npz files to use"
            )
        variants = set(ending(".native.hn", ".fp.hn"))
        candidates = [name for name in ending(".hn") if name not in variants] or ending(".hn")
    if len(candidates) > 1:
        reason = f"it holds several models ({', '.join(candidates[:5])}). Unpack it and name one"
        raise malformed(url, reason)
    return candidates[0]


async def _read_model(
    source: ByteSource, main_name: str, document: Any, beside: _Beside, wanted: Wanted
) -> Plan:
    async def json_beside(name: str) -> Any:
        return document if name == main_name else await fetch_json(beside(name))

    async def weights_in(name: str) -> Plan:
        return await read_npz(beside(name), b"", wanted)

    model = _MAIN_FILE_SUFFIX.sub("", main_name)
    if _is_metadata(document):
        metadata = document
        if not main_name.lower().endswith(_METADATA):  # It was saved under a name of its own.
            model = _MAIN_FILE_SUFFIX.sub("", checked_path(metadata["hn"], source.url))
    else:
        metadata = await unless_absent(json_beside(model + _METADATA))

    if metadata is None:  # Then only the weights from before optimization are known to fit.
        is_optimized = main_name.lower().endswith(".fp.hn")
        weights = None if is_optimized else await unless_absent(weights_in(model + _DEFAULT_NPZ))
        return await in_thread(lambda: _plan(source, document, {}, weights))
    if not _is_metadata(metadata):
        raise malformed(source.url, f'{model}{_METADATA} needs a "state" and an "hn"')
    network = await json_beside(checked_path(metadata["hn"], source.url))
    npz_name = model + _NPZ_BY_STATE.get(metadata["state"].strip().lower(), _DEFAULT_NPZ)
    try:
        weights = await weights_in(npz_name)
    except NotFoundError as error:
        message = f"The model's state, {metadata['state']!r}, calls for {npz_name!r}. {error}"
        raise NotFoundError(message, url=error.url, status=error.status) from None
    return await in_thread(lambda: _plan(source, network, metadata, weights))


def _plan(source: ByteSource, document: Any, metadata: Any, weights: Plan | None) -> Plan:
    tensors, skipped = (weights.tensors, weights.skipped) if weights else ([], [])
    names = sorted([*(tensor.info.name for tensor in tensors), *skipped])
    try:
        network = msgspec.convert(storable(document), _Network)
        graph = _read_graph(network, names)
    except (ValueError, msgspec.ValidationError) as error:
        raise malformed(source.url, f"its Hailo graph is malformed ({error})") from None
    annotations = Annotations({"net_params": network.net_params} | storable(metadata), graph)
    return Plan("hailo", source, tensors, skipped, annotations)


def _read_graph(network: _Network, tensor_names: list[str]) -> Graph:
    """Raises ValueError where the layers do not connect."""
    budget = GraphBudget(network, tensor_names)
    weights, edges = _weights_by_layer(network, tensor_names, budget), _edges_by_layer(network)
    graph = Graph({}, [], [], network.name)
    for name, layer in network.layers.items():
        if layer.type == "input_layer":
            graph.inputs.append(Port(name, _shape(layer.output_shapes, 0)))
        elif layer.type == "output_layer":
            graph.outputs.extend(
                budget.spend(
                    Port(edge.node, _shape(layer.input_shapes, at), edge.index, alias=name)
                )
                for at, edge in enumerate(edges[name])
            )
        else:
            attrs, activation = _attrs(layer), _activation(layer)
            graph.nodes[name] = Node(
                name, layer.type, edges[name], attrs, weights[name], activation
            )
    return check_edges(graph)


def _shape(shapes: list[Any], position: int) -> tuple[int, ...] | None:
    return read_port_shape(shapes[position]) if position < len(shapes) else None


def _attrs(layer: _HnLayer) -> dict[str, Any]:
    return (layer.params or {}) | {
        "input_shapes": layer.input_shapes,
        "output_shapes": layer.output_shapes,
        "original_names": layer.original_names or [],
    }


def _activation(layer: _HnLayer) -> str | None:
    name = (layer.params or {}).get("activation")
    is_fused = layer.type != "activation" and isinstance(name, str) and name not in ("linear", "")
    return name if is_fused else None


def _edges_by_layer(network: _Network) -> dict[str, list[Edge]]:
    """Only a splitter has several results: one for each of the consumers that it lists."""
    results: dict[tuple[str, str], list[int]] = {}
    for name, layer in network.layers.items():
        if layer.type.endswith("splitter") or layer.type == "demux":
            for index, consumer in enumerate(layer.output):
                results.setdefault((name, consumer), []).append(index)
    taken: Counter[tuple[str, str]] = Counter()

    def edge(producer: str, consumer: str) -> Edge:
        indices = results.get((producer, consumer), [0])
        taken[producer, consumer] += 1
        return Edge(producer, indices[min(taken[producer, consumer], len(indices)) - 1])

    layers = network.layers.items()
    return {name: [edge(producer, name) for producer in layer.input] for name, layer in layers}


def _weights_by_layer(
    network: _Network, tensor_names: Iterable[str], budget: GraphBudget
) -> dict[str, dict[str, str]]:
    """A tensor is "net/layer/role:0". Older graphs leave "net/" off their layers' names."""
    scoped = {name: budget.spend(f"{network.name}/{name}") for name in network.layers}
    found = weights_under([*scoped, *scoped.values()], tensor_names)
    return {name: found[name] or found[in_scope] for name, in_scope in scoped.items()}
