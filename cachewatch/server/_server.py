"""Serving routes on the configured addresses."""

import contextlib
import logging
from collections.abc import AsyncIterator, Sequence
from typing import Unpack

import attrs
import trio
from prometheus_client import CollectorRegistry

from cachewatch.pipeline import Reader, open_background

from ._acceptor import Acceptor
from ._addresses import Address, TCPAddress, listen
from ._application import Application
from ._context import Context
from ._guard import Guard
from ._router import Route
from ._routes import ROUTES
from ._settings import Credentials, ServerOptions, Settings, addresses

log = logging.getLogger("cachewatch.server")

_PROBE_PATHS = frozenset({"/livez", "/readyz", "/metrics"})


@attrs.frozen
class Server:
    """A running server. The URLs hold the ports really taken; a Unix socket's is `unix:PATH`."""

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
        self, cache: Reader, registry: CollectorRegistry | None, extra_routes: Sequence[Route] = ()
    ) -> AsyncIterator[Server]:
        async with open_background() as nursery:
            context = Context(cache, registry, self._settings, nursery)
            routes = [*(route for make_routes in ROUTES for route in make_routes(context)), *extra_routes]
            yield Server(*[self._start(nursery, socket, routes) for socket in self._sockets])

    def _start(self, nursery: trio.Nursery, socket: _Socket, routes: Sequence[Route]) -> str:
        """Start answering at one address, and return its URL."""
        settings, credentials, address = self._settings, self._credentials, socket.address
        if socket.probes_only:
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
        acceptor = Acceptor(Application(routes, guard), settings.max_connections, tls)
        for listener in socket.listeners:
            nursery.start_soon(acceptor.run, listener)
        if credentials.tokens and not (tls or address.is_local or socket.probes_only):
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
