"""Keeps a cache in a state directory: a snapshot file for each source, restored at the start and saved as it runs."""

from __future__ import annotations

import fcntl
import hashlib
import logging
import os
import time
import zlib
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import trio

from cachewatch.base import ConfigError, FeedError, describe_error, format_duration
from cachewatch.cache import Bad, FeedState, Put, Row, SourceState, State, Writer
from cachewatch.pipeline import Engine, Source
from cachewatch.tasks import FailureLog, open_background

from ._carried import Mirror, carry, stand_in_of
from ._describe import (
    PIECE_SIZE,
    ROWS_PER_FRAME,
    Decoder,
    entity_frame,
    feed_frame,
    keep_secrets,
    kept_key,
    kind_frame,
    set_coverage,
)
from ._frames import Entities, FeedFrame, FormatError, Frame, FrameTypes, KindFrame, MsgpackReader, UnixTime, to_msgpack

log = logging.getLogger("cachewatch")

FORMAT_VERSION = 1

_BLOCK = 256 * 1024
_CHECKSUM_SIZE = 5  # a msgpack uint32
_WRITE_SIZE = 1024 * 1024
_ROWS_PER_PAUSE = 5000
_FIRST_SAVE_DELAY = 1.0
_BOUNDARY_PATIENCE = 5.0


class Header(Frame, tag="cachewatch-snapshot"):
    version: int
    source: str = ""
    #: A hash of the settings that the data came from.
    identity: str = ""
    saved_at: UnixTime = 0.0


class SavedFeed(Frame, tag="saved-feed"):
    """Feeds are numbered from 0, in the order of these frames."""

    feed: FeedFrame
    version: str | None = None
    mirror: bool = False
    retired: bool = False
    link: bool = False
    #: For the mirror of a shard's feed: the name of its link.
    through: str | None = None


_TYPES = FrameTypes([Header, SavedFeed, KindFrame, Entities])


