"""Reconcilers act only on live data, their own writes included."""

import itertools

import pytest
import trio

from cachewatch import Bad, Feed, Key, PushSource, Remove
from cachewatch.control import Control
from tests.support.control.reconcilers import Calls, metric, recording, running
from tests.support.hosts import KINDS, Host, Site, settle, upstream
from tests.support.stores import InlineStore


async def test_nothing_runs_before_the_gate_opens_and_a_long_wait_is_reported(autojump_clock, caplog):
    control, slow = Control(), upstream("slow")
    _, calls = recording(control, source="lab")
    outage = slow.outage()
    outage.__enter__()
    async with running(control, upstream(hosts="a"), slow):
        await trio.sleep(121)
        assert await calls.taken() == []
        assert any("have not started" in line and "slow/main" in line for line in caplog.messages)
        outage.__exit__(None, None, None)
        await trio.sleep(2)
        assert await calls.taken() == ["a"]


async def test_only_keys_whose_data_is_stale_pause_and_they_run_once_it_is_live(autojump_clock):
    control, lab = Control(), upstream(hosts="a")
    reconciler, calls = recording(control)
    async with running(control, lab, upstream("other", hosts="b")) as cache:
        await calls.taken()
        with lab.outage():
            await settle()
            for name in "aab":
                reconciler.wake(name)
            await trio.sleep(60)
            assert (await calls.taken(), metric(cache, "paused_keys")) == (["b"], 1)
        await trio.sleep(2)
        assert (await calls.taken(), metric(cache, "paused_keys")) == (["a"], 0)


@pytest.mark.parametrize("declared", [True, False])
async def test_a_stale_kind_that_is_watched_or_only_read_pauses_the_key_without_an_error(autojump_clock, declared):
    control, lab, other, calls = Control(), upstream(hosts="a"), upstream("other", hosts="xy"), Calls()

    @control.reconciler("host", source="lab")
    async def count(key, context):
        calls.append(0 if declared else len(context.list("host", source="other")))

    if declared:
        count.watches("host", source="other")(lambda key, value, cache: None)
    async with running(control, lab, other) as cache:
        await calls.taken()
        with other.outage():
            await settle()
            other.remove("host", "x")
            lab.put("host", "a", Host(load=1))
            await trio.sleep(60)
            assert await calls.taken() == []
        await trio.sleep(2)
        assert await calls.taken() == [0 if declared else 1]
        assert metric(cache, "passes_total", result="error") == 0


async def test_a_key_that_waits_for_what_it_read_runs_when_it_changes_itself(autojump_clock):
    control, lab, other, calls = Control(), upstream(), upstream("other"), Calls()

    @control.reconciler("host", source="lab")
    async def needy(key, context):
        if context.get(key):
            context.list("host", source="other")
        calls.append(key.name)

    async with running(control, lab, other) as cache:
        with other.outage():
            await settle()
            lab.put("host", "a", Host())
            assert (await calls.taken(), metric(cache, "paused_keys")) == ([], 1)
            lab.remove("host", "a")
            assert (await calls.taken(), metric(cache, "paused_keys")) == (["a"], 0)


class SiteFeed(Feed):
    def __init__(self, scope):
        self.name = self.scope = scope
        self.upstream = upstream()
        self.upstream.put("site", scope, Site(scope), scope)
        self.watch = self.upstream.watch


async def test_one_stale_scope_does_not_pause_the_others(autojump_clock):
    control, lab, paris, rome = Control(), upstream(), SiteFeed("paris"), SiteFeed("rome")
    lab.feeds = lambda: [paris, rome]
    reconciler, calls = recording(control, "site")
    reconciler.watches("host", where="role=web")(lambda key, host, cache: key.scope)
    async with running(control, lab):
        assert await calls.taken() == ["paris", "rome"]
        with paris.upstream.outage():
            await settle()
            reconciler.wake("paris")
            rome.upstream.put("host", "a", Host(), "rome")
            assert await calls.taken() == ["rome"]
        await trio.sleep(2)
        assert await calls.taken() == ["paris"]


