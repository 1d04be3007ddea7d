"""Collections: one owned child for each live entry of an index."""

from ._decision import COLLECTION, DEFAULT_INDEX, Spec
from ._manager import Collections
from ._sources import DirectoryRecords, Document, HTTPRecords, ReadFailed, RecordSource
