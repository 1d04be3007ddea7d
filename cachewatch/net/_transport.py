"""HTTP/1.1 for requests that pass no proxy, over connections that are kept open.

httpcore2 and h11 hand a body over one chunk at a time, and a watch has a chunk for each event. Here a read takes all
that has arrived, so a backlog becomes a few large batches, and a small request costs little more than its system calls.
"""

import re
import ssl
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self
from weakref import WeakSet

import httpx2
import trio

from ._socket import Socket

_KEPT, _KEPT_SECONDS = 64, 30
_MAX_LINES_SIZE = 100 * 1024
#: The most that TLS puts in a record. A read of less would leave the rest where waiting on the socket can't see it.
_RECORD_SIZE = 16 * 1024
_READ_SIZE = 256 * 1024
_STATUS_LINE = re.compile(r"HTTP/1\.([01]) ([1-9][0-9][0-9])(?: .*)?\r?")
_BLANK_LINE = re.compile(rb"\n\r?\n")
_CHUNK_START = re.compile(rb"\r\n([0-9A-Fa-f]{1,20})[ \t]*(?:;.*)?\r\n")
_LENGTH = re.compile(r"([0-9]{1,18})(?:, *\1)*")


class Origin(NamedTuple):
    host: str
    port: int
    secure: bool

    @classmethod
    def of(cls, url: httpx2.URL) -> Self:
        secure = url.scheme == "https"
        return cls(url.raw_host.decode(), url.port or (443 if secure else 80), secure)


class Answer(httpx2.AsyncByteStream):
    """Iterating gives the body, with all that has arrived in each piece. It raises `OSError`."""

    status: int

    def __init__(self, connection: Socket, keep: Callable[[Socket], None] | None) -> None:
        #: By lower-case name.
        self.headers: dict[str, str] = {}
        self._connection = connection
        self._keep = keep
        self._buffer = b""
        self._chunked = False
        self._left: int | None = 0  # of the body, or of its current chunk; None: until the connection closes
        self._whole = False
        self._closed = False
        self._ended_by: OSError | None = None

    async def read_head(self, *, has_body: bool) -> None:
        self.status = 100
        while self.status < 200:
            while (end := _BLANK_LINE.search(self._buffer)) is None:
                if len(self._buffer) > _MAX_LINES_SIZE:
                    raise ConnectionError("the answer is not HTTP")
                await self._fill()
            first, *lines = self._buffer[: end.start()].decode("latin-1").split("\n")
            if (match := _STATUS_LINE.fullmatch(first)) is None:
                raise ConnectionError("the answer is not HTTP")
            self.status, self._buffer = int(match[2]), self._buffer[end.end() :]
        headers = self.headers
        for line in lines:
            name, _, value = line.partition(":")
            name, value = name.lower(), value.strip(" \t\r")
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
        if not first.startswith("HTTP/1.1") or "close" in headers.get("connection", "").lower():
            self._keep = None
        if has_body and self.status not in (204, 304):
            self._expect_body()
        self._whole = self._left == 0 and not self._chunked

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        while not self._whole:
            if self._buffer and (piece := self._take_chunks() if self._chunked else self._take()):
                return piece
            if not self._whole:
                await self._fill()
        raise StopAsyncIteration

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._keep and self._whole and not self._buffer and self._ended_by is None:
            self._keep(self._connection)
        else:
            self._connection.close()

    async def aclose(self) -> None:
        self.close()

    def _expect_body(self) -> None:
        if (coding := self.headers.get("transfer-encoding")) is not None:
            if coding.lower() != "chunked":
                raise ConnectionError("the answer's Transfer-Encoding is not chunked")
            self._chunked, self._buffer = True, b"\r\n" + self._buffer  # so that the first chunk starts like any other
        elif (length := self.headers.get("content-length")) is None:
            self._left = None
        elif match := _LENGTH.fullmatch(length):
            self._left = int(match[1])
        else:
            raise ConnectionError("the answer's Content-Length is not a number")

    def _take(self) -> bytes:
        piece = self._buffer[: self._left]
        self._buffer = self._buffer[len(piece) :]
        if self._left is not None:
            self._left -= len(piece)
            self._whole = not self._left
        return piece

    def _take_chunks(self) -> bytes:
        data, left = self._buffer, self._left or 0
        pieces, position = [], 0
        while True:
            if left:
                pieces.append(piece := data[position : position + left])
                position, left = position + len(piece), left - len(piece)
            if left or (start := _CHUNK_START.match(data, position)) is None:
                malformed = data.find(b"\n", position + 2) >= 0
                break
            if not (left := int(start[1], 16)):
                if end := _BLANK_LINE.search(data, start.end() - 1):  # after any trailers
                    self._whole, position = True, end.end()
                malformed = False
                break
            position = start.end()
        self._buffer, self._left = data[position:], left
        if not (pieces or self._whole) and (malformed or len(self._buffer) > _MAX_LINES_SIZE):
            raise ConnectionError("the answer's chunks are malformed")
        return b"".join(pieces)

    async def _fill(self) -> None:
        """Wait once, and take all that has arrived. An end or a failure is told after what came before it."""
        if self._ended_by is None:
            await self._connection.wait(trio.lowlevel.wait_readable)
            pieces, room = [self._buffer], _READ_SIZE
            try:
                while room > 0:
                    if not (piece := self._connection.raw.recv(_RECORD_SIZE)):
                        self._ended_by = _Hangup("the server closed the connection before its answer was whole")
                        break
                    pieces.append(piece)
                    room -= len(piece)
            except (BlockingIOError, ssl.SSLWantReadError):
                pass
            except ssl.SSLWantWriteError:
                await self._connection.wait(trio.lowlevel.wait_writable)
            except OSError as failure:
                self._ended_by = failure
            self._buffer = b"".join(pieces)
        elif self._left is None and isinstance(self._ended_by, _Hangup):
            self._whole = True
        else:
            raise self._ended_by


