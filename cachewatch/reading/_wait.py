"""Waiting for a condition, on live data only.

The controller evaluates the condition itself, between whole batches: a task that it merely woke could find the next
batch half applied. The feeds that the condition reads are noted, and its verdict counts only if they were live.
"""

from __future__ import annotations

import logging
import math
import time
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar, Unpack

import attrs
import trio

from cachewatch.base import BadQuery, CachewatchError, NotReady, Stale, format_duration, one_or_several, some_of
from cachewatch.cache import (
    MID_BATCH,
    Expression,
    FeedState,
    Filters,
    Query,
    ReadSet,
    Row,
    Selection,
    all_unpacked,
    ask_for_poll,
    ask_for_reading,
    asks_for_class,
    assess,
    check_covered,
    describe_key,
    feed_doubt,
    hidden,
    is_seen_since,
    key_doubt,
    list_rows,
    note_tested,
    parse_goal,
    reading_doubt,
    rows_as_asked,
    same_item_tests,
    selected_rows,
    selection_doubts,
    unseen,
)
from cachewatch.pipeline import Engine

from ._reader import Reader, engine_of
from ._sieve import RECHECK_INTERVAL

log = logging.getLogger("cachewatch.waits")

T = TypeVar("T")
if TYPE_CHECKING:  # the default is for a kind that is given by name
    import typing_extensions

    V = typing_extensions.TypeVar("V", default=Any)
else:
    V = TypeVar("V")

#: What an entity must satisfy: `where` clauses, or a function of its value. None: only that it exists.
Test: TypeAlias = str | Expression | Iterable[str | Expression] | Callable[[Any], object] | None
# A condition that reads a whole fleet rests between evaluations, so that it takes a small share of the loop.
_CHEAP_ROWS = 5000
_REST_PER_ROW = 10e-6
_CHEAP_SECONDS = 0.05
_REST_PER_SECOND = 4
# A request may be lost, and an old reading may be all that blocks a wait. Only a wait on few scopes asks while blocked.
_ASK_AGAIN = 10.0
_FEW_SCOPES = 10
_NOT_CALLED = (
    "a condition is always true until called, so `and` and `or` drop one of two: "
    "write `lambda r: one(r) and other(r)`, or compare it with None"
)


class Blocked:
    """What a condition may return in place of False, to say what it still waits for.

    Attributes:
        blockers: A line for each thing that it waits for.
    """

    __slots__ = ("blockers",)

    def __init__(self, blockers: Iterable[str]) -> None:
        self.blockers = (blockers,) if isinstance(blockers, str) else tuple(blockers)

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"Blocked({list(self.blockers)!r})"


@attrs.frozen(eq=False)
class ReadyMade(Generic[T]):
    """A condition that objects to being taken for its own answer."""

    _condition: Callable[[Reader], T | Blocked]

    def __call__(self, reader: Reader) -> T | Blocked:
        return self._condition(reader)

    def __bool__(self) -> bool:
        # `if condition:` is sound and `one and other` is not, and nothing here tells them apart.
        warnings.warn(_NOT_CALLED, RuntimeWarning, stacklevel=2)
        return True


@attrs.frozen(eq=False)
class Steady(ReadyMade[T]):
    """A condition with a quiet period of its own, which also starts again whenever what it gives changes."""

    quiet_for: float

    def __call__(self, reader: Reader) -> T | Blocked:
        result, state = self._condition(reader), engine_of(reader).state
        with state.lock:  # or the wait could be another thread's
            if state.read_set is not None and not isinstance(result, Blocked):
                state.read_set.steady.append((self.quiet_for, result))
        return result


