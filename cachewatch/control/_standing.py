"""The query of a trigger or reconciler, which stands while the cache changes, and its line in health.

No one is there to be refused, and what is missing may yet come. So a query that can't match is shown, not raised.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice

import trio

from cachewatch.base import BadQuery, NotReady, some_of, suggest
from cachewatch.cache import SLICE, FeedState, Query, Row, Selection, SourceState, State, Unknown, check_covered, unseen
from cachewatch.pipeline import Engine
from cachewatch.tasks import Signal

log = logging.getLogger("cachewatch.control")

_HEALTH_INTERVAL = 2
_SAMPLE = 100
#: A refused query is asked again this often, since a schema may change without a word.
_REFUSAL_LIFE = 30
# A test that uses the time rests between two rounds, so that it takes a small share of the loop.
_LEAST_REST = 1.0
_REST_PER_ROW = 0.5e-3


class StandingQuery:
    def __init__(self, state: State, query: Query) -> None:
        self.query = query
        self._state = state
        self._layout = -1
        self._selection: Selection | None = None
        self._refusal: str | None = None
        self._asked_at = -math.inf

    @property
    def selection(self) -> Selection | None:
        """None while the cache refuses the query, or can't check it yet."""
        is_due = self._refusal is not None and self._state.clock() >= self._asked_at + _REFUSAL_LIFE
        if is_due or self._layout != self._state.layout:
            self._resolve()
        return self._selection

    def _resolve(self) -> None:
        self._layout, self._asked_at, self._selection = self._state.layout, self._state.clock(), None
        try:
            selection = Selection(self._state, self.query, patient=True)
            check_covered(selection)
            self._selection, self._refusal = selection, None
        except NotReady:
            pass
        except BadQuery as error:
            self._refusal = str(error)

    def rows(self) -> Iterator[Row]:
        """Those that may match."""
        if (selection := self.selection) is not None:
            for partition in selection.partitions():
                yield from selection.candidates(partition)

    async def visit(self, function: Callable[[Row], object]) -> int:
        """Call it with each of the rows, a slice at a time, and say how many there were."""
        count = 0
        for count, row in enumerate(self.rows(), 1):
            function(row)
            if not count % SLICE:
                await trio.lowlevel.checkpoint()
        return count

    async def visit_as_time_passes(self, function: Callable[[Row], object]) -> None:
        """No change tells of a test that has come to hold through time alone."""
        while self.query.uses_time:
            count = await self.visit(function)
            await trio.sleep(max(_LEAST_REST, count * _REST_PER_ROW))

    def problem(self) -> str | None:
        """Why it can't match as things stand, or may not do as it was meant to."""
        if self.selection is not None:
            self._resolve()  # its warnings are about what is cached now
        if (selection := self._selection) is None:
            return self._refusal and f"cannot match: {self._refusal}"
        if not all(feed.readable for feed in selection.feeds() if feed.required):
            return None
        unseeing = some_of(unseen(selection.feeds_without_kind()), 3)
        if why := _missing_scope(selection) or unseeing or self._unanswerable(selection):
            return f"cannot match: {why}"
        return f"may be misspelt: {selection.warnings[0]}" if selection.warnings else None

    def _unanswerable(self, selection: Selection) -> str | None:
        reason = None
        for row in islice(self.rows(), _SAMPLE) if self.query.tests else ():
            if not isinstance(verdict := selection.verdict(row.partition.table, row.value, row.key.scope), Unknown):
                return None
            reason = reason or f"its test has no answer, as for {row.key.kind} {row.name}: {verdict.reason}"
        return reason


def _missing_scope(selection: Selection) -> str | None:
    """Where entities own the scopes, as models do, one that none owns holds nothing."""
    owners = [_scope_owner(source) for source in selection.sources]
    scope = selection.scope
    if not scope or not owners or not all(owners) or any(source.scope_name(scope) for source in selection.sources):
        return None
    if any(selection.partitions()):
        return None
    names = {name.rpartition("/")[2] for source in selection.sources for name in source.scope_names.values()}
    return f'there is no {owners[0]} "{scope}"{suggest(scope, names)}'


def _scope_owner(source: SourceState) -> str | None:
    return next((table.kind.name for table in source.tables.values() if table.kind.owns_scope), None)


class QueryHealth:
    """It shows as a warning of the store's feed, since that stands for the control wherever health is shown."""

    def __init__(self, engine: Engine, source: str, queries: Mapping[tuple[str, str], Sequence[Query]]) -> None:
        """`queries` are by role ("trigger" or "reconciler") and name."""
        self._engine = engine
        self._source = source
        self._queries = {who: [StandingQuery(engine.state, query) for query in each] for who, each in queries.items()}
        self._warning: str | None = None
        self._news = Signal()
        self.problems: dict[tuple[str, str], str | None] = dict.fromkeys(queries)

    async def run(self) -> None:
        with self._engine.listen(self._settled):
            while self._queries:
                with self._engine.state.lock:
                    self._look()
                await trio.sleep(_HEALTH_INTERVAL)
                if not any(self.problems.values()):
                    await self._news.wait()

    def _settled(self, feed: FeedState | None) -> None:
        self._news.set()
        # Only a schema that has just come refuses a query: one that is any older is fetched again first.
        for query in chain(*self._queries.values()) if feed is None else ():
            _ = query.selection

    def _look(self) -> None:
        lines = []
        for (role, name), queries in self._queries.items():
            problem = next(filter(None, (query.problem() for query in queries)), None)
            if problem:
                lines.append(f"{role} {name} {problem}")
                if not self.problems[role, name]:
                    log.error("%s", lines[-1])
            elif self.problems[role, name]:
                log.info("%s %s can match now", role, name)
            self.problems[role, name] = problem
        before, self._warning = self._warning, "; ".join(lines) or None
        for feed in self._engine.state.sources[self._source].feeds.values():
            its_own = (feed.warning or "").removesuffix(before or "").removesuffix("; ")
            if (both := "; ".join(filter(None, [its_own, self._warning])) or None) != feed.warning:
                feed.warning = both
                self._engine.settle(feed)
