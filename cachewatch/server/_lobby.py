"""Where new connections wait their turn. One costs little here, so a probe gets past a thousand of them."""

import bisect
import errno
import selectors
import socket
from collections.abc import Callable, Container

import trio

from cachewatch.tasks import FailureLog

from ._connection import REQUEST_TIME

PROBES = ("/livez", "/readyz")

_PROBE_STARTS = tuple(f"{method} {path}".encode() for method in ("GET", "HEAD") for path in PROBES)
_OUT_OF_RESOURCES = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS}
#: What accept(2) passes on from a connection that has failed already.
_CLIENT_GONE = {
    *(errno.ECONNABORTED, errno.EPERM, errno.EPROTO, errno.ENOPROTOOPT, errno.EOPNOTSUPP),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH),
}
_CAPACITY = 2000
_ACCEPTS_PER_PASS = 200


def host_of(client: socket.socket) -> str:
    """Empty on a Unix socket, and if the client has left."""
    try:
        return "" if client.family == socket.AF_UNIX else str(client.getpeername()[0])
    except OSError:
        return ""


class Lobby:
    """Calls `start` with each connection that has sent something: a probe at once, and others a few in each pass of
    the event loop. `make_room` is asked to close a connection when the system has no room for another.

    Under TLS a probe looks like any client. But it is likely to come from one of `probers`, the hosts that have probed
    before, or else to be the newest, so those go first.
    """

    def __init__(
        self, start: Callable[[socket.socket], None], make_room: Callable[[], object], probers: Container[str]
    ) -> None:
        self._probers = probers
        self._start = start
        self._make_room = make_room
        self._selector = selectors.DefaultSelector()
        self._silent: dict[socket.socket, float] = {}  # with their deadlines, oldest first
        self._spoken: list[tuple[float, socket.socket]] = []  # likewise
        self._favoured: list[tuple[float, socket.socket]] = []
        self._end = -1  # the newest and the oldest, by turns
        self._failures = FailureLog("accepting a connection")

    async def run(self, listener: trio.SocketListener) -> None:
        theirs = listener.socket
        with self._selector, socket.fromfd(theirs.fileno(), theirs.family, theirs.type) as door:
            door.setblocking(False)
            self._selector.register(door, selectors.EVENT_READ, door)
            try:
                while True:
                    await self._wait()
                    for key, _ in self._selector.select(0):
                        if key.data is door:
                            await self._accept(door)
                        elif key.data in self._silent:
                            self._sort(self._silent[key.data], self._take_silent(key.data))
                    self._start_some()
            finally:
                for client in (*self._silent, *(client for _, client in self._spoken + self._favoured)):
                    client.close()

    async def _wait(self) -> None:
        while self._silent and next(iter(self._silent.values())) <= trio.current_time():
            self._close_oldest_silent()
        if self._spoken or self._favoured:
            await trio.lowlevel.checkpoint()
        else:
            with trio.move_on_at(next(iter(self._silent.values()), float("inf"))):
                await trio.lowlevel.wait_readable(self._selector.fileno())

    async def _accept(self, door: socket.socket) -> None:
        for _ in range(_ACCEPTS_PER_PASS):
            waiting = len(self._silent) + len(self._spoken) + len(self._favoured)
            if waiting >= _CAPACITY and not self._close_oldest_silent():
                return
            try:
                client, _ = door.accept()
            except BlockingIOError:
                return
            except OSError as error:
                if error.errno in _CLIENT_GONE:
                    continue
                if error.errno not in _OUT_OF_RESOURCES:
                    raise
                self._failures.record(error)
                if not self._close_oldest_silent():
                    self._make_room()
                    await trio.sleep(0.01)
                return
            client.setblocking(False)
            self._sort(trio.current_time() + REQUEST_TIME, client)

    def _sort(self, deadline: float, client: socket.socket) -> None:
        try:
            start = client.recv(16, socket.MSG_PEEK)
        except BlockingIOError:
            self._silent[client] = deadline
            self._selector.register(client, selectors.EVENT_READ, client)
            return
        except OSError:
            start = b""
        if not start:
            client.close()
        elif start.startswith(_PROBE_STARTS):
            self._start(client)
        else:
            queue = self._favoured if host_of(client) in self._probers else self._spoken
            bisect.insort(queue, (deadline, client), key=lambda each: each[0])

    def _start_some(self) -> None:
        for queue in (self._favoured, self._spoken):
            if queue:
                self._start(queue.pop(self._end)[1])
        self._end = -1 - self._end

    def _take_silent(self, client: socket.socket) -> socket.socket:
        del self._silent[client]
        self._selector.unregister(client)
        return client

    def _close_oldest_silent(self) -> bool:
        if not self._silent:
            return False
        self._take_silent(next(iter(self._silent))).close()
        return True
