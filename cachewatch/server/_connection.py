"""One HTTP/1.1 connection: reading requests, keep-alive, deadlines, size limits and streamed answers.

h11 would take a third of a small request's time, so `read_plain_head` reads a plain GET or HEAD. It accepts a strict
subset of what h11 does, with the same meaning, and leaves all else to h11. Answers are framed here too, since h11 would
check our own fixed headers again on each one.
"""

import contextlib
import functools
import logging
import math
import re
import socket
import ssl
import time
from collections.abc import Awaitable, Callable, Iterator
from email.utils import formatdate
from http import HTTPStatus
from typing import NamedTuple

import attrs
import h11
import trio

from cachewatch.net import Socket
from cachewatch.tasks import Turns

from ._routing import Handler, HTTPError, Parameters, Request, Response, Stream

log = logging.getLogger("cachewatch.server")


_HEAD = re.compile(rb"(GET|HEAD) (/[!-~]*) HTTP/1\.1\r\n((?:[A-Za-z0-9-]+:[ -~]*\r\n)+)\r\n")
_AFFECT_FRAMING = frozenset({b"content-length", b"transfer-encoding", b"expect", b"upgrade"})

MAX_HEAD_SIZE = 32 * 1024

_PIECE = 64 * 1024
_LINGER = 1.0
_LARGE_BODY = 2**20
_LARGE_BODIES = 64 * 2**20
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n" for status in HTTPStatus}

#: For the TLS handshake and first byte, for the rest of a head, and for a body. The shortest of the three.
REQUEST_TIME = 10
#: Between requests. Longer than the usual scrape intervals, so that Prometheus keeps its connection.
IDLE_TIME = 120
#: For the client to take each piece of an answer.
SEND_TIME = 30


class ClientStream(trio.abc.HalfCloseableStream):
    """Unlike with Trio's streams, a send that need not wait is no checkpoint. The first receive shakes hands."""

    def __init__(self, accepted: socket.socket, tls: ssl.SSLContext | None) -> None:
        """Takes the socket over. Raises `OSError` if the client has left already."""
        # Trio sets the options, of which one keeps the kernel from queueing megabytes for a client that has stalled.
        self._socket = Socket(trio.SocketStream(trio.socket.from_stdlib_socket(accepted)))
        if tls is not None:
            self._socket.secure(tls, server_side=True)

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        await trio.lowlevel.checkpoint()
        try:
            return await self._socket.when_ready(self._socket.raw.recv, max_bytes or 65536)
        except OSError as error:
            raise trio.BrokenResourceError(str(error)) from error

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        try:
            await self._socket.send_all(data)
        except OSError as error:
            raise trio.BrokenResourceError(str(error)) from error

    async def wait_send_all_might_not_block(self) -> None:
        await self._socket.wait(trio.lowlevel.wait_writable)

    async def send_eof(self) -> None:
        """What is received afterwards is no longer decrypted, so it is only good for throwing away."""
        self._end_tls()
        with contextlib.suppress(OSError):
            self._socket.raw.shutdown(socket.SHUT_WR)
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        self._end_tls()
        self.abort()
        await trio.lowlevel.checkpoint()

    def abort(self) -> None:
        """Close without TLS's goodbye, so that the client cannot take a cut answer for a whole one."""
        self._socket.close()

    def _end_tls(self) -> None:
        if isinstance(self._socket.raw, ssl.SSLSocket):
            with contextlib.suppress(OSError, ValueError):  # We don't wait for the client's goodbye.
                self._socket.raw.unwrap()


class Head(NamedTuple):
    method: bytes
    target: bytes
    headers: list[tuple[bytes, bytes]]
    """With lower-case names."""


def read_plain_head(data: bytes) -> Head | None:
    """The head, if `data` is exactly one plain request that leaves the connection open."""
    match = _HEAD.fullmatch(data)
    if match is None:
        return None
    headers = []
    hosts = 0
    for line in match[3].splitlines():
        name, _, value = line.partition(b":")
        name, value = name.lower(), value.strip()
        if name in _AFFECT_FRAMING or (name == b"connection" and value.lower() != b"keep-alive"):
            return None
        hosts += name == b"host"
        headers.append((name, value))
    return Head(match[1], match[2], headers) if hosts == 1 else None


