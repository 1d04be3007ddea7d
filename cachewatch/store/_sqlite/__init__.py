"""The SQLite back end."""

from ._store import SQLiteStore

__all__ = ["SQLiteStore"]
