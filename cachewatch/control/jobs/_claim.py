"""A worker's hold on one attempt at a job. Every write under it checks its token."""

from typing import Any

import trio

from cachewatch.control.pools import Grant
from cachewatch.store import Conflict, NotFound, Store
from cachewatch.tasks import wall_time

from ._job import FRESH_START, Entry, read, unclaimed, update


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
                    started_at=wall_time(),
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
        while not self.entry.finished and not await self._write(finished_at=wall_time(), **outcome):
            pass

    async def postpone(self, pause: float, **outcome: Any) -> None:
        """Queue a job whose run has failed again, for after a pause; or end it, if it has been cancelled meanwhile."""
        later = {"retries": self.entry.status.retries + 1, "retry_at": wall_time() + pause}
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
