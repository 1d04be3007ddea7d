"""Puts a saved source back into a cache that has not started yet: all of it, or none."""

from __future__ import annotations

import time
from collections.abc import Collection
from pathlib import Path

import trio

from cachewatch.cache import Bad, FeedState, Put, SourceState, Writer
from cachewatch.pipeline import Source

from ._codec import FormatError
from ._describe import Decoder, set_coverage
from ._frames import Entities, KindFrame
from ._hosting import holder_of, host
from ._save import identity_hash
from ._snapshot_file import Header, SavedFeed, read_frames

_ROWS_PER_PAUSE = 5000


class Restoration:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._decoders: dict[tuple[str, str], Decoder] = {}
        self._feeds: list[SavedFeed] = []
        self._parts: list[tuple[str, int, list[Put | Bad]]] = []
        self.saved_at = 0.0
        self.count = 0

    async def read(self, path: Path, taken_names: Collection[str]) -> None:
        """Raises FormatError or OSError."""
        paused_at = 0
        with path.open("rb") as file:
            for frame in read_frames(file):
                if isinstance(frame, Header):
                    self._check_header(frame)
                elif isinstance(frame, KindFrame):
                    self._read_kind(frame)
                elif isinstance(frame, SavedFeed):
                    self._feeds.append(frame)
                elif isinstance(frame, Entities):
                    self._read_entities(frame)
                if self.count - paused_at > _ROWS_PER_PAUSE:
                    paused_at = self.count
                    await trio.lowlevel.checkpoint()
        self._check_structure(taken_names)

    def _check_header(self, header: Header) -> None:
        if (header.source, header.identity) != (self._source.name, identity_hash(self._source.identity())):
            raise FormatError("the source was configured differently when it was saved")
        self.saved_at = header.saved_at

    def _read_kind(self, frame: KindFrame) -> None:
        try:
            kind = self._source.restore_kind(frame.kind, frame.origin, frame.details)
        except Exception as error:
            raise FormatError(f"its kind {frame.kind!r:.80} can't be rebuilt: {error}") from error
        if kind is None or kind.name != frame.kind:
            raise FormatError(f"the source no longer has the kind {frame.kind!r:.80}")
        self._decoders[frame.source, frame.kind] = Decoder(kind, packed=True)

    def _read_entities(self, frame: Entities) -> None:
        if (decoder := self._decoders.get((frame.source, frame.kind))) is None:
            raise FormatError(f"it is damaged: kind {frame.kind!r:.80} is not described")
        puts = decoder.puts(frame)
        for put in puts:
            if isinstance(put, Bad):
                raise FormatError(f"{put.kind} {put.name!r:.80} in it can't be read: {put.reason}")
        self._parts.append((frame.source, frame.owner, puts))
        self.count += len(puts)

    def _check_structure(self, taken_names: Collection[str]) -> None:
        own = self._source.name
        links = [saved for saved in self._feeds if saved.link and saved.feed.source == own]
        names = {source for source, _ in self._decoders} | {saved.feed.source for saved in self._feeds}
        serving = [(saved.feed.source, saved.feed.feed) for saved in self._feeds if not saved.retired]
        owners = {(saved.feed.source, number) for number, saved in enumerate(self._feeds)}
        owners |= {(name, -1) for name in names if links}
        if (
            len(links) != (names != {own} or any(saved.mirror or saved.link for saved in self._feeds))
            or len(set(serving)) != len(serving)
            or any((source, owner) not in owners for source, owner, _ in self._parts)
        ):
            raise FormatError("it is damaged: its feeds and entities don't fit together")
        if clashes := (names - {own}).intersection(taken_names):
            raise FormatError(f'it holds a source "{min(clashes)}", and so does this cache by now')

    async def install(self, writer: Writer) -> None:
        state = writer.state
        state.add_source(
            own := SourceState(self._source.name, self._source.identity(), self._source.required, self._source.reveal)
        )
        link = next((self._add_feed(writer, own, saved) for saved in self._feeds if saved.link), None)

        def source_named(name: str) -> SourceState:
            return own if link is None else host(state, link, name)

        feeds = [
            link if saved.link and link else self._add_feed(writer, source_named(saved.feed.source), saved)
            for saved in self._feeds
        ]
        for (name, _), decoder in self._decoders.items():
            state.declare(source_named(name), decoder.kind)
        self._parts.reverse()
        while self._parts:
            name, owner, puts = self._parts.pop()
            for _ in writer.apply(feeds[owner] if owner >= 0 else holder_of(source_named(name)), puts):
                pass
            if len(self._parts) % 20 == 0:
                await trio.lowlevel.checkpoint()
        for source in (own, *own.hosted()):
            source.counters.clear()  # they count what upstreams send

    def _add_feed(self, writer: Writer, source: SourceState, saved: SavedFeed) -> FeedState:
        state, frame = writer.state, saved.feed
        feed = FeedState(source=source, name=frame.feed, readable=frame.readable, version=saved.version)
        feed.status = "stale" if feed.readable else "starting"
        set_coverage(feed, frame)
        feed.mirror, feed.retired, feed.last_contact = saved.mirror, saved.retired, frame.last_contact
        feed.required = frame.required and self._source.required
        if saved.retired:
            source.retired.append(feed)
        else:
            state.add_feed(feed)
            feed.not_live_since -= frame.stale_for + max(0.0, time.time() - self.saved_at)
        return feed
