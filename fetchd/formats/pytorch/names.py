"""Names the tensors in a pickled structure by their paths, and makes metadata of all the rest.

A path joins keys, indices and attributes with dots, and nothing is stripped from it. An object's
constructor arguments go by their indices, under "args" if it has other parts too.

Metadata is JSON, nested as it was saved. An object becomes a dict of its attributes, a class or a
dtype its name, and bytes become text. Text over 1 MiB, or past 16 MiB in all, is left out.
"""

import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from fetchd.formats.checks import (
    check_limit,
    check_tensor_count,
    left_out_notices,
    malformed,
    storable,
)
from fetchd.formats.cursor import Cursor
from fetchd.formats.pytorch.pickles import Global, Object, Skipped, Unpickler
from fetchd.formats.pytorch.tensors import (
    Planner,
    attributes_of,
    bytes_in,
    is_tensor,
    maybe_left_out,
    maybe_numpy_scalar,
    unwrapped,
)
from fetchd.model import limits
from fetchd.model.plan import Annotations, ByteSource, Plan, PlannedTensor, Wanted
from fetchd.model.tensors import LEFT_OUT, QUANTIZATION
from fetchd.runtime.threads import check_cancelled

_TAKEN = object()  # In place of what holds nothing but tensors.
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_PACKED = "_packed_params"  # A quantized module's weights.
_TORCHS_OWN = re.compile(
    r"_(parameters|buffers|modules|packed_params|non_persistent_buffers_set|backend"
    r"|flat_weight.*|all_weights|.*hook.*)"
)
_OMEGACONF_VALUES = {"_content", "_val"}  # Hydra's settings, each in a node with much else.
_MAPPINGS = ("dict", "OrderedDict", "defaultdict")
_BYTES_PER_VALUE = 64  # Text and names count as this many times fewer values.
_VALUES_PER_TENSOR = 4
_MAX_TEXT_BYTES = 1 << 20
_MAX_LONG_TEXTS_BYTES = 16 << 20
_MAX_REPEATED_VALUES = 64

Members = list[tuple[Any, Any]]


