"""The writes that queue, claim, end and archive a job, and the order of the jobs that wait under one name."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
import trio
from msgspec.structs import replace

from cachewatch.base import ConfigError
from cachewatch.control.pools import Grant, Ledger
from cachewatch.store import (
    AlreadyExists,
    Conflict,
    NotFound,
    Record,
    Store,
    plain,
)
from cachewatch.tasks import wall_time

from ._job import (
    FRESH_START,
    HISTORY_KIND,
    NEW,
    Entry,
    JobError,
    Receipt,
    Spec,
    State,
    Status,
    Submission,
    create,
    history_name,
    read,
    rewrite,
    spec_of,
    unclaimed,
    update,
)

#: What is left of a record must always hold the status, or the job could never end.
_MAX_SPEC_SIZE = 3 * 2**18
_RESERVED = Status(state="reserved")


class Records:
    def __init__(self, store: Store, ledger: Ledger) -> None:
        self.store = store
        self.ledger = ledger
        #: The latest write that a caller may expect to read back.
        self.last_write: Record | None = None
        #: How many jobs this process has moved to the history, by action and state.
        self.archived: Counter[tuple[str, str]] = Counter()

    async def insert(self, name: str, request: Submission, again: bool) -> tuple[Entry, str]:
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
        self, name: str, request: Submission, receipt: Receipt, is_owed: Callable[[], Awaitable[bool]]
    ) -> bool:
        """Queue a request on behalf of another record exactly once, however often and by whomever this is called.

        The job's record holds the receipt until the other has its flag. So if `is_owed` finds that it hasn't,
        and the job's record is the same before and after, no one has delivered it. Absence can't be compared like
        that, as a job may come and go unseen: hence the name is reserved first.
        """
        while True:
            with contextlib.suppress(AlreadyExists, Conflict, NotFound):
                entry = await self._unfinished(name) or await create(self.store, name, spec_of(request), _RESERVED)
                await self.acknowledge(entry.spec.receipt)
                if entry.spec.receipt == receipt:
                    return False
                if not await is_owed():
                    if entry.status.state == "reserved":
                        await self.store.delete(entry.record)
                    return False
                await self._join(entry, request, receipt)
                await self.acknowledge(receipt)
                return True

    async def end(self, entry: Entry, state: State, message: str, spec: Spec | None = None) -> Entry:
        """End a job that no one is running, and make every grant and claim for it void."""
        ended = await update(self.store, entry, spec, state=state, message=message, token=None, finished_at=wall_time())
        await self.archive(ended)
        return ended

    async def archive(self, entry: Entry) -> None:
        """Copy a finished job to the history, then free its name or hand it to the job that follows."""
        successor = await self._archive_one(entry)
        while successor is not None and successor.finished:  # it was cancelled while it waited
            successor = await self._archive_one(successor)

    async def _archive_one(self, entry: Entry) -> Entry | None:
        job = entry.job(self.ledger.state.tree)
        with contextlib.suppress(AlreadyExists):
            status: dict[str, Any]
            spec, status, labels = plain(job), {"state": job.state}, {"job": job.name}
            if entry.status.token is not None:  # by which an outside worker's repeated request is known
                status["token"] = entry.status.token
            if entry.spec.origin is not None:  # so that a retry is rechecked and limited too
                status["origin"] = plain(entry.spec.origin)
            await self.store.create(HISTORY_KIND, history_name(job), spec=spec, status=status, labels=labels)
            self.archived[job.action, job.state] += 1
        await self.acknowledge(entry.spec.receipt)
        following = entry.spec.following
        if not entry.has_started and (skipped := _occurrence(entry.spec)) and not _resolves(entry.spec):
            await self.acknowledge(skipped)
            following = tuple(
                replace(each, cancelled=True) if _occurrence(each) == skipped else each for each in following
            )
        # A finished record is never changed but in these two ways, so a conflict means that it has been done.
        with contextlib.suppress(Conflict, NotFound):
            if not following:
                self.wrote(await self.store.delete(entry.record))
                return None
            request = following[0]
            dropped = Status(state="cancelled", message="cancelled before it started", finished_at=wall_time())
            spec = spec_of(replace(request, cancelled=False), following[1:])
            return self.noted(await rewrite(self.store, entry, spec, dropped if request.cancelled else NEW))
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

    async def _join(self, entry: Entry, request: Submission, receipt: Receipt | None) -> tuple[Entry, str]:
        """Make sure that a run of the action starts after now. One that is yet to start serves, with the new input."""
        spec = replace(entry.spec, receipt=receipt)
        if entry.status.state == "reserved":
            return self.noted(await rewrite(self.store, entry, spec_of(request, (), receipt), NEW)), request.id
        line: list[Submission] = [spec, *spec.following]
        if (place := (_place_in_pairs if _occurrence(request) else _place_of_twin)(entry, line, request)) is None:
            line.append(request)
        else:
            origin = request.origin or line[place].origin
            line[place] = replace(line[place], input=request.input, origin=origin, cancelled=False)
        assert isinstance(line[0], Spec)
        spec, id = replace(line[0], following=tuple(line[1:])), line[-1 if place is None else place].id
        if len(msgspec.json.encode(spec)) > _MAX_SPEC_SIZE:
            raise ConfigError("input", f'too much waits under the name "{entry.name}" already')
        return self.noted(await update(self.store, entry, spec)), id

    async def acknowledge(self, receipt: Receipt | None) -> None:
        while receipt is not None:
            record = await self.store.get(receipt.kind, receipt.name)
            if record is None or record.uid != receipt.uid or record.status.get(receipt.flag):
                return
            with contextlib.suppress(Conflict, NotFound):
                await self.store.update(record, status={**record.status, receipt.flag: True})
                return


class LeaseLost(Exception):
    """The job is another's, or gone."""


class Claim:
    """A worker's hold on one attempt at a job, and the writes that only it makes. Each checks its token."""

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

    async def postpone(self, pause: float, message: str) -> None:
        """Queue a job whose run has failed again, for after a pause; or end it, if it has been cancelled meanwhile."""
        later = {"retries": self.entry.status.retries + 1, "retry_at": wall_time() + pause}
        while not self.entry.status.cancel_requested:
            if await self._write(**unclaimed(message) | later):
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


def _occurrence(request: Submission) -> Receipt | None:
    return request.origin.occurrence if request.origin else None


def _resolves(request: Submission) -> bool:
    return request.origin is not None and request.origin.resolves


def _place_of_twin(entry: Entry, line: list[Submission], request: Submission) -> int | None:
    """One that has been tried keeps its input: its id may have told a receiver that it has had this one."""
    for place in (*range(1, len(line)), *([] if entry.has_started else [0])):
        if line[place].action == request.action and not line[place].cancelled and not _occurrence(line[place]):
            return place
    return None


def _place_in_pairs(entry: Entry, line: list[Submission], request: Submission) -> int | None:
    """A trigger's firings and recoveries alternate. A firing that has yet to start serves for the next one too, and the
    recovery between them is called off until then, so an entity has at most two pairs however it flaps.
    """
    trigger = request.origin and request.origin.trigger
    own = [
        n for n, each in enumerate(line) if each.origin and each.origin.occurrence and each.origin.trigger == trigger
    ]
    recovery = own.pop() if own and _resolves(line[own[-1]]) else None
    if _resolves(request):
        return recovery if recovery and line[recovery].cancelled else None
    if not own or (last := line[own[-1]]).action != request.action or last.cancelled:
        return None
    if own[-1] == 0 and entry.has_started:
        return None
    if recovery:
        line[recovery] = replace(line[recovery], cancelled=True)
    return own[-1]
