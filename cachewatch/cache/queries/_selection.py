"""What a query selects in a cache."""

from __future__ import annotations

import time
from bisect import bisect_left
from collections.abc import Iterator

from cachewatch.base import BadQuery, CachewatchError, describe_error, some_of, suggest
from cachewatch.cache.fields import CelTest, Test, Unknown, Verdict

from .._changes import Key, unpacked
from .._kind import LABEL_INDEX, Unconvertible
from .._state import KindRef, State, class_for, resolve_scope
from .._tables import SLICE, FeedState, Partition, Row, SourceState, Table, describe_bad, not_ready
from ._checks import PathChecks, index_doubt, redacted_path, unindexed
from ._query import Query
from ._reach import reach_of

_TURN_SECONDS = 0.002


class Turn:
    """Says when a scan has had its share of the event loop: after a slice of rows, or sooner if tests are costly."""

    def __init__(self, selection: Selection) -> None:
        self._is_timed = bool(selection.query.predicate or selection.query.tests)
        self._work, self._ends = 0, 0.0

    def is_over(self, work: int = 1) -> bool:
        """Count some work. Once it has said yes, the next turn starts."""
        if not self._work:
            self._ends = time.perf_counter() + _TURN_SECONDS
        self._work += work
        if self._work >= SLICE or (self._is_timed and time.perf_counter() > self._ends):
            self._work = 0
        return not self._work


