"""The only code that changes entities: apply, mark and sweep, and the hand-over from a feed that goes.

Long work is a generator that yields between slices. Observers have heard of every change by each yield.

A retired feed keeps a partition for as long as some feed that may report it has not synced. That feed's snapshot
takes over what still exists, and only then does the rest go.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any, TypeAlias, assert_never

from ._changes import Added, Bad, Change, Forget, Forgotten, Ignored, Op, Patch, Patches, Put, Remove, Removed, Updated
from ._state import State
from ._tables import SLICE, FeedState, PartialKey, Partition, Row, SourceState, Table, describe_bad

log = logging.getLogger("cachewatch")

Steps: TypeAlias = Iterator[None]
Departure: TypeAlias = type[Removed[Any]] | type[Forgotten[Any]]

_MAX_LOGGED = 20  # ignored kinds per source, and bad items per feed
_MAX_HEARD = 10_000  # keys per feed; those that are dropped are merely in doubt again
_MAX_REASON = 1000  # characters; an error may quote the whole item
_NOT_TEXT = "kind, name and scope must be text"


class Writer:
    def __init__(self, state: State) -> None:
        self.state = state
        self._changes: list[Change[Any]] = []
        self._time = 0.0  # of those changes
        self._relayed_time: float | None = None
        self._work = 0  # since the last pause; it adds up over the releases of many small feeds
        self._bad_before: dict[FeedState, set[PartialKey]] = {}

    @contextmanager
    def relaying(self, time: float | None) -> Iterator[None]:
        """What is applied meanwhile to a carried source was seen by its primary at this time."""
        self._relayed_time = time
        try:
            yield
        finally:
            self._relayed_time = None

    def mark(self, feed: FeedState) -> None:
        """Start a snapshot: whatever it leaves out is swept at its end."""
        feed.generation += 1
        feed.in_snapshot = True
        feed.received = 0
        feed.version = None  # half a snapshot can't be resumed from
        if feed.bad:
            self._bad_before[feed] = set(feed.bad)

    def apply(
        self,
        feed: FeedState,
        ops: Sequence[Op | Row | Patches],
        digests: Sequence[Hashable] | None = None,
        *,
        cascade: bool = True,
    ) -> Steps:
        """Apply one slice. A row among the ops says that its bytes came again, unchanged."""
        self._work = 0
        counters = feed.source.counters
        skipped = counters["ignored"] + counters["undecodable"]
        for position, op in enumerate(ops):
            if isinstance(op, Put):
                self._put(feed, op.kind, op.scope, op.name, op.value, digests[position] if digests else None)
            elif isinstance(op, Row):
                self._keep(feed, op)
            elif isinstance(op, Patches):
                yield from self._patch(feed, op)
                counters["applied"] += len(op.edits) - 1
            elif isinstance(op, Bad):
                self._report(feed, op)
            elif isinstance(op, Ignored):
                self._ignore(feed, op.what)
            elif not (isinstance(op.kind, str) and isinstance(op.scope, str) and isinstance(op.name, str)):
                self._report(feed, Bad(_NOT_TEXT, op.kind, op.name, op.scope))
            elif isinstance(op, Patch):
                yield from self._patch(feed, Patches(op.kind, op.scope, {op.name: op.edit}))
            elif isinstance(op, Remove | Forget):
                yield from self._remove(feed, op, cascade)
            else:
                assert_never(op)
        if feed.source.deriver is not None and not feed.in_snapshot:
            self._revise(feed.source.deriver.after(feed.source, ops))
        feed.received += len(ops)
        counters["applied"] += len(ops) - (counters["ignored"] + counters["undecodable"] - skipped)
        self._flush()

    def sweep(self, feed: FeedState, partitions: Iterable[Partition] | None = None) -> Steps:
        """End a complete snapshot: remove what it left out, children first; if they are given, in these partitions."""
        for key in self._bad_before.pop(feed, ()):
            feed.bad.pop(key, None)  # not reported again, so repaired or gone
        generation = feed.generation

        def is_gone(row: Row) -> bool:
            return not any(each.may_be_bad(row) for each in (feed, *feed.behind(row.partition)))

        def unmarked(rows: list[Row]) -> list[Row]:
            return [row for row in rows if row.generation != generation and row.feed is feed and is_gone(row)]

        self._work, before = 0, self.state.revision
        yield from self._evict(feed.partitions.values() if partitions is None else partitions, unmarked, Removed)
        feed.in_snapshot = False
        feed.source.counters["sweeps"] += 1
        feed.source.counters["evictions"] += self.state.revision - before

    def derive(self, feed: FeedState) -> Steps:
        """After a snapshot, work out what follows from it. A poll's has it all."""
        if (deriver := feed.source.deriver) is not None and not feed.polled:
            for scope in dict.fromkeys(scope for _, scope in feed.partitions):
                self._revise(deriver.after_snapshot(feed.source, scope))
                self._flush()
                yield

    def release(self, feed: FeedState, partitions: Iterable[Partition], departure: Departure) -> Steps:
        """Remove all that the feed still owns in these partitions."""
        partitions = list(partitions)
        yield from self._evict(partitions, lambda rows: [row for row in rows if row.feed is feed], departure)
        for partition in partitions:
            partition.feeds.discard(feed)
            feed.partitions.pop((partition.table.kind.name, partition.scope), None)

    def adopt_bad(self, successor: FeedState, partition: Partition) -> None:
        """Take over what retired feeds hold of the entities that the successor could not decode."""
        for row in partition.rows.values() if successor.bad else ():
            if row.feed.retired and successor.may_be_bad(row):
                row.feed, row.generation, row.digest = successor, successor.generation, None
                partition.feeds.add(successor)
                successor.partitions[partition.table.kind.name, partition.scope] = partition

    def unmark(self, feed: FeedState) -> None:
        """End a snapshot without a sweep."""
        feed.in_snapshot = feed.in_batch = False
        self._bad_before.pop(feed, None)

    def interrupt(self, feed: FeedState) -> None:
        """The feed has failed or stopped, and what it holds is stale."""
        if feed.in_batch:
            feed.version = None  # part of a batch was applied, so no version describes what we hold
        self.unmark(feed)
        self.state.set_status(feed, "stale" if feed.readable else "starting")

    def _put(self, feed: FeedState, kind_name: str, scope: str, name: str, value: Any, digest: Hashable) -> None:
        try:
            partition = feed.partitions.get((kind_name, scope))
        except TypeError:
            return self._report(feed, Bad(_NOT_TEXT, kind_name, name, scope))
        if partition is not None and partition.table.needs_no_hooks and not feed.bad and name not in partition.rows:
            return self._set(partition, name, None, Row(partition, name, value, feed, feed.generation, digest))
        table = feed.source.tables.get(kind_name) if partition is None else partition.table
        if table is None:
            return self._ignore(feed, f"kind {kind_name}")
        kind = table.kind
        try:  # hooks and comparisons are the user's code
            if not kind.trusted:
                if not isinstance(name, str) or not isinstance(scope, str):
                    raise TypeError(_NOT_TEXT)
                value = kind.admit(value)
            found = table.partitions.get(scope) if partition is None else partition
            old = None if found is None else found.rows.get(name)
            replaced = same = False
            if old is not None and not (replaced := kind.identity(old.value) != kind.identity(value)):
                value = kind.merge(old.value, value)
                same = value is old.value or value == old.value
            scope_name = kind.scope_name(value) if kind.owns_scope else None
        except Exception as error:
            return self._report(feed, Bad(str(error) or type(error).__name__, kind_name, name, scope))
        if partition is None:
            partition = found or table.add_partition(scope)
            partition.feeds.add(feed)
            feed.partitions[kind_name, scope] = partition
        if feed.bad:
            _clear_bad(feed, table, scope, name)
        if old is not None and same:
            old.feed, old.generation, old.digest = feed, feed.generation, digest
            return None
        if old is not None and replaced:
            self._set(partition, name, old, None, Removed if feed.proves_deletion(old) else Forgotten)
            old = None
        if scope_name and table.source.scope_names.get(scope) != scope_name:
            table.source.name_scope(scope, scope_name)
            self.state.layout += 1
        return self._set(partition, name, old, Row(partition, name, value, feed, feed.generation, digest))

    def _keep(self, feed: FeedState, row: Row) -> None:
        partition = row.partition
        if row.feed is feed and not feed.bad and partition.rows.get(row.name) is row:
            row.generation = feed.generation
        else:
            self._put(feed, partition.table.kind.name, partition.scope, row.name, row.value, row.digest)

    def _patch(self, feed: FeedState, patches: Patches) -> Steps:
        rows = feed.source.rows(patches.kind, patches.scope)
        for count, (name, edit) in enumerate(patches.edits.items(), 1):
            if not count % SLICE:
                self._flush()
                yield
            if (old := rows.get(name)) is None:
                continue
            partition = old.partition
            try:
                value = edit(old.value)
                if value is old.value or (not partition.table.kind.trusted and value == old.value):
                    continue
            except Exception as error:
                self._report(feed, Bad(str(error) or type(error).__name__, patches.kind, name, patches.scope))
            else:
                self._set(partition, name, old, Row(partition, old.name, value, old.feed, old.generation, old.digest))

    def _revise(self, values: Iterable[tuple[Row, Any]]) -> None:
        for old, value in values:
            if value is not old.value:
                self._set(
                    old.partition,
                    old.name,
                    old,
                    Row(old.partition, old.name, value, old.feed, old.generation, old.digest),
                )

    def _remove(self, feed: FeedState, op: Remove | Forget, cascade: bool) -> Steps:
        table = feed.source.tables.get(op.kind)
        if table is None:
            self._ignore(feed, f"kind {op.kind}")
            return
        if feed.bad:
            _clear_bad(feed, table, op.scope, op.name)
        departure = Removed if isinstance(op, Remove) else Forgotten

        def ours(rows: list[Row]) -> list[Row]:
            return [row for row in rows if row.feed is feed or row.feed.retired]

        if table.kind.owns_scope and cascade:
            children = [t.partitions.get(op.scope) for t in feed.source.tables.values() if t.kind.parent]
            yield from self._evict(filter(None, children), ours, departure)
            for key in [key for key in feed.bad if key[1] == op.scope]:
                del feed.bad[key]
        if (row := feed.source.rows(op.kind, op.scope).get(op.name)) is not None and ours([row]):
            self._delete(row, departure)
            if isinstance(op, Remove) and op.version and self._changes:
                last = self._changes[-1]
                self._changes[-1] = Removed(last.key, last.value, last.revision, time=last.time, version=op.version)

    def _evict(
        self, partitions: Iterable[Partition], choose: Callable[[list[Row]], list[Row]], how: Departure
    ) -> Steps:
        for partition in _children_first(partitions):
            rows = list(reversed(partition.rows.values()))  # newest first
            for start in range(0, len(rows), SLICE):
                chunk = rows[start : start + SLICE]
                chosen = choose(chunk)
                for row in chosen:
                    self._delete(row, how if row.generation > row.feed.reconfigured_at else Forgotten)
                self._work += len(chosen) + len(chunk) // 20 + 1
                if self._work >= SLICE:
                    self._work = 0
                    self._flush()
                    yield
        self._flush()

    def _delete(self, row: Row, departure: Departure) -> None:
        partition, table = row.partition, row.partition.table
        self._set(partition, row.name, row, None, departure)
        if partition.rows:
            return
        table.drop_partition(partition.scope)
        for feed in partition.feeds:
            del feed.partitions[table.kind.name, partition.scope]
        partition.feeds.clear()
        if table.kind.owns_scope and partition.scope in table.source.scope_names:
            if departure is Removed:
                table.source.note_removed(partition.scope)
            table.source.name_scope(partition.scope, None)
            self.state.layout += 1

    def _set(self, partition: Partition, name: str, old: Row | None, new: Row | None, how: Departure = Removed) -> None:
        if new is None:
            del partition.rows[name]
            partition.table.size -= 1
        else:
            partition.rows[name] = new
            partition.table.size += old is None
        if partition.derived:
            partition.track(name, old, new)
        state = self.state
        partition.revision = partition.table.revision = state.revision = state.revision + 1
        if not state.observers:
            return
        if not self._changes:
            self._time = state.wall_clock()
        key, seen = partition.key(name), self._time if partition.table.source.carrier is None else self._relayed_time
        if old is not None and new is not None:
            self._changes.append(Updated(key, old.value, new.value, state.revision, time=seen))
        elif new is not None:
            self._changes.append(Added(key, new.value, state.revision, time=seen))
        elif old is not None:
            self._changes.append(how(key, old.value, state.revision, time=seen))

    def _flush(self) -> None:
        if self._changes:
            changes, self._changes = self._changes, []
            for observer in list(self.state.observers):
                observer(changes)

    def _report(self, feed: FeedState, bad: Bad) -> None:
        feed.source.counters["undecodable"] += 1
        kind, scope, name = (None if part is None else str(part) for part in (bad.kind, bad.scope, bad.name))
        key, reason = (kind, scope, name), str(bad.reason)[:_MAX_REASON]
        if feed.bad.get(key) != reason and len(feed.bad) < _MAX_LOGGED:
            log.warning("%s: cannot decode %s: %s", feed, describe_bad(key), reason)
        feed.bad[key] = reason
        feed.source.troubled.add(feed)
        if kind is None or scope is None or name is None:
            feed.heard_since_bad.clear()
        else:
            feed.heard_since_bad.pop((kind, scope, name), None)
        self._bad_before.get(feed, set()).discard(key)

    def _ignore(self, feed: FeedState, what: str) -> None:
        source = feed.source
        source.counters["ignored"] += 1
        if what and what not in source.ignored_kinds and len(source.ignored_kinds) < _MAX_LOGGED:
            source.ignored_kinds.add(what)
            log.info("%s: ignoring %.200s", feed, what)


