"""Connections for the HTTP client, on plain non-blocking sockets.

`trio.SSLStream` passes through the scheduler several times for each TLS record, which costs more than decoding the
event in it. Here a read waits once, and takes every record that has arrived.
"""

import contextlib
import socket
import ssl
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import httpcore2
import trio

from ._errors import describe_failure

T = TypeVar("T")


class SocketBackend(httpcore2.AsyncNetworkBackend):
    """It raises `OSError`, and ignores time-outs: deadlines are the caller's cancel scopes."""

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[Any] | None = None,
    ) -> httpcore2.AsyncNetworkStream:
        try:
            return _Connection.taking_over(await trio.open_tcp_stream(host, port))
        except OSError as failure:  # the pool drops the chain of causes, where the reason is
            raise httpcore2.ConnectError(describe_failure(failure)) from failure

    async def connect_unix_socket(
        self, path: str, timeout: float | None = None, socket_options: Iterable[Any] | None = None
    ) -> httpcore2.AsyncNetworkStream:
        return _Connection.taking_over(await trio.open_unix_socket(path))

    async def sleep(self, seconds: float) -> None:
        await trio.sleep(seconds)


class _Connection(httpcore2.AsyncNetworkStream):
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._may_have_more = False  # inside the TLS layer, where waiting on the socket would not see it
        self._failure: OSError | None = None

    @classmethod
    def taking_over(cls, stream: trio.SocketStream) -> "_Connection":
        sock = socket.socket(fileno=stream.socket.detach())
        sock.setblocking(False)
        return cls(sock)

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        if self._may_have_more:
            await trio.lowlevel.checkpoint()
        else:
            await self._wait(trio.lowlevel.wait_readable)
        if self._failure is not None:
            raise self._failure
        pieces = [await self._when_ready(self._socket.recv, max_bytes)]
        room = max_bytes - len(pieces[0])
        try:
            while room and pieces[-1]:
                pieces.append(self._socket.recv(room))
                room -= len(pieces[-1])
        except (BlockingIOError, ssl.SSLWantReadError):
            self._may_have_more = False
        except ssl.SSLWantWriteError:
            self._may_have_more = True
        except OSError as failure:  # first hand over what came before it
            self._failure, self._may_have_more = failure, True
        else:
            self._may_have_more = True
        return b"".join(pieces)

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        rest = memoryview(buffer)
        try:
            while rest:
                await trio.lowlevel.checkpoint()
                rest = rest[await self._when_ready(self._socket.send, rest, wait=trio.lowlevel.wait_writable) :]
        except OSError as failure:  # under this name, the pool still reads an answer that came early
            raise httpcore2.WriteError from failure

    async def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> httpcore2.AsyncNetworkStream:
        try:
            secured = ssl_context.wrap_socket(
                self._socket, server_hostname=server_hostname, do_handshake_on_connect=False
            )
            self._socket = secured
            await self._when_ready(secured.do_handshake)
        except BaseException:
            await self.aclose()
            raise
        return self

    async def aclose(self) -> None:
        if self._socket.fileno() >= 0:
            trio.lowlevel.notify_closing(self._socket)
            self._socket.close()

    def get_extra_info(self, info: str) -> Any:
        if info != "is_readable":
            return None
        # The pool asks this of an idle connection, where anything but silence means that the server has left.
        with contextlib.suppress(OSError):
            try:
                self._socket.recv(1)
            except (BlockingIOError, ssl.SSLWantReadError):
                return False
        return True

    async def _when_ready(self, operation: Callable[..., T], *arguments: Any, wait: Any = None) -> T:
        while True:
            try:
                return operation(*arguments)
            except BlockingIOError:
                until = wait or trio.lowlevel.wait_readable
            except ssl.SSLWantReadError:
                until = trio.lowlevel.wait_readable
            except ssl.SSLWantWriteError:
                until = trio.lowlevel.wait_writable
            await self._wait(until)

    async def _wait(self, until: Any) -> None:
        if self._socket.fileno() < 0:
            raise ConnectionAbortedError("the connection was closed")
        await until(self._socket)
