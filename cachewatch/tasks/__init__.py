"""What long-running Trio code shares: background tasks, wake-ups, retries and child processes."""

from ._background import Signal, keep_tail, open_background, signal_group
from ._retry import LOG_WINDOW, Backoff, FailureLog, LogQuota, jittered, retry

__all__ = [
    "LOG_WINDOW",
    "Backoff",
    "FailureLog",
    "LogQuota",
    "Signal",
    "jittered",
    "keep_tail",
    "open_background",
    "retry",
    "signal_group",
]
