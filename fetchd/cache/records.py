"""An entry's record on disk: MessagePack, then its CRC-32, so that damage reads as absence."""

import os
from pathlib import Path

import msgspec
from zlib_ng.zlib_ng import crc32

from fetchd.model.entry import Entry, Record

RECORD_NAME = "record"
_DECODER = msgspec.msgpack.Decoder(Record)


def encode_record(record: Record) -> bytes:
    body = msgspec.msgpack.encode(record)
    return body + crc32(body).to_bytes(4, "little")


def decode_record(data: bytes) -> Record | None:
    body = memoryview(data)[:-4]
    if crc32(body).to_bytes(4, "little") != data[-4:]:
        return None
    try:
        return _DECODER.decode(body)
    except msgspec.DecodeError:
        return None


def read_entry(folder: Path) -> Entry | None:
    try:
        record = decode_record((folder / RECORD_NAME).read_bytes())
    except OSError:
        return None
    return Entry(record, folder) if record else None


def is_whole(entry: Entry) -> bool:
    """Are its files there, at their sizes? Only `verify` reads their contents."""
    sizes = {entry.files[name]: file.size for name, file in entry.record.files.items()}
    sizes[entry.path] = entry.record.size
    try:
        return all(os.stat(path).st_size == size for path, size in sizes.items())
    except OSError:
        return False
