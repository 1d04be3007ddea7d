"""The way to a controller inside Kubernetes: a port of its Pod, forwarded by the API server over a WebSocket."""

import ssl
from typing import TypeVar
from urllib.parse import quote, urlsplit

import msgspec

from cachewatch.net import client_context, connect_tcp, describe_failure, proxy_from_environment

from ._socket import CONNECTION_ERRORS, MAX_MESSAGE_SIZE, TcpCarrier, WebSocket
from ._wire import Wire

T = TypeVar("T")

# Each message starts with its channel: 0 for the port's data, 1 for its error. Each channel starts with the port.
_PROTOCOL = "v4.channel.k8s.io"
_DATA = 0
_PORT_SIZE = 2


class _Forward(Wire):
    api_host: str | None = None
    ca_cert: str | None = None
    namespace: str | None = None
    service: str | None = None
    remote_port: str | None = None
    service_account_token: str | None = None

    def __repr__(self) -> str:
        return f"<port forward through {self.api_host}>"


class ProxyConfig(Wire):
    """A controller's `proxy-config` in the client's files."""

    type: str | None = None
    config: _Forward | None = None


class _ServiceSpec(Wire):
    selector: dict[str, str]


class _Service(Wire):
    spec: _ServiceSpec


class _Metadata(Wire):
    name: str


class _PodStatus(Wire):
    phase: str = ""


class _Pod(Wire):
    metadata: _Metadata
    status: _PodStatus


class _Pods(Wire):
    items: list[_Pod]


class Tunnel:
    def __init__(self, config: ProxyConfig) -> None:
        self._type, self._forward = config.type, config.config or _Forward()
        host = self._forward.api_host or ""
        self._server = (host if "://" in host else f"https://{host}").rstrip("/")
        self._namespace = f"/api/v1/namespaces/{quote(self._forward.namespace or '', safe='')}"
        token = (self._forward.service_account_token or "").strip()
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._pod: str | None = None

    def __str__(self) -> str:
        return f"the tunnel through {self._server}"

    async def open(self) -> "ForwardedPort":
        """Raises `ConnectionError`."""
        try:
            return await self._open()
        except (*CONNECTION_ERRORS, ValueError) as error:
            self._pod = None
            raise ConnectionError(describe_failure(error)) from None

    async def _open(self) -> "ForwardedPort":
        if self._type != "kubernetes-port-forward":
            raise ConnectionError(f"its type, {self._type!r:.80}, is not known")
        url, context, proxy = urlsplit(self._server), self._context(), proxy_from_environment(self._server)
        if url.scheme != "https" or not url.hostname:
            raise ConnectionError("its api-host is not an https:// address")
        pod = self._pod = self._pod or await self._find_pod(context, proxy)
        path = f"{url.path}{self._namespace}/pods/{quote(pod)}/portforward?ports={int(self._forward.remote_port or 0)}"
        host, port = url.hostname, url.port or 443
        carrier = TcpCarrier(await connect_tcp(host, port, proxy))
        socket = WebSocket(carrier, context, host)
        return ForwardedPort(await socket.open(host, port, path, self._headers, _PROTOCOL))

    def _context(self) -> ssl.SSLContext:
        if self._forward.ca_cert:
            return client_context(self._forward.ca_cert)
        # This is how Juju notes a cluster whose certificate is not to be checked. The controller's own still is.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context

    async def _find_pod(self, context: ssl.SSLContext, proxy: str | None) -> str:
        from cachewatch.net import HTTPClient  # slow to load, and only a tunnel needs it

        async def get(path: str, shape: type[T], **params: str) -> T:
            answer = await client.request("GET", f"{self._namespace}/{path}", params=params)
            if answer.status != 200:
                raise ConnectionError(f"Kubernetes answered {answer.status} for {self._forward.namespace}/{path}")
            return msgspec.json.decode(answer.body, type=shape)

        async with HTTPClient(self._server, tls=context, proxy=proxy, headers=self._headers) as client:
            service = await get(f"services/{quote(self._forward.service or '', safe='')}", _Service)
            pods = await get("pods", _Pods, labelSelector=",".join(map("=".join, service.spec.selector.items())))
        for pod in pods.items:
            if pod.status.phase == "Running":
                return pod.metadata.name
        raise ConnectionError(f"the service {self._forward.service} has no running Pod")


class ForwardedPort:
    """A `Carrier` inside the API server's WebSocket."""

    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket
        self._channel: int | None = None
        self._to_skip: dict[int, int] = {}

    async def send_all(self, data: bytes) -> None:
        await self._socket.send(bytes([_DATA]) + data, binary=True)

    async def receive_some(self) -> bytes:
        while True:
            piece, last = await self._socket.receive(MAX_MESSAGE_SIZE)
            if self._channel is None and piece:
                self._channel, piece = piece[0], piece[1:]
            if (channel := self._channel) is None:
                continue
            if last:
                self._channel = None
            skip = self._to_skip.get(channel, _PORT_SIZE)
            self._to_skip[channel] = max(0, skip - len(piece))
            if data := piece[skip:]:
                if channel == _DATA:
                    return data
                raise ConnectionError(data[:500].decode(errors="replace"))

    def close(self) -> None:
        self._socket.close()
