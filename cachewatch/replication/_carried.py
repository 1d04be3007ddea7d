"""The sources of another cache, as they stand in this one.

Each keeps its name, its tables and a mirror of each feed. The feed that reads a stream, and so carries them, is a link.
One nominal feed, the link's stand-in, owns all the rows that it brings.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import attrs

from cachewatch.cache import (
    FeedState,
    Forgotten,
    Kind,
    Partition,
    SourceState,
    State,
    Steps,
    Writer,
    drop_kind,
    drop_source,
)

from ._describe import set_coverage
from ._frames import FeedFrame

#: Stands for the feeds that a link has yet to name. The caches that follow this one are not told of a link that carries
#: anything, so without it they would take half a snapshot for all there is.
UNKNOWN_FEEDS = "(unknown)"
#: No mirror has this name, so the link can share a source with them.
LINK_NAME = "(link)"


@attrs.define(eq=False, kw_only=True, repr=False)
class Mirror(FeedState):
    """The health of a feed that runs in the other cache."""

    runs_here: ClassVar[bool] = False


@attrs.define(eq=False, kw_only=True, repr=False)
class StandIn(FeedState):
    """Owns the rows of a carried source, since the stream does not say which of its feeds each came from."""

    link: FeedState
    #: The snapshot under way is from a warm start, and so may be older than what is held here.
    may_rewind: bool = False

    def behind(self, partition: Partition) -> list[FeedState]:
        near = self.source.feeds_near(partition.scope)
        return [self.link, *(feed for feed in near if not feed.runs_here and feed.reports(partition))]

    def proves_deletion(self) -> bool:
        return not self.may_rewind


def _can_carry(state: State, link: FeedState, name: str) -> bool:
    source = state.sources.get(name)
    return source is None or source is link.source or source.carrier is link


def carry(state: State, link: FeedState, name: str) -> SourceState:
    """The carried source of this name. One that is named as the link's own source shares its place."""
    if (source := link.carries.get(name)) is not None:
        return source
    source = link.source
    if name != source.name:
        source = SourceState(name, required=source.required, reveal=source.reveal)
    source.carrier = link
    source.stand_in = StandIn(source=source, link=link, name=link.name, readable=True, in_snapshot=link.in_snapshot)
    link.carries[name] = source
    state.add_source(source)
    return source


def stand_in_of(source: SourceState) -> StandIn:
    assert isinstance(source.stand_in, StandIn)
    return source.stand_in


