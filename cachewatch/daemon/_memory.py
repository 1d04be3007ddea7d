"""Keeps the daemon's garbage collections short, and gives freed memory back to the system.

A full collection walks every entity and stops the loop meanwhile, only to find nothing: entities are
trees, which reference counting frees. So automatic collection is off, and a timer collects instead:

- often, what is new;
- now and then, all that is not frozen; once that gets slow, the survivors are frozen, out of later walks;
- everything, only if memory has outgrown the number of entities for minutes, since a frozen object
  can still end up in a dead cycle. The entities are taken off the collector's lists first, a slice at a time.
"""

import contextlib
import ctypes
import functools
import gc
import logging
import mmap
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import trio

from cachewatch.cache import SLICE, FrozenDict, FrozenList, Row, State, Steps, field_names, untrack

log = logging.getLogger("cachewatch.daemon")

TICK = 0.25
TICKS_PER_REVIEW = 120
_SLOW_COLLECTION = 0.01
_BULK = 1000  # entities in a tick
_TOLERATED_GROWTH = 1.4
_TOLERATED_BYTES = 16 * 2**20
_REVIEWS_BEFORE_FULL_COLLECTION = 4  # A resync needs more memory too, but not for this long.


def resident_bytes() -> int:
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    except OSError:
        return sys.getallocatedblocks() * 64


@functools.cache  # each one is a cycle, which a freeze would keep
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def release_free_memory() -> None:
    """Ask glibc to return the holes in its heap, which it otherwise keeps. Other allocators need no asking."""
    if sys.platform == "linux" and (trim := getattr(_c_library(), "malloc_trim", None)):
        trim(0)


@contextlib.contextmanager
def manual_collection() -> Iterator[None]:
    gc.disable()
    gc.freeze()
    try:
        yield
    finally:
        # Left frozen, or the interpreter would walk every entity on its way out.
        gc.freeze()
        gc.enable()


def _timed_collection(generation: int) -> float:
    started = time.thread_time()
    gc.collect(generation)
    return time.thread_time() - started


def count_entities(state: State) -> int:
    return sum(map(len, state.tables(None, None)))


def untrack_entities(state: State) -> Steps:
    """Have the collector pass over the present entities from now on. Reference counting still frees them."""
    for partition in [partition for table in state.tables(None, None) for partition in table.partitions.values()]:
        rows = list(partition.rows.values())
        for start in range(0, len(rows), SLICE):
            _untrack(rows[start : start + SLICE])
            yield


def _untrack(rows: list[Row]) -> None:
    level: list[object] = [row.value for row in rows]
    for row in filter(gc.is_tracked, rows):
        untrack(row)
    while level := [each for each in filter(gc.is_tracked, level) if _is_plain_data(type(each))]:
        for each in level:
            untrack(each)
        level = gc.get_referents(*level)


def _is_plain_data(cls: type) -> bool:
    return cls in (tuple, FrozenDict, FrozenList) or bool(field_names(cls))


async def collect_everything(state: State) -> None:
    for _ in untrack_entities(state):
        await trio.lowlevel.checkpoint()
    gc.unfreeze()
    log.debug("a full garbage collection took %.3f s", _timed_collection(2))
    gc.freeze()
    await trio.to_thread.run_sync(release_free_memory)


class MemoryKeeper:
    """The timer. Run it inside `manual_collection`."""

    def __init__(self, state: State, measure: Callable[[], int] = resident_bytes) -> None:
        self._state = state
        self._measure = measure
        self._entities = 0
        self._revision = 0
        self._ticks = 0
        self._young_time = 0.0
        self._baseline_bytes = 0
        self._baseline_entities = -1
        self._reviews_over_limit = 0

    async def run(self) -> None:
        cpu_at_tick = cpu_at_release = time.process_time()
        while True:
            await trio.sleep(TICK)
            await self.tick()
            cpu = time.process_time()
            quiet = cpu - cpu_at_tick < TICK / 4
            if cpu - cpu_at_release > (0.2 if quiet else 30):
                await trio.to_thread.run_sync(release_free_memory)
                cpu_at_release = cpu
            cpu_at_tick = cpu

    async def tick(self) -> None:
        self._ticks += 1
        if self._is_filling():
            gc.freeze()  # Nearly all that is new is here to stay.
        else:
            self._collect_young()
        if self._ticks % TICKS_PER_REVIEW == 0:
            self._collect_unfrozen()
            await self._review()

    def _is_filling(self) -> bool:
        """Whether entities are pouring in, or getting their first update, as Juju's units do from status."""
        entities, revision = count_entities(self._state), self._state.revision
        added, changed = entities - self._entities, revision - self._revision
        self._entities, self._revision = entities, revision
        return added > _BULK or (changed > _BULK and revision < 2 * entities)

    def _collect_young(self) -> None:
        took = _timed_collection(0)
        self._young_time += took
        if took > _SLOW_COLLECTION / 2:  # a herd has come, and a second walk over it would hold up the probes
            self._young_time = 0
            gc.freeze()
        elif self._young_time > _SLOW_COLLECTION:
            self._collect_unfrozen()

    def _collect_unfrozen(self) -> None:
        self._young_time = 0
        if _timed_collection(2) > _SLOW_COLLECTION:
            gc.freeze()

    async def _review(self) -> None:
        used = self._measure()
        if self._entities > self._baseline_entities * 1.2:
            self._set_baseline(used)
        elif used <= self._baseline_bytes * _TOLERATED_GROWTH + _TOLERATED_BYTES:
            self._reviews_over_limit = 0
            self._baseline_bytes = min(self._baseline_bytes, used)
        else:
            self._reviews_over_limit += 1
            if self._reviews_over_limit == _REVIEWS_BEFORE_FULL_COLLECTION:
                await collect_everything(self._state)
                self._set_baseline(self._measure())

    def _set_baseline(self, used: int) -> None:
        self._baseline_bytes = used
        self._baseline_entities = self._entities
        self._reviews_over_limit = 0
