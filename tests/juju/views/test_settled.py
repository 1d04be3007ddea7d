"""`settled` ends only when it is true."""

import pytest
import trio

import cachewatch
from cachewatch import juju
from tests.support.juju.views import SHOP, application, at, machine, model, pushed, relation, unit

WEB = [model(), application(), unit(machine_id="0/lxd/0"), machine("0"), machine("0/lxd/0")]
LOG = [application("log", subordinate=True), relation("log:info", "web:info", "container")]


async def blockers(prod, *arguments, **options):
    """Empty if it settles."""
    try:
        await prod.cache.wait_for(juju.settled("shop", *arguments, **options), timeout=100)
    except cachewatch.WaitTimeout as timeout:
        return list(timeout.blockers)
    return []


@pytest.mark.parametrize(
    ("entities", "applications", "expected"),
    [
        ([], "web", 'there is no model "shop"'),
        ([model()], None, "model admin/shop has no applications with units"),
        ([model(), LOG[0]], None, "model admin/shop has no applications with units"),
        (WEB, ["web", "db"], 'there is no application "db"'),
        ([*WEB, unit("db/0")], None, 'there is no application "db"'),
        ([*WEB, application("db")], None, "application db has no units"),
        ([*WEB, LOG[0]], "log", "application log has no units"),
        (WEB, {"web": 2}, "application web has 1 unit, not 2"),
        ([*WEB, unit("web/1")], {"web": 1}, "application web has 2 units, not 1"),
        ([*WEB, application(scale=3)], {"web": 1}, "application web has 1 unit, but its scale is 3"),
        ([*WEB, model(type="caas"), application(scale=0)], None, "application web has 1 unit, but its scale is 0"),
        ([*WEB, application(min_units=2)], "web", "application web has 1 unit, but its minimum is 2"),
        ([*WEB, model(life="dying")], "web", "model admin/shop is dying"),
        ([*WEB, application(life="dying")], "web", "application web is dying"),
        ([*WEB, application(status="blocked: no db")], "web", "application web is blocked (no db)"),
        ([*WEB, unit("web/1", life="dying")], "web", "unit web/1 is dying"),
        ([*WEB, unit(status="maintenance: installing")], "web", "unit web/0 is maintenance (installing)"),
        ([*WEB, unit(agent="executing")], "web", "the agent of unit web/0 is executing"),
        ([*WEB, unit(status="unknown", agent="lost")], "web", "the agent of unit web/0 is lost"),
        ([*WEB, application(charm_url="ch:2")], "web", "unit web/0 has yet to upgrade from ch:amd64/web-1 to ch:2"),
        ([*WEB, machine("0", "down")], "web", "machine 0 is down"),
        ([*WEB, machine("0/lxd/0", life="dying")], "web", "machine 0/lxd/0 is dying"),
        ([*WEB, *LOG], "web", "unit web/0 has no log subordinate yet"),
        (
            [*WEB, application("log", subordinate=True, subordinate_to=("web",))],
            "web",
            "unit web/0 has no log subordinate yet",
        ),
        ([*WEB, *LOG, unit("log/0", principal="web/0"), unit("web/1")], "log", "unit web/1 has no log subordinate yet"),
        ([*WEB, *LOG, unit("log/0", "waiting", principal="web/0")], "web", "unit log/0 is waiting"),
    ],
)
async def test_what_keeps_a_model_from_settling_is_named(autojump_clock, entities, applications, expected):
    async with pushed(*entities) as prod:
        assert await blockers(prod, applications) == [expected]


@pytest.mark.parametrize(
    ("entities", "applications", "options"),
    [
        (WEB, None, {}),
        ([*WEB, LOG[0]], None, {}),
        ([*WEB, *LOG, unit("log/0", principal="web/0")], None, {}),
        ([*WEB, LOG[0], relation("log:db", "web:db")], "web", {}),
        ([*WEB, application("db")], {"web": 1, "db": 0}, {}),
        ([*WEB, application("db"), unit("db/0", "error"), machine("9", "error")], "web", {}),
        ([*WEB, *LOG, unit("log/0", principal="web/0"), unit("log/1", "error", principal="db/0")], "web", {}),
        ([*WEB, unit("web/1", "blocked")], "web", {"status": ["active", "blocked"]}),
        ([*WEB, unit(status="error")], "web", {"status": "error"}),
    ],
)
async def test_it_settles_after_the_quiet_period(autojump_clock, entities, applications, options):
    async with pushed(*entities) as prod:
        await trio.sleep(1000)  # the quiet before the wait does not count
        assert await blockers(prod, applications, **options) == []
        assert trio.current_time() == 1015


