"""Reconcilers: functions that are given a key, and make the world agree with what the cache holds for it."""

from ._cluster import Condition
from ._context import EVENT_LOG, Context
from ._manager import Reconcilers
from ._reconciler import Reconcile, Reconciler, ReconcilerOptions, TerminalError, changed

__all__ = [
    "EVENT_LOG",
    "Condition",
    "Context",
    "Reconcile",
    "Reconciler",
    "ReconcilerOptions",
    "Reconcilers",
    "TerminalError",
    "changed",
]
