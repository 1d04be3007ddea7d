"""Opens a WebSocket to a controller, by whichever way to it answers first."""

import re
import ssl
from collections.abc import Sequence

import trio

from cachewatch.base import FeedError, NeedsAttention
from cachewatch.net import client_context, describe_failure, is_untrusted

from ._socket import CONNECTION_ERRORS, WebSocket, open_websocket

HostPort = tuple[str, int]

# Every controller's certificate carries this name, whatever its addresses.
_SERVER_NAME = "juju-apiserver"
_DEFAULT_PORT = 17070
# How long an endpoint has to itself before the next is tried beside it.
_HEAD_START = 0.5
_ENDPOINT = re.compile(r"(?:wss://)?(?:\[([0-9A-Fa-f:.]+(?:%[\w.-]+)?)\]|([A-Za-z0-9_][\w.-]*))(?::(\d{1,5}))?/?", re.A)


def parse_endpoint(text: object) -> HostPort:
    found = _ENDPOINT.fullmatch(text.strip()) if isinstance(text, str) else None
    if found is None or not 0 < (port := int(found[3] or _DEFAULT_PORT)) < 65536:
        raise ValueError(f'expected HOST:PORT, such as "192.0.2.10:17070" or "[2001:db8::1]:17070", got {text!r:.80}')
    return found[1] or found[2], port


def format_endpoint(endpoint: HostPort) -> str:
    host, port = endpoint
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class Dialer:
    """Raises `ValueError` for a `ca_cert` that is not one."""

    def __init__(self, endpoints: Sequence[HostPort], ca_cert: str | None) -> None:
        self.endpoints = tuple(endpoints)
        self.ca_cert = ca_cert
        self._context: ssl.SSLContext = client_context(ca_cert)
        self._order = list(dict.fromkeys(endpoints))

    def prefer(self, endpoint: HostPort) -> None:
        self._order.remove(endpoint)
        self._order.insert(0, endpoint)

    def avoid(self, endpoint: HostPort) -> None:
        self._order.remove(endpoint)
        self._order.append(endpoint)

    async def dial(self, path: str) -> tuple[WebSocket, HostPort]:
        opened: list[tuple[WebSocket, HostPort]] = []
        failures: dict[HostPort, Exception] = {}

        async def attempt(endpoint: HostPort, failed: trio.Event) -> None:
            name = endpoint[0] if self.ca_cert is None else _SERVER_NAME
            try:
                opened.append((await open_websocket(*endpoint, path, self._context, name), endpoint))
            except CONNECTION_ERRORS as error:
                failures[endpoint] = error
                failed.set()
            else:
                nursery.cancel_scope.cancel()

        try:
            async with trio.open_nursery() as nursery:
                for endpoint in tuple(self._order):
                    nursery.start_soon(attempt, endpoint, failed := trio.Event())
                    with trio.move_on_after(_HEAD_START):
                        await failed.wait()
            if opened:
                return opened.pop(0)
        finally:
            for socket, _ in opened:
                socket.close()
        raise self._error(failures)

    def _error(self, failures: dict[HostPort, Exception]) -> FeedError:
        reasons = "; ".join(f"{format_endpoint(at)}: {describe_failure(failures[at])}" for at in sorted(failures))
        if all(map(is_untrusted, failures.values())):
            advice = "set ca_cert_file to" if self.ca_cert is None else "check that the CA certificate is"
            return NeedsAttention(f"cannot connect to {reasons} ({advice} this controller's ca-cert)")
        return FeedError(f"cannot connect to {reasons}")
