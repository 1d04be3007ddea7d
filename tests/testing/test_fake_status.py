import json
import subprocess

import pytest
import trio

from tests.support.data import capture
from tests.support.juju.rpc import raw_client


async def full_status(fake, model):
    async with raw_client(fake, model) as client:
        return await client.call("Client.FullStatus", {"patterns": []})


async def juju(fake, directory, *arguments, **options):
    command = fake.write_command(fake.write_client_files(directory, **options))
    return await run(command, *arguments)


async def run(*command):
    options = {"stdin": subprocess.DEVNULL, "capture_stdout": True, "capture_stderr": True, "check": False}
    return await trio.run_process([*command, "--format=json"], env={}, **options)


def add_subordinate(model):
    model.add_application("ntp", subordinate=True)
    model.add_relation("ntp:juju-info", "mysql:juju-info")
    model.add_unit("ntp", principal="mysql/0", ports=["123/udp", "1-9/tcp", "icmp"])


async def test_an_idle_model_differs_only_in_the_controllers_timestamp(fake, shop):
    shop.set_status("mysql", "active")
    first, second = await full_status(fake, shop), await full_status(fake, shop)
    assert first.pop("controller-timestamp") != second.pop("controller-timestamp")
    assert first == second


async def test_status_nests_subordinates_and_containers(fake, shop):
    add_subordinate(shop)
    shop.add_machine(host="1")
    status = await full_status(fake, shop)
    ntp, mysql = status["applications"]["ntp"], status["applications"]["mysql"]
    assert (ntp["units"], ntp["subordinate-to"], mysql["charm-channel"]) == (None, ["mysql"], "8.0/stable")
    assert mysql["units"]["mysql/0"]["subordinates"]["ntp/0"]["opened-ports"] == ["123/udp", "1-9/tcp", "icmp"]
    assert {name: list(machine["containers"]) for name, machine in status["machines"].items()} == {
        "0": [],
        "1": ["1/lxd/0"],
    }


async def test_a_failed_hook_decides_the_applications_status(fake, shop):
    shop.set_status("mysql/0", "blocked")
    shop.fail_hook("mysql/1", "install")
    mysql = (await full_status(fake, shop))["applications"]["mysql"]
    unit = mysql["units"]["mysql/1"]
    assert (unit["workload-status"]["status"], unit["agent-status"]["status"]) == ("error", "idle")
    assert (mysql["status"]["info"], mysql["status"]["data"]) == ('hook failed: "install"', {"hook": "install"})
    assert shop.get("application", "mysql")["status"]["current"] == "unset"


async def test_only_status_knows_of_leaders_and_lost_agents(fake, shop):
    async with raw_client(fake) as client:
        await client.watch()
        await client.next()
        await full_status(fake, shop)
        shop.set_leader("mysql/1")
        shop.set_lost("mysql/0")
        shop.set_lost("0")
        shop.add("block", "0")
        assert [kind for kind, _, _ in await client.next()] == ["block"]
    status = await full_status(fake, shop)
    lost, leader = status["applications"]["mysql"]["units"].values()
    assert (lost["agent-status"]["status"], lost["workload-status"]["status"]) == ("lost", "unknown")
    assert (leader["leader"], "leader" in lost) == (True, False)
    assert status["machines"]["0"]["agent-status"]["status"] == "down"


async def test_a_kubernetes_model_has_a_scale_and_no_machines(fake):
    model = fake.add_model("web", type="caas")
    model.add_application("nginx", units=3)
    model.remove("unit", "nginx/0")
    status = await full_status(fake, model)
    nginx = status["applications"]["nginx"]
    assert (nginx["int"], nginx["units"]["nginx/1"]["leader"], status["machines"]) == (2, True, {})


def parts(status):
    applications = list(status["applications"].values())
    units = [unit for application in applications for unit in (application.get("units") or {}).values()]
    groups = [[status], [status["model"]], status["machines"].values(), applications, units]
    return [{key for item in group for key in item} for group in groups]


async def test_full_status_has_no_key_that_a_real_one_lacks(fake, shop):
    add_subordinate(shop)
    real = json.loads(capture("fullstatus/subordinates-3.6.0.json").read_text())["response"]
    for ours, theirs in zip(parts(await full_status(fake, shop)), parts(real), strict=True):
        assert ours <= theirs


@pytest.mark.parametrize("version", ["2.9.52", "3.6.4"])
async def test_the_commands_status_has_the_form_of_a_real_one(fake, shop, tmp_path, version):
    add_subordinate(shop)
    fake.upgrade(version)
    ours = json.loads((await juju(fake, tmp_path, "status", "-m", "fake:admin/shop")).stdout)
    real = json.loads(capture(f"status/subordinates-{version}.json").read_text())
    for our_keys, real_keys in zip(parts(ours), parts(real), strict=True):
        assert our_keys <= real_keys
    (our_related,) = ours["applications"]["mysql"]["relations"]["juju-info"]
    assert type(our_related) is type(real["applications"]["ubuntu"]["relations"]["juju-info"][0])


async def test_the_command_works_without_a_password_until_the_login_expires(fake, shop, tmp_path):
    listed = json.loads((await juju(fake, tmp_path, "models", password=False)).stdout)["models"]
    assert (listed[1]["name"], listed[1]["model-uuid"]) == ("admin/shop", shop.uuid)
    assert fake.password not in (tmp_path / "accounts.yaml").read_text()
    fake.faults.expire_logins()
    result = await run(tmp_path / "juju", "models")
    assert (result.returncode, result.stdout) == (1, b"")
    assert b"please enter password for admin on fake" in result.stderr


async def test_the_command_names_a_model_that_is_missing(fake, tmp_path):
    result = await juju(fake, tmp_path, "status", "-m", "nope")
    assert (result.returncode, result.stderr) == (1, b"ERROR model fake:nope not found\n")
