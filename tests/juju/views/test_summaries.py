"""Summaries and their watcher. The numbered scenarios restate the tests of Juju's own model cache."""

import attrs
import pytest
import trio
from hypothesis import given, settings, strategies as st

import cachewatch
from cachewatch import juju
from cachewatch.juju._kinds import make_kinds
from cachewatch.reading import engine_of
from cachewatch.testing import ScriptedSource
from tests.support.hosts import settle
from tests.support.juju.views import SHOP, application, heard, machine, model, pushed, relation, series, unit

REMOVED = juju.Summary(source="prod", uuid=SHOP, removed=True)


@pytest.mark.parametrize(
    ("entity", "colour"),
    [
        *((unit(status=word), "green") for word in ("active", "waiting", "maintenance")),
        (machine(agent="pending", instance="allocating"), "green"),
        (unit(status="blocked"), "yellow"),
        (unit(agent="error"), "red"),
        (unit(status="unknown", agent="lost"), "red"),
        (machine(agent="error"), "red"),
        (machine(agent="down"), "red"),
        (machine(agent="pending", instance="provisioning error"), "red"),
    ],
)
async def test_the_colour_of_a_model(entity, colour):
    async with pushed(model()) as prod:
        assert prod.shop.summary().status == "green"
        await prod.push(entity)
        assert (prod.shop.summary().status, len(prod.shop.summary().messages)) == (colour, colour != "green")
        await prod.remove(entity)
        assert prod.shop.summary().status == "green"


async def test_q1_a_failed_hook_makes_a_model_red_and_blocked_units_stay_listed():
    troubled = [unit("web/0", "error: hook failed"), unit("db/0", "blocked: no disk"), machine("3", "down")]
    async with pushed(model(), troubled[0]) as prod:
        assert prod.shop.summary().status == "red"
        await prod.push(*troubled)
        assert [attrs.astuple(message) for message in prod.shop.summary().messages] == [
            ("3", "down", ""),
            ("db/0", "blocked", "no disk"),
            ("web/0", "error", "hook failed"),
        ]


async def test_a_summary_counts_and_hashes_what_the_model_holds():
    shop = model(cloud="aws", cloud_region="eu", user_permissions={"zoe": "admin", "bob": "read", "amy": "admin"})
    entities = [shop, machine(), machine("0/lxd/0"), machine("0/lxd/1"), application(), unit(), relation()]
    async with pushed(*entities) as prod:
        [summary] = prod.controller.summaries()
    assert summary == juju.Summary(
        source="prod",
        uuid=SHOP,
        owner="admin",
        name="shop",
        admins=("amy", "zoe"),
        status="green",
        annotations={},
        cloud="aws",
        region="eu",
        machine_count=1,
        container_count=2,
        application_count=1,
        unit_count=1,
        relation_count=1,
    )
    assert attrs.evolve(summary, controller="other").hash == summary.hash != attrs.evolve(summary, unit_count=2).hash


async def test_scenario_23_a_users_watcher_follows_their_access():
    async with pushed(model(user_permissions={})) as prod, prod.controller.watch_summaries(user="Bob") as watcher:
        assert await heard(watcher) == [[]]
        await prod.push(model(user_permissions={"bob": "read"}))
        assert await heard(watcher) == [[prod.shop.summary()]] == [prod.controller.summaries(user="BOB")]
        await prod.push(model(user_permissions={"amy": "read"}))
        assert await heard(watcher) == [[REMOVED]]


async def test_summaries_for_a_user_need_a_source_that_knows_permissions():
    async with pushed(model()) as prod:
        with pytest.raises(cachewatch.BadQuery, match="who may see"):
            prod.controller.summaries(user="bob")
        with pytest.raises(cachewatch.BadQuery, match="who may see"):
            await prod.controller.watch_summaries(user="bob").__aenter__()


async def test_scenario_24_unread_summaries_merge_per_model_in_their_first_position():
    async with pushed(model(), model("lab")) as prod, prod.controller.watch_summaries() as watcher:
        await heard(watcher)
        for entity in (unit("web/0"), unit(model_uuid="uuid-lab"), unit("web/1"), model("brief"), unit("web/2")):
            await prod.push(entity)
        await prod.remove(model("brief"))
        [event] = await heard(watcher)
        assert [(summary.name, summary.unit_count) for summary in event] == [("shop", 3), ("lab", 1)]
        await prod.remove(model())
        assert await heard(watcher) == [[REMOVED]]
    assert not engine_of(prod.cache).listeners


