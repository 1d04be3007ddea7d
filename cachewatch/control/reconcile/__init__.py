"""Reconcilers: functions that are given a key, and make the world agree with what the cache holds for it."""

from ._cluster import Condition, brief
from ._context import EVENT_LOG, Context, PassContext
from ._queue import MAX_ERRORS
from ._reconciler import (
    BUCKETS,
    Definition,
    Reconcile,
    Reconciler,
    ReconcilerOptions,
    Statistics,
    TerminalError,
    Unconverted,
    changed,
)
from ._runner import Reconcilers, Report
from ._waker import BACKGROUND_TASK
