from collections import Counter

import pytest
import trio

from cachewatch import ConfigError
from tests.support.control.jobs import Sleeper, moment


def with_pools(slots, workers=16, **pools):
    control = Sleeper(capacity={"slots": slots}, workers=workers)
    for name, terms in pools.items():
        control.pool(f"/{name}", {"slots": terms})
    return control


async def storm(control, pool, count, seconds=10, action="work"):
    return [await control.jobs.submit(action, f"{pool}{n}", seconds, pool=f"/{pool}") for n in range(count)]


def by_pool(*controls):
    return Counter(subject[0] for control in controls for subject in control.running)


async def test_without_configuration_one_pool_just_works(autojump_clock, world):
    await world.start(control := Sleeper())
    jobs = [await control.jobs.submit("work", f"s{n}", 10) for n in range(20)]
    await moment()
    pool = await control.pools.get("/default")
    assert (pool.allocation, pool.demand, pool.entitlement) == ({"slots": 16}, {"slots": 4}, {"slots": 16})
    assert {(await control.jobs.wait(job)).state for job in jobs} == {"success"}


async def test_a_limit_holds_across_racing_processes(autojump_clock, world):
    controls = [with_pools(16, workers=2, a={"limit": 5}) for _ in range(4)]
    for control in controls:
        await world.start(control)
    await storm(controls[0], "a", 50, seconds=1)
    await moment()
    for _ in range(10):
        assert by_pool(*controls) == {"a": 5}
        await trio.sleep(1)
    assert sorted(s for control in controls for s in control.started) == sorted(f"a{n}" for n in range(50))


async def test_contended_capacity_is_split_by_share(autojump_clock, world):
    await world.start(control := with_pools(8, a={"share": 3}, b={}))
    await storm(control, "a", 100)
    await storm(control, "b", 100)
    await trio.sleep(15)
    assert by_pool(control) == {"a": 6, "b": 2}


@pytest.mark.parametrize(("slots", "workers"), [(2, 16), (1000, 2)])
async def test_a_storm_in_one_pool_does_not_starve_another(autojump_clock, world, slots, workers):
    await world.start(control := with_pools(slots, workers, a={}, b={}))
    await storm(control, "a", 200)
    [job] = await storm(control, "b", 1, seconds=0)
    await control.jobs.wait(job, timeout=11)


async def test_a_static_reservation_is_free_at_once(autojump_clock, world):
    await world.start(control := with_pools(4, a={}, b={"reservation": 1, "static": True}))
    await storm(control, "a", 20, seconds=600)
    await moment()
    await storm(control, "b", 1)
    await moment()
    assert by_pool(control) == {"a": 3, "b": 1}


async def test_pools_whose_shares_are_less_than_one_job_take_turns(autojump_clock, world):
    await world.start(control := with_pools(2, a={}, b={}, c={}))
    for pool in "abc":
        await storm(control, pool, 20)
    await trio.sleep(10 * 10 - 5)
    assert len(control.started) == 20
    assert min(Counter(subject[0] for subject in control.started).values()) >= 5


async def test_a_job_larger_than_its_share_gets_its_turn_and_then_gives_way(autojump_clock, world):
    control = with_pools(4, a={}, b={})
    control.add("large", needs={"slots": 4})
    await world.start(control)
    await storm(control, "a", 100)
    await storm(control, "b", 5, action="large")
    await moment()
    seen = []
    for _ in range(5):
        seen.append(dict(by_pool(control)))
        await trio.sleep(10)
    assert [list(each) for each in seen] == [["a"], ["b"], ["a"], ["b"], ["a"]]


async def test_a_job_starts_only_when_all_it_needs_is_free_and_holds_up_those_behind_it(autojump_clock, world):
    control = Sleeper(capacity={"memory": 10})
    control.add("large", needs={"slots": 1, "memory": 6})
    await world.start(control)
    for action, subject in [("large", "first"), ("large", "second"), ("work", "small")]:
        await control.jobs.submit(action, subject, 10)
    await moment()
    assert control.running == {"first"}
    await trio.sleep(10)
    assert control.running == {"second", "small"}


async def test_controller_jobs_keep_to_their_part_and_hold_up_no_others(autojump_clock, world):
    control = Sleeper(capacity={"slots": 4})
    control.pool("/a", {"slots": {"reservation": 4}}, controller_limit=25)
    control.add("steer", controller=True, pool="/a")
    await world.start(control)
    for number in range(3):
        await control.jobs.submit("steer", f"c{number}", 10)
    await storm(control, "a", 3, seconds=60)
    await control.jobs.submit("work", "urgent", pool="/a", priority=9)
    await moment()
    assert control.running == {"c0", "a0", "a1", "a2"}
    await trio.sleep(10)
    assert control.started[-1] == "c1"


