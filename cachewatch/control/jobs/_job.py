"""A job as programs see it, and how it is named."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import msgspec

from cachewatch.cache import CachewatchError, FrozenDict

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