class Selection:
    """A query resolved against a cache. It holds while `state.layout` stays the same."""

    def __init__(self, state: State, query: Query, *, patient: bool = False) -> None:
        self.query = query
        self._state = state
        self._tests = query.tests
        self.filters_values = query.looks_at_values
        #: Whether it may leave out some rows of a partition.
        self.filters_rows = self.filters_values or query.name is not None
        self._only_lookup = query.only_lookup
        self.scope = query.scope
        self.layout = state.layout
        sources = state.sources_named(query.source)
        self.tables = self._find_tables(state, sources)
        self._names = {kind for kind in query.kinds if isinstance(kind, str)}
        self._names.update(*(table.kind.names for table in self.tables))
        self.sources = [source for source in sources if self._may_have_kind(source)]
        if query.scope:
            self.sources, self.scope = resolve_scope(query.scope, self.sources)
            self.tables = [table for table in self.tables if table.source in self.sources]
        self._by_name = {(table.source.name, table.kind.name): table for table in self.tables}
        self._check_filters()
        self._check_classes()
        self._checks = PathChecks(state, self._tests, self.tables, patient=patient)
        self.warnings = self._checks.warnings
        self._cut_down = {table for table in self.tables if self._tests and _kept_fields(table, self.scope)}

    def _find_tables(self, state: State, sources: list[SourceState]) -> list[Table]:
        query = self.query
        if not query.kinds:
            return state.tables(None, query.source)
        found: list[Table] = []
        for kind in query.kinds:
            if not (tables := state.tables(kind, query.source)):
                raise _no_such_kind(kind, sources)
            found += [table for table in tables if table not in found]
        return sorted(found, key=lambda table: (table.source.name, table.kind.name))

    def _may_have_kind(self, source: SourceState) -> bool:
        if not self.query.kinds or not self._names.isdisjoint(source.tables):
            return True
        return any(_may_declare(feed, self._names) for feed in source.feeds.values())

    def _check_filters(self) -> None:
        for index, key in self.query.index:
            for table in self.tables:
                table.require_index(index, "index")
                if not isinstance(key, str) and index in table.indexed_paths.values():
                    raise BadQuery("index", f'"{index}" is a field path, so its keys are text; got {key!r:.80}')

    def _check_classes(self) -> None:
        for table in self.tables:
            cls = class_for(self.query.kinds, table.kind)
            if cls and (problem := table.kind.__misfit__(cls, _kept_fields(table, self.scope))):
                raise BadQuery("kind", f"{table.source.name}: {problem}")

    def feeds(self) -> list[FeedState]:
        """The feeds that the answer depends on."""
        feeds = [feed for source in self.sources for feed in self._feeds_in(source)]
        carriers = {source.carrier for source in self.sources if source.carrier}
        if carriers:
            carriers.update(feed.link for feed in feeds if feed.link)
        return [*feeds, *carriers.difference(feeds)] if carriers else feeds

    def feeds_without_kind(self) -> tuple[FeedState, ...]:
        """The feeds that stand for a selected scope, but can't see a kind that was asked for."""
        unseeing: tuple[FeedState, ...] = ()
        for table in self.tables if self.query.kinds else ():
            if table.kind.parent and (feeds := table.source.feeds_without(table.kind)):
                unseeing += tuple(feed for feed in feeds if self.scope is None or feed.scope in (None, self.scope))
        return unseeing

    def _feeds_in(self, source: SourceState) -> list[FeedState]:
        unbound = source.feeds_of_scope(None)
        bound = source.feeds_of_scope(self.scope) if self.scope is not None else []
        nearby = source.feeds.values() if self.scope is None else bound + unbound
        feeds = [feed for feed in nearby if self._wants(feed)]
        # A feed that finds others matters until one that it found answers for the whole selection.
        answered = bound or any(feed.parent and feed.scope is None for feed in feeds)
        if self.scope is None and any(feed.coverage.shard for feed in unbound):  # no shard answers for another
            answered = answered and bool(self.query.kinds) and all(self._is_unscoped(each) for each in self.tables)
        finders = () if answered else (feed for feed in unbound if feed.discovers and feed not in feeds)
        return feeds + [feed for feed in finders if self.scope is None or feed.may_share(self.scope)]

    def _is_unscoped(self, table: Table) -> bool:
        return any(each.unscoped for each in reach_of(table).coverages(None))

    def _wants(self, feed: FeedState) -> bool:
        has_kind = feed.has_kind(self._names) if self.query.kinds else not feed.only_patches
        if not has_kind or self.scope is None:
            return has_kind
        return feed.may_share(self.scope) if feed.scope is None else feed.scope == self.scope

    def concerns(self, feed: FeedState) -> bool:
        """Whether the answer may depend on the feed, now or as others come and go."""
        return feed.source in self.sources and (feed.discovers or self._wants(feed))

    def table_of(self, key: Key) -> Table | None:
        """The key's table, if the key is selected."""
        if self.scope not in (None, key.scope) or self.query.name not in (None, key.name):
            return None
        return self._by_name.get((key.source, key.kind))

    def verdict(self, table: Table, value: object, scope: str | None = None) -> Verdict:
        """No if any filter says no; otherwise unknown if any can't tell."""
        query = self.query
        if query.labels:
            labels = table.kind.labels(value)
            if not all(requirement.matches(labels) for requirement in query.labels):
                return False
        verdict: Verdict = True
        for each in self._answers(table, value, scope) if self._tests or query.index or query.predicate else ():
            if each is False:
                return False
            if verdict is True or (isinstance(each, Unknown) and each.refusal):
                verdict = each
        return verdict

    def _answers(self, table: Table, value: object, scope: str | None) -> Iterator[Verdict]:
        for index, key in self.query.index:
            is_member = key in table.index_keys(index, value)
            yield Unknown(why) if (why := index_doubt(table, index, value)) else is_member
        for test in self._tests:
            yield self._ask(test, table, value, scope)
        if self.query.predicate is not None:
            try:
                cls = class_for(self.query.kinds, table.kind)
                value = unpacked(value) if cls is None else table.kind.__convert__(value, cls)
                passes: Verdict = bool(self.query.predicate(value))
            except Unconvertible as error:
                passes = Unknown(str(error))
            except CachewatchError:  # such as WaitFailed, which is meant for the caller
                raise
            except Exception as error:
                passes = _failed(error)
            yield passes

    def _ask(self, test: Test, table: Table, value: object, scope: str | None) -> Verdict:
        """A test sees the value redacted, so that it can't be used to guess a secret."""
        try:
            kind, shown = table.kind, table.redacted(value)
            if secret := redacted_path(table, value, shown, test.paths):
                problem = f"{secret} of {kind.name} is redacted, in whole or part; to test it, name it in `reveal`"
                return Unknown(problem, BadQuery(test.parameter, problem))
            view = kind.view(shown)
            unknown = {path: why for path in test.paths if (why := kind.unknown_field(value, path))}
            if self._checks.undeclared:
                unknown |= self._checks.slips(table, test, view)
            for kept in _kept_fields(table, self.scope if scope is None else scope) if table in self._cut_down else ():
                why = f"{table.source.name} keeps only its {', '.join(kept)}"
                unknown |= {path: why for path in test.paths if not path or path[0] not in kept}
            if isinstance(test, CelTest):  # what it does know may decide it
                return test.verdict(view, unknown, self._state.as_of or self._state.wall_clock())
            return Unknown(next(iter(unknown.values()))) if unknown else bool(test.passes(view))
        except Exception as error:
            return _failed(error)

    def results(self, table: Table, value: object, scope: str) -> list[object]:
        """What each test comes to, for expressions that give values."""
        return [self._ask(test, table, value, scope) for test in self._tests]

    def explain(self, table: Table, value: object, scope: str | None = None) -> str:
        """Why a value is not known to pass."""
        found = []
        for test in self._tests:
            if isinstance(each := self._ask(test, table, value, scope), Unknown):
                found.append(each.reason)
            elif not each:
                found.append(test.explain(table.kind.view(table.redacted(value))))
        if not found and isinstance(verdict := self.verdict(table, value, scope), Unknown):
            return verdict.reason
        return " and ".join(dict.fromkeys(found)) or "does not pass the test"

    def partitions(self, start: Key | None = None) -> Iterator[Partition]:
        """The selected partitions in key order, from that of `start`. The cache may change between two of them."""
        for table in self.tables:
            place = table.source.name, table.kind.name
            if start is not None and place < start[:2]:
                continue
            scopes = table.sorted_scopes() if self.scope is None else [self.scope]
            for scope in scopes[bisect_left(scopes, start.scope) :] if start and place == start[:2] else scopes:
                if (partition := table.partitions.get(scope)) is not None:
                    yield partition

    def candidates(self, partition: Partition) -> list[Row]:
        """The rows that may match, in key order, narrowed by the best index there is."""
        rows = partition.rows
        if self.query.name is not None:
            return [rows[self.query.name]] if self.query.name in rows else []
        narrowed = min(self._index_lookups(partition), key=len, default=None)
        names = partition.sorted_names() if narrowed is None else sorted(narrowed)
        return [rows[name] for name in names if name in rows]

    def _index_lookups(self, partition: Partition) -> Iterator[set[str]]:
        table, lookups = partition.table, list(self.query.index)
        for clause in () if table in self._cut_down else self.query.where:
            if not clause.negated and (index := table.indexed_paths.get(".".join(clause.path), "")):
                lookups.append((index, clause.text))
        for index, key in lookups:
            names, others = partition.members(index).get(key, set()), unindexed(partition, index)
            yield names | others if others else names
        for requirement in self.query.labels:
            if requirement.operator == "in":
                members = partition.members(LABEL_INDEX)
                found = [members.get(f"{requirement.key}={value}", set()) for value in requirement.values]
                yield found[0] if len(found) == 1 else set().union(*found)

    def takes(self, row: Row, unknown: list[str]) -> bool:
        """Whether the row is known to pass. If neither that nor the opposite is known, `unknown` is told why."""
        table, scope = row.partition.table, row.partition.scope
        if not isinstance(verdict := self.verdict(table, row.value, scope), Unknown):
            return verdict
        if verdict.refusal is not None:
            raise verdict.refusal
        unknown.append(f"{describe_key(table, scope, row.name)}: {verdict.reason}")
        return False

    def matching(self, partition: Partition, unknown: list[str]) -> list[Row]:
        """The rows that are known to pass, in key order."""
        if self._only_lookup:
            index, key = self._only_lookup
            names = partition.members(index).get(key, ())  # first, since only building an index finds that it fails
            if not unindexed(partition, index):
                return [partition.rows[name] for name in sorted(names)]
        rows = self.candidates(partition)
        return [row for row in rows if self.takes(row, unknown)] if self.filters_values else rows


