"""Indexes, counts and the sorted order of a partition's rows.

Each is built by the first read that needs it, and kept up to date from then on. What no one asks for costs neither time
nor memory.
"""

import bisect
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, Protocol, TypeVar

import attrs

T = TypeVar("T")

# Keeping the order costs a memory move per edit; past this many unread edits, sorting again is cheaper.
_MAX_UNREAD_EDITS = 2000


class _Row(Protocol):
    value: Any


class _Table(Protocol):
    def index_keys(self, index: str, value: object) -> Collection[Hashable]: ...


@attrs.define(eq=False, repr=False)
class Derived:
    table: _Table
    rows: Mapping[str, _Row]
    derived: bool = attrs.field(default=False, init=False)  # whether there is anything for `track` to do
    _members: dict[str, dict[Hashable, set[str]]] = attrs.field(factory=dict, init=False)
    _counts: dict[str, Counter[Hashable]] = attrs.field(factory=dict, init=False)
    _folds: dict[str, Any] = attrs.field(factory=dict, init=False)
    _order: list[str] | None = attrs.field(default=None, init=False)
    _unread_edits: int = attrs.field(default=0, init=False)

    @property
    def built_indexes(self) -> int:
        return len(self._members)

    def sorted_names(self) -> list[str]:
        if self._order is None:
            self._order, self.derived = sorted(self.rows), True
        self._unread_edits = 0
        return self._order

    def members(self, index: str) -> dict[Hashable, set[str]]:
        """The names under each key of an index."""
        if index not in self._members:
            members: dict[Hashable, set[str]] = {}
            for name, row in self.rows.items():
                for key in self.table.index_keys(index, row.value):
                    members.setdefault(key, set()).add(name)
            self._members[index], self.derived = members, True
        return self._members[index]

    def counts(self, index: str) -> Counter[Hashable]:
        """How many entities each key of an index has, without the memory that `members` takes."""
        if index not in self._counts:
            keys = (key for row in self.rows.values() for key in self.table.index_keys(index, row.value))
            self._counts[index], self.derived = Counter(keys), True
        return self._counts[index]

    def has_counts(self, index: str) -> bool:
        return index in self._counts

    def folded(self, index: str, fold: Callable[[Counter[Any]], T]) -> T:
        """What `fold` makes of an index's counts. It is kept until they change, so an index has only one fold."""
        if index not in self._folds:
            self._folds[index] = fold(self.counts(index))
        result: T = self._folds[index]
        return result

    def drop_index(self, index: str) -> None:
        self._folds.pop(index, None)
        self._members.pop(index, None)
        self._counts.pop(index, None)

    def track(self, name: str, old: _Row | None, new: _Row | None) -> None:
        """Bring what was derived from the rows up to date with one change."""
        for index in self._members.keys() | self._counts.keys():
            before = self.table.index_keys(index, old.value) if old else ()
            after = self.table.index_keys(index, new.value) if new else ()
            if before != after:
                self._move(index, name, before, after)
        if self._order is not None and (old is None or new is None):
            self._unread_edits += 1
            if self._unread_edits > _MAX_UNREAD_EDITS:
                self._order = None
            elif new:
                bisect.insort(self._order, name)
            else:
                del self._order[bisect.bisect_left(self._order, name)]

    def _move(self, index: str, name: str, before: Collection[Hashable], after: Collection[Hashable]) -> None:
        if (members := self._members.get(index)) is not None:
            for key in before:
                if names := members.get(key):
                    names.discard(name)
                    if not names:
                        del members[key]
            for key in after:
                members.setdefault(key, set()).add(name)
        if (counts := self._counts.get(index)) is not None:
            self._folds.pop(index, None)
            counts.update(after)
            for key in before:
                counts[key] -= 1
                if counts[key] <= 0:
                    del counts[key]
