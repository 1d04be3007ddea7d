"""Each resource's columns: for a built-in one as in Kubernetes 1.34, and for a custom one as its definition says."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cachewatch.base import BadQuery
from cachewatch.cache import Cell, Column, Columns, Health, age, as_text, at, field, parse_path, since, values_at

from . import _cells as cells
from ._cells import NONE, UNKNOWN
from ._health import (
    event_health,
    general_health,
    job_health,
    node_health,
    pod_health,
    pod_ready,
    pod_restarts,
    pod_status,
    workload_health,
)

_CELL_CLASSES: dict[str, tuple[type, ...]] = {"integer": (int, float), "number": (int, float), "boolean": (bool,)}
CREATED = "metadata.creationTimestamp"
AGE = Column("Age", age(CREATED, default=UNKNOWN))


def table(*columns: Column, health: Callable[[Any], Health] = general_health) -> Columns:
    return Columns(columns, health, "Namespace")


def _text(name: str, *paths: str, default: str = "", wide: bool = False) -> Column:
    return Column(name, field(*paths, default=default), wide=wide)


def _count(name: str, path: str, type: str = "integer") -> Column:
    return Column(name, lambda data: at(data, path) or 0, type)


def _size(name: str, *paths: str, type: str = "string") -> Column:
    return Column(name, lambda data: sum(len(at(data, path) or ()) for path in paths), type)


def _template(spec: str = "spec") -> tuple[Column, ...]:
    containers = f"{spec}.template.spec.containers"
    return (
        Column("Containers", cells.each(containers, "name"), wide=True),
        Column("Images", cells.each(containers, "image"), wide=True),
        Column("Selector", cells.selector(f"{spec}.selector"), wide=True),
    )


_REPLICAS = (
    *(_count("Desired", "spec.replicas"), _count("Current", "status.replicas")),
    *(_count("Ready", "status.readyReplicas"), AGE),
)
_PHASE = Column("Status", cells.volume_phase, is_status=True)
_CLASSES = (
    Column("StorageClass", cells.storage_class),
    _text("VolumeAttributesClass", "spec.volumeAttributesClassName", default="<unset>"),
)
_VOLUME_MODE = _text("VolumeMode", "spec.volumeMode", default="<unset>", wide=True)
_FIRST_SEEN = ("firstTimestamp", "deprecatedFirstTimestamp", "eventTime")
LAST_SEEN = ("series.lastObservedTime", "lastTimestamp", "deprecatedLastTimestamp", *_FIRST_SEEN)
_EVENTS = table(
    Column("Last Seen", age(*LAST_SEEN, default=UNKNOWN)),
    Column("Type", field("type"), is_status=True),
    _text("Reason", "reason"),
    Column("Object", cells.event_subject),
    _text("Subobject", "involvedObject.fieldPath", "regarding.fieldPath", wide=True),
    Column("Source", cells.event_source, wide=True),
    Column("Message", lambda event: field("message", "note")(event).strip()),
    Column("First Seen", age(*_FIRST_SEEN, default=UNKNOWN), wide=True),
    Column("Count", cells.event_count, wide=True),
    Column("Name", wide=True),
    health=event_health,
)
_BINDINGS = table(
    Column("Role", cells.reference("roleRef", "kind")),
    AGE,
    *(Column(f"{kind}s", cells.subjects(kind), wide=True) for kind in ("User", "Group", "ServiceAccount")),
)
_UNDESCRIBED = table(Column("Created At", field(CREATED), "date"))

#: By the resource's name, with its group.
BUILT_IN = {
    "pods": table(
        Column("Ready", pod_ready),
        Column("Status", pod_status, is_status=True),
        Column("Restarts", pod_restarts),
        AGE,
        _text("IP", "status.podIP", default=NONE, wide=True),
        _text("Node", "spec.nodeName", default=NONE, wide=True),
        _text("Nominated Node", "status.nominatedNodeName", default=NONE, wide=True),
        Column("Readiness Gates", cells.readiness_gates, wide=True),
        health=pod_health,
    ),
    "deployments.apps": table(
        Column("Ready", cells.replicas),
        _count("Up-to-date", "status.updatedReplicas", "string"),
        _count("Available", "status.availableReplicas", "string"),
        AGE,
        *_template(),
        health=workload_health,
    ),
    "replicasets.apps": table(*_REPLICAS, *_template(), health=workload_health),
    "replicationcontrollers": table(
        *_REPLICAS,
        *_template()[:2],
        Column("Selector", cells.labels("spec.selector"), wide=True),
        health=workload_health,
    ),
    "statefulsets.apps": table(Column("Ready", cells.replicas), AGE, *_template()[:2], health=workload_health),
    "daemonsets.apps": table(
        _count("Desired", "status.desiredNumberScheduled"),
        _count("Current", "status.currentNumberScheduled"),
        _count("Ready", "status.numberReady"),
        _count("Up-to-date", "status.updatedNumberScheduled"),
        _count("Available", "status.numberAvailable"),
        Column("Node Selector", cells.labels("spec.template.spec.nodeSelector")),
        AGE,
        *_template(),
        health=workload_health,
    ),
    "jobs.batch": table(
        Column("Status", lambda job: job_health(job).status, is_status=True),
        Column("Completions", cells.completions),
        Column("Duration", cells.job_duration),
        AGE,
        *_template(),
        health=job_health,
    ),
    "cronjobs.batch": table(
        _text("Schedule", "spec.schedule"),
        _text("Timezone", "spec.timeZone", default=NONE),
        Column("Suspend", cells.suspended, "boolean"),
        _size("Active", "status.active", type="integer"),
        Column("Last Schedule", age("status.lastScheduleTime", default=NONE)),
        AGE,
        *_template("spec.jobTemplate.spec"),
    ),
    "services": table(
        _text("Type", "spec.type"),
        _text("Cluster-IP", "spec.clusterIP", default=NONE),
        Column("External-IP", cells.external_address),
        Column("Port(s)", cells.service_ports),
        AGE,
        Column("Selector", cells.labels("spec.selector"), wide=True),
    ),
    "ingresses.networking.k8s.io": table(
        _text("Class", "spec.ingressClassName", default=NONE),
        Column("Hosts", cells.hosts),
        Column("Address", cells.balancers),
        Column("Ports", lambda ingress: "80, 443" if at(ingress, "spec.tls") else "80"),
        AGE,
    ),
    "networkpolicies.networking.k8s.io": table(Column("Pod-Selector", cells.selector("spec.podSelector")), AGE),
    "endpoints": table(Column("Endpoints", cells.endpoints), AGE),
    "endpointslices.discovery.k8s.io": table(
        _text("AddressType", "addressType"),
        Column("Ports", cells.slice_ports),
        Column("Endpoints", cells.slice_addresses),
        AGE,
    ),
    "nodes": table(
        Column("Status", lambda node: node_health(node).status, is_status=True),
        Column("Roles", cells.roles),
        AGE,
        _text("Version", "status.nodeInfo.kubeletVersion"),
        Column("Internal-IP", cells.node_address("InternalIP"), wide=True),
        Column("External-IP", cells.node_address("ExternalIP"), wide=True),
        _text("OS-Image", "status.nodeInfo.osImage", default=UNKNOWN, wide=True),
        _text("Kernel-Version", "status.nodeInfo.kernelVersion", default=UNKNOWN, wide=True),
        _text("Container-Runtime", "status.nodeInfo.containerRuntimeVersion", default=UNKNOWN, wide=True),
        health=node_health,
    ),
    "namespaces": table(Column("Status", field("status.phase"), is_status=True), AGE),
    "configmaps": table(_size("Data", "data", "binaryData"), AGE),
    "secrets": table(_text("Type", "type"), _size("Data", "data"), AGE),
    "serviceaccounts": table(_size("Secrets", "secrets"), AGE),
    "persistentvolumeclaims": table(
        _PHASE,
        _text("Volume", "spec.volumeName"),
        Column("Capacity", cells.once_bound(field("status.capacity.storage", default="0"))),
        Column("Access Modes", cells.once_bound(cells.access_modes("status.accessModes"))),
        *(*_CLASSES, AGE, _VOLUME_MODE),
    ),
    "persistentvolumes": table(
        _text("Capacity", "spec.capacity.storage"),
        Column("Access Modes", cells.access_modes("spec.accessModes")),
        _text("Reclaim Policy", "spec.persistentVolumeReclaimPolicy"),
        _PHASE,
        Column("Claim", cells.reference("spec.claimRef", "namespace")),
        *(*_CLASSES, _text("Reason", "status.reason"), AGE, _VOLUME_MODE),
    ),
    "events": _EVENTS,
    "events.events.k8s.io": _EVENTS,
    "horizontalpodautoscalers.autoscaling": table(
        Column("Reference", cells.reference("spec.scaleTargetRef", "kind")),
        Column("Targets", cells.scaling_targets),
        _text("MinPods", "spec.minReplicas", default="<unset>"),
        _count("MaxPods", "spec.maxReplicas", "string"),
        _count("Replicas", "status.currentReplicas", "string"),
        AGE,
    ),
    "poddisruptionbudgets.policy": table(
        _text("Min Available", "spec.minAvailable", default="N/A"),
        _text("Max Unavailable", "spec.maxUnavailable", default="N/A"),
        _count("Allowed Disruptions", "status.disruptionsAllowed"),
        AGE,
    ),
    "leases.coordination.k8s.io": table(_text("Holder", "spec.holderIdentity"), AGE),
    "rolebindings.rbac.authorization.k8s.io": _BINDINGS,
    "clusterrolebindings.rbac.authorization.k8s.io": _BINDINGS,
    "roles.rbac.authorization.k8s.io": _UNDESCRIBED,
    "clusterroles.rbac.authorization.k8s.io": _UNDESCRIBED,
    "customresourcedefinitions.apiextensions.k8s.io": _UNDESCRIBED,
}


class PrinterColumn(NamedTuple):
    name: str
    type: str
    #: Empty if it could not be learnt.
    path: str
    priority: int = 0


def columns_of(name: str, printer_columns: Sequence[PrinterColumn], *, metadata_only: bool) -> Columns:
    if metadata_only:
        return table(AGE)
    if printer_columns:
        return table(*map(_column, printer_columns))
    return BUILT_IN.get(name) or table(Column("Status", lambda data: general_health(data).status, is_status=True), AGE)


def _column(column: PrinterColumn) -> Column:
    try:
        path = parse_path(column.path)
    except BadQuery:
        return Column(column.name, lambda data: UNKNOWN, column.type, column.priority > 0)
    return Column(column.name, lambda data: _cell(column.type, values_at(data, path)), column.type, column.priority > 0)


def _cell(kind: str, found: list[Any]) -> Cell:
    """The first value, and nothing if that is not of the column's type."""
    value = found[0] if found else None
    if value is None or kind == "string":
        return value if value is None else as_text(value)
    if kind == "date":
        return since(value) if isinstance(value, str) else None
    return None if type(value) not in _CELL_CLASSES.get(kind, ()) else int(value) if kind == "integer" else value
