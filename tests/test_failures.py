"""Failures that users of similar tools have met. Most are tested beside their feature; these span several."""

import gc
import json
import random
import sys

import pytest
import trio
import trio.testing
from prometheus_client import CollectorRegistry

import cachewatch
from cachewatch import juju, net
from cachewatch.server import open_server
from cachewatch.tasks import open_background
from cachewatch.testing import FakeJuju
from tests.support.hosts import drain, names, story
from tests.support.juju.cache import feeds, model_delta, synced, unit_delta
from tests.support.juju.fake import source_for
from tests.support.kubernetes import watching
from tests.support.kubernetes.scripted import as_usual, open_scripted_api, status
from tests.support.served import put, served
from tests.support.waiting import until


async def test_a_juju_link_that_falls_silent_within_a_snapshot_is_stale_and_then_replaced():
    async with FakeJuju() as fake:
        model = fake.add_model("shop")
        model.add_application("web", units=2)
        async with synced(fake, idle_timeout=1) as cache:
            with fake.faults.stall("Next") as stall:
                fake.faults.drop_connections()
                await stall.wait_for_hits()
                fake.faults.silence_connections()
                model.remove("unit", "web/1")
                await until(lambda: "idle_timeout" in (feeds(cache)["models"].error or ""))
                assert cache.list(juju.Unit).stale
                assert names(cache, juju.Unit) == ["web/0", "web/1"]
            await until(lambda: names(cache, juju.Unit) == ["web/0"] and not cache.list(juju.Unit).stale)


async def test_a_hundred_queries_before_the_last_page_all_get_503(tmp_path):
    async def hold(stream, usual):
        await released.wait()
        await usual()

    released = trio.Event()
    async with open_scripted_api(tmp_path) as api:
        for name in "abc":
            api.put(name)
        api.script["list", "pods"] += [as_usual, hold]
        async with (
            cachewatch.open_cache(watching.kube_source(api, page_size=2)) as cache,
            open_server(cache, listen="127.0.0.1:0") as server,
            net.HTTPClient(server.url) as client,
        ):
            await until(lambda: len(api.seen("list")) == 2)
            queries = [{}, {"scope": "default"}, *({"scope": "default", "name": name} for name in "acx")] * 20
            answers = [await client.request("GET", "/v1/entities/pods", params=query) for query in queries]
            assert [answer.status for answer in answers] == [503] * 100
            released.set()
            await cache.ready()
            assert json.loads((await client.request("GET", "/v1/entities/pods")).body)["total"] == 3


@pytest.mark.parametrize("version", ["3.6", "4.0"])
async def test_a_model_remade_during_an_outage_is_removed_and_added(version):
    async with FakeJuju(version) as fake:
        old = fake.add_model("shop")
        old.add_application("web", units=1)
        async with synced(fake) as cache, cache.watch(juju.Unit) as watch:
            await drain(watch)
            with fake.faults.outage():
                fake.remove_model(old)
                new = fake.add_model("shop")
                new.add_application("web", units=1)
            await until(lambda: [unit.model_uuid for unit in cache.list(juju.Unit)] == [new.uuid])
            changes = await drain(watch)
            assert sorted(story(changes)) == ["Added web/0", "Removed web/0"]
            assert {change.key.scope for change in changes} == {old.uuid, new.uuid}
            assert cache.get(juju.Unit, "web/0", scope="shop").model_uuid == new.uuid


async def test_unknown_kinds_in_a_first_snapshot_are_counted_and_hold_nothing_up(tmp_path):
    novelties = [[f"secret{number % 2}", "change", {"id": number}] for number in range(10_000)]
    deltas = [model_delta(novel=1), *novelties[:5000], unit_delta("web/0", novel={"a": [1]}), *novelties[5000:]]
    (path := tmp_path / "saved.json").write_text(json.dumps(deltas))
    async with cachewatch.open_cache(juju.FileSource(path), registry=(registry := CollectorRegistry())) as cache:
        await cache.ready(timeout=60)
        assert names(cache, juju.Unit) == ["web/0"]
        assert registry.get_sample_value("cachewatch_deltas_ignored_total", {"source": "saved"}) == 10_000


