"""Values as the class that a program asked for. One that does not convert is unknown, never absent."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import attrs

from cachewatch.base import NotReady

from .._changes import Added, Change, Key, Updated, unpacked, unpacked_change
from .._kind import Kind, Unconvertible
from .._state import KindRef, class_for
from .._tables import Row, Table, describe_bad
from ._selection import Selection


def as_asked(kinds: Iterable[KindRef], table: Table, key: Key, value: Any) -> Any:
    """Raises `NotReady` if the value does not convert."""
    if (cls := class_for(kinds, table.kind)) is None:
        return unpacked(value)
    try:
        return table.kind.__convert__(value, cls)
    except Unconvertible as error:
        raise NotReady(_why(key, error)) from None


def rows_as_asked(kinds: Iterable[KindRef], rows: list[Row], unknown: list[str]) -> list[tuple[Key, Any]]:
    """Those that convert. `unknown` is told of the others."""
    found = []
    for row in rows:
        try:
            found.append((key := row.key, as_asked(kinds, row.partition.table, key, row.value)))
        except NotReady as error:
            unknown.append(str(error))
    return found


def asks_for_class(kinds: Iterable[KindRef], rows: list[Row]) -> bool:
    """Whether the rows of one kind need converting."""
    return bool(rows) and class_for(kinds, rows[0].partition.table.kind) is not None


class TypedChanges:
    """A watch's changes. While an entity does not convert, its reader keeps the last value that did."""

    def __init__(self, kinds: tuple[KindRef, ...]) -> None:
        self._kinds = kinds
        self._selection: Selection | None = None
        self._classes: dict[tuple[str, str], tuple[Kind[Any], type]] = {}  # a table's changes may outlast it
        self._given: dict[Key, Any] = {}  # unconverted, and so mostly the cache's own values
        self.unknown: dict[Key, str] = {}

    def convert(self, selection: Selection | None, change: Change[Any]) -> Change[Any] | None:
        key = change.key
        if selection is not None and selection is not self._selection:
            self._selection = selection
            for table in selection.tables:
                if cls := class_for(self._kinds, table.kind):
                    self._classes[table.source.name, table.kind.name] = table.kind, cls
        if not self._classes or (key.source, key.kind) not in self._classes:
            return unpacked_change(change)
        kind, cls = self._classes[key.source, key.kind]
        stays = isinstance(change, Added | Updated)
        self.unknown.pop(key, None)
        given = self._given.get(key) if stays else self._given.pop(key, None)
        if given is None and not stays:
            return None
        try:
            value = kind.__convert__(change.value, cls)
        except Unconvertible as error:
            if stays:
                self.unknown[key] = _why(key, error)
                return None
            value = kind.__convert__(given, cls)
        if not isinstance(change, Added | Updated):
            return attrs.evolve(change, value=value)
        self._given[key] = change.value
        if given is None:
            return Added(key, value, change.revision, time=change.time)
        return Updated(key, kind.__convert__(given, cls), value, change.revision, time=change.time)


def _why(key: Key, error: Unconvertible) -> str:
    return f"{describe_bad((key.kind, key.scope, key.name))}: {error}"
