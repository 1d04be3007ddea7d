"""Acting on what a cache sees: reconcilers, steps and collections; durable jobs, their pools and triggers."""

from cachewatch.tasks import in_thread, on_asyncio

from ._control import Control, registry_of as registry_of
from ._election import STORE_SOURCE as STORE_SOURCE
from ._running import open_control, run_control as run_control, start_control, store_source as store_source
from .collections import DirectoryRecords, Document, HTTPRecords, ReadFailed, RecordSource
from .jobs import Job, JobClaim, JobContext, JobError, JobFailed, Jobs
from .pools import Pool, PoolError, Pools, Resource
from .reconcile import Condition, Context, Reconciler, TerminalError, changed
from .steps import Outcome, Plan, Step, StepOutcome

__all__ = [
    "Condition",
    "Context",
    "Control",
    "DirectoryRecords",
    "Document",
    "HTTPRecords",
    "Job",
    "JobClaim",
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
    "in_thread",
    "on_asyncio",
    "open_control",
    "start_control",
]
