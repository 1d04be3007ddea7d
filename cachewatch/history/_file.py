"""Appends to the history file, and trims it. Every method blocks, and after an error the object is of no further use.

SQLite and zstd give up the GIL in each call, and a busy event loop is slow to hand it back. So work is done in bulk.
"""

from __future__ import annotations

import sqlite3
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import attrs
import msgspec
import zstandard

from ._format import (
    ADDED,
    ALIVE,
    APPLICATION_ID,
    FORMAT_VERSION,
    RESERVED,
    SCHEMA,
    UPDATED,
    Values,
    check_format,
    last_of,
    span_of,
    tag_of,
)

_PAGE = 4096
_ROWS = 4000  # in one statement, which takes 32,766 parameters
_WIDTH = 8  # of an unwritten change
_BIRTH_WIDTH = 5
_ROW_SIZE = 200  # without its value
_MOST_RAW = 2 * 1024 * 1024  # of values not yet compressed: memory that is used again is much cheaper than new
_DICTIONARY_SIZE = 16 * 1024
_SAMPLES_SIZE = 256 * 1024
_SAMPLES = 400
_DIGEST = 2**64
_DIGEST_BITS = _DIGEST - 1
_COMPRESSION = zstandard.ZstdCompressionParameters.from_level(
    1, source_size=1024, dict_size=_DICTIONARY_SIZE, window_log=20, format=zstandard.FORMAT_ZSTD1_MAGICLESS
)

# Many rows go in as two blobs, since a statement with a parameter for each cell is slow to compile. `cells` has their
# numbers in text of one width, and `bytes` the rest, after a spare byte: `substr` takes an empty blob for null.
_BIAS = 2 * 10**16
_NULL = -1


def _cells(width: int) -> list[str]:
    """SQL for each number of the row that `key` counts."""
    return [f"(CAST(substr(:cells, key * {18 * width} + {18 * n + 2}, 17) AS INTEGER) - {_BIAS})" for n in range(width)]


_ADD_CHANGES = """
INSERT INTO changes
SELECT :first + key, {}, nullif({}, -1), {}, {}, {}, nullif({}, -1), substr(:bytes, {}, nullif({}, -1))
FROM json_each(:rows)""".format(*_cells(_WIDTH))
_ADD_LIVES = """
INSERT INTO lives SELECT {0}, {1}, CAST(substr(:bytes, {3}, {4}) AS TEXT), {2}, NULL, :alive
FROM json_each(:rows)""".format(*_cells(_BIRTH_WIDTH))
_LATEST = f"changes.id = {last_of('born')}"
_NEWS = "SELECT * FROM changes WHERE id > :trimmed AND id <= :to"
# A change makes the one before it needless, and a departure itself too.
_TRIM = f"""
DELETE FROM changes WHERE id IN (
    SELECT {last_of("news.life", "id < news.id")} FROM ({_NEWS}) AS news WHERE id != life
    UNION ALL SELECT id FROM ({_NEWS}) WHERE value IS NULL
)"""
_COUNT_USES = """
CREATE TEMP TRIGGER count_uses AFTER DELETE ON changes BEGIN
    UPDATE dictionaries SET uses = uses - 1 WHERE id = old.dictionary;
END"""


