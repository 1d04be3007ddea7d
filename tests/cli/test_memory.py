import gc
import weakref

import pytest

from cachewatch.cli._memory import TICKS_PER_REVIEW, MemoryKeeper, manual_collection


class Cycle:
    def __init__(self):
        self.itself = self


class Process:
    entities = 0
    memory = 100 * 2**20

    def __init__(self):
        self.keeper = MemoryKeeper(lambda: self.entities, lambda: self.memory)

    def sync(self, entities):
        self.entities += entities
        self.keeper.tick()

    def pass_reviews(self, count):
        for _ in range(count * TICKS_PER_REVIEW):
            self.keeper.tick()


@pytest.fixture
def process():
    with manual_collection():
        yield Process()
    gc.unfreeze()


def frozen_garbage(process):
    cycle = Cycle()
    process.sync(100_000)
    process.pass_reviews(1)
    return weakref.ref(cycle)


def test_new_garbage_goes_at_the_next_tick(process):
    garbage = weakref.ref(Cycle())
    assert garbage() is not None
    process.keeper.tick()
    assert garbage() is None


def test_older_garbage_goes_at_the_next_review(process):
    cycle = Cycle()
    garbage = weakref.ref(cycle)
    process.keeper.tick()
    del cycle
    process.pass_reviews(1)
    assert garbage() is None


def test_the_entities_are_not_walked_while_memory_follows_their_number(process):
    garbage = frozen_garbage(process)
    process.memory *= 10
    process.sync(900_000)
    process.pass_reviews(10)
    assert garbage() is not None


def test_a_passing_peak_causes_no_full_collection(process):
    garbage = frozen_garbage(process)
    for _ in range(5):
        process.memory *= 2
        process.pass_reviews(2)
        process.memory //= 2
        process.pass_reviews(1)
    assert garbage() is not None


def test_frozen_garbage_cannot_pile_up_for_ever(process):
    garbage = frozen_garbage(process)
    process.memory *= 2
    process.pass_reviews(4)
    assert garbage() is None
