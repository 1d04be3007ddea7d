"""How Juju works out the statuses that `juju status` shows. `legacy` asks for the rules of 2.9."""

from collections.abc import Collection

import attrs

from ._parts import Status

_RANK = {word: rank for rank, word in enumerate(("terminated", "active", "waiting", "maintenance", "blocked", "error"))}
_LEGACY_RANK = _RANK | {"waiting": _RANK["maintenance"], "maintenance": _RANK["waiting"]}
_NO_POD_YET = "waiting for container"
_JUJUS_OWN_MESSAGES = (_NO_POD_YET, "agent initialising", "agent initializing", "installing agent")


def derived_status(units: Collection[Status], *, legacy: bool) -> Status | None:
    """The most severe of the units' statuses, or None if none counts.

    Juju picks at random among ties. Here the first wins, so that equal states give equal answers.
    """
    ranks = _LEGACY_RANK if legacy else _RANK
    word = max(ranks.keys() & {status.current for status in units}, key=ranks.__getitem__, default=None)
    return next((status for status in units if status.current == word), None)


def with_pod(workload: Status, pod: Status | None, *, expects_workload: bool = False) -> Status:
    """A charm can't see its pod, so the pod's troubles may count for more than what the charm says."""
    if pod is None or workload.current == "terminated":
        return workload
    untouched = workload.current in ("", "waiting") and workload.message in _JUJUS_OWN_MESSAGES
    if not pod.current or (pod.current, pod.message) == ("waiting", _NO_POD_YET):
        expected = expects_workload or bool(pod.current)
        if untouched or (expected and workload.current == "active"):
            return attrs.evolve(pod, current="waiting", message=_NO_POD_YET if expected else workload.message)
        return workload
    prevails = {
        "terminated": True,
        "waiting": workload.current == "active",
        "running": untouched,
        **dict.fromkeys(("error", "blocked", "allocating"), workload.current in ("active", "waiting", "blocked")),
    }
    return pod if prevails.get(pod.current) else workload


def with_operator(status: Status, operator: Status | None, *, legacy: bool = False) -> Status:
    """An operator that is not running stands for its application: in 2.9 always, and later if it is worse off."""
    if operator is None or operator.current in ("", "running", "active") or status.current == "terminated":
        return status
    if legacy or operator.current in ("terminated", "allocating", "unknown"):
        return operator
    return operator if _RANK.get(operator.current, -1) > _RANK.get(status.current, -1) else status
