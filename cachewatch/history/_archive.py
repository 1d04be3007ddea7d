"""Reads of the history file. Each is one short transaction on a connection of its own, so none holds up the writer."""

from __future__ import annotations

import json
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
import zstandard

from cachewatch.base import BadQuery, NotReady, describe_error, format_time
from cachewatch.cache import Bad, Table, describe_key, freeze
from cachewatch.replication import Decoder

from ._format import (
    ADDED,
    EVER,
    REMOVED,
    VALUE_THEN,
    Values,
    count_of,
    last_change,
    last_of,
    open_to_read,
    state_of,
    tag_of,
    unpack_entity,
)

T = TypeVar("T")

MICROSECONDS = 1_000_000
_MOST_IDLE = 2

#: Is called before each transaction, and raises if no one waits for the answer any more.
check_wanted: ContextVar[Callable[[], None]] = ContextVar("check_wanted", default=lambda: None)

_EACH = "(SELECT value FROM json_each(?))"
_NAMED = "tag = :tag AND name = :name"
_ALIVE_THEN = "born <= :change AND (died IS NULL OR died > :change)"


class Part(NamedTuple):
    """A partition of the file."""

    id: int
    kind: int
    scope: str
    scope_name: str


class Stored(NamedTuple):
    """One change. `before` is the value that it replaced."""

    id: int
    time: int
    after: int | None
    type: int
    kind: int
    scope: str
    scope_name: str
    name: str
    value: bytes | None
    before: bytes | None


class Run(NamedTuple):
    """The changes to one name in a span."""

    name: str
    first: int
    last: int
    changes: int
    was_removed: bool


