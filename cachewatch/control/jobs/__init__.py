"""Durable jobs. Programs use the names that `cachewatch.control` exports."""

from ._command import Command
from ._handlers import MAX_SUBJECT_LENGTH, Handler, HandlerOptions, JobContext, NeedsTooMuch, check_input, external
from ._janitor import Janitor
from ._job import (
    HISTORY_KIND,
    JOB_KIND,
    MAX_LEASE,
    Entry,
    Job,
    JobError,
    JobFailed,
    Origin,
    Receipt,
    Submission,
    archived,
    decode,
    update,
)
from ._jobs import Jobs, not_found, prepare
from ._outside import JobClaim, Outside
from ._queue import View
from ._records import Records
from ._templates import Field, Text, fields_in, job_fields, parse_body
from ._webhook import SecretText, Webhook
from ._workers import Workers
