"""Users' asyncio and plain functions, as Trio functions; and Trio methods, for such callers.

Each call has a portal of its own, through which all that it asks of the Trio loop goes. Cancelling the call closes
that portal, so a function that runs on can do nothing more.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import logging
import math
import os
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, cast

import trio

from cachewatch.base import Closed, ConfigError, is_async, leaves

from ._background import open_background
from ._portal import CALLER, Portal

if TYPE_CHECKING:
    import asyncio

log = logging.getLogger("cachewatch.control")

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

#: How long a cancelled function may take to end before it is reported; and at shutdown, before it is left behind.
GRACE = 5
_CLOSE_TIMEOUT = 30
#: What asyncio, and Trio when it is handed one of asyncio's futures, say of asyncio code in a Trio task.
_SIGNS_OF_ASYNCIO = ("no running event loop", "no current event loop", "unrecognized yield message", "inside a task")

#: The program's own loop, if it has one.
ASYNCIO_LOOP: trio.lowlevel.RunVar[asyncio.AbstractEventLoop | None] = trio.lowlevel.RunVar("asyncio loop", None)
_calls: set[Portal] = set()


def on_asyncio(function: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Decorate an `async def` that uses asyncio, so that it can be a reconciler, a handler or a step.

    All such functions share one loop: the program's if it opened the control under asyncio, else one in a thread.
    A timeout or a shutdown cancels its task. Trio code can await it too.
    """
    if not is_async(function):
        raise ConfigError("on_asyncio", f"expected an `async def`, right under this decorator, got {function!r:.80}")

    @functools.wraps(function)
    async def run(*arguments: P.args, **keywords: P.kwargs) -> T:
        if not trio.lowlevel.in_trio_task():
            return await function(*arguments, **keywords)
        return cast(T, await _call_elsewhere(_in_task, function, arguments, keywords))

    return run


