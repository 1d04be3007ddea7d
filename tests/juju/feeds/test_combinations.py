"""Juju through a replica, a warm start and a reload."""

import contextlib

import pytest

import cachewatch
from cachewatch import juju
from cachewatch.reading import engine_of
from cachewatch.server import open_server
from cachewatch.testing import FakeJuju
from tests.support.hosts import drain, names, story
from tests.support.juju.cache import feeds, synced, unit_delta
from tests.support.juju.fake import source_for
from tests.support.waiting import until

QUICK = {"poll_interval": 0.05, "restart_max": 0.05, "status_interval": "off"}


def shop(fake):
    model = fake.add_model("shop")
    model.add_application("web", units=2)
    return model


@contextlib.asynccontextmanager
async def replica_of(cache):
    async with (
        open_server(cache, listen="127.0.0.1:0") as server,
        cachewatch.open_cache(cachewatch.UpstreamSource(server.url)) as replica,
    ):
        await replica.ready(timeout=60)
        yield replica


async def test_settled_on_a_replica_counts_only_polls_begun_after_the_wait():
    async with FakeJuju("4.0") as fake:
        model = shop(fake)
        async with synced(fake, models=["shop"]) as cache, replica_of(cache) as replica:
            await replica.wait_for(juju.settled("shop", {"web": 2}, quiet_for=0.1), timeout=60)
            with fake.faults.stall("FullStatus") as stall:
                await stall.wait_for_hits()
                model.fail_hook("web/0")
                with pytest.raises(cachewatch.WaitTimeout, match="has not been polled since the wait began"):
                    await replica.wait_for(juju.settled("shop", quiet_for=0), timeout=0.2)
            with pytest.raises(cachewatch.WaitFailed, match="web/0"):
                await replica.wait_for(juju.settled("shop", quiet_for=0), timeout=60)


async def test_settled_on_a_replica_waits_for_a_unit_that_cannot_be_decoded():
    async with FakeJuju("3.6") as fake:
        model = shop(fake)
        async with synced(fake) as cache, replica_of(cache) as replica:
            fake.faults.send_deltas(unit_delta("web/0", uuid=model.uuid, life=7))
            await until(lambda: any(feed.undecodable or feed.warning for s in replica.health() for feed in s.feeds))
            with pytest.raises(cachewatch.WaitTimeout, match="unit web/0 could not be decoded"):
                await replica.wait_for(juju.settled("shop", quiet_for=0), timeout=0.1)


async def test_settled_waits_for_a_file_that_cannot_be_read(tmp_path):
    status = """{"model": {"name": "%s"}, "machines": {}, "applications": {"web": {"units": {"web/0":
        {"workload-status": {"current": "active"}, "juju-status": {"current": "idle"}}}}}}"""
    for name in ("shop", "other"):
        (tmp_path / f"{name}.json").write_text(status % name)
    async with cachewatch.open_cache(juju.FileSource(tmp_path, follow=True)) as cache:
        await cache.wait_for(juju.settled("shop", quiet_for=0), timeout=60)
        (tmp_path / "shop.json").write_text("ERROR connection refused\n")
        await until(lambda: feeds(cache)["directory"].undecodable)
        await cache.wait_for(juju.settled("other", quiet_for=0), timeout=60)
        with pytest.raises(cachewatch.WaitTimeout, match="could not be decoded"):
            await cache.wait_for(juju.settled("shop", quiet_for=0), timeout=0.1)


@pytest.mark.parametrize(("before", "after"), [("watch", "poll"), ("poll", "watch")])
async def test_a_switch_of_mode_across_a_warm_start_removes_only_what_has_gone(tmp_path, before, after):
    async with FakeJuju("3.6") as fake:
        model = shop(fake)
        async with cachewatch.open_cache(source_for(fake, mode=before, **QUICK), state_dir=tmp_path) as cache:
            await cache.wait_for(juju.settled("shop", quiet_for=0), timeout=60)
        model.remove("unit", "web/1")
        async with cachewatch.open_cache(source_for(fake, mode=after, **QUICK), state_dir=tmp_path) as cache:
            with fake.faults.stall("Login") as stall:
                assert cache.list(juju.Unit).stale and len(cache.list(juju.Unit)) == 2
                async with cache.watch([juju.Unit, juju.Charm, juju.Application]) as watch:
                    await drain(watch)
                    stall.clear()
                    await cache.wait_for(juju.settled("shop", {"web": 1}, quiet_for=0), timeout=60)
                    await until(lambda: bool(cache.list(juju.Charm)) == (after == "watch"))
                    assert [line for line in story(await drain(watch)) if "Removed" in line] == ["Removed web/1"]


async def test_what_status_told_goes_when_it_is_no_longer_read():
    async with FakeJuju("3.6") as fake:
        model = shop(fake)
        model.set_lost("web/0")
        async with synced(fake, status_interval=0.05) as cache:
            await until(lambda: cache.get(juju.Unit, "web/0").agent_status.current == "lost")
            await engine_of(cache).set_sources([source_for(fake, **QUICK)])
            await until(lambda: not cache.list(juju.Unit).stale)
            unit = cache.get(juju.Unit, "web/0")
            assert (unit.leader, unit.agent_status.current) == (None, "idle")


async def test_a_watcher_of_all_models_does_not_depend_on_the_list_of_them():
    async with FakeJuju("3.6") as fake:
        shop(fake)
        async with cachewatch.open_cache(source_for(fake, **QUICK | {"status_interval": 0.05})) as cache:
            with fake.faults.fail("AllModels", "boom"):
                await until(lambda: feeds(cache)["controller"].error or feeds(cache)["controller"].warning)
                assert "boom" in feeds(cache)["controller"].warning
                await cache.ready(timeout=60)
                assert names(cache, juju.Unit) == ["web/0", "web/1"]
            await until(lambda: cache.get(juju.Unit, "web/0").leader and not feeds(cache)["controller"].warning)


async def test_a_list_of_what_a_poll_cannot_see_says_that_it_is_incomplete():
    async with FakeJuju("4.0") as fake:
        shop(fake)
        async with synced(fake) as cache, replica_of(cache) as replica:
            for reader in (cache, replica):
                assert reader.list(juju.Charm, scope="shop").incomplete == ("prod/admin/shop",)
                assert reader.list(juju.Annotation).incomplete == ("prod/admin/controller", "prod/admin/shop")
                assert reader.list(juju.Unit).incomplete == reader.list(juju.Controller).incomplete == ()
