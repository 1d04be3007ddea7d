"""A job as programs see it, and the one record that stores it.

    reserved ──▶ pending ──claim──▶ working ──▶ success, warning, error, cancelled ──▶ history
                    ▲                  │
                    └──────────────────┘ expiry, rollback, retry

Every step is one compare-and-swap on this record, apart from the move to the history, which anyone may repeat.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec
from msgspec.structs import replace

from cachewatch.base import CachewatchError
from cachewatch.cache import FrozenDict, Key
from cachewatch.control.pools import Grant, Tree
from cachewatch.store import (
    Record,
    Store,
    StoreError,
    held_spec,
    is_packed,
    pack_large,
    packed_class,
    plain,
)

State: TypeAlias = Literal["pending", "working", "success", "warning", "error", "cancelled"]

FINAL_STATES = ("success", "warning", "error", "cancelled")

_MAX_NAME_LENGTH = 63  # so that a name can be a label's value
_PLAIN_SUBJECT = re.compile(r"[a-z0-9][a-z0-9-]*")
_PLAIN_GROUP = re.compile(r"[a-z0-9]+")

JOB_KIND = "job"
HISTORY_KIND = "job-history"


FRESH_START: dict[str, Any] = {"progress": 0, "message": "", "errors": (), "warnings": (), "retry_at": None}
#: The longest wait before a retry, in seconds.
MAX_PAUSE = 3600
MAX_LEASE = 86400


class JobError(CachewatchError):
    """A request about a job was refused.

    Attributes:
        code: `already_exists`, `claim_lost`, `not_found`, `finished`, `not_failed` or `outdated`.
    """

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[1])


class JobFailed(CachewatchError):
    """A handler raises this to fail with this message, and no traceback in the log.

    Args:
        final: Trying again can't help, so the job ends as `error` even if it has `retries` left.
        retry_after: The next try comes no sooner than this many seconds, up to an hour.
    """

    def __init__(self, *message: object, final: bool = False, retry_after: float = 0) -> None:
        super().__init__(*message)
        self.final = final
        self.retry_after = float(retry_after)


class Job(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """A job at one moment. Times are Unix times, each from the clock of the machine concerned.

    Attributes:
        id: The same in every attempt and in the history, and never used again.
        name: Follows from subject and action; a recovery takes its firing's. No two jobs of one name run at once.
        action: What is to be done.
        subject: What it is done to.
        input: The JSON data that was submitted.
        state: `pending`, `working`, and then `success`, `warning`, `error` or `cancelled`.
        pool: The path of its pool.
        needs: What it holds of each resource while it runs.
        priority: Within a pool, higher ones start first.
        attempts: How often it has been started, not counting runs that a shutdown rolled back.
        worker: The process that started it.
        cancel_requested: Whether someone has asked to cancel it.
        after: The id of the namesake that it waits for.
        progress: Percent of the items that are done; 0 without a total.
        message: What its handler last reported, returned or raised.
        errors: The first 20 errors of its items.
        warnings: The first 20 warnings of its items.
        submitted_at: When it was submitted.
        started_at: When it was started; None until then.
        finished_at: When it ended; None until then.
        trigger: The name of the trigger that queued it, if one did.
        entity: The key of the entity that the trigger fired for.
        retries: How often it has been queued again after a run that failed.
        retry_at: When it is tried again, while it waits for that; else None.
    """

    id: str
    name: str
    action: str
    subject: str
    input: Any = None
    state: State = "pending"
    pool: str
    needs: Mapping[str, float] = FrozenDict()
    priority: int = 0
    attempts: int = 0
    worker: str | None = None
    cancel_requested: bool = False
    after: str | None = None
    progress: float = 0
    message: str = ""
    errors: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    submitted_at: float = 0
    started_at: float | None = None
    finished_at: float | None = None
    trigger: str | None = None
    entity: Key | None = None
    retries: int = 0
    retry_at: float | None = None

    @property
    def finished(self) -> bool:
        """Whether its state is final."""
        return self.state in FINAL_STATES


_PackedJob = packed_class(Job, "input")


def archived(record: Record) -> Job:
    """The job that a record of the history holds."""
    fields = _only_input_packed(held_spec(record))
    try:
        return msgspec.convert(fields, _PackedJob if is_packed(fields) else Job)
    except msgspec.ValidationError as error:
        raise _damaged(record, error) from error


def _only_input_packed(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    return {key: plain(item) if key != "input" and is_packed(item) else item for key, item in fields.items()}


def _damaged(record: Record, error: Exception) -> StoreError:
    return StoreError(f'the record {record.kind} "{record.name}" is damaged: {error}')


def job_name(subject: str, group: str) -> str:
    """`SUBJECT-GROUP`, with a digest added wherever that alone could be another pair's name too."""
    name = f"{subject}-{group}"
    if len(name) <= _MAX_NAME_LENGTH and _PLAIN_SUBJECT.fullmatch(subject) and _PLAIN_GROUP.fullmatch(group):
        return name
    digest = hashlib.sha256(f"{group}\n{subject}".encode()).hexdigest()[:16]
    readable = "-".join(re.findall("[a-z0-9]+", name.lower()))
    return f"{readable[len(digest) + 1 - _MAX_NAME_LENGTH :].lstrip('-')}.{digest}"


