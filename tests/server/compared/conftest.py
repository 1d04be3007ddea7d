import pytest

from tests.support.kubernetes.pair import WIDGET_GROUP, open_pair

# `kubectl describe` reads Events, and kopf follows namespaces and definitions.
RESOURCES = ["pods", "configmaps", "deployments.apps", f"widgets.{WIDGET_GROUP}", "events", "namespaces", "crd"]


@pytest.fixture(scope="session")
def pair(kube_lab, tmp_path_factory):
    kube_lab.define("widgets", WIDGET_GROUP, "Widget", short_names=["wdg"])
    with open_pair(kube_lab, tmp_path_factory.mktemp("pair"), RESOURCES) as running:
        yield running
