"""An HDF5 file's datasets, each named by its path. Attributes are the metadata.

The root's attributes are keys of the metadata, and the others lie under "/" and their owner's path.
References, ragged arrays and empty dataspaces are left out, with a warning.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from fetchd.formats.checks import (
    Budget,
    check_limit,
    checked_info,
    checked_name,
    left_out_notices,
    malformed,
    refused,
    storable,
    wrong_size,
)
from fetchd.formats.codecs import StoredArray
from fetchd.formats.cursor import Cursor, walk
from fetchd.formats.hdf5 import messages
from fetchd.formats.hdf5.chunks import plan_chunks
from fetchd.formats.hdf5.messages import Dataset, Group, Link
from fetchd.formats.hdf5.process import Worker, running_worker
from fetchd.formats.local import piece
from fetchd.formats.sniff import starts_a_record
from fetchd.formats.unpack import write_scratch
from fetchd.model import limits
from fetchd.model.plan import Annotations, ByteSource, Plan, PlannedTensor, Wanted
from fetchd.model.tensors import DTYPES, LEFT_OUT, STRING, TensorInfo

_SIGNATURE = b"\x89HDF\r\n\x1a\n"


async def read_hdf5(source: ByteSource, head: bytes, wanted: Wanted) -> Plan:
    async with running_worker() as worker:
        plan = await read_with(worker, source, head, wanted)
    stop = _stated_end(head)
    has_more = stop > 0 and await starts_a_record(source, stop)  # Drivers may pad a file.
    return msgspec.structs.replace(plan, stop=stop if has_more else None)


def _stated_end(head: bytes) -> int:
    """By the superblock, which counts from where it takes itself to lie. 0 if `head` has none."""
    places = (0, *(512 << n for n in range(7)))
    start = next((at for at in places if head.startswith(_SIGNATURE, at)), len(head))
    if len(block := head[start:]) < 16:
        return 0
    version = block[8]
    width, first = (block[13], 24 + 4 * version) if version < 2 else (block[9], 12)
    base, _, end = (int.from_bytes(block[first + n * width :][:width], "little") for n in range(3))
    return start + end - base


async def read_with(worker: Worker, source: ByteSource, head: bytes, wanted: Wanted) -> Plan:
    return await walk(source, lambda cursor: _File(worker, source, cursor).plan(wanted), head)


class _File:
    def __init__(self, worker: Worker, source: ByteSource, cursor: Cursor) -> None:
        self._worker, self._source, self._cursor, self._url = worker, source, cursor, source.url
        self._objects: dict[int, Group | Dataset] = {}
        self._links: dict[int, list[Link]] = defaultdict(list)
        self._growth = Budget.for_growth(cursor.size, source.url)
        self._chunks = Budget("count of chunks", limits.MAX_HDF5_CHUNKS, source.url)

    def plan(self, wanted: Wanted) -> Plan:
        tensors, skipped, others = [], [], {}
        found = self._list()
        metadata = self._objects[0].attributes
        for name, each in found:
            if each.attributes:
                metadata[f"/{name}"], each.attributes = each.attributes, {}  # Once, if it is tied.
            if isinstance(each, Group):
                continue
            if not (each.dtype or each.refusal):
                others[name] = "a dataset of references, of ragged arrays or of no values"
            elif wanted(name):
                tensors.append(self._planned(name, each))
            else:
                skipped.append(name)
        notices = left_out_notices(others, wanted, self._url)
        annotations = Annotations(storable(metadata | ({LEFT_OUT: others} if others else {})))
        return Plan("hdf5", self._source, tensors, skipped, annotations, notices=notices)

    def _list(self) -> list[tuple[str, Group | Dataset]]:
        headers, link_count = Budget.for_metadata(self._url), 0
        for message, size in self._worker.ask(messages.Open(self._cursor.size), self._cursor):
            headers.spend(size)
            if isinstance(message, Link):
                self._links[message.group].append(message)
                link_count += 1
            else:
                self._objects[message.number] = message
        limit = min(limits.MAX_REPEATS * link_count, limits.MAX_TENSORS)
        paths = Budget("count of paths, through groups that are linked again,", limit, self._url)
        return list(self._under([0], "", paths, Budget.for_names(self._url)))

    def _under(
        self, groups: list[int], prefix: str, paths: Budget, names: Budget
    ) -> Iterator[tuple[str, Group | Dataset]]:
        """What has several links is there under each name."""
        for link in self._links[groups[-1]]:
            name = checked_name(prefix + link.name, self._url)
            paths.spend(1)
            names.spend(len(name))
            check_limit("depth", len(groups), limits.MAX_TREE_DEPTH, self._url)
            if link.target in groups:
                raise malformed(self._url, "it is a cycle: a link to a group that holds it", name)
            yield name, self._objects[link.target]
            yield from self._under([*groups, link.target], f"{name}/", paths, names)

    def _planned(self, name: str, dataset: Dataset) -> PlannedTensor:
        source, url, size = self._source, self._url, self._cursor.size
        if dataset.refusal or not dataset.dtype:
            raise refused(url, dataset.refusal or "it is no tensor", name)
        check_limit("element's size", dataset.item_bytes, limits.MAX_ITEM_BYTES, url, name)
        item_bytes = None if dataset.dtype in DTYPES else dataset.item_bytes
        info = checked_info(name, dataset.dtype, dataset.shape, url, item_bytes=item_bytes)
        if not info.nbytes:
            return PlannedTensor(info, (piece(source, 0, 0),))
        if dataset.start is None:
            self._growth.spend(dataset.unpacked_bytes)
            return self._located(info, dataset)
        if (stop := dataset.start + info.nbytes) > size:
            raise wrong_size(url, size, stop, name)
        swapped = StoredArray(source, 0, stored_dtype=dataset.stored_dtype)
        pieces = (piece(source, dataset.start, stop),)
        return PlannedTensor(info, pieces, swapped if dataset.stored_dtype else None)

    def _located(self, info: TensorInfo, dataset: Dataset) -> PlannedTensor:
        """What only the library can decode, such as LZF or strings, it decodes now."""
        answer = self._worker.ask(messages.Locate(dataset.number), self._cursor, info.name)
        first, _ = next(answer)
        if isinstance(first, messages.Chunks):
            next(answer, None)
            self._chunks.spend(len(first.table) // 24)
            stored = dataset.stored_dtype or f"'|V{dataset.item_bytes}'"
            return plan_chunks(self._source, self._cursor.size, info, stored, first)

        def values() -> Iterator[Any]:
            yield first.data
            for message, size in answer:
                self._growth.spend(size if info.dtype == STRING else 0)
                yield message.data

        self._growth.spend(len(first.data) if info.dtype == STRING else 0)
        span = write_scratch(values(), self._source.scratch_path())
        if info.dtype == STRING:
            info = msgspec.structs.replace(info, nbytes=span.size)
        return PlannedTensor(info, (span,))
