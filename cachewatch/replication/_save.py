"""Saves one source, as it stood at one moment between batches."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterator
from pathlib import Path

import trio

from cachewatch.cache import FeedState, Row, SourceState, State

from ._codec import to_msgpack
from ._describe import ROWS_PER_FRAME, entity_frames, feed_frame, kind_frame
from ._secrets import keep_secrets
from ._snapshot_file import FORMAT_VERSION, Header, SavedFeed, SnapshotWriter

_WRITE_SIZE = 1024 * 1024


def identity_hash(identity: str) -> str:
    return hashlib.sha256(identity.encode(errors="surrogatepass")).hexdigest()


def feeds_to_save(source: SourceState) -> list[FeedState]:
    """In this source and the ones that it hosts. One that has yet to sync is saved without rows, so that what it
    covers is not taken to be empty after a restart.
    """
    feeds = [feed for each in (source, *source.hosted()) for feed in (*each.feeds.values(), *each.retired)]
    return [feed for feed in feeds if feed.readable or not feed.retired]


class Capture:
    """Rows never change, so copying the lists of them is all that must happen at one moment."""

    def __init__(self, state: State, source: SourceState) -> None:
        sources, feeds = [source, *source.hosted()], feeds_to_save(source)
        identity = identity_hash(source.identity)
        self._header = Header(version=FORMAT_VERSION, source=source.name, identity=identity, saved_at=time.time())
        self._kinds = [kind_frame(table, packed=True) for each in sources for table in each.tables.values()]
        self._feeds = [_saved_feed(state, feed) for feed in feeds]
        self._parts: list[tuple[int, list[Row]]] = []
        holders = [(-1, each.holder) for each in sources if each.holder is not None]
        for number, feed in [*enumerate(feeds), *holders]:
            for partition in feed.partitions.values():
                rows = list(partition.rows.values())
                if len(partition.feeds) > 1:
                    rows = [row for row in rows if row.feed is feed]
                if feed.shows(partition):
                    self._parts.append((number, rows))

    async def write(self, path: Path) -> None:
        """Encode in slices here, and leave the disk to a thread."""
        writer = SnapshotWriter(path)
        try:
            pending = bytearray()
            for data in self._encode():
                pending += data
                if len(pending) >= _WRITE_SIZE:
                    await trio.to_thread.run_sync(writer.write, bytes(pending))
                    pending.clear()
                else:
                    await trio.lowlevel.checkpoint()
            await trio.to_thread.run_sync(writer.write, bytes(pending))
            await trio.to_thread.run_sync(writer.commit)
        finally:
            writer.close()

    def _encode(self) -> Iterator[bytes]:
        yield b"".join(map(to_msgpack, [self._header, *self._kinds]))
        batch: list[bytes] = []
        count = 0
        for owner, rows in self._parts:
            for start in range(0, len(rows), ROWS_PER_FRAME):
                chunk = rows[start : start + ROWS_PER_FRAME]
                for frame in entity_frames(chunk, keep_secrets, packed=True, owner=owner):
                    if isinstance(frame, bytes):
                        batch.append(frame)
                    elif owner >= 0:
                        self._feeds[owner].version = None  # resuming would never bring the entity back
                if (count := count + len(chunk) + 10) >= ROWS_PER_FRAME:
                    yield b"".join(batch)
                    batch, count = [], 0
        yield b"".join([*batch, *map(to_msgpack, self._feeds)])


def _saved_feed(state: State, feed: FeedState) -> SavedFeed:
    # Which items are bad, and which of a link's rows are in doubt, is learnt again only from a snapshot.
    version = None if feed.bad or feed.hosted or not feed.readable else feed.version
    frame = feed_frame(state, feed)
    frame.error = frame.warning = None
    return SavedFeed(feed=frame, version=version, mirror=feed.mirror, retired=feed.retired, link=bool(feed.hosted))
