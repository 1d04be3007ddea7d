"""Applies the frames of one stream to this cache."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from cachewatch.cache import SLICE, Bad, FeedState, Forget, Op, Remove, Steps
from cachewatch.pipeline import FeedError, Link, NeedsAttention, Sink

from . import _frames as frames
from ._catalog import Catalog
from ._codec import FormatError
from ._describe import Decoder
from ._hosting import UNKNOWN_FEEDS, Hosting, holder_of

#: No mirror has this name, so the link can share a source with them.
LINK_NAME = "(link)"


class Follower:
    """What stands between two commits is one batch of the link's, so waits here never see half of one."""

    def __init__(self, sink: Sink, catalog: Catalog, prefix: str = "") -> None:
        self._sink = sink
        self._link = Link(sink)
        self._state = self._link.writer.state
        self._hosting = Hosting(self._link.writer, self._link.feed)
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
        self._sink.alive()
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
        if source in link.hosted:
            # The stream names each child that goes, and only the far end knows which of them do.
            yield from self._link.writer.apply(holder_of(link.hosted[source]), ops, cascade=False)

    async def _handle(self, frame: frames.Frame) -> None:
        sink, link = self._sink, self._link
        match frame:
            case frames.KindFrame():
                await self._declare(frame)
            case frames.Snapshot():
                self._in_snapshot, self.synced = True, False
                await sink.begin_snapshot()
                await link.call(partial(self._hosting.mark, restored=frame.restored), concerns=())
            case frames.Synced():
                await self._say_synced(frame)
            case frames.Commit() if self.synced:
                await self._drop_removed_feeds()
                await sink.send((), version=frame.revision)
            case frames.FeedFrame() if self.synced:
                concerned: list[FeedState] = []
                renamed = await self._renamed(frame)
                await link.call(partial(self._hosting.update, renamed, concerned), concerned)
                self._removed_feeds = [key for key in self._removed_feeds if key != (renamed.source, renamed.feed)]
            case frames.FeedRemoved() if self.synced:
                self._removed_feeds.append((self._prefix + frame.source, _mirror_name(frame.feed)))
            case frames.Heartbeat() if self.synced:
                await self._drop_removed_feeds()
                await link.call(partial(self._take_verdict, frame), concerns=())
            case frames.Error():
                raise FeedError(f"the upstream ended the stream: {frame.message}")

    async def _declare(self, frame: frames.KindFrame) -> None:
        name = await self._hosted_name(frame.source)
        kind = self._catalog.find(frame)
        self._decoders[frame.source, frame.kind] = Decoder(kind, packed=frame.packed)
        await self._link.call(partial(self._hosting.declare, name, kind))

    async def _hosted_name(self, source: str) -> str:
        """Take the source's name here, so that no other link can."""
        name, link = self._prefix + source, self._link.feed
        if name not in link.hosted:
            await self._link.call(partial(self._hosting.claim, name))
            await self._sink.flush()
        if name not in link.hosted:
            raise NeedsAttention(f'the upstream has a source "{name}", and so has this cache; set a prefix')
        return name

    async def _renamed(self, frame: frames.FeedFrame) -> frames.FeedFrame:
        frame.source, frame.feed = await self._hosted_name(frame.source), _mirror_name(frame.feed)
        return frame

    async def _say_synced(self, frame: frames.Synced) -> None:
        if not self._in_snapshot and self._sink.version is None:
            raise FormatError("expected a snapshot before synced")
        feeds = [await self._renamed(feed) for feed in frame.feeds]
        await self._link.call(partial(self._hosting.synced, feeds, after_snapshot=self._in_snapshot))
        await self._link.call(partial(self._take_verdict, frame), concerns=())
        if self._in_snapshot:
            await self._sink.end_snapshot(version=frame.revision)
        else:
            await self._sink.resume()
            await self._sink.send((), version=frame.revision)
        self._in_snapshot, self.synced = False, True
        self._removed_feeds.clear()

    async def _drop_removed_feeds(self) -> None:
        """Feeds go only after those that replace them have come, or a source could seem to have none left."""
        if self._removed_feeds:
            removed, self._removed_feeds = self._removed_feeds, []
            await self._link.call(partial(self._hosting.remove, removed))

    def _take_verdict(self, verdict: frames.Synced | frames.Heartbeat) -> None:
        link = self._link.feed
        if verdict.ready:
            self._state.vetoes.pop(link, None)
        else:
            self._state.vetoes[link] = "the upstream is not ready"
        contact = verdict.last_contact if isinstance(verdict, frames.Heartbeat) else {}
        for name, when in contact.items():
            if (source := link.hosted.get(self._prefix + name)) is not None:
                for mirror in source.feeds.values():
                    if mirror.mirror and mirror.status == "live" and not mirror.polled and when:
                        mirror.last_contact = when


def _mirror_name(feed: str) -> str:
    """The upstream reports a link of its own for as long as that brings nothing."""
    return UNKNOWN_FEEDS if feed == LINK_NAME else feed
