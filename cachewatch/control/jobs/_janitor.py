"""Finishes what a process that died or stalled has left half done. Every process runs one, and they may race.

Nothing is judged by another machine's clock: a claim has expired when it has stood unchanged for its lease on ours.
The write that acts on it compares the very record that was timed, so a lagging view can't do harm.
"""

import contextlib
import logging
import math
from collections.abc import Awaitable, Callable, Container, Iterable
from functools import partial

import trio

from cachewatch.control.pools import Grant
from cachewatch.store import Conflict, NotFound, StoreError, Unavailable
from cachewatch.tasks import FailureLog, wall_time

from ._job import Entry, read, unclaimed, update
from ._queue import View
from ._workers import Workers

log = logging.getLogger("cachewatch.control")

#: A claimant stops at the end of its lease. The rest is its time to do so, and covers clocks that drift.
EXPIRY_IN_LEASES = 1.25
#: How long a job waits for some process to have a handler for it, which must outlast a restart.
UNHANDLED_IN_LEASES = 20
_ROUNDS_PER_LEASE = 4
_AT_ONCE = 32

Chore = Callable[[], Awaitable[object]]


class Janitor:
    def __init__(
        self, view: View, workers: Workers, actions: Container[str], lease: float, retention: float, max_history: int
    ) -> None:
        self._records = view.records
        self._store = view.records.store
        self._ledger = view.records.ledger
        self._view = view
        self._workers = workers
        self._actions = actions
        self._lease = lease
        self._retention = retention
        self._max_history = max_history
        self._failures = FailureLog("tidying up after jobs")
        self._grants_seen: dict[str, float] = {}
        self._last_outage_at = -math.inf

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._view.queue_retries)
            # Apart, so that a long clear-out never delays an expiry.
            nursery.start_soon(self._repeat, self._unhandled_jobs)
            nursery.start_soon(self._repeat, self._old_history)
            await self._repeat(lambda: [*self._stuck_jobs(), *self._stray_grants()])

    async def _repeat(self, find: Callable[[], Iterable[Chore]]) -> None:
        while True:
            await trio.sleep(self._lease / _ROUNDS_PER_LEASE)
            if not self._view.live:
                self._last_outage_at = trio.current_time()
                continue
            chores = list(find())[::-1]
            async with trio.open_nursery() as nursery:
                for _ in range(min(len(chores), _AT_ONCE)):
                    nursery.start_soon(self._do, chores)

    async def _do(self, chores: list[Chore]) -> None:
        while chores:
            try:
                with contextlib.suppress(Conflict, NotFound):
                    await chores.pop()()
            except StoreError as error:
                self._failures.record(error)
                if isinstance(error, Unavailable):
                    self._last_outage_at = trio.current_time()
                return

    def _stuck_jobs(self) -> Iterable[Chore]:
        now = trio.current_time()
        for name, since in self._view.unchanged_since.items():
            entry = self._view.entries[name]
            if entry.status.state == "working" and now - since >= entry.status.lease * EXPIRY_IN_LEASES:
                yield partial(self._expire, entry)
            elif entry.finished and now - since >= self._lease / _ROUNDS_PER_LEASE:
                yield partial(self._records.archive, entry)
            elif entry.status.state == "reserved" and now - since >= self._lease:
                yield partial(self._store.delete, entry.record)
            elif entry.status.in_question and entry.status.state == "pending" and entry.spec.action in self._actions:
                yield partial(update, self._store, entry, in_question=False)

    async def _expire(self, entry: Entry) -> None:
        status = entry.status
        attempt = status.attempts - status.retries
        lost = f"its worker {status.worker} was lost in attempt {attempt} of {entry.spec.max_attempts}"
        if status.cancel_requested:
            await self._records.end(entry, "cancelled", "cancelled")
        elif attempt >= entry.spec.max_attempts:
            await self._records.end(entry, "error", lost)
        else:
            await update(self._store, entry, **unclaimed(lost))
        log.warning("job %s: %s", entry.name, lost)
        if (grant := self._ledger.state.grants.get(entry.spec.id)) is not None and grant.token == status.token:
            self._workers.release(entry.spec.id, grant)

    def _stray_grants(self) -> Iterable[Chore]:
        now, grants, seen = trio.current_time(), self._ledger.state.grants, self._grants_seen
        self._grants_seen = {grant.token: seen.get(grant.token, now) for grant in grants.values()}
        for id, grant in grants.items():
            entry = self._view.entries.get(grant.job)
            in_use = grant.token in self._workers.runs or (entry is not None and entry.runs_under(grant.token))
            if grant.token in seen and not in_use:
                yield partial(self._reclaim, id, grant, overdue=now - seen[grant.token] >= self._lease)

    async def _reclaim(self, id: str, grant: Grant, overdue: bool) -> None:
        entry = await read(self._store, grant.job)
        if entry is not None and entry.runs_under(grant.token):
            return
        if entry is not None and entry.awaits_claim(id, grant):
            if not overdue:
                return
            await update(self._store, entry, epoch=grant.epoch)  # its holder may only be paused
        self._workers.release(id, grant)

    def _unhandled_jobs(self) -> Iterable[Chore]:
        """Processes may differ in their handlers, so a job that we can't run is put in question before it is failed."""
        now = trio.current_time()
        for _, action, lane in self._view.queue.each_lane():
            if action in self._actions:
                continue
            head = lane.head()
            if not head.status.in_question:
                yield partial(update, self._store, head, in_question=True)
                continue
            # No one can answer while the store is out of reach.
            asked_at = max(self._view.unchanged_since[head.name], self._last_outage_at)
            if now - asked_at >= self._lease * UNHANDLED_IN_LEASES:
                yield partial(self._fail_unhandled, head, list(lane.members.values()))

    async def _fail_unhandled(self, head: Entry, entries: list[Entry]) -> None:
        message = f'no process has a handler for the action "{head.spec.action}"'
        await self._records.end(head, "error", message)  # a conflict here is an answer that we have yet to see
        log.warning("%s; ending its %d waiting jobs", message, len(entries))
        for entry in entries:
            with contextlib.suppress(Conflict, NotFound):
                await self._records.end(entry, "error", message)

    def _old_history(self) -> Iterable[Chore]:
        records = sorted(self._view.history.values(), key=lambda record: record.version)
        surplus, horizon = len(records) - self._max_history, wall_time() - self._retention
        for place, record in enumerate(records):
            if place < surplus or record.created_at < horizon:
                yield partial(self._store.delete, record)
