"""Watches: a subscription with a task to wake."""

from __future__ import annotations

from types import TracebackType
from typing import Any, Generic, Self, TypeVar

import trio

from cachewatch.cache import Change, Closed, FeedState, Query, Selection, Subscription

from ._engine import Engine

V = TypeVar("V")

_CHECKPOINT_EVERY = 100


class Watch(Generic[V]):
    """The current state as `Added` changes, then every later change. Use it with `async with`, then `async for`.

    Nothing comes until the selection is ready. A reader that falls behind gets its changes merged per key.
    Cancelling a read loses nothing.
    """

    def __init__(self, engine: Engine, query: Query) -> None:
        self._engine = engine
        self._subscription = Subscription(engine.state, query)
        self._news = trio.lowlevel.ParkingLot()
        self._open = False
        self._taken = 0

    @property
    def synced(self) -> bool:
        """Whether all of the state at the start has been read."""
        return self._subscription.synced

    @property
    def stale(self) -> bool:
        """Whether a feed that the watch depends on is not live, so that changes may be late."""
        state, selection = self._engine.state, self._subscription.selection
        with state.lock:
            return selection is None or (bool(state.not_live) and _lags(selection))

    async def __aenter__(self) -> Self:
        await trio.lowlevel.checkpoint()
        engine = self._engine
        with engine.state.lock:
            self._refresh(None)
            if self._subscription.error is not None:
                raise self._subscription.error
            self._open = True
            engine.listeners[self._refresh] = None
            engine.watches.add(self._subscription)
            self._observe()
        return self

    async def __aexit__(
        self, cls: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        engine = self._engine
        with engine.state.lock:
            self._open = False
            del engine.listeners[self._refresh]
            engine.watches.discard(self._subscription)
            if self._offer in engine.state.observers:
                engine.state.observers.remove(self._offer)
        self._news.unpark_all()

    def __aiter__(self) -> Self:
        if not self._open:
            raise RuntimeError("enter the watch first: `async with cache.watch(...) as changes`")
        return self

    async def __anext__(self) -> Change[V]:
        # A pass through the scheduler per change would cost more than the change did.
        self._taken += 1
        if self._taken % _CHECKPOINT_EVERY:
            await trio.lowlevel.checkpoint_if_cancelled()
        else:
            await trio.lowlevel.checkpoint()
        while self._open:
            if (change := self._subscription.take()) is not None:
                return change
            if self._subscription.has_news:
                await trio.lowlevel.checkpoint()
            elif self._engine.closed:
                raise Closed("the cache is closed")
            else:
                await self._news.park()
        raise StopAsyncIteration

    def _observe(self) -> None:
        """Listen only once started: with no observer, a first sync makes no change objects at all."""
        observers = self._engine.state.observers
        if self._open and self._subscription.selection is not None and self._offer not in observers:
            observers.append(self._offer)

    def _offer(self, changes: list[Change[Any]]) -> None:
        self._subscription.offer(changes)
        if self._subscription.has_news:
            self._news.unpark_all()

    def _refresh(self, feed: FeedState | None) -> None:
        started = self._subscription.selection is not None
        self._subscription.refresh()
        if not started:
            self._observe()
        if self._subscription.has_news or self._engine.closed:
            self._news.unpark_all()


def _lags(selection: Selection) -> bool:
    return any(feed.status != "live" for feed in selection.feeds())
