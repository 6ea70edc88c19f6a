"""The zip that torch.save has written since 1.6, and TorchScript, which is the same with more.

TorchScript's tensors are its attributes and "CONSTANTS.c0" onward, where a frozen model has all its
weights. A storage's CRC-32 is checked only for a tensor that covers all of it.
"""

import functools
import posixpath
from typing import Any

from propcache.api import cached_property

from fetchd.formats.checks import check_limit, malformed, refuse_duplicates
from fetchd.formats.codecs import checked
from fetchd.formats.cursor import Cursor, walk
from fetchd.formats.local import spooled
from fetchd.formats.pytorch.names import Contents
from fetchd.formats.pytorch.pickles import Global, Object, Unpickler
from fetchd.formats.pytorch.storages import Record, Storage
from fetchd.formats.pytorch.tensors import Planner
from fetchd.formats.zip import LOCAL, SEE_ZIP64, Member, member_chunks, read_directory
from fetchd.model.limits import MAX_JSON_BYTES, max_unpacked_bytes
from fetchd.model.plan import ByteSource, Plan, Wanted

_PICKLE = "data.pkl"
_CONSTANTS = "constants.pkl"
_ALIGNMENT = 64
_MAX_PADDING_BYTES = 1 << 16
_HAS_DESCRIPTOR = 1 << 3
_MAX_READ_AHEAD_BYTES = 8 << 20
_CHUNK_BYTES = 1 << 20


async def read_zip(source: ByteSource, head: bytes, wanted: Wanted) -> Plan:
    members = await read_directory(source)
    holder = source
    if source.is_wanted_whole and any(map(_is_large_pickle, members)):
        holder = await spooled(source)  # It holds arrays, and only then can its CRC be checked.

    def parse(cursor: Cursor) -> Plan:
        contents = Contents(source, wanted)
        is_script = Archive(source, cursor, members).add_to(contents)
        return contents.plan("torchscript" if is_script else "pytorch-zip", cursor.size)

    return await walk(holder, parse, head)


def _is_large_pickle(member: Member) -> bool:
    return member.name.endswith(f"/{_PICKLE}") and member.size > _MAX_READ_AHEAD_BYTES


