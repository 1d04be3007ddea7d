"""A client's socket, with or without TLS.

Trio's own streams go round the scheduler for every write, and several times more under TLS, which halves
the rate of small requests. This one waits only when the socket makes it.
"""

import contextlib
import socket
import ssl
from collections.abc import Awaitable, Callable

import trio


class ClientStream(trio.abc.HalfCloseableStream):
    """Unlike with Trio's streams, a send that need not wait is no checkpoint. The first receive shakes hands."""

    def __init__(self, accepted: trio.SocketStream, tls: ssl.SSLContext | None) -> None:
        """Takes the socket over. Raises `OSError` if the client has left already."""
        self._socket = socket.socket(fileno=accepted.socket.detach())
        self._socket.setblocking(False)
        if tls is not None:
            with self._socket as plain:
                self._socket = tls.wrap_socket(plain, server_side=True, do_handshake_on_connect=False)

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        await trio.lowlevel.checkpoint()
        while True:
            try:
                return self._socket.recv(max_bytes or 65536)
            except OSError as error:
                wait = _way_to_wait(error, trio.lowlevel.wait_readable)
            await wait(self._socket)

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self._socket.send(rest) :]
                continue
            except OSError as error:
                wait = _way_to_wait(error, trio.lowlevel.wait_writable)
            await wait(self._socket)

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.wait_writable(self._socket)

    async def send_eof(self) -> None:
        """What is received afterwards is no longer decrypted, so it is only good for throwing away."""
        self._end_tls()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        self._end_tls()
        self.abort()
        await trio.lowlevel.checkpoint()

    def abort(self) -> None:
        """Close without TLS's goodbye, so that the client cannot take a cut answer for a whole one."""
        if self._socket.fileno() != -1:
            trio.lowlevel.notify_closing(self._socket)
            self._socket.close()

    def _end_tls(self) -> None:
        if isinstance(self._socket, ssl.SSLSocket):
            with contextlib.suppress(OSError, ValueError):  # We don't wait for the client's goodbye.
                self._socket.unwrap()


_Wait = Callable[[socket.socket], Awaitable[None]]


def _way_to_wait(error: OSError, usual: _Wait) -> _Wait:
    if isinstance(error, BlockingIOError):
        return usual
    if isinstance(error, ssl.SSLWantReadError):
        return trio.lowlevel.wait_readable
    if isinstance(error, ssl.SSLWantWriteError):
        return trio.lowlevel.wait_writable
    raise trio.BrokenResourceError(str(error)) from error
