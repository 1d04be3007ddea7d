"""`Client.FullStatus`, rendered from the state that the watchers see."""

from collections import defaultdict

import msgspec

from ._state import ModelState
from .protocol import Json, Release, series_of

_SEVERITY = ("error", "blocked", "maintenance", "waiting", "active", "terminated", "unknown")
_SILENT = "agent is not communicating with the server"
_HARDWARE = {"cpu-cores": "cores"}


def full_status(model: ModelState, release: Release, *, admin: bool, now: str) -> list[bytes]:
    if admin not in model.rendered_status:
        model.rendered_status[admin] = msgspec.json.encode(_Renderer(model, release).render(admin))[:-1]
    return [model.rendered_status[admin], b',"controller-timestamp":"%b"}' % now.encode()]


def _status(status: Json, life: str = "alive", *, data: bool = False) -> Json:
    return {
        "status": status["current"],
        "info": status["message"],
        "data": status.get("data", {}) if data else {},
        "since": status.get("since"),
        "kind": "",
        "version": status["version"],
        "life": _life(life),
    }


def _life(life: str) -> str:
    return "" if life == "alive" else life


def _pairs(values: Json) -> str:
    def text(key: str, value: object) -> str:
        if isinstance(value, list):
            return ",".join(value)
        if isinstance(value, bool):
            return str(value).lower()
        return f"{value}M" if key in ("mem", "root-disk") else str(value)

    return " ".join(f"{_HARDWARE.get(key, key)}={text(key, value)}" for key, value in values.items())


def _port(span: Json) -> str:
    first, last, protocol = span["from-port"], span["to-port"], span["protocol"]
    if protocol == "icmp":
        return "icmp"
    return f"{first}/{protocol}" if first == last else f"{first}-{last}/{protocol}"


def _derived(units: list[Json], fallback: Json) -> Json:
    statuses: list[Json] = [unit["workload-status"] for unit in units]
    ranked = [status for status in statuses if status["current"] in _SEVERITY]
    return min(ranked, key=lambda status: _SEVERITY.index(status["current"]), default=fallback | {"current": "unknown"})


