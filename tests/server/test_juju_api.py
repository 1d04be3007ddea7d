"""A cache served as a read-only Juju controller: access, watchers, staleness and limits."""

import asyncio
import contextlib
import json
import stat
from types import SimpleNamespace

import pytest
import trio
import trustme
import yaml
from juju.errors import JujuAPIError
from juju.model import Model
from websockets.exceptions import ConnectionClosed, InvalidStatus

import cachewatch
from cachewatch import juju
from cachewatch.cache import REDACTED, Forget
from cachewatch.reading import engine_of
from cachewatch.server import open_juju_api, open_server
from cachewatch.server.juju import _backend, _listener
from cachewatch.server.juju._source import CacheWatcher, ServedSource
from cachewatch.testing import FakeJuju
from tests.support.juju.cache import synced
from tests.support.juju.rpc import Refused, raw_client
from tests.support.juju.views import registry_of, unit
from tests.support.waiting import until

SHOP = SimpleNamespace(uuid="0badf00d-0000-4000-8000-000000000000")


def client_of(api, model=None, password="any", **options):
    there = SimpleNamespace(endpoints=[api.endpoint], ca_cert=api.ca_cert, password=password, version="3.6.8")
    return raw_client(there, model, **options)


@contextlib.asynccontextmanager
async def served(version="3.6", **options):
    async with FakeJuju(version) as fake:
        shop = fake.add_model("shop")
        shop.add_application("mysql", units=2, config={"password": "hunter2"})
        async with (
            synced(fake, status_interval="1h") as cache,
            open_juju_api(cache, "prod", listen="127.0.0.1:0", **options) as api,
        ):
            yield SimpleNamespace(fake=fake, shop=shop, cache=cache, api=api)


def web(number, status="active"):
    return unit(f"web/{number}", status, model_uuid=SHOP.uuid)


@contextlib.asynccontextmanager
async def pushed(*entities):
    source = juju.PushSource("prod")
    async with cachewatch.open_cache(source) as cache, open_juju_api(cache, "prod", listen="127.0.0.1:0") as api:
        await source.snapshot([juju.Model(model_uuid=SHOP.uuid, name="shop", owner="admin"), *entities])
        yield SimpleNamespace(source=source, cache=cache, api=api)


def units(deltas):
    return {entity["name"]: verb for kind, verb, entity in deltas if kind == "unit"}


def metric(cache, name, **labels):
    return registry_of(cache).get_sample_value(f"cachewatch_juju_api_{name}", {"source": "prod", **labels})


@pytest.mark.parametrize("version", ["2.9", "3.6", "4.0"])
async def test_libjuju_follows_any_release_through_an_outage(version, tmp_path, monkeypatch):
    monkeypatch.setenv("JUJU_DATA", str(tmp_path))

    async def follow(token):
        followed = Model()
        await followed.connect()
        try:
            assert set(followed.units) == {"mysql/0", "mysql/1"}
            assert set((await followed.get_status()).applications["mysql"].units) == {"mysql/0", "mysql/1"}
            with pytest.raises(JujuAPIError, match="read-only cache"):
                await followed.add_machine()
            token.run_sync_soon(miss_a_removal)
            await followed.block_until(lambda: set(followed.units) == {"mysql/0"}, wait_period=0.01, timeout=60)
        finally:
            await followed.disconnect()

    def miss_a_removal():
        it.fake.faults.drop_connections()
        it.shop.remove("unit", "mysql/1")

    async with served(version) as it:
        it.api.write_client_files(tmp_path)
        await trio.to_thread.run_sync(asyncio.run, follow(trio.lowlevel.current_trio_token()))


