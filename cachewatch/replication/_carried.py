"""The sources of another cache, as they stand in this one.

Each keeps its name, its tables and a mirror of each feed. The feed that reads a stream, and so carries them, is a link.
One nominal feed, the link's stand-in, owns all the rows that it brings. A source in shards has a link and a stand-in
for each, and a mirror that never syncs in the place of each that is missing.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import attrs

from cachewatch.cache import (
    Coverage,
    FeedState,
    Forgotten,
    Kind,
    Op,
    Partition,
    Put,
    Remove,
    Row,
    Shard,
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
    shard: Shard | None = None
    #: The kinds that its stream has described.
    described: set[str] = attrs.Factory(set)
    #: Its last snapshot was from a warm start. That, and the changes replayed after it, may be older than our rows.
    may_rewind: bool = False

    def behind(self, partition: Partition) -> list[FeedState]:
        mirrors = [f for f in self.source.feeds_near(partition.scope) if not f.runs_here and f.reports(partition)]
        return [self.link, *self.source.absent_shards(partition), *mirrors]

    def outside_shard(self, ops: Iterable[object]) -> set[str]:
        """The scopes among these that another link answers for."""
        if self.shard is None:
            return set()
        scopes = {getattr(op, "scope", None) or "" for op in ops}
        return {scope for scope in scopes if not self.source.may_be_in(self.shard, scope)}

    def proves_deletion(self, row: Row) -> bool:
        return not self.may_rewind or row.generation == self.generation


def _carrier_for(link: FeedState) -> FeedState:
    """The link itself, unless it is one of several to shards."""
    return link.source.feeds.get(LINK_NAME, link)


def _can_carry(state: State, link: FeedState, name: str) -> bool:
    source = state.sources.get(name)
    return source is None or source is link.source or source.carrier is _carrier_for(link)


def carry(state: State, link: FeedState, name: str) -> SourceState:
    """The carried source of this name. One that is named as the link's own source shares its place."""
    carrier = _carrier_for(link)
    if (source := carrier.carries.get(name)) is None:
        source = link.source
        if name != source.name:
            source = SourceState(name, required=source.required, reveal=source.reveal)
        source.carrier, carrier.carries[name] = carrier, source
        state.add_source(source)
    link.carries[name] = source
    return source


def stand_in_of(source: SourceState, link: FeedState) -> StandIn:
    if (stand_in := source.stand_ins.get(link)) is None:
        stand_in = StandIn(source=source, link=link, name=link.name, readable=True, in_snapshot=link.in_snapshot)
        source.stand_ins[link] = stand_in
    assert isinstance(stand_in, StandIn)
    return stand_in


