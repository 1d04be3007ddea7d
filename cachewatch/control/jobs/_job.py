"""A job as programs see it, what a handler is given beside it, and the one record that stores it.

    reserved ──▶ pending ──claim──▶ working ──▶ success, warning, error, cancelled ──▶ history
                    ▲                  │
                    └─ expiry, rollback┘

Every step is one compare-and-swap on this record, apart from the move to the history, which anyone may repeat.
"""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec

from cachewatch.base import CachewatchError, check_integer
from cachewatch.cache import FrozenDict
from cachewatch.control.pools import Grant, Tree
from cachewatch.reading import Cache
from cachewatch.store import Record, Store, StoreError

State: TypeAlias = Literal["pending", "working", "success", "warning", "error", "cancelled"]

FINAL_STATES = ("success", "warning", "error", "cancelled")

_MAX_NAME_LENGTH = 63  # so that a name can be a label's value
_PLAIN_SUBJECT = re.compile(r"[a-z0-9][a-z0-9-]*")
_PLAIN_GROUP = re.compile(r"[a-z0-9]+")


class JobError(CachewatchError):
    """The jobs as they stand rule the operation out. `code` says how."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        #: `already_exists`, `not_found` or `finished`.
        self.code = code

    def __str__(self) -> str:
        return str(self.args[1])


class JobFailed(CachewatchError):
    """A handler raises this to end its job as `error`, with this message and no traceback in the log."""


class Job(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """A job at one moment. Times are Unix times, each from the clock of the machine concerned."""

    #: The same in every attempt and in the history, and never used again.
    id: str
    #: Follows from subject and action. No two unfinished jobs of one name run at once.
    name: str
    action: str
    subject: str
    input: Any = None
    state: State = "pending"
    pool: str
    needs: Mapping[str, float] = FrozenDict()
    priority: int = 0
    #: How often it has been started, not counting runs that a shutdown rolled back.
    attempts: int = 0
    worker: str | None = None
    cancel_requested: bool = False
    #: The id of the namesake that it waits for.
    after: str | None = None
    #: Percent of the items that are done; 0 without a total.
    progress: float = 0
    message: str = ""
    errors: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    submitted_at: float = 0
    started_at: float | None = None
    finished_at: float | None = None

    @property
    def finished(self) -> bool:
        return self.state in FINAL_STATES


def job_name(subject: str, group: str) -> str:
    """`SUBJECT-GROUP`, with a digest added wherever that alone could be another pair's name too."""
    name = f"{subject}-{group}"
    if len(name) <= _MAX_NAME_LENGTH and _PLAIN_SUBJECT.fullmatch(subject) and _PLAIN_GROUP.fullmatch(group):
        return name
    digest = hashlib.sha256(f"{group}\n{subject}".encode()).hexdigest()[:16]
    readable = "-".join(re.findall("[a-z0-9]+", name.lower()))
    return f"{readable[len(digest) + 1 - _MAX_NAME_LENGTH :].lstrip('-')}.{digest}"


def brief(text: object, most: int = 1000) -> str:
    """Text from a handler, as a record can hold it."""
    clean = str(text)[: most + 1].encode(errors="replace").decode()
    return clean if len(clean) <= most else clean[: most - 3] + "..."


KEPT_PROBLEMS = 20
MAX_MESSAGE_LENGTH = 4096
# How long after the last write each sort of news is worth another.
_REPORT_INTERVAL = 0.5
_ITEM_INTERVAL = 5.0


class Progress:
    """What a handler has reported, and how soon it should be written."""

    def __init__(self, max_errors: int | None) -> None:
        self.max_errors = max_errors
        self.message = ""
        self.total = self.done = self.failed = 0
        self.errors: tuple[str, ...] = ()
        self.warnings: tuple[str, ...] = ()
        self.interval = math.inf
        self.on_news: Callable[[], None] = lambda: None

    def note(self, interval: float) -> None:
        if interval < self.interval:
            self.interval = interval
            self.on_news()

    def take(self) -> dict[str, Any]:
        """The fields to write."""
        self.interval = math.inf
        percent = min(100.0, self.done / self.total * 100) if self.total else 0
        return {"progress": percent, "message": self.message, "errors": self.errors, "warnings": self.warnings}

    def verdict(self) -> tuple[State, str]:
        """How a job ends whose handler has returned."""
        if self.failed:
            return "error", f"{self.failed} of {self.done} items failed"
        return "warning" if self.warnings else "success", self.message


class JobContext:
    """A handler's way to read the cache and to report. It never blocks, and works from a plain handler's thread too."""

    def __init__(self, cache: Cache, progress: Progress, is_cancelled: Callable[[], bool]) -> None:
        self.cache = cache
        self._progress = progress
        self._is_cancelled = is_cancelled

    @property
    def cancelled(self) -> bool:
        """Whether the handler should stop. An async one is cancelled; a plain one has to look."""
        return self._is_cancelled()

    def report(self, message: str | None = None, *, total: int | None = None) -> None:
        """Say what is going on, or how many items there are."""
        self._check()
        if total is not None:
            self._progress.total = check_integer(total, "total", 0)
        if message is not None:
            self._progress.message = brief(message, MAX_MESSAGE_LENGTH)
        self._progress.note(_REPORT_INTERVAL)

    def item_done(self, *, error: object = None, warning: object = None) -> None:
        """Count one item. An error makes the job end as `error`, and raises `JobFailed` at the `max_errors`th."""
        self._check()
        progress = self._progress
        progress.done += 1
        if warning is not None and len(progress.warnings) < KEPT_PROBLEMS:
            progress.warnings += (brief(warning),)
        if error is not None:
            progress.failed += 1
            if len(progress.errors) < KEPT_PROBLEMS:
                progress.errors += (brief(error),)
        progress.note(_ITEM_INTERVAL)
        if progress.max_errors is not None and progress.failed >= progress.max_errors:
            raise JobFailed(f"stopped after {progress.failed} errors")

    def _check(self) -> None:
        if self.cancelled:
            raise JobFailed("the job has been stopped")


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
