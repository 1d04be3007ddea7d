"""What follows from entities: trouble, the statuses that Juju shows, and the counts behind summaries and metrics.

Each is an index of the cache, so a model's counts are made by the first read and then follow its changes. What is
folded from them is kept until they move.
"""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable
from operator import attrgetter
from typing import Any, Generic, Literal, TypeVar

import attrs

from ._entities import Application, Machine, Status, Unit

_SEVERITY = ("error", "blocked", "maintenance", "waiting", "active", "terminated", "unknown")
_RANK = {word: rank for rank, word in enumerate(_SEVERITY)}
T = TypeVar("T")
_AGENT, _STATUS = attrgetter("agent"), attrgetter("status")
_YELLOW = frozenset({"blocked"})


def most_severe(words: Collection[str]) -> str:
    """The workload status that stands for an application's units. A word that Juju does not rank comes last."""
    return min(words, key=lambda word: (_RANK.get(word, len(_RANK)), word), default="unknown")


def unit_failure(unit: Unit) -> Status | None:
    """A failed hook shows in the workload status, with an idle agent."""
    if unit.agent_status.current == "error":
        return unit.agent_status
    return unit.workload_status if unit.workload_status.current == "error" else None


def machine_failure(machine: Machine) -> Status | None:
    """Status shows the agent of a machine that could not be provisioned as down, so the instance is asked first."""
    if machine.instance_status.current == "provisioning error":
        return machine.instance_status
    return machine.agent_status if machine.agent_status.current == "error" else None


def unit_trouble(unit: Unit) -> Status | None:
    if unit.agent_status.current == "lost":
        return unit.agent_status
    return unit_failure(unit) or (unit.workload_status if unit.workload_status.current == "blocked" else None)


def machine_trouble(machine: Machine) -> Status | None:
    return machine_failure(machine) or (machine.agent_status if machine.agent_status.current == "down" else None)


def hosts_of(machine_id: str) -> list[str]:
    """The machines that a container is inside of: "0" and "0/lxd/1" for "0/lxd/1/kvm/0"."""
    parts = machine_id.split("/")
    return ["/".join(parts[:end]) for end in range(1, len(parts), 2)]


def with_operator(application: Application, status: Status) -> Status:
    """An operator pod that is not running matters more than what its charm last said."""
    operator = application.operator_status
    if operator is None or operator.current in ("", "running", "active") or status.current == "terminated":
        return status
    return operator


def with_container(unit: Unit, *, expects_workload: bool) -> Status:
    """A charm can't see its pod, so it is believed to be active only once the pod runs."""
    workload, container = unit.workload_status, unit.container_status
    if container is None or workload.current == "terminated":
        return workload
    if container.current == "terminated":
        return container
    if workload.current not in ("active", "waiting", "running"):
        return workload
    if container.current in ("error", "blocked", "allocating"):
        return container
    if workload.current == "active" and container.current == "waiting":
        return container
    if workload.current == "active" and not container.current and expects_workload:
        return attrs.evolve(container, current="waiting", message="waiting for container")
    return workload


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
