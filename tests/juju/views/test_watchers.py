"""Watchers of config and machines. The numbered scenarios restate the tests of Juju's own model cache."""

import contextlib

import pytest
import trio

import cachewatch
from cachewatch import juju
from cachewatch.reading import engine_of
from tests.support.hosts import settle
from tests.support.juju.views import ENDED, application, branch, heard, machine, model, pushed, unit


def watchers_of(shop):
    return {
        "model": shop.watch_config(),
        "machines": shop.watch_machines(),
        "application": shop.watch_config(application="web"),
        "unit": shop.watch_unit_config("web/0"),
        "machine": shop.watch_containers("0"),
    }


@contextlib.asynccontextmanager
async def all_watching():
    async with pushed(model(), application(), unit(), machine()) as prod, contextlib.AsyncExitStack() as stack:
        watchers = {name: await stack.enter_async_context(each) for name, each in watchers_of(prod.shop).items()}
        for watcher in watchers.values():
            assert len(await heard(watcher)) == 1

        async def ended():
            return {name for name, watcher in watchers.items() if await heard(watcher) == [ENDED]}

        yield prod, ended


async def test_scenario_08_watchers_end_when_their_entity_is_evicted():
    async with all_watching() as (prod, ended):
        await prod.remove(unit())
        assert await ended() == {"unit"}
        await prod.source.snapshot([model()])
        assert await ended() == {"unit", "application", "machine"}
        await prod.push(unit(), application(), machine())
        assert await ended() == {"unit", "application", "machine"}


async def test_q3_removing_a_model_ends_the_watchers_of_its_children():
    async with all_watching() as (prod, ended):
        await prod.remove(model())
        assert await ended() == {"model", "machines", "application", "unit", "machine"}
        assert not engine_of(prod.cache).listeners


async def test_scenario_09_a_config_watcher_gives_a_first_event_and_ends_when_left(nursery):
    async with pushed(model(config={"a": 1})) as prod:
        events = []

        async def read():
            events.extend([event async for event in watcher])

        async with prod.shop.watch_config() as watcher:
            nursery.start_soon(read)
            await settle()
        await settle()
        assert events == [{"a": 1}]
        assert await heard(watcher) == [ENDED]
        assert not engine_of(prod.cache).listeners


@pytest.mark.parametrize(("entity", "options"), [(model, {}), (application, {"application": "web"})])
async def test_scenario_10_only_the_chosen_keys_count(entity, options):
    async with pushed(model(), application()) as prod, prod.shop.watch_config("a", **options) as watcher:
        assert await heard(watcher) == [{}]
        for config, events in [({"b": 1}, []), ({"a": None, "b": 1}, [{"a": None}]), ({"b": 2}, [{}])]:
            await prod.push(entity(config=config))
            assert await heard(watcher) == events


async def test_scenario_11_a_change_and_its_undoing_are_two_events_unless_unread():
    async with pushed(model(config={"a": 1})) as prod, prod.shop.watch_config("a") as watcher:
        await heard(watcher)
        for value in (2, 1):
            await prod.push(model(config={"a": value}))
            assert await heard(watcher) == [{"a": value}]
        for value in (2, 3):
            await prod.push(model(config={"a": value}))
        assert await heard(watcher) == [{"a": 3}]


async def test_scenario_12_the_order_of_keys_does_not_matter():
    async with (
        pushed(model(config={"a": 1, "b": 2})) as prod,
        prod.shop.watch_config("a", "b") as one,
        prod.shop.watch_config("b", "a") as other,
    ):
        assert await heard(one) == await heard(other) == [{"a": 1, "b": 2}]
        await prod.push(model(config={"c": 3, "b": 2, "a": 1}))
        assert await heard(one) == await heard(other) == []


async def test_scenario_13_a_machine_watcher_tells_of_top_level_arrivals_and_removals():
    async with pushed(model()) as prod, prod.shop.watch_machines() as watcher:
        assert await heard(watcher) == [set()]
        for entity, events in [(machine(), [{"0"}]), (machine(life="dying"), []), (machine("0/lxd/0"), [])]:
            await prod.push(entity)
            assert await heard(watcher) == events
        await prod.remove(machine())
        assert await heard(watcher) == [{"0"}]


