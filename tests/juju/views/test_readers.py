"""Views over HTTP, on a replica and on a threaded handle."""

import asyncio
import contextlib
import json

import jsonschema
import pytest
import trio

import cachewatch
from cachewatch import juju
from cachewatch.server import open_server
from cachewatch.server._page_routes import description
from tests.support.daemon import fetch_async
from tests.support.juju.views import SHOP, application, charm, machine, model, pushed, relation, series, unit
from tests.support.served import served

SECRET = {"password": "hunter2"}
ENTITIES = [model(config=SECRET), application(config=SECRET), charm(**SECRET), unit(), machine(), relation()]


@contextlib.asynccontextmanager
async def serving(*entities):
    async with pushed(*entities) as prod, open_server(prod.cache, listen="127.0.0.1:0") as server:
        prod.url = server.url
        prod.get = lambda path: fetch_async(server.url, path)
        yield prod


@contextlib.asynccontextmanager
async def replica_of(prod, **options):
    async with cachewatch.open_cache(cachewatch.UpstreamSource(prod.url, **options)) as replica:
        await replica.ready(timeout=60)
        yield replica


def check_shape(document, name):
    components = description()["components"]
    jsonschema.validate(document, {**components["schemas"][name], "components": components})


async def test_the_routes_give_what_the_views_do_without_secrets():
    units = [unit(f"web/{number}", "blocked: no db") for number in range(1, 450)]
    async with serving(*ENTITIES, *units, model("lab")) as prod:
        answers = [await prod.get(path) for path in ("/v1/report", "/v1/summaries", "/metrics")]
        assert not any("hunter2" in answer.text for answer in answers)
        report, summaries = answers[0].json(), answers[1].json()
        assert report["models"] == json.loads(json.dumps(prod.controller.report()))
        assert [item["hash"] for item in summaries["items"]] == [each.hash for each in prod.controller.summaries()]
        assert summaries["items"][1]["messages"][0] == {"agent": "web/1", "status": "blocked", "message": "no db"}
        assert set(summaries["items"][0]) == set(description()["components"]["schemas"]["Summary"]["properties"])
        check_shape(report, "Report")
        check_shape(summaries, "Summaries")
        await prod.push(model(config={"password": "other"}))
        assert (await prod.get("/v1/summaries")).json()["items"] == summaries["items"]


@pytest.mark.parametrize(("path", "key"), [("/v1/summaries", "items"), ("/v1/report", "models")])
async def test_the_routes_filter_and_flag_like_every_other_read(path, key):
    async with served([], others=[juju.PushSource("prod")]) as server:
        assert (await server.get(path)).json()["error"]["code"] == "not_ready"
    async with served([]) as server:
        assert not (await server.get(path)).json()[key]
    async with serving(model(), model("lab")) as prod:
        for query, count in [("", 2), ("scope=admin/lab", 1), ("scope=none", 0), ("source=prod&fresh", 2)]:
            answer = (await prod.get(f"{path}?{query}")).json()
            assert (len(answer[key]), answer["stale"], answer["incomplete"]) == (count, False, [])
        for query in ("source=prd", "model=lab", "user=bob"):
            assert (await prod.get(f"{path}?{query}")).status == 400
        await prod.source.fail("lost")
        assert (await prod.get(path)).json()["stale"]
        assert (await prod.get(f"{path}?fresh")).status == 503


async def test_a_replica_has_the_same_views_and_hears_that_a_secret_changed():
    async with serving(*ENTITIES) as prod, replica_of(prod) as replica:
        controller = juju.ControllerView(replica, "upstream")
        shop = await controller.wait_for_model("shop", timeout=60)
        assert (controller.summaries(), controller.report()) == (prod.controller.summaries(), prod.controller.report())
        assert series(replica, "cachewatch_juju_application_status", "source", "status") == {"prod active": 1}
        assert await replica.wait_for(juju.settled("shop", quiet_for=0), timeout=60)
        async with (
            shop.watch_config(application="web") as config,
            shop.watch_unit_config("web/0") as hashes,
            controller.watch_summaries() as summaries,
        ):
            _, before, _ = [await anext(watcher) for watcher in (config, hashes, summaries)]
            await prod.push(application(config={"password": "other"}), unit(status="error"))
            assert await anext(config) == shop.unit_config("web/0") == {"password": "<redacted>"}
            assert await anext(hashes) != before
            assert [summary.status for summary in await anext(summaries)] == ["red"]
            await prod.source.fail("lost")
            with trio.fail_after(60):
                while not shop.stale:
                    await trio.sleep(0.01)
            assert config.stale and summaries.stale and controller.summaries()[0].stale


async def test_a_replica_without_units_does_not_call_a_model_green():
    async with (
        serving(model(), application(), unit(status="error")) as prod,
        replica_of(prod, kinds=["model", "application"]) as replica,
    ):
        controller = juju.ControllerView(replica)
        assert controller.model("shop").applications() == [application()]
        with pytest.raises(cachewatch.BadQuery, match="does not hold the kind"):
            controller.summaries()
        assert series(replica, "cachewatch_juju_model_status") == {}


def test_views_work_on_a_handle_from_threads_and_asyncio():
    source = juju.PushSource("prod")

    async def in_asyncio():
        waiting = asyncio.create_task(controller.wait_for_model("lab", timeout=60))
        async with controller.watch_summaries() as watcher:
            await anext(watcher)
            handle.submit(lambda _: source.push([model("lab")]))
            return [summary.name for summary in await anext(watcher)], (await waiting).uuid

    with cachewatch.start(source) as handle:
        handle.submit(lambda _: source.snapshot(ENTITIES)).result()
        controller = juju.ControllerView(handle)
        assert handle.wait_for(juju.settled(SHOP, quiet_for=0.01), timeout=60)
        assert asyncio.run(in_asyncio()) == (["lab"], "uuid-lab")
        with controller.model("shop").watch_machines() as machines:
            assert next(machines) == {"0"}
            handle.submit(lambda _: source.push([machine("1")]))
            assert next(machines) == {"1"}
            handle.submit(lambda _: source.remove(model()))
            assert list(machines) == []
        with controller.model("lab").watch_config() as config:
            next(config)
            handle.submit(lambda _: trio.to_thread.run_sync(config.close))
            assert list(config) == []
