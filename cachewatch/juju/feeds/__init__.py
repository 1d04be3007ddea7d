"""The sources for a live controller and for pushed deltas, and their feeds."""

from ._models import rest
from ._source import PushSource, Source, source_name

__all__ = ["PushSource", "Source", "rest", "source_name"]
