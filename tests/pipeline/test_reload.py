"""Sources that are replaced while the cache runs."""

import pytest
import trio

from cachewatch import BadQuery, ConfigError, Feed, Put, Source, open_cache
from cachewatch.cache import Query
from cachewatch.reading import engine_of
from tests.support.hosts import KINDS, Host, Site, drain, names, settle, story, upstream
from tests.support.link import MemoryLink, publishing


class Resource(Feed):
    def __init__(self, kind, entities):
        self.name, self.kinds, self.kind, self.entities = kind.name, [kind.name], kind, entities

    async def watch(self, sink):
        await sink.declare(self.kind)
        await sink.snapshot(
            [Put(self.name, name, Host() if self.name == "host" else Site(name)) for name in self.entities]
        )
        with sink.resting():
            await trio.sleep_forever()


class Cluster(Source):
    """A feed per kind, which it learns from its upstream."""

    def __init__(self, selector="", **resources):
        super().__init__("cluster")
        self.selector, self.resources = selector, resources

    def identity(self):
        return repr((self.selector, sorted(self.resources)))

    def feeds(self):
        return [Resource(kind, self.resources[kind.name]) for kind in KINDS if kind.name in self.resources]


async def test_what_new_settings_leave_out_is_forgotten_and_later_deletions_are_removals(autojump_clock):
    async with open_cache(Cluster(host="abc")) as cache, cache.watch(Host) as changes:
        await drain(changes)
        await engine_of(cache).set_sources([Cluster("narrow", host="ab")])
        assert story(await drain(changes)) == ["Forgotten c"]
        await engine_of(cache).set_sources([Cluster("narrow", host="a")])
        assert story(await drain(changes)) == ["Removed b"]


@pytest.mark.parametrize("connected", [True, False])
async def test_a_kind_that_leaves_the_config_is_unknown_rather_than_empty(autojump_clock, connected):
    link = MemoryLink(classes=KINDS)
    async with (
        publishing(Cluster(host="a", site="x"), links=[link]) as origin,
        open_cache(link) as replica,
        replica.watch() as changes,
    ):
        await replica.ready()
        await drain(changes)
        if not connected:
            link.cut()
        await engine_of(origin).set_sources([Cluster(site="x")])
        await trio.sleep(1)
        assert story(await drain(changes)) == ["Forgotten a"]
        for cache in (origin, replica):
            assert names(cache, Site, fresh=True) == ["x"]
            with pytest.raises(BadQuery, match="unknown kind"):
                cache.list("host")
        await engine_of(origin).set_sources([Cluster(host="b", site="x")])
        assert story(await drain(changes)) == ["Added b"]


async def test_a_replica_that_is_narrowed_forgets_the_other_kinds(autojump_clock):
    wide, narrow = MemoryLink(classes=KINDS), MemoryLink(classes=KINDS, query=Query("site"))
    narrow.identity = lambda: "sites only"
    async with publishing(upstream(hosts="a"), links=[wide, narrow]), open_cache(wide) as replica:
        await replica.ready()
        await engine_of(replica).set_sources([narrow])
        await settle()
        with pytest.raises(BadQuery, match="unknown kind"):
            replica.list("host")


async def test_one_reload_can_put_a_source_in_the_place_of_its_replica(autojump_clock):
    link = MemoryLink(classes=KINDS)
    async with publishing(upstream(hosts="a"), links=[link]), open_cache(link) as replica:
        await replica.ready()
        with pytest.raises(ConfigError, match="link already brings one"):
            await engine_of(replica).set_sources([link, upstream(hosts="b")])
        await engine_of(replica).set_sources([upstream(hosts="b")])
        await settle()
        assert names(replica, fresh=True) == ["b"]
