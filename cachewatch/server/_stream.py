"""A client's socket, with or without TLS, as a Trio stream."""

import contextlib
import socket
import ssl

import trio

from cachewatch.net import Socket


class ClientStream(trio.abc.HalfCloseableStream):
    """Unlike with Trio's streams, a send that need not wait is no checkpoint. The first receive shakes hands."""

    def __init__(self, accepted: trio.SocketStream, tls: ssl.SSLContext | None) -> None:
        """Takes the socket over. Raises `OSError` if the client has left already."""
        self._socket = Socket(accepted)
        if tls is not None:
            self._socket.secure(tls, server_side=True)

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        await trio.lowlevel.checkpoint()
        try:
            return await self._socket.when_ready(self._socket.raw.recv, max_bytes or 65536)
        except OSError as error:
            raise trio.BrokenResourceError(str(error)) from error

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        try:
            await self._socket.send_all(data)
        except OSError as error:
            raise trio.BrokenResourceError(str(error)) from error

    async def wait_send_all_might_not_block(self) -> None:
        await self._socket.wait(trio.lowlevel.wait_writable)

    async def send_eof(self) -> None:
        """What is received afterwards is no longer decrypted, so it is only good for throwing away."""
        self._end_tls()
        with contextlib.suppress(OSError):
            self._socket.raw.shutdown(socket.SHUT_WR)
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        self._end_tls()
        self.abort()
        await trio.lowlevel.checkpoint()

    def abort(self) -> None:
        """Close without TLS's goodbye, so that the client cannot take a cut answer for a whole one."""
        self._socket.close()

    def _end_tls(self) -> None:
        if isinstance(self._socket.raw, ssl.SSLSocket):
            with contextlib.suppress(OSError, ValueError):  # We don't wait for the client's goodbye.
                self._socket.raw.unwrap()