def _clear_bad(feed: FeedState, table: Table, scope: str, name: str) -> None:
    """There is good news of a key. A bad item with a partial key goes too, if it can have been no other entity."""
    kind = table.kind.name
    only_kind = len(feed.kinds or feed.source.tables) == 1
    only_scope = feed.scope == scope or (scope == "" and table.partitions.keys() <= {""})
    for key in product((kind, None) if only_kind else (kind,), (scope, None) if only_scope else (scope,), (name,)):
        feed.bad.pop(key, None)
    if not feed.bad or len(feed.heard_since_bad) >= _MAX_HEARD:
        feed.heard_since_bad.clear()
    if feed.bad:
        feed.heard_since_bad[kind, scope, name] = None


def _children_first(partitions: Iterable[Partition]) -> list[Partition]:
    """Deepest kinds first; among equals, the one declared last."""
    listed = list(partitions)
    tables = {partition.table for partition in listed}
    rank = {table: (_depth(table), list(table.source.tables).index(table.kind.name)) for table in tables}
    return sorted(listed, key=lambda partition: rank[partition.table], reverse=True)


def retire(writer: Writer, feed: FeedState) -> None:
    """Take a feed out of service. Add the feeds that replace it, then call `hand_over`."""
    writer.unmark(feed)
    writer.state.drop_feed(feed)
    feed.status, feed.retired = "stale", True
    feed.source.retired.append(feed)


