"""An npz whose arrays are stored and aligned, so that it can be mapped as well as read by numpy.

One reserved member holds the annotations, and the names and dtypes that npy cannot state. It is an
ordinary uint8 array of JSON, and is written only when there is something to put in it.

Values start on a multiple of 64 bytes, or of 4,096 for tensors of 1 MiB and more. A dtype that npy
lacks is stored as a void array, and a name that npz cannot hold becomes "__fetchd__/POSITION".
"""

import io
import json
import struct
from collections.abc import Container, Iterator, Sequence
from typing import Literal

import msgspec
from zlib_ng.zlib_ng import crc32, crc32_combine

from fetchd.formats import zip as records
from fetchd.formats.npz.npy import ALIGNMENT, npy_header, numpy_lacks
from fetchd.formats.zip import SEE_ZIP64
from fetchd.model.plan import Annotations
from fetchd.model.tensors import TensorInfo

RESERVED = "__fetchd__"
NOTES_MEMBER = f"{RESERVED}.npy"

PAGE_BYTES = 4096
PAGE_ALIGNED_FROM_BYTES = 1024**2

_PADDING = struct.Struct("<HHH")  # An extra field: id, length, and the alignment that it gives.
_PADDING_ID = 0xD935
_EPOCH = 0x21 << 16  # 1980-01-01, so that equal tensors give equal files.
_VERSION = 45  # Of the zip specification: the first with zip64.
_MADE_ON_UNIX = 3 << 8 | _VERSION
_FILE_MODE = 0o100644 << 16
_MAX_PLAIN_COUNT = 0xFFFF


class TrueTensor(msgspec.Struct, frozen=True):
    name: str
    dtype: str
    shape: tuple[int, ...]


class Notes(msgspec.Struct, frozen=True):
    version: Literal[1]
    tensors: dict[str, TrueTensor]  # By member name: those that the member alone misdescribes.
    annotations: Annotations


class _Member(msgspec.Struct, frozen=True, gc=False):
    name: bytes
    start: int
    extra: bytes
    npy_header: bytes
    nbytes: int
    slot: int

    def crc(self, tensor_crc: int) -> int:
        return crc32_combine(crc32(self.npy_header), tensor_crc, self.nbytes)

    def local_record(self, crc: int) -> bytes:
        size = min(len(self.npy_header) + self.nbytes, SEE_ZIP64)
        fixed = records.LOCAL.pack(
            records.LOCAL_MAGIC, _VERSION, records.UTF8_FLAG, records.STORED, _EPOCH,
            crc, size, size, len(self.name), len(self.extra),
        )  # fmt: skip
        return b"".join((fixed, self.name, self.extra, self.npy_header))

    def central_extra(self) -> bytes:
        size = len(self.npy_header) + self.nbytes
        return _zip64_extra(size, size, self.start)

    def central_record(self, crc: int) -> bytes:
        size, extra = min(len(self.npy_header) + self.nbytes, SEE_ZIP64), self.central_extra()
        fixed = records.CENTRAL.pack(
            records.CENTRAL_MAGIC, _MADE_ON_UNIX, _VERSION, records.UTF8_FLAG, records.STORED,
            _EPOCH, crc, size, size, len(self.name), len(extra), 0, 0, 0, _FILE_MODE,
            min(self.start, SEE_ZIP64),
        )  # fmt: skip
        return fixed + self.name + extra


