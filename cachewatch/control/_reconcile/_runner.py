"""One reconciler at work: its workers, their passes, and what follows from how each ends."""

from __future__ import annotations

import logging
import math
from functools import partial
from typing import Any

import trio

from cachewatch.cache import Key, NotReady, Stale, format_duration
from cachewatch.pipeline import FailureLog
from cachewatch.store import Conflict

from ._agenda import Agenda
from ._context import Context
from ._intake import Intake
from ._metrics import Statistics
from ._reconciler import Reconciler, TerminalError
from ._targets import Targets
from ._world import World

log = logging.getLogger("cachewatch.reconciler")

#: Failures are logged per key, and thinned together for the keys beyond these.
_FAILURE_LOGS = 100
#: No change tells of the deletion of an object that the cache never held.
_UNDECODABLE_RECHECK = 1.0


class Runner:
    def __init__(self, reconciler: Reconciler, world: World, statistics: Statistics) -> None:
        self._reconciler = reconciler
        self._world = world
        self._statistics = statistics
        self._targets = Targets(reconciler, world.state)
        self._agenda = Agenda(world.state, reconciler._retry_rate)
        self._intake = Intake(reconciler, world, self._targets, self._agenda)
        self._passes: set[trio.CancelScope] = set()
        self._failures: dict[Key, FailureLog] = {}
        self._other_failures = FailureLog(f"reconciler {reconciler.name} on yet more keys")

    async def run(self) -> None:
        """Until cancelled. Passes under way then get their grace."""
        reconciler, agenda, listeners = self._reconciler, self._agenda, self._world.engine.listeners
        reconciler._wake = self._intake.wake_from_any_thread
        self._statistics.keys = lambda: (len(agenda.queue), len(self._passes), len(agenda.paused))
        listeners[agenda.feed_settled] = None
        try:
            async with trio.open_nursery() as nursery:
                self._intake.start(nursery)
                for _ in range(reconciler._workers):
                    nursery.start_soon(self._work)
                try:
                    await agenda.keep_time()
                finally:
                    self.end_passes(reconciler._shutdown_grace)
        finally:
            del listeners[agenda.feed_settled]
            reconciler._wake = self._statistics.keys = None

    def end_passes(self, grace: float) -> None:
        for scope in self._passes:
            scope.deadline = min(scope.deadline, trio.current_time() + grace)

    async def _work(self) -> None:
        while True:
            key, since = await self._agenda.take()
            try:
                if self._may_run(key):
                    await self._reconcile(key, since)
            finally:
                self._agenda.queue.done(key, trio.current_time())

    def _may_run(self, key: Key) -> bool:
        """If not, it is paused, put off or forgotten."""
        selection, feeds = self._targets.selection, self._targets.feeds(key)
        table = None if selection is None else selection.table_of(key)
        if selection is not None and table is None:  # its source has left the cache
            self._forget(key)
            return False
        waits_on = [feed for feed in feeds or () if feed.status != "live" or feed.in_batch]
        if selection is None or table is None or feeds is None or waits_on:
            self._agenda.pause(key, waits_on)
            return False
        value = self._world.own_writes.at(key)
        if value is None and any(key[1:] in feed.bad for feed in feeds):  # it exists, but would be read as deleted
            self._agenda.add_after(key, _UNDECODABLE_RECHECK)
            return False
        if value is not None and key not in self._intake.gone and not selection.matches(table, value):
            self._forget(key)
            return False
        return True

    async def _reconcile(self, key: Key, since: float) -> None:
        reconciler, statistics, began = self._reconciler, self._statistics, trio.current_time()
        context = Context(self._world, reconciler.name, partial(self._agenda.add, key))
        error: BaseException | None = None
        limit = trio.CancelScope(deadline=began + reconciler._timeout, shield=True)
        self._passes.add(limit)
        try:
            with limit:  # it takes its cancellation out of a group that holds errors too
                await self._call(key, context)
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as raised:  # SystemExit too
            if isinstance(raised, BaseExceptionGroup) and raised.subgroup(KeyboardInterrupt):
                raise
            error = raised
        finally:
            self._passes.remove(limit)
            statistics.writes += context.writes
        if limit.cancelled_caught and limit.deadline < began + reconciler._timeout:  # cut short by `end_passes`
            return
        if limit.cancelled_caught:
            error = TimeoutError(f"the pass took over {format_duration(reconciler._timeout)}")
        result = self._succeeded(key, context) if error is None else self._failed(key, context, error)
        statistics.results["timeout" if limit.cancelled_caught else result] += 1
        statistics.waits.observe(began - since)
        statistics.durations.observe(trio.current_time() - began)

    async def _call(self, key: Key, context: Context) -> None:
        on_gone, last = self._reconciler._on_gone, self._intake.gone.get(key)
        if on_gone is None or (last is None and self._world.own_writes.at(key) is not None):
            await self._reconciler._function(key, context)
            return
        try:
            await on_gone(key, last, context)
        except TerminalError:
            self._end_of_gone(key, last)
            raise
        if context._requeue_after == math.inf and not context._requeue_with_backoff:
            self._end_of_gone(key, last)

    def _end_of_gone(self, key: Key, last: Any) -> None:
        if last is not None:
            self._intake.gone.pop(key, None)
        if self._world.own_writes.at(key) is not None:  # a successor has its name
            self._agenda.add(key)

    def _succeeded(self, key: Key, context: Context) -> str:
        self._failures.pop(key, None)
        is_timed = context._requeue_after != math.inf
        if context._requeue_with_backoff:
            self._agenda.retry(key)
        elif not is_timed and self._world.own_writes.at(key) is None:
            self._agenda.queue.forget(key)
        else:
            self._agenda.queue.reset_backoff(key)
        if is_timed:
            self._agenda.add_after(key, context._requeue_after)
        return "requeue" if is_timed or context._requeue_with_backoff else "success"

    def _failed(self, key: Key, context: Context, error: BaseException) -> str:
        if _is_only(error, TerminalError):
            self._failure_log(key).record(error)
            self._failures.pop(key, None)
            self._agenda.queue.reset_backoff(key)
            return "terminal"
        is_stale = _is_only(error, Stale | NotReady)
        if is_stale and (waits_on := context._waits_on & self._world.state.not_live):
            self._agenda.pause(key, waits_on)
            return "paused"
        self._agenda.retry(key)
        if is_stale or _is_only(error, Conflict):
            log.debug("%s will try %s again: %s", self._reconciler.name, key, error)
            return "paused" if is_stale else "conflict"
        self._failure_log(key).record(error)
        return "error"

    def _failure_log(self, key: Key) -> FailureLog:
        if key not in self._failures and len(self._failures) < _FAILURE_LOGS:
            self._failures[key] = FailureLog(f"reconciler {self._reconciler.name} on {key}")
        return self._failures.get(key, self._other_failures)

    def _forget(self, key: Key) -> None:
        self._agenda.drop(key)
        self._intake.gone.pop(key, None)
        self._failures.pop(key, None)


def _is_only(error: BaseException, cls: Any) -> bool:
    """Whether it is of that class, or a group of nothing else."""
    if isinstance(error, BaseExceptionGroup):
        return all(_is_only(inner, cls) for inner in error.exceptions)
    return isinstance(error, cls)
