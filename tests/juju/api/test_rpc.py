"""Replies that the fake controller never writes, from a server that says exactly what it is told."""

import contextlib
import json
from functools import partial

import pytest
import trio
from websockets.exceptions import ConnectionClosed
from websockets.trio.server import serve

import cachewatch
from cachewatch import juju
from cachewatch.tasks import open_background
from tests.support.hosts import names
from tests.support.juju.cache import feeds, unit_delta
from tests.support.juju.routes import certified
from tests.support.waiting import until

DELTAS = json.dumps([unit_delta(f"web/{number}") for number in range(2000)])
LOGIN = {
    "server-version": "2.9.40",
    "user-info": {"controller-access": "superuser"},
    "facades": [{"name": "Controller", "versions": [9, 11, 99]}, {"name": "AllModelWatcher", "versions": [2]}],
}
ANSWERS = {"Login": LOGIN, "ControllerConfig": {"config": {}}, "WatchAllModels": {"watcher-id": "1"}}


@contextlib.asynccontextmanager
async def cache_of(answer, **server_options):
    """`answer(socket, request)` returns whether it has dealt with the request. Later `Next` calls are left pending."""

    async def handle(socket):
        with contextlib.suppress(ConnectionClosed):
            async for message in socket:
                request = json.loads(message)
                if not await answer(socket, request) and request["request"] in ANSWERS:
                    reply = {"request-id": request["request-id"], "response": ANSWERS[request["request"]]}
                    await socket.send(json.dumps(reply))

    context, ca_cert = certified("juju-apiserver")
    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    login = {"ca_cert": ca_cert, "user": "admin", "password": "x", "status_interval": "off"}
    source = juju.Source("prod", endpoints=[f"127.0.0.1:{listeners[0].socket.getsockname()[1]}"], **login)
    async with open_background() as nursery:
        await nursery.start(partial(serve, handle, listeners=listeners, ssl=context, **server_options))
        async with cachewatch.open_cache(source) as cache:
            yield cache


def first_next(text, fragment=None):
    async def answer(socket, request):
        if (request["request"], request["request-id"]) != ("Next", 3):
            return False
        await (await socket.ping()).wait()
        pieces = [text[start : start + fragment] for start in range(0, len(text), fragment)] if fragment else text
        await socket.send(pieces)
        return True

    return answer


@pytest.mark.parametrize(
    ("text", "fragment", "count"),
    [
        (f'{{"request-id":3,"response":{{"deltas":{DELTAS}}}}}\n', 4093, 2000),
        (json.dumps({"request-id": 3, "response": {"deltas": [unit_delta("é/0")]}}, ensure_ascii=False), 3, 1),
        (f'{{"error":"","response":{{"deltas":{DELTAS}}},"request-id":3}}', None, 2000),
        ('{"request-id":3,"response":{"deltas":null}}', None, 0),
        ('{"request-id":3,"response":{"deltas":[]}}', None, 0),
    ],
    ids=["fragments", "tiny fragments", "other order", "null", "empty"],
)
async def test_a_snapshot_is_read_however_it_is_framed(text, fragment, count):
    async with cache_of(first_next(text, fragment)) as cache:
        await cache.ready(timeout=60)
        assert len(names(cache, juju.Unit)) == count


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"request-id":3,"response":{"deltas":[["unit"]]],["unit"]]}}', "not valid JSON"),
        (f'{{"request-id":3,"response":{{"deltas":{DELTAS[:-1]}', "not valid JSON"),
        ('{"request-id":3,"response":{"deltas":[]},"error":"boom"}', "boom"),
        ('{"request-id":3,"response":{}}', "deltas"),
        ("<html>", "not valid JSON"),
    ],
    ids=["stray bracket", "cut", "error last", "no deltas", "html"],
)
async def test_a_damaged_snapshot_never_counts_as_complete(text, problem):
    async with cache_of(first_next(text)) as cache:
        assert problem in await until(lambda: "models" in feeds(cache) and feeds(cache)["models"].error)
        with pytest.raises(cachewatch.NotReady):
            cache.list(juju.Unit)


async def test_the_highest_shared_version_is_used_and_an_incompatible_client_adapts():
    asked = []

    async def answer(socket, request):
        if request["request"] == "Login":
            socket.client_version = request["params"]["client-version"]
        elif request["request"] == "ControllerConfig":
            asked.append((socket.client_version, request["version"]))
            if not socket.client_version.startswith("2."):
                refusal = {"request-id": request["request-id"], "error": "no", "error-code": "incompatible client"}
                await socket.send(json.dumps(refusal))
                return True
        return False

    async with cache_of(answer) as cache:
        await until(lambda: cache.get(juju.Controller, "controller"))
    assert asked[:2] == [("3.6.0", 11), ("2.9.40", 11)]


async def test_a_demand_for_a_macaroon_is_not_taken_for_a_login():
    async def answer(socket, request):
        await socket.send(json.dumps({"request-id": 1, "response": {"discharge-required-error": "log in"}}))
        return True

    async with cache_of(answer) as cache:
        assert "asks for a macaroon" in await until(lambda: feeds(cache)["controller"].error)


async def test_an_http_error_in_place_of_the_websocket_shows_its_status():
    async with cache_of(None, process_request=lambda socket, request: socket.respond(502, "<html>")) as cache:
        assert "502 Bad Gateway" in await until(lambda: feeds(cache)["controller"].error)
