"""A WebSocket over TLS that hands over a message in pieces, as it arrives.

`websockets` does the handshake, the control frames and all sending. Its own reader would hold a frame twice in
memory before showing any of it, and Juju sends a whole snapshot as one frame, so the payload of data frames is taken
from the stream here. TLS is driven through memory, so that one system call takes in many records of a snapshot:
`net.Socket` makes two calls for each, and `trio.SSLStream` goes round the scheduler.
"""

import contextlib
import ssl

import trio
from websockets.client import ClientProtocol
from websockets.exceptions import WebSocketException
from websockets.protocol import State
from websockets.uri import WebSocketURI

from ._splitter import PIECE_SIZE

_TLS_RECORD_SIZE = 16 * 1024
_MAX_HANDSHAKE_SIZE = 64 * 1024
_MAX_CONTROL_SIZE = 125
_SEND_TIMEOUT = 5
_FINAL, _CONTROL, _RESERVED, _MASKED = 0x80, 0x08, 0x74, 0x80

# Everything that a broken connection can raise.
CONNECTION_ERRORS = (OSError, trio.BrokenResourceError, WebSocketException, UnicodeError)


class MessageTooBigError(Exception):
    pass


class WebSocket:
    """For one task at a time. Cancelling a call loses nothing."""

    def __init__(self, stream: trio.SocketStream, context: ssl.SSLContext, uri: WebSocketURI, name: str) -> None:
        self._stream = stream
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=name)
        self._protocol = ClientProtocol(uri)
        # Its debug log would show each frame sent, and the login holds the password.
        self._protocol.debug = False
        self._buffer = b""
        self._position = 0
        self._frame_left: int | None = None
        self._frame_is_final = False
        self._message_size = 0

    async def handshake(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
                break
            except ssl.SSLWantReadError:
                pass
            await self._flush()
            await self._receive_records()
        self._protocol.send_request(self._protocol.connect())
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

    async def send(self, message: bytes) -> None:
        self._protocol.send_text(message)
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
            return await self._stream.send_all(self._outgoing.read())
        raise ConnectionError("the controller has stopped reading")

    def close(self) -> None:
        """Close at once. Juju stops a connection's watchers by itself."""
        self._stream.socket.close()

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
        if self._incoming.eof or not (data := await self._stream.receive_some(PIECE_SIZE)):
            raise ConnectionError("the controller closed the connection")
        self._incoming.write(data)


async def open_websocket(host: str, port: int, path: str, context: ssl.SSLContext, server_name: str) -> WebSocket:
    stream = await trio.open_tcp_stream(host, port)
    try:
        socket = WebSocket(stream, context, WebSocketURI(True, host, port, path, ""), server_name)
        await socket.handshake()
    except BaseException:
        await trio.aclose_forcefully(stream)
        raise
    return socket
