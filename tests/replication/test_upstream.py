"""The upstream source against real servers."""

import pytest
import trio
import trustme

from cachewatch import ConfigError, Remove, UpstreamSource, gone, open_cache
from tests.support.daemon import Daemon
from tests.support.hosts import feed_of, names
from tests.support.served import Item, ItemKind, put, served

CLASSES = [ItemKind("item", Item)]


async def first_error(cache):
    while not (error := feed_of(cache, "upstream").error):
        await trio.sleep(0.01)
    return error


async def test_a_client_follows_over_tls_with_a_token(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    (token := tmp_path / "token").write_text("s3cret\n")
    async with served([put("a"), put("b")], tls_cert_file=tmp_path / "server.pem", token_file=token) as server:
        source = UpstreamSource(server.url, classes=CLASSES, token_file=token, ca_cert_file=tmp_path / "ca.pem")
        async with open_cache(source) as cache:
            await cache.ready()
            assert cache.get(Item, "a") == Item("red", secret="<redacted>")
            await server.source.push([Remove("item", "a", "top")])
            await cache.wait_for(gone(Item, name="a"))
        async with open_cache(UpstreamSource(server.url, token="s3cret")) as cache:
            assert "certificate" in await first_error(cache)
        async with open_cache(UpstreamSource(server.url, token="wrong", ca_cert_file=tmp_path / "ca.pem")) as cache:
            assert "answered 401" in await first_error(cache)


async def test_it_waits_for_an_upstream_that_is_not_ready(tmp_path):
    async with served(listen=f"unix:{tmp_path}/socket") as server, open_cache(UpstreamSource(server.url)) as cache:
        assert "answered 503: not ready: shelf/main is starting" in await first_error(cache)
        await server.source.snapshot([put("a")])
        await cache.ready()
        assert cache.get("item", "a")["colour"] == "red"


async def test_it_fails_over_past_a_server_that_refuses_it_and_one_that_goes(tmp_path):
    (token := tmp_path / "token").write_text("other\n")
    first_url = f"unix:{tmp_path}/first"
    async with served([], token_file=token) as refusing, served([put("b")]) as second:
        source = UpstreamSource([refusing.url, first_url, second.url], classes=CLASSES)
        first = served([put("a"), put("b")], listen=first_url)
        stop_first = trio.Event()

        async def serve_first(task_status):
            async with first:
                task_status.started()
                await stop_first.wait()

        async with trio.open_nursery() as nursery:
            await nursery.start(serve_first)
            async with open_cache(source) as cache:
                await cache.ready()
                assert names(cache, Item) == ["a", "b"]
                stop_first.set()
                await cache.wait_for(gone(Item, name="a"))
                assert names(cache, Item, fresh=True) == ["b"]


@pytest.mark.parametrize(
    ("parameters", "named"),
    [
        ({"kind": "itme"}, "kind"),
        ({"heartbeat": "0"}, "heartbeat"),
        ({"where": "x"}, "where"),
        ({"sinse": "1"}, "sinse"),
    ],
)
async def test_a_bad_query_is_a_400_that_names_the_parameter(parameters, named):
    async with served([]) as server:
        answer = await server.get("/v1/watch", **parameters)
    assert (answer.status, answer.json()["error"]["message"].partition(":")[0]) == (400, named)


@pytest.mark.parametrize(
    "options",
    [
        {"url": []},
        {"url": "127.0.0.1:9470"},
        {"url": "http://ann:secret@127.0.0.1"},
        {"kinds": "unit"},
        {"prefix": "a:"},
        {"token": "two\nlines"},
        {"token_file": "/nonexistent"},
        {"ca_cert_file": "/nonexistent"},
    ],
)
def test_a_bad_setting_is_named(options):
    with pytest.raises(ConfigError) as raised:
        UpstreamSource(**options)
    assert [raised.value.setting] == list(options)
    assert "secret" not in str(raised.value)


async def test_the_daemon_follows_each_upstream_that_a_flag_names():
    async with served([put("a")]) as one, served([put("b")]) as two:
        async with Daemon("--upstream", one.url, "--upstream", two.url) as daemon:
            await daemon.aio.wait_ready()
            items = (await daemon.aio.entities("item"))["items"]
        assert [(item["source"], item["name"]) for item in items] == [("shelf", "a"), ("upstream-2.shelf", "b")]
