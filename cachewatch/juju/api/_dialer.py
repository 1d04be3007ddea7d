"""Opens a WebSocket to a controller, by whichever way to it answers first."""

import contextlib
import functools
import math
import re
import ssl
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import attrs
import trio

from cachewatch.base import FeedError, NeedsAttention
from cachewatch.net import (
    client_context,
    connect_tcp,
    describe_failure,
    host_and_port,
    is_untrusted,
    join_address,
    proxy_from_environment,
)

from ._socket import CONNECTION_ERRORS, TcpCarrier, WebSocket
from ._tunnel import ProxyConfig, Tunnel

# Every controller's certificate carries this name, whatever its addresses.
_SERVER_NAME = "juju-apiserver"
_DEFAULT_PORT = 17070
# How long a route has to itself before the next is tried beside it.
_HEAD_START = 0.5
# From outside a cluster, an address inside it often neither answers nor refuses.
_CLUSTER_PATIENCE = 3
_TUNNEL_PATIENCE = 15
WAY_OUT = ' (where `juju status` works, so does --via cli, or via = "cli")'
_ENDPOINT = re.compile(
    r"(?:wss://)?(?:\[([0-9A-Fa-f:.]+(?:%[\w.-]+)?)\]|([A-Za-z0-9_][\w.-]*))(?::(\d{1,5}))?((?:/[\w.~%@+-]+)*)/?", re.A
)

#: For tests on virtual time: what stands in for the socket to a path, by endpoint.
IN_MEMORY: ContextVar[Mapping[str, Callable[[str], WebSocket]]] = ContextVar("controllers in memory")


class Endpoint(NamedTuple):
    host: str
    port: int
    path: str = ""
    """What precedes the API's own paths, behind an ingress."""

    def __str__(self) -> str:
        return join_address(self.host, self.port) + self.path

    def __repr__(self) -> str:
        # It is part of a source's identity, which saved snapshots hold.
        return repr(self[:] if self.path else self[:2])


def parse_endpoint(text: object) -> Endpoint:
    found = _ENDPOINT.fullmatch(text.strip()) if isinstance(text, str) else None
    if found is None or not 0 < (port := int(found[3] or _DEFAULT_PORT)) < 65536:
        raise ValueError(f'expected HOST:PORT, such as "192.0.2.10:17070" or "[2001:db8::1]:17070", got {text!r:.80}')
    return Endpoint(found[1] or found[2], port, found[4])


def usable_endpoints(texts: Iterable[str]) -> tuple[Endpoint, ...]:
    """Of a list that the user did not write, `juju` passes over what it can't read."""
    endpoints = []
    for text in texts:
        with contextlib.suppress(ValueError):
            endpoints.append(parse_endpoint(text))
    return tuple(endpoints)


@attrs.frozen
class Place:
    """Where a controller is, and how to recognise it."""

    endpoints: tuple[Endpoint, ...]
    ca_cert: str | None
    public_hostname: str | None = None
    dns_cache: Mapping[str, Sequence[str]] = attrs.field(factory=dict)
    proxy_config: ProxyConfig | None = None
    learns: bool = False
    """Whether the addresses that a login lists may be used too."""


@attrs.frozen
class Route:
    endpoint: Endpoint
    address: str | None = None
    """What the endpoint's name once resolved to."""
    proxy: str | None = attrs.field(default=None, repr=False)
    tunnel: Tunnel | None = None

    def __str__(self) -> str:
        if self.proxy:
            return f"{self.endpoint} (through {host_and_port(self.proxy)})"
        return str(self.tunnel or self.endpoint) + (f" (at {self.address})" if self.address else "")

    async def open(self, path: str, context: ssl.SSLContext, server_name: str) -> WebSocket:
        host, port, prefix = self.endpoint
        if self.tunnel is not None:
            socket = WebSocket(await self.tunnel.open(), context, server_name)
        else:
            stream = await connect_tcp(self.address or host, port, self.proxy)
            socket = WebSocket(TcpCarrier(stream), context, server_name)
        return await socket.open(host, port, prefix + path)


