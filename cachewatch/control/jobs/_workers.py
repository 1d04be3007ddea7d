"""Starts jobs, and runs each handler for as long as its claim is kept alive.

A job starts in two writes: a grant in the ledger, which holds its room in the pool, then the claim on its own record.
The grant is released only once that claim can no longer be made or used. One write to the ledger carries all the
grants and releases that have come up since the last, so the busier a process is, the less each job costs.
"""

import contextlib
import enum
import logging
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import trio

from cachewatch.base import describe_error, format_duration, most_telling
from cachewatch.cache import unpacked
from cachewatch.control.pools import Grant, PoolState, why_never
from cachewatch.reading import Cache
from cachewatch.store import Conflict, NotFound, Store, StoreError, Unavailable
from cachewatch.tasks import FailureLog, Signal, for_trio, retry, wall_clock

from .._election import process_name
from ._handlers import MAX_MESSAGE_LENGTH, Handler, JobContext, Progress, Term, clipped
from ._job import FRESH_START, Entry, Job, JobFailed, State, read, unclaimed, update
from ._queue import Planner, View
from ._takers import Asker, Takers

log = logging.getLogger("cachewatch.control")

T = TypeVar("T")

RENEWALS_PER_LEASE = 4
_MAX_FAILED_RENEWALS = 3
_ROLLBACK_TIMEOUT = 5
_SHUTDOWN_GRACE = 15


class LeaseLost(Exception):
    """The job is another's, or gone."""


class Claim:
    """The writes that only the worker of a job makes."""

    def __init__(self, store: Store, entry: Entry, grant: Grant) -> None:
        self._store = store
        self.grant = grant
        self.entry = entry
        #: When the last write that counts as a renewal was begun. Others can only have seen it later.
        self.renewed_at = trio.current_time()

    async def take(self, worker: str, lease: float) -> None:
        """It may be called again if the store's answer was lost."""
        id, grant = self.entry.spec.id, self.grant
        while True:
            self.renewed_at = trio.current_time()
            try:
                self.entry = await update(
                    self._store,
                    self.entry,
                    state="working",
                    epoch=grant.epoch,
                    token=grant.token,
                    attempts=self.entry.status.attempts + 1,
                    worker=worker,
                    lease=lease,
                    in_question=False,
                    started_at=wall_clock()(),
                    **FRESH_START,
                )
                return
            except (Conflict, NotFound):
                current = await read(self._store, self.entry.name)
                if current is not None and current.runs_under(grant.token):  # an earlier try got through
                    self.entry = current
                    await self.renew()  # that may have been long ago
                    return
                if current is None or not current.awaits_claim(id, grant):
                    raise LeaseLost from None
                self.entry = current

    async def renew(self, **progress: Any) -> None:
        began = trio.current_time()
        while not await self._write(renewals=self.entry.status.renewals + 1, **progress):
            pass
        self.renewed_at = began

    async def finish(self, **outcome: Any) -> None:
        """Write the final state. It may be called again if the store's answer was lost."""
        while not self.entry.finished and not await self._write(finished_at=time.time(), **outcome):
            pass

    async def postpone(self, pause: float, **outcome: Any) -> None:
        """Queue a job whose run has failed again, for after a pause; or end it, if it has been cancelled meanwhile."""
        later = {"retries": self.entry.status.retries + 1, "retry_at": wall_clock()() + pause}
        while not self.entry.status.cancel_requested:
            if await self._write(**unclaimed(outcome["message"]) | later):
                return
        await self.finish(state="cancelled", message="cancelled")

    async def roll_back(self, why: str = "a shutdown interrupted it", *, ran: bool = True) -> None:
        """Give the job back as if it had not been started; or end it, if it has been cancelled meanwhile."""
        while True:
            status = self.entry.status
            if status.cancel_requested:
                return await self.finish(state="cancelled", message="cancelled")
            if await self._write(**unclaimed(why) | {"ran": ran}, attempts=status.attempts - 1):
                return None

    async def _write(self, **changes: Any) -> bool:
        """False if the record had changed, and is still ours."""
        if self.entry.finished:  # by another request of an outside worker
            return True
        try:
            self.entry = await update(self._store, self.entry, **changes)
        except (Conflict, NotFound):
            current = await read(self._store, self.entry.name)
            if current is None or current.status.token != self.grant.token:
                raise LeaseLost from None
            self.entry = current
            return False
        return True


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
        self._term = Term()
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
                result = await self._call(job, JobContext(cache, self._progress, self._tell_if_cancelled, self._term))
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
        self._scope.deadline = self._term.ends_at = self._deadline()
        self._term.gone_by = self._lapses_at() + self._lease / 8  # half the time until others take the job
        self._term.changed.set()

    def _is_cancelled(self) -> bool:
        # By the clock too: after a pause, a thread may run before the event loop has caught up.
        return self.stopped is not None or self._clock() >= self._deadline()

    def _tell_if_cancelled(self) -> bool:
        if self._is_cancelled():
            self._was_told_to_stop = True
        return self._was_told_to_stop

    async def _call(self, job: Job, context: JobContext) -> tuple[State, str]:
        token = trio.lowlevel.current_trio_token()

        def tell() -> None:
            with contextlib.suppress(trio.RunFinishedError):
                token.run_sync_soon(self._news.set)

        self._progress.on_news = tell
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
        self._extend()
        if self.claim.entry.status.cancel_requested:
            self.stop(Stop.CANCELLED)


