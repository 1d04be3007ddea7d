"""The HTTP client's short way for many small requests to one origin, over connections that are kept open.

The general pool looks at every connection for each request, and spends milliseconds of CPU on one. This spends little
more than the system calls, and can do nothing else: no proxy, no compression, no streaming.
"""

import re
import ssl
import time
from collections import deque

import trio

from ._socket import Socket, TooLarge

_KEPT, _KEPT_SECONDS = 64, 30
_MAX_LINES_SIZE = 65536
_READ_SIZE = 65536
_STATUS_LINE = re.compile(r"HTTP/1\.([01]) ([1-5][0-9][0-9])(?: .*)?")
_CHUNK_LINE = re.compile(rb"([0-9A-Fa-f]{1,15})[ \t]*(?:;.*)?")


class Exchanges:
    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None, server_name: str | None, peer: str) -> None:
        self._address = (host, port)
        self._tls = tls
        self._server_name = server_name or host
        self._peer = peer
        self._idle: deque[tuple[Socket, float]] = deque()
        self._closed = False

    async def exchange(self, message: bytes, max_size: int) -> tuple[int, dict[str, str], bytes]:
        """Send one whole request, once. Give the status, the headers by lower-case name, and the body."""
        await trio.lowlevel.checkpoint_if_cancelled()
        connection, reusable = await self._connection(), False
        try:
            try:
                await connection.send_all(message)
                sent = True
            except OSError:
                sent = False  # a refusal may have come early
            answer = _Answer(connection, max_size, self._peer)
            result = await answer.read()
            reusable = sent and answer.leaves_connection_clean
            return result
        finally:
            if reusable and not self._closed and len(self._idle) < _KEPT:
                self._idle.append((connection, time.monotonic()))
            else:
                connection.close()

    def close(self) -> None:
        self._closed = True
        while self._idle:
            self._idle.pop()[0].close()

    async def _connection(self) -> Socket:
        while self._idle and self._idle[0][1] < time.monotonic() - _KEPT_SECONDS:
            self._idle.popleft()[0].close()
        while self._idle:
            connection, _ = self._idle.pop()
            if connection.is_silent():
                return connection
            connection.close()
        connection = Socket(await trio.open_tcp_stream(*self._address))
        if self._tls is not None:
            await connection.start_tls(self._tls, self._server_name)
        return connection


class _Answer:
    def __init__(self, connection: Socket, max_size: int, peer: str) -> None:
        self.leaves_connection_clean = False
        self._connection = connection
        self._max_size = max_size
        self._peer = peer
        self._buffer = bytearray()

    async def read(self) -> tuple[int, dict[str, str], bytes]:
        status = 100
        while status < 200:
            first, *lines = (await self._until(b"\r\n\r\n")).decode("latin-1").split("\r\n")
            if (match := _STATUS_LINE.fullmatch(first)) is None:
                raise ConnectionError("the answer is not HTTP")
            status = int(match[2])
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        assert match is not None
        stays_open = match[1] == "1" and "close" not in headers.get("connection", "").lower()
        if status in (204, 304):
            body = b""
        elif "transfer-encoding" in headers:
            body = await self._chunks()
        elif (length := headers.get("content-length")) is None:
            body, stays_open = await self._rest(), False
        elif length.isascii() and length.isdecimal() and len(length) < 19:
            body = await self._exactly(int(length))
        else:
            raise ConnectionError("the answer's Content-Length is not a number")
        self.leaves_connection_clean = stays_open and not self._buffer
        return status, headers, body

    async def _chunks(self) -> bytes:
        body = bytearray()
        while True:
            if (match := _CHUNK_LINE.fullmatch(await self._until(b"\r\n"))) is None:
                raise ConnectionError("the answer's chunks are malformed")
            if not (size := int(match[1], 16)):
                break
            self._check_size(len(body) + size)
            body += await self._exactly(size)
            if await self._until(b"\r\n"):
                raise ConnectionError("the answer's chunks are malformed")
        while await self._until(b"\r\n"):  # trailers
            pass
        return bytes(body)

    async def _rest(self) -> bytes:
        while piece := await self._receive():
            self._buffer += piece
            self._check_size(len(self._buffer))
        return await self._exactly(len(self._buffer))

    async def _until(self, end: bytes) -> bytes:
        while (position := self._buffer.find(end)) < 0:
            if len(self._buffer) > _MAX_LINES_SIZE:
                raise ConnectionError("the answer is not HTTP")
            await self._fill()
        return self._take(position, skip=len(end))

    async def _exactly(self, size: int) -> bytes:
        self._check_size(size)
        while len(self._buffer) < size:
            await self._fill()
        return self._take(size)

    def _take(self, size: int, skip: int = 0) -> bytes:
        taken = bytes(self._buffer[:size])
        del self._buffer[: size + skip]
        return taken

    async def _fill(self) -> None:
        if not (piece := await self._receive()):
            raise ConnectionError("the server closed the connection before its answer was whole")
        self._buffer += piece

    async def _receive(self) -> bytes:
        """A read takes a whole TLS record, so nothing is left where waiting on the socket would miss it."""
        await self._connection.wait(trio.lowlevel.wait_readable)
        return await self._connection.when_ready(self._connection.raw.recv, _READ_SIZE)

    def _check_size(self, size: int) -> None:
        if size > self._max_size:
            raise TooLarge(f"{self._peer} sent more than {self._max_size} bytes")
