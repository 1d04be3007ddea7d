"""The read-only controller's connections: TLS, WebSockets, and the limits on their number and patience."""

import contextlib
import functools
import logging
import ssl
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from http import HTTPStatus
from itertools import chain
from typing import Any, cast
from urllib.parse import urlsplit

import attrs
import trio
from websockets.http11 import Request, Response
from websockets.trio.server import ServerConnection, serve

from cachewatch.base import ConfigError
from cachewatch.juju.protocol import API_PATH, Json, Refusal, Session

from .._connection import REQUEST_TIME, SEND_TIME
from .._server import SPARE_CONNECTIONS
from .._settings import TCPAddress, is_loopback, parse_address
from ._backend import READ_ONLY, RELEASE, CacheBackend, ServedController

log = logging.getLogger("cachewatch.server")

_PIECE = 64 * 1024
_MOST_CALLS = 32
_SOCKET_OPTIONS: Json = {
    "logger": logging.Logger("websockets", logging.CRITICAL),  # it would log each client that comes or goes
    "compression": None,
    "server_header": None,
    "max_size": 64 * 1024,
    "max_queue": 2,
    "open_timeout": REQUEST_TIME,
    "close_timeout": 1,
    "ping_interval": 60,
    "ping_timeout": 90,
}


@attrs.define
class JujuAcceptor:
    """Serves one address. Past `most` clients, others are turned away; a few more may be shaking hands."""

    _controller: ServedController
    _address: TCPAddress
    _tls: Callable[[], ssl.SSLContext]
    _most: int
    _has_tokens: bool
    _sockets: list[trio.socket.SocketType] = attrs.Factory(list)

    async def run(self, listeners: Sequence[trio.SocketListener], task_status: trio.TaskStatus[Any]) -> None:
        secured = cast("list[trio.SocketListener]", [_Listener(each, self._secure) for each in listeners])
        await serve(
            self._handle, listeners=secured, process_request=self._route, task_status=task_status, **_SOCKET_OPTIONS
        )

    def _secure(self, stream: trio.SocketStream) -> trio.abc.Stream | None:
        self._sockets = [each for each in self._sockets if each.fileno() != -1]
        if len(self._sockets) >= self._most + SPARE_CONNECTIONS:
            return None
        self._sockets.append(stream.socket)
        return trio.SSLStream(stream, self._tls(), server_side=True, https_compatible=True)

    def _route(self, connection: ServerConnection, request: Request) -> Response | None:
        if not API_PATH.fullmatch(request.path):
            return connection.respond(HTTPStatus.NOT_FOUND, f"{READ_ONLY}\n")
        origins = request.headers.get_all("Origin")
        if not (self._has_tokens or all(is_loopback(urlsplit(each).hostname or "") for each in origins)):
            return connection.respond(HTTPStatus.FORBIDDEN, "a web page may connect only with a token\n")
        if self._controller.connections >= self._most:
            message = f"all {self._most} connections are in use (max_connections)\n"
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, message)
        return None

    async def _handle(self, connection: ServerConnection) -> None:
        request, controller = connection.request, self._controller
        path = request and API_PATH.fullmatch(request.path)
        assert request is not None and path
        backend = CacheBackend(controller, path[1], self._reached_at(request))
        session = Session(backend, RELEASE, path[1], Refusal(READ_ONLY, "not supported"))
        send = functools.partial(self._send, connection, backend.scope, trio.Lock())
        controller.connections += 1
        try:
            with backend.scope:
                backend.scope.relative_deadline = REQUEST_TIME
                await session.run(connection.recv, send, most_calls=_MOST_CALLS)
        except Exception:
            log.exception("a connection to %s failed", self._address)
        finally:
            controller.connections -= 1
            backend.close()
        if backend.scope.cancel_called:  # a goodbye would wait for a client that doesn't read
            await trio.aclose_forcefully(connection.stream)

    def _reached_at(self, request: Request) -> TCPAddress:
        with contextlib.suppress(ConfigError, LookupError):
            if isinstance(address := parse_address(request.headers["Host"], "Host"), TCPAddress):
                return address
        return self._address

    async def _send(
        self, connection: ServerConnection, whole: trio.CancelScope, lock: trio.Lock, pieces: Iterable[bytes]
    ) -> None:
        """A long answer is encoded as the client takes it. A client that takes nothing for a while loses `whole`."""
        controller, patience = self._controller, trio.CancelScope(relative_deadline=SEND_TIME)

        async def paced(fragments: Iterable[bytes]) -> AsyncGenerator[bytes]:
            for fragment in fragments:
                yield fragment
                patience.relative_deadline = SEND_TIME
                await controller.source.engine.turns.take()

        async with lock:
            with patience, contextlib.suppress(trio.BrokenResourceError):
                fragments = _regrouped(pieces, controller)
                if len(first := next(fragments)) < _PIECE:
                    return await connection.send(first, text=True)
                async with contextlib.aclosing(paced(chain([first], fragments))) as message:
                    return await connection.send(message, text=True)
            return whole.cancel()


def _regrouped(pieces: Iterable[bytes], controller: ServedController) -> Iterator[bytes]:
    """Pieces of one size, then a shorter one."""
    buffer = bytearray()
    for piece in pieces:
        controller.sent += len(piece)
        buffer += piece
        while len(buffer) >= _PIECE:
            yield bytes(buffer[:_PIECE])
            del buffer[:_PIECE]
    yield bytes(buffer)


class _Listener(trio.abc.Listener[trio.abc.Stream]):
    def __init__(
        self, inner: trio.SocketListener, admit: Callable[[trio.SocketStream], trio.abc.Stream | None]
    ) -> None:
        self.socket = inner.socket
        self._inner, self._admit = inner, admit

    async def accept(self) -> trio.abc.Stream:
        while (admitted := self._admit(stream := await self._inner.accept())) is None:
            await stream.aclose()
        return admitted

    async def aclose(self) -> None:
        await self._inner.aclose()
