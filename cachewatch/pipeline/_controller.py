"""The controller, which is the cache's only writer, and its messages. A feed's share one path, so none overtakes."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias, assert_never

import attrs
import trio

from cachewatch.cache import FeedState, Op, Patches, Row, Steps, Writer, hand_over

from ._requests import ReadingRequests

log = logging.getLogger("cachewatch")


@attrs.define(eq=False)
class FeedRun:
    """One feed in service: what its watcher, its translator and the controller share."""

    state: FeedState
    requests: ReadingRequests = attrs.Factory(ReadingRequests)  # those of its source
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    attempt: trio.CancelScope = attrs.Factory(trio.CancelScope)
    broken_batch: Exception | None = None  # why the translator ended the attempt
    next_snapshot_at: float = float("-inf")

    @property
    def stopped(self) -> bool:
        return self.scope.cancel_called


@attrs.frozen
class SnapshotStart:
    pass


@attrs.frozen
class SnapshotEnd:
    version: str | None
    asked_at: float
    sweep: bool


@attrs.frozen
class Resumed:
    pass


@attrs.define
class Deltas:
    """One upstream batch."""

    items: Iterable[Any]
    version: str | None


@attrs.define
class Ops:
    """A slice of one upstream batch, translated."""

    items: Sequence[Op | Row | Patches]
    digests: Sequence[Hashable] | None
    last: bool
    version: str | None


@attrs.frozen
class Failed:
    error: str


@attrs.frozen
class Call:
    """Work for the controller to do in turn, as the only writer."""

    work: Callable[[], Steps | None]
    #: The feeds whose health it changes, known once it is done. None: any may be concerned.
    concerns: Sequence[FeedState] | None = None


@attrs.frozen
class Flush:
    """Is set once everything before it has been applied."""

    done: trio.Event = attrs.Factory(trio.Event)


_Event: TypeAlias = SnapshotStart | SnapshotEnd | Resumed | Failed | Call
ToTranslator: TypeAlias = Deltas | _Event | Flush
ToController: TypeAlias = Ops | _Event | Flush
Envelope: TypeAlias = tuple[FeedRun, ToController] | tuple[None, Call | Flush]


class Controller:
    """Applies messages in order. `settled` is called, with the lock held, at each feed's batch boundaries and changes
    of health (with None when any feed may be concerned); `applied` after each whole batch or snapshot.
    """

    def __init__(
        self, writer: Writer, settled: Callable[[FeedState | None], None], applied: Callable[[FeedState], None]
    ) -> None:
        self._state = writer.state
        self._writer = writer
        self._settled = settled
        self._applied = applied

    async def run(self, inbox: trio.MemoryReceiveChannel[Envelope]) -> None:
        while True:
            await self._receive(await inbox.receive())

    async def _receive(self, envelope: Envelope) -> None:
        run, message = envelope
        if isinstance(message, Flush):
            message.done.set()
        elif run is None:
            assert isinstance(message, Call)
            await self._drive(self._call(message))
        elif not run.stopped:
            feed, batches = run.state, run.state.batches
            feed.source.apply_seconds += await self._drive(self._handle(run, message))
            if feed.batches != batches:
                self._applied(feed)

    async def _drive(self, steps: Steps) -> float:
        """Do the work in slices, between which readers and other tasks get their turn. Return the time it took."""
        seconds = 0.0
        while True:
            began = time.perf_counter()
            with self._state.lock:
                finished = next(steps, True)
            seconds += time.perf_counter() - began
            if finished:
                return seconds
            await trio.lowlevel.checkpoint()

    def _handle(self, run: FeedRun, message: Ops | _Event) -> Steps:
        feed = run.state
        match message:
            case Ops():
                yield from self._apply(feed, message)
            case SnapshotStart():
                self._writer.mark(feed)
                if not (feed.polled and feed.status == "live"):
                    self._state.set_status(feed, "syncing")
                    self._settled(feed)
            case SnapshotEnd():
                yield from self._complete(feed, message)
            case Resumed():
                yield from self._go_live(feed)
            case Failed():
                feed.error, feed.attempted = message.error, True
                self._writer.interrupt(feed)
                self._settled(feed)
            case Call():
                yield from self._call(message)
            case _:
                assert_never(message)

    def _call(self, call: Call) -> Steps:
        yield from call.work() or ()
        for feed in [None] if call.concerns is None else call.concerns:
            self._settled(feed)

    def _apply(self, feed: FeedState, ops: Ops) -> Steps:
        self._state.begin_batch(feed)
        yield from self._writer.apply(feed, ops.items, ops.digests)
        if ops.last and not feed.in_snapshot:
            feed.in_batch, feed.version = False, ops.version
            feed.batches += 1
            self._settled(feed)

    def _complete(self, feed: FeedState, end: SnapshotEnd) -> Steps:
        self._state.begin_batch(feed)
        if end.sweep:
            yield from self._writer.sweep(feed)
        else:
            self._writer.unmark(feed)
        yield from self._writer.derive(feed)
        feed.version, feed.observed_at = end.version, end.asked_at
        feed.batches += 1
        yield from self._go_live(feed)

    def _go_live(self, feed: FeedState) -> Steps:
        first = not feed.confirmed
        if first and feed.source.retired:
            feed.confirmed = True
            yield from hand_over(self._writer, feed.source, None if feed.discovers else feed.scope)
        if feed.status != "live":
            # A fleet's worth of feeds, or one that flaps, must not flood the log.
            notable = (first and feed.required) or self._state.clock() - feed.not_live_since > 5
            log.log(logging.INFO if notable else logging.DEBUG, "%s is live", feed)
        feed.in_batch = False
        self._state.set_status(feed, "live")
        self._settled(feed)
