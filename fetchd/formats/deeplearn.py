"""deeplearn.js and ml5: a manifest.json, and one headerless float32 file for each variable."""

from typing import Any

from fetchd.formats.json_values import checked_path, whole_axes
from fetchd.formats.parsing import check_tensor_count, checked_info, checked_name, malformed
from fetchd.model.plan import Piece, Plan, PlannedTensor, Wanted
from fetchd.model.source import ByteSource
from fetchd.model.tensors import TensorInfo


def is_variable(value: object) -> bool:
    return isinstance(value, dict) and ("filename" in value or "shape" in value)


def read_deeplearn(source: ByteSource, manifest: dict[str, Any], wanted: Wanted) -> Plan:
    """The manifest implies every size, so planning costs no request."""
    url = source.url
    check_tensor_count(len(manifest), url)
    tensors, skipped = [], []
    files: dict[str, tuple[Piece]] = {}  # Variables that share a file share its download.
    for name, variable in manifest.items():
        if not wanted(name):
            skipped.append(checked_name(name, url))
            continue
        filename, info = _read_variable(name, variable, url)
        pieces = files.get(filename)
        if pieces is None:
            pieces = (Piece(source.sibling(filename, size=info.nbytes), 0, info.nbytes),)
            files[filename] = pieces
        elif pieces[0].stop != info.nbytes:
            raise malformed(url, "it shares its file with a variable of another size", name)
        tensors.append(PlannedTensor(info, pieces))
    return Plan("deeplearn", source, tensors, skipped)


def _read_variable(name: str, variable: object, url: str) -> tuple[str, TensorInfo]:
    if not isinstance(variable, dict) or "shape" not in variable or "filename" not in variable:
        raise malformed(url, 'it needs a "filename" and a "shape"', checked_name(name, url))
    info = checked_info(name, "float32", whole_axes(variable["shape"]), url)
    if variable.get("dtype", "float32") != "float32":
        raise malformed(url, "it states a dtype other than float32, the format's only one", name)
    return checked_path(variable["filename"], url, name), info
