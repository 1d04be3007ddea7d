import gc
import logging
import weakref
from itertools import pairwise

import pytest
import trio

from cachewatch import FeedError, NeedsAttention, Put, Source, SourceStopped, open_cache
from tests.support.hosts import KINDS, Host, feed_of, names, settle, upstream


def gaps(times):
    return [later - earlier for earlier, later in pairwise(times)]


def assert_jittered(delays, nominal):
    assert len(delays) == len(nominal)
    for delay, top in zip(delays, nominal, strict=True):
        assert top * 0.8 - 1e-9 <= delay <= top + 1e-9


async def test_delays_double_to_the_cap_with_jitter_while_other_sources_flow(autojump_clock):
    broken, sound = upstream("broken", ["a"]), upstream("sound")
    for _ in range(50):
        broken.fail()
    async with open_cache(broken, sound) as cache:
        await trio.sleep(10)
        sound.put("host", "b", Host())
        await settle()
        assert names(cache, source="sound") == ["b"]
        await cache.ready()
        assert names(cache) == ["a", "b"]
    delays = gaps(broken.attempts)
    assert_jittered(delays, [min(0.01 * 2**n, 1) for n in range(50)])
    assert len({round(delay, 6) for delay in delays[10:]}) > 30


async def test_an_applied_batch_resets_the_delay(autojump_clock):
    source = upstream(restart_min=2, restart_max=60)
    for _ in range(7):
        source.fail()
    async with open_cache(source) as cache:
        await cache.ready()
        source.fail()
        await trio.sleep(100)
    assert_jittered(gaps(source.attempts), [2, 4, 8, 16, 32, 60, 60, 2])


async def test_half_a_snapshot_does_not_reset_the_delay(autojump_clock):
    source = upstream(hosts="abc", page_size=1, restart_min=1, restart_max=60)
    for _ in range(4):
        source.cut_next_snapshot(after=2)
    async with open_cache(source) as cache:
        await cache.ready()
    assert_jittered(gaps(source.attempts), [1, 2, 4, 8])


async def test_it_never_gives_up_and_recovers_within_one_capped_delay(autojump_clock):
    source = upstream(hosts="a")
    async with open_cache(source) as cache:
        await cache.ready()
        with source.outage():
            source.put("host", "b", Host())
            await trio.sleep(20)
            assert len(source.attempts) > 20
        await trio.sleep(1.001)
        assert names(cache, fresh=True) == ["a", "b"]


@pytest.mark.parametrize(
    ("error", "delay"), [(NeedsAttention("wrong password"), 30), (FeedError("busy", retry_after=7), 7)]
)
async def test_an_error_can_ask_for_a_longer_wait(autojump_clock, error, delay):
    source = upstream()
    source.fail(error)
    async with open_cache(source) as cache:
        await settle()
        assert str(error) in cache.readiness().lines[0]
        await cache.ready()
    assert gaps(source.attempts) == [delay]


async def test_silence_is_found_by_the_deadline_but_a_quiet_upstream_is_left_alone(autojump_clock):
    source = upstream(hosts="a", idle_timeout=30)
    async with open_cache(source) as cache:
        await trio.sleep(1000.5)
        assert len(source.attempts) == 1
        with source.stall():
            source.remove("host", "a")
            await trio.sleep(30)
            assert feed_of(cache).state == "stale"
            assert "30s (idle_timeout)" in feed_of(cache).error
            assert names(cache) == ["a"]
        await trio.sleep(1)
        assert names(cache, fresh=True) == []


@pytest.mark.parametrize("complete", [True, False])
async def test_a_snapshot_waits_as_long_as_the_last_one_took(autojump_clock, complete):
    asked = []

    class Slow(Source):
        kinds = KINDS

        async def watch(self, sink):
            await sink.begin_snapshot()
            asked.append(trio.current_time())
            await trio.sleep(20)
            await sink.send([])
            if complete:
                await sink.end_snapshot()

    async with open_cache(Slow("slow")):
        await trio.sleep(100)
    assert gaps(asked) == pytest.approx([40, 40])


