"""What a client and its worker say to each other, over a socket pair.

The client gives one order at a time for each exchange, and every order but `Close` gets one answer.
A worker reads a body and writes to a file only under an order, so it cannot run ahead of a client
that has stopped.
"""

import asyncio
from collections.abc import AsyncIterator
from typing import TypeVar

import msgspec

T = TypeVar("T")

TURN_SECONDS = 0.25  # An order to read or pour is answered this soon, with whatever has come.
HEARTBEAT_SECONDS = 0.5
IDLE_SECONDS = 15  # As long as aiohttp keeps a connection. A NAT may forget an older one.

Fields = list[tuple[bytes, bytes]]
Address = tuple[int, str, int]  # Family, numeric host and port.
Portion = tuple[int, bytes | None, int]  # So many bytes, for this path or none, at this offset.
Written = tuple[int, int]  # How many bytes a portion got, and their CRC.


class _Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    exchange: int


class Route(msgspec.Struct, frozen=True, array_like=True):
    """How to reach a site. Exchanges with equal routes can share a connection."""

    addresses: tuple[Address, ...]  # The site's, or its proxy's.
    tunnel: tuple[bytes, tuple[tuple[bytes, bytes], ...]] | None  # A CONNECT's target and fields.
    tls_name: str | None


class Get(_Message):
    route: Route
    target: bytes
    fields: Fields
    connect_seconds: float


class Read(_Message):
    """For a few bytes that the client has to see."""


class Pour(_Message):
    portions: list[Portion]


class Close(_Message):
    keeps_connection: bool


class _Answer(_Message, kw_only=True):
    load: float = 0  # The share of one core that the worker has lately used.


class Ready(_Answer):
    version: str


class Load(_Answer):
    """Sent as a heartbeat, and after each handshake, which costs as much as megabytes do."""


class Head(_Answer):
    status: int
    is_http10: bool
    fields: Fields


class Declined(_Answer):
    """No reply came. aiohttp makes the request again, and says what is wrong."""

    is_lasting: bool  # The worker cannot talk to this site at all.


class Body(_Answer):
    """Neither `data` nor `written` holds anything if the origin was silent."""

    data: bytes = b""
    written: list[Written] = []
    has_ended: bool = False


class Cut(_Answer):
    errno: int | None


class WriteFailed(_Answer):
    errno: int
    path: bytes


Order = Get | Read | Pour | Close
Answer = Ready | Load | Head | Declined | Body | Cut | WriteFailed

_LENGTH_BYTES = 4
_encode = msgspec.msgpack.Encoder().encode


def framed(message: Order | Answer) -> bytes:
    encoded = _encode(message)
    return len(encoded).to_bytes(_LENGTH_BYTES) + encoded


async def received(
    reader: asyncio.StreamReader, decoder: "msgspec.msgpack.Decoder[T]"
) -> AsyncIterator[T]:
    """Until the other side has gone."""
    try:
        while True:
            length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
            yield decoder.decode(await reader.readexactly(length))
    except (EOFError, ConnectionError):
        return
