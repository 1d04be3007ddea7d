"""The counts behind summaries and metrics.

Each is an index of the cache, so a model's counts are made by the first read and then follow its changes. What is
folded from them is kept until they move.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter
from typing import Any, Generic, Literal, TypeVar

import attrs

from ._derived import hosts_of, machine_trouble, unit_trouble
from ._entities import Machine, Unit

T = TypeVar("T")

_AGENT, _STATUS = attrgetter("agent"), attrgetter("status")
_YELLOW = frozenset({"blocked"})


@attrs.frozen
class Index:
    kind: str
    name: str
    keys: Callable[[Any], Iterable[Hashable] | None]


@attrs.frozen
class Tally(Generic[T]):
    index: Index
    fold: Callable[[Counter[Any]], T]


@attrs.frozen(weakref_slot=False)
class SummaryMessage:
    """Why a unit or machine, the `agent`, keeps its model from being green."""

    agent: str
    status: str
    message: str


@attrs.frozen
class Troubles:
    messages: tuple[SummaryMessage, ...]
    red: bool


@attrs.frozen
class UnitCounts:
    by_state: Counter[tuple[str, ...]]  # agent status, workload status, life, base
    by_application: dict[str, Counter[str]]  # then by workload status


def colour(machines: Troubles, units: Troubles) -> Literal["red", "yellow", "green"]:
    return "red" if machines.red or units.red else "yellow" if units.messages else "green"


def _unit_message(unit: Unit) -> list[SummaryMessage] | None:
    status = unit_trouble(unit)
    return None if status is None else [SummaryMessage(unit.name, status.current, status.message)]


def _machine_message(machine: Machine) -> list[SummaryMessage] | None:
    status = machine_trouble(machine)
    return None if status is None else [SummaryMessage(machine.id, status.current, status.message)]


def _troubles(counts: Counter[SummaryMessage]) -> Troubles:
    messages = tuple(sorted(counts, key=_AGENT))
    return Troubles(messages, not _YELLOW.issuperset(map(_STATUS, messages)))


def _unit_state(unit: Unit) -> list[tuple[str, ...]]:
    agent, workload = unit.agent_status.current, unit.workload_status.current
    return [(unit.application, agent, workload, unit.life or "unknown", unit.base or "unknown")]


def _unit_counts(counts: Counter[tuple[str, ...]]) -> UnitCounts:
    folded = UnitCounts(Counter(), {})
    for key, count in counts.items():
        application, _, workload, _, _ = key
        folded.by_state[key[1:]] += count
        folded.by_application.setdefault(application, Counter())[workload] += count
    return folded


def _machine_state(machine: Machine) -> list[tuple[str, ...]]:
    hardware = machine.hardware_characteristics
    labels = (machine.life, machine.base, hardware and hardware.arch)
    return [(machine.agent_status.current, machine.instance_status.current, *(text or "unknown" for text in labels))]


# The underscore keeps these apart from the indexes that programs add.
UNIT_TROUBLES = Tally(Index("unit", "_trouble", _unit_message), _troubles)
MACHINE_TROUBLES = Tally(Index("machine", "_trouble", _machine_message), _troubles)
UNIT_COUNTS = Tally(Index("unit", "_state", _unit_state), _unit_counts)
MACHINE_COUNTS: Tally[Counter[tuple[str, ...]]] = Tally(Index("machine", "_state", _machine_state), Counter)
CONTAINER_COUNT = Tally(Index("machine", "_nested", lambda machine: ["/" in machine.id]), lambda counts: counts[True])
#: Containers stand under each machine that they are inside of, and top-level machines under "".
BY_HOST = Index("machine", "_host", lambda machine: hosts_of(machine.id) or [""])
BY_WORKLOAD = Index("unit", "_workload", lambda unit: [(unit.application, unit.workload_status.current)])
BY_ASSIGNED_UNIT = Index(
    "branch", "_unit", lambda branch: [(name, unit) for name, units in branch.assigned_units.items() for unit in units]
)
