"""Reconcilers: functions that are given a key, and make the world agree with what the cache holds for it."""

from ._cluster import Condition, brief
from ._context import EVENT_LOG, Context, PassContext
from ._reconciler import (
    BUCKETS,
    Definition,
    Reconcile,
    Reconciler,
    ReconcilerOptions,
    Statistics,
    TerminalError,
    changed,
)
from ._runner import Reconcilers

__all__ = [
    "BUCKETS",
    "EVENT_LOG",
    "Condition",
    "Context",
    "Definition",
    "PassContext",
    "Reconcile",
    "Reconciler",
    "ReconcilerOptions",
    "Reconcilers",
    "Statistics",
    "TerminalError",
    "brief",
    "changed",
]
