"""Random faults, hand-overs, reloads and restarts along a chain of three caches, against a plain dict."""

import contextlib
import itertools
import random

import pytest
import trio

from cachewatch import BadQuery, Feed, FeedError, NotReady, Put, Remove, Removed, Source, open_cache
from cachewatch.reading import engine_of
from cachewatch.tasks import open_background
from tests.support.hosts import KINDS, Host, Site, drain, follow, settle
from tests.support.link import MemoryLink, publishing


class World:
    """Names are never used twice, so a removal is false exactly if the entity is still here."""

    def __init__(self, rng):
        self.rng, self.numbers = rng, itertools.count()
        self.entities = {}  # by kind, name and scope
        self.down = set()  # feeds, by name
        self.one_feed = True
        self.changed = trio.lowlevel.ParkingLot()
        self.add_site()

    def scopes(self):
        return sorted({scope for _, _, scope in self.entities})

    def add_site(self):
        scope = f"s{next(self.numbers)}"
        self.entities["site", scope, scope] = Site(f"ops/{scope}-site")

    def remove_site(self):
        if len(scopes := self.scopes()) > 1:
            gone = self.rng.choice(scopes)
            self.entities = {key: value for key, value in self.entities.items() if key[2] != gone}

    def add_host(self):
        self.entities["host", f"h{next(self.numbers)}", self.rng.choice(self.scopes())] = Host()

    def change_host(self):
        if hosts := [key for key in self.entities if key[0] == "host"]:
            if self.rng.random() < 0.5:
                del self.entities[self.rng.choice(hosts)]
            else:
                self.entities[self.rng.choice(hosts)] = Host(next(self.numbers))

    def switch_feeds(self):
        self.one_feed = not self.one_feed

    def break_feed(self):
        self.down.add(self.rng.choice(["finder", "all", *self.scopes()]))

    def mend_feeds(self):
        self.down.clear()


class Follow(Feed):
    def __init__(self, world, scope):
        self.world, self.name, self.scope = world, scope or "all", scope

    async def watch(self, sink):
        sent = None
        while self.name not in self.world.down:
            now = {key: value for key, value in self.world.entities.items() if self.scope in (None, key[2])}
            puts = [Put(kind, name, value, scope) for (kind, name, scope), value in now.items()]
            if sent is None:
                sent = now
                await sink.snapshot(puts)
            elif sent != now:
                sent, gone = now, sent.keys() - now.keys()
                await sink.send([*puts, *(Remove(*key) for key in sorted(gone))])
            else:
                with sink.resting():
                    await self.world.changed.park()
        raise FeedError("down")


class Find(Feed):
    name, discovers, kinds = "finder", True, ()

    def __init__(self, world):
        self.world = world

    async def watch(self, sink):
        found = None
        while self.name not in self.world.down:
            if (scopes := [None] if self.world.one_feed else self.world.scopes()) == found:
                with sink.resting():
                    await self.world.changed.park()
                continue
            first, found = found is None, scopes
            await sink.discovered([Follow(self.world, scope) for scope in scopes])
            if first:
                await sink.snapshot([])
        raise FeedError("down")


class Sites(Source):
    kinds = KINDS

    def __init__(self, world):
        super().__init__("world")
        self.feeds = lambda: [Find(world)]


class Node:
    """A cache that can be reloaded and restarted."""

    def __init__(self, nursery, make_source, directory, rng):
        self.nursery, self.make_source, self.directory, self.rng = nursery, make_source, directory, rng
        self.cache = self.stop = self.stopped = None
        self.links = []

    async def restart(self):
        if self.cache is not None:
            self.stop.set()
            await self.stopped.wait()
        self.stop, self.stopped = trio.Event(), trio.Event()
        await self.nursery.start(self.run, self.rng.choice([None, self.directory]))

    async def run(self, state_dir, task_status):
        async with publishing(self.make_source(), links=self.links, state_dir=state_dir) as self.cache:
            task_status.started()
            await self.stop.wait()
        self.stopped.set()

    async def reload(self):
        await engine_of(self.cache).set_sources([self.make_source()])

    def link(self, **options):
        link = MemoryLink(classes=KINDS, **options)
        link.publisher = self.cache.publisher
        self.links.append(link)
        return link

    def cut_links(self):
        for link in self.links:
            link.cut()


def held(cache):
    """What the cache holds, if it claims that to be all and fresh."""
    with contextlib.suppress(NotReady, BadQuery):
        listings = [cache.items(kind.name) for kind in KINDS]
        if not any(listing.stale or listing.incomplete for listing in listings):
            return {(key.kind, key.name, key.scope): value for listing in listings for key, value in listing}
    return None


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
async def test_a_chain_converges_and_never_passes_off_old_data_or_a_false_removal(autojump_clock, tmp_path, seed):
    rng = random.Random(seed)
    world, copy = World(rng), {}
    async with open_background() as nursery:
        origin = Node(nursery, lambda: Sites(world), tmp_path / "origin", rng)
        await origin.restart()
        middle = Node(nursery, lambda: origin.link(required=bool(seed % 2)), tmp_path / "middle", rng)
        await middle.restart()
        steps = [world.add_site, world.remove_site, world.switch_feeds, world.break_feed, world.mend_feeds]
        steps += 3 * [world.add_host, world.change_host]
        steps += [step for node in (origin, middle) for step in (node.restart, node.reload, node.cut_links)]
        async with open_cache(middle.link()) as end, end.watch() as changes:

            async def check():
                await settle()
                for change in await drain(changes):
                    follow(copy, change)
                    key = (change.key.kind, change.key.name, change.key.scope)
                    assert not (isinstance(change, Removed) and key in world.entities), change
                for cache in (origin.cache, middle.cache, end):
                    assert held(cache) in (None, world.entities)

            for _ in range(40):
                for step in rng.choices(steps, k=rng.randint(1, 3)):
                    if (awaitable := step()) is not None:
                        await awaitable
                    world.changed.unpark_all()
                await trio.sleep(rng.choice([0, 0.02, 2]))
                await check()
            world.mend_feeds()
            await trio.sleep(10)
            await check()
            assert held(end) == world.entities == {(key.kind, key.name, key.scope): v for key, v in copy.items()}
