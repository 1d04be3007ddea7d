"""Entities as `juju status --format=json` prints them: a pure function of one model's entities.

Each entry is written in Juju's order of keys. A key that is None there is filled from the entity's `extras`, if at all.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from datetime import MAXYEAR, MINYEAR, UTC, datetime
from typing import Any

import msgspec

from cachewatch.juju.model import (
    NAMING,
    Application,
    Controller,
    Hardware,
    Machine,
    Model,
    Offer,
    Relation,
    RemoteApplication,
    Status,
    Unit,
    host_of,
    port_text,
    series_of,
    with_failed_relation,
)

from ._wire import MONTHS

Entry = dict[str, Any]
#: Gives a model's entities of one class, in order of name.
Values = Callable[[type], Sequence[Any]]

_ORIGINS = {"ch": "charmhub", "cs": "charmstore", "local": "local"}
_VOTES = {(True, True): "has-vote", (True, False): "removing-vote", (False, True): "adding-vote"}
_UP_TO_2_9_31 = re.compile(r"2\.9\.([12]?\d|3[01])")
_NEEDS_QUOTES = re.compile(r'[\s,"]')


def render_status(model: Model, controller: Controller, values: Values, *, utc: bool = False) -> Entry:
    return _Renderer(model, controller, values, utc).document()


def unread_entities(model: Model, values: Values) -> Iterator[str]:
    """Name the entities that lack what only status tells."""
    if model.extras is None:
        yield "the model"
    for cls in (Application, Machine, Offer, RemoteApplication):
        kind, name = NAMING[cls]
        yield from (f"{kind} {getattr(each, name)}" for each in values(cls) if each.extras is None and is_shown(each))
    yield from (f"unit {unit.name}" for unit in values(Unit) if unit.leader is None and not _failed(unit.agent_status))


def is_shown(entity: object) -> bool:
    """A watcher also reports the stand-ins of those who consume an offer, which have no URL."""
    return not isinstance(entity, RemoteApplication) or bool(entity.offer_url or entity.extras)


def shown_relations(values: Values) -> list[Relation]:
    hidden = {each.name for each in values(RemoteApplication) if not is_shown(each)}
    return [each for each in values(Relation) if hidden.isdisjoint(end.application_name for end in each.endpoints)]


def _failed(status: Status) -> bool:
    """Whether it stands for one that Juju could not read."""
    return status.current == "unknown" and status.since is None and bool(status.message)


def _entry(keys: Entry, extras: str | None = None, always: Iterable[str] = ()) -> Entry:
    """Like Juju, leave out what is empty."""
    more = msgspec.json.decode(extras or "{}")
    if "status-error" in more:
        return {"status-error": more["status-error"]}
    return {key: value for key, value in (keys | more).items() if value or (value is not None and key in always)}


def _major_version(model: Model, controller: Controller, placed: Sequence[Application | Machine]) -> int:
    """The controller's, or that of the command that wrote the status. A model may be older than either."""
    if (major := (controller.version or "").partition(".")[0]).isdecimal():
        return int(major)
    if any(each.series for each in placed):
        return 2
    return 4 if model.sla is None and not (model.version or "").startswith(("2.", "3.")) else 3


def hardware_text(hardware: Hardware) -> str:
    def quoted(text: str | None) -> str | None:
        return json.dumps(text, ensure_ascii=False) if text and _NEEDS_QUOTES.search(text) else text

    pairs = {
        "arch": quoted(hardware.arch),
        "cores": hardware.cpu_cores,
        "cpu-power": hardware.cpu_power,
        "mem": None if hardware.mem is None else f"{hardware.mem}M",
        "root-disk": None if hardware.root_disk is None else f"{hardware.root_disk}M",
        "root-disk-source": quoted(hardware.root_disk_source),
        "tags": ",".join(quoted(tag) or "" for tag in hardware.tags or ()) or None,
        "availability-zone": quoted(hardware.availability_zone) or None,
        "virt-type": quoted(hardware.virt_type) or None,
    }
    return " ".join(f"{key}={value}" for key, value in pairs.items() if value is not None)


def ports_of(unit: Unit, *, of_pod: bool) -> list[str]:
    """Before Juju 4, those of a unit on Kubernetes are its Pod's own, as Kubernetes spells them."""
    spelt = str.upper if of_pod else str
    return [port_text(each.from_port, each.to_port, spelt(each.protocol)) for each in unit.port_ranges or ()]


