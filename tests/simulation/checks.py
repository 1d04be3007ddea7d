"""The promises, as checks on a running cache. Each failure names its promise."""

from itertools import cycle, pairwise

import trio

from cachewatch import Added, Forgotten, Key, NotReady, Removed, Updated, gone
from cachewatch.reading import _log, engine_of
from tests.support.hosts import Host

from .world import SECRET, UNDECODABLE, same


class Broken(AssertionError):
    pass


def require(holds, promise, *details):
    if not holds:
        raise Broken(f"{promise}: {details} at {trio.current_time():.3f} s")


def check_answer(world, items, max_age, source=None):
    """An answer that doesn't say stale holds, for each key, something that was true within the deadlines."""
    held, since = dict(items), trio.current_time() - max_age
    for name, anchors in world.anchors.items():
        if source in (None, name) and not any(feed.startswith(name) for feed in items.incomplete):
            missing = [key for key in anchors if key not in held]
            require(not missing, "not ready is not absent", name, missing)
    if not items.stale:
        for key in list(world.history) if not any("/" in each for each in items.incomplete) else held:
            if source in (None, key.source):
                require(world.was_true(key, held.get(key), since), "stale says so", key, held.get(key))


def check_reads(world, cache, max_age):
    for source in (None, "lab", "extra", "fleet"):
        try:
            items = cache.items(Host, source=source)
        except NotReady:
            require(source not in (None, "lab") or not cache.readiness(), "not ready is not absent", "readiness")
        else:
            check_answer(world, items, max_age, source)


async def check_gate(world, cache, max_age):
    await cache.ready()
    try:
        check_answer(world, cache.items(Host, source="lab"), max_age, "lab")
    except NotReady as error:
        require(False, "not ready is not absent", "the gate is open", error)


async def check_waits(world, cache, max_age):
    def twins(reader):
        return [reader.get(Host, name, source="lab", scope="") for name in ("left", "right")]

    seen = None
    while True:
        seen = await cache.wait_for(lambda reader, old=seen: (new := twins(reader)) != old and new)
        require(seen[0].load == seen[1].load, "stale says so", "a wait saw half a batch", seen)
        key, since = Key("lab", "host", "", "left"), trio.current_time() - max_age
        require(world.was_true(key, seen[0], since), "stale says so", "a wait ended on old data", seen)


async def check_gone(world, cache, max_age, key):
    """An entity that can't be decoded is there all the same."""
    ready_made = gone(Host, source=key.source, name=key.name)
    for condition in cycle([ready_made, lambda reader: not reader.list(Host, source=key.source, name=key.name)]):
        await cache.wait_for(condition)
        was_absent = any(each is None for each in world.recent(key, trio.current_time() - max_age))
        require(was_absent, "can't know is never no", key)
        await trio.sleep(1)


async def check_watch(world, cache, copy, pause):
    async with cache.watch(world.kind) as changes:
        async for change in changes:
            key = change.key
            if isinstance(change, Added):
                require(key not in copy, "no noise, no gaps", change)
                copy[key] = change.value
            elif isinstance(change, Updated):
                require(copy.get(key) == change.old != change.new, "no noise, no gaps", change)
                is_one = world.as_host(change.old).uid == world.as_host(change.new).uid
                require(is_one, "no noise, no gaps", "two objects as one", change)
                copy[key] = change.new
            else:
                require(copy.pop(key, None) is not None, "no noise, no gaps", change)
            if isinstance(change, Removed):
                was_bad = any(value is UNDECODABLE for _, value in world.history[key])
                promise = "one bad item is one bad item" if was_bad else "never evicts on doubt"
                require(world.went_after(key, change.value), promise, change)
            if isinstance(change, Forgotten):
                require(world.may_forget(key), "never evicts on doubt", change)
            if pause:
                await trio.sleep(pause)


def check_converged(world, cache, copies):
    items, truth = cache.items(world.kind), world.truth()
    require(not items.stale and not items.incomplete and cache.readiness(), "never gives up", cache.readiness().lines)
    held = dict(items)
    check_equal({key: world.as_host(value) for key, value in items}, truth, "converges")
    for copy in copies:
        require(copy == held, "no noise, no gaps", copy, held)


def check_equal(held, truth, promise, *details):
    wrong = [key for key in held.keys() | truth.keys() if not same(held.get(key), truth.get(key))]
    require(not wrong, promise, *details, [(key, held.get(key), truth.get(key)) for key in wrong])


def check_bounded(cache):
    state = engine_of(cache).state
    for source in state.sources.values():
        require(not source.retired, "bounded", "retired feeds", source.name)
        require(not any(feed.bad for feed in source.feeds.values()), "bounded", "bad items", source.name)
        partitions = [partition for table in source.tables.values() for partition in table.partitions.values()]
        require(all(partition.rows for partition in partitions), "bounded", "empty partitions", source.name)
    if publisher := getattr(cache, "publisher", None):
        entries = publisher.log.end - publisher.log.first
        require(entries <= _log.CAPACITY * 1.25 + 1, "bounded", "the log", entries)


def check_attempts(times, restarts):
    for earlier, later in pairwise(times):
        require(later - earlier >= 0.0079 or any(earlier <= when <= later for when in restarts), "never hammers", later)


def check_no_secret(where, text):
    require(SECRET not in text, "secrets stay in", where)
