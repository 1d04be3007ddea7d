"""Durable jobs. Programs use the names that `cachewatch.control` exports."""

from ._handlers import MAX_SUBJECT_LENGTH, Command, Handler, HandlerOptions, JobContext, Webhook, check_input
from ._janitor import Janitor
from ._job import HISTORY_KIND, JOB_KIND, Job, JobError, JobFailed, Receipt, Records
from ._jobs import Jobs, not_found, prepare
from ._queue import View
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
    "check_input",
    "not_found",
    "prepare",
]
