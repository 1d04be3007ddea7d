"""Gauges that users define with expressions. A scrape evaluates only the entities that have changed since the last."""

from __future__ import annotations

import heapq
import logging
import math
import re
import threading
import time
from collections.abc import Generator, Iterable, Mapping
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Annotated, NamedTuple

import attrs

from cachewatch.base import BadQuery, ConfigError, NotReady, Rule, checked
from cachewatch.cache import (
    CelTest,
    Freshness,
    Partition,
    Query,
    Row,
    Selection,
    State,
    Turn,
    Unknown,
    assess,
    describe_key,
    selection_doubts,
)

if TYPE_CHECKING:
    from prometheus_client.core import Metric

log = logging.getLogger("cachewatch")

_NAME = re.compile(r"[a-zA-Z][a-zA-Z0-9_]{0,99}")
_PLACE = ("source", "scope")
_MAX_LABELS, _MAX_LABEL_LENGTH = 16, 200
#: For all gauges together. What a scrape has no time for is unknown, and the next goes on from there.
_SCRAPE_SECONDS = 3.0

Labels = tuple[str | None, ...]  # None where one is unknown


class Gauge:
    """The metric `cachewatch_gauge_NAME`: a sum over entities, for each `source`, `scope` and set of labels.

    A series that an unknown value may belong to is left out, and so is a 0 while its feed is not live.

    Args:
        name: Letters, digits and underscores.
        kind: The kind to measure.
        source: Only the source of this name.
        scope: Only this namespace or model.
        labels: A label selector.
        where: Clauses such as `"workload_status.current=error"`.
        expr: CEL expressions that an entity must pass.
        by: The series' labels, each with a CEL expression for its text. That is cut at 200 characters.
        value: A CEL expression for what an entity adds; by default they are counted. A time is in seconds.
        max_series: How many series are served at most. The largest values are kept.
        help: The metric's description.
    """

    @checked
    def __init__(
        self,
        name: str,
        kind: type | str,
        *,
        source: str | None = None,
        scope: str | None = None,
        labels: str | Mapping[str, str] | None = None,
        where: str | Iterable[str] | None = None,
        expr: str | Iterable[str] | None = None,
        by: Mapping[str, str] | None = None,
        value: str = "1",
        max_series: Annotated[int, Rule(least=1, most=100_000)] = 1000,
        help: str = "A gauge that the user defined.",
    ) -> None:
        if not _NAME.fullmatch(name):
            raise ConfigError("name", f"expected a letter, then letters, digits and underscores, got {name!r:.80}")
        if len(by := by or {}) > _MAX_LABELS:
            raise ConfigError("by", f"expected at most {_MAX_LABELS} labels")
        for label in by:
            if not _NAME.fullmatch(label) or label in _PLACE:
                raise ConfigError("by", f'expected a label such as "pod", not "source" or "scope"; got {label!r:.80}')
        try:
            query = Query(kind, source, scope, labels=labels, where=where, expr=expr)
        except BadQuery as error:
            raise ConfigError(error.parameter, error.problem) from None
        terms = {f"by.{label}": _term(f"by.{label}", text, "text") for label, text in by.items()}
        terms["value"] = _term("value", value, "a number")
        self.__definition__ = Definition(name, help, query, tuple(by), terms, max_series)


def _term(setting: str, text: str, gives: str) -> CelTest:
    try:
        return CelTest(text, gives=gives)
    except BadQuery as error:
        raise ConfigError(setting, error.problem) from None


class Definition(NamedTuple):
    name: str
    help: str
    query: Query
    labels: tuple[str, ...]
    #: By setting: those of the labels, then that of the value.
    terms: dict[str, CelTest]
    max_series: int

    def asking(self, *terms: CelTest) -> Query:
        return Query(self.query.kinds, self.query.source, self.query.scope, more_tests=terms)


class _Part(NamedTuple):
    """What one entity adds."""

    labels: Labels
    amount: float
    doubt: str | None


@attrs.define
class _Scope:
    """What is remembered of a partition."""

    #: The layout and revision that `series` and `doubt` hold for.
    as_of: tuple[int, int] | None = None
    series: dict[Labels, float] = attrs.Factory(dict)
    doubt: str | None = None
    parts: dict[str, tuple[Row, _Part | None]] = attrs.Factory(dict)


