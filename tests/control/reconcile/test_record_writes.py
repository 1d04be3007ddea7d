"""The write helpers, on records."""

import weakref

import pytest
import trio

from cachewatch import Key, open_cache
from cachewatch.control import Condition
from cachewatch.control.reconcile import _cluster
from cachewatch.control.reconcile._own_writes import OwnWrites
from cachewatch.reading import engine_of
from cachewatch.store import AlreadyExists, Conflict, Written
from tests.support.control.reconcilers import one_pass
from tests.support.hosts import feed_of


async def test_every_helper_writes_once_and_a_second_pass_not_at_all(store):
    async def bring_up(context):
        site = context.get("site", "shop")
        await context.add_finalizer(site, "x.io/drain")
        await context.apply_record("page", "home", spec={"title": "Home"}, labels={"a": "b"}, owner=site)
        await context.apply_record("uncached", "u", spec={"n": 1})
        await context.set_status(site, {"pages": 1}, conditions=[Condition("Ready", True, "Built")])
        await context.record_event(site, "Built", "one page")
        return context.writes

    await store.create("site", "shop")
    assert await one_pass(bring_up, store=store, kinds=["site", "page"]) == 5
    before = [await store.list(kind) for kind in ("site", "page", "uncached", "event-log")]
    assert await one_pass(bring_up, store=store, kinds=["site", "page"]) == 0
    assert [await store.list(kind) for kind in ("site", "page", "uncached", "event-log")] == before
    [site], [page], _, [log] = before
    assert (site.finalizers, site.status["pages"], page.owners) == (("x.io/drain",), 1, (site.as_owner(),))
    assert [(each["reason"], each["message"]) for each in log.status["events"]] == [("Built", "one page")]


async def test_a_condition_s_time_moves_only_with_its_status(store, monkeypatch):
    async def report(context):
        site, seen = await context.store.create("site", "shop", status={"other": 1, "old": 2}), []
        for now, status, reason in [("t1", False, "Waiting"), ("t2", False, "StillWaiting"), ("t3", True, "Done")]:
            monkeypatch.setattr(_cluster, "timestamp", lambda now=now: now)
            site = await context.store.update(site, spec={"at": now})
            site = await context.set_status(site, {"old": None}, conditions=[Condition("Ready", status, reason)])
            [found] = site.status["conditions"]
            seen.append(
                tuple(found[field] for field in ("status", "reason", "observedGeneration", "lastTransitionTime"))
            )
        assert sorted(site.status) == ["conditions", "other"]
        return seen

    expected = [("False", "Waiting", 2, "t1"), ("False", "StillWaiting", 3, "t1"), ("True", "Done", 4, "t3")]
    assert await one_pass(report, store=store) == expected


async def test_tasks_of_a_pass_may_write_one_object_but_another_s_write_conflicts(store):
    async def write(context):
        site = await store.create("site", "shop")
        async with trio.open_nursery() as nursery:
            for name in "abc":
                nursery.start_soon(context.set_status, site, {name: 1})
        newest = await store.get("site", "shop")
        assert newest.status == {"a": 1, "b": 1, "c": 1}
        await store.update(newest, spec={"n": 1})
        with pytest.raises(Conflict):
            await context.set_status(site, {"d": 1})

    await one_pass(write, store=store)


async def test_a_record_is_never_taken_over_and_goes_with_its_finalizer(store):
    async def write(context):
        ours, theirs = await store.create("site", "ours"), await store.create("site", "theirs")
        page = await context.apply_record("page", "home", spec={}, owner=theirs)
        with pytest.raises(AlreadyExists, match='does not belong to site "ours"'):
            await context.apply_record("page", "home", spec={"n": 1}, owner=ours)
        await context.add_finalizer(page, "x.io/hold")
        await context.delete(page)
        assert context.get("page", "home").deleted_at
        await context.remove_finalizer(page, "x.io/hold")
        assert context.get("page", "home") is None
        await context.delete(page)

    await one_pass(write, store=store, kinds=["page"])
    assert await store.list("page") == []


async def test_only_the_last_20_events_are_kept(store):
    async def chatter(context):
        site = await store.create("site", "shop")
        for number in range(25):
            await context.record_event(site, "Said", str(number), warning=True)
        return (await store.get("event-log", site.uid)).status["events"]

    assert [each["message"] for each in await one_pass(chatter, store=store)] == list(map(str, range(5, 25)))


async def test_while_the_cache_lags_only_the_last_write_of_an_object_is_held(store):
    class Value:
        pass

    async with open_cache(store.source(["site"])) as cache:
        await cache.ready()
        writes, key, alive = OwnWrites(engine_of(cache).state), Key("store", "site", "", "shop"), weakref.WeakSet()
        for version in range(10**12, 10**12 + 50):
            alive.add(value := Value())
            writes.add(Written(key, feed_of(cache, "store").name, "uid", version), value, lambda: None)
        assert list(alive) == [writes.at(key)] == [value]
