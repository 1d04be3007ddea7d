"""What a feed's `watch` writes to."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import trio

from cachewatch.base import NeedsAttention
from cachewatch.cache import FeedState, Kind, Steps, Writer

from ._messages import Call, Deltas, Discovered, FeedRun, Flush, Resumed, SnapshotEnd, SnapshotStart, ToTranslator
from ._source import Feed, check_feeds


class Sink:
    """One attempt of one feed. Start with a snapshot, or with `resume`; then `send` each batch of changes.

    The attempt fails if the upstream is silent for `idle_timeout`. Every batch counts as contact, and so does `alive`.
    """

    def __init__(self, writer: Writer, run: FeedRun, channel: trio.MemorySendChannel[ToTranslator]) -> None:
        self._writer = writer
        self._state = writer.state
        self._run = run
        self._channel = channel
        self._deadline = run.attempt
        self._resting = 0
        self._started = False
        self._snapshot_asked_at: float | None = None
        self._last_contact = trio.current_time()
        #: Seconds of silence after which the attempt fails. Ping well within it.
        self.idle_timeout = run.feed.idle_timeout or run.source.idle_timeout
        #: The last version given to this sink or an earlier one, perhaps before a warm start. None: take a snapshot.
        self.version = run.state.version
        self._arm()

    async def snapshot(self, deltas: Iterable[Any], *, version: str | None = None) -> None:
        """Send the complete state as one batch. Entities of this feed that it leaves out are removed."""
        await self.begin_snapshot()
        await self.send(deltas)
        await self.end_snapshot(version=version)

    async def begin_snapshot(self) -> None:
        """Start a snapshot of several batches. Call it before asking the upstream: it spaces out snapshots."""
        self._pace()
        self._started, self.version = True, None
        await self._post(SnapshotStart())
        with self.resting():
            await trio.sleep_until(self._run.next_snapshot_at)
        self._snapshot_asked_at = trio.current_time()

    async def end_snapshot(self, *, version: str | None = None, sweep: bool = True) -> None:
        """Say that the snapshot is complete, and wait until it is applied.

        With `sweep=False`, its batches held only the differences from the last snapshot that this sink completed.
        """
        if self._snapshot_asked_at is None:
            raise NeedsAttention("the source called end_snapshot() without begin_snapshot()")
        self.alive()
        self.version = version
        await self._post(SnapshotEnd(version, self._snapshot_asked_at, sweep))
        await self.flush()
        self._last_contact = trio.current_time()  # applying is part of what a snapshot takes
        self._pace()

    async def resume(self) -> None:
        """Say that the upstream goes on from `version` without a gap. The feed is live again, with no snapshot."""
        if self.version is None:
            raise NeedsAttention("the source called resume() with no version to resume from")
        self._started = True
        self.alive()
        await self._post(Resumed())

    async def send(self, deltas: Iterable[Any], *, version: str | None = None) -> None:
        """Send one upstream batch, after which the upstream can resume from `version`.

        The batch is read later, a slice at a time, so don't change it. It may be a generator; if that raises, the
        attempt fails with its error. A feed that has a `version` may send its backlog before `resume`, and stays stale.
        """
        if not self._started and self.version is None:
            raise NeedsAttention("the source called send() before a snapshot or resume()")
        self.alive()
        if self._snapshot_asked_at is None:
            self.version = version
        await self._post(Deltas(deltas, self.version))

    async def flush(self) -> None:
        """Wait until everything sent so far is applied."""
        flush = Flush()
        await self._post(flush)
        with self.resting():
            await flush.done.wait()

    async def discovered(self, feeds: Sequence[Feed]) -> None:
        """Give the complete list of the feeds that this one has found. Never give part of it, as after an error.

        A feed whose name and coverage are unchanged keeps running, and the new object is dropped. Omitted feeds
        stop, and their entities go once any feeds that cover them have synced.
        """
        own = self._run.state
        others = [feed.name for feed in own.source.feeds.values() if feed.parent != own.name]
        check_feeds(own.source.name, feeds, others)
        await self._post(Discovered(list(feeds)))

    async def declare(self, kind: Kind[Any]) -> None:
        """Add a kind that was learnt from the upstream."""

        def declare() -> None:
            self._state.declare(self._run.state.source, kind)

        await self._post(Call(declare))

    def alive(self) -> None:
        """Say that the upstream has answered, as to a ping."""
        self._last_contact = trio.current_time()
        self._run.state.last_contact = time.time()
        self._arm()

    def warn(self, problem: str | None) -> None:
        """Show a problem that leaves the data live in the feed's health, or clear it."""
        self._run.state.warning = problem

    @contextmanager
    def resting(self) -> Iterator[None]:
        """Suspend the idle deadline while nothing is expected of the upstream, as between two polls."""
        self._resting += 1
        self._arm()
        try:
            yield
        finally:
            self._resting -= 1
            self._arm()

    def _arm(self) -> None:
        self._deadline.deadline = math.inf if self._resting else trio.current_time() + self.idle_timeout

    def _pace(self) -> None:
        """End the snapshot under way, whole or cut: the next one waits as long as this one took."""
        if self._snapshot_asked_at is not None:
            took = max(0.0, self._last_contact - self._snapshot_asked_at)
            self._run.next_snapshot_at = trio.current_time() + took
            self._snapshot_asked_at = None

    async def _post(self, message: ToTranslator) -> None:
        try:
            self._channel.send_nowait(message)
        except trio.WouldBlock:
            with self.resting():  # it is we who are slow, not the upstream
                await self._channel.send(message)
        else:
            await trio.lowlevel.checkpoint()


class Link:
    """The inside of a sink, for a feed that carries the sources of another cache and so must write them itself."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.feed = sink._run.state
        self.writer = sink._writer

    async def call(self, work: Callable[[], Steps | None], concerns: Sequence[FeedState] | None = None) -> None:
        """Have the controller do some work, in order with what the sink sends."""
        await self._sink._post(Call(work, concerns))
