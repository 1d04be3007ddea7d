"""Which entities `juju status PATTERN...` shows, by the rules of Juju 3.6."""

import contextlib
import ipaddress
import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from cachewatch.juju.model import Application, Machine, Unit, hosts_of
from cachewatch.juju.status import grouped

from ._deltas import addresses_of

_MAX_PATTERNS, _MAX_LENGTH = 100, 200
_UNIT_GLOB = re.compile(r"[a-z0-9*-]+(/[a-z0-9*-]+)?")
_PORTS = re.compile(r"([0-9]+)(?:-([0-9]+))?/(.*)")
_AGENT_WORDS = {"allocating", "error", "failed", "rebooting", "executing", "idle"}
_WORKLOAD_WORDS = {"blocked", "maintenance", "waiting", "active", "unknown", "terminated", "error"}


class Shown(NamedTuple):
    machines: list[Machine]
    applications: list[Application]
    units: list[Unit]
    #: Applications that are there only for a neighbour's sake. Juju leaves out their relations.
    bystanders: Collection[str] = ()


def narrowed(whole: Shown, patterns: Sequence[str]) -> Shown:
    """A unit brings its machine, its principal and its subordinates; a machine brings its hosts and its units."""
    if len(patterns) > _MAX_PATTERNS or any(len(pattern) > _MAX_LENGTH for pattern in patterns):
        raise ValueError(f"status takes at most {_MAX_PATTERNS} patterns, of {_MAX_LENGTH} characters each")
    leaders = {unit.application: unit.name for unit in whole.units if unit.leader}
    matcher = _Matcher([leaders.get(each.partition("/")[0], each) if "leader" in each else each for each in patterns])
    exposed = {each.name: bool(each.exposed) for each in whole.applications}
    machines = {machine.id for machine in whole.machines if matcher.machine(machine)}
    named = {name for name in exposed if matcher.application(name, exposed[name])}
    units: list[Unit] = []
    families = grouped(whole.units, lambda unit: unit.principal or unit.name)
    for principal, family in families.items():
        called = {unit.name for unit in family if matcher.unit_name(unit.name)}
        matched = [
            unit
            for unit in family
            if (called if unit.name == principal else called & {unit.name, principal})
            or matcher.unit(unit, exposed.get(unit.application, False))
        ]
        named.update(unit.application for unit in matched)
        if matched or any(unit.machine_id in machines for unit in family):
            units += family
    machines.update(unit.machine_id for unit in units if unit.machine_id)
    applications = named | {unit.application for unit in units}
    applications.update(unit.application for unit in whole.units if unit.machine_id in machines)
    machines.update(*map(hosts_of, machines))
    return Shown(
        [machine for machine in whole.machines if machine.id in machines],
        [application for application in whole.applications if application.name in applications],
        units,
        applications - named,
    )


class _Matcher:
    def __init__(self, patterns: list[str]) -> None:
        self._words, self._names = set(patterns), {pattern.lower() for pattern in patterns}
        self._exposed = True if patterns[0] == "exposed" else False if patterns[:2] == ["not", "exposed"] else None
        # To Juju, one pattern that can't be a unit's name means that none is.
        globs = patterns if all(map(_UNIT_GLOB.fullmatch, patterns)) else []
        self._globs = [glob if "/" in glob else f"{glob}/*" for glob in globs]
        self._ports = [(int(m[1]), int(m[2] or m[1]), m[3]) for m in map(_PORTS.fullmatch, patterns) if m]
        self._networks = []
        for pattern in patterns:
            with contextlib.suppress(ValueError):
                self._networks.append(ipaddress.ip_network(pattern, strict=False))

    def application(self, name: str, exposed: bool) -> bool:
        return name in self._names or exposed is self._exposed

    def unit_name(self, name: str) -> bool:
        return any(fnmatchcase(name, glob) for glob in self._globs)

    def unit(self, unit: Unit, exposed: bool) -> bool:
        agent, workload = unit.agent_status.current, unit.workload_status.current
        # Juju holds a failed hook as the agent's error, and then matches no other status.
        words = {"error"} if "error" in (agent, workload) else {agent} & _AGENT_WORDS | {workload} & _WORKLOAD_WORDS
        has_port = any(
            protocol == ports.protocol and first <= ports.to_port and last >= ports.from_port
            for first, last, protocol in self._ports
            for ports in unit.port_ranges or ()
        )
        return has_port or exposed is self._exposed or not self._words.isdisjoint(words)

    def machine(self, machine: Machine) -> bool:
        addresses = [address.value for address in addresses_of(machine)]
        words = {machine.id, *hosts_of(machine.id), *addresses, *{machine.agent_status.current} & _AGENT_WORDS}
        return not self._words.isdisjoint(words) or any(map(self._is_in_a_network, addresses))

    def _is_in_a_network(self, address: str) -> bool:
        try:
            return any(ipaddress.ip_address(address) in network for network in self._networks)
        except ValueError:
            return False
