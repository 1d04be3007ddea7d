"""The way into a Trio loop from other threads and other event loops."""

import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, TypeVar

import trio

T = TypeVar("T")


class Portal:
    """Runs functions as tasks of a nursery. Make it on the nursery's thread, and close it once that has ended."""

    def __init__(self, nursery: trio.Nursery, closed_error: Callable[[], Exception]) -> None:
        self._nursery = nursery
        self._closed_error = closed_error
        self._token = trio.lowlevel.current_trio_token()
        self._thread = threading.current_thread()
        self._lock = threading.Lock()
        self._pending: set[Future[Any]] = set()
        self._closed = False

    def submit(self, function: Callable[[], Awaitable[T]]) -> Future[T]:
        """Cancelling the future cancels the task."""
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
        future.add_done_callback(lambda _: _call_soon(token, done.set))
        try:
            await done.wait()
        finally:
            future.cancel()
        return future.result()

    def call_soon(self, function: Callable[..., object], *arguments: object) -> None:
        """Call a plain function on the loop, unless that has ended."""
        _call_soon(self._token, function, *arguments)

    def close(self) -> None:
        """Fail all that has not finished, and all that is still to come."""
        with self._lock:
            self._closed = True
        for future in list(self._pending):
            with suppress(InvalidStateError):
                future.set_exception(self._closed_error())
        self._pending.clear()

    def _spawn(self, function: Callable[[], Awaitable[T]], future: Future[T]) -> None:
        with suppress(RuntimeError):  # the nursery has closed, and `close` deals with it
            self._nursery.start_soon(self._serve, function, future)

    async def _serve(self, function: Callable[[], Awaitable[T]], future: Future[T]) -> None:
        scope = trio.CancelScope()
        future.add_done_callback(lambda _: self.call_soon(scope.cancel))
        with scope, suppress(InvalidStateError):
            try:
                result = await function()
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(result)
        self._pending.discard(future)


def _call_soon(token: trio.lowlevel.TrioToken, function: Callable[..., object], *arguments: object) -> None:
    with suppress(trio.RunFinishedError):
        token.run_sync_soon(function, *arguments)


def _announce_cancellation(future: Future[Any]) -> None:
    """`concurrent.futures.wait` and `as_completed` expect this of whoever runs a future."""
    if future.cancelled():
        future.set_running_or_notify_cancel()
