"""Each scenario runs on `FakeKubernetes` and on a real server. It must pass on both, and get the same answers."""

import contextlib
import json
import re
from pathlib import Path

import pytest
import trio
import yaml

from cachewatch.base import FeedError
from cachewatch.testing import FakeKubernetes, NotModelled
from tests.support.kubernetes.real import BUILT_IN, RealKubernetes, built_in
from tests.support.kubernetes.watching import synced, take
from tests.support.waiting import eventually

DEFINITIONS = Path(__file__).with_name("widgets.yaml")
HOLD = ["example.com/hold"]
SCENARIOS = []
scenario = SCENARIOS.append


def manifest(api_version, kind, name, metadata=None, **fields):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, **(metadata or {})}, **fields}


def config_map(name, data=None, **metadata):
    return manifest("v1", "ConfigMap", name, metadata, data=data or {})


def widget(name="w", metadata=None, **spec):
    return manifest("contract.example.com/v1", "Widget", name, metadata, spec={"colour": "red", **spec})


def template(**spec):
    return {"metadata": {"labels": {"app": "a"}}, "spec": {"containers": [{"name": "c", "image": "i:1"}], **spec}}


def workload(kind="Deployment", name="d", **spec):
    return manifest(
        "apps/v1", kind, name, spec={"selector": {"matchLabels": {"app": "a"}}, "template": template(), **spec}
    )


def pod(name, **spec):
    return manifest("v1", "Pod", name, {"labels": {"app": "a"}}, spec=template(**spec)["spec"])


def definition(properties, **version):
    schema = {"openAPIV3Schema": {"type": "object", "properties": properties}}
    versions = [{"name": "v1", "served": True, "storage": True, "schema": schema, **version}]
    spec = {"group": "a.example.com", "scope": "Cluster", "names": {"plural": "as", "kind": "A"}, "versions": versions}
    return manifest("apiextensions.k8s.io/v1", "CustomResourceDefinition", "as.a.example.com", spec=spec)


def owned_by(*owners, **flags):
    return [
        {key: each.get(key) or each["metadata"][key] for key in ("apiVersion", "kind", "name", "uid")} | flags
        for each in owners
    ]


def refused(call, *arguments, **options):
    with pytest.raises(FeedError) as caught:
        call(*arguments, **options)
    return caught.value.code


def version(value):
    return value["metadata"]["resourceVersion"]


def names(cluster, resource="cm", **selectors):
    return [each["metadata"]["name"] for each in cluster.list(resource, namespace=cluster.namespace, **selectors)]


@scenario
def creation(cluster):
    cluster.create(config_map("a", {"k": "v"}) | {"unknown": 1})
    assert refused(cluster.create, config_map("a")) == 409
    assert re.fullmatch("made-.{5}", cluster.create(config_map("", generateName="made-"))["metadata"]["name"])
    for metadata in ({"labels": {"a": "not valid"}}, {"finalizers": ["bare"]}, {"annotations": {"a b": ""}}):
        assert refused(cluster.create, config_map("b", **metadata)) == 422
    assert [refused(cluster.create, config_map(name)) for name in ("", "Upper", "a_b")] == [422] * 3
    assert refused(cluster.create, config_map("b", {"k": 1})) == 400
    assert refused(cluster.create, config_map("b", {"a/b": ""})) == 422
    assert refused(cluster.create, config_map("b", resourceVersion="5")) == 500
    assert refused(cluster.create, config_map("b", namespace="absent")) == 404
    assert refused(cluster.create, widget(metadata={"labels": {"a": 1}})) == 400
    path = f"/api/v1/namespaces/{cluster.namespace}/configmaps"
    assert cluster.request("POST", f"{path}?fieldValidation=Strict", config_map("b") | {"date": {}})[0] == 400
    assert cluster.request("POST", path, config_map("b", namespace="kube-system"))[0] == 400


