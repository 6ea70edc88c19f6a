"""TensorFlow's attribute values as plain ones. What is not understood raises ValueError.

Converters have written two dialects. The newer has strings in base64 and types by name. The older
has lists of byte values and types by number, and spells out every empty list.
"""

import base64
import reprlib
from collections.abc import Callable
from typing import Any

import msgspec

from fetchd.formats.json_values import storable

_TYPE_NAMES = (  # In the order of TensorFlow's DataType.
    "INVALID FLOAT DOUBLE INT32 UINT8 INT16 INT8 STRING COMPLEX64 INT64 BOOL QINT8 QUINT8 QINT32 "
    "BFLOAT16 QINT16 QUINT16 UINT16 COMPLEX128 HALF RESOURCE VARIANT UINT32 UINT64"
)
_TYPES = {
    base + number: f"DT_{name}{suffix}"
    for number, name in enumerate(_TYPE_NAMES.split())
    for base, suffix in ((0, ""), (100, "_REF"))
}


class _Axis(msgspec.Struct):
    size: int | str = 0  # Protobuf leaves out a zero.


class _Shape(msgspec.Struct, rename="camel"):
    dim: list[_Axis] = []
    unknown_rank: bool = False


class _Function(msgspec.Struct):
    name: str


def read_attr(attr: dict[str, Any]) -> Any:
    for kind, value in attr.items():
        if kind == "list":
            return _list(value)
        if kind in _READERS:
            return _READERS[kind](value)
    if attr:
        raise ValueError(f"The attribute {reprlib.repr(attr)} is of an unknown kind")
    return None


def read_shape(value: Any) -> list[int] | None:
    shape = msgspec.convert(value, _Shape)
    # Sizes below -1 are TensorFlow's symbols for unknown axes.
    return None if shape.unknown_rank else [max(_integer(axis.size), -1) for axis in shape.dim]


def _list(value: Any) -> list[Any]:
    lists = msgspec.convert(value, dict[str, list[Any]])
    return [read_attr({kind: item}) for kind, items in lists.items() for item in items]


def _string(value: Any) -> str | list[int]:
    if isinstance(value, str):
        data = base64.b64decode(value, validate=True)
    else:
        data = bytes(msgspec.convert(value, list[int]))
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


def _integer(value: Any) -> int:
    number = int(value) if isinstance(value, str) else value
    if type(number) is not int or not -(2**63) <= number < 2**63:
        raise ValueError(f"{reprlib.repr(value)} is not a 64-bit integer")
    return number


def _float(value: Any) -> Any:
    return storable(float(msgspec.convert(value, float | str)))


def _type(value: Any) -> str | int:
    name: str | int = msgspec.convert(value, str | int)
    return _TYPES.get(name, name) if isinstance(name, int) else name


def _tensor(value: Any) -> dict[str, Any]:
    """Usually a dtype and a shape alone, the values being the weight named after the node."""
    fields = dict(msgspec.convert(value, dict[str, Any]))
    dtype, shape = _type(fields.pop("dtype", 0)), read_shape(fields.pop("tensorShape", {}))
    return {"dtype": dtype, "shape": shape} | {key: item for key, item in fields.items() if item}


_READERS: dict[str, Callable[[Any], Any]] = {
    "s": _string,
    "i": _integer,
    "f": _float,
    "b": lambda value: msgspec.convert(value, bool),
    "type": _type,
    "shape": read_shape,
    "tensor": _tensor,
    "func": lambda value: msgspec.convert(value, _Function).name,
    "placeholder": lambda value: msgspec.convert(value, str),
}
