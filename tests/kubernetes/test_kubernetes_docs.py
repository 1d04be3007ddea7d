"""The examples of docs/kubernetes.md and config/, run as a user would."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import trio
import yaml

from tests.support.commands import invoke
from tests.support.daemon import Daemon
from tests.support.docs import examples
from tests.support.kubernetes.lab import make_pod
from tests.support.kubernetes.watching import open_link
from tests.support.waiting import until

ROOT = Path(__file__).parents[2]


def test_the_flag_serves_the_current_cluster(kube_lab):
    with Daemon(
        "--kube", "ns,deployments.apps", "--kube", "pods", env={"KUBECONFIG": str(kube_lab.kubeconfig)}
    ) as daemon:
        daemon.wait_ready()
        [item] = daemon.entities("namespaces", name="default", where="status.phase=Active")["items"]
        [source] = daemon.get("/v1/sources").json()["items"]
    assert (item["source"], item["scope"], item["value"]["kind"]) == ("kubernetes", "", "Namespace")
    assert {feed["name"] for feed in source["feeds"]} == {"ns", "deployments.apps", "pods"}


def test_the_flag_without_a_cluster_is_a_usage_error(tmp_path):
    done = invoke("serve", "--kube", "pods", env={"KUBECONFIG": tmp_path / "no"}, code=2)
    assert "found no" in done.stderr


def test_the_documented_rules_are_enough_for_the_example_config(crash_lab, tmp_path):
    for manifest in yaml.safe_load_all(examples("kubernetes.md", "yaml")[0]):
        crash_lab.create(f"/apis/{manifest['apiVersion']}/{manifest['kind'].lower()}s", manifest)
    user = {"token": crash_lab.tokens["admin"], "as": "system:serviceaccount:default:cachewatch"}
    config = crash_lab.write_kubeconfig(tmp_path / "config", user=user)
    with Daemon(ROOT / "config/kubernetes.toml", env={"KUBECONFIG": str(config)}) as daemon:
        daemon.wait_until(
            lambda: [feed["state"] for feed in daemon.get("/v1/sources").json()["items"][0]["feeds"]] == ["live"] * 4
        )


@pytest.mark.parametrize("page", ["../README.md", "kubernetes.md"])
async def test_the_example_survives_a_dead_link_a_410_and_a_rotated_token(crash_lab, tmp_path, page):
    def create_pod(name):
        pod = make_pod(0) | {"metadata": {"name": name, "labels": {"app": "web"}}}
        crash_lab.create(f"/api/v1/namespaces/{namespace}/pods", pod)

    async def read_output():
        async for data in process.stdout:
            output.extend(data)

    namespace = crash_lab.namespace()
    create_pod("first")
    (token := tmp_path / "token").write_text(crash_lab.tokens["admin"])
    program = examples(page)[0].replace('["shop"]', f'["{namespace}"], idle_timeout=3')
    output = bytearray()
    async with open_link(crash_lab, tmp_path) as link, trio.open_nursery() as nursery:
        cluster = {"server": f"https://{link.address}"}
        config = crash_lab.write_kubeconfig(tmp_path / "config", user={"tokenFile": "token"}, cluster=cluster)
        options = {"stdout": subprocess.PIPE, "env": os.environ | {"KUBECONFIG": str(config)}, "check": False}
        process = await nursery.start(functools.partial(trio.run_process, [sys.executable, "-c", program], **options))
        nursery.start_soon(read_output)
        await until(lambda: b"Added first" in output)
        link.allowance = 0
        link.silence()
        create_pod("second")
        token.write_text(crash_lab.rotate_admin_token())
        await crash_lab.aio.restart_api()
        link.allowance = float("inf")
        await until(lambda: b"Added second" in output)
        nursery.cancel_scope.cancel()
    assert output.decode().splitlines() == ["first Pending", "Added first", "Added second"]
