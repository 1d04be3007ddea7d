"""Reads of the cache, and their values as they are served or as the class that a program asked for.

Whoever reads rows holds the lock, for a whole call or for each step of a generator. A value that does not convert is
unknown, never absent.
"""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Generator, Hashable, Iterable, Iterator
from typing import Any

import attrs
import msgspec

from cachewatch.base import BadQuery, NotReady, Stale, some_of

from .._changes import Added, Change, Key, Updated, unpacked, unpacked_change
from .._kind import Kind, Unconvertible
from .._state import KindRef, State, class_for
from .._tables import Partition, Row, Table, describe_bad, not_ready
from ._certainty import Freshness, assess, note_tested, row_doubt
from ._checks import index_doubt, unindexed
from ._query import Query
from ._reach import reach_of
from ._selection import Selection, Turn, describe_key


def get_row(state: State, kind: KindRef, name: str, scope: str | None, source: str | None, fresh: bool) -> Row | None:
    if scope is not None and not state.not_live and state.read_set is None:
        tables = state.tables(kind, source)
        if len(tables) == 1 and (partition := tables[0].partitions.get(scope)) is not None:
            row = partition.rows.get(name)
            if row is not None or (not tables[0].source.has_bad_items() and reach_of(tables[0]).is_whole):
                return row
    rows, freshness = list_rows(state, query := Query(kind, source, scope, name), fresh=fresh)
    if state.read_set is None and any(feed.unseen_writes != {} for feed in state.not_live):
        _refuse_older_than_own_write(Selection(state, query), name)
    if len(rows) > 1:
        places = (f"{row.key.source}:{row.feed.source.name_or_id(row.key.scope)}" for row in rows)
        raise BadQuery("name", f'"{name}" is ambiguous: give a scope or source, one of {some_of(places)}')
    if not rows and freshness.missing:
        raise not_ready(freshness.missing)  # it may be in what is missing
    if not rows and freshness.doubts:
        raise NotReady(f'it is not known whether there is a "{name}": {some_of(freshness.doubts)}')
    if not rows and freshness.narrowed and state.read_set is None:
        for table in (selection := Selection(state, query)).tables:
            reach_of(table).warn_of_miss(query, selection.scope)
    return rows[0] if rows else None


def _refuse_older_than_own_write(selection: Selection, name: str) -> None:
    """A list is flagged stale, but one value has no place for a flag."""
    for feed in selection.feeds():
        unseen = feed.unseen_writes
        if unseen is None or (name in unseen and (selection.scope is None or selection.scope in unseen[name])):
            raise Stale(f'{feed} is not live, and has yet to bring what this program wrote to "{name}"')


def list_rows(state: State, query: Query, *, fresh: bool = False) -> tuple[list[Row], Freshness]:
    """Every selected row, in key order."""
    selection = Selection(state, query)
    freshness = assess(state, selection, fresh=fresh)
    rows, unknown = selected_rows(state, selection)
    note_tested(state, selection, selection.partitions())
    state.note_doubts(unknown)
    return freshness.visible(rows), freshness.with_unknown(unknown)


def selected_rows(state: State, selection: Selection) -> tuple[list[Row], list[str]]:
    """The rows, whatever the health of their feeds, and why each that neither passes nor fails does so."""
    unknown: list[str] = []
    rows = [row for partition in selection.partitions() for row in selection.matching(partition, unknown)]
    if state.read_set is not None:
        state.read_set.rows += len(rows)
    return rows, unknown