async def test_a_pass_never_starts_within_a_batch(autojump_clock):
    control, lab, sizes = Control(), upstream(), set()

    @control.reconciler("host", where="role=first")
    async def look(key, context):
        sizes.add(len(context.list("host")))

    async with running(control, lab):
        lab.put("host", "first", Host(role="first"))
        for number in range(5000):
            lab.put("host", str(number), Host())
        await settle()
    assert sizes == {5001}


def parents_and_children():
    control = Control()
    control.record_kind("parent")
    control.record_kind("child")
    return control


async def test_with_events_two_seconds_late_a_missing_child_is_created_once_and_deleted_once(autojump_clock):
    control, numbers, actions, passes = parents_and_children(), itertools.count(), [], []

    @control.reconciler("parent")
    async def keep_children(key, context):
        parent = context.get(key)
        children = context.list("child", index={"owner": parent.uid})
        passes.append(key)
        if len(children) < parent.spec["children"]:
            actions.append("create")
            await context.store.create("child", f"child-{next(numbers)}", owners=[parent.as_owner()])
        elif len(children) > parent.spec["children"]:
            actions.append("delete")
            await context.delete(children[0])
        assert len(context.list("child")) == parent.spec["children"]
        context.requeue(after=0.1)

    async with InlineStore() as store, running(control, store=store) as cache:
        store.delay = 2
        parent = await store.create("parent", "p", spec={"children": 1})
        await trio.sleep(10)
        assert (actions, len(cache.list("child"))) == (["create"], 1)
        await store.update(parent, spec={"children": 0})
        await trio.sleep(10)
        assert (actions, cache.list("child")) == (["create", "delete"], [])
        assert len(passes) > 100 and metric(cache, "passes_total", result="error") == 0


async def test_a_write_that_the_cache_does_not_show_in_time_is_an_explicit_time_out(autojump_clock):
    async with InlineStore() as store, running(parents_and_children(), store=store) as cache:
        store.delay = 2
        made = await store.create("child", "c")
        await store.wait_until_cached(cache, made)
        deleted = await store.delete(made)
        with pytest.raises(TimeoutError, match="store:child::c"):
            await store.wait_until_cached(cache, deleted, timeout=1)
        await store.wait_until_cached(cache, deleted, timeout=2)
        assert cache.get("child", "c") is None


async def test_an_own_write_gives_way_to_what_others_write_later(autojump_clock):
    control, seen = parents_and_children(), []

    @control.reconciler("parent")
    async def keep_child(key, context):
        seen.append(context.get("child", "c"))
        await context.apply_record("child", "c", spec={"n": 1}, owner=context.get(key))

    keep_child.owns("child")
    async with InlineStore() as store, running(control, store=store):
        store.delay = 2
        await store.create("parent", "p")
        await trio.sleep(3)
        await store.update(await store.get("child", "c"), spec={"n": "tampered"})
        await trio.sleep(10)
        assert (await store.get("child", "c")).spec == {"n": 1}
        assert {"n": "tampered"} in [each and each.spec for each in seen]


async def test_an_object_that_could_never_be_decoded_is_not_taken_for_gone(autojump_clock):
    control, lab = Control(), upstream()
    reconciler, calls = recording(control)
    lab.corrupt("host", "a")
    async with running(control, lab):
        reconciler.wake(Key("lab", "host", "", "a"))
        await trio.sleep(60)
        assert await calls.taken() == []
        lab.remove("host", "a")
        await trio.sleep(2)
        assert await calls.taken() == ["a"]


@pytest.mark.parametrize("bad", [Bad("x", "host", "a"), Bad("x", "host"), Bad("x")], ids=repr)
async def test_an_object_that_a_partial_key_may_mean_is_not_taken_for_gone(autojump_clock, bad):
    control, source, gone = Control(), PushSource("pushed", KINDS), []
    reconciler, _ = recording(control)

    @reconciler.on_gone
    async def note(key, last, context):
        gone.append(key.name)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(source.snapshot, [bad])
        async with running(control, source):
            reconciler.wake(Key("pushed", "host", "", "a"))
            await trio.sleep(60)
            assert gone == []
            await source.push([Remove("host", "a")])
            await trio.sleep(2)
            assert gone == ["a"]
