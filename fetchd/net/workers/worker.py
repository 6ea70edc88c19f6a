"""One worker as its client sees it: a process that takes orders, and the exchanges that it has.

No worker may write to a file that has been handed on. So a cancelled pull waits for the answer to
its order, and kills a worker that stays silent.
"""

import asyncio
import contextlib
import itertools
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
from multidict import CIMultiDict, CIMultiDictProxy

from fetchd.net.exchange import AbandonedError, WriteError
from fetchd.net.workers import messages
from fetchd.net.workers.messages import (
    Answer,
    Body,
    Close,
    Cut,
    Declined,
    Fields,
    Get,
    Head,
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
from fetchd.runtime.threads import in_thread

_START_SECONDS = 10
_STOP_SECONDS = 1  # Of silence, while a pull that was cancelled awaits the answer to a pour.
_DECODER: "msgspec.msgpack.Decoder[Answer]" = msgspec.msgpack.Decoder(Answer)
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[4:]; "
    "from fetchd.net.workers.process import main; main(*sys.argv[1:4])"
)


class Worker:
    """It starts at once. `on_loss` is called if it ends without having been told to."""

    def __init__(
        self,
        ca_bundle: Path | None,
        max_idle: int,
        patience_seconds: float,
        on_loss: Callable[["Worker"], None],
    ) -> None:
        self.is_ready = False
        self.load = 1.0
        self.exchanges: set[int] = set()
        self.has_settled = asyncio.Event()  # It is ready, or never will be.
        self._patience_seconds = max(patience_seconds, 2 * messages.HEARTBEAT_SECONDS)
        self._silent_seconds = 0.0
        self._numbers = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[Answer | None]] = {}
        self._process: subprocess.Popen[bytes] | None = None
        self._ended = asyncio.Event()
        arguments = [str(os.getpid()), str(ca_bundle or ""), str(max_idle)]
        self.life = asyncio.create_task(self._live(arguments, on_loss))

    def stop(self) -> None:
        """Await `life` to know that it has."""
        self.is_ready = False
        self.life.cancel()

    async def get(
        self, route: Route, target: bytes, fields: Fields, connect_seconds: float
    ) -> "WorkerExchange | Declined":
        self.exchanges.add(number := next(self._numbers))
        answer = None
        try:
            answer = await self.order(Get(number, route, target, fields, connect_seconds))
        finally:
            if not isinstance(answer, Head):
                self.close(number, keeps_connection=False)
        if isinstance(answer, Head):
            return WorkerExchange(self, answer)
        return answer if isinstance(answer, Declined) else Declined(number, is_lasting=False)

    def order(self, order: Order) -> asyncio.Future[Answer | None]:
        """The answer is None if the process has ended without one."""
        answer = self._waiting[order.exchange] = asyncio.get_running_loop().create_future()
        if self._ended.is_set():
            answer.set_result(None)
        self._send(order)
        return answer

    async def see_through(self, order: Order) -> Answer | None:
        """Like `order`, but the worker has stopped writing when this returns or is cancelled."""
        answer = self.order(order)
        try:
            return await asyncio.shield(answer)
        finally:
            while not answer.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([answer], timeout=_STOP_SECONDS)
                    if not answer.done() and self._silent_seconds >= _STOP_SECONDS:
                        self._kill()

    def close(self, exchange: int, *, keeps_connection: bool) -> None:
        self.exchanges.remove(exchange)
        self._waiting.pop(exchange, None)
        self._send(Close(exchange, keeps_connection))

    def _send(self, order: Order) -> None:
        if self.is_ready and not self._writer.is_closing():
            self._writer.write(messages.framed(order))

    def _kill(self) -> None:
        if self._process:
            self._process.kill()

    async def _watch(self) -> None:
        """Silence is counted in ticks, since a clock also runs while this process is suspended."""
        while self._silent_seconds <= (self._patience_seconds if self.is_ready else _START_SECONDS):
            await asyncio.sleep(messages.HEARTBEAT_SECONDS)
            self._silent_seconds += messages.HEARTBEAT_SECONDS
        self._kill()

    async def _live(self, arguments: list[str], on_loss: Callable[["Worker"], None]) -> None:
        try:
            with contextlib.suppress(OSError, msgspec.DecodeError):
                await self._listen(arguments)
            on_loss(self)
        finally:
            self.is_ready = False
            self.has_settled.set()
            try:
                if process := self._process:
                    process.kill()
                    await in_thread(process.wait)
            finally:
                self._ended.set()
                for answer in self._waiting.values():
                    if not answer.done():
                        answer.set_result(None)

    async def _listen(self, arguments: list[str]) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            await in_thread(lambda: self._spawn(arguments, theirs))
            reader, self._writer = await asyncio.open_connection(sock=ours.dup())
        watching = asyncio.create_task(self._watch())
        try:
            async for answer in messages.received(reader, _DECODER):
                self.load, self._silent_seconds = answer.load, 0
                if isinstance(answer, Ready):
                    if answer.version != VERSION:  # fetchd was upgraded under this process.
                        return
                    self.is_ready = True
                    self.has_settled.set()
                elif (waiting := self._waiting.get(answer.exchange)) and not waiting.done():
                    waiting.set_result(answer)
        finally:
            watching.cancel()
            self._writer.transport.abort()

    def _spawn(self, arguments: list[str], channel: socket.socket) -> None:
        """In a session of its own, so that a terminal's Ctrl-C goes to the client alone."""
        paths = [*filter(os.path.isabs, map(str, sys.path)), str(Path(__file__).parents[3])]
        self._process = subprocess.Popen(
            [sys.executable, "-SPc", _PROGRAM, *arguments, *paths],
            stdin=channel.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )


class WorkerExchange:
    """An Exchange whose connection is a worker's."""

    def __init__(self, worker: Worker, head: Head) -> None:
        self.status = head.status
        self.is_http10 = head.is_http10
        fields = ((_text(name), _text(value)) for name, value in head.fields)
        self.headers = CIMultiDictProxy(CIMultiDict(fields))
        self._worker = worker
        self._number = head.exchange
        self._failure: Exception | None = None

    async def read(self) -> bytes:
        while not ((body := await self._next(Read(self._number))).data or body.has_ended):
            pass
        return body.data

    async def pour(self, portions: Sequence[Portion]) -> list[Written] | None:
        body = await self._next(Pour(self._number, list(portions)))
        return None if body.has_ended else body.written

    def fail(self, error: Exception) -> None:
        self._failure = error

    def close(self) -> None:
        self._worker.close(self._number, keeps_connection=not self._failure)

    async def _next(self, order: Read | Pour) -> Body:
        if self._failure:
            raise self._failure
        match await self._worker.see_through(order):
            case Body() as body:
                return body
            case Cut(errno=errno):
                raise OSError(errno, os.strerror(errno)) if errno else ConnectionError()
            case WriteFailed(errno=errno, path=path):
                raise WriteError(OSError(errno, os.strerror(errno), os.fsdecode(path)))
        raise AbandonedError


def _text(field: bytes) -> str:
    return field.decode(errors="surrogateescape")
