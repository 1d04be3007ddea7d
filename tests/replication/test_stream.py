"""The stream as a reader without our client gets it."""

import contextlib
import json
import random

import pytest
import trio
from prometheus_client import CollectorRegistry

from cachewatch import PushSource, Put, Remove
from cachewatch.cache import Query
from cachewatch.reading import _log, engine_of
from cachewatch.tasks import open_background
from tests.support.hosts import KINDS, Host, HostKind, settle, upstream
from tests.support.link import publishing


class Reader:
    """Keeps a copy by the documented rules."""

    def __init__(self, cache, **filters):
        self._cache, self._query = cache, Query("host", **filters)
        self.frames, self.copy, self.revision = [], {}, None
        self.reading = trio.Event()
        self.reading.set()

    @contextlib.asynccontextmanager
    async def connected(self):
        async with open_background() as nursery:
            nursery.start_soon(self.follow)
            await settle()
            yield self

    async def follow(self):
        publisher = self._cache.publisher
        await publisher.serve(publisher.open(self._query, since=self.revision), self._receive)

    async def _receive(self, data):
        await self.reading.wait()
        for frame in map(json.loads, data.splitlines()):
            self.frames.append(frame)
            match frame["type"]:
                case "snapshot":
                    self.copy, self.revision = {}, None
                case "added" | "updated":
                    self.copy[frame["name"]] = frame["value"]["load"]
                case "removed":
                    self.copy.pop(frame["name"], None)
                case "synced" | "commit":
                    self.revision = frame["revision"]

    def take(self):
        frames, self.frames = self.frames, []
        return [" ".join(filter(None, [frame["type"], frame.get("name"), frame.get("state")])) for frame in frames]


async def test_a_stream_gives_the_state_a_mark_then_changes_health_and_heartbeats(autojump_clock):
    source = upstream(hosts="a", restart_min=60, restart_max=60)
    source.put("host", "b", Host(role="db", config={"password": "hunter2"}))
    async with publishing(source) as cache:
        await cache.ready()
        async with Reader(cache, where="role=db").connected() as reader:
            assert reader.frames[3]["value"]["config"] == {"password": "<redacted>"}
            assert reader.take() == ["hello", "snapshot", "kind", "added b", "synced"]
            source.put("host", "a", Host(role="db"))
            source.put("host", "b", Host(role="web"))
            await settle()
            source.put("host", "b", Host(load=1))
            await trio.sleep(10.1)
            assert reader.take() == ["added a", "removed b", "commit", "heartbeat"]
            source.fail()
            await settle()
            assert reader.frames[-1]["stale"] is True
            assert reader.take() == ["feed stale", "heartbeat"]


@pytest.mark.parametrize("since", ["0123456789ab-1", "7", "nonsense", "{run}-999", "{run}-0", "{run}-٣"])
async def test_a_revision_that_cannot_be_honoured_gets_a_resync(autojump_clock, since):
    async with publishing(upstream(hosts="a")) as cache:
        await cache.ready()
        reader = Reader(cache)
        reader.revision = since.format(run=cache._engine.run_id)
        async with reader.connected():
            assert reader.take() == ["hello", "resync", "snapshot", "kind", "added a", "synced"]


async def test_a_change_is_encoded_once_for_all_readers(autojump_clock):
    encoded = []

    class Counting(HostKind):
        def to_json(self, value):
            encoded.append(value)
            return super().to_json(value)

    source = PushSource("pushed", [Counting("host", Host)])
    async with publishing(source) as cache, contextlib.AsyncExitStack() as stack:
        await source.snapshot([])
        readers = [await stack.enter_async_context(Reader(cache).connected()) for _ in range(20)]
        await source.push([Put("host", "a", Host(7))])
        await trio.sleep(0.1)
        assert ([reader.copy for reader in readers], encoded) == ([{"a": 7}] * 20, [Host(7)])


async def test_a_value_that_cannot_be_encoded_costs_itself_alone(autojump_clock):
    source = upstream(hosts="b")
    source.put("host", "a", Host(role="\ud800"))
    async with publishing(source) as cache:
        await cache.ready()
        async with Reader(cache).connected() as reader:
            assert reader.take()[3:] == ["added b", "unsendable a", "synced"]


@pytest.mark.slow
async def test_a_reader_that_stops_delays_nobody_shows_its_lag_and_is_told_to_resync(autojump_clock):
    source, registry = PushSource("pushed", KINDS), CollectorRegistry()
    async with publishing(source, registry=registry) as cache:
        await source.snapshot([])
        async with Reader(cache).connected() as stopped, Reader(cache, name="a").connected() as quick:
            stopped.reading = trio.Event()
            for start in range(0, 30_000, 1000):
                await source.push(
                    [Put("host", "a" if n % 100 == 99 else "b", Host(n)) for n in range(start, start + 1000)]
                )
                await trio.sleep(0.01)
            assert quick.copy == {"a": 29_999}
            assert registry.get_sample_value("cachewatch_stream_lag") > 28_000
            assert len(cache.publisher.log.read(cache.publisher.log.first, 10**6)) <= _log.CAPACITY * 1.25
            stopped.reading.set()
            await settle()
            assert "resync" in stopped.take()
            assert stopped.copy == {"a": 29_999, "b": 29_998}
            assert registry.get_sample_value("cachewatch_stream_resyncs_total") == 1


@pytest.mark.slow
async def test_fifty_readers_join_drop_and_resume_under_load(autojump_clock, monkeypatch):
    monkeypatch.setattr(_log, "CAPACITY", 60)
    chance, source = random.Random(1), PushSource("pushed", KINDS)

    async def come_and_go(reader):
        while trio.current_time() < 10:
            await trio.sleep(chance.random())
            with trio.move_on_after(chance.random()):
                await reader.follow()
        await reader.follow()

    async with publishing(source) as cache, open_background() as nursery:
        await source.snapshot([])
        readers = [Reader(cache) for _ in range(50)]
        for reader in readers:
            nursery.start_soon(come_and_go, reader)
        for load in range(500):
            name = chance.choice("abcdefghij")
            await source.push([Put("host", name, Host(load)) if chance.random() < 0.7 else Remove("host", name)])
            await trio.sleep(0.02)
        await trio.sleep(3)
        truth = {key.name: host.load for key, host in cache.items(Host)}
        assert [reader.copy for reader in readers] == [truth] * 50
        seen = [frame for reader in readers for frame in reader.take()]
        assert 50 < seen.count("snapshot") < seen.count("hello")


async def test_the_log_rests_while_no_one_could_resume_and_wakes_for_a_list(autojump_clock, monkeypatch):
    monkeypatch.setattr(_log, "CAPACITY", 10)
    source = PushSource("pushed", KINDS)
    async with publishing(source) as cache:
        engine, early, late = engine_of(cache), Reader(cache), Reader(cache)
        await source.snapshot([])
        await settle()
        early.revision = engine.quote_revision(cache.revision)
        for load in range(30):
            await source.push([Put("host", "a", Host(load=load))])
        await settle()
        assert not engine.state.observers
        late.revision = engine.quote_revision(cache.revision)
        await source.push([Put("host", "b", Host(load=1))])
        async with late.connected(), early.connected():
            assert (late.copy, early.copy) == ({"b": 1}, {"a": 29, "b": 1})
            assert "resync" in early.take()
            assert "resync" not in late.take()
