"""A model that goes out of sight is forgotten and unknown; only a destroyed one is removed."""

import itertools
import os

import pytest
import trio

import cachewatch
from cachewatch import juju
from cachewatch.control import Control
from cachewatch.server import open_server
from cachewatch.testing import FakeJuju
from cachewatch.testing._controller import dial_in_memory
from tests.support.commands import cli
from tests.support.control.reconcilers import running
from tests.support.hosts import drain, names, story
from tests.support.juju.cache import feeds, synced
from tests.support.juju.fake import source_for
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
        with pytest.raises(cachewatch.WaitTimeout, match=f"{reason}.*leaving it out of the source's `models`"):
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


@pytest.mark.parametrize("version", ["2.9", "3.6", "4.0"])
async def test_a_model_that_the_user_never_saw_is_unknown_but_one_seen_to_go_is_gone(version):
    waits = [GONE[1], cachewatch.gone(juju.Model, name="shop")]
    async with FakeJuju(version) as fake:
        model = shop(fake)
        model.revoke("bob")
        fake.add_model("blog").grant("bob")
        async with (
            synced(fake, **BOB) as cache,
            open_server(cache, listen="127.0.0.1:0") as server,
            cachewatch.open_cache(cachewatch.UpstreamSource(server.url)) as replica,
        ):
            await replica.ready(timeout=60)
            for each, condition in itertools.product((cache, replica), waits):
                with pytest.raises(cachewatch.WaitTimeout, match="only the models that this user may see"):
                    await each.wait_for(condition, timeout=0.1)
            await cache.wait_for(cachewatch.gone(juju.Unit, scope="blog"), timeout=60)
            model.grant("bob")
            await replica.wait_for(cachewatch.any_of(juju.Unit, scope="shop"), timeout=60)
            fake.remove_model(model)
            for each, condition in itertools.product((cache, replica), waits):
                await each.wait_for(condition, timeout=10)


@pytest.mark.parametrize("via", ["api", "cli"])
@pytest.mark.parametrize(("user", "model", "code"), [("bob", "shop", 3), ("admin", "blog", 0)])
async def test_only_a_superuser_s_command_takes_an_unlisted_model_for_gone(via, user, model, code, tmp_path):
    async with FakeJuju() as fake:
        shop(fake).revoke("bob")
        fake.write_client_files(tmp_path, user=user)
        env = {"JUJU_DATA": str(tmp_path), "PATH": f"{fake.write_command(tmp_path).parent}:{os.environ['PATH']}"}
        flags = ("-m", model, "--juju", "fake", "--via", via, "--timeout", "5s" if code else "60s")
        result = await cli("wait", "gone", "units", "db/0", *flags, env=env, code=code)
    assert ("only the models that this user may see" in result.stderr) == bool(code)


async def test_a_model_that_is_left_out_of_models_is_given_up(tmp_path):
    async with FakeJuju() as fake:
        model = shop(fake)
        fake.add_model("blog").grant("bob")
        async with cachewatch.open_cache(source_for(fake, **BOB, poll_interval=0.05), state_dir=tmp_path) as cache:
            await cache.wait_for(cachewatch.any_of(juju.Unit), timeout=60)
            model.revoke("bob")
            await assert_unknown(cache, "revoked")
        async with cachewatch.open_cache(source_for(fake, **BOB, models=["blog"]), state_dir=tmp_path) as cache:
            await cache.wait_for(GONE[0], timeout=60)


@pytest.mark.parametrize(("version", "how"), [("3.6", "revoked"), ("4.0", "revoked"), ("2.9", "migrated")])
async def test_triggers_and_on_gone_act_only_once_the_model_is_destroyed(version, how, autojump_clock):
    control, pages, gone = Control(), [], []
    control.trigger(juju.Unit, where="workload_status.current=blocked", action="page", name="pager")

    @control.handler("page")
    async def page(job, context):
        pages.append(job.input["name"])

    @control.reconciler(juju.Unit)
    async def reconcile(key, context):
        pass

    @reconcile.on_gone
    async def clean_up(key, last, context):
        gone.append(key.name)

    async with FakeJuju(version) as fake, FakeJuju(version) as other:
        dial_in_memory(fake)
        dial_in_memory(other)
        (model := shop(fake)).set_status("db/0", "blocked")
        async with running(control, source_for(fake, **BOB)):
            await trio.sleep(30)
            assert pages == ["db/0"]
            model.revoke("bob") if how == "revoked" else fake.migrate_model(model, other)
            await trio.sleep(400)
            assert gone == []
            if how == "revoked":
                model.grant("bob")
                await trio.sleep(30)
                fake.remove_model(model)
                await trio.sleep(30)
                assert gone == ["db/0"]
            assert pages == ["db/0"]
