"""Sources with several feeds, which come, go and replace one another."""

import pytest
import trio

from cachewatch import Bad, ConfigError, Feed, FeedError, NotReady, Put, Source, open_cache
from cachewatch.reading import engine_of
from tests.support.hosts import KINDS, Host, Site, drain, feed_of, names, settle, story, upstream


class Part(Feed):
    def __init__(self, name, ops, scope=None, kinds=None, hold=False):
        self.name, self.ops, self.scope, self.kinds = name, ops, scope, kinds
        self.go = trio.Event()
        if not hold:
            self.go.set()

    async def watch(self, sink):
        with sink.resting():
            await self.go.wait()
            await sink.snapshot(self.ops)
            await trio.sleep_forever()


class Finder(Feed):
    name, discovers, kinds = "finder", True, ()

    def __init__(self):
        self.tell, self._told = trio.open_memory_channel(10)

    async def watch(self, sink):
        with sink.resting():
            async for found in self._told:
                if isinstance(found, Exception):
                    raise found
                await sink.discovered(found)
                await sink.snapshot([])


class Fleet(Source):
    kinds = KINDS

    def __init__(self, *first):
        super().__init__("fleet")
        self.finder = Finder()
        self.finder.tell.send_nowait(first)

    def feeds(self):
        return [self.finder]

    async def find(self, found):
        self.finder.tell.send_nowait(found)
        await settle()


def site(scope, *hosts, **options):
    ops = [Put("site", scope, Site(f"ops/{scope}-site"), scope), *(Put("host", host, Host(), scope) for host in hosts)]
    return Part(scope, ops, scope, **options)


async def test_the_gate_waits_for_discovered_feeds_that_answer():
    async with open_cache(Fleet(site("x", "a"), site("y", "b"))) as cache:
        await cache.ready()
        assert names(cache, fresh=True) == ["a", "b"]


async def test_a_discovered_feed_that_hangs_fails_alone(autojump_clock):
    async with open_cache(Fleet(site("x", "a"), site("y", "b", hold=True))) as cache:
        await cache.ready(timeout=5)
        assert cache.readiness()
        assert cache.list(Host).incomplete == ("fleet/y",)
        assert names(cache, scope="x", fresh=True) == ["a"]
        with pytest.raises(NotReady):
            cache.list(Host, scope="y")


async def test_a_feed_goes_with_a_complete_discovery_and_never_with_an_error(autojump_clock):
    fleet = Fleet(site("x", "a"), site("y", "b"))
    async with open_cache(fleet) as cache, cache.watch() as changes:
        await drain(changes)
        await fleet.find(FeedError("listing failed"))
        await trio.sleep(5)
        assert cache.list(Host).stale  # there may be sites that we don't know of
        assert names(cache, scope="y", fresh=True) == ["b"]
        await fleet.find([site("x", "never started")])
        assert story(await drain(changes)) == ["Removed b", "Removed y"]
        assert names(cache, fresh=True) == ["a"]
        assert [feed.name for feed in cache.health()[0].feeds] == ["finder", "x"]


async def test_a_replacement_takes_over_without_a_gap_or_a_false_deletion(autojump_clock):
    fleet = Fleet(Part("all", [*site("x", "a", "b").ops, *site("y", "c").ops, *site("z", "d").ops]))
    async with open_cache(fleet) as cache, cache.watch() as changes:
        await drain(changes)
        x = Part("x", [Put("host", "a", Host(), "x")], "x", kinds=["host"], hold=True)
        y = site("y", "c", hold=True)
        await fleet.find([x, y])
        assert story(await drain(changes)) == ["Forgotten x", "Removed d", "Removed z"]
        assert (names(cache), cache.list(Host).stale) == (["a", "b", "c"], True)
        x.go.set()
        assert story(await drain(changes)) == ["Removed b"]
        assert names(cache, scope="x", fresh=True) == ["a"]
        assert cache.list(Host, scope="y").stale
        y.go.set()
        assert await drain(changes) == []
        assert engine_of(cache).state.sources["fleet"].retired == []


async def test_one_feed_never_sweeps_anothers_entities():
    class Two(Source):
        kinds = KINDS

        def feeds(self):
            return [Part("one", [Put("host", "a", Host())]), Part("two", [Put("host", "b", Host())])]

    async with open_cache(Two("two")) as cache:
        await cache.ready()
        assert names(cache) == ["a", "b"]


async def test_new_sources_leave_unchanged_ones_alone(autojump_clock):
    kept, changed = upstream("kept", "a"), upstream("changed", "bc")
    async with open_cache(kept, changed, upstream("dropped", "d")) as cache, cache.watch(Host) as changes:
        await drain(changes)
        with pytest.raises(ConfigError, match='two sources are named "kept"'):
            await engine_of(cache).set_sources([kept, upstream("kept")])
        successor = upstream("changed", "b")
        with successor.outage():
            await engine_of(cache).set_sources([kept, successor, upstream("new", "e")])
            assert story(await drain(changes)) == ["Forgotten d", "Added e"]
            assert (names(cache, source="changed"), feed_of(cache, "changed").state) == (["b", "c"], "stale")
        await trio.sleep(1)
        assert story(await drain(changes)) == ["Removed c"]
        assert len(kept.attempts) == 1


async def test_an_entity_that_the_replacement_cannot_decode_keeps_its_value(autojump_clock):
    fleet = Fleet(Part("all", [Put("host", "a", Host(), "x"), Put("host", "b", Host(), "x")]))
    async with open_cache(fleet) as cache:
        await cache.ready()
        await fleet.find([Part("x", [Bad("garbled", "host", "a", "x")], "x")])
        assert names(cache, fresh=True) == ["a"]
