"""How far an answer can be trusted, from the health of the feeds behind it."""

from __future__ import annotations

import attrs

from cachewatch.base import Stale, some_of

from ._feeds import FeedState, not_ready
from ._selection import Selection
from ._state import State
from ._tables import Row


@attrs.define
class Witness:
    """Records what a wait's condition read, so that its verdict counts only if all of that was live."""

    began: float
    feeds: set[FeedState] = attrs.Factory(set)
    #: Feeds that the condition can do without, as `any` can. Their rows are hidden from it while they are in doubt.
    spare_feeds: set[FeedState] = attrs.Factory(set)
    rows_read: int = 0

    def doubt(self, feed: FeedState) -> str | None:
        """Why the wait can't act on what this feed holds."""
        if feed.status != "live":
            return feed.describe()
        if feed.polled and feed.observed_at < self.began:
            return f"{feed} has not been polled since the wait began"
        return None

    def doubts(self) -> list[str]:
        return sorted(filter(None, map(self.doubt, self.feeds)))


@attrs.frozen
class Freshness:
    lagging: tuple[FeedState, ...] = ()  # readable, but not live
    missing: tuple[FeedState, ...] = ()  # without a first snapshot: left out of the answer
    blind: tuple[FeedState, ...] = ()  # unable to see the kind, so no wait for them would help

    @property
    def stale(self) -> bool:
        return bool(self.lagging)

    @property
    def incomplete(self) -> tuple[str, ...]:
        return tuple(sorted({str(feed) for feed in self.missing + self.blind}))

    def visible(self, rows: list[Row]) -> list[Row]:
        """Leave out what half a first snapshot has delivered."""
        return [row for row in rows if row.feed.shows(row.partition)] if self.missing else rows


_FRESH = Freshness()


def assess(state: State, selection: Selection, *, fresh: bool = False) -> Freshness:
    """Raise NotReady or Stale if the selection may not be read; otherwise say what to flag."""
    blind = selection.blind_feeds()
    if not state.not_live and state.witness is None:
        return Freshness(blind=blind) if blind else _FRESH
    feeds = selection.feeds()
    if state.witness is not None:
        state.witness.feeds.update(feeds)
    missing = tuple(feed for feed in feeds if not feed.readable)
    if missing and (
        all(feed.hosted or not feed.readable for feed in feeds)  # a link has no data of its own to answer with
        or any(feed.required or (feed.scope and feed.scope == selection.scope) for feed in missing)
    ):
        raise not_ready(missing)
    lagging = tuple(feed for feed in feeds if feed.readable and feed.status != "live")
    if fresh and (lagging or missing):
        raise Stale(f"not fresh: {some_of(feed.describe() for feed in lagging + missing)}")
    return Freshness(lagging, missing, blind)
