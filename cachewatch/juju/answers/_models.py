"""What Juju's facades tell of a model: its listing, summary, config and `FullStatus`. Whoever asks has read access.

Storage is not in the cache, and so never in an answer.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

import attrs

from cachewatch.cache import REDACTED, Row
from cachewatch.juju.model import (
    Application,
    Branch,
    Machine,
    Model,
    Offer,
    Relation,
    RemoteApplication,
    Status,
    Unit,
    host_of,
)
from cachewatch.juju.status import grouped, hardware_text, is_shown, parent_of, ports_of, shown_relations
from cachewatch.juju.views import ModelData

from ._deltas import (
    Json,
    charm_url_of,
    delta_entity,
    duties_of,
    extras_of,
    id_of,
    message_of,
    only_set,
    plain,
    settings_of,
)
from ._patterns import Shown, narrowed


def cloud_tag(model: Model) -> str:
    """Clients refuse a tag with no name in it."""
    return f"cloud-{model.cloud or 'unknown'}"


def model_listing(model: Model) -> Json:
    owner = f"user-{model.owner or 'admin'}"
    return {"name": model.name, "uuid": model.model_uuid, "type": model.type or "iaas", "owner-tag": owner}


def model_summary(data: ModelData, model: Model) -> Json:
    machines = [machine for machine in data.values(Machine) if machine.life in ("alive", None)]
    cores = sum(hardware.cpu_cores or 0 for machine in machines if (hardware := machine.hardware_characteristics))
    counts = only_set({"machines": len(machines), "cores": cores, "units": len(data.rows(Unit))})
    return _described(data, model) | {
        "user-access": "read",
        "last-connection": None,
        "counts": [{"entity": entity, "count": count} for entity, count in counts.items()],
    }


def model_info(data: ModelData, model: Model, user: str) -> Json:
    return _described(data, model) | {
        "users": [{"model-tag": "", "user": user, "display-name": user, "last-connection": None, "access": "read"}],
        "machines": [_machine_info(machine) for machine in data.values(Machine)] or None,
        "secret-backends": None,
    }


def model_config(model: Model) -> Json:
    return {"config": {key: {"value": value, "source": "model"} for key, value in settings_of(model).items()}}


def _described(data: ModelData, model: Model) -> Json:
    provider = settings_of(model).get("type")
    return {
        **model_listing(model),
        "controller-uuid": model.controller_uuid or data.controller().uuid or "",
        "is-controller": bool(model.is_controller),
        "cloud-tag": cloud_tag(model),
        **only_set({"provider-type": provider != REDACTED and provider, "cloud-region": model.cloud_region}),
        "life": model.life or "alive",
        "status": {"status": model.status.current, "info": model.status.message, "since": model.status.since},
        "sla": plain(model.sla) or {"level": "", "owner": ""},
        "agent-version": model.version or None,
    }


def _machine_info(machine: Machine) -> Json:
    keys = {
        "id": machine.id,
        "hardware": plain(machine.hardware_characteristics),
        "instance-id": machine.instance_id,
        "status": machine.agent_status.current,
    }
    found = only_set(keys)
    if "cpu-cores" in found.get("hardware", ()):
        found["hardware"]["cores"] = found["hardware"].pop("cpu-cores")
    return found


def prepare_status(live: ModelData, model: Model, patterns: Sequence[str]) -> Callable[[], Json]:
    """Copy the model as it is now. The function gives its status, on any thread and without the cache's lock.

    That raises `ValueError` for more patterns, or longer ones, than anyone means.
    """
    statuses = {each.name: live.application_status(each) for each in live.values(Application)}
    kinds = Application, Branch, Machine, Offer, Relation, RemoteApplication, Unit
    data = _Copy(live.source, live.uuid, {kind: live.rows(kind).copy() for kind in kinds}, statuses)

    def render() -> Json:
        whole = Shown(data.values(Machine), data.values(Application), data.values(Unit))
        return _Renderer(data, model, narrowed(whole, patterns) if patterns else whole).document()

    return render


@attrs.frozen
class _Copy(ModelData):
    _rows: dict[type, dict[str, Row]]
    _statuses: dict[str, Status]

    def rows(self, kind: type) -> dict[str, Row]:
        return self._rows[kind]

    def application_status(self, application: Application) -> Status:
        return self._statuses[application.name]


def _status(status: Status | None, life: str | None = None, *, all_data: bool = False) -> Json:
    status = status or Status("")
    return {
        "status": status.current,
        "info": message_of(status),
        "data": {key: value for key, value in (status.data or {}).items() if all_data or key == "relation-id"},
        "since": status.since,
        "kind": "",
        "version": status.version,
        "life": _life(life),
    }


def _life(life: str | None) -> str:
    return "" if life in ("alive", None) else str(life)


def _base(base: str | None) -> Json:
    name, _, channel = (base or "").partition("@")
    return {"name": name, "channel": f"{channel}/stable" if channel and "/" not in channel else channel}


def _endpoints(extras: Json) -> dict[str, Json]:
    return {name: {"name": name, **end, "limit": 0} for name, end in extras.get("endpoints", {}).items()}


def _offer(offer: Offer) -> Json:
    extras = extras_of(offer)
    return {
        "offer-name": offer.offer_name,
        "application-name": offer.application_name or "",
        "charm": extras.get("charm", ""),
        "endpoints": _endpoints(extras),
        "active-connected-count": offer.active_connected_count or 0,
        "total-connected-count": offer.total_connected_count or 0,
    }


def _branch(branch: Branch) -> Json:
    delta = delta_entity(branch)
    return {key: delta[key] for key in ("assigned-units", "created", "created-by")}


class _Renderer:
    def __init__(self, data: ModelData, model: Model, shown: Shown) -> None:
        self._data, self._model, self._bystanders = data, model, shown.bystanders
        self._is_kubernetes = model.type == "caas"
        self._machines, self._units = grouped(shown.machines, host_of), grouped(shown.units, parent_of)
        self._applications = {each.name: each for each in shown.applications}
        self._remotes = {each.name: each for each in data.values(RemoteApplication) if is_shown(each)}
        related = {*self._applications, *self._remotes}.difference(shown.bystanders)
        self._relations = [
            relation
            for relation in sorted(shown_relations(data.values), key=id_of)
            if any(end.application_name in related for end in relation.endpoints)
        ]
        self._related: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        for relation in self._relations:
            for near, far in zip(relation.endpoints, reversed(relation.endpoints), strict=True):
                if near.relation.name and near.application_name in related:
                    self._related[near.application_name][near.relation.name].add(far.application_name)

    def document(self) -> Json:
        model = self._model
        return {
            "model": {
                "name": model.name,
                "type": model_listing(model)["type"],
                "cloud-tag": cloud_tag(model),
                **only_set({"region": model.cloud_region}),
                "version": model.version or "",
                "available-version": extras_of(model).get("upgrade-available", ""),
                "model-status": _status(model.status, all_data=True),
                "meter-status": {"color": "", "message": ""},
                "sla": model.sla.level if model.sla else "",
            },
            "machines": self._machines_in(None),
            "applications": {name: self._application(each) for name, each in self._applications.items()},
            "remote-applications": {name: self._remote(each) for name, each in self._remotes.items()},
            "offers": {each.offer_name: _offer(each) for each in self._data.values(Offer)},
            "relations": list(map(self._relation, self._relations)) or None,
            "controller-timestamp": datetime.now(UTC),
            "branches": {each.name: _branch(each) for each in self._data.values(Branch)},
        }

    def _machines_in(self, host: str | None) -> Json:
        return {machine.id: self._machine(machine) for machine in self._machines.get(host, ())}

    def _machine(self, machine: Machine) -> Json:
        extras, hardware = extras_of(machine), machine.hardware_characteristics
        optional = {
            "hostname": machine.hostname,
            "ip-addresses": machine.ip_addresses,
            "network-interfaces": extras.get("network-interfaces"),
            "lxd-profiles": extras.get("lxd-profiles"),
            "primary-controller-machine": extras.get("ha-primary"),
        }
        return {
            "agent-status": _status(machine.agent_status, machine.life),
            "instance-status": _status(machine.instance_status),
            "modification-status": _status(machine.modification_status),
            "dns-name": machine.dns_name or "",
            "instance-id": machine.instance_id or "pending",
            "display-name": extras.get("display-name", ""),
            "base": _base(machine.base),
            "id": machine.id,
            "containers": self._machines_in(machine.id),
            "constraints": extras.get("constraints", ""),
            "hardware": hardware_text(hardware) if hardware else "",
            **duties_of(machine),
            **only_set(optional),
        }

    def _application(self, application: Application) -> Json:
        name, extras = application.name, extras_of(application)
        optional = {
            "charm-channel": application.charm_channel,
            "charm-rev": application.charm_revision,
            "int": application.scale,
            "provider-id": extras.get("provider-id"),
        }
        return {
            "charm": charm_url_of(application),
            "charm-version": extras.get("charm-version", ""),
            "charm-profile": extras.get("charm-profile", ""),
            "base": _base(application.base),
            "exposed": bool(application.exposed),
            "life": _life(application.life),
            "relations": self._relations_of(name, extras),
            "can-upgrade-to": application.can_upgrade_to or "",
            "subordinate-to": [] if name in self._bystanders else application.subordinate_to or [],
            "units": None if application.subordinate else self._units_under(Application, name),
            "meter-statuses": None,
            "status": _status(self._data.application_status(application), all_data=True),
            "workload-version": application.workload_version or "",
            "endpoint-bindings": extras.get("endpoint-bindings"),
            "public-address": application.public_address or "",
            **only_set(optional),
        }

    def _relations_of(self, name: str, extras: Json) -> Json:
        """The command's lists, where there are any, say more than the relations that were joined from them."""
        listed = extras.get("relations") if name not in self._bystanders else None
        return {
            endpoint: sorted({each if isinstance(each, str) else each["related-application"] for each in others or ()})
            for endpoint, others in (listed or self._related[name]).items()
        }

    def _units_under(self, cls: type, parent: str) -> Json:
        return {unit.name: self._unit(unit) for unit in self._units.get((cls, parent), ())}

    def _unit(self, unit: Unit) -> Json:
        application = self._data.get(Application, unit.application)
        optional = {
            "leader": unit.leader,
            "provider-id": unit.provider_id,
            "address": self._is_kubernetes and unit.private_address,
        }
        return {
            "agent-status": _status(unit.agent_status, unit.life),
            "workload-status": _status(unit.workload_status),
            "workload-version": unit.workload_version or "",
            "machine": "" if unit.principal else unit.machine_id or "",
            "opened-ports": ports_of(unit, of_pod=self._is_kubernetes) or None,
            "public-address": "" if self._is_kubernetes else unit.public_address or "",
            "charm": unit.charm_url or "" if application and unit.charm_url != application.charm_url else "",
            "subordinates": self._units_under(Unit, unit.name) or None,
            **only_set(optional),
        }

    def _remote(self, remote: RemoteApplication) -> Json:
        extras = extras_of(remote)
        return {
            "offer-url": remote.offer_url or "",
            "offer-name": remote.name,
            "endpoints": list(_endpoints(extras).values()) or None,
            "life": _life(remote.life),
            "relations": self._relations_of(remote.name, extras),
            "status": _status(remote.status),
        }

    def _relation(self, relation: Relation) -> Json:
        links = [end.relation for end in relation.endpoints]
        scope = min((link.scope for link in links if link.scope), default="")  # "container" counts over "global"
        return {
            "id": id_of(relation),
            "key": relation.key,
            "interface": next((link.interface for link in links if link.interface), ""),
            "scope": scope,
            "endpoints": [
                {
                    "application": end.application_name,
                    "name": end.relation.name or "",
                    "role": end.relation.role or "",
                    "subordinate": scope == "container" and self._is_subordinate(end.application_name),
                }
                for end in relation.endpoints
            ],
            "status": _status(relation.status),
        }

    def _is_subordinate(self, name: str) -> bool:
        return name in self._applications and bool(self._applications[name].subordinate)
