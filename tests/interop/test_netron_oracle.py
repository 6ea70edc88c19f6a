"""The Hailo reader against Netron's, which runs under Node."""

import importlib.util
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.hailo_models import STATES, har_bytes, model_files
from tests.support.sources import materialise
from tests.support.tfjs_models import plan_of

pytestmark = pytest.mark.interop


@pytest.fixture(scope="module")
def netron(tmp_path_factory):
    """A copy of the PyPI package, marked so that Node takes its scripts as modules."""
    folder = tmp_path_factory.mktemp("netron")
    installed = Path(importlib.util.find_spec("netron").origin).parent
    shutil.copytree(installed, folder, dirs_exist_ok=True)
    (folder / "package.json").write_text('{"type": "module"}')
    return folder


def as_netron_has_it(plan):
    """Netron keeps only a few kinds of weight."""
    graph, metadata, values = plan.annotations.graph, plan.annotations.metadata, materialise(plan)
    nodes = {
        name: {
            "inputs": [edge.node for edge in node.inputs],
            "activation": node.activation,
            "weights": {
                role: values[tensor].hex()
                for role, tensor in node.weights.items()
                if role in ("kernel", "bias")
            },
        }
        for name, node in graph.nodes.items()
    }
    return {
        "format": f"Hailo Archive v{metadata['sdk_version']}",
        "state": metadata["state"],
        "inputs": [list(port.shape) for port in graph.inputs],
        "outputs": [list(port.shape) for port in graph.outputs],
        "nodes": nodes,
    }


@pytest.mark.parametrize("entry", ["net.har", "packed.har", "net.hn", "net.metadata.json"])
@pytest.mark.parametrize("state", STATES)
async def test_netron_sees_the_same_graph_and_weights(tmp_path, netron, state, entry):
    files = model_files(state)
    files |= {"net.har": har_bytes(files), "packed.har": har_bytes(files, "w:gz")}
    plan = await plan_of(tmp_path, {entry: files[entry]} | files)
    command = ["node", Path(__file__).with_name("netron_oracle.js"), netron, tmp_path / entry]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert as_netron_has_it(plan) == json.loads(done.stdout)
