"""A non-blocking socket, with or without TLS, for the HTTP client and the server.

Trio's own streams go round the scheduler for every write, and several times for each TLS record, which costs more than
decoding the event or answering the request in it. This one waits only when the socket makes it.
"""

import socket
import ssl
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio

T = TypeVar("T")


class Socket:
    """Its calls raise `OSError`, and are checkpoints only if they wait. `raw` is for calls that must not wait."""

    def __init__(self, stream: trio.SocketStream) -> None:
        """Take the stream's socket over."""
        self.raw = socket.socket(fileno=stream.socket.detach())
        self.raw.setblocking(False)

    def secure(self, context: ssl.SSLContext, **options: Any) -> ssl.SSLSocket:
        """Speak TLS from here on. The first read shakes hands, unless the caller has."""
        with self.raw as plain:
            self.raw = secured = context.wrap_socket(plain, do_handshake_on_connect=False, **options)
        return secured

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[await self.when_ready(self.raw.send, rest, writes=True) :]

    async def when_ready(self, operation: Callable[..., T], *arguments: Any, writes: bool = False) -> T:
        """Call a method of `raw` until it no longer would block. Under TLS, a read may need to write."""
        while True:
            try:
                return operation(*arguments)
            except BlockingIOError:
                must_write = writes
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as wish:
                must_write = isinstance(wish, ssl.SSLWantWriteError)
            await self.wait(trio.lowlevel.wait_writable if must_write else trio.lowlevel.wait_readable)

    async def wait(self, until: Callable[[socket.socket], Awaitable[None]]) -> None:
        if self.raw.fileno() < 0:
            raise ConnectionAbortedError("the connection was closed")
        await until(self.raw)

    def close(self) -> None:
        """Close without TLS's goodbye."""
        if self.raw.fileno() >= 0:
            trio.lowlevel.notify_closing(self.raw)
            self.raw.close()
