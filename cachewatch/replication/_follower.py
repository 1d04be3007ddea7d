"""Applies the frames of one stream to this cache."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias, TypedDict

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
    Hide,
    Kind,
    Op,
    Reading,
    Remove,
    Shard,
    Steps,
    freeze,
)
from cachewatch.pipeline import Sink, attempt_of

from . import _frames as frames
from ._carried import LINK_NAME, UNKNOWN_FEEDS, CarriedSources, advance_versions, stand_in_of
from ._describe import Decoder
from ._frames import FormatError, KindFrame

#: Rebuilds a built-in kind from its name and details, or gives None for one that this release doesn't have.
Rebuild: TypeAlias = Callable[[str, Mapping[str, Any]], Kind[Any] | None]

#: Daemons and recordings of 0.1 describe no columns.
_OLD_JOB_COLUMNS = (
    FieldColumn("State", ("status.state",), "status"),
    FieldColumn("Generation", ("generation",)),
    FieldColumn("Age", ("created_at",), "age"),
    FieldColumn("Message", ("status.message",)),
)


class _PlainDetails(TypedDict, total=False):
    parent: str | None
    aliases: tuple[str, ...]
    field_columns: tuple[FieldColumn, ...]
    noise: tuple[str, ...]
    item_keys: tuple[str, ...]


class PlainKind(Kind[Any]):
    """For a kind that we have no class for: its values pass through as read-only plain data."""

    def __init__(self, name: str, cls: type, field_columns: Iterable[FieldColumn] = (), **options: Any) -> None:
        self.noise, self.item_keys = options.pop("noise", ()), options.pop("item_keys", Kind.item_keys)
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
            if key in (("store", "job"), ("store", "job-history")):
                details.setdefault("field_columns", _OLD_JOB_COLUMNS)
            self._found[key] = frame, self.rebuild(frame.kind, frame.origin, details)
        return self._found[key][1]

    def rebuild(self, name: str, origin: str, details: Mapping[str, Any]) -> Kind[Any]:
        try:
            kind = self._origins[origin](name, details) if origin in self._origins else self._own.get(name)
            return kind or PlainKind(name, dict, **msgspec.convert(details, _PlainDetails))
        except (ConfigError, LookupError, TypeError, ValueError, AttributeError) as error:
            raise FormatError(f"the description of kind {name!r:.80} is not valid: {error}") from error


class Follower:
    """What stands between two commits is one batch of the link's, so waits here never see half of one."""

    def __init__(
        self,
        sink: Sink,
        catalog: Catalog,
        prefix: str = "",
        asked: Coverage = EVERYTHING,
        admit: Callable[[Mapping[str, Shard]], None] | None = None,
    ) -> None:
        """`asked` is how the stream was asked to be narrowed, which older upstreams don't repeat.

        With `admit`, which may refuse them, only the stream's shards are copied.
        """
        self._admit = admit
        self._shards: Mapping[str, Shard] = {}
        self._narrowing = asked
        self._link = attempt_of(sink)
        self._state = self._link.writer.state
        self._carried = CarriedSources(self._link.writer, self._link.feed)
        self._catalog = catalog
        self._prefix = prefix
        self._decoders: dict[tuple[str, str], Decoder] = {}
        self._ops: list[Op] = []
        self._ops_source = ""
        self._ops_time: float | None = None
        self._removed_feeds: list[tuple[str, str]] = []
        self._greeted = self._in_snapshot = False
        self.synced = False

    async def take(self, received: Iterable[frames.Frame]) -> None:
        """Raises FormatError if the frames make no sense, having removed nothing because of it."""
        self._link.alive()
        for frame in received:
            if not self._greeted:
                await self._greet(frame)
            elif self._admit and not self._is_of_shard(frame):
                continue
            elif isinstance(frame, frames.Entities | frames.ChangeFrame | frames.Unsendable):
                await self._queue(frame)
            else:
                await self._apply_queued()
                await self._handle(frame)
        await self._apply_queued()

    async def _greet(self, frame: frames.Frame) -> None:
        if not isinstance(frame, frames.Hello):
            raise FormatError("expected the stream to start with hello")
        if frame.version != frames.STREAM_VERSION:
            raise NeedsAttention(f"the stream has version {frame.version}, which needs a newer cachewatch")
        self._greeted = True
        await self._link.call(self._carried.forget_versions)  # a resumed stream does not replay the feeds' relists
        if frame.coverage != EVERYTHING:
            self._narrowing = frame.coverage
        if self._admit:
            self._admit(frame.shards)
            await self._claim_shards(frame.shards)

    async def _claim_shards(self, shards: Mapping[str, Shard]) -> None:
        self._shards, link = shards, self._link
        await link.call(partial(self._carried.claim_shards, {self._prefix + name: shards[name] for name in shards}))
        await link.flush()
        if link.version is not None and link.feed.version is None:
            raise FeedError("its shard has changed, so the stream can't be resumed")

    def _is_of_shard(self, frame: frames.Frame) -> bool:
        source = getattr(frame, "source", None)
        return source is None or source in self._shards

    async def _queue(self, frame: frames.Entities | frames.ChangeFrame | frames.Unsendable) -> None:
        decoder = self._decoders.get((frame.source, frame.kind))
        if decoder is None:
            raise FormatError(f"kind {frame.kind!r:.80} was not described before its entities")
        time = frame.time if isinstance(frame, frames.ChangeFrame) else None
        if frame.source != self._ops_source or time != self._ops_time or len(self._ops) >= SLICE:
            await self._apply_queued()
            self._ops_source, self._ops_time = frame.source, time
        if isinstance(frame, frames.Entities):
            self._ops += decoder.puts(frame)
        elif isinstance(frame, frames.Unsendable):
            self._ops.append(Bad(frame.reason, frame.kind, frame.name, frame.scope))
        elif isinstance(frame, frames.AddedFrame | frames.UpdatedFrame):
            self._ops.append(decoder.put(frame.scope, frame.name, frame.value, frame.secrets or frame.fingerprints))
        elif isinstance(frame, frames.RemovedFrame):
            self._ops.append(Remove(frame.kind, frame.name, frame.scope, frame.version))
        else:
            self._ops.append(Forget(frame.kind, frame.name, frame.scope))

    async def _apply_queued(self) -> None:
        if self._ops:
            ops, self._ops = self._ops, []
            await self._link.call(
                partial(self._apply, self._prefix + self._ops_source, ops, self._ops_time), concerns=()
            )

    def _apply(self, source: str, ops: list[Op], time: float | None) -> Steps:
        link = self._link.feed
        self._state.begin_batch(link)
        link.received += len(ops)
        if source in link.carries:
            stand_in = stand_in_of(link.carries[source], link)
            if foreign := stand_in.outside_shard(ops):  # it was resharded just after its hello
                ops = [op for op in ops if getattr(op, "scope", None) not in foreign]
            # The stream names each child that goes, and only the far end knows which of them do.
            with self._link.writer.relaying(time):
                yield from self._link.writer.apply(stand_in, ops, cascade=False)
            advance_versions(stand_in.source, ops)

    async def _handle(self, frame: frames.Frame) -> None:
        link = self._link
        match frame:
            case frames.KindFrame():
                await self._declare(frame)
            case frames.Snapshot():
                self._in_snapshot, self.synced = True, False
                await link.begin_snapshot()
                await link.call(self._carried.forget_versions)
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
                self._removed_feeds.append((self._prefix + frame.source, self._mirror_name(frame)))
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
        if self._admit and frame.coverage.shard != self._shards[frame.source]:
            raise FeedError("its shard is changing")
        frame.feed = self._mirror_name(frame)
        frame.source = await self._claimed_name(frame.source)
        own, stream = frame.coverage, self._narrowing
        frame.coverage = msgspec.structs.replace(own, within=own.within + stream.within, where=own.where + stream.where)
        return frame

    async def _say_synced(self, frame: frames.Synced) -> None:
        if not self._in_snapshot and self._link.version is None:
            raise FormatError("expected a snapshot before synced")
        feeds = [await self._renamed(feed) for feed in frame.feeds if not self._admit or self._is_of_shard(feed)]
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
                    if mirror.link is link and mirror.status == "live" and not mirror.polled and when:
                        mirror.last_contact = when

    def _mirror_name(self, frame: frames.FeedFrame | frames.FeedRemoved) -> str:
        """The upstream reports a link of its own for as long as that brings nothing."""
        if shard := self._shards.get(frame.source):
            return f"{frame.feed} (shard {shard})"
        return UNKNOWN_FEEDS if frame.feed == LINK_NAME else frame.feed