def hand_over(writer: Writer, source: SourceState, scope: str | None = None) -> Steps:
    """Let go of whatever retired feeds hold, in one scope or all, that no feed is about to take over."""
    for feed, partitions in _held_by_retired(source, scope).items():
        removed: list[Partition] = []
        forgotten: list[Partition] = []
        for partition in partitions:
            successors = [successor for successor in source.feeds_near(partition.scope) if successor.covers(partition)]
            if waiting := [successor for successor in successors if not successor.confirmed]:
                _inherit(writer.state, feed, waiting)
            elif feed.readable and (successors or _was_undiscovered(feed, partition)):
                removed.append(partition)
                for successor in successors:
                    writer.adopt_bad(successor, partition)
            else:
                forgotten.append(partition)
        yield from writer.release(feed, forgotten, Forgotten)
        yield from writer.release(feed, removed, Removed)
    source.retired = [feed for feed in source.retired if feed.partitions]


def _held_by_retired(source: SourceState, scope: str | None) -> dict[FeedState, list[Partition]]:
    if scope is None:
        return {feed: list(feed.partitions.values()) for feed in source.retired}
    partitions = source.partitions_in(scope)
    retired = {feed for partition in partitions for feed in partition.feeds if feed.retired}
    return {feed: [partition for partition in partitions if feed in partition.feeds] for feed in retired}


