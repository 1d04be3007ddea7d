"""How each release arrives at the statuses that `FullStatus` shows, from those that it stores."""

from cachewatch.juju.protocol import Json, Release

from ._state import ModelState

SILENT = "agent is not communicating with the server"
_STARTING = ("waiting for container", "agent initialising", "installing agent")


class StatusRules:
    """Statuses go in and come out in the form of deltas. Kubernetes charms are taken to be sidecar charms."""

    def __init__(self, model: ModelState, release: Release) -> None:
        self._model, self._major = model, release.major
        busy = ("maintenance", "waiting") if release.major == 2 else ("waiting", "maintenance")
        order = ("unknown", "terminated", "active", *busy, "blocked", "error")
        self._ranks = {name: rank for rank, name in enumerate(order, 1)}

    def agent(self, unit: Json) -> Json:
        agent: Json = unit["agent-status"]
        return agent | {"current": "lost", "message": SILENT} if self._is_lost(unit) else agent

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