async def test_a_stale_model_has_no_status_and_no_watchers(monkeypatch):
    monkeypatch.setattr(_backend, "_PATIENCE", 0.05)
    async with served() as it, client_of(it.api, it.shop) as client, client_of(it.api) as everything:
        for each in (client, everything):
            await each.watch()
            assert units(await each.next()) == {"mysql/0": "change", "mysql/1": "change"}
        outage = it.fake.faults.outage()
        for each in (client, everything):
            with pytest.raises(Refused, match=r"watcher was stopped: .* is stale"):
                while True:
                    await each.next()
        with pytest.raises(Refused, match="admin/shop is stale"):
            await client.call("Client.FullStatus")
        await client.watch()
        with pytest.raises(Refused, match=r"watcher was stopped: .* is stale"):
            await client.next()

        it.shop.remove("unit", "mysql/1")
        outage.clear()
        await it.cache.wait_for(cachewatch.gone("unit", name="mysql/1"), timeout=60)
        await client.watch()
        assert units(await client.next()) == {"mysql/0": "change", "mysql/1": "remove"}


async def test_one_stale_model_spoils_no_other():
    async with served("4.0") as it, client_of(it.api) as client:
        it.fake.faults.fail("FullStatus", "broken", model=it.shop)
        await until(lambda: it.cache.list("unit", scope="shop").stale)
        results = (await client.call("ModelManager.ListModelSummaries"))["results"]
        found = {each["result"]["name"]: each["result"]["status"]["status"] for each in results}
        assert found == {"controller": "available", "shop": "unknown"}
        info = await client.call("ModelManager.ModelInfo", {"entities": [{"tag": f"model-{it.shop.uuid}"}]})
        assert "is stale" in info["results"][0]["error"]["message"]


@pytest.mark.parametrize("version", ["3.6", "4.0"])
async def test_models_come_and_go_without_stopping_the_watcher_of_all(version):
    async with (
        FakeJuju(version) as fake,
        synced(fake) as cache,
        open_juju_api(cache, "prod", listen="127.0.0.1:0") as api,
        client_of(api) as client,
    ):
        await client.watch()
        await client.next()
        new = fake.add_model("new")
        new.add_application("web", units=1)
        while units(await client.next()) != {"web/0": "change"}:
            pass
        async with client_of(api, new) as own:
            await own.watch()
            await own.next()
            # A poll that fails before the list of models tells of the removal leaves the model stale for a moment.
            with fake.faults.stall("FullStatus"):
                fake.remove_model(new)
                for each in (client, own):
                    while units(await each.next()) != {"web/0": "remove"}:
                        pass
            with pytest.raises(Refused, match="watcher was stopped"):
                while True:
                    await own.next()
            with pytest.raises(Refused, match="unknown model"):
                await own.watch()


async def test_a_model_that_is_not_watched_is_not_called_unknown():
    async with FakeJuju() as fake:
        other = fake.add_model("other")
        async with (
            synced(fake, models=["controller"]) as cache,
            open_juju_api(cache, "prod", listen="127.0.0.1:0") as api,
        ):
            with pytest.raises(Refused, match="is not watched"):
                async with client_of(api, other):
                    pass


async def test_a_replica_of_some_kinds_serves_no_model_without_its_units(monkeypatch):
    monkeypatch.setattr(_backend, "_PATIENCE", 0.05)
    async with (
        pushed(web(0)) as it,
        open_server(it.cache, listen="127.0.0.1:0") as server,
        cachewatch.open_cache(cachewatch.UpstreamSource(server.url, kinds=["model"])) as replica,
        open_juju_api(replica, "prod", listen="127.0.0.1:0") as api,
    ):
        await replica.ready(timeout=60)
        async with client_of(api, SHOP) as client:
            await client.watch()
            with pytest.raises(Refused, match="does not hold these kinds"):
                await client.next()


async def test_status_is_never_behind_the_watcher():
    async with served() as it, client_of(it.api, it.shop) as client:
        await client.call("Client.FullStatus")
        await client.watch()
        added = it.shop.add_unit("mysql")
        while added not in units(await client.next()):
            pass
        assert added in (await client.call("Client.FullStatus"))["applications"]["mysql"]["units"]


