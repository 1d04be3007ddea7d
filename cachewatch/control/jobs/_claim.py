"""A claim on a job. Each write under it compares the record, and goes ahead only while the token in it is ours."""

import time
from typing import Any

import trio

from cachewatch.store import Conflict, NotFound, Store

from ..pools._ledger import Grant
from ._entry import Entry, read, update


class LeaseLost(Exception):
    """The job is another's, or gone."""


class Claim:
    def __init__(self, store: Store, entry: Entry, grant: Grant) -> None:
        self._store = store
        self._grant = grant
        self.entry = entry
        #: When the last write that counts as a renewal was begun. Others can only have seen it later.
        self.renewed_at = trio.current_time()

    async def take(self, worker: str, lease: float) -> None:
        """It may be called again if the store's answer was lost."""
        id, grant = self.entry.spec.id, self._grant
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
                    started_at=time.time(),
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

    async def roll_back(self) -> None:
        """Give the job back as if it had not been started; or end it, if it has been cancelled meanwhile."""
        while True:
            status = self.entry.status
            if status.cancel_requested:
                return await self.finish(state="cancelled", message="cancelled")
            if await self._write(**unclaimed("a shutdown interrupted it"), attempts=status.attempts - 1):
                return None

    async def _write(self, **changes: Any) -> bool:
        """False if the record had changed, and is still ours."""
        try:
            self.entry = await update(self._store, self.entry, **changes)
        except (Conflict, NotFound):
            current = await read(self._store, self.entry.name)
            if current is None or current.status.token != self._grant.token:
                raise LeaseLost from None
            self.entry = current
            return False
        return True


FRESH_START: dict[str, Any] = {"progress": 0, "message": "", "errors": (), "warnings": ()}


def unclaimed(why: str) -> dict[str, Any]:
    """The fields of a job that goes back to the queue."""
    return {**FRESH_START, "state": "pending", "token": None, "worker": None, "started_at": None, "message": why}
