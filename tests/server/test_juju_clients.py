"""Other people's clients against a served cache: python-libjuju itself, and the rest by their requests."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import pytest
import trio
from juju.controller import Controller
from juju.errors import JujuAPIError, JujuUnitError
from juju.model import Model

import cachewatch
from cachewatch import juju
from cachewatch.server import open_juju_api
from cachewatch.testing import FakeJuju
from tests.support.data import capture
from tests.support.juju.fake import source_for
from tests.support.juju.replay import cache_of, misshapen, recorded_calls
from tests.support.juju.rpc import raw_client
from tests.support.waiting import PATIENCE, until

TOKEN = "a-token-of-the-daemon"
QUICKLY = {"idle_period": 0, "check_freq": 0.02, "timeout": PATIENCE}


def serving(cache, directory):
    (directory / "token").write_text(TOKEN)
    return open_juju_api(cache, "prod", listen="127.0.0.1:0", token_file=directory / "token")


class Lab:
    """A fake controller, its cache and that cache's API. Clients run on asyncio in a thread, and call back to Trio."""

    def __init__(self, fake, shop, cache, api):
        self.fake, self.shop, self.cache, self.api = fake, shop, cache, api
        self._token = trio.lowlevel.current_trio_token()

    async def run(self, client):
        await trio.to_thread.run_sync(asyncio.run, asyncio.wait_for(client(), PATIENCE))

    async def do(self, change, *arguments):
        return await asyncio.to_thread(trio.from_thread.run_sync, change, *arguments, trio_token=self._token)

    async def until(self, probe):
        await asyncio.to_thread(trio.from_thread.run, until, probe, trio_token=self._token)

    @contextlib.asynccontextmanager
    async def model(self):
        model = Model()
        await model.connect("admin/shop")
        try:
            yield model
        finally:
            await model.disconnect()

    async def cut_off(self):
        outage = await self.do(self.fake.faults.outage)
        await self.until(lambda: self.cache.list(juju.Unit, scope=self.shop.uuid).stale)
        return outage


@pytest.fixture(params=["4.0", "3.6"])
async def lab(request, tmp_path, monkeypatch):
    monkeypatch.setenv("JUJU_DATA", str(tmp_path / "juju"))
    async with FakeJuju(request.param) as fake:
        shop = fake.add_model("shop")
        shop.add_application("db", units=2, config={"password": "hunter2"})
        shop.add_application("web", units=1)
        shop.add_relation("web:db", "db:server")
        async with cachewatch.open_cache(
            source_for(fake, poll_interval=0.05, status_interval=0.05, poll_share=100)
        ) as cache:
            await cache.ready(timeout=PATIENCE)
            async with serving(cache, tmp_path) as api:
                api.write_client_files(tmp_path / "juju", password=TOKEN)
                yield Lab(fake, shop, cache, api)


async def test_libjuju_connects_from_the_client_files_and_reads(lab):
    async def client():
        async with lab.model() as model:
            assert (model.name, model.uuid, set(model.units)) == ("shop", lab.shop.uuid, {"db/0", "db/1", "web/0"})
            unit, application = model.units["db/0"], model.applications["db"]
            assert (unit.workload_status, unit.agent_status, unit.machine.id) == ("active", "idle", "0")
            assert unit.workload_status_since and unit.machine.status_since and unit.machine.hostname
            assert unit.machine.dns_name == unit.public_address is not None
            assert (application.status, application.charm_name, len(application.units)) == ("active", "db", 2)
            assert [relation.matches("web:db", "db:server") for relation in model.relations] == [True]
            assert await unit.is_leader_from_status()
            status = await model.get_status(filters=["web"])
            assert (set(status.applications), set(status.machines)) == ({"web"}, {"2"})
            assert (await model.get_config())["name"].value == "shop"
            assert "hunter2" not in repr(model.state.state)
            with pytest.raises(JujuAPIError, match="read-only cache"):
                await application.set_config({"password": "new"})

    await lab.run(client)


