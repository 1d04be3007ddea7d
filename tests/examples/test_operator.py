"""`examples/operator`: its own tests on the fake and on a real API server, its manifests, and its tutorial."""

import contextlib
import json
import runpy

import pytest
import yaml

from cachewatch.reading import engine_of
from cachewatch.testing import FakeKubernetes, Harness
from tests.support.daemon import Daemon, free_ports
from tests.support.docs import ROOT, Tutorial, blocks
from tests.support.kubernetes.real import RealKubernetes
from tests.support.tools import need_tool
from tests.support.waiting import PATIENCE, eventually

EXAMPLE = ROOT / "examples/operator"
TUTORIAL = "tutorials/operator.md"
RESOURCES = ("websites.example.com", "deployments.apps", "configmaps")

# Its tests and their fixtures become this module's, where the two fixtures below stand in for the package's.
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(EXAMPLE)
    theirs = runpy.run_path(str(EXAMPLE / "test_websites.py"))
globals().update(
    {name: it for name, it in theirs.items() if name.startswith("test_") or name in ("cluster", "operator")}
)


class RealHarness(Harness):
    """It knows that the cache has caught up by asking the server."""

    def __init__(self, cluster, *arguments):
        super().__init__(*arguments, patience=PATIENCE)
        self._cluster = cluster

    async def _quiet(self):
        while True:
            waits = await self._run.quiet()
            if self._control is None or self._stopping.cancel_called or waits.feed_backs_off or self._has_caught_up():
                return waits
            await self._run.glance()

    def _has_caught_up(self):
        cache, places = self.control.cache, (self._cluster.namespace, "kube-public")
        if behind := engine_of(cache).state.not_live:
            return any(feed.error for feed in behind)  # only time will bring another attempt
        held = {
            each.uid: each.resource_version
            for kind in RESOURCES
            for at in places
            for each in cache.list(kind, scope=at)
        }
        stored = [
            each["metadata"] for kind in RESOURCES for at in places for each in self._cluster.list(kind, namespace=at)
        ]
        owners = {owner["uid"] for each in stored for owner in each.get("ownerReferences", ())}
        return held == {each["uid"]: each["resourceVersion"] for each in stored} and owners <= held.keys()


@pytest.fixture(scope="module")
def collecting(kube_lab):
    RealKubernetes(kube_lab, "default").load(EXAMPLE / "crd.yaml")
    with kube_lab.collecting():
        yield kube_lab


@contextlib.contextmanager
def namespace_in(lab):
    """Its Websites go with it, since the next test's operator would serve them too."""
    cluster = RealKubernetes(lab, lab.namespace())
    yield cluster
    for each in cluster.list("websites", namespace=cluster.namespace):
        cluster.patch("websites", each["metadata"]["name"], {"metadata": {"finalizers": None}})
        cluster.delete("websites", each["metadata"]["name"])


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.xdist_group("kube_lab"))])
def cachewatch_kubernetes(request):
    with FakeKubernetes() if request.param == "fake" else namespace_in(request.getfixturevalue("collecting")) as it:
        yield it


@pytest.fixture
def cachewatch_harness(cachewatch_kubernetes):
    def open_harness(*arguments):
        is_fake = isinstance(cachewatch_kubernetes, FakeKubernetes)
        return stack.enter_context(Harness(*arguments) if is_fake else RealHarness(cachewatch_kubernetes, *arguments))

    with contextlib.ExitStack() as stack:
        yield open_harness


def test_the_tutorial_s_files_are_the_example_s():
    files = {block.title: block.text for block in blocks(TUTORIAL) if block.title}
    assert files and files == {name: (EXAMPLE / name).read_text() for name in files}


def test_the_tutorial_works_as_written(collecting, tmp_path):
    need_tool("kubectl", "see tests/support/kubernetes/lab.py")
    address, folder = f"127.0.0.1:{free_ports(1)[0]}", tmp_path / "empty"
    folder.mkdir()
    replace = {"serve cachewatch.toml": f"serve cachewatch.toml --listen {address}"}
    places = {"CACHEWATCH_SERVER": f"http://{address}", "KUBECACHEDIR": tmp_path / "kubectl"}
    with namespace_in(collecting) as cluster, Tutorial(folder, replace, KUBECONFIG=cluster.kubeconfig, **places) as it:
        it.follow(TUTORIAL)
        assert it.installs == ["../cachewatch[testing]", "pytest"]
        it.shell("cachewatch check cachewatch.toml")
        it.shell("kubectl delete website hello")
        assert not cluster.get("configmap", f"{cluster.namespace}.hello", namespace="kube-public")

        code = folder / "websites.py"
        code.write_text(code.read_text().replace('websites.owns("configmaps")', ""))
        with pytest.raises(AssertionError, match=r"(?s)FAILED \S+::test_children_are_put_right.*1 failed, 2 passed"):
            it.shell("pytest -q")


def test_two_replicas_of_the_deployment_work_with_its_rights_alone(collecting, tmp_path):
    own = RealKubernetes(collecting, "websites")
    own.load(EXAMPLE / "rbac.yaml", EXAMPLE / "deployment.yaml")
    pod = yaml.safe_load((EXAMPLE / "deployment.yaml").read_text())["spec"]["template"]["spec"]
    account = f"/api/v1/namespaces/websites/serviceaccounts/{pod['serviceAccountName']}"
    config = json.loads(own.kubeconfig.read_text())
    config["users"][0]["user"] = {"token": collecting.create(f"{account}/token", {"spec": {}})["status"]["token"]}
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    (tmp_path / "tokens").write_text(token := "0" * 64)

    def replica(name):
        places = {
            "/etc/cachewatch-tokens": tmp_path,
            "/etc/cachewatch": EXAMPLE,
            "/var/lib/cachewatch": tmp_path / name,
        }
        arguments = "\n".join(pod["containers"][0]["args"][1:]).replace("0.0.0.0:9470", "127.0.0.1:0")
        for inside, here in places.items():
            arguments = arguments.replace(inside, str(here))
        return Daemon(
            *arguments.splitlines(), listen=None, token=token, env={"KUBECONFIG": str(tmp_path / "kubeconfig")}
        )

    def wait_for_state(daemon, state):
        daemon.wait_until(lambda: daemon.get("/v1/reconcilers").json()["items"][0]["state"] == state)

    with namespace_in(collecting) as cluster, replica("first") as first:
        cluster.load(EXAMPLE / "hello.yaml")
        eventually(lambda: cluster.get("website", "hello").get("status"), lambda: first.log)
        with replica("second") as second:
            wait_for_state(second, "standby")
            assert first.stop() == 0
            cluster.delete("website", "hello")
            eventually(lambda: not cluster.get("website", "hello"), lambda: second.log)
            wait_for_state(second, "running")
    assert "forbidden" not in (first.log + second.log).lower()
