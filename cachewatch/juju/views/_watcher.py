"""What the watchers of views share: their life in a cache, and waking a reader on any thread or event loop."""

import contextlib
import threading
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, Generic, Self, TypeVar

import trio

from cachewatch.base import Closed
from cachewatch.cache import Change, FeedState
from cachewatch.pipeline import Engine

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


class Watcher(Generic[T]):
    """The present state, then each later one. Use `async with` and `async for` in Trio or asyncio, or `with` and `for`
    on a thread other than the cache's.

    Events come only from live data, between whole batches. Unread ones merge, and cancelling a read loses nothing.
    The iteration ends when the watched entity goes, or the block is left.
    """

    def __init__(self, engine: Engine, tracker: Tracker[T]) -> None:
        self._engine = engine
        self._tracker = tracker
        self._entered = self._open = False
        self._error: Exception | None = None
        self._listening = contextlib.ExitStack()
        self._readers: list[Callable[[], object]] = []

    @property
    def stale(self) -> bool:
        """Whether a feed that the watcher depends on is not live, so that events may be late."""
        with self._engine.state.lock:
            return self._tracker.is_stale()

    def __enter__(self) -> Self:
        engine, tracker = self._engine, self._tracker
        with engine.state.lock:
            if self._entered:
                raise RuntimeError("a watcher can be entered only once")
            tracker.start()
            self._entered = self._open = True
            self._listening.enter_context(engine.listen(self._on_boundary, changed=tracker.note))
            self._look()
        return self

    def close(self) -> None:
        """End the iteration. Any thread may call it, and more than once."""
        with self._engine.state.lock:
            self._open = False
            self._listening.close()
            self._wake()

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if trio.lowlevel.in_trio_task():
            raise RuntimeError("use `async for` in Trio: a plain `for` would block the event loop")
        while True:
            news = threading.Event()
            with self._reading(news.set):
                if found := self._next(StopIteration):
                    return found[0]
                news.wait()

    async def __anext__(self) -> T:
        while True:
            wake, wait = await _signal()
            with self._reading(wake):
                if found := self._next(StopAsyncIteration):
                    return found[0]
                await wait()

    @contextlib.contextmanager
    def _reading(self, wake: Callable[[], object]) -> Iterator[None]:
        with self._engine.state.lock:
            self._readers.append(wake)
        try:
            yield
        finally:
            with self._engine.state.lock:
                self._readers.remove(wake)

    def _next(self, stop: type[Exception]) -> tuple[T] | None:
        if not self._entered:
            raise RuntimeError("enter the watcher first: `async with view.watch_...() as events`")
        with self._engine.state.lock:
            if not self._open:
                raise stop
            more = self._look()
            if self._tracker.has_event():
                return (self._tracker.take(),)
            if self._error is not None:
                raise self._error
            if self._tracker.ended:
                raise stop
            if self._engine.closed:
                raise Closed("the cache is closed")
            if more:
                self._wake()
        return None

    def _look(self) -> bool:
        more = False
        if self._error is None and not self._tracker.ended:
            try:
                more = self._tracker.look()
            except Exception as error:  # it is the reader's to hear of, and must not reach the cache's writer
                self._error = error
        if self._error is not None or self._tracker.ended:
            self._listening.close()
        return more

    def _on_boundary(self, feed: FeedState | None) -> None:
        tracker = self._tracker
        if self._look() or tracker.has_event() or tracker.ended or self._error or self._engine.closed:
            self._wake()

    def _wake(self) -> None:
        for wake in self._readers:
            with contextlib.suppress(RuntimeError):  # the reader's loop has ended
                wake()


async def _signal() -> tuple[Callable[[], object], Callable[[], Awaitable[object]]]:
    """Let the running loop's other tasks have a turn; then give a call for any thread, and a way to wait for it."""
    if trio.lowlevel.in_trio_task():
        await trio.lowlevel.checkpoint()
        event = trio.Event()
        return partial(trio.lowlevel.current_trio_token().run_sync_soon, event.set, idempotent=True), event.wait
    import asyncio  # only its users pay for the import

    await asyncio.sleep(0)
    flag = asyncio.Event()
    return partial(asyncio.get_running_loop().call_soon_threadsafe, flag.set), flag.wait