def in_thread(function: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Decorate a plain function that blocks, so that it can be a step. Plain reconcilers and handlers need no mark.

    A thread can't be interrupted. Once it is cancelled, `context.cancelled` is true and its writes raise `Closed`,
    and it keeps its key or slot until it ends.
    """
    if not callable(function) or is_async(function):
        raise ConfigError("in_thread", f"expected a plain function, got {function!r:.80}")

    @functools.wraps(function)
    async def run(*arguments: P.args, **keywords: P.kwargs) -> T:
        result = await _call_elsewhere(_in_thread, function, arguments, keywords)
        return cast(T, await result if inspect.isawaitable(result) else result)

    return run


def for_trio(function: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    """A user's function of any sort."""
    return functools.partial(call, function if is_async(function) else in_thread(function))


async def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call an async or a plain function in this task."""
    try:
        result = function(*arguments)
        return await result if inspect.isawaitable(result) else result
    except Exception as error:
        for leaf in leaves(error):
            if isinstance(leaf, RuntimeError | TypeError) and any(sign in str(leaf) for sign in _SIGNS_OF_ASYNCIO):
                cure = "make it an `async def` with @cachewatch.control.on_asyncio right above it"
                if not hasattr(leaf, "__elsewhere__"):
                    raise RuntimeError(f"{_name(function)} uses asyncio, but runs under Trio: {cure}") from error
        raise


def busy_elsewhere() -> bool:
    """Whether this loop waits for a reconciler, step or handler that is at work on asyncio or in a thread."""
    return any(portal.is_idle_here() for portal in list(_calls))


def is_cancelled(portal: Portal | None) -> bool:
    """Whether the calling function should stop. `portal` answers for a thread that the function has started."""
    if trio.lowlevel.in_trio_task():
        return trio.current_effective_deadline() <= trio.current_time()
    portal = CALLER.get() or portal
    return portal is not None and portal.closed


class Patience:
    """Cancelled functions are waited for without limit, until `run_out`."""

    def __init__(self) -> None:
        self._waits: set[trio.CancelScope] = set()
        self._grace = math.inf

    def start_soon(self, nursery: trio.Nursery, function: Callable[[], Awaitable[object]]) -> None:
        """Start a task to which this applies."""
        context = contextvars.copy_context()
        context.run(_PATIENCE.set, self)
        context.run(nursery.start_soon, function)

    def run_out(self) -> None:
        self._grace = GRACE
        for scope in self._waits:
            scope.deadline = min(scope.deadline, trio.current_time() + GRACE)

    async def wait(self, ended: trio.Event, name: str) -> None:
        with trio.CancelScope(shield=True, relative_deadline=self._grace) as scope:
            self._waits.add(scope)
            with trio.move_on_after(GRACE):
                await ended.wait()
            if not ended.is_set():
                log.warning("%s was cancelled, and has not stopped; it keeps its key or slot until it does", name)
                await ended.wait()
        self._waits.remove(scope)
        if not ended.is_set():
            log.warning("%s does not stop, and is left running", name)


_PATIENCE: contextvars.ContextVar[Patience | None] = contextvars.ContextVar("patience", default=None)

#: Runs a function, puts its outcome into the future unless that is cancelled first, and returns once the event is set.
_Runner = Callable[[Callable[[], Any], Portal, Future[Any], trio.Event], Awaitable[None]]


async def _call_elsewhere(runner: _Runner, function: Any, arguments: tuple[Any, ...], keywords: Any) -> Any:
    outcome: Future[Any] = Future()
    ended, name = trio.Event(), _name(function)
    try:
        async with open_background() as nursery:
            portal = Portal(nursery, lambda: Closed(f"{name} has been cancelled, so it can do nothing more"))
            outcome.add_done_callback(lambda _: portal.call_soon(ended.set))
            if arguments:  # one without, such as a reconciler's `background`, is not expected to end
                _calls.add(portal)
            try:
                await runner(functools.partial(function, *arguments, **keywords), portal, outcome, ended)
            except BaseException:
                portal.close()
                for argument in arguments:
                    if hasattr(type(argument), "__cancelled__"):
                        argument.__cancelled__(portal)
                raise
            else:
                portal.retire()
            finally:
                _calls.discard(portal)
    except BaseException:
        if not outcome.cancel():
            await (_PATIENCE.get() or Patience()).wait(ended, name)
        raise
    if (error := outcome.exception()) is not None:
        for leaf in leaves(error) if runner is _in_task else ():
            vars(leaf)["__elsewhere__"] = True
        raise error
    return outcome.result()


async def _in_thread(function: Callable[[], Any], portal: Portal, outcome: Future[Any], ended: trio.Event) -> None:
    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            CALLER.set(portal)
            try:
                outcome.set_result(function())
            except BaseException as error:
                outcome.set_exception(error)

    # Callers are limited already, and must not use up the threads that the store and the program need.
    await trio.to_thread.run_sync(run, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1))


async def _in_task(function: Callable[[], Any], portal: Portal, outcome: Future[Any], ended: trio.Event) -> None:
    import asyncio

    loop, tasks = ASYNCIO_LOOP.get() or _loop_in_a_thread(os.getpid()), []

    async def run() -> None:
        if outcome.set_running_or_notify_cancel():
            CALLER.set(portal)
            try:
                outcome.set_result(await function())
            except asyncio.CancelledError as error:  # to Trio, a cancellation that it didn't ask for is a failure
                failure = RuntimeError("its asyncio task was cancelled")
                failure.__cause__ = error
                outcome.set_exception(failure)
            except BaseException as error:
                outcome.set_exception(error)

    await trio.lowlevel.checkpoint_if_cancelled()
    loop.call_soon_threadsafe(lambda: tasks.append(loop.create_task(run())))
    try:
        await ended.wait()
    except BaseException:
        portal.close()  # before it can learn of this
        with contextlib.suppress(RuntimeError):  # the program's loop has closed
            loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        raise


@functools.cache
def _loop_in_a_thread(process: int) -> asyncio.AbstractEventLoop:
    """It lasts as long as the process, so that what a module keeps for it stays usable across controls."""
    import asyncio  # only its users pay for the import

    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # of a task that some function has started
                loop.run_forever()

    threading.Thread(target=run, name="cachewatch asyncio", daemon=True).start()
    return loop


def _name(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


class Kept(Generic[T]):
    """An asyncio context manager that is held open for a Trio block."""

    def __init__(self, opener: Callable[[], contextlib.AbstractAsyncContextManager[T]]) -> None:
        self._opener = opener
        self._values: list[T] = []

    def get(self) -> T:
        if not self._values:
            raise RuntimeError(f"{_name(self._opener)} is open only while its control runs")
        return self._values[0]

    @contextlib.asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        token, opened, scope = trio.lowlevel.current_trio_token(), trio.Event(), trio.CancelScope(shield=True)
        closing: Future[None] = Future()

        @on_asyncio
        async def hold() -> None:  # one task opens and closes it, as task groups demand
            import asyncio

            async with self._opener() as value:
                self._values = [value]
                token.run_sync_soon(opened.set)
                await asyncio.wrap_future(closing)

        async def run() -> None:
            with scope:
                await hold()

        async with open_background() as nursery:
            nursery.start_soon(run)
            try:
                await opened.wait()
                yield
            finally:
                self._values = []
                scope.relative_deadline = _CLOSE_TIMEOUT if opened.is_set() else 0
                if closing.set_running_or_notify_cancel():
                    closing.set_result(None)


class _Anywhere:
    def __init__(self, method: Callable[..., Any]) -> None:
        self.__wrapped__ = method
        self._is_async = inspect.iscoroutinefunction(method)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self.__wrapped__
        bound = self.__wrapped__.__get__(instance)
        if trio.lowlevel.in_trio_task():
            return bound

        @functools.wraps(bound)
        def hop(*arguments: Any, **keywords: Any) -> Any:
            portal = getattr(instance, "__portal__", None) or CALLER.get()
            if portal is None or trio.lowlevel.in_trio_task():
                return bound(*arguments, **keywords)
            function = functools.partial(_plainly, functools.partial(bound, *arguments, **keywords), self._is_async)
            return portal.run(function) if self._is_async and in_asyncio() else portal.block(function)

        return hop


async def _plainly(function: Callable[[], Any], is_async: bool) -> Any:
    return await function() if is_async else function()


def anywhere(method: F) -> F:
    """Let asyncio await this method, and a plain thread call it. It runs behind its object's `__portal__`."""
    return cast(F, _Anywhere(method))


def in_asyncio() -> bool:
    if "asyncio" not in sys.modules or trio.lowlevel.in_trio_task():
        return False
    with contextlib.suppress(RuntimeError):
        return sys.modules["asyncio"].get_running_loop() is not None
    return False