async def test_libjuju_observers_hear_of_each_change(lab):
    async def client():
        heard = asyncio.Queue()

        async def observe(delta, old, new, model):
            heard.put_nowait((delta.type, delta.get_id(), delta.data["workload-status"]["current"]))

        async def hears(*event):
            while await heard.get() != event:
                pass

        async with lab.model() as model:
            model.add_observer(observe, entity_type="unit")
            await lab.do(lab.shop.add_unit, "web")
            await hears("add", "web/1", "active")
            await lab.do(lab.shop.set_status, "web/1", "blocked", "no licence")
            await hears("change", "web/1", "blocked")
            await lab.do(lab.shop.remove, "unit", "web/1")
            await hears("remove", "web/1", "blocked")
            assert "web/1" not in model.units

    await lab.run(client)


@pytest.fixture(params=["watcher", "status"])
def either_wait(request, monkeypatch):
    """python-libjuju has two `wait_for_idle`s."""
    monkeypatch.setenv("JUJU_NEW_WAIT_FOR_IDLE", "1" if request.param == "status" else "")


async def test_libjuju_waits_for_idle(lab, either_wait):
    async def client():
        async with lab.model() as model:
            await lab.do(lab.shop.set_agent_status, "db/1", "executing")
            await model.block_until(lambda: model.units["db/1"].agent_status == "executing", wait_period=0.01)
            with pytest.raises(TimeoutError):
                await model.wait_for_idle(status="active", **QUICKLY | {"timeout": 0.2})
            await lab.do(lab.shop.set_agent_status, "db/1", "idle")
            await model.wait_for_idle(status="active", **QUICKLY)

            await lab.do(lab.shop.fail_hook, "web/0", "install")
            await model.block_until(lambda: model.units["web/0"].workload_status == "error", wait_period=0.01)
            with pytest.raises(JujuUnitError, match="web/0"):
                await model.wait_for_idle(apps=["web"], **QUICKLY)

    await lab.run(client)


async def test_a_stale_model_passes_no_wait_and_what_was_missed_arrives_later(lab, either_wait):
    async def client():
        async with lab.model() as model:
            await model.wait_for_idle(status="active", **QUICKLY)
            outage = await lab.cut_off()
            await lab.do(lab.shop.remove, "unit", "db/1")
            for call in (model.get_status(), model.wait_for_idle(status="active", **QUICKLY)):
                with pytest.raises(JujuAPIError, match="stale"):
                    await call
            with pytest.raises(JujuAPIError, match="stale"):
                async with lab.model():
                    pass

            await lab.do(outage.clear)
            await model.block_until(lambda: "db/1" not in model.units, wait_period=0.01)
            await model.wait_for_idle(status="active", **QUICKLY)

    await lab.run(client)


async def test_libjuju_lists_models(lab):
    async def client():
        controller = Controller()
        await controller.connect()
        try:
            assert await controller.list_models() == ["controller", "shop"]
            assert (await controller.get_model_info("shop")).uuid == lab.shop.uuid
        finally:
            await controller.disconnect()

    await lab.run(client)


async def test_the_calls_of_prometheus_juju_exporter(lab):
    """It is not on PyPI. These are its calls of python-libjuju, and the keys that it reads."""
    container = lab.shop.add_machine(host="0")
    lab.shop.set_lost("1")
    await until(lambda: lab.cache.get(juju.Machine, "1").agent_status.current == "down")

    async def client():
        controller, machines = Controller(max_frame_size=6**24), {}
        await controller.connect(endpoint=lab.api.endpoint, username="any", password=TOKEN, cacert=lab.api.ca_cert)
        try:
            for name, uuid in (await controller.model_uuids()).items():
                model = await controller.get_model(uuid)
                machines[name] = (await model.get_status())["machines"]
                await model.disconnect()
        finally:
            await controller.disconnect()
        found = {
            name: (each["agent-status"]["status"], dict(each["network-interfaces"]), list(each["containers"]))
            for name, each in machines["shop"].items()
        }
        assert found == {"0": ("started", {}, [container]), "1": ("down", {}, []), "2": ("started", {}, [])}
        assert machines["shop"]["0"]["containers"][container].get("hostname").endswith("-0-lxd-0")

    await lab.run(client)


