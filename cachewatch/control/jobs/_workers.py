"""Starts jobs, here or for outside workers, and winds up each attempt.

A job starts in two writes: a grant in the ledger, which holds its room in the pool, then the claim on its own record.
The grant is released only once that claim can no longer be made or used. One write to the ledger carries all the
grants and releases that have come up since the last, so the busier a process is, the less each job costs.
"""

import contextlib
import logging
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import attrs
import trio

from cachewatch.control.pools import Grant, PoolState, why_never
from cachewatch.store import Conflict, NotFound, StoreError, Unavailable
from cachewatch.tasks import FailureLog, retry

from .._election import process_name
from ._handlers import Handler
from ._job import Entry
from ._queue import Planner, View
from ._records import Claim, LeaseLost
from ._run import Run, Stop

log = logging.getLogger("cachewatch.control")

T = TypeVar("T")

_ROLLBACK_TIMEOUT = 5
_SHUTDOWN_GRACE = 15


@attrs.define(eq=False)
class Asker:
    """An outside worker, for as long as it waits for a job."""

    actions: frozenset[str]
    worker: str
    lease: float
    #: Set once a plan has had nothing for it, or it has its job.
    considered: trio.Event = attrs.Factory(trio.Event)
    served: trio.Event = attrs.Factory(trio.Event)
    is_being_served: bool = False
    entry: Entry | None = None


class Takers:
    """Who could start a job now: this process's free workers, and outside workers that are asking for one.

    One plan serves them all, so a pool's order holds between jobs that run here and jobs that run elsewhere.
    As a container, it has the actions for which someone is left after the jobs that have been chosen so far.
    """

    def __init__(self, handlers: Mapping[str, Handler]) -> None:
        self._handlers = handlers
        #: Longest waiting first.
        self.askers: dict[Asker, None] = {}
        self.begin(0, (), outside=False)

    def begin(self, free_here: int, chosen: Sequence[tuple[Entry, Grant]], *, outside: bool) -> int:
        """Start a plan, which will add to `chosen`. Returns how many jobs could be taken."""
        self._free_here, self._chosen = free_here, chosen
        self._assigned: list[Asker | None] = []
        self.unserved = [asker for asker in self.askers if outside and not asker.is_being_served]
        return free_here + len(self.unserved)

    def __contains__(self, action: object) -> bool:
        if not isinstance(action, str) or (handler := self._handlers.get(action)) is None:
            return False
        self.assigned()
        return any(action in asker.actions for asker in self.unserved) if handler.is_external else self._free_here > 0

    def assigned(self) -> list[Asker | None]:
        """Who takes each chosen job. None is a worker of this process."""
        while len(self._assigned) < len(self._chosen):
            action = self._chosen[len(self._assigned)][0].spec.action
            asker = next((each for each in self.unserved if action in each.actions), None)
            self._assigned.append(asker)
            if asker is None:
                self._free_here -= 1
            else:
                self.unserved.remove(asker)
        return self._assigned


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
            spec, why = claim.entry.spec, _gist(claim.entry.status.message)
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
                    await claim.postpone(pause, outcome["message"])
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


def _gist(message: str) -> str:
    """A webhook's status comes first, and a command's last words last."""
    return message if len(message) <= 250 else f"{message[:100]} ... {message[-145:]}"


def _log_end(entry: Entry) -> None:
    level = logging.WARNING if entry.status.state == "error" else logging.INFO
    if log.isEnabledFor(level):
        message = f": {_gist(entry.status.message)}" if entry.status.message else ""
        spec = entry.spec
        log.log(level, "job %s for %s ended as %s%s", spec.action, spec.subject, entry.status.state, message)
