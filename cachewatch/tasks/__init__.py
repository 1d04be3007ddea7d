"""What long-running Trio code shares: background tasks, wake-ups, turns, retries and child processes."""

from ._background import Signal, keep_tail, open_background, signal_group
from ._clock import WALL_CLOCK, wall_clock, wall_time
from ._foreign import (
    ASYNCIO_LOOP,
    Kept,
    Patience,
    anywhere,
    busy_elsewhere,
    call,
    for_trio,
    in_asyncio,
    in_thread,
    is_cancelled,
    on_asyncio,
)
from ._portal import Portal, call_soon
from ._retry import LOG_WINDOW, Backoff, FailureLog, LogQuota, asked_pause, is_transient, jittered, retry
from ._turns import Turns, wake_in_passes
