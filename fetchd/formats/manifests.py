"""Checkpoints whose main file is JSON. Its content tells the format, and so the reader.

The two simplest are read here. A deeplearn.js manifest names one headerless float32 file for each
variable, and some of ml5's manifests only point to another.
"""

import posixpath
from collections import deque
from typing import Any
from urllib.parse import unquote

import msgspec

from fetchd.errors import FormatError
from fetchd.formats.checks import (
    check_json_size,
    check_tensor_count,
    checked_info,
    checked_name,
    checked_path,
    fetch_json,
    malformed,
    no_checkpoint,
    parse_json,
    storable,
    unless_absent,
    whole_axes,
)
from fetchd.formats.index import is_index, read_index
from fetchd.formats.local import piece
from fetchd.formats.sniff import looks_like_manifest
from fetchd.model.impostors import NoCheckpointError
from fetchd.model.limits import MAX_POINTERS
from fetchd.model.plan import Annotations, ByteSource, Piece, Plan, PlannedTensor, Wanted
from fetchd.model.tensors import TensorInfo
from fetchd.runtime.spans import DiskSpan
from fetchd.runtime.threads import in_thread, in_turns


async def read_json(source: ByteSource, head: bytes, wanted: Wanted) -> Plan:
    size = await source.size()
    try:
        check_json_size(size, source.url)
        data = head + await source.read(len(head), size) if len(head) < size else head
        document = await in_thread(lambda: parse_json(data, source.url))
    except FormatError as error:
        if looks_like_manifest(head):
            raise
        raise NoCheckpointError(str(error), url=source.url) from None  # Any text can start so.
    if _is_index_of_hdf5(document):
        from fetchd.formats.keras import read_shards

        plan = await read_shards(source, document, wanted)
    elif is_index(document):
        plan = await read_index(source, document, wanted)
    else:
        plan = await _read_manifest(source, document, wanted)
    return _require_content(plan, source.url)


def _is_index_of_hdf5(document: Any) -> bool:
    """Such an index does not list tensors, so it is read in another way."""
    first = next(iter(document["weight_map"].values()), "") if is_index(document) else ""
    return isinstance(first, list) or str(first).lower().endswith(".h5")


def _require_content(plan: Plan, url: str) -> Plan:
    """JSON has no magic number, so a stub or an API's reply can pass for an empty manifest."""
    if not (plan.tensors or plan.skipped or _describes_a_graph(plan.annotations)):
        reason = (
            "it is JSON that lists no tensors and holds no graph, so it is no checkpoint. "
            "Check that it was uploaded whole, and that the server does not answer in its place"
        )
        raise no_checkpoint(url, reason)
    return plan


def _describes_a_graph(annotations: Annotations) -> bool:
    if graph := annotations.graph:
        return bool(graph.nodes or graph.inputs)
    topology = (annotations.tfjs_model or {}).get("modelTopology")  # One that is not understood.
    return isinstance(topology, dict) and bool(topology)


async def _read_manifest(
    source: ByteSource, document: Any, wanted: Wanted, pointers_left: int = MAX_POINTERS
) -> Plan:
    match document:
        # First, since a variable may have any name, "model" and "weightsManifest" too.
        case dict() if all(map(_is_variable, document.values())):
            return await _read_deeplearn(source, document, wanted)
        case {"weightsManifest": _} | {"modelTopology": _}:
            return await _read_tfjs(source, document, wanted)
        case [] | [{"paths": _} | {"weights": _}, *_]:
            return await _read_tfjs(source, {"weightsManifest": document}, wanted)
        case {"layers": dict(), "net_params": _} | {"state": str(), "hn": str()}:
            from fetchd.formats.hailo import read_loose

            return await read_loose(source, document, wanted)
        case {"model": str(path)} if _names_json(path):
            return await _follow(source, document, wanted, pointers_left)
        case dict() if any(map(_is_variable, document.values())):
            return await _read_deeplearn(source, document, wanted)  # It names the bad variable.
    reason = (
        "it is JSON, but not a deeplearn.js manifest, a TensorFlow.js model, an index of shards "
        "or a Hailo model. Name the file that lists the weights, or `get` this one as it is"
    )
    raise no_checkpoint(source.url, reason)


