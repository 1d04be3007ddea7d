import pytest
import trio

from cachewatch.control import Control, open_control
from cachewatch.testing import FakeJuju
from tests.support.juju_fake import source_for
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
