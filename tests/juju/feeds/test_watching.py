"""The watched source, over the real wire."""

import logging

import pytest
import trio
import trio.testing

import cachewatch
from cachewatch import juju
from cachewatch.testing import FakeJuju
from tests.support.hosts import drain, names, story
from tests.support.juju.cache import feeds, model_delta, synced, unit_delta
from tests.support.juju.fake import source_for
from tests.support.waiting import until


def shop(fake, units=3, name="shop"):
    model = fake.add_model(name)
    model.add_application("web", units=units, config={"token": "s3cret"})
    return model


def units(cache, **filters):
    return names(cache, juju.Unit, **filters)


async def error_of(cache, feed):
    return await until(lambda: feed in feeds(cache) and feeds(cache)[feed].error)


@pytest.mark.parametrize("version", ["2.9.22", "2.9", "3.5", "3.6"])
async def test_every_kind_arrives_and_goes(version):
    async with FakeJuju(version) as fake:
        model = shop(fake, 1)
        others = {"branch": "1", "annotation": "unit-web-0", "action": "2", "block": "3"}
        others |= {"offer": "db", "remote-application": "far"}
        for kind, name in others.items():
            model.add(kind, name)
        others |= {"relation": model.add_relation("web:peers"), "unit": "web/0", "machine": "0"}
        others |= {"application": "web", "charm": "ch:amd64/web-1"}
        async with synced(fake) as cache:
            assert set(feeds(cache)) == {"controller", "models"}
            for kind, name in others.items():
                assert cache.get(kind, name, scope="admin/shop").model_uuid == model.uuid
                model.remove(kind, name)
                await until(lambda kind=kind: not cache.list(kind))


async def test_controller_config_is_there_at_the_gate_and_is_refreshed():
    async with FakeJuju(name="first") as fake, cachewatch.open_cache(source_for(fake, poll_interval=0.02)) as cache:
        await cache.ready()
        controller = cache.get(juju.Controller, "controller")
        assert (controller.name, controller.uuid, controller.version) == ("first", fake.uuid, fake.version)
        fake.config["controller-name"] = "second"
        await until(lambda: cache.get(juju.Controller, "controller").name == "second")


async def test_the_gate_waits_for_the_whole_first_batch():
    async with FakeJuju() as fake, cachewatch.open_cache(source_for(fake)) as cache:
        shop(fake)
        with fake.faults.stall("Next") as stall:
            await stall.wait_for_hits()
            assert not cache.readiness()
            with pytest.raises(cachewatch.NotReady):
                cache.get(juju.Unit, "web/0")
        await cache.ready()
        assert len(units(cache)) == 3


async def test_a_unit_deleted_during_an_outage_goes_with_one_removed_and_the_rest_stays_readable():
    async with FakeJuju() as fake:
        model = shop(fake)
        async with synced(fake) as cache, cache.watch() as watch:
            await drain(watch)
            kept = cache.get(juju.Unit, "web/0")
            with fake.faults.outage():
                model.remove("unit", "web/1")
                await until(lambda: feeds(cache)["models"].restarts >= 3)
                assert units(cache) == ["web/0", "web/1", "web/2"]
                assert cache.list(juju.Unit).stale
            while cache.list(juju.Unit).stale:
                assert {"web/0", "web/2"} <= set(units(cache))
                assert len(cache.list(juju.Machine)) == 3
                await trio.lowlevel.checkpoint()
            assert story(await drain(watch)) == ["Removed web/1"]
            assert cache.get(juju.Unit, "web/0") is kept


async def test_a_model_deleted_during_an_outage_goes_children_first():
    async with FakeJuju() as fake:
        model = shop(fake, 1)
        async with synced(fake) as cache, cache.watch() as watch:
            await drain(watch)
            with fake.faults.outage():
                fake.remove_model(model)
            await until(lambda: cache.get(juju.Model, "shop") is None)
            gone = ["web/0", "0", "web", "ch:amd64/web-1", "shop"]
            assert story(await drain(watch)) == [f"Removed {name}" for name in gone]
            assert cache.count(juju.Unit, by="application") == {}


async def test_a_silent_connection_is_found_and_replaced():
    async with FakeJuju() as fake:
        model = shop(fake)
        async with synced(fake, idle_timeout=0.6) as cache:
            fake.faults.silence_connections()
            model.remove("unit", "web/1")
            await until(lambda: "web/1" not in units(cache))
            assert feeds(cache)["models"].restarts


