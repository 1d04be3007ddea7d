"""What watchers never learn, read from status now and then: who leads, and which agents are lost or down.

Juju keeps a silent agent's last status and shows "lost" or "down" over it, with the same `since`. We do likewise, so
`since` tells which is newer: a status reply never covers a later status, and a later status ends the cover.
"""

import math
from collections.abc import Iterator
from functools import partial

import attrs
import msgspec
import trio

from cachewatch.cache import Patch, format_duration, some_of
from cachewatch.juju._client import Client
from cachewatch.juju._entities import Machine, Unit
from cachewatch.juju._fleet import Fleet
from cachewatch.juju._kinds import ConfiguredKind, JujuKind
from cachewatch.juju._pool import frozen_config
from cachewatch.juju._rpc import decode_response
from cachewatch.juju._values import Status
from cachewatch.juju._wire import ABSENT, Time, Wire
from cachewatch.pipeline import FailureLog, Feed, FeedError, Sink, describe_error

# The first readings of a small fleet should not be spread over a whole interval.
_MAX_GAP = 0.25
_decode_map = msgspec.json.Decoder(dict[str, object] | None).decode


class _Shown(Wire):
    status: str = ""
    info: str = ""
    since: Time | None = None
    data: msgspec.Raw = ABSENT


class _Unit(Wire):
    agent_status: _Shown
    workload_status: _Shown
    leader: bool = False
    subordinates: "dict[str, _Unit] | None" = None


class _Machine(Wire):
    agent_status: _Shown
    containers: "dict[str, _Machine] | None" = None


class _Application(Wire):
    units: dict[str, _Unit] | None = None


class _FullStatus(Wire):
    machines: dict[str, _Machine] | None = None
    applications: dict[str, _Application] | None = None


def _is_newer(status: Status, shown: _Shown) -> bool:
    return status.since is not None and shown.since is not None and status.since > shown.since


def _covered(status: Status, shown: _Shown) -> Status:
    return attrs.evolve(status, current=shown.status, message=shown.info)


def _uncovered(status: Status, shown: _Shown) -> Status:
    data = frozen_config(_decode_map(shown.data)) if shown.data else status.data
    return Status(shown.status, shown.info, shown.since, status.version, data or status.data)


def _edit_unit(shown: _Unit, unit: Unit) -> Unit:
    agent, workload = unit.agent_status, unit.workload_status
    if shown.agent_status.status == "lost":
        if not (_is_newer(agent, shown.agent_status) or _is_newer(workload, shown.workload_status)):
            agent, workload = _covered(agent, shown.agent_status), _covered(workload, shown.workload_status)
    elif agent.current == "lost" and shown.agent_status.status:
        agent, workload = _uncovered(agent, shown.agent_status), _uncovered(workload, shown.workload_status)
    if unit.leader is shown.leader and agent is unit.agent_status:
        return unit
    return attrs.evolve(unit, leader=shown.leader, agent_status=agent, workload_status=workload)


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
            new = attrs.evolve(new, agent_status=old.agent_status, workload_status=old.workload_status)
        return attrs.evolve(new, leader=old.leader)


class OverlaidMachineKind(ConfiguredKind):
    def merge(self, old: Machine, new: Machine) -> Machine:
        """As for units. A watcher leaves `dns_name` None."""
        agent = old.agent_status
        if agent.current == "down" and new.dns_name is None and agent.since == new.agent_status.since:
            return attrs.evolve(new, agent_status=agent)
        return new


def _unit_patches(units: dict[str, _Unit] | None, scope: str) -> Iterator[Patch]:
    for name, unit in (units or {}).items():
        yield Patch("unit", name, partial(_edit_unit, unit), scope)
        yield from _unit_patches(unit.subordinates, scope)


def _machine_patches(machines: dict[str, _Machine] | None, scope: str) -> Iterator[Patch]:
    for name, machine in (machines or {}).items():
        yield Patch("machine", name, partial(_edit_machine, machine.agent_status), scope)
        yield from _machine_patches(machine.containers, scope)


def _patches(status: _FullStatus, scope: str) -> Iterator[Patch]:
    yield from _machine_patches(status.machines, scope)
    for application in (status.applications or {}).values():
        yield from _unit_patches(application.units, scope)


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
        self._failures = FailureLog(f"reading status for {fleet.plan.source_name}")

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
                    await sink.send(_patches(await self._read(uuid), uuid))
                except FeedError as error:
                    self._note(sink, uuid, error)
                else:
                    self._note(sink, uuid, None)
                await trio.sleep(self._interval)

    async def _read(self, uuid: str) -> _FullStatus:
        limit = self._fleet.plan.idle_timeout
        async with self._fleet.turn(retry=uuid in self._problems, meanwhile=trio.sleep_forever):
            with trio.move_on_after(limit), await self._client.log_in(lambda: None, uuid) as session:
                reply = await session.connection.call("Client", "FullStatus", {"patterns": []})
                return decode_response("FullStatus", reply, _FullStatus)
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