async def test_what_is_forgotten_is_not_removed():
    async with pushed(web(0)) as it, client_of(it.api, SHOP) as client:
        await client.watch()
        await client.next()
        it.source.translate = lambda op: op
        await it.source.push([Forget("unit", "web/0", SHOP.uuid)])
        with pytest.raises(Refused, match="watcher was stopped: the cache can no longer see unit web/0"):
            await client.next()
        await client.watch()
        assert units(await client.next()) == {}


async def test_an_undecodable_entity_stops_watchers():
    async with pushed(web(0)) as it, client_of(it.api, SHOP) as client:
        await client.watch()
        await client.next()
        await it.source.push([["unit", "change", {"model-uuid": SHOP.uuid, "name": "web/0", "workload-status": 1}]])
        with pytest.raises(Refused, match=r"partly unknown: unit web/0 .* could not be decoded"):
            await client.next()


async def test_next_gives_whole_batches_however_long(nursery):
    count = 3500

    async def flip():
        for status in ("waiting", "blocked", "maintenance"):
            await it.source.push([web(number, status) for number in range(count)])

    async with pushed(*map(web, range(count))) as it, client_of(it.api, SHOP) as client:
        await client.watch()
        nursery.start_soon(flip)
        words = []
        while "maintenance" not in words:
            latest = {
                e["name"]: e["workload-status"]["current"] for kind, _, e in await client.next() if kind == "unit"
            }
            words = list(latest.values())
            assert words == words[:1] * count


async def test_config_is_redacted():
    async with served() as it, client_of(it.api, it.shop) as client:
        await client.watch()
        (mysql,) = [entity for kind, _, entity in await client.next() if kind == "application"]
        assert mysql["config"] == {"password": REDACTED}


async def test_a_client_that_stops_fetching_is_stopped():
    async with pushed() as it, client_of(it.api, SHOP) as idle, client_of(it.api, SHOP) as keen:
        it.api._controller.source.most_bytes = 10_000
        for client in (idle, keen):
            await client.watch()
            await client.next()
        for number in range(0, 200, 5):
            await it.source.push(map(web, range(number, number + 5)))
            assert len(units(await keen.next())) == 5
        assert metric(it.cache, "watchers") == 1
        with pytest.raises(Refused, match="too far behind"):
            await idle.next()


async def test_a_client_that_stops_reading_is_cut_off(monkeypatch):
    monkeypatch.setattr(_listener, "SEND_TIME", 0.1)
    async with pushed(*(web(number, "active: " + "x" * 20_000) for number in range(1000))) as it:
        async with client_of(it.api, SHOP) as client:
            await client.watch()
            await client.send_next()
            await until(lambda: metric(it.cache, "connections") == 0)
            with pytest.raises(ConnectionClosed):
                await client.socket.recv()
        assert metric(it.cache, "sent_bytes_total") < 20_000_000
        assert not engine_of(it.cache).state.observers


async def test_the_password_is_a_token_for_as_long_as_that_lasts(tmp_path):
    (tokens := tmp_path / "tokens").write_text("first\n")
    async with served(token_file=tokens) as it:
        async with client_of(it.api, it.shop, login=False) as stranger:
            with pytest.raises(Refused, match="invalid entity name or password"):
                await stranger.login("admin", "wrong", "3.6.8")
            with pytest.raises(Refused, match="unknown object type"):
                await stranger.call("Client.FullStatus", version=8)
        async with client_of(it.api, it.shop, "first") as client:
            assert await client.call("Pinger.Ping") == {}
            tokens.write_text("the-second\n")
            with pytest.raises(Refused, match="invalid entity name or password"):
                await client.call("Client.FullStatus")


