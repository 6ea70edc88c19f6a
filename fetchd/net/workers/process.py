"""A worker's program. Each import here delays a download, so it has few."""

import asyncio
import functools
import gc
import os
import random
import socket
import ssl
import time
from collections import deque
from pathlib import Path

import h11
import msgspec
from zlib_ng.zlib_ng import crc32

from fetchd.net.trust import trust_context
from fetchd.net.workers import messages
from fetchd.net.workers.connection import Connection
from fetchd.net.workers.messages import (
    Answer,
    Body,
    Close,
    Cut,
    Declined,
    Get,
    Head,
    Load,
    Order,
    Portion,
    Pour,
    Read,
    Ready,
    Route,
    WriteFailed,
    Written,
)
from fetchd.release import VERSION
from fetchd.runtime.spans import SpanWriter

_READ_BYTES = 64 << 10
_SLICE_SECONDS = 0.005
_LOAD_WINDOW_SECONDS = 0.02
_BROKEN = (OSError, EOFError, h11.ProtocolError)

# It stays in the CPU's cache from the decryption to the write. None holds it over an await.
_buffer = memoryview(bytearray(256 << 10))


class _Exchange:
    """One reply, from its head on."""

    def __init__(self, route: Route, connection: Connection) -> None:
        self.route = route
        self.connection = connection
        self.idle_since = 0.0
        self.running_since = 0.0  # It has held the loop since then.
        self.has_ended = False
        self.failure: Exception | None = None  # Told once the bytes before it have been.

    async def receive(self, most: int, deadline: float) -> memoryview:
        """The next bytes, in the shared buffer. None come at the end, a failure or the deadline."""
        while not (self.has_ended or self.failure):
            try:
                if count := self.connection.body_into(_buffer[:most]):
                    return _buffer[:count]
                self.has_ended = True
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    break
                await self.connection.readable(deadline)
                self.running_since = time.monotonic()
            except _BROKEN as error:
                self.failure = error
        return _buffer[:0]

    async def share_the_loop(self) -> None:
        """Where the disk is slower than the network, `receive` never has to wait."""
        if time.monotonic() - self.running_since >= _SLICE_SECONDS:
            await asyncio.sleep(0)
            self.running_since = time.monotonic()

    def answer(self, body: Body) -> Answer:
        if body.data or body.written:
            return body
        if self.failure:
            is_of_the_system = not isinstance(self.failure, ssl.SSLError)
            errno = getattr(self.failure, "errno", None) if is_of_the_system else None
            return Cut(body.exchange, errno)
        return Body(body.exchange, has_ended=self.has_ended)