class NpzLayout:
    """The tensors in the order given, then the reserved member if needed, then the directory."""

    def __init__(self, tensors: Sequence[TensorInfo], annotations: Annotations) -> None:
        self._tensors = list(tensors)
        self._renamed: dict[int, str] = {}  # By position: members that are not NAME.npy.
        shadowed = {tensor.name for tensor in tensors if tensor.name.endswith(".npy")}
        misdescribed = {}
        for index, tensor in enumerate(tensors):
            name = _member_name(tensor.name, index, shadowed)
            if name != f"{tensor.name}.npy":
                self._renamed[index] = name
            if index in self._renamed or numpy_lacks(tensor.dtype):
                misdescribed[name] = TrueTensor(tensor.name, tensor.dtype, tensor.shape)

        self._notes = b""
        if misdescribed or _is_worth_a_member(annotations, tensors):
            # The standard encoder, since msgspec's would turn a graph's infinities into null.
            notes = msgspec.to_builtins(Notes(1, misdescribed, annotations))
            self._notes = json.dumps(notes, separators=(",", ":")).encode()
            size = len(self._notes)
            self._tensors.append(TensorInfo(RESERVED, "uint8", (size,), size))

        self.offsets: list[int] = []
        self._directory_start = directory_size = 0
        for member in self._members():
            self.offsets.append(member.slot)
            self._directory_start = member.slot + member.nbytes
            directory_size += records.CENTRAL.size + len(member.name) + len(member.central_extra())
        del self.offsets[len(tensors) :]
        self._end = _end_records(len(self._tensors), directory_size, self._directory_start)
        self.size = self._directory_start + directory_size + len(self._end)

    def _members(self) -> Iterator[_Member]:
        """Made anew for each pass, since they would take more memory than the tensors do."""
        start = 0
        for index, tensor in enumerate(self._tensors):
            name = (self._renamed.get(index) or f"{tensor.name}.npy").encode()
            header, nbytes = npy_header(tensor), tensor.nbytes
            size = len(header) + nbytes
            extra = _zip64_extra(size, size)
            slot = start + records.LOCAL.size + len(name) + len(extra) + _PADDING.size + len(header)
            alignment = PAGE_BYTES if nbytes >= PAGE_ALIGNED_FROM_BYTES else ALIGNMENT
            gap = -slot % alignment
            extra += _PADDING.pack(_PADDING_ID, 2 + gap, alignment) + bytes(gap)
            yield _Member(name, start, extra, header, nbytes, slot + gap)
            start = slot + gap + nbytes

    def literals(self, crcs: Sequence[int]) -> Iterator[tuple[int, bytes]]:
        if self._notes:
            crcs = [*crcs, crc32(self._notes)]
        directory = io.BytesIO()  # Its `getvalue` makes no copy.
        directory.write(self._notes)
        for member, tensor_crc in zip(self._members(), crcs, strict=True):
            crc = member.crc(tensor_crc)
            directory.write(member.central_record(crc))
            yield member.start, member.local_record(crc)
        directory.write(self._end)
        yield self._directory_start - len(self._notes), directory.getvalue()


def _is_worth_a_member(annotations: Annotations, tensors: Sequence[TensorInfo]) -> bool:
    """numpy would list it among the tensors. Every torch module has a version, and that alone is
    no news if it is the first, or a BatchNorm's, which its counter tells."""
    if msgspec.structs.replace(annotations, module_versions={}) != Annotations():
        return True
    stated = annotations.module_versions
    counters = (each.name.rpartition(".") for each in tensors) if stated else ()
    norms = {path for path, _, last in counters if last == "num_batches_tracked"}
    return any(each != {"version": 1 + (path in norms)} for path, each in stated.items())


def _member_name(name: str, index: int, names: Container[str]) -> str:
    """A name under which `numpy.load` finds this tensor, or failing that finds no wrong one."""
    if "\0" not in name and not name.startswith((RESERVED, records.MACOS_LITTER)):
        if f"{name}.npy" not in names:
            return f"{name}.npy"
        # A member "w.npy" would shadow the tensor of that name, and numpy needs no suffix.
        if name and not name.endswith((".npy", "/")):
            return name
    return f"{RESERVED}/{index}.npy"


def _zip64_extra(*numbers: int) -> bytes:
    if max(numbers) < SEE_ZIP64:
        return b""
    wide = [number for number in numbers if number >= SEE_ZIP64]
    return struct.pack(f"<HH{len(wide)}Q", records.ZIP64_EXTRA_ID, 8 * len(wide), *wide)


def _end_records(count: int, size: int, start: int) -> bytes:
    short_count = min(count, _MAX_PLAIN_COUNT)
    end = records.END.pack(
        records.END_MAGIC, 0, 0, short_count, short_count,
        min(size, SEE_ZIP64), min(start, SEE_ZIP64), 0,
    )  # fmt: skip
    if count < _MAX_PLAIN_COUNT and start + size < SEE_ZIP64:
        return end
    end64 = records.END64.pack(
        records.END64_MAGIC, records.END64.size - 12, _MADE_ON_UNIX, _VERSION, 0, 0,
        count, count, size, start,
    )  # fmt: skip
    return end64 + records.LOCATOR.pack(records.LOCATOR_MAGIC, 0, start + size, 1) + end