async def test_scenario_25_a_change_that_leaves_the_summary_equal_is_not_told():
    async with pushed(model(), unit()) as prod, prod.controller.watch_summaries() as watcher:
        await heard(watcher)
        await prod.push(unit(status="maintenance"), model(config={"a": 1}))
        await prod.source.set_controller_config({"controller-name": "renamed"})
        assert await heard(watcher) == []


async def test_q5_a_relation_refreshes_the_summary():
    async with pushed(model()) as prod, prod.controller.watch_summaries() as watcher:
        await heard(watcher)
        for change, count in ((prod.push, 1), (prod.remove, 0)):
            await change(relation())
            assert [summary.relation_count for [summary] in await heard(watcher)] == [count]


class Stepwise(cachewatch.Source):
    """Hands its sink to the test, which can then stop between mark and sweep."""

    def __init__(self):
        super().__init__("prod")
        self.kinds = make_kinds()
        self.translate = juju.PushSource("unused").translate

    async def watch(self, sink):
        self.sink = sink
        with sink.resting():
            await trio.sleep_forever()


async def test_scenario_26_and_q9_summaries_wait_for_the_sweep(autojump_clock):
    async with cachewatch.open_cache(source := Stepwise()) as cache:
        controller = juju.ControllerView(cache)
        async with controller.watch_summaries() as early:
            assert await heard(early) == []
            await source.sink.snapshot([model(), model("lab"), unit("old/0", "error")])
            assert [[summary.status for summary in event] for event in await heard(early)] == [["green", "red"]]
            await source.sink.begin_snapshot()
            await source.sink.send([model(), model("lab"), unit("web/0")])
            await source.sink.flush()
            async with controller.watch_summaries() as late:
                assert await heard(early) == await heard(late) == []
                assert early.stale and late.stale
                await source.sink.end_snapshot()
                lab, shop = controller.summaries()
                assert (shop.status, shop.unit_count) == ("green", 1)
                assert (await heard(early), await heard(late)) == ([[shop]], [[lab, shop]])


async def test_an_optional_source_that_fails_does_not_hold_up_the_first_summaries(autojump_clock):
    flaky, absent = (ScriptedSource(name, make_kinds(), required=False) for name in ("flaky", "absent"))
    flaky.put("model", "lab", model("lab"), "uuid-lab")
    with absent.outage():
        async with cachewatch.open_cache(prod := juju.PushSource("prod"), flaky, absent) as cache:
            await prod.snapshot([model()])
            await settle()
            watcher = juju.ControllerView(cache).watch_summaries()
            with flaky.outage():
                await settle()
                [first] = await heard(await watcher.__aenter__())
            assert [(summary.name, summary.stale) for summary in first] == [("lab", True), ("shop", False)]
            assert (first.stale, first.incomplete) == (True, ("absent/main",))
            assert [(summary.name, summary.stale) for summary in await anext(watcher)] == [("lab", False)]


async def test_the_first_event_is_whole_however_many_slices_it_takes(monkeypatch):
    monkeypatch.setattr("cachewatch.juju.views._summaries.SLICE_SECONDS", 0.0002)
    monkeypatch.setattr("cachewatch.juju.views._data.SLICE_SECONDS", 0)
    async with pushed(*(model(f"m{n}") for n in range(200))) as prod, prod.controller.watch_summaries() as watcher:
        first = await anext(watcher)
        assert (len(first), first) == (200, prod.controller.summaries())


_UNITS = st.builds(
    unit,
    st.sampled_from(["web/0", "web/1", "db/0"]),
    st.sampled_from(["active", "blocked: a", "blocked: b", "error"]),
    st.sampled_from(["idle", "lost"]),
)
_MACHINES = st.builds(machine, st.sampled_from(["0", "0/lxd/0", "1"]), st.sampled_from(["started", "down"]))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.booleans(), _UNITS | _MACHINES), max_size=15))
def test_kept_counts_equal_counts_made_afresh(steps):
    def answers(prod):
        units = series(prod.cache, "cachewatch_juju_application_units", "application", "status")
        machines = series(prod.cache, "juju_cache_machines", "agent_status")
        return prod.shop.summary(), prod.shop.application_status("web"), units, machines

    async def play():
        async with pushed(model(), application()) as kept:
            for put, entity in steps:
                answers(kept)
                await (kept.push if put else kept.remove)(entity)
            async with pushed(model(), application(), *kept.shop.units(), *kept.shop.machines()) as afresh:
                assert answers(kept) == answers(afresh)

    trio.run(play)
