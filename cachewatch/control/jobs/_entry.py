"""A job as it is stored: one record, named so that the store itself refuses a duplicate.

    reserved ──▶ pending ──claim──▶ working ──▶ success, warning, error, cancelled ──▶ history
                    ▲                  │
                    └─ expiry, rollback┘

Every step is one compare-and-swap on this record, apart from the move to the history, which anyone may repeat.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import msgspec

from cachewatch.store import Record, Store, StoreError

from ..pools._ledger import Grant
from ..pools._tree import Tree
from ._job import FINAL_STATES, Job, State

JOB_KIND = "job"
HISTORY_KIND = "job-history"


class Request(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """What was asked for."""

    id: str
    action: str
    subject: str
    input: Any = None
    pool: str
    needs: dict[str, float]
    priority: int = 0
    controller: bool = False
    max_attempts: int
    submitted_at: float
    #: Only of a request that follows another: it goes straight to the history when its turn comes.
    cancelled: bool = False


class Receipt(msgspec.Struct, frozen=True, gc=False):
    """A record that must say `delivered` before the job that it led to may forget it."""

    kind: str
    name: str
    uid: str


class Spec(Request, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    #: Namesakes that run afterwards, at most one for each action.
    following: tuple[Request, ...] = ()
    receipt: Receipt | None = None


class Status(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    state: State | Literal["reserved"]
    #: The store's version at which the job was queued: an age that no machine's clock has a say in.
    sequence: int = 0
    #: Grows with every claim, and whenever a grant is made void.
    epoch: int = 0
    attempts: int = 0
    token: str | None = None
    worker: str | None = None
    #: The claim's length in seconds, and how often it has been renewed.
    lease: float = 0
    renewals: int = 0
    cancel_requested: bool = False
    #: A process without a handler for the action asks whether any has one.
    in_question: bool = False
    progress: float = 0
    message: str = ""
    errors: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    started_at: float | None = None
    finished_at: float | None = None


NEW = Status(state="pending")


class Entry(NamedTuple):
    record: Record
    spec: Spec
    status: Status

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def sequence(self) -> int:
        return self.status.sequence or self.record.version

    @property
    def finished(self) -> bool:
        return self.status.state in FINAL_STATES

    def awaits_claim(self, id: str, grant: Grant) -> bool:
        """Whether the holder of the grant can still claim this job."""
        return self.spec.id == id and self.status.state == "pending" and self.status.epoch < grant.epoch

    def runs_under(self, token: str) -> bool:
        return self.status.state == "working" and self.status.token == token

    def job(self, tree: Tree) -> Job:
        return _job(self.name, self.spec, self.status, tree)

    def jobs(self, tree: Tree) -> list[Job]:
        """This job and those that follow it."""
        if self.status.state == "reserved":
            return []
        jobs = [self.job(tree)]
        for request in self.spec.following:
            status = Status(state="pending", cancel_requested=request.cancelled)
            jobs.append(_job(self.name, request, status, tree, after=jobs[-1].id))
        return jobs


def _job(name: str, request: Request, status: Status, tree: Tree, after: str | None = None) -> Job:
    return Job(
        id=request.id,
        name=name,
        action=request.action,
        subject=request.subject,
        input=request.input,
        state="pending" if status.state == "reserved" else status.state,
        pool=tree.paths.get(request.pool, request.pool),
        needs=request.needs.copy(),
        priority=request.priority,
        attempts=status.attempts,
        worker=status.worker,
        cancel_requested=status.cancel_requested,
        after=after,
        progress=status.progress,
        message=status.message,
        errors=status.errors,
        warnings=status.warnings,
        submitted_at=request.submitted_at,
        started_at=status.started_at,
        finished_at=status.finished_at,
    )


def history_name(job: Job) -> str:
    """It ends in the id, so that a job can be archived only once."""
    return f"{job.name}-{job.id}"


def spec_of(request: Request, following: tuple[Request, ...] = (), receipt: Receipt | None = None) -> Spec:
    return Spec(**msgspec.structs.asdict(request), following=following, receipt=receipt)


def decode(record: Record) -> Entry:
    try:
        return Entry(record, msgspec.convert(record.spec, Spec), msgspec.convert(record.status, Status))
    except msgspec.ValidationError as error:
        raise StoreError(f'the record {JOB_KIND} "{record.name}" is damaged: {error}') from error


async def read(store: Store, name: str) -> Entry | None:
    record = await store.get(JOB_KIND, name)
    return None if record is None else decode(record)


async def create(store: Store, name: str, spec: Spec, status: Status = NEW) -> Entry:
    record = await store.create(JOB_KIND, name, spec=msgspec.to_builtins(spec), status=msgspec.to_builtins(status))
    return Entry(record, spec, status)


async def update(store: Store, entry: Entry, spec: Spec | None = None, **changes: Any) -> Entry:
    """Change a job that is still as `entry` has it; else raise `Conflict` or `NotFound`."""
    status = msgspec.structs.replace(entry.status, sequence=entry.sequence, **changes)
    return await replace(store, entry, spec, status)


async def replace(store: Store, entry: Entry, spec: Spec | None, status: Status) -> Entry:
    plain = None if spec is None else msgspec.to_builtins(spec)
    record = await store.update(entry.record, spec=plain, status=msgspec.to_builtins(status))
    return Entry(record, entry.spec if spec is None else spec, status)
