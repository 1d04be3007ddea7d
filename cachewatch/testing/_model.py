"""One model of the fake controller, and the ways to change it."""

import random
from collections.abc import Iterable
from typing import Any

import msgspec

from cachewatch.juju.protocol import ID_FIELDS, Json

from ._state import ModelState, Pod, Row, State, default_fields, timestamp, wire_endpoint, wire_ports, wire_status

_WIRE_KINDS = {"offer": "applicationOffer", "remote-application": "remoteApplication"}


class FakeModel:
    """A model of a `FakeJuju`, made by its `add_model`. Every method takes effect at once.

    `**fields` are the fields of Juju's deltas with underscores for hyphens, such as `life="dying"` or
    `public_address="192.0.2.1"`. They replace the defaults.

    Attributes:
        uuid: Its UUID.
        name: Its name, without the owner.
        owner: The user who owns it.
        type: "iaas" or "caas".
    """

    def __init__(self, state: State, own: ModelState, controller_uuid: str, fields: Json) -> None:
        self.uuid, self.name, self.owner, self.type = uuid, name, owner, type = own.uuid, own.name, own.owner, own.type
        self._state, self._own, self._tables = state, own, own.tables
        self._random = random.Random(uuid)
        self._subnet = self._random.randrange(256)
        state.models[uuid] = own
        entity = {
            "name": name,
            "life": "alive",
            "owner": owner,
            "controller-uuid": controller_uuid,
            "is-controller": False,
            "config": {"name": name, "uuid": uuid, "logging-config": "<root>=INFO"},
            "status": self._status("available"),
            "constraints": {},
            "sla": {"level": "unsupported", "owner": ""},
            "type": type,
            "cloud": "microk8s" if type == "caas" else "localhost",
            "cloud-region": "localhost",
            "version": self._version,
        }
        self._put("model", uuid, entity, fields)

    def __repr__(self) -> str:
        return f"<FakeModel {self.owner}/{self.name}>"

    def names(self, kind: str) -> list[str]:
        """The names of its entities of one kind."""
        return list(self._table(kind))

    def get(self, kind: str, name: str) -> Json:
        """A copy of the entity as it goes over the wire. The model itself is ("model", its UUID)."""
        row = self._table(kind).get(name)
        if row is None:
            raise KeyError(f"model {self.name} has no {kind} {name!r}")
        entity: Json = msgspec.json.decode(row[2])
        return entity

    def add_application(
        self,
        name: str,
        /,
        *,
        units: int = 0,
        charm: str | None = None,
        channel: str = "latest/stable",
        base: str = "ubuntu@22.04",
        defaults: Json | None = None,
        **fields: Any,
    ) -> None:
        """Deploy an application, its charm (with the config `defaults`) and `units` active units."""
        url = charm if charm and ":" in charm else f"ch:amd64/{charm or name}-1"
        if defaults or url not in self._tables["charm"]:
            self.add("charm", url, **({"config": defaults} if defaults else {}))
        self._own.operators.pop(name, None)
        self._own.workload_versions.pop(name, None)
        self._own.bases[name], self._own.channels[name] = base, channel
        application = {
            "exposed": False,
            "charm-url": url,
            "owner-tag": "",
            "life": "alive",
            "min-units": 0,
            "constraints": {},
            "subordinate": False,
            "status": {"current": "unset", "message": "", "version": ""},
            "workload-version": "",
        }
        self._put("application", name, application, fields)
        for _ in range(units):
            self.add_unit(name)

    def add_machine(self, *, host: str | None = None, base: str = "ubuntu@22.04", **fields: Any) -> str:
        """Add a started machine, or a container on `host`, and return its id."""
        if host is not None:
            self.get("machine", host)
        name = self._next_name("" if host is None else f"{host}/lxd/")
        hostname = f"juju-{self.uuid[-6:]}-{name.replace('/', '-')}"
        machine = {
            "instance-id": hostname,
            "agent-status": self._status("started", version=self._version),
            "instance-status": self._status("running", "Running"),
            "life": "alive",
            "base": base,
            "container-type": "" if host is None else "lxd",
            "supported-containers": ["lxd"] if host is None else None,
            "supported-containers-known": True,
            "hardware-characteristics": {"arch": "amd64", "mem": 8192, "cpu-cores": 4},
            "jobs": ["JobHostUnits"],
            "addresses": [
                {"value": self._next_address(), "type": "ipv4", "scope": "local-cloud"},
                {"value": "127.0.0.1", "type": "ipv4", "scope": "local-machine"},
            ],
            "has-vote": False,
            "wants-vote": False,
            "hostname": hostname,
        }
        self._put("machine", name, machine, fields)
        return name

    def add_unit(
        self,
        application: str,
        /,
        *,
        status: str = "active",
        message: str = "",
        agent: str = "idle",
        machine: str | None = None,
        principal: str = "",
        ports: Iterable[str] = (),
        **fields: Any,
    ) -> str:
        """Add a unit and return its name. It gets a new machine unless it has a `machine` or a `principal`."""
        charm_url = self.get("application", application)["charm-url"]
        base = self._own.bases[application]
        if principal:
            host = self.get("unit", principal)
            machine, address = host["machine-id"], host["private-address"]
        elif self.type == "caas":
            machine, address = "", self._next_address()
        else:
            machine = self.add_machine(base=base) if machine is None else machine
            addresses = self.get("machine", machine)["addresses"]
            address = addresses[0]["value"] if addresses else ""
        name = self._next_name(f"{application}/")
        self._own.leaders.setdefault(application, name)
        unit = {
            "application": application,
            "base": base,
            "charm-url": charm_url,
            "life": "alive",
            "public-address": "" if self.type == "caas" else address,
            "private-address": address,
            "machine-id": machine,
            **wire_ports(ports),
            "principal": principal,
            "subordinate": bool(principal),
            "workload-status": self._status(status, message),
            "agent-status": self._status(agent, version=self._version),
        }
        self._put("unit", name, unit, fields)
        return name

    def add_relation(self, requirer: str, provider: str | None = None, /, *, interface: str | None = None) -> str:
        """Relate two `application:endpoint`s, or make a peer relation of one, and return the key."""
        ends = {requirer: "requirer", provider: "provider"} if provider else {requirer: "peer"}
        if not all(":" in end for end in ends):
            raise ValueError(f"endpoints must look like 'mysql:db', not {' and '.join(map(repr, ends))}")
        applications = [name for end in ends if (name := end.partition(":")[0]) in self._tables["application"]]
        contained = provider and any(self.get("application", name)["subordinate"] for name in applications)
        scope = "container" if contained else "global"
        interface = interface or requirer.partition(":")[2]
        endpoints = [wire_endpoint(end, role, interface, scope) for end, role in ends.items()]
        key = " ".join(ends)
        self._own.relation_statuses[key] = wire_status("joined", "", timestamp(self._state.clock()))
        self._put("relation", key, {"id": self._next("relation"), "endpoints": endpoints})
        return key

    def add(self, kind: str, name: str, /, **fields: Any) -> None:
        """Add a charm, branch, annotation, action, block, offer or remote-application."""
        self._table(kind)
        kind = _WIRE_KINDS.get(kind, kind)
        self._put(kind, name, default_fields(kind, self._now()), fields)

    def update(self, kind: str, name: str, /, **fields: Any) -> None:
        """Replace some fields. With none, watchers get the same delta again."""
        self._put(kind, name, self.get(kind, name), fields)

    def remove(self, kind: str, name: str, /) -> None:
        """Remove an entity; a unit takes its subordinates along, an application its units and relations."""
        if kind == "model":
            raise ValueError("a model is removed by FakeJuju.remove_model()")
        entity = self.get(kind, name)
        if kind == "application":
            for unit in self._units_of(name):
                self.remove("unit", unit)
            for key in self.names("relation"):
                if any(end.startswith(f"{name}:") for end in key.split()):
                    self.remove("relation", key)
        elif kind == "unit":
            marker = b'"principal":%b' % msgspec.json.encode(name)
            for unit in [unit for unit, row in self._tables["unit"].items() if marker in row[2]]:
                self.remove("unit", unit)
        self._state.remove(self.uuid, _WIRE_KINDS.get(kind, kind), name)
        self._own.rendered_status.clear()
        if kind == "unit" and self._own.leaders.get(application := entity["application"]) == name:
            del self._own.leaders[application]
            for successor in self._units_of(application)[:1]:
                self.set_leader(successor)

    def set_status(self, name: str, status: str, message: str = "") -> None:
        """Set the status of a unit's workload, an application, a machine's instance or (by UUID) the model."""
        fields = {"unit": "workload-status", "application": "status", "machine": "instance-status", "model": "status"}
        kind = self._kind_of(name, fields)
        self.update(kind, name, **{fields[kind]: self._status(status, message)})

    def set_agent_status(self, name: str, status: str, message: str = "") -> None:
        """Set the status of a unit's or a machine's agent."""
        kind = self._kind_of(name, ("unit", "machine"))
        self.update(kind, name, agent_status=self._status(status, message, self._version))

    def fail_hook(self, unit: str, hook: str = "config-changed") -> None:
        """Put the workload in error and leave the agent idle, as Juju reports it. `set_status` resolves it."""
        failed = self._status("error", f'hook failed: "{hook}"') | {"data": {"hook": hook}}
        self.update("unit", unit, workload_status=failed, agent_status=self._status("idle", version=self._version))

    def set_pod_status(
        self, unit: str, status: str, message: str = "", *, address: str = "", ports: Iterable[str] = ()
    ) -> None:
        """Only status shows a unit's Pod. Watchers hear only of an `error`, which takes the workload's place."""
        self._require_kubernetes()
        workload = self.get("unit", unit)["workload-status"]
        shown = self._status(status, message)
        old = self._own.pods.get(unit) or Pod(shown, "", [], None)
        if old.hidden and workload == old.status:
            workload = old.hidden
        crashed = status == "error"
        self._own.pods[unit] = Pod(shown, address or old.address, [*ports] or old.ports, workload if crashed else None)
        self.update("unit", unit, workload_status=shown if crashed else workload)

    def set_operator_status(self, application: str, status: str, message: str = "") -> None:
        """Only status shows this, and not on Juju 4. Watchers get the application again, unchanged."""
        self._require_kubernetes()
        self.update("application", application)
        self._own.operators[application] = self._status(status, message)

    def set_relation_status(self, key: str, status: str, message: str = "") -> None:
        """A new relation is "joined". Only status shows this; watchers hear nothing."""
        self.get("relation", key)
        self._own.relation_statuses[key] = self._status(status, message)
        self._own.rendered_status.clear()

    def set_workload_version(self, application: str, version: str, *, watched: bool = True) -> None:
        """Unless `watched`, only status shows it, as after a restart of the controller."""
        self.update("application", application, workload_version=version if watched else "")
        self._own.workload_versions[application] = version

    def set_leader(self, unit: str) -> None:
        """Make a unit its application's leader. Only status shows this; watchers hear nothing."""
        self._own.leaders[self.get("unit", unit)["application"]] = unit
        self._own.rendered_status.clear()

    def set_lost(self, name: str, lost: bool = True) -> None:
        """Make a unit's agent `lost` or a machine `down`. Only status shows this; watchers hear nothing."""
        self._kind_of(name, ("unit", "machine"))
        (self._own.silent_agents.add if lost else self._own.silent_agents.discard)(name)
        self._own.rendered_status.clear()

    def grant(self, user: str, access: str = "read") -> None:
        """Give a user "read", "write" or "admin" access."""
        if access not in ("read", "write", "admin"):
            raise ValueError(f"access must be read, write or admin, not {access!r}")
        self._own.access[user] = access

    def revoke(self, user: str) -> None:
        """Take a user's access away."""
        del self._own.access[user]

    def _require_kubernetes(self) -> None:
        if self.type != "caas":
            raise ValueError(f"model {self.name} has no Pods or operators: its type is {self.type!r}, not 'caas'")

    def _table(self, kind: str) -> dict[str, Row]:
        table = self._tables.get(_WIRE_KINDS.get(kind, kind))
        if table is None:
            raise ValueError(f"unknown kind {kind!r}; there are {', '.join(ID_FIELDS)}")
        return table

    @property
    def _version(self) -> str:
        return str(self._state.release)

    def _put(self, kind: str, name: str, entity: Json, fields: Json | None = None) -> None:
        if self.uuid not in self._state.models:
            raise ValueError(f"model {self.name} has been removed")
        kind = _WIRE_KINDS.get(kind, kind)
        given = {field.replace("_", "-"): value for field, value in (fields or {}).items()}
        entity = {"model-uuid": self.uuid, ID_FIELDS[kind]: name, **entity, **given}
        self._state.put(self.uuid, kind, name, entity)
        self._own.rendered_status.clear()

    def _kind_of(self, name: str, kinds: Iterable[str]) -> str:
        for kind in kinds:
            if name in self._tables[kind]:
                return kind
        raise KeyError(f"model {self.name} has no {' or '.join(kinds)} {name!r}")

    def _units_of(self, application: str) -> list[str]:
        return [unit for unit in self._tables["unit"] if unit.startswith(f"{application}/")]

    def _next(self, sequence: str) -> int:
        self._own.sequences[sequence] += 1
        return self._own.sequences[sequence] - 1

    def _next_name(self, prefix: str) -> str:
        return f"{prefix}{self._next(prefix)}"

    def _next_address(self) -> str:
        block, host = divmod(self._next("address"), 240)
        return f"10.{(self._subnet + block // 256) % 256}.{block % 256}.{host + 10}"

    def _now(self) -> str:
        return timestamp(self._state.clock(), self._random.randrange(1000))

    def _status(self, current: str, message: str = "", version: str = "") -> Json:
        return wire_status(current, message, self._now(), version)
