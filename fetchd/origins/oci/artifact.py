"""A registry's manifests as published versions, and back. This does no I/O."""

import contextlib
import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import msgspec

from fetchd.errors import FormatError, UsageError
from fetchd.model import contents
from fetchd.model.manifest import Blob
from fetchd.model.publication import (
    LAYOUT,
    MAX_LINEAGE_BYTES,
    Patch,
    Publication,
    PublishedManifest,
)

MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
ACCEPTED_TYPES = (
    MANIFEST_TYPE,
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
MAX_MANIFEST_BYTES = 4 << 20  # What every registry takes.

_MODELPACK = "application/vnd.cncf.model"
_PATH = "org.cncf.model.filepath"
_EARLY_PATH = "org.cnai.model.filepath"  # ModelPack's first name, under which many were pushed.
_TITLE = "org.opencontainers.image.title"
_HISTORY = "fetchd.history"
_STEP_TYPE, _STEP, _CARRIES = "application/vnd.fetchd.step.v1", "fetchd.step", "fetchd.carries"
# By type alone, since ORAS calls any plain file a tar layer unless it is told otherwise.
_ARCHIVE_TYPE = re.compile(
    r"application/vnd\.((cncf|cnai)\.model|docker\.ai|kitops\.modelkit)\..*\.tar(\+\w+)?"
)
# Layers that are neither a file nor an archive of files, by how their type ends.
_UNREADABLE = {
    r"\.raw\+\w+": "a file in it is compressed, but in no tar. Pack it uncompressed, or as a tar",
    r"ollama\.image\.tensor": "each tensor is a layer, for Ollama's MLX engine. Choose a GGUF tag",
}
_ORAS_FOLDER = "io.deis.oras.content.unpack"
_MAIN_TYPES = ("application/vnd.ollama.image.model", "application/vnd.docker.ai.gguf.v3")
# For layers that state no name, by their type after "application/vnd.".
_USUAL_NAMES = {
    "docker.ai.gguf.v3": "model.gguf",
    "docker.ai.safetensors": "model.safetensors",
    "docker.ai.mmproj": "mmproj.gguf",
    "docker.ai.license": "LICENSE",
    "docker.ai.chat.template.jinja": "chat_template.jinja",
    "ollama.image.model": "model.gguf",
    "ollama.image.projector": "mmproj.gguf",
    "ollama.image.adapter": "adapter.gguf",
    "ollama.image.draft": "draft.gguf",
    "ollama.image.embed": "embed.json",
    "ollama.image.template": "template",
    "ollama.image.prompt": "prompt",
    "ollama.image.system": "system",
    "ollama.image.params": "params.json",
    "ollama.image.messages": "messages.json",
    "ollama.image.license": "LICENSE",
}


class _Descriptor(msgspec.Struct, rename="camel", omit_defaults=True):
    media_type: str
    digest: str
    size: int
    annotations: dict[str, str] | None = None

    @property
    def blob(self) -> Blob:
        if not re.fullmatch("sha256:[0-9a-f]{64}", self.digest) or self.size < 0:
            raise ValueError("a layer has no valid SHA-256 and size")
        return Blob(self.digest.removeprefix("sha256:"), self.size)

    def note(self, key: str) -> str:
        return (self.annotations or {}).get(key, "")


class _Document(msgspec.Struct, rename="camel", omit_defaults=True):
    """A manifest, or an index of them."""

    schema_version: int
    media_type: str = ""
    artifact_type: str = ""
    config: _Descriptor | None = None
    layers: list[_Descriptor] | None = None
    manifests: list[_Descriptor] | None = None
    subject: _Descriptor | None = None
    annotations: dict[str, str] | None = None


class _History(msgspec.Struct, omit_defaults=True):
    """What a published version states beyond its files."""

    main_file: str = ""
    previous: str | None = None
    patches: dict[str, Patch] = {}


@dataclass(frozen=True)
class Packed:
    """A manifest to be sent, and the config that it names."""

    text: bytes
    config: bytes


def blob_of(data: bytes) -> Blob:
    return Blob(hashlib.sha256(data).hexdigest(), len(data))


def read_manifest(text: bytes, sha256: str, url: str) -> Publication | str:
    """The version that `sha256` names, or for an index the SHA-256 of its one manifest."""
    try:
        if len(text) > MAX_MANIFEST_BYTES:
            raise ValueError(f"its manifest is over {MAX_MANIFEST_BYTES:,} bytes")
        document = _decoded(text)
        if document.manifests:
            return _only_manifest(document.manifests)
        if document.artifact_type == _STEP_TYPE:
            stated = (document.annotations or {}).get(_STEP, "").encode()
            return Publication(Publication.parse(stated, url).manifest, text, sha256)
        manifest, archives = _contents(document)
    except (ValueError, RecursionError) as error:
        message = f"{url} is no model artifact that fetchd reads: {str(error).rstrip('.')}."
        raise FormatError(message, url=url) from None
    if manifest.files:
        manifest = Publication.parse(Publication.of(manifest).text, url).manifest
    return Publication(manifest, text, sha256, archives)


def pack_model(manifest: PublishedManifest, name: str) -> Packed:
    """A ModelPack artifact of raw layers, so each has its file's own digest. It states no date:
    the same version is always the same bytes."""
    weights = {path for each in contents.weight_sets(manifest.files) for path in each.paths}
    layers = [
        _described(_layer_type(path, is_weights=path in weights), blob, {_PATH: path, _TITLE: path})
        for path, blob in manifest.files.items()
    ]
    modelfs = {"type": "layers", "diffIds": [layer.digest for layer in layers]}
    # Docker's model runner tells the weights' format from this alone.
    suffixes = {path.rpartition(".")[2] for path in weights} - {"json"}
    about = {"format": suffixes.pop()} if suffixes in ({"gguf"}, {"safetensors"}) else {}
    config = msgspec.json.encode(
        {"descriptor": {"name": name}, "config": about, "modelfs": modelfs}
    )
    history = _History(manifest.main_file, manifest.previous, manifest.patches)
    document = _Document(
        2,
        MANIFEST_TYPE,
        f"{_MODELPACK}.manifest.v1+json",
        _described(f"{_MODELPACK}.config.v1+json", blob_of(config)),
        layers,
        annotations={_HISTORY: msgspec.json.encode(history).decode()},
    )
    if len(text := msgspec.json.encode(document)) > MAX_MANIFEST_BYTES:
        raise UsageError(f"{len(layers):,} files are too many for a registry's manifest.")
    return Packed(text, config)


def pack_patches(patches: Iterable[Blob], model: Blob) -> Packed:
    """As the model's layers, other programs would download them. As layers of a manifest that
    refers to the model, they only keep a registry from collecting them."""
    layers = [_described("application/vnd.fetchd.patch.v1", patch) for patch in patches]
    subject = _described(MANIFEST_TYPE, model)
    return _pack_own("application/vnd.fetchd.patches.v1", layers, subject=subject)


def pack_step(manifest: PublishedManifest, previous: Publication) -> Packed | None:
    """A version with unsent files, which only fetchd can read. None if it has grown too large.

    Its layers are all that it is made from, earlier manifests too, so a registry collects none of
    that while it has a tag. They have no names, so no program takes old weights for the new."""
    before = _decoded(previous.text).layers or ()
    parts = [each.blob for each in before if not each.note(_CARRIES)]
    parts += sorted((Blob(each.sha256, each.size) for each in manifest.blobs), key=repr)
    earlier = carried_in(previous.text) | {previous.sha256: blob_of(as_carried(previous.text))}
    layers = [_described(f"{_STEP_TYPE}.part", blob) for blob in dict.fromkeys(parts)]
    layers += [_described(f"{_STEP_TYPE}.part", b, {_CARRIES: name}) for name, b in earlier.items()]
    packed = _pack_own(_STEP_TYPE, layers, notes={_STEP: Publication.of(manifest).text.decode()})
    is_readable = sum(each.size for each in earlier.values()) < MAX_LINEAGE_BYTES
    return packed if is_readable and len(packed.text) < MAX_MANIFEST_BYTES else None


def as_carried(text: bytes) -> bytes:
    """Under the manifest's own digest, the layer would be deleted with it."""
    return text + b"\n"


def carried_in(text: bytes) -> dict[str, Blob]:
    """The layers that hold earlier manifests, by the SHA-256 of each manifest."""
    with contextlib.suppress(ValueError):
        layers = _decoded(text).layers or ()
        return {each.note(_CARRIES): each.blob for each in layers if each.note(_CARRIES)}
    return {}


def is_packed_here(publication: Publication, name: str) -> bool:
    """Did fetchd write this very manifest? Another program may have copied its annotation."""
    if publication.archives or blob_of(publication.text).sha256 != publication.sha256:
        return False
    is_step = _decoded(publication.text).artifact_type == _STEP_TYPE
    return is_step or pack_model(publication.manifest, name).text == publication.text


def listed_in(text: bytes) -> list[str]:
    """The SHA-256 of each manifest that an index lists."""
    with contextlib.suppress(ValueError, RecursionError):
        return [each.digest.removeprefix("sha256:") for each in _decoded(text).manifests or ()]
    return []


def _decoded(text: bytes) -> _Document:
    return msgspec.json.decode(text.removeprefix(b"\xef\xbb\xbf"), type=_Document)


def _pack_own(
    kind: str,
    layers: list[_Descriptor],
    subject: _Descriptor | None = None,
    notes: dict[str, str] | None = None,
) -> Packed:
    config = _described("application/vnd.oci.empty.v1+json", blob_of(b"{}"))
    document = _Document(2, MANIFEST_TYPE, kind, config, layers, None, subject, notes)
    return Packed(msgspec.json.encode(document), b"{}")


def _described(kind: str, blob: Blob, notes: dict[str, str] | None = None) -> _Descriptor:
    return _Descriptor(kind, f"sha256:{blob.sha256}", blob.size, notes)


def _layer_type(path: str, *, is_weights: bool) -> str:
    name = path.rpartition("/")[2].lower()
    if name.endswith((".md", ".pdf")) or name.startswith(("license", "readme", "notice")):
        kind = "doc"
    elif name.endswith((".py", ".sh", ".ipynb")):
        kind = "code"
    else:
        kind = "weight" if is_weights and not name.endswith(".json") else "weight.config"
    return f"{_MODELPACK}.{kind}.v1.raw"


def _only_manifest(listed: list[_Descriptor]) -> str:
    real = [each for each in listed if not each.note("vnd.docker.reference.type")]
    digests = sorted({each.blob.sha256 for each in real})
    if len(digests) != 1:
        choices = contents.listed(f"@sha256:{each}" for each in digests)
        raise ValueError(f"it is an index of {len(digests)} manifests. Name one: {choices}")
    return digests[0]


def _contents(document: _Document) -> tuple[PublishedManifest, tuple[Blob, ...]]:
    layers = document.layers or []
    if not layers:
        raise ValueError("it has no layers")
    for ending, cause in _UNREADABLE.items():
        if any(re.search(rf"{ending}\Z", layer.media_type) for layer in layers):
            raise ValueError(cause)
    plain = [layer for layer in layers if not _is_archive(layer)]
    files: dict[str, Blob] = {}
    paths = _paths_of(plain)
    for path, layer in zip(paths, plain, strict=True):
        if files.setdefault(path, layer.blob) != layer.blob:
            raise ValueError(f"two of its layers are named {path!r}")
    history = _history_in(document.annotations or {}, files)
    mains = {p for p, layer in zip(paths, plain, strict=True) if layer.media_type in _MAIN_TYPES}
    # The type says that it is the model, whatever its name, and that the others are not.
    firsts = [each.paths[0] for each in contents.weight_sets(mains)] or [*mains]
    manifest = PublishedManifest(
        fetchd_layout=LAYOUT,
        files=files,
        main_file=history.main_file or (firsts[0] if len(firsts) == 1 else ""),
        previous=history.previous,
        patches=history.patches,
    )
    return manifest, tuple(layer.blob for layer in layers if _is_archive(layer))


def _is_archive(layer: _Descriptor) -> bool:
    return bool(_ARCHIVE_TYPE.fullmatch(layer.media_type)) or layer.note(_ORAS_FOLDER) == "true"


def _paths_of(layers: list[_Descriptor]) -> list[str]:
    notes = (each.note(_PATH) or each.note(_EARLY_PATH) or each.note(_TITLE) for each in layers)
    stated = [note.removeprefix("./") for note in notes]
    counts = Counter(each.media_type for each, path in zip(layers, stated, strict=True) if not path)
    seen = Counter[str]()

    def usual_name(kind: str) -> str:
        if not (name := _USUAL_NAMES.get(kind.removeprefix("application/vnd."))):
            raise ValueError(f"a layer of type {kind!r} has no file name, as in a container image")
        seen[kind] += 1
        stem, dot, suffix = name.partition(".")
        if counts[kind] > 1 and stem in ("model", "draft"):
            return f"{stem}-{seen[kind]:05}-of-{counts[kind]:05}.{suffix}"
        return name if seen[kind] == 1 else f"{stem}-{seen[kind]}{dot}{suffix}"

    return [path or usual_name(each.media_type) for each, path in zip(layers, stated, strict=True)]


def _history_in(notes: Mapping[str, str], files: Mapping[str, Blob]) -> _History:
    """Another program may have kept the annotation and changed the layers."""
    with contextlib.suppress(KeyError, ValueError):
        history = msgspec.json.decode(notes[_HISTORY], type=_History)
        if {*history.patches, *filter(None, [history.main_file])} <= files.keys():
            return history
    return _History()
