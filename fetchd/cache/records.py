"""What is stored about an entry, and whether its files still agree with that.

A record is MessagePack, then its CRC-32, so that damage reads as absence. Format 2 has a head of
that kind and then the four fields that may be large, which are mapped so that no lookup reads them.

A record of format 1 is never written, since release 0.1.0 may be reading it. What is learnt about
such an entry goes in a file beside it, which counts for as long as that record stays the same.
"""

import contextlib
import errno
import os
import stat
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import msgspec
from zlib_ng.zlib_ng import crc32

from fetchd.cache.layout import is_format_1
from fetchd.errors import StorageError
from fetchd.model.entry import Entry, Record
from fetchd.runtime.disk import contents_of, map_of, replacing, status_of, unreadable
from fetchd.runtime.spans import DiskSpan, SpanReader, crc_of

RECORD_NAME = "record"
MTIMES_NAME = "record.mtimes"
AMENDED_NAME = "record.amended"
RECORD_NAMES = (MTIMES_NAME, AMENDED_NAME, RECORD_NAME)  # In the order of their removal.
_LARGE_FIELDS = ("stored", "skipped", "annotations", "provenance")
_LARGE_BYTES = 128 << 10
_LARGE_MARK = b"\xc1"  # No MessagePack starts with it.
_HEAD_START = 9  # After the mark and the head's length.
_DECODER = msgspec.msgpack.Decoder(Record)
_COARSEST_CLOCK_NS = 2 * 10**9
_MAX_REMEMBERED = 4096
_BATCH_BYTES = 64 << 20

# Files that passed their CRCs in this process, for caches where that cannot be written down.
_found_sound: set[tuple[tuple[int, ...], ...]] = set()


class Part(NamedTuple):
    """The bytes of an entry that one CRC covers: a tensor, a side file, or the file's frame."""

    name: str
    spans: list[DiskSpan]
    crc: int


class _Head(msgspec.Struct, frozen=True):
    record: Record  # With its large fields left empty.
    lengths: list[int]  # Of those, which follow the head.
    crc: int  # Of them all.
    mtime: int  # The file's date as it was written. With any other, the CRC is checked at once.


def encode_record(record: Record) -> bytes:
    return _with_crc(msgspec.msgpack.encode(record))


def decode_record(data: bytes | memoryview) -> Record | None:
    try:
        return _DECODER.decode(_without_crc(data))
    except msgspec.DecodeError:
        return None


def _with_crc(body: bytes) -> bytes:
    return body + crc32(body).to_bytes(4, "little")


def _without_crc(data: bytes | memoryview) -> memoryview:
    """Empty if it is damaged."""
    body = memoryview(data)[:-4]
    return body if crc32(body).to_bytes(4, "little") == data[-4:] else body[:0]


def write_record(path: Path, record: Record) -> None:
    """A small one has the mark too. A daemon's client of release 0.1.0 would take it for one of its
    own otherwise, and fail on its table. As it is, that client copies the file."""
    fields = [getattr(record, name) for name in _LARGE_FIELDS]
    lengths, crc = list(map(len, fields)), 0
    for field in fields:
        crc = crc32(field, crc)
    small = msgspec.structs.replace(record, **dict.fromkeys(_LARGE_FIELDS, msgspec.Raw(b"\xc0")))
    mtime = int(time.time()) // 2 * 2 - 2  # One that any file system can hold, and no edit gives.
    head = _with_crc(msgspec.msgpack.encode(_Head(small, lengths, crc, mtime)))
    with path.open("wb") as file:
        file.writelines([_LARGE_MARK, len(head).to_bytes(8, "little"), head, *fields])
    with contextlib.suppress(OSError):
        os.utime(path, (mtime, mtime))


def replace_record(entry: Entry) -> None:
    """Raises FileNotFoundError if the entry has gone."""
    if not is_format_1(entry.folder):
        with replacing(entry.folder / RECORD_NAME) as temporary:
            write_record(temporary, entry.record)
        return
    base_crc = (entry.folder / RECORD_NAME).read_bytes()[-4:]
    with replacing(entry.folder / AMENDED_NAME) as temporary:
        temporary.write_bytes(base_crc + encode_record(entry.record))