@pytest.mark.parametrize("stage", ["connect", "handshake", "Login", "ControllerConfig", "WatchAllModels"])
async def test_a_stall_at_any_stage_ends_at_the_deadline(stage):
    async with FakeJuju() as fake, cachewatch.open_cache(source_for(fake, idle_timeout=0.4)) as cache:
        with fake.faults.stall(stage) as stall:
            await stall.wait_for_hits(2)
            assert any("idle_timeout" in (feed.error or "") for feed in feeds(cache).values())
        await cache.ready(timeout=60)


async def test_a_quiet_controller_that_answers_pings_causes_no_new_snapshot(mock_clock):
    async with FakeJuju() as fake, synced(fake, poll_interval="1h") as cache:
        for _ in range(20):
            await fake.wait_for_watchers()
            await trio.testing.wait_all_tasks_blocked()  # a jump during a write would pass its deadline
            seen = [feed.last_contact for feed in feeds(cache).values()]
            mock_clock.jump(30)
            while any(feed.last_contact in seen for feed in feeds(cache).values()):
                await trio.lowlevel.checkpoint()
        assert fake.calls["WatchAllModels"] == 1
        assert [feed.restarts for feed in feeds(cache).values()] == [0, 0]


@pytest.fixture
def mock_clock():
    return trio.testing.MockClock(rate=1)


async def test_a_stopped_or_unknown_watcher_is_replaced():
    async with FakeJuju() as fake:
        model = shop(fake)
        async with synced(fake) as cache:
            for count, fault in enumerate([fake.faults.stop_watchers, fake.faults.forget_watchers], 2):
                with fake.faults.stall("WatchAllModels") as stall:
                    fault()
                    await stall.wait_for_hits()
                    with pytest.raises(cachewatch.WaitTimeout):
                        await cache.wait_for(lambda reader: reader.get(juju.Unit, "web/0"), timeout=0)
                name = model.add_unit("web")
                await cache.wait_for(lambda reader, name=name: reader.get(juju.Unit, name), timeout=60)
                assert fake.calls["WatchAllModels"] == count


async def test_unknown_kinds_and_keys_are_passed_over_and_logged_once(caplog):
    caplog.set_level(logging.INFO, "cachewatch")
    async with FakeJuju() as fake:
        model = shop(fake)
        async with synced(fake) as cache:
            novelties = [["secret", "change", {"id": number}] for number in range(10_000)]
            fake.faults.send_deltas(*novelties, unit_delta("web/9", uuid=model.uuid, novel={"a": [1]}))
            await until(lambda: "web/9" in units(cache))
            assert feeds(cache)["models"].undecodable == {}
    assert caplog.text.count("'secret'") == 1


@pytest.mark.slow
async def test_an_80_mb_snapshot_syncs_and_a_lower_limit_is_named():
    async with FakeJuju() as fake:
        model = fake.add_model("big")
        model.add_application("web")
        for _ in range(800):
            model.add_unit("web", padding="x" * 100_000)
        async with synced(fake) as cache:
            assert len(units(cache)) == 800
        async with cachewatch.open_cache(source_for(fake, max_message_size="1MB")) as cache:
            error = await error_of(cache, "models")
            assert "1,000,000 bytes" in error
            assert "max_message_size" in error
            assert feeds(cache)["models"].restarts == 0


async def test_a_bad_entity_is_reported_by_key_and_keeps_its_last_value():
    async with FakeJuju() as fake:
        model = fake.add_model("shop", type="caas")
        model.add_application("web", units=1000)
        model.update("unit", "web/7", subordinate="no")
        async with synced(fake) as cache:
            assert len(units(cache)) == 999
            assert list(feeds(cache)["models"].undecodable) == [f"unit web/7 in {model.uuid}"]
            before = cache.get(juju.Unit, "web/8")
            model.update("unit", "web/8", life=5)
            model.update("unit", "web/7", subordinate=False)
            model.remove("unit", "web/9")
            fake.faults.drop_connections()
            await until(lambda: "web/9" not in units(cache))
            assert cache.get(juju.Unit, "web/8") is before
            assert "life" in feeds(cache)["models"].undecodable[f"unit web/8 in {model.uuid}"]
            model.update("unit", "web/8", life="alive")
            await until(lambda: not feeds(cache)["models"].undecodable)


