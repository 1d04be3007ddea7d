"""Sources that are replaced while the cache runs."""

import trio

from cachewatch import Feed, Put, Source, open_cache
from cachewatch.pipeline import engine_of
from tests.support.hosts import KINDS, Host, Site, drain, story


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
