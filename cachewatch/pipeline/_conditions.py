"""Ready-made conditions for `wait_for`, over any kind of any source."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, Unpack

from cachewatch.cache import BadQuery, Filters, Query, Row, Selection, assess, list_rows, selected_rows, texts_at

from ._reader import Reader, engine_of
from ._wait import Blocked

#: What an entity must satisfy: `where` clauses, or a function of its value. None: only that it exists.
Test: TypeAlias = str | Iterable[str] | Callable[[Any], object] | None
Condition: TypeAlias = Callable[[Reader], list[Any] | Blocked]


def all_of(kind: type | str, test: Test = None, **filters: Unpack[Filters]) -> Condition:
    """Every selected entity passes the test, and there is at least one. The wait returns their values."""
    query, goal = Query(kind, **filters), _goal(kind, test)

    def condition(reader: Reader) -> list[Any] | Blocked:
        rows, freshness = list_rows(engine_of(reader).state, query)
        passed, blockers = _judge(reader, goal, rows)
        if not rows:
            blockers = [f"there is no {query.describe()}"]
        return Blocked(blockers) if blockers or freshness.missing else passed

    return condition


def at_least(count: int, kind: type | str, test: Test = None, **filters: Unpack[Filters]) -> Condition:
    """So many selected entities pass the test. Only live feeds count, and the others don't hold it up."""
    if not isinstance(count, int) or count < 1:
        raise BadQuery("count", f"expected 1 or more, got {count!r}")
    query, goal = Query(kind, **filters), _goal(kind, test)

    def condition(reader: Reader) -> list[Any] | Blocked:
        state = engine_of(reader).state
        selection = Selection(state, query)
        witness, rows = state.witness, selected_rows(state, selection)
        doubts: list[str] = []
        if witness is None:
            rows = assess(state, selection).visible(rows)
        else:
            feeds = selection.feeds()
            witness.spare_feeds.update(feeds)
            doubts = sorted(filter(None, map(witness.doubt, feeds)))
            trusted = {feed for feed in feeds if not witness.doubt(feed)}
            owners = {(row.feed, row.partition) for row in rows}
            vouching = {(feed, partition): feed.vouching(partition) for feed, partition in owners}
            vouching = {owner: feeds for owner, feeds in vouching.items() if trusted.issuperset(feeds)}
            rows = [row for row in rows if (row.feed, row.partition) in vouching]
        passed, blockers = _judge(reader, goal, rows)
        if witness is not None:
            # A feed in the middle of a batch puts the verdict off, but only if it has a part in it.
            witness.feeds.update(f for feeds in vouching.values() for f in feeds if len(passed) >= count or f.in_batch)
        if len(passed) >= count:
            return passed
        return Blocked([f"{len(passed)} of {count} wanted: {query.describe()}", *doubts, *blockers])

    return condition


def any_of(kind: type | str, test: Test = None, **filters: Unpack[Filters]) -> Condition:
    """At least one selected entity passes the test."""
    return at_least(1, kind, test, **filters)


def gone(kind: type | str, **filters: Unpack[Filters]) -> Callable[[Reader], bool | Blocked]:
    """No entity is selected."""
    query = Query(kind, **filters)

    def condition(reader: Reader) -> bool | Blocked:
        rows, freshness = list_rows(engine_of(reader).state, query)
        blockers = [f"{_label(row)} still exists" for row in rows]
        return Blocked(blockers) if blockers or freshness.missing else True

    return condition


def _goal(kind: type | str, test: Test) -> Query:
    return Query(kind, predicate=test) if callable(test) else Query(kind, where=test)


def _judge(reader: Reader, goal: Query, rows: list[Row]) -> tuple[list[Any], list[str]]:
    """The values that pass, and what is wrong with each of the others."""
    selection = Selection(engine_of(reader).state, goal)
    passed, blockers = [], []
    for row in rows:
        table = row.partition.table
        if selection.matches(table, row.value):
            passed.append(row.value)
            continue
        view = table.kind.view(table.redacted(row.value))
        unmet = [clause for clause in goal.where if not clause.matches(view)]
        found = [f"{'.'.join(clause.path)} is {','.join(texts_at(view, clause.path))}" for clause in unmet]
        blockers.append(f"{_label(row)}: {' and '.join(found) or 'does not pass the test'}")
    return passed, blockers


def _label(row: Row) -> str:
    _, kind, scope, name = row.key
    place = row.partition.table.source.scope_name(scope) or scope
    return f"{kind} {name}" + (f" in {place}" if place else "")
