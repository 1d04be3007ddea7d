"""The feed that reads status beside the watchers, for what they never learn: leaders, and lost or down agents.

Juju keeps a silent agent's last status and shows "lost" or "down" over it, with the same `since`. We do likewise, so
`since` tells which is newer: a status reply never covers a later status, and a later status ends the cover.

Status is large, is read every minute and nearly always says nothing new. So it gets a glance at the two fields that
matter. Only an application or machine in which an agent is or was silent, or whatever the glance fails on, is decoded
in full, entry by entry.

As with deltas, a reply is cut where an entry seems to begin, and the JSON parser checks the guess.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import attrs
import msgspec

from cachewatch.cache import Patch, Row, SourceState
from cachewatch.juju._kinds import ConfiguredKind, JujuKind
from cachewatch.juju.api import ABSENT, Time, Wire, decode_response
from cachewatch.juju.model import Machine, Status, Unit, decode_config, finish, redrafter_of
from cachewatch.juju.status import STRICT, Children

_redraft = redrafter_of(Unit)

_HEAD = re.compile(rb'\{"request-id":\d+,"response":(?=\{)')
_NEXT_ENTRY = re.compile(rb'\},(?="(?:\d+":\{"agent-status"|[\w-]+":\{"charm"))')
_LOOK_BACK = 32 * 1024
# Closes a piece. The map in which this entry turns up is the one that was cut.
_MARK = "?"
_ENDING = b'"?":{"agent-status":{}}}}'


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
    return finish(draft, Unit)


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
    return finish(draft, Unit)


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


class _Entries(Wire):
    machines: Children = None
    applications: Children = None


class _Application(Wire):
    units: Children = None


class _AgentGlance(Wire):
    status: str = ""


class _UnitGlance(Wire):
    agent_status: _AgentGlance
    leader: bool = False
    subordinates: dict[str, _UnitGlance] | None = None


class _ApplicationGlance(Wire):
    units: dict[str, _UnitGlance] | None = None


class _MachineGlance(Wire):
    agent_status: _AgentGlance
    containers: dict[str, _MachineGlance] | None = None


class _Glance(Wire):
    machines: dict[str, _MachineGlance] | None = None
    applications: dict[str, _ApplicationGlance] | None = None


class Comparison:
    """One reading of one model. `unreadable` names the entries that were left out."""

    def __init__(self, scope: str, source: SourceState) -> None:
        self.patches: list[Patch] = []
        self.unreadable: list[str] = []
        self._scope = scope
        self._source = source

    def take_patches(self) -> list[Patch]:
        patches, self.patches = self.patches, []
        return patches

    def drain(self, reply: bytearray) -> None:
        """Compare the whole entries in the start of a reply, and cut them out of it."""
        head = _HEAD.match(reply)
        cuts = [*_NEXT_ENTRY.finditer(reply, max(0, len(reply) - _LOOK_BACK))] or [*_NEXT_ENTRY.finditer(reply)]
        if not head or not cuts:
            return
        start, end = head.end(), cuts[-1].end()
        piece = b"".join((memoryview(reply)[start:end], _ENDING))
        found = _decode(_Glance, piece) or _decode(_Entries, piece)
        for section in ("machines", "applications"):
            if _MARK in (entries := getattr(found, section, None) or {}):
                del entries[_MARK]
                self._compare(found, piece)
                reply[start:end] = b'{"%b":{' % section.encode()
                return

    def finish(self, rest: msgspec.Raw) -> None:
        """Compare the response that is left."""
        self._compare(_decode(_Glance, rest) or decode_response("FullStatus", rest, _Entries), rest)

    def _compare(self, found: _Glance | _Entries, text: bytes | msgspec.Raw) -> None:
        machines, applications = [*(found.machines or ())], [*(found.applications or ())]
        if isinstance(found, _Glance):
            held = self._held("machine")
            machines = [name for name, each in (found.machines or {}).items() if not _is_up(name, each, held)]
            applications = [name for name, each in (found.applications or {}).items() if not self._set_leaders(each)]
            if not machines and not applications:
                return
            found = decode_response("FullStatus", text, _Entries)
        for name, machine in self._walk(_only(machines, found.machines), ShownMachine, "containers"):
            self.patches.append(Patch("machine", name, partial(edit_machine, machine), self._scope))
        for _, application in self._walk(_only(applications, found.applications), _Application, None):
            for name, unit in self._walk(application.units, ShownUnit, "subordinates"):
                self.patches.append(Patch("unit", name, partial(edit_unit, unit), self._scope))

    def _set_leaders(self, application: _ApplicationGlance) -> bool:
        """Do so and return True, unless an agent is lost, in status or in the cache."""
        find, scope = self._held("unit").get, self._scope
        patches: list[Patch] = []
        levels = [application.units or {}]
        for units in levels:
            for name, glance in units.items():
                row = find(name)
                if glance.agent_status.status == "lost" or (row and row.value.agent_status.current == "lost"):
                    return False
                if row is None or row.value.leader is not glance.leader:  # it may arrive before the patch does
                    patches.append(Patch("unit", name, make_leader if glance.leader else make_follower, scope))
                if glance.subordinates:
                    levels.append(glance.subordinates)
        self.patches += patches
        return True

    def _held(self, kind: str) -> Mapping[str, Row]:
        partition = self._source.tables[kind].partitions.get(self._scope)
        return {} if partition is None else partition.rows

    def _walk(self, entries: Children, shape: type, children: str | None) -> Iterator[tuple[str, Any]]:
        pending = [entries]
        while pending:
            for name, raw in (pending.pop() or {}).items():
                if (found := _decode(shape, raw)) is None:
                    self.unreadable.append(name)
                    continue
                yield name, found
                if children and (nested := getattr(found, children)):
                    pending.append(nested)


def _is_up(name: str, machine: _MachineGlance, held: Mapping[str, Row]) -> bool:
    """Whether the machine and its containers are up, in status and in the cache."""
    row = held.get(name)
    if machine.agent_status.status == "down" or (row and row.value.agent_status.current == "down"):
        return False
    return not machine.containers or all(_is_up(*each, held) for each in machine.containers.items())


def _only(names: list[str], entries: Children) -> Children:
    return entries and {name: entries[name] for name in names}


def _decode(shape: type, text: bytes | msgspec.Raw) -> Any:
    try:
        return STRICT[shape](text)
    except (ValueError, RecursionError):
        return None
