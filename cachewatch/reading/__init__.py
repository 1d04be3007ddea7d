"""How programs read a cache: queries, health, watches and waits."""

from typing import TYPE_CHECKING

from cachewatch.base import load_on_use

from ._cache import Cache
from ._gauges import Gauge, Meters
from ._log import LOG_SIZE, ChangeLog, Entry
from ._reader import (
    FeedHealth,
    Gap,
    Listing,
    PastChange,
    PastChanges,
    Reader,
    Readiness,
    SourceHealth,
    engine_of,
    listing,
    past_of,
)
from ._sieve import Sieve
from ._wait import Blocked, Steady, WaitFailed, WaitTimeout, all_of, any_of, at_least, gone
from ._watch import AnyThreadWatch, Subscription, ThreadWatch, Watch

if TYPE_CHECKING:
    from ._metrics import CacheCollector
else:
    __getattr__ = load_on_use(__name__, _metrics=["CacheCollector"])
