"""The way into a Trio loop from other threads and other event loops."""

import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar

import trio

T = TypeVar("T")

#: In a user's function that runs off the Trio loop: the portal of that call, which stands in for all others.
CALLER: ContextVar["Portal | None"] = ContextVar("caller", default=None)


class Portal:
    """Runs functions as tasks of a nursery. Make it on the nursery's thread, and close it once that has ended.

    Without a nursery they are system tasks, which `close` cancels.
    """

    def __init__(self, nursery: trio.Nursery | None, closed_error: Callable[[], Exception]) -> None:
        self._nursery = nursery
        self._closed_error = closed_error
        self._token = trio.lowlevel.current_trio_token()
        self._thread = threading.current_thread()
        self._lock = threading.Lock()
        self._pending: set[Future[Any]] = set()
        self._closed = self._retired = False
        self._serving = 0

    @property
    def closed(self) -> bool:
        return self._closed

    def stands_in_on(self, token: trio.lowlevel.TrioToken) -> bool:
        return token is self._token and not self._retired

    def is_idle_here(self) -> bool:
        """Whether it leads to the caller's loop, and has nothing under way there."""
        return self._token is trio.lowlevel.current_trio_token() and not self._serving

    def submit(self, function: Callable[[], Awaitable[T]]) -> Future[T]:
        """Cancelling the future cancels the task."""
        caller = CALLER.get()
        if caller is not None and caller is not self and caller.stands_in_on(self._token):
            return caller.submit(function)
        future: Future[T] = Future()
        future.add_done_callback(_announce_cancellation)
        with self._lock:
            if self._closed:
                future.set_exception(self._closed_error())
                return future
            self._pending.add(future)
        self.call_soon(self._spawn, function, future)
        return future

    def block(self, function: Callable[[], Awaitable[T]]) -> T:
        if threading.current_thread() is self._thread:
            raise RuntimeError("this would block the cache's own thread")
        future = self.submit(function)
        try:
            return future.result()
        finally:
            future.cancel()  # as after Ctrl-C

    async def run(self, function: Callable[[], Awaitable[T]]) -> T:
        """From the loop itself, from another of Trio's or from asyncio. Cancelling the caller cancels the function."""
        if not trio.lowlevel.in_trio_task():
            import asyncio

            return await asyncio.wrap_future(self.submit(function))
        if (token := trio.lowlevel.current_trio_token()) is self._token and not self._closed:
            return await function()
        done, future = trio.Event(), self.submit(function)
        future.add_done_callback(lambda _: call_soon(token, done.set))
        try:
            await done.wait()
        finally:
            future.cancel()
        return future.result()

    def call_soon(self, function: Callable[..., object], *arguments: object) -> None:
        """Call a plain function on the loop, unless that has ended."""
        call_soon(self._token, function, *arguments)

    def close(self) -> None:
        """Fail all that has not finished, and all that is still to come."""
        with self._lock:
            self._closed = True
        for future in list(self._pending):
            with suppress(InvalidStateError):
                future.set_exception(self._closed_error())
        self._pending.clear()

    def retire(self) -> None:
        """Close that of a call which has returned. Tasks that it has left running use the other portals again."""
        self._retired = True
        self.close()

    def _spawn(self, function: Callable[[], Awaitable[T]], future: Future[T]) -> None:
        with suppress(RuntimeError):  # the nursery has closed, and `close` deals with it
            start = trio.lowlevel.spawn_system_task if self._nursery is None else self._nursery.start_soon
            start(self._serve, function, future)
            self._serving += 1

    async def _serve(self, function: Callable[[], Awaitable[T]], future: Future[T]) -> None:
        scope = trio.CancelScope()
        future.add_done_callback(lambda _: self.call_soon(scope.cancel))
        if future.done():
            scope.cancel()
        with scope, suppress(InvalidStateError):
            try:
                await trio.lowlevel.checkpoint_if_cancelled()
                result = await function()
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(result)
        self._serving -= 1
        self._pending.discard(future)


def call_soon(token: trio.lowlevel.TrioToken, function: Callable[..., object], *arguments: object) -> None:
    """Call a plain function on a Trio loop, from any thread, unless that loop has ended."""
    with suppress(trio.RunFinishedError):
        token.run_sync_soon(function, *arguments)


def _announce_cancellation(future: Future[Any]) -> None:
    """`concurrent.futures.wait` and `as_completed` expect this of whoever runs a future."""
    if future.cancelled():
        future.set_running_or_notify_cancel()
