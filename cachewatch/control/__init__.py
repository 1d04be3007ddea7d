"""Acting on what a cache sees: durable jobs, the pools that govern them, and the triggers that submit them."""

from ._control import Control
from ._open import open_control
from .jobs._context import JobContext
from .jobs._job import Job, JobError, JobFailed
from .jobs._jobs import Jobs
from .pools._pools import Pool, Pools
from .pools._tree import PoolError, Resource

__all__ = [
    "Control",
    "Job",
    "JobContext",
    "JobError",
    "JobFailed",
    "Jobs",
    "Pool",
    "PoolError",
    "Pools",
    "Resource",
    "open_control",
]
