"""Compares a model's status with the cache while it is still arriving, and gives patches for what differs.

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

import msgspec

from cachewatch.cache import Patch, Row, SourceState

from ._overlay import ShownMachine, ShownUnit, edit_machine, edit_unit, make_follower, make_leader
from ._rpc import decode_response
from ._status_wire import STRICT, Children
from ._wire import Wire

_HEAD = re.compile(rb'\{"request-id":\d+,"response":(?=\{)')
_NEXT_ENTRY = re.compile(rb'\},(?="(?:\d+":\{"agent-status"|[\w-]+":\{"charm"))')
_LOOK_BACK = 32 * 1024
# Closes a piece. The map in which this entry turns up is the one that was cut.
_MARK = "?"
_ENDING = b'"?":{"agent-status":{}}}}'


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
