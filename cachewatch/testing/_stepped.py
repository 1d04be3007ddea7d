"""A Trio run inside a plain test: on the test's thread, on virtual time, and moving only while the test calls it."""

from __future__ import annotations

import contextlib
import queue
import signal
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import trio
import trio.testing

from cachewatch.control.reconcile import BACKGROUND_TASK
from cachewatch.tasks import Backoff, busy_elsewhere

__tracebackhide__ = True

T = TypeVar("T")

#: Real seconds between two looks at work that goes on in a thread or behind a socket.
_GLANCE = 0.001


class Stuck(Exception):
    """Real time has run out while the virtual clock stood still."""


class Waits(NamedTuple):
    #: Something other than a feed waits for a thread, a socket or a process; or a feed waits for a thread.
    for_real_work: bool
    feed_on_socket: bool
    #: As between two watches, during which it still counts as live.
    feed_backs_off: bool


class SteppedRun:
    """It is Trio's guest mode. So between two calls, the test may use whatever needs to be on the loop's thread."""

    nursery: trio.Nursery

    def __init__(self, patience: float) -> None:
        if trio.lowlevel.in_trio_run():
            raise RuntimeError("a Harness is for a plain `def` test, and one at a time: Trio is running here already")
        self.clock = trio.testing.MockClock()
        self._patience = patience
        self._moved_at = time.monotonic()
        self._ticks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._ended: list[Any] = []
        self._interrupted = False
        tests_handler = signal.getsignal(signal.SIGINT)
        trio.lowlevel.start_guest_run(
            self._main,
            run_sync_soon_threadsafe=self._ticks.put,
            done_callback=self._ended.append,
            host_uses_signal_set_wakeup_fd=True,
            clock=self.clock,
        )
        self._handler = signal.getsignal(signal.SIGINT)
        self._tests_handler = tests_handler
        self._tick_until(lambda: hasattr(self, "nursery"))

    @property
    def has_ended(self) -> bool:
        return bool(self._ended)

    async def _main(self) -> None:
        async with trio.open_nursery() as self.nursery:
            while True:
                try:
                    await trio.sleep_forever()
                except KeyboardInterrupt:
                    self._interrupted = True

    def call(self, function: Callable[[], Awaitable[T]]) -> T:
        results: list[T] = []
        errors: list[BaseException] = []

        async def run() -> None:
            with scope:
                try:
                    results.append(await function())
                except (trio.Cancelled, KeyboardInterrupt):
                    raise
                except BaseException as error:  # those of `pytest.fail` too
                    errors.append(error)

        scope = trio.CancelScope()
        self.nursery.start_soon(run)
        try:
            self._tick_until(lambda: results or errors)
        finally:
            scope.cancel()
        if errors:
            raise errors[0]
        return results[0]

    def close(self) -> None:
        """What is left is cancelled, and its grace passes quickly."""
        if not self._ended:
            self.clock.rate = 1000
            self.nursery.cancel_scope.cancel()
            self._tick_until(lambda: self._ended)
            self._raise_end()

    def _raise_end(self) -> None:
        try:
            self._ended[0].unwrap()
        except BaseExceptionGroup as group:
            raise KeyboardInterrupt if group.subgroup(KeyboardInterrupt) else group from None

    def _tick_until(self, is_done: Callable[[], object]) -> None:
        self._moved_at = time.monotonic()
        self._handle_ctrl_c(self._handler)
        try:
            while not is_done():
                if self._interrupted:
                    self._interrupted = False
                    raise KeyboardInterrupt
                if self._ended:
                    self._raise_end()
                if (left := self._moved_at + self._patience - time.monotonic()) <= 0:
                    raise Stuck("the reconcilers do not stop")
                with contextlib.suppress(queue.Empty):
                    self._ticks.get(timeout=left)()
        finally:
            self._handle_ctrl_c(self._tests_handler)

    def _handle_ctrl_c(self, handler: Any) -> None:
        """Trio's handler would put it off for as long as the test's own code runs."""
        if self._handler is not self._tests_handler:
            signal.signal(signal.SIGINT, handler)

    async def quiet(self) -> Waits:
        """Wait until nothing can happen unless time passes. Work off the loop takes real time, and no virtual."""
        await trio.testing.wait_all_tasks_blocked()
        while (waits := _waits()).for_real_work or busy_elsewhere() or _has_calls_from_threads():
            await self.glance()
        return waits

    async def glance(self) -> None:
        await trio.testing.wait_all_tasks_blocked(_GLANCE)

    def step(self, until: float) -> None:
        """Move the clock to the next thing that is due, but no further than `until`."""
        due = trio.lowlevel.current_statistics().seconds_to_next_deadline
        if (seconds := min(due, until - self.clock.current_time())) > 0:
            self.clock.jump(seconds)
            self._moved_at = time.monotonic()


def _has_calls_from_threads() -> bool:
    return bool(trio.lowlevel.current_statistics().run_sync_soon_queue_size)


def _waits() -> Waits:
    """Trio doesn't say what a task waits for, but its stack does."""
    real = socket = backoff = False
    for task, is_feed in _tasks(trio.lowlevel.current_root_task(), False):
        frames = [frame for frame, _ in task.iter_await_frames()]
        codes = {frame.f_code for frame in frames}
        names = {code.co_name for code in codes}
        on_socket = bool(names & {"wait_readable", "wait_writable"}) and "run_sync_soon" not in task.name
        # `busy_elsewhere` knows better whether a user's plain function is at work, or waits for the loop.
        on_thread = trio.to_thread.run_sync.__code__ in codes and "_in_thread" not in names
        real |= on_thread or (on_socket and not is_feed)
        socket |= is_feed and on_socket
        backoff |= is_feed and "watch" in names and Backoff.sleep.__code__ in codes
    return Waits(real, socket, backoff)


def _tasks(task: trio.lowlevel.Task | None, is_feed: bool) -> Iterator[tuple[trio.lowlevel.Task, bool]]:
    """All but those that are meant to wait for ever, each with whether it works for a feed."""
    if task is not None and task.name != BACKGROUND_TASK:
        is_feed = is_feed or task.name.startswith("cachewatch source")
        yield task, is_feed
        for nursery in task.child_nurseries:
            for child in nursery.child_tasks:
                yield from _tasks(child, is_feed)
