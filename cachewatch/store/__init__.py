"""Versioned records on SQLite or Kubernetes, with the same guarantees on both."""

from typing import TYPE_CHECKING

from cachewatch.base import AlreadyExists, Conflict, InvalidRecord, NotFound, StoreError, Unavailable, load_on_use

from ._packed import (
    is_packed as is_packed,
    pack_large as pack_large,
    packed_class as packed_class,
    plain as plain,
)
from ._record import (
    BOOKKEEPING_KINDS as BOOKKEEPING_KINDS,
    JOB_KINDS as JOB_KINDS,
    Owner,
    Record,
    RecordKind,
    check_kind as check_kind,
    checked_data as checked_data,
    checked_finalizers as checked_finalizers,
    checked_labels as checked_labels,
    held_spec as held_spec,
)
from ._sqlite import MemoryStore as MemoryStore, SQLiteStore
from ._store import (
    Store,
    TrackedStore as TrackedStore,
    Written as Written,
    as_written as as_written,
    is_shown as is_shown,
    same_data as same_data,
)

if TYPE_CHECKING:
    from ._kubernetes import KubernetesStore
else:  # only its users load the Kubernetes client
    __getattr__ = load_on_use(__name__, _kubernetes=["KubernetesStore"])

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
