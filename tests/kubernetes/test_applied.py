"""What `watch` makes of `kubectl apply`, behind a daemon."""

import json

import trio

from tests.support.commands import Command, cli
from tests.support.kubernetes.watching import kube_source
from tests.support.served import served
from tests.support.tools import need_tool
from tests.support.waiting import until


def manifests(image, env, ending, password):
    labels = {"app": "web"}
    containers = [{"name": "web", "image": image, "env": [{"name": name, "value": "1"} for name in env]}]
    pod = {"metadata": {"labels": labels}, "spec": {"containers": containers}}
    items = [
        {"apiVersion": "apps/v1", "kind": "Deployment", "spec": {"selector": {"matchLabels": labels}, "template": pod}},
        {"apiVersion": "v1", "kind": "ConfigMap", "data": {"app.conf": "same = yes\n" * 300 + ending}},
        {"apiVersion": "v1", "kind": "Secret", "stringData": {"user": "admin", "password": password}},
    ]
    return {"apiVersion": "v1", "kind": "List", "items": [item | {"metadata": {"name": "web"}} for item in items]}


async def test_an_apply_reads_as_the_edit_that_was_made(kube_lab, kube_namespace):
    need_tool("kubectl", "run .ci/run")

    async def apply(*edit):
        command = ["kubectl", "--kubeconfig", kube_lab.kubeconfig, "-n", kube_namespace, "apply", "--validate=false"]
        await trio.run_process([*command, "-f", "-"], stdin=json.dumps(manifests(*edit)).encode(), capture_stdout=True)

    await apply("web:1", "BC", "workers = 2", "hunter2")
    kinds = ["deployments", "configmaps", "secrets"]
    async with served([], others=[kube_source(kube_lab, *kinds, namespaces=[kube_namespace])]) as it:
        await until(lambda: it.cache.readiness().ready)
        with Command("watch", ",".join(kinds), "-n", kube_namespace, "--server", it.url) as watch:
            await watch.shows("exists")
            await apply("web:2", "ABC", "workers = 8", "swordfish")
            for kind in kinds:
                await watch.shows(f"updated +{kind}")
            await watch.shows("workers = 8")
            await watch.shows(r"value.*\n")
        container = 'spec.template.spec.containers[?(@.name=="web")]'
        where = ("--where", f"{container}.image=web:2")
        assert "web" in (await cli("get", "deployments", "-n", kube_namespace, *where, "--server", it.url)).stdout
    lines = [line.strip() for line in watch.stdout.splitlines()]
    assert sorted(line for line in lines if "exists" not in line and "updated" not in line) == [
        "300   same = yes",
        "301 + workers = 8",
        "301 - workers = 2",
        "data.app.conf:",
        f'{container}.env[?(@.name=="A")]: added {{"name":"A","value":"1"}}',
        f"{container}.image: web:1 -> web:2",
    ]
    assert any(line.endswith("secrets web  data.password: changed (redacted)") for line in lines)
