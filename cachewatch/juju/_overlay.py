"""What watchers never learn, read from status now and then: who leads, and which agents are lost or down.

Juju keeps a silent agent's last status and shows "lost" or "down" over it, with the same `since`. We do likewise, so
`since` tells which is newer: a status reply never covers a later status, and a later status ends the cover.
"""

import attrs
import msgspec

from ._drafts import redrafter_of
from ._entities import Machine, Unit
from ._kinds import ConfiguredKind, JujuKind
from ._pool import decode_config
from ._status_wire import Children
from ._values import Status
from ._wire import ABSENT, Time, Wire

_redraft = redrafter_of(Unit)


class Shown(Wire):
    status: str = ""
    info: str = ""
    since: Time | None = None
    data: msgspec.Raw = ABSENT


class ShownUnit(Wire):
    agent_status: Shown
    workload_status: Shown
    leader: bool = False
    subordinates: Children = None


class ShownMachine(Wire):
    agent_status: Shown
    containers: Children = None


def _is_newer(status: Status, shown: Shown) -> bool:
    return status.since is not None and shown.since is not None and status.since > shown.since


def _covered(status: Status, shown: Shown) -> Status:
    return attrs.evolve(status, current=shown.status, message=shown.info)


def _uncovered(status: Status, shown: Shown) -> Status:
    data = shown.data and decode_config(bytes(shown.data))
    return Status(shown.status, shown.info, shown.since, status.version, data or status.data)


def _edited(unit: Unit, leader: bool, agent: Status, workload: Status) -> Unit:
    draft = _redraft(unit)
    draft.leader, draft.agent_status, draft.workload_status = leader, agent, workload
    draft.__class__ = Unit
    return draft  # type: ignore[no-any-return]


def edit_unit(shown: ShownUnit, unit: Unit) -> Unit:
    agent, workload = unit.agent_status, unit.workload_status
    if shown.agent_status.status == "lost":
        if not (_is_newer(agent, shown.agent_status) or _is_newer(workload, shown.workload_status)):
            agent, workload = _covered(agent, shown.agent_status), _covered(workload, shown.workload_status)
    elif agent.current == "lost" and shown.agent_status.status:
        agent, workload = _uncovered(agent, shown.agent_status), _uncovered(workload, shown.workload_status)
    if (shown.leader, agent, workload) == (unit.leader, unit.agent_status, unit.workload_status):
        return unit
    return _edited(unit, shown.leader, agent, workload)


def make_follower(unit: Unit) -> Unit:
    """What the first reading does to nearly every unit."""
    if unit.leader is False:
        return unit
    draft = _redraft(unit)
    draft.leader = False
    draft.__class__ = Unit
    return draft  # type: ignore[no-any-return]


def make_leader(unit: Unit) -> Unit:
    return unit if unit.leader else _edited(unit, True, unit.agent_status, unit.workload_status)


def edit_machine(entry: ShownMachine, machine: Machine) -> Machine:
    agent, shown = machine.agent_status, entry.agent_status
    if shown.status == "down":
        agent = agent if _is_newer(agent, shown) else _covered(agent, shown)
    elif agent.current == "down" and shown.status:
        agent = _uncovered(agent, shown)
    return machine if agent == machine.agent_status else attrs.evolve(machine, agent_status=agent)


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
