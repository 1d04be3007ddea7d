"""Acting on what a cache sees: reconcilers, durable jobs, the pools that govern them, and triggers."""

from ._control import Control
from ._open import open_control
from ._reconcile import Condition, Context, Reconciler, TerminalError, changed
from .jobs._context import JobContext
from .jobs._job import Job, JobError, JobFailed
from .jobs._jobs import Jobs
from .pools._pools import Pool, Pools
from .pools._tree import PoolError, Resource

__all__ = [
    "Condition",
    "Context",
    "Control",
    "Job",
    "JobContext",
    "JobError",
    "JobFailed",
    "Jobs",
    "Pool",
    "PoolError",
    "Pools",
    "Reconciler",
    "Resource",
    "TerminalError",
    "changed",
    "open_control",
]
