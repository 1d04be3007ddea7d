"""What the cache knows for certain: whether an answer may be read, and whether it may be acted on.

A read may be stale, if it says so: that is `assess`. An act may not. Waits, triggers, reconcilers and the watchers of
views ask about a feed, a key or a whole selection, and go on only if there is no doubt. A doubt is text that says why.

Juju's watchers never tell of a lost agent or a pod, so status is read beside them from time to time. A wait notes the
scopes in which it looked at such fields, and asks for a reading of each before it succeeds.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import product

import attrs

from cachewatch.base import BadQuery, Stale, some_of

from .._state import State
from .._tables import FeedState, PartialKey, Partition, Row, SourceState, Status, Table, describe_bad, not_ready
from ._reach import reach_of
from ._selection import Selection

#: The one doubt that passes by itself, so that nothing needs to hear of it.
MID_BATCH = "a batch is still being applied"
_MOST_NAMED = 100


@attrs.frozen
class Freshness:
    lagging: tuple[FeedState, ...] = ()  # readable, but not live
    missing: tuple[FeedState, ...] = ()  # without a first snapshot: left out of the answer
    without_kind: tuple[FeedState, ...] = ()  # unable to see the kind, so no wait for them would help
    unknown: tuple[str, ...] = ()  # why entities may be missing from the answer, or not be as it says
    narrowed: tuple[str, ...] = ()  # what its feeds leave out on purpose

    @property
    def stale(self) -> bool:
        return bool(self.lagging)

    @property
    def incomplete(self) -> tuple[str, ...]:
        rest = [f"and {len(self.unknown) - _MOST_NAMED:,} more"] if len(self.unknown) > _MOST_NAMED else []
        return (*sorted({str(feed) for feed in self.missing + self.without_kind}), *self.unknown[:_MOST_NAMED], *rest)

    @property
    def doubts(self) -> list[str]:
        """What stays unknown however live the feeds are."""
        return [*unseen(self.without_kind), *self.unknown]

    def with_unknown(self, unknown: list[str]) -> Freshness:
        return attrs.evolve(self, unknown=(*self.unknown, *unknown)) if unknown else self

    def visible(self, rows: list[Row]) -> list[Row]:
        """Leave out what half a first snapshot has delivered."""
        return [row for row in rows if row.feed.shows(row.partition)] if self.missing else rows


_FRESH = Freshness()


def assess(state: State, selection: Selection, *, fresh: bool = False) -> Freshness:
    """Raise NotReady, Stale or BadQuery if the selection may not be read; otherwise say what to flag.

    In a wait, this also keeps the verdict from resting on anything unknown.
    """
    read_set = state.read_set
    feeds = selection.feeds() if state.not_live or read_set is not None else ()
    if read_set is not None:
        read_set.feeds.update(feeds)
    missing = tuple(feed for feed in feeds if not feed.readable) if feeds else ()
    if missing and (
        all(feed.carries or not feed.readable for feed in feeds)  # a carrier has no data of its own
        or any(feed.required or (feed.scope and feed.scope == selection.scope) for feed in missing)
    ):
        raise not_ready(missing)
    lagging = tuple(feed for feed in feeds if feed.readable and feed.status != "live") if feeds else ()
    unknown = selection_doubts(selection) + ([] if missing else check_covered(selection))
    if fresh and (lagging or missing):
        raise Stale(f"not fresh: {some_of(feed.describe() for feed in lagging + missing)}")
    flags = lagging, missing, selection.feeds_without_kind(), tuple(unknown), narrowing(selection)
    freshness = Freshness(*flags) if any(flags) else _FRESH
    if read_set is not None:
        read_set.doubt(freshness.doubts + hidden(selection, refuse=True))
        read_set.uses_time |= selection.query.uses_time
    return freshness


def unseen(without_kind: Iterable[FeedState]) -> list[str]:
    return [f"{feed} cannot see this kind" for feed in without_kind]


def check_covered(selection: Selection) -> list[str]:
    """Refuse a scope that no feed covers. If one may yet come to, return that as a doubt."""
    if (scope := selection.scope) is None:
        return []
    reaches = [reach_of(table) for table in selection.tables]
    if not reaches or any(reach.covers(scope) for reach in reaches):
        return sorted({reason for reach in reaches if (reason := reach.blind_spot(scope))})
    if not all(feed.readable for feed in selection.feeds()):
        return []
    by_source = {table.source: reach for table, reach in zip(selection.tables, reaches, strict=True)}
    covered = "; ".join(reach.describe(scope) for reach in by_source.values())
    problem = f'"{selection.query.scope}" is not watched, so nothing is known of it: {covered}'
    if any(reach.may_grow_to(scope) for reach in reaches):
        return [problem]
    raise BadQuery("scope", problem)


def narrowing(selection: Selection) -> tuple[str, ...]:
    """What the feeds behind the selection leave out on purpose, in words."""
    notes: dict[str, None] = {}
    for table in selection.tables:
        if not (reach := reach_of(table)).is_whole:
            notes |= dict.fromkeys(reach.notes(selection.scope))
        if table.left_out:
            notes |= dict.fromkeys(table.left_out)
    return tuple(notes)


def hidden(selection: Selection, *, refuse: bool) -> list[str]:
    """Why selectors may keep selected entities from us. `refuse` raises it, unless one named entity may yet be seen."""
    query = selection.query
    for table in selection.tables:
        if (refusal := reach_of(table).hides(query, selection.scope)) is None:
            continue
        if refuse and query.name is None:
            raise refusal
        if not any(query.name in partition.rows for partition in selection.partitions()):
            return [f"{query.describe()} may be out of sight: {refusal.problem}"]
    return []


def feed_doubt(feed: FeedState, since: float = -math.inf) -> str | None:
    """Why nothing that the feed holds may be acted on now. A polled feed counts only with a poll from `since` on."""
    if feed.status != "live":
        return feed.describe()
    if not is_seen_since(feed, since):
        return f"{feed} has not been polled since the wait began"
    return MID_BATCH if feed.in_batch else None


def is_seen_since(feed: FeedState, moment: float) -> bool:
    """Between two polls nothing is known, so only a poll can show that something has lasted until a moment."""
    return not feed.polled or feed.observed_at >= moment


def status_of(feed: FeedState) -> Status:
    """A mirror goes live just before its link does, and what comes in between is still the link's snapshot."""
    is_early = feed.status == "live" and feed.link is not None and feed.link.status != "live"
    return "syncing" if is_early else feed.status