class _Hangup(ConnectionError):
    """The proper end of a body that has no other."""


class DirectTransport(httpx2.AsyncBaseTransport):
    """It raises `OSError`, and has no time-outs: deadlines are the caller's cancel scopes."""

    def __init__(self, tls: ssl.SSLContext, server_name: str | None, socket_path: str | None) -> None:
        self._tls = tls
        self._server_name = server_name
        self._socket_path = socket_path
        self._idle: deque[tuple[Origin, Socket, float]] = deque()
        self._streams: WeakSet[Answer] = WeakSet()
        self._closed = False

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        start = b"%s %s HTTP/1.1\r\n" % (request.method.encode(), request.url.raw_path)
        message = b"".join((start, header_lines(request), request.content))
        answer = await self.send(Origin.of(request.url), message)
        self._streams.add(answer)
        headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in answer.headers.items()]
        return httpx2.Response(answer.status, headers=headers, stream=answer)

    async def send(self, origin: Origin, message: bytes) -> Answer:
        """Send one whole request, once, and read the head of its answer, which the caller must close."""
        await trio.lowlevel.checkpoint_if_cancelled()
        connection = self._reuse(origin) or await self._connect(origin)
        try:
            try:
                await connection.send_all(message)
                answer = Answer(connection, partial(self._keep, origin))
            except OSError:  # a refusal may have come early
                answer = Answer(connection, None)
            await answer.read_head(has_body=not message.startswith(b"HEAD "))
        except BaseException:
            connection.close()
            raise
        return answer

    async def aclose(self) -> None:
        """Cut the streams too. What `send` has begun may finish."""
        self._closed = True
        for answer in list(self._streams):
            answer.close()
        while self._idle:
            self._idle.pop()[1].close()

    def _keep(self, origin: Origin, connection: Socket) -> None:
        self._idle.append((origin, connection, time.monotonic()))
        if self._closed or len(self._idle) > _KEPT:
            self._idle.popleft()[1].close()

    def _reuse(self, origin: Origin) -> Socket | None:
        idle = self._idle
        while idle and idle[0][2] < time.monotonic() - _KEPT_SECONDS:
            idle.popleft()[1].close()
        for position in reversed(range(len(idle))):
            if idle[position][0] == origin:
                connection = idle[position][1]
                del idle[position]
                if connection.is_silent():
                    return connection
                connection.close()
        return None

    async def _connect(self, origin: Origin) -> Socket:
        if self._socket_path:
            return Socket(await trio.open_unix_socket(self._socket_path))
        connection = Socket(await trio.open_tcp_stream(origin.host, origin.port))
        if origin.secure:
            await connection.start_tls(self._tls, self._server_name or origin.host)
        return connection


def header_lines(request: httpx2.Request) -> bytes:
    return b"".join(b"%s: %s\r\n" % pair for pair in request.headers.raw) + b"\r\n"
