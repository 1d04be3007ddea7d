"""What a reading of status changes in watched entities: the facts that watchers never learn.

Juju keeps a silent agent's last status and shows "lost" or "down" over it, with the same `since`. We do likewise, so
`since` tells which is newer. Status doesn't tell of pods and operators apart, but where it shows something else than
the watcher does, and Juju's rules let a pod or an operator say so, that is who did. An entity whose status has changed
since the reading began is left as it is.

Status is large and nearly always says nothing new, so a unit on a machine gets only a glance unless an agent is or was
silent, and a machine whose text is as before is passed over. As with deltas, a reply is cut where an entry seems to
begin, and the JSON parser checks the guess.
"""

from __future__ import annotations

import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

import attrs
import msgspec

from cachewatch.cache import Patches, Row, SourceState
from cachewatch.juju._joining import OF_POD, TOLD_BY_STATUS, changed, held_model, joiner_of
from cachewatch.juju.api import ABSENT, Name, Wire, decode_response
from cachewatch.juju.model import (
    NAMING,
    Application,
    Machine,
    ModelRef,
    Relation,
    Status,
    Unit,
    ValuePool,
    finish,
    redrafter_of,
    with_pod,
)
from cachewatch.juju.status import STRICT, Builder, CharmFacts, Children, MachineDetails, error_in, wire

_redraft_unit, _redraft_machine = redrafter_of(Unit), redrafter_of(Machine)

_HEAD = re.compile(rb'\{"request-id":\d+,"response":(?=\{)')
_NEXT_ENTRY = re.compile(rb'\},(?="(?:\d+":\{"agent-status"|[\w-]+":\{"charm(?:-verion)?"))')
_LOOK_BACK = 32 * 1024
_NO_POD = Status("")
# Closes a piece. The map in which this entry turns up is the one that was cut.
_MARK = "?"
_ENDING = b'"?":{}}}'


class _Entries(Wire):
    model: msgspec.Raw = ABSENT
    machines: Children = None
    applications: Children = None
    remote_applications: Children = None
    offers: Children = None
    relations: list[msgspec.Raw] | None = None


class _AgentGlance(Wire):
    status: str = ""


class _UnitGlance(Wire):
    agent_status: _AgentGlance
    leader: bool = False
    workload_version: str = ""
    subordinates: dict[str, _UnitGlance] | None = None


class _MachineGlance(wire.Machine):
    """What a watcher tells too is left undecoded."""

    instance_status: msgspec.Raw = ABSENT  # type: ignore[assignment]
    base: msgspec.Raw = ABSENT  # type: ignore[assignment]
    jobs: msgspec.Raw = ABSENT  # type: ignore[assignment]
    hardware: msgspec.Raw = ABSENT  # type: ignore[assignment]


class _RelationGlance(Wire):
    key: Name
    id: int | None = None
    status: wire.Status | None = None


class _ApplicationGlance(wire.Application):
    units: dict[str, _UnitGlance] | None = None  # type: ignore[assignment]


def _words(status: Status) -> tuple[str, str]:
    return status.current, status.message


def _is_newer(status: Status, shown: Status) -> bool:
    return status.since is not None and shown.since is not None and status.since > shown.since


def _covered(status: Status, shown: Status) -> Status:
    return attrs.evolve(status, current=shown.current, message=shown.message)


def _uncovered(status: Status, shown: Status) -> Status:
    return attrs.evolve(shown, version=status.version, data=shown.data or status.data)


def _told(shown: Any) -> dict[str, Any]:
    return {name: getattr(shown, name) for name in TOLD_BY_STATUS[type(shown)]}


def _edit_plainly(shown: Any, entity: Any) -> Any:
    return changed(entity, {name: value for name, value in _told(shown).items() if value is not None})


def _edit_relation(number: int | None, status: Status | None, relation: Relation) -> Relation:
    """A relation with another id was made again."""
    return changed(relation, {"status": status}) if status and number == relation.id else relation


