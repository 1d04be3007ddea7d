"""Entities as the all-watchers send them. The keys are those of the structs that deltas are read with."""

import ipaddress
import re
import typing
import zlib
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

import attrs
import msgspec

from cachewatch.juju import model as entities
from cachewatch.juju.api import KINDS
from cachewatch.juju.model import NAMING, UNKNOWN, Address, Application, Machine, Relation, Status

Json = dict[str, Any]

_WIRE = {kind: (tag, body) for tag, (body, kind, _) in KINDS.items()}
#: Each class that watchers report, with its kind on the wire. Parents come before their children.
DELTA_KINDS: Mapping[type, str] = {
    cls: _WIRE[NAMING[cls][0]][0] for cls in (entities.Model, entities.Charm, Machine, *NAMING)
}

# Read from older releases or from Juju's own dumps, but never sent to a client by 3.6.
_NOT_SENT = {
    entities.Model: "cloud_credential user_permissions annotations",
    Application: "operator_status pod_spec annotations",
    entities.Unit: "series container_status open_port_ranges_by_endpoint annotations",
    Machine: "series config is_manual annotations",
    entities.Action: "parameters results",
    entities.RemoteApplication: "offer_uuid",
}
_ONLY_IF_SET = {"config", "hardware-characteristics", "charm-profiles", "hostname", "space-name", "space-id"}
_FAR_END = re.compile(r" for [\w-]+:[\w-]+$")
_NO_TIME = "0001-01-01T00:00:00Z"
_ZEROS: dict[object, object] = {
    str: "",
    bool: False,
    int: 0,
    datetime: _NO_TIME,
    entities.Constraints: {},
    entities.Sla: {"level": "", "owner": ""},
}


def delta_entity(entity: Any) -> Json:
    """The third item of a delta."""
    found = _fields(entity)
    if amend := _AMENDMENTS.get(type(entity)):
        found |= amend(entity)
    for key in found.keys() & {"agent-status", "workload-status", "instance-status"}:
        found[key].setdefault("since", _NO_TIME)
    return found


def plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [plain(item) for item in value] or None
    if isinstance(value, Status):
        optional = {"since": value.since, "data": value.data}
        return {"current": value.current, "message": message_of(value), "version": value.version} | only_set(optional)
    if isinstance(value, entities.Constraints | entities.Hardware):
        return {key: item for name, key, _ in _KEYS[type(value)] if (item := getattr(value, name)) is not None}
    return _fields(value) if attrs.has(type(value)) else value


def message_of(status: Status) -> str:
    """Without the far end of a failed relation hook, which the `juju` command adds for itself."""
    return _FAR_END.sub("", status.message) if status.data and "relation-id" in status.data else status.message


def only_set(keys: Json) -> Json:
    return {key: value for key, value in keys.items() if value}


def _fields(value: Any) -> Json:
    found = {}
    for name, key, zero in _KEYS[type(value)]:
        item = getattr(value, name)
        if item or key not in _ONLY_IF_SET:
            found[key] = zero if item is None else item if type(item) is str else plain(item)
    return found


def _keys(cls: type) -> list[tuple[str, str, object]]:
    """For each field that is sent: its name, its key, and what stands for None."""
    hints = {field.name: field.type for field in attrs.fields(cls)}
    names = _WIRE[NAMING[cls][0]][1].__struct_fields__ if cls in NAMING else hints
    return [
        (name, name.replace("_", "-"), _zero(name, hints[name]))
        for name in names
        if name not in _NOT_SENT.get(cls, "").split()
    ]


def _zero(name: str, hint: Any) -> object:
    return "alive" if name == "life" else _ZEROS.get(next(iter(typing.get_args(hint)), hint))


_KEYS = {cls: _keys(cls) for cls in vars(entities).values() if isinstance(cls, type) and attrs.has(cls)}


def extras_of(entity: Any) -> Json:
    found: Json = msgspec.json.decode(entity.extras or "{}")
    return found


def settings_of(model: entities.Model) -> Json:
    """Those that repeat what is known of a model anyway are there in every mode, and never redacted."""
    known = {"name": model.name, "uuid": model.model_uuid, "agent-version": model.version}
    return {**(model.config or {}), **only_set(known | {"type": model.type == "caas" and "kubernetes"})}


def charm_url_of(application: Application) -> str:
    """The command shortens a Charmhub URL to a name, and clients parse the name and revision out of a URL."""
    if application.charm_url or not application.charm_name:
        return application.charm_url or ""
    revision = "" if application.charm_revision is None else f"-{application.charm_revision}"
    return f"ch:{application.charm_name}{revision}"


def id_of(relation: Relation) -> int:
    """Clients keep relations by id. The command prints none, so one is then made from the key."""
    return zlib.crc32(relation.key.encode()) >> 1 if relation.id is None else relation.id


def duties_of(machine: Machine) -> Json:
    """The command prints only one word for these, and only of a controller's machines."""
    if machine.jobs is not None:
        return {"jobs": machine.jobs, "has-vote": bool(machine.has_vote), "wants-vote": bool(machine.wants_vote)}
    member = extras_of(machine).get("controller-member-status")
    return {
        "jobs": ["JobManageModel", "JobHostUnits"] if member else ["JobHostUnits"],
        "has-vote": member in ("has-vote", "removing-vote"),
        "wants-vote": member in ("has-vote", "adding-vote"),
    }


def addresses_of(machine: Machine) -> tuple[Address, ...]:
    """Status tells only the values, and clients choose among addresses by scope."""
    if machine.addresses is not None:
        return machine.addresses
    return tuple(_address(value) for value in dict.fromkeys((machine.dns_name, *(machine.ip_addresses or ()))) if value)


def _address(value: str) -> Address:
    try:
        address = ipaddress.ip_address(value)
    except ValueError:
        return Address(value, "hostname", "public")
    scope = "local-machine" if address.is_loopback else "local-cloud" if address.is_private else "public"
    return Address(value, f"ipv{address.version}", scope)


def _application(application: Application) -> Json:
    own = application.own_status or UNKNOWN
    return {"charm-url": charm_url_of(application), "status": plain(application.status if own == UNKNOWN else own)}


def _branch(branch: entities.Branch) -> Json:
    return {
        "created": int(branch.created.timestamp()) if branch.created else 0,
        "completed": 0,
        "charm-config": {name: plain(changes) for name, changes in branch.charm_config.items()},
    }


_AMENDMENTS: dict[type, Callable[[Any], Json]] = {
    entities.Model: lambda model: {"config": settings_of(model)},
    Application: _application,
    Machine: lambda machine: {"addresses": plain(addresses_of(machine)), **duties_of(machine)},
    Relation: lambda relation: {"id": id_of(relation)},
    entities.Branch: _branch,
}
