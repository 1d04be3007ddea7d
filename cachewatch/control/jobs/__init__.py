"""Durable jobs. Programs use the names that `cachewatch.control` exports."""

from ._handlers import MAX_SUBJECT_LENGTH, Command, Handler, HandlerOptions, Webhook, check_input
from ._janitor import Janitor
from ._job import HISTORY_KIND, JOB_KIND, Job, JobContext, JobError, JobFailed, Receipt
from ._jobs import Jobs, Workload, not_found
from ._queue import View
from ._records import Records
from ._workers import Workers

__all__ = [
    "HISTORY_KIND",
    "JOB_KIND",
    "MAX_SUBJECT_LENGTH",
    "Command",
    "Handler",
    "HandlerOptions",
    "Janitor",
    "Job",
    "JobContext",
    "JobError",
    "JobFailed",
    "Jobs",
    "Receipt",
    "Records",
    "View",
    "Webhook",
    "Workers",
    "Workload",
    "check_input",
    "not_found",
]
