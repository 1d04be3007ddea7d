"""Where entities are kept: a table per source and kind, a partition per scope.

Indexes, counts and the sorted order of a partition are built by the first read that needs them, and kept up to date
from then on. What no one asks for costs neither time nor memory.
"""

from __future__ import annotations

import bisect
import logging
from collections import Counter
from collections.abc import Callable, Collection, Hashable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import msgspec

from ._changes import Key
from ._kind import LABEL_INDEX, IndexFunction, Kind

if TYPE_CHECKING:
    from ._feeds import FeedState, SourceState

log = logging.getLogger("cachewatch")

T = TypeVar("T")

#: How many entities any task handles before it gives the others a turn.
SLICE = 1000
# Keeping the order costs a memory move per edit; past this many unread edits, sorting again is cheaper.
_MAX_UNREAD_EDITS = 2000
_ONE_KEY = (str, int, float)


def keep_hashes(empty: dict[Any, T]) -> dict[Any, T]:
    """Make an empty dict fit for very many text keys, until it is cleared.

    A dict that has only ever seen text reads each hash from its key, so every collision misses the CPU's cache.
    """
    empty.setdefault(None, cast("T", None))
    del empty[None]
    return empty


class Row(msgspec.Struct, eq=False):
    """One entity. Its value never changes: an update makes a new row, so a list of rows is a consistent copy."""

    partition: Partition
    name: str
    value: Any
    feed: FeedState
    generation: int  # of the feed's last snapshot that held it: this is the mark
    digest: Hashable = None

    @property
    def key(self) -> Key:
        return self.partition.key(self.name)


class Table:
    """The entities of one kind in one source."""

    def __init__(self, source: SourceState, kind: Kind[Any]) -> None:
        self.source = source
        self.kind = kind
        self.partitions: dict[str, Partition] = {}
        self.revision = 0  # of its last change
        self.size = 0
        self._scopes: list[str] | None = None
        self.indexes: dict[str, IndexFunction[Any]] = {}
        self.indexed_paths: dict[str, str] = {}
        self._failed_indexes: set[str] = set()
        self.describe(kind)

    def __len__(self) -> int:
        return self.size

    def add_partition(self, scope: str) -> Partition:
        self.partitions[scope], self._scopes = Partition(self, scope), None
        return self.partitions[scope]

    def drop_partition(self, scope: str) -> None:
        del self.partitions[scope]
        self._scopes = None

    def sorted_scopes(self) -> list[str]:
        if self._scopes is None:
            self._scopes = sorted(self.partitions)
        return self._scopes

    @property
    def dropped(self) -> bool:
        """Whether its source has stopped bringing the kind."""
        return self.source.tables.get(self.kind.name) is not self

    def describe(self, kind: Kind[Any]) -> None:
        self.kind = kind
        self.needs_no_hooks = kind.trusted and not kind.owns_scope  # to add an entity
        self.add_index(LABEL_INDEX, lambda value: [f"{key}={text}" for key, text in kind.labels(value).items()])
        for name, index in kind.indexes.items():
            self.add_index(name, index)

    def add_index(self, name: str, index: str | IndexFunction[Any]) -> None:
        self.indexes[name] = self.kind.index_function(index)
        if isinstance(index, str):
            self.indexed_paths[index] = name
        for partition in self.partitions.values():
            partition.drop_index(name)

    def index_keys(self, index: str, value: object) -> Collection[Hashable]:
        try:
            keys = self.indexes[index](value)
            return () if keys is None else (keys,) if isinstance(keys, _ONE_KEY) else set(keys)
        except Exception:
            if index not in self._failed_indexes:
                self._failed_indexes.add(index)
                log.exception("index %r of %s failed; such entities are left out of it", index, self.kind.name)
            return ()

    def redacted(self, value: object) -> Any:
        """The value as it may be served, printed or logged."""
        return self.kind.redact(value, self.source.hide)

    def served(self, scope: str, name: str, value: object, *, plain: bool = False) -> dict[str, Any]:
        """An entity as `/v1/entities` gives it, redacted. Unless `plain`, its value is JSON already."""
        value = self.redacted(value)
        try:
            text = self.kind.to_json(value)
            value = msgspec.json.decode(text) if plain else msgspec.Raw(text)
        except UnicodeEncodeError:  # half a surrogate pair
            value = self.kind.encode(value)
        return {
            "source": self.source.name,
            "kind": self.kind.name,
            "scope": scope,
            "scope_name": self.source.scope_name(scope) or scope,
            "name": name,
            "value": value,
        }

    def depth(self) -> int:
        """How many ancestors the kind has."""
        ancestors: set[str] = set()
        table: Table | None = self
        while table is not None and (parent := table.kind.parent) and parent not in ancestors:
            ancestors.add(parent)
            table = self.source.tables.get(parent)
        return len(ancestors)


class Partition:
    """The entities of one table in one scope."""

    __slots__ = (
        "_counts",
        "_folds",
        "_members",
        "_order",
        "_unread_edits",
        "derived",
        "feeds",
        "revision",
        "rows",
        "scope",
        "table",
    )

    def __init__(self, table: Table, scope: str) -> None:
        self.table = table
        self.scope = scope
        self.rows: dict[str, Row] = keep_hashes({})
        self.feeds: set[FeedState] = set()
        self.revision = 0  # of its last change
        self.derived = False  # whether there is anything for `track` to do
        self._members: dict[str, dict[Hashable, set[str]]] = {}
        self._counts: dict[str, Counter[Hashable]] = {}
        self._folds: dict[str, Any] = {}
        self._order: list[str] | None = None
        self._unread_edits = 0

    @property
    def built_indexes(self) -> int:
        return len(self._members)

    def key(self, name: str) -> Key:
        return Key(self.table.source.name, self.table.kind.name, self.scope, name)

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

    def track(self, name: str, old: Row | None, new: Row | None) -> None:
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
