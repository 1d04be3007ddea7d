"""The fake controller's certificates and sockets, which faults can cut or silence."""

import contextlib
import socket
import ssl
import struct
from pathlib import Path
from typing import TYPE_CHECKING, Any

import trio
import trustme
from websockets.trio.server import ServerConnection

if TYPE_CHECKING:
    from ._controller import FakeJuju

_SLICE = 256 * 1024


def load_authority(state_dir: Path | None) -> trustme.CA:
    """A new CA, or the one that an earlier run left in `state_dir`."""
    if state_dir is None:
        return trustme.CA()
    certificate, key = state_dir / "ca.pem", state_dir / "ca.key"
    if certificate.exists() and key.exists():
        return trustme.CA.from_pem(certificate.read_bytes(), key.read_bytes())
    authority = trustme.CA()
    state_dir.mkdir(parents=True, exist_ok=True)
    key.touch(0o600)
    key.write_bytes(authority.private_key_pem.bytes())
    certificate.write_bytes(authority.cert_pem.bytes())
    return authority


def server_context(authority: trustme.CA) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # No address among the names, so a client that verifies the address fails as it would against Juju.
    authority.issue_cert("juju-apiserver", "juju-mongodb", "anything").configure_cert(context)
    return context


class Link(trio.abc.Stream):
    """One TCP connection, below TLS."""

    def __init__(self, juju: "FakeJuju", stream: trio.SocketStream, endpoint: str) -> None:
        self.endpoint = endpoint
        self.model: str | None = None
        self.silent = False
        self._juju = juju
        self._stream = stream
        self._greeted = False
        self._closed = trio.Event()
        juju._links.add(self)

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
            await self._juju.faults._pass("connect", None)
        data = await self._stream.receive_some(max_bytes)
        await self._hang_if_silent()
        return data

    async def aclose(self) -> None:
        self._close()
        await trio.lowlevel.checkpoint()

    def _close(self) -> None:
        self._stream.socket.close()
        self._juju._links.discard(self)
        self._closed.set()

    async def _hang_if_silent(self) -> None:
        if self.silent:
            await self._closed.wait()
            raise trio.BrokenResourceError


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


class Connection(ServerConnection):
    def __init__(self, nursery: trio.Nursery, stream: "trio.SSLStream[Link]", *args: Any, **options: Any) -> None:
        super().__init__(nursery, _Sliced(stream), *args, **options)
        self.link = stream.transport_stream


class Listener(trio.abc.Listener[Link]):
    def __init__(self, juju: "FakeJuju", inner: trio.SocketListener) -> None:
        self.socket = inner.socket
        self.endpoint = "{}:{}".format(*inner.socket.getsockname())
        self._juju = juju
        self._inner = inner

    async def accept(self) -> Link:
        while True:
            link = Link(self._juju, await self._inner.accept(), self.endpoint)
            self._juju._count("connect")
            # The port stays bound during an outage, so that nothing else can take it.
            if not self._juju.faults._strike("outage", "connect", self.endpoint):
                return link
            link.reset()

    async def aclose(self) -> None:
        await self._inner.aclose()
