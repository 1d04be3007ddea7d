"""Watches: the current state first, then the changes, merged per key if the reader falls behind."""

from __future__ import annotations

import math
import threading
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Generic, Self, TypeAlias, TypeVar

import trio

from cachewatch.base import BadQuery, Duration, NotReady, parse_duration
from cachewatch.cache import (
    Added,
    Change,
    FeedState,
    Key,
    Query,
    Removed,
    Row,
    Selection,
    State,
    Turn,
    TypedChanges,
    Updated,
    assess,
    schemas_are_coming,
    weigh_change,
)
from cachewatch.pipeline import Engine

from ._sieve import Sieve

#: How far a reader may fall behind before its changes are merged: in changes, and in bytes.
BUFFER = 1000
BUFFER_SIZE = 2**20

V = TypeVar("V")
T = TypeVar("T")


class Backlog:
    """Unread changes. Merging bounds them by the entities that exist, plus those that the reader believes to."""

    def __init__(self) -> None:
        self._exact: deque[tuple[Change[Any], int]] = deque()  # each with its size
        self._size = 0
        self._merged: OrderedDict[Key, list[Change[Any]]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._exact) + len(self._merged)

    def add(self, change: Change[Any]) -> None:
        if len(self._exact) < BUFFER and self._size < BUFFER_SIZE and not self._merged:
            size = weigh_change(change) if self._exact else 0  # a reader that keeps up pays for no weighing
            self._exact.append((change, size))
            self._size += size
            return
        unread = self._merged.setdefault(change.key, [])
        previous = unread.pop() if unread and isinstance(unread[-1], Added | Updated) else None
        if isinstance(previous, Added):
            if isinstance(change, Updated):
                unread.append(Added(change.key, change.new, change.revision, time=change.time))
        elif isinstance(previous, Updated) and isinstance(change, Updated):
            if previous.old != change.new:
                unread.append(Updated(change.key, previous.old, change.new, change.revision, time=change.time))
        else:
            unread.append(change)
        if not unread:
            del self._merged[change.key]

    def pop(self) -> Change[Any] | None:
        if not self._exact and self._merged:
            self._exact.extend((change, 0) for change in self._merged.popitem(last=False)[1])
        if not self._exact:
            return None
        change, size = self._exact.popleft()
        self._size -= size
        return change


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
        self._timed = query.uses_time
        self.sieve = Sieve(timed=self._timed)
        self._recheck: Iterator[Change[Any] | None] | None = None
        #: When time alone may have changed what is selected.
        self.due_at = math.inf

    @property
    def synced(self) -> bool:
        """Whether the reader has been given all of the state at the start."""
        return self.selection is not None and not self._unsent and not self._initial

    @property
    def has_news(self) -> bool:
        news = self._unsent or self._initial or self.backlog or self.error
        return bool(news) or (self._timed and self._state.clock() >= self.due_at)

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
            if before is None and isinstance(error, BadQuery) and not schemas_are_coming(state, self._query):
                self.error = error
            return
        if before is None and schemas_are_coming(state, self._query):
            return
        self.resolved = True
        if before is None:
            self.selection, self._start_revision = selection, state.revision
            self._unsent = [row for partition in selection.partitions() for row in selection.candidates(partition)]
            self._unsent.reverse()
            self.due_at = state.clock() + self.sieve.interval if self._timed else math.inf
        else:
            self.offer([Removed(row.key, row.value, state.revision) for row in _only_in(before, selection)])
            self.selection = selection
            self.offer([Added(row.key, row.value, state.revision) for row in _only_in(selection, before)])

    def offer(self, changes: list[Change[Any]]) -> None:
        if self.selection is None or self.error is not None:
            return
        try:
            for change in changes:
                if (selected := self.sieve.sift(self.selection, change)) is not None:
                    self.backlog.add(selected)
        except Exception as error:  # the reader's own predicate can end this watch, and no other
            self.error = error

    def take(self) -> Change[Any] | None:
        """The next change. It gives None after a bounded amount of work, so ask again while `has_news`."""
        if self._unsent and not self._initial and self.selection is not None:
            self._sift_initial(self.selection)
        if self._initial:
            return self._initial.popleft()
        if self._unsent:
            return None
        if self._timed and self.selection is not None and not self.backlog and self._state.clock() >= self.due_at:
            self._look_again(self.selection)
        change = self.backlog.pop()
        if change is None and self.error is not None:
            raise self.error
        return change

    def _sift_initial(self, selection: Selection) -> None:
        turn = Turn(selection)
        while self._unsent:
            row = self._unsent.pop()
            added = Added(row.key, row.value, self._start_revision)
            if not selection.filters_values or self.sieve.admits(selection, added, row.is_current):
                self._initial.append(added)
            if turn.is_over():
                return

    def _look_again(self, selection: Selection) -> None:
        self._recheck = self._recheck or self.sieve.look_again(selection, lambda: self._state.revision)
        turn = Turn(selection)
        for change in self._recheck:
            if change is not None:
                self.backlog.add(change)
            if turn.is_over():
                return
        self._recheck, self.due_at = None, self._state.clock() + self.sieve.interval


