"""One model's part of a cache, what follows from its entities, and the walk over many models.

Trouble and the counts behind summaries and metrics are indexes of the cache: the first read makes them, and they then
follow the model's changes. What is folded from them is kept until they move. The caller holds the cache's lock.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Collection, Generator, Hashable, Iterable, Set
from operator import attrgetter
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import attrs

from cachewatch.base import BadQuery, NotReady, some_of, suggest
from cachewatch.cache import (
    FeedState,
    Freshness,
    Partition,
    Query,
    Row,
    Selection,
    SourceState,
    State,
    assess,
    list_rows,
    not_ready,
    note_sampled,
    selection_doubts,
)
from cachewatch.juju.model import (
    CONTROLLER_NAME,
    NAMING,
    SEVERITY,
    Application,
    Controller,
    Machine,
    Model,
    Status,
    Unit,
    hosts_of,
)

_AGENT, _STATUS = attrgetter("agent"), attrgetter("status")
_YELLOW = frozenset({"blocked"})

T = TypeVar("T")
V = TypeVar("V")
#: How long a walk may keep the lock before it lets others have it.
SLICE_SECONDS = 0.003
_NO_NAMES: Set[str] = frozenset()
_NO_CONTROLLER = Controller()


def most_severe(words: Collection[str]) -> str:
    """The workload status that stands for an application's units. A word that Juju does not rank comes last."""
    return min(words, key=lambda word: (-SEVERITY.get(word, -1), word != "unknown", word), default="unknown")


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
    """Why an application, unit or machine, the `agent`, keeps its model from being green.

    Attributes:
        agent: The unit or machine that is in trouble.
        status: Its status.
        message: That status's message.
    """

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


class ModelTroubles(NamedTuple):
    machines: Troubles
    applications: Troubles
    units: Troubles

    def colour(self) -> Literal["red", "yellow", "green"]:
        machines, applications, units = self
        if machines.red or applications.red or units.red:
            return "red"
        return "yellow" if machines.messages or applications.messages or units.messages else "green"

    def messages(self) -> tuple[SummaryMessage, ...]:
        """In order of agent. An application that only repeats one of its units is left out."""
        units = self.units.messages
        if applications := self.applications.messages:
            said = {(each.agent.partition("/")[0], each.status) for each in units}
            own = [each for each in applications if (each.agent, each.status) not in said]
            units = tuple(sorted((*own, *units), key=_AGENT))
        return self.machines.messages + units  # only a machine's name starts with a digit


def _application_message(application: Application) -> list[SummaryMessage] | None:
    status = application.status
    if status.current not in ("error", "blocked"):
        return None
    return [SummaryMessage(application.name, status.current, status.message)]


def _unit_message(unit: Unit) -> list[SummaryMessage] | None:
    status = unit.agent_status if unit.agent_status.current in ("lost", "failed") else unit_failure(unit)
    status = status or (unit.workload_status if unit.workload_status.current == "blocked" else None)
    return None if status is None else [SummaryMessage(unit.name, status.current, status.message)]


def _machine_message(machine: Machine) -> list[SummaryMessage] | None:
    status = machine_failure(machine) or (machine.agent_status if machine.agent_status.current == "down" else None)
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
APPLICATION_TROUBLES = Tally(Index("application", "_trouble", _application_message), _troubles)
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


