"""What the watchers of views share: a tracker works out the events, between batches, and a watcher hands them over."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import trio

from cachewatch.cache import Change, FeedState
from cachewatch.pipeline import Engine
from cachewatch.reading import AnyThreadWatch

T = TypeVar("T")


class Tracker(Generic[T]):
    """Works out one watcher's events. Every call is made with the cache's lock held."""

    #: Told of every change, if it is set.
    note: Callable[[list[Change[Any]]], None] | None = None
    ended = False

    def start(self) -> None:
        """Raise if there is nothing to watch."""

    def look(self) -> bool:
        """Catch up with the cache for a short while, and say whether there is more to do right now."""
        raise NotImplementedError

    def has_event(self) -> bool:
        raise NotImplementedError

    def take(self) -> T:
        raise NotImplementedError

    def is_stale(self) -> bool:
        raise NotImplementedError


class Watcher(AnyThreadWatch[T]):
    """The present state, then each later one.

    Use `async with` and `async for` in Trio or asyncio, or `with` and `for` on a thread other than the cache's.
    Entering raises what the matching read would.

    Events come only from live data, between whole batches. Unread ones merge, and cancelling a read loses nothing. The
    iteration ends when the watched entity or its model goes, when the block is left, or on `close()` from any thread.
    It raises `Closed` if the cache ends.
    """

    _EVENTS_PER_TURN = 1  # each may take a slice of work

    def __init__(self, engine: Engine, tracker: Tracker[T]) -> None:
        super().__init__(engine)
        self._tracker = tracker
        self._error: Exception | None = None
        self._is_behind = False

    @property
    def stale(self) -> bool:
        """Whether a feed that the watcher depends on is not live, so that events may be late."""
        with self._engine.state.lock:
            return self._tracker.is_stale()

    def __next__(self) -> T:
        if trio.lowlevel.in_trio_task():
            raise RuntimeError("use `async for` in Trio: a plain `for` would block the event loop")
        return super().__next__()

    def _start(self) -> None:
        self._tracker.start()
        self._listening.enter_context(self._engine.listen(self._settled, changed=self._tracker.note))
        self._look()

    def _take(self) -> T | None:
        self._look()
        if self._tracker.has_event():
            return self._tracker.take()
        if self._error is not None:
            raise self._error
        if self._tracker.ended:
            self._close()
        return None

    def _has_more(self) -> bool:
        return self._is_behind and not self._engine.closed

    def _look(self) -> None:
        self._is_behind = False
        if self._error is None and not self._tracker.ended:
            try:
                self._is_behind = self._tracker.look()
            except Exception as error:  # it is the reader's to hear of, and must not reach the cache's writer
                self._error = error
        if self._error is not None or self._tracker.ended:
            self._listening.close()

    def _settled(self, feed: FeedState | None) -> None:
        self._look()
        if self._is_behind or self._tracker.has_event() or self._tracker.ended or self._error or self._engine.closed:
            self._wake()
