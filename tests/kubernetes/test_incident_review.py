"""History of a real rollout, read after everything is gone and the daemon has restarted."""

import json
from datetime import UTC, datetime

import pytest

from tests.support.commands import invoke
from tests.support.daemon import Daemon
from tests.support.kubernetes.lab import HOW_TO_INSTALL
from tests.support.tools import need_tool

NODES = ("review-a", "review-b")
DEPLOYMENT = {
    "metadata": {"name": "web"},
    "spec": {
        "replicas": 2,
        "selector": {"matchLabels": {"app": "web"}},
        "strategy": {"rollingUpdate": {"maxUnavailable": "100%"}},  # with no kubelet, no Pod gets ready
        "template": {
            "metadata": {"labels": {"app": "web"}},
            "spec": {
                "schedulerName": "review",
                "terminationGracePeriodSeconds": 0,
                "tolerations": [{"operator": "Exists"}],
                "containers": [{"name": "web", "image": "web:1"}],
            },
        },
    },
}


@pytest.fixture
def cluster(crash_lab):
    for name in ("kube-controller-manager", "kube-scheduler"):
        need_tool(name, HOW_TO_INSTALL)
    for name in NODES:
        status = {"capacity": {"cpu": "4", "memory": "8Gi", "pods": "10"}}
        node = {"metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}}, "status": status}
        crash_lab.create("/api/v1/nodes", node)
    with crash_lab.workloads("review"):
        yield crash_lab
    for name in NODES:
        crash_lab.delete(f"/api/v1/nodes/{name}")


def test_which_pod_ran_where_and_what_changed_first_outlive_the_deployment_and_the_daemon(cluster, tmp_path):
    namespace = cluster.namespace()
    deployments = f"/apis/apps/v1/namespaces/{namespace}/deployments"
    flags = ["--kube", "pods,deployments,replicasets", "--kubeconfig", cluster.kubeconfig, "--history"]
    env = {"XDG_STATE_HOME": str(tmp_path)}

    def placed(image):
        """Each Pod's node by the API server, once the daemon has two Pods, placed and of this image."""
        pods = [item["value"]["spec"] for item in daemon.entities("pods", scope=namespace)["items"]]
        if [pod["containers"][0]["image"] for pod in pods] == [image] * 2 and all("nodeName" in pod for pod in pods):
            pods = cluster.get(f"/api/v1/namespaces/{namespace}/pods")["items"]
            return {pod["metadata"]["name"]: pod["spec"]["nodeName"] for pod in pods}
        return None

    def ask(*arguments):
        return invoke(*arguments, "-n", namespace, "--server", daemon.url)

    with Daemon(*flags, env=env) as daemon:
        daemon.wait_ready()
        cluster.create(deployments, DEPLOYMENT)
        first = daemon.wait_until(lambda: placed("web:1"))
        before = datetime.now(UTC).isoformat()
        containers = [{"name": "web", "image": "web:2"}]
        # Paused until the daemon has seen the edit: on a loaded machine its feeds could otherwise overtake each other.
        cluster.patch(
            f"{deployments}/web", {"spec": {"paused": True, "template": {"spec": {"containers": containers}}}}
        )
        daemon.wait_until(lambda: daemon.entities("deployments", scope=namespace, where="spec.paused=true")["total"])
        cluster.patch(f"{deployments}/web", {"spec": {"paused": False}})
        second = daemon.wait_until(lambda: placed("web:2"))
        after = datetime.now(UTC).isoformat()
        cluster.delete(f"{deployments}/web")
        daemon.wait_until(lambda: not daemon.entities("pods", scope=namespace)["total"])

    with Daemon(*flags, env=env) as daemon:
        daemon.wait_ready()
        assert not daemon.entities("deployments", scope=namespace)["total"]
        for moment, pods in ((before, first), (after, second)):
            seen = ask("get", "pods", "--at", moment, "-o", "custom-columns=NAME:.metadata.name,NODE:.spec.nodeName")
            assert dict(seen.rows[1:]) == pods
            assert "STALE" not in seen.stderr

        changes = json.loads(ask("history", "--since", before, "-o", "json").stdout)
        cause, *effects = [item for item in changes["items"] if "web:2" in json.dumps(item["new"])]
        assert cause["name"] == "web" and ("web:1", "web:2") in [(it["old"], it["new"]) for it in cause["changes"]]
        assert {item["name"] for item in effects} >= set(second)
        assert {item["name"] for item in changes["items"] if item["type"] == "removed"} >= {"web", *first, *second}
        assert any(gap["feed"] is None for gap in changes["gaps"])

        lines = ask("history", "--since", before).stdout
        assert "web:1 -> web:2" in lines and "GAP" in lines
        review = ask("diff", "pods", "--since", before).stdout.splitlines()
        for pods, word in ((first, "removed"), (second, "transient")):
            for name, node in pods.items():
                [line] = [line for line in review if name in line]
                assert word in line and f"node={node}" in line