async def test_libjuju_reads_a_file_of_status(tmp_path, monkeypatch):
    monkeypatch.setenv("JUJU_DATA", str(tmp_path))
    source = juju.FileSource(capture("status/subordinates-3.6.4.json"), name="prod")

    async def client():
        model = Model()
        await model.connect()
        try:
            assert (len(model.units), len({relation.id for relation in model.relations})) == (4, 2)
            assert model.applications["nrpe"].charm_name == "nrpe"
            assert (await model.get_status()).machines["1"].network_interfaces
        finally:
            await model.disconnect()

    async with cachewatch.open_cache(source) as cache, serving(cache, tmp_path) as api:
        await cache.ready(timeout=PATIENCE)
        api.write_client_files(tmp_path, password=TOKEN)
        await trio.to_thread.run_sync(asyncio.run, client())


async def ask_again(api, calls):
    """Send a recorded client's requests. Gives each with our reply and the real one."""
    there = SimpleNamespace(endpoints=[api.endpoint], ca_cert=api.ca_cert)
    sockets, watchers, replies = {}, {}, {}

    async def reply_to(at, request):
        while (at, request["request-id"]) not in replies:
            reply = json.loads(await sockets[at].recv())
            replies[at, reply["request-id"]] = reply
        return replies[at, request["request-id"]]

    async with contextlib.AsyncExitStack() as stack:
        for at, path, request, theirs in calls:
            if at not in sockets:
                model = path != "/api" and SimpleNamespace(uuid=path.split("/")[2])
                sockets[at] = (await stack.enter_async_context(raw_client(there, model, login=False))).socket
            if request["request"] == "Login":
                request["params"]["credentials"] = TOKEN
            if request["type"] == "AllWatcher":
                request |= dict.fromkeys(request.keys() & {"id", "Id"}, watchers[at])
            await sockets[at].send(json.dumps(request))
            if theirs and "error" not in theirs:  # any other is a `Next`, which waits for its `Stop`
                watchers[at] = (await reply_to(at, request))["response"].get("watcher-id", watchers.get(at))
        return [(request, await reply_to(at, request), theirs) for at, _, request, theirs in calls if theirs]


def by_key(reply):
    """Deltas come in no fixed order."""
    deltas = reply["response"].get("deltas")
    if deltas is None:
        return reply
    return {f"{kind} {each.get('name') or each.get('key') or each.get('id', '')}": each for kind, _, each in deltas}


RECORDED = ["status", "status-filtered", "models", "wait-for-application", "wait-for-model"]


@pytest.mark.parametrize("mode", ["all", "poll"])
@pytest.mark.parametrize("client", [*(f"juju-{command}" for command in RECORDED), "python-libjuju"])
async def test_recorded_requests_are_answered_in_the_recorded_shape(client, mode, tmp_path):
    async with cache_of("3.6.26", mode, tmp_path, at_end=True) as (_, cache), serving(cache, tmp_path) as api:
        with trio.fail_after(PATIENCE):
            answered = await ask_again(api, recorded_calls(client))
    assert len(answered) > 1
    for request, ours, theirs in answered:
        assert ours.get("error") == theirs.get("error"), request
        ours, theirs = by_key(ours), by_key(theirs)
        if mode == "poll":
            theirs.pop("charm ", None)  # status tells nothing of charms
        assert not (wrong := list(misshapen(ours, theirs))), f"{wrong} in {request}"


@pytest.mark.parametrize("client", ["juju-status", "juju-wait-for-model", "juju-wait-for-application"])
async def test_the_command_is_told_nothing_of_a_stale_model(lab, client, monkeypatch):
    monkeypatch.setattr("cachewatch.server.juju._backend._PATIENCE", 0.1)
    calls = [
        (at, f"/model/{lab.shop.uuid}/api", request, reply)
        for at, _, request, reply in recorded_calls(client)
        if request["request"] != "Stop"
    ]
    lab.fake.faults.outage()
    await until(lambda: lab.cache.list(juju.Unit, scope=lab.shop.uuid).stale)
    *_, (request, ours, _) = await ask_again(lab.api, calls)
    assert request["request"] in ("FullStatus", "Next")
    assert "stale" in ours["error"] and not ours["response"]
