import pytest
import trio

from cachewatch import (
    Bad,
    BadQuery,
    Feed,
    PushSource,
    Put,
    Remove,
    Source,
    WaitFailed,
    WaitTimeout,
    all_of,
    any_of,
    at_least,
    gone,
    open_cache,
)
from tests.support.hosts import KINDS, Host, settle, upstream


async def blockers(cache, condition, **options):
    with pytest.raises(WaitTimeout) as raised:
        await cache.wait_for(condition, timeout=10, **options)
    return raised.value.blockers


async def test_a_wait_returns_what_its_condition_gives(nursery):
    source = upstream()

    async def later():
        await settle()
        source.put("host", "a", Host(load=3))

    nursery.start_soon(later)
    async with open_cache(source) as cache:
        assert await cache.wait_for(lambda reader: reader.get(Host, "a")) == Host(load=3)
        assert await cache.wait_for(lambda reader: reader.get(Host, "a"), timeout=0) == Host(load=3)


async def test_no_wait_ends_on_stale_data(autojump_clock):
    def give_up(reader):
        reader.list(Host)
        raise WaitFailed("hopeless")

    source = upstream(hosts="a")
    async with open_cache(source) as cache:
        await cache.ready()
        with source.outage():
            await settle()
            for condition in (lambda reader: reader.get(Host, "a", scope=""), all_of(Host), give_up):
                assert await blockers(cache, condition) == ("lab/main is stale (connection refused)",)
            assert "lab/main is stale (connection refused)" in await blockers(cache, any_of(Host))
        with pytest.raises(WaitFailed):
            await cache.wait_for(give_up)


async def test_a_wait_never_sees_half_a_batch(autojump_clock, nursery):
    source = PushSource("pushed", KINDS)
    async with open_cache(source, noisy := upstream("noisy")) as cache:
        await source.snapshot([Put("host", "a", Host())])

        async def push():
            filler = [Put("host", f"n{n}", Host()) for n in range(5000)]
            await source.push([Put("host", "a", Host(load=1)), *filler, Put("host", "a", Host(load=2))])

        async def chatter():
            for n in range(100):
                noisy.put("host", "noise", Host(load=n + 5))
                await trio.lowlevel.checkpoint()

        nursery.start_soon(push)
        nursery.start_soon(chatter)
        assert await blockers(cache, lambda reader: reader.get(Host, "a").load == 1)
        assert cache.get(Host, "a").load == 2


async def test_all_any_at_least_and_gone_name_what_blocks_them(autojump_clock):
    source = upstream()
    source.put("host", "a", Host(load=1))
    source.put("host", "b", Host(load=0))
    source.put("host", "c", Host(load=1, role="db"))
    async with open_cache(source) as cache:
        web = {"where": "role=web"}
        assert await cache.wait_for(any_of(Host, "load=1", **web)) == [Host(load=1)]
        assert await blockers(cache, all_of(Host, "load=1", **web)) == ("host b: load is 0",)
        assert await blockers(cache, at_least(2, Host, "load=1", **web)) == ("1 of 2 wanted: Host", "host b: load is 0")
        assert await blockers(cache, all_of(Host, where="role=mail")) == ("there is no Host",)
        assert await blockers(cache, gone(Host, name="c")) == ("host c still exists",)
        source.remove("host", "b")
        assert await cache.wait_for(all_of(Host, lambda host: host.load == 1)) == cache.list(Host)
        assert await cache.wait_for(gone(Host, name="b")) is True


async def test_a_missing_feed_holds_all_and_gone_but_not_any(autojump_clock):
    extra = upstream("extra", required=False)
    with extra.outage():
        async with open_cache(upstream(hosts="a"), extra) as cache:
            assert await cache.wait_for(any_of(Host)) == [Host()]
            for condition in (all_of(Host), gone(Host, name="z")):
                assert await blockers(cache, condition) == ("extra/main is starting (connection refused)",)
            assert await cache.wait_for(all_of(Host, source="lab")) == [Host()]


@pytest.mark.parametrize("upset", ["flap", "disconnect"])
async def test_an_upset_restarts_the_quiet_period(autojump_clock, nursery, upset):
    source = upstream(hosts="a")

    async def disturb():
        await trio.sleep(8)
        if upset == "flap":
            source.put("host", "a", Host(load=1))
            await settle()
            source.put("host", "a", Host())
        else:
            source.fail()

    nursery.start_soon(disturb)
    async with open_cache(source) as cache:
        await cache.wait_for(all_of(Host, "load=0"), quiet_for=10)
        assert trio.current_time() == pytest.approx(18, abs=0.02)