@attrs.define(eq=False)
class StoredKind:
    id: int
    source: str
    name: str
    record: bytes | None = None
    compressor: zstandard.ZstdCompressor | None = None
    dictionary: int = 0
    #: The bytes of its values so far, and how many more the dictionary is good for.
    taken: int = 0
    allowance: int = 0
    #: Where its values that have yet to be compressed are among the cells.
    waiting: list[int] = attrs.Factory(list)
    samples: deque[bytes] = attrs.Factory(lambda: deque(maxlen=_SAMPLES))

    def learn(self, values: list[bytes]) -> None:
        self.taken += (taken := sum(map(len, values)))
        self.allowance -= taken
        self.samples.extend(value[: _DICTIONARY_SIZE // 2] for value in values[:: len(values) // _SAMPLES + 1])
        size = sum(map(len, self.samples))
        while size > _SAMPLES_SIZE:
            size -= len(self.samples.popleft())

    def new_dictionary(self) -> bytes:
        """Made of its recent values, and good until it has paid for itself. The first values are seldom typical."""
        content = b"".join(self.samples)
        self.allowance = len(content) * 20
        if len(content) > 2 * _DICTIONARY_SIZE:
            self.allowance = min(max(2 * self.taken, 16 * _DICTIONARY_SIZE), 1000 * _DICTIONARY_SIZE)
            with suppress(zstandard.ZstdError):  # they are too few, or have nothing in common
                samples: list[Any] = list(self.samples)
                content = zstandard.train_dictionary(_DICTIONARY_SIZE, samples, k=500, d=8, f=16, level=1).as_bytes()
        content = content[-2 * _DICTIONARY_SIZE :]
        dictionary = zstandard.ZstdCompressionDict(content)
        dictionary.precompute_compress(compression_params=_COMPRESSION)
        self.compressor = zstandard.ZstdCompressor(dict_data=dictionary, compression_params=_COMPRESSION)
        return content


@attrs.define(eq=False)
class StoredPartition:
    id: int
    kind: StoredKind
    scope: str
    scope_name: str = ""
    view: str = ""
    #: For each entity that is there now: its life and the digest of its value, as one number.
    heads: dict[str, int] = attrs.Factory(dict)

    def holds(self, name: str, digest: int) -> bool:
        return (head := self.heads.get(name)) is not None and not (head - digest) % _DIGEST

    def set_digest(self, name: str, digest: int) -> None:
        self.heads[name] = self.heads[name] // _DIGEST * _DIGEST + digest % _DIGEST


class HistoryFile:
    def __init__(self, path: Path, max_size: int, now: int) -> None:
        """Changes nothing in a file that it refuses."""
        self._path, self._max_size = path, max_size
        self.kinds: dict[tuple[str, str], StoredKind] = {}
        self.partitions: dict[tuple[str, str, str], StoredPartition] = {}
        self._cells: list[Any] = []  # of the unwritten changes, row after row
        self._blob = bytearray(1)  # their values, compressed
        self._uses: Counter[int] = Counter()  # of each dictionary by those
        self._births: list[int] = []
        self._names = bytearray(1)
        self._deaths: list[int] = []
        self._described: dict[StoredKind, None] = {}
        self._placed: dict[StoredPartition, None] = {}
        self._renamed: list[tuple[int, str]] = []
        self._most_unwritten = min(max_size // 32, 16 * 1024 * 1024)
        #: The bytes that may come between two compressions, and how many of them are left.
        self._stride = self._room = min(self._most_unwritten, _MOST_RAW, 4 * _ROWS * _ROW_SIZE)
        with suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)
        self._db = sqlite3.connect(
            path, timeout=0.1, isolation_level=None, check_same_thread=False, cached_statements=12
        )
        try:
            self._prepare(now)
        except BaseException:
            self._db.close()
            raise

    def _prepare(self, now: int) -> None:
        db = self._db
        if not check_format(db):
            marks = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT_VERSION};"
            extent = f"INSERT INTO extent VALUES ({now}, {now}, 0);"
            layout = f"PRAGMA page_size = {_PAGE}; PRAGMA auto_vacuum = INCREMENTAL;"
            db.executescript(f"{layout} BEGIN; {marks} {SCHEMA} {extent} COMMIT")
        self.begins, self.seen, self._trimmed = db.execute("SELECT * FROM extent").fetchone()
        last = db.execute("SELECT id, time FROM changes ORDER BY id DESC LIMIT 1").fetchone() or (0, 0)
        self._last, self.last_time = max(last[0], self._trimmed), last[1]
        self._reader = Values(db)
        # A power cut may lose the last transactions, but each says how far it has seen, so that reads as a gap.
        db.executescript(f"""
            PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA temp_store = MEMORY;
            PRAGMA cache_size = -16384; PRAGMA wal_autocheckpoint = 0; {_COUNT_USES}
        """)

    def load(self) -> Iterator[tuple[StoredPartition, str, int, bytes]]:
        """Learn what is there now, and give the records of the reserved kinds, each with its name and time."""
        kinds = {row[0]: StoredKind(*row) for row in self._db.execute("SELECT * FROM kinds")}
        self.kinds = {(kind.source, kind.name): kind for kind in kinds.values()}
        rows = self._db.execute("SELECT * FROM partitions")
        parts = {number: StoredPartition(number, kinds[kind], *rest) for number, kind, *rest in rows}
        self.partitions = {(part.kind.source, part.kind.name, part.scope): part for part in parts.values()}
        self._last_partition = max(parts, default=0)
        alive = f"""
            SELECT partitions.id, name, born, time, dictionary, value FROM partitions
            CROSS JOIN lives ON lives.part = partitions.id AND span = {ALIVE} CROSS JOIN changes ON {_LATEST}
        """
        for number, name, life, time, dictionary, value in self._db.execute(alive):
            part, raw = parts[number], self._reader.raw(dictionary, value)
            part.heads[name] = life * _DIGEST + hash(raw) % _DIGEST
            if part.kind.name in RESERVED:
                yield part, name, time, raw

    def close(self) -> None:
        self._db.close()

    def kind(self, source: str, name: str, record: bytes | None = None) -> StoredKind:
        if (kind := self.kinds.get((source, name))) is None:
            kind = self.kinds[source, name] = StoredKind(len(self.kinds) + 1, source, name)
            self._described[kind] = None
        if record not in (None, kind.record):
            kind.record, self._described[kind] = record, None
        return kind

    def partition(self, key: tuple[str, str, str], scope_name: str = "", view: str = "") -> StoredPartition:
        if (part := self.partitions.get(key)) is None:
            self._last_partition += 1
            part = self.partitions[key] = StoredPartition(self._last_partition, self.kind(*key[:2]), key[2])
            self._placed[part] = None
        if part.scope_name and scope_name not in ("", part.scope_name):
            self._renamed.append((part.id, part.scope_name))
        if scope_name not in ("", part.scope_name) or view not in ("", part.view):
            part.scope_name, part.view, self._placed[part] = scope_name or part.scope_name, view or part.view, None
        return part

    def put(self, part: StoredPartition, name: str, raw: bytes, digest: int, time: int, after: int | None) -> None:
        number, heads, cells = self._last + 1, part.heads, self._cells
        digest &= _DIGEST_BITS
        if (head := heads.get(name)) is None:
            life, how = number, ADDED
            text = name.encode()
            self._births += (life, part.id, tag_of(text), len(self._names) + 1, len(text))
            self._names += text
        elif head & _DIGEST_BITS == digest:
            return
        else:
            life, how = head >> 64, UPDATED
        self._last, heads[name] = number, life << 64 | digest
        cells += (time, _NULL if after is None else after, how, part.id, life, _NULL, 0, raw)
        part.kind.waiting.append(len(cells) - 1)
        self._room -= len(raw) + _ROW_SIZE
        if self._room <= 0:
            self._move_on()

    def remove(self, part: StoredPartition, name: str, how: int, time: int, after: int | None) -> None:
        if (head := part.heads.pop(name, None)) is not None:
            self._last += 1
            life = head >> 64
            self._cells += (time, _NULL if after is None else after, how, part.id, life, _NULL, 0, _NULL)
            self._deaths += (life, self._last, span_of(life, self._last))
            self._room -= _ROW_SIZE
            if self._room <= 0:
                self._move_on()

    def _move_on(self) -> None:
        self._compress()
        rows = len(self._cells) // _WIDTH
        if len(self._blob) + rows * _ROW_SIZE >= self._most_unwritten or rows >= 4 * _ROWS:
            self.commit()

    def latest(self, part: StoredPartition, names: Sequence[str]) -> dict[str, bytes]:
        """The values that these entities have now."""
        lives = {part.heads[name] // _DIGEST: name for name in names}
        if not lives.keys().isdisjoint(self._cells[4::_WIDTH]):
            self.commit()
        query = f"""
            SELECT json_group_array(json_array(born, dictionary, hex(value)))
            FROM (SELECT value AS born FROM json_each(?)) CROSS JOIN changes ON {_LATEST}
        """
        (found,) = self._db.execute(query, (str(list(lives)),)).fetchone()
        rows = msgspec.json.decode(found)
        return {lives[life]: self._reader.raw(dictionary, bytes.fromhex(value)) for life, dictionary, value in rows}

    def commit(self, seen: int | None = None) -> None:
        """Write what is waiting. With `seen`, that is all up to this time; without, its last moment may go on."""
        if self._cells:
            self.last_time = self._cells[-_WIDTH]
        seen = max(self.seen, self.last_time - 1) if seen is None else seen
        self._compress()
        with self._transaction():
            kinds = [cell for k in self._described for cell in (k.id, k.source, k.name, k.record)]
            placed = [cell for p in self._placed for cell in (p.id, p.kind.id, p.scope, p.scope_name, p.view)]
            self._insert("REPLACE INTO kinds {}", kinds, 4)
            self._insert("REPLACE INTO partitions {}", placed, 5)
            self._insert("REPLACE INTO former_names {}", [cell for row in self._renamed for cell in row], 2)
            self._add_rows()
            ended = "UPDATE lives SET died = column2, span = column3 FROM ({}) WHERE born = column1"
            self._insert(ended, self._deaths, 3)
            self._db.execute("UPDATE extent SET seen = ?", (seen,))
        self.seen, has_grown = seen, bool(self._cells)
        for waiting in (self._described, self._placed, self._renamed, self._cells, self._births, self._deaths):
            waiting.clear()
        self._uses.clear()
        del self._blob[1:], self._names[1:]
        if has_grown:
            self.make_room()

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield
        with suppress(FileNotFoundError):
            if Path(f"{self._path}-wal").stat().st_size > min(self._max_size // 16, 32 * 1024 * 1024):
                self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _insert(self, statement: str, cells: list[Any], width: int) -> None:
        for start in range(0, len(cells), _ROWS * width):
            some = cells[start : start + _ROWS * width]
            places = ",".join([f"({','.join('?' * width)})"] * (len(some) // width))
            self._db.execute(statement.format(f"VALUES {places}"), some)

    def _add_rows(self) -> None:
        first = self._last - len(self._cells) // _WIDTH + 1
        self._add(_ADD_CHANGES, self._cells, _WIDTH, bytes=self._blob, first=first)
        self._add(_ADD_LIVES, self._births, _BIRTH_WIDTH, bytes=self._names, alive=ALIVE)
        uses = [cell for each in self._uses.items() for cell in each]
        self._insert("UPDATE dictionaries SET uses = uses + column2 FROM ({}) WHERE id = column1", uses, 2)

    def _add(self, statement: str, cells: list[int], width: int, **more: object) -> None:
        if cells:
            text = msgspec.json.encode([_BIAS + cell for cell in cells])
            self._db.execute(statement, {"rows": f"[{'0,' * (len(cells) // width - 1)}0]", "cells": text, **more})

    def _compress(self) -> None:
        cells, blob = self._cells, self._blob
        for kind in [kind for kind in self.kinds.values() if kind.waiting]:
            places, kind.waiting = kind.waiting, []
            values = [cells[place] for place in places]
            kind.learn(values)
            if kind.allowance < 0:  # if its values are never written, trimming drops it
                content = zstandard.compress(kind.new_dictionary())
                added = self._db.execute("INSERT INTO dictionaries VALUES (NULL, 0, ?)", (content,))
                kind.dictionary = added.lastrowid or 0
            assert kind.compressor is not None
            packed: Any = kind.compressor.multi_compress_to_buffer(values)
            dictionary = kind.dictionary
            for number, place in enumerate(places):
                cells[place - 2], cells[place - 1] = dictionary, len(blob) + 1
                blob += (value := packed[number])
                cells[place] = len(value)
            self._uses[dictionary] += len(values)
        self._room = self._stride

    def make_room(self) -> None:
        """The last quarter of `max_size` is for the next transaction, and for SQLite's log."""
        most = self._max_size // _PAGE
        pages = "SELECT page_count - freelist_count, page_count FROM pragma_page_count, pragma_freelist_count"
        while (sizes := self._db.execute(pages).fetchone())[0] > most * 3 // 4 and self._trim(self.last_time + 1):
            pass
        if sizes[1] > most * 13 // 16 or sizes[1] > 2 * sizes[0] + 256:
            self._db.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE)")
        self._db.execute(f"PRAGMA max_page_count = {most * 7 // 8}")

    def expire(self, before: int) -> None:
        if (before := min(before, self.seen)) > self.begins:
            trimmed = self._trimmed
            while self._trim(before):
                pass
            if trimmed != self._trimmed:
                self.make_room()
            self._db.execute("UPDATE extent SET begins = max(begins, ?)", (before,))
            self.begins = max(self.begins, before)

    def _trim(self, before: int) -> bool:
        """Let go of some of the oldest news. Whatever is alive keeps its last value, so no later moment changes."""
        db, count = self._db, min(_ROWS, self._max_size // (8 * _PAGE))
        oldest = "SELECT max(id), max(time) FROM (SELECT id, time FROM changes WHERE id > ? LIMIT ?) WHERE time < ?"
        to, time = db.execute(oldest, (self._trimmed, count, before)).fetchone()
        if to is None:
            return False
        news, begins = {"trimmed": self._trimmed, "to": to}, max(self.begins, time)
        with self._transaction():
            (left,) = db.execute(
                f"SELECT json_group_array(DISTINCT part) FROM ({_NEWS}) WHERE value IS NULL", news
            ).fetchone()
            db.execute(f"DELETE FROM lives WHERE born IN (SELECT life FROM ({_NEWS}) WHERE value IS NULL)", news)
            db.execute(_TRIM, news)
            in_use = str([kind.dictionary for kind in self.kinds.values()])
            db.execute(
                "DELETE FROM dictionaries WHERE uses = 0 AND id NOT IN (SELECT value FROM json_each(?))", (in_use,)
            )
            empty = "SELECT value FROM json_each(?) WHERE NOT EXISTS (SELECT 1 FROM lives WHERE part = value)"
            gone = {row[0] for row in db.execute(f"DELETE FROM partitions WHERE id IN ({empty}) RETURNING id", (left,))}
            if gone:
                db.execute("DELETE FROM former_names WHERE part NOT IN (SELECT id FROM partitions)")
            db.execute("UPDATE extent SET begins = ?, trimmed = ?", (begins, to))
        self.begins, self._trimmed = begins, to
        if gone:
            self.partitions = {key: part for key, part in self.partitions.items() if part.id not in gone}
        return True
