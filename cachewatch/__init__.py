"""A live, typed, in-memory copy of a control plane."""

from importlib import import_module
from typing import TYPE_CHECKING

from .base import __version__ as __version__

if TYPE_CHECKING:
    from ._open import open_cache
    from ._replicas import UpstreamSource
    from ._start import Handle, start
    from .base import (
        BadQuery,
        CachewatchError,
        Closed,
        ConfigError,
        FeedError,
        NeedsAttention,
        NotReady,
        SourceStopped,
        Stale,
    )
    from .cache import (
        Added,
        Bad,
        Change,
        Coverage,
        Expression,
        Forgotten,
        Ignored,
        Key,
        Kind,
        Put,
        Remove,
        Removed,
        Updated,
    )
    from .history import History
    from .pipeline import AppliedBatch, Feed, PushSource, Sink, Source
    from .reading import (
        Blocked,
        Cache,
        FeedHealth,
        Gap,
        Gauge,
        Listing,
        PastChange,
        Reader,
        Readiness,
        SourceHealth,
        ThreadWatch,
        WaitFailed,
        WaitTimeout,
        Watch,
        all_of,
        any_of,
        at_least,
        gone,
    )
else:
    # Names load on first use, so that `cachewatch --help` doesn't wait for the engine.
    _PACKAGES = ("control", "juju", "kubernetes", "server", "store", "testing")
    _HOMES = (".base", ".cache", ".pipeline", ".reading", "._open", "._start", "._replicas", ".history")

    def __getattr__(name: str) -> object:
        if name in _PACKAGES:
            return import_module(f".{name}", __name__)
        for home in _HOMES if name in __all__ else ():
            if hasattr(module := import_module(home, __name__), name):
                globals()[name] = getattr(module, name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, *_PACKAGES]


__all__ = [
    "Added",
    "AppliedBatch",
    "Bad",
    "BadQuery",
    "Blocked",
    "Cache",
    "CachewatchError",
    "Change",
    "Closed",
    "ConfigError",
    "Coverage",
    "Expression",
    "Feed",
    "FeedError",
    "FeedHealth",
    "Forgotten",
    "Gap",
    "Gauge",
    "Handle",
    "History",
    "Ignored",
    "Key",
    "Kind",
    "Listing",
    "NeedsAttention",
    "NotReady",
    "PastChange",
    "PushSource",
    "Put",
    "Reader",
    "Readiness",
    "Remove",
    "Removed",
    "Sink",
    "Source",
    "SourceHealth",
    "SourceStopped",
    "Stale",
    "ThreadWatch",
    "Updated",
    "UpstreamSource",
    "WaitFailed",
    "WaitTimeout",
    "Watch",
    "all_of",
    "any_of",
    "at_least",
    "gone",
    "open_cache",
    "start",
]