@scenario
def updates_and_patches(cluster):
    first = cluster.create(config_map("a", {"k": "1", "l": "1"}))
    assert version(cluster.update(first)) == version(cluster.patch("cm", "a", {"data": {"k": "1"}})) == version(first)
    assert version(cluster.update(first | {"data": {"k": "2", "l": "1"}})) != version(first)
    assert refused(cluster.update, first) == 409
    assert refused(cluster.patch, "cm", "a", {"metadata": {"resourceVersion": version(first)}}) == 409
    assert cluster.patch("cm", "a", {"data": {"k": None, "m": "3"}})["data"] == {"l": "1", "m": "3"}
    assert cluster.patch("cm", "a", [{"op": "move", "from": "/data/l", "path": "/data/n"}])["data"] == {
        "m": "3",
        "n": "1",
    }
    assert refused(cluster.patch, "cm", "a", [{"op": "test", "path": "/data/m", "value": "4"}]) == 422
    assert refused(cluster.patch, "cm", "a", [{"op": "remove", "path": "/data/absent"}]) == 422
    assert refused(cluster.patch, "cm", "a", {"data": {"k": 1}}) == 422
    assert refused(cluster.patch, "cm", "a", {"metadata": {"uid": "other"}}) == 422
    assert refused(cluster.patch, "cm", "a", {"metadata": {"name": "other"}}) == 400
    assert refused(cluster.update, config_map("a", uid="other")) == 409
    assert refused(cluster.patch, "cm", "a", {}, subresource="status") == 404
    assert (refused(cluster.update, config_map("b")), refused(cluster.patch, "cm", "b", {})) == (404, 404)
    cluster.update(config_map("a", {"k": "3"}) | {"immutable": True})
    assert refused(cluster.patch, "cm", "a", {"data": {"k": "4"}}) == 422


@scenario
def custom_resources(cluster):
    made = cluster.create(widget(unknown=1, code=None, note=None, free={"a": {"b": None}}, parts=[{"name": "p"}]))
    assert made["spec"] == {
        "colour": "red",
        "size": 1,
        "note": None,
        "free": {"a": {"b": None}},
        "parts": [{"name": "p", "weight": 5}],
    }
    wrong = [{"colour": "pink"}, {"colour": None}, {"size": 10}, {"size": "1"}, {"code": "A"}, {"since": "today"}]
    for spec in (*wrong, {"port": True}, {"tags": ["a", "a"]}, {"parts": [{"name": "p"}] * 2}, {"parts": [{}]}):
        assert refused(cluster.create, widget("x", **spec)) == 422, spec
    assert refused(cluster.update, widget()) == 422  # it names no version
    assert refused(cluster.apply, widget("x", unknown=1)) == 500
    assert refused(cluster.apply, widget("x", size="1")) == 500


@scenario
def cel_rules(cluster):
    assert refused(cluster.create, widget(colour="green", size=5)) == refused(cluster.create, widget(size=7)) == 422
    cluster.create(widget(size=7, code="s", serial="1", parts=[{"name": "a", "label": "1"}]))
    assert refused(cluster.patch, "cwdg", "w", {"spec": {"serial": "2"}}) == 422
    cluster.patch("cwdg", "w", {"spec": {"parts": [{"name": "b", "label": "2"}, {"name": "a", "label": "1"}]}})
    assert refused(cluster.patch, "cwdg", "w", {"spec": {"parts": [{"name": "a", "label": "2"}]}}) == 422


