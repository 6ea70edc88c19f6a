"""What `torch.export.save` writes: a zip of raw storages, and JSON that makes tensors of them.

The tensors are parameters, buffers and constants, and not the sample inputs. In a file of several
programs, each name starts with "PROGRAM/".
"""

import functools
import re

import msgspec

from fetchd.formats.checks import Budget, malformed
from fetchd.formats.cursor import Cursor, walk
from fetchd.formats.pytorch.names import Contents
from fetchd.formats.pytorch.storages import Storage, checked_array
from fetchd.formats.pytorch.tensors import checked_tensor
from fetchd.formats.pytorch.zip import Archive
from fetchd.formats.zip import read_directory
from fetchd.model.plan import ByteSource, Plan, PlannedTensor, Wanted

_CONFIG = re.compile(r"(data/(weights|constants))/([^/]*)_\2_config\.json")
_STRIDED = 7
_DTYPES = dict(enumerate((
    "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "complex32",
    "complex64", "complex128", "bool", "bfloat16",
), 1)) | dict(enumerate((
    "uint16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz",
    "float8_e8m0fnu", "uint32", "uint64",
), 28))  # fmt: skip


class _Number(msgspec.Struct):
    as_int: int


class _Tensor(msgspec.Struct):
    dtype: int
    sizes: list[_Number]
    strides: list[_Number]
    storage_offset: _Number
    layout: int


class _Payload(msgspec.Struct):
    path_name: str
    use_pickle: bool
    tensor_meta: _Tensor | None = None


class _Config(msgspec.Struct):
    config: dict[str, _Payload]


async def read_export(source: ByteSource, head: bytes, wanted: Wanted) -> Plan:
    members = await read_directory(source)

    def parse(cursor: Cursor) -> Plan:
        archive = Archive(source, cursor, members, "archive_format")
        contents, budget = Contents(source, wanted), Budget.for_metadata(source.url)
        configs = list(filter(None, map(_CONFIG.fullmatch, archive.members)))
        has_several = len({config[3] for config in configs}) > 1
        for config in configs:
            member = archive.members[config[0]]
            budget.spend(member.size)
            contents.unpickler.steps += member.size  # What its limit on values grows with.
            for key, payload in _payloads(archive.read(member), source.url).items():
                name = f"{config[3]}/{key}" if has_several else key
                if payload.use_pickle:
                    contents.left_out[name] = "a tensor subclass or an object, pickled on its own"
                else:
                    plan = functools.partial(_planned, archive, config[1], name, payload)
                    contents.add_tensor(name, plan)
        return contents.plan("torch-export", cursor.size)

    return await walk(source, parse, head)


def _payloads(data: bytes, url: str) -> dict[str, _Payload]:
    try:
        return msgspec.json.decode(data, type=_Config).config
    except (ValueError, RecursionError) as error:
        raise malformed(url, f"its list of weights is not as torch writes it: {error}") from None


def _planned(archive: Archive, folder: str, name: str, payload: _Payload) -> PlannedTensor:
    record, stated = archive.record(folder, payload.path_name), payload.tensor_meta
    url = record.source.url
    if stated is None or stated.layout != _STRIDED:
        raise malformed(url, "it is no dense tensor. Use --exclude", name)
    dtype = _DTYPES.get(stated.dtype, f"number {stated.dtype}")
    info = checked_tensor(name, dtype, [each.as_int for each in stated.sizes], url)
    geometry = stated.storage_offset.as_int, info.shape, [each.as_int for each in stated.strides]
    storage = Storage(payload.path_name, dtype, 0, record.size)
    return checked_array(record, storage, dtype, geometry, name).plan(info)
