"""Saved deltas and statuses as a source."""

from ._source import FileSource, PipeFeed as PipeFeed

__all__ = ["FileSource"]
