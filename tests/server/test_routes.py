import gzip
import socket
import subprocess

import pytest
import trio
from prometheus_client import CollectorRegistry, Gauge

import cachewatch
from cachewatch.server import _server, open_server
from cachewatch.server._routing import Response, Route, json_response
from tests.support.daemon import fetch_async
from tests.support.served import item_source, put, served
from tests.support.tools import need_tool

ITEMS = "/v1/entities/item"


async def connect(server):
    return await trio.open_tcp_stream("127.0.0.1", int(server.url.rpartition(":")[2]))


def names(answer):
    return [item["name"] for item in answer.json()["items"]]


async def test_not_ready_is_503_and_an_empty_snapshot_is_ready():
    async with served() as server:
        assert (await server.get("/livez")).status == 200
        assert (await server.get("/readyz")).status == 503
        assert "[-]shelf/main starting" in (await server.get("/readyz?verbose")).text
        answer = await server.get(ITEMS, name="a")
        assert (answer.status, answer.json()["error"]["code"]) == (503, "not_ready")

        await server.source.snapshot([])
        assert (await server.get("/readyz")).text == "ok\n"
        assert names(await server.get(ITEMS)) == []


async def test_an_entity_is_served_redacted_with_its_key():
    async with served([put("a b/0", tier="web")]) as server:
        [item] = (await server.get(ITEMS, name="a b/0")).json()["items"]
        assert "is redacted" in (await server.get(ITEMS, where="secret=hunter2")).json()["error"]["message"]
    value = {"colour": "red", "labels": {"tier": "web"}, "secret": "<redacted>"}
    key = {"source": "shelf", "kind": "item", "scope": "top", "scope_name": "top", "name": "a b/0"}
    assert item == {**key, "value": value}


async def test_filters_combine():
    async with served([put("a", tier="web"), put("b", "blue", tier="web"), put("c", scope="low")]) as server:
        assert names(await server.get(ITEMS)) == ["c", "a", "b"]
        assert names(await server.get(ITEMS, scope="top", source="shelf")) == ["a", "b"]
        assert names(await server.get(ITEMS, labels="tier in (web, db)", where="colour!=red")) == ["b"]
        assert names(await server.get(ITEMS, where=["colour=red", "labels.tier=web"])) == ["a"]


async def test_a_look_up_by_key_answers_as_a_query_does():
    async with served([put("a"), put("b")]) as server:
        for _ in ("live", "stale"):
            for key in ({"name": "a"}, {"name": "absent"}, {"name": "a", "source": "shelf"}):
                direct = await server.get(ITEMS, scope="top", **key)
                assert direct.json() == (await server.get(ITEMS, scope="top", limit=5, **key)).json()
            assert names(await server.get(ITEMS, scope="top", name="a", where="colour=blue")) == []
            await server.source.fail("down")


async def test_paging_gives_each_lasting_entity_once_while_others_come_and_go():
    wanted = [f"n{number:04}" for number in range(2500)]
    async with served(map(put, wanted)) as server:
        first = (await server.get(ITEMS)).json()
        assert (first["total"], len(first["items"])) == (2500, 1000)
        await server.source.push([cachewatch.Remove("item", "n0999", "top"), put("a")])
        rest = await server.get(ITEMS, limit=10**9, **{"continue": first["continue"]})
    assert [item["name"] for item in first["items"]] + names(rest) == wanted
    assert rest.json()["continue"] is None
    assert rest.json()["revision"] != first["revision"]


