"""Local files as an origin, so that they take the same path as any other."""

import asyncio
import contextlib
import os
import stat
import time
from collections.abc import Callable
from io import FileIO
from pathlib import Path

import aiofiles.os

from fetchd.errors import (
    AuthError,
    FetchdError,
    FormatError,
    NotFoundError,
    StorageError,
    UsageError,
)
from fetchd.model.manifest import path_in
from fetchd.model.version import RECENT_SECONDS, Version
from fetchd.net.requester import Requester
from fetchd.net.retry import OriginChangedError
from fetchd.origins.base import Listed, Origin, Pourer, Reply
from fetchd.origins.source import Source
from fetchd.runtime.threads import check_cancelled, in_thread

_CHUNK_BYTES = 1 << 20
_SMALL_BYTES = 64 << 10  # So much is read on opening a file, in the same hop to a thread.
_CLOCK_TICK_SECONDS = 0.02  # Writes within one tick of the kernel's clock get the same time.


class LocalOrigin(Origin):
    """Files on this machine. A reference is an absolute path."""

    has_exact_validators = True

    def __init__(self, source: Source, requester: Requester) -> None:
        super().__init__(source, requester)
        self._opener = _Opener()

    async def main_file(self) -> str | None:
        return None if await self.may_be_folder() else self.address

    async def may_be_folder(self) -> bool:
        return await aiofiles.os.path.isdir(self.address)

    async def list_files(self, folder: str) -> Listed | None:
        try:
            sizes, closed = await in_thread(lambda: _walk(folder))
        except PermissionError:  # Its files may be open to whoever knows their names.
            return None
        except OSError as error:
            raise _unreadable(folder, error) from None
        for path in closed:
            self.requester.report.notice(f"{path} cannot be listed, so its files are left out.")
        return sizes

    def join(self, reference: str, path: str, *, literal: bool = False) -> str:
        if "://" in path or not path.isprintable():
            message = f"{reference} names a file that is not beside it. Pull it from its server."
            raise FormatError(message, url=reference)
        return os.path.normpath(f"{os.path.dirname(reference)}/{path.replace(chr(92), '/')}")

    def local_path(self, reference: str) -> Path:
        return Path(reference)

    async def get(
        self,
        reference: str,
        span: tuple[int, int | None] | None,
        *,
        known: Version | None = None,
        tied_to: Version | None = None,
    ) -> Reply:
        try:
            return await self._opener.open(reference, span or (0, None), known)
        except OSError as error:
            failure = _unreadable(reference, error)
        except UnicodeEncodeError:
            message = f"{reference} cannot be named in this locale. Use a UTF-8 one."
            failure = UsageError(message, url=reference)
        if isinstance(failure, NotFoundError) and reference == self.address:
            hint = self.source.doubt or "A URL starts with https://, and a Hub model with hf://."
            failure.args = (f"{failure} {hint}",)
        raise failure


def _walk(root: str) -> tuple[Listed, list[str]]:
    """Blocks. Gives the files, and the subfolders that may not be read. Links are followed, but
    not to a folder that they are in. Hidden folders and caches are not entered."""
    sizes: Listed = {}
    closed, waiting = [], [(root, [os.path.realpath(root)])]
    while waiting:
        check_cancelled()
        folder, above = waiting.pop()
        try:
            with os.scandir(folder) as scan:
                entries = list(scan)
        except PermissionError:
            if folder == root:
                raise
            closed.append(folder)
            continue
        if folder != root and any(entry.name == "CACHEDIR.TAG" for entry in entries):
            continue
        for entry in entries:
            with contextlib.suppress(OSError):  # A link that leads nowhere, or to itself.
                if entry.is_file() and (path := path_in(root, entry.path)):
                    sizes[path] = entry.stat().st_size
                elif entry.is_dir() and not entry.name.startswith("."):
                    real = os.path.realpath(entry.path)
                    if not any(Path(each).is_relative_to(real) for each in above):
                        waiting.append((entry.path, [*above, real]))
    return sizes, closed


