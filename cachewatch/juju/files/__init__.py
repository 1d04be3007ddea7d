"""Saved deltas and statuses as a source."""

from ._source import FileSource

__all__ = ["FileSource"]