def all_reporters(table: Table, scope: str) -> list[FeedState]:
    """A feed that finds others may report a kind of its own too. A link names its feeds only after their rows."""
    finders = [feed for feed in table.source.feeds_of_scope(None) if feed.discovers and feed.kinds]
    feeds = table.reporters(scope) + [feed for feed in finders if feed.has_kind(table.kind.names)]
    if feeds or (partition := table.partitions.get(scope)) is None:
        return feeds
    return [owner.link for owner in partition.feeds if owner.link and owner.link.status == "syncing"]


def late_feeds(reporters: Sequence[FeedState]) -> list[FeedState]:
    """Those since whose last live moment a change may have happened unseen. Empty if it is heard as it happens."""
    statuses = set(map(status_of, reporters))
    if "live" in statuses and "syncing" not in statuses:
        return []
    return [feed for feed in reporters if status_of(feed) != "live"]


def key_doubt(table: Table, scope: str, name: str, feeds: Iterable[FeedState]) -> str | None:
    """Why the entity, or its absence, may not be acted on even when `feed_doubt` has none about the feeds behind it.

    The cache keeps the last value that it could decode, which says nothing of the present. An item that has not even
    a name casts doubt only on what its feed has not confirmed, so that one bad item does not halt all the others.
    """
    row = table.source.rows(table.kind.name, scope).get(name)
    if row is not None and row.feed.retired:
        return f"{row.feed} has stopped"
    is_confirmed = row is not None and row.generation == row.feed.generation
    for feed in _decoders(table.source, feeds):
        if (
            feed.has_kind(table.kind.names)
            and feed.scope in (None, scope)
            and (table.kind.name, scope, name) not in feed.heard_since_bad
        ):
            for key in product((*table.kind.names, None), (scope, None), (name,) if is_confirmed else (name, None)):
                if key in feed.bad:
                    return _undecodable(table.source, key)
    return None


def row_doubt(row: Row) -> str | None:
    """What is held of an entity that can no longer be decoded says nothing of its health."""
    table, scope = row.partition.table, row.partition.scope
    if row.feed.retired or not table.source.has_bad_items():
        return None
    return key_doubt(table, scope, row.name, table.source.feeds_near(scope))


