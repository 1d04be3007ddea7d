"""The file's format, and blocking reads of it.

A record's row id is its version, so `records` is its own change log; `deletions` holds the rest, for a while.
"""

import os
import sqlite3
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

import msgspec

from cachewatch.cache import Bad, Op, Put, Remove

from .._errors import StoreError, Unavailable
from .._record import Record, frozen

SCHEMA_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"cwst")
#: A reader that is more versions behind than this starts again from a snapshot.
LOG_LENGTH = 20_000

_SCHEMA = (
    # `body` is the record as JSON. Its uid and version are those of the columns.
    "CREATE TABLE records (version INTEGER PRIMARY KEY, kind TEXT NOT NULL, name TEXT NOT NULL, uid TEXT NOT NULL,"
    " body TEXT NOT NULL, UNIQUE (kind, name))",
    "CREATE TABLE deletions (version INTEGER PRIMARY KEY, kind TEXT NOT NULL, name TEXT NOT NULL)",
    "CREATE TABLE owners (owner_uid TEXT NOT NULL, kind TEXT NOT NULL, name TEXT NOT NULL,"
    " PRIMARY KEY (owner_uid, kind, name)) WITHOUT ROWID",
    # The last version given out, and the one up to which deletions have been forgotten.
    "CREATE TABLE log (head INTEGER NOT NULL, tail INTEGER NOT NULL)",
    "INSERT INTO log VALUES (0, 0)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {SCHEMA_VERSION}",
)

#: Version, kind, name, uid and body. A deletion has neither of the last two.
Row: TypeAlias = tuple[int, str, str, str | None, bytes | None]
COLUMNS = "version, kind, name, uid, CAST(body AS BLOB)"

_decode = msgspec.json.Decoder(Record).decode


def connect(path: Path, timeout: float) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=timeout, isolation_level=None, check_same_thread=False)
    try:
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA fullfsync = ON")  # on macOS, a plain fsync stops at the drive's cache
        db.execute("PRAGMA journal_size_limit = 16777216")
    except BaseException:
        db.close()
        raise
    return db


def prepare(path: Path, timeout: float) -> sqlite3.Connection:
    """Connect, having made the file if it is new. One that is not ours to write is left untouched."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not path.exists():  # closing any descriptor of the file would drop this process's locks on it
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    db, deadline = connect(path, timeout), time.monotonic() + timeout
    try:
        while True:
            try:
                _set_up(db, path)
                return db
            except sqlite3.OperationalError as error:  # the switch to WAL doesn't wait for its lock
                if not is_busy(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
    except BaseException:
        db.close()
        raise


def _set_up(db: sqlite3.Connection, path: Path) -> None:
    is_new = _is_new(db, path)
    if db.execute("PRAGMA journal_mode = WAL").fetchone()[0] != "wal":
        raise StoreError(f"{path} is on a file system where SQLite has no write-ahead log")
    if is_new:
        with transaction(db, "BEGIN IMMEDIATE"):
            for statement in _SCHEMA if _is_new(db, path) else ():
                db.execute(statement)


def _is_new(db: sqlite3.Connection, path: Path) -> bool:
    query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    application, version, tables = db.execute(query).fetchone()
    if (application, version, tables) == (0, 0, 0):
        return True
    if application != _APPLICATION_ID:
        raise StoreError(f"{path} is another program's database, not a cachewatch store")
    check_schema(version, path)
    return False


def check_schema(version: int, path: Path) -> None:
    if version != SCHEMA_VERSION:
        raise StoreError(f"{path} has schema version {version}, not {SCHEMA_VERSION}: it needs a newer cachewatch")


@contextmanager
def transaction(db: sqlite3.Connection, begin: str = "BEGIN") -> Iterator[None]:
    db.execute(begin)
    try:
        yield
        db.execute("COMMIT")
    finally:
        if db.in_transaction:
            db.execute("ROLLBACK")


def is_busy(error: BaseException) -> bool:
    codes = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in codes


def store_error(error: Exception, path: Path) -> StoreError:
    if isinstance(error, StoreError):
        return type(error)(*error.args)
    if is_busy(error):
        return Unavailable(f"{path} is locked by another process, which may be paused")
    if getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
        return Unavailable(f"cannot use {path}: {error}")
    return StoreError(f"cannot use {path}: {getattr(error, 'strerror', None) or error}")


def record_of(row: Row) -> Record:
    version, kind, name, uid, body = row
    try:
        return frozen(msgspec.structs.replace(_decode(body or b""), uid=uid, version=version))
    except (ValueError, RecursionError) as error:
        raise StoreError(f'{kind} "{name}" is damaged: {error}') from None


def op_of(row: Row) -> Op:
    _, kind, name, uid, _ = row
    try:
        return Remove(kind, name) if uid is None else Put(kind, name, record_of(row))
    except StoreError as error:
        return Bad(str(error), kind, name, "")


def read_record(db: sqlite3.Connection, kind: str, name: str) -> Record | None:
    rows = db.execute(f"SELECT {COLUMNS} FROM records WHERE kind = ? AND name = ?", (kind, name)).fetchall()
    return record_of(rows[0]) if rows else None


def read_records(db: sqlite3.Connection, kind: str, containing: str) -> list[Record]:
    rows = db.execute(f"SELECT {COLUMNS} FROM records WHERE kind = ? AND instr(body, ?)", (kind, containing))
    return [record_of(row) for row in rows.fetchall()]


def read_snapshot(db: sqlite3.Connection, kinds: Collection[str]) -> tuple[int, list[Row]]:
    with transaction(db):
        (head,) = db.execute("SELECT head FROM log").fetchone()
        query = f"SELECT {COLUMNS} FROM records WHERE kind IN ({marks(len(kinds))}) ORDER BY +version"
        return head, db.execute(query, tuple(kinds)).fetchall()


def read_changes(db: sqlite3.Connection, kinds: Collection[str], after: int) -> tuple[int, list[Row] | None]:
    """The newest version, and the changes that lead to it; None if they are no longer all known."""
    if db.execute("SELECT head FROM log").fetchall() == [(after,)]:
        return after, []
    with transaction(db):
        head, tail = db.execute("SELECT head, tail FROM log").fetchone()
        if not tail <= after <= head:
            return head, None
        wanted = f"version > ? AND +kind IN ({marks(len(kinds))})"  # the plus keeps SQLite off the index of kinds
        query = (
            f"SELECT {COLUMNS} FROM records WHERE {wanted}"
            f" UNION ALL SELECT version, kind, name, NULL, NULL FROM deletions WHERE {wanted} ORDER BY 1"
        )
        return head, db.execute(query, (after, *kinds) * 2).fetchall()


def marks(count: int, each: str = "?") -> str:
    return ",".join([each] * count)