def read_entry(folder: Path) -> Entry | None:
    """None if there is no sound record. A copy of an entry under another name is not an entry."""
    record = _read_amended(folder) if is_format_1(folder) else _read_record(folder / RECORD_NAME)
    return Entry(record, folder) if record and record.id == folder.name else None


def _read_amended(folder: Path) -> Record | None:
    data = contents_of(folder / RECORD_NAME) or b""
    if not (record := decode_record(data)):
        return None
    amended = memoryview(contents_of(folder / AMENDED_NAME) or b"")
    return (amended[:4] == data[-4:] and decode_record(amended[4:])) or record


def _read_record(path: Path, *, trusts_date: bool = True) -> Record | None:
    try:
        with path.open("rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            if status.st_size < _LARGE_BYTES:
                return _decode_file(memoryview(file.readall()), None)
            data = map_of(file.fileno(), status.st_size)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    except OSError as error:
        raise unreadable(path, error) from None
    return _decode_file(data, status.st_mtime if trusts_date else None)


def _decode_file(data: memoryview, mtime: float | None) -> Record | None:
    if data[:1] != _LARGE_MARK:
        return decode_record(data)
    start = _HEAD_START + int.from_bytes(data[1:_HEAD_START], "little")
    try:
        head = msgspec.msgpack.decode(_without_crc(data[_HEAD_START:start]), type=_Head)
    except msgspec.DecodeError:
        return None
    if start + sum(head.lengths) != len(data):
        return None
    if mtime != head.mtime and crc32(data[start:]) != head.crc:
        return None
    fields = {}
    for name, length in zip(_LARGE_FIELDS, head.lengths, strict=False):
        fields[name], start = msgspec.Raw(data[start : start + length]), start + length
    return msgspec.structs.replace(head.record, **fields)


def expose_rotten_record(folder: Path) -> bool:
    """Read all of a record. If it is damaged, its date is changed, so that lookups see that too."""
    path = folder / RECORD_NAME
    if not status_of(path) or _read_record(path, trusts_date=False):
        return False
    with contextlib.suppress(OSError):
        os.utime(path)
    return True


def is_whole(entry: Entry) -> bool:
    """Are its files there, and unedited? They are read only if their dates have changed, which
    copying a cache does too."""
    statuses = _statuses_of(entry)
    if [status.st_size for status in statuses] != entry.sizes:
        return False
    with contextlib.suppress(StorageError):
        if contents_of(entry.folder / MTIMES_NAME) == _mtimes(entry, statuses):
            return True
    if _identity(statuses) in _found_sound:
        return True
    if find_damage(entry):
        return False
    _make_read_only(entry)
    try:
        _write_mtimes(entry, statuses)
    except OSError:
        if len(_found_sound) >= _MAX_REMEMBERED:
            _found_sound.clear()
        _found_sound.add(_identity(statuses))
    return True


def has_its_sizes(entry: Entry) -> bool:
    """What can be told of `is_whole` without ever reading a file."""
    return [status.st_size for status in _statuses_of(entry)] == entry.sizes


def _statuses_of(entry: Entry) -> list[os.stat_result]:
    """Of those of its files that are there."""
    return list(filter(None, (status_of(path, follow_symlinks=True) for path in entry.paths)))


def backdate(entry: Entry) -> None:
    """Make even an edit of this moment show in the dates of files that were just written. A file
    that has other links keeps its date, which other entries have noted."""
    for path in entry.paths:
        with contextlib.suppress(OSError):
            if (status := path.lstat()).st_nlink == 1:
                # Rounded down to what a tar file, an image's layer and any file system keep.
                ticks = status.st_mtime_ns // _COARSEST_CLOCK_NS - 1
                os.utime(path, ns=(status.st_atime_ns, ticks * _COARSEST_CLOCK_NS))


def seal(entry: Entry) -> None:
    """Protect files that are known to be sound, and note their dates."""
    _make_read_only(entry)
    _write_mtimes(entry, _statuses_of(entry))


def distrust(entry: Entry, damaged: Collection[str] = ()) -> None:
    """Make the next hit check the CRCs, since bit rot leaves the files' dates as they were. The
    files with this damage get new dates, for the sake of other entries that share them."""
    _found_sound.clear()
    with contextlib.suppress(OSError):
        _write_mtimes(entry, [])
    for path in {entry.stored_files.get(name, entry.path) for name in damaged}:
        with contextlib.suppress(OSError):
            if path.lstat().st_nlink > 1:
                os.utime(path)


def _make_read_only(entry: Entry) -> None:
    for path in entry.paths:
        with contextlib.suppress(OSError):  # Only its owner may, and not on every file system.
            if stat.S_ISREG(mode := path.lstat().st_mode):
                path.chmod(stat.S_IMODE(mode) & ~0o222)


def _write_mtimes(entry: Entry, statuses: list[os.stat_result]) -> None:
    """Neither atomic nor flushed: a torn list costs one more check."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
    with open(os.open(entry.folder / MTIMES_NAME, flags, 0o666), "wb") as file:
        file.write(_mtimes(entry, statuses))


def _mtimes(entry: Entry, statuses: list[os.stat_result]) -> bytes:
    return msgspec.json.encode(
        (list(entry.stored_files), [status.st_mtime_ns for status in statuses])
    )


def files_without_a_record(folder: Path) -> list[Path]:
    """What fetchd may have put in an entry's folder. The list of dates names the side files too."""
    sides: list[str] = []
    with contextlib.suppress(msgspec.DecodeError):
        listed = contents_of(folder / MTIMES_NAME) or b""
        sides, _ = msgspec.json.decode(listed, type=tuple[list[str], list[int]])
    inside = [f"files/{name}" for name in sides if ".." not in name.split("/")]
    return [folder / name for name in ("model.npz", "model.ann1", *inside, *RECORD_NAMES)]


def _identity(statuses: list[os.stat_result]) -> tuple[tuple[int, ...], ...]:
    return tuple((s.st_dev, s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for s in statuses)


def find_damage(entry: Entry) -> list[str]:
    """The names of the tensors and files that differ from what was published."""
    # A hit does without these imports.
    from concurrent.futures import ThreadPoolExecutor

    from fetchd.runtime.threads import usable_cores

    with ThreadPoolExecutor(min(8, usable_cores())) as pool:
        damaged = [name for names in pool.map(_failing, _batches(entry)) for name in names]
    names = [entry.path.name] * (entry.record.format != "original") + list(entry.stored_files)
    sizes = zip(names, entry.paths, entry.sizes, strict=True)
    grown = [name for name, path, size in sizes if _size_of(path) > size]
    return list(dict.fromkeys(damaged + grown))


def damaged_side_files(entry: Entry) -> list[str]:
    return _failing(_file_parts(entry, entry.files))


def parts_of(entry: Entry) -> list[Part]:
    """Every byte of its files, by the CRC that covers it."""
    return [part for batch in _batches(entry) for part in batch]


def _size_of(path: os.PathLike[str]) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0


def _batches(entry: Entry) -> list[list[Part]]:
    path, record = entry.path, entry.record
    if record.format == "original":
        return [[part] for part in _file_parts(entry, entry.stored_files)]
    batches: list[list[Part]] = [[]]
    frame, position = [], 0
    for tensor in sorted(entry.stored, key=lambda tensor: (tensor.offset, tensor.nbytes)):
        frame.append(DiskSpan(path, position, tensor.offset))
        position = tensor.offset + tensor.nbytes
        batches[-1].append(Part(tensor.name, [DiskSpan(path, tensor.offset, position)], tensor.crc))
        if position - batches[-1][0].spans[0].start > _BATCH_BYTES:
            batches.append([])
    frame.append(DiskSpan(path, position, record.size))
    return [*batches, [Part(path.name, frame, record.frame_crc), *_file_parts(entry, entry.files)]]


def _file_parts(entry: Entry, paths: dict[str, Path]) -> list[Part]:
    files = entry.record.files
    return [
        Part(name, [DiskSpan(path, 0, files[name].size)], files[name].crc)
        for name, path in paths.items()
    ]


def _failing(parts: list[Part]) -> list[str]:
    with SpanReader() as reader:
        return [part.name for part in parts if is_damaged(reader, part)]


def is_damaged(reader: SpanReader, part: Part) -> bool:
    """A bad sector is damage. A lack of permission or of descriptors is not."""
    try:
        return crc_of(reader, part.spans) != part.crc
    except (EOFError, FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return True
    except OSError as error:
        if error.errno not in (errno.EIO, errno.EBADMSG):
            raise unreadable(part.spans[0].path, error) from None
        return True
