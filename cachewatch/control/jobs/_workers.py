"""Starts jobs and sees them through.

A job starts in two writes: a grant in the ledger, which holds its room in the pool, then the claim on its own record.
The grant is released only once that claim can no longer be made or used. One write to the ledger carries all the
grants and releases that have come up since the last, so the busier a process is, the less each job costs.
"""

import contextlib
import logging
import math
from collections.abc import Mapping

import trio

from cachewatch.pipeline import Backoff, Cache, FailureLog
from cachewatch.store import Conflict, NotFound, StoreError, Unavailable

from .._election import process_name
from ..pools._admission import why_never
from ..pools._ledger import Books, Grant, Ledger
from ._claim import Claim, LeaseLost
from ._entry import Entry
from ._handlers import Handler
from ._plan import Planner
from ._records import Records
from ._run import Run, Stop
from ._view import View

log = logging.getLogger("cachewatch.control")

_ROLLBACK_TIMEOUT = 5
_SHUTDOWN_GRACE = 15


class Workers:
    def __init__(
        self,
        cache: Cache,
        records: Records,
        ledger: Ledger,
        view: View,
        handlers: Mapping[str, Handler],
        *,
        count: int,
        lease: float,
    ) -> None:
        self._cache = cache
        self._records = records
        self._ledger = ledger
        self._view = view
        self._handlers = handlers
        self._count = count
        self._lease = lease
        self._name = process_name()
        self._planner = Planner(view.queue, handlers)
        self._failures = FailureLog("running jobs")
        self._stopping = False
        #: By the token of their grant.
        self.runs: dict[str, Run] = {}
        self._by_name: dict[str, tuple[str, Run]] = {}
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
        pause = Backoff(0.05, 5)
        with scope:
            async with trio.open_nursery() as nursery:
                while not self._stopping or self.runs or self._releases:
                    try:
                        if not await self._dispatch(nursery):
                            await self._view.news.wait()
                        pause.reset()
                    except StoreError as error:
                        self._failures.record(error)
                        if self._stopping and not self.runs:
                            break
                        await trio.sleep(pause.next_delay())

    async def _dispatch(self, nursery: trio.Nursery) -> bool:
        """One write to the ledger, if there is anything to write."""
        planner, releases = self._planner, dict[str, str]()
        wrote = False

        def take_back() -> None:
            while planner.chosen:
                self._view.put_back(planner.chosen.pop()[0])

        def decide(books: Books) -> Books | None:
            nonlocal wrote
            take_back()
            releases.update(self._releases)
            free = 0 if self._stopping or not self._view.live else self._count - len(self.runs)
            planned = planner.plan(books, releases, free)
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
        for entry, grant in planner.chosen:
            claim = Claim(self._records.store, entry, grant)
            run = self.runs[grant.token] = Run(claim, self._handlers[entry.spec.action], self._lease, self._failures)
            if self._stopping:
                run.stop(Stop.SHUTDOWN)
            nursery.start_soon(self._see_through, run, grant, name=f"job {entry.name}")
        planner.chosen = []
        return wrote

    async def _see_through(self, run: Run, grant: Grant) -> None:
        claim, name = run.claim, grant.job
        try:
            try:
                await self._take(claim)
                self._by_name[name] = grant.token, run
                self._claim_changed(name, self._view.entries.get(name))
                is_void = await self._carry_out(run)
            except LeaseLost:
                is_void = True
            finally:
                del self.runs[grant.token]
                if self._by_name.get(name) == (grant.token, run):
                    del self._by_name[name]
                self._view.news.set()
            if is_void:
                self.release(claim.entry.spec.id, grant)
            if claim.entry.finished:
                _log_end(claim.entry)
                await self._records.archive(claim.entry)
        except StoreError as error:
            self._failures.record(error)  # the janitor takes it from wherever this got to

    async def _take(self, claim: Claim) -> None:
        """Giving up on a write that got through would use up an attempt in which no handler ran."""
        pause = Backoff(0.05, 5)
        while True:
            try:
                return await claim.take(self._name, self._lease)
            except Unavailable as error:
                if self._stopping:
                    raise
                self._failures.record(error)
            await trio.sleep(pause.next_delay())

    async def _carry_out(self, run: Run) -> bool:
        """Run a claimed job, and say whether the claim has ended."""
        claim = run.claim
        outcome = await run.outcome(claim.entry.job(self._ledger.books.tree), self._cache)
        if outcome is None and run.stopped is Stop.LEASE_LOST:
            log.warning("job %s was stopped, as its claim was lost or could not be renewed", claim.entry.name)
            return False
        pause = Backoff(0.05, 5)
        while True:
            try:
                with trio.move_on_after(_ROLLBACK_TIMEOUT if self._stopping else math.inf):
                    await (claim.roll_back() if outcome is None else claim.finish(**outcome))
                    return True
                raise Unavailable(f"the store did not take job {claim.entry.name} back in time")
            except StoreError as error:
                if self._stopping:
                    raise
                self._failures.record(error)
                await trio.sleep(pause.next_delay())

    def _claim_changed(self, name: str, entry: Entry | None) -> None:
        """Pass on a cancel or a take-over as soon as the watch tells of it, rather than at the next renewal."""
        token, run = self._by_name.get(name, ("", None))
        if run is None or entry is None or entry.record.version <= run.claim.entry.record.version:
            return
        if entry.status.token != token:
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
        log.log(
            level, "job %s for %s ended as %s%s", entry.spec.action, entry.spec.subject, entry.status.state, message
        )
