from pathlib import Path

import pytest
from websites import setup

from cachewatch import kubernetes

HERE = Path(__file__).parent


@pytest.fixture
def cluster(cachewatch_kubernetes):
    cachewatch_kubernetes.load(HERE / "crd.yaml", HERE / "hello.yaml")
    return cachewatch_kubernetes


@pytest.fixture
def operator(cachewatch_harness, cluster):
    source = kubernetes.Source(resources=["websites", "deployments", "configmaps"], kubeconfig=cluster.kubeconfig)
    return cachewatch_harness(setup, source)


def test_a_site_is_ready_once_its_replicas_are(cluster, operator):
    operator.run_until_idle()
    assert cluster.get("configmap", "hello")["data"] == {"index.html": "Hello"}
    assert cluster.get("website", "hello")["status"]["conditions"][0]["status"] == "False"

    cluster.patch("deployment", "hello", {"status": {"replicas": 2, "readyReplicas": 2}}, subresource="status")
    operator.run_until_idle()
    assert cluster.get("website", "hello")["status"]["conditions"][0]["status"] == "True"


def test_children_are_put_right(cluster, operator):
    operator.run_until_idle()
    cluster.delete("configmap", "hello")
    operator.run_until_idle()
    assert cluster.get("configmap", "hello")

    cluster.patch("deployment", "hello", {"spec": {"replicas": 9}})
    operator.run_until_idle()
    assert cluster.get("deployment", "hello")["spec"]["replicas"] == 2


def test_a_site_deleted_while_the_operator_is_down_leaves_nothing(cluster, operator):
    listing = f"{cluster.namespace}.hello"
    operator.run_until_idle()
    operator.restart()
    cluster.delete("website", "hello")
    assert cluster.get("configmap", listing, namespace="kube-public")

    operator.run_until_idle()
    assert not cluster.get("configmap", listing, namespace="kube-public")
    assert not any(cluster.get(kind, "hello") for kind in ("website", "deployment", "configmap"))
