"""A watch that is read outside the cache's thread."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Generic, Self, TypeVar

from cachewatch.cache import Change, Duration, Query, parse_duration

from ._engine import Engine
from ._watch import CHANGES_PER_TURN, BaseWatch

V = TypeVar("V")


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
