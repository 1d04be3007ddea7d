import gc
import weakref

import attrs
import pytest

import cachewatch
from cachewatch.daemon._memory import TICKS_PER_REVIEW, MemoryKeeper, collect_everything, manual_collection
from cachewatch.reading import engine_of
from cachewatch.testing import ScriptedSource


class Cycle:
    def __init__(self):
        self.itself = self


class Process:
    """Stands in for the cache's state too, as one table that holds no rows."""

    entities = revision = 0
    memory = 100 * 2**20

    def __init__(self):
        self.keeper = MemoryKeeper(self, lambda: self.memory)
        self.partitions = {}

    def __len__(self):
        return self.entities

    def tables(self, kind, source):
        return [self]

    async def change(self, count):
        self.revision += count
        await self.keeper.tick()

    async def sync(self, entities):
        self.entities += entities
        await self.change(entities)

    async def pass_reviews(self, count):
        for _ in range(count * TICKS_PER_REVIEW):
            await self.keeper.tick()


@pytest.fixture
def process():
    with manual_collection():
        yield Process()
    gc.unfreeze()


async def frozen_garbage(process):
    cycle = Cycle()
    await process.sync(100_000)
    await process.pass_reviews(1)
    return weakref.ref(cycle)


async def test_new_garbage_goes_at_the_next_tick(process):
    garbage = weakref.ref(Cycle())
    assert garbage() is not None
    await process.keeper.tick()
    assert garbage() is None


async def test_older_garbage_goes_at_the_next_review(process):
    cycle = Cycle()
    garbage = weakref.ref(cycle)
    await process.keeper.tick()
    del cycle
    await process.pass_reviews(1)
    assert garbage() is None


async def test_the_entities_are_not_walked_while_memory_follows_their_number(process):
    garbage = await frozen_garbage(process)
    process.memory *= 10
    await process.sync(900_000)
    await process.pass_reviews(10)
    assert garbage() is not None


async def test_a_passing_peak_causes_no_full_collection(process):
    garbage = await frozen_garbage(process)
    for _ in range(5):
        process.memory *= 2
        await process.pass_reviews(2)
        process.memory //= 2
        await process.pass_reviews(1)
    assert garbage() is not None


async def test_frozen_garbage_cannot_pile_up_for_ever(process):
    garbage = await frozen_garbage(process)
    process.memory *= 2
    await process.pass_reviews(4)
    assert garbage() is None


async def test_only_a_first_round_of_updates_is_taken_on_trust(process):
    await process.sync(100_000)
    garbage = weakref.ref(Cycle())
    await process.change(70_000)
    await process.pass_reviews(1)
    assert garbage() is not None
    garbage = weakref.ref(Cycle())
    await process.change(70_000)
    assert garbage() is None


@attrs.frozen
class Node:
    children: tuple = ()


async def test_a_full_collection_passes_over_entities_and_they_are_still_freed(process):
    source = ScriptedSource("test", [cachewatch.Kind("node", Node)])
    source.put("node", "root", Node((Node(),)))
    async with cachewatch.open_cache(source) as cache:
        await cache.ready()
        await collect_everything(engine_of(cache).state)
        leaf = weakref.ref(cache.get(Node, "root").children[0])
        assert not gc.is_tracked(leaf())
        source.remove("node", "root")
        await cache.wait_for(lambda reader: not reader.list(Node))
        assert leaf() is None
