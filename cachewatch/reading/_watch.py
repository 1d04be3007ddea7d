"""Watches: the current state first, then the changes, merged per key if the reader falls behind."""

from __future__ import annotations

from collections import OrderedDict, deque
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any, Generic, Self, TypeVar

import trio

from cachewatch.base import BadQuery, Duration, NotReady, parse_duration
from cachewatch.cache import (
    SLICE,
    Added,
    Change,
    FeedState,
    Key,
    Query,
    Removed,
    Row,
    Selection,
    State,
    Updated,
    assess,
)
from cachewatch.pipeline import Engine

#: How far a reader may fall behind before its changes are merged.
BUFFER = 1000


class Backlog:
    """Unread changes. Merging bounds them by the entities that exist, plus those that the reader believes to."""

    def __init__(self) -> None:
        self._exact: deque[Change[Any]] = deque()
        self._merged: OrderedDict[Key, list[Change[Any]]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._exact) + len(self._merged)

    def add(self, change: Change[Any]) -> None:
        if len(self._exact) < BUFFER and not self._merged:
            self._exact.append(change)
            return
        unread = self._merged.setdefault(change.key, [])
        previous = unread.pop() if unread and isinstance(unread[-1], Added | Updated) else None
        if isinstance(previous, Added):
            if isinstance(change, Updated):
                unread.append(Added(change.key, change.new, change.revision))
        elif isinstance(previous, Updated) and isinstance(change, Updated):
            if previous.old != change.new:
                unread.append(Updated(change.key, previous.old, change.new, change.revision))
        else:
            unread.append(change)
        if not unread:
            del self._merged[change.key]

    def pop(self) -> Change[Any] | None:
        if not self._exact and self._merged:
            self._exact.extend(self._merged.popitem(last=False)[1])
        return self._exact.popleft() if self._exact else None


def as_selected(selection: Selection, change: Change[Any]) -> Change[Any] | None:
    """The change as a reader of the selection sees it: entering the filter is an addition, leaving it a removal."""
    table = selection.table_of(change.key)
    if table is None:
        return None
    if not selection.query.looks_at_values:
        return change
    if not isinstance(change, Updated):
        return change if selection.matches(table, change.value) else None
    if selection.matches(table, change.old):
        return change if selection.matches(table, change.new) else Removed(change.key, change.old, change.revision)
    return Added(change.key, change.new, change.revision) if selection.matches(table, change.new) else None


def _only_in(selection: Selection, other: Selection) -> list[Row]:
    if selection.scope == other.scope and selection.tables == other.tables:
        return []  # the usual case, once for each scope that a fleet brings
    name = selection.query.name or ""
    partitions = [partition for partition in selection.partitions() if other.table_of(partition.key(name)) is None]
    return [row for partition in partitions for row in selection.candidates(partition)]


class Subscription:
    """Starts once its selection is ready. The owner calls `refresh` between batches and `offer` with every change."""

    def __init__(self, state: State, query: Query) -> None:
        self._state = state
        self._query = query
        self.selection: Selection | None = None
        self.resolved = False  # whether the query means something in the cache as it stands
        self._layout = -1
        self.backlog = Backlog()
        self.error: Exception | None = None
        self._unsent: list[Row] = []  # the state at the start, last first
        self._initial: deque[Change[Any]] = deque()
        self._start_revision = 0

    @property
    def synced(self) -> bool:
        """Whether the reader has been given all of the state at the start."""
        return self.selection is not None and not self._unsent and not self._initial

    @property
    def has_news(self) -> bool:
        return bool(self._unsent or self._initial or self.backlog or self.error)

    def unread(self) -> int:
        """What is left of the state at the start counts as one."""
        return len(self.backlog) + bool(self._unsent or self._initial)

    def refresh(self) -> None:
        """Start if that is possible by now, or follow a name that has come to mean something else."""
        state, before = self._state, self.selection
        if before is not None and self._layout == state.layout:
            return
        self._layout = state.layout
        try:
            selection = Selection(state, self._query)
            if before is None:
                assess(state, selection)
        except (NotReady, BadQuery) as error:
            self.resolved = False
            if before is None and isinstance(error, BadQuery):
                self.error = error
            return
        self.resolved = True
        if before is None:
            self.selection, self._start_revision = selection, state.revision
            self._unsent = [row for partition in selection.partitions() for row in selection.candidates(partition)]
            self._unsent.reverse()
        else:
            self.offer([Removed(row.key, row.value, state.revision) for row in _only_in(before, selection)])
            self.selection = selection
            self.offer([Added(row.key, row.value, state.revision) for row in _only_in(selection, before)])

    def offer(self, changes: list[Change[Any]]) -> None:
        if self.selection is None or self.error is not None:
            return
        try:
            for change in changes:
                if (selected := as_selected(self.selection, change)) is not None:
                    self.backlog.add(selected)
        except Exception as error:  # the reader's own predicate: it ends this watch alone
            self.error = error

    def take(self) -> Change[Any] | None:
        """The next change. It gives None after a bounded amount of work, so ask again while `has_news`."""
        if self._unsent and not self._initial and self.selection is not None:
            rows = self.selection.matching(self._unsent[: -SLICE - 1 : -1])
            del self._unsent[-SLICE:]
            self._initial.extend(Added(row.key, row.value, self._start_revision) for row in rows)
        if self._initial:
            return self._initial.popleft()
        if self._unsent:
            return None
        change = self.backlog.pop()
        if change is None and self.error is not None:
            raise self.error
        return change


V = TypeVar("V")

