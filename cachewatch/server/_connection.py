"""One HTTP/1.1 connection: keep-alive, deadlines, size limits and streamed answers.

h11 parses every request. Answers are framed here, because h11 would check our own fixed headers again
on each one, which costs as much as the parsing. So each request gets a parser of its own.
"""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Awaitable, Callable
from email.utils import formatdate
from http import HTTPStatus

import attrs
import h11
import trio

from ._messages import HTTPError, Parameters, Request, Response, Send

log = logging.getLogger("cachewatch.server")

Handler = Callable[[Request], Awaitable[Response]]

_PIECE = 64 * 1024
_LINGER = 1.0
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n" for status in HTTPStatus}


@attrs.frozen
class Limits:
    head_size: int = 32 * 1024
    body_size: int = 1024 * 1024
    request_time: float = 10
    """For the TLS handshake and first byte, for the rest of a head, and for a body."""
    idle_time: float = 120
    """Between requests. Longer than the usual scrape intervals, so that Prometheus keeps its connection."""
    send_time: float = 30
    """For the client to take each 64 KiB of an answer."""


class Connection:
    def __init__(self, stream: trio.abc.Stream, handler: Handler, limits: Limits) -> None:
        self._stream = stream
        self._handler = handler
        self._limits = limits
        # One scope with a moving deadline is much cheaper than a scope per read and write.
        self._scope = trio.CancelScope()
        self._parser = h11.Connection(h11.SERVER)
        self._unparsed = b""
        self.waiting_since: float | None = trio.current_time()
        """When it began to wait for a request; None while it answers one."""

    def drop(self) -> None:
        self._scope.cancel()

    async def serve(self) -> None:
        """Answer requests until either side is done. Leaves closing the stream to the caller."""
        with self._scope, contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            patience = self._limits.request_time
            while await self._exchange(patience):
                patience = self._limits.idle_time

    async def _exchange(self, patience: float) -> bool:
        self.waiting_since = trio.current_time()
        self._scope.deadline = self.waiting_since + patience
        data = self._unparsed or await self._stream.receive_some(_PIECE)
        if not data:
            return False
        try:
            head = await self._read_head(bytes(data))
            request = self._request(head)
        except HTTPError as error:
            await self._answer(error.response(), keep_alive=False)
            await self._close_gently()
            return False

        self.waiting_since = None
        self._scope.deadline = math.inf
        response = await self._handler(request)

        modern = head.http_version == b"1.1"
        keep_alive = self._request_ended() and modern and self._parser.their_state is h11.DONE
        self._unparsed = self._parser.trailing_data[0]
        if not await self._answer(response, keep_alive, chunked=modern, head_only=request.method == "HEAD"):
            return False
        if not keep_alive:
            await self._close_gently()
        return keep_alive

    async def _read_head(self, data: bytes) -> h11.Request:
        self._parser = h11.Connection(h11.SERVER, self._limits.head_size)
        self._parser.receive_data(data)
        received = len(data)
        deadline = trio.current_time() + self._limits.request_time
        while (event := self._next_event()) is h11.NEED_DATA:
            self._scope.deadline = deadline
            received += await self._receive()
        # h11 applies the limit only to a head that is still incomplete.
        if received > self._limits.head_size and received - len(self._parser.trailing_data[0]) > self._limits.head_size:
            raise self._head_too_large()
        assert isinstance(event, h11.Request)
        return event

    def _request(self, head: h11.Request) -> Request:
        path, _, query = head.target.decode().partition("?")
        return Request(head.method.decode(), path, Parameters(query), list(head.headers), self._read_body)

    def _next_event(self) -> object:
        try:
            return self._parser.next_event()
        except h11.RemoteProtocolError as error:
            if error.error_status_hint == 431:
                raise self._head_too_large() from error
            # h11 quotes the offending line after a colon, and that line may hold a token.
            problem = str(error).partition(":")[0]
            raise HTTPError(error.error_status_hint, "bad_request", f"not valid HTTP/1.1: {problem}") from error

    def _head_too_large(self) -> HTTPError:
        return HTTPError(431, "too_large", f"the request line and headers exceed {self._limits.head_size} bytes")

    async def _receive(self) -> int:
        data = await self._stream.receive_some(_PIECE)
        self._parser.receive_data(bytes(data))
        return len(data)

    async def _read_body(self) -> bytes:
        self._scope.deadline = trio.current_time() + self._limits.request_time
        if self._parser.they_are_waiting_for_100_continue:
            await self._stream.send_all(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = bytearray()
        while self._parser.their_state is h11.SEND_BODY:
            event = self._next_event()
            if event is h11.NEED_DATA:
                await self._receive()
            elif isinstance(event, h11.Data):
                body += event.data
                if len(body) > self._limits.body_size:
                    raise HTTPError(413, "too_large", f"the body exceeds {self._limits.body_size} bytes")
        self._scope.deadline = math.inf
        return bytes(body)

    def _request_ended(self) -> bool:
        """Skip what has arrived of a body that nobody read. If more is due, the connection cannot be reused."""
        try:
            while self._parser.their_state is h11.SEND_BODY:
                if self._parser.next_event() is h11.NEED_DATA:
                    return False
        except h11.RemoteProtocolError:
            return False
        return True

    async def _answer(
        self, response: Response, keep_alive: bool, *, chunked: bool = False, head_only: bool = False
    ) -> bool:
        """Send the response, and say whether it went out whole."""
        head = encode_head(response, keep_alive=keep_alive, chunked=chunked)
        await self._send(head if head_only else head + response.body)
        if response.stream is None or head_only:
            return True
        finished = False
        async with trio.open_nursery() as nursery:
            if not response.finite:
                nursery.start_soon(self._drop_when_client_leaves)
            finished = await self._run_stream(response.stream, chunked)
            nursery.cancel_scope.cancel()
        return finished

    async def _run_stream(self, stream: Callable[[Send], Awaitable[None]], chunked: bool) -> bool:
        async def write(data: bytes) -> None:
            try:
                await self._send(data)
            except trio.BrokenResourceError:
                # A client that left is no error of the handler's: it is cancelled.
                self.drop()
                await trio.lowlevel.checkpoint()
            self._scope.deadline = math.inf

        async def send(data: bytes) -> None:
            if data:
                await write(b"%x\r\n%b\r\n" % (len(data), data) if chunked else data)
            else:
                await trio.lowlevel.checkpoint()

        self._scope.deadline = math.inf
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
            while data := await self._stream.receive_some(_PIECE):
                self._unparsed += data
                if len(self._unparsed) > self._limits.head_size:
                    break
        self.drop()

    async def _send(self, data: bytes) -> None:
        view = memoryview(data)
        for start in range(0, len(data), _PIECE):
            self._scope.deadline = trio.current_time() + self._limits.send_time
            await self._stream.send_all(view[start : start + _PIECE])

    async def _close_gently(self) -> None:
        # Closing with unread input resets the connection, and the client may then lose our answer.
        self.waiting_since = trio.current_time()
        self._scope.deadline = self.waiting_since + _LINGER
        if isinstance(self._stream, trio.abc.HalfCloseableStream):
            await self._stream.send_eof()
        elif self._parser.their_state in (h11.DONE, h11.MUST_CLOSE):
            await self._stream.aclose()  # TLS has no half-close, but here no input is left.
            return
        while await self._stream.receive_some(_PIECE):
            pass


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
