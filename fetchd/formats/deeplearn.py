"""deeplearn.js and ml5: a manifest.json, and one headerless float32 file for each variable."""

from typing import Any

from fetchd.errors import FormatError
from fetchd.formats.parsing import checked_info
from fetchd.model.plan import Piece, Plan, PlannedTensor, Wanted
from fetchd.model.source import ByteSource
from fetchd.model.tensors import TensorInfo


def is_variable(value: object) -> bool:
    return isinstance(value, dict) and ("filename" in value or "shape" in value)


def read_deeplearn(source: ByteSource, manifest: dict[str, Any], wanted: Wanted) -> Plan:
    """The manifest implies every size, so planning costs no request."""
    url = source.url
    tensors, skipped = [], []
    files: dict[str, tuple[Piece]] = {}  # Variables that share a file share its download.
    for name, variable in manifest.items():
        if not wanted(name):
            skipped.append(name)
            continue
        filename, info = _read_variable(name, variable, url)
        pieces = files.get(filename)
        if pieces is None:
            pieces = (Piece(source.sibling(filename, size=info.nbytes), 0, info.nbytes),)
            files[filename] = pieces
        elif pieces[0].stop != info.nbytes:
            raise _malformed(name, url, f"shares {filename!r} with a variable of another size")
        tensors.append(PlannedTensor(info, pieces))
    return Plan("deeplearn", source, tensors, skipped)


def _read_variable(name: str, variable: object, url: str) -> tuple[str, TensorInfo]:
    if not isinstance(variable, dict) or "shape" not in variable:
        raise _malformed(name, url, 'has no "shape"')
    filename = variable.get("filename")
    if not filename or not isinstance(filename, str):
        raise _malformed(name, url, 'has no "filename"')
    if variable.get("dtype", "float32") != "float32":
        raise _malformed(name, url, "states a dtype other than float32, the format's only one")
    return filename, checked_info(name, "float32", variable["shape"], url)


def _malformed(name: str, url: str, problem: str) -> FormatError:
    message = f"Variable {name!r} in {url} {problem}. Export the checkpoint again."
    return FormatError(message, url=url, variable=name)