class BaseWatch(Generic[T]):
    """A reader's life in a cache, and the one way to wake it: under Trio or asyncio, or on a plain thread.

    Subclasses work out the events, always with the cache's lock held, and call `_wake` when there may be news.
    """

    #: A pass through a scheduler per event would cost more than a change does.
    _EVENTS_PER_TURN = 100

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._listening = ExitStack()
        self._entered = self._open = False
        self._taken = 0
        self._sleepers: dict[Callable[[], object], None] = {}

    def _start(self) -> None:
        """Listen to the engine, or raise if there is nothing to watch."""
        raise NotImplementedError

    def _take(self) -> T | None:
        """The next event, or None after a bounded amount of work. Call `_close` if there will be no more."""
        raise NotImplementedError

    def _has_more(self) -> bool:
        """After a `_take` that gave nothing: whether another would get further."""
        raise NotImplementedError

    def _patience(self) -> float:
        """Seconds after which there may be news without a `_wake`."""
        return math.inf

    def _enter(self) -> None:
        with self._engine.state.lock:
            if self._entered:
                raise RuntimeError("a watch can be entered only once; make another")
            self._start()
            self._entered = self._open = True

    def _close(self) -> None:
        with self._engine.state.lock:
            self._open = False
            self._listening.close()
            self._wake()

    def _wake(self) -> None:
        while self._sleepers:
            with suppress(RuntimeError):  # the reader's loop has ended
                self._sleepers.popitem()[0]()

    def _is_over(self) -> bool:
        if not self._entered:
            raise RuntimeError("enter the watch first, with `with` or `async with`")
        return not self._open

    def _sleep(self, wake: Callable[[], object]) -> None:
        """After a `_take` that gave nothing: have `wake` called once, as soon as another is worth while."""
        if self._has_more():
            wake()
        elif self._engine.closed:
            raise self._engine.closed_error()
        else:
            self._sleepers[wake] = None

    def _block(self, seconds: float | None) -> T | None:
        """On a plain thread: the next event, or None at the end or after so long."""
        state = self._engine.state
        deadline = math.inf if seconds is None else state.clock() + seconds
        while True:
            with state.lock:
                if (event := self._take() if self._open else None) is not None or self._is_over():
                    return event
                news = threading.Event()
                self._sleep(news.set)
                left, patience = deadline - state.clock(), self._patience()
            if not news.wait(min(left, patience, threading.TIMEOUT_MAX)):
                with state.lock:
                    self._sleepers.pop(news.set, None)
                if left <= patience:
                    return None

    async def __aenter__(self) -> Self:
        await _give_a_turn()
        self._enter()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        lock, in_trio = self._engine.state.lock, trio.lowlevel.in_trio_task()
        self._taken += 1
        if not self._taken % self._EVENTS_PER_TURN:
            await _give_a_turn()
        elif in_trio:
            await trio.lowlevel.checkpoint_if_cancelled()
        while True:
            with lock:
                if self._open and (event := self._take()) is not None:
                    return event
                if self._is_over():
                    raise StopAsyncIteration
                wake, wait = _trio_alarm() if in_trio else _asyncio_alarm()
                self._sleep(wake)
                patience = self._patience()
            try:
                await (wait() if patience == math.inf else _at_most(patience, wait))
            finally:
                with lock:
                    self._sleepers.pop(wake, None)