@dataclass
class Contents:
    """A checkpoint's tensors and metadata, gathered from one pickle or several."""

    source: ByteSource
    wanted: Wanted
    tensors: list[PlannedTensor] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    module_versions: dict[str, dict[str, Any]] = field(default_factory=dict)
    scales: dict[str, Any] = field(default_factory=dict)
    scale_count: int = 0
    long_text_bytes: int = 0
    spent: int = 0

    def __post_init__(self) -> None:
        self.unpickler = Unpickler(self.source.url)

    def add(self, root: Any, cursor: Cursor, planner: Planner, path: tuple[str, ...] = ()) -> None:
        """`cursor` is what `root` was read from. A lone tensor takes the file's stem."""
        stem = posixpath.splitext(self.source.name)[0] or "tensor"
        name = ".".join(path) if path else stem if is_tensor(unwrapped(root)) else None
        value = _Walk(self, cursor, planner).visit(root, name)
        if value is _TAKEN:
            return
        if not path and type(value) is list:
            value = {str(index): item for index, item in enumerate(value)}
        if not path and type(value) is dict:
            self.metadata |= value
            return
        *outer, last = path or (stem,)
        check_limit("depth", len(outer), limits.MAX_PICKLE_DEPTH // 2, self.source.url)
        place = self.metadata
        for key in outer:
            if type(place.setdefault(key, {})) is not dict:
                raise malformed(self.source.url, "the name is a duplicate", name)
            place = place[key]
        place[last] = value

    def add_tensor(self, name: str, plan: Callable[[], PlannedTensor]) -> None:
        check_tensor_count(len(self.tensors) + len(self.skipped) + 1, self.source.url)
        self.spend(_VALUES_PER_TENSOR)
        if self.wanted(name):
            self.tensors.append(plan())
        else:
            self.skipped.append(name)

    def add_scales(self, name: str, scales: dict[str, Any]) -> None:
        self.scales[name] = scales
        self.scale_count += len(scales["scale"]) if "axis" in scales else 1
        check_limit("count of scales", self.scale_count, limits.MAX_SCALES, self.source.url)

    def spend(self, values: int) -> None:
        self.spent += values
        limit = limits.FREE_PICKLE_VALUES + limits.MAX_PICKLE_GROWTH * self.unpickler.steps
        if self.spent > limit + self.unpickler.text_bytes // _BYTES_PER_VALUE:
            reason = (
                "its pickle names the same objects over and over, past the limit of "
                f"{limit:,} values"
            )
            raise malformed(self.source.url, reason)

    def plan(self, format: str, size: int) -> Plan:  # noqa: A002
        """`size` is of the files that it comes from."""
        total, limit = (
            sum(each.info.nbytes for each in self.tensors),
            limits.max_unpacked_bytes(size),
        )
        if total > limit:
            reason = (
                f"the file's {size:,} bytes make {total:,} of tensors, past the limit of "
                f"{limit:,}, and this one is the largest. Use --exclude"
            )
            largest = max(self.tensors, key=lambda each: each.info.nbytes)
            raise malformed(self.source.url, reason, largest.info.name)
        own = {LEFT_OUT: self.left_out, QUANTIZATION: self.scales}
        metadata = self.metadata | {key: value for key, value in own.items() if value}
        annotations = Annotations(
            storable(metadata), module_versions=storable(self.module_versions)
        )
        notices = left_out_notices(self.left_out, self.wanted, self.source.url)
        return Plan(format, self.source, self.tensors, self.skipped, annotations, notices)


class _Walk:
    """Real checkpoints have objects that refer back to their owners, and those references are
    passed over. A list or a dict that holds itself, with no object between, is refused."""

    def __init__(self, contents: Contents, cursor: Cursor, planner: Planner) -> None:
        self._contents, self._cursor, self._planner = contents, cursor, planner
        self._url = contents.source.url
        self._open: dict[int, int] = {}  # The count of objects around each node being visited.
        self._objects = 0
        self._described: dict[Object, Any] = {}  # Objects that hold no tensor.
        self._aside_from: int | None = (
            None  # Within an attribute of a module or a tensor: `_objects` there.
        )

    def visit(self, node: Any, name: str | None) -> Any:
        """The node's metadata, or `_TAKEN`."""
        check_cancelled()
        node, wrapper = unwrapped(node), node
        if is_tensor(node):
            if self._aside_from is not None:
                return self._leave_out(name, "a tensor that a state_dict would omit")
            self._contents.add_tensor(name or "", lambda: self._plan(name or "", node))
            if attributes := self._pairs(attributes_of(wrapper)):
                self._aside(attributes, name)  # Only so that tensors among them are reported.
            return _TAKEN
        if isinstance(node, list | tuple):
            return self._enclosed(node, name, is_object=False)
        if (data := bytes_in(node)) is not None:
            return self._scalar(data, name)
        if type(node) is not Object:
            return self._scalar(node, name)
        if left_out := maybe_left_out(node):
            return self._leave_out(name, left_out.what)
        if (value := maybe_numpy_scalar(node)) is not None:
            return self.visit(value, name)
        if node.name in _MAPPINGS:
            return self._enclosed(node, name, is_object=False)
        return self._object(node, name)

    def _plan(self, name: str, node: Any) -> PlannedTensor:
        planned = self._planner.plan(name, node)
        if not planned.pieces:  # Its values are in memory.
            self._contents.spend(planned.info.nbytes // _BYTES_PER_VALUE)
        if scales := self._planner.maybe_scales(name, node):
            self._contents.add_scales(name, scales)
        return planned

    def _object(self, node: Object, name: str | None) -> Any:
        if self._aside_from is not None and self._objects > self._aside_from:
            return self._scalar(_class_of(node), name)
        if node in self._described:
            value, cost = self._described[node]
            self._contents.spend(cost)
            return value
        contents = self._contents
        spent, found = contents.spent, len(contents.tensors) + len(contents.skipped)
        value = self._enclosed(node, name, is_object=True)
        is_whole = self._aside_from is None and id(node) not in self._open
        if is_whole and found == len(contents.tensors) + len(contents.skipped):
            cost = contents.spent - spent
            is_long = cost > _MAX_REPEATED_VALUES
            self._described[node] = (
                (f"the same as {(name or '')[:60]}", 1) if is_long else (value, cost)
            )
        return value

    def _enclosed(self, node: Any, name: str | None, *, is_object: bool) -> Any:
        if id(node) in self._open:
            if self._open[id(node)] == self._objects:
                raise malformed(self._url, "it is a cycle: it holds itself", name)
            return _TAKEN
        check_limit("depth", len(self._open) + 1, limits.MAX_PICKLE_DEPTH, self._url, name)
        self._open[id(node)] = self._objects
        self._objects += is_object
        value = self._inside(node, name) if type(node) is Object else self._sequence(node, name)
        self._objects -= is_object
        del self._open[id(node)]
        return value

    def _inside(self, node: Object, name: str | None) -> Any:
        self._contents.spend(len(node.args))
        attributes = self._members_of_state(node)
        self._contents.spend(len(attributes))
        fields = {key: value for key, value in attributes if type(key) is str}
        if all(type(fields.get(part)) is Object for part in _MODULE_PARTS):
            return self._module(node, fields, name)
        if node.module.startswith("omegaconf.") and fields.keys() & _OMEGACONF_VALUES:
            return self.visit(fields.get("_content", fields.get("_val")), name)
        pairs = self._pairs(node)
        if node.name == "OrderedDict":
            self._note_versions(fields.get("_metadata"), name)
        # A state_dict has its modules' versions here, and some dicts repeat items as attributes.
        items = {key: value for key, value in pairs if type(key) is str} if attributes else {}
        attributes = [
            (key, value)
            for key, value in attributes
            if not (key == "_metadata" and node.name == "OrderedDict")
            and not (type(key) is str and items.get(key, _TAKEN) is value)
        ]
        args = _arguments(node)
        if node.items and not (pairs or attributes):
            return self._sequence(node.items, name)
        if members := [*pairs, *enumerate(node.items), *attributes]:
            return self._mapping(members + [("args", args)] * bool(args), name)
        if node.module == "pathlib" or node.module.startswith("pathlib."):
            parts = [part for part in args[: limits.MAX_PICKLE_DEPTH] if type(part) is str]
            return self._scalar(posixpath.join("", *parts), name)
        # What an unknown class makes of a tensor may have other values, so it keeps its index.
        if len(args) == 1 and not is_tensor(unwrapped(args[0])):
            return self.visit(args[0], name)
        if args:
            return self._sequence(args, name)
        return {} if node.name in _MAPPINGS else self._scalar(_class_of(node), name)

    def _note_versions(self, stated: Any, name: str | None) -> None:
        def plain(node: Any, depth: int) -> dict[str, Any]:
            fields = self._fields(node)
            self._contents.spend(sum(map(len, fields)) // _BYTES_PER_VALUE)
            return {
                key: plain(each, depth - 1) if type(each) is Object else self._scalar(each, name)
                for key, each in fields.items()
                if type(each) in (bool, int, float, str) or (type(each) is Object and depth)
            }

        for path, each in plain(stated, 2).items():
            self._contents.spend(len(name or "") // _BYTES_PER_VALUE)
            if type(each) is dict:
                self._contents.module_versions[".".join(filter(None, (name, path)))] = each

    def _pairs(self, node: Any) -> Members:
        if type(node) is not Object:
            return []
        listed = node.args[0] if node.args and type(node.args[0]) is list else ()
        self._contents.spend(len(node.keys_and_values) // 2 + len(listed))
        return node.pairs

    def _fields(self, node: Any) -> dict[str, Any]:
        return {key: value for key, value in self._pairs(node) if type(key) is str}

    def _members_of_state(self, node: Object) -> Members:
        match node.state:
            case None if node.module == "torch.fx.graph_module" and node.args:
                return self._pairs(node.args[0])
            case None:
                return []
            case Object(name="dict" | "OrderedDict") as state:
                return self._pairs(state)
            case (None | Object(name="dict") as first, Object(name="dict") as slots):
                return self._pairs(first) + self._pairs(slots)
            case (tuple(state), str()) if node.name == "ScriptObject":  # Its class comes second.
                return list(enumerate(state))
            case list(state) | tuple(state):
                return list(enumerate(state))
        return [] if node.state is node else [("state", node.state)]

    def _module(self, node: Object, fields: dict[str, Any], name: str | None) -> Any:
        """Its state_dict's names. Other attributes are metadata, and not followed far."""
        unsaved = fields.get("_non_persistent_buffers_set")
        unsaved = unsaved.args[0] if type(unsaved) is Object and unsaved.args else unsaved
        unsaved = unsaved if type(unsaved) is list else []
        hidden = {each for each in unsaved if type(each) is str}
        parts = [pair for part in _MODULE_PARTS for pair in self._fields(fields[part]).items()]
        parts.append((_PACKED, fields.get(_PACKED)))
        self._contents.spend(len(unsaved))
        saved = [(key, each) for key, each in parts if each is not None and key not in hidden]
        others = [(key, each) for key, each in parts if key in hidden] + [
            (key, each) for key, each in fields.items() if not _TORCHS_OWN.fullmatch(key)
        ]
        return self._members(saved, name) | self._aside(
            [("__class__", _class_of(node)), *others], name
        )

    def _aside(self, members: Members, name: str | None) -> dict[str, Any]:
        before, self._aside_from = self._aside_from, self._objects
        described = self._members(members, name)
        self._aside_from = before
        return described

    def _sequence(self, items: Any, name: str | None) -> Any:
        """A list that held tensors becomes a dict of its other items, by their indices."""
        self._contents.spend(len(items))
        values = [self._member(index, item, name) for index, item in enumerate(items)]
        kept = {str(index): value for index, value in enumerate(values) if value is not _TAKEN}
        return values if len(kept) == len(values) else kept or _TAKEN

    def _mapping(self, members: Members, name: str | None) -> Any:
        return self._members(members, name) or _TAKEN

    def _members(self, members: Members, name: str | None) -> dict[str, Any]:
        """Keys that are spelled alike, such as 1 and "1", are told apart by their position."""
        described: dict[str, Any] = {}
        for position, (key, value) in enumerate(self._kept(members, name)):
            is_taken = key in described and described[key] != value
            described[f"{key}#{position}" if is_taken else key] = value
        return described

    def _kept(self, members: Members, name: str | None) -> Iterator[tuple[str, Any]]:
        for position, (given, node) in enumerate(members):
            key = self._key(given, position)
            if (value := self._member(key, node, name)) is not _TAKEN:
                yield key, value

    def _member(self, key: int | str, node: Any, outer: str | None) -> Any:
        if node is None or type(node) in (bool, float):  # Long lists of these need no names.
            return node
        if type(node) is int:
            return self._scalar(node, None)
        name = str(key) if outer is None else f"{outer}.{key}"
        check_limit("name's length", len(name), limits.MAX_NAME_BYTES, self._url, name[:100])
        self._contents.spend(len(name) // (4 * _BYTES_PER_VALUE))
        return self.visit(node, name)

    def _key(self, key: Any, position: int) -> str:
        """A key that has no spelling, such as a tensor, gives way to its position."""
        if type(key) is tuple and len(key) <= limits.MAX_RANK:
            return ".".join(
                self._key(() if type(each) is tuple else each, position) for each in key
            )
        if type(key) is Object:
            scalar = maybe_numpy_scalar(key)
            key = bytes_in(key) if scalar is None else scalar
            key = position if key is None else key
        if isinstance(key, str | bytes | Skipped | Global | int | float | None):
            value = self._scalar(key, None)
            return str(position if value is _TAKEN else value)
        return str(position)

    def _scalar(self, node: Any, name: str | None) -> Any:
        if type(node) is Skipped:
            size = node.stop - node.start
            if size > _MAX_TEXT_BYTES or self._contents.long_text_bytes > _MAX_LONG_TEXTS_BYTES:
                return self._leave_out(name, f"text or bytes, {size:,} long")
            self._contents.long_text_bytes += size
            self._cursor.position = node.start
            return _as_text(self._cursor.read(size))
        if type(node) is Global or (type(node) is int and not -(2**63) <= node < 2**64):
            node = str(node)
        if isinstance(node, str | bytes):
            self._contents.spend(len(node) // _BYTES_PER_VALUE)
            if len(node) > _MAX_TEXT_BYTES:
                return self._leave_out(name, f"text or bytes, {len(node):,} long")
        return _as_text(node) if type(node) is bytes else node

    def _leave_out(self, name: str | None, what: str) -> Any:
        self._contents.left_out[name or ""] = what
        return _TAKEN


def _arguments(node: Object) -> tuple[Any, ...]:
    """Those that hold an object's contents, and not its class or its type."""
    if node.name == "_reconstructor":
        return tuple(each for each in node.args[2:3] if each is not None)
    if node.name in ("OrderedDict", "defaultdict"):
        return ()
    return node.args[:1] if node.name == "restore_type_tag" else node.args


def _class_of(node: Object) -> Global | str:
    maker = node.args[0] if node.name == "_reconstructor" and node.args else node.maker
    return maker if type(maker) is Global else "object"


def _as_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")
