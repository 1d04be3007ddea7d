"""`Client.FullStatus`, rendered from the state that the watchers see by the rules of each release."""

from collections import defaultdict

import msgspec

from cachewatch.juju.model import series_of
from cachewatch.juju.protocol import Json, Release

from ._state import ModelState

_SILENT = "agent is not communicating with the server"
_STARTING = ("waiting for container", "agent initialising", "installing agent")
_HARDWARE = {"cpu-cores": "cores"}
_BLANK = {"current": "", "message": "", "version": ""}
# Stands for an application's status until each call has chosen one. JSON never holds this byte.
_GAP = b"\0"


class _StatusRules:
    """Statuses go in and come out in the form of deltas. Kubernetes charms are taken to be sidecar charms."""

    def __init__(self, model: ModelState, release: Release) -> None:
        self._model, self._major = model, release.major
        busy = ("maintenance", "waiting") if release.major == 2 else ("waiting", "maintenance")
        order = ("unknown", "terminated", "active", *busy, "blocked", "error")
        self._ranks = {name: rank for rank, name in enumerate(order, 1)}

    def agent(self, unit: Json) -> Json:
        agent: Json = unit["agent-status"]
        return agent | {"current": "lost", "message": _SILENT} if self._is_lost(unit) else agent

    def workload(self, unit: Json) -> Json:
        shown = self._with_pod(unit)
        # A failed hook stays visible while the agent is away.
        if not self._is_lost(unit) or shown["current"] in ("error", "terminated"):
            return shown
        if self._major < 4:
            return shown | {"current": "unknown", "message": f"agent lost, see 'juju show-status-log {unit['name']}'"}
        own: Json = unit["workload-status"]
        if shown is not own:
            return shown
        advice = "`juju debug-logs` or `juju show-status-log` for more information"
        return shown | {"current": "unknown", "message": f"agent lost, see {advice}"}

    def application(self, application: Json, units: list[Json]) -> list[Json]:
        """Every status that may be shown. Juju takes the first of the worst units, in the random order of a map."""
        own = application["status"]
        candidates = self._worst(units) or [own | {"current": "unknown"}] if own["current"] == "unset" else [own]
        operator = self._model.operators.get(application["name"])
        if operator is None or not self._operator_prevails(operator, candidates[0]):
            return candidates
        return [operator | {"message": "installing agent"} if operator["current"] == "waiting" else operator]

    def _rank(self, status: Json) -> int:
        return self._ranks.get(status["current"], 0)

    def _worst(self, units: list[Json]) -> list[Json]:
        # Only Juju 4 lets a lost agent count.
        statuses = [*map(self.workload if self._major >= 4 else self._with_pod, units)]
        worst = max(map(self._rank, statuses), default=0)
        return [status for status in statuses if self._rank(status) == worst > self._ranks["unknown"]]

    def _operator_prevails(self, operator: Json, application: Json) -> bool:
        if self._major >= 4 or application["current"] == "terminated" or operator["current"] in ("running", "active"):
            return False
        if self._major == 2 or operator["current"] in ("terminated", "allocating", "unknown"):
            return True
        return self._rank(operator) > self._rank(application)

    def _is_lost(self, unit: Json) -> bool:
        """An agent that is still being installed is not missed."""
        if unit["name"] not in self._model.silent_agents or unit["life"] == "dead":
            return False
        agent, workload = unit["agent-status"], unit["workload-status"]
        if self._major >= 4:
            return bool(agent["current"] != "allocating" and workload["current"] != "error")
        if agent["current"] == "executing":
            return bool(agent["message"] != "running install hook")
        installing = workload["message"] in ("installing charm software", "agent initialising")
        return agent["current"] not in ("allocating", "running") and not installing

    def _with_pod(self, unit: Json) -> Json:
        workload: Json = unit["workload-status"]
        pod = self._model.pods.get(unit["name"])
        return pod.status if pod and self._pod_prevails(pod.status["current"], workload) else workload

    def _pod_prevails(self, pod: str, workload: Json) -> bool:
        current = workload["current"]
        if pod == "waiting":
            return bool(current == "active")
        if pod == "running":
            return current == "waiting" and workload["message"] in _STARTING
        if self._major >= 4:
            return pod == "blocked" and current not in ("terminated", "blocked", "maintenance", "error")
        if pod == "terminated":
            return bool(current != "terminated")
        return pod in ("error", "blocked", "allocating") and current in ("active", "waiting", "blocked")