async def _read_tfjs(source: ByteSource, model: dict[str, Any], wanted: Wanted) -> Plan:
    from fetchd.formats.tfjs.reader import read_tfjs  # A reader is imported only when it is needed.

    return await read_tfjs(source, model, wanted)


def _names_json(path: str) -> bool:
    return path.partition("?")[0].lower().endswith(".json")


async def _follow(
    source: ByteSource, pointer: dict[str, Any], wanted: Wanted, pointers_left: int
) -> Plan:
    """ml5's CVAE and DCGAN manifests hold a model.json's path, beside labels and sizes."""
    if not pointers_left:
        raise malformed(source.url, f"manifests point to one another over {MAX_POINTERS} times")
    target, document = await _fetch_target(source, checked_path(pointer["model"], source.url))
    plan = await _read_manifest(target, document, wanted, pointers_left - 1)
    # The path itself may carry a secret, so it stays out of the metadata.
    extras = await in_thread(lambda: storable({k: v for k, v in pointer.items() if k != "model"}))
    annotations = msgspec.structs.replace(
        plan.annotations, metadata=extras | plan.annotations.metadata
    )
    return msgspec.structs.replace(plan, main_file=source, annotations=annotations)


async def _fetch_target(source: ByteSource, path: str) -> tuple[ByteSource, Any]:
    if within := _within_own_folder(source.url, path):
        target = source.sibling(within)
        if (document := await unless_absent(fetch_json(target))) is not None:
            return target, document
    target = source.sibling(path)
    return target, await fetch_json(target)


def _within_own_folder(url: str, path: str) -> str | None:
    """ml5 reads the path from the web page, so it often leads through the manifest's own folder.

    "model/geo/model.json" in a folder "geo" is its "model.json". Nothing looser is tried, since a
    model.json that happens to lie there could be another model.
    """
    own = unquote(posixpath.basename(posixpath.dirname(url.partition("?")[0])))
    location = path.partition("?")[0]
    folders = [unquote(folder) for folder in location.split("/")[:-1]]
    if "//" in location or own not in folders:
        return None
    return path.split("/", len(folders) - folders[::-1].index(own))[-1]


def _is_variable(value: object) -> bool:
    return isinstance(value, dict) and ("filename" in value or "shape" in value)


async def _read_deeplearn(source: ByteSource, manifest: dict[str, Any], wanted: Wanted) -> Plan:
    """The manifest implies every size, so planning costs no request."""
    variables, skipped = await in_thread(lambda: _choose_variables(manifest, wanted, source.url))
    tensors = []
    files: dict[str, tuple[Piece | DiskSpan]] = {}  # Variables may share a file's download.
    async for filename, info in in_turns(variables.popleft() for _ in range(len(variables))):
        pieces = files.get(filename)
        if pieces is None:
            pieces = (piece(source.sibling(filename, size=info.nbytes), 0, info.nbytes),)
            files[filename] = pieces
        elif pieces[0].stop != info.nbytes:
            reason = "it shares its file with a variable of another size"
            raise malformed(source.url, reason, info.name)
        tensors.append(PlannedTensor(info, pieces))
    return Plan("deeplearn", source, tensors, skipped)


def _choose_variables(
    manifest: dict[str, Any], wanted: Wanted, url: str
) -> tuple[deque[tuple[str, TensorInfo]], list[str]]:
    """The wanted variables with their files' names, and the other names. This empties the
    manifest, so that the plan can have its memory."""
    check_tensor_count(len(manifest), url)
    variables, skipped = deque[tuple[str, TensorInfo]](), []
    for name in list(manifest):
        variable = manifest.pop(name)
        if wanted(name):
            variables.append(_read_variable(name, variable, url))
        else:
            skipped.append(checked_name(name, url))
    manifest.clear()
    return variables, skipped


def _read_variable(name: str, variable: object, url: str) -> tuple[str, TensorInfo]:
    if not isinstance(variable, dict) or "shape" not in variable or "filename" not in variable:
        raise malformed(url, 'it needs a "filename" and a "shape"', checked_name(name, url))
    info = checked_info(name, "float32", whole_axes(variable["shape"]), url)
    if variable.get("dtype", "float32") != "float32":
        raise malformed(url, "it states a dtype other than float32, the format's only one", name)
    return checked_path(variable["filename"], url, name), info
