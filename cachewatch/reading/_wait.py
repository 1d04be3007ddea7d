"""Waiting for a condition, on live data only.

The controller evaluates the condition itself, between whole batches: a task that it merely woke could find the next
batch half applied. The feeds that the condition reads are noted, and its verdict counts only if they were live.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeAlias, TypeVar, Unpack

import attrs
import trio

from cachewatch.base import BadQuery, CachewatchError, NotReady, Stale, format_duration, some_of
from cachewatch.cache import (
    MID_BATCH,
    Expression,
    FeedState,
    Filters,
    Query,
    ReadSet,
    Row,
    Selection,
    assess,
    feed_doubt,
    is_seen_since,
    key_doubt,
    parse_goal,
    selected_rows,
    selection_doubts,
)
from cachewatch.pipeline import Engine

from ._reader import Reader, engine_of

T = TypeVar("T")

#: What an entity must satisfy: `where` clauses, or a function of its value. None: only that it exists.
Test: TypeAlias = str | Expression | Iterable[str | Expression] | Callable[[Any], object] | None
# A condition that reads a whole fleet rests between evaluations, so that it takes a small share of the loop.
_CHEAP_ROWS = 5000
_REST_PER_ROW = 10e-6


class Blocked:
    """What a condition may return in place of False, to say what it still waits for."""

    __slots__ = ("blockers",)

    def __init__(self, blockers: Iterable[str]) -> None:
        self.blockers = (blockers,) if isinstance(blockers, str) else tuple(blockers)

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"Blocked({list(self.blockers)!r})"


@attrs.frozen(eq=False)
class Steady(Generic[T]):
    """A condition with a quiet period of its own, which also starts again whenever what it gives changes."""

    _condition: Callable[[Reader], T | Blocked]
    quiet_for: float

    def __call__(self, reader: Reader) -> T | Blocked:
        return self._condition(reader)


class WaitTimeout(CachewatchError, TimeoutError):
    """A wait ran out of time. `blockers` lists all that it was still waiting for."""

    def __init__(self, timeout: float, blockers: Iterable[str]) -> None:
        self.blockers = tuple(blockers)
        super().__init__(f"timed out after {format_duration(timeout)}: {some_of(self.blockers, 20)}")


class WaitFailed(CachewatchError):
    """A condition found that waiting on is pointless, as after a failed hook."""


@attrs.define(eq=False)
class Wait:
    _engine: Engine
    _condition: Callable[[Reader], Any]
    _quiet_for: float
    _on_progress: Callable[[tuple[str, ...]], object] | None
    _began: float = attrs.Factory(trio.current_time)
    _held_since: float | None = None
    _held: object = None
    _blockers: tuple[str, ...] = ()
    _depends_on: set[FeedState] = attrs.Factory(set)
    _needs: set[FeedState] = attrs.Factory(set)  # without those that the condition can do without
    _layout: int = -1
    _rest_until: float = -math.inf
    _alarm: trio.CancelScope = attrs.Factory(trio.CancelScope)
    _outcome: tuple[Any, Exception | None] | None = None

    async def run(self, timeout: float) -> Any:
        engine = self._engine
        await trio.lowlevel.checkpoint()
        with engine.listen(self._settled):
            while self._outcome is None:
                out_of_time = trio.current_time() >= self._began + timeout
                self._alarm = trio.CancelScope(deadline=self._began + timeout)
                with engine.state.lock:
                    self._evaluate()
                if self._outcome is None and out_of_time:
                    raise WaitTimeout(timeout, self._blockers or [MID_BATCH])
                if self._outcome is None:
                    with self._alarm:
                        await trio.sleep_forever()
        result, error = self._outcome
        if error is not None:
            raise error
        return result

    def _settled(self, feed: FeedState | None) -> None:
        # No read depends on a feed that only patches, yet it changes what others hold.
        unrelated = feed and not feed.only_patches and self._depends_on and feed not in self._depends_on
        if self._outcome is not None or (unrelated and self._layout == self._engine.state.layout):
            return
        if self._held_since is None and trio.current_time() < self._rest_until and not self._engine.closed:
            self._wake_at(self._rest_until)
        else:
            self._evaluate()

    def _evaluate(self) -> None:
        state = self._engine.state
        if self._engine.closed:
            return self._finish(None, self._engine.closed_error())
        if self._held_since is not None and any(feed.status != "live" for feed in self._needs):
            self._held_since = None  # here, since the feed may be back before the next evaluation
        if any(feed_doubt(feed) is MID_BATCH for feed in self._depends_on):
            return None  # its boundary calls us again
        read_set = state.read_set = ReadSet(began=self._began)
        result, error = None, None
        try:
            result = self._condition(Reader(self._engine))
            holds = bool(result)
        except Exception as raised:
            error, holds = raised, False
        finally:
            state.read_set = None
        self._depends_on, self._layout = read_set.feeds | read_set.spare_feeds, state.layout
        self._needs = read_set.feeds
        if read_set.rows > _CHEAP_ROWS:
            self._rest_until = trio.current_time() + read_set.rows * _REST_PER_ROW
        doubts = {doubt for feed in read_set.feeds if (doubt := feed_doubt(feed, self._began))}
        if lasting := sorted(doubts - {MID_BATCH}):
            return self._block([*lasting, *(result.blockers if isinstance(result, Blocked) else ())])
        if doubts:
            return None
        if isinstance(error, NotReady | Stale):
            return self._block([str(error)])
        if error is not None:
            return self._finish(None, error)
        if not holds:
            return self._block(result.blockers if isinstance(result, Blocked) else ["the condition does not hold"])
        return self._hold(result, read_set)

    def _hold(self, result: Any, read_set: ReadSet) -> None:
        now = trio.current_time()
        if self._held_since is None or (isinstance(self._condition, Steady) and result != self._held):
            self._held_since, self._held = now, result
        quiet_at = self._held_since + self._quiet_for
        unseen = self._quiet_for > 0 and not all(is_seen_since(feed, quiet_at) for feed in read_set.feeds)
        if now >= quiet_at and not unseen:
            return self._finish(result, None)
        if now < quiet_at:
            self._wake_at(quiet_at)
        return self._report((f"it holds, but has yet to stay so for {format_duration(self._quiet_for)}",))

    def _block(self, blockers: Iterable[str]) -> None:
        self._held_since = None
        self._report(tuple(blockers))

    def _report(self, blockers: tuple[str, ...]) -> None:
        if blockers != self._blockers:
            self._blockers = blockers
            try:
                if self._on_progress is not None:
                    self._on_progress(blockers)
            except Exception as error:
                self._finish(None, error)

    def _wake_at(self, when: float) -> None:
        self._alarm.deadline = min(self._alarm.deadline, when)

    def _finish(self, result: Any, error: Exception | None) -> None:
        self._outcome = (result, error)
        self._alarm.cancel()


Condition: TypeAlias = Callable[[Reader], list[Any] | Blocked]


def all_of(kind: type | str, test: Test = None, **filters: Unpack[Filters]) -> Condition:
    """Every selected entity passes the test, and there is at least one. The wait returns their values."""
    query, goal = Query(kind, **filters), _goal(kind, test)

    def condition(reader: Reader) -> list[Any] | Blocked:
        rows, doubts = _all_rows(reader, query)
        passed, blockers = _judge(reader, goal, rows)
        if not rows and not doubts:
            blockers = [f"there is no {query.describe()}"]
        return Blocked(doubts + blockers) if doubts or blockers else passed

    return condition


def at_least(count: int, kind: type | str, test: Test = None, **filters: Unpack[Filters]) -> Condition:
    """So many selected entities pass the test. Only live feeds count, and the others don't hold it up."""
    if not isinstance(count, int) or count < 1:
        raise BadQuery("count", f"expected 1 or more, got {count!r}")
    query, goal = Query(kind, **filters), _goal(kind, test)

    def condition(reader: Reader) -> list[Any] | Blocked:
        state = engine_of(reader).state
        selection = Selection(state, query)
        read_set, rows, feeds = state.read_set, selected_rows(state, selection), selection.feeds()
        if doubts := selection_doubts(selection):
            rows = [row for row in rows if not key_doubt(row.partition.table, row.partition.scope, row.name, feeds)]
        if read_set is None:
            rows = assess(state, selection).visible(rows)
        else:
            read_set.spare_feeds.update(feeds)
            down = {feed: why for feed in feeds if (why := feed_doubt(feed, read_set.began)) and why is not MID_BATCH}
            doubts += sorted(down.values())
            trusted = set(feeds).difference(down)
            behind = {owner: owner[0].behind(owner[1]) for owner in {(row.feed, row.partition) for row in rows}}
            behind = {owner: each for owner, each in behind.items() if trusted.issuperset(each)}
            rows = [row for row in rows if (row.feed, row.partition) in behind]
        passed, blockers = _judge(reader, goal, rows)
        if read_set is not None:
            # A feed in the middle of a batch puts the verdict off, but only if it has a part in it.
            read_set.feeds.update(f for each in behind.values() for f in each if len(passed) >= count or f.in_batch)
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
        rows, doubts = _all_rows(reader, query)
        blockers = doubts + [f"{_label(row)} still exists" for row in rows]
        return Blocked(blockers) if blockers else True

    return condition


