"""What a query selects in a cache."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator

from cachewatch.base import BadQuery, some_of, suggest

from ._changes import Key
from ._checks import check_paths
from ._expression import CelTest
from ._kind import LABEL_INDEX
from ._query import Query
from ._state import KindRef, State, resolve_scope
from ._tables import FeedState, Partition, Row, SourceState, Table, not_ready
from ._verdict import Test, Unknown, Verdict


class Selection:
    """A query resolved against a cache. It holds while `state.layout` stays the same."""

    def __init__(self, state: State, query: Query, *, patient: bool = False) -> None:
        self.query = query
        self._tests = query.tests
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
        self.warnings = check_paths(state, self._tests, self.tables, patient=patient)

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
                if index not in table.indexes:
                    raise BadQuery("index", f'{table.kind.name} has no index "{index}"{suggest(index, table.indexes)}')
                if not isinstance(key, str) and index in table.indexed_paths.values():
                    raise BadQuery("index", f'"{index}" is a field path, so its keys are text; got {key!r:.80}')

    def feeds(self) -> list[FeedState]:
        """The feeds that the answer depends on."""
        feeds = [feed for source in self.sources for feed in self._feeds_in(source)]
        carriers = {source.carrier for source in self.sources if source.carrier}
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
        return feeds if answered else feeds + [feed for feed in unbound if feed.discovers and feed not in feeds]

    def _wants(self, feed: FeedState) -> bool:
        has_kind = feed.has_kind(self._names) if self.query.kinds else not feed.only_patches
        return has_kind and (self.scope is None or feed.scope in (None, self.scope))

    def concerns(self, feed: FeedState) -> bool:
        """Whether the answer may depend on the feed, now or as others come and go."""
        return feed.source in self.sources and (feed.discovers or self._wants(feed))

    def table_of(self, key: Key) -> Table | None:
        """The key's table, if the key is selected."""
        if self.scope not in (None, key.scope) or self.query.name not in (None, key.name):
            return None
        return self._by_name.get((key.source, key.kind))

    def matches(self, table: Table, value: object) -> bool:
        """Whether a value is known to pass the filters."""
        return self.verdict(table, value) is True

    def verdict(self, table: Table, value: object) -> Verdict:
        """No if any filter says no; otherwise unknown if any can't tell."""
        query = self.query
        if any(key not in table.index_keys(index, value) for index, key in query.index):
            return False
        if query.labels:
            labels = table.kind.labels(value)
            if not all(requirement.matches(labels) for requirement in query.labels):
                return False
        verdict: Verdict = True
        for test in self._tests:
            if (each := _ask(test, table, value)) is False:
                return False
            verdict = verdict and each
        return verdict if query.predicate is None or query.predicate(value) else False

    def explain(self, table: Table, value: object) -> str:
        """Why a value is not known to pass."""
        view = table.kind.view(table.redacted(value))
        verdicts = [(test, _ask(test, table, value)) for test in self._tests]
        found = [
            each.reason if isinstance(each, Unknown) else test.explain(view) for test, each in verdicts if not each
        ]
        return " and ".join(found) or "does not pass the test"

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
        for index, key in self.query.index:
            yield partition.members(index).get(key, set())
        for clause in self.query.where:
            if not clause.negated and (index := partition.table.indexed_paths.get(".".join(clause.path), "")):
                yield partition.members(index).get(clause.text, set())
        for requirement in self.query.labels:
            if requirement.operator == "in":
                members = partition.members(LABEL_INDEX)
                found = [members.get(f"{requirement.key}={value}", set()) for value in requirement.values]
                yield found[0] if len(found) == 1 else set().union(*found)

    def matching(self, rows: list[Row]) -> list[Row]:
        if not self.query.looks_at_values:
            return rows
        return [row for row in rows if self.matches(row.partition.table, row.value)]


def _ask(test: Test, table: Table, value: object) -> Verdict:
    """A test sees the value redacted, so that it can't be used to guess a secret."""
    try:
        unknown = {path: why for path in test.paths if (why := table.kind.unknown_field(value, path))}
        if isinstance(test, CelTest):  # what it does know may decide it
            return test.verdict(table.kind.view(table.redacted(value)), unknown)
        if unknown:
            return Unknown(next(iter(unknown.values())))
        return bool(test.passes(table.kind.view(table.redacted(value))))
    except Exception as error:
        return Unknown(f"the test failed: {error!s:.200}")


def _may_declare(feed: FeedState, names: set[str]) -> bool:
    """Whether the feed may still add a kind by one of these names to its source."""
    unknown = not feed.source.tables or bool(feed.carries)  # carried kinds come one by one
    return not feed.readable and (feed.has_kind(names) if feed.kinds is not None else unknown)


def _no_such_kind(kind: KindRef, sources: list[SourceState]) -> Exception:
    name = kind if isinstance(kind, str) else kind.__name__
    feeds = [feed for source in sources for feed in source.feeds.values() if not feed.readable]
    # Until a feed has reached its upstream, it knows its kind only by the name in the config.
    undeclared = [feed for feed in feeds if feed.kinds and feed.kinds.isdisjoint(feed.source.tables)]
    waiting = [feed for feed in feeds if _may_declare(feed, {name})] or [
        feed for feed in undeclared if feed.required or not feed.attempted or not isinstance(kind, str)
    ]
    if waiting:
        return not_ready(waiting)
    kinds = [table.kind for source in sources for table in source.tables.values()]
    hint = suggest(name, {alias for each in kinds for alias in each.names})
    if kinds and not hint:
        hint = f"; the cache has {some_of(sorted({each.name for each in kinds}), most=20)}"
    return BadQuery("kind", f'unknown kind "{name}"{hint}')