async def test_a_batch_that_cannot_be_read_whole_sweeps_nothing(autojump_clock):
    def cut_batch():
        yield from (Put("host", f"n{n}", Host()) for n in range(2500))
        raise FeedError("truncated message")

    class Truncating(Source):
        kinds = KINDS

        async def watch(self, sink):
            await sink.snapshot([Put("host", "old", Host())])
            await sink.snapshot(cut_batch())
            await trio.sleep_forever()

    async with open_cache(Truncating("cut", restart_min=10, restart_max=10)) as cache:
        await trio.sleep(1)
        assert cache.get(Host, "old") == Host()
        assert (feed_of(cache).state, feed_of(cache).error) == ("stale", "truncated message")


async def test_a_feed_resumes_from_its_last_version_without_a_sweep(autojump_clock):
    versions = []

    class Resuming(Source):
        kinds = KINDS

        async def watch(self, sink):
            versions.append(sink.version)
            if sink.version is None:
                await sink.snapshot([Put("host", "a", Host())], version="1")
                await sink.send([Put("host", "b", Host())], version="2")
                raise FeedError("reset")
            await sink.resume()
            await trio.sleep_forever()

    async with open_cache(Resuming("log")) as cache:
        await trio.sleep(1)
        assert versions == [None, "2"]
        assert names(cache, fresh=True) == ["a", "b"]


async def test_changes_without_a_snapshot_are_refused_by_name(autojump_clock):
    class Forgetful(Source):
        async def watch(self, sink):
            await sink.send([])

    async with open_cache(Forgetful("forgetful")) as cache:
        await settle()
        assert "send() before a snapshot" in feed_of(cache).error


async def test_a_source_that_stops_on_purpose_ends_the_cache_with_that_error(autojump_clock):
    source, exits = upstream(), []
    error = SourceStopped("told to")
    with pytest.raises(SourceStopped) as raised:
        async with open_cache(source, on_exit=exits.append) as cache:
            await cache.ready()
            source.fail(error)
            await trio.sleep_forever()
    assert raised.value is error
    assert exits == [error]


async def test_an_outage_does_not_flood_the_log(autojump_clock, caplog):
    source = upstream()
    with caplog.at_level(logging.INFO, "cachewatch"), source.outage():
        async with open_cache(source):
            await trio.sleep(290)
    assert len(source.attempts) > 290
    assert len(caplog.records) == 5
    assert "more failures" in caplog.records[-1].message


@pytest.mark.parametrize("grouped", [False, True])
async def test_a_failed_attempt_is_freed_without_the_collector(autojump_clock, grouped):
    class Connection:
        pass

    class Flaky(Source):
        kinds = KINDS

        async def connect(self):
            connection = Connection()
            connections.add(connection)
            await trio.sleep(1)
            raise FeedError("connection lost")

        async def watch(self, sink):
            if not grouped:
                await self.connect()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.connect)

    connections = weakref.WeakSet()
    gc.disable()
    try:
        async with open_cache(Flaky("lab")) as cache:
            await trio.sleep(30)
            assert feed_of(cache).restarts > 10
            assert len(connections) <= 1
    finally:
        gc.enable()


async def test_a_feed_that_fails_just_as_it_is_stopped_raises_nothing(autojump_clock):
    class Nested(Source):
        kinds = KINDS

        async def watch(self, sink):
            await sink.snapshot([])
            async with trio.open_nursery() as nursery:
                nursery.start_soon(trio.sleep_forever)
                with trio.CancelScope(shield=True):
                    await trio.sleep(1)
                raise FeedError("connection reset")

    async with open_cache(Nested("lab")) as cache:
        await cache.ready()
        await trio.sleep(0.5)