def _all_rows(reader: Reader, query: Query) -> tuple[list[Row], list[str]]:
    """The selected rows, and why there may be others."""
    state = engine_of(reader).state
    selection = Selection(state, query)
    freshness = assess(state, selection)
    # Within a wait, it is the wait that names the feeds that are not live.
    missing = [] if state.read_set else [feed.describe() for feed in freshness.missing]
    return freshness.visible(selected_rows(state, selection)), missing + selection_doubts(selection)


def _goal(kind: type | str, test: Test) -> Query:
    if callable(test):
        return Query(kind, predicate=test)
    tests = [] if test is None else list(test) if isinstance(test, Iterable) and not isinstance(test, str) else [test]
    clauses = parse_goal([each for each in tests if not isinstance(each, Expression)])
    return Query(kind, where=clauses, expr=[each for each in tests if isinstance(each, Expression)])


def _judge(reader: Reader, goal: Query, rows: list[Row]) -> tuple[list[Any], list[str]]:
    """The values that pass, and what is wrong with each of the others."""
    selection = Selection(engine_of(reader).state, goal)
    passed, blockers = [], []
    for row in rows:
        table = row.partition.table
        if selection.matches(table, row.value):
            passed.append(row.value)
            continue
        blockers.append(f"{_label(row)}: {selection.explain(table, row.value)}")
    return passed, blockers


def _label(row: Row) -> str:
    _, kind, scope, name = row.key
    place = row.partition.table.source.scope_name(scope) or scope
    return f"{kind} {name}" + (f" in {place}" if place else "")
