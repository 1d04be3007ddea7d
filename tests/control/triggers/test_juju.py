import pytest
import trio

from cachewatch.control import Control, open_control
from cachewatch.testing import FakeJuju
from tests.support.juju.fake import source_for
from tests.support.waiting import until


@pytest.mark.parametrize("mode", ["poll", "watch"])
@pytest.mark.parametrize("scope", [None, "shop"])
async def test_an_occurrence_ends_with_its_model_and_a_successor_has_its_own(tmp_path, mode, scope):
    control, pages = Control(), []
    control.trigger("unit", scope=scope, where="workload_status.current=error", action="page")

    @control.handler("page")
    async def page(job, context):
        pages.append(job.input["scope"])

    async with FakeJuju("3.6") as fake:
        source = source_for(fake, mode=mode, poll_interval=0.05, status_interval="off")
        async with open_control(control, source, store=tmp_path / "store.db") as cache:
            await cache.ready()
            for _ in range(2):
                shop = fake.add_model("shop")
                shop.add_application("mysql", units=1)
                shop.fail_hook("mysql/0")
                with trio.fail_after(20):
                    await until(lambda uuid=shop.uuid: uuid in pages and cache.list("occurrence"))
                    fake.remove_model(shop)
                    await until(lambda: not cache.list("occurrence"))
    assert len(pages) == 2


@pytest.mark.parametrize("mode", ["poll", "watch"])
async def test_a_model_that_went_while_no_daemon_ran_has_recovered_and_one_no_longer_watched_has_not(tmp_path, mode):
    control, told = Control(), []
    control.trigger("unit", where="workload_status.current=error", action="page", resolved="calm")

    async def tell(job, context):
        told.append((job.action, job.input["scope_name"].rpartition("/")[2]))

    control.handler("page")(tell), control.handler("calm")(tell)

    async def run(models, count):
        source = source_for(fake, mode=mode, poll_interval=0.05, status_interval="off", models=models)
        async with open_control(control, source, store=tmp_path / "store.db") as cache:
            await cache.ready()
            with trio.fail_after(20):
                await until(lambda: len(told) >= count and not cache.list("job"))
            return len(await control.store.list("occurrence"))

    async with FakeJuju("3.6") as fake:
        models = [fake.add_model(name) for name in ("shop", "dropped", "kept")]
        for model in models:
            model.add_application("mysql", units=1)
            model.fail_hook("mysql/0")
        await run(["shop", "dropped", "kept"], 3)
        fake.remove_model(models[0])
        assert await run(["shop", "kept"], 4) == 2
    assert told[3:] == [("calm", "shop")]
