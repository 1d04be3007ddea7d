"""Views and waits on watched, polled and saved Juju data."""

import pytest
import trio

import cachewatch
from cachewatch import juju
from cachewatch.server import open_server
from cachewatch.testing import FakeJuju
from tests.support.data import capture
from tests.support.juju.cache import feeds, synced
from tests.support.waiting import until

both_modes = pytest.mark.parametrize("version", ["3.6", "4.0"])


def shop_in(fake, **fields):
    shop = fake.add_model("shop")
    shop.add_application("web", units=2, **fields)
    return shop


async def blockers(cache, condition):
    """What the wait reports once it is looking at live data."""
    found = []
    with trio.CancelScope() as scope:

        def note(blockers):
            if not any("has not been polled" in blocker for blocker in blockers):
                found.extend(blockers)
                scope.cancel()

        await cache.wait_for(condition, timeout=60, on_progress=note)
    return found


@both_modes
@pytest.mark.parametrize(("agent", "status"), [("web/1", "lost"), ("0", "down")])
async def test_down_or_lost_makes_a_model_red(version, agent, status):
    async with FakeJuju(version) as fake:
        shop = shop_in(fake)
        async with synced(fake, status_interval=0.05) as cache:
            view = juju.ControllerView(cache).model("shop")
            assert view.summary().status == "green"
            shop.set_lost(agent)
            await cache.wait_for(lambda _: view.summary().status == "red", timeout=60)
            assert (agent, status) in [(message.agent, message.status) for message in view.summary().messages]
            shop.set_lost(agent, False)
            await cache.wait_for(lambda _: view.summary().status == "green", timeout=60)


async def test_asking_for_config_that_was_refused_is_a_clear_error():
    async with FakeJuju("4.0") as fake:
        fake.faults.fail("ModelGet", "no"), fake.faults.fail("CharmConfig", "no")
        shop_in(fake)
        async with synced(fake) as cache:
            view = juju.ControllerView(cache).model("shop")
            watchers = (view.watch_config(), view.watch_config(application="web"), view.watch_unit_config("web/0"))
            reads = (view.config, lambda: view.config("web"), lambda: view.unit_config("web/0"))
            for ask in (*reads, *(watcher.__enter__ for watcher in watchers)):
                with pytest.raises(juju.ConfigUnavailable, match=r"source prod does not report the config.*polled"):
                    ask()
            assert view.annotations() is view.summary().annotations is None


async def test_after_an_upgrade_to_polling_watchers_go_on():
    async with FakeJuju("3.6") as fake:
        shop = shop_in(fake, config={"port": 80}, defaults={"debug": False})
        async with synced(fake) as cache:
            view = juju.ControllerView(cache).model("shop")
            assert view.unit_config("web/0") == {"debug": False, "port": 80}
            async with view.watch_config(application="web") as config, view.watch_machines() as machines:
                assert (await anext(config), await anext(machines)) == ({"port": 80}, {"0", "1"})
                fake.upgrade("4.0")
                await fake.wait_for_calls("CharmConfig")
                shop.update("application", "web", config={"port": 81})
                assert await anext(config) == {"port": 81}
                assert view.unit_config("web/0") == {"debug": False, "port": 81}
                assert view.annotations() is None
                shop.add_machine()
                assert await anext(machines) == {"2"}
                fake.remove_model(shop)
                assert await anext(machines, "ended") in ("ended", {"0", "1", "2"})
                assert await anext(machines, "ended") == "ended"


@both_modes
async def test_a_summary_watcher_follows_models_as_they_come_and_go(version):
    async with (
        FakeJuju(version) as fake,
        synced(fake) as cache,
        juju.ControllerView(cache).watch_summaries() as watcher,
    ):
        assert [summary.name for summary in await anext(watcher)] == ["controller"]
        shop = shop_in(fake)
        assert [(each.name, each.unit_count, each.status) for each in await anext(watcher)] == [("shop", 2, "green")]
        shop.fail_hook("web/1")
        assert [summary.status for summary in await anext(watcher)] == ["red"]
        fake.remove_model(shop)
        assert await anext(watcher) == [juju.Summary(source="prod", uuid=shop.uuid, removed=True)]


async def test_one_failing_polled_model_is_stale_alone():
    async with FakeJuju("4.0") as fake:
        shop = shop_in(fake)
        async with synced(fake) as cache:
            with fake.faults.fail("FullStatus", "boom", model=shop):
                await until(lambda: feeds(cache)["admin/shop"].state != "live")
                summaries = juju.ControllerView(cache).summaries()
                assert {each.name: each.stale for each in summaries} == {"shop": True, "controller": False}
                assert summaries.stale


