"""The past over HTTP."""

import contextlib
import json

import jsonschema
import pytest
import trio
import trio.testing

import cachewatch
from cachewatch.server import Response, Route, open_server
from cachewatch.server._page_routes import description
from cachewatch.tasks import WALL_CLOCK
from tests.server.test_openapi import closed
from tests.support.served import Item, Served, item_source, put, served

NOON = 1_750_075_200  # 2025-06-16T12:00:00Z


def at(minute):
    return f"2025-06-16T12:{minute:02}:00Z"


@contextlib.asynccontextmanager
async def shelf(directory, **options):
    """From 12:00. At 12:10 `a` changes, with its secret; at 12:20 `c` takes the place of `b`; at 12:30 it goes."""
    now, source = NOON, item_source()
    WALL_CLOCK.set(lambda: now)
    async with (
        cachewatch.open_cache(source, state_dir=directory, history=True) as cache,
        open_server(cache, listen="127.0.0.1:0", **options) as server,
    ):
        await source.snapshot([put("a"), put("b")])
        for batch in (
            [cachewatch.Put("item", "a", Item("blue", secret="swordfish"), "top")],
            [cachewatch.Remove("item", "b", "top"), put("c")],
            [cachewatch.Remove("item", "c", "top")],
        ):
            now += 600
            await source.push(batch)
        now += 600
        yield Served(cache, source, server.url, None)


def checked(answer, schema):
    assert answer.status == 200, answer.text
    assert "hunter2" not in answer.text and "swordfish" not in answer.text
    document = {"$ref": f"#/components/schemas/{schema}", "components": description()["components"]}
    jsonschema.validate(answer.json(), closed(document))
    return answer.json()


async def test_a_read_at_a_time_gives_what_was_there_and_says_when(tmp_path):
    async with shelf(tmp_path) as server:
        page = checked(await server.get("/v1/entities/item", at="35m", where="colour=red", limit=1), "Page")
        assert (page["at"], page["total"], page["stale"]) == (at(5), 2, False)
        rest = await server.get("/v1/entities/item", at=page["at"], **{"continue": page["continue"]})
        assert [item["name"] for item in rest.json()["items"]] == ["b"]
        # With as many parameters as the short cut for one live entity takes.
        one = checked(await server.get("/v1/entities/item", scope="top", name="b", at=at(5)), "Page")
        assert one["total"] == 1
        assert "at" not in (await server.get("/v1/entities/item")).json()


async def test_a_watch_at_a_time_gives_the_state_and_ends(tmp_path):
    async with shelf(tmp_path) as server:
        for method in ("HEAD", "GET") * 5:  # more than may be under way at once, so each must give up its place
            answer = await server.get("/v1/watch", method=method, at=at(25))
    frames = list(map(json.loads, answer.text.splitlines()))
    assert {frame["name"] for frame in frames if frame["type"] == "added"} == {"a", "c"}
    assert frames[-1]["type"] == "synced"


async def test_the_page_waits_for_the_past_behind_the_same_few_as_the_routes():
    under_way, release, received = trio.Semaphore(0), trio.Event(), bytearray()

    async def slow(request):
        under_way.release()
        await release.wait()
        return Response()

    async def ask_page(url, task_status):
        async with await trio.open_tcp_stream("127.0.0.1", int(url.rpartition(":")[2])) as stream:
            await stream.send_all(b"GET /page/api/pulse?at=1m HTTP/1.0\r\n\r\n")
            received.extend(await stream.receive_some())  # the head goes out before the view runs
            task_status.started()
            async for data in stream:
                received.extend(data)

    routes = [Route("GET", "/slow", slow, parameters=("at",))]
    async with served([], routes=routes) as server, trio.open_nursery() as clients:
        for _ in range(4):
            clients.start_soon(server.get, "/slow?at=1m")
            await under_way.acquire()
        await clients.start(ask_page, server.url)
        await trio.testing.wait_all_tasks_blocked()
        was_answered = b"version" in received
        release.set()
    assert not was_answered
    assert b"version" in received


@pytest.mark.parametrize("order", ["oldest", "newest"])
async def test_changes_come_in_pages_in_either_order(tmp_path, order):
    items, more = [], {}
    async with shelf(tmp_path) as server:
        while more.get("continue", True):
            page = checked(await server.get("/v1/history", since=at(5), order=order, limit=3, **more), "History")
            items, more = items + page["items"], {"continue": page["continue"]}
    items = items[:: 1 if order == "oldest" else -1]
    assert [(item["time"], item["type"], item["name"]) for item in items] == [
        (at(10), "updated", "a"),
        (at(20), "removed", "b"),
        (at(20), "added", "c"),
        (at(30), "removed", "c"),
    ]
    assert (items[0]["old"]["colour"], items[0]["new"]["colour"]) == ("red", "blue")
    assert [(each["path"], "secret" in each) for each in items[0]["changes"]] == [("colour", False), ("secret", True)]


async def test_a_diff_has_each_entity_once_and_counts_what_it_omits(tmp_path):
    async with shelf(tmp_path) as server:
        whole = checked(await server.get("/v1/diff", since=at(5), values="false"), "Diff")
        cut = checked(await server.get("/v1/diff", since=at(5), until=at(25), limit=1), "Diff")
    assert [(item["name"], item["type"]) for item in whole["items"]] == [
        ("a", "changed"),
        ("b", "removed"),
        ("c", "transient"),
    ]
    assert "old" not in whole["items"][0]
    assert (cut["omitted"], cut["counts"]) == (2, {"changed": 1, "removed": 1, "added": 1})


async def test_what_cannot_be_answered_is_refused_by_its_parameter(tmp_path):
    async with shelf(tmp_path) as server:
        for target, parameter in {
            "/v1/entities/item?at=2h": "at",
            "/v1/entities/item?at=": "at",
            "/v1/summaries?at=2999-01-01T00:00Z": "at",
            "/v1/entities/item?at=35m&where=secret%3Dhunter2": "where",
            "/v1/history?where=secret%3Dhunter2": "where",
            "/v1/history?since=1m&until=5m": "since",
            "/v1/history?continue=x": "continue",
            "/v1/history?order=up": "order",
            "/v1/history?kind=itme": "kind",
            "/v1/diff": "since",
        }.items():
            answer = await server.get(target)
            assert (answer.status, answer.json().get("error", {}).get("parameter")) == (400, parameter), answer.text


PAST = ("/v1/entities/item?at=1m", "/v1/sources?at=1m", "/v1/watch?at=1m", "/v1/history", "/v1/diff?since=1m")


async def test_the_past_needs_the_same_token_as_the_present(tmp_path):
    (tmp_path / "tokens").write_text("a-long-enough-token\n")
    async with shelf(tmp_path, token_file=tmp_path / "tokens") as server:
        for target in PAST:
            assert (await server.get(target)).status == 401
            assert (await server.get(target, token="a-long-enough-token")).status == 200


async def test_without_history_the_past_is_refused():
    async with served([put("a")]) as server:
        for target in PAST:
            answer = await server.get(target)
            assert (answer.status, answer.json()["error"]["parameter"]) == (400, "history")
