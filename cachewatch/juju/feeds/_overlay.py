"""The feed that reads status beside the watchers, for what they never learn: leaders, and lost or down agents.

Juju keeps a silent agent's last status and shows "lost" or "down" over it, with the same `since`. We do likewise, so
`since` tells which is newer: a status reply never covers a later status, and a later status ends the cover.

Status is large, is read every minute and nearly always says nothing new. So it gets a glance at the two fields that
matter. Only an application or machine in which an agent is or was silent, or whatever the glance fails on, is decoded
in full, entry by entry.

As with deltas, a reply is cut where an entry seems to begin, and the JSON parser checks the guess.
"""

from __future__ import annotations

import math
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial
from typing import Any

import attrs
import msgspec
import trio

from cachewatch.base import FeedError, describe_error, format_duration, some_of
from cachewatch.cache import Patch, Row, SourceState
from cachewatch.juju._kinds import ConfiguredKind, JujuKind
from cachewatch.juju.api import ABSENT, Client, Time, Wire, decode_response
from cachewatch.juju.model import Machine, Status, Unit, decode_config, finish, redrafter_of
from cachewatch.juju.status import STRICT, Children
from cachewatch.pipeline import Feed, Sink, attempt_of
from cachewatch.tasks import FailureLog

from ._models import Fleet

_redraft = redrafter_of(Unit)

_HEAD = re.compile(rb'\{"request-id":\d+,"response":(?=\{)')
_NEXT_ENTRY = re.compile(rb'\},(?="(?:\d+":\{"agent-status"|[\w-]+":\{"charm"))')
_LOOK_BACK = 32 * 1024
# Closes a piece. The map in which this entry turns up is the one that was cut.
_MARK = "?"
_ENDING = b'"?":{"agent-status":{}}}}'
# The first readings of a small fleet should not be spread over a whole interval.
_MAX_GAP = 0.25
# Fewer patches wait for the end of the reading, so that a change of leader is one batch.
_LARGE_BATCH = 200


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


class StatusFeed(Feed):
    """It owns no entity, and no read depends on it. Models that it cannot read are named in its warning."""

    name = "status"
    kinds = ()
    required = False
    idle_timeout = math.inf

    def __init__(self, client: Client, fleet: Fleet, interval: float) -> None:
        self._client = client
        self._fleet = fleet
        self._interval = interval
        self._problems: dict[str, str] = {}
        self._failures = FailureLog(f"reading status for {fleet.settings.source_name}")

    async def watch(self, sink: Sink) -> None:
        await sink.snapshot(())
        readers: dict[str, trio.CancelScope] = {}
        start_at = -math.inf
        async with trio.open_nursery() as nursery:
            while True:
                changed, models = self._fleet.changed, self._fleet.watched_models()
                for uuid in readers.keys() - models:
                    readers.pop(uuid).cancel()
                    self._note(sink, uuid, None)
                gap = min(self._interval / (len(self._fleet.models) or 1), _MAX_GAP)
                for uuid in models:
                    if uuid not in readers:
                        start_at = max(start_at + gap, trio.current_time())
                        readers[uuid] = trio.CancelScope()
                        nursery.start_soon(self._keep_reading, sink, uuid, start_at, readers[uuid])
                await changed.wait()

    async def _keep_reading(self, sink: Sink, uuid: str, start_at: float, scope: trio.CancelScope) -> None:
        with scope:
            await trio.sleep_until(start_at)
            while True:
                try:
                    await self._patch(sink, uuid)
                except FeedError as error:
                    self._note(sink, uuid, error)
                else:
                    self._note(sink, uuid, None)
                await trio.sleep(self._interval)

    async def _patch(self, sink: Sink, uuid: str) -> None:
        comparison = Comparison(uuid, attempt_of(sink).feed.source)

        async def drain(reply: bytearray) -> None:
            comparison.drain(reply)
            if len(comparison.patches) >= _LARGE_BATCH:
                await sink.send(comparison.take_patches())

        comparison.finish(await self._read(uuid, drain))
        await sink.send(comparison.take_patches())
        await sink.flush()
        if comparison.unreadable:
            raise FeedError(f"cannot decode {some_of(comparison.unreadable, 3)}")

    async def _read(self, uuid: str, drain: Callable[[bytearray], Awaitable[None]]) -> msgspec.Raw:
        limit = self._fleet.settings.idle_timeout
        async with self._fleet.turn(retry=uuid in self._problems, meanwhile=trio.sleep_forever):
            with trio.move_on_after(limit), await self._client.log_in(lambda: None, uuid) as session:
                return await session.connection.call("Client", "FullStatus", {"patterns": []}, drain)
        raise FeedError(f"no status within {format_duration(limit)} (idle_timeout)")

    def _note(self, sink: Sink, uuid: str, error: FeedError | None) -> None:
        model = self._fleet.models.get(uuid)
        if error is not None and model is not None:
            self._problems[uuid] = f"{model.full_name} ({describe_error(error)})"
            self._failures.record(FeedError(self._problems[uuid]))
        elif self._problems.pop(uuid, None) is None:
            return
        problems = some_of(self._problems.values(), 3)
        sink.warn(f"leaders and lost agents may be out of date in {problems}" if problems else None)
