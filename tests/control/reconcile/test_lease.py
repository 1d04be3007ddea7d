"""Election on a Kubernetes Lease: its format and rights on a real API server, and its timing on virtual time."""

import contextlib
from pathlib import Path

import pytest
import trio
import yaml

from cachewatch import ConfigError, kubernetes
from cachewatch.control import Control, open_control
from cachewatch.testing import FakeKubernetes
from tests.support.control.reconcilers import metric, recording
from tests.support.hosts import upstream
from tests.support.stores import InlineStore
from tests.support.waiting import until

RIGHTS = Path(__file__).parents[3] / "config" / "lease.yaml"
NAME = "my-operator"


@contextlib.asynccontextmanager
async def replica(kubeconfig, namespace, **timing):
    """Each has a store of its own. Gives whether it leads."""
    control = Control()
    control.elect_leader(NAME, source="cluster", namespace=namespace, **timing)
    recording(control)
    cluster = kubernetes.Source("cluster", resources=["configmaps"], kubeconfig=kubeconfig, required=False)
    async with InlineStore() as store, open_control(control, upstream(hosts="a"), cluster, store=store) as cache:
        yield lambda: bool(metric(cache, "active"))


async def test_one_of_two_leads_with_the_rights_in_config_and_hands_over_on_exit(kube_lab, kube_namespace, tmp_path):
    for each in yaml.safe_load_all(RIGHTS.read_text().replace("namespace: cachewatch", f"namespace: {kube_namespace}")):
        kube_lab.create(f"/apis/{each['apiVersion']}/namespaces/{kube_namespace}/{each['kind'].lower()}s", each)
    accounts = f"/api/v1/namespaces/{kube_namespace}/serviceaccounts"
    kube_lab.create(accounts, {"metadata": {"name": "cachewatch"}})
    token = kube_lab.create(f"{accounts}/cachewatch/token", {"spec": {}})["status"]["token"]
    kubeconfig = kube_lab.write_kubeconfig(tmp_path / "kubeconfig", user={"token": token})
    timing, leave = {"lease": 300.5, "renew_deadline": 200, "retry": 0.05}, trio.Event()

    def spec():
        return kube_lab.get(f"/apis/coordination.k8s.io/v1/namespaces/{kube_namespace}/leases/{NAME}")["spec"]

    async def lead(task_status):
        async with replica(kubeconfig, kube_namespace, **timing) as leads:
            await until(leads)
            task_status.started()
            await leave.wait()

    async with trio.open_nursery() as nursery:
        await nursery.start(lead)
        first = spec()
        assert (first["leaseDurationSeconds"], first["leaseTransitions"]) == (301, 0)
        async with replica(kubeconfig, kube_namespace, **timing) as leads:
            renewals = set()
            await until(lambda: renewals.add(spec()["renewTime"]) or len(renewals) > 10)
            assert not leads()
            assert spec() | {"renewTime": ""} == first | {"renewTime": ""}
            leave.set()
            await until(leads)
            assert spec()["leaseTransitions"] == 1
            assert spec()["acquireTime"] > first["acquireTime"]
    assert not spec()["holderIdentity"]


@pytest.mark.parametrize("year", [1999, 2999])
@pytest.mark.parametrize("deleted", [False, True])
async def test_a_rival_is_outwaited_by_its_own_duration_on_our_clock(year, deleted, autojump_clock):
    spec = {"holderIdentity": "go", "leaseDurationSeconds": 60, "renewTime": f"{year}-01-01T00:00:00.000000Z"}
    async with FakeKubernetes() as fake:
        fake.create({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": NAME}, "spec": spec})
        async with replica(fake.kubeconfig, None) as leads:
            await trio.sleep(50)
            fake.patch("leases", NAME, {"spec": {"renewTime": f"{year}-01-01T00:00:50.000000Z"}})
            await trio.sleep(10)
            if deleted:
                fake.delete("leases", NAME)
            await trio.sleep(49)
            assert not leads()
            await trio.sleep(12)
            assert leads()


async def test_a_leader_stops_before_its_lease_can_be_taken_and_at_once_if_it_has_been(autojump_clock):
    async with FakeKubernetes() as fake, replica(fake.kubeconfig, None) as leads:
        await trio.sleep(30)
        assert leads()
        fake.faults.stall("update", "leases")
        await trio.sleep(10.1)
        assert not leads()
        fake.faults.clear()
        await trio.sleep(120)
        assert leads()
        fake.patch("leases", NAME, {"spec": {"holderIdentity": "another"}})
        await trio.sleep(2.1)
        assert not leads()


@pytest.mark.parametrize(("source", "warns"), [(None, True), ("store", False)])
async def test_an_election_in_sqlite_warns_unless_it_is_meant(source, warns, tmp_path, caplog):
    control = Control()
    control.elect_leader(source=source)
    _, calls = recording(control)
    async with open_control(control, upstream(hosts="a"), store=tmp_path / "store.db"):
        await until(lambda: calls)
    assert ("will all lead" in caplog.text) is warns


async def test_a_source_that_is_no_cluster_is_refused():
    control = Control()
    control.elect_leader(NAME, source="cluster")
    recording(control)
    with pytest.raises(ConfigError, match='"cluster" is not a Kubernetes source'):
        async with InlineStore() as store, open_control(control, upstream(hosts="a"), store=store):
            await trio.sleep_forever()
