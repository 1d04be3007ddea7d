"""What wakes a reconciler."""

import pytest
import trio

from cachewatch import Added, Key
from cachewatch.control import Control, changed
from cachewatch.reading import engine_of
from tests.support.control.reconcilers import Calls, recording, running
from tests.support.hosts import Host, Site, upstream


async def test_additions_updates_and_removals_wake_their_key(autojump_clock):
    control, lab = Control(), upstream(hosts="ab")
    _, calls = recording(control, Host)
    async with running(control, lab):
        assert await calls.taken() == ["a", "b"]
        lab.put("host", "a", Host(load=1))
        lab.remove("host", "b")
        lab.put("host", "c", Host())
        assert await calls.taken() == ["a", "b", "c"]
        lab.fail()
        await trio.sleep(5)
        assert await calls.taken() == []


async def test_filters_bind_every_way_of_waking(autojump_clock):
    control, lab = Control(), upstream()
    for scope, title in (("1", "paris"), ("2", "rome")):
        lab.put("site", title, Site(title), scope)
        lab.put("host", f"{title}-web", Host(), scope)
        lab.put("host", f"{title}-db", Host(role="db"), scope)
    reconciler, calls = recording(control, scope="paris", where="role=web")
    async with running(control, lab) as cache:
        assert await calls.taken() == ["paris-web"]
        for key, _ in cache.items("host"):
            reconciler.wake(key)
        assert await calls.taken() == ["paris-web"]
        lab.put("host", "paris-web", Host(role="db"), "1")
        lab.put("host", "paris-db", Host(), "1")
        assert await calls.taken() == ["paris-db"]


async def test_predicates_choose_among_changes_and_combine_as_python_does(autojump_clock):
    control, lab = Control(), upstream(hosts="a")
    moved = changed("role", "labels.x.io/zone")
    _, calls = recording(control, when=lambda change: moved(change) and not isinstance(change, Added))
    async with running(control, lab):
        for host, woken in [
            (Host(load=1), []),
            (Host(role="db"), ["a"]),
            (Host(role="db", labels={"other": "1"}), []),
            (Host(role="db", labels={"x.io/zone": "1"}), ["a"]),
        ]:
            lab.put("host", "a", host)
            assert await calls.taken() == woken


async def test_a_generation_predicate_skips_status_but_not_the_start_of_a_deletion(autojump_clock):
    control = Control()
    control.record_kind("note")
    _, calls = recording(control, "note", when=changed("generation"))
    async with running(control):
        note = await control.store.create("note", "a", finalizers=["x.io/hold"])
        assert await calls.taken() == ["a"]
        note = await control.store.update(note, status={"n": 1})
        assert await calls.taken() == []
        note = await control.store.update(note, spec={"n": 1})
        assert await calls.taken() == ["a"]
        await control.store.delete(note)
        assert await calls.taken() == ["a"]


@pytest.mark.parametrize(("all_owners", "woken"), [(False, ["boss"]), (True, ["boss", "friend"])])
async def test_a_child_wakes_its_owners(autojump_clock, all_owners, woken):
    control = Control()
    control.record_kind("parent")
    control.record_kind("child")
    reconciler, calls = recording(control, "parent")
    reconciler.owns("child", all_owners=all_owners)
    async with running(control):
        boss, friend = [await control.store.create("parent", name) for name in ("boss", "friend")]
        stranger = await control.store.create("other", "stranger")
        await calls.taken()
        owners = [boss.as_owner(), friend.as_owner(controller=False), stranger.as_owner(controller=False)]
        child = await control.store.create("child", "c", owners=owners)
        assert await calls.taken() == woken
        await control.store.delete(child)
        assert await calls.taken() == woken


async def test_a_mapping_from_another_source_is_asked_about_old_and_new_and_may_fail(autojump_clock, caplog):
    control = Control()
    control.record_kind("order")
    reconciler, calls = recording(control)

    @reconciler.watches("order")
    def host_of(key, order, cache):
        return order.spec["host"]

    async with running(control, upstream(hosts="abc")):
        await calls.taken()
        await control.store.create("order", "broken")
        order = await control.store.create("order", "o", spec={"host": "a"})
        assert await calls.taken() == ["a"]
        await control.store.update(order, spec={"host": ["b", "unknown"]})
        assert await calls.taken() == ["a", "b"]
    assert "KeyError: 'host'" in caplog.text


async def test_outside_events_come_from_any_thread_now_or_later(autojump_clock):
    control = Control()
    reconciler, calls = recording(control)
    reconciler.wake("a")
    async with running(control, upstream(hosts="ab")):
        await calls.taken()
        await trio.to_thread.run_sync(reconciler.wake, Key("lab", "hosts", "", "a"))
        assert await calls.taken() == ["a"]
        reconciler.wake("b", after="1m")
        await trio.sleep(59)
        assert await calls.taken() == []
        await trio.sleep(2)
        assert await calls.taken() == ["b"]


async def test_a_background_task_lives_as_long_as_its_reconciler_and_is_restarted(autojump_clock):
    control, starts = Control(), []
    reconciler, calls = recording(control)

    @reconciler.background
    async def poll():
        starts.append(trio.current_time())
        await trio.sleep(10)
        reconciler.wake("a")
        raise OSError("the poll broke")

    async with running(control, upstream(hosts="a")):
        await trio.sleep(25)
    assert (calls, len(starts)) == (["a"] * 3, 3)


def with_gone_hook(control, failures=0, **options):
    calls, errors = Calls(), [OSError()] * failures

    @control.reconciler("host", **options)
    async def present(key, context):
        calls.append(f"{len(calls)} is {context.get(key).uid}")

    @present.on_gone
    async def gone(key, last, context):
        calls.append(f"{len(calls)} was {last and last.uid}")
        if errors:
            raise errors.pop()

    return present, calls


async def test_the_gone_hook_gets_the_last_value_until_it_succeeds_and_before_a_successor_runs(autojump_clock):
    control, lab = Control(), upstream(hosts="a")
    reconciler, calls = with_gone_hook(control, failures=1)
    async with running(control, lab):
        await calls.taken()
        lab.put("host", "a", Host(uid=1))
        await trio.sleep(1)
        assert await calls.taken() == ["0 was 0", "1 was 0", "2 is 1"]
        lab.remove("host", "a")
        assert await calls.taken() == ["0 was 1"]
        reconciler.wake(Key("lab", "host", "", "a"))
        assert await calls.taken() == ["0 was None"]


async def test_leaving_the_filter_or_the_config_is_not_being_gone(autojump_clock):
    control, lab = Control(), upstream(hosts="ab")
    _, calls = with_gone_hook(control, where="role=web")
    async with running(control, lab, upstream("other")) as cache:
        await calls.taken()
        lab.put("host", "a", Host(role="db"))
        assert await calls.taken() == []
        engine = engine_of(cache)
        await engine.set_sources([source for source in engine.sources if source is not lab])
        assert await calls.taken() == []