class SnapshotWriter:
    """Writes beside the file and replaces it only when all is on disk. Every method blocks."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._partial = path.with_name(path.name + ".partial")
        self._checksum = 0
        self._partial.unlink(missing_ok=True)
        self._file = os.fdopen(os.open(self._partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb", buffering=0)

    def write(self, data: bytes) -> None:
        self._checksum = zlib.crc32(data, self._checksum)
        view = memoryview(data)
        while view:
            view = view[self._file.write(view) :]

    def commit(self) -> None:
        self.write(_checksum_bytes(self._checksum))
        os.fsync(self._file.fileno())
        self._partial.replace(self._path)
        directory = os.open(self._path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)

    def close(self) -> None:
        self._file.close()
        self._partial.unlink(missing_ok=True)


def read_frames(file: BinaryIO) -> Iterator[Frame]:
    """The header, then the other frames. A damaged file raises FormatError before any of those."""
    size = file.seek(0, os.SEEK_END) - _CHECKSUM_SIZE
    frames = _frames(file, size)
    header = next(frames, None)
    if not isinstance(header, Header):
        raise FormatError("it is not a cachewatch snapshot")
    if header.version != FORMAT_VERSION:  # before the checksum, which a later format may make differently
        raise FormatError(f"it has format {header.version}, and this release reads format {FORMAT_VERSION}")
    checksum = 0
    for block in _blocks(file, size):
        checksum = zlib.crc32(block, checksum)
    if file.read() != _checksum_bytes(checksum):
        raise FormatError("it is damaged: the checksum does not match")
    yield from _frames(file, size)


def _frames(file: BinaryIO, size: int) -> Iterator[Frame]:
    reader = MsgpackReader(_TYPES)
    try:
        for block in _blocks(file, size):
            yield from reader.feed(block)
    except FormatError as error:
        raise FormatError(f"it is damaged: {error}") from error
    if not reader.is_between_frames:
        raise FormatError("it is damaged: the last frame is cut short")


def _blocks(file: BinaryIO, size: int) -> Iterator[bytes]:
    file.seek(0)
    while size > 0 and (block := file.read(min(size, _BLOCK))):
        size -= len(block)
        yield block


def _checksum_bytes(checksum: int) -> bytes:
    return b"\xce" + checksum.to_bytes(4)


def identity_hash(identity: str) -> str:
    return hashlib.sha256(identity.encode(errors="surrogatepass")).hexdigest()


def feeds_to_save(source: SourceState) -> list[FeedState]:
    """In this source and the ones that it carries. One that has yet to sync is saved without rows, so that what it
    covers is not taken to be empty after a restart.
    """
    feeds = [feed for each in (source, *source.carried()) for feed in (*each.feeds.values(), *each.retired)]
    return [feed for feed in feeds if feed.readable or not feed.retired]


class Capture:
    """Rows never change, so copying the lists of them is all that must happen at one moment."""

    def __init__(self, state: State, source: SourceState) -> None:
        sources, feeds = [source, *source.carried()], feeds_to_save(source)
        identity = identity_hash(source.identity)
        self._header = Header(version=FORMAT_VERSION, source=source.name, identity=identity, saved_at=time.time())
        self._kinds = [kind_frame(table, packed=True) for each in sources for table in each.tables.values()]
        self._feeds = [_saved_feed(state, feed) for feed in feeds]
        self._parts: list[tuple[int, list[Row]]] = []
        stand_ins = [
            (-1 if link is each.carrier else feeds.index(link), stand_in)
            for each in sources
            for link, stand_in in each.stand_ins.items()
        ]
        for number, feed in [*enumerate(feeds), *stand_ins]:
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
        work = 0
        for owner, rows in self._parts:
            start = 0
            while start < len(rows):
                count, frame = entity_frame(
                    rows[start : start + ROWS_PER_FRAME], keep_secrets, packed=True, owner=owner
                )
                start += count
                if isinstance(frame, bytes):
                    batch.append(frame)
                elif owner >= 0:
                    self._feeds[owner].version = None  # resuming would never bring the entity back
                if (work := work + count + 10) >= ROWS_PER_FRAME or sum(map(len, batch)) >= PIECE_SIZE:
                    yield b"".join(batch)
                    batch, work = [], 0
        yield b"".join([*batch, *map(to_msgpack, self._feeds)])


def _saved_feed(state: State, feed: FeedState) -> SavedFeed:
    # Which items are bad, and which of a link's rows are in doubt, is learnt again only from a snapshot.
    version = None if feed.bad or feed.carries or not feed.readable else feed.version
    frame = feed_frame(feed, state.clock())
    frame.error = frame.warning = None
    return SavedFeed(
        feed=frame,
        version=version,
        mirror=not feed.runs_here,
        retired=feed.retired,
        link=bool(feed.carries),
        through=feed.link.name if feed.link and feed.link is not feed.source.carrier else None,
    )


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
        links = {n: saved.feed for n, saved in enumerate(self._feeds) if saved.link and saved.feed.source == own}
        names = {source for source, _ in self._decoders} | {saved.feed.source for saved in self._feeds}
        serving = [(saved.feed.source, saved.feed.feed) for saved in self._feeds if not saved.retired]
        owners = {(saved.feed.source, number) for number, saved in enumerate(self._feeds)}
        owners |= {(name, number) for name in names for number in (-1, *links) if links}
        carriers = [link for link in links.values() if link.kinds is None]
        if (
            not {saved.through for saved in self._feeds} <= {None, *(link.feed for link in links.values())}
            or len(carriers) != (names != {own} or any(saved.mirror or saved.link for saved in self._feeds))
            or len(set(serving)) != len(serving)
            or any((source, owner) not in owners for source, owner, _ in self._parts)
        ):
            raise FormatError("it is damaged: its feeds and entities don't fit together")
        if clashes := (names - {own}).intersection(taken_names):
            raise FormatError(f'it holds a source "{min(clashes)}", and so does this cache by now')

    async def install(self, writer: Writer) -> None:
        state = writer.state
        own = SourceState(self._source.name, self._source.identity(), self._source.required, self._source.reveal)
        state.add_source(own)
        links = {saved.feed.feed: self._add_feed(writer, own, saved) for saved in self._feeds if saved.link}
        carrier = next((link for link in links.values() if link.kinds is None), None)

        def source_named(name: str) -> SourceState:
            return own if carrier is None else carry(state, carrier, name)

        def restore_feed(saved: SavedFeed) -> FeedState:
            feed = self._add_feed(writer, source_named(saved.feed.source), saved)
            if saved.through is not None:
                feed.link = links[saved.through]
                stand_in_of(carry(state, feed.link, feed.source.name), feed.link).shard = feed.coverage.shard
            elif saved.mirror:
                feed.link = carrier
            return feed

        feeds = [links[saved.feed.feed] if saved.link else restore_feed(saved) for saved in self._feeds]
        for (name, _), decoder in self._decoders.items():
            state.declare(source_named(name), decoder.kind)
        self._parts.reverse()
        while self._parts:
            name, owner, puts = self._parts.pop()
            feed = feeds[owner] if owner >= 0 else carrier
            assert feed is not None
            for _ in writer.apply(stand_in_of(carry(state, feed, name), feed) if feed.name in links else feed, puts):
                pass
            if len(self._parts) % 20 == 0:
                await trio.lowlevel.checkpoint()
        for source in (own, *own.carried()):
            source.counters.clear()  # they count what upstreams send

    def _add_feed(self, writer: Writer, source: SourceState, saved: SavedFeed) -> FeedState:
        state, frame = writer.state, saved.feed
        cls = Mirror if saved.mirror else FeedState
        feed = cls(source=source, name=frame.feed, readable=frame.readable, version=saved.version)
        feed.status = "stale" if feed.readable else "starting"
        set_coverage(feed, frame)
        feed.set_bad(frame.undecodable, "it could not be decoded before the restart")
        feed.retired, feed.last_contact = saved.retired, frame.last_contact
        feed.required = frame.required and self._source.required
        if saved.retired:
            source.retired.append(feed)
        else:
            state.add_feed(feed)
            feed.not_live_since -= frame.stale_for + max(0.0, time.time() - self.saved_at)
        return feed


class WarmStart:
    def __init__(self, directory: str | os.PathLike[str], interval: float) -> None:
        self._directory = Path(directory)
        self._interval = interval
        self._saved: dict[str, object] = {}  # by source: how it stood when it was last saved
        self._failures = FailureLog("saving the cache")
        self._failed_saves = 0
        self._last_save = 0.0

    @asynccontextmanager
    async def keep(self, engine: Engine, sources: Sequence[Source]) -> AsyncIterator[None]:
        with os.fdopen(take_lock(self._directory / "lock", "state_dir", self._directory), "rb") as lock:
            with suppress(OSError):  # without it, a replica can't tell after our restart that a secret is unchanged
                engine.state.secret_key = kept_key(lock.fileno())
            for source in sources:
                if source.warm_start:
                    await self._restore(engine, source, [*engine.state.sources, *(other.name for other in sources)])
            engine.collectors.append(self._metrics)
            try:
                async with open_background() as nursery:
                    nursery.start_soon(self._save_periodically, engine)
                    yield
            finally:
                with trio.CancelScope(shield=True):
                    await self._save_all(engine, final=True)

    def _path(self, source: str) -> Path:
        return self._directory / f"{source}.snapshot"

    async def _restore(self, engine: Engine, source: Source, taken_names: list[str]) -> None:
        path, restoration = self._path(source.name), Restoration(source)
        try:
            await restoration.read(path, taken_names)
        except FileNotFoundError:
            return
        except (FormatError, OSError) as error:
            aside = path.with_name(path.name + ".rejected")
            with suppress(OSError):
                path.replace(aside)
            log.warning("%s starts cold, and %s is set aside as %s: %s", source.name, path, aside.name, error)
            return
        await restoration.install(engine.writer)
        age = format_duration(max(0.0, time.time() - restoration.saved_at))
        log.info("%s: restored %d entities, saved %s ago", source.name, restoration.count, age)

    async def _save_periodically(self, engine: Engine) -> None:
        with trio.move_on_after(self._interval):
            await engine.gate.opened.wait()
            await trio.sleep(_FIRST_SAVE_DELAY)  # a crash should not cost the first sync
        while True:
            began = trio.current_time()
            await self._save_all(engine, final=False)
            await trio.sleep(max(self._interval, trio.current_time() - began))

    async def _save_all(self, engine: Engine, *, final: bool) -> None:
        for source in engine.sources:
            state = engine.state.sources.get(source.name)
            if not source.warm_start or state is None:
                continue
            with trio.move_on_after(0 if final else _BOUNDARY_PATIENCE):
                while _is_mid_batch(state):  # noqa: ASYNC110 - by the time an event woke us, the next could be on
                    await trio.sleep(0.01)
            # Until a feed has confirmed something, the file that we have is as good, and knows its own age.
            feeds = feeds_to_save(state)
            if _is_mid_batch(state) or not any(feed.confirmed for feed in feeds):
                continue
            standing = (
                [table.revision for each in (state, *state.carried()) for table in each.tables.values()],
                [(feed.name, feed.version) for feed in feeds],
            )
            # An unchanged cache is saved at the end too, or the next start would take it to be older than it is.
            if standing != self._saved.get(source.name) or final:
                await self._save(engine, state, standing)

    async def _save(self, engine: Engine, source: SourceState, standing: object) -> None:
        path = self._path(source.name)
        try:
            await Capture(engine.state, source).write(path)
        except Exception as error:  # a full disk, or a hook or version of the source's own
            self._failed_saves += 1
            cause = (isinstance(error, OSError) and error.strerror) or describe_error(error)
            self._failures.record(FeedError(f"cannot write {path}: {cause}; serving goes on"))
        else:
            self._saved[source.name], self._last_save = standing, time.time()

    def _metrics(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        yield CounterMetricFamily("cachewatch_save_errors", "Snapshots that could not be saved.", self._failed_saves)
        yield GaugeMetricFamily("cachewatch_last_save_timestamp_seconds", "When the cache was saved.", self._last_save)


def _is_mid_batch(source: SourceState) -> bool:
    return any(feed.in_batch and feed.readable for feed in source.feeds.values())


def take_lock(file: Path, setting: str, guarded: Path) -> int:
    """Open the file, for this process alone. The lock goes with the descriptor, or with the process."""
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(file, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise ConfigError(setting, f"cannot use {file.parent}: {error.strerror}") from error
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        raise ConfigError(setting, f"another cachewatch is using {guarded}") from None
    return lock