class Receipt(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A record whose status must have the flag before the job that it led to may forget it."""

    kind: str
    name: str
    uid: str
    flag: str = "delivered"

    def stands(self, record: Record | None) -> bool:
        """Whether that is this very occurrence, and it has not ended."""
        return record is not None and record.uid == self.uid and not record.status.get("ended")


class Origin(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """All that a process needs to treat a job as its trigger asks, even if it has no such trigger itself."""

    trigger: str
    entity: Key
    #: Set if it matters whether this very job runs. The occurrence gets the flag if it ends without having started.
    occurrence: Receipt | None = None
    #: It tells of the occurrence's end.
    resolves: bool = False
    #: A job that does will follow this one.
    has_recovery: bool = False
    #: The filters that the entity must still pass.
    recheck: dict[str, Any] | None = None
    max_per_scope: int | None = None

    @property
    def share(self) -> str:
        """Jobs with the same share count against one `max_per_scope`."""
        return f"{self.trigger} {self.entity.source} {self.entity.scope}" if self.max_per_scope else ""


class Submission(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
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
    origin: Origin | None = None


class Spec(Submission, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    #: Namesakes that run afterwards, at most one for each action.
    following: tuple[Submission, ...] = ()
    receipt: Receipt | None = None


class Status(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    state: State | Literal["reserved"]
    #: The store's version at which the job was queued: an age that no machine's clock has a say in.
    sequence: int = 0
    #: Grows with every claim, and whenever a grant is made void.
    epoch: int = 0
    attempts: int = 0
    retries: int = 0
    retry_at: float | None = None
    token: str | None = None
    worker: str | None = None
    #: The claim's length in seconds, and how often it has been renewed.
    lease: float = 0
    renewals: int = 0
    cancel_requested: bool = False
    #: A process without a handler for the action asks whether any has one.
    in_question: bool = False
    #: It has been started before, and has come back to the queue.
    ran: bool = False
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

    @property
    def has_started(self) -> bool:
        return self.status.ran or self.status.started_at is not None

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


def _job(name: str, request: Submission, status: Status, tree: Tree, after: str | None = None) -> Job:
    return (_PackedJob if is_packed(request.input) else Job)(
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
        retries=status.retries,
        retry_at=status.retry_at if status.state == "pending" else None,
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
        trigger=request.origin.trigger if request.origin else None,
        entity=request.origin.entity if request.origin else None,
    )


def history_name(job: Job) -> str:
    """It ends in the id, so that a job can be archived only once."""
    return f"{job.name}-{job.id}"


def spec_of(request: Submission, following: tuple[Submission, ...] = (), receipt: Receipt | None = None) -> Spec:
    return Spec(**msgspec.structs.asdict(request), following=following, receipt=receipt)


def decode(record: Record) -> Entry:
    """Large inputs stay packed, and the first is shared with the record."""
    fields = held_spec(record)
    try:
        if not is_packed(fields):
            return Entry(record, msgspec.convert(fields, Spec), msgspec.convert(record.status, Status))
        spec = msgspec.convert(_only_input_packed(fields), Spec)
        following = tuple(replace(each, **pack_large({"input": each.input})) for each in spec.following)
        return Entry(record, replace(spec, following=following), msgspec.convert(record.status, Status))
    except msgspec.ValidationError as error:
        raise _damaged(record, error) from error


async def read(store: Store, name: str) -> Entry | None:
    record = await store.get(JOB_KIND, name)
    return None if record is None else decode(record)


async def create(store: Store, name: str, spec: Spec, status: Status = NEW) -> Entry:
    record = await store.create(JOB_KIND, name, spec=plain(spec), status=plain(status))
    return Entry(record, spec, status)


async def update(store: Store, entry: Entry, spec: Spec | None = None, **changes: Any) -> Entry:
    """Change a job that is still as `entry` has it; else raise `Conflict` or `NotFound`."""
    return await rewrite(store, entry, spec, replace(entry.status, sequence=entry.sequence, **changes))


async def rewrite(store: Store, entry: Entry, spec: Spec | None, status: Status) -> Entry:
    record = await store.update(entry.record, spec=plain(spec), status=plain(status))
    return Entry(record, entry.spec if spec is None else spec, status)


def unclaimed(why: str) -> dict[str, Any]:
    """The fields of a job that goes back to the queue."""
    unowned = {"state": "pending", "token": None, "worker": None, "started_at": None}
    return {**FRESH_START, **unowned, "ran": True, "message": why}
