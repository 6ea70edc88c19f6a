"""A bundle: an ordinary tar of sources' files under their own names, with an index of manifests.

    fetchd-bundle.json   the index
    SHA256SUMS           of the index and of every file, as `sha256sum -c` reads them
    1-NAME/PATH ...      a folder for each source

It is written whole or not at all. A reader believes nothing in it that it has not checked.
"""

import contextlib
import hashlib
import io
import re
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import msgspec

from fetchd.cache.removal import open_entry
from fetchd.errors import FormatError, IntegrityError, UsageError
from fetchd.model.entry import Entry
from fetchd.model.manifest import Blob, Locked
from fetchd.runtime.disk import replacing, storage_errors
from fetchd.runtime.threads import check_cancelled

INDEX_NAME = "fetchd-bundle.json"
_SUMS_NAME = "SHA256SUMS"
_VERSION = 1
_CHUNK_BYTES = 1 << 20
_MAX_INDEX_BYTES = 64 << 20


class Bundled(msgspec.Struct, frozen=True, omit_defaults=True):
    """One source of a bundle."""

    manifest: Locked
    usual: list[str] | None = None  # As in an entry's provenance.
    listing: list[str] | None = None
    cache_name: str = ""  # If the source has a query, whose values the manifest masks.
    sizes: dict[str, int] = {}  # These two are as in the provenance too.
    is_public: bool = False


class _Version(msgspec.Struct):
    version: int


class _Index(_Version):
    sources: list[Bundled]


def write_bundle(path: Path, sources: Sequence[tuple[Bundled, Entry]]) -> None:
    """The same sources give the same bytes: there is no date, owner or local path in it."""
    bundled = [each for each, _ in sources]
    index = msgspec.json.format(msgspec.json.encode(_Index(_VERSION, bundled))) + b"\n"
    with contextlib.ExitStack() as stack:
        for _, entry in sources:
            stack.enter_context(open_entry(entry))  # Keeps eviction away.
        stack.enter_context(storage_errors(path))
        out = stack.enter_context(stack.enter_context(replacing(path)).open("xb"))
        for name, data in ((INDEX_NAME, index), (_SUMS_NAME, _sums(index, bundled))):
            _add(out, name, io.BytesIO(data), len(data))
        for number, (each, entry) in enumerate(sources):
            for name, blob in each.manifest.files.items():
                with entry.stored_files[name].open("rb") as file:
                    found = _add(out, _member_name(number, each, name), file, blob.size)
                if found != blob:
                    hint = f"Run `fetchd verify --repair {entry.id}`."
                    raise IntegrityError(f"The cached {name} is damaged. {hint}", url=entry.source)
        out.write(bytes(2 * tarfile.BLOCKSIZE))
        out.write(bytes(-out.tell() % tarfile.RECORDSIZE))


