"""Health and readiness, as immutable reports."""

from collections.abc import Mapping
from datetime import UTC, datetime
from itertools import islice

import attrs

from cachewatch.cache import FeedState, FrozenDict, SourceState, State, Status, describe_bad, format_duration

_MAX_LISTED = 100
_WORST_FIRST: tuple[Status, ...] = ("starting", "stale", "syncing", "live")


@attrs.frozen(kw_only=True)
class FeedHealth:
    name: str
    state: Status
    required: bool
    last_contact: datetime | None
    restarts: int
    #: Why it last failed, until it is live again.
    error: str | None
    #: A problem that leaves the data live.
    warning: str | None
    #: Seconds since it was last live, or since it was added; None while it is live.
    stale_for: float | None
    #: How many items of the snapshot under way have been applied; None outside one.
    received: int | None
    #: Why each undecodable item (up to 100) could not be read.
    undecodable: Mapping[str, str]


@attrs.frozen(kw_only=True)
class SourceHealth:
    name: str
    #: The worst state among the feeds that the source can't do without.
    state: Status
    required: bool
    feeds: tuple[FeedHealth, ...]


@attrs.frozen(kw_only=True)
class Readiness:
    """The verdict of `/readyz`. It is true when ready."""

    ready: bool
    #: A line per feed: `[+]source/feed live`, `[-]...` for one that fails the check, `[!]...` for one that does not.
    lines: tuple[str, ...]

    def __bool__(self) -> bool:
        return self.ready


def source_health(state: State, source: SourceState) -> SourceHealth:
    feeds = sorted(source.feeds.values(), key=lambda feed: feed.name)
    essential = [feed for feed in feeds if feed.required] or [feed for feed in feeds if feed.parent is None]
    return SourceHealth(
        name=source.name,
        state=min((feed.status for feed in essential), key=_WORST_FIRST.index, default="live"),
        required=source.required,
        feeds=tuple(_feed_health(state, feed) for feed in feeds),
    )


def _feed_health(state: State, feed: FeedState) -> FeedHealth:
    bad = islice(feed.undecodable().items(), _MAX_LISTED)
    return FeedHealth(
        name=feed.name,
        state=feed.status,
        required=feed.required,
        last_contact=None if feed.last_contact is None else datetime.fromtimestamp(feed.last_contact, UTC),
        restarts=feed.restarts,
        error=feed.error,
        warning=feed.warning,
        stale_for=None if feed.status == "live" else state.clock() - feed.not_live_since,
        received=feed.received if feed.in_snapshot else None,
        undecodable=FrozenDict({describe_bad(key): why for key, why in bad}),
    )


@attrs.frozen
class ReadinessRule:
    max_staleness: float
    #: Whether what a warm start restored counts as ready before its feed has confirmed it.
    accept_restored: bool = False

    def fails(self, state: State, feed: FeedState, gate_open: bool) -> bool:
        if not feed.required or feed.status == "live" or feed in state.vetoes:
            return feed.required and feed in state.vetoes
        if not feed.readable or not (feed.confirmed or gate_open or self.accept_restored):
            return True
        return state.clock() - feed.not_live_since > self.max_staleness

    def is_ready(self, state: State, gate_open: bool) -> bool:
        if not gate_open and not (self.accept_restored and all(f.readable for f in state.not_live if f.required)):
            return False
        return not any(self.fails(state, feed, gate_open) for feed in (*state.not_live, *state.vetoes))

    def lines(self, state: State, gate_open: bool) -> tuple[str, ...]:
        return tuple(self._line(state, feed, gate_open) for feed in sorted(state.feeds(), key=str))

    def _line(self, state: State, feed: FeedState, gate_open: bool) -> str:
        live = feed.status == "live"
        sign = "-" if self.fails(state, feed, gate_open) else "+" if live else "!"
        age = "" if live else f" for {format_duration(state.clock() - feed.not_live_since)}"
        notes = [feed.error, state.vetoes.get(feed), *feed.concerns()]
        reasons = "; ".join(filter(None, notes))
        return f"[{sign}]{feed} {feed.status}{age}" + (f": {reasons}" if reasons else "")
