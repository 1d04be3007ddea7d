"""A WebSocket over TLS that hands over a message in pieces, and cuts an array of deltas as it arrives.

A controller's whole state is one message of up to a gigabyte. Taken piece by piece it is never in memory at once,
and no call holds the interpreter for long.

`websockets` does the handshake, the control frames and all sending. Its own reader would hold a frame twice in
memory before showing any of it, and Juju sends a whole snapshot as one frame, so the payload of data frames is taken
from the stream here. TLS is driven through memory, so that one system call takes in many records of a snapshot:
`net.Socket` makes two calls for each, and `trio.SSLStream` goes round the scheduler.
"""

import contextlib
import re
import ssl
from collections.abc import Callable, Mapping
from typing import Protocol, Self

import msgspec
import trio
from websockets.client import ClientProtocol
from websockets.exceptions import WebSocketException
from websockets.frames import Opcode
from websockets.protocol import State
from websockets.typing import Subprotocol
from websockets.uri import WebSocketURI

Item = msgspec.Raw | bytes

# What precedes the first delta of a `Next` reply, with or without its envelope.
REPLY_HEAD = re.compile(rb'\s*\{(?:\s*"request-id"\s*:\s*\d+\s*,)?(?:\s*"response"\s*:\s*\{)?\s*"deltas"\s*:\s*\[')
MAX_MESSAGE_SIZE = 1 << 30
PIECE_SIZE = 256 * 1024

_BOUNDARY = re.compile(rb'\]\s*,(?=\s*\[\s*")')
_PUNCTUATION = re.compile(rb'(?:[^"\[\]{},]++|"(?:[^"\\]++|\\.)*+")*+([\[\]{},])', re.DOTALL)
_LOOK_BACK = 2048
_split = msgspec.json.Decoder(list[msgspec.Raw]).decode

_TLS_RECORD_SIZE = 16 * 1024
_MAX_HANDSHAKE_SIZE = 64 * 1024
_MAX_CONTROL_SIZE = 125
_SEND_TIMEOUT = 5
_FINAL, _CONTROL, _RESERVED, _MASKED = 0x80, 0x08, 0x74, 0x80
# Everything that a broken connection can raise.
CONNECTION_ERRORS = (OSError, trio.BrokenResourceError, WebSocketException, UnicodeError)


class ArraySplitter:
    """Takes the bytes that follow an array's opening bracket.

    It guesses where the last whole item of a piece ends and lets the JSON parser check: what precedes a true boundary
    is a valid array once closed, and what precedes a false one never is. Where that fails (a false boundary, or an item
    that is malformed or nested too deeply) brackets are counted instead, so the damage stays within its item.
    """

    def __init__(self) -> None:
        self._pending = bytearray(b"[")
        self._retry_size = 0
        self.tail: bytearray | None = None
        """What follows the closing bracket, once that has been seen."""

    def feed(self, data: bytes | bytearray | memoryview, *, last: bool = False) -> list[Item]:
        """Return the items that `data` completes. If `tail` is still None after the last call, the array was cut."""
        if self.tail is not None:
            self.tail += data
            return []
        self._pending += data
        if not last and len(self._pending) < self._retry_size:
            return []
        try:
            items = self._take_all() if last else self._take_up_to_boundary()
        except (msgspec.DecodeError, RecursionError):
            items = self._take_by_counting()
        # One huge item must not be scanned again for every piece of it.
        self._retry_size = 0 if items else 2 * len(self._pending)
        return items

    def _take_all(self) -> list[Item]:
        end = self._pending.rfind(b"]") + 1
        items: list[Item] = [*_split(self._pending[:end])]
        self.tail = self._pending[end:]
        return items

    def _take_up_to_boundary(self) -> list[Item]:
        pending = self._pending
        boundaries = [*_BOUNDARY.finditer(pending, max(0, len(pending) - _LOOK_BACK))] or [*_BOUNDARY.finditer(pending)]
        if not boundaries:
            return self._take_by_counting()  # the array may have ended, or its items may not be deltas
        end = boundaries[-1].end()
        piece = pending[:end]
        piece[-1:] = b"]"
        items: list[Item] = [*_split(piece)]
        del pending[1:end]
        return items

    def _take_by_counting(self) -> list[Item]:
        pending = self._pending
        items: list[Item] = []
        depth, start, position = 0, 1, 1
        while found := _PUNCTUATION.match(pending, position):
            position, mark = found.end(), found[1]
            if mark in b"[{":
                depth += 1
            elif depth:
                depth -= mark != b","
            elif mark != b"}":
                if item := bytes(pending[start : position - 1]).strip():
                    items.append(item)
                start = position
                if mark == b"]":
                    self.tail = pending[position:]
                    break
        del pending[1:start]
        return items


class MessageTooBigError(Exception):
    pass


class Carrier(Protocol):
    """What a WebSocket's TLS records travel over."""

    async def send_all(self, data: bytes) -> None: ...
    async def receive_some(self) -> bytes: ...
    def close(self) -> None: ...


class TcpCarrier:
    def __init__(self, stream: trio.SocketStream) -> None:
        self._stream = stream

    async def send_all(self, data: bytes) -> None:
        await self._stream.send_all(data)

    async def receive_some(self) -> bytes:
        return await self._stream.receive_some(PIECE_SIZE)

    def close(self) -> None:
        self._stream.socket.close()


