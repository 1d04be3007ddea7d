"""What watchers never learn, read from status now and then: who leads, and which agents are lost or down.

Juju keeps a silent agent's last status and shows "lost" or "down" over it, with the same `since`. We do likewise, so
`since` tells which is newer: a status reply never covers a later status, and a later status ends the cover.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import attrs
import msgspec

from cachewatch.cache import Patch
from cachewatch.juju._drafts import redrafter_of
from cachewatch.juju._entities import Machine, Unit
from cachewatch.juju._kinds import ConfiguredKind, JujuKind
from cachewatch.juju._pool import decode_config
from cachewatch.juju._status_wire import STRICT, Children
from cachewatch.juju._values import Status
from cachewatch.juju._wire import ABSENT, Time, Wire

_redraft = redrafter_of(Unit)


class _Shown(Wire):
    status: str = ""
    info: str = ""
    since: Time | None = None
    data: msgspec.Raw = ABSENT


class _Unit(Wire):
    agent_status: _Shown
    workload_status: _Shown
    leader: bool = False
    subordinates: Children = None


class _Machine(Wire):
    agent_status: _Shown
    containers: Children = None


class _Application(Wire):
    units: Children = None


class FullStatus(Wire):
    machines: Children = None
    applications: Children = None


def _is_newer(status: Status, shown: _Shown) -> bool:
    return status.since is not None and shown.since is not None and status.since > shown.since


def _covered(status: Status, shown: _Shown) -> Status:
    return attrs.evolve(status, current=shown.status, message=shown.info)


def _uncovered(status: Status, shown: _Shown) -> Status:
    data = shown.data and decode_config(bytes(shown.data))
    return Status(shown.status, shown.info, shown.since, status.version, data or status.data)


def _edited(unit: Unit, leader: bool, agent: Status, workload: Status) -> Unit:
    draft = _redraft(unit)
    draft.leader, draft.agent_status, draft.workload_status = leader, agent, workload
    draft.__class__ = Unit
    return draft  # type: ignore[no-any-return]


def _edit_unit(shown: _Unit, unit: Unit) -> Unit:
    agent, workload = unit.agent_status, unit.workload_status
    if shown.agent_status.status == "lost":
        if not (_is_newer(agent, shown.agent_status) or _is_newer(workload, shown.workload_status)):
            agent, workload = _covered(agent, shown.agent_status), _covered(workload, shown.workload_status)
    elif agent.current == "lost" and shown.agent_status.status:
        agent, workload = _uncovered(agent, shown.agent_status), _uncovered(workload, shown.workload_status)
    if unit.leader is shown.leader and agent is unit.agent_status:
        return unit
    return _edited(unit, shown.leader, agent, workload)


def _edit_machine(shown: _Shown, machine: Machine) -> Machine:
    agent = machine.agent_status
    if shown.status == "down":
        return machine if _is_newer(agent, shown) else attrs.evolve(machine, agent_status=_covered(agent, shown))
    if agent.current == "down" and shown.status:
        return attrs.evolve(machine, agent_status=_uncovered(agent, shown))
    return machine


class OverlaidUnitKind(JujuKind[Unit]):
    def merge(self, old: Unit, new: Unit) -> Unit:
        """Keep what status told us when a watcher, which leaves `leader` None, sends the unit again."""
        if new.leader is not None or old.leader is None:
            return new
        times = (old.agent_status.since, old.workload_status.since)
        if old.agent_status.current == "lost" and times == (new.agent_status.since, new.workload_status.since):
            return _edited(new, old.leader, old.agent_status, old.workload_status)
        return _edited(new, old.leader, new.agent_status, new.workload_status)


class OverlaidMachineKind(ConfiguredKind):
    def merge(self, old: Machine, new: Machine) -> Machine:
        """As for units. A watcher leaves `dns_name` None."""
        agent = old.agent_status
        if agent.current == "down" and new.dns_name is None and agent.since == new.agent_status.since:
            return attrs.evolve(new, agent_status=agent)
        return new


class Patches:
    """The patches that one status gives, decoded as they are asked for. `unreadable` names the entries left out."""

    def __init__(self, status: FullStatus, scope: str) -> None:
        self.unreadable: list[str] = []
        self._status = status
        self._scope = scope

    def __iter__(self) -> Iterator[Patch]:
        for name, machine in self._walk(self._status.machines, _Machine, "containers"):
            yield Patch("machine", name, partial(_edit_machine, machine.agent_status), self._scope)
        for _, application in self._walk(self._status.applications, _Application, None):
            for name, unit in self._walk(application.units, _Unit, "subordinates"):
                yield Patch("unit", name, partial(_edit_unit, unit), self._scope)

    def _walk(self, entries: Children, shape: type, children: str | None) -> Iterator[tuple[str, Any]]:
        decode, pending = STRICT[shape], [entries]
        while pending:
            for name, raw in (pending.pop() or {}).items():
                try:
                    found = decode(raw)
                except (ValueError, RecursionError):
                    self.unreadable.append(name)
                    continue
                yield name, found
                if children and (nested := getattr(found, children)):
                    pending.append(nested)
