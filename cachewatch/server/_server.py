"""Serving routes on the configured addresses, with a limit on connections."""

import contextlib
import functools
import logging
import socket
import ssl
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Unpack

import attrs
import trio
from prometheus_client import CollectorRegistry

from cachewatch.base import CachewatchError
from cachewatch.reading import Reader, engine_of
from cachewatch.tasks import FailureLog, open_background

from ._connection import ClientStream, Connection, Crowd
from ._entity_routes import entity_routes, history_routes, juju_routes, kubernetes_routes, watch_routes
from ._health_routes import health_routes, metrics_routes
from ._lobby import PROBES, Lobby, host_of
from ._page_routes import openapi_routes, page_routes
from ._routing import RETRY, Application, Guard, Handler, HTTPError, Request, Response, Route, Served
from ._settings import Address, Credentials, ServerOptions, Settings, TCPAddress, addresses, listen

log = logging.getLogger("cachewatch.server")

#: Beyond `max_connections`: for probes, and for clients that are being turned away.
SPARE_CONNECTIONS = 200
_PROBERS_KEPT = 16

#: The routes of every server. Each is described in `openapi.yaml`.
ROUTES: list[Callable[[Served], Iterable[Route]]] = [
    health_routes,
    metrics_routes,
    entity_routes,
    watch_routes,
    history_routes,
    juju_routes,
    kubernetes_routes,
    openapi_routes,
    page_routes,
]

_PROBE_PATHS = frozenset({*PROBES, "/metrics"})


@attrs.frozen
class Acceptor:
    """Serves the connections of one address.

    While `max_connections` are being answered, any request but a probe is turned away. A few more may be open, and
    past those a newcomer takes the place of the one that has waited longest for a request, so idle and dawdling
    clients cannot lock a probe out.
    """

    _handler: Handler
    _max_connections: int
    _tls: Callable[[], ssl.SSLContext] | None
    _connections: set[Connection] = attrs.Factory(set)
    _crowd: Crowd = attrs.Factory(Crowd)
    _probers: deque[str] = attrs.Factory(lambda: deque(maxlen=_PROBERS_KEPT))
    _refusals: FailureLog = attrs.Factory(lambda: FailureLog("admitting a client"))

    async def run(self, listener: trio.SocketListener) -> None:
        async with trio.open_nursery() as nursery:

            def start(client: socket.socket) -> None:
                nursery.start_soon(self._serve, client)

            await Lobby(start, self._drop_longest_waiting, self._probers).run(listener)

    async def _serve(self, accepted: socket.socket) -> None:
        answer = functools.partial(self._answer, host_of(accepted))
        try:
            stream = ClientStream(accepted, self._tls() if self._tls else None)
        except OSError:
            accepted.close()
            return
        connection = Connection(stream, answer, self._crowd)
        try:
            if len(self._connections) < self._max_connections + SPARE_CONNECTIONS or self._drop_longest_waiting():
                self._connections.add(connection)
                await connection.serve()
        except Exception:
            log.exception("a connection failed")
        finally:
            self._connections.discard(connection)
            stream.abort()

    def _answer(self, host: str, request: Request) -> Awaitable[Response]:
        most, connections = self._max_connections, self._connections
        if request.path in PROBES:
            if host not in self._probers:
                self._probers.append(host)
        elif len(connections) > most and sum(each.waiting_since is None for each in connections) > most:
            message = f"all {most} connections are in use (max_connections)"
            self._refusals.record(CachewatchError(message))
            raise HTTPError(503, "busy", message, RETRY)  # which closes the connection
        return self._handler(request)

    def _drop_longest_waiting(self) -> bool:
        waiting = {each: each.waiting_since for each in self._connections if each.waiting_since is not None}
        if not waiting:
            return False
        longest = min(waiting, key=waiting.__getitem__)
        self._connections.remove(longest)
        longest.drop()
        return True


@attrs.frozen
class Server:
    """A running server.

    Attributes:
        url: Its address, with the port really taken. A Unix socket's is `unix:PATH`.
        probe_url: The same for `probe_listen`, if that is set.
    """

    url: str
    probe_url: str | None = None


@contextlib.asynccontextmanager
async def open_server(
    cache: Reader, *, registry: CollectorRegistry | None = None, **options: Unpack[ServerOptions]
) -> AsyncIterator[Server]:
    """Serve a cache over HTTP, as the daemon does, for the length of the block.

    The options are the config file's keys for serving. `/metrics` gives the cache's metrics, or else all of
    `registry`. Raises `ConfigError` if an option is not valid, a file cannot be read or an address is taken.
    """
    async with bind(Settings(**options)) as sockets, sockets.serve(cache, registry) as server:
        yield server


@attrs.frozen
class _Socket:
    address: Address
    listeners: Sequence[trio.SocketListener]
    probes_only: bool


@attrs.frozen
class Sockets:
    """Addresses that are taken but not yet served, so that a taken port is found before anything else starts."""

    _settings: Settings
    _credentials: Credentials
    _sockets: Sequence[_Socket]

    @contextlib.asynccontextmanager
    async def serve(
        self,
        cache: Reader,
        registry: CollectorRegistry | None,
        extra_routes: Sequence[Route] = (),
        job_views: Callable[[], Mapping[str, Any]] | None = None,
    ) -> AsyncIterator[Server]:
        for source in engine_of(cache).sources:
            self._settings.check_source(source)
            self._settings.warn_of_source(source)
        async with open_background() as nursery:
            served = Served(cache, registry, self._settings, nursery, job_views)
            routes = [*(route for make_routes in ROUTES for route in make_routes(served)), *extra_routes]
            yield Server(*[self._start(served, each, routes) for each in self._sockets])

    def _start(self, served: Served, bound: _Socket, routes: Sequence[Route]) -> str:
        """Start answering at one address, and return its URL."""
        settings, credentials, address = self._settings, self._credentials, bound.address
        if bound.probes_only:
            routes = [route for route in routes if route.path in _PROBE_PATHS]
        guard = Guard(
            address,
            credentials.tokens,
            credentials.write_tokens,
            settings.allowed_hosts,
            allow_anonymous=settings.allow_anonymous,
        )
        is_tcp = isinstance(address, TCPAddress)
        tls = credentials.certificate.context if credentials.certificate and is_tcp else None
        acceptor = Acceptor(Application(routes, guard, served.past_places), settings.max_connections, tls)
        for listener in bound.listeners:
            served.nursery.start_soon(acceptor.run, listener)
        if credentials.tokens and not (tls or address.is_local or bound.probes_only):
            log.warning("%s has no TLS, so tokens cross the network in the clear; set tls_cert_file", address)
        return f"{'https' if tls else 'http'}://{address}" if is_tcp else str(address)


@contextlib.asynccontextmanager
async def bind(settings: Settings) -> AsyncIterator[Sockets]:
    credentials = Credentials(settings)
    async with contextlib.AsyncExitStack() as stack:
        sockets = [
            _Socket(*await stack.enter_async_context(listen(address, setting)), probes_only=setting == "probe_listen")
            for setting, address in addresses(settings).items()
        ]
        yield Sockets(settings, credentials, sockets)
