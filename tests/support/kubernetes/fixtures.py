"""The real API servers of a test session. Each starts when the first test asks for it."""

import pytest

from tests.support.kubernetes.lab import HOW_TO_INSTALL, KubeLab
from tests.support.tools import need_tool


def _run_lab(tmp_path_factory):
    for name in ("etcd", "kube-apiserver"):
        need_tool(name, HOW_TO_INSTALL)
    with KubeLab(tmp_path_factory.mktemp("kube"), thrifty=True) as running:
        yield running


@pytest.fixture(scope="session")
def kube_lab(tmp_path_factory):
    """Shared by all tests: leave it running, and work in a namespace of your own."""
    yield from _run_lab(tmp_path_factory)


@pytest.fixture
def kube_namespace(kube_lab):
    return kube_lab.namespace()


@pytest.fixture(scope="session")
def second_kube_lab(tmp_path_factory):
    yield from _run_lab(tmp_path_factory)


@pytest.fixture
def crash_lab(second_kube_lab):
    """A server that the test may kill and restart."""
    second_kube_lab.revive()
    return second_kube_lab
