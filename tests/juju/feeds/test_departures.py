"""A model that goes out of sight is forgotten and unknown; only a destroyed one is removed."""

import pytest

import cachewatch
from cachewatch import juju
from cachewatch.server import open_server
from cachewatch.testing import FakeJuju
from tests.support.hosts import drain, names, story
from tests.support.juju_cache import feeds, synced
from tests.support.juju_fake import source_for
from tests.support.waiting import until

BOB = {"user": "bob", "password": "secret"}
GONE = [cachewatch.gone(juju.Unit, name="db/0"), cachewatch.gone(juju.Unit, name="db/0", scope="shop")]
LOST = "admin/shop (out of sight)"


def shop(fake):
    fake.add_user("bob", "secret")
    model = fake.add_model("shop")
    model.add_application("db", units=1)
    model.grant("bob")
    return model


async def assert_unknown(cache, reason):
    await until(lambda: any(feed.error for source in cache.health() for feed in source.feeds if feed.name == LOST))
    for condition in GONE:
        with pytest.raises(cachewatch.WaitTimeout, match=reason):
            await cache.wait_for(condition, timeout=0.1)


@pytest.mark.parametrize("version", ["3.6", "4.0"])
async def test_revoked_access_is_unknown_on_a_replica_too_until_it_is_given_back(version):
    async with FakeJuju(version) as fake:
        model = shop(fake)
        async with (
            synced(fake, **BOB) as cache,
            open_server(cache, listen="127.0.0.1:0") as server,
            cachewatch.open_cache(cachewatch.UpstreamSource(server.url)) as replica,
        ):
            await replica.ready(timeout=60)
            async with cache.watch(juju.Unit) as here, replica.watch(juju.Unit) as there:
                await drain(here), await drain(there)
                model.revoke("bob")
                for each, watch in ((cache, here), (replica, there)):
                    await assert_unknown(each, "revoked")
                    assert story(await drain(watch)) == ["Forgotten db/0"]
            model.grant("bob")
            await replica.wait_for(cachewatch.all_of(juju.Unit), timeout=60)
            model.revoke("bob")
            await assert_unknown(replica, "revoked")
            fake.remove_model(model)
            await replica.wait_for(GONE[0], timeout=60)


async def test_revoked_access_is_unknown_through_the_command(tmp_path):
    async with FakeJuju() as fake:
        model = shop(fake)
        fake.write_client_files(tmp_path, user="bob", password=False)
        settings = {"juju_data": tmp_path, "juju_binary": fake.write_command(tmp_path), "poll_interval": 0.1}
        async with cachewatch.open_cache(juju.Source.from_client_files(fake.name, **settings)) as cache:
            await cache.wait_for(cachewatch.any_of(juju.Unit), timeout=60)
            model.revoke("bob")
            await assert_unknown(cache, "nothing is known of this model")


@pytest.mark.parametrize("options", [{}, BOB, {"mode": "poll"}], ids=["all", "each", "poll"])
@pytest.mark.parametrize("migrates", [True, False])
async def test_a_migration_is_told_from_a_destruction(options, migrates):
    async with FakeJuju() as fake, FakeJuju() as other:
        model = shop(fake)
        async with synced(fake, **options) as cache, cache.watch(juju.Unit) as watch:
            await drain(watch)
            if migrates:
                fake.migrate_model(model, other)
                await assert_unknown(cache, "migrated")
            else:
                fake.remove_model(model)
                await cache.wait_for(GONE[0], timeout=60)
            assert story(await drain(watch)) == ["Forgotten db/0" if migrates else "Removed db/0"]


@pytest.mark.parametrize("options", [{}, BOB, {"mode": "poll"}], ids=["all", "each", "poll"])
async def test_a_model_that_left_during_a_restart_stays_unknown_through_the_next(options, tmp_path):
    async with FakeJuju() as fake, FakeJuju() as other:
        model = shop(fake)
        async with cachewatch.open_cache(source_for(fake, **options), state_dir=tmp_path) as cache:
            await cache.wait_for(cachewatch.any_of(juju.Unit), timeout=60)
        fake.migrate_model(model, other)
        for _ in range(2):
            async with cachewatch.open_cache(source_for(fake, **options), state_dir=tmp_path) as cache:
                await assert_unknown(cache, "migrated")


async def test_a_model_stays_while_a_login_cannot_tell():
    async with FakeJuju() as fake:
        model = shop(fake)
        async with synced(fake, mode="poll") as cache:
            with fake.faults.fail("Login", "boom"):
                fake.remove_model(model)
                assert "boom" in await until(lambda: feeds(cache)["controller"].warning)
                assert names(cache, juju.Unit) == ["db/0"]
            await cache.wait_for(GONE[0], timeout=60)