class _FileReply:
    """A span of an open file. Whichever thread reads its last byte closes the file."""

    is_range = True
    packed_sha256: str | None = None
    pourer: Pourer | None = None

    def __init__(self, file: FileIO, span: tuple[int, int | None], known: Version | None) -> None:
        self._file = file
        self.version = _version_of(file)
        self._etag = self.version.etag  # An origin that builds on this one states its own version.
        self.is_unchanged = known is not None and known.etag == self.version.etag
        self.start = self._position = span[0]
        size = self.version.size or 0
        self._stop = size if span[1] is None else min(size, span[1])
        self._ahead = b""

    def read_ahead(self) -> None:
        """Blocks. A small span then needs no second hop to a thread."""
        if self.is_unchanged or self._position >= self._stop:
            self._file.close()
        elif self._stop - self._position <= _SMALL_BYTES:
            self._ahead = self._read()

    async def read(self) -> bytes:
        chunk, self._ahead = self._ahead, b""
        return chunk if chunk or self._file.closed else await aiofiles.os.wrap(self._read)()

    def _read(self) -> bytes:
        count = min(_CHUNK_BYTES, self._stop - self._position)
        try:
            chunk = os.pread(self._file.fileno(), count, self._position)
        except OSError as error:
            raise _unreadable(str(self._file.name), error) from None
        self._position += len(chunk)
        if _version_of(self._file).etag != self._etag:
            raise OriginChangedError(str(self._file.name))
        if self._position >= self._stop:
            self._file.close()
        return chunk

    def expect_speed(self, stalls: int) -> None:
        """A disk has no connection to replace."""

    def close(self) -> None:
        self._file.close()


_Opened = _FileReply | float | Exception  # A number is the seconds to wait before opening it.


class _Opener:
    """Opens files on a thread. Those asked for in one turn of the loop share the hop to it, which
    costs more than a small file does."""

    def __init__(self) -> None:
        self._waiting: dict[asyncio.Future[_Opened], Callable[[], _Opened]] = {}

    async def open(
        self, path: str, span: tuple[int, int | None], known: Version | None
    ) -> _FileReply:
        opened = await self._submit(lambda: _open(path, span, known, may_wait=True))
        while isinstance(opened, float):
            await asyncio.sleep(opened)
            opened = await self._submit(lambda: _open(path, span, known, may_wait=False))
        if isinstance(opened, Exception):
            raise opened
        return opened

    async def _submit(self, work: Callable[[], _Opened]) -> _Opened:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._start_batch)
        outcome: asyncio.Future[_Opened] = loop.create_future()
        self._waiting[outcome] = work
        try:
            return await asyncio.shield(outcome)
        except asyncio.CancelledError:
            if isinstance(opened := await outcome, _FileReply):
                opened.close()
            raise

    def _start_batch(self) -> None:
        batch, self._waiting = self._waiting, {}

        def hand_out(results: list[_Opened]) -> None:
            for outcome, opened in zip(batch, results, strict=True):
                if not outcome.done():
                    outcome.set_result(opened)

        loop = asyncio.get_running_loop()
        try:
            running = loop.run_in_executor(None, lambda: [work() for work in batch.values()])
        except RuntimeError as error:  # No thread could be started.
            hand_out([error] * len(batch))
        else:
            running.add_done_callback(lambda done: hand_out(done.result()))


def _open(
    path: str, span: tuple[int, int | None], known: Version | None, *, may_wait: bool
) -> _Opened:
    """Blocks. An error is returned, so that it fails no other file of its batch."""
    try:
        status = os.stat(path)  # Before opening, which would hang on a pipe.
        if not stat.S_ISREG(status.st_mode):
            raise FormatError(f"{path} is not a regular file.", url=path)
        if may_wait and (seconds := _until_a_write_would_show(status)):
            return seconds
        with contextlib.ExitStack() as on_failure:
            reply = _FileReply(on_failure.enter_context(FileIO(path)), span, known)
            reply.read_ahead()
            on_failure.pop_all()
    except Exception as error:
        return error
    return reply


def _until_a_write_would_show(status: os.stat_result) -> float:
    """Seconds until a write would get a new timestamp. Some file systems count whole seconds."""
    tick = _CLOCK_TICK_SECONDS if status.st_ctime_ns % 10**9 else RECENT_SECONDS
    age = time.time() - status.st_ctime
    return tick - age if abs(age) < tick else 0


def _version_of(file: FileIO) -> Version:
    status = os.fstat(file.fileno())
    return Version(
        size=status.st_size,
        etag=f'"{status.st_ino}-{status.st_mtime_ns}-{status.st_ctime_ns}"',
        modified_at=status.st_mtime,
        seen_at=time.time(),
    )


def _unreadable(path: str, error: OSError) -> FetchdError:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return NotFoundError(f"{path} does not exist. Check the path.", url=path)
    kind = AuthError if isinstance(error, PermissionError) else StorageError
    return kind(f"Cannot read {path}: {error.strerror}.", url=path)