@attrs.define
class RequestReader:
    """Raises `HTTPError` for what is not valid or too large. Deadlines are the caller's."""

    _receive: Callable[[], Awaitable[bytes]]
    _parser: h11.Connection = attrs.field(init=False, factory=lambda: h11.Connection(h11.SERVER, MAX_HEAD_SIZE))

    async def read_head(self, data: bytes) -> Head:
        """`data` is what has arrived of the request so far."""
        received = 0
        while True:
            self._parser.receive_data(data)
            received += len(data)
            if (event := self._next_event()) is not h11.NEED_DATA:
                break
            data = await self._receive()
        # h11 applies the limit only to a head that is still incomplete.
        if received - len(self.unparsed) > MAX_HEAD_SIZE:
            raise _head_too_large()
        assert isinstance(event, h11.Request)
        return Head(event.method, event.target, list(event.headers))

    async def read_body(self, max_size: int) -> bytes:
        body = bytearray()
        while self._parser.their_state is h11.SEND_BODY:
            event = self._next_event()
            if event is h11.NEED_DATA:
                self._parser.receive_data(await self._receive())
            elif isinstance(event, h11.Data):
                body += event.data
                if len(body) > max_size:
                    raise HTTPError(413, "too_large", f"the body exceeds {max_size} bytes")
        return bytes(body)

    def finish(self) -> bool:
        """Skip what has arrived of a body that nobody read, and say whether the request has ended."""
        try:
            while self._parser.their_state is h11.SEND_BODY:
                if self._parser.next_event() is h11.NEED_DATA:
                    return False
        except h11.RemoteProtocolError:
            return False
        return self._parser.their_state is not h11.ERROR

    @property
    def awaits_continue(self) -> bool:
        return self._parser.they_are_waiting_for_100_continue

    @property
    def is_modern(self) -> bool:
        return self._parser.their_http_version == b"1.1"

    @property
    def allows_another(self) -> bool:
        return self.is_modern and self._parser.their_state is h11.DONE

    @property
    def unparsed(self) -> bytes:
        return self._parser.trailing_data[0]

    def _next_event(self) -> object:
        try:
            return self._parser.next_event()
        except h11.RemoteProtocolError as error:
            if error.error_status_hint == 431:
                raise _head_too_large() from error
            # h11 quotes the offending line after a colon, and that line may hold a token.
            problem = str(error).partition(":")[0]
            raise HTTPError(error.error_status_hint, "bad_request", f"not valid HTTP/1.1: {problem}") from error


def _head_too_large() -> HTTPError:
    return HTTPError(431, "too_large", f"the request line and headers exceed {MAX_HEAD_SIZE} bytes")


class Crowd:
    """What the connections of one address share."""

    def __init__(self) -> None:
        self.leaving = Turns(0.001)
        self._bodies: dict[Callable[[], None], int] = {}

    @contextlib.contextmanager
    def holding(self, size: int, drop: Callable[[], None]) -> Iterator[None]:
        """While a large body is sent. To make room for it, the clients that have been at theirs longest are dropped."""
        while self._bodies and size + sum(self._bodies.values()) > _LARGE_BODIES:
            oldest = next(iter(self._bodies))
            del self._bodies[oldest]
            oldest()
        self._bodies[drop] = size
        try:
            yield
        finally:
            self._bodies.pop(drop, None)


