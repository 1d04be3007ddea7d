"""One reconciler at work: watches fill its queue, and workers empty it."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import trio

from cachewatch.cache import (
    Added,
    BadQuery,
    Change,
    FeedState,
    Forgotten,
    Key,
    NotReady,
    Removed,
    Stale,
    Updated,
    format_duration,
)
from cachewatch.pipeline import Backoff, FailureLog, Watch
from cachewatch.store import Conflict

from ._context import Context
from ._metrics import Statistics
from ._queue import Queue
from ._reconciler import Reconciler, TerminalError, Trigger
from ._targets import Targets
from ._world import World

log = logging.getLogger("cachewatch.reconciler")

#: Failures are logged per key, and thinned for the keys beyond these.
_FAILURE_LOGS = 100


class Runner:
    def __init__(self, reconciler: Reconciler, world: World, statistics: Statistics) -> None:
        self._reconciler = reconciler
        self._world = world
        self._statistics = statistics
        self._targets = Targets(reconciler, world.state)
        self._queue = Queue(reconciler._retry_rate)
        self._idle = trio.lowlevel.ParkingLot()
        self._alarm = trio.CancelScope()
        self._passes: set[trio.CancelScope] = set()
        self._gone: dict[Key, Any] = {}  # last values that `on_gone` has yet to be given
        self._paused: dict[Key, None] = {}
        self._paused_on: set[FeedState] = set()
        self._paused_at_layout = -1
        self._failures: dict[Key, FailureLog] = {}
        self._other_failures = FailureLog(f"reconciler {reconciler.name}")

    async def run(self) -> None:
        """Until cancelled. Passes under way then get their grace."""
        reconciler, listeners = self._reconciler, self._world.engine.listeners
        reconciler._wake = partial(self._wake_from_any_thread, trio.lowlevel.current_trio_token())
        self._statistics.keys = lambda: (len(self._queue), len(self._passes), len(self._paused))
        listeners[self._feed_settled] = None
        try:
            async with trio.open_nursery() as nursery:
                for trigger in (reconciler._own, *reconciler._related):
                    nursery.start_soon(self._follow, trigger)
                for _ in range(reconciler._workers):
                    nursery.start_soon(self._work)
                for function in reconciler._background:
                    nursery.start_soon(self._keep_running, function)
                nursery.start_soon(self._resync)
                try:
                    await self._keep_time()
                finally:
                    self.end_passes(reconciler._shutdown_grace)
        finally:
            del listeners[self._feed_settled]
            reconciler._wake = self._statistics.keys = None

    def end_passes(self, grace: float) -> None:
        for scope in self._passes:
            scope.deadline = min(scope.deadline, trio.current_time() + grace)

    async def _follow(self, trigger: Trigger) -> None:
        while True:
            try:
                async with Watch[Any](self._world.engine, trigger.query) as changes:
                    routine = True
                    async for change in changes:
                        try:
                            self._take_in(trigger, change, routine and isinstance(change, Added))
                        except Exception as error:  # the user's predicate or mapping: it costs this change alone
                            self._other_failures.record(error)
                        routine = not changes.synced
            except BadQuery as error:  # an optional source may yet bring the kind
                self._other_failures.record(error)
                await trio.sleep(1)

    def _take_in(self, trigger: Trigger, change: Change[Any], routine: bool) -> None:
        is_own = trigger is self._reconciler._own
        if isinstance(change, Forgotten):  # it may well exist still, so nothing follows from it
            if is_own:
                self._queue.forget(change.key)
            return
        if trigger.when is not None and not trigger.when(change):
            return
        if is_own:
            if isinstance(change, Removed) and self._reconciler._on_gone and self._is_gone(change):
                self._gone.setdefault(change.key, change.value)  # of several, only the first was reconciled
            self._add(change.key, routine=routine)
            return
        for value in (change.old, change.new) if isinstance(change, Updated) else (change.value,):
            if trigger.keys is not None:
                keys = self._targets.keys(trigger.keys(change.key, value, self._world.cache), change.key)
            else:
                keys = self._targets.owners(change.key, value, every=trigger.owners == "all")
            for key in keys:
                self._add(key, routine=routine)

    def _is_gone(self, change: Removed[Any]) -> bool:
        """Whether it was deleted, and didn't merely leave the filter."""
        selection = self._targets.selection
        table = None if selection is None else selection.table_of(change.key)
        if selection is None or table is None or not selection.query.looks_at_values:
            return True
        now = self._world.own_writes.at(change.key)
        return now is None or table.kind.identity(now) != table.kind.identity(change.value)

    def _add(self, key: Key, *, routine: bool = False) -> None:
        if key not in self._paused:
            self._queue.add(key, trio.current_time(), routine=routine)
            self._idle.unpark()

    def _wake_from_any_thread(self, token: trio.lowlevel.TrioToken, wanted: Key | str, after: float) -> None:
        def wake() -> None:
            for key in self._targets.keys(wanted):
                if after:
                    self._queue.add_at(key, trio.current_time() + after)
                else:
                    self._add(key)
            self._set_alarm()

        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(wake)

    async def _keep_running(self, function: Callable[[], Awaitable[object]]) -> None:
        pauses = Backoff(0.1, 30)
        while True:
            began = trio.current_time()
            try:
                await function()
                return
            except Exception as error:
                self._other_failures.record(error)
            if trio.current_time() - began > 30:
                pauses.reset()
            await trio.sleep(pauses.next_delay())

    async def _keep_time(self) -> None:
        while True:
            with trio.CancelScope(deadline=self._queue.next_timer) as self._alarm:
                await trio.sleep_forever()
            self._queue.fire_timers(trio.current_time())
            self._idle.unpark(count=len(self._queue))

    def _set_alarm(self) -> None:
        if self._queue.next_timer < self._alarm.deadline:
            self._alarm.deadline = self._queue.next_timer

    async def _resync(self) -> None:
        periods = Backoff(self._reconciler._resync, self._reconciler._resync)
        while True:
            await trio.sleep(periods.next_delay())
            for count, key in enumerate(self._targets.everything()):
                self._add(key, routine=True)
                if count % 1000 == 999:
                    await trio.lowlevel.checkpoint()

    async def _work(self) -> None:
        while True:
            await trio.lowlevel.checkpoint()
            while (taken := self._queue.take()) is None:
                await self._idle.park()
            key, since = taken
            try:
                if not self._must_pause(key):
                    await self._reconcile(key, since)
            finally:
                self._queue.done(key, trio.current_time())
                self._set_alarm()

    def _must_pause(self, key: Key) -> bool:
        selection = self._targets.selection
        if selection is not None and selection.table_of(key) is None:  # its source has left the cache
            self._forget(key)
            return True
        feeds = self._targets.feeds(key)
        waits_on = [feed for feed in feeds or () if feed.status != "live" or feed.in_batch]
        if feeds is None or waits_on:
            self._pause(key, waits_on)
        return feeds is None or bool(waits_on)

    def _pause(self, key: Key, waits_on: list[FeedState]) -> None:
        if not self._paused:
            self._paused_at_layout = self._world.state.layout
        self._paused[key] = None
        self._paused_on.update(waits_on)

    def _feed_settled(self, feed: FeedState | None) -> None:
        if not self._paused:
            return
        concerned = self._paused_on if feed is None else self._paused_on & {feed}
        if self._paused_at_layout != self._world.state.layout or any(each.status == "live" for each in concerned):
            paused, self._paused, self._paused_on = self._paused, {}, set()
            for key in paused:
                self._add(key)

    async def _reconcile(self, key: Key, since: float) -> None:
        reconciler, statistics, began = self._reconciler, self._statistics, trio.current_time()
        value, selection = self._world.own_writes.at(key), self._targets.selection
        assert selection is not None
        if value is not None and key not in self._gone and not self._is_selected(key, value):
            return self._forget(key)
        context = Context(self._world, reconciler.name, partial(self._add, key))
        error: Exception | None = None
        with trio.CancelScope(shield=True) as stopping, trio.move_on_after(reconciler._timeout) as limit:
            self._passes.add(stopping)
            try:
                await self._call(key, value, context)
            except Exception as raised:
                error = raised
            finally:
                self._passes.remove(stopping)
                statistics.writes += context.writes
        if stopping.cancelled_caught:
            return None
        if limit.cancelled_caught:
            error = TimeoutError(f"the pass took over {format_duration(reconciler._timeout)}")
        result = self._succeeded(key, context) if error is None else self._failed(key, error)
        statistics.results["timeout" if limit.cancelled_caught else result] += 1
        statistics.waits.observe(began - since)
        statistics.durations.observe(trio.current_time() - began)
        return None

    def _is_selected(self, key: Key, value: Any) -> bool:
        selection = self._targets.selection
        table = None if selection is None else selection.table_of(key)
        return selection is not None and table is not None and selection.matches(table, value)

    async def _call(self, key: Key, value: Any, context: Context) -> None:
        on_gone = self._reconciler._on_gone
        if on_gone is None or (value is not None and key not in self._gone):
            await self._reconciler._function(key, context)
            return
        last = self._gone.get(key)
        try:
            await on_gone(key, last, context)
        except TerminalError:
            self._end_of_gone(key, last)
            raise
        if context._requeue_after == float("inf") and not context._requeue_with_backoff:
            self._end_of_gone(key, last)

    def _end_of_gone(self, key: Key, last: Any) -> None:
        if last is not None:
            self._gone.pop(key, None)
        if self._world.own_writes.at(key) is not None:  # a successor has its name
            self._add(key)

    def _succeeded(self, key: Key, context: Context) -> str:
        self._failures.pop(key, None)
        now, timed = trio.current_time(), context._requeue_after != float("inf")
        if context._requeue_with_backoff:
            self._queue.retry(key, now)
        elif not timed and self._world.own_writes.at(key) is None:
            self._queue.forget(key)
        else:
            self._queue.reset_backoff(key)
        if timed:
            self._queue.add_at(key, now + context._requeue_after)
        return "requeue" if timed or context._requeue_with_backoff else "success"

    def _failed(self, key: Key, error: Exception) -> str:
        not_live = self._world.state.not_live
        if _is_only(error, Stale | NotReady) and not_live:
            self._pause(key, list(not_live))
            return "paused"
        if _is_only(error, TerminalError):
            self._failure_log(key).record(error)
            self._failures.pop(key, None)
            self._queue.reset_backoff(key)
            return "terminal"
        self._queue.retry(key, trio.current_time())
        if _is_only(error, Conflict):
            log.debug("%s will try %s again: %s", self._reconciler.name, key, error)
            return "conflict"
        self._failure_log(key).record(error)
        return "error"

    def _failure_log(self, key: Key) -> FailureLog:
        if key not in self._failures and len(self._failures) < _FAILURE_LOGS:
            self._failures[key] = FailureLog(f"reconciler {self._reconciler.name} on {key}")
        return self._failures.get(key, self._other_failures)

    def _forget(self, key: Key) -> None:
        self._queue.forget(key)
        self._gone.pop(key, None)
        self._failures.pop(key, None)


def _is_only(error: BaseException, cls: Any) -> bool:
    """Whether it is of that class, or a group of nothing else."""
    if isinstance(error, BaseExceptionGroup):
        return all(_is_only(inner, cls) for inner in error.exceptions)
    return isinstance(error, cls)
