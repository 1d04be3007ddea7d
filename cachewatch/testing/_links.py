"""The ways into the fake controller, on which its faults act."""

import contextlib
import math
import socket
import struct
from typing import Any

import trio
from websockets.exceptions import ConnectionClosed
from websockets.trio.server import ServerConnection

from ._state import State

_SLICE = 256 * 1024


class Link(trio.abc.Stream):
    """One TCP connection, below TLS."""

    def __init__(self, state: State, links: set["Link | Pipe"], stream: trio.SocketStream, endpoint: str) -> None:
        self.endpoint = endpoint
        self.model: str | None = None
        self.silent = False
        self._state, self._links = state, links
        self._stream = stream
        self._greeted = False
        self._closed = trio.Event()
        links.add(self)

    def reset(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._close()

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await self._hang_if_silent()
        await self._stream.send_all(data)

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if not self._greeted:
            self._greeted = True
            await self._state.wait_out_stalls("connect", None)
        data = await self._stream.receive_some(max_bytes)
        await self._hang_if_silent()
        return data

    async def aclose(self) -> None:
        self._close()
        await trio.lowlevel.checkpoint()

    def _close(self) -> None:
        self._stream.socket.close()
        self._links.discard(self)
        self._closed.set()

    async def _hang_if_silent(self) -> None:
        if self.silent:
            await self._closed.wait()
            raise trio.BrokenResourceError


class Pipe:
    """One connection in memory, which carries whole messages."""

    def __init__(self, links: set["Link | Pipe"], endpoint: str, model: str | None) -> None:
        self.endpoint, self.model = endpoint, model
        self.silent = False
        requests, self._requests = trio.open_memory_channel[bytes](math.inf)
        self._replies, replies = trio.open_memory_channel[bytes](math.inf)
        self.client_ends = requests, replies
        self._links = links
        links.add(self)

    def reset(self) -> None:
        self._requests.close()
        self._replies.close()
        self._links.discard(self)

    async def recv(self) -> str:
        with contextlib.suppress(trio.ClosedResourceError):
            async for message in self._requests:
                if not self.silent:
                    return message.decode()
        raise ConnectionClosed(None, None)

    async def send(self, message: bytes, /, *, text: bool) -> None:
        if not self.silent:
            with contextlib.suppress(trio.ClosedResourceError, trio.BrokenResourceError):
                self._replies.send_nowait(message)


class _Sliced(trio.abc.Stream):
    """Encrypts a large message a slice at a time, so that it starts to flow at once and is not copied whole."""

    def __init__(self, inner: trio.abc.Stream) -> None:
        self._inner = inner

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _SLICE):
            await self._inner.send_all(view[start : start + _SLICE])

    async def wait_send_all_might_not_block(self) -> None:
        await self._inner.wait_send_all_might_not_block()

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        return await self._inner.receive_some(max_bytes)

    async def aclose(self) -> None:
        await self._inner.aclose()


class WebSocket(ServerConnection):
    def __init__(self, nursery: trio.Nursery, stream: "trio.SSLStream[Link]", *args: Any, **options: Any) -> None:
        super().__init__(nursery, _Sliced(stream), *args, **options)
        self.link = stream.transport_stream


class Listener(trio.abc.Listener[Link]):
    def __init__(self, state: State, links: set[Link | Pipe], inner: trio.SocketListener) -> None:
        self.socket = inner.socket
        self.endpoint = "{}:{}".format(*inner.socket.getsockname())
        self._state, self._links = state, links
        self._inner = inner

    async def accept(self) -> Link:
        while True:
            link = Link(self._state, self._links, await self._inner.accept(), self.endpoint)
            self._state.count("connect")
            # The port stays bound during an outage, so that nothing else can take it.
            if not self._state.strike("outage", "connect", self.endpoint):
                return link
            link.reset()

    async def aclose(self) -> None:
        await self._inner.aclose()
