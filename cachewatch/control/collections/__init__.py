"""Collections: one owned child for each live entry of an index."""

from ._directory import DirectoryRecords
from ._http import HTTPRecords
from ._source import Document, ReadFailed, RecordSource

__all__ = ["DirectoryRecords", "Document", "HTTPRecords", "ReadFailed", "RecordSource"]
