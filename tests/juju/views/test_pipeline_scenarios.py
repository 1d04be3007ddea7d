"""The scenarios of Juju's own model cache that concern mark, sweep and restarts."""

import itertools

import attrs
import pytest
import trio

import cachewatch
from cachewatch import juju
from cachewatch.juju._kinds import make_kinds
from cachewatch.testing import ScriptedSource
from tests.support.hosts import drain, settle
from tests.support.juju.views import SHOP, application, at, branch, charm, machine, model, pushed, unit


async def test_scenario_05_a_sweep_removes_children_first():
    async with pushed(charm(), application(), machine(), unit(), model()) as prod, prod.cache.watch() as changes:
        await drain(changes)
        await prod.source.snapshot([])
        removed = await drain(changes)
        assert [change.key.kind for change in removed] == ["unit", "machine", "application", "charm", "model"]
        assert all(isinstance(change, cachewatch.Removed) for change in removed)
        assert prod.cache.list(juju.Unit) == prod.controller.models() == []


async def test_scenario_06_a_sweep_spares_what_was_refreshed():
    async with pushed(model(), application(), unit("web/0"), unit("web/1"), machine()) as prod:
        await prod.source.snapshot([model(), unit("web/1")])
        assert (prod.shop.units(), prod.shop.applications(), prod.shop.machines()) == ([unit("web/1")], [], [])


async def test_scenario_07_machines_arrive_safely_between_sweeps_and_reads_on_other_threads():
    upstream = [model()]

    async def add():
        for number in range(100):
            upstream.append(machine(str(number)))
            await prod.push(upstream[-1])

    async def resync():
        for _ in range(30):
            await prod.source.snapshot(upstream)

    def read():
        counts = [prod.controller.summaries()[0].machine_count for _ in range(200)]
        assert counts == sorted(counts)

    async with pushed(*upstream) as prod:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(add)
            nursery.start_soon(resync)
            nursery.start_soon(trio.to_thread.run_sync, read)
        assert prod.shop.summary().machine_count == 100


async def test_q8_a_sweep_never_overtakes_the_last_change_of_its_snapshot():
    entities = [model(), *(machine(str(number)) for number in range(2500)), unit()]
    async with pushed(*entities) as prod, prod.cache.watch(juju.Unit) as changes:
        await drain(changes)
        await prod.source.snapshot(entities)
        assert await drain(changes) == []


async def test_scenario_22_a_wait_for_a_unit_ends_when_true_or_cancelled(autojump_clock, nursery):
    def becomes(status):
        return cachewatch.any_of(juju.Unit, f"workload_status.current={status}", scope="shop", name="web/0")

    async with pushed(model()) as prod:
        nursery.start_soon(prod.push, unit())
        assert await prod.cache.wait_for(becomes("active")) == [unit()]
        assert await prod.cache.wait_for(becomes("active"), timeout=0) == [unit()]
        nursery.start_soon(prod.remove, unit())
        with trio.move_on_after(1) as scope:
            await prod.cache.wait_for(becomes("blocked"))
        assert scope.cancelled_caught


async def test_scenario_27_a_restart_evicts_a_lost_model_and_finds_a_lost_change(autojump_clock):
    source = ScriptedSource("prod", make_kinds())
    for each in (model(), model("old")):
        source.put("model", each.name, each, each.model_uuid)
    async with cachewatch.open_cache(source) as cache:
        await cache.ready()
        source.remove("model", "old", "uuid-old")
        source.put("application", "web", application(), SHOP)
        source.fail()
        await trio.sleep(1)
        [shop] = juju.ControllerView(cache).models()
        assert (len(source.attempts), shop.uuid, shop.applications()) == (2, SHOP, [application()])


async def test_scenario_28_restart_delays_double_to_the_cap_and_reset(autojump_clock):
    source = ScriptedSource("prod", make_kinds(), restart_min=2, restart_max=60)
    for _ in range(7):
        source.fail()
    async with cachewatch.open_cache(source) as cache:
        await cache.ready()
        source.fail()
        await trio.sleep(10)
    delays = [later - earlier for earlier, later in itertools.pairwise(source.attempts)]
    assert delays == pytest.approx([2, 4, 8, 16, 32, 60, 60, 2], rel=0.25)  # they have jitter


async def test_scenario_29_a_source_stopped_from_outside_ends_the_cache():
    with pytest.raises(cachewatch.SourceStopped, match="stopped"):
        async with pushed(model()) as prod:
            await prod.source.stop()
            await settle()


async def test_scenario_30_a_completed_branch_is_removed():
    delta = ["branch", "change", {"model-uuid": SHOP, "id": "1", "name": "try-1", "completed": 1_700_000_000}]
    async with pushed(model(), branch("1"), branch("2")) as prod:
        await prod.push(delta)
        assert prod.shop.branches() == [branch("2")]
        await prod.push(attrs.evolve(branch("2"), completed=at(0)))
        assert prod.shop.branches() == []


async def test_scenario_32_a_missing_dependency_or_a_bad_delay_is_named():
    for setting in ("restart_min", "restart_max"):
        for delay in (0, -1):
            with pytest.raises(cachewatch.ConfigError, match=f"{setting} is not valid"):
                juju.PushSource("prod", **{setting: delay})
    with pytest.raises(cachewatch.ConfigError, match="sources is not valid"):
        await cachewatch.open_cache().__aenter__()
