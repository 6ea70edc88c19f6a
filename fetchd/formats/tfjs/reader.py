"""TensorFlow.js: graph models, layers models and bare weight manifests.

The metadata is model.json without its topology, initializer and manifest. Its `optimizer_weights`
lists the tensors that are an optimizer's state.
"""

from typing import Any

import msgspec

from fetchd.formats.checks import GraphBudget, refuse_duplicates, storable
from fetchd.formats.tfjs import graphdef, keras
from fetchd.formats.tfjs.weights import OPTIMIZER_WEIGHTS, Group, Weight, plan_groups, read_groups
from fetchd.model.graph import Graph
from fetchd.model.plan import Annotations, ByteSource, Plan, Wanted
from fetchd.runtime.threads import in_thread, run_all

GRAPH_ERROR = "graph_error"  # The metadata key that says why a topology gave no graph.


async def read_tfjs(source: ByteSource, model: dict[str, Any], wanted: Wanted) -> Plan:
    manifest = model.get("weightsManifest")
    groups = await in_thread(lambda: read_groups([] if manifest is None else manifest, source.url))
    weights = [weight for group in groups for weight in group.weights]
    touched, skipped = await in_thread(lambda: _choose(groups, wanted, source.url))

    # The graph is read on a thread while the shards answer.
    jobs: list[Any] = [
        plan_groups(source, touched),
        in_thread(lambda: _annotate(model, weights)),
    ]
    planned, annotations = await run_all(jobs)
    unwanted = set(skipped)
    tensors = [tensor for tensor in planned if tensor.info.name not in unwanted]
    return Plan("tfjs", source, tensors, skipped, annotations)


def _choose(groups: list[Group], wanted: Wanted, url: str) -> tuple[list[Group], list[str]]:
    """The groups that hold a wanted weight, and the names that are not wanted."""
    names = [weight.info.name for group in groups for weight in group.weights]
    refuse_duplicates(names, url)
    chosen = set(filter(wanted, names))
    touched = [group for group in groups if any(w.info.name in chosen for w in group.weights)]
    return touched, [name for name in names if name not in chosen]


def _annotate(model: dict[str, Any], weights: list[Weight]) -> Annotations:
    model = storable({key: value for key, value in model.items() if key != "weightsManifest"})
    metadata = {k: v for k, v in model.items() if k not in ("modelTopology", "modelInitializer")}
    if optimizer := [weight.info.name for weight in weights if weight.is_optimizer]:
        metadata[OPTIMIZER_WEIGHTS] = optimizer
    try:
        graph = _read_graph(model, [w.info.name for w in weights if not w.is_optimizer])
    except (ValueError, msgspec.ValidationError) as error:  # The weights do not depend on it.
        graph, metadata[GRAPH_ERROR] = None, str(error)
    return Annotations(metadata, graph, model or None)


def _read_graph(model: dict[str, Any], weight_names: list[str]) -> Graph | None:
    topology = model.get("modelTopology")
    if topology is None:
        return None
    budget = GraphBudget(model, weight_names)
    if isinstance(topology, dict) and "node" in topology:
        return graphdef.read_graph(model, set(weight_names), budget)
    return keras.read_graph(topology, weight_names, budget)
