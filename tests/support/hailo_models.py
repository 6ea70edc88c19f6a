"""Made-up Hailo models, as loose files and as archives."""

import io
import tarfile

import numpy as np

from tests.support.checkpoints import random_tensors
from tests.support.tfjs_models import encoded

NPZ_SUFFIXES = (".npz", ".fpo.npz", ".q.npz")
STATES = {
    "hailo_model": ".npz",
    "fp_optimized_model": ".fpo.npz",
    "quantized_model": ".q.npz",
    "compiled_model": ".q.npz",
}


def network(scope="net/"):
    def layer(kind, inputs, outputs, **params):
        return {
            "type": kind,
            "input": [scope + name for name in inputs],
            "output": [scope + name for name in outputs],
            "input_shapes": [[-1, 8, 8, 4]] * max(len(inputs), 1),
            "output_shapes": [[-1, 8, 8, 4]] * max(len(outputs), 1),
            "params": params,
        }

    layers = {
        "in": layer("input_layer", [], ["conv1"]),
        "conv1": layer("conv", ["in"], ["split"], activation="relu", strides=[1, 2, 2, 1]),
        "split": layer("feature_splitter", ["conv1"], ["act", "conv2"]),
        "act": layer("activation", ["split"], ["conv2"], activation="sigmoid"),
        "conv2": layer("conv", ["act", "split"], ["out"], activation="linear"),
        "out": layer("output_layer", ["conv2"], []),
    }
    layers = {scope + name: layer for name, layer in layers.items()}
    return {"name": "net", "net_params": {"version": "1.0"}, "layers": layers}


def weights(suffix):
    """Each of the npz files has values of its own."""
    shapes = {
        "net/conv1/kernel:0": (3, 3, 4, 4),
        "net/conv1/bias:0": (4,),
        "net/conv2/kernel:0": (1, 1, 4, 4),
        "net/conv2/layer_params/output_scales:0": (4,),
        "params_kind": (),
    }
    return random_tensors(shapes, seed=NPZ_SUFFIXES.index(suffix))


def npz_bytes(tensors):
    np.savez(buffer := io.BytesIO(), **tensors)
    return buffer.getvalue()


def model_files(state="hailo_model", scope="net/"):
    return {
        "net.metadata.json": {"state": state, "hn": "net.hn", "sdk_version": "3.26.0"},
        "net.hn": network(scope),
        **{f"net{suffix}": npz_bytes(weights(suffix)) for suffix in NPZ_SUFFIXES},
    }


def har_bytes(files, mode="w", prefix="", **options):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode, **options) as tar:
        for name, data in encoded(files).items():
            member = tarfile.TarInfo(prefix + name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()
