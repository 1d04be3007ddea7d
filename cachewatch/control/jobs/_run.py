"""One run of a handler, for as long as its claim is kept alive."""

import contextlib
import enum
import inspect
import logging
import math
from typing import Any

import trio

from cachewatch.cache import format_duration
from cachewatch.pipeline import Cache, FailureLog, Signal, describe_error, most_telling
from cachewatch.store import StoreError, Unavailable

from ._claim import Claim, LeaseLost
from ._context import MAX_MESSAGE_LENGTH, JobContext, Progress
from ._handlers import Handler
from ._job import Job, JobFailed, State, brief

log = logging.getLogger("cachewatch.control")

RENEWALS_PER_LEASE = 4
_MAX_FAILED_RENEWALS = 3
#: How long a plain handler, which can't be cancelled, is given to notice that it should stop.
THREAD_GRACE = 5


class Stop(enum.Enum):
    """Why a handler was interrupted."""

    CANCELLED = enum.auto()
    TIMED_OUT = enum.auto()
    SHUTDOWN = enum.auto()
    LEASE_LOST = enum.auto()


class Run:
    def __init__(self, claim: Claim, handler: Handler, lease: float, failures: FailureLog) -> None:
        self.claim = claim
        self.stopped: Stop | None = None
        self._handler = handler
        self._lease = lease
        self._failures = failures
        self._progress = Progress(handler.max_errors)
        self._clock = trio.lowlevel.current_clock().current_time
        self._news = Signal()
        self._scope = trio.CancelScope()
        self._ends_at = math.inf
        self._was_told_to_stop = False

    def stop(self, reason: Stop) -> None:
        self.stopped = self.stopped or reason
        self._scope.cancel()

    async def outcome(self, job: Job, cache: Cache) -> dict[str, Any] | None:
        """Run the handler, and give the fields of the final state. None if it is not ours to end the job."""
        self._ends_at = trio.current_time() + self._handler.timeout
        self._set_deadline()
        result: tuple[State, str] | None = None
        async with trio.open_nursery() as nursery:
            # The claim is kept while an interrupted handler cleans up, too.
            nursery.start_soon(self._keep_claim)
            with self._scope:
                await trio.lowlevel.checkpoint_if_cancelled()
                result = await self._call(job, JobContext(cache, self._progress, self._tell_if_cancelled))
            nursery.cancel_scope.cancel()
        self._progress.on_news = lambda: None
        # Whatever comes from a handler that was told to stop is only its way of stopping.
        if result is None or self._was_told_to_stop or (result[0] == "error" and self._is_cancelled()):
            self.stop(Stop.TIMED_OUT if self._ends_at <= self._lapses_at() else Stop.LEASE_LOST)
            if self.stopped is Stop.CANCELLED:
                return self._ended("cancelled", "cancelled")
            if self.stopped is Stop.TIMED_OUT:
                return self._ended("error", f"timed out after {format_duration(self._handler.timeout)}")
            return None
        return self._ended(*result)

    def _ended(self, state: State, message: str) -> dict[str, Any]:
        return {**self._progress.take(), "state": state, "message": message}

    def _lapses_at(self) -> float:
        return self.claim.renewed_at + self._lease

    def _set_deadline(self) -> None:
        self._scope.deadline = min(self._ends_at, self._lapses_at())

    def _is_cancelled(self) -> bool:
        # By the clock too: after a pause, a thread may run before the event loop has caught up.
        return self.stopped is not None or self._clock() >= min(self._ends_at, self._lapses_at())

    def _tell_if_cancelled(self) -> bool:
        if self._is_cancelled():
            self._was_told_to_stop = True
        return self._was_told_to_stop

    async def _call(self, job: Job, context: JobContext) -> tuple[State, str]:
        try:
            if self._handler.is_async:
                self._progress.on_news = self._news.set
                returned = await self._handler.function(job, context)
            else:
                returned = await self._call_in_thread(job, context)
                returned = await returned if inspect.isawaitable(returned) else returned
        except (trio.Cancelled, KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as raised:  # such as SystemExit, or asyncio's CancelledError
            if isinstance(raised, BaseExceptionGroup) and raised.subgroup((trio.Cancelled, KeyboardInterrupt)):
                await trio.lowlevel.checkpoint_if_cancelled()
            if isinstance(error := most_telling(raised), JobFailed):
                return "error", brief(error, MAX_MESSAGE_LENGTH)
            log.exception("the handler of job %s raised", job.name)
            return "error", brief(describe_error(error))
        if isinstance(returned, str):
            self._progress.message = brief(returned, MAX_MESSAGE_LENGTH)
        return self._progress.verdict()

    async def _call_in_thread(self, job: Job, context: JobContext) -> object:
        token, started, ended = trio.lowlevel.current_trio_token(), [], trio.Event()

        def tell(signal: Signal | trio.Event) -> None:
            with contextlib.suppress(trio.RunFinishedError):
                token.run_sync_soon(signal.set)

        def call() -> object:
            started.append(True)
            try:
                context._check()
                return self._handler.function(job, context)
            finally:
                tell(ended)

        self._progress.on_news = lambda: tell(self._news)
        try:
            # Workers are limited already, and must not use up the threads that the store and the program need.
            return await trio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1))
        except trio.Cancelled:
            self.stop(Stop.TIMED_OUT if self._ends_at <= self._lapses_at() else Stop.LEASE_LOST)
            with trio.CancelScope(shield=True, relative_deadline=THREAD_GRACE if started else 0):
                await ended.wait()
            if started and not ended.is_set():
                log.warning("the handler of job %s does not stop; its thread is left running", job.name)
            raise

    async def _keep_claim(self) -> None:
        interval, failed = self._lease / RENEWALS_PER_LEASE, 0
        tried_at = self.claim.renewed_at
        while failed < _MAX_FAILED_RENEWALS:
            while trio.current_time() < (
                due := tried_at + min(interval, math.inf if failed else self._progress.interval)
            ):
                await self._news.wait(until=due)
            if (tried_at := trio.current_time()) >= self._lapses_at():
                break
            try:
                await self._renew(interval)
            except LeaseLost:
                break
            except StoreError as error:
                self._failures.record(error)
                failed += 1
            else:
                failed = 0
        self.stop(Stop.LEASE_LOST)

    async def _renew(self, timeout: float) -> None:
        with trio.move_on_after(timeout) as attempt:
            await self.claim.renew(**self._progress.take())
        if attempt.cancelled_caught:
            raise Unavailable(f"the store did not renew a claim within {format_duration(timeout)}")
        self._set_deadline()
        if self.claim.entry.status.cancel_requested:
            self.stop(Stop.CANCELLED)
