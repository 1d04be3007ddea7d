"""Handlers: what they are given, and what is registered under an action's name."""

import math
from collections.abc import Callable, Mapping
from secrets import token_hex
from typing import Annotated, Any, TypedDict, Unpack

import attrs
import msgspec

from cachewatch.base import (
    Checker,
    ConfigError,
    Count,
    Duration,
    Rule,
    check_integer,
    check_name,
    check_takes,
    declared,
    parse_duration,
)
from cachewatch.control.pools import DEFAULT_POOL, SLOTS, PoolError, Tree, check_amounts, why_never
from cachewatch.reading import Cache
from cachewatch.store import InvalidRecord, checked_data
from cachewatch.tasks import Signal, jittered, wall_time

from ._job import MAX_PAUSE, JobFailed, State, Submission, job_name

MAX_SUBJECT_LENGTH = 1000
#: Bytes of JSON. A record must hold a job and those that follow it.
MAX_INPUT_SIZE = 256 * 1024
_MAX_PRIORITY = 10**9
_MAX_TIMEOUT = 1e9
_MAX_BACKOFF = 300

KEPT_PROBLEMS = 20
MAX_MESSAGE_LENGTH = 4096
# How long after the last write each sort of news is worth another.
_REPORT_INTERVAL = 0.5
_ITEM_INTERVAL = 5.0


def clipped(text: object, most: int = 1000) -> str:
    """Text from a handler, as a record can hold it."""
    clean = str(text)[: most + 1].encode(errors="replace").decode()
    return clean if len(clean) <= most else clean[: most - 3] + "..."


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


@attrs.define
class Deadlines:
    """How long a run may go on, by Trio's clock. Each renewal of its claim moves them."""

    #: When it is told to stop.
    ends_at: float = math.inf
    #: When nothing may be left of it.
    gone_by: float = math.inf
    changed: Signal = attrs.Factory(Signal)


class JobContext:
    """A handler's way to read the cache and to report. It never blocks, and works from a plain handler's thread too.

    Attributes:
        cache: The cache. Jobs don't wait for it to be ready: `await context.cache.ready()` if yours must.
    """

    def __init__(
        self, cache: Cache, progress: Progress, is_cancelled: Callable[[], bool], deadlines: Deadlines
    ) -> None:
        self.cache = cache
        self.__deadlines__ = deadlines
        self._progress = progress
        self._is_cancelled = is_cancelled

    @property
    def cancelled(self) -> bool:
        """Whether the handler should stop. A plain one has to look; `report` and `item_done` then raise too."""
        return self._is_cancelled()

    def report(self, message: str | None = None, *, total: int | None = None) -> None:
        """Say what is going on, or how many items there are. It is written within half a second."""
        check_not_stopped(self)
        if total is not None:
            self._progress.total = check_integer(total, "total", 0)
        if message is not None:
            self._progress.message = clipped(message, MAX_MESSAGE_LENGTH)
        self._progress.note(_REPORT_INTERVAL)

    def item_done(self, *, error: object = None, warning: object = None) -> None:
        """Count one item; it is written within 5 s. Warnings make the job end as `warning`.

        An error makes it end as `error`, and raises `JobFailed` at the `max_errors`th.
        """
        check_not_stopped(self)
        progress = self._progress
        progress.done += 1
        if warning is not None and len(progress.warnings) < KEPT_PROBLEMS:
            progress.warnings += (clipped(warning),)
        if error is not None:
            progress.failed += 1
            if len(progress.errors) < KEPT_PROBLEMS:
                progress.errors += (clipped(error),)
        progress.note(_ITEM_INTERVAL)
        if progress.max_errors is not None and progress.failed >= progress.max_errors:
            raise JobFailed(f"stopped after {progress.failed} errors")


def check_not_stopped(context: JobContext) -> None:
    if context.cancelled:
        raise JobFailed("the job has been stopped")


class HandlerOptions(TypedDict, total=False):
    """The keyword arguments of `Control.handler`.

    Args:
        pool: The path of the leaf pool that its jobs wait in.
        needs: What a job holds of each resource while it runs; by default one of `slots`.
        priority: Within a pool, higher ones start first, and then older ones.
        timeout: The time limit of a run.
        attempts: How often a job is started if its worker keeps getting lost; by default 3.
        retries: How often a run that fails or times out is tried again: by default never, and a webhook's 20 times,
            which takes about an hour. The pauses double from 1 s to 5 minutes.
        group: Actions of one group exclude each other for a subject. By default each action is a group of its own.
        controller: Its jobs count against the pool's `controller_limit`.
        max_errors: The job fails once `item_done` has been given so many errors.
    """

    pool: Annotated[str, Rule('a path such as "/ops"', least=1)]
    needs: Mapping[str, float]
    priority: int
    timeout: Duration
    attempts: Annotated[int, Rule(least=1, most=1000)]
    retries: Annotated[int, Rule(least=0, most=10_000)]
    group: str
    controller: bool
    max_errors: Count