async def test_scenario_14_unread_machines_are_merged():
    async with pushed(model(), machine()) as prod, prod.shop.watch_machines() as watcher:
        assert await heard(watcher) == [{"0"}]
        await prod.push(machine("1"))
        await prod.push(machine("2"))
        assert await heard(watcher) == [{"1", "2"}]


async def test_scenario_15_a_container_watcher_tells_only_of_its_own():
    async with pushed(model(), machine("1"), machine("10")) as prod, prod.shop.watch_containers("1") as watcher:
        assert await heard(watcher) == [set()]
        await prod.push(machine("1/lxd/0"), machine("1/lxd/0/kvm/0"), machine("10/lxd/0"))
        assert await heard(watcher) == [{"1/lxd/0", "1/lxd/0/kvm/0"}]
        await prod.remove(machine("10/lxd/0"), machine("1/lxd/0/kvm/0"))
        assert await heard(watcher) == [{"1/lxd/0/kvm/0"}]


async def test_scenario_20_a_unit_config_watcher_follows_its_own_branch():
    async with (
        pushed(model(), application(), unit(), branch(a=1)) as prod,
        prod.shop.watch_unit_config("web/0") as watcher,
    ):
        hashes = await heard(watcher)
        for entity in (branch(a=2), application(config={"b": 1})):
            await prod.push(entity)
            hashes += await heard(watcher)
        assert len(set(hashes)) == len(hashes) == 3
        await prod.push(branch("2", ("web/1",), a=9))
        await prod.remove(branch())
        await prod.push(machine())
        assert await heard(watcher) == []
        await prod.push(application(config={"a": 2, "b": 1}))  # the commit, which the unit has already seen
        assert await heard(watcher) == []
        await prod.push(branch("2", ("web/0", "web/1"), a=9))
        assert len(await heard(watcher)) == 1


async def test_scenario_21_the_charm_url_is_part_of_a_units_hash():
    units = [unit("web/0"), unit("web/1"), unit("web/2", charm_url="ch:amd64/web-2")]
    async with pushed(model(), application(config={"a": 1}), *units) as prod:
        hashes = []
        for each in units:
            async with prod.shop.watch_unit_config(each.name) as watcher:
                hashes += await heard(watcher)
        assert hashes[0] == hashes[1] != hashes[2]
        assert len(bytes.fromhex(hashes[0])) == 32


async def test_a_watcher_is_silent_on_stale_data_and_survives_a_resync():
    async with pushed(model(), machine()) as prod:
        await prod.source.fail("lost")
        async with prod.shop.watch_machines() as watcher:
            assert watcher.stale
            assert await heard(watcher) == []
            await prod.source.snapshot([model(), machine("1")])
            assert not watcher.stale
            assert await heard(watcher) == [{"1"}]


async def test_a_watcher_never_sees_half_a_batch(nursery):
    async with pushed(model()) as prod, prod.shop.watch_config() as watcher:
        await heard(watcher)
        filler = [machine(str(number)) for number in range(3000)]
        nursery.start_soon(prod.push, model(config={"a": 1}), *filler, model())
        assert await heard(watcher) == []
        assert len(prod.shop.machines()) == 3000


async def test_watching_what_is_absent_or_unknowable_is_an_error():
    async with pushed(model(), application(), unit(charm_url="")) as prod:
        with pytest.raises(cachewatch.BadQuery, match='no machine "7"'):
            await prod.shop.watch_containers("7").__aenter__()
        with pytest.raises(juju.ConfigUnavailable, match="no charm yet"):
            await prod.shop.watch_unit_config("web/0").__aenter__()
        with pytest.raises(cachewatch.BadQuery, match="keys"):
            prod.shop.watch_config(["a"])
        assert not engine_of(prod.cache).listeners


async def test_a_watcher_hears_that_the_cache_has_closed():
    async with pushed(model()) as prod:
        watcher = await prod.shop.watch_config().__aenter__()
        await heard(watcher)
    with pytest.raises(cachewatch.Closed), trio.fail_after(60):
        await anext(watcher)