def full_status(model: ModelState, release: Release, *, admin: bool, now: str) -> list[bytes]:
    if admin not in model.rendered_status:
        renderer = _Renderer(model, release)
        first, *rest = msgspec.json.encode(renderer.render(admin))[:-1].split(_GAP)
        pieces = model.rendered_status[admin] = [[first]]
        for statuses, text in zip(renderer.application_statuses, rest, strict=True):
            pieces += (statuses, [text])
    return [*map(model.ties.choice, model.rendered_status[admin]), b',"controller-timestamp":"%b"}' % now.encode()]


def base_fields(base: str, release: Release, *, risk: bool = True) -> Json:
    name, _, channel = base.partition("@")
    found: Json = {"series": series_of(base, "")} if release.major == 2 else {}
    if release.has_base:
        found["base"] = {"name": name, "channel": f"{channel}/stable" if risk else channel}
    return found


def _status(status: Json, life: str = "", *, all_data: bool = False) -> Json:
    return {
        "status": status["current"],
        "info": status["message"],
        "data": {key: value for key, value in status.get("data", {}).items() if all_data or key == "relation-id"},
        "since": status.get("since"),
        "kind": "",
        "version": status["version"],
        "life": life,
    }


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


class _Renderer:
    def __init__(self, model: ModelState, release: Release) -> None:
        self.model, self.release = model, release
        self.rules = _StatusRules(model, release)
        self.before_4 = release.major < 4
        self.application_statuses: list[list[bytes]] = []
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
                **({"region": info["cloud-region"]} if info["cloud-region"] else {}),
                "version": info["version"],
                "available-version": "",
                "model-status": _status(info["status"]),
                **(
                    {"meter-status": {"color": "", "message": ""}, "sla": info["sla"]["level"]} if self.before_4 else {}
                ),
            },
            "machines": self.machines(),
            "applications": {name: self.application(value) for name, value in self.applications.items()},
            "remote-applications": {name: self.remote(value) for name, value in remotes.items()},
            "offers": {name: self.offer(value) for name, value in offers.items()},
            "relations": [self.relation(value) for value in self.relations] or None,
            "branches": {} if self.before_4 else None,
        }

    def is_subordinate(self, application: str) -> bool:
        return bool(self.applications.get(application, {}).get("subordinate"))

    def life(self, entity: Json) -> str:
        return "" if entity["life"] == "alive" and self.before_4 else str(entity["life"])

    def machines(self) -> Json:
        rendered = {name: self.machine(value) for name, value in self.model.all("machine").items()}
        top: Json = {}
        for name, machine in rendered.items():
            host = name.rsplit("/", 2)[0]
            (rendered[host]["containers"] if host != name and host in rendered else top)[name] = machine
        return top

    def machine(self, machine: Json) -> Json:
        agent = _status(machine["agent-status"], self.life(machine))
        if not self.before_4:
            agent["version"] = ""
        modification = _BLANK | {"current": "idle", "since": agent["since"]} if self.before_4 else _BLANK
        if machine["id"] in self.model.silent_agents and agent["status"] not in ("pending", "stopped"):
            agent |= {"status": "down", "info": _SILENT}
        addresses = [address["value"] for address in machine["addresses"] or () if address["scope"] != "local-machine"]
        return {
            "agent-status": agent,
            "instance-status": _status(machine["instance-status"], "" if self.before_4 else machine["life"]),
            "modification-status": _status(modification),
            **({"hostname": machine["hostname"]} if machine.get("hostname") else {}),
            "dns-name": addresses[0] if addresses else "",
            **({"ip-addresses": addresses} if addresses else {}),
            "instance-id": machine["instance-id"] or "pending",
            "display-name": "",
            **base_fields(machine["base"], self.release, risk=self.before_4),
            "id": machine["id"],
            "containers": {},
            "constraints": "",
            "hardware": _pairs(machine.get("hardware-characteristics") or {}),
            "jobs": machine["jobs"],
            "has-vote": machine["has-vote"],
            "wants-vote": machine["wants-vote"],
        }

    def application(self, application: Json) -> Json:
        name = application["name"]
        units = self.units[name]
        statuses = self.rules.application(application, units)
        self.application_statuses.append([msgspec.json.encode(_status(each, all_data=True)) for each in statuses])
        found = {
            **({"charm-verion": ""} if self.release.major == 2 else {}),
            "charm": application["charm-url"],
            "charm-version": "",
            "charm-profile": "",
            "charm-channel": self.model.channels[name],
            **base_fields(self.model.bases[name], self.release),
            "exposed": application["exposed"],
            "life": self.life(application),
            "relations": self.related[name],
            "can-upgrade-to": "",
            "subordinate-to": sorted(self.principals[name]),
            "units": None if application["subordinate"] else {unit["name"]: self.unit(unit) for unit in units},
            **({"meter-statuses": None} if self.before_4 else {}),
            "status": msgspec.Raw(_GAP),
            "workload-version": self.workload_version(name),
            "endpoint-bindings": None,
            "public-address": "",
        }
        if self.model.type == "caas" and units:
            found["int"] = len(units)
        revision = application["charm-url"].rpartition("-")[2]
        if self.release.number >= (3, 6, 0) and revision.isdigit():
            found["charm-rev"] = int(revision)
        if application["exposed"]:
            found["exposed-endpoints"] = {"": {"expose-to-cidrs": ["0.0.0.0/0", "::/0"]}}
        return found

    def workload_version(self, name: str) -> str:
        return self.applications.get(name, {}).get("workload-version") or self.model.workload_versions.get(name, "")

    def unit(self, unit: Json) -> Json:
        name = unit["name"]
        application = self.applications.get(unit["application"], {})
        found = {
            "agent-status": _status(self.rules.agent(unit), self.life(unit)),
            "workload-status": _status(self.rules.workload(unit)),
            "workload-version": self.workload_version(unit["application"]),
            "machine": "" if unit["principal"] else unit["machine-id"],
            "opened-ports": [_port(span) for span in unit["port-ranges"] or ()] or None,
            "public-address": unit["public-address"],
            "charm": "" if unit["charm-url"] == application.get("charm-url") else unit["charm-url"],
            "subordinates": {other["name"]: self.unit(other) for other in self.subordinates.get(name, ())} or None,
        }
        pod = self.model.pods.get(name)
        if self.model.type == "caas" and (address := (pod and pod.address) or unit["private-address"]):
            found |= {"address": address, "provider-id": name.replace("/", "-")}
        if pod and pod.ports:
            found["opened-ports"] = pod.ports
        if self.model.leaders.get(unit["application"]) == name:
            found["leader"] = True
        return found

    def relation(self, relation: Json) -> Json:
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
            "status": _status(self.model.relation_statuses[relation["key"]]),
        }

    def remote(self, remote: Json) -> Json:
        return {
            "offer-url": remote["offer-url"],
            "offer-name": remote["name"],
            "endpoints": None,
            "life": self.life(remote),
            "relations": self.related[remote["name"]],
            "status": _status(remote["status"]),
        }

    def offer(self, offer: Json) -> Json:
        copied = ("offer-name", "application-name", "active-connected-count", "total-connected-count")
        charm = self.applications.get(offer["application-name"], {}).get("charm-url", "")
        # The fake has no charm metadata, so it offers what the application is known to provide.
        endpoints = {
            end["relation"]["name"]: {key: end["relation"][key] for key in ("name", "role", "interface", "limit")}
            for relation in self.relations
            for end in relation["endpoints"]
            if (end["application-name"], end["relation"]["role"]) == (offer["application-name"], "provider")
        }
        return {key: offer[key] for key in copied} | {"charm": charm, "endpoints": endpoints}