class WaitTimeout(CachewatchError, TimeoutError):
    """A wait ran out of time.

    Attributes:
        blockers: All that it was still waiting for.
    """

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
    _asked: dict[object, float] = attrs.Factory(dict)  # when each poll or reading was last asked for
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
        result, error, started = None, None, time.thread_time()
        try:
            result = self._condition(Reader(self._engine))
            if isinstance(result, ReadyMade):
                raise BadQuery("condition", _NOT_CALLED)
            holds = bool(result)
        except Exception as raised:
            error, holds = raised, False
        finally:
            state.read_set = None
        self._depends_on, self._layout = read_set.feeds | read_set.spare_feeds, state.layout
        self._needs = read_set.feeds
        self._pace(read_set, time.thread_time() - started)
        blockers = [*(result.blockers if isinstance(result, Blocked) else ()), *read_set.doubts]
        doubts = {doubt for feed in read_set.feeds if (doubt := feed_doubt(feed, self._began))}
        if doubts or blockers or not holds:
            self._ask_while_blocked(read_set)
        if lasting := sorted(doubts - {MID_BATCH}):
            return self._block([*lasting, *blockers])
        if doubts:
            return None
        if isinstance(error, NotReady | Stale):
            return self._block(blockers or [str(error)])
        if error is not None:
            return self._finish(None, error)
        if not holds or blockers:
            return self._block(blockers or ["the condition does not hold"])
        return self._hold(result, read_set)

    def _pace(self, read_set: ReadSet, took: float) -> None:
        now = trio.current_time()
        if read_set.rows > _CHEAP_ROWS or took > _CHEAP_SECONDS:
            self._rest_until = now + max(read_set.rows * _REST_PER_ROW, took * _REST_PER_SECOND)
        if read_set.uses_time:
            self._wake_at(max(now + RECHECK_INTERVAL, self._rest_until))

    def _hold(self, result: Any, read_set: ReadSet) -> None:
        now = trio.current_time()
        if self._held_since is None or read_set.steady != self._held:
            self._held_since, self._held = now, read_set.steady
        quiet_for = max([self._quiet_for, *(period for period, _ in read_set.steady)])
        quiet_at = self._held_since + quiet_for
        unpolled = [feed for feed in read_set.feeds if quiet_for > 0 and not is_seen_since(feed, quiet_at)]
        if now < quiet_at:
            self._wake_at(quiet_at)
        else:
            unread = self._unread(read_set, quiet_at)
            for feed in unpolled:
                self._ask(quiet_at, ask_for_poll, feed)
            if unread:
                return self._report(unread)
            if not unpolled:
                for unchecked in read_set.unchecked:
                    log.warning("%s", unchecked)
                return self._finish(result, None)
        return self._report((f"it holds, but has yet to stay so for {format_duration(quiet_for)}",))

    def _unread(self, read_set: ReadSet, moment: float) -> tuple[str, ...]:
        """Ask for the readings that would show the sampled fields as of a moment, and say which are lacking."""
        doubts = []
        for (source, scope), what in read_set.sampled.items():
            if doubt := reading_doubt(source, scope, what, moment):
                self._ask(moment, ask_for_reading, source, scope)
                doubts.append(doubt)
        return tuple(doubts)

    def _ask_while_blocked(self, read_set: ReadSet) -> None:
        if len(read_set.sampled) <= _FEW_SCOPES:
            self._unread(read_set, max(self._began, trio.current_time() - _ASK_AGAIN))
            if read_set.sampled:
                self._wake_at(trio.current_time() + _ASK_AGAIN)
        for feed in read_set.feeds:
            if feed.status == "live" and not is_seen_since(feed, self._began):
                self._ask(self._began, ask_for_poll, feed)

    def _ask(self, moment: float, ask: Callable[..., None], *what: object) -> None:
        now, asked = trio.current_time(), self._asked.get(what, -math.inf)
        if asked < moment or now >= asked + _ASK_AGAIN:
            asked = self._asked[what] = now
            ask(*what)
        self._wake_at(asked + _ASK_AGAIN)

    def _block(self, blockers: Iterable[str]) -> None:
        self._held_since = None
        self._report(tuple(dict.fromkeys(blockers)))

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


Found: TypeAlias = Callable[[Reader], list[V] | Blocked]


def all_of(kind: type[V] | str, test: Test = None, **filters: Unpack[Filters]) -> Found[V]:
    """Every selected entity passes the test, and there is at least one. The wait returns their values."""
    query = Query(kind, **filters)
    goal = _goal(query, test)

    def condition(reader: Reader) -> list[Any] | Blocked:
        rows, doubts = _all_rows(reader, query)
        passed, blockers = _judge(reader, goal, rows, doubts)
        _note_tested(reader, [goal], rows)
        if not rows and not doubts:
            blockers = [f"there is no {query.describe()}"]
        values = [] if doubts or blockers else _values(query, passed, doubts)
        engine_of(reader).state.note_doubts(doubts)
        return Blocked(doubts + blockers) if doubts or blockers else values

    return ReadyMade(condition)