@attrs.frozen
class ModelData:
    source: SourceState
    uuid: str

    @property
    def row(self) -> Row | None:
        """None once the model has gone, and while only its children have arrived."""
        partition = self._partition("model")
        return None if partition is None else next(reversed(partition.rows.values()), None)

    @property
    def model(self) -> Model:
        if (row := self.row) is None:
            raise BadQuery("model", f"the model {self.uuid} is gone")
        model: Model = row.value
        return model

    @property
    def name(self) -> str:
        return self.source.name_or_id(self.uuid)

    def revisions(self, *kinds: type) -> tuple[int, ...]:
        """Equal for as long as none of the model's entities of these kinds changes."""
        partitions = (self._partition(NAMING[kind][0]) for kind in kinds)
        return tuple(0 if partition is None else partition.revision for partition in partitions)

    def rows(self, kind: type) -> dict[str, Row]:
        partition = self._partition(NAMING[kind][0])
        return {} if partition is None else partition.rows

    def get(self, kind: type[V], name: str) -> V | None:
        row = self.rows(kind).get(name)
        return None if row is None else row.value

    def need(self, kind: type[V], name: str) -> V:
        if (value := self.get(kind, name)) is None:
            word = NAMING[kind][0]
            hint = suggest(name, self.rows(kind)) if len(self.rows(kind)) < 1000 else ""
            raise BadQuery(word, f'there is no {word} "{name}" in {self.name}{hint}')
        return value

    def values(self, kind: type[V], names: Set[str] | None = None) -> list[V]:
        """In order of name."""
        rows = self.rows(kind)
        return [rows[name].value for name in sorted(rows if names is None else names)]

    def names_under(self, kind: type, index: str, key: Hashable) -> Set[str]:
        """From an index that the kind declares."""
        partition = self._partition(NAMING[kind][0])
        return _NO_NAMES if partition is None else partition.members(index).get(key, _NO_NAMES)

    def names_in(self, index: Index, key: Hashable) -> Set[str]:
        partition = self._indexed(index)
        return _NO_NAMES if partition is None else partition.members(index.name).get(key, _NO_NAMES)

    def tally(self, tally: Tally[T]) -> T:
        partition = self._indexed(tally.index)
        return tally.fold(Counter()) if partition is None else partition.folded(tally.index.name, tally.fold)

    def troubles(self) -> ModelTroubles:
        return ModelTroubles(self.tally(MACHINE_TROUBLES), self.tally(APPLICATION_TROUBLES), self.tally(UNIT_TROUBLES))

    def application_status(self, application: Application) -> Status:
        if application.status.current != "unset":
            return application.status
        word = most_severe(self.tally(UNIT_COUNTS).by_application.get(application.name, ()))
        if names := self.names_in(BY_WORKLOAD, (application.name, word)):
            return self.need(Unit, min(names)).workload_status
        return Status("unknown", since=application.status.since)

    def controller(self) -> Controller:
        """An empty one if the source reports none."""
        row = self.source.rows("controller", "").get(CONTROLLER_NAME)
        return row.value if row is not None and isinstance(row.value, Controller) else _NO_CONTROLLER

    def feeds(self, state: State) -> list[FeedState]:
        """A feed that reports a model reports all that can be known of it."""
        return self._selection(state).feeds()

    def freshness(self, state: State, *, fresh: bool = False) -> Freshness:
        if not state.not_live and state.read_set is None and not self.source.has_bad_items():
            return Freshness()
        freshness = assess(state, self._selection(state), fresh=fresh)
        unknown = selection_doubts(Selection(state, Query(None, self.source.name, self.uuid)))
        if state.read_set is not None:
            state.read_set.doubt(unknown)
        return freshness.with_unknown([each for each in unknown if each not in freshness.unknown])

    def rest_on_status(self, state: State) -> None:
        """Have the wait under way, if any, read the model's status before it succeeds."""
        if state.read_set is not None and (partition := self._partition("model")) is not None:
            note_sampled(state, partition)

    def _selection(self, state: State) -> Selection:
        return Selection(state, Query(Model, self.source.name, self.uuid))

    def _partition(self, kind: str) -> Partition | None:
        table = self.source.tables.get(kind)
        if table is None or table.kind.cls is dict:  # a stream can give plain values under a name of Juju's
            # A replica may follow only some kinds, and a model without its units must not pass for healthy.
            raise BadQuery("kind", f'source {self.source.name} does not hold the kind "{kind}"')
        return table.partitions.get(self.uuid)

    def _indexed(self, index: Index) -> Partition | None:
        partition = self._partition(index.kind)
        if partition is not None and index.name not in partition.table.indexes:
            partition.table.add_index(index.name, index.keys)
        return partition


def is_juju(source: SourceState) -> bool:
    tables = source.tables
    return "model" in tables and all(
        tables[kind].kind.cls is cls for cls, (kind, _) in NAMING.items() if kind in tables
    )


def find_model(state: State, name: str, source: str | None, *, fresh: bool = False) -> ModelData | None:
    """By UUID or `[SOURCE:][OWNER/]NAME`."""
    if not isinstance(name, str) or not name:
        raise BadQuery("model", f"expected a UUID or [SOURCE:][OWNER/]NAME, got {name!r:.80}")
    rows, freshness = list_rows(state, Query(Model, source, name), fresh=fresh)
    if len(sources := {row.key.source for row in rows}) > 1:
        raise BadQuery("model", f'"{name}" is ambiguous: it may be {some_of(f"{s}:{name}" for s in sorted(sources))}')
    if not rows and freshness.missing:
        raise not_ready(freshness.missing)
    return ModelData(rows[0].partition.table.source, rows[0].partition.scope) if rows else None


def select_models(state: State, source: str | None, scope: str | None = None) -> Selection | None:
    """None if no source has Juju models, or may yet turn out to."""
    if state.tables(Model, source):
        return Selection(state, Query(Model, source, scope))
    with contextlib.suppress(BadQuery):
        Selection(state, Query("model", source))  # raises NotReady for a replica that has yet to learn its kinds
    return None


def models_in(selection: Selection | None) -> list[ModelData]:
    partitions = () if selection is None else selection.partitions()
    return [ModelData(partition.table.source, partition.scope) for partition in partitions]


def assess_models(state: State, source: str | None, scope: str | None = None, *, fresh: bool = False) -> Freshness:
    selection = select_models(state, source, scope)
    return Freshness() if selection is None else assess(state, selection, fresh=fresh)


def staleness(state: State, data: ModelData, *, orphans: bool = False) -> bool | None:
    """Whether the model is stale. None if it is only half here, or absent and its `orphans` are not wanted."""
    if state.sources.get(data.source.name) is not data.source or (data.row is None and not orphans):
        return None
    try:
        return data.freshness(state).stale
    except NotReady:
        return None


def walk(
    state: State, models: list[ModelData], read: Callable[[ModelData, bool], Any], *, orphans: bool = False
) -> Generator[None, None, None]:
    """Call `read(model, stale)` for each that is readable. It yields between slices of work."""
    began = time.perf_counter()
    for data in models:
        if (stale := staleness(state, data, orphans=orphans)) is not None:
            read(data, stale)
        if time.perf_counter() - began > SLICE_SECONDS:
            yield
            began = time.perf_counter()