async def test_a_snapshot_over_the_limit_is_asked_for_again_only_after_half_a_minute(mock_clock):
    async with FakeJuju() as fake:
        fake.add_model("big").add_application("web", config={"padding": "x" * 2_000_000})
        async with cachewatch.open_cache(source_for(fake, max_message_size="1MB", status_interval="off")) as cache:
            await until_settled(lambda: "models" in feeds(cache) and feeds(cache)["models"].error)
            while feeds(cache)["models"].restarts == 0:
                await trio.testing.wait_all_tasks_blocked()
                mock_clock.jump(1)
            assert 20 <= trio.current_time() <= 45
            await fake.wait_for_calls("WatchAllModels", 2)


async def until_settled(probe):
    """While the clock stands still."""
    while not probe():
        await trio.testing.wait_all_tasks_blocked(0.005)


def blocks_in_use():
    gc.collect()
    return sys.getallocatedblocks()


@pytest.mark.slow
async def test_memory_levels_off_while_ever_new_names_come_and_go():
    source, sizes = juju.PushSource("prod"), []
    async with cachewatch.open_cache(source) as cache:
        await source.snapshot([model_delta()])
        for start in range(0, 30_000, 1000):
            churned = [f"app{number}/0" for number in range(start, start + 1000)]
            await source.push([unit_delta(name) for name in churned])
            assert len(cache.list(juju.Unit, index={"application": f"app{start}"})) == 1
            await source.push([unit_delta(name, "remove") for name in churned])
            if start in (5000, 29_000):
                sizes.append(blocks_in_use())
    assert sizes[-1] - sizes[0] < 12_000  # a block kept for each name would be 24,000


async def test_twenty_relists_tell_only_what_changed_and_keep_no_copy(tmp_path):
    async with open_scripted_api(tmp_path) as api:
        for number in range(200):
            api.put(f"p{number}")
        async with watching.synced(api, restart_max=0.01) as cache, cache.watch("pods") as watch:
            await drain(watch)
            values = cache.list("pods")
            for count in range(1, 21):
                await until(api.watching)
                watches = len(api.seen("watch"))
                api.delete(f"p{count}", tell=False)
                api.send({"type": "ERROR", "object": status(410, "Expired")})
                api.send(None)
                await until(lambda watches=watches: len(api.seen("watch")) > watches)
            await until(lambda: len(cache.list("pods")) == 180)
            assert story(await drain(watch)) == [f"Removed p{count}" for count in range(1, 21)]
            assert {id(value) for value in cache.list("pods")} < {id(value) for value in values}


async def test_fifty_http_readers_join_drop_and_resume_without_a_gap():
    async def follow(copy, since=None):
        while True:
            parameters = {"kind": "item", **({"since": since} if since else {})}
            async with client.stream("GET", "/v1/watch", params=parameters) as response:
                for _ in range(chance.randint(1, 20)):
                    for frame in map(json.loads, await response.receive_lines()):
                        if frame["type"] == "snapshot":
                            copy.clear()
                            since = None
                        elif frame["type"] in ("added", "updated"):
                            copy[frame["name"]] = frame["value"]["colour"]
                        elif frame["type"] == "removed":
                            copy.pop(frame["name"], None)
                        elif frame["type"] in ("synced", "commit"):
                            since = frame["revision"]
            drops.append(since)

    chance, copies, drops = random.Random(1), [], []
    async with served([put("first")]) as server, net.HTTPClient(server.url) as client, open_background() as nursery:
        while len(copies) < 50 or sum(map(bool, drops)) < 100:
            if len(copies) < 50:
                copies.append({})
                nursery.start_soon(follow, copies[-1])
            name = str(chance.randrange(200))
            await server.source.push([put(name, str(len(drops))), cachewatch.Remove("item", name[1:] or "x", "top")])
            await trio.sleep(0.005)
        truth = {key.name: item.colour for key, item in server.cache.items("item")}
        await until(lambda: copies == [truth] * 50)