def at_least(count: int, kind: type[V] | str, test: Test = None, **filters: Unpack[Filters]) -> Found[V]:
    """So many selected entities pass the test. Only live feeds count, and the others don't hold it up."""
    if not isinstance(count, int) or count < 1:
        raise BadQuery("count", f"expected 1 or more, got {count!r}")
    query = Query(kind, **filters)
    goal = _goal(query, test)

    def condition(reader: Reader) -> list[Any] | Blocked:
        state = engine_of(reader).state
        selection = Selection(state, query)
        read_set, feeds = state.read_set, selection.feeds()
        rows, unknown = selected_rows(state, selection)
        if doubts := selection_doubts(selection):
            rows = [row for row in rows if not key_doubt(row.partition.table, row.partition.scope, row.name, feeds)]
        doubts += unknown + check_covered(selection)
        if read_set is None:
            rows = assess(state, selection).visible(rows)
        else:
            read_set.spare_feeds.update(feeds)
            read_set.uses_time |= query.uses_time
            down = {feed: why for feed in feeds if (why := feed_doubt(feed, read_set.began)) and why is not MID_BATCH}
            doubts += sorted(down.values())
            trusted = set(feeds).difference(down)
            behind = {owner: owner[0].behind(owner[1]) for owner in {(row.feed, row.partition) for row in rows}}
            behind = {owner: each for owner, each in behind.items() if trusted.issuperset(each)}
            rows = [row for row in rows if (row.feed, row.partition) in behind]
        passed, blockers = _judge(reader, goal, rows, doubts)
        if read_set is not None:
            # A feed in the middle of a batch puts the verdict off, but only if it has a part in it.
            read_set.feeds.update(f for each in behind.values() for f in each if len(passed) >= count or f.in_batch)
        _note_tested(reader, [query, goal], _enough_of(passed, count) if len(passed) >= count else None)
        if len(passed) >= count and len(values := _values(query, passed, doubts)) >= count:
            return values
        if read_set is not None:  # "too few" is not known either, should the condition be negated
            read_set.doubt([*doubts, *unseen(selection.feeds_without_kind()), *hidden(selection, refuse=False)])
        return Blocked([f"{len(passed)} of {count} wanted: {query.describe()}", *doubts, *blockers])

    return ReadyMade(condition)


def any_of(kind: type[V] | str, test: Test = None, **filters: Unpack[Filters]) -> Found[V]:
    """At least one selected entity passes the test."""
    return at_least(1, kind, test, **filters)


def gone(kind: type | str, **filters: Unpack[Filters]) -> Callable[[Reader], bool | Blocked]:
    """No entity is selected."""
    query = Query(kind, **filters)

    def condition(reader: Reader) -> bool | Blocked:
        rows, doubts = _all_rows(reader, query)
        blockers = doubts + [f"{_label(row)} still exists" for row in rows]
        return Blocked(blockers) if blockers else True

    return ReadyMade(condition)


def _values(query: Query, rows: list[Row], unknown: list[str]) -> list[Any]:
    if asks_for_class(query.kinds, rows):
        return [value for _, value in rows_as_asked(query.kinds, rows, unknown)]
    return all_unpacked([row.value for row in rows])


def _all_rows(reader: Reader, query: Query) -> tuple[list[Row], list[str]]:
    """The selected rows, and why there may be others."""
    state = engine_of(reader).state
    rows, freshness = list_rows(state, query)
    missing = [] if state.read_set else [feed.describe() for feed in freshness.missing]  # a wait names them itself
    return rows, missing + freshness.doubts + hidden(Selection(state, query), refuse=True)


def _goal(query: Query, test: Test) -> Query:
    if callable(test):
        return Query(query.kinds, predicate=test)
    tests = [] if test is None else one_or_several(test)
    clauses = parse_goal([each for each in tests if not isinstance(each, Expression)])
    expressions = [each for each in tests if isinstance(each, Expression)]
    # A filter and a test may enter the same list.
    same_item = tuple(same_item_tests((*query.where, *clauses))) if query.where else ()
    return Query(query.kinds, where=clauses, expr=expressions, more_tests=same_item)


def _judge(reader: Reader, goal: Query, rows: list[Row], unknown: list[str]) -> tuple[list[Row], list[str]]:
    """The rows that pass, and what is wrong with each that fails. `unknown` is told of the others."""
    state = engine_of(reader).state
    selection = Selection(state, goal)
    passed, blockers = [], []
    for row in rows:
        doubts = len(unknown)
        if selection.takes(row, unknown):
            passed.append(row)
        elif len(unknown) == doubts:
            blockers.append(f"{_label(row)}: {selection.explain(row.partition.table, row.value, row.partition.scope)}")
    if state.read_set is not None:
        state.read_set.uses_time |= goal.uses_time
    return passed, blockers


def _enough_of(passed: list[Row], count: int) -> list[Row]:
    """So many of the rows, from scopes that can be read if there are enough."""

    def is_unreadable(row: Row) -> bool:
        reading = row.partition.table.source.readings.get(row.partition.scope)
        return reading is not None and reading.problem is not None

    return sorted(passed, key=is_unreadable)[:count]


def _note_tested(reader: Reader, queries: list[Query], rows: list[Row] | None) -> None:
    """The verdict rests on these rows' passing the queries; with None, on all that the first query looks at."""
    state = engine_of(reader).state
    selections = [Selection(state, query) for query in queries]
    partitions = set(selections[0].partitions() if rows is None else (row.partition for row in rows))
    for selection in selections:
        note_tested(state, selection, partitions)


def _label(row: Row) -> str:
    return describe_key(row.partition.table, row.partition.scope, row.name)
