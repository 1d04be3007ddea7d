"""The one HTTP client. It follows no redirect to another server, keeps no cookies and reads no settings from the
environment, so a request and its credentials go only where the caller says.
"""

from __future__ import annotations

import math
import re
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing, suppress
from functools import lru_cache
from typing import Any, NamedTuple, TypedDict, Unpack
from urllib.parse import urlencode, urlsplit

import httpx2
import msgspec
import trio

from ._proxy import host_and_port
from ._socket import NetworkError, TooLarge, client_context, network_error
from ._transport import DirectTransport, Origin, header_lines

MAX_BODY_SIZE = 64 * 2**20
MAX_REDIRECTS = 10

_PLAIN_PATH = re.compile(r"(?:/(?!\.\.?(?:/|\Z))[A-Za-z0-9._~:%-]*)+")
_DEFAULT_HEADERS = {"User-Agent": "cachewatch", "Accept": "*/*", "Accept-Encoding": "gzip"}
#: What a method, or the name of a header, may be.
HTTP_TOKEN = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_FAILURES = (httpx2.RequestError, OSError, trio.BrokenResourceError, trio.ClosedResourceError)
_PROXY_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=30)


class RequestOptions(TypedDict, total=False):
    #: Query parameters. A list repeats its parameter, and None leaves it out.
    params: Mapping[str, str | int | Sequence[str] | None]
    headers: Mapping[str, str] | Sequence[tuple[str, str]]
    content: bytes | None
    json: Any


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]  # by name, in any case
    body: bytes


class StreamedResponse:
    """A response whose body is still arriving. Its reads have no deadline of their own."""

    def __init__(self, response: httpx2.Response, peer: str, decompress: bool) -> None:
        self.status = response.status_code
        self.headers: Mapping[str, str] = response.headers
        self._response = response
        self._peer = peer
        body: Any = response.aiter_bytes() if decompress and "content-encoding" in self.headers else response.stream
        self._chunks: AsyncGenerator[bytes] = aiter(body)
        self._partial_line = bytearray()

    async def receive(self) -> bytes:
        """What has arrived of the body, decompressed; empty at its proper end. A cut body raises `NetworkError`."""
        try:
            async for chunk in self._chunks:
                if chunk:
                    return chunk
        except _FAILURES as error:
            raise network_error(error, self._peer) from error
        return b""

    async def receive_lines(self, max_size: int = MAX_BODY_SIZE) -> list[bytes]:
        """The whole lines that have arrived, without blank ones; an empty list at the end of the body."""
        partial = self._partial_line
        while chunk := await self.receive():
            lines = chunk.split(b"\n")
            rest = lines.pop()
            if lines and partial:
                lines[0] = b"".join((partial, lines[0]))
                partial.clear()
            partial += rest
            if len(partial) > max_size:
                raise TooLarge(f"{self._peer} sent a line of more than {max_size} bytes")
            if lines := [line for line in lines if line and not line.isspace()]:
                return lines
        last = bytes(partial).strip()
        partial.clear()
        return [last] if last else []

    async def read(self, max_size: int = MAX_BODY_SIZE) -> bytes:
        """The rest of the body. Raises `TooLarge` past `max_size` bytes, counted after decompression."""
        return await _read_all(self._chunks, max_size, self._peer)

    async def aclose(self) -> None:
        with trio.CancelScope(shield=True):
            await self._chunks.aclose()
            await self._response.aclose()