async def test_connections_are_limited_and_counted(monkeypatch):
    async with served(max_connections=1) as it:
        async with client_of(it.api):
            assert (metric(it.cache, "connections"), metric(it.cache, "calls_total", method="Login")) == (1, 1)
            with pytest.raises(InvalidStatus, match="503"):
                async with client_of(it.api):
                    pass
        await until(lambda: metric(it.cache, "connections") == 0)
        monkeypatch.setattr(_listener, "REQUEST_TIME", 0.05)
        async with client_of(it.api, login=False) as silent:
            with pytest.raises(ConnectionClosed):
                await silent.socket.recv()


@pytest.mark.parametrize(
    ("call", "params", "problem"),
    [
        ("Application.Deploy", {}, "read-only cache"),
        ("Nonsense.Do", {}, "read-only cache"),
        ("Client.FullStatus", {"patterns": "web"}, "expected a list of strings"),
    ],
)
async def test_other_calls_are_refused(call, params, problem):
    async with pushed() as it, client_of(it.api, SHOP) as client:
        with pytest.raises(Refused, match=problem):
            await client.call(call, params)


async def test_a_given_certificate_is_used_and_its_key_stays_secret(tmp_path):
    ca = trustme.CA()
    ca.issue_cert("juju-apiserver").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    async with served(tls_cert_file=tmp_path / "both.pem") as it:
        assert "KEY" not in it.api.ca_cert
        async with client_of(SimpleNamespace(endpoint=it.api.endpoint, ca_cert=ca.cert_pem.bytes().decode())) as client:
            assert await client.call("Pinger.Ping") == {}


async def test_client_files_leave_other_controllers_as_they_were(tmp_path):
    (tmp_path / "controllers.yaml").write_text("controllers:\n  real: {cloud: aws}\ncurrent-controller: real\n")
    (tmp_path / "accounts.yaml").write_bytes(b"\xef\xbb\xbfcontrollers:\r\n  real:\r\n    password: 0123\r\n")
    (tmp_path / "models.yaml").write_text("controllers:\n")
    async with pushed() as it:
        for _ in range(2):
            it.api.write_client_files(tmp_path, password="secret")
    listed = yaml.safe_load((tmp_path / "controllers.yaml").read_text())
    assert (set(listed["controllers"]), listed["current-controller"]) == ({"real", "prod"}, "real")
    assert "password: 0123\n" in (tmp_path / "accounts.yaml").read_text()
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*.*")} == {0o600}


@pytest.mark.parametrize(
    ("text", "problem"),
    [("controllers: {prod: {cloud: aws}}", "already has a controller"), ("a: [", "not valid YAML"), ("- a", "mapping")],
)
async def test_client_files_that_would_be_spoilt_are_not_touched(tmp_path, text, problem):
    (tmp_path / "controllers.yaml").write_text(text)
    async with pushed() as it:
        with pytest.raises(cachewatch.ConfigError, match=problem):
            it.api.write_client_files(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]


async def test_status_that_is_turned_off_is_refused_with_the_setting():
    async with FakeJuju("3.6") as fake:
        shop = fake.add_model("shop")
        shop.add_application("mysql", units=1)
        async with (
            synced(fake, status_interval="off") as cache,
            open_juju_api(cache, "prod", listen="127.0.0.1:0") as api,
            client_of(api, shop) as client,
        ):
            with pytest.raises(Refused, match='status_interval = "off"'):
                await client.call("Client.FullStatus")


async def test_a_removal_is_owed_until_a_snapshot_is_taken():
    async with pushed(web(0), web(1)) as it:
        source = ServedSource(engine_of(it.cache), "prod", 2**20)
        watcher = CacheWatcher(source, SHOP.uuid)
        await source.start(watcher)
        watcher.take()
        watcher.interrupt("stale")
        await it.source.push([["unit", "remove", {"model-uuid": SHOP.uuid, "name": "web/1"}]])
        for _ in range(2):
            watcher.interrupt("stale")
            watcher.resume()
            await source.start(watcher)
        assert units(json.loads(b"".join(watcher.take()))["deltas"]) == {"web/0": "change", "web/1": "remove"}
        source.close()
