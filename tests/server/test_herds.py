"""Many clients at once, and slow ones. Order and bytes are counted; nothing is timed."""

import contextlib
import json
import socket

import pytest
import trio
import trio.testing

from cachewatch.cache import Query
from cachewatch.reading import engine_of
from cachewatch.replication import Publisher, _sharing
from cachewatch.server import _connection, _lobby
from cachewatch.server._entity_routes import entity_routes
from cachewatch.server._routing import HTTPError, Parameters, Request, Response, Router, Served
from cachewatch.server._settings import Settings
from cachewatch.tasks import Turns, open_background
from tests.support.hosts import settle
from tests.support.served import put, served


def large(colour, count=40):
    return [put(f"item-{number}", colour * 200_000) for number in range(count)]


async def open_list(server, nursery, **settings):
    """The stream that answers a request for all items."""
    router = Router(entity_routes(Served(server.cache, None, Settings(**settings), nursery)))
    request = Request("GET", "/v1/entities/item", Parameters(""), [], None)
    return (await router.find(request).handler(request)).stream


async def test_a_list_of_large_entities_is_sent_in_small_pieces():
    pieces = []

    async def send(data):
        pieces.append(data)

    async with served(large("a")) as server, open_background() as nursery:
        await (await open_list(server, nursery))(send)
    assert len(json.loads(b"".join(pieces))["items"]) == 40
    assert max(map(len, pieces)) < 2**19


@pytest.mark.parametrize(("replaced", "is_cut"), [(1, False), (40, True)])
async def test_a_stalled_list_is_cut_only_if_it_alone_keeps_much_alive(replaced, is_cut):
    cut = trio.Event()

    async def stall(stream):
        with contextlib.suppress(HTTPError):
            await stream(lambda data: trio.sleep_forever())
        cut.set()

    async with served(large("a")) as server, open_background() as nursery:
        nursery.start_soon(stall, await open_list(server, nursery, change_log_size="1MiB"))
        await settle()
        for colour in "bcdefghijklm":
            await server.source.push(large(colour, replaced))
        await settle()
        assert cut.is_set() == is_cut


async def test_a_pass_of_the_loop_is_short_however_many_tasks_work_and_all_get_on(mock_clock):
    turns, done, passes = Turns(0.002), [], []

    async def work(name):
        for _ in range(3):
            await turns.take()
            mock_clock.jump(0.001)
            done.append(name)
            await trio.lowlevel.checkpoint()

    async with trio.open_nursery() as nursery:
        for name in range(300):
            nursery.start_soon(work, name)
        while len(done) < 900:
            before = len(done)
            await trio.lowlevel.checkpoint()
            passes.append(len(done) - before)
    assert max(passes) <= 8
    assert len(set(done[:600])) > 250


async def test_a_cancelled_task_does_not_take_the_turn_with_it(mock_clock):
    turns = Turns()

    async def take():
        await turns.take()
        mock_clock.jump(1)

    async with trio.open_nursery() as nursery:
        for _ in range(5):
            nursery.start_soon(take)
        nursery.cancel_scope.cancel()
    await turns.take()
    assert trio.current_time() >= 1


class Herd:
    """Watchers whose every write takes 2 ms."""

    def __init__(self, server, nursery, clock):
        self.publisher, self.nursery, self.clock = Publisher(engine_of(server.cache)), nursery, clock
        self.writes = []
        nursery.start_soon(self.publisher.run)

    async def join(self, who, *, stalls=False, heartbeat=300, **filters):
        async def send(data):
            self.clock.jump(0.002)
            self.writes.append((who, json.loads(data.splitlines()[-1])["type"]))
            await (trio.sleep_forever() if stalls else trio.lowlevel.checkpoint())

        stream = self.publisher.open(Query("item", **filters), heartbeat=heartbeat)
        self.nursery.start_soon(self.publisher.serve, stream, send)
        for _ in range(3):
            await trio.lowlevel.checkpoint()

    async def until(self, name, frame):
        for _ in range(10_000):
            if (name, frame) in self.writes:
                return self.writes[: self.writes.index((name, frame))]
            self.clock.jump(0.001)
            await trio.lowlevel.checkpoint()
        raise AssertionError(f"{name} got no {frame}")


async def test_snapshots_go_to_the_oldest_first_but_not_to_the_stalled(monkeypatch, mock_clock):
    monkeypatch.setattr(_sharing, "_CONVOY", 4)
    items = [put(str(number), "a" * 300) for number in range(5000)]
    async with served(items) as server, open_background() as nursery:
        herd = Herd(server, nursery, mock_clock)
        for name in range(16):
            await herd.join(name, stalls=name < 3, heartbeat=0.05 if name == 15 else 300)
        await herd.join("small", name="7")
        before = await herd.until(7, "synced")
        assert ("small", "synced") in before
        assert (15, "heartbeat") in before
        assert before.count((14, "added")) <= 3
        await herd.until(14, "synced")


