"""What the cache knows for certain: whether an answer may be read, and whether it may be acted on.

A read may be stale, if it says so: that is `assess`. An act may not. Waits, triggers, reconcilers and the watchers of
views ask about a feed, a key or a whole selection, and go on only if there is no doubt. A doubt is text that says why.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import product

import attrs

from cachewatch.base import Stale, some_of

from ._selection import Selection
from ._state import State
from ._tables import FeedState, PartialKey, Row, SourceState, Table, describe_bad, not_ready

#: The one doubt that passes by itself, so that nothing needs to hear of it.
MID_BATCH = "a batch is still being applied"


@attrs.frozen
class Freshness:
    lagging: tuple[FeedState, ...] = ()  # readable, but not live
    missing: tuple[FeedState, ...] = ()  # without a first snapshot: left out of the answer
    without_kind: tuple[FeedState, ...] = ()  # unable to see the kind, so no wait for them would help

    @property
    def stale(self) -> bool:
        return bool(self.lagging)

    @property
    def incomplete(self) -> tuple[str, ...]:
        return tuple(sorted({str(feed) for feed in self.missing + self.without_kind}))

    def visible(self, rows: list[Row]) -> list[Row]:
        """Leave out what half a first snapshot has delivered."""
        return [row for row in rows if row.feed.shows(row.partition)] if self.missing else rows


_FRESH = Freshness()


def assess(state: State, selection: Selection, *, fresh: bool = False) -> Freshness:
    """Raise NotReady or Stale if the selection may not be read; otherwise say what to flag."""
    unseeing = selection.feeds_without_kind()
    if not state.not_live and state.read_set is None:
        return Freshness(without_kind=unseeing) if unseeing else _FRESH
    feeds = selection.feeds()
    if state.read_set is not None:
        state.read_set.feeds.update(feeds)
    missing = tuple(feed for feed in feeds if not feed.readable)
    if missing and (
        all(feed.carries or not feed.readable for feed in feeds)  # a carrier has no data of its own
        or any(feed.required or (feed.scope and feed.scope == selection.scope) for feed in missing)
    ):
        raise not_ready(missing)
    lagging = tuple(feed for feed in feeds if feed.readable and feed.status != "live")
    if fresh and (lagging or missing):
        raise Stale(f"not fresh: {some_of(feed.describe() for feed in lagging + missing)}")
    return Freshness(lagging, missing, unseeing)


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


def key_doubt(table: Table, scope: str, name: str, feeds: Iterable[FeedState]) -> str | None:
    """Why the entity, or its absence, may not be acted on even when `feed_doubt` has none about the feeds behind it.

    The cache keeps the last value that it could decode, which says nothing of the present. An item that has not even
    a name casts doubt only on what its feed has not confirmed, so that one bad item does not halt all the others.
    """
    partition = table.partitions.get(scope)
    row = None if partition is None else partition.rows.get(name)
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


def selection_doubts(selection: Selection) -> list[str]:
    """Why the selected rows may not be all there are, or not as they are, even while their feeds are live."""
    scope, name, feeds = selection.scope, selection.query.name, selection.feeds()
    doubts: set[str | None] = set()
    for table in selection.tables:
        if scope is not None and name is not None:
            doubts.add(key_doubt(table, scope, name, feeds))
            continue
        for key in bad_items(table.source, feeds, scope):
            if key[0] in (None, *table.kind.names) and (name is None or key[2] in (None, name)):
                doubts.add(_undecodable(table.source, key))
    return sorted(filter(None, doubts))


def bad_items(source: SourceState, feeds: Iterable[FeedState], scope: str | None) -> list[PartialKey]:
    """What these feeds of a source could not decode, and may be in the scope."""
    return [key for feed in _decoders(source, feeds) for key in feed.bad if scope is None or key[1] in (None, scope)]


def _decoders(source: SourceState, feeds: Iterable[FeedState]) -> list[FeedState]:
    """Those with bad items. The rows of a source that another feed carries are decoded once more, here."""
    return [feed for feed in (*feeds, source.stand_in) if feed is not None and feed.bad and feed.source is source]


def _undecodable(source: SourceState, key: PartialKey) -> str:
    kind, scope, name = key
    return f"{describe_bad((kind, scope and (source.scope_name(scope) or scope), name))} could not be decoded"