def parent_of(unit: Unit) -> tuple[type, str]:
    """What status lists a unit under."""
    return (Unit, unit.principal) if unit.principal else (Application, unit.application)


def grouped(entities: Iterable[Any], parent: Callable[[Any], Hashable]) -> dict[Hashable, list[Any]]:
    groups = defaultdict(list)
    for entity in entities:
        groups[parent(entity)].append(entity)
    return groups


class _Renderer:
    def __init__(self, model: Model, controller: Controller, values: Values, utc: bool) -> None:
        self._model, self._controller, self._values, self._utc = model, controller, values, utc
        self._applications: dict[str, Application] = {each.name: each for each in values(Application)}
        self._major = _major_version(model, controller, [*self._applications.values(), *values(Machine)])
        # These releases compare a subordinate's charm with its principal's, so each seems to be upgrading.
        self._misjudges_subordinates = bool(_UP_TO_2_9_31.fullmatch(controller.version or model.version or ""))
        self._is_kubernetes = model.type == "caas"
        self._machines = grouped(values(Machine), host_of)
        self._units = grouped(values(Unit), parent_of)
        self._relations = {each.id: each for each in values(Relation) if each.id is not None}
        self._related: dict[str, dict[str, dict[str, Entry]]] = defaultdict(lambda: defaultdict(dict))
        for relation in shown_relations(values):
            self._relate(relation)

    def _relate(self, relation: Relation) -> None:
        scopes = {end.relation.scope for end in relation.endpoints}
        for near, far in zip(relation.endpoints, reversed(relation.endpoints), strict=True):
            if near.relation.name is not None:
                link = {
                    "related-application": far.application_name,
                    "interface": near.relation.interface,
                    "scope": "container" if "container" in scopes else near.relation.scope,
                }
                self._related[near.application_name][near.relation.name][far.application_name] = _entry(link)

    def document(self) -> Entry:
        remotes = filter(is_shown, self._values(RemoteApplication))
        keys = {
            "model": self._model_entry(),
            "machines": self._machines_in(None),
            "applications": {name: self._application(each) for name, each in self._applications.items()},
            "application-endpoints": {each.name: self._remote_application(each) for each in remotes},
            "offers": {each.offer_name: self._offer(each) for each in self._values(Offer)},
        }
        return _entry(keys, always=("machines", "applications"))

    def _model_entry(self) -> Entry:
        model = self._model
        keys = {
            "name": model.name,
            "type": model.type or "",
            "controller": self._controller.name,
            "cloud": model.cloud or "",
            "region": model.cloud_region,
            "version": model.version or "",
            "upgrade-available": None,
            "model-status": self._status(model.status, with_reason=True),
            "sla": model.sla and model.sla.level,
        }
        return _entry(keys, model.extras, ("type", "controller", "cloud", "version"))

    def _machines_in(self, host: str | None) -> Entry:
        return {machine.id: self._machine(machine) for machine in self._machines.get(host, ())}

    def _machine(self, machine: Machine) -> Entry:
        life, hardware = self._life(machine.life), machine.hardware_characteristics
        votes = _VOTES.get((bool(machine.has_vote), bool(machine.wants_vote)), "no-vote")
        keys = {
            "juju-status": self._status(machine.agent_status, life),
            "hostname": machine.hostname,
            "dns-name": machine.dns_name,
            "ip-addresses": list(machine.ip_addresses or ()),
            "instance-id": machine.instance_id or "pending",
            "display-name": None,
            "machine-status": self._status(machine.instance_status, life if self._major >= 4 else None),
            "modification-status": self._status(machine.modification_status),
            **self._platform(machine),
            "network-interfaces": None,
            "containers": self._machines_in(machine.id),
            "constraints": None,
            "hardware": hardware and hardware_text(hardware),
            "controller-member-status": votes if "JobManageModel" in (machine.jobs or ()) else None,
        }
        return _entry(keys, machine.extras, ("modification-status", "series", *["ha-primary"] * (self._major >= 4)))

    def _application(self, application: Application) -> Entry:
        # The command shortens a Charmhub URL to a name, so only such a charm has none.
        origin = _ORIGINS.get((application.charm_url or "ch").partition(":")[0], "unknown")
        keys = {
            "charm": application.charm_name or "" if origin == "charmhub" else application.charm_url,
            **self._platform(application),
            "os": (application.base or "unknown").partition("@")[0] if self._major == 2 else None,
            "charm-origin": origin,
            "charm-name": application.charm_name or "",
            "charm-rev": application.charm_revision or 0,
            "charm-channel": application.charm_channel,
            "charm-version": None,
            "charm-profile": None,
            "can-upgrade-to": application.can_upgrade_to,
            "scale": application.scale,
            "provider-id": None,
            "address": application.public_address,
            "exposed": bool(application.exposed),
            "life": self._life(application.life),
            "application-status": self._status(application.status) or {"current": "unknown"},
            "relations": self._relations_of(application.name, in_full=self._major > 2),
            "subordinate-to": list(application.subordinate_to or ()),
            "units": self._units_under(Application, application.name),
            "version": application.workload_version,
        }
        return _entry(keys, application.extras, ("charm", "series", "charm-name", "charm-rev", "exposed"))

    def _units_under(self, cls: type, parent: str) -> Entry:
        return {
            unit.name: self._unit(with_failed_relation(unit, self._relations))
            for unit in self._units.get((cls, parent), ())
        }

    def _unit(self, unit: Unit) -> Entry:
        if _failed(unit.workload_status):
            return self._status(unit.workload_status)
        judged_by = unit.principal if self._misjudges_subordinates and unit.principal else unit.name
        application = self._applications.get(judged_by.partition("/")[0])
        keys = {
            "workload-status": self._status(unit.workload_status),
            "juju-status": self._status(unit.agent_status),
            "leader": unit.leader,
            "upgrading-from": unit.charm_url if application and unit.charm_url != application.charm_url else None,
            "machine": None if unit.principal else unit.machine_id,
            "open-ports": ports_of(unit, of_pod=self._is_kubernetes and self._major < 4),
            "public-address": None if self._is_kubernetes else unit.public_address,
            "address": unit.private_address if self._is_kubernetes else None,
            "provider-id": unit.provider_id,
            "subordinates": self._units_under(Unit, unit.name),
        }
        return _entry(keys)

    def _remote_application(self, remote: RemoteApplication) -> Entry:
        keys = {
            "url": remote.offer_url,
            "endpoints": None,
            "life": self._life(remote.life),
            "application-status": self._status(remote.status),
            "relations": self._relations_of(remote.name, in_full=False),
        }
        return _entry(keys, remote.extras, ("url",))

    def _offer(self, offer: Offer) -> Entry:
        keys: Entry = {
            "application": offer.application_name,
            "charm": None,
            "total-connected-count": offer.total_connected_count,
            "active-connected-count": offer.active_connected_count,
            "endpoints": {},
        }
        return _entry(keys, offer.extras, ("application", "endpoints"))

    def _relations_of(self, application: str, *, in_full: bool) -> Entry:
        return {
            endpoint: [links[name] if in_full else name for name in sorted(links)]
            for endpoint, links in sorted(self._related[application].items())
        }

    def _platform(self, entity: Application | Machine) -> Entry:
        if self._major == 2:
            return {"series": entity.series or series_of(entity.base or "") or ""}
        name, _, channel = (entity.base or "").partition("@")
        return {"base": name and {"name": name, "channel": channel}}

    def _life(self, life: str | None) -> str | None:
        return None if life == "alive" and self._major < 4 else life

    def _status(self, status: Status | None, life: str | None = None, *, with_reason: bool = False) -> Entry:
        if status is not None and _failed(status):
            return {"status-error": status.message}
        if status is None or (status.current == "unknown" and status.since is None):
            return {}
        reason = status.data.get("reason") if with_reason and status.data else None
        keys = {
            "current": status.current,
            "message": status.message,
            "reason": isinstance(reason, str) and reason.strip("\n"),
            "since": status.since and self._time(status.since),
            "version": status.version,
            "life": life,
        }
        return {key: value for key, value in keys.items() if value}

    def _time(self, time: datetime) -> str:
        if self._utc or time.year in (MINYEAR, MAXYEAR):  # such as Go's zero time: another zone may be out of range
            return f"{time.astimezone(UTC).replace(tzinfo=None).isoformat(' ', 'seconds')}Z"
        local = time.astimezone()
        clock = local.isoformat(timespec="seconds").partition("T")[2].replace("+00:00", "Z")
        return f"{local.day:02} {MONTHS[local.month - 1]} {local.year} {clock}"