def _inherit(state: State, retired: FeedState, successors: list[FeedState]) -> None:
    """Stale data stays readable while its successor syncs."""
    for successor in successors:
        if retired.readable and not successor.readable:
            successor.readable = True
            if successor.status == "starting":
                state.set_status(successor, "stale")


def _was_undiscovered(feed: FeedState, partition: Partition) -> bool:
    """Whether a discovery has shown the whole scope to be gone, rather than one kind in it to be out of sight."""
    source = feed.source
    return feed.parent in source.feeds and not source.feeds_of_scope(partition.scope)


def drop_kind(writer: Writer, table: Table) -> Steps:
    """Forget a kind that its source no longer brings. An empty table would say that none of them exists."""
    for feed in table.source.owners():
        held = [partition for partition in feed.partitions.values() if partition.table is table]
        yield from writer.release(feed, held, Forgotten)
    del table.source.tables[table.kind.name]
    writer.state.catalog_changed()


def drop_source(writer: Writer, source: SourceState) -> Steps:
    """Forget a source that was taken out of the config."""
    for feed in source.feeds.values():
        writer.state.set_status(feed, "stale")
    for carried in source.carried():
        yield from drop_source(writer, carried)
    for link in filter(None, {source.carrier, *source.stand_ins}):
        del link.carries[source.name]
    for feed in source.owners():
        yield from writer.release(feed, feed.partitions.values(), Forgotten)
    for feed in list(source.feeds.values()):
        retire(writer, feed)
    del writer.state.sources[source.name]
    writer.state.catalog_changed()


def _depth(table: Table) -> int:
    """How many ancestors the kind has."""
    ancestors: set[str] = set()
    each: Table | None = table
    while each is not None and (parent := each.kind.parent) and parent not in ancestors:
        ancestors.add(parent)
        each = table.source.tables.get(parent)
    return len(ancestors)