class _Worker:
    def __init__(self, client_pid: int, ca_bundle: Path | None, max_idle: int) -> None:
        self._client_pid = client_pid
        self._trust = trust_context(ca_bundle)
        self._max_idle = max_idle
        self._idle = deque[_Exchange]()
        self._exchanges: dict[int, _Exchange] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._opened = random.randrange(1 << 16)  # So that workers begin at different addresses.
        self._window = (time.monotonic(), time.process_time())
        self._load = 1.0

    async def serve(self) -> None:
        reader, self._writer = await asyncio.open_connection(sock=socket.socket(fileno=0))
        self._say(Ready(0, VERSION))
        self._beat()
        async for order in messages.received(reader, msgspec.msgpack.Decoder(Order)):
            if isinstance(order, Close):
                self._close(order)
            else:
                task = self._tasks[order.exchange] = asyncio.create_task(self._obey(order))
                task.add_done_callback(_exit_if_failed)
        os._exit(0)

    async def _obey(self, order: Get | Read | Pour) -> None:
        if isinstance(order, Get):
            self._say(await self._get(order))
            return
        exchange = self._exchanges[order.exchange]
        exchange.running_since = time.monotonic()
        deadline = exchange.running_since + messages.TURN_SECONDS
        if isinstance(order, Read):
            data = await exchange.receive(_READ_BYTES, deadline)
            self._say(exchange.answer(Body(order.exchange, data=bytes(data))))
        else:
            self._say(await self._pour(exchange, order, deadline))

    async def _get(self, order: Get) -> Head | Declined:
        connection = self._take_idle(order.route)
        try:
            async with asyncio.timeout(order.connect_seconds):
                if not connection:
                    connection = await self._connect(order.route)
                    if order.route.tls_name:
                        await connection.secure(order.route, self._trust)
                    self._say(Load(0))
            head = await connection.request(b"GET", order.target, order.fields)
        except BaseException as error:
            if connection:
                connection.close()
            if not isinstance(error, _BROKEN):
                raise
            return Declined(order.exchange, isinstance(error, ssl.SSLCertVerificationError))
        self._exchanges[order.exchange] = _Exchange(order.route, connection)
        is_http10 = head.http_version == b"1.0"
        return Head(order.exchange, head.status_code, is_http10, head.headers.raw_items())

    async def _connect(self, route: Route) -> Connection:
        """Each connection starts at the next of the site's addresses."""
        self._opened += 1
        first = self._opened % len(route.addresses)
        return await Connection.open(route.addresses[first:] + route.addresses[:first])

    async def _pour(self, exchange: _Exchange, order: Pour, deadline: float) -> Answer:
        written, open_path = [], b""
        try:
            # The client may replace or delete a file once it has the answer, so none stays open.
            with SpanWriter() as files:
                for portion in order.portions:
                    if portion[1] and portion[1] != open_path:
                        files.close()  # One descriptor for each pour is all that is planned for.
                        open_path = portion[1]
                    count, crc = await self._fill(exchange, portion, files, deadline)
                    if count:
                        written.append((count, crc))
                    if count < portion[0]:
                        break
        except OSError as error:
            return WriteFailed(order.exchange, error.errno or 0, open_path)
        return exchange.answer(Body(order.exchange, written=written))

    async def _fill(
        self, exchange: _Exchange, portion: Portion, files: SpanWriter, deadline: float
    ) -> Written:
        (size, path, offset), count, crc = portion, 0, 0
        while count < size:
            # Aligned writes let the page cache use large folios, which map several times faster.
            most = min(size - count, len(_buffer) - (offset + count) % len(_buffer))
            if not (data := await exchange.receive(most, deadline)):
                break
            crc = crc32(data, crc)
            if path:
                self._exit_if_orphaned()  # Another pull may have taken the file over.
                files.write(_path(path), offset + count, data)
            count += len(data)
            if time.monotonic() >= deadline:
                break
            await exchange.share_the_loop()
        return count, crc

    def _take_idle(self, route: Route) -> Connection | None:
        while idle := next((each for each in reversed(self._idle) if each.route == route), None):
            self._idle.remove(idle)
            if idle.connection.is_reusable():
                return idle.connection
            idle.connection.close()
        return None

    def _close(self, order: Close) -> None:
        task = self._tasks.pop(order.exchange)
        was_waiting = task.cancel()
        if not (exchange := self._exchanges.pop(order.exchange, None)):
            return
        if was_waiting:  # It has yet to take its socket off the loop.
            task.add_done_callback(lambda _: exchange.connection.close())
        elif order.keeps_connection and exchange.connection.is_reusable():
            exchange.idle_since = time.monotonic()
            self._idle.append(exchange)
        else:
            exchange.connection.close()
        self._shed_idle()

    def _shed_idle(self) -> None:
        idle, too_old = self._idle, time.monotonic() - messages.IDLE_SECONDS
        while idle and (len(idle) > self._max_idle or idle[0].idle_since < too_old):
            idle.popleft().connection.close()

    def _say(self, answer: Answer) -> None:
        (began, used), now = self._window, time.monotonic()
        if now - began >= _LOAD_WINDOW_SECONDS:
            self._window = (now, time.process_time())
            self._load = (self._window[1] - used) / (now - began)
        answer.load = self._load
        self._writer.write(messages.framed(answer))

    def _beat(self) -> None:
        """A fork of the client can keep the socket open after the client has died."""
        self._exit_if_orphaned()
        self._shed_idle()
        asyncio.get_running_loop().call_later(messages.HEARTBEAT_SECONDS, self._beat)
        self._say(Load(0))

    def _exit_if_orphaned(self) -> None:
        if os.getppid() != self._client_pid:
            os._exit(0)


@functools.lru_cache(64)
def _path(encoded: bytes) -> Path:
    return Path(os.fsdecode(encoded))


def _exit_if_failed(task: asyncio.Task[None]) -> None:
    """The client would wait for an answer in vain. Once this has gone, it receives by itself."""
    if not task.cancelled() and task.exception():
        os._exit(1)


def main(client_pid: str, ca_bundle: str, max_idle: str) -> None:
    worker = _Worker(int(client_pid), Path(ca_bundle) if ca_bundle else None, int(max_idle))
    gc.freeze()
    asyncio.run(worker.serve())