class Workers:
    def __init__(self, view: View, handlers: Mapping[str, Handler], count: int, lease: float) -> None:
        self._records = view.records
        self._ledger = view.records.ledger
        self._view = view
        self._handlers = handlers
        self._count = count
        self._lease = lease
        self._name = process_name()
        self.takers = Takers(handlers)
        self._planner = Planner(view.queue, self.takers)
        self._failures = FailureLog("running jobs")
        self._stopping = False
        #: By the token of their grant.
        self.runs: dict[str, Run] = {}
        self._by_name: dict[str, Run] = {}
        self._releases: dict[str, str] = {}
        view.on_claimed_change = self._claim_changed

    def release(self, id: str, grant: Grant) -> None:
        """Free a grant that is known to be void."""
        self._releases[grant.token] = id
        self._view.news.set()

    async def run(self) -> None:
        """Work until cancelled, then roll back the jobs that are under way."""
        async with trio.open_nursery() as nursery:
            work = trio.CancelScope(shield=True)
            nursery.start_soon(self._work, work)
            try:
                await trio.sleep_forever()
            finally:
                self._stopping = True
                work.deadline = trio.current_time() + _SHUTDOWN_GRACE
                for run in self.runs.values():
                    run.stop(Stop.SHUTDOWN)
                self._view.news.set()

    async def _work(self, scope: trio.CancelScope) -> None:
        with scope:
            async with trio.open_nursery() as nursery:
                dispatch = partial(self._dispatch, nursery)
                with contextlib.suppress(StoreError):  # at the very end, grants are left to another's janitor
                    while self._has_work():
                        wrote = await self._retry(dispatch, StoreError, lambda: self._stopping and not self.runs)
                        if not wrote and self._has_work():
                            await self._view.news.wait()

    def _has_work(self) -> bool:
        return not self._stopping or bool(self.runs or self._releases)

    async def _retry(
        self, write: Callable[[], Awaitable[T]], errors: type[StoreError], give_up: Callable[[], bool] | None = None
    ) -> T:
        return await retry(write, errors, self._failures, delays=(0.05, 5), give_up=give_up or (lambda: self._stopping))

    async def _dispatch(self, nursery: trio.Nursery) -> bool:
        """One write to the ledger, if there is anything to write."""
        planner, releases = self._planner, dict[str, str]()
        wrote = False

        def take_back() -> None:
            while planner.chosen:
                self._view.put_back(planner.chosen.pop()[0])

        def decide(state: PoolState) -> PoolState | None:
            nonlocal wrote
            take_back()
            releases.update(self._releases)
            may_start = self._view.live and not self._stopping
            free = self.takers.begin(
                self._count - len(self.runs) if may_start else 0, planner.chosen, outside=may_start
            )
            planned = planner.plan(state, releases, free)
            wrote = planned is not None
            return planned

        try:
            await self._ledger.change(decide)
        except StoreError:
            take_back()  # if the grants were written after all, they are orphans like any other
            raise
        finally:
            if planner.hopeless:
                nursery.start_soon(self._give_up, planner.hopeless)
                planner.hopeless = []
        for token in releases:
            del self._releases[token]
        for (entry, grant), asker in zip(planner.chosen, self.takers.assigned(), strict=True):
            claim = Claim(self._records.store, entry, grant)
            if asker is not None:
                asker.is_being_served = True
                nursery.start_soon(self._hand_over, claim, asker)
                continue
            run = self.runs[grant.token] = Run(claim, self._handlers[entry.spec.action], self._lease, self._failures)
            if self._stopping:
                run.stop(Stop.SHUTDOWN)
            nursery.start_soon(self._see_through, run, name=f"job {entry.name}")
        for asker in self.takers.unserved:
            asker.considered.set()
        planner.chosen = []
        return wrote

    async def _see_through(self, run: Run) -> None:
        claim, grant, name = run.claim, run.claim.grant, run.claim.grant.job
        try:
            try:
                # Giving up on a write that got through would use up an attempt in which no handler ran.
                await self._retry(partial(claim.take, self._name, self._lease), Unavailable)
                self._by_name[name] = run
                self._claim_changed(name, self._view.entries.get(name))
                is_void = await self._carry_out(run)
            except LeaseLost:
                is_void = True
            finally:
                del self.runs[grant.token]
                if self._by_name.get(name) is run:
                    del self._by_name[name]
                self._view.news.set()
            await self.wind_up(claim, is_void=is_void)
        except StoreError as error:
            self._failures.record(error)  # the janitor takes it from wherever this got to

    async def _hand_over(self, claim: Claim, asker: Asker) -> None:
        try:
            with contextlib.suppress(LeaseLost):
                await self._retry(partial(claim.take, asker.worker, asker.lease), Unavailable)
                if await self._fails_recheck(claim):
                    return await self.wind_up(claim, is_void=True)
                if asker in self.takers.askers:
                    del self.takers.askers[asker]
                    asker.entry = self._records.noted(claim.entry)
                    asker.considered.set()
                    asker.served.set()
                    return None
                await claim.roll_back("the worker that asked for it has left", ran=claim.entry.status.ran)
            await self.wind_up(claim, is_void=True)
        except StoreError as error:
            self._failures.record(error)
        finally:
            asker.is_being_served = False
            self._view.news.set()

    async def wind_up(self, claim: Claim, *, is_void: bool) -> None:
        """After an attempt: free its room if its claim has ended, and move a finished job to the history."""
        if is_void:
            self.release(claim.entry.spec.id, claim.grant)
        if claim.entry.finished:
            _log_end(claim.entry)
            await self._records.archive(claim.entry)
        elif claim.entry.status.retry_at is not None:
            spec, why = claim.entry.spec, claim.entry.status.message[-200:]
            log.warning("job %s for %s failed, and will be tried again: %s", spec.action, spec.subject, why)

    async def _fails_recheck(self, claim: Claim) -> bool:
        """Give the job back if it may not start after all: claiming it may have taken long."""
        if self._view.queue.may_start(claim.entry):
            return False
        await self._retry(partial(claim.roll_back, "", ran=claim.entry.status.ran), StoreError)
        return True

    async def _carry_out(self, run: Run) -> bool:
        """Run a claimed job, and say whether the claim has ended."""
        claim = run.claim
        if await self._fails_recheck(claim):
            return True
        outcome = await run.outcome(claim.entry.job(self._ledger.state.tree), self._view.cache)
        if outcome is None and run.stopped is Stop.LEASE_LOST:
            log.warning("job %s was stopped, as its claim was lost or could not be renewed", claim.entry.name)
            return False

        pause = run.pause_before_retry() if outcome is not None and outcome["state"] == "error" else None

        async def end_claim() -> bool:
            with trio.move_on_after(_ROLLBACK_TIMEOUT if self._stopping else math.inf):
                if outcome is None:
                    await claim.roll_back()
                elif pause is None:
                    await claim.finish(**outcome)
                else:
                    await claim.postpone(pause, **outcome)
                return True
            raise Unavailable(f"the store did not take job {claim.entry.name} back in time")

        return await self._retry(end_claim, StoreError)

    def _claim_changed(self, name: str, entry: Entry | None) -> None:
        """Pass on a cancel or a take-over as soon as the watch tells of it, rather than at the next renewal."""
        run = self._by_name.get(name)
        if run is None or entry is None or entry.record.version <= run.claim.entry.record.version:
            return
        if entry.status.token != run.claim.grant.token:
            run.stop(Stop.LEASE_LOST)
        elif entry.status.cancel_requested:
            run.stop(Stop.CANCELLED)

    async def _give_up(self, entries: list[Entry]) -> None:
        """End jobs for which the tree has lost its room: left waiting, they would stall all behind them."""
        try:
            tree = (await self._ledger.read()).tree
            while entries:
                spec = entries[-1].spec
                if reason := why_never(tree, spec.pool, spec.needs, spec.controller):
                    with contextlib.suppress(Conflict, NotFound):
                        _log_end(await self._records.end(entries[-1], "error", f"it can no longer start: {reason}"))
                else:
                    self._view.put_back(entries[-1])
                entries.pop()
        except StoreError as error:
            self._failures.record(error)
            await trio.sleep(0 if self._stopping else 1)
            for entry in entries:
                self._view.put_back(entry)
        self._view.news.set()


def _log_end(entry: Entry) -> None:
    level = logging.WARNING if entry.status.state == "error" else logging.INFO
    if log.isEnabledFor(level):
        message = f": {entry.status.message[-200:]}" if entry.status.message else ""
        spec = entry.spec
        log.log(level, "job %s for %s ended as %s%s", spec.action, spec.subject, entry.status.state, message)
