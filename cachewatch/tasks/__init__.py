"""What long-running Trio code shares: background tasks, wake-ups, turns, retries and child processes."""

from ._background import Signal, keep_tail, open_background, signal_group
from ._clock import WALL_CLOCK, wall_clock
from ._portal import Portal
from ._retry import LOG_WINDOW, Backoff, FailureLog, LogQuota, jittered, retry
from ._turns import Turns

__all__ = [
    "LOG_WINDOW",
    "WALL_CLOCK",
    "Backoff",
    "FailureLog",
    "LogQuota",
    "Portal",
    "Signal",
    "Turns",
    "jittered",
    "keep_tail",
    "open_background",
    "retry",
    "signal_group",
    "wall_clock",
]
