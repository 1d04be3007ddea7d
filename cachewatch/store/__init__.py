"""Versioned records on SQLite or Kubernetes, with the same guarantees on both."""

from typing import TYPE_CHECKING

from ._errors import AlreadyExists, Conflict, InvalidRecord, NotFound, StoreError, Unavailable
from ._record import Owner, Record, RecordKind
from ._sqlite import SQLiteStore
from ._store import Store

if TYPE_CHECKING:
    from ._kubernetes import KubernetesStore
else:

    def __getattr__(name: str) -> object:
        """Load the Kubernetes client only for those who use it."""
        if name != "KubernetesStore":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ._kubernetes import KubernetesStore

        return KubernetesStore


__all__ = [
    "AlreadyExists",
    "Conflict",
    "InvalidRecord",
    "KubernetesStore",
    "NotFound",
    "Owner",
    "Record",
    "RecordKind",
    "SQLiteStore",
    "Store",
    "StoreError",
    "Unavailable",
]