def external(job: object, context: JobContext) -> None:
    """Stands for the handler of an action whose jobs other programs claim. It is never called."""


class NeedsTooMuch(ConfigError):
    """The pool takes jobs, but can never give this one what it needs."""


class Handler:
    def __init__(self, action: str, function: Callable[..., Any], **options: Unpack[HandlerOptions]) -> None:
        Checker().table(declared(HandlerOptions), options, "")
        self.action = check_name(action, "action")
        self.function = check_takes(function, "handler", "job", "context")
        self.is_external = function is external
        self.pool = options.get("pool", DEFAULT_POOL)
        self.needs = check_amounts(options.get("needs", {SLOTS: 1}), "needs")
        if not any(self.needs.values()):
            raise ConfigError("needs", "expected more than 0 of some resource")
        self.priority = _check_priority(options.get("priority", 0))
        self.timeout = min(parse_duration(options.get("timeout", "20m"), "timeout"), _MAX_TIMEOUT)
        self.attempts = options.get("attempts", 3)
        self.retries = options.get("retries", 0)
        self.group = check_name(options.get("group", action), "group")
        self.controller = options.get("controller", False)
        self.max_errors = options.get("max_errors")
        self._fits: tuple[Tree, str, str] | None = None

    def pause_before_retry(self, retries: int, failure: JobFailed | None = None) -> float | None:
        """In seconds, for a job that has failed after so many retries. None if it is to end."""
        if retries >= self.retries or getattr(failure, "final", False):
            return None
        asked: float = getattr(failure, "retry_after", 0)  # a subclass need not have called `__init__`
        return min(max(jittered(min(2**retries, _MAX_BACKOFF)), asked), MAX_PAUSE)

    def place(self, tree: Tree, pool: str | None = None) -> str:
        """The id of the pool that a job goes to. Raises `ConfigError` if it could never start there."""
        path = self.pool if pool is None else pool
        if self._fits is not None and self._fits[0] is tree and self._fits[1] == path:
            return self._fits[2]
        try:
            id = tree.lookup(f"/{path}" if isinstance(path, str) and path[:1] not in "/" else path, "pool").id
        except PoolError as error:
            raise ConfigError("pool", str(error)) from None
        if reason := why_never(tree, id, self.needs, self.controller):
            refusal = NeedsTooMuch if tree.is_leaf(id) else ConfigError
            raise refusal("pool", f'a "{self.action}" job could never start: {reason}')
        self._fits = (tree, path, id)
        return id

    def request(self, subject: str, input: object, pool: str, priority: int | None) -> tuple[str, Submission]:
        """A new job, and its name."""
        if not isinstance(subject, str) or not 0 < len(subject) <= MAX_SUBJECT_LENGTH or not subject.isprintable():
            problem = f"expected 1 to {MAX_SUBJECT_LENGTH} printable characters, got {subject!r:.80}"
            raise ConfigError("subject", problem)
        return job_name(subject, self.group), Submission(
            id=token_hex(12),
            action=self.action,
            subject=subject,
            input=check_input(input),
            pool=pool,
            needs=self.needs,
            priority=self.priority if priority is None else _check_priority(priority),
            controller=self.controller,
            max_attempts=self.attempts,
            submitted_at=wall_time(),
        )


def _check_priority(priority: object) -> int:
    return check_integer(priority, "priority", -_MAX_PRIORITY, _MAX_PRIORITY)


def check_input(input: object) -> Any:
    if input is None:
        return None
    try:
        # As deep as it will lie in the record of a namesake.
        plain = checked_data("", {"following": [{"input": input}]})["following"][0]["input"]
        size = len(msgspec.json.encode(plain))
    except InvalidRecord as error:
        raise ConfigError("input", error.problem) from None
    except UnicodeEncodeError:
        raise ConfigError("input", "it holds text that is not valid Unicode") from None
    if size > MAX_INPUT_SIZE:
        raise ConfigError("input", f"expected at most {MAX_INPUT_SIZE} bytes as JSON, got {size}")
    return plain
