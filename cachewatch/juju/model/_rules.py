"""What the `juju` command works out for itself, whichever way the entities came in."""

from collections.abc import Mapping

import attrs

from ._entities import Machine, Relation, Unit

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
