"""Applies the frames of one stream to this cache, in which the sources of the other cache then stand.

Each keeps its name, its tables and a mirror of each feed. One nominal feed, the stand-in, owns all of its rows.
The feed that reads the stream, and so carries them, is the link.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, TypeAlias, TypedDict

import attrs
import msgspec

from cachewatch.base import ConfigError, FeedError, NeedsAttention
from cachewatch.cache import (
    EVERYTHING,
    REDACTED,
    SLICE,
    Bad,
    Columns,
    Coverage,
    FeedState,
    FieldColumn,
    Forget,
    Forgotten,
    Hide,
    Kind,
    Op,
    Partition,
    Reading,
    Remove,
    SourceState,
    State,
    Steps,
    Writer,
    drop_kind,
    drop_source,
    freeze,
)
from cachewatch.pipeline import Sink, attempt_of

from . import _frames as frames
from ._describe import Decoder, set_coverage
from ._frames import FeedFrame, FormatError, KindFrame

#: Rebuilds a built-in kind from its name and details, or gives None for one that this release doesn't have.
Rebuild: TypeAlias = Callable[[str, Mapping[str, Any]], Kind[Any] | None]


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


class _PlainDetails(TypedDict, total=False):
    parent: str | None
    aliases: tuple[str, ...]
    field_columns: tuple[FieldColumn, ...]


class PlainKind(Kind[Any]):
    """For a kind that we have no class for: its values pass through as read-only plain data."""

    def __init__(self, name: str, cls: type, field_columns: Iterable[FieldColumn] = (), **options: Any) -> None:
        super().__init__(name, cls, **options)
        self.columns = Columns.of_fields(field_columns)

    def details(self) -> dict[str, Any]:
        return {"parent": self.parent, "aliases": tuple(sorted(self.names - {self.name}))}

    def encode(self, value: Any) -> Any:
        return value

    def decode(self, data: Any) -> Any:
        return data

    def admit(self, value: object) -> Any:
        return freeze(value)

    def redact(self, value: Any, hide: Hide) -> Any:
        """Its secrets were hidden upstream; this finds where."""

        def walk(name: str, item: Any) -> Any:
            if isinstance(item, dict):
                return {key: walk(key, inner) for key, inner in item.items()}
            if isinstance(item, list):
                return [walk(name, inner) for inner in item]
            return hide(name, item) if item == REDACTED else item

        return walk("", value)


class Catalog:
    def __init__(self, origins: Mapping[str, Rebuild], own_kinds: Iterable[Kind[Any]] = ()) -> None:
        self._origins = origins
        self._own = {kind.name: kind for kind in own_kinds}
        self._found: dict[tuple[str, str], tuple[KindFrame, Kind[Any]]] = {}

    def find(self, frame: KindFrame) -> Kind[Any]:
        """The same description gives the same kind, so that a new connection keeps the indexes."""
        key = (frame.source, frame.kind)
        if key not in self._found or self._found[key][0] != frame:
            details = {"parent": frame.parent, "aliases": frame.aliases} | frame.details
            self._found[key] = frame, self.rebuild(frame.kind, frame.origin, details)
        return self._found[key][1]

    def rebuild(self, name: str, origin: str, details: Mapping[str, Any]) -> Kind[Any]:
        try:
            kind = self._origins[origin](name, details) if origin in self._origins else self._own.get(name)
            return kind or PlainKind(name, dict, **msgspec.convert(details, _PlainDetails))
        except (ConfigError, LookupError, TypeError, ValueError, AttributeError) as error:
            raise FormatError(f"the description of kind {name!r:.80} is not valid: {error}") from error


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


class Follower:
    """What stands between two commits is one batch of the link's, so waits here never see half of one."""

    def __init__(self, sink: Sink, catalog: Catalog, prefix: str = "", asked: Coverage = EVERYTHING) -> None:
        """`asked` is how the stream was asked to be narrowed, which older upstreams don't repeat."""
        self._narrowing = asked
        self._link = attempt_of(sink)
        self._state = self._link.writer.state
        self._carried = CarriedSources(self._link.writer, self._link.feed)
        self._catalog = catalog
        self._prefix = prefix
        self._decoders: dict[tuple[str, str], Decoder] = {}
        self._ops: list[Op] = []
        self._ops_source = ""
        self._removed_feeds: list[tuple[str, str]] = []
        self._greeted = self._in_snapshot = False
        self.synced = False

    async def take(self, received: Iterable[frames.Frame]) -> None:
        """Raises FormatError if the frames make no sense, having removed nothing because of it."""
        self._link.alive()
        for frame in received:
            if not self._greeted:
                self._greet(frame)
            elif isinstance(frame, frames.Entities | frames.ChangeFrame | frames.Unsendable):
                await self._gather(frame)
            else:
                await self._apply_gathered()
                await self._handle(frame)
        await self._apply_gathered()

    def _greet(self, frame: frames.Frame) -> None:
        if not isinstance(frame, frames.Hello):
            raise FormatError("expected the stream to start with hello")
        if frame.version != frames.STREAM_VERSION:
            raise NeedsAttention(f"the stream has version {frame.version}, which needs a newer cachewatch")
        self._greeted = True
        if frame.coverage != EVERYTHING:
            self._narrowing = frame.coverage

    async def _gather(self, frame: frames.Entities | frames.ChangeFrame | frames.Unsendable) -> None:
        decoder = self._decoders.get((frame.source, frame.kind))
        if decoder is None:
            raise FormatError(f"kind {frame.kind!r:.80} was not described before its entities")
        if frame.source != self._ops_source or len(self._ops) >= SLICE:
            await self._apply_gathered()
            self._ops_source = frame.source
        if isinstance(frame, frames.Entities):
            self._ops += decoder.puts(frame)
        elif isinstance(frame, frames.Unsendable):
            self._ops.append(Bad(frame.reason, frame.kind, frame.name, frame.scope))
        elif isinstance(frame, frames.AddedFrame | frames.UpdatedFrame):
            self._ops.append(decoder.put(frame.scope, frame.name, frame.value, frame.fingerprints))
        else:
            departure = Remove if isinstance(frame, frames.RemovedFrame) else Forget
            self._ops.append(departure(frame.kind, frame.name, frame.scope))

    async def _apply_gathered(self) -> None:
        if self._ops:
            ops, self._ops = self._ops, []
            await self._link.call(partial(self._apply, self._prefix + self._ops_source, ops), concerns=())

    def _apply(self, source: str, ops: list[Op]) -> Steps:
        link = self._link.feed
        self._state.begin_batch(link)
        link.received += len(ops)
        if source in link.carries:
            # The stream names each child that goes, and only the far end knows which of them do.
            yield from self._link.writer.apply(stand_in_of(link.carries[source]), ops, cascade=False)

    async def _handle(self, frame: frames.Frame) -> None:
        link = self._link
        match frame:
            case frames.KindFrame():
                await self._declare(frame)
            case frames.Snapshot():
                self._in_snapshot, self.synced = True, False
                await link.begin_snapshot()
                await link.call(partial(self._carried.mark, restored=frame.restored), concerns=())
            case frames.Synced():
                await self._say_synced(frame)
            case frames.Commit() if self.synced:
                await self._drop_removed_feeds()
                await link.send((), version=frame.revision)
            case frames.FeedFrame() if self.synced:
                concerned: list[FeedState] = []
                renamed = await self._renamed(frame)
                await link.call(partial(self._carried.update, renamed, concerned), concerned)
                self._removed_feeds = [key for key in self._removed_feeds if key != (renamed.source, renamed.feed)]
            case frames.FeedRemoved() if self.synced:
                self._removed_feeds.append((self._prefix + frame.source, _mirror_name(frame.feed)))
            case frames.Heartbeat() if self.synced:
                await self._drop_removed_feeds()
                await link.call(partial(self._take_verdict, frame), concerns=())
            case frames.ReadingFrame() if source := link.feed.carries.get(self._prefix + frame.source):
                await link.note_reading(Reading(source, frame.scope, self._state.clock() - frame.ago, frame.problem))
            case frames.Error():
                raise FeedError(f"the upstream ended the stream: {frame.message}")

    async def _declare(self, frame: frames.KindFrame) -> None:
        name = await self._claimed_name(frame.source)
        kind = self._catalog.find(frame)
        self._decoders[frame.source, frame.kind] = Decoder(kind, packed=frame.packed)
        await self._link.call(partial(self._carried.declare, name, kind))

    async def _claimed_name(self, source: str) -> str:
        """Take the source's name here, so that no other link can."""
        name, link = self._prefix + source, self._link.feed
        if name not in link.carries:
            await self._link.call(partial(self._carried.claim, name))
            await self._link.flush()
        if name not in link.carries:
            raise NeedsAttention(f'the upstream has a source "{name}", and so has this cache; set a prefix')
        return name

    async def _renamed(self, frame: frames.FeedFrame) -> frames.FeedFrame:
        frame.source, frame.feed = await self._claimed_name(frame.source), _mirror_name(frame.feed)
        own, stream = frame.coverage, self._narrowing
        frame.coverage = msgspec.structs.replace(own, within=own.within + stream.within, where=own.where + stream.where)
        return frame

    async def _say_synced(self, frame: frames.Synced) -> None:
        if not self._in_snapshot and self._link.version is None:
            raise FormatError("expected a snapshot before synced")
        feeds = [await self._renamed(feed) for feed in frame.feeds]
        await self._link.call(partial(self._carried.synced, feeds, after_snapshot=self._in_snapshot))
        await self._link.call(partial(self._take_verdict, frame), concerns=())
        if self._in_snapshot:
            await self._link.end_snapshot(version=frame.revision)
        else:
            await self._link.resume()
            await self._link.send((), version=frame.revision)
        self._in_snapshot, self.synced = False, True
        self._removed_feeds.clear()

    async def _drop_removed_feeds(self) -> None:
        """Feeds go only after those that replace them have come, or a source could seem to have none left."""
        if self._removed_feeds:
            removed, self._removed_feeds = self._removed_feeds, []
            await self._link.call(partial(self._carried.remove, removed))

    def _take_verdict(self, verdict: frames.Synced | frames.Heartbeat) -> None:
        link = self._link.feed
        if verdict.ready:
            self._state.unready.pop(link, None)
        else:
            self._state.unready[link] = "the upstream is not ready"
        contact = verdict.last_contact if isinstance(verdict, frames.Heartbeat) else {}
        for name, when in contact.items():
            if (source := link.carries.get(self._prefix + name)) is not None:
                for mirror in source.feeds.values():
                    if not mirror.runs_here and mirror.status == "live" and not mirror.polled and when:
                        mirror.last_contact = when


def _mirror_name(feed: str) -> str:
    """The upstream reports a link of its own for as long as that brings nothing."""
    return UNKNOWN_FEEDS if feed == LINK_NAME else feed
