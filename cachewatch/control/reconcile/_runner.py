"""One reconciler at work: which keys a change concerns, their passes, and what follows from how each ends."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from typing import Any

import trio

from cachewatch.base import BadQuery, NotReady, Stale, format_duration
from cachewatch.cache import (
    SLICE,
    Added,
    Change,
    FeedState,
    Forgotten,
    Key,
    Query,
    Removed,
    Selection,
    State,
    Updated,
    feed_doubt,
    key_doubt,
)
from cachewatch.kubernetes import Object, ObjectKind
from cachewatch.reading import Watch
from cachewatch.store import Conflict, Record
from cachewatch.tasks import Backoff, FailureLog

from ._context import Context, World
from ._metrics import Statistics
from ._queue import Agenda
from ._reconciler import Reconciler, TerminalError, Trigger


class Targets:
    def __init__(self, reconciler: Reconciler, state: State) -> None:
        self._state = state
        self._query = reconciler._own.query
        self._related = [trigger.query for trigger in reconciler._related]
        self._layout = -1
        self._selection: Selection | None = None
        self._feeds: dict[tuple[str, str], list[FeedState] | None] = {}

    @property
    def selection(self) -> Selection | None:
        """The reconciler's own objects; None while the cache has no such kind."""
        if self._layout != self._state.layout:
            self._layout, self._feeds = self._state.layout, {}
            try:
                self._selection = Selection(self._state, self._query)
            except (NotReady, BadQuery):
                self._selection = None
        return self._selection

    def everything(self) -> Iterator[Key]:
        if (selection := self.selection) is not None:
            for partition in selection.partitions():
                yield from [row.key for row in selection.candidates(partition)]

    def keys(self, wanted: Key | str | Iterable[Key | str] | None, origin: Key | None = None) -> Iterator[Key]:
        """The keys in the reconciler's scope that are meant. A name is sought beside `origin`, else anywhere."""
        if wanted is None or (selection := self.selection) is None:
            return
        for each in [wanted] if isinstance(wanted, Key | str) else wanted:
            if isinstance(each, str):
                found = self._named(selection, each, origin)
            elif isinstance(each, Key):
                found = [self._spelled_out(selection, each)]
            else:
                raise TypeError(f"expected a Key or a name, got {each!r:.80}")
            yield from (key for key in found if selection.table_of(key) is not None)

    def owners(self, key: Key, value: Any, *, every: bool) -> Iterator[Key]:
        if isinstance(value, Record):
            for owner in value.owners:
                if every or owner.controller:
                    yield from self._selected(Key(key.source, owner.kind, "", owner.name))
        elif not isinstance(value, Object):
            raise TypeError(f"only records and Kubernetes objects have owners, and {key.kind} is neither")
        elif b'"ownerReferences"' in value.json and (selection := self.selection) is not None:
            for reference in value.metadata.owner_references:
                wanted = (reference.api_version.rpartition("/")[0], reference.kind)
                for table in selection.tables if every or reference.controller else ():
                    kind = table.kind
                    if isinstance(kind, ObjectKind) and (kind.api_version.rpartition("/")[0], kind.api_kind) == wanted:
                        scope = "" if "" in table.partitions else key.scope  # the owner's kind has no namespaces
                        yield from self._selected(Key(table.source.name, kind.name, scope, reference.name), key.source)

    def feeds(self, key: Key) -> list[FeedState] | None:
        """The feeds of the key's own kind and of the related ones; None while one of those kinds is unknown.

        Within the key's source only its scope counts, so that one stale model doesn't pause the others.
        """
        place = (key.source, key.scope)
        if self.selection is None:
            return None
        if place not in self._feeds:
            try:
                own = Selection(self._state, Query(key.kind, key.source, key.scope or None)).feeds()
                self._feeds[place] = own + [feed for query in self._related for feed in self._near(query, key)]
            except (NotReady, BadQuery):
                self._feeds[place] = None
        return self._feeds[place]

    def _near(self, query: Query, key: Key) -> list[FeedState]:
        feeds = Selection(self._state, query).feeds()
        if query.scope is not None or not key.scope or all(feed.source.name != key.source for feed in feeds):
            return feeds
        near = Selection(self._state, Query(query.kinds, query.source, key.scope)).feeds()
        return [feed for feed in feeds if feed.source.name != key.source] + near

    def _selected(self, key: Key, source: str | None = None) -> list[Key]:
        selection = self.selection
        return [key] if selection and source in (None, key.source) and selection.table_of(key) is not None else []

    @staticmethod
    def _spelled_out(selection: Selection, key: Key) -> Key:
        """The key under its kind's own name, where it was given an alias."""
        tables = (
            table for table in selection.tables if table.source.name == key.source and key.kind in table.kind.names
        )
        return next((key._replace(kind=table.kind.name) for table in tables), key)

    @staticmethod
    def _named(selection: Selection, name: str, origin: Key | None) -> list[Key]:
        if origin is not None and (beside := [t for t in selection.tables if t.source.name == origin.source]):
            scopes = ["" if "" in table.partitions else origin.scope for table in beside]
            return [Key(origin.source, t.kind.name, scope, name) for t, scope in zip(beside, scopes, strict=True)]
        return [partition.key(name) for partition in selection.partitions() if name in partition.rows]