class _Renderer:
    def __init__(self, model: ModelState, release: Release) -> None:
        self.model, self.release = model, release
        self.applications = model.all("application")
        self.relations = list(model.all("relation").values())
        self.units: dict[str, list[Json]] = defaultdict(list)
        self.subordinates: dict[str, list[Json]] = defaultdict(list)
        for unit in model.all("unit").values():
            self.units[unit["application"]].append(unit)
            if unit["principal"]:
                self.subordinates[unit["principal"]].append(unit)
        self.related: dict[str, dict[str, list[str]]] = defaultdict(dict)
        self.principals: dict[str, set[str]] = defaultdict(set)
        for relation in self.relations:
            for near, far in zip(relation["endpoints"], reversed(relation["endpoints"]), strict=True):
                name, other = near["application-name"], far["application-name"]
                self.related[name].setdefault(near["relation"]["name"], []).append(other)
                if near["relation"]["scope"] == "container" and self.is_subordinate(name):
                    self.principals[name].add(other)

    def render(self, admin: bool) -> Json:
        info = self.model.entity
        remotes = self.model.all("remoteApplication")
        offers = self.model.all("applicationOffer") if admin else {}
        return {
            "model": {
                "name": info["name"],
                "type": info["type"],
                "cloud-tag": f"cloud-{info['cloud']}",
                "region": info["cloud-region"],
                "version": info["version"],
                "available-version": "",
                "model-status": _status(info["status"]),
                **({"sla": info["sla"]["level"]} if self.release.major < 4 else {}),
            },
            "machines": self.machines(),
            "applications": {name: self.application(value) for name, value in self.applications.items()},
            "remote-applications": {name: self.remote(value) for name, value in remotes.items()},
            "offers": {name: self.offer(value) for name, value in offers.items()},
            "relations": [self.relation(value, info["status"].get("since")) for value in self.relations] or None,
        }

    def is_subordinate(self, application: str) -> bool:
        return bool(self.applications.get(application, {}).get("subordinate"))

    def base(self, base: str) -> Json:
        name, _, channel = base.partition("@")
        found: Json = {"series": series_of(base)} if self.release.major == 2 else {}
        if self.release.has_base:
            found["base"] = {"name": name, "channel": f"{channel}/stable"}
        return found

    def machines(self) -> Json:
        rendered = {name: self.machine(value) for name, value in self.model.all("machine").items()}
        top: Json = {}
        for name, machine in rendered.items():
            host = name.rsplit("/", 2)[0]
            (rendered[host]["containers"] if host != name and host in rendered else top)[name] = machine
        return top

    def machine(self, machine: Json) -> Json:
        agent = _status(machine["agent-status"], machine["life"])
        if machine["id"] in self.model.silent_agents:
            agent |= {"status": "down", "info": _SILENT}
        addresses = [address["value"] for address in machine["addresses"] or () if address["scope"] != "local-machine"]
        return {
            "agent-status": agent,
            "instance-status": _status(machine["instance-status"]),
            **({"hostname": machine["hostname"]} if machine.get("hostname") else {}),
            "dns-name": addresses[0] if addresses else "",
            **({"ip-addresses": addresses} if addresses else {}),
            "instance-id": machine["instance-id"] or "pending",
            "display-name": "",
            **self.base(machine["base"]),
            "id": machine["id"],
            "containers": {},
            "constraints": "",
            "hardware": _pairs(machine.get("hardware-characteristics") or {}),
            "jobs": machine["jobs"],
            "has-vote": machine["has-vote"],
            "wants-vote": machine["wants-vote"],
        }

    def application(self, application: Json) -> Json:
        name, status = application["name"], application["status"]
        units = self.units[name]
        found = {
            "charm": application["charm-url"],
            "charm-version": "",
            "charm-profile": "",
            "charm-channel": self.model.channels[name],
            **self.base(self.model.bases[name]),
            "exposed": application["exposed"],
            "life": _life(application["life"]),
            "relations": self.related[name],
            "can-upgrade-to": "",
            "subordinate-to": sorted(self.principals[name]),
            "units": None if application["subordinate"] else {unit["name"]: self.unit(unit) for unit in units},
            "status": _status(_derived(units, status) if status["current"] == "unset" else status, data=True),
            "workload-version": application["workload-version"],
            "endpoint-bindings": None,
            "public-address": "",
        }
        if self.model.type == "caas" and units:
            found["int"] = len(units)
        return found

    def unit(self, unit: Json) -> Json:
        name = unit["name"]
        application = self.applications.get(unit["application"], {})
        agent, workload = _status(unit["agent-status"], unit["life"]), _status(unit["workload-status"])
        if name in self.model.silent_agents:
            agent |= {"status": "lost", "info": _SILENT}
            # A failed hook stays visible while the agent is away.
            if workload["status"] != "error":
                workload |= {"status": "unknown", "info": f"agent lost, see 'juju show-status-log {name}'"}
        found = {
            "agent-status": agent,
            "workload-status": workload,
            "workload-version": application.get("workload-version", ""),
            "machine": "" if unit["principal"] else unit["machine-id"],
            "opened-ports": [_port(span) for span in unit["port-ranges"] or ()] or None,
            "public-address": unit["public-address"],
            "charm": "" if unit["charm-url"] == application.get("charm-url") else unit["charm-url"],
            "subordinates": {other["name"]: self.unit(other) for other in self.subordinates.get(name, ())} or None,
        }
        if self.model.type == "caas":
            found |= {"address": unit["private-address"], "provider-id": name.replace("/", "-")}
        if self.model.leaders.get(unit["application"]) == name:
            found["leader"] = True
        return found

    def relation(self, relation: Json, since: str | None) -> Json:
        first = relation["endpoints"][0]["relation"]
        return {
            "id": relation["id"],
            "key": relation["key"],
            "interface": first["interface"],
            "scope": first["scope"],
            "endpoints": [
                {
                    "application": end["application-name"],
                    "name": end["relation"]["name"],
                    "role": end["relation"]["role"],
                    "subordinate": first["scope"] == "container" and self.is_subordinate(end["application-name"]),
                }
                for end in relation["endpoints"]
            ],
            "status": _status({"current": "joined", "message": "", "version": "", "since": since}),
        }

    def remote(self, remote: Json) -> Json:
        return {
            "offer-url": remote["offer-url"],
            "offer-name": remote["name"],
            "endpoints": None,
            "life": _life(remote["life"]),
            "relations": self.related[remote["name"]],
            "status": _status(remote["status"]),
        }

    def offer(self, offer: Json) -> Json:
        copied = ("offer-name", "application-name", "active-connected-count", "total-connected-count")
        charm = self.applications.get(offer["application-name"], {}).get("charm-url", "")
        return {key: offer[key] for key in copied} | {"charm": charm, "endpoints": {}}