def count_rows(state: State, query: Query, index: str, *, fresh: bool = False) -> tuple[Counter[Hashable], Freshness]:
    """How many selected entities each key of an index has. Without filters on values, no entity is visited."""
    selection = Selection(state, query)
    freshness = assess(state, selection, fresh=fresh)
    for table in selection.tables:
        table.require_index(index, "by")
    note_tested(state, selection, selection.partitions(), index)
    total: Counter[Hashable] = Counter()
    unknown: list[str] = []
    for partition in selection.partitions():
        if _is_whole(selection, partition):
            total.update(partition.counts(index))
        else:
            for row in freshness.visible(selection.matching(partition, unknown)):
                total.update(partition.table.index_keys(index, row.value))
        unknown += _uncounted(selection, partition, index)
    state.note_doubts(unknown)
    return total, freshness.with_unknown(unknown)


def _uncounted(selection: Selection, partition: Partition, index: str) -> Iterator[str]:
    """Why selected entities may stand under the wrong key."""
    table = partition.table
    for name in sorted(unindexed(partition, index)):
        value = partition.rows[name].value
        if (why := index_doubt(table, index, value)) and selection.verdict(table, value, partition.scope):
            yield f"{describe_key(table, partition.scope, name)}: {why}"


def _is_whole(selection: Selection, partition: Partition) -> bool:
    """Whether every row of the partition is in the answer."""
    return not selection.filters_rows and all(feed.shows(partition) for feed in partition.feeds)


@attrs.frozen
class Page:
    rows: list[Row]
    total: int
    more: bool
    revision: int  # the rows are at least this new
    freshness: Freshness
    warnings: tuple[str, ...] = ()


def read_page(state: State, query: Query, after: Key | None, limit: int, fresh: bool) -> Generator[None, None, Page]:
    """Up to `limit` rows that follow `after` in key order. It yields between slices of work."""
    selection = Selection(state, query)
    freshness = assess(state, selection, fresh=fresh)
    revision = state.revision
    if not selection.filters_rows and not freshness.missing:
        return _plain_page(selection, after, limit, revision, freshness)
    page: list[Row] = []
    unknown: list[str] = []
    total, turn = 0, Turn(selection)
    for partition in selection.partitions():
        if _is_whole(selection, partition):
            total += len(partition.rows)
            page += _rows_after(partition, after, limit + 1 - len(page))
            continue
        indexes = partition.built_indexes
        candidates = selection.candidates(partition)
        hidden = {feed for feed in partition.feeds if not feed.shows(partition)}
        if turn.is_over(20 + (partition.built_indexes - indexes) * len(partition.rows)):
            yield
        for row in candidates:
            if row.feed not in hidden and selection.takes(row, unknown):
                total += 1
                if len(page) <= limit and (after is None or row.key > after):
                    page.append(row)
            if turn.is_over():
                yield
    freshness = freshness.with_unknown(unknown)
    if state.not_live and not freshness.stale:  # a feed may have failed between two slices
        freshness = attrs.evolve(freshness, lagging=assess(state, selection, fresh=fresh).lagging)
    return Page(page[:limit], total, len(page) > limit, revision, freshness, tuple(selection.warnings))


def _plain_page(selection: Selection, after: Key | None, limit: int, revision: int, freshness: Freshness) -> Page:
    """With nothing to filter or hide, only the partitions on the page are visited."""
    page: list[Row] = []
    for partition in selection.partitions(start=after):
        page += _rows_after(partition, after, limit + 1 - len(page))
        if len(page) > limit:
            break
    counted = selection.tables if selection.scope is None else [each.rows for each in selection.partitions()]
    return Page(page[:limit], sum(map(len, counted)), len(page) > limit, revision, freshness)


def _rows_after(partition: Partition, after: Key | None, most: int) -> list[Row]:
    if most <= 0 or (after is not None and partition.key("")[:3] < after[:3]):
        return []
    names = partition.sorted_names()
    start = bisect.bisect_right(names, after.name) if after and partition.key(after.name) == after else 0
    return [partition.rows[name] for name in names[start : start + most]]


