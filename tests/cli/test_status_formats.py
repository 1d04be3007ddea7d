"""`status --format`, read by Jubilant as it reads `juju status`."""

import json

import jubilant
import pytest
import yaml

from cachewatch.server import open_server
from cachewatch.testing import FakeJuju
from tests.support.commands import cli, invoke
from tests.support.data import capture
from tests.support.juju.cache import model_delta, synced, unit_delta
from tests.support.juju.status import differences
from tests.support.shop import open_shop
from tests.support.waiting import until


@pytest.mark.parametrize(("way", "version"), [("daemon", "3.6"), ("alone", "3.6"), ("daemon", "4.0"), ("alone", "4.0")])
async def test_jubilant_reads_it(tmp_path, way, version):
    async with open_shop(tmp_path, version) as it:
        result = await cli("status", "shop", "--format", "json", *getattr(it, way), env=it.env)
    status = jubilant.Status._from_dict(json.loads(result.stdout))
    assert (status.model.name, status.model.controller) == ("shop", "prod")
    assert {name: unit.leader for name, unit in status.get_units("mysql").items()} == {
        "mysql/0": True,
        "mysql/1": False,
    }
    assert jubilant.all_active(status)


@pytest.mark.parametrize("version", ["3.6", "4.0"])
async def test_a_daemon_reads_status_afresh_and_a_failed_reading_is_not_passed_over(version):
    async with FakeJuju(version) as fake:
        model = fake.add_model("shop")
        model.add_application("web", units=1)
        async with (
            synced(fake, status_interval="1h", poll_interval="1h") as cache,
            open_server(cache, listen="127.0.0.1:0") as server,
        ):
            command = ("status", "shop", "--format=json", "--server", server.url)
            await cli(*command)
            model.set_lost("web/0")
            unit = json.loads((await cli(*command)).stdout)["applications"]["web"]["units"]["web/0"]
            assert unit["juju-status"]["current"] == "lost"
            fake.faults.fail("FullStatus", "boom")
            assert "boom" in (await cli(*command, code=1)).stderr


def test_yaml_from_a_file():
    path = capture("status/machine-remote-apps-3.6.8.yaml")
    theirs = yaml.safe_load(path.read_text())
    result = invoke("status", theirs["model"]["name"], "--file", path, "--format=yaml", "--utc")
    assert differences(yaml.safe_load(result.stdout), theirs) == []


async def test_a_stale_model_is_printed_only_on_request(tmp_path):
    async with open_shop(tmp_path, "4.0") as it:
        command = ("status", "shop", "--format=json", *it.daemon)
        await cli(*command)
        with it.fake.faults.outage():
            await until(lambda: all(feed.state != "live" for feed in it.cache.health()[0].feeds))
            refused, allowed = await cli(*command, code=1), await cli(*command, "--allow-stale")
    assert refused.stdout == ""
    assert all("admin/shop is stale" in each.stderr for each in (refused, allowed))
    assert set(json.loads(allowed.stdout)["applications"]) == {"mysql", "web"}


def test_a_partly_unknown_model_is_printed_only_on_request(tmp_path):
    deltas, status = tmp_path / "deltas.json", tmp_path / "status.json"
    deltas.write_text(json.dumps([model_delta(), unit_delta("web/0")]))
    status.write_text(json.dumps({"model": {"name": "shop"}, "applications": {}, "machines": {"7": {"hostname": 7}}}))
    for path, reason in ((deltas, "status has not been read for the model, unit web/0"), (status, "machine")):
        command = ("status", "shop", "--format=json", "--file", path)
        refused = invoke(*command, code=1)
        assert (refused.stdout, "partly unknown" in refused.stderr, reason in refused.stderr) == ("", True, True)
        assert json.loads(invoke(*command, "--allow-stale").stdout)["model"]["name"] == "shop"


@pytest.mark.parametrize("arguments", [["--format=json"], ["shop", "--format=json", "--watch"], ["shop", "--utc"]])
def test_flags_that_do_not_go_together_are_refused(arguments):
    assert "--format" in invoke("status", *arguments, code=2).stderr