#: A pass through a scheduler per change would cost more than the change did.
CHANGES_PER_TURN = 100


class BaseWatch:
    def __init__(self, engine: Engine, query: Query) -> None:
        self._engine = engine
        self._subscription = Subscription(engine.state, query)
        self._entered = self._open = False
        self._taken = 0
        self._listening = ExitStack()

    @property
    def synced(self) -> bool:
        """Whether all of the state at the start has been read."""
        return self._subscription.synced

    @property
    def stale(self) -> bool:
        """Whether a feed that the watch depends on is not live, so that changes may be late."""
        state, selection = self._engine.state, self._subscription.selection
        with state.lock:
            if selection is None or not self._subscription.resolved:
                return True
            return bool(state.not_live) and any(feed.status != "live" for feed in selection.feeds())

    def _wake(self) -> None:
        raise NotImplementedError

    def _subscribe(self) -> None:
        engine = self._engine
        with engine.state.lock:
            if self._entered:
                raise RuntimeError("a watch can be entered only once; make another with watch()")
            self._subscription.refresh()
            if self._subscription.error is not None:
                raise self._subscription.error
            self._entered = self._open = True
            self._listening.enter_context(engine.listen(self._refresh, unread=self._subscription.unread))
            self._observe()

    def _unsubscribe(self) -> None:
        engine = self._engine
        with engine.state.lock:
            self._open = False
            self._listening.close()
            self._wake()

    def _must_wait(self) -> bool:
        """After a `take` that gave nothing: whether there is nothing to do until woken."""
        if self._subscription.has_news:
            return False
        if self._engine.closed:
            raise self._engine.closed_error()
        return True

    def _observe(self) -> None:
        """Listen only once started: with no observer, a first sync makes no change objects at all."""
        if self._subscription.selection is not None:
            self._listening.enter_context(self._engine.listen(changed=self._offer))

    def _offer(self, changes: list[Change[Any]]) -> None:
        self._subscription.offer(changes)
        if self._subscription.has_news:
            self._wake()

    def _refresh(self, feed: FeedState | None) -> None:
        started = self._subscription.selection is not None
        self._subscription.refresh()
        if not started:
            self._observe()
        if self._subscription.has_news or self._engine.closed:
            self._wake()


class Watch(BaseWatch, Generic[V]):
    """The current state as `Added` changes, then every later change. Use it with `async with`, then `async for`.

    Nothing comes until the selection is ready. A reader that falls behind gets its changes merged per key.
    Cancelling a read loses nothing.
    """

    def __init__(self, engine: Engine, query: Query) -> None:
        super().__init__(engine, query)
        self._news = trio.lowlevel.ParkingLot()

    async def __aenter__(self) -> Self:
        await trio.lowlevel.checkpoint()
        self._subscribe()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._unsubscribe()

    def __aiter__(self) -> Self:
        if not self._open:
            raise RuntimeError("enter the watch first: `async with cache.watch(...) as changes`")
        return self

    async def __anext__(self) -> Change[V]:
        self._taken += 1
        if self._taken % CHANGES_PER_TURN:
            await trio.lowlevel.checkpoint_if_cancelled()
        else:
            await trio.lowlevel.checkpoint()
        while self._open:
            if (change := self._subscription.take()) is not None:
                return change
            if self._must_wait():
                await self._news.park()
            else:
                await trio.lowlevel.checkpoint()
        raise StopAsyncIteration

    def _wake(self) -> None:
        self._news.unpark_all()


class ThreadWatch(BaseWatch, Generic[V]):
    """As `Watch`, for `with` and `for`, or under asyncio for `async with` and `async for`.

    `close` ends the iteration from any thread.
    """

    def __init__(self, engine: Engine, query: Query) -> None:
        super().__init__(engine, query)
        self._sleepers: list[Future[None]] = []

    def next(self, timeout: Duration | None = None) -> Change[V] | None:
        """The next change; None if the watch is closed, or none comes within the timeout."""
        seconds = None if timeout is None else parse_duration(timeout, "timeout", allow_zero=True)
        clock = self._engine.state.clock
        deadline = None if seconds is None else clock() + seconds
        while isinstance(result := self._poll(), Future):
            try:
                result.result(None if deadline is None else max(0.0, deadline - clock()))
            except TimeoutError:
                result.cancel()
                return None
        return result

    def close(self) -> None:
        self._unsubscribe()

    def __enter__(self) -> Self:
        self._subscribe()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Change[V]:
        if (change := self.next()) is None:
            raise StopIteration
        return change

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Change[V]:
        import asyncio

        self._taken += 1
        if not self._taken % CHANGES_PER_TURN:
            await asyncio.sleep(0)
        while isinstance(result := self._poll(), Future):
            await asyncio.wrap_future(result)
        if result is None:
            raise StopAsyncIteration
        return result

    def _poll(self) -> Change[V] | Future[None] | None:
        """A change, something to wait on before asking again, or None once closed."""
        if not self._entered:
            raise RuntimeError("enter the watch first: `with handle.watch(...) as changes`")
        with self._engine.state.lock:
            if not self._open:
                return None
            if (change := self._subscription.take()) is not None:
                return change
            sleeper: Future[None] = Future()
            if self._must_wait():
                self._sleepers = [*(other for other in self._sleepers if not other.done()), sleeper]
            else:
                sleeper.set_result(None)
            return sleeper

    def _wake(self) -> None:
        sleepers, self._sleepers = self._sleepers, []
        for sleeper in sleepers:
            if sleeper.set_running_or_notify_cancel():
                sleeper.set_result(None)
