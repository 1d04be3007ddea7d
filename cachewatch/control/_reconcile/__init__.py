"""Reconcilers: functions that are given a key, and make the world agree with what the cache holds for it."""

from ._conditions import Condition
from ._context import Context
from ._manager import Reconcilers
from ._predicates import changed
from ._reconciler import Reconcile, Reconciler, ReconcilerOptions, TerminalError

__all__ = [
    "Condition",
    "Context",
    "Reconcile",
    "Reconciler",
    "ReconcilerOptions",
    "Reconcilers",
    "TerminalError",
    "changed",
]