@pytest.mark.parametrize(
    ("failed", "message"),
    [
        (unit(status="error: hook failed"), "unit web/0 failed: error (hook failed)"),
        (unit("log/0", "error", principal="web/0"), "unit log/0 failed: error"),
        (machine("0/lxd/0", "error: no image"), "machine 0/lxd/0 failed: error (no image)"),
        (machine("0", "down", "provisioning error: quota"), "machine 0 failed: provisioning error (quota)"),
    ],
)
async def test_a_failure_ends_the_wait_at_once_unless_told_not_to(autojump_clock, failed, message):
    async with pushed(*WEB, failed) as prod:
        with pytest.raises(cachewatch.WaitFailed) as raised:
            await blockers(prod, "web")
        assert (str(raised.value), trio.current_time()) == (message, 0)
        assert await blockers(prod, "web", fail_fast=False) == [message]


async def test_a_failed_machine_without_units_ends_a_wait_for_the_whole_model(autojump_clock):
    async with pushed(*WEB, machine("9", "error")) as prod:
        with pytest.raises(cachewatch.WaitFailed, match="machine 9"):
            await blockers(prod)


@pytest.mark.parametrize("upset", ["flap", "disconnect", "merged hook", "new unit", "none"])
async def test_an_upset_restarts_the_quiet_period(autojump_clock, nursery, upset):
    async def disturb():
        await trio.sleep(10)
        if upset == "flap":
            await prod.push(unit(agent="executing"))
            await prod.push(unit())
        elif upset == "disconnect":
            await prod.source.fail("lost")
            await prod.source.snapshot(WEB)
        elif upset == "merged hook":  # it began and ended between two batches, or two polls
            await prod.push(unit(agent=juju.Status("idle", since=at(10))))
        elif upset == "new unit":
            await prod.push(unit("web/1"))
        else:
            await prod.push(unit(public_address="192.0.2.1"), unit("db/0", "waiting"))

    async with pushed(*WEB) as prod:
        nursery.start_soon(disturb)
        assert await blockers(prod, "web") == []
        assert trio.current_time() == pytest.approx(15 if upset == "none" else 25, abs=0.1)


async def test_the_longer_quiet_period_holds_and_the_result_says_when_agents_went_idle(autojump_clock):
    async with pushed(*WEB, unit(agent=juju.Status("idle", since=at(3)))) as prod:
        assert await prod.cache.wait_for(juju.settled("shop", quiet_for=0)) == {"web": {"web/0": at(3)}}
        await prod.cache.wait_for(juju.settled("shop", quiet_for="5s"), quiet_for=7)
        assert trio.current_time() == 7


async def test_a_unit_that_cannot_be_decoded_is_not_taken_for_settled(autojump_clock):
    async with pushed(*WEB) as prod:
        await prod.push(["unit", "change", {"model-uuid": SHOP, "name": "web/0", "workload-status": 7}])
        assert await blockers(prod, "web") == ["the latest state of unit web/0 could not be decoded"]


async def test_stale_data_neither_settles_nor_fails(autojump_clock):
    for entity in (unit(), unit(status="error")):
        async with pushed(*WEB, entity) as prod:
            await prod.source.fail("lost")
            assert await blockers(prod) == ["prod/main is stale (lost)"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"applications": []}, "at least one"),
        ({"applications": "web/0"}, "names of applications"),
        ({"applications": 3}, "names of applications"),
        ({"applications": {"web": -1}}, "0 or more units for web"),
        ({"applications": {"web": "2"}}, "0 or more units for web"),
        ({"status": "activ"}, 'did you mean "active"'),
        ({"status": []}, "one or more of"),
        ({"quiet_for": "soon"}, "quiet_for"),
    ],
)
def test_bad_arguments_are_refused_before_waiting(options, message):
    with pytest.raises(cachewatch.CachewatchError, match=message):
        juju.settled("shop", **options)


async def test_a_model_is_reviewed_again_only_when_it_has_changed():
    condition = juju.settled("shop")
    async with pushed(*WEB) as prod, pushed(*WEB[:2], unit(status="waiting"), *WEB[3:]) as other:
        first = condition(prod.cache)
        await prod.push(model("lab"), unit(model_uuid="uuid-lab", status="error"))
        assert first and condition(prod.cache) is first
        assert not condition(other.cache)
        for upset, repair in [(machine("0", "down"), machine("0")), (model(life="dying"), model())]:
            await prod.push(upset)
            assert not condition(prod.cache)
            await prod.push(repair)
            assert condition(prod.cache) == first
