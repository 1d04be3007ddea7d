"""`Harness`: reconcilers in a plain test, run until they are idle, on virtual time."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, Self, TypeVar, cast

import trio

from cachewatch.base import (
    ConfigError,
    Conflict,
    Duration,
    NotReady,
    Stale,
    check_integer,
    format_duration,
    is_async,
    leaves,
    parse_duration,
    some_of,
)
from cachewatch.cache import Key, feed_doubt
from cachewatch.control import Control, TerminalError, open_control, registry_of
from cachewatch.control.reconcile import BACKGROUND_TASK, MAX_ERRORS, Report
from cachewatch.pipeline import Source
from cachewatch.reading import engine_of
from cachewatch.store import MemoryStore, SQLiteStore, Store

from ._controller import FakeJuju, source_in_memory
from ._stepped import SteppedRun, Stuck, Waits

__tracebackhide__ = True

T = TypeVar("T")
Errors = type[BaseException] | tuple[type[BaseException], ...]

#: Virtual seconds that a start, a stop or a `call` may take.
_LONGEST = 3600.0


class Harness:
    """Runs reconcilers inside a plain `def` test, on virtual time. Use it in `with`, or by its pytest fixture.

    Nothing runs between two calls, so a test arranges the world, calls `run_until_idle`, and looks at the result. A
    call raises whatever a reconciler, predicate, mapping or background function raises, but for the conflicts and stale
    reads that are always retried quietly. It raises `AssertionError` for a hot loop.

    Trio's clock is virtual, and so are requeues, backoff, timeouts, cooldowns, retention, expiries, an expression's
    `now`, and the times in conditions, records, jobs and the fake upstreams. Asyncio and plain functions, threads and
    sockets take real time, during which the virtual clock stands still.

    Args:
        setup: A plugin's function, which is given a new `Control` at each start; or a `Control`.
        *sources: A `kubernetes.Source` on a `FakeKubernetes`, a `ScriptedSource`, or a `FakeJuju` that is not open,
            which becomes a source of its name. One that reads a real server is refused, since its events may be on
            their way at any time.
        store: A `KubernetesStore` on a `FakeKubernetes`, not yet open. By default it is one in memory. It lasts
            through restarts.
        max_passes: More passes of one key than this, within a virtual second, are a hot loop.
        patience: How much real time may pass while the virtual clock stands still.

    Attributes:
        passes: How many passes each reconciler has made, by its name.
    """

    def __init__(
        self,
        setup: Callable[[Control], object] | Control,
        *sources: Source | FakeJuju,
        store: Store | None = None,
        max_passes: int = 100,
        patience: Duration = 30,
    ) -> None:
        if not isinstance(setup, Control) and (not callable(setup) or is_async(setup)):
            raise ConfigError("setup", f"expected a Control, or a plain function that takes one, got {setup!r:.80}")
        if type(store) is SQLiteStore:
            raise ConfigError("store", "a file can't keep virtual time; leave it out, for the same SQL in memory")
        self.passes = Counter[str]()
        self._setup = setup
        self._sources = sources
        self._store = store or MemoryStore()
        self._max_passes = check_integer(max_passes, "max_passes", least=1)
        self._patience = parse_duration(patience, "patience")
        self._run: SteppedRun | None = None
        self._control: Control | None = None
        self._stopping, self._stopped = trio.CancelScope(), True
        self._interrupt = trio.CancelScope()
        self._is_stuck = False
        self._failure: BaseException | None = None
        self._allowed: Errors = ()
        self._terminal: set[tuple[str, Key]] = set()
        self._recent, self._recent_since = Counter[tuple[str, Key]](), -math.inf

    def __enter__(self) -> Self:
        run = self._run = SteppedRun(self._patience)
        try:
            for each in (self._store, *(each for each in self._sources if isinstance(each, FakeJuju))):
                run.call(partial(run.nursery.start, _hold_open, each, name=BACKGROUND_TASK))
        except BaseException:
            run.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        run = self._opened()
        try:
            if not (self._is_stuck or run.has_ended or isinstance(exception[1], KeyboardInterrupt)):
                self._allowed, self._failure = BaseException, None
                run.call(self._stop)
        finally:
            self._run = None
            run.close()

    @property
    def control(self) -> Control:
        """The control that runs, for reading its `cache`."""
        if self._control is None:
            raise RuntimeError("nothing runs yet: call run_until_idle() first")
        return self._control

    @property
    def now(self) -> float:
        """The virtual seconds that have passed."""
        return self._opened().clock.current_time()

    def run_until_idle(self, *, allow: Errors = (), within: Duration = "10m") -> None:
        """Run until the cache has caught up, and no key waits, runs or is to be retried after a failure.

        Time passes only as far as that takes. A key that has asked to be requeued waits for `advance`.

        Args:
            allow: Errors that are retried, as in production, and don't fail the test.
            within: The virtual time after which it raises `AssertionError`, saying what is still going on.
        """
        self._call(partial(self._until_idle, parse_duration(within, "within")), allow)

    def advance(self, duration: Duration, *, allow: Errors = ()) -> None:
        """Let exactly so much time pass, with the requeues, retries and resyncs that are due. It need not end idle."""
        self._call(partial(self._until, lambda: False, parse_duration(duration, "duration", allow_zero=True)), allow)

    def restart(self) -> None:
        """Shut down. The next call starts afresh, so what the test changes before that happens while nothing runs."""
        self._call(self._stop, (), start=False)

    def call(self, function: Callable[[Control], Awaitable[T]], *, allow: Errors = ()) -> T:
        """Give the result of `await function(control)`, as in `call(lambda control: control.store.get("a", "b"))`."""

        async def run() -> T:
            results: list[T] = []
            try:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(keep, results)
                    await self._until(lambda: results, _LONGEST)
                    nursery.cancel_scope.cancel()
            except BaseExceptionGroup as group:
                raise group.exceptions[0] from group.exceptions[0].__cause__
            if not results:
                raise AssertionError(f"the call has not returned after {format_duration(_LONGEST)}")
            return results[0]

        async def keep(results: list[T]) -> None:
            results.append(await function(self.control))

        return self._call(run, allow)

    def _opened(self) -> SteppedRun:
        if self._run is None:
            raise RuntimeError("use a Harness in `with`")
        return self._run

    def _call(self, function: Callable[[], Awaitable[T]], allow: Errors, *, start: bool = True) -> T:
        async def run() -> T | None:
            with self._interrupt:
                if start and self._stopped:
                    await self._start()
                return await function()
            return None

        self._interrupt, self._allowed, self._failure = trio.CancelScope(), allow, None
        self._recent.clear()
        try:
            result = self._opened().call(run)
        except Stuck:
            self._is_stuck = True
            doing = some_of([f"{each.name} has {each.running} running" for each in self._reports() if each.running])
            raise AssertionError(
                f"stuck for {format_duration(self._patience)} of real time ({doing or 'no pass is running'}): something"
                " never stops working, or waits for a thread, socket or process that does not answer"
            ) from None
        if self._failure is not None:
            raise self._failure
        return cast(T, result)

    async def _start(self) -> None:
        if isinstance(self._setup, Control):
            control = self._setup
        else:
            self._setup(control := Control())
        registry = registry_of(control)
        registry.reconcilers.observe = self._observe
        sources = [source_in_memory(each) if isinstance(each, FakeJuju) else each for each in self._sources]

        async def operate() -> None:
            try:
                with self._stopping:
                    async with open_control(control, *sources, store=self._store):
                        self._control = control
                        await trio.sleep_forever()
            except Exception as error:
                self._fail(error)
            finally:
                self._control, self._stopped = None, True

        self._stopping, self._stopped = trio.CancelScope(), False
        self._opened().nursery.start_soon(operate)
        if not await self._until(lambda: self._control, _LONGEST):
            raise AssertionError("the control does not start")

    async def _stop(self) -> None:
        self._stopping.cancel()
        if not await self._until(lambda: self._stopped, _LONGEST):
            raise AssertionError("the control does not stop")

    async def _until(self, is_done: Callable[[], object], seconds: float) -> bool:
        """Let time pass until it holds while all is quiet. Give whether it did."""
        run, end = self._opened(), trio.current_time() + seconds
        while True:
            self._waits = await self._quiet()
            if is_done() or trio.current_time() >= end:
                return bool(is_done())
            run.step(end)

    async def _quiet(self) -> Waits:
        """Apart, so that the example's tests can put a real server behind a harness."""
        if (waits := await self._opened().quiet()).feed_on_socket:
            problem = "one of them reads a socket, so there is no telling when it has caught up"
            raise ConfigError("sources", f"{problem}; use FakeKubernetes, or pass the FakeJuju itself")
        return waits

    async def _until_idle(self, seconds: float) -> None:
        since = math.nextafter(trio.current_time(), math.inf)
        if not await self._until(lambda: not any(self._unfinished(since)), seconds):
            going_on = "".join(f"\n  {line}" for line in [*self._unfinished(since)][:10])
            raise AssertionError(f"not idle after {format_duration(seconds)} of virtual time:{going_on}")

    def _unfinished(self, since: float) -> Iterator[str]:
        for source in engine_of(self.control.cache).state.sources.values():
            feeds = (feed for feed in source.feeds.values() if feed.required or feed.readable)
            yield from filter(None, (feed_doubt(feed, since) for feed in feeds))
        if self._waits.feed_backs_off:
            yield "a feed is about to reconnect"
        for each in self._reports():
            if each.reason:
                yield f"{each.name} is not running: {each.reason}"
            if each.waiting or each.running:
                yield f"{each.name} has {each.running} keys running and {each.waiting} waiting"
            yield from (f"{each.name} holds keys back: {reason}" for reason in each.held_for)
            for it in each.failing_keys:
                if (each.name, key := Key(it.source, it.kind, it.scope, it.name)) not in self._terminal:
                    yield f"{each.name} has failed {it.failures} times on {key}: {it.error}"

    def _reports(self) -> list[Report]:
        control = self._control
        return [] if control is None else registry_of(control).reconcilers.reports(control.cache, MAX_ERRORS)

    def _observe(self, name: str, key: Key | None, error: BaseException | None) -> None:
        causes = [] if error is None else list(leaves(error))
        if error is not None and not all(
            isinstance(each, (Conflict, Stale, NotReady, self._allowed)) for each in causes
        ):
            error.add_note(f"in the reconciler {name}, on {key}" if key else f"in what wakes the reconciler {name}")
            self._fail(error)
        if key is None:
            return
        is_terminal = bool(causes) and all(isinstance(each, TerminalError) for each in causes)
        (self._terminal.add if is_terminal else self._terminal.discard)((name, key))
        if trio.current_time() >= self._recent_since + 1:
            self._recent, self._recent_since = Counter(), trio.current_time()
        self.passes[name] += 1
        self._recent[name, key] += 1
        if self._recent[name, key] > self._max_passes:
            self._fail(
                AssertionError(
                    f"the reconciler {name} is in a hot loop: over {self._max_passes} passes on {key} in a second."
                    " Does each pass write something new, such as the time, or requeue at once?"
                )
            )

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self._interrupt.cancel()


async def _hold_open(opener: contextlib.AbstractAsyncContextManager[Any], task_status: trio.TaskStatus[None]) -> None:
    async with opener:
        task_status.started()
        await trio.sleep_forever()
