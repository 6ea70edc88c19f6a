"""systemd's protocols: inherited sockets, readiness and the watchdog. Without it, all are idle."""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Awaitable, Callable

FIRST_INHERITED_FD = 3


def inherited_sockets() -> list[socket.socket]:
    if os.environ.pop("LISTEN_PID", None) != str(os.getpid()):
        return []
    count = int(os.environ.pop("LISTEN_FDS", 0))
    return [socket.socket(fileno=FIRST_INHERITED_FD + index) for index in range(count)]


def notify(message: str) -> None:
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    # A manager that has gone away is no reason to stop serving.
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, contextlib.suppress(OSError):
        sender.setblocking(False)
        sender.sendto(message.encode(), f"\0{address[1:]}" if address[0] == "@" else address)


def notify_reloading() -> None:
    notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")


async def feed_watchdog(ping: Callable[[], Awaitable[None]]) -> None:
    """If this loop is stuck, or `ping` does not return, systemd restarts the daemon."""
    seconds = int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6
    is_ours = os.environ.get("WATCHDOG_PID") in (None, str(os.getpid()))
    while seconds and is_ours:
        await ping()
        notify("WATCHDOG=1")
        await asyncio.sleep(seconds / 2)
