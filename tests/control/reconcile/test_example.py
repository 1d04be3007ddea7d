"""The manual's example, as daemons on a real API server."""

import re
import signal

import pytest

from cachewatch.testing import FakeJuju
from tests.support.daemon import Daemon, fetch_async
from tests.support.docs import examples
from tests.support.stores import install_crds
from tests.support.waiting import until

APPLICATIONS = 12

# Holds the first leader halfway, where the test kills it.
STALL = """
import trio
from cachewatch.control import Context

def setup(control):
    apply, names = Context.apply, set()

    async def apply_half(self, manifest):
        names.add(manifest["metadata"]["name"])
        return await (apply(self, manifest) if len(names) <= %d else trio.sleep_forever())

    Context.apply = apply_half
"""


async def metrics(daemon):
    text = (await fetch_async(daemon.url, "/metrics")).text
    found = re.findall(
        r'^cachewatch_reconciler_(\w+)\{reconciler="mirror_addresses"(?:,result="(\w+)")?\} (.*)', text, re.M
    )
    return {result or name: float(value) for name, result, value in found}


async def until_metrics(daemon, holds):
    while not ((found := await metrics(daemon)) and holds(found)):
        assert daemon.process.poll() is None, daemon.log
    return found


@pytest.mark.timeout(600)
async def test_addresses_are_mirrored_though_the_leader_is_killed_and_a_second_pass_writes_nothing(kube_lab, tmp_path):
    install_crds(kube_lab)
    kube_lab.create("/api/v1/namespaces", {"metadata": {"name": "juju"}})
    path, config = (
        "/api/v1/namespaces/juju/configmaps",
        examples("reconcilers.md", "toml")[0] + "lease = 8\nrenew_deadline = 7\nretry = 0.2\n",
    )
    (tmp_path / "mirror.py").write_text(examples("reconcilers.md")[0])
    (tmp_path / "stall.py").write_text(STALL % (APPLICATIONS // 2))
    (tmp_path / "cachewatch.toml").write_text(config)
    (tmp_path / "stalling.toml").write_text(config.replace('"mirror:setup"', '"mirror:setup", "stall:setup"'))

    def daemon(name, file="cachewatch.toml"):
        env = {"KUBECONFIG": str(kube_lab.kubeconfig), "JUJU_DATA": str(tmp_path / "juju")}
        return Daemon(tmp_path / file, "--state-dir", tmp_path / name, env=env)

    def mirrored():
        return {each["metadata"]["name"]: each.get("data", {}) for each in kube_lab.get(path)["items"]}

    def expected():
        wanted = {f"{name}.{shop.uuid}": {} for name in shop.names("application")}
        for unit in shop.names("unit"):
            wanted[f"{unit.split('/')[0]}.{shop.uuid}"][unit.replace("/", "-")] = shop.get("unit", unit)[
                "private-address"
            ]
        return wanted

    def ours():
        return {name: data for name, data in mirrored().items() if name.endswith(shop.uuid)}

    async with FakeJuju(name="prod") as fake:
        fake.write_client_files(tmp_path / "juju")
        shop = fake.add_model("shop")
        for number in range(APPLICATIONS):
            shop.add_application(f"app{number}", units=2)
        async with daemon("first", "stalling.toml") as first:
            await until(lambda: len(mirrored()) == APPLICATIONS // 2, lambda: first.log)
            async with daemon("second") as second:
                assert (await until_metrics(second, bool))["active"] == 0
                first.process.send_signal(signal.SIGKILL)
                shop.remove("application", min(ours()).split(".")[0])
                await until(lambda: ours() == expected(), lambda: second.log)

                survivor = shop.names("application")[0]
                shop.add_unit(survivor)
                shop.remove("unit", f"{survivor}/0")
                await until(lambda: ours() == expected(), lambda: second.log)
                kube_lab.patch(f"{path}/{survivor}.{shop.uuid}", {"data": {f"{survivor}-1": "edited"}})
                await until(lambda: ours() == expected(), lambda: second.log)

        before = kube_lab.get(path)["items"]
        async with daemon("third") as third:
            found = await until_metrics(
                third, lambda m: m["success"] >= len(before) and m["queue_depth"] == m["running_keys"] == 0
            )
        assert (found["writes_total"], found["error"]) == (0, 0)
        assert kube_lab.get(path)["items"] == before
