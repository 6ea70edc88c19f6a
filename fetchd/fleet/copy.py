"""An entry as a published version: its files, and its record as one more.

A record comes from another machine, so nothing in it is used unless `read_copy` passes it.
"""

import hashlib
import itertools
import math
import re
from pathlib import Path

import msgspec
from msgspec.structs import replace

from fetchd.cache.records import decode_record, encode_record
from fetchd.errors import FormatError, UsageError
from fetchd.model.entry import Entry, Key, Record, encoded
from fetchd.model.limits import MAX_RANK
from fetchd.model.manifest import Blob, path_in, pick
from fetchd.model.request import Request
from fetchd.model.tensors import BLOCK_TYPES, DTYPES, STRING, StoredTensor, byte_count
from fetchd.origins.companions import side_candidates
from fetchd.publishing.push import Files, contents_of_entry
from fetchd.publishing.target import Content
from fetchd.pulls.arrivals import has_sound_files

RECORD = "record"  # The version's main file, so that no pull of it looks for tensors.
MAX_RECORD_BYTES = 256 << 20
MAGIC = b"fetchd\0\1"  # Opens the record, or it would pass for a checkpoint in MessagePack.


def copy_name(key: Key, request: Request) -> str:
    """Side files and digests are no part of a cache's key. Here they are, so that machines which
    differ in them do not keep replacing each other's copy."""
    locked = request.manifest and request.manifest.files
    parts = (key, request.files, request.without, request.sha256, locked)
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()[:32]


def names_of(entry: Entry) -> list[str]:
    """The version's paths for an entry's `paths`."""
    return [path.relative_to(entry.folder).as_posix() for path in entry.paths]


def files_of(entry: Entry, scratch: Path) -> Files:
    """Blocks, for as long as it takes to hash an npz or ANN1 file."""
    scratch.write_bytes(MAGIC + encode_record(entry.record))
    own = [] if entry.record.format == "original" else [Content.of(entry.path)]
    contents = [*own, *contents_of_entry(entry).values()]
    return {RECORD: Content.of(scratch), **dict(zip(names_of(entry), contents, strict=True))}


def read_copy(data: bytes, blobs: dict[str, Blob]) -> Entry:
    """An entry with no folder. Raises FormatError if its record is damaged, describes other files
    than the manifest does, or something that no pull could have made."""
    record = decode_record(data.removeprefix(MAGIC))
    try:
        if record and _is_sound(entry := Entry(record, Path())) and _consists_of(entry, blobs):
            return Entry(_without_max_age(entry), Path())
    except (ValueError, TypeError, SyntaxError, RecursionError, msgspec.DecodeError, UsageError):
        pass
    raise FormatError("The copy's record is damaged.")


def is_as_pinned(copy: Entry, request: Request) -> bool:
    """Do its files have the digests that the caller requires? A pinned copy is of originals."""
    record, lock = copy.record, request.manifest
    kept = {name: Blob(file.sha256, file.size) for name, file in record.files.items()}
    if lock and not (
        lock.main_file in ("", copy.main_path)
        and kept.items() <= lock.files.items()
        and kept.keys() >= set(request.locked_paths)  # A missing config would change the model too.
    ):
        return False
    if not request.sha256:
        return True
    main = kept.pop(copy.main_path, None)
    # No pull publishes weights in several files under the digest of one.
    sides = pick(side_candidates(kept), kept, request.files, ())
    is_whole = record.is_one_file and kept.keys() <= sides
    return is_whole and main is not None and main.sha256 == request.sha256


def _consists_of(entry: Entry, blobs: dict[str, Blob]) -> bool:
    """A pull holds each file to the manifest, and so to the digests that the record states."""
    sizes = {name: blob.size for name, blob in blobs.items() if name != RECORD}
    if sizes != dict(zip(names_of(entry), entry.sizes, strict=True)):
        return False
    for name, file in entry.record.files.items():
        version = entry.provenance.versions.get(file.reference)
        stated = version.digest if version else None
        expected = stated.hex if stated and stated.meanings == ["sha256"] else file.sha256
        if not expected == file.sha256 == blobs[f"files/{name}"].sha256:
            return False
    return True


def _without_max_age(entry: Entry) -> Record:
    """Those times are on another machine's clock."""
    provenance = entry.provenance
    versions = {ref: replace(each, fresh_until=0) for ref, each in provenance.versions.items()}
    provenance = replace(provenance, versions=versions)
    return replace(entry.record, fresh_until=0, provenance=encoded(provenance))


def _is_sound(entry: Entry) -> bool:
    record, provenance = entry.record, entry.provenance
    _ = entry.annotations, entry.skipped  # Decoding them is the check.
    main_file = provenance.versions.get(record.main_file)
    return (
        re.fullmatch("[0-9a-f]{12}", record.id) is not None
        and not record.destination
        and main_file is not None
        and not main_file.absent
        and provenance.headers.keys() <= provenance.versions.keys()
        and has_sound_files(record)
        and all(map(provenance.versions.__contains__, entry.by_reference.keys() - {""}))
        and provenance.sha256s.keys() <= provenance.versions.keys()
        and (_has_originals(entry) if record.format == "original" else _has_tensors(entry))
    )


def _has_originals(entry: Entry) -> bool:
    """Their table is not looked at, since it is read from the files again."""
    record, folder = entry.record, entry.folder_reference
    is_in_place = (path_in(folder, file.reference) == name for name, file in record.files.items())
    return record.size == 0 and entry.main_path in record.files and all(is_in_place)


def _has_tensors(entry: Entry) -> bool:
    record = entry.record
    runs = sorted((each.offset, each.offset + each.nbytes) for each in entry.stored if each.nbytes)
    return (
        record.size > 0
        and record.is_mappable
        and all(file.is_side for file in record.files.values())
        and len(entry.stored) == len(entry.tensors) == record.tensor_count
        and all(_fits(tensor, record.size) for tensor in entry.stored)
        and all(one[1] <= other[0] for one, other in itertools.pairwise(runs))
    )


def _fits(tensor: StoredTensor, file_size: int) -> bool:
    if len(tensor.shape) > MAX_RANK or min(tensor.offset, tensor.nbytes, *tensor.shape) < 0:
        return False
    if tensor.file or tensor.offset + tensor.nbytes > file_size:
        return False
    if (block := BLOCK_TYPES.get(tensor.dtype)) and not block.fills_rows(tensor.shape):
        return False
    if block or tensor.dtype in DTYPES:
        return tensor.nbytes == byte_count(tensor.dtype, tensor.shape)
    if tensor.dtype == STRING:
        return tensor.nbytes >= 4 * math.prod(tensor.shape)
    from fetchd.model.arrays import numpy_dtype

    dtype = numpy_dtype(tensor.dtype)
    return not dtype.hasobject and tensor.nbytes == dtype.itemsize * math.prod(tensor.shape)
