"""A reconciler's keys on Trio's clock: those that wait, those that are timed, and those that are paused."""

from collections.abc import Iterable

import trio

from cachewatch.cache import FeedState, Key, State

from ._queue import Queue


class Agenda:
    def __init__(self, state: State, retry_rate: float | None) -> None:
        self.queue = Queue(retry_rate)
        self.paused: dict[Key, None] = {}
        self._state = state
        self._idle = trio.lowlevel.ParkingLot()
        self._alarm = trio.CancelScope()
        self._paused_on: set[FeedState] = set()
        self._paused_at_layout = -1

    def add(self, key: Key, *, routine: bool = False) -> None:
        self.paused.pop(key, None)  # it may no longer need what it waited for
        self.queue.add(key, trio.current_time(), routine=routine)
        self._idle.unpark()

    def add_after(self, key: Key, seconds: float) -> None:
        self.queue.add_at(key, trio.current_time() + seconds)
        self._set_alarm()

    def retry(self, key: Key) -> None:
        self.queue.retry(key, trio.current_time())
        self._set_alarm()

    def drop(self, key: Key) -> None:
        self.paused.pop(key, None)
        self.queue.drop(key)

    def pause(self, key: Key, feeds: Iterable[FeedState]) -> None:
        """Until one of these feeds is live and between batches, or the cache's kinds or feeds change."""
        if not self.paused:
            self._paused_at_layout, self._paused_on = self._state.layout, set()
        self.paused[key] = None
        self._paused_on.update(feeds)

    def feed_settled(self, feed: FeedState | None) -> None:
        if not self.paused:
            return
        concerned = self._paused_on if feed is None else self._paused_on & {feed}
        if self._paused_at_layout != self._state.layout or any(each.status == "live" for each in concerned):
            for key in list(self.paused):
                self.add(key)

    async def take(self) -> tuple[Key, float]:
        """As `Queue.take`. It never gives a key to a task that has been cancelled."""
        await trio.lowlevel.checkpoint()
        while (taken := self.queue.take()) is None:
            await self._idle.park()
            await trio.lowlevel.checkpoint_if_cancelled()
        self.paused.pop(taken[0], None)
        return taken

    async def keep_time(self) -> None:
        while True:
            with trio.CancelScope(deadline=self.queue.next_timer) as self._alarm:
                await trio.sleep_forever()
            self.queue.fire_timers(trio.current_time())
            self._idle.unpark(count=len(self.queue))

    def _set_alarm(self) -> None:
        if self.queue.next_timer < self._alarm.deadline:
            self._alarm.deadline = self.queue.next_timer