class Connection:
    def __init__(self, stream: trio.abc.Stream, handler: Handler, crowd: Crowd | None = None) -> None:
        self._crowd = crowd or Crowd()
        self._stream = stream
        self._handler = handler
        self._now = trio.lowlevel.current_clock().current_time
        self._scope = trio.CancelScope()
        self._deadline = math.inf
        self._unparsed = b""
        self.waiting_since: float | None = self._now()
        """When it began to wait for a request; None while it answers one."""

    def drop(self) -> None:
        self._scope.cancel()

    async def serve(self) -> None:
        """Answer requests until either side is done. Leaves closing the stream to the caller."""
        with self._scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._enforce_deadline)
                with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                    patience = REQUEST_TIME
                    while await self._exchange(patience):
                        patience = IDLE_TIME
                self.drop()

    async def _enforce_deadline(self) -> None:
        """The deadline moves three times a request, which is too often to tell the scheduler each time."""
        while (now := self._now()) < self._deadline:
            next_look = min(self._deadline, now + REQUEST_TIME)
            await trio.sleep_until(next_look)
        self.drop()

    async def _exchange(self, patience: float) -> bool:
        """Answer one request, and say whether another may follow."""
        self.waiting_since = self._now()
        self._deadline = self.waiting_since + patience
        if self._unparsed:
            data, self._unparsed = self._unparsed, b""
            await trio.lowlevel.checkpoint()
        else:
            data = await self._receive()
        if not data:
            return False
        try:
            if len(data) <= MAX_HEAD_SIZE and (head := read_plain_head(data)):
                response = await self._handle(head, _no_body)
                return await self._answer(response, keep_alive=True, chunked=True, head_only=head.method == b"HEAD")
            self._deadline = self._now() + REQUEST_TIME
            reader = RequestReader(self._receive)
            head = await reader.read_head(data)
            response = await self._handle(head, functools.partial(self._read_body, reader))
        except HTTPError as error:
            await self._answer(error.response(), keep_alive=False)
            await self._close(input_left=True)
            return False

        ended = reader.finish()
        keep_alive = ended and reader.allows_another
        self._unparsed = reader.unparsed
        whole = await self._answer(response, keep_alive, chunked=reader.is_modern, head_only=head.method == b"HEAD")
        if whole and not keep_alive:
            await self._close(input_left=not ended or bool(self._unparsed))
        return whole and keep_alive

    def _handle(self, head: Head, read_body: Callable[[int], Awaitable[bytes]]) -> Awaitable[Response]:
        self.waiting_since = None
        self._deadline = math.inf
        path, _, query = head.target.decode().partition("?")
        return self._handler(Request(head.method.decode(), path, Parameters(query), head.headers, read_body))

    async def _receive(self) -> bytes:
        return bytes(await self._stream.receive_some(_PIECE))

    async def _read_body(self, reader: RequestReader, max_size: int) -> bytes:
        self._deadline = self._now() + REQUEST_TIME
        if reader.awaits_continue:
            await self._stream.send_all(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = await reader.read_body(max_size)
        self._deadline = math.inf
        return body

    async def _answer(
        self, response: Response, keep_alive: bool, *, chunked: bool = False, head_only: bool = False
    ) -> bool:
        """Send the response, and say whether it went out whole."""
        try:
            head = encode_head(response, keep_alive=keep_alive, chunked=chunked)
            if head_only or len(response.body) <= _LARGE_BODY:
                await self._send(head if head_only else head + response.body)
            else:
                with self._crowd.holding(len(response.body), self.drop):
                    await self._send(head)
                    await self._send(response.body)
            return (
                response.stream is None
                or head_only
                or await self._send_stream(response.stream, response.finite, chunked)
            )
        finally:
            if response.close:
                await response.close()

    async def _send_stream(self, stream: Stream, finite: bool, chunked: bool) -> bool:
        finished = False
        async with trio.open_nursery() as nursery:
            if not finite:
                nursery.start_soon(self._drop_when_client_leaves)
            finished = await self._run_stream(stream, chunked)
            nursery.cancel_scope.cancel()
        return finished

    async def _run_stream(self, stream: Stream, chunked: bool) -> bool:
        async def write(data: bytes) -> None:
            try:
                await self._send(data)
            except trio.BrokenResourceError:
                # A client that left is no error of the handler's: it is cancelled.
                await self._leave()
                await trio.lowlevel.checkpoint()
            self._deadline = math.inf

        async def send(data: bytes) -> None:
            if chunked and len(data) > _PIECE:  # other readers may share it, so make no copy
                for part in (b"%x\r\n" % len(data), data, b"\r\n"):
                    await write(part)
            elif data:
                await write(b"%x\r\n%b\r\n" % (len(data), data) if chunked else data)
            await trio.lowlevel.checkpoint()

        self._deadline = math.inf
        finished = False
        try:
            await stream(send)
            finished = True
        except* HTTPError as refusals:
            log.debug("a streamed answer was ended: %s", refusals.exceptions[0])
        except* Exception:
            log.exception("a streamed answer failed")
        if finished and chunked:
            await write(b"0\r\n\r\n")
        return finished

    async def _drop_when_client_leaves(self) -> None:
        with contextlib.suppress(trio.BrokenResourceError):
            while data := await self._receive():
                self._unparsed += data
                if len(self._unparsed) > MAX_HEAD_SIZE:
                    break
        await self._leave()

    async def _leave(self) -> None:
        await self._crowd.leaving.take()  # a herd may hang up all at once
        self.drop()

    async def _send(self, data: bytes) -> None:
        view = memoryview(data)
        for start in range(0, len(data), _PIECE):
            self._deadline = self._now() + SEND_TIME
            await self._stream.send_all(view[start : start + _PIECE])

    async def _close(self, *, input_left: bool) -> None:
        self.waiting_since = self._now()
        with trio.move_on_after(_LINGER):
            if input_left:
                # Closing with unread input resets the connection, and the client may then lose our answer.
                if isinstance(self._stream, trio.abc.HalfCloseableStream):
                    await self._stream.send_eof()
                while await self._receive():
                    pass
            await self._stream.aclose()


async def _no_body(max_size: int) -> bytes:
    return b""


def encode_head(response: Response, *, keep_alive: bool, chunked: bool = False) -> bytes:
    head = (
        f"{_STATUS_LINES[response.status]}Date: {_date(int(time.time()))}\r\n"
        f"Content-Type: {response.content_type}\r\n"
        "Cache-Control: no-store\r\nX-Content-Type-Options: nosniff\r\n"
    )
    if response.stream is None:
        head += f"Content-Length: {len(response.body)}\r\n"
    elif chunked:
        head += "Transfer-Encoding: chunked\r\n"
    if not keep_alive:
        head += "Connection: close\r\n"
    for name, value in response.headers:
        line = f"{name}: {value}"
        if not (line.isascii() and line.isprintable()):
            raise ValueError(f"the header {name!r} is not printable ASCII")
        head += line + "\r\n"
    return (head + "\r\n").encode()


@functools.lru_cache(maxsize=1)
def _date(second: int) -> str:
    return formatdate(second, usegmt=True)
