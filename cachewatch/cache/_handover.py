"""What happens to entities when their feed goes: others take them over, or they leave.

A retired feed keeps a partition for as long as some feed that may report it has not synced. That feed's snapshot
takes over what still exists, and only then does the rest go.
"""

from __future__ import annotations

from ._changes import Forgotten, Removed
from ._feeds import FeedState, SourceState
from ._state import State
from ._tables import Partition, Table
from ._writer import Steps, Writer


def retire(state: State, writer: Writer, feed: FeedState) -> None:
    """Take a feed out of service. Add the feeds that replace it, then call `hand_over`."""
    writer.unmark(feed)
    state.drop_feed(feed)
    feed.status, feed.retired = "stale", True
    feed.source.retired.append(feed)


def hand_over(state: State, writer: Writer, source: SourceState, scope: str | None = None) -> Steps:
    """Let go of whatever retired feeds hold, in one scope or all, that no feed is about to take over."""
    for feed, partitions in _held_by_retired(source, scope).items():
        removed: list[Partition] = []
        forgotten: list[Partition] = []
        for partition in partitions:
            heirs = [heir for heir in source.feeds_near(partition.scope) if heir.covers(partition)]
            if waiting := [heir for heir in heirs if not heir.confirmed]:
                _inherit(state, feed, waiting)
            elif feed.readable and (heirs or _was_undiscovered(feed, partition)):
                removed.append(partition)
                for heir in heirs:
                    writer.adopt_bad(heir, partition)
            else:
                forgotten.append(partition)
        yield from writer.release(feed, forgotten, Forgotten)
        yield from writer.release(feed, removed, Removed)
    source.retired = [feed for feed in source.retired if feed.partitions]


def _held_by_retired(source: SourceState, scope: str | None) -> dict[FeedState, list[Partition]]:
    if scope is None:
        return {feed: list(feed.partitions.values()) for feed in source.retired}
    partitions = source.partitions_in(scope)
    holders = {feed for partition in partitions for feed in partition.feeds if feed.retired}
    return {feed: [partition for partition in partitions if feed in partition.feeds] for feed in holders}


def _inherit(state: State, retired: FeedState, heirs: list[FeedState]) -> None:
    """Stale data stays readable while its heir syncs."""
    for heir in heirs:
        if retired.readable and not heir.readable:
            heir.readable = True
            if heir.status == "starting":
                state.set_status(heir, "stale")


def _was_undiscovered(feed: FeedState, partition: Partition) -> bool:
    """Whether a discovery has shown the whole scope to be gone, rather than one kind in it to be out of sight."""
    source = feed.source
    return feed.parent in source.feeds and not source.feeds_of_scope(partition.scope)


def drop_kind(state: State, writer: Writer, table: Table) -> Steps:
    """Forget a kind that its source no longer brings. An empty table would say that none of them exists."""
    for feed in table.source.owners():
        held = [partition for partition in feed.partitions.values() if partition.table is table]
        yield from writer.release(feed, held, Forgotten)
    del table.source.tables[table.kind.name]
    state.catalog_changed()


def drop_source(state: State, writer: Writer, source: SourceState) -> Steps:
    """Forget a source that was taken out of the config."""
    for feed in source.feeds.values():
        state.set_status(feed, "stale")
    for hosted in source.hosted():
        yield from drop_source(state, writer, hosted)
    if source.link is not None:
        del source.link.hosted[source.name]
    for feed in source.owners():
        yield from writer.release(feed, feed.partitions.values(), Forgotten)
    for feed in list(source.feeds.values()):
        retire(state, writer, feed)
    del state.sources[source.name]
    state.catalog_changed()