class _Meter:
    def __init__(self, state: State, definition: Definition) -> None:
        self.definition = definition
        self._state = state
        self._terms = definition.asking(*definition.terms.values())
        self._uses_time = definition.query.uses_time or self._terms.uses_time
        self._scopes: dict[Partition, _Scope] = {}
        self._has_warned = False

    def read(self, deadline: float) -> Generator[None, None, tuple[dict[Labels, float] | None, bool]]:
        """The known series, or None if nothing is known; and whether they are all there are, and live."""
        try:
            selection, terms = Selection(self._state, self.definition.query), Selection(self._state, self._terms)
            freshness = assess(self._state, selection)
        except (NotReady, BadQuery) as error:
            self._scopes = {}
            self._tell(str(error) if isinstance(error, BadQuery) else None)
            return None, False
        series: dict[Labels, float] = {}
        doubt, turn = next(iter(freshness.incomplete), None), Turn(terms)
        self._scopes = {each: self._scopes.get(each) or _Scope() for each in selection.partitions()}
        for partition, scope in self._scopes.items():
            if turn.is_over():
                yield
            if not self._is_whole(partition, freshness):
                continue
            if scope.as_of != (self._state.layout, partition.revision) or self._uses_time:
                yield from self._add_up(selection, terms, partition, scope, turn, deadline)
            doubt = doubt or scope.doubt
            source, is_stale = partition.table.source, any(feed.reports(partition) for feed in freshness.lagging)
            place = source.name, source.name_or_id(partition.scope)
            for labels, amount in scope.series.items():
                if amount or not is_stale:
                    series[*place, *labels] = series.get((*place, *labels), 0) + amount
                if turn.is_over():
                    yield
        self._tell(doubt)
        return series, doubt is None and not freshness.stale

    def _is_whole(self, partition: Partition, freshness: Freshness) -> bool:
        table = partition.table
        if any(feed.reports(partition) for feed in freshness.missing):
            return False
        if not freshness.unknown:
            return True
        return not selection_doubts(Selection(self._state, Query(table.kind.name, table.source.name, partition.scope)))

    def _add_up(
        self, selection: Selection, terms: Selection, partition: Partition, scope: _Scope, turn: Turn, deadline: float
    ) -> Generator[None, None, None]:
        as_of = self._state.layout, partition.revision
        earlier, scope.parts = scope.parts, {}
        scope.as_of, scope.series, scope.doubt = None, {}, None
        sums: dict[Labels, float] = {} if self.definition.labels else {(): 0}
        doubted: set[Labels] = set()
        is_late = False
        for row in selection.candidates(partition):
            if turn.is_over():
                yield
            before, part = earlier.get(row.name, (None, None))
            if before is not row or (part and part.doubt) or self._uses_time:
                if is_late := is_late or time.monotonic() > deadline:
                    continue
                part = _part_of(row, selection, terms)
            scope.parts[row.name] = row, part
            if part and part.doubt:
                scope.doubt = scope.doubt or f"{describe_key(partition.table, partition.scope, row.name)}: {part.doubt}"
                doubted.add(part.labels)
            elif part:
                sums[part.labels] = sums.get(part.labels, 0) + part.amount
        if is_late:
            scope.doubt = "a scrape had no time for all entities"
            return
        gaps = {tuple(text is None for text in labels) for labels in doubted}
        for labels, amount in sums.items():
            masked = (tuple(None if gap else text for gap, text in zip(each, labels, strict=True)) for each in gaps)
            if doubted.isdisjoint(masked):
                scope.series[labels] = amount
            if turn.is_over():
                yield
        scope.as_of = as_of

    def _tell(self, doubt: str | None) -> None:
        if doubt and not self._has_warned:
            log.warning("the gauge %s lacks series: %s", self.definition.name, doubt)
        self._has_warned = doubt is not None


def _part_of(row: Row, selection: Selection, terms: Selection) -> _Part | None:
    table, scope = row.partition.table, row.partition.scope
    if (verdict := selection.verdict(table, row.value, scope)) is False:
        return None
    *results, result = terms.results(table, row.value, scope)
    texts, amount = [_as_text(each) for each in results], _as_number(result)
    doubt = next((each.reason for each in (verdict, *texts, amount) if isinstance(each, Unknown)), None)
    labels = tuple(None if isinstance(text, Unknown) else text for text in texts)
    return _Part(labels, 0 if isinstance(amount, Unknown) else amount, doubt)


def _as_text(result: object) -> str | Unknown:
    if isinstance(result, str | int | float):
        return str(result).lower() if isinstance(result, bool) else str(result)[:_MAX_LABEL_LENGTH]
    return result if isinstance(result, Unknown) else Unknown(f"a label comes to {result!r:.80}, not text")


def _as_number(result: object) -> float | Unknown:
    if isinstance(result, datetime | timedelta):
        return result.timestamp() if isinstance(result, datetime) else result.total_seconds()
    if isinstance(result, int | float) and math.isfinite(result):
        return float(result)
    return result if isinstance(result, Unknown) else Unknown(f"the value comes to {result!r:.80}, not a number")


class Meters:
    """The gauges of one cache. It may be scraped from any thread."""

    def __init__(self, state: State, gauges: Iterable[Gauge]) -> None:
        self._state = state
        self._meters: dict[str, _Meter] = {}
        self._lock = threading.Lock()
        for gauge in gauges:
            if not isinstance(gauge, Gauge):
                raise ConfigError("gauges", f"expected a list of cachewatch.Gauge, got {gauge!r:.80}")
            if (name := gauge.__definition__.name) in self._meters:
                raise ConfigError("gauges", f'two are named "{name}"')
            self._meters[name] = _Meter(state, gauge.__definition__)

    def collect(self) -> Iterable[Metric]:
        from prometheus_client.core import GaugeMetricFamily  # only those who want metrics pay for the import

        text = "1 while all that the gauge measures is known and live."
        complete = GaugeMetricFamily("cachewatch_gauges_complete", text, labels=["gauge"])
        left_out = GaugeMetricFamily("cachewatch_gauges_left_out", "Series past the gauge's limit.", labels=["gauge"])
        families, ends = [complete, left_out], time.monotonic() + _SCRAPE_SECONDS
        for place, (name, meter) in enumerate(self._meters.items()):
            with self._lock:
                share = (ends - (now := time.monotonic())) / (len(self._meters) - place)
                series, is_complete = self._state.in_slices(meter.read(now + share))
            complete.add_metric([name], is_complete)
            if series is None:
                continue
            definition = meter.definition
            family = GaugeMetricFamily(f"cachewatch_gauge_{name}", definition.help, labels=_PLACE + definition.labels)
            for labels in heapq.nlargest(definition.max_series, series, key=series.__getitem__):
                family.add_metric([text or "" for text in labels], series[labels])
            left_out.add_metric([name], len(series) - len(family.samples))
            families.append(family)
        return families