class Archive:
    """Safe on any thread."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._idle: list[Transaction] | None = []

    @contextmanager
    def reading(self, moment: int | None = None, parameter: str = "time") -> Iterator[Transaction]:
        """Refuses unless history goes back to `moment`. Trimming may end that between any two transactions."""
        check_wanted.get()()
        with self._lock:
            reading = self._idle.pop() if self._idle else None
        try:
            reading = reading or Transaction(open_to_read(self._path))
            reading.begin()
            if moment is not None and moment < reading.begins:
                asked, begins = (format_time(each / MICROSECONDS) for each in (moment, reading.begins))
                raise BadQuery(parameter, f"{asked} is before history begins, at {begins}")
            yield reading
        except UnicodeEncodeError:
            raise BadQuery("name", "history keeps no name or scope that has half a surrogate pair") from None
        except (sqlite3.Error, zstandard.ZstdError) as error:
            if reading is not None:
                reading.db.close()
            reading = None
            raise NotReady(f"history can't be read: {describe_error(error)}") from error
        finally:
            if reading is not None:
                self._put_back(reading)

    def _put_back(self, reading: Transaction) -> None:
        reading.db.rollback()
        with self._lock:
            if self._idle is not None and len(self._idle) < _MOST_IDLE:
                self._idle.append(reading)
                return
        reading.db.close()

    def close(self) -> None:
        """It can still be read, but keeps no connection."""
        with self._lock:
            idle, self._idle = self._idle, None
        for reading in idle or ():
            reading.db.close()


class Transaction:
    """One state of the file. Every look-up goes by an index, so that its cost is that of what it finds."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db
        self._raw = Values(db).raw

    def begin(self) -> None:
        self.db.execute("BEGIN")
        if (extent := self.db.execute("SELECT begins, seen, trimmed FROM extent").fetchone()) is None:
            raise NotReady("history has yet to begin")
        self.begins: int = extent[0]
        self.seen: int = extent[1]
        self.trimmed: int = extent[2]

    def last_change(self, time: int) -> int:
        return last_change(self.db, time)

    def kinds(self) -> list[tuple[int, str, str, bytes | None]]:
        """The number, source, name and latest record of each."""
        return self.db.execute("SELECT id, source, name, record FROM kinds").fetchall()

    def parts(self, kinds: Sequence[int], scopes: Sequence[str] | None = None) -> list[Part]:
        sql = f"SELECT id, kind, scope, scope_name FROM partitions WHERE kind IN {_EACH}"
        if scopes is None:
            return [Part(*row) for row in self.db.execute(sql, (json.dumps(kinds),))]
        rows = (row for scope in scopes for row in self.db.execute(f"{sql} AND scope = ?", (json.dumps(kinds), scope)))
        return [Part(*row) for row in rows]

    def parts_called(self, text: str) -> list[Part]:
        """Those whose scope has gone by this `[OWNER/]NAME`, each with that name in full."""
        sql = """SELECT * FROM (
                SELECT id, kind, scope, scope_name FROM partitions UNION ALL
                SELECT id, kind, scope, former_names.scope_name FROM former_names CROSS JOIN partitions ON id = part
            ) WHERE scope_name != '' AND (scope_name = ?1 OR substr(scope_name, -length(?1) - 1) = '/' || ?1)"""
        return [Part(*row) for row in self.db.execute(sql, (text,))]

    def state(self, part: int, change: int) -> Iterator[tuple[str, bytes]]:
        return ((name, self._raw(dictionary, value)) for name, dictionary, value in state_of(self.db, part, change))

    def value(self, part: int, name: str, change: int) -> bytes | None:
        sql = f"""SELECT dictionary, value FROM (
                SELECT born, died FROM lives INDEXED BY lives_by_name
                WHERE {_NAMED} AND part = :part AND born <= :change ORDER BY born DESC LIMIT 1
            ) CROSS JOIN changes ON {VALUE_THEN} WHERE {_ALIVE_THEN}"""
        row = self.db.execute(sql, {**_named(name), "part": part, "change": change}).fetchone()
        return None if row is None else self._raw(*row)

    def count(self, part: int, change: int, most: int = -1) -> int:
        return count_of(self.db, part, change, most)

    def records(self, parts: Sequence[int], change: int, cls: type[T]) -> Iterator[tuple[int, str, int, T]]:
        """`state` for many partitions of a reserved kind, which have few lives: partition, name, time and record."""
        sql = f"""SELECT lives.part, name, time, dictionary, value FROM lives INDEXED BY lives_by_span
            CROSS JOIN changes ON {VALUE_THEN}
            WHERE lives.part IN (SELECT value FROM json_each(:parts)) AND {_ALIVE_THEN}"""
        decode = msgspec.json.Decoder(cls).decode
        for part, name, time, dictionary, value in self.db.execute(sql, {"parts": json.dumps(parts), "change": change}):
            yield part, name, time, decode(self._raw(dictionary, value))

    def records_during(
        self, parts: Sequence[int], low: int, high: int, cls: type[T]
    ) -> Iterator[tuple[int, str, int, T | None]]:
        """`records` at `low`, then each change to them up to `high`, in order for each. A removal has no record."""
        yield from self.records(parts, low, cls)
        sql = f"""SELECT changes.part, name, time, dictionary, value FROM changes INDEXED BY changes_by_part
            CROSS JOIN lives ON born = life
            WHERE changes.part IN {_EACH} AND id > ? AND id <= ? ORDER BY changes.part, id"""
        decode = msgspec.json.Decoder(cls).decode
        for part, name, time, dictionary, value in self.db.execute(sql, (json.dumps(parts), low, high)):
            yield part, name, time, None if value is None else decode(self._raw(dictionary, value))

    def numbers(
        self, parts: Sequence[int], name: str | None, low: int, high: int, most: int, *, backwards: bool = False
    ) -> list[int]:
        """Of the changes after `low` and up to `high`. SQLite leaves each life or partition once it has enough."""
        among = "part IN (SELECT value FROM json_each(:parts))"
        ways = [("id", f"changes INDEXED BY changes_by_part WHERE {among}")]
        if name is not None:
            lives = f"lives INDEXED BY lives_by_name WHERE {_NAMED} AND {among}"
            later = f"changes INDEXED BY changes_by_life WHERE life IN (SELECT born FROM {lives}) AND id != life"
            ways = [("born", lives), ("id", later)]
        given = {**_named(name), "parts": json.dumps(parts), "low": low, "high": high, "most": most}
        found: list[int] = []
        for column, rows in ways:
            sql = f"""SELECT {column} FROM {rows} AND {column} > :low AND {column} <= :high
                ORDER BY {column} {"DESC" if backwards else "ASC"} LIMIT :most"""
            found += (number for (number,) in self.db.execute(sql, given))
        return sorted(found, reverse=backwards)[:most]

    def change(self, number: int) -> Stored:
        # What a new feed finds changed did so after the change before, if no one can say more.
        sql = f"""SELECT new.id, new.time, iif(new.after = {EVER}, coalesce(old.time, {EVER}), new.after), new.type,
                kind, scope, scope_name, name, new.dictionary, new.value, old.dictionary, old.value
            FROM changes AS new CROSS JOIN lives ON born = new.life CROSS JOIN partitions ON partitions.id = new.part
            LEFT JOIN changes AS old ON new.id != new.life AND old.id = {last_of("new.life", "id < new.id")}
            WHERE new.id = ?"""
        row = self.db.execute(sql, (number,)).fetchone()
        return Stored._make((*row[:8], row[9] and self._raw(*row[8:10]), row[11] and self._raw(*row[10:])))

    def runs(self, part: int, name: str | None, low: int, high: int) -> list[Run]:
        rows = "changes INDEXED BY changes_by_part CROSS JOIN lives ON born = life WHERE changes.part = :part"
        if name is not None:
            rows = f"""(
                SELECT name, born AS id, {ADDED} AS type FROM lives INDEXED BY lives_by_name
                WHERE {_NAMED} AND part = :part
                UNION ALL
                SELECT name, id, type FROM lives INDEXED BY lives_by_name CROSS JOIN changes INDEXED BY changes_by_life
                ON life = born AND id != life WHERE {_NAMED} AND lives.part = :part
            ) WHERE 1"""
        sql = f"""SELECT name, min(id), max(id), count(*), max(type = {REMOVED})
            FROM {rows} AND id > :low AND id <= :high GROUP BY name"""
        return [Run(*row) for row in self.db.execute(sql, {**_named(name), "part": part, "low": low, "high": high})]


def _named(name: str | None) -> dict[str, object]:
    return {} if name is None else {"name": name, "tag": tag_of(name.encode())}


def decode(table: Table, scope: str, name: str, raw: bytes) -> Any:
    """Raises NotReady for a value that its kind no longer takes, as after its class has changed."""
    data, fingerprints = unpack_entity(raw)
    put = Decoder(table.kind, packed=True).put(scope, name, data, fingerprints)
    if isinstance(put, Bad):
        raise NotReady(f"what history has of {describe_key(table, scope, name)} can't be decoded: {put.reason}")
    return put.value if table.kind.trusted else freeze(put.value)