@pytest.mark.slow
async def test_malformed_and_deeply_nested_items_harm_only_themselves():
    async with FakeJuju() as fake:
        model = shop(fake)
        deep = b'["unit","change",{"model-uuid":"%b","name":"web/0","x":%b}]' % (
            model.uuid.encode(),
            b"[" * 400_000 + b"]" * 400_000,  # more than the stack of any Python takes
        )
        async with synced(fake) as cache:
            fake.faults.send_deltas(deep, b'["unit",oops]', None, unit_delta("web/9", uuid=model.uuid))
            await until(lambda: "web/9" in units(cache))
            feed = feeds(cache)["models"]
            assert feed.undecodable[f"unit web/0 in {model.uuid}"] == "nested more than 64 levels deep"
            assert feed.restarts == 0


async def test_a_late_delta_does_not_bring_a_removed_model_back_but_a_migration_does():
    async with FakeJuju() as fake:
        model, other = shop(fake), shop(fake, 0, "other")
        async with synced(fake) as cache:
            fake.remove_model(model)
            await until(lambda: not units(cache))
            async with cache.watch() as watch:
                await drain(watch)
                fake.faults.send_deltas(model_delta(uuid=model.uuid), unit_delta("web/0", uuid=model.uuid))
                await fake.wait_for_calls("WatchAllModels", 2)
                await fake.wait_for_watchers()
                fake.faults.send_deltas(unit_delta("web/1", uuid=model.uuid))
                other.add("block", "1")
                await until(lambda: cache.list(juju.Block))
                assert story(await drain(watch)) == ["Added 1"]
            returned = fake.add_model("shop", uuid=model.uuid)
            returned.add_application("web", units=2)
            returned.update("model", model.uuid)  # now its children come before it
            await until(lambda: units(cache, scope="shop") == ["web/0", "web/1"])


async def test_an_ordinary_user_gets_a_watcher_for_each_model_as_they_come_and_go():
    async with FakeJuju() as fake:
        fake.add_user("bob", "builder")
        first, second = shop(fake, 1), shop(fake, 2, "second")
        first.grant("bob")
        async with synced(fake, user="bob", password="builder") as cache:
            assert set(feeds(cache)) == {"controller", "admin/shop"}
            second.grant("bob")
            await until(lambda: len(units(cache)) == 3)
            fake.remove_model(first)
            await until(lambda: names(cache, juju.Model) == ["second"])
            assert set(feeds(cache)) == {"controller", "admin/second"}
            assert len(units(cache)) == 2


async def test_a_failed_listing_evicts_no_model():
    async with FakeJuju() as fake:
        shop(fake)
        async with synced(fake, models=["shop"]) as cache:
            with fake.faults.fail("AllModels", "try later", "try again") as fault:
                await fault.wait_for_hits(3)
                assert len(cache.list(juju.Unit, scope="shop", fresh=True)) == 3


async def test_models_narrows_the_source_and_a_pattern_without_a_match_is_reported():
    async with FakeJuju() as fake:
        shop(fake, name="shop-1"), shop(fake, name="shop-2"), shop(fake, name="lab")
        async with synced(fake, models=["admin/shop-*", "typo"]) as cache:
            assert sorted(names(cache, juju.Model)) == ["shop-1", "shop-2"]
            assert "typo" in feeds(cache)["controller"].warning


async def test_a_controller_that_will_not_watch_all_models_is_watched_by_model():
    async with FakeJuju() as fake:
        shop(fake)
        with fake.faults.fail("WatchAllModels", "no", "not supported"):
            async with synced(fake) as cache:
                assert "admin/shop" in feeds(cache)
                assert len(units(cache)) == 3


async def test_watching_resumes_after_an_upgrade_in_progress():
    async with FakeJuju() as fake:
        model = shop(fake)
        async with synced(fake) as cache:
            with fake.faults.upgrade_in_progress():
                await until(lambda: any("upgrade in progress" in (feed.error or "") for feed in feeds(cache).values()))
                model.remove("unit", "web/0")
            await until(lambda: "web/0" not in units(cache))


async def test_no_secret_reaches_the_most_detailed_log(caplog):
    caplog.set_level(1)
    caplog.set_level(logging.WARNING, "cachewatch.testing")
    caplog.handler.setLevel(1)
    async with FakeJuju(password="hunter2") as fake:
        shop(fake)
        fake.config["caas-image-repo"] = '{"password": "s3cret"}'
        async with synced(fake) as cache:
            assert cache.get(juju.Application, "web").config == {"token": "s3cret"}
    assert '"token":"<redacted>"' in caplog.text
    assert "s3cret" not in caplog.text
    assert "hunter2" not in caplog.text


async def test_leaving_the_cache_closes_every_connection():
    async with FakeJuju() as fake:
        shop(fake)
        async with synced(fake, status_interval=0.01):
            await fake.wait_for_calls("FullStatus", 3)
        await until(lambda: fake.connections == 0)
