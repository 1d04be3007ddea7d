"""Reconcilers at work: the passes over a key and how they end, who leads, and the report of it."""

from __future__ import annotations

import heapq
import logging
import math
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal, cast

import attrs
import trio

from cachewatch.base import (
    BadQuery,
    ConfigError,
    NotReady,
    Stale,
    format_duration,
    leaves,
    some_of,
)
from cachewatch.cache import (
    Key,
    Query,
    Selection,
    Unknown,
    feed_doubt,
    key_doubt,
)
from cachewatch.reading import Cache, WaitTimeout, engine_of
from cachewatch.store import Conflict, Store
from cachewatch.tasks import FailureLog, open_background, wall_time

from .._election import Candidacy, Election
from ._context import PassContext, Shared
from ._own_writes import Unknowable
from ._queue import Failure, Scheduler
from ._reconciler import Definition, Statistics, TerminalError
from ._waker import Observer, Targets, Waker

log = logging.getLogger("cachewatch.reconciler")


#: Failures are logged per key, and thinned together for the keys beyond these.
_FAILURE_LOGS = 100
#: No change need tell of the end of a doubt, as when an object that the cache never held is deleted.
_UNKNOWN_RECHECK = 1.0

#: Seconds between two reports that the cache has still not synced.
_SYNC_PATIENCE = 120
_MOST_REASONS = 10


@attrs.frozen
class FailingKey:
    source: str
    kind: str
    scope: str
    name: str
    error: str
    failures: int
    since: datetime
    #: "running", "waiting" for a worker, "held" for live data, "scheduled", or "terminal": only a change will wake it.
    state: str
    next_try: datetime | None


@attrs.frozen
class Report:
    """What `cachewatch reconcilers` says of one. The counts are None unless it runs here: elsewhere they may be any."""

    name: str
    kind: str
    state: Literal["starting", "standby", "running"]
    #: Why it does not run here.
    reason: str | None = None
    waiting: int | None = None
    running: int | None = None
    scheduled: int | None = None
    held: int | None = None
    held_for: list[str] = attrs.Factory(list)
    failing: int | None = None
    failing_keys: list[FailingKey] = attrs.Factory(list)