@scenario
def status_and_generation(cluster):
    def after(resource, patch, **options):
        value = cluster.patch(resource, "w", patch, **options)
        return value["metadata"]["generation"], value.get("status")

    assert "status" not in cluster.create(widget() | {"status": {"size": 3}})
    assert after("cwdg", {"status": {"size": 3}, "metadata": {"labels": {"a": "b"}}}) == (1, None)
    assert after("cwdg", {"status": {"size": 3}, "spec": {"size": 3}}, subresource="status") == (1, {"size": 3})
    assert after("cwdg", {"spec": {"size": 2}}) == (2, {"size": 3})
    assert refused(cluster.patch, "cwdg", "w", {"status": {"size": "x"}}, subresource="status") == 422
    path = f"/apis/contract.example.com/v1/namespaces/{cluster.namespace}/widgets/w/status?fieldManager=m"
    for status, code in (({"size": 4}, 409), ({"a": 1, "b": 1}, 200), ({"a": 1}, 200)):
        body = widget(size=9) | {"status": status}
        assert cluster.request("PATCH", path, body, "application/apply-patch+yaml")[0] == code
    assert cluster.update(cluster.get("cwdg", "w") | {"status": {}}, subresource="status")["spec"]["size"] == 2
    cluster.create(manifest("contract.example.com/v1", "Gizmo", "w"))
    assert after("gizmos.contract", {"status": {"a": 1}}) == (2, {"a": 1})
    assert refused(cluster.patch, "gizmos.contract", "w", {}, subresource="status") == 404
    cluster.create(workload(name="w"))
    assert after("deploy", {"metadata": {"annotations": {"a": "b"}}}) == (2, {})
    assert after("deploy", {"status": {"replicas": 1, "readyReplicas": 0}}, subresource="status") == (
        2,
        {"replicas": 1},
    )


@scenario
def server_side_apply(cluster):
    first = cluster.apply(config_map("a", {"k": "1", "l": "1"}, labels={"a": "b"}), manager="one")
    assert version(cluster.apply(config_map("a", {"k": "1", "l": "1"}, labels={"a": "b"}), manager="one")) == version(
        first
    )
    assert refused(cluster.apply, config_map("a", {"k": "2"}), manager="two") == 409
    assert version(cluster.apply(config_map("a", {"k": "1", "m": "1"}), manager="two")) != version(first)
    assert cluster.apply(config_map("a", {"n": "1"}), manager="one")["data"] == {"k": "1", "m": "1", "n": "1"}
    cluster.apply(config_map("a", {"k": "3"}), manager="one", force=True)
    cluster.patch("cm", "a", {"data": {"m": "2"}})
    assert refused(cluster.apply, config_map("a", {"m": "1"}), manager="two") == 409
    assert cluster.apply(manifest("v1", "ConfigMap", "a"), manager="two")["data"] == {"k": "3", "m": "2"}
    assert refused(cluster.apply, config_map("a", resourceVersion=version(first))) == 409
    assert refused(cluster.apply, config_map("b", uid="1")) == 409
    assert refused(cluster.apply, config_map("b", {"k": 1})) == 500
    assert "managedFields" not in cluster.patch("cm", "a", {"metadata": {"managedFields": [{}]}})["metadata"]
    made = cluster.create(widget(metadata={"managedFields": [{}]}))
    cluster.update(widget(metadata={"managedFields": [{}], "resourceVersion": version(made)}, size=2))
    cluster.create(config_map("unmanaged"))
    cluster.patch("cm", "unmanaged", {"data": {"k": "1"}})
    assert refused(cluster.apply, config_map("unmanaged", {"k": "2"})) == 409
    cluster.apply(config_map("unmanaged", {"l": "2"}))
    cluster.apply(manifest("v1", "Secret", "s", stringData={"k": "1", "l": "1"}))
    cluster.apply(manifest("v1", "Secret", "s", stringData={"k": "2"}))


@scenario
def applied_lists(cluster):
    def parts(*listed):
        return [{"name": each} for each in listed]

    cluster.apply(
        widget(args=["a"], tags=["a", "b"], whole={"a": "1"}, parts=parts("a", "b", "c"), free={"x": {"y": 1}}),
        manager="one",
    )
    for spec in ({"args": ["b"]}, {"whole": {"b": "1"}}, {"free": {"x": {"y": 2}}}):
        assert refused(cluster.apply, widget(**spec), manager="two") == 409
    cluster.apply(widget(tags=["c", "b"], parts=[{"name": "d"}, {"name": "b", "label": "l"}], size=4), manager="two")
    cluster.patch("cwdg", "w", [{"op": "replace", "path": "/spec/parts/0/weight", "value": 6}])
    cluster.apply(widget(parts=parts("c", "a"), tags=["a"]), manager="one")
    cluster.apply(widget(), manager="one")
    assert cluster.apply(widget(), manager="two")["spec"] == {"colour": "red", "size": 1}
    cluster.apply(workload(replicas=3), manager="one")
    beside = manifest(
        "apps/v1", "Deployment", "d", spec={"template": {"spec": {"containers": [{"name": "s", "image": "s"}]}}}
    )
    cluster.apply(beside, manager="two")
    spec = cluster.apply(workload(), manager="one")["spec"]
    assert (spec["replicas"], [each["name"] for each in spec["template"]["spec"]["containers"]]) == (1, ["c", "s"])


