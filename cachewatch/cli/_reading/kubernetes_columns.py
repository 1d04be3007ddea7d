"""The columns of Kubernetes objects, close to those that kubectl shows."""

from typing import Any

from .._terminal import status_span
from .columns import Cell, Column, Columns, age, at, field, status, text_of

_AGE = age("metadata.creationTimestamp")


def kubernetes_columns(value: Any) -> Columns:
    group = str(value["apiVersion"]).rpartition("/")[0]
    if group in ("", "apps", "batch") and (known := _BUILT_IN.get(str(value.get("kind")))):
        return known
    return {"status": _general_status, "age": _AGE}


def _items(value: Any, path: str) -> list[Any]:
    return list(at(value, path) or ())


def _out_of(have: str, want: str) -> Column:
    return lambda value: f"{at(value, have) or 0}/{at(value, want) or 0}"


def _number(path: str) -> Column:
    return lambda value: str(at(value, path) or 0)


def _size(*paths: str) -> Column:
    return lambda value: str(sum(len(_items(value, path)) for path in paths))


def _general_status(value: Any) -> Cell:
    if at(value, "metadata.deletionTimestamp"):
        return status_span("Terminating")
    conditions = {at(each, "type"): at(each, "status") for each in _items(value, "status.conditions")}
    if "Ready" in conditions:
        return status_span("Ready" if conditions["Ready"] == "True" else "NotReady")
    return status_span(text_of(at(value, "status.phase")))


def _pod_status(pod: Any) -> Cell:
    if at(pod, "metadata.deletionTimestamp"):
        return status_span("Terminating")
    for prefix, path in (("Init:", "status.initContainerStatuses"), ("", "status.containerStatuses")):
        for container in _items(pod, path):
            reason = at(container, "state.waiting.reason") or at(container, "state.terminated.reason")
            if reason not in (None, "Completed", "PodInitializing"):
                return status_span(reason)._replace(text=prefix + reason)
    return status_span(at(pod, "status.reason") or at(pod, "status.phase") or "")


def _pod_ready(pod: Any) -> str:
    ready = sum(bool(container.get("ready")) for container in _items(pod, "status.containerStatuses"))
    return f"{ready}/{len(_items(pod, 'spec.containers'))}"


def _pod_restarts(pod: Any) -> str:
    return str(sum(container.get("restartCount", 0) for container in _items(pod, "status.containerStatuses")))


def _service_ports(service: Any) -> str:
    return ",".join(f"{port['port']}/{port.get('protocol', 'TCP')}" for port in _items(service, "spec.ports"))


def _subject(event: Any) -> str:
    return f"{text_of(at(event, 'involvedObject.kind')).lower()}/{text_of(at(event, 'involvedObject.name'))}"


_REPLICAS = {"ready": _out_of("status.readyReplicas", "spec.replicas")}

_BUILT_IN: dict[str, Columns] = {
    "Pod": {
        "ready": _pod_ready,
        "status": _pod_status,
        "restarts": _pod_restarts,
        "age": _AGE,
        "node": field("spec.nodeName"),
    },
    "Deployment": {
        **_REPLICAS,
        "up-to-date": _number("status.updatedReplicas"),
        "available": _number("status.availableReplicas"),
        "age": _AGE,
    },
    "StatefulSet": {**_REPLICAS, "age": _AGE},
    "ReplicaSet": {**_REPLICAS, "age": _AGE},
    "DaemonSet": {"ready": _out_of("status.numberReady", "status.desiredNumberScheduled"), "age": _AGE},
    "Job": {"succeeded": _number("status.succeeded"), "failed": _number("status.failed"), "age": _AGE},
    "CronJob": {"schedule": field("spec.schedule"), "last": age("status.lastScheduleTime"), "age": _AGE},
    "Service": {
        "type": field("spec.type"),
        "cluster-ip": field("spec.clusterIP"),
        "ports": _service_ports,
        "age": _AGE,
    },
    "Node": {"status": _general_status, "version": field("status.nodeInfo.kubeletVersion"), "age": _AGE},
    "ConfigMap": {"data": _size("data", "binaryData"), "age": _AGE},
    "Secret": {"type": field("type"), "data": _size("data"), "age": _AGE},
    "Event": {
        "seen": age("lastTimestamp", "eventTime", "metadata.creationTimestamp"),
        "type": status("type"),
        "reason": field("reason"),
        "object": _subject,
        "message": field("message"),
    },
}