class Runner:
    """One reconciler for one term as leader."""

    def __init__(self, reconciler: Definition, shared: Shared, statistics: Statistics, observe: Observer) -> None:
        self._observe = observe
        self._reconciler = reconciler
        self._shared = shared
        self._statistics = statistics
        self._targets = Targets(reconciler, shared.state)
        self._scheduler = Scheduler(shared.state, reconciler.retry_rate)
        self._waker = Waker(reconciler, shared, self._targets, self._scheduler, observe)
        self._passes: set[trio.CancelScope] = set()
        self._failure_logs: dict[Key, FailureLog] = {}
        self._shared_failure_log = FailureLog(f"reconciler {reconciler.name} on yet more keys")

    async def run(self) -> None:
        """Until cancelled. Passes under way then get their grace."""
        reconciler, scheduler = self._reconciler, self._scheduler
        reconciler.wake = self._waker.wake_from_any_thread
        self._statistics.keys = lambda: (len(scheduler.queue), len(self._passes), len(scheduler.paused))
        try:
            with self._shared.engine.listen(scheduler.feed_settled):
                async with trio.open_nursery() as nursery:
                    self._waker.start(nursery)
                    for _ in range(reconciler.workers):
                        nursery.start_soon(self._work)
                    try:
                        await scheduler.keep_time()
                    finally:
                        self.end_passes(reconciler.shutdown_grace)
        finally:
            reconciler.wake = self._statistics.keys = None

    def end_passes(self, grace: float) -> None:
        for scope in self._passes:
            scope.deadline = min(scope.deadline, trio.current_time() + grace)

    def report(self, limit: int) -> Report:
        """With the `limit` keys that have been failing longest."""
        reconciler, scheduler, queue = self._reconciler, self._scheduler, self._scheduler.queue
        offset = wall_time() - trio.current_time()

        def failing(failure: Failure) -> FailingKey:
            state, due = scheduler.state_of(failure.key), queue.due(failure.key)
            next_try = datetime.fromtimestamp(due + offset, UTC) if due is not None and state == "scheduled" else None
            since = datetime.fromtimestamp(failure.since, UTC)
            return FailingKey(*failure.key, failure.error, failure.count, since, state, next_try)

        oldest = heapq.nsmallest(limit, scheduler.failures.described.values(), key=lambda each: (each.since, each.key))
        return Report(
            reconciler.name,
            reconciler.own.query.describe(),
            "running",
            waiting=len(queue),
            running=len(queue.running),
            scheduled=queue.scheduled,
            held=len(scheduler.paused),
            held_for=scheduler.held_for()[:_MOST_REASONS],
            failing=len(scheduler.failures.keys),
            failing_keys=[*map(failing, oldest)],
        )

    async def _work(self) -> None:
        while True:
            key, since = await self._scheduler.take()
            try:
                if self._may_run(key):
                    await self._reconcile(key, since)
            finally:
                self._scheduler.queue.done(key, trio.current_time())

    def _may_run(self, key: Key) -> bool:
        """If not, it is paused, put off or forgotten."""
        selection, feeds = self._targets.selection, self._targets.feeds(key)
        table = None if selection is None else selection.table_of(key)
        if selection is not None and table is None:  # its source has left the cache
            self._forget(key)
            return False
        waits_on = [feed for feed in feeds or () if feed_doubt(feed)]
        if selection is None or table is None or feeds is None or waits_on:
            self._scheduler.pause(key, waits_on)
            return False
        value = self._shared.own_writes.at(key)
        verdict = value is None or key in self._waker.gone or selection.verdict(table, value, key.scope)
        doubt = key_doubt(table, key.scope, key.name, feeds)
        if doubt or not isinstance(verdict, bool):
            reason = doubt or cast(Unknown, verdict).reason
            self._scheduler.failures.record(key, Unknowable(f"it gets no pass: {reason}"), terminal=False)
            self._scheduler.add_after(key, _UNKNOWN_RECHECK)
            return False
        if not verdict:
            self._forget(key)
        return verdict

    async def _reconcile(self, key: Key, since: float) -> None:
        reconciler, statistics, began = self._reconciler, self._statistics, trio.current_time()
        context = PassContext(self._shared, reconciler.name, partial(self._scheduler.add, key), reconciler.own.query)
        error: BaseException | None = None
        limit = trio.CancelScope(deadline=began + reconciler.timeout, shield=True)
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
        if limit.cancelled_caught and limit.deadline < began + reconciler.timeout:  # cut short by `end_passes`
            return
        if limit.cancelled_caught:
            error = TimeoutError(f"the pass took over {format_duration(reconciler.timeout)}")
        result = self._succeeded(key, context) if error is None else self._failed(key, context, error)
        statistics.results["timeout" if limit.cancelled_caught else result] += 1
        statistics.waits.observe(began - since)
        statistics.durations.observe(trio.current_time() - began)
        self._observe(reconciler.name, key, error)

    async def _call(self, key: Key, context: PassContext) -> None:
        on_gone, last = self._reconciler.on_gone, self._waker.gone.get(key)
        if on_gone is None or (last is None and self._shared.own_writes.at(key) is not None):
            await self._reconciler.function(key, context)
            return
        try:
            typed = self._shared.own_writes.as_asked(self._reconciler.own.query, key, last)
        except Unknowable:
            typed = None
        try:
            await on_gone(key, typed, context)
        except TerminalError:
            self._end_of_gone(key, last)
            raise
        if context.requests() == (math.inf, False):
            self._end_of_gone(key, last)

    def _end_of_gone(self, key: Key, last: Any) -> None:
        if last is not None:
            self._waker.gone.pop(key, None)
        if self._shared.own_writes.at(key) is not None:  # a successor has its name
            self._scheduler.add(key)

    def _succeeded(self, key: Key, context: PassContext) -> str:
        self._failure_logs.pop(key, None)
        self._scheduler.failures.clear(key)
        after, with_backoff = context.requests()
        is_timed = after != math.inf
        if with_backoff:
            self._scheduler.retry(key)
        elif not is_timed and self._shared.own_writes.at(key) is None:
            self._scheduler.queue.forget(key)
        else:
            self._scheduler.queue.reset_backoff(key)
        if is_timed:
            self._scheduler.add_after(key, after)
        return "requeue" if is_timed or with_backoff else "success"

    def _failed(self, key: Key, context: PassContext, error: BaseException) -> str:
        if _is_only(error, TerminalError):
            self._failure_log(key).record(error)
            self._failure_logs.pop(key, None)
            self._scheduler.queue.reset_backoff(key)
            self._scheduler.failures.record(key, error, terminal=True)
            if self._shared.own_writes.at(key) is None:
                self._scheduler.failures.clear_terminal(key)
            return "terminal"
        is_stale = _is_only(error, Stale | NotReady)
        if is_stale and (waits_on := context.refused_by() & self._shared.state.not_live):
            self._scheduler.pause(key, waits_on)
            return "paused"
        self._scheduler.retry(key)
        self._scheduler.failures.record(key, error, terminal=False)
        if _is_only(error, Unknowable):  # no feed's health shows why
            self._failure_log(key).record(error)
        if is_stale or _is_only(error, Conflict):
            log.debug("%s will try %s again: %s", self._reconciler.name, key, error)
            return "paused" if is_stale else "conflict"
        self._failure_log(key).record(error)
        return "error"

    def _failure_log(self, key: Key) -> FailureLog:
        if key not in self._failure_logs and len(self._failure_logs) < _FAILURE_LOGS:
            self._failure_logs[key] = FailureLog(f"reconciler {self._reconciler.name} on {key}")
        return self._failure_logs.get(key, self._shared_failure_log)

    def _forget(self, key: Key) -> None:
        self._scheduler.drop(key)
        self._waker.gone.pop(key, None)
        self._failure_logs.pop(key, None)