async def test_readers_that_keep_moving_keep_their_places(monkeypatch, autojump_clock):
    monkeypatch.setattr(_sharing, "_CONVOY", 2)
    line, pieces = _sharing.Line(), []

    async def read(name):
        with line.join(1000) as ticket:
            for _ in range(10):
                await line.wait(ticket)
                pieces.append(name)
                await trio.sleep(0.1)

    async with trio.open_nursery() as nursery:
        for name in range(4):
            nursery.start_soon(read, name)
            await trio.sleep(0.001)
    assert sorted(pieces[:20]) == [0] * 10 + [1] * 10


async def test_the_notes_of_timed_filters_are_limited_and_given_back(monkeypatch, mock_clock):
    monkeypatch.setattr(_sharing, "_NOTES", 1000)
    timed = {"expr": ["now > timestamp('2000-01-01T00:00:00Z')"]}
    async with served([put(str(number)) for number in range(2000)]) as server, open_background() as nursery:
        herd = Herd(server, nursery, mock_clock)
        async with open_background() as herd.nursery:
            await herd.join("first", **timed)
            await herd.until("first", "synced")
            await herd.join("second", **timed)
            await herd.until("second", "error")
        herd.nursery = nursery
        await herd.join("third", **timed)
        await herd.until("third", "synced")


async def test_the_oldest_stalled_large_answer_is_cut_to_make_room(monkeypatch):
    monkeypatch.setattr(_connection, "_LARGE_BODIES", 5 * 2**20)
    crowd, cut = _connection.Crowd(), []

    async def answer(request):
        return Response(bytes(2 * 2**20))

    async def serve(name, stream):
        await _connection.Connection(stream, answer, crowd).serve()
        cut.append(name)

    async with open_background() as nursery:
        for name in range(4):
            client, stream = trio.testing.lockstep_stream_pair()
            nursery.start_soon(serve, name, stream)
            await client.send_all(b"GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n")
            await settle()
        assert cut == [0, 1]


async def test_few_scans_run_at_once_and_a_short_read_passes_them():
    progress, under_way = {}, []

    def scan(name):
        def predicate(item):
            progress[name] = progress.get(name, 0) + 1
            return True

        return engine.page(Query("item", predicate=predicate), limit=1)

    async with served([put(str(number)) for number in range(4000)]) as server, trio.open_nursery() as nursery:
        engine = engine_of(server.cache)
        for name in range(20):
            nursery.start_soon(scan, name)
        while len(progress) < 20:
            await trio.lowlevel.checkpoint()
        assert (await engine.page(Query("item"), limit=1)).total == 4000
        assert max(progress.values()) < 4000
        while max(progress.values()) < 4000:
            under_way.append(sum(count > 1000 for count in progress.values()))
            await trio.lowlevel.checkpoint()
    assert max(under_way) <= 8


@pytest.mark.parametrize(
    ("first_bytes", "host", "arrives", "starts"),
    [(b"GET /livez", "127.0.0.1", 50, 0), (b"hello", "127.0.0.1", 100, 0), (b"hello", "127.0.0.2", 50, 0)],
    ids=["a probe", "the newest", "from a host that probes"],
)
async def test_what_may_be_a_probe_goes_ahead_of_a_herd(first_bytes, host, arrives, starts):
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    started, all_started = [], trio.Event()

    def start(client):
        with client:
            started.append(client.recv(100))
        if len(started) == 101:
            all_started.set()

    with listener.socket, contextlib.ExitStack() as stack:
        for number in range(101):
            data, origin = (first_bytes, host) if number == arrives else (b"GET /v1/watch", "127.0.0.1")
            client = socket.create_connection(listener.socket.getsockname(), source_address=(origin, 0))
            stack.enter_context(client).sendall(data)
        async with open_background() as nursery:
            nursery.start_soon(_lobby.Lobby(start, lambda: None, ["127.0.0.2"]).run, listener)
            await all_started.wait()
    assert started.index(first_bytes) == starts


async def test_silent_connections_make_room_and_time_out(monkeypatch, mock_clock):
    monkeypatch.setattr(_lobby, "_CAPACITY", 2)
    async with served([]) as server, contextlib.AsyncExitStack() as stack:
        port = int(server.url.rpartition(":")[2])
        silent = [await stack.enter_async_context(await trio.open_tcp_stream("127.0.0.1", port)) for _ in range(3)]
        assert await silent[0].receive_some() == b""
        assert (await server.get("/livez")).status == 200
        mock_clock.jump(11)
        assert await silent[2].receive_some() == b""