@lru_cache(maxsize=256)
def _glanced_edit(leader: bool, version: str) -> Callable[[Unit], Unit]:
    """What the first reading does to nearly every unit."""

    def edit(unit: Unit) -> Unit:
        if unit.leader is leader and unit.workload_version == version:
            return unit
        draft = _redraft_unit(unit)
        draft.leader, draft.workload_version, draft.provider_id = leader, version, ""
        return finish(draft, Unit)

    return edit


class Comparison:
    """One reading of one model; make it just before asking. `unreadable` names the entries that were left out."""

    def __init__(self, scope: str, source: SourceState, pool: ValuePool) -> None:
        self._edits: defaultdict[str, dict[str, Callable[[Any], Any]]] = defaultdict(dict)  # by kind and name
        self.unreadable: list[str] = []
        self._scope = scope
        self._source = source
        self._joiner = joiner_of(source)
        notes = self._joiner.notes[scope]
        self._applied_before, self._applied = set(notes.applied), array("q")
        notes.applied = self._applied
        model = held_model(source, scope)
        self._builder = Builder(pool, ModelRef(scope, model.name if model else ""), False, True)
        self._applications_before = dict(self._held("application"))
        self._units_before = {} if model and model.type == "iaas" else dict(self._held("unit"))

    @property
    def pending(self) -> int:
        return sum(map(len, self._edits.values()))

    def take_patches(self) -> list[Patches]:
        """Units go first, as an application's status is derived from theirs."""
        kinds = sorted(self._edits, key=lambda kind: kind != "unit")
        return [Patches(kind, self._scope, edits) for kind in kinds if (edits := self._edits.pop(kind))]

    def drain(self, reply: bytearray) -> None:
        """Compare the whole entries in the start of a reply, and cut them out of it."""
        head = _HEAD.match(reply)
        cuts = [*_NEXT_ENTRY.finditer(reply, max(0, len(reply) - _LOOK_BACK))] or [*_NEXT_ENTRY.finditer(reply)]
        if not head or not cuts:
            return
        start, end = head.end(), cuts[-1].end()
        found = STRICT.or_none(_Entries, b"".join((memoryview(reply)[start:end], _ENDING)))
        for section in ("machines", "applications"):
            if _MARK in (entries := getattr(found, section, None) or {}):
                del entries[_MARK]
                self._compare(found)
                reply[start:end] = b'{"%b":{' % section.encode()
                return

    def finish(self, rest: msgspec.Raw) -> None:
        """Compare the response that is left."""
        self._compare(decode_response("FullStatus", rest, _Entries))

    def _compare(self, found: _Entries) -> None:
        self._builder.pool.trim()
        if model := found.model and STRICT.or_none(wire.Model, found.model):
            self._builder = attrs.evolve(self._builder, is_kubernetes=model.type == "caas")
            self._add_plainly({self._builder.ref.name: found.model}, wire.Model, lambda _, m: self._builder.model(m))
        builder = self._builder
        self._add_machines(found.machines)
        for name, raw in (found.applications or {}).items():
            self._add_application(name, raw)
        self._add_plainly(found.remote_applications, wire.RemoteApplication, builder.remote_application)
        self._add_plainly(found.offers, wire.Offer, builder.offer)
        for place, raw in enumerate(found.relations or ()):
            self._build(f"relation {place}", raw, _RelationGlance, self._add_relation)

    def _add_relation(self, _: str, found: _RelationGlance) -> None:
        status = self._builder.status(found.status) if found.status else None
        self._edits["relation"][found.key] = partial(_edit_relation, found.id, status)

    def _add_plainly(self, entries: Children, shape: type, build: Callable[[str, Any], Any]) -> None:
        for name, raw in (entries or {}).items():
            if shown := self._build(name, raw, shape, build)[1]:
                self._add(shown, _edit_plainly)

    def _add_machines(self, entries: Children) -> None:
        held = self._held("machine")
        for name, raw in (entries or {}).items():
            digest, row = hash(text := b"" + raw), held.get(name)
            if digest in self._applied_before and row and row.value.dns_name is not None:
                self._applied.append(digest)
                if b'"containers":{"' in text:
                    self._add_machines(STRICT[wire.Parent](raw).containers)
                continue
            found, facts = self._build(name, raw, _MachineGlance, partial(self._machine_facts, row))
            if facts:
                self._edits["machine"][name] = partial(self._edit_machine, digest, *facts)
            if found and found.containers:
                self._add_machines(found.containers)

    def _add_application(self, name: str, raw: msgspec.Raw) -> None:
        glance = None if self._builder.is_kubernetes else STRICT.or_none(_ApplicationGlance, raw)
        shown = self._build(name, raw, wire.Application, self._builder.application, glance)[1]
        units: list[Unit] = []
        if glance is None or not self._add_glanced(glance):
            units += self._units((STRICT.or_none(wire.Parent, raw) or wire.Parent()).units)
        for unit in units:
            self._add(unit, self._edit_unit)
        if shown:
            self._add(shown, partial(self._edit_application, [unit.workload_status for unit in units]))

    def _add_glanced(self, application: _ApplicationGlance) -> bool:
        """Do so and return True, unless an agent is lost, in status or in the cache."""
        find = self._held("unit").get
        edits = {}
        levels = [application.units or {}]
        for units in levels:
            for name, glance in units.items():
                row, leader, version = find(name), glance.leader, glance.workload_version
                if glance.agent_status.status == "lost" or (row and row.value.agent_status.current == "lost"):
                    return False
                # One that is not there may arrive before the patch does.
                if row is None or row.value.leader is not leader or row.value.workload_version != version:
                    edits[name] = _glanced_edit(leader, version)
                if glance.subordinates:
                    levels.append(glance.subordinates)
        self._edits["unit"] |= edits
        return True

    def _units(self, entries: Children) -> Iterator[Unit]:
        pending, build = [entries], partial(self._builder.unit, facts=CharmFacts(), principal="", machine_id="")
        for level in pending:
            for name, raw in (level or {}).items():
                found, shown = self._build(name, raw, wire.Unit, build)
                pending.append(found and found.subordinates)
                if shown:
                    yield shown

    def _machine_facts(self, row: Row | None, _: str, found: wire.Machine) -> tuple[Status | None, MachineDetails]:
        """The agent's status counts only if it is down, in status or in the cache."""
        if (agent := found.agent_status) is None or found.err is not None or error_in(agent):
            raise ValueError("Juju could not read it")
        counts = agent.status == "down" or (row and row.value.agent_status.current == "down")
        return self._builder.status(agent) if counts else None, self._builder.machine_details(found)

    def _edit_machine(self, digest: int, shown: Status | None, details: MachineDetails, machine: Machine) -> Machine:
        draft, agent = _redraft_machine(machine), machine.agent_status
        if shown and shown.current == "down" and not _is_newer(agent, shown):
            draft.agent_status = _covered(agent, shown)
        elif shown and agent.current == "down" and shown.current != "down":
            draft.agent_status = _uncovered(agent, shown)
        draft.modification_status, draft.constraints, dns_name, ip_addresses, draft.extras = details
        known = {address.value: address.value for address in machine.addresses or ()}  # so that each is held once
        draft.dns_name = known.get(dns_name, dns_name)
        draft.ip_addresses = tuple(map(known.get, ip_addresses, ip_addresses))
        self._applied.append(digest)
        edited = finish(draft, Machine)
        return machine if machine.dns_name is not None and edited == machine else edited

    def _edit_unit(self, shown: Unit, unit: Unit) -> Unit:
        agent, workload, pod = unit.agent_status, unit.workload_status, unit.container_status
        sent = self._joiner.beneath(unit)
        fields = _told(shown) | {"workload_version": shown.workload_version or ""}
        before = self._units_before.get(unit.name)
        # Then status is the newer, whatever its `since` says, which may be a pod's.
        is_as_before = self._builder.is_kubernetes and before and before.value.workload_status == workload
        if shown.agent_status.current == "lost":
            overtaken = not (pod or is_as_before) and _is_newer(sent, shown.workload_status)
            if not (overtaken or _is_newer(agent, shown.agent_status)):
                agent = _covered(agent, shown.agent_status)
                # An error is the one trouble of a pod that shows while the agent is lost.
                if is_as_before and "error" in {workload.current, shown.workload_status.current} - {sent.current}:
                    pod = _pod_behind(shown.workload_status, sent, pod)
                    workload = with_pod(sent, pod)
                workload = workload if workload.current == "error" else _covered(sent, shown.workload_status)
        else:
            if agent.current == "lost":
                agent = _uncovered(agent, shown.agent_status)
                if sent is workload and sent.current == "unknown":  # covered before a restart
                    sent = _uncovered(sent, shown.workload_status)
            if is_as_before:
                pod = _pod_behind(shown.workload_status, sent, pod)
            workload = workload if sent.current == "error" else with_pod(sent, pod)
        if self._builder.is_kubernetes:
            fields |= {name: value for name in OF_POD if (value := getattr(shown, name)) or unit.provider_id}
        fields |= {"agent_status": agent, "workload_status": workload, "container_status": pod}
        return self._joiner.cover(changed(unit, fields), sent)

    def _edit_application(self, of_units: list[Status], shown: Application, held: Application) -> Application:
        old, before = held, self._applications_before.get(held.name)
        was: Application = before.value if before else held
        fields = _told(shown) if held.charm_url in (shown.charm_url, None) else {}
        if was.workload_version != held.workload_version:
            fields.pop("workload_version", None)
        held = changed(held, fields)
        if self._builder.is_kubernetes and held.own_status is not None:
            if was.own_status == held.own_status:
                held = changed(held, {"operator_status": self._operator_behind(shown.status, held, of_units)})
            held = self._joiner.derived(self._source, held)
        # Where no unit lends a time, Juju shows one that it sends to no watcher.
        timeless = held.status.since is None or {each.since for each in of_units} == {None}
        if timeless and _words(held.status) == _words(shown.status):
            held = changed(held, {"status": attrs.evolve(held.status, since=shown.status.since)})
        return old if held == old else held

    def _operator_behind(self, shown: Status, held: Application, of_units: list[Status]) -> Status | None:
        if held.own_status and held.own_status.current == "unset" and _words(shown) in map(_words, of_units):
            return None
        alone = self._joiner.derived(self._source, changed(held, {"operator_status": None})).status
        if _words(shown) == _words(alone) or shown.current in ("active", "maintenance", "unknown", "unset"):
            return None
        return held.operator_status if held.operator_status and _words(held.operator_status) == _words(shown) else shown

    def _held(self, kind: str) -> Mapping[str, Row]:
        return self._source.rows(kind, self._scope)

    def _add(self, shown: Any, edit: Callable[[Any, Any], Any]) -> None:
        kind, name_field = NAMING[type(shown)]
        self._edits[kind][getattr(shown, name_field)] = partial(edit, shown)

    def _build(
        self, name: str, raw: msgspec.Raw, shape: type, build: Callable[[str, Any], Any], found: Any = None
    ) -> tuple[Any, Any]:
        """The entry, unless it is `found` already, and its entity; or None for what can't be read."""
        try:
            found = found or STRICT[shape](raw)
            return found, build(name, found)
        except (ValueError, RecursionError):
            self.unreadable.append(name)
            return found, None


def _pod_behind(shown: Status, sent: Status, before: Status | None) -> Status | None:
    if _words(shown) == _words(sent) and shown.since is None and sent.since is not None:
        return _NO_POD
    if _words(shown) == _words(sent) or _words(with_pod(sent, shown)) != _words(shown):
        return None
    return before if before and _words(before) == _words(shown) else shown