def _is_only(error: BaseException, cls: Any) -> bool:
    """Whether it is of that class, or a group of nothing else."""
    return all(isinstance(leaf, cls) for leaf in leaves(error))


class Reconcilers:
    """All those of a `Control`."""

    def __init__(self) -> None:
        self._by_name: dict[str, Definition] = {}
        #: By name, while they run or stand by.
        self.statistics: dict[str, Statistics] = {}
        #: For tests.
        self.observe: Observer = lambda name, key, error: None
        self._leadership: _Leadership | None = None
        self.candidacy: Candidacy | None = None

    def add(self, reconciler: Definition) -> None:
        if reconciler.name in self._by_name:
            raise ConfigError("name", f'two reconcilers are named "{reconciler.name}"; give one a name=')
        self._by_name[reconciler.name] = reconciler

    def queries(self) -> dict[str, list[Query]]:
        """What wakes each of them, by its name."""
        return {name: [i.query for i in (each.own, *each.related)] for name, each in self._by_name.items()}

    def reports(self, cache: Cache, limit: int) -> list[Report]:
        if self._leadership is not None and self._leadership.runners:
            return [runner.report(limit) for runner in self._leadership.runners]
        kinds = {name: each.own.query.describe() for name, each in self._by_name.items()}
        if self._leadership is not None:
            return [Report(name, kind, "standby", "this process is not the leader") for name, kind in kinds.items()]
        behind = sorted(feed.describe() for feed in engine_of(cache).state.not_live if feed.required)
        reason = "the cache has not synced" + (f": {some_of(behind)}" if behind else "")
        return [Report(name, kind, "starting", reason) for name, kind in kinds.items()]

    async def run(self, cache: Cache, store: Store) -> None:
        """Until cancelled. Raises `ConfigError` for a kind, source or filter that the cache can never have."""
        if not self._by_name:
            return
        shared, statistics = Shared(cache, store), {name: Statistics() for name in self._by_name}
        election = None if self.candidacy is None else self.candidacy.election(shared.engine, store)
        self.statistics = statistics
        try:
            with shared.engine.listen(shared.own_writes.feed_settled):
                await _wait_for_gate(cache)
                self._check_queries(shared)
                reconcilers = [(each, statistics[name]) for name, each in self._by_name.items()]
                self._leadership = _Leadership(shared, reconcilers, self.observe)
                await self._leadership.run(election)
        finally:
            self.statistics, self._leadership = {}, None

    def _check_queries(self, shared: Shared) -> None:
        may_learn_more = any(not feed.readable for feed in shared.state.not_live)
        for name, queries in self.queries().items():
            for query in queries:
                try:
                    Selection(shared.state, query)
                except NotReady:
                    continue
                except BadQuery as error:  # a scope may yet come, and health shows that it hasn't
                    if error.parameter != "scope" and not (may_learn_more and error.parameter == "kind"):
                        raise ConfigError(f"reconciler {name}", str(error)) from None


class _Leadership:
    """On shutdown, passes get their grace while the lease is still renewed. If it is lost, they get none."""

    def __init__(self, shared: Shared, reconcilers: list[tuple[Definition, Statistics]], observe: Observer) -> None:
        #: Those of this term as leader.
        self.runners: list[Runner] = []
        self._observe = observe
        self._shared = shared
        self._reconcilers = reconcilers
        self._campaign = trio.CancelScope(shield=True)
        self._working: trio.CancelScope | None = None
        self._stopping = False

    async def run(self, election: Election | None) -> None:
        async with open_background() as nursery:
            nursery.start_soon(self._stand, election)
            try:
                await trio.sleep_forever()
            finally:
                self._stopping = True
                (self._working or self._campaign).cancel()

    async def _stand(self, election: Election | None) -> None:
        with self._campaign:
            while not self._stopping:
                await (self._work() if election is None else election.lead(self._work))

    async def _work(self) -> None:
        runners = [Runner(each, self._shared, statistics, self._observe) for each, statistics in self._reconcilers]

        async def end_passes_if_deposed() -> None:
            try:
                await trio.sleep_forever()
            finally:
                for runner in runners:
                    runner.end_passes(0)

        log.info("starting the reconcilers: %s", ", ".join(reconciler.name for reconciler, _ in self._reconcilers))
        try:
            async with open_background() as term:
                term.start_soon(end_passes_if_deposed)
                async with trio.open_nursery() as nursery:
                    self._working, self.runners = nursery.cancel_scope, runners
                    for runner in runners:
                        nursery.start_soon(runner.run)
        finally:
            self._working, self.runners = None, []


async def _wait_for_gate(cache: Cache) -> None:
    while True:
        try:
            return await cache.ready(timeout=_SYNC_PATIENCE)
        except WaitTimeout as error:
            log.error("the reconcilers have not started, since the cache has not synced: %s", error)