#: A call for any thread, and a way to wait for it that always gives other tasks a turn.
_Alarm: TypeAlias = tuple[Callable[[], object], Callable[[], Awaitable[object]]]


def _trio_alarm() -> _Alarm:
    event, token, thread = trio.Event(), trio.lowlevel.current_trio_token(), threading.get_ident()
    return lambda: event.set() if threading.get_ident() == thread else token.run_sync_soon(event.set), event.wait


def _asyncio_alarm() -> _Alarm:
    import asyncio  # only its users pay for the import

    event = asyncio.Event()
    return partial(asyncio.get_running_loop().call_soon_threadsafe, event.set), event.wait


async def _at_most(seconds: float, wait: Callable[[], Awaitable[object]]) -> None:
    if trio.lowlevel.in_trio_task():
        with trio.move_on_after(seconds):
            await wait()
    else:
        import asyncio

        with suppress(TimeoutError):
            await asyncio.wait_for(wait(), seconds)


async def _give_a_turn() -> None:
    if trio.lowlevel.in_trio_task():
        await trio.lowlevel.checkpoint()
    else:
        import asyncio

        await asyncio.sleep(0)


class AnyThreadWatch(BaseWatch[T]):
    """Also for `with` and `for`."""

    def close(self) -> None:
        """End the iteration. Any thread may call it, and more than once."""
        self._close()

    def __enter__(self) -> Self:
        self._enter()
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if (event := self._block(None)) is None:
            raise StopIteration
        return event


class _ChangeWatch(BaseWatch[Change[V]]):
    def __init__(self, engine: Engine, query: Query, *, converts: bool = True) -> None:
        super().__init__(engine)
        self._query = query
        self._subscription = Subscription(engine.state, query)
        self._takes_changes = False
        self._typed = TypedChanges(query.kinds if converts else ())

    async def __aenter__(self) -> Self:
        await self._engine.learn(self._query)
        return await super().__aenter__()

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

    @property
    def incomplete(self) -> tuple[str, ...]:
        """As for a list: what may be missing from the changes so far, or not be as they say."""
        with self._engine.state.lock:
            selection = self._subscription.selection
            return () if selection is None else self._subscription.sieve.incomplete(selection, self._typed.unknown)

    def _patience(self) -> float:
        return max(0.0, self._subscription.due_at - self._engine.state.clock())

    def _start(self) -> None:
        self._refresh(None)
        if self._subscription.error is not None:
            raise self._subscription.error
        self._listening.enter_context(self._engine.listen(self._refresh, unread=self._subscription.unread))

    def _take(self) -> Change[V] | None:
        change = self._subscription.take()
        return None if change is None else self._typed.convert(self._subscription.selection, change)

    def _has_more(self) -> bool:
        return self._subscription.has_news

    def _refresh(self, feed: FeedState | None) -> None:
        self._subscription.refresh()
        if not self._takes_changes and self._subscription.selection is not None:
            self._takes_changes = True  # only now, so that a first sync makes no change objects at all
            self._listening.enter_context(self._engine.listen(changed=self._offer))
        if self._subscription.has_news or self._engine.closed or self._patience() < math.inf:
            self._wake()

    def _offer(self, changes: list[Change[Any]]) -> None:
        self._subscription.offer(changes)
        if self._subscription.has_news:
            self._wake()


class Watch(_ChangeWatch[V]):
    """The current state as `Added` changes, then every later change. Use it with `async with`, then `async for`.

    Nothing comes until the selection is ready. A reader that falls behind gets its changes merged per key.
    Cancelling a read loses nothing.
    """


class ThreadWatch(_ChangeWatch[V], AnyThreadWatch[Change[V]]):
    """As `Watch`, for `with` and `for`, or under asyncio for `async with` and `async for`.

    `close` ends the iteration from any thread.
    """

    def next(self, timeout: Duration | None = None) -> Change[V] | None:
        """The next change; None if the watch is closed, or none comes within the timeout."""
        return self._block(None if timeout is None else parse_duration(timeout, "timeout", allow_zero=True))