class Dialer:
    """Raises `ValueError` for a `ca_cert` that is not one."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self._context = client_context(place.ca_cert)
        self._given = list(self._routes(place.endpoints))
        if place.proxy_config is not None:
            host, port, _ = place.endpoints[0]
            self._given.insert(0, Route(Endpoint(host, port), tunnel=Tunnel(place.proxy_config)))
        self._order = list(dict.fromkeys(self._given))

    def prefer(self, route: Route) -> None:
        self._order.sort(key=lambda other: other != route)

    def avoid(self, route: Route) -> None:
        self._order.sort(key=lambda other: other == route)

    def learn(self, endpoints: Iterable[Endpoint]) -> None:
        """Take the controller's word for its nodes, in place of its last. They are tried after the given ones."""
        if self.place.learns:
            routes = dict.fromkeys([*self._given, *self._routes(endpoints)])
            self._order = list(dict.fromkeys([*filter(routes.__contains__, self._order), *routes]))

    async def dial(self, path: str) -> tuple[WebSocket, Route]:
        opened: list[tuple[WebSocket, Route]] = []
        failures: dict[str, Exception] = {}

        async def attempt(route: Route, failed: trio.Event) -> None:
            try:
                opened.append((await self._open_in_time(route, path), route))
            except CONNECTION_ERRORS as error:
                failures[str(route)] = error
                failed.set()
            else:
                nursery.cancel_scope.cancel()

        try:
            async with trio.open_nursery() as nursery:
                for route in tuple(self._order):
                    nursery.start_soon(attempt, route, failed := trio.Event())
                    with trio.move_on_after(_HEAD_START):
                        await failed.wait()
            if opened:
                return opened.pop(0)
        finally:
            for socket, _ in opened:
                socket.close()
        raise self._error(failures)

    def _routes(self, endpoints: Iterable[Endpoint]) -> Iterator[Route]:
        for endpoint in endpoints:
            # Unlike most programs, `juju` takes HTTP_PROXY where there is no HTTPS_PROXY.
            if proxy := proxy_from_environment(f"https://{endpoint}") or proxy_from_environment(f"http://{endpoint}"):
                yield Route(endpoint, proxy=proxy)
            yield Route(endpoint)
            yield from (Route(endpoint, address) for address in self.place.dns_cache.get(endpoint.host, ()))

    async def _open_in_time(self, route: Route, path: str) -> WebSocket:
        patience = _TUNNEL_PATIENCE if route.tunnel else _CLUSTER_PATIENCE if self.place.proxy_config else math.inf
        with trio.move_on_after(patience):
            return await self._open(route, path)
        raise TimeoutError(f"no answer within {patience} s")

    async def _open(self, route: Route, path: str) -> WebSocket:
        if connect := IN_MEMORY.get({}).get(str(route.endpoint)):
            return connect(path)
        public_name = self.place.public_hostname
        if self.place.ca_cert is None:
            return await route.open(path, self._context, public_name or route.endpoint.host)
        try:
            return await route.open(path, self._context, _SERVER_NAME)
        except ssl.SSLCertVerificationError:
            if not public_name:
                raise
        return await route.open(path, self._system_context, public_name)

    @functools.cached_property
    def _system_context(self) -> ssl.SSLContext:
        return client_context()

    def _error(self, failures: dict[str, Exception]) -> FeedError:
        reasons = "; ".join(f"{route}: {describe_failure(failures[route])}" for route in sorted(failures))
        if all(map(is_untrusted, failures.values())):
            advice = "set ca_cert_file to" if self.place.ca_cert is None else "check that the CA certificate is"
            return NeedsAttention(f"cannot connect to {reasons} ({advice} this controller's ca-cert)")
        return FeedError(f"cannot connect to {reasons}{WAY_OUT if self.place.proxy_config else ''}")
