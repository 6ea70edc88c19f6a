"""Puts a body on the wire: a small one in one write, a large one by sendfile.

TLS and views of many tiny tensors are copied in chunks instead.
As in nginx, the file is read on the event loop, in turns short enough for a cold disk.
"""

import asyncio
import contextlib
import os
import socket
from collections.abc import Iterable

from aiohttp import web

from fetchd.daemon.access import CORS
from fetchd.daemon.bodies import Body, cut_short
from fetchd.daemon.conditions import choose_bytes
from fetchd.daemon.problems import BusyError, log
from fetchd.daemon.shelf import Shelved
from fetchd.errors import StorageError

MAX_DOWNLOADS = 1024  # Large bodies on their way at once.
SMALL_BYTES = 128 * 1024
TURN_BYTES = 4 * 1024**2  # What one download may send before the others get a turn.
CALL_COST_BYTES = 16 * 1024  # Sending this much costs about as much as one more system call.
COPY_CHUNK_BYTES = 512 * 1024
STALL_SECONDS = 120


class Sender:
    def __init__(self) -> None:
        self.downloads = 0
        self.sent_bytes = 0

    async def send(
        self, request: web.Request, body: Body, shelved: Shelved, path: str
    ) -> web.StreamResponse:
        """Answer with `body`, whose spans lie in the file at `path`."""
        status, start, stop = choose_bytes(request.headers, body.etag, body.size)
        headers = {
            "Content-Type": body.content_type,
            "ETag": body.etag,
            "Accept-Ranges": "bytes",
            "Cache-Control": "private, max-age=31536000, immutable",  # An id is one version.
            "X-Content-Type-Options": "nosniff",
        }
        if "grant" in request.match_info:
            headers |= CORS
        if status == 206:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{body.size}"
        fd = shelved.open(path)
        try:
            if request.method == "HEAD":
                headers["Content-Length"] = str(stop - start)
                return web.Response(status=status, headers=headers)
            if stop - start <= SMALL_BYTES:
                self.sent_bytes += stop - start
                return web.Response(body=body.read(fd, start, stop), status=status, headers=headers)
            response = web.StreamResponse(status=status, headers=headers)
            response.content_length = stop - start
            with shelved.entry.open():  # Eviction spares what is open.
                await self._stream(request, response, body, fd, range(start, stop))
            return response
        finally:
            os.close(fd)

    async def _stream(
        self, request: web.Request, response: web.StreamResponse, body: Body, fd: int, span: range
    ) -> None:
        if self.downloads >= MAX_DOWNLOADS:
            raise BusyError(f"{MAX_DOWNLOADS} downloads are under way. Try again shortly.")
        transport = request.transport
        if transport is None:
            return
        self.downloads += 1
        try:
            await response.prepare(request)
            is_fine_grained = body.size < CALL_COST_BYTES * len(body.parts)
            # Bytes that the transport still holds must not be overtaken.
            if request.secure or is_fine_grained or transport.get_write_buffer_size():
                await self._copy(response, body, fd, span)
            else:
                # The transport may close its descriptor, and the number be reused, at any await.
                with transport.get_extra_info("socket").dup() as connection:
                    await self._splice(connection, fd, body.pieces(span.start, span.stop))
        except (OSError, StorageError) as error:
            if not isinstance(error, ConnectionError | TimeoutError):
                log.error("A download broke off: %s", error)
            transport.abort()  # The status is sent: only a cut can tell the caller.
        finally:
            self.downloads -= 1

    async def _copy(self, response: web.StreamResponse, body: Body, fd: int, span: range) -> None:
        for start in span[::COPY_CHUNK_BYTES]:
            chunk = body.read(fd, start, min(span.stop, start + COPY_CHUNK_BYTES))
            async with asyncio.timeout(STALL_SECONDS):
                await response.write(chunk)
            self.sent_bytes += len(chunk)
            await asyncio.sleep(0)

    async def _splice(
        self, connection: socket.socket, fd: int, pieces: Iterable[memoryview | range]
    ) -> None:
        turn = 0
        for piece in pieces:
            while piece:
                sent = _send_some(connection, fd, piece)
                self.sent_bytes += sent
                piece = piece[sent:]
                turn += sent + CALL_COST_BYTES
                if piece or turn >= TURN_BYTES:
                    await _writable(connection)
                    turn = 0


def _send_some(connection: socket.socket, fd: int, piece: memoryview | range) -> int:
    with contextlib.suppress(BlockingIOError):
        if not isinstance(piece, range):
            return connection.send(piece)
        if sent := os.sendfile(connection.fileno(), fd, piece.start, min(len(piece), TURN_BYTES)):
            return sent
        raise cut_short()
    return 0


async def _writable(connection: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_writer(connection.fileno(), ready.set)
    try:
        async with asyncio.timeout(STALL_SECONDS):
            await ready.wait()
    finally:
        loop.remove_writer(connection.fileno())
