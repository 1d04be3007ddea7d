"""What Juju and its command work out for themselves, whichever way the entities came in.

`legacy` asks for the rules of 2.9.
"""

from collections.abc import Collection, Mapping

import attrs

from ._entities import Machine, Relation, Unit
from ._parts import Status

#: How severe each workload status is. Juju ranks no other.
SEVERITY = {"terminated": 0, "active": 1, "waiting": 2, "maintenance": 3, "blocked": 4, "error": 5}
_LEGACY_SEVERITY = SEVERITY | {"waiting": SEVERITY["maintenance"], "maintenance": SEVERITY["waiting"]}
_NO_POD_YET = "waiting for container"
_JUJUS_OWN_MESSAGES = (_NO_POD_YET, "agent initialising", "agent initializing", "installing agent")

_UBUNTU = (
    "precise 12.04, trusty 14.04, xenial 16.04, yakkety 16.10, zesty 17.04, artful 17.10, bionic 18.04, cosmic 18.10, "
    "disco 19.04, eoan 19.10, focal 20.04, groovy 20.10, hirsute 21.04, impish 21.10, jammy 22.04, kinetic 22.10, "
    "lunar 23.04, mantic 23.10, noble 24.04"
)
_BASES = {series: f"ubuntu@{version}" for series, version in map(str.split, _UBUNTU.split(","))} | {
    "centos7": "centos@7",
    "centos8": "centos@8",
    "centos9": "centos@9",
    "kubernetes": "kubernetes@kubernetes",
}
base_of = _BASES.get
series_of = {base: series for series, base in _BASES.items()}.get


def derived_status(units: Collection[Status], *, legacy: bool) -> Status | None:
    """The most severe of the units' statuses, or None if none counts.

    Juju picks at random among ties. Here the first wins, so that equal states give equal answers.
    """
    ranks = _LEGACY_SEVERITY if legacy else SEVERITY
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
    return operator if SEVERITY.get(operator.current, -1) > SEVERITY.get(status.current, -1) else status


def with_failed_relation(unit: Unit, relations: Mapping[int, Relation]) -> Unit:
    """End the message of a failed relation hook with the relation's other end, once. `relations` is by id."""
    status = unit.workload_status
    number = status.data.get("relation-id") if status.current == "error" and status.data else None
    if not isinstance(number, int | float) or number not in relations:
        return unit
    # Juju judges a subordinate from its principal's side, so it may well name the subordinate's own end.
    near = (unit.principal or unit.name).partition("/")[0]
    far = next((end for end in relations[int(number)].endpoints if end.application_name != near), None)
    if far is None or status.message.endswith(suffix := f" for {far.application_name}:{far.relation.name}"):
        return unit
    return attrs.evolve(unit, workload_status=attrs.evolve(status, message=status.message + suffix))


def parse_charm_url(url: str) -> tuple[str, int | None]:
    """Return the name and revision in `ch:amd64/jammy/mysql-151`."""
    last = url.rpartition(":")[2].rpartition("/")[2]
    name, _, revision = last.rpartition("-")
    return (name, int(revision)) if name and revision.isdecimal() and len(revision) < 10 else (last, None)


def host_of(machine: Machine) -> str | None:
    return "/".join(machine.id.split("/")[:-2]) or None


def hosts_of(machine_id: str) -> list[str]:
    """The machines that a container is inside of: "0" and "0/lxd/1" for "0/lxd/1/kvm/0"."""
    parts = machine_id.split("/")
    return ["/".join(parts[:end]) for end in range(1, len(parts), 2)]


def port_text(first: int, last: int, protocol: str) -> str:
    """ICMP has no numbers."""
    if first < 0 or protocol.lower() == "icmp":
        return protocol.lower()
    return f"{first}/{protocol}" if first == last else f"{first}-{last}/{protocol}"
