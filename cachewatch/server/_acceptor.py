"""Accepting connections, up to a limit."""

import contextlib
import errno
import logging
import ssl
from collections.abc import Callable

import trio

from ._connection import Connection, Handler, encode_head
from ._messages import HTTPError
from ._stream import ClientStream

log = logging.getLogger("cachewatch.server")

_OUT_OF_RESOURCES = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS}


class Acceptor:
    """Serves the connections of one address.

    At the limit, a newcomer takes the place of the connection that has waited longest for a request,
    so idle and dawdling clients cannot lock a probe out. It is turned away only if all are being answered.
    """

    def __init__(self, handler: Handler, max_connections: int, tls: Callable[[], ssl.SSLContext] | None) -> None:
        self._handler = handler
        self._max_connections = max_connections
        self._tls = tls
        self._connections: set[Connection] = set()

    async def run(self, listener: trio.SocketListener) -> None:
        async with trio.open_nursery() as nursery:
            while True:
                try:
                    nursery.start_soon(self._serve, await listener.accept())
                except OSError as error:
                    if error.errno not in _OUT_OF_RESOURCES:
                        raise
                    log.error("cannot accept a connection: %s", error.strerror)
                    self._drop_longest_waiting()
                    await trio.sleep(0.1)

    async def _serve(self, accepted: trio.SocketStream) -> None:
        try:
            stream = ClientStream(accepted, self._tls() if self._tls else None)
        except OSError:
            return
        connection = Connection(stream, self._handler)
        try:
            if len(self._connections) < self._max_connections or self._drop_longest_waiting():
                self._connections.add(connection)
                await connection.serve()
            else:
                await self._turn_away(stream)
        except Exception:
            log.exception("a connection failed")
        finally:
            self._connections.discard(connection)
            stream.abort()

    def _drop_longest_waiting(self) -> bool:
        waiting = {each: each.waiting_since for each in self._connections if each.waiting_since is not None}
        if not waiting:
            return False
        longest = min(waiting, key=waiting.__getitem__)
        self._connections.remove(longest)
        longest.drop()
        return True

    async def _turn_away(self, stream: ClientStream) -> None:
        message = f"all {self._max_connections} connections are in use (max_connections)"
        log.warning("turned a client away: %s", message)
        response = HTTPError(503, "busy", message, [("Retry-After", "1")]).response()
        with trio.move_on_after(1), contextlib.suppress(trio.BrokenResourceError):
            await stream.receive_some()
            await stream.send_all(encode_head(response, keep_alive=False) + response.body)