class CarriedSources:
    """The sources, kinds and mirrors that a link has brought. Its methods run in the controller's turn."""

    def __init__(self, writer: Writer, link: FeedState) -> None:
        self._writer = writer
        self._state = writer.state
        self._link = link
        self._kinds: dict[str, dict[str, Kind[Any]]] = {}  # by source, as the stream has described them
        self._unmentioned: set[FeedState] = set()  # mirrors that may yet turn up among the unknown feeds

    def claim(self, name: str) -> None:
        """Carry a source under this name, unless it is taken."""
        if name in self._link.carries or not _can_carry(self._state, self._link, name):
            return
        source = carry(self._state, self._link, name)
        for kind in self._kinds.get(name, {}).values():  # it was let go while it had no feeds
            self._state.declare(source, kind)
        if self._link.status != "live":
            self._state.add_feed(Mirror(source=source, name=UNKNOWN_FEEDS, required=False))

    def declare(self, name: str, kind: Kind[Any]) -> None:
        self._kinds.setdefault(name, {})[kind.name] = kind
        self.claim(name)
        if name in self._link.carries:
            self._state.declare(self._link.carries[name], kind)

    def mark(self, *, restored: bool) -> None:
        self._kinds.clear()
        for source in self._link.carries.values():
            self._writer.mark(stand_in_of(source))
            stand_in_of(source).may_rewind = restored

    def synced(self, frames: Sequence[FeedFrame], *, after_snapshot: bool) -> Steps:
        """Take these as all the feeds there are, and remove what the snapshot has shown to be gone."""
        reported = {(frame.source, frame.feed) for frame in frames}
        mirrors = [(self._mirror(frame), frame) for frame in frames]
        in_doubt = any(name == UNKNOWN_FEEDS for _, name in reported)
        known_sources = {source for source, name in reported if name != UNKNOWN_FEEDS}
        self._unmentioned.clear()
        for source in list(self._link.carries.values()):
            for feed in [feed for feed in _mirrors_of(source) if (source.name, feed.name) not in reported]:
                if in_doubt and feed.readable and source.name not in known_sources:
                    self._keep_in_doubt(feed)
                else:
                    self._state.drop_feed(feed)
            stand_in_of(source).may_rewind = False
            yield from self._drop_undescribed_kinds(source)
            yield from self._tidy(source, stand_in_of(source).partitions.values(), after_snapshot=after_snapshot)
        for mirror, frame in mirrors:
            self._set_health(mirror, frame)

    def update(self, frame: FeedFrame, concerned: list[FeedState]) -> Steps:
        known = self._link.carries.get(frame.source)
        before = known.feeds.get(frame.feed) if known is not None else None
        had_doubts = before is None or not before.confirmed or not before.bad.keys() <= set(frame.undecodable)
        mirror = self._mirror(frame)
        self._unmentioned.discard(mirror)
        if mirror.confirmed and had_doubts:
            yield from self._tidy(mirror.source, _partitions_of(mirror))
        self._set_health(mirror, frame)
        concerned.append(mirror)

    def remove(self, removed: Iterable[tuple[str, str]]) -> Steps:
        for source_name, name in removed:
            source = self._link.carries.get(source_name)
            if source is not None and (mirror := source.feeds.get(name)) is not None and not mirror.runs_here:
                yield from self._drop(mirror)
        if not any(UNKNOWN_FEEDS in source.feeds for source in self._link.carries.values()):
            while self._unmentioned:
                yield from self._drop(self._unmentioned.pop())

    def _drop(self, mirror: FeedState) -> Steps:
        self._unmentioned.discard(mirror)
        self._state.drop_feed(mirror)
        yield from self._tidy(mirror.source, _partitions_of(mirror))

    def _keep_in_doubt(self, mirror: FeedState) -> None:
        self._unmentioned.add(mirror)
        self._state.set_status(mirror, "stale")
        mirror.confirmed = mirror.required = False
        mirror.error = "a link of the upstream's has yet to sync"

    def _mirror(self, frame: FeedFrame) -> FeedState:
        self.claim(frame.source)
        source = carry(self._state, self._link, frame.source)
        mirror = source.feeds.get(frame.feed)
        if mirror is None:
            mirror = Mirror(source=source, name=frame.feed)
            self._state.add_feed(mirror)
        mirror.readable &= mirror.scope == frame.scope  # else it is another feed under the old one's name
        if set_coverage(mirror, frame):
            source.feeds_changed()
            self._state.layout += 1
        mirror.confirmed = frame.confirmed
        mirror.set_bad(frame.undecodable, "the upstream cannot decode it")
        return mirror

    def _set_health(self, mirror: FeedState, frame: FeedFrame) -> None:
        now = self._state.clock()
        mirror.readable |= frame.readable  # what we hold stays readable while a restarted upstream syncs
        self._state.set_status(mirror, "stale" if frame.state == "starting" and mirror.readable else frame.state)
        mirror.required = frame.required and self._link.required
        mirror.error, mirror.warning, mirror.restarts = frame.error, frame.warning, frame.restarts
        mirror.attempted = frame.confirmed or frame.error is not None
        mirror.last_contact = frame.last_contact or mirror.last_contact
        if frame.state != "live":
            mirror.not_live_since = min(mirror.not_live_since, now - frame.stale_for)
        if frame.polled_ago is not None:
            mirror.observed_at = now - frame.polled_ago

    def _drop_undescribed_kinds(self, source: SourceState) -> Steps:
        """A feed that has yet to sync may not know its kind yet."""
        unconfirmed = [feed for feed in _mirrors_of(source) if not feed.confirmed]
        for name, table in list(source.tables.items()):
            if name not in self._kinds.get(source.name, ()) and not any(f.may_bring(table) for f in unconfirmed):
                yield from drop_kind(self._writer, table)

    def _tidy(self, source: SourceState, partitions: Iterable[Partition], *, after_snapshot: bool = False) -> Steps:
        """Remove what the last snapshot left out, except where the upstream itself has yet to sync: it may have
        restarted cold, and its silence about an entity proves nothing until then.
        """
        if not _mirrors_of(source):
            yield from self._let_go(source)
            return
        stand_in, certain, unseen = stand_in_of(source), [], []
        for partition in partitions:
            near = source.feeds_near(partition.scope)
            feeds = [feed for feed in near if not feed.runs_here and feed.covers(partition)]
            if not feeds and source.feeds_of_scope(partition.scope):
                unseen.append(partition)
            elif all(feed.confirmed for feed in feeds):
                certain.append(partition)
        if after_snapshot:
            yield from self._writer.release(stand_in, unseen, Forgotten)
        yield from self._writer.sweep(stand_in, certain)

    def _let_go(self, source: SourceState) -> Steps:
        if source is not self._link.source:
            yield from drop_source(self._writer, source)
        else:
            yield from self._writer.release(stand_in_of(source), stand_in_of(source).partitions.values(), Forgotten)


def _mirrors_of(source: SourceState) -> list[FeedState]:
    return [feed for feed in source.feeds.values() if not feed.runs_here]


def _partitions_of(mirror: FeedState) -> list[Partition]:
    if mirror.scope is None or mirror.discovers:
        return list(stand_in_of(mirror.source).partitions.values())
    return mirror.source.partitions_in(mirror.scope)