def describe_key(table: Table, scope: str, name: str) -> str:
    return describe_bad((table.kind.name, table.source.name_or_id(scope), name))


def _kept_fields(table: Table, scope: str | None) -> list[tuple[str, ...]]:
    return [each.fields for each in reach_of(table).coverages(scope) if each.fields is not None]


def _failed(error: Exception) -> Unknown:
    return Unknown(f"the test failed: {error if type(error) is ValueError else describe_error(error)!s:.300}")


def _may_declare(feed: FeedState, names: set[str]) -> bool:
    """Whether the feed may still add a kind by one of these names to its source."""
    unknown = not feed.source.tables or bool(feed.carries)  # carried kinds come one by one
    return not feed.readable and (feed.has_kind(names) if feed.kinds is not None else unknown)


def _no_such_kind(kind: KindRef, sources: list[SourceState]) -> Exception:
    name = kind if isinstance(kind, str) else kind.__name__
    feeds = [feed for source in sources for feed in source.feeds.values() if not feed.readable]
    # Until a feed has reached its upstream, it knows its kind only by the name in the config.
    unreached = [feed for feed in feeds if feed.kinds and feed.kinds.isdisjoint(feed.source.tables)]
    waiting = [feed for feed in feeds if _may_declare(feed, {name})] or [
        feed for feed in unreached if feed.required or not feed.attempted or not isinstance(kind, str)
    ]
    if waiting:
        return not_ready(waiting)
    kinds = [table.kind for source in sources for table in source.tables.values()]
    if not isinstance(kind, str) and (cure := next(filter(None, (each.__cure__(kind) for each in kinds)), None)):
        return BadQuery("kind", cure)
    hint = suggest(name, {alias for each in kinds for alias in each.names})
    if kinds and not hint:
        hint = f"; the cache has {some_of(sorted({each.name for each in kinds}), most=20)}"
    if not kinds and (warnings := [f.warning for source in sources for f in source.feeds.values() if f.warning]):
        hint = f"; {warnings[0]}"
    return BadQuery("kind", f'unknown kind "{name}"{hint}')
