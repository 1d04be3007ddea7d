"""Juju's own Python client is the judge of whether the fake speaks the protocol."""

import asyncio

import pytest
import trio
from juju.client.client import ControllerFacade
from juju.client.connector import Connector
from juju.errors import JujuAPIError
from juju.model import Model

from cachewatch.testing import generate_fleet


@pytest.fixture(autouse=True)
def own_client_files(tmp_path, monkeypatch):
    monkeypatch.setenv("JUJU_DATA", str(tmp_path))


def login(fake):
    return {"endpoint": fake.endpoints[0], "username": "admin", "password": fake.password, "cacert": fake.ca_cert}


async def test_libjuju_syncs_a_model_and_follows_it(fake):
    (served,) = generate_fleet(fake, units=100)
    units, machines = set(served.names("unit")), set(served.names("machine"))

    def change():
        served.remove("unit", "postgresql-ntp/0")
        served.fail_hook("postgresql/1", "install")

    async def follow(token):
        model = Model()
        await model.connect(uuid=served.uuid, **login(fake))
        try:
            assert (model.name, set(model.units), set(model.machines)) == (served.name, units, machines)
            token.run_sync_soon(change)
            unit = model.units["postgresql/1"]
            await model.block_until(lambda: unit.workload_status_message == 'hook failed: "install"', wait_period=0.01)
            assert set(model.units) == units - {"postgresql-ntp/0"}
            status = await model.get_status()
            assert status.applications["postgresql"].units["postgresql/0"].leader is True
        finally:
            await model.disconnect()

    await trio.to_thread.run_sync(asyncio.run, follow(trio.lowlevel.current_trio_token()))


async def test_libjuju_reads_the_client_files_and_lists_models(fake, shop, tmp_path):
    fake.write_client_files(tmp_path)

    async def list_models():
        connector = Connector()
        await connector.connect_controller("fake")
        try:
            listed = await ControllerFacade.from_connection(connector.connection()).AllModels()
            return {entry.model.name: entry.model.uuid for entry in listed.user_models}
        finally:
            await connector.disconnect(entity="controller")

    found = await trio.to_thread.run_sync(asyncio.run, list_models())
    assert found == {model.name: model.uuid for model in fake.models}


async def test_libjuju_is_refused_a_wrong_password(fake, shop):
    connect = Model().connect(uuid=shop.uuid, **login(fake) | {"password": "wrong"})
    with pytest.raises(JujuAPIError, match="invalid entity name or password"):
        await trio.to_thread.run_sync(asyncio.run, connect)
