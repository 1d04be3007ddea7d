"""`start`: a cache in a thread of its own, for plain and asyncio programs."""

from __future__ import annotations

import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, overload

import trio

from cachewatch.base import Closed, Duration
from cachewatch.cache import Filters, Query
from cachewatch.pipeline import Source
from cachewatch.reading import Blocked, Cache, Reader, ThreadWatch, engine_of
from cachewatch.tasks import ASYNCIO_LOOP, Portal, open_background

from ._open import CacheOptions, open_cache

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

    from cachewatch.server import Server, ServerOptions


V = TypeVar("V")
T = TypeVar("T")


def start(*sources: Source, **options: Unpack[CacheOptions]) -> Handle:
    """Run a cache in a thread. It takes what `open_cache` takes, and raises what that raises on entry.

    Callbacks and wait conditions run on that thread.
    """
    return start_opened(lambda: open_cache(*sources, **options))


def start_opened(opener: Callable[[], AbstractAsyncContextManager[Cache]]) -> Handle:
    started: Future[Handle] = Future()
    thread = threading.Thread(target=trio.run, args=(_run, opener, started), name="cachewatch", daemon=True)
    thread.start()
    try:
        return started.result()
    except BaseException:
        if started.cancel():  # interrupted, so the thread ends as soon as it finds that no one waits
            raise
        if started.exception() is None:
            started.result().close()
        thread.join()
        raise


@asynccontextmanager
async def opened_from_asyncio(opener: Callable[[], AbstractAsyncContextManager[Cache]]) -> AsyncIterator[Cache]:
    """As under Trio, an error that ends the cache cancels the block and is raised from it."""
    import asyncio

    loop = asyncio.get_running_loop()

    def open_with_loop() -> AbstractAsyncContextManager[Cache]:
        ASYNCIO_LOOP.set(loop)
        return opener()

    starting = loop.run_in_executor(None, start_opened, open_with_loop)
    try:
        handle = await asyncio.shield(starting)
    except asyncio.CancelledError:
        await (await starting).__aexit__()
        raise
    async with handle, asyncio.timeout(None) as block:
        ended = asyncio.wrap_future(handle.submit(_until_closed))
        is_open = True

        def interrupt(_: object) -> None:
            if not ended.cancelled() and ended.exception() and is_open:
                block.reschedule(0)

        ended.add_done_callback(interrupt)
        try:
            yield Cache(engine_of(handle))
        finally:
            is_open = False
            ended.cancel()


async def _until_closed(cache: Cache) -> None:
    await trio.sleep_forever()


async def _run(opener: Callable[[], AbstractAsyncContextManager[Cache]], started: Future[Handle]) -> None:
    ended: Future[BaseException | None] = Future()
    try:
        async with opener() as cache, open_background() as nursery:
            started.set_result(Handle(cache, nursery, ended))
            await trio.sleep_forever()
    except BaseException as error:
        if not started.done():
            started.set_exception(error)
        ended.set_result(error)
    else:
        ended.set_result(None)


class Handle(Reader):
    """A cache that runs in another thread. Any thread may use it. It closes as a context manager, too."""

    def __init__(self, cache: Cache, nursery: trio.Nursery, ended: Future[BaseException | None]) -> None:
        super().__init__(engine_of(cache))
        self._cache = cache
        self._nursery = nursery
        self._portal = Portal(nursery, self._engine.closed_error)
        self._thread = threading.current_thread()
        self._error: BaseException | None = None
        ended.add_done_callback(self._end)

    def ready(self, *, timeout: Duration | None = None) -> None:
        """Block until the gate opens."""
        self._block(partial(Cache.ready, timeout=timeout))

    async def ready_async(self, *, timeout: Duration | None = None) -> None:
        """As `ready`, for asyncio. Cancel the task to stop waiting."""
        await self._await(partial(Cache.ready, timeout=timeout))

    def wait_for(
        self,
        condition: Callable[[Reader], T | Blocked | None],
        *,
        timeout: Duration | None = None,
        quiet_for: Duration = 0,
        on_progress: Callable[[tuple[str, ...]], object] | None = None,
    ) -> T:
        """Block as `Cache.wait_for` waits. For a wait that another thread can cancel, use `submit`."""
        return self._block(
            lambda cache: cache.wait_for(condition, timeout=timeout, quiet_for=quiet_for, on_progress=on_progress)
        )

    async def wait_for_async(
        self,
        condition: Callable[[Reader], T | Blocked | None],
        *,
        timeout: Duration | None = None,
        quiet_for: Duration = 0,
        on_progress: Callable[[tuple[str, ...]], object] | None = None,
    ) -> T:
        """As `wait_for`, for asyncio. Cancel the task to stop waiting."""
        return await self._await(
            lambda cache: cache.wait_for(condition, timeout=timeout, quiet_for=quiet_for, on_progress=on_progress)
        )

    @overload
    def watch(self, kind: type[V], **filters: Unpack[Filters]) -> ThreadWatch[V]: ...
    @overload
    def watch(self, kind: str | Sequence[type | str] | None = None, **filters: Unpack[Filters]) -> ThreadWatch[Any]: ...
    def watch(
        self, kind: type | str | Sequence[type | str] | None = None, **filters: Unpack[Filters]
    ) -> ThreadWatch[Any]:
        """As `Cache.watch`, for `with` and `for`, or for asyncio's `async with` and `async for`."""
        return ThreadWatch(self._engine, Query(kind, **filters))

    @contextmanager
    def serve(self, *, registry: CollectorRegistry | None = None, **options: Unpack[ServerOptions]) -> Iterator[Server]:
        """Serve the cache over HTTP for the length of a `with` block, as `server.open_server` does."""
        from cachewatch.server import open_server

        outcome: Future[Any] = Future()
        stop = trio.CancelScope()

        async def run(cache: Cache) -> None:
            with stop:
                async with open_server(cache, registry=registry, **options) as server:
                    outcome.set_result(server)
                    await trio.sleep_forever()

        serving = self.submit(run)
        try:
            wait([outcome, serving], return_when=FIRST_COMPLETED)
            if outcome.done():
                yield outcome.result()
        finally:
            self._portal.call_soon(stop.cancel)
            if not isinstance(serving.exception(), Closed) or not outcome.done():
                serving.result()

    def submit(self, function: Callable[[Cache], Awaitable[T]]) -> Future[T]:
        """Run `await function(cache)` on the cache's thread, under Trio. Cancelling the future cancels it."""
        return self._portal.submit(partial(function, self._cache))

    def close(self) -> None:
        """Stop the cache and wait for its thread. Raises the error that ended the cache, if one did."""
        self._portal.call_soon(self._nursery.cancel_scope.cancel)
        if threading.current_thread() is not self._thread:
            self._thread.join()
            error, self._error = self._error, None
            if error is not None:
                raise error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        import asyncio

        await asyncio.to_thread(self.close)

    def _block(self, function: Callable[[Cache], Awaitable[T]]) -> T:
        return self._portal.block(partial(function, self._cache))

    async def _await(self, function: Callable[[Cache], Awaitable[T]]) -> T:
        return await self._portal.run(partial(function, self._cache))

    def _end(self, ended: Future[BaseException | None]) -> None:
        self._error = ended.result()
        self._portal.close()
