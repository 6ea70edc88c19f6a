"""What people write today in place of fetchd. Run as `python peers.py JOB ARGUMENT...`.

Each job imports only what it needs, since its process is timed whole.
"""

import io
import json
import os
import sys


def savez(folder):
    """After curl has fetched a deeplearn.js checkpoint into `folder`."""
    import numpy as np

    with open(f"{folder}/manifest.json") as file:
        manifest = json.load(file)
    tensors = {
        name: np.fromfile(f"{folder}/{spec['filename']}", "<f4").reshape(spec["shape"])
        for name, spec in manifest.items()
    }
    np.savez("model.npz", **tensors)


def convert(path):
    """npz to safetensors."""
    import numpy as np
    from safetensors.numpy import save_file

    save_file(dict(np.load(path)), "out.safetensors")


def _floats(path):
    """Each tensor in turn. numpy computes slowly with halves, and overflows, so they are cast."""
    if "bfloat16" in path:
        import ml_dtypes  # noqa: F401
    from safetensors import safe_open

    file = safe_open(path, "numpy")
    return file.keys(), lambda name: file.get_tensor(name).astype("float32", copy=False)


def stats(path):
    import numpy as np

    names, get = _floats(path)
    report = {}
    for name in names:
        values, nan, inf = get(name), 0, 0
        if not (is_finite := np.isfinite(values)).all():
            nan, inf = int(np.isnan(values).sum()), int(np.isinf(values).sum())
            values = values[is_finite]
        figures = values.min(), values.max(), values.mean(), values.std()
        report[name] = [nan, inf, *map(float, figures)]
    print(json.dumps(report))


def diff(before, after):
    import numpy as np

    (old, get_old), (new, get_new) = _floats(before), _floats(after)
    changed = {}
    for name in sorted({*old} & {*new}):
        a, b = get_old(name), get_new(name)
        if count := np.count_nonzero(a != b):
            changed[name] = [count / a.size, float(np.abs(a - b).max())]
    print(json.dumps([sorted({*new} - {*old}), sorted({*old} - {*new}), changed]))


def read(reader, url):
    """From a URL to C-order arrays in this machine's byte order. Nothing is checked or flushed."""
    import numpy as np

    tensors = globals()[f"_read_{reader}"](np, url)
    tensors = [np.ascontiguousarray(array, array.dtype.newbyteorder("=")) for array in tensors]
    assert tensors


def _download(url):
    from urllib.request import urlretrieve

    return urlretrieve(url, os.path.basename(url))[0]


def _download_beside(url, names):
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(8) as pool:  # As many as huggingface_hub's snapshot_download has.
        return list(pool.map(_download, [f"{os.path.dirname(url)}/{name}" for name in names]))


def _download_json(url):
    with open(_download(url)) as file:
        return json.load(file)


def _read_deeplearn(np, url):
    specs = _download_json(url).values()
    paths = _download_beside(url, [spec["filename"] for spec in specs])
    return [np.fromfile(p, "<f4").reshape(s["shape"]) for p, s in zip(paths, specs, strict=True)]


def _read_tfjs(np, url):
    (group,) = _download_json(url)["weightsManifest"]
    data = np.concatenate(
        [np.fromfile(path, "u1") for path in _download_beside(url, group["paths"])]
    )
    offset = 0
    for spec in group["weights"]:
        packed = spec.get("quantization")
        values = np.frombuffer(data, "u1" if packed else "<f4", np.prod(spec["shape"]), offset)
        offset += values.nbytes
        yield (values * packed["scale"] + packed["min"]).astype("f4") if packed else values


def _read_safetensors(np, url):
    from safetensors.numpy import load_file

    return load_file(_download(url)).values()


def _read_sharded(np, url):
    from safetensors.numpy import load_file

    paths = _download_beside(url, set(_download_json(url)["weight_map"].values()))
    return [array for path in paths for array in load_file(path).values()]


def _read_npz(np, url):
    return np.load(_download(url)).values()


def _read_pytorch(np, url):
    import torch

    return [tensor.numpy() for tensor in torch.load(_download(url)).values()]


def _read_gguf(np, url):
    import gguf

    return [tensor.data for tensor in gguf.GGUFReader(_download(url)).tensors]


def _read_onnx(np, url):
    import onnx

    return map(onnx.numpy_helper.to_array, onnx.load(_download(url)).graph.initializer)


def _read_hdf5(np, url):
    return _datasets(_download(url))


def _read_keras(np, url):
    """As Keras does it, but without importing Keras or building the model."""
    import zipfile

    with zipfile.ZipFile(_download(url)) as archive:
        return _datasets(io.BytesIO(archive.read("model.weights.h5")))


def _datasets(file):
    import h5py

    found = []
    with h5py.File(file) as opened:
        opened.visititems(lambda _, each: found.append(each))
        return [each[()] for each in found if isinstance(each, h5py.Dataset)]


def _read_flax(np, url):
    from flax.serialization import msgpack_restore

    with open(_download(url), "rb") as file:
        return msgpack_restore(file.read()).values()


def _read_bundle(np, url):
    import tensorflow as tf

    _download(url.replace(".index", ".data-00000-of-00001"))
    reader = tf.train.load_checkpoint(f"./{_download(url).removesuffix('.index')}")
    return list(map(reader.get_tensor, reader.get_variable_to_shape_map()))


def _read_tflite(np, url):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(_download(url))
    return [interpreter.get_tensor(each["index"]) for each in interpreter.get_tensor_details()]


def _read_ann1(np, url):
    with open(_download(url), "rb") as file:
        for _ in range(np.fromfile(file, "<u4", 3)[1]):
            file.read(np.fromfile(file, "<u4", 1)[0])
            *shape, count = np.fromfile(file, "<u4", np.fromfile(file, "<u4", 1)[0] + 1)
            yield np.fromfile(file, "<f4", count).reshape(shape)
            file.read(4)


def _read_idx(np, url):
    import gzip

    with gzip.open(_download(url)) as file:
        data = file.read()
    return [np.frombuffer(data, "u1", offset=16).reshape(np.frombuffer(data, ">u4", 3, 4))]


def _read_har(np, url):
    import tarfile

    with tarfile.open(_download(url)) as archive:
        json.load(archive.extractfile("net.hn"))
        return list(np.load(io.BytesIO(archive.extractfile("net.npz").read())).values())


def _read_archive(np, url):
    import shutil

    from safetensors.numpy import load_file

    if url.endswith(".zst") and sys.version_info < (3, 14):
        from backports.zstd import register_shutil

        register_shutil()
    shutil.unpack_archive(_download(url))
    return load_file("model.safetensors").values()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