class Bundle:
    """An open bundle whose members are exactly the plain files, and sizes, that its index lists."""

    def __init__(self, path: Path, tar: tarfile.TarFile) -> None:
        self._path, self._tar = path, tar
        self._members = self._plain_members()
        index = self._read_small(INDEX_NAME)
        sums = self._read_small(_SUMS_NAME)
        if not sums.startswith(_sums(index, [])):
            raise self._damaged(f"{INDEX_NAME} does not have the SHA-256 that is stated")
        self.sources = self._parse(index)
        if sums != _sums(index, self.sources):
            raise self._damaged(f"{_SUMS_NAME} disagrees with {INDEX_NAME}")
        listed = dict(_listed(self.sources))
        if others := self._members.keys() - listed.keys() - {INDEX_NAME, _SUMS_NAME}:
            raise self._invalid(f"its index does not list {min(others)!r}")
        for name, blob in listed.items():
            if name not in self._members or self._members[name].size != blob.size:
                raise self._damaged(f"{name} is missing, or has another size than is stated")

    def extract(self, number: int, name: str, target: Path) -> None:
        """Copy one of a source's files, and check it. No name from the tar becomes a path.

        Several threads may do this at once."""
        source = self.sources[number]
        member, blob = _member_name(number, source, name), source.manifest.files[name]
        with self._path.open("rb") as file, target.open("wb") as out:
            file.seek(self._members[member].offset_data)
            if _copy(file, out, blob.size) != blob:
                raise self._damaged(f"{member} does not have the SHA-256 that is stated")

    def _plain_members(self) -> dict[str, tarfile.TarInfo]:
        """Folders and a leading "./" pass, since tar adds them when a bundle is packed again."""
        members = {}
        for member in self._tar:
            check_cancelled()
            name = member.name.removeprefix("./")
            if member.isdir():
                continue
            if not member.isreg() or member.issparse() or member.size < 0:
                raise self._invalid(f"{name!r} is a link, or no plain file")
            if name in members:
                raise self._invalid(f"it holds {name!r} twice")
            members[name] = member
        return members

    def _read_small(self, name: str) -> bytes:
        if name not in self._members or self._members[name].size > _MAX_INDEX_BYTES:
            raise self._invalid(f"it has no {name} of up to {_MAX_INDEX_BYTES >> 20} MiB")
        file = self._tar.extractfile(self._members[name])
        assert file
        return file.read()

    def _parse(self, index: bytes) -> list[Bundled]:
        try:
            if (version := msgspec.json.decode(index, type=_Version).version) != _VERSION:
                raise UsageError(f"it is of version {version}, which takes a newer fetchd")
            sources = msgspec.json.decode(index, type=_Index).sources
            return [msgspec.structs.replace(s, manifest=s.manifest.cleaned()) for s in sources]
        except (msgspec.DecodeError, UnicodeError, RecursionError, UsageError) as error:
            raise self._invalid(str(error).removesuffix(".")) from None

    def _invalid(self, cause: str) -> FormatError:
        return FormatError(f"{self._path} is not a valid bundle: {cause}.")

    def _damaged(self, cause: str) -> IntegrityError:
        return _damaged(self._path, cause)


@contextlib.contextmanager
def open_bundle(path: Path) -> Iterator[Bundle]:
    """It must be uncompressed, so that what it takes up in the cache is bounded by its size."""
    with contextlib.ExitStack() as stack:
        try:
            tar = stack.enter_context(tarfile.open(path, "r:"))
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from None
        except (tarfile.TarError, ValueError, OverflowError, MemoryError):
            raise FormatError(f"{path} is no tar file. If it is compressed, unpack it.") from None
        try:
            bundle = Bundle(path, tar)
        except (tarfile.TarError, ValueError, OverflowError, MemoryError):
            raise _damaged(path, "it is cut short, or a header is wrong") from None
        yield bundle


def _damaged(path: Path, cause: str) -> IntegrityError:
    return IntegrityError(f"{path} is damaged: {cause}. Nothing was imported. Copy it again.")


def _member_name(number: int, source: Bundled, path: str) -> str:
    address = source.manifest.source.partition("?")[0].removesuffix(source.manifest.main_file)
    label = re.sub(r"[^\w.-]", "_", address.rstrip("/").rpartition("/")[2], flags=re.ASCII)
    return f"{number + 1}-{label[:64]}/{path}"


def _listed(sources: Sequence[Bundled]) -> Iterator[tuple[str, Blob]]:
    for number, source in enumerate(sources):
        for path, blob in source.manifest.files.items():
            yield _member_name(number, source, path), blob


def _sums(index: bytes, sources: Sequence[Bundled]) -> bytes:
    lines = [f"{hashlib.sha256(index).hexdigest()}  {INDEX_NAME}\n"]
    return "".join(lines + [f"{blob.sha256}  {name}\n" for name, blob in _listed(sources)]).encode()


def _add(out: IO[bytes], name: str, file: IO[bytes], size: int) -> Blob:
    """TarFile.addfile could neither hash what it copies nor be cancelled."""
    member = tarfile.TarInfo(name)
    member.size = size
    out.write(member.tobuf(tarfile.PAX_FORMAT, "utf-8"))
    written = _copy(file, out, size)
    out.write(bytes(-size % tarfile.BLOCKSIZE))
    return written


def _copy(source: IO[bytes], target: IO[bytes], limit: int) -> Blob:
    sha256, size = hashlib.sha256(), 0
    while chunk := source.read(min(_CHUNK_BYTES, limit - size)):
        check_cancelled()
        sha256.update(chunk)
        size += target.write(chunk)
    return Blob(sha256.hexdigest(), size)
