"""Real output of Juju 2.2 to 3.6. The counts come from a script that shares no code with cachewatch."""

import json
from datetime import UTC, datetime

import msgpack
import pytest

import cachewatch
from cachewatch import juju
from cachewatch.juju._kinds import make_kinds
from tests.support.data import capture

# Applications, units, machines, relations.
DELTAS = {
    "refresh-machine-2.9.22.jsonl": (1, 3, 0, 0),
    "refresh-k8s-operator-2.9.22.jsonl": (1, 1, 0, 0),
    "refresh-k8s-podspec-stateful-2.9.22.jsonl": (1, 1, 0, 0),
    "refresh-k8s-podspec-stateless-2.9.22.jsonl": (1, 4, 0, 0),
    "refresh-k8s-sidecar-2.9.22.jsonl": (1, 1, 0, 0),
    "next-initial-gce-2018.json": (2, 2, 2, 2),
    "fixture-action.jsonl": (0, 0, 0, 0),
}
# Applications, units, subordinates, machines, containers, relations (for `juju status`, pairs), offers, remotes.
STATUSES = {
    "status/openstack-large-2.9.31.json": (93, 1469, 1270, 119, 74, 415, 2, 9),
    "status/machine-filtered-2.9.25.json": (1, 1, 0, 1, 0, 2, 0, 0),
    "status/k8s-cos-offers-3.1.2.json": (6, 7, 0, 0, 0, 17, 1, 0),
    "status/machine-kafka-storage-3.1.2.json": (2, 2, 0, 2, 0, 3, 0, 0),
    "status/k8s-cos-offers-3.6.1.yaml": (6, 6, 0, 0, 0, 20, 4, 0),
    "status/machine-remote-apps-3.6.8.yaml": (4, 6, 3, 3, 0, 7, 0, 3),
    "status/subordinates-3.6.4.json": (3, 4, 2, 2, 0, 2, 0, 0),
    "status/subordinates-2.9.52.json": (3, 4, 2, 2, 0, 2, 0, 0),
    "status/k8s-snappass-3.6.1.json": (1, 1, 0, 0, 0, 0, 0, 0),
    "status/fixture-status-errors-3.6.1.json": (2, 1, 0, 1, 0, 0, 1, 1),
    "status/fixture-empty-model.json": (0, 0, 0, 0, 0, 0, 0, 0),
    "fullstatus/k8s-3.5.1.json": (3, 4, 0, 0, 0, 2, 0, 0),
    "fullstatus/subordinates-3.6.0.json": (2, 2, 1, 1, 0, 2, 0, 0),
    "fullstatus/dashboard-subordinates-2.6.10.json": (4, 4, 2, 2, 0, 2, 0, 0),
    "fullstatus/dashboard-lost-agents-2.5.4.json": (11, 12, 2, 6, 0, 17, 0, 0),
    "fullstatus/dashboard-provisioning-errors-2.3.8.json": (6, 10, 0, 10, 0, 13, 0, 0),
    "fullstatus/dashboard-suspended-2.2.6.json": (1, 1, 0, 1, 0, 0, 0, 0),
    "fullstatus/dashboard-hook-error-2.8.3.json": (3, 3, 0, 4, 0, 2, 0, 0),
    "fullstatus/dashboard-empty-2.8.3.json": (0, 0, 0, 0, 0, 0, 0, 0),
}


async def load(name):
    async with cachewatch.open_cache(juju.FileSource(capture(name))) as cache:
        await cache.ready(timeout=60)
        assert cache.health()[0].feeds[0].undecodable == {}
        return {kind.name: cache.list(kind.name) for kind in make_kinds()}


@pytest.mark.parametrize("name", DELTAS)
async def test_captured_deltas_give_the_known_counts(name):
    found = await load(f"deltas/{name}")
    assert tuple(len(found[kind]) for kind in ("application", "unit", "machine", "relation")) == DELTAS[name]
    assert len({value.model_uuid for values in found.values() for value in values}) == 1


@pytest.mark.parametrize("name", STATUSES)
async def test_captured_statuses_give_the_known_counts(name):
    found = await load(name)
    relations = found["relation"]
    if name.startswith("status/"):
        relations = {frozenset(end.application_name for end in relation.endpoints) for relation in relations}
    assert len(found["model"]) == 1
    assert STATUSES[name] == (
        len(found["application"]),
        len(found["unit"]),
        sum(unit.subordinate for unit in found["unit"]),
        len(found["machine"]),
        sum(bool(machine.container_type) for machine in found["machine"]),
        len(relations),
        len(found["offer"]),
        len(found["remote-application"]),
    )


@pytest.mark.parametrize("folder", ["status", "fullstatus"])
async def test_a_directory_is_a_model_for_each_file(folder):
    found = await load(folder)
    expected = [counts for name, counts in STATUSES.items() if name.startswith(f"{folder}/")]
    assert len(found["model"]) == len(expected)
    assert len(found["unit"]) == sum(counts[1] for counts in expected)


@pytest.mark.parametrize("folder", ["deltas", "status", "fullstatus"])
async def test_real_entities_survive_every_encoding(folder):
    found = await load(folder)
    assert found["unit"]
    for kind in make_kinds():
        for value in found[kind.name][:200]:
            assert kind.unpack(msgpack.unpackb(msgpack.packb(kind.pack(value)), use_list=False)) == value
            assert kind.decode(json.loads(kind.to_json(value))) == value


async def test_a_real_snapshot_keeps_its_details():
    found = await load("deltas/next-initial-gce-2018.json")
    kibana, machine = found["unit"][1], found["machine"][0]
    assert kibana.ports == (juju.Port("tcp", 80), juju.Port("tcp", 9200))
    assert kibana.workload_status == juju.Status("active", "ready", datetime(2018, 11, 28, 23, 10, 45, 176459, UTC))
    assert (kibana.series, kibana.base, kibana.leader) == ("xenial", "ubuntu@16.04", None)
    assert machine.hardware_characteristics.availability_zone == "us-east1-b"
    assert machine.addresses[1] == juju.Address("10.142.0.2", "ipv4", "local-cloud")
    assert found["application"][1].config["port"] == 80
    assert found["relation"][1].endpoints[1].relation == juju.CharmRelation(
        "client", "provider", "elasticsearch", "global", False, 0
    )


async def test_a_real_status_keeps_its_details():
    found = await load("status/subordinates-3.6.4.json")
    nrpe = found["unit"][0]
    assert (nrpe.name, nrpe.principal, nrpe.machine_id, nrpe.leader) == ("nrpe/1", "ubuntu/1", "1", True)
    assert nrpe.workload_status.since == datetime(2025, 6, 8, 23, 17, 2, tzinfo=UTC)
    assert nrpe.port_ranges == (juju.PortRange(-1, -1, "icmp"), juju.PortRange(5666, 5666, "tcp"))
    application = found["application"][0]
    assert (application.charm_name, application.charm_revision, application.charm_url) == ("nrpe", 165, None)
    assert (application.config, application.scale, application.subordinate) == (None, None, True)
    assert found["machine"][0].hardware_characteristics == juju.Hardware(
        arch="amd64", cpu_cores=0, mem=0, virt_type="container"
    )
    assert [relation.key for relation in found["relation"]] == [
        "nrpe:general-info ubun2:juju-info",
        "nrpe:general-info ubuntu:juju-info",
    ]