def served_entity(table: Table, scope: str, name: str, value: object, *, plain: bool = False) -> dict[str, Any]:
    """Redacted. Unless `plain`, its value is JSON already."""
    value = table.redacted(value)
    try:
        text = table.kind.to_json(value)
        value = msgspec.json.decode(text) if plain else msgspec.Raw(text)
    except UnicodeEncodeError:  # half a surrogate pair
        value = table.kind.encode(value)
    return {
        "source": table.source.name,
        "kind": table.kind.name,
        "scope": scope,
        "scope_name": table.source.name_or_id(scope),
        "name": name,
        "value": value,
    }


def served_row(row: Row, *, with_cells: bool = False, plain: bool = False) -> dict[str, Any]:
    table, scope = row.partition.table, row.partition.scope
    item = served_entity(table, scope, row.name, row.value, plain=plain)
    if with_cells:
        data = item["value"] if plain else table.encoded(row.value)
        item["row"] = table.kind.columns.row(row.name, data, row_doubt(row))
    return item


def layouts(rows: Iterable[Row]) -> list[dict[str, Any]]:
    """The columns of each source's kind among the rows."""
    tables = dict.fromkeys(row.partition.table for row in rows)
    return [{"source": each.source.name, "kind": each.kind.name, **each.kind.columns.describe()} for each in tables]


def as_asked(kinds: Iterable[KindRef], table: Table, key: Key, value: Any) -> Any:
    """Raises `NotReady` if the value does not convert."""
    if (cls := class_for(kinds, table.kind)) is None:
        return unpacked(value)
    try:
        return table.kind.__convert__(value, cls)
    except Unconvertible as error:
        raise NotReady(_why(key, error)) from None


def rows_as_asked(kinds: Iterable[KindRef], rows: list[Row], unknown: list[str]) -> list[tuple[Key, Any]]:
    """Those that convert. `unknown` is told of the others."""
    found = []
    for row in rows:
        try:
            found.append((key := row.key, as_asked(kinds, row.partition.table, key, row.value)))
        except NotReady as error:
            unknown.append(str(error))
    return found


def asks_for_class(kinds: Iterable[KindRef], rows: list[Row]) -> bool:
    """Whether the rows of one kind need converting."""
    return bool(rows) and class_for(kinds, rows[0].partition.table.kind) is not None


class TypedChanges:
    """A watch's changes. While an entity does not convert, its reader keeps the last value that did."""

    def __init__(self, kinds: tuple[KindRef, ...]) -> None:
        self._kinds = kinds
        self._selection: Selection | None = None
        self._classes: dict[tuple[str, str], tuple[Kind[Any], type]] = {}  # a table's changes may outlast it
        self._given: dict[Key, Any] = {}  # unconverted, and so mostly the cache's own values
        self.unknown: dict[Key, str] = {}

    def convert(self, selection: Selection | None, change: Change[Any]) -> Change[Any] | None:
        key = change.key
        if selection is not None and selection is not self._selection:
            self._selection = selection
            for table in selection.tables:
                if cls := class_for(self._kinds, table.kind):
                    self._classes[table.source.name, table.kind.name] = table.kind, cls
        if not self._classes or (key.source, key.kind) not in self._classes:
            return unpacked_change(change)
        kind, cls = self._classes[key.source, key.kind]
        stays = isinstance(change, Added | Updated)
        self.unknown.pop(key, None)
        given = self._given.get(key) if stays else self._given.pop(key, None)
        if given is None and not stays:
            return None
        try:
            value = kind.__convert__(change.value, cls)
        except Unconvertible as error:
            if stays:
                self.unknown[key] = _why(key, error)
                return None
            value = kind.__convert__(given, cls)
        if not isinstance(change, Added | Updated):
            return attrs.evolve(change, value=value)
        self._given[key] = change.value
        if given is None:
            return Added(key, value, change.revision, time=change.time)
        return Updated(key, kind.__convert__(given, cls), value, change.revision, time=change.time)


def _why(key: Key, error: Unconvertible) -> str:
    return f"{describe_bad((key.kind, key.scope, key.name))}: {error}"
