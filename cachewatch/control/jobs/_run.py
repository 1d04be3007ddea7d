"""Runs a handler for as long as its claim is kept alive."""

import enum
import logging
import math
from functools import partial
from typing import Any

import trio

from cachewatch.base import describe_error, format_duration, most_telling
from cachewatch.cache import unpacked
from cachewatch.reading import Cache
from cachewatch.store import StoreError, Unavailable
from cachewatch.tasks import FailureLog, Signal, call_soon, for_trio

from ._handlers import MAX_MESSAGE_LENGTH, Deadlines, Handler, JobContext, Progress, clipped
from ._job import Job, JobFailed, State
from ._records import Claim, LeaseLost

log = logging.getLogger("cachewatch.control")

_RENEWALS_PER_LEASE = 4
_MAX_FAILED_RENEWALS = 3


class Stop(enum.Enum):
    """Why a handler was interrupted."""

    CANCELLED = enum.auto()
    TIMED_OUT = enum.auto()
    SHUTDOWN = enum.auto()
    LEASE_LOST = enum.auto()


class Run:
    """One attempt at a job: its handler, and the renewals of its claim."""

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
        self._deadlines = Deadlines()
        self._failure: JobFailed | None = None

    def pause_before_retry(self) -> float | None:
        """After a run that failed. None if the job is to end."""
        return self._handler.pause_before_retry(self.claim.entry.status.retries, self._failure)

    def stop(self, reason: Stop) -> None:
        self.stopped = self.stopped or reason
        self._scope.cancel()

    async def outcome(self, job: Job, cache: Cache) -> dict[str, Any] | None:
        """Run the handler, and give the fields of the final state. None if it is not ours to end the job."""
        self._ends_at = trio.current_time() + self._handler.timeout
        self._extend()
        result: tuple[State, str] | None = None
        async with trio.open_nursery() as nursery:
            # The claim is kept while an interrupted handler cleans up, too.
            nursery.start_soon(self._keep_claim)
            with self._scope:
                await trio.lowlevel.checkpoint_if_cancelled()
                result = await self._call(
                    job, JobContext(cache, self._progress, self._tell_if_cancelled, self._deadlines)
                )
            nursery.cancel_scope.cancel()
        self._progress.on_news = lambda: None
        # Whatever comes from a handler that was told to stop is only its way of stopping.
        if result is None or self._was_told_to_stop or (result[0] == "error" and self._is_cancelled()):
            self._stop_at_deadline()
            if self.stopped is Stop.CANCELLED:
                return self._ended("cancelled", "cancelled")
            if self.stopped is Stop.TIMED_OUT:
                return self._ended("error", f"timed out after {format_duration(self._handler.timeout)}")
            return None
        return self._ended(*result)

    def _stop_at_deadline(self) -> None:
        self.stop(Stop.TIMED_OUT if self._ends_at <= self._lapses_at() else Stop.LEASE_LOST)

    def _ended(self, state: State, message: str) -> dict[str, Any]:
        return {**self._progress.take(), "state": state, "message": message}

    def _lapses_at(self) -> float:
        return self.claim.renewed_at + self._lease

    def _deadline(self) -> float:
        return min(self._ends_at, self._lapses_at())

    def _extend(self) -> None:
        self._scope.deadline = self._deadlines.ends_at = self._deadline()
        self._deadlines.gone_by = self._lapses_at() + self._lease / 8  # half the time until others take the job
        self._deadlines.changed.set()

    def _is_cancelled(self) -> bool:
        # By the clock too: after a pause, a thread may run before the event loop has caught up.
        return self.stopped is not None or self._clock() >= self._deadline()

    def _tell_if_cancelled(self) -> bool:
        if self._is_cancelled():
            self._was_told_to_stop = True
        return self._was_told_to_stop

    async def _call(self, job: Job, context: JobContext) -> tuple[State, str]:
        self._progress.on_news = partial(call_soon, trio.lowlevel.current_trio_token(), self._news.set)
        try:
            returned = await for_trio(self._handler.function)(unpacked(job), context)
        except (trio.Cancelled, KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as raised:  # such as SystemExit, or asyncio's CancelledError
            if isinstance(raised, BaseExceptionGroup) and raised.subgroup((trio.Cancelled, KeyboardInterrupt)):
                await trio.lowlevel.checkpoint_if_cancelled()
            if isinstance(error := most_telling(raised), JobFailed):
                self._failure = error
                return "error", clipped(error, MAX_MESSAGE_LENGTH)
            log.exception("the handler of job %s raised", job.name)
            return "error", clipped(describe_error(error))
        if isinstance(returned, str):
            self._progress.message = clipped(returned, MAX_MESSAGE_LENGTH)
        return self._progress.verdict()

    async def _keep_claim(self) -> None:
        interval, failed = self._lease / _RENEWALS_PER_LEASE, 0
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
        self._extend()
        if self.claim.entry.status.cancel_requested:
            self.stop(Stop.CANCELLED)