class Archive:
    """One zip's pickles and storages. `cursor` is over `source`, and `main` marks its folder."""

    def __init__(
        self, source: ByteSource, cursor: Cursor, members: list[Member], main: str = _PICKLE
    ) -> None:
        self._source, self._cursor, self._url = source, cursor, source.url
        refuse_duplicates((member.name for member in members), source.url)
        mains = [each for each in members if each.name.partition("/")[2] == main]
        if len(mains) != 1:
            raise malformed(source.url, f"it needs one {main}, and has {len(mains)}")
        self._main, folder = mains[0], mains[0].name.removesuffix(main)
        inside = (each for each in members if each.name.startswith(folder))
        self.members = {each.name.removeprefix(folder): each for each in inside}
        self._has_crcs = self._main.crc != 0  # The writer can be told to leave all of them out.
        self._unpacked_bytes = 0

    def add_to(self, contents: Contents, path: tuple[str, ...] = ()) -> bool:
        """True if it is TorchScript."""
        contents.add(*self.load(contents.unpickler), path)
        if _CONSTANTS not in self.members:
            return False
        constants, cursor, planner = self.load(contents.unpickler, _CONSTANTS)
        if type(constants) is tuple and constants:
            named = [each for n, value in enumerate(constants) for each in (f"c{n}", value)]
            root = Object(Global("builtins", "dict"), keys_and_values=named)
            contents.add(root, cursor, planner, (*path, "CONSTANTS"))
        return True

    def load(self, unpickler: Unpickler, name: str = _PICKLE) -> tuple[Any, Cursor, Planner]:
        """A pickle's root, the cursor that it was read from, and the planner for its tensors."""
        member, cursor = self.members[name], self._cursor
        locate = functools.partial(self.record, posixpath.splitext(name)[0])
        planner = Planner(self._source, cursor, functools.cache(locate))
        if member.packing(self._url):
            unpacked = Cursor(self.read(member), self._url)
            return unpickler.load(unpacked, None, Storage.of_id, skips=False), unpacked, planner
        start = self._stated_start(member)
        if self._has_crcs and (self._source.is_wanted_whole or not _is_large_pickle(member)):
            cursor.position, stop = start, start + member.size
            if member.size:
                cursor.window(min(member.size, _MAX_READ_AHEAD_BYTES))
            chunks = (
                cursor.read(min(_CHUNK_BYTES, stop - at)) for at in range(start, stop, _CHUNK_BYTES)
            )
            for _ in checked(chunks, member.size, member.crc, name, self._url):
                pass
        cursor.position = start
        return unpickler.load(cursor, start + member.size, Storage.of_id), cursor, planner

    def record(self, folder: str, key: str) -> Record:
        member = self.members.get(f"{folder}/{key}")
        if member is None:
            raise malformed(self._url, f"it lacks the storage {key[:40]!r} that it names")
        if self._was_saved_without_data:
            raise malformed(self._url, "it was saved under skip_data, and so holds no values")
        start = self._aligned_start(member) if self._is_aligned else None
        start = self._stated_start(member) if start is None else start
        if packing := member.packing(self._url):
            self._unpacked_bytes += member.size
            limit = max_unpacked_bytes(self._cursor.size)
            check_limit("size when unpacked", self._unpacked_bytes, limit, self._url)
        crc = member.crc if self._has_crcs else None
        stop = start + member.packed_size
        return Record(self._source, start, stop, member.size, packing, crc, self._is_big_endian)

    @cached_property
    def _storages(self) -> list[Member]:
        return [each for path, each in self.members.items() if path.startswith("data/")]

    @cached_property
    def _was_saved_without_data(self) -> bool:
        crcs = {member.crc for member in self._storages if member.size}
        return self._has_crcs and crcs == {0}

    @cached_property
    def _is_big_endian(self) -> bool:
        member = self.members.get("byteorder")
        if member is None or member.size == len("little"):  # That spares a request.
            return False
        if self.read(member) != b"big":
            raise malformed(self._url, "its byteorder is neither little nor big")
        return True

    @cached_property
    def _is_aligned(self) -> bool:
        """Did torch's own writer lay it out? Then the directory tells where each storage starts,
        and the local records, which lie all over the file, need not be fetched."""
        fits = (self._aligned_start(each) is not None for each in self._storages if each.size)
        return self._aligned_start(self._main) == self._stated_start(self._main) and all(fits)

    @staticmethod
    def _aligned_start(member: Member) -> int | None:
        """Counted back from the next member, over the descriptor that follows the data."""
        if not member.size:
            return 0
        is_wide = max(member.start, member.size) >= SEE_ZIP64
        descriptor = (24 if is_wide else 16) if member.flags & _HAS_DESCRIPTOR else 0
        start = member.room_stop - descriptor - member.packed_size
        padding = start - member.start - LOCAL.size - len(member.raw_name)
        return start if not start % _ALIGNMENT and 0 <= padding < _MAX_PADDING_BYTES else None

    def _stated_start(self, member: Member) -> int:
        self._cursor.position = member.start
        local = self._cursor.read(
            min(LOCAL.size + len(member.raw_name), member.room_stop - member.start)
        )
        return member.start + member.data_offset(local, self._url)

    def read(self, member: Member) -> bytes:
        size = max(member.size, member.packed_size)
        check_limit("size in bytes", size, MAX_JSON_BYTES, self._url, member.name)
        self._cursor.position = self._stated_start(member)
        packed = self._cursor.read(member.packed_size)
        if not (self._has_crcs or member.packing(self._url)):
            return packed
        return b"".join(member_chunks(member, [packed], self._url))
