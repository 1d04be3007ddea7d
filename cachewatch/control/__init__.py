"""Acting on what a cache sees: reconcilers, steps and collections; durable jobs, their pools and triggers."""

from ._control import Control
from ._open import open_control
from ._reconcile import Condition, Context, Reconciler, TerminalError, changed
from .collections._directory import DirectoryRecords
from .collections._http import HTTPRecords
from .collections._source import Document, ReadFailed, RecordSource
from .jobs._context import JobContext
from .jobs._job import Job, JobError, JobFailed
from .jobs._jobs import Jobs
from .pools._pools import Pool, Pools
from .pools._tree import PoolError, Resource
from .steps._outcome import Outcome, StepOutcome
from .steps._plan import Plan
from .steps._step import Step

__all__ = [
    "Condition",
    "Context",
    "Control",
    "DirectoryRecords",
    "Document",
    "HTTPRecords",
    "Job",
    "JobContext",
    "JobError",
    "JobFailed",
    "Jobs",
    "Outcome",
    "Plan",
    "Pool",
    "PoolError",
    "Pools",
    "ReadFailed",
    "Reconciler",
    "RecordSource",
    "Resource",
    "Step",
    "StepOutcome",
    "TerminalError",
    "changed",
    "open_control",
]
