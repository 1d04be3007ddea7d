"""The HTTP client's connections: httpcore2's pool over our own sockets, through its public interface alone.

On a TLS watch, httpcore2's own sockets take two to three times the CPU in a burst, and a third more on a trickle.
"""

import ssl
from collections.abc import AsyncIterator, Iterable
from typing import Any

import httpcore2
import httpx2
import trio

from ._socket import Socket, describe_failure

#: What the pool raises, beside the `OSError`s of the sockets.
POOL_ERRORS = (httpcore2.NetworkError, httpcore2.ProtocolError)


class DirectTransport(httpx2.AsyncBaseTransport):
    """For requests that pass no proxy, and so never need TLS inside TLS."""

    def __init__(self, tls: ssl.SSLContext, socket_path: str | None, **limits: Any) -> None:
        self._pool = httpcore2.AsyncConnectionPool(tls, uds=socket_path, network_backend=SocketBackend(), **limits)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url = request.url
        target = httpcore2.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path)
        asked = httpcore2.Request(
            request.method, target, headers=request.headers.raw, content=request.content, extensions=request.extensions
        )
        answer = await self._pool.handle_async_request(asked)
        return httpx2.Response(answer.status, headers=answer.headers, stream=_Body(answer.stream))

    async def aclose(self) -> None:
        await self._pool.aclose()


class _Body(httpx2.AsyncByteStream):
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __aiter__(self) -> AsyncIterator[bytes]:
        chunks: AsyncIterator[bytes] = aiter(self._stream)
        return chunks

    async def aclose(self) -> None:
        await self._stream.aclose()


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
            return _Connection(await trio.open_tcp_stream(host, port))
        except OSError as failure:  # the pool drops the chain of causes, where the reason is
            raise httpcore2.ConnectError(describe_failure(failure)) from failure

    async def connect_unix_socket(
        self, path: str, timeout: float | None = None, socket_options: Iterable[Any] | None = None
    ) -> httpcore2.AsyncNetworkStream:
        return _Connection(await trio.open_unix_socket(path))

    async def sleep(self, seconds: float) -> None:
        await trio.sleep(seconds)


class _Connection(httpcore2.AsyncNetworkStream):
    """A read waits once, and takes every TLS record that has arrived."""

    def __init__(self, stream: trio.SocketStream) -> None:
        self._socket = Socket(stream)
        self._may_have_more = False  # inside the TLS layer, where waiting on the socket would not see it
        self._failure: OSError | None = None

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        if self._may_have_more:
            await trio.lowlevel.checkpoint()
        else:
            await self._socket.wait(trio.lowlevel.wait_readable)
        if self._failure is not None:
            raise self._failure
        receive = self._socket.raw.recv
        pieces = [await self._socket.when_ready(receive, max_bytes)]
        room = max_bytes - len(pieces[0])
        try:
            while room and pieces[-1]:
                pieces.append(receive(room))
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
        if not buffer:
            return
        await trio.lowlevel.checkpoint()
        try:
            await self._socket.send_all(buffer)
        except OSError as failure:  # under this name, the pool still reads an answer that came early
            raise httpcore2.WriteError from failure

    async def start_tls(
        self, ssl_context: ssl.SSLContext, server_hostname: str | None = None, timeout: float | None = None
    ) -> httpcore2.AsyncNetworkStream:
        await self._socket.start_tls(ssl_context, server_hostname)
        return self

    async def aclose(self) -> None:
        self._socket.close()

    def get_extra_info(self, info: str) -> Any:
        return not self._socket.is_silent() if info == "is_readable" else None
