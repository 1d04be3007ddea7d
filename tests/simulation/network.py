"""Daemons on a network in memory. All is real but HTTP's bytes: a client's request goes straight to the routes."""

import contextlib
from collections import Counter, defaultdict
from unittest import mock
from urllib.parse import urlencode

import trio

from cachewatch import NotReady, UpstreamSource, open_cache
from cachewatch.net import HTTPClient, NetworkError, StreamedResponse
from cachewatch.server._entity_routes import kubernetes_routes, watch_routes
from cachewatch.server._routing import Application, Guard, Parameters, Request, Served
from cachewatch.server._settings import Settings, TCPAddress
from cachewatch.tasks import open_background

from . import checks
from .system import System
from .world import OPTIONS, REPLICA_AGE


def url_of(host):
    return f"http://{host}.invalid"


class Answer(StreamedResponse):
    def __init__(self, response, channel):
        self.status, self.headers = response.status, {name.lower(): value for name, value in response.headers}
        self._channel, self._partial_line, self._has_ended = channel, bytearray(), False

    async def receive(self):
        piece = b"" if self._has_ended else await _next_from(self._channel)
        self._has_ended = not piece
        return piece

    async def read(self, max_size=None):
        body = b""
        while piece := await self.receive():
            body += piece
        return body


async def _next_from(channel):
    try:
        return await channel.receive()
    except trio.EndOfChannel:
        raise NetworkError("connection reset") from None


class Network:
    """While it is `installed`, every `HTTPClient` reaches these hosts and no others."""

    def __init__(self):
        self._hosts, self._connections = {}, defaultdict(dict)
        self._refusing, self._stalled, self._stalls_end = Counter(), Counter(), trio.lowlevel.ParkingLot()

    def installed(self):
        def stream(client, method, path, *, params=(), timeout=30, **_):
            host = client._base_url.removeprefix("http://").removesuffix(".invalid")
            return self.ask(host, path, params, timeout, client._headers["Accept"])

        return mock.patch.multiple(HTTPClient, stream=stream, _transport=None)

    @contextlib.asynccontextmanager
    async def serving(self, host, handler):
        async with open_background() as nursery:
            self._hosts[host] = handler, nursery
            try:
                yield
            finally:
                del self._hosts[host]

    def cut(self, host):
        for connection in self._connections[host]:
            connection.cancel()

    @contextlib.contextmanager
    def outage(self, host):
        self.cut(host)
        self._refusing[host] += 1
        yield
        self._refusing[host] -= 1

    @contextlib.contextmanager
    def stall(self, host):
        self._stalled[host] += 1
        yield
        self._stalled[host] -= 1
        self._stalls_end.unpark_all()

    @contextlib.asynccontextmanager
    async def ask(self, host, path, params, timeout=30, accept="*/*"):
        if self._refusing[host] or host not in self._hosts:
            raise NetworkError("connection refused")
        query = urlencode({name: value for name, value in dict(params).items() if value is not None}, doseq=True)
        request = Request("GET", path, Parameters(query), [(b"host", b"localhost"), (b"accept", accept.encode())], None)
        (handler, nursery), connection = self._hosts[host], trio.CancelScope()
        sending, receiving = trio.open_memory_channel(1)

        async def send(piece):
            while self._stalled[host]:
                await self._stalls_end.park()
            await sending.send(piece)

        async def answer():
            with sending, connection:
                await send(response := await handler(request))
                if response.stream:
                    await response.stream(send)
                elif response.body:
                    await send(response.body)
                await send(b"")

        self._connections[host][connection] = None
        nursery.start_soon(answer)
        try:
            with trio.move_on_after(timeout) as patience:
                response = await _next_from(receiving)
            if patience.cancelled_caught:
                raise NetworkError("no answer in time")
            yield Answer(response, receiving)
        finally:
            connection.cancel()
            del self._connections[host][connection]


class Daemons(System):
    """Each process serves the stream and the Kubernetes API under its own name."""

    async def set_up(self, stack):
        self.network = Network()
        stack.enter_context(self.network.installed())

    def add_daemon(self, name, make_source, max_age):
        async def main(process, options):
            async with open_cache(make_source(), **options) as cache, open_background() as nursery:
                served = Served(cache, None, Settings(), nursery)
                cache.publisher = served.publisher
                guard = Guard(TCPAddress("127.0.0.1", 1), None, None, (), allow_anonymous=False)
                routes = Application([*watch_routes(served), *kubernetes_routes(served)], guard, served.past_places)
                async with self.network.serving(name, routes):
                    await self.serve(process, cache)

        return self.add_process(name, main, max_age)

    def add_replica(self, **upstream):
        return self.add_daemon("replica", lambda: UpstreamSource(**upstream, **OPTIONS), REPLICA_AGE)

    async def serve(self, process, cache):
        await process.read(self.world, cache)

    def network_faults(self, host):
        return [
            lambda: self.network.cut(host),
            lambda: self.for_a_while(self.network.outage(host)),
            lambda: self.for_a_while(self.network.stall(host)),
        ]

    def daemon_faults(self):
        process = self.chance.choice(self.processes)
        return [*self.network_faults(process.name), *[lambda: self.crash(process)] * 2]

    def check_reads(self, process):
        with contextlib.suppress(NotReady):
            checks.check_answer(self.world, process.cache.items(self.world.kind), process.max_age)

    async def check_the_end(self):
        for process in self.processes:
            self.check_converged(process)
            checks.check_bounded(process.cache)
        for client in self.clients:
            client.check_converged()

    def check_converged(self, process):
        checks.check_converged(self.world, process.cache, process.copies)
