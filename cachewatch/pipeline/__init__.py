"""The actors that keep a cache live: watcher, translator and controller, under a supervisor, before a gate."""

from ._engine import AppliedBatch, Engine
from ._gate import Gate, ReadinessRule
from ._push import PushSource
from ._sink import Link, Sink
from ._source import Feed, Source, SourceOptions, is_source_name

__all__ = [
    "AppliedBatch",
    "Engine",
    "Feed",
    "Gate",
    "Link",
    "PushSource",
    "ReadinessRule",
    "Sink",
    "Source",
    "SourceOptions",
    "is_source_name",
]