@scenario
def built_in_kinds(cluster):
    container = {
        "name": "c",
        "tty": False,
        "image": "i",
        "ports": [{"containerPort": 80}],
        "env": [{"name": "E", "value": ""}, {"name": "N", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}],
        "resources": {
            "limits": {"cpu": 0.5, "memory": "1024Mi", "ephemeral-storage": "1.5Gi"},
            "requests": {"cpu": "0.25", "memory": 1000},
        },
        "readinessProbe": {"httpGet": {"port": 80}},
        "volumeMounts": [{"name": "v", "mountPath": "/v", "readOnly": False}],
    }
    full = template(
        containers=[container],
        serviceAccountName="s",
        volumes=[{"name": "v", "configMap": {"name": "m"}}, {"name": "e"}],
    )
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    job, rbac = {"template": template(restartPolicy="Never")}, "rbac.authorization.k8s.io/v1"
    for each in (
        workload(template=full, paused=False, minReadySeconds=0, replicas=0),
        workload("StatefulSet", serviceName="s", volumeClaimTemplates=[{"metadata": {"name": "c"}, "spec": claim}]),
        workload("DaemonSet"),
        workload("ReplicaSet"),
        manifest("batch/v1", "Job", "j", spec=job),
        manifest("batch/v1", "CronJob", "j", spec={"schedule": "* * * * *", "jobTemplate": {"spec": job}}),
        manifest("v1", "Secret", "s", stringData={"k": "v"}),
        manifest("v1", "ServiceAccount", "s"),
        manifest("v1", "Service", "s", spec={"ports": [{"port": 80}], "selector": {"app": "a"}}),
        manifest("v1", "Service", "n", spec={"ports": [{"port": 80}], "type": "NodePort"}),
        manifest("v1", "Service", "h", spec={"clusterIP": "None"}),
        manifest("v1", "PersistentVolumeClaim", "c", spec=claim),
        manifest(
            "v1", "Event", "e", involvedObject={"kind": "Pod", "name": "p", "namespace": cluster.namespace}, count=1
        ),
        manifest(
            "coordination.k8s.io/v1",
            "Lease",
            "l",
            spec={"holderIdentity": "a", "renewTime": "2026-01-01T01:00:00.000000+01:00"},
        ),
        manifest(
            "networking.k8s.io/v1",
            "NetworkPolicy",
            "n",
            spec={"podSelector": {}, "ingress": [{"ports": [{"port": 80}]}]},
        ),
        manifest(
            "networking.k8s.io/v1",
            "Ingress",
            "i",
            spec={"defaultBackend": {"service": {"name": "s", "port": {"number": 80}}}},
        ),
        manifest(rbac, "Role", "r", rules=[{"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}]),
        manifest(
            rbac, "RoleBinding", "r", roleRef={"kind": "Role", "name": "r"}, subjects=[{"kind": "User", "name": "u"}]
        ),
    ):
        cluster.apply(each)
        cluster.patch(each["kind"], each["metadata"]["name"], {"metadata": {"labels": {"l": "1"}}})
    assert refused(cluster.patch, "deploy", "d", {"spec": {"selector": {"matchLabels": {"app": None}}}}) == 422
    assert refused(cluster.create, workload(name="x", selector={"matchLabels": {"app": "b"}})) == 422
    assert refused(cluster.create, workload(name="x", template=template(containers=[{"name": "c"}]))) == 422
    assert refused(cluster.create, manifest("batch/v1", "Job", "x", spec={"template": template()})) == 422
    assert refused(cluster.create, manifest("v1", "Service", "x", spec={})) == 422
    assert refused(cluster.create, manifest("v1", "Event", "x", involvedObject={"namespace": "other"})) == 422
    assert refused(cluster.update, manifest("coordination.k8s.io/v1", "Lease", "l", spec={})) == 422
    assert refused(cluster.patch, "lease", "l", {"spec": {"renewTime": "2026-01-01T00:00:00Z"}}) == 422
    cluster.update(manifest("coordination.k8s.io/v1", "Lease", "new", spec={}))


def merged(value, patch):
    if not (isinstance(value, dict) and isinstance(patch, dict)):
        return patch
    return {key: merged(value.get(key), item) for key, item in (value | patch).items() if item is not None}


def sound(part, patch):
    job, rbac = {"template": template(restartPolicy="Never")}, "rbac.authorization.k8s.io/v1"
    if part == "container":
        part, patch = "pod", {"containers": [{"name": "c", "image": "i"} | patch], "volumes": [{"name": "v"}]}
    if part == "pod":
        return workload(template=template(**patch))
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    backend = {"service": {"name": "s", "port": {"number": 80}}}
    api_version, fields = {
        "CronJob": ("batch/v1", {"spec": {"jobTemplate": {"spec": job}}}),
        "Deployment": ("apps/v1", {"spec": workload()["spec"]}),
        "Ingress": ("networking.k8s.io/v1", {"spec": {"defaultBackend": backend}}),
        "Job": ("batch/v1", {"spec": job}),
        "NetworkPolicy": ("networking.k8s.io/v1", {}),
        "PersistentVolumeClaim": ("v1", {"spec": claim}),
        "PodDisruptionBudget": ("policy/v1", {}),
        "Role": (rbac, {}),
        "RoleBinding": (rbac, {"roleRef": {"kind": "Role", "name": "r"}}),
        "Service": ("v1", {"spec": {"ports": [{"port": 80}]}}),
        "StatefulSet": ("apps/v1", {"spec": workload()["spec"]}),
    }.get(part, ("v1", {}))
    return merged(manifest(api_version, part, "base", **fields), patch)


@scenario
def validation(cluster):
    wrong, number = [], 0
    for part, groups in yaml.safe_load(DEFINITIONS.with_name("validation.yaml").read_text()).items():
        if any(group.endswith("later") for group in groups):
            cluster.create(sound(part, {}))
        for group, patch in ((group, patch) for group, patches in groups.items() for patch in patches):
            code, number = None, number + 1
            try:
                if group.endswith("later"):
                    cluster.patch(part, "base", patch, subresource="status" if "status" in patch else None)
                else:
                    cluster.create(sound(part, patch) | {"metadata": {"name": f"n{number}"}})
            except FeedError as error:
                code = error.code
            if code != (422 if group.startswith("refused") else None):
                wrong.append(f"{part} {patch}: {code}")
    assert not wrong, "\n".join(wrong)


@scenario
def unsound_definitions(cluster):
    text, keyed = {"type": "string"}, {"type": "object", "properties": {"a": {"type": "string"}}}
    for field in (
        {},
        {"type": "int"},
        text | {"default": 1},
        text | {"anyOf": [text]},
        text | {"pattern": "(?!a)b"},
        keyed | {"$ref": "#/a"},
        keyed | {"additionalProperties": False},
        keyed | {"default": {"b": ""}},
        keyed | {"default": {}, "required": ["a"]},
        keyed | {"x-kubernetes-preserve-unknown-fields": False},
        {"type": "array", "items": text, "uniqueItems": True},
        {"type": "array", "items": keyed, "x-kubernetes-list-type": "set"},
        {"type": "array", "items": keyed, "x-kubernetes-list-type": "map"},
        {"type": "array", "items": keyed, "x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["a"]},
    ):
        assert refused(cluster.create, definition({"spec": field})) == 422, field
    assert refused(cluster.create, definition({"metadata": keyed})) == 422
    for column in ({"type": "int", "jsonPath": ".a"}, {"type": "date", "jsonPath": "a"}):
        assert refused(cluster.create, definition({}, additionalPrinterColumns=[column | {"name": "A"}])) == 422


@scenario
def kinds_without_namespaces(cluster):
    name = cluster.namespace
    for each in (
        manifest("v1", "Node", name, spec={"unschedulable": False}),
        manifest(
            "rbac.authorization.k8s.io/v1",
            "ClusterRole",
            f"a:{name}",
            rules=[{"nonResourceURLs": ["/"], "verbs": ["get"]}],
        ),
    ):
        made = cluster.create(each)
        assert "namespace" not in made["metadata"]
        cluster.delete(made["kind"], made["metadata"]["name"])


@scenario
def finalizers(cluster):
    made = cluster.create(widget(metadata={"finalizers": HOLD}))
    path = f"/apis/contract.example.com/v1/namespaces/{cluster.namespace}/widgets/w"
    assert cluster.request("DELETE", path, {"preconditions": {"uid": "other"}})[0] == 409
    cluster.delete("cwdg", "w")
    held = cluster.get("cwdg", "w")
    assert (held["metadata"]["generation"], "deletionTimestamp" in held["metadata"]) == (2, True)
    cluster.delete("cwdg", "w")
    assert version(cluster.get("cwdg", "w")) == version(held) != version(made)
    assert refused(cluster.patch, "cwdg", "w", {"metadata": {"finalizers": [*HOLD, "example.com/late"]}}) == 422
    assert version(cluster.patch("cwdg", "w", {"metadata": {"finalizers": None}})) == version(held)
    assert (cluster.get("cwdg", "w"), refused(cluster.delete, "cwdg", "w")) == (None, 404)


@scenario
def garbage_collection(cluster):
    one, two, three, four = (cluster.create(config_map(name)) for name in ("one", "two", "three", "four"))
    child = cluster.create(config_map("child", ownerReferences=owned_by(one)))
    cluster.create(config_map("grandchild", ownerReferences=owned_by(child)))
    cluster.create(config_map("shared", ownerReferences=owned_by(one, two)))
    cluster.create(config_map("stray", ownerReferences=owned_by(one | {"uid": "of-another"})))
    cluster.create(config_map("blocker", ownerReferences=owned_by(three, blockOwnerDeletion=True), finalizers=HOLD))
    cluster.create(config_map("last", ownerReferences=owned_by(four)))
    cluster.delete("cm", "one")
    eventually(lambda: names(cluster) == ["blocker", "four", "last", "shared", "three", "two"], lambda: names(cluster))
    eventually(lambda: cluster.get("cm", "shared")["metadata"]["ownerReferences"] == owned_by(two))
    cluster.delete("cm", "two", propagation="Orphan")
    cluster.delete("cm", "three", propagation="Foreground")
    cluster.delete("cm", "four", propagation="Foreground")
    eventually(lambda: names(cluster) == ["blocker", "shared", "three"], lambda: names(cluster))
    eventually(lambda: "deletionTimestamp" in cluster.get("cm", "blocker")["metadata"])
    assert "ownerReferences" not in cluster.get("cm", "shared")["metadata"]
    cluster.patch("cm", "blocker", {"metadata": {"finalizers": []}})
    eventually(lambda: names(cluster) == ["shared"])


@scenario
def deleting_a_namespace(cluster):
    name = f"{cluster.namespace}-doomed"
    cluster.create(manifest("v1", "Namespace", name))
    cluster.create(config_map("free", namespace=name))
    cluster.create(config_map("held", namespace=name, finalizers=HOLD))
    cluster.delete("ns", name)
    eventually(
        lambda: [("deletionTimestamp" in each["metadata"]) for each in cluster.list("cm", namespace=name)] == [True]
    )
    assert refused(cluster.create, config_map("late", namespace=name)) == 403
    cluster.patch("cm", "held", {"metadata": {"finalizers": None}}, namespace=name)
    eventually(lambda: cluster.get("ns", name) is None)


@scenario
def scale(cluster):
    cluster.create(workload())
    cluster.apply(widget(size=2))
    for resource, name, field in (("deploy", "d", "replicas"), ("cwdg", "w", "size")):
        scaled = cluster.patch(resource, name, {"spec": {"replicas": 4}}, subresource="scale")
        assert (scaled["kind"], cluster.get(resource, name)["spec"][field]) == ("Scale", 4)
        cluster.patch(resource, name, {"spec": {"replicas": 0}}, subresource="scale")
        assert (
            refused(
                cluster.patch, resource, name, {"metadata": {"resourceVersion": version(scaled)}}, subresource="scale"
            )
            == 409
        )
        assert refused(cluster.patch, resource, name, {"spec": {"replicas": -1}}, subresource="scale") == 422
    cluster.apply(widget(size=2))
    cluster.patch("cwdg", "w", {"spec": {"replicas": 3}}, subresource="scale")
    assert refused(cluster.apply, widget(size=2)) == 409


@scenario
def pods_and_eviction(cluster):
    def evict(name):
        path = f"/api/v1/namespaces/{cluster.namespace}/pods/{name}/eviction"
        return cluster.request("POST", path, manifest("policy/v1", "Eviction", name))[0]

    running = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}
    cluster.create(pod("pending"))
    for name in ("a", "b"):
        cluster.create(pod(name, nodeName="n"))
        cluster.patch("pods", name, running, subresource="status")
    assert refused(cluster.patch, "pods", "a", {"spec": {"nodeName": "other"}}) == 422
    assert names(cluster, "pods", fields="status.phase=Running,spec.nodeName!=") == ["a", "b"]
    assert names(cluster, "pods", fields="status.phase=Running,spec.hostNetwork=false,spec.host!=") == ["a", "b"]
    cluster.create(
        manifest(
            "policy/v1", "PodDisruptionBudget", "b", spec={"minAvailable": 1, "selector": {"matchLabels": {"app": "a"}}}
        )
    )
    assert [evict(name) for name in ("pending", "a", "absent")] == [201, 429, 404]
    cluster.patch("pdb", "b", {"status": {"observedGeneration": 1, "disruptionsAllowed": 1}}, subresource="status")
    assert [evict(name) for name in ("a", "a", "b")] == [201, 201, 429]
    assert cluster.get("pods", "a")["metadata"]["deletionGracePeriodSeconds"] == 30
    cluster.delete("pods", "a", grace_period=0)
    assert names(cluster, "pods") == ["b"]


@scenario
def lists(cluster):
    for name, colour in zip("abc", ("red", "blue", "red"), strict=True):
        cluster.create(widget(name, {"labels": {"n": name}}, colour=colour))
    assert names(cluster, "cwdg", labels="n in (a,b)", fields="spec.colour=red") == ["a"]
    assert names(cluster, "cwdg", fields="metadata.name!=a") == ["b", "c"]
    assert refused(cluster.list, "cwdg", fields="spec.size=1") == refused(cluster.list, "cwdg", labels="a b") == 400
    path = f"/apis/contract.example.com/v1/namespaces/{cluster.namespace}/widgets?limit=2"
    token = cluster.request("GET", path)[1]["metadata"]["continue"]
    cluster.delete("cwdg", "c")
    cluster.create(widget("d"))
    assert [each["metadata"]["name"] for each in cluster.request("GET", f"{path}&continue={token}")[1]["items"]] == [
        "c"
    ]


@scenario
def lists_across_namespaces(cluster):
    short, long = cluster.namespace, f"{cluster.namespace}-b"
    cluster.create(manifest("v1", "Namespace", long))
    for namespace in (short, long):
        cluster.create(config_map("a", namespace=namespace, labels={"of": short}))
    path = f"/api/v1/configmaps?limit=1&labelSelector=of%3D{short}"
    first = cluster.request("GET", path)[1]
    second = cluster.request("GET", f"{path}&continue={first['metadata']['continue']}")[1]
    assert [each["metadata"]["namespace"] for each in first["items"] + second["items"]] == [long, short]
    assert refused(cluster.list, "nodes", fields="metadata.namespace=a") == 400
    assert cluster.list("clusterroles", fields="metadata.namespace=a") == []


@scenario
def watches(cluster):
    async def follow():
        async with (
            synced(cluster, "cm", namespaces=[cluster.namespace], label_selector="on") as cache,
            cache.watch("cm") as watch,
        ):
            cluster.create(config_map("unselected"))
            for labels in ({"on": "1"}, {"on": "1"}, {"on": "2"}, {"on": None}, {"on": "3"}):
                cluster.patch("cm", "a", {"metadata": {"labels": labels}})
            cluster.delete("cm", "a")
            return await take(watch, 5)

    cluster.create(config_map("a"))
    assert trio.run(follow) == ["Added a", "Updated a", "Removed a", "Added a", "Removed a"]


def comparable(value, key=""):
    """Without what each server picks for itself."""
    if key in ("resourceVersion", "time", "creationTimestamp", "deletionTimestamp", "nodePort", "lastTransitionTime"):
        return "..."
    if key == "managedFields":
        value = sorted(value, key=lambda each: (each["manager"], each["operation"], each.get("subresource", "")))
    if isinstance(value, dict):
        return {comparable(name): comparable(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [comparable(item) for item in value]
    return re.sub(r"[-0-9a-f]{36}|10\.96\.\d+\.\d+|made-.{5}", "...", value) if isinstance(value, str) else value


def differing(ours, theirs, path=""):
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        ours, theirs = dict(enumerate(ours)), dict(enumerate(theirs))
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in ours | theirs:
            yield from differing(ours.get(key, "nothing"), theirs.get(key, "nothing"), f"{path}.{key}")
    elif ours != theirs:
        yield f"{path} is {ours!r}, and on the real server {theirs!r}"


def answers_to_writes(run, cluster):
    answers, request = [], cluster.request

    def recording(method, path, *rest):
        code, answer = request(method, path, *rest)
        if method != "GET":
            answers.append(
                (
                    f"{method} {path}",
                    code,
                    answer.get("reason", "") if answer["kind"] == "Status" else comparable(answer),
                )
            )
        return code, answer

    cluster.request = recording
    run(cluster)
    return answers


@pytest.fixture(scope="module")
def lab(kube_lab):
    cluster = RealKubernetes(kube_lab, "default")
    cluster.load(DEFINITIONS)
    yield kube_lab
    for plural in ("widgets", "gizmos"):  # other tests use these names too
        cluster.delete("crd", f"{plural}.contract.example.com")
        kube_lab.wait_for(f"/apis/contract.example.com/v1/{plural}", 404)


@pytest.mark.parametrize("run", SCENARIOS)
def test_the_fake_alone(run):
    with FakeKubernetes(DEFINITIONS, namespace="shop") as fake:
        run(fake)


@pytest.mark.parametrize("run", SCENARIOS)
def test_the_fake_answers_as_the_real_server_does(run, lab, kube_namespace):
    with (
        lab.collecting() if run.__name__ in ("garbage_collection", "deleting_a_namespace") else contextlib.nullcontext()
    ):
        expected = answers_to_writes(run, RealKubernetes(lab, kube_namespace))
    with FakeKubernetes(DEFINITIONS, namespace=kube_namespace) as fake:
        pairs = zip(answers_to_writes(run, fake), expected, strict=True)
    differences = [f"{ours[0]}: {each}" for ours, theirs in pairs for each in differing(ours[1:], theirs[1:])]
    assert not differences, "\n".join(differences)


@pytest.mark.parametrize("field", [{"const": "a"}, {"required": True}, {"type": ["string", "null"]}])
def test_json_schema_that_kubernetes_lacks_is_not_let_through(field):
    with pytest.raises(NotModelled, match="refuses or drops"):
        FakeKubernetes().create(definition({"spec": {"type": "string"} | field}))


def test_the_built_in_schemas_are_the_real_servers(kube_lab):
    ours, theirs = json.loads(BUILT_IN.read_text()), built_in(kube_lab)
    if ours["version"] != theirs["version"]:
        pytest.skip(f"they were taken from Kubernetes {ours['version']}")
    assert ours["schemas"] == theirs["schemas"]
    assert [each for each in ours["resources"] if each not in theirs["resources"]] == []
