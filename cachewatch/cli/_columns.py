"""The columns of each kind, from its value as plain data. The last one may be long."""

import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any, TypeAlias

from cachewatch.base import format_duration

from ._terminal import Styled, styled_status

Cell: TypeAlias = str | Styled
Column: TypeAlias = Callable[[Any], Cell]
Columns: TypeAlias = Mapping[str, Column]

_MOST_GUESSED = 5
_RECORD_FIELDS = {"uid", "generation", "spec", "status", "finalizers", "created_at"}
_NUMBER = re.compile(r"([0-9]{1,18})")


def at(value: Any, path: str) -> Any:
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def text_of(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return ",".join(map(text_of, value))
    if isinstance(value, dict):
        return ",".join(f"{key}={text_of(item)}" for key, item in value.items())
    return "" if value is None else ("yes" if value else "no") if isinstance(value, bool) else str(value)


def field(*paths: str) -> Column:
    """The first of these fields that has a value."""

    def column(value: Any) -> str:
        for path in paths:
            if text := text_of(at(value, path)):
                return text
        return ""

    return column


def status(path: str) -> Column:
    return lambda value: styled_status(text_of(at(value, path)))


def age(*paths: str) -> Column:
    timestamp = field(*paths)
    return lambda value: time_since(timestamp(value))


def time_since(timestamp: Any) -> str:
    try:
        seconds = (datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds()
    except (TypeError, ValueError):
        return ""
    if seconds < 1:
        return "0s"
    unit = 1 if seconds < 600 else 60
    return format_duration(seconds // unit * unit)


def model_colour(summary: Mapping[str, Any]) -> Styled:
    return Styled(f"{summary['status']} (stale)", "dim") if summary["stale"] else styled_status(summary["status"])


def natural_order(name: str) -> list[str | int]:
    """So that mysql/2 comes before mysql/10."""
    return [int(part) if n % 2 else part for n, part in enumerate(_NUMBER.split(name))]


def columns_for(kind: str, value: Any) -> Columns:
    if is_kubernetes(value):
        return _kubernetes_columns(value)
    if kind in JUJU_COLUMNS and (kind == "controller" or at(value, "model_uuid") is not None):
        return JUJU_COLUMNS[kind]
    if isinstance(value, dict) and value.keys() >= _RECORD_FIELDS:
        return RECORD_COLUMNS
    fields = value.items() if isinstance(value, dict) else ()
    names = [name for name, item in fields if name != "name" and not isinstance(item, dict | list)]
    return {name: field(name) for name in names[:_MOST_GUESSED]}


def is_kubernetes(value: Any) -> bool:
    return isinstance(value, dict) and "apiVersion" in value and "metadata" in value


def cells(columns: Columns, value: Any) -> list[Cell]:
    return [_cell(column, value) for column in columns.values()]


def _cell(column: Column, value: Any) -> Cell:
    try:
        return column(value)
    except (TypeError, LookupError, AttributeError):  # an object need not have the shape that its kind suggests
        return "?"


def _ports(unit: Any) -> str:
    return ",".join(map(_port_range, unit["port_ranges"] or ()))


def _port_range(ports: Any) -> str:
    first, last, protocol = ports["from_port"], ports["to_port"], ports["protocol"]
    return str(protocol) if first < 0 else f"{first}/{protocol}" if first == last else f"{first}-{last}/{protocol}"


def _unit_message(unit: Any) -> Cell:
    failing = at(unit, "agent_status.current") in ("error", "lost", "failed")
    workload, agent = unit["workload_status"]["message"], unit["agent_status"]["message"]
    return text_of((agent or workload) if failing else (workload or agent))


def _charm(application: Any) -> str:
    name = application["charm_name"] or (application["charm_url"] or "").rpartition("/")[2].rpartition(":")[2]
    return str(name) if application["charm_name"] else re.sub(r"-[0-9]+$", "", name)


def _revision(application: Any) -> str:
    found = re.search(r"-([0-9]+)$", application["charm_url"] or "")
    return text_of(application["charm_revision"]) or (found[1] if found else "")


def _machine_address(machine: Any) -> Cell:
    return field("dns_name")(machine) or next((str(address["value"]) for address in machine["addresses"] or ()), "")


def _interface(relation: Any) -> Cell:
    return field("relation.interface")(next(iter(relation["endpoints"]), None))


_STATUS = status("status.current")
_MESSAGE = field("status.message")

RECORD_COLUMNS: Columns = {
    "state": status("status.state"),
    "generation": field("generation"),
    "age": lambda record: time_since(datetime.fromtimestamp(record["created_at"], UTC).isoformat()),
    "message": _MESSAGE,
}

JUJU_COLUMNS: dict[str, Columns] = {
    "controller": {"controller": field("name"), "version": field("version"), "uuid": field("uuid")},
    "model": {
        "owner": field("owner"),
        "status": _STATUS,
        "life": field("life"),
        "type": field("type"),
        "cloud": field("cloud"),
        "region": field("cloud_region"),
        "version": field("version"),
    },
    "application": {
        "status": _STATUS,
        "version": field("workload_version"),
        "charm": _charm,
        "channel": field("charm_channel"),
        "rev": _revision,
        "exposed": field("exposed"),
        "message": _MESSAGE,
    },
    "unit": {
        "workload": status("workload_status.current"),
        "agent": status("agent_status.current"),
        "machine": field("machine_id"),
        "address": field("public_address", "private_address"),
        "ports": _ports,
        "since": age("workload_status.since"),
        "message": _unit_message,
    },
    "machine": {
        "state": status("agent_status.current"),
        "address": _machine_address,
        "instance": field("instance_id"),
        "base": field("base", "series"),
        "zone": field("hardware_characteristics.availability_zone"),
        "message": field("agent_status.message", "instance_status.message"),
    },
    "relation": {"id": field("id"), "interface": _interface, "status": _STATUS},
    "charm": {"life": field("life"), "version": field("charm_version")},
    "branch": {"branch": field("name"), "creator": field("created_by"), "age": age("created")},
    "annotation": {"annotations": field("annotations")},
    "action": {
        "action": field("name"),
        "receiver": field("receiver"),
        "status": status("status"),
        "age": age("enqueued"),
        "message": field("message"),
    },
    "block": {"type": field("type"), "message": field("message")},
    "offer": {
        "application": field("application_name"),
        "charm": field("charm_name"),
        "connected": field("total_connected_count"),
        "active": field("active_connected_count"),
    },
    "remote-application": {"status": _STATUS, "url": field("offer_url"), "message": _MESSAGE},
}


_AGE = age("metadata.creationTimestamp")


def _kubernetes_columns(value: Any) -> Columns:
    """Close to those that kubectl shows."""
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
        return styled_status("Terminating")
    conditions = {at(each, "type"): at(each, "status") for each in _items(value, "status.conditions")}
    if "Ready" in conditions:
        return styled_status("Ready" if conditions["Ready"] == "True" else "NotReady")
    return styled_status(text_of(at(value, "status.phase")))


def _pod_status(pod: Any) -> Cell:
    if at(pod, "metadata.deletionTimestamp"):
        return styled_status("Terminating")
    for prefix, path in (("Init:", "status.initContainerStatuses"), ("", "status.containerStatuses")):
        for container in _items(pod, path):
            reason = at(container, "state.waiting.reason") or at(container, "state.terminated.reason")
            if reason not in (None, "Completed", "PodInitializing"):
                return styled_status(reason)._replace(text=prefix + reason)
    return styled_status(at(pod, "status.reason") or at(pod, "status.phase") or "")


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