@both_modes
async def test_settled_follows_a_deployment(version):
    async with FakeJuju(version) as fake, synced(fake) as cache:
        condition = juju.settled("shop", ["web"], quiet_for=0.1)
        assert await blockers(cache, condition) == ['there is no model "shop"']
        shop = fake.add_model("shop")
        shop.add_application("web")
        shop.add_application("log", subordinate=True)
        shop.add_relation("log:info", "web:info")

        async def blocked_by(*expected):
            with trio.fail_after(60):
                while await blockers(cache, condition) != list(expected):
                    await trio.sleep(0.01)

        await blocked_by("application web has no units")
        shop.add_unit("web")
        await blocked_by("unit web/0 has no log subordinate yet")
        shop.add_unit("log", principal="web/0", agent="executing")
        await blocked_by("the agent of unit log/0 is executing")
        shop.set_agent_status("log/0", "idle")
        assert set((await cache.wait_for(condition, timeout=60))["web"]) == {"web/0", "log/0"}
        shop.fail_hook("log/0", "start")
        with pytest.raises(cachewatch.WaitFailed, match=r'unit log/0 failed.*hook failed: "start"'):
            await cache.wait_for(juju.settled("shop", quiet_for="1h"), timeout=60)


@pytest.mark.parametrize("on_replica", [False, True])
async def test_on_a_polled_feed_what_was_settled_before_the_wait_does_not_count(on_replica):
    async with FakeJuju("4.0") as fake:
        shop = shop_in(fake)
        async with (
            synced(fake, poll_interval=0.3) as main,
            open_server(main, listen="127.0.0.1:0") as server,
            cachewatch.open_cache(cachewatch.UpstreamSource(server.url)) as replica,
        ):
            cache = replica if on_replica else main
            await cache.wait_for(juju.settled("shop", quiet_for=0), timeout=60)
            shop.set_agent_status("web/0", "executing")  # as after `juju config`; the cache has yet to hear of it
            assert await blockers(cache, juju.settled("shop", quiet_for=0)) == ["the agent of unit web/0 is executing"]


@pytest.mark.parametrize("fault", ["stop_watchers", "forget_watchers"])
async def test_no_wait_succeeds_while_the_watcher_is_lost(fault):
    async with FakeJuju() as fake:
        shop = shop_in(fake)
        async with synced(fake) as cache:
            await fake.wait_for_watchers()
            with fake.faults.stall("WatchAllModels") as stall:
                getattr(fake.faults, fault)()
                await stall.wait_for_hits(1)
                shop.set_status("web/0", "blocked")
                for condition in (juju.settled("shop", quiet_for=0), cachewatch.all_of(juju.Unit, scope="shop")):
                    [blocker] = await blockers(cache, condition)
                    assert blocker.startswith("prod/models is ")
            await cache.wait_for(juju.settled("shop", status=["active", "blocked"], quiet_for=0), timeout=60)
            assert cache.get(juju.Unit, "web/0").workload_status.current == "blocked"


@both_modes
async def test_at_least_one_succeeds_while_all_waits(version):
    async with FakeJuju(version) as fake:
        shop = shop_in(fake)
        shop.add_application("db", units=1)
        for name in ("web/0", "web/1"):
            shop.set_status(name, "waiting")
        async with synced(fake) as cache:
            web, active = {"scope": "shop", "where": "application=web"}, "workload_status.current=active"
            one, every = cachewatch.at_least(1, juju.Unit, active, **web), cachewatch.all_of(juju.Unit, active, **web)
            assert await blockers(cache, one) and await blockers(cache, every)
            shop.set_status("web/0", "active")
            assert [unit.name for unit in await cache.wait_for(one, timeout=60)] == ["web/0"]
            assert await blockers(cache, every) == ["unit web/1 in admin/shop: workload_status.current is waiting"]


@pytest.mark.parametrize(
    ("path", "colour", "trouble"),
    [
        ("fullstatus/dashboard-empty-2.8.3.json", "green", None),
        ("fullstatus/dashboard-hook-error-2.8.3.json", "red", "error"),
        ("fullstatus/dashboard-lost-agents-2.5.4.json", "red", "lost"),
        ("fullstatus/dashboard-provisioning-errors-2.3.8.json", "red", "provisioning error"),
    ],
)
async def test_the_colour_of_captured_models(path, colour, trouble):
    async with cachewatch.open_cache(juju.FileSource(capture(path))) as cache:
        await cache.ready()
        [summary] = juju.ControllerView(cache).summaries()
    assert summary.status == colour
    assert trouble in ([message.status for message in summary.messages] or [None])
