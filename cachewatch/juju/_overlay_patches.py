"""Compares a model's status with the cache, and gives patches for what differs.

Status is large, is read every minute and nearly always says nothing new. So each application and each machine gets a
glance at the two fields that matter. Only if an agent in it is or was silent, or the glance fails, are its entries
decoded in full, one by one.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import msgspec

from cachewatch.cache import Patch, Row, SourceState
from cachewatch.juju._overlay import ShownMachine, ShownUnit, edit_machine, edit_unit, make_follower, make_leader
from cachewatch.juju._status_wire import STRICT, Children
from cachewatch.juju._wire import Wire

_STEP_BYTES = 512 * 1024  # of status, between two turns for other tasks
_LARGE_BATCH = 500  # applied while its units are still in the CPU's cache


class FullStatus(Wire):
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


class Comparison:
    """`unreadable` names the entries that were left out."""

    def __init__(self, status: FullStatus, scope: str, source: SourceState) -> None:
        self.unreadable: list[str] = []
        self._status = status
        self._scope = scope
        self._patches: list[Patch] = []
        self._units, self._machines = (_rows(source, kind, scope) for kind in ("unit", "machine"))

    def batches(self) -> Iterator[list[Patch]]:
        """Each takes a short while to make. All but the last are empty, unless there are very many patches."""
        size = 0
        for entries, compare in (
            (self._status.machines, self._compare_machine),
            (self._status.applications, self._compare_application),
        ):
            for name, raw in (entries or {}).items():
                compare(name, raw)
                if len(self._patches) >= _LARGE_BATCH:
                    yield self._patches
                    self._patches, size = [], 0
                elif (size := size + len(raw)) >= _STEP_BYTES:
                    yield []
                    size = 0
        yield self._patches

    def _compare_machine(self, name: str, raw: msgspec.Raw) -> None:
        glance = _decode(_MachineGlance, raw)
        if glance is None or not self._is_up(name, glance):
            for each, machine in self._walk({name: raw}, ShownMachine, "containers"):
                self._patches.append(Patch("machine", each, partial(edit_machine, machine), self._scope))

    def _is_up(self, name: str, glance: _MachineGlance) -> bool:
        """Whether the machine and its containers are up, in status and in the cache."""
        row = self._machines.get(name)
        if glance.agent_status.status == "down" or (row is not None and row.value.agent_status.current == "down"):
            return False
        return not glance.containers or all(map(self._is_up, glance.containers, glance.containers.values()))

    def _compare_application(self, name: str, raw: msgspec.Raw) -> None:
        glance = _decode(_ApplicationGlance, raw)
        if glance is not None and (patches := self._leader_patches(glance)) is not None:
            self._patches += patches
            return
        for _, application in self._walk({name: raw}, _Application, None):
            for each, unit in self._walk(application.units, ShownUnit, "subordinates"):
                self._patches.append(Patch("unit", each, partial(edit_unit, unit), self._scope))

    def _leader_patches(self, application: _ApplicationGlance) -> list[Patch] | None:
        """None if an agent is lost, in status or in the cache."""
        find, scope = self._units.get, self._scope
        patches: list[Patch] = []
        levels = [application.units or {}]
        for units in levels:
            for name, glance in units.items():
                row = find(name)
                if glance.agent_status.status == "lost" or (
                    row is not None and row.value.agent_status.current == "lost"
                ):
                    return None
                if row is None or row.value.leader is not glance.leader:  # it may arrive before the patch does
                    patches.append(Patch("unit", name, make_leader if glance.leader else make_follower, scope))
                if glance.subordinates:
                    levels.append(glance.subordinates)
        return patches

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


def _rows(source: SourceState, kind: str, scope: str) -> Mapping[str, Row]:
    partition = source.tables[kind].partitions.get(scope)
    return {} if partition is None else partition.rows


def _decode(shape: type, raw: msgspec.Raw) -> Any:
    try:
        return STRICT[shape](raw)
    except (ValueError, RecursionError):
        return None
