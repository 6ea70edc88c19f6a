"""safetensors: a JSON header, and then the tensors with no gap between them.

Four-bit floats are packed low half first. The format does not define the bit order of six-bit ones,
so their bytes are kept but never loaded or cast.
"""

import math
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from fetchd.errors import FormatError
from fetchd.formats.checks import (
    cannot_hold,
    check_json_size,
    check_tensor_count,
    checked_info,
    checked_name,
    json_members,
    malformed,
    wrong_size,
)
from fetchd.formats.local import piece
from fetchd.model import limits
from fetchd.model.plan import (
    Annotations,
    ByteSource,
    FixedLayout,
    Layout,
    Plan,
    PlannedTensor,
    Wanted,
)
from fetchd.model.tensors import DTYPES, TensorInfo
from fetchd.runtime.threads import in_thread

_LENGTH_BYTES = 8
_HEADER = "safetensors header"
_METADATA = "__metadata__"
_DTYPES = {dtype.safetensors: name for name, dtype in DTYPES.items() if dtype.safetensors}


class _Spec(msgspec.Struct, gc=False):
    """A tensor's entry in the header."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


async def read_safetensors(source: ByteSource, head: bytes, wanted: Wanted) -> Plan:
    data_start = _data_start(head)
    check_json_size(data_start - _LENGTH_BYTES, source.url)
    size = await source.size()
    if size < data_start:
        raise wrong_size(source.url, size, data_start)
    header = head[_LENGTH_BYTES:data_start]
    if len(head) < data_start:
        header += await source.read(len(head), data_start)
    return await in_thread(lambda: _plan(source, header, size, wanted))


def _plan(source: ByteSource, header: bytes, size: int, wanted: Wanted) -> Plan:
    url, data_start = source.url, _LENGTH_BYTES + len(header)
    tensors, skipped, metadata, stop = [], [], None, data_start
    spans: list[tuple[int, int, str]] = []
    for name, member, offset in _members(header, url):
        if not isinstance(member, TensorInfo):
            metadata = member
            continue
        start = stop if data_start + offset == stop else data_start + offset  # One object for both.
        stop = start + member.nbytes
        spans.append((start, stop, name))
        if wanted(name):
            tensors.append(PlannedTensor(member, (piece(source, start, stop),)))
        else:
            skipped.append(name)
    stop = _check_tiling(spans, data_start, size, url)
    return Plan("safetensors", source, tensors, skipped, Annotations(metadata or {}), stop=stop)


def _data_start(head: bytes) -> int:
    return _LENGTH_BYTES + int.from_bytes(head[:_LENGTH_BYTES], "little")


def whole_header(head: bytes) -> bytes | None:
    """All that comes before the tensors, if a file's first bytes hold it."""
    stop = _data_start(head)
    return head[:stop] if head.startswith(b"{", _LENGTH_BYTES) and stop <= len(head) else None


def tensor_order(head: bytes, url: str) -> tuple[bytes, list[str]]:
    """A sound file's header, and the names of the tensors whose bytes follow it, as they lie."""
    header = head[: _data_start(head)]
    members = _members(header[_LENGTH_BYTES:], url)
    starts = {name: at for name, each, at in members if name != _METADATA and each.nbytes}
    return header, sorted(starts, key=starts.__getitem__)


def _members(header: bytes, url: str) -> Iterator[tuple[str, Any, int]]:
    """The metadata, and each tensor with how far into the data it starts. A checkpoint has few
    kinds of tensor, and each is checked once."""
    kinds: dict[tuple[str, tuple[int, ...], int], TensorInfo] = {}
    count = 0
    for name, spec in json_members(header, url, _HEADER, _Spec):
        if name == _METADATA:
            if not isinstance(spec, dict | None):
                raise malformed(url, f"its {_METADATA} is not a JSON object")
            yield name, spec, 0
            continue
        if (count := count + 1) > limits.MAX_TENSORS:
            check_tensor_count(count, url)
        if not isinstance(spec, _Spec):
            yield name, *_parse_spec(name, spec, url)
            continue
        start, stop = spec.data_offsets
        if not (first := kinds.get(kind := (spec.dtype, spec.shape, stop - start))):
            first = kinds[kind] = _parse_spec(name, msgspec.structs.asdict(spec), url)[0]
        info = TensorInfo(checked_name(name, url), first.dtype, first.shape, first.nbytes)
        yield name, info, start


def _parse_spec(name: str, spec: Any, url: str) -> tuple[TensorInfo, int]:
    """The tensor, and how far into the data it starts."""
    try:
        code, shape, (start, stop) = spec["dtype"], spec["shape"], spec["data_offsets"]
    except (TypeError, KeyError, ValueError):
        reason = "its entry needs a dtype, a shape and two data_offsets"
        raise malformed(url, reason, checked_name(name, url)) from None
    dtype = _DTYPES.get(code) if isinstance(code, str) else None
    if dtype is None:
        raise malformed(url, f"its dtype {reprlib.repr(code)} is unknown", checked_name(name, url))
    info = checked_info(name, dtype, shape, url)
    if type(start) is not int or type(stop) is not int or not 0 <= start <= stop < 2**64:
        raise malformed(url, "its data_offsets must be two ascending whole numbers", name)
    if 8 * (stop - start) != math.prod(shape) * DTYPES[dtype].bits:
        given = f"the {stop - start:,} bytes that it is given"
        reason = f"{dtype} of shape {list(shape)} does not fill {given}"
        raise malformed(url, reason, name)
    return info, start


def _check_tiling(spans: list[tuple[int, int, str]], position: int, size: int, url: str) -> int:
    """Gives where the last tensor ends."""
    for start, stop, name in sorted(spans):
        if start != position:
            reason = "it overlaps another tensor" if start < position else "a gap lies before it"
            raise malformed(url, reason, name)
        position = stop
    if position > size:
        raise wrong_size(url, size, position)
    return position


def lay_out_safetensors(tensors: Sequence[TensorInfo], annotations: Annotations) -> Layout:
    dtypes = [_dtype_code(tensor) for tensor in tensors]
    starts, position = [0] * len(tensors), 0
    # No gaps are allowed, so only putting the widest first keeps every tensor aligned.
    for index in sorted(range(len(tensors)), key=lambda index: -DTYPES[tensors[index].dtype].bits):
        starts[index] = position
        position += tensors[index].nbytes

    metadata = {key: text for key, text in annotations.metadata.items() if isinstance(text, str)}
    specs: dict[str, Any] = {_METADATA: metadata} if metadata else {}
    for tensor, dtype, start in zip(tensors, dtypes, starts, strict=True):
        span = (start, start + tensor.nbytes)
        specs[tensor.name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": span}
    text = msgspec.json.encode(specs)
    text += b" " * (-(_LENGTH_BYTES + len(text)) % 64)
    if len(text) > limits.MAX_JSON_BYTES:
        raise FormatError(f"safetensors cannot hold a header of {len(text):,} bytes. Use npz.")
    header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    offsets = [len(header) + start for start in starts]
    return FixedLayout(len(header) + position, offsets, [(0, header)])


def _dtype_code(tensor: TensorInfo) -> str:
    dtype = DTYPES.get(tensor.dtype)
    if dtype is None or dtype.safetensors is None:
        raise cannot_hold("safetensors", tensor, f"it has no dtype for {tensor.dtype}")
    if tensor.name == _METADATA:
        raise cannot_hold("safetensors", tensor, "that name is reserved")
    if math.prod(tensor.shape) * dtype.bits % 8:
        raise cannot_hold("safetensors", tensor, "its elements do not fill whole bytes")
    return dtype.safetensors