@pytest.mark.parametrize(
    ("needs", "pool", "words"),
    [
        ({"slots": 3}, "/a", "at most 2"),
        ({"slots": 4}, "/default", "at most 3"),
        ({"slot": 1}, "/a", 'needs 1 slot, .* no such kind; did you mean "slots"'),
        ({"slots": 1}, "/", "leaf"),
        ({"slots": 1}, "/c", "no pool"),
    ],
)
async def test_a_job_that_could_never_fit_is_refused(autojump_clock, world, needs, pool, words):
    control = with_pools(4, a={"limit": 2}, b={"reservation": 1, "static": True})
    control.add("odd", needs=needs)
    await world.start(control)
    with pytest.raises(ConfigError, match=words):
        await control.jobs.submit("odd", "x", pool=pool)
    assert await world.store.list("job") == []


async def test_a_changed_tree_takes_effect_at_once(autojump_clock, world):
    control = with_pools(4, a={"limit": 2})
    control.add("large", needs={"slots": 2})
    await world.start(control)
    _, second = await storm(control, "a", 2, seconds=600, action="large")
    await moment()
    await control.pools.update("/a", resources={"slots": {"limit": 1}})
    assert "can no longer start" in (await control.jobs.wait(second, timeout=1)).message
    await control.jobs.submit("work", "next", 600, pool="/a")
    await control.pools.update("/a", resources={"slots": {"limit": 3}})
    await moment()
    assert control.running == {"a0", "next"}


@pytest.mark.parametrize("path", ["/s", "/ops/s"])
async def test_a_static_reservation_stays_free_while_others_trade_places(autojump_clock, world, path):
    control = with_pools(4, a={}, b={}, ops={"reservation": 2})
    control.pool(path, {"slots": {"reservation": 1, "static": True}})
    control.add("large", needs={"slots": 4})
    await world.start(control)
    for pool in "ab":
        await storm(control, pool, 20, seconds=600)
        await moment()
    await control.jobs.submit("work", "s", 10, pool=path)
    await moment()
    assert by_pool(control) == {"a": 3, "s": 1}
    with pytest.raises(ConfigError, match="at most 3"):
        await control.jobs.submit("large", "x")


async def test_static_reservations_that_were_forced_shrink_rather_than_block_each_other(autojump_clock, world):
    static = {"reservation": 4, "static": True}
    await world.start(control := with_pools(8, a=static, b=static))
    await control.pools.update("/", capacity={"slots": 4}, force=True)
    await storm(control, "a", 4)
    await storm(control, "b", 4)
    await moment()
    assert by_pool(control) == {"a": 2, "b": 2}


async def test_a_pool_that_waits_for_one_kind_does_not_keep_the_turn_from_those_that_need_another(
    autojump_clock, world
):
    control = Sleeper(capacity={"slots": 4, "gpu": 1})
    for name in "abcd":
        control.pool(f"/{name}", {"slots": {}, "gpu": {}})
    control.add("render", needs={"gpu": 1})
    control.add("large", needs={"slots": 3})
    await world.start(control)
    for pool in "ab":
        await storm(control, pool, 1, seconds=600, action="render")
        await moment()
    jobs = [job for pool in "cd" for job in await storm(control, pool, 3, action="large")]
    for job in jobs:
        await control.jobs.wait(job, timeout=61)


async def test_pools_that_each_reserve_all_of_a_kind_that_the_other_needs_take_turns(autojump_clock, world):
    control = Sleeper(handler={"needs": {"slots": 1, "memory": 1}}, capacity={"slots": 2, "memory": 2})
    control.pool("/a", {"slots": {"reservation": 2}, "memory": {}})
    control.pool("/b", {"slots": {}, "memory": {"reservation": 2}})
    await world.start(control)
    await storm(control, "a", 10)
    await storm(control, "b", 10)
    await trio.sleep(45)
    assert "".join(subject[0] for subject in control.started[-4:]) == "baba"


async def test_room_that_is_kept_free_under_an_elastic_pool_is_not_taken_from_one_sibling_alone(autojump_clock, world):
    control = with_pools(8, a={}, b={}, ops={"reservation": 3})
    control.pool("/ops/s", {"slots": {"reservation": 3, "static": True}})
    control.add("large", needs={"slots": 4})
    await world.start(control)
    for number in range(100):
        await control.jobs.submit("work", f"a{number}", 10 + number * 1.37 % 5, pool="/a")
    [job] = await storm(control, "b", 1, seconds=0, action="large")
    await control.jobs.wait(job, timeout=20)