async def test_only_polls_begun_after_the_wait_count(autojump_clock):
    class Poll(Feed):
        polled = True

        async def watch(self, sink):
            while True:
                await sink.begin_snapshot()
                await trio.sleep(2)
                await sink.send([Put("host", "a", Host())])
                await sink.end_snapshot()
                await trio.sleep(3)

    class Polled(Source):
        kinds = KINDS

        def feeds(self):
            return [Poll()]

    async with open_cache(Polled("polled")) as cache:
        await trio.sleep(6)
        assert not cache.list(Host).stale  # a routine poll is under way
        progress = []
        await cache.wait_for(all_of(Host), on_progress=progress.append)
        assert trio.current_time() == 12
        assert progress == [("polled/main has not been polled since the wait began",)]
        await cache.wait_for(any_of(Host), quiet_for=4)
        assert trio.current_time() == 27


async def test_staleness_restarts_the_quiet_period_while_another_feed_is_in_a_batch(autojump_clock, nursery):
    class Poll(Feed):
        polled = True

        async def watch(self, sink):
            while True:
                await sink.begin_snapshot()
                await sink.send([Put("host", "b", Host())])
                await trio.sleep(3)
                await sink.end_snapshot()

    class Polled(Source):
        kinds = KINDS

        def feeds(self):
            return [Poll()]

    async def blip():
        await trio.sleep(20)
        source.fail()

    async with open_cache(source := upstream(hosts="a"), Polled("polled")) as cache:
        nursery.start_soon(blip)
        await cache.wait_for(all_of(Host), quiet_for=30)
        assert trio.current_time() >= 50


@pytest.mark.parametrize(
    ("bad", "blocker"),
    [
        (Bad("x", "host", "a", ""), "host a could not be decoded"),
        (Bad("x", "host", "a"), "host a could not be decoded"),
        (Bad("x", "host"), "host could not be decoded"),
        (Bad("x"), "an item could not be decoded"),
    ],
)
async def test_what_could_not_be_decoded_blocks_all_and_gone(autojump_clock, bad, blocker):
    source = PushSource("pushed", KINDS)
    async with open_cache(source) as cache:
        await source.snapshot([Put("host", "b", Host(load=1)), bad])
        for condition in (all_of(Host, "load=1"), gone(Host, name="a"), gone(Host, name="a", scope="")):
            assert await blockers(cache, condition) == (blocker,)
        assert await cache.wait_for(any_of(Host, "load=1"), timeout=0) == [Host(load=1)]
        await source.push([Remove("host", "a")])
        assert await cache.wait_for(gone(Host, name="a", scope=""), timeout=0)


async def test_a_value_that_is_only_the_last_readable_one_passes_no_test(autojump_clock):
    source = PushSource("pushed", KINDS)
    async with open_cache(source) as cache:
        await source.snapshot([Put("host", "a", Host(load=1)), Bad("x", "site", "elsewhere")])
        assert await cache.wait_for(all_of(Host, "load=1"), timeout=0)
        await source.push([Bad("x", "host", "a")])
        assert "host a could not be decoded" in await blockers(cache, any_of(Host, "load=1"))
        await source.snapshot([Bad("x", "host")])
        assert "host could not be decoded" in await blockers(cache, any_of(Host, "load=1"))


async def test_an_object_that_is_called_asynchronously_is_no_condition():
    class Never:
        async def __call__(self, reader):
            return False

    async with open_cache(upstream()) as cache:
        with pytest.raises(BadQuery, match="plain function"):
            await cache.wait_for(Never())


async def test_a_wait_that_begins_within_a_batch_takes_no_verdict_from_it():
    source, seen = PushSource("pushed", KINDS), []

    def load(reader):
        seen.append(reader.get(Host, "a").load)
        return seen[-1]

    async with open_cache(source) as cache, trio.open_nursery() as nursery:
        await source.snapshot([Put("host", "a", Host(load=0))])
        filler = [Put("host", f"n{n}", Host()) for n in range(20_000)]
        nursery.start_soon(source.push, [Put("host", "a", Host(load=1)), *filler, Put("host", "a", Host(load=2))])
        while not cache.get(Host, "a").load:
            await trio.lowlevel.checkpoint()
        assert await cache.wait_for(load) == 2
        assert seen == [1, 2]
