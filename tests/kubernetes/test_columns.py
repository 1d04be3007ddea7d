"""Our tables against the API server's own, and `get` against kubectl."""

import json
import subprocess
import time
from datetime import UTC, datetime

import pytest
import trio

from cachewatch.cache import cell_text, rough_duration
from cachewatch.kubernetes import restore_kind
from cachewatch.kubernetes._schema import learn_definition
from cachewatch.kubernetes.api import Client
from cachewatch.kubernetes.columns import BUILT_IN
from tests.support.commands import cli
from tests.support.daemon import Daemon
from tests.support.kubernetes.lab import DEFINITIONS
from tests.support.tools import need_tool

EARLIER = datetime.fromtimestamp(time.time() - 20.5 * 3600, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
MAIN, OTHER, SETUP = ({"name": name, "image": f"{name}:1"} for name in ("main", "other", "setup"))
LABELS = {"b": "2", "a": "1"}
TEMPLATE = {"metadata": {"labels": LABELS}, "spec": {"containers": [MAIN, OTHER], "nodeSelector": LABELS}}
EXPRESSIONS = [{"key": "ab", "operator": "NotIn", "values": ["y", "x"]}, {"key": "c", "operator": "DoesNotExist"}]
WORKLOAD = {"selector": {"matchLabels": LABELS, "matchExpressions": EXPRESSIONS}, "template": TEMPLATE}
JOB = {"template": {"spec": {"containers": [MAIN], "restartPolicy": "Never"}}}
THREE = {"replicas": 3, "readyReplicas": 3, "updatedReplicas": 3, "availableReplicas": 3}
STORAGE = {"storage": "1Gi"}
CLAIM = {"accessModes": ["ReadWriteMany", "ReadWriteOnce"], "storageClassName": "fast"}
BALANCED = {"loadBalancer": {"ingress": [{"hostname": "lb.a-long-name.example"}, {"ip": "192.0.2.9"}]}}
BACKEND = {"service": {"name": "web", "port": {"number": 80}}}
CPU = {"type": "Resource", "resource": {"name": "cpu", "target": {"type": "Utilization", "averageUtilization": 80}}}
QUEUE = {
    "type": "External",
    "external": {"metric": {"name": "q"}, "target": {"type": "AverageValue", "averageValue": "5"}},
}
BINDING = {
    "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "absent"},
    "subjects": [{"kind": "User", "name": "u"}, {"kind": "ServiceAccount", "name": "s", "namespace": "n"}],
}


def container(name="main", restarts=0, **state):
    running = {"ready": not state, "started": not state, "state": state or {"running": {}}}
    last = {"lastState": {"terminated": {"exitCode": 1, "finishedAt": EARLIER}}} if restarts else {}
    return {"name": name, "image": "i", "imageID": "", "restartCount": restarts, **running, **last}


def conditions(**statuses):
    return {"conditions": [{"type": name, "status": str(status)} for name, status in statuses.items()]}


def pod(phase, *containers, init=None, spec=(), **status):
    status |= {"phase": phase, "containerStatuses": containers, "initContainerStatuses": [init] if init else []}
    return {"spec": {"containers": [MAIN], **dict(spec)}, "status": status}


SIDECAR, INIT = {"initContainers": [SETUP | {"restartPolicy": "Always"}]}, {"initContainers": [SETUP]}
DONE, KILLED = {"exitCode": 0, "reason": "Completed"}, {"exitCode": 137, "reason": "OOMKilled"}
TWO = {"containers": [MAIN, OTHER], "readinessGates": [{"conditionType": "example.com/gate"}], "nodeName": "n"}

#: Resource, name, body, and the health that is expected of it.
OBJECTS = [
    (
        "pods",
        "sidecar",
        pod("Running", container(), init=container("setup", 14), spec=SIDECAR, **conditions(Ready=True)),
        "green",
    ),
    (
        "pods",
        "init-loop",
        pod("Pending", init=container("setup", 9, waiting={"reason": "CrashLoopBackOff"}), spec=INIT),
        "red",
    ),
    ("pods", "init-runs", pod("Pending", init=container("setup"), spec=INIT), "busy"),
    (
        "pods",
        "init-signal",
        pod("Pending", init=container("setup", terminated={"exitCode": 1, "signal": 9}), spec=INIT),
        "red",
    ),
    (
        "pods",
        "init-done",
        pod("Running", container(restarts=1), init=container("setup", 2, terminated=DONE), spec=INIT),
        "yellow",
    ),
    ("pods", "oom", pod("Failed", container(terminated=KILLED)), "red"),
    ("pods", "lost", pod("Unknown", container(), reason="NodeLost", **conditions(Ready=False)), "red"),
    ("pods", "evicted", pod("Failed", reason="Evicted"), "red"),
    ("pods", "done", pod("Succeeded", container(terminated=DONE)), "green"),
    (
        "pods",
        "half",
        pod("Running", container(terminated=DONE), container("other"), spec=TWO, podIP="10.1.1.1"),
        "yellow",
    ),
    (
        "pods",
        "mixed",
        pod("Failed", container(terminated=DONE), container("other", terminated=KILLED), spec=TWO),
        "red",
    ),
    ("pods", "gated", {"spec": {"containers": [MAIN], "schedulingGates": [{"name": "wait"}]}}, "yellow"),
    (
        "deployments.apps",
        "quota",
        {"spec": WORKLOAD | {"replicas": 3}, "status": THREE | conditions(ReplicaFailure=True)},
        "red",
    ),
    ("deployments.apps", "fine", {"spec": WORKLOAD | {"replicas": 3}, "status": THREE}, "green"),
    ("replicasets.apps", "a", {"spec": WORKLOAD}, "yellow"),
    ("statefulsets.apps", "a", {"spec": WORKLOAD}, "yellow"),
    ("daemonsets.apps", "a", {"spec": WORKLOAD}, "green"),
    ("replicationcontrollers", "a", {"spec": {"template": TEMPLATE}}, "yellow"),
    (
        "jobs.batch",
        "running",
        {"spec": JOB | {"parallelism": 2}, "status": {"startTime": EARLIER, "active": 1}},
        "busy",
    ),
    ("jobs.batch", "paused", {"spec": JOB | {"suspend": True}, "status": conditions(Suspended=True)}, "plain"),
    (
        "cronjobs.batch",
        "a",
        {"spec": {"schedule": "0 * * * *", "jobTemplate": {"spec": JOB}}, "status": {"lastScheduleTime": EARLIER}},
        "plain",
    ),
    (
        "services",
        "balanced",
        {"spec": {"type": "LoadBalancer", "ports": [{"port": 80}], "selector": LABELS}, "status": BALANCED},
        "plain",
    ),
    ("services", "headless", {"spec": {"clusterIP": "None"}}, "plain"),
    ("services", "outside", {"spec": {"type": "ExternalName", "externalName": "db.example"}}, "plain"),
    (
        "ingresses.networking.k8s.io",
        "many",
        {"spec": {"rules": [{"host": f"{n}.example"} for n in "abcde"], "tls": [{}]}, "status": BALANCED},
        "plain",
    ),
    ("ingresses.networking.k8s.io", "any", {"spec": {"defaultBackend": BACKEND}}, "plain"),
    ("networkpolicies.networking.k8s.io", "a", {"spec": {"podSelector": {}}}, "plain"),
    (
        "endpoints",
        "a",
        {"subsets": [{"addresses": [{"ip": f"10.1.1.{n}"} for n in range(1, 6)], "ports": [{"port": 80}]}]},
        "plain",
    ),
    (
        "endpointslices.discovery.k8s.io",
        "a",
        {"addressType": "IPv4", "endpoints": [{"addresses": ["10.1.1.1"]}]},
        "plain",
    ),
    (
        "nodes",
        "cordoned",
        {
            "spec": {"unschedulable": True},
            "status": conditions(Ready=True) | {"nodeInfo": {"kernelVersion": "6", "architecture": "arm64"}},
        },
        "yellow",
    ),
    ("nodes", "new", {"metadata": {"labels": {"node-role.kubernetes.io/edge": ""}}}, "unknown"),
    ("namespaces", "a", {}, "green"),
    ("configmaps", "a", {"data": LABELS, "binaryData": {"c": "AA=="}}, "plain"),
    ("secrets", "a", {"stringData": LABELS}, "plain"),
    ("serviceaccounts", "a", {"secrets": [{"name": "a"}]}, "plain"),
    (
        "persistentvolumeclaims",
        "a",
        {
            "spec": CLAIM | {"resources": {"requests": STORAGE}, "volumeName": "v"},
            "status": {"phase": "Bound", "capacity": STORAGE, "accessModes": ["ReadWriteOnce"]},
        },
        "green",
    ),
    (
        "persistentvolumes",
        "a",
        {
            "spec": CLAIM
            | {"capacity": STORAGE, "hostPath": {"path": "/v"}, "claimRef": {"namespace": "n", "name": "c"}}
        },
        "busy",
    ),
    (
        "events",
        "a",
        {
            "type": "Warning",
            "message": " full\n",
            "lastTimestamp": EARLIER,
            "source": {"component": "kubelet", "host": "n"},
        },
        "yellow",
    ),
    (
        "horizontalpodautoscalers.autoscaling",
        "a",
        {
            "spec": {
                "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "d"},
                "maxReplicas": 4,
                "metrics": [CPU, QUEUE, CPU],
            }
        },
        "plain",
    ),
    ("poddisruptionbudgets.policy", "a", {"spec": {"minAvailable": 0}}, "plain"),
    ("leases.coordination.k8s.io", "a", {"spec": {"holderIdentity": "me"}}, "plain"),
    ("rolebindings.rbac.authorization.k8s.io", "a", BINDING, "plain"),
]
PRINTER_COLUMNS = [
    {"name": "Ready", "type": "string", "jsonPath": '.status.conditions[?(@.type=="Ready")].status'},
    {"name": "Size", "type": "integer", "jsonPath": ".spec.size", "description": "How large."},
    {"name": "Parts", "type": "string", "jsonPath": ".spec.parts", "priority": 1},
    {"name": "Wrong", "type": "boolean", "jsonPath": ".spec.size"},
    {"name": "Made", "type": "date", "jsonPath": ".spec.made"},
]
GADGET = {"spec": {"size": 3, "parts": ["a", "b"], "made": EARLIER}, "status": conditions(Ready=False)}


async def server_table(client, resource, namespace):
    accept = {"Accept": "application/json;as=Table;g=meta.k8s.io;v=v1"}
    async with client.stream("list", resource.path(namespace), accept, params={"includeObject": "Object"}) as answer:
        return json.loads(await answer.read(2**26))


async def create(client, resource, namespace, name, body):
    metadata = {"name": name if resource.namespaced else f"{namespace}-{name}", **body.get("metadata", {})}
    subject = (
        {"involvedObject": {"kind": "Pod", "name": "p", "namespace": namespace}} if resource.kind == "Event" else {}
    )
    head = {"apiVersion": resource.api_version, "kind": resource.kind, "metadata": metadata}
    await client.call("create", resource, namespace, body=body | subject | head)
    if "status" in body and resource.kind != "Gadget":
        await client.call(
            "patch", resource, namespace, metadata["name"], subresource="status", body={"status": body["status"]}
        )
    return metadata["name"]


def comparable(columns, cells):
    """An age of seconds moves between two readings."""
    pairs = zip(columns, cells, strict=True)
    return {
        it["name"]: cell_text(cell) if isinstance(cell, dict) else cell for it, cell in pairs if it["name"] != "Age"
    }


@pytest.fixture(scope="module")
def gadgets(kube_lab):
    kube_lab.define("gadgets", "columns.example.com", "Gadget")
    path = f"{DEFINITIONS}/gadgets.columns.example.com"
    [version] = kube_lab.get(path)["spec"]["versions"]
    kube_lab.patch(path, {"spec": {"versions": [version | {"additionalPrinterColumns": PRINTER_COLUMNS}]}})
    return "gadgets.columns.example.com"


async def test_columns_and_cells_are_those_of_the_server(kube_lab, kube_namespace, gadgets):
    theirs, ours, expected, levels = {}, {}, {}, {}
    async with Client(kube_lab.kubeconfig) as client:
        for kind, name, body, level in [*OBJECTS, (gadgets, "a", GADGET, "yellow")]:
            expected[kind, await create(client, await client.resource(kind), kube_namespace, name, body)] = level
        for kind in (*BUILT_IN, gadgets):
            resource = await client.resource(kind)
            learnt = (await learn_definition(client, resource, kube_namespace)).columns
            columns = restore_kind(resource.name, {"printer_columns": learnt}).columns
            table = await server_table(client, resource, kube_namespace)
            for side, definitions in ((theirs, table["columnDefinitions"]), (ours, columns.describe()["columns"])):
                side[kind] = [(it["name"], it["type"], it["priority"]) for it in definitions]
            for row in table["rows"] or ():
                name = row["object"]["metadata"]["name"]
                found = columns.row(name, row["object"])
                theirs[kind, name] = comparable(table["columnDefinitions"], row["cells"])
                ours[kind, name] = comparable(columns.describe()["columns"], found["cells"])
                levels[kind, name] = found["level"]
        for kind, name in expected:
            if not (resource := await client.resource(kind)).namespaced:
                await client.call("delete", resource, name=name)
    assert [(key, ours[key], theirs[key]) for key in theirs if ours[key] != theirs[key]] == []
    assert {key: levels[key] for key in expected} == expected


async def test_a_plain_reader_has_printer_columns_on_a_replica_and_after_a_warm_start(
    kube_lab, kube_namespace, gadgets, tmp_path
):
    rbac = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{kube_namespace}"
    rule = {"apiGroups": ["columns.example.com"], "resources": ["gadgets"], "verbs": ["list", "watch"]}
    kube_lab.create(f"{rbac}/roles", {"metadata": {"name": "reader"}, "rules": [rule]})
    role = BINDING["roleRef"] | {"kind": "Role", "name": "reader"}
    kube_lab.create(
        f"{rbac}/rolebindings",
        {"metadata": {"name": "reader"}, "roleRef": role, "subjects": [{"kind": "User", "name": "nobody"}]},
    )
    async with Client(kube_lab.kubeconfig) as client:
        await create(client, await client.resource(gadgets), kube_namespace, "a", GADGET)
    kubeconfig = tmp_path / "kubeconfig"
    kube_lab.write_kubeconfig(kubeconfig, user={"token": kube_lab.tokens["nobody"]})
    (tmp_path / "config.toml").write_text(f"""
        state_dir = "{tmp_path / "state"}"
        [sources.cluster]
        type = "kubernetes"
        kubeconfig = "{kubeconfig}"
        namespaces = ["{kube_namespace}"]
        resources = ["{gadgets}"]
    """)
    expected = [["NAME", "READY", "SIZE", "WRONG", "MADE"], ["a", "False", "<unknown>", "-", "20h"]]
    async with Daemon(tmp_path / "config.toml") as daemon, Daemon("--upstream", daemon.url) as replica:
        await replica.aio.wait_ready()
        assert (await cli("get", "gadgets", "-n", kube_namespace, "--server", replica.url)).rows == expected
    kube_lab.write_kubeconfig(kubeconfig, user={"token": "revoked"})
    async with Daemon(tmp_path / "config.toml") as daemon:
        assert (await cli("get", "gadgets", "-n", kube_namespace, "--server", daemon.url)).rows == expected


async def test_get_prints_what_kubectl_does(kube_lab, kube_namespace):
    async with Client(kube_lab.kubeconfig) as client:
        for _, name, body, _ in OBJECTS[:6]:
            await create(client, await client.resource("pods"), kube_namespace, name, body)
    columns = "Pod:.metadata.name,I:spec.initContainers[*].name,N:{.spec.nodeName},S:.status.containerStatuses[0].state"
    kubectl = [need_tool("kubectl", "run .ci/run"), "--kubeconfig", kube_lab.kubeconfig, "--cache-dir", ""]
    for arguments in (
        ["-o", "jsonpath={.items[*].metadata.name}"],
        ["oom", "-o", "jsonpath={.metadata.name} {.status.containerStatuses[0].restartCount}"],
        ["-o", r'jsonpath={range .items[*]}{.metadata.name}{"\t"}{.status.phase}{"\n"}{end}'],
        ["-o", f"custom-columns={columns}"],
        ["-o", "custom-columns=P:.status.phase", "--sort-by", ".status.phase"],
        [
            "-o",
            "custom-columns=R:.status.initContainerStatuses[0].restartCount",
            "--sort-by={.status.initContainerStatuses[0].restartCount}",
        ],
    ):
        command = ["get", "pods", "-n", kube_namespace, *arguments]
        theirs = await trio.run_process([*kubectl, *command], capture_stdout=True, stderr=subprocess.DEVNULL)
        ours = await cli(*command, "--kube", "pods", env={"KUBECONFIG": kube_lab.kubeconfig})
        assert ours.rows == [line.split() for line in theirs.stdout.decode().splitlines()]


def test_ages_are_rounded_as_kubectl_rounds_them():
    seconds = [-5, -1, 119, 120, 599, 10799, 10860, 8 * 3600 + 60, 49 * 3600, 8 * 86400, 731 * 86400, 9 * 365 * 86400]
    assert " ".join(map(rough_duration, seconds)) == "<invalid> 0s 119s 2m 9m59s 179m 3h1m 8h 2d1h 8d 2y1d 9y"
