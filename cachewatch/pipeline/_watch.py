"""Watches: a subscription, with a reader to wake."""

from __future__ import annotations

from typing import Any, Generic, Self, TypeVar

import trio

from cachewatch.cache import Change, FeedState, Query, Subscription

from ._engine import Engine

V = TypeVar("V")

#: A pass through a scheduler per change would cost more than the change did.
CHANGES_PER_TURN = 100


class BaseWatch:
    def __init__(self, engine: Engine, query: Query) -> None:
        self._engine = engine
        self._subscription = Subscription(engine.state, query)
        self._entered = self._open = False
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
            engine.listeners[self._refresh] = None
            engine.watches.add(self._subscription)
            self._observe()

    def _unsubscribe(self) -> None:
        engine = self._engine
        with engine.state.lock:
            self._open = False
            engine.listeners.pop(self._refresh, None)
            engine.watches.discard(self._subscription)
            if self._offer in engine.state.observers:
                engine.state.observers.remove(self._offer)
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
            self._engine.state.observers.append(self._offer)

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
