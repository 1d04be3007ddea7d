"""Turns what the cache saw into what the file lacks: it redacts, compares, and leaves out what is no news."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import attrs
import msgspec

from cachewatch.base import describe_error, encode_json, printable
from cachewatch.cache import Added, Change, Forgotten, Kind, Removed, Row, Table, Updated
from cachewatch.cache.fields import field_names
from cachewatch.replication import FeedFrame, Fingerprints, Redactor, new_packer

from ._file import HistoryFile, StoredPartition
from ._format import FEEDS, FORGOTTEN, KINDS, REMOVED, FeedRecord, unpack_entity
from ._ignoring import plain_without

#: Source, kind and scope.
PartitionKey = tuple[str, str, str]

_COMPARED_AT_ONCE = 200
_pack_plain = msgspec.msgpack.Encoder().encode


@attrs.define(eq=False)
class Place:
    """A partition, as it stood when something happened in it."""

    key: PartitionKey
    table: Table | None = None
    scope_name: str = ""
    view: str = ""
    ignored: tuple[str, ...] = ()
    after: int | None = None
    #: The scribe's: the partition in the file, for as long as it holds anything.
    part: StoredPartition | None = None


class Changes(NamedTuple):
    """In columns: objects that outlived their slice would set off the garbage collector."""

    places: list[Place]
    names: list[str]
    #: Each is the new value, or the class `Removed` or `Forgotten`.
    values: list[Any]

    @classmethod
    def of(cls, places: list[Place], changes: list[Change[Any]]) -> Changes:
        values = [c.new if type(c) is Updated else c.value if type(c) is Added else type(c) for c in changes]
        return cls(places, [change.key[3] for change in changes], values)


class Contents(NamedTuple):
    """What a partition holds, after a time in which its changes were not followed."""

    place: Place
    rows: list[Row]
    #: What it means that an entity is not among them; None if nothing.
    absence: int | None
    #: The names that are undecodable, and so may still exist. None stands for any.
    spared: frozenset[str | None] = frozenset()
    #: Fields that only a reading tells have yet to be read. As in a warm start, the last reading stands meanwhile.
    unread: bool = False


class Note(NamedTuple):
    """The record of a feed, kind or gap; None if there is no longer one."""

    key: PartitionKey
    name: str
    record: object


Entry = Changes | Contents | Note


class Scribe:
    def __init__(self, file: HistoryFile, key: bytes) -> None:
        self.file = file
        self._redactor = Redactor(key)
        self._pack = new_packer().pack
        self._unstored: set[tuple[PartitionKey, str]] = set()

    def write(self, time: int, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if isinstance(entry, Changes):
                self._write_changes(time, *entry)
            elif isinstance(entry, Contents):
                self._write_contents(time, entry)
            else:
                self._write_note(time, *entry)

    def _write_note(self, time: int, key: PartitionKey, name: str, record: object) -> None:
        if record is not None:
            raw = encode_json(record)
            if key[1] == KINDS:
                self.file.kind(key[0], name, raw)
            self.file.put(self.file.partition(key), name, raw, hash(raw), time, None)
        else:
            self._remove(key, name, REMOVED, time, None)

    def _write_changes(self, time: int, places: list[Place], names: list[str], values: list[Any]) -> None:
        for place, name, value in zip(places, names, values, strict=True):
            if value is Removed or value is Forgotten:
                self._remove(place.key, name, REMOVED if value is Removed else FORGOTTEN, time, place.after)
            elif encoded := self._encode(place, name, value, time):
                self._put(place, name, encoded, time)

    def _write_contents(self, time: int, contents: Contents) -> None:
        place, rows, absence, spared, unread = contents
        part = self.file.partitions.get(place.key)
        if absence is not None and None not in spared:
            unstored = [name for key, name in self._unstored if key == place.key]
            here = {row.name for row in rows} | spared
            how = absence if part is None or place.view in ("", part.view) else FORGOTTEN
            for name in [name for name in (*(part.heads if part else ()), *unstored) if name not in here]:
                self._remove(place.key, name, how, time, place.after)
            if place.key in self.file.partitions:
                self.file.partition(place.key, place.scope_name, place.view)
        for start in range(0, len(rows), _COMPARED_AT_ONCE):
            doubtful = {}
            for row in rows[start : start + _COMPARED_AT_ONCE]:
                if (encoded := self._encode(place, row.name, row.value, time)) is None:
                    continue
                if part is None or row.name not in part.heads:
                    self._put(place, row.name, encoded, time)
                elif part.holds(row.name, hash(encoded[0])) or part.holds(row.name, encoded[1]):
                    part.set_digest(row.name, encoded[1])
                else:
                    doubtful[row.name] = encoded
            if part is not None and doubtful:
                self._compare(time, place, part, doubtful, unread)

    def _compare(
        self, time: int, place: Place, part: StoredPartition, found: dict[str, tuple[bytes, int]], unread: bool
    ) -> None:
        """Other bytes may be the same value with its keys in another order, or a new object under an old name."""
        assert place.table is not None
        kind = place.table.kind
        for name, stored in self.file.latest(part, list(found)).items():
            (old_data, old_prints), (new_data, prints) = unpack_entity(stored), unpack_entity(found[name][0])
            try:
                old, new = kind.unpack(old_data), kind.unpack(new_data)
                replaced = kind.identity(old) != kind.identity(new)
                if unread and not replaced and (known := _no_longer_known(kind, old, new)):
                    new = attrs.evolve(new, **known)
                    found[name] = self._serialise(place, new, prints)
                same = old == new or self._essence(place, old, {}) == self._essence(place, new, {})
            except Exception:  # the class has changed since
                replaced = same = False
            if replaced:
                self._remove(place.key, name, REMOVED, time, place.after)
            elif same and old_prints == prints:
                part.set_digest(name, found[name][1])
                continue
            self._put(place, name, found[name], time)

    def _put(self, place: Place, name: str, encoded: tuple[bytes, int], time: int) -> None:
        if (part := place.part) is None or not part.heads:
            part = place.part = self.file.partition(place.key, place.scope_name, place.view)
        self.file.put(part, name, encoded[0], encoded[1], time, place.after)

    def _remove(self, key: PartitionKey, name: str, how: int, time: int, after: int | None) -> None:
        if self._unstored:
            self._mark(key, name, time, None)
        if (part := self.file.partitions.get(key)) is not None:
            self.file.remove(part, name, how, time, after)

    def _encode(self, place: Place, name: str, value: Any, time: int) -> tuple[bytes, int] | None:
        """The bytes to store, and a digest of as much of them as counts as a change."""
        table, prints = place.table, None
        assert table is not None
        try:
            if not (name.isascii() and place.key[2].isascii()):
                (name + place.key[2]).encode()  # SQLite takes no lone surrogate
            if type(table.kind).redact is not Kind.redact:
                value, prints = self._redactor.redact(table, value)
            encoded = self._serialise(place, value, prints)
        except Exception as error:  # the kind's hooks are the user's code
            self._mark(place.key, name, time, describe_error(error))
            return None
        if self._unstored:
            self._mark(place.key, name, time, None)
        return encoded

    def _serialise(self, place: Place, value: Any, prints: Fingerprints | None) -> tuple[bytes, int]:
        assert place.table is not None
        kind = place.table.kind
        data = kind.pack(value), prints or None
        try:
            # It takes a third of the time, but also takes types that would not come back as they were.
            raw = _pack_plain(data) if kind.origin else self._pack(data)
        except (OverflowError, UnicodeEncodeError):
            raw = self._pack(data)
        return raw, hash(self._essence(place, value, prints) if place.ignored else raw)

    def _essence(self, place: Place, value: Any, prints: Fingerprints | None) -> bytes:
        assert place.table is not None
        plain = plain_without(place.table.kind, value, place.ignored)
        try:
            return msgspec.json.encode((plain, prints or None), order="sorted")
        except UnicodeEncodeError:
            return json.dumps((plain, prints or None), sort_keys=True).encode()

    def _mark(self, key: PartitionKey, name: str, time: int, problem: str | None) -> None:
        """An entity that can't be stored must not read as absent, so it gets a feed that has failed to decode it."""
        if ((key, name) in self._unstored) == (problem is not None):
            return
        self._unstored ^= {(key, name)}
        source, kind, scope = key[0], key[1], printable(key[2])
        feed, record = f"(history of {kind} {printable(name)})", None
        if problem is not None:
            flags = {"readable": True, "confirmed": True, "required": False}
            bad = ((kind, scope, printable(name)),)
            where: dict[str, Any] = {"source": source, "feed": feed, "kinds": (kind,), "scope": scope, **flags}
            record = FeedRecord(frame=FeedFrame(state="live", warning=problem, undecodable=bad, **where))
        self._write_note(time, (source, FEEDS, scope), feed, record)


def _no_longer_known(kind: Kind[Any], old: Any, new: Any) -> dict[str, Any]:
    names = [name for name in field_names(type(new)) if getattr(new, name) is None and getattr(old, name) is not None]
    return {name: getattr(old, name) for name in names if kind.unknown_field(new, (name,))}
