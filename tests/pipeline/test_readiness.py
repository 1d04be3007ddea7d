import pytest
import trio

from cachewatch import NotReady, Stale, WaitTimeout, open_cache
from tests.support.hosts import Host, drain, feed_of, names, settle, story, upstream


async def test_half_a_first_snapshot_is_not_ready_rather_than_absent(autojump_clock):
    source = upstream(hosts="abc", page_size=1, restart_min=10, restart_max=10)
    source.cut_next_snapshot(after=2)
    async with open_cache(source) as cache:
        await settle()
        for read in (lambda: cache.get(Host, "a"), lambda: cache.get(Host, "c", scope=""), lambda: cache.list(Host)):
            with pytest.raises(NotReady, match=r"lab/main is starting \(connection lost during the snapshot\)"):
                read()
        assert not cache.readiness()
        with pytest.raises(WaitTimeout, match="lab/main is starting"):
            await cache.ready(timeout=1)
        await cache.ready()
        assert names(cache) == ["a", "b", "c"]


async def test_an_empty_snapshot_is_complete():
    async with open_cache(upstream()) as cache:
        await cache.ready()
        assert cache.list(Host) == []
        assert cache.get(Host, "a") is None
        assert cache.readiness()


async def test_an_optional_source_fails_alone(autojump_clock):
    extra = upstream("extra", "xy", required=False, page_size=1, restart_min=10, restart_max=10)
    extra.cut_next_snapshot(after=1)
    async with open_cache(upstream(hosts="a"), extra) as cache:
        await cache.ready()
        await settle()
        assert cache.readiness()
        assert names(cache) == ["a"]
        assert cache.count(Host, by="role") == {"web": 1}
        assert cache.list(Host).incomplete == ("extra/main",)
        with pytest.raises(NotReady):
            cache.list(Host, source="extra")
        with pytest.raises(NotReady):
            cache.get(Host, "y")
        with pytest.raises(Stale):
            cache.list(Host, fresh=True)
        assert cache.get(Host, "y", source="lab") is None
        await trio.sleep(10)
        assert (names(cache), cache.list(Host).incomplete) == (["x", "y", "a"], ())


async def test_stale_data_stays_readable_says_so_and_fails_readiness_past_the_limit(autojump_clock):
    source = upstream(hosts="ab")
    async with open_cache(source, max_staleness="1m") as cache:
        await cache.ready()
        with source.outage():
            await settle()
            contact = feed_of(cache).last_contact
            await trio.sleep(59)
            assert cache.list(Host).stale
            assert cache.get(Host, "a") == Host()
            with pytest.raises(Stale, match="connection refused"):
                cache.get(Host, "a", scope="", fresh=True)
            assert cache.readiness()
            await trio.sleep(2)
            assert not cache.readiness()
            assert cache.readiness().lines == ("[-]lab/main stale for 1m1s: connection refused",)
            assert feed_of(cache).last_contact == contact
        await trio.sleep(2)
        assert cache.readiness().lines == ("[+]lab/main live",)
        assert not cache.list(Host).stale


async def test_what_went_during_an_outage_is_swept_once_and_only_by_a_whole_snapshot(autojump_clock):
    source, other = upstream(hosts="abc", page_size=1, restart_min=5, restart_max=5), upstream("other", "a")
    async with open_cache(source, other) as cache, cache.watch(Host) as changes:
        await cache.ready()
        await drain(changes)
        with source.outage():
            await settle()
            source.remove("host", "a")
            source.put("host", "b", Host(uid=2))
            source.cut_next_snapshot(after=0)
        await trio.sleep(6)
        assert await drain(changes) == []
        assert changes.stale
        await trio.sleep(6)
        assert story(await drain(changes)) == ["Removed b", "Added b", "Removed a"]
        assert names(cache, index={"role": "web"}) == ["b", "c", "a"]
        assert not changes.stale


async def test_a_resync_is_flagged_until_it_is_complete(autojump_clock):
    source = upstream(hosts="abcdefghijklmnopqrstuvwxyz", page_size=1)
    async with open_cache(source) as cache:
        await cache.ready()
        source.fail()
        await trio.sleep(0.001)
        while feed_of(cache).state != "syncing":
            autojump_clock.jump(0.001)
            await trio.lowlevel.checkpoint()
        assert cache.list(Host).stale
        assert len(cache.list(Host)) == 26
