"""One model's part of a cache, and the walk over many models. The caller holds the cache's lock."""

import time
from collections import Counter
from collections.abc import Callable, Generator, Hashable, Set
from typing import Any, TypeVar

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
)

from ._derived import BY_WORKLOAD, UNIT_COUNTS, Index, Tally, most_severe
from ._entities import CONTROLLER_NAME, NAMING, Application, Controller, Model, Status, Unit

T = TypeVar("T")
V = TypeVar("V")

#: How long a walk may keep the lock before it lets others have it.
SLICE_SECONDS = 0.003

_NO_NAMES: Set[str] = frozenset()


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
        return self.source.scope_name(self.uuid) or self.uuid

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

    def application_status(self, application: Application) -> Status:
        if application.status.current != "unset":
            return application.status
        word = most_severe(self.tally(UNIT_COUNTS).by_application.get(application.name, ()))
        if names := self.names_in(BY_WORKLOAD, (application.name, word)):
            return self.need(Unit, min(names)).workload_status
        return Status("unknown", since=application.status.since)

    def controller_name(self) -> str:
        table = self.source.tables.get("controller")
        partition = None if table is None else table.partitions.get("")
        row = None if partition is None else partition.rows.get(CONTROLLER_NAME)
        return row.value.name if row is not None and isinstance(row.value, Controller) else ""

    def feeds(self, state: State) -> list[FeedState]:
        """A feed that reports a model reports all that can be known of it."""
        return self._selection(state).feeds()

    def freshness(self, state: State, *, fresh: bool = False) -> Freshness:
        if not state.not_live and state.read_set is None:
            return Freshness()
        return assess(state, self._selection(state), fresh=fresh)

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
    try:
        Selection(state, Query("model", source))  # raises NotReady for a replica that has yet to learn its kinds
    except BadQuery:
        return None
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


def in_slices(state: State, steps: Generator[None, None, T]) -> T:
    """`Engine.in_slices`, for callers without an event loop. It takes the lock itself."""
    while True:
        try:
            with state.lock:
                next(steps)
        except StopIteration as stop:
            result: T = stop.value
            return result
        time.sleep(0.0001)  # locks are not fair: without a pause, this thread would get it back before the writer