def selection_doubts(selection: Selection) -> list[str]:
    """Why the selected rows may not be all there are, or not as they are, even while their feeds are live."""
    if not (tables := [table for table in selection.tables if table.source.has_bad_items()]):
        return []
    scope, name, feeds = selection.scope, selection.query.name, selection.feeds()
    doubts: set[str | None] = set()
    for table in tables:
        if scope and not table.source.scope_name(scope):
            doubts.update(_nameless_scopes(table.source))
        if scope is not None and name is not None:
            doubts.add(key_doubt(table, scope, name, feeds))
            continue
        for key in bad_items(table.source, feeds, scope):
            if key[0] in (None, *table.kind.names) and (name is None or key[2] in (None, name)):
                doubts.add(_undecodable(table.source, key))
    return sorted(filter(None, doubts))


def _nameless_scopes(source: SourceState) -> list[str]:
    """While the entity that names a scope can't be decoded, any name may mean that scope."""
    owners = {name for table in source.tables.values() if table.kind.owns_scope for name in table.kind.names}
    keys = [key for feed in source.troubled for key in feed.bad if key[0] in owners]
    return [_undecodable(source, key) for key in keys if not source.scope_name(key[1] or "")]


def bad_items(source: SourceState, feeds: Iterable[FeedState], scope: str | None) -> list[PartialKey]:
    """What these feeds of a source could not decode, and may be in the scope."""
    return [key for feed in _decoders(source, feeds) for key in feed.bad if scope is None or key[1] in (None, scope)]


def _decoders(source: SourceState, feeds: Iterable[FeedState]) -> list[FeedState]:
    """Those with bad items. The rows of a source that another feed carries are decoded once more, here."""
    return [feed for feed in (*feeds, *source.stand_ins.values()) if feed.bad and feed.source is source]


def _undecodable(source: SourceState, key: PartialKey) -> str:
    kind, scope, name = key
    return f"{describe_bad((kind, scope and source.name_or_id(scope), name))} could not be decoded"


def note_tested(state: State, selection: Selection, partitions: Iterable[Partition], *indexes: str) -> None:
    """Tell the wait under way of the partitions in which the filters, or these indexes, may read a sampled field."""
    query = selection.query
    if state.read_set is None or not (indexes or query.looks_at_values):
        return
    tested = {path[0] if path else None for test in query.tests for path in test.paths}
    looked_up = {*indexes, *(index for index, _ in query.index)}
    tables = set()
    for table in selection.tables:
        read = tested | {path.partition(".")[0] for path, index in table.indexed_paths.items() if index in looked_up}
        if (sampling := table.kind.__sampling__) and (query.predicate or None in read or read & sampling.fields):
            tables.add(table)
    for partition in partitions if tables else ():
        if partition.table in tables:
            note_sampled(state, partition)


def note_sampled(state: State, partition: Partition) -> None:
    """Tell the wait under way that its verdict rests on the partition's sampled fields."""
    source, sampling = partition.table.source, partition.table.kind.__sampling__
    if state.read_set is None or sampling is None:
        return
    for feed in source.feeds_near(partition.scope):
        if feed.parent == sampling.found_by and not feed.polled and feed.reports(partition):
            if feed.coverage.on_request:
                state.read_set.sampled[source, partition.scope] = sampling.reading
            else:
                state.read_set.unchecked[f"{source.name}: {sampling.when_off}"] = None


def reading_doubt(source: SourceState, scope: str, what: str, moment: float) -> str | None:
    """Why the scope's sampled fields are not known as of a moment."""
    reading = source.readings.get(scope)
    if reading is not None and reading.problem is None and reading.at >= moment:
        return None
    problem = f"could not be read: {reading.problem}" if reading and reading.problem else "has yet to be read"
    return f"{what} of {source.name_or_id(scope)} {problem}"


def ask_for_reading(source: SourceState, scope: str) -> None:
    """Have the scope read or polled soon, here or by the cache that the source is copied from."""
    running = source if source.carrier is None else source.carrier.source
    if running.on_request is not None and source.scope_name(scope):
        running.on_request(source.name, scope)


def ask_for_poll(feed: FeedState) -> None:
    if feed.coverage.on_request and feed.scope is not None:
        ask_for_reading(feed.source, feed.scope)
