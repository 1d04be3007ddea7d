"""What long-running Trio code shares: background tasks, wake-ups, retries and child processes."""

from ._nursery import Signal, open_background
from ._processes import keep_tail, signal_group
from ._retry import Backoff, FailureLog

__all__ = ["Backoff", "FailureLog", "Signal", "keep_tail", "open_background", "signal_group"]