class WebSocket:
    """For one task at a time. Cancelling a call loses nothing."""

    def __init__(self, carrier: Carrier, context: ssl.SSLContext, server_name: str) -> None:
        self._carrier = carrier
        self._context, self._server_name = context, server_name
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._buffer = b""
        self._position = 0
        self._frame_left: int | None = None
        self._frame_is_final = False
        self._message_size = 0
        self._on_pong: Callable[[], None] = lambda: None

    async def open(
        self, host: str, port: int, path: str, headers: Mapping[str, str] | None = None, subprotocol: str = ""
    ) -> Self:
        """Shake hands, or close the carrier."""
        offered = [Subprotocol(subprotocol)] if subprotocol else None
        try:
            self._tls = self._context.wrap_bio(self._incoming, self._outgoing, server_hostname=self._server_name)
            self._protocol = ClientProtocol(WebSocketURI(True, host, port, path, ""), subprotocols=offered)
            # Its debug log would show each frame sent, and the login holds the password.
            self._protocol.debug = False
            await self._handshake(headers or {})
        except BaseException:
            self.close()
            raise
        return self

    async def _handshake(self, headers: Mapping[str, str]) -> None:
        while True:
            try:
                self._tls.do_handshake()
                break
            except ssl.SSLWantReadError:
                pass
            await self._flush()
            await self._receive_records()
        request = self._protocol.connect()
        request.headers.update(headers)
        self._protocol.send_request(request)
        await self._flush()
        while (end := self._buffer.find(b"\r\n\r\n")) < 0:
            if len(self._buffer) > _MAX_HANDSHAKE_SIZE:
                raise ConnectionError("the server does not speak HTTP")
            await self._fill()
        head = self._take(end + 4)
        self._protocol.receive_data(head)
        if self._protocol.state is not State.OPEN:
            status = head.partition(b"\r\n")[0][:100].decode("ascii", "replace")
            raise ConnectionError(f"the server answered {status!r} instead of opening a WebSocket")

    async def send(self, message: bytes, *, binary: bool = False) -> None:
        (self._protocol.send_binary if binary else self._protocol.send_text)(message)
        await self._flush()

    async def ping(self, on_pong: Callable[[], None]) -> None:
        """Send a ping frame. A later `receive` notices the answer."""
        self._on_pong = on_pong
        self._protocol.send_ping(b"")
        await self._flush()

    async def receive(self, max_message_size: int) -> tuple[bytes, bool]:
        """Return the next piece of a message, and whether it is the last."""
        while self._frame_left is None:
            if not self._read_header(max_message_size):
                await self._fill()
        if self._frame_left and self._position == len(self._buffer):
            await self._fill()
        piece = self._take(self._frame_left)
        self._frame_left = self._frame_left - len(piece) or None
        last = self._frame_is_final and self._frame_left is None
        if last:
            self._message_size = 0
        return piece, last

    async def _flush(self) -> None:
        for data in self._protocol.data_to_send():
            self._tls.write(data)
        if not self._outgoing.pending:
            return None
        # A timer of the caller's must not leave half a record on the wire. We send too little to fill a buffer.
        with trio.move_on_after(_SEND_TIMEOUT, shield=True):
            return await self._carrier.send_all(self._outgoing.read())
        raise ConnectionError("the controller has stopped reading")

    def close(self) -> None:
        """Close at once. Juju stops a connection's watchers by itself."""
        self._carrier.close()

    def _read_header(self, max_message_size: int) -> bool:
        """Start a data frame or handle a control frame; False if too little has arrived."""
        head = self._buffer[self._position : self._position + 10]
        if len(head) < 2:
            return False
        head_size = {126: 4, 127: 10}.get(head[1], 2)
        if len(head) < head_size:
            return False
        size = int.from_bytes(head[2:head_size]) if head_size > 2 else head[1]
        if head[0] & _RESERVED or head[1] & _MASKED or (head[0] & _CONTROL and size > _MAX_CONTROL_SIZE):
            raise ConnectionError("the server sent a malformed WebSocket frame")
        if head[0] & _CONTROL:
            if len(self._buffer) - self._position < head_size + size:
                return False
            self._protocol.receive_data(self._take(head_size + size))
            self._protocol.events_received()
            if self._protocol.state is not State.OPEN:
                raise ConnectionError("the controller closed the connection")
            if head[0] == _FINAL | Opcode.PONG:
                self._on_pong()
            return True
        self._message_size += size
        if self._message_size > max_message_size:
            raise MessageTooBigError
        self._position += head_size
        self._frame_left, self._frame_is_final = size, bool(head[0] & _FINAL)
        return True

    def _take(self, size: int) -> bytes:
        data = self._buffer[self._position : self._position + size]
        self._position += len(data)
        if self._position == len(self._buffer):
            self._buffer, self._position = b"", 0
        return data

    async def _fill(self) -> None:
        """Add at least one byte to the buffer."""
        records: list[bytes] = []
        while True:
            with contextlib.suppress(ssl.SSLWantReadError):
                while record := self._tls.read(_TLS_RECORD_SIZE):
                    records.append(record)
                self._incoming.write_eof()
            if records:
                break
            await self._flush()  # a pong may be waiting
            await self._receive_records()
        self._buffer, self._position = b"".join((self._buffer[self._position :], *records)), 0

    async def _receive_records(self) -> None:
        if self._incoming.eof or not (data := await self._carrier.receive_some()):
            raise ConnectionError("the controller closed the connection")
        self._incoming.write(data)