_RESTART_MIN, _RESTART_MAX = 0.1, 30


class Intake:
    def __init__(self, reconciler: Reconciler, world: World, targets: Targets, agenda: Agenda) -> None:
        #: Last values that `on_gone` has yet to be given.
        self.gone: dict[Key, Any] = {}
        self._reconciler = reconciler
        self._world = world
        self._targets = targets
        self._agenda = agenda
        self._failures = FailureLog(f"waking the reconciler {reconciler.name}")
        self._token = trio.lowlevel.current_trio_token()

    def start(self, nursery: trio.Nursery) -> None:
        reconciler = self._reconciler
        for trigger in (reconciler._own, *reconciler._related):
            nursery.start_soon(self._keep_running, self._follow, trigger)
        for function in reconciler._background:
            nursery.start_soon(self._keep_running, function)
        nursery.start_soon(self._resync)

    def wake_from_any_thread(self, wanted: Key | str, after: float) -> None:
        def wake() -> None:
            for key in self._targets.keys(wanted):
                if after:
                    self._agenda.add_after(key, after)
                else:
                    self._agenda.add(key)

        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(wake)

    async def _keep_running(self, function: Callable[..., Awaitable[object]], *arguments: object) -> None:
        pauses = Backoff(_RESTART_MIN, _RESTART_MAX)
        while True:
            began = trio.current_time()
            try:
                await function(*arguments)
                return
            except Exception as error:  # the user's code, or a kind that an optional source has yet to bring
                self._failures.record(error)
            if trio.current_time() - began > _RESTART_MAX:
                pauses.reset()
            await trio.sleep(pauses.next_delay())

    async def _resync(self) -> None:
        periods = Backoff(self._reconciler._resync, self._reconciler._resync)
        while True:
            await trio.sleep(periods.next_delay())
            for count, key in enumerate(self._targets.everything(), 1):
                self._agenda.add(key, routine=True)
                if not count % SLICE:
                    await trio.lowlevel.checkpoint()

    async def _follow(self, trigger: Trigger) -> None:
        async with Watch[Any](self._world.engine, trigger.query) as changes:
            is_first_pass = True
            async for change in changes:
                try:
                    self._take_in(trigger, change, routine=is_first_pass and isinstance(change, Added))
                except Exception as error:  # the user's predicate or mapping: it costs this change alone
                    self._failures.record(error)
                is_first_pass = not changes.synced

    def _take_in(self, trigger: Trigger, change: Change[Any], *, routine: bool) -> None:
        is_own = trigger is self._reconciler._own
        if isinstance(change, Forgotten):  # it may well exist still, so no pass may take it for deleted
            if is_own:
                self._agenda.drop(change.key)
                self.gone.pop(change.key, None)
        elif trigger.when is not None and not trigger.when(change):
            pass
        elif is_own:
            if isinstance(change, Removed) and self._reconciler._on_gone and self._is_deletion(change):
                self.gone.setdefault(change.key, change.value)  # of several, only the first was reconciled
            self._agenda.add(change.key, routine=routine)
        else:
            for value in (change.old, change.new) if isinstance(change, Updated) else (change.value,):
                if trigger.keys is not None:
                    keys = self._targets.keys(trigger.keys(change.key, value, self._world.cache), change.key)
                else:
                    keys = self._targets.owners(change.key, value, every=trigger.owners == "all")
                for key in keys:
                    self._agenda.add(key, routine=routine)

    def _is_deletion(self, change: Removed[Any]) -> bool:
        """It may also have merely left the filter."""
        selection = self._targets.selection
        table = None if selection is None else selection.table_of(change.key)
        if selection is None or table is None or not selection.query.looks_at_values:
            return True
        now = self._world.own_writes.at(change.key)
        return now is None or table.kind.identity(now) != table.kind.identity(change.value)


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
        reconciler, agenda = self._reconciler, self._agenda
        reconciler._wake = self._intake.wake_from_any_thread
        self._statistics.keys = lambda: (len(agenda.queue), len(self._passes), len(agenda.paused))
        try:
            with self._world.engine.listen(agenda.feed_settled):
                async with trio.open_nursery() as nursery:
                    self._intake.start(nursery)
                    for _ in range(reconciler._workers):
                        nursery.start_soon(self._work)
                    try:
                        await agenda.keep_time()
                    finally:
                        self.end_passes(reconciler._shutdown_grace)
        finally:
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
        waits_on = [feed for feed in feeds or () if feed_doubt(feed)]
        if selection is None or table is None or feeds is None or waits_on:
            self._agenda.pause(key, waits_on)
            return False
        if key_doubt(table, key.scope, key.name, feeds):
            self._agenda.add_after(key, _UNDECODABLE_RECHECK)
            return False
        value = self._world.own_writes.at(key)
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