async def test_probes_are_answered_while_a_long_list_is_unread():
    items = [put(f"n{number}", "x" * 2000) for number in range(10_000)]
    async with served(items) as server, await connect(server) as slow:
        await slow.send_all(b"GET /v1/entities/item?limit=10000 HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert b"200 OK" in await slow.receive_some(100)
        assert (await server.get("/livez")).status == 200


async def test_stale_data_says_so_and_fails_readiness_past_the_limit():
    async with served([put("a")], max_staleness=1e-6) as server:
        await server.source.fail("cable \x1b[31mcut")
        answer = await server.get(ITEMS)
        assert (names(answer), answer.json()["stale"]) == (["a"], True)
        assert (await server.get(ITEMS, fresh="true")).json()["error"]["code"] == "stale"
        verdict = await server.get("/readyz?verbose")
        assert verdict.status == 503
        assert "cable \\x1b[31mcut" in verdict.text
        [source] = (await server.get("/v1/sources")).json()["items"]
        assert (source["state"], source["feeds"][0]["error"]) == ("stale", "cable \x1b[31mcut")
        assert (await server.get("/livez")).status == 200


async def test_an_optional_source_that_never_synced_is_named():
    async with served([put("a")], others=[item_source("spare", required=False)]) as server:
        assert (await server.get(ITEMS)).json()["incomplete"] == ["spare/main"]
        assert (await server.get("/readyz")).status == 200


@pytest.mark.parametrize(
    ("target", "start", "hint"),
    [
        ("itme", "kind:", '"item"'),
        ("item?wehre=a=b", "wehre:", '"where"'),
        ("item?where=colour", "where:", "path=value"),
        ("item?where=color=red", "where:", '"colour"'),
        ("item?labels=a+in+(", "labels:", ""),
        ("item?source=shelv", "source:", '"shelf"'),
        ("item?name=a&name=b", "name:", "once"),
        ("item?limit=0", "limit:", "1 or more"),
        ("item?limit=-1", "limit:", "whole number"),
        ("item?limit=" + "9" * 5000, "limit:", "whole number"),
        ("item?fresh=maybe", "fresh:", "true or false"),
        ("item?continue=x", "continue:", "previous page"),
        ("item?continue=WzFd", "continue:", "previous page"),
        ("item?continue=%C3%A9", "continue:", "previous page"),
    ],
    ids=lambda text: text[:30],
)
async def test_a_bad_query_is_a_400_that_names_the_parameter(target, start, hint):
    async with served([put("a")]) as server:
        answer = await server.get(f"/v1/entities/{target}")
    error = answer.json()["error"]
    assert (answer.status, error["code"]) == (400, "bad_query")
    assert error["message"].startswith(start)
    assert hint in error["message"]


async def test_wrong_paths_and_methods_are_explained():
    async with served([]) as server:
        missing = await server.get("/v1/source")
        refused = await server.get("/v1/sources", method="DELETE")
        head = await server.get("/v1/sources", method="HEAD")
    assert missing.status == 404
    assert '"/v1/sources"' in missing.json()["error"]["message"]
    assert (refused.status, refused.headers["Allow"]) == (405, "GET, HEAD")
    assert (head.status, head.body) == (200, b"")


async def test_a_failing_route_is_a_500_that_keeps_its_details_for_the_log(caplog):
    async def broken(request):
        raise RuntimeError("inner detail")

    async def arguments(request):
        return json_response(request.arguments)

    routes = [Route("GET", "/broken", broken), Route("GET", "/x/{one}/{rest...}", arguments)]
    async with served([], routes=routes) as server:
        answer = await server.get("/broken")
        assert (await server.get("/x/a%2Fb/c/d")).json() == {"one": "a/b", "rest": "c/d"}
    assert answer.status == 500
    assert "inner detail" not in answer.text
    assert "inner detail" in caplog.text


async def test_metrics_are_served_plain_or_compressed():
    async with served([put("a")]) as server:
        plain = await server.get("/metrics", headers={"Accept-Encoding": "gzip;q=0"})
        packed = await server.get("/metrics", headers={"Accept-Encoding": "gzip"})
    line = b'cachewatch_entities{kind="item",source="shelf"} 1.0'
    assert line in plain.body
    assert line in gzip.decompress(packed.body)


async def test_prometheus_finds_no_fault_in_the_metrics():
    promtool = need_tool("promtool", "install Prometheus")
    async with served([put("a")]) as server:
        subprocess.run([promtool, "check", "metrics"], input=(await server.get("/metrics")).body, check=True)


async def test_at_the_limit_probes_are_answered_and_an_idle_connection_makes_room(monkeypatch):
    async def endless(request):
        return Response(stream=lambda send: trio.Event().wait())

    monkeypatch.setattr(_server, "SPARE_CONNECTIONS", 1)
    routes = [Route("GET", "/endless", endless)]
    async with served([], routes=routes, max_connections=1) as server, await connect(server) as idle:
        await idle.send_all(b"GET /livez HTTP/1.1\r\nHost: localhost\r\n\r\n")
        await idle.receive_some()
        async with await connect(server) as busy:
            await busy.send_all(b"GET /endless HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert b"200 OK" in await busy.receive_some()
            assert [(await server.get(path)).status for path in ("/livez", "/readyz")] == [200, 200]
            assert await idle.receive_some() == b""
            answer = await server.get(ITEMS)
    assert answer.status == 503
    assert "max_connections" in answer.text


async def test_an_embedder_serves_its_own_registry_and_leaves_no_port_open():
    registry = CollectorRegistry()
    Gauge("own", "Ours.", registry=registry).set(7)
    async with (
        cachewatch.open_cache(item_source(), registry=registry) as cache,
        open_server(cache, listen="127.0.0.1:0", registry=registry) as server,
    ):
        text = (await fetch_async(server.url, "/metrics")).text
        address = server.url.removeprefix("http://")
        with pytest.raises(cachewatch.ConfigError, match=f"{address}: another program is using it"):
            async with open_server(cache, listen=address):
                pass
    assert "own 7.0" in text
    assert "cachewatch_ready 0.0" in text
    socket.create_server(("127.0.0.1", int(address.partition(":")[2]))).close()


async def test_an_error_in_the_embedders_block_comes_out_as_itself():
    async with cachewatch.open_cache(item_source()) as cache:
        with pytest.raises(KeyError):
            async with open_server(cache, listen="127.0.0.1:0"):
                raise KeyError
