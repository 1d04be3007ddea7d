"""The writes in a job's life: queueing, claiming, ending, and moving it to the history."""

import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
import trio
from msgspec.structs import replace as changed

from cachewatch.base import ConfigError
from cachewatch.control.pools import Grant, Ledger
from cachewatch.store import AlreadyExists, Conflict, NotFound, Record, Store

from ._job import (
    HISTORY_KIND,
    NEW,
    Entry,
    JobError,
    Receipt,
    Request,
    Spec,
    State,
    Status,
    create,
    history_name,
    read,
    replace,
    spec_of,
    update,
)

_RESERVED = Status(state="reserved")
#: What is left of a record must always hold the status, or the job could never end.
_MAX_SPEC_SIZE = 3 * 2**18


class Records:
    def __init__(self, store: Store, ledger: Ledger) -> None:
        self.store = store
        self._ledger = ledger
        #: The latest write that a caller may expect to read back.
        self.last_write: Record | None = None
        #: How many jobs this process has moved to the history, by action and state.
        self.archived: Counter[tuple[str, str]] = Counter()

    async def insert(self, name: str, request: Request, again: bool) -> tuple[Entry, str]:
        """Queue a request. Returns the record, and the id of the job that will carry it out."""
        while True:
            with contextlib.suppress(AlreadyExists):
                return self.noted(await create(self.store, name, spec_of(request))), request.id
            if (entry := await self._unfinished(name)) is None:
                continue
            if not again and entry.status.state != "reserved":
                busy = "running" if entry.status.state == "working" else "waiting"
                raise JobError("already_exists", f'the job "{name}" ({entry.spec.action}) is already {busy}')
            with contextlib.suppress(Conflict, NotFound):
                return await self._join(entry, request, entry.spec.receipt)

    async def deliver(
        self, name: str, request: Request, receipt: Receipt, is_owed: Callable[[], Awaitable[bool]]
    ) -> bool:
        """Queue a request on behalf of another record exactly once, however often and by whomever this is called.

        The job's record holds the receipt until the other says `delivered`. So if `is_owed` finds that it doesn't,
        and the job's record is the same before and after, no one has delivered it. Absence can't be compared like
        that, as a job may come and go unseen: hence the name is reserved first.
        """
        while True:
            with contextlib.suppress(AlreadyExists, Conflict, NotFound):
                entry = await self._unfinished(name) or await create(self.store, name, spec_of(request), _RESERVED)
                if entry.spec.receipt == receipt:
                    await self._acknowledge(receipt)
                    return False
                if not await is_owed():
                    if entry.status.state == "reserved":
                        await self.store.delete(entry.record)
                    return False
                await self._acknowledge(entry.spec.receipt)
                await self._join(entry, request, receipt)
                await self._acknowledge(receipt)
                return True

    async def end(self, entry: Entry, state: State, message: str, spec: Spec | None = None) -> Entry:
        """End a job that no one is running, and make every grant and claim for it void."""
        ended = await update(self.store, entry, spec, state=state, message=message, token=None, finished_at=time.time())
        await self.archive(ended)
        return ended

    async def archive(self, entry: Entry) -> None:
        """Copy a finished job to the history, then free its name or hand it to the job that follows."""
        successor = await self._archive_one(entry)
        while successor is not None and successor.finished:  # it was cancelled while it waited
            successor = await self._archive_one(successor)

    async def _archive_one(self, entry: Entry) -> Entry | None:
        job = entry.job(self._ledger.books.tree)
        with contextlib.suppress(AlreadyExists):
            name, spec = history_name(job), msgspec.to_builtins(job)
            await self.store.create(
                HISTORY_KIND, name, spec=spec, status={"state": job.state}, labels={"job": job.name}
            )
            self.archived[job.action, job.state] += 1
        await self._acknowledge(entry.spec.receipt)
        # A finished record is never changed but in these two ways, so a conflict means that it has been done.
        with contextlib.suppress(Conflict, NotFound):
            if not entry.spec.following:
                self.wrote(await self.store.delete(entry.record))
                return None
            request = entry.spec.following[0]
            dropped = Status(state="cancelled", message="cancelled before it started", finished_at=time.time())
            spec = spec_of(changed(request, cancelled=False), entry.spec.following[1:])
            return self.noted(await replace(self.store, entry, spec, dropped if request.cancelled else NEW))
        return None

    def noted(self, entry: Entry) -> Entry:
        self.wrote(entry.record)
        return entry

    def wrote(self, record: Record) -> None:
        if self.last_write is None or record.version >= self.last_write.version:
            self.last_write = record

    async def _unfinished(self, name: str) -> Entry | None:
        while (entry := await read(self.store, name)) is not None and entry.finished:
            await self.archive(entry)
        return entry

    async def _join(self, entry: Entry, request: Request, receipt: Receipt | None) -> tuple[Entry, str]:
        """Make sure that a run of the action starts after now. One that is yet to start serves, with the new input."""
        spec = changed(entry.spec, receipt=receipt)
        if entry.status.state == "reserved":
            return self.noted(await replace(self.store, entry, spec_of(request, (), receipt), NEW)), request.id
        twin = next((each for each in spec.following if each.action == request.action and not each.cancelled), None)
        if twin is not None:
            following = (changed(twin, input=request.input) if each is twin else each for each in spec.following)
            spec, id = changed(spec, following=tuple(following)), twin.id
        elif entry.status.state == "pending" and spec.action == request.action:
            spec, id = changed(spec, input=request.input), spec.id
        else:
            spec, id = changed(spec, following=(*spec.following, request)), request.id
        if len(msgspec.json.encode(spec)) > _MAX_SPEC_SIZE:
            raise ConfigError("input", f'too much waits under the name "{entry.name}" already')
        return self.noted(await update(self.store, entry, spec)), id

    async def _acknowledge(self, receipt: Receipt | None) -> None:
        while receipt is not None:
            record = await self.store.get(receipt.kind, receipt.name)
            if record is None or record.uid != receipt.uid or record.status.get("delivered"):
                return
            with contextlib.suppress(Conflict, NotFound):
                await self.store.update(record, status={"delivered": True})
                return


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