def advance_versions(source: SourceState, ops: Sequence[Op]) -> None:
    """Keep each mirror's version that of its last change."""
    for op in ops if any(table.kind.versioned for table in source.tables.values()) else ():
        if isinstance(op, Put | Remove) and (table := source.tables.get(op.kind)) is not None:
            for feed in table.reporters(op.scope):
                if feed.version is not None:
                    version = op.version if isinstance(op, Remove) else table.kind.version(op.value)
                    feed.version = version or None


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
        stand_in_of(source, self._link).described.update(self._kinds.get(name, ()))
        if self._link.status != "live":
            self._state.add_feed(Mirror(source=source, name=UNKNOWN_FEEDS, link=self._link, required=False))

    def claim_shards(self, shards: Mapping[str, Shard]) -> Steps:
        """Bring exactly these shards from now on, and forget what is held under shards that they contradict."""
        link, carrier = self._link, _carrier_for(self._link)
        for source in list(carrier.carries.values()):
            shard = shards.get(source.name)
            for other in list(source.stand_ins):
                held = stand_in_of(source, other).shard
                fits = held == shard if other is link else shard is None or shard.fits_beside(held)
                if not fits or other.retired or other is carrier:
                    yield from self._forget(source, other, successor=shard)
        for name, shard in shards.items():
            if _can_carry(self._state, link, name) and link not in (source := carry(self._state, link, name)).stand_ins:
                stand_in_of(source, link).shard, link.version = shard, None
                self._mark_missing(source, shard)
        for source in [source for source in carrier.carries.values() if not source.stand_ins]:
            if source is not link.source:
                yield from drop_source(self._writer, source)

    def _forget(self, source: SourceState, link: FeedState, successor: Shard | None = None) -> Steps:
        stand_in = stand_in_of(source, link)
        for mirror in _mirrors_of(source, link):
            self._state.drop_feed(mirror)
        if shard := successor or stand_in.shard:
            self._mark_missing(source, shard)
        yield from self._writer.release(stand_in, stand_in.partitions.values(), Forgotten)
        del source.stand_ins[link]
        if link is not source.carrier:
            del link.carries[source.name]
            link.version, link.readable = None, False

    def _mark_missing(self, source: SourceState, one: Shard) -> None:
        """Keep a mirror that never syncs for each shard that has none. Further replicas learn of it as of any feed."""
        assert source.carrier is not None
        present = {feed.coverage.shard for feed in source.feeds.values() if feed.link is not source.carrier}
        shards = (Shard(number, one.of) for number in range(1, one.of + 1))
        missing = {f"(shard {shard})": shard for shard in shards if shard not in present}
        for feed in _mirrors_of(source, source.carrier):
            if feed.name not in missing:
                self._state.drop_feed(feed)
        for name in sorted(missing.keys() - source.feeds.keys()):
            mirror = Mirror(source=source, name=name, link=source.carrier, kinds=frozenset(), discovers=True)
            mirror.coverage, mirror.required = Coverage(scopes=(), shard=missing[name]), False
            mirror.error = "none of the addresses in `shards` has delivered this shard"
            self._state.add_feed(mirror)

    def declare(self, name: str, kind: Kind[Any]) -> None:
        self._kinds.setdefault(name, {})[kind.name] = kind
        self.claim(name)
        if name in self._link.carries:
            self._state.declare(self._link.carries[name], kind)
            stand_in_of(self._link.carries[name], self._link).described.add(kind.name)

    def forget_versions(self) -> None:
        for source in self._link.carries.values():
            for mirror in _mirrors_of(source, self._link):
                mirror.version = None

    def mark(self, *, restored: bool) -> Steps:
        self._kinds.clear()
        for source in self._link.carries.values():
            if source.carrier is self._link:  # it may have been gathered from shards before a reload
                for link in [link for link in source.stand_ins if link is not self._link]:
                    yield from self._forget(source, link)
            self._writer.mark(stand_in := stand_in_of(source, self._link))
            stand_in.may_rewind = restored
            stand_in.described.clear()

    def synced(self, frames: Sequence[FeedFrame], *, after_snapshot: bool) -> Steps:
        """Take these as all the feeds there are, and remove what the snapshot has shown to be gone."""
        reported = {(frame.source, frame.feed) for frame in frames}
        mirrors = [(self._mirror(frame), frame) for frame in frames]
        in_doubt = any(name == UNKNOWN_FEEDS for _, name in reported)
        known_sources = {source for source, name in reported if name != UNKNOWN_FEEDS}
        self._unmentioned.clear()
        for source in list(self._link.carries.values()):
            for feed in [feed for feed in _mirrors_of(source, self._link) if (source.name, feed.name) not in reported]:
                if in_doubt and feed.readable and source.name not in known_sources:
                    self._keep_in_doubt(feed)
                else:
                    self._state.drop_feed(feed)
            stand_in = stand_in_of(source, self._link)
            if stand_in.shard:
                self._mark_missing(source, stand_in.shard)
            yield from self._drop_undescribed_kinds(source)
            yield from self._tidy(source, stand_in.partitions.values(), after_snapshot=after_snapshot)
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
        if frame.discovers and all(frame.coverage.shard != each.coverage.shard for each in _finders_of(source)):
            stand_in = stand_in_of(source, self._link)  # it may be resharded, and then silence proves no deletion
            stand_in.reconfigured_at = stand_in.generation - 1
        mirror = source.feeds.get(frame.feed)
        if mirror is None:
            mirror = Mirror(source=source, name=frame.feed, link=self._link)
            self._state.add_feed(mirror)
        mirror.readable &= mirror.scope == frame.scope  # else it is another feed under the old one's name
        before, after = ((each.labels, each.where, each.fields) for each in (mirror.coverage, frame.coverage))
        if frame.confirmed or frame.leftovers or (mirror.readable and before != after):
            mirror.reconfigured_at = -1 if frame.confirmed else mirror.generation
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
        # What an unconfirmed feed leaves out is kept here, so the version of a warm start does not describe our rows.
        mirror.version = frame.version if frame.confirmed else None
        mirror.attempted = frame.confirmed or frame.error is not None
        mirror.last_contact = frame.last_contact or mirror.last_contact
        if frame.state != "live":
            mirror.not_live_since = min(mirror.not_live_since, now - frame.stale_for)
        if frame.polled_ago is not None:
            mirror.observed_at = now - frame.polled_ago

    def _drop_undescribed_kinds(self, source: SourceState) -> Steps:
        """A feed that has yet to sync may not know its kind yet."""
        unconfirmed = [feed for feed in source.feeds.values() if not feed.runs_here and not feed.confirmed]
        described = {name for link in source.stand_ins for name in stand_in_of(source, link).described}
        for name, table in list(source.tables.items()):
            if name not in described and not any(f.may_bring(table) for f in unconfirmed):
                yield from drop_kind(self._writer, table)

    def _tidy(self, source: SourceState, partitions: Iterable[Partition], *, after_snapshot: bool = False) -> Steps:
        """Remove what the last snapshot left out, except where the upstream itself has yet to sync: it may have
        restarted cold, and its silence about an entity proves nothing until then.
        """
        if not _mirrors_of(source, self._link):
            yield from self._let_go(source)
            return
        stand_in, certain, unseen = stand_in_of(source, self._link), [], []
        for partition in partitions:
            near = source.feeds_near(partition.scope)
            feeds = [feed for feed in near if feed.link is self._link and feed.covers(partition)]
            if not feeds and source.feeds_of_scope(partition.scope):
                unseen.append(partition)
            elif all(feed.confirmed for feed in feeds):
                certain.append(partition)
        if after_snapshot:
            yield from self._writer.release(stand_in, unseen, Forgotten)
        yield from self._writer.sweep(stand_in, certain)

    def _let_go(self, source: SourceState) -> Steps:
        if source.carrier is not self._link:
            yield from self._forget(source, self._link)
        elif source is not self._link.source:
            yield from drop_source(self._writer, source)
        else:
            stand_in = stand_in_of(source, self._link)
            yield from self._writer.release(stand_in, stand_in.partitions.values(), Forgotten)


def _mirrors_of(source: SourceState, link: FeedState) -> list[FeedState]:
    return [feed for feed in source.feeds.values() if feed.link is link]


def _finders_of(source: SourceState) -> list[FeedState]:
    return [feed for feed in source.feeds_of_scope(None) if feed.discovers]


def _partitions_of(mirror: FeedState) -> list[Partition]:
    if mirror.link is not None and (mirror.scope is None or mirror.discovers):
        return list(stand_in_of(mirror.source, mirror.link).partitions.values())
    return mirror.source.partitions_in(mirror.scope or "")
