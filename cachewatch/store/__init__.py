"""Versioned records on SQLite or Kubernetes, with the same guarantees on both."""

from ._errors import AlreadyExists, Conflict, InvalidRecord, NotFound, StoreError, Unavailable
from ._record import Owner, Record, RecordKind
from ._sqlite import SQLiteStore
from ._store import Store

__all__ = [
    "AlreadyExists",
    "Conflict",
    "InvalidRecord",
    "NotFound",
    "Owner",
    "Record",
    "RecordKind",
    "SQLiteStore",
    "Store",
    "StoreError",
    "Unavailable",
]
