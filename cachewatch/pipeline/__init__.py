"""The actors that keep a cache live, and the handles that read it.

This is an inner layer, for the other packages. Programs use the names that `cachewatch` exports.
"""

from ._background import open_background
from ._backoff import Backoff
from ._cache import Cache
from ._conditions import all_of, any_of, at_least, gone
from ._engine import AppliedBatch, Engine
from ._errors import FeedError, NeedsAttention, SourceStopped, describe_error, most_telling
from ._gate import Gate
from ._health import FeedHealth, Readiness, SourceHealth
from ._open import open_pipeline
from ._push import PushSource
from ._reader import Listing, Reader, engine_of, listing
from ._signal import Signal
from ._sink import Link, Sink
from ._source import Feed, Source, SourceOptions, Translation, is_source_name
from ._thread_watch import ThreadWatch
from ._translator import TRACE
from ._wait import Blocked, Steady, WaitFailed, WaitTimeout
from ._watch import Watch
from ._watcher import FailureLog

__all__ = [
    "TRACE",
    "AppliedBatch",
    "Backoff",
    "Blocked",
    "Cache",
    "Engine",
    "FailureLog",
    "Feed",
    "FeedError",
    "FeedHealth",
    "Gate",
    "Link",
    "Listing",
    "NeedsAttention",
    "PushSource",
    "Reader",
    "Readiness",
    "Signal",
    "Sink",
    "Source",
    "SourceHealth",
    "SourceOptions",
    "SourceStopped",
    "Steady",
    "ThreadWatch",
    "Translation",
    "WaitFailed",
    "WaitTimeout",
    "Watch",
    "all_of",
    "any_of",
    "at_least",
    "describe_error",
    "engine_of",
    "gone",
    "is_source_name",
    "listing",
    "most_telling",
    "open_background",
    "open_pipeline",
]