class HTTPClient(trio.abc.AsyncResource):
    """A pool of connections for any number of tasks. Every status is an answer; no answer is a `NetworkError`.

    `base_url` is put before each request's URL; `unix:PATH` names a socket. `tls` is the system's roots by default.
    `server_name` is the name to expect in the certificate. An https:// proxy is trusted by the system's roots or by
    `proxy_ca_cert`. `follow_redirects` does not apply to `exchange`. Raises `ValueError` for an unusable address.
    """

    def __init__(
        self,
        base_url: str = "",
        *,
        tls: ssl.SSLContext | None = None,
        server_name: str | None = None,
        proxy: str | None = None,
        proxy_ca_cert: str = "",
        follow_redirects: bool = False,
        headers: Mapping[str, str] | Sequence[tuple[str, str]] | None = None,
    ) -> None:
        self._socket_path = base_url.removeprefix("unix:") if base_url.startswith("unix:") else None
        self._base_url = "http://localhost" if self._socket_path else base_url.rstrip("/")
        base = check_url(self._base_url) if base_url else None
        if proxy:
            check_url(proxy, ("http", "https", "socks5", "socks5h"))
        self._tls = tls
        self._proxy, self._proxy_ca_cert = proxy, proxy_ca_cert
        self._redirects = MAX_REDIRECTS if follow_redirects else 0
        self._extensions = {"sni_hostname": server_name} if server_name else {}
        self._headers = httpx2.Headers(_DEFAULT_HEADERS, encoding="utf-8")
        self._headers.update(httpx2.Headers(headers, encoding="utf-8"))
        self._transports: dict[bool, httpx2.AsyncBaseTransport] = {}
        self._origin = Origin.of(base) if base and not proxy else None
        self._path_prefix = base.raw_path.decode().rstrip("/") if base else ""
        self._base_peer = self._peer("") if base_url else ""
        self._heads: dict[tuple[tuple[str, str], ...], bytes] = {}

    async def request(
        self,
        method: str,
        url: str,
        *,
        timeout: float = 30,
        max_size: int = MAX_BODY_SIZE,
        **options: Unpack[RequestOptions],
    ) -> Response:
        """Send a request and read its whole answer, all within `timeout` seconds."""
        with trio.move_on_after(timeout):
            async with self.stream(method, url, timeout=math.inf, **options) as response:
                return Response(response.status, response.headers, await response.read(max_size))
        raise NetworkError(f"{self._peer(url)} did not answer within {timeout:g} s")

    async def exchange(
        self,
        method: str,
        path: str,
        params: Mapping[str, str | int | None],
        headers: Mapping[str, str],
        content: bytes | None = None,
        max_size: int = MAX_BODY_SIZE,
    ) -> Response:
        """As `request`, at a fraction of the CPU time, for a small answer from `base_url`.

        The deadline is the caller's, and the answer's headers go by their lower-case names.
        """
        if (origin := self._origin) is None or not method.isalpha() or not _PLAIN_PATH.fullmatch(path):
            options: RequestOptions = {"params": params, "headers": headers, "content": content}
            return await self.request(method, path, timeout=math.inf, max_size=max_size, **options)
        query = _query(tuple(params.items()))
        start = f"{method} {self._path_prefix}{path}{query} HTTP/1.1\r\nContent-Length: {len(content or b'')}\r\n"
        message = b"".join((start.encode(), self._head(headers), content or b""))
        transport = self._transport(origin.secure)
        assert isinstance(transport, DirectTransport)
        try:
            answer = await transport.send(origin, message)
        except _FAILURES as error:
            raise network_error(error, self._base_peer) from error
        with closing(answer):
            return Response(answer.status, answer.headers, await _read_all(answer, max_size, self._base_peer))

    @asynccontextmanager
    async def stream(
        self, method: str, url: str, *, timeout: float = 30, decompress: bool = True, **options: Unpack[RequestOptions]
    ) -> AsyncIterator[StreamedResponse]:
        """Send a request, and give the answer once its headers have come, within `timeout` seconds."""
        request, peer = self._build(method, url, options), self._peer(url)
        try:
            with trio.move_on_after(timeout) as limit:
                answer = await self._send(request)
        except _FAILURES as error:
            raise network_error(error, peer) from error
        if limit.cancelled_caught:
            raise NetworkError(f"{peer} did not answer within {timeout:g} s")
        response = StreamedResponse(answer, peer, decompress)
        try:
            yield response
        finally:
            await response.aclose()

    async def aclose(self) -> None:
        """Close every connection. A later request opens a new one."""
        with trio.CancelScope(shield=True):
            while self._transports:
                await self._transports.popitem()[1].aclose()

    async def _send(self, request: httpx2.Request) -> httpx2.Response:
        transport = self._transport(request.url.scheme == "https")
        answer = await transport.handle_async_request(request)
        for _ in range(self._redirects):
            if (target := _redirected(request, answer)) is None:
                break
            await answer.aclose()
            request.url = target
            answer = await transport.handle_async_request(request)
        return answer

    def _build(self, method: str, url: str, options: RequestOptions) -> httpx2.Request:
        if self._base_url and url[:1] not in ("", "/", "?"):
            raise ValueError("expected a path that starts with /")
        target = check_url(self._base_url + url)
        if params := {name: value for name, value in options.get("params", {}).items() if value is not None}:
            target = target.copy_merge_params(params)
        headers, content = self._headers.copy(), options.get("content")
        if options.get("json") is not None:
            headers["Content-Type"], content = "application/json", msgspec.json.encode(options["json"])
        headers.update(options.get("headers"))
        for name in ("Content-Length", "Transfer-Encoding"):  # the content alone decides them
            headers.pop(name, None)
        if not HTTP_TOKEN.fullmatch(method):
            raise ValueError(f"{method!r:.80} cannot be a method")
        for name, value in headers.items():
            if not HTTP_TOKEN.fullmatch(name):
                raise ValueError(f"{name!r:.80} cannot be the name of a header")
            if not value.isprintable() or value != value.strip():  # the library's own error would quote the value
                raise ValueError(f"the header {name} has a control character, or a space at one end")
        request = httpx2.Request(method, target, headers=headers, content=content, extensions=self._extensions)
        if target.userinfo and "Authorization" not in headers:
            return next(httpx2.BasicAuth(target.username, target.password).auth_flow(request))
        return request

    def _head(self, headers: Mapping[str, str]) -> bytes:
        """The header lines of an `exchange`, checked once for each set of them."""
        if (head := self._heads.get(key := tuple(headers.items()))) is None:
            if len(self._heads) >= 32:  # credentials rotate
                self._heads.clear()
            request = self._build("GET", "/", {"headers": {**headers, "Accept-Encoding": "identity"}})
            head = self._heads[key] = header_lines(request)
        return head

    def _transport(self, secure: bool) -> httpx2.AsyncBaseTransport:
        if secure not in self._transports:
            # Loading the system's roots is slow, so plain HTTP gets a context that trusts nothing.
            tls = self._tls or (client_context() if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
            self._transports[secure] = (
                _through_proxy(self._proxy, self._proxy_ca_cert, tls)
                if self._proxy
                else DirectTransport(tls, self._extensions.get("sni_hostname"), self._socket_path)
            )
        return self._transports[secure]

    def _peer(self, url: str) -> str:
        """Who is asked, for messages. Paths and user names may be secrets, so they are left out."""
        peer = self._socket_path or host_and_port(self._base_url or url)
        return f"{peer} (through {host_and_port(self._proxy)})" if self._proxy else peer


def check_url(url: str, schemes: Sequence[str] = ("http", "https")) -> httpx2.URL:
    """Parse a URL, or raise a `ValueError` that doesn't repeat it."""
    try:
        urlsplit(url)  # it is stricter about brackets
        parsed = httpx2.URL(url)
    except (httpx2.InvalidURL, ValueError):
        parsed = None
    if parsed is None or parsed.scheme not in schemes or not parsed.host or not 0 <= (parsed.port or 0) < 2**16:
        raise ValueError(f"expected a URL such as https://HOST:PORT, whose scheme is {' or '.join(schemes)}")
    return parsed


async def _read_all(body: AsyncIterator[bytes], max_size: int, peer: str) -> bytes:
    chunks, size = [], 0
    try:
        async for chunk in body:
            chunks.append(chunk)
            if (size := size + len(chunk)) > max_size:
                break
        else:
            return b"".join(chunks)
    except _FAILURES as error:
        raise network_error(error, peer) from error
    raise TooLarge(f"{peer} sent more than {max_size} bytes")


def _redirected(request: httpx2.Request, answer: httpx2.Response) -> httpx2.URL | None:
    """Where to send the same request again, if that is on the same server."""
    statuses = (301, 302, 303, 307, 308) if request.method == "GET" else (307, 308)
    if answer.status_code in statuses and "location" in answer.headers:
        with suppress(httpx2.InvalidURL, ValueError):
            target = request.url.join(answer.headers["location"])
            if (target.scheme, target.netloc) == (request.url.scheme, request.url.netloc):
                return target
    return None


def _through_proxy(url: str, ca_cert: str, tls: ssl.SSLContext) -> httpx2.AsyncBaseTransport:
    proxy_tls = None
    if url.lower().startswith("https:"):
        proxy_tls = client_context(ca_cert or None)
        proxy_tls.load_default_certs()
    try:
        proxy = httpx2.Proxy(url, ssl_context=proxy_tls)
        return httpx2.AsyncHTTPTransport(verify=tls, trust_env=False, limits=_PROXY_LIMITS, proxy=proxy)
    except ImportError as error:
        raise NetworkError("a SOCKS proxy needs the package socksio: pip install socksio") from error


@lru_cache(maxsize=64)
def _query(params: tuple[tuple[str, str | int | None], ...]) -> str:
    given = [(name, value) for name, value in params if value is not None]
    return f"?{urlencode(given)}" if given else ""
