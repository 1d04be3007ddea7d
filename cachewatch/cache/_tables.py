"""Where entities are kept: a source has a table per kind, a table a partition per scope, and a feed owns each row."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence, Set
from fnmatch import fnmatchcase
from itertools import product
from typing import Any, ClassVar, Literal, Protocol, TypeAlias, TypeVar, cast

import attrs
import msgspec

from cachewatch.base import BadQuery, NotReady, some_of, suggest

from ._changes import Key
from ._coverage import EVERYTHING, Coverage, Shard
from ._derived import Derived
from ._kind import LABEL_INDEX, REDACTED, IndexFunction, Kind

Status: TypeAlias = Literal["starting", "syncing", "live", "stale"]
#: Kind, scope and name of an undecodable item; None where that part is unknown.
PartialKey: TypeAlias = tuple[str | None, str | None, str | None]

UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")

_MAX_BAD_KEYS = 100
_MAX_FORMER_SCOPES = 3000

log = logging.getLogger("cachewatch")

T = TypeVar("T")

#: How many entities any task handles before it gives the others a turn.
SLICE = 1000
_ONE_KEY = (str, int, float)


@attrs.define(eq=False, kw_only=True, repr=False)
class FeedState:
    #: False for a feed of a carried source, of which only the health is known here.
    runs_here: ClassVar[bool] = True

    source: SourceState
    name: str
    kinds: frozenset[str] | None = None  # None: every kind of the source
    scope: str | None = None  # None: every scope
    scope_name: str | None = None
    parent: str | None = None  # the feed that discovered it
    required: bool = True
    polled: bool = False
    discovers: bool = False
    coverage: Coverage = EVERYTHING

    status: Status = "starting"
    readable: bool = False  # it holds a whole snapshot, however old
    confirmed: bool = False  # it has been live since it was last started
    retired: bool = False  # it has stopped for good, and holds its entities only until others take over
    in_batch: bool = False
    in_snapshot: bool = False
    attempted: bool = False
    generation: int = 0
    reconfigured_at: int = -1  # rows of this generation or an earlier one came under other settings
    version: str | None = None  # where the upstream can resume from
    batches: int = 0
    received: int = 0  # items of the snapshot under way
    restarts: int = 0
    error: str | None = None
    warning: str | None = None
    last_contact: float | None = None  # Unix time
    not_live_since: float = 0.0  # this and the next are on the cache's clock
    observed_at: float = float("-inf")  # when the last complete snapshot was asked for

    partitions: dict[tuple[str, str], Partition] = attrs.Factory(dict)  # by kind and scope
    bad: dict[PartialKey, str] = attrs.Factory(dict)
    #: Keys put or removed since the last bad item whose key was partial. Whatever that was, these are known.
    heard_since_bad: dict[tuple[str, str, str], None] = attrs.Factory(dict)
    #: The names, with their scopes, that this process has written and the feed has yet to bring. None: too many.
    unseen_writes: dict[str, set[str]] | None = attrs.Factory(dict)
    carries: dict[str, SourceState] = attrs.Factory(dict)  # whole sources that it brings, as from another cache
    link: FeedState | None = None  # the feed that brings this one, if it runs elsewhere

    def __str__(self) -> str:
        return f"{self.source.name}/{self.name}"

    @property
    def only_patches(self) -> bool:
        """It reports no kind, so no read depends on it; yet it may change what others hold."""
        return self.kinds is not None and not self.kinds

    @property
    def has_leftovers(self) -> bool:
        """What it holds may have come under other settings, or from the feeds that it replaces."""
        is_inherited = self.reconfigured_at >= 0 or bool(self.source.retired)
        return self.readable and not self.confirmed and self.version is None and is_inherited

    def describe(self) -> str:
        """The feed and its condition, for messages."""
        return f"{self} is {self.status}" + (f" ({self.error})" if self.error else "")

    def undecodable(self) -> dict[PartialKey, str]:
        """Its bad items, or those of the sources that it carries."""
        owners = [source.stand_ins[self] for source in self.carries.values() if self in source.stand_ins]
        return {key: why for owner in owners for key, why in owner.bad.items()} if owners else self.bad

    def bad_keys(self) -> tuple[PartialKey, ...]:
        """For other processes. Too many become one that may be anything."""
        return tuple(self.bad) if len(self.bad) <= _MAX_BAD_KEYS else ((None, None, None),)

    def set_bad(self, keys: Sequence[PartialKey], why: str) -> None:
        """Take over the `bad_keys` of another process."""
        self.bad = dict.fromkeys(keys, why)
        if keys:
            self.source.troubled.add(self)

    def may_be_bad(self, row: Row) -> bool:
        """Whether one of the items that it could not decode may be this entity."""
        if not self.bad:
            return False
        parts = (row.partition.table.kind.name, None), (row.partition.scope, None), (row.name, None)
        return any(key in self.bad for key in product(*parts))

    def covers(self, partition: Partition) -> bool:
        """Whether this feed reports, or may yet find a feed that reports, what is in the partition."""
        return (self.discovers and not self.confirmed and self.may_share(partition.scope)) or self.reports(partition)

    def may_share(self, scope: str) -> bool:
        return self.coverage.shard is None or self.source.may_be_in(self.coverage.shard, scope)

    def reports(self, partition: Partition) -> bool:
        return self.scope in (None, partition.scope) and self.has_kind(partition.table.kind.names)

    def behind(self, partition: Partition) -> list[FeedState]:
        """The feeds whose health stands for the rows that this one owns in the partition."""
        return [self]

    def proves_deletion(self, row: Row) -> bool:
        """Whether another object under this row's name is its successor, so that the first was deleted."""
        return True

    def shows(self, partition: Partition) -> bool:
        """Whether its rows there may be read: those of half a first snapshot may not."""
        return all(feed.readable or feed.retired for feed in self.behind(partition))

    def may_bring(self, table: Table) -> bool:
        """Whether this feed reports the kind, or may yet find a feed that does."""
        return (self.discovers and not self.confirmed) or self.has_kind(table.kind.names)

    def has_kind(self, names: Set[str]) -> bool:
        return self.kinds is None or not self.kinds.isdisjoint(names)


class Deriver(Protocol):
    """Gives new values for the rows that follow from others. They are set before anyone hears of the cause."""

    def after(self, source: SourceState, ops: Sequence[object]) -> Iterable[tuple[Row, Any]]: ...

    def after_snapshot(self, source: SourceState, scope: str) -> Iterable[tuple[Row, Any]]: ...


@attrs.frozen(eq=False)
class Reading:
    """One look at a scope's sampled fields. It began `at`, on the cache's clock."""

    source: SourceState
    scope: str
    at: float
    problem: str | None = None


@attrs.define(eq=False, repr=False)
class SourceState:
    name: str
    identity: str = ""  # of the settings that its data came from
    required: bool = True
    reveal: tuple[str, ...] = ()
    tables: dict[str, Table] = attrs.Factory(dict)
    feeds: dict[str, FeedState] = attrs.Factory(dict)
    retired: list[FeedState] = attrs.Factory(list)
    scope_names: dict[str, str] = attrs.Factory(dict)  # from the entities that own a scope
    #: Each spelling of the scopes that were seen to be removed. A dict serves as an ordered set.
    former_scopes: dict[str, None] = attrs.Factory(dict)
    #: Feeds that have had bad items, and may still. While there are none, reads need not look for any.
    troubled: set[FeedState] = attrs.Factory(set)
    reaches: dict[Kind[Any], object] = attrs.Factory(dict)  # what `_reach` has worked out from the feeds
    counters: Counter[str] = attrs.Factory(Counter)
    apply_seconds: float = 0.0
    ignored_kinds: set[str] = attrs.Factory(set)
    carrier: FeedState | None = None  # the feed that brings it, if its own run elsewhere
    stand_ins: dict[FeedState, FeedState] = attrs.Factory(dict)  # and, by link, what then owns its rows here
    deriver: Deriver | None = None
    readings: dict[str, Reading] = attrs.Factory(dict)  # the last of each scope
    on_request: Callable[[str, str], None] | None = None  # takes the source and scope that a wait wants read
    _feeds_by_scope: dict[str | None, list[FeedState]] | None = None
    _scopes_by_name: dict[str, dict[str, str]] | None = None
    _feeds_without: dict[str, list[FeedState]] = attrs.Factory(dict)

    def reconfigure(self, identity: str) -> None:
        """Under other settings nothing can be resumed, and what a snapshot leaves out may only be out of sight."""
        self.identity = identity
        for source in (self, *self.carried()):
            for feed in source.owners():
                feed.version, feed.reconfigured_at = None, feed.generation

    def owners(self) -> list[FeedState]:
        """Every feed that may own rows of it."""
        return [*self.feeds.values(), *self.retired, *self.stand_ins.values()]

    def may_be_in(self, shard: Shard, scope: str) -> bool:
        """An identifier that has no name here may be in any shard."""
        name = self.name_or_id(scope)
        return shard.takes(name) or bool(UUID.fullmatch(name))

    def only_shard(self) -> Shard | None:
        """The one shard that all it holds belongs to. While feeds from before a change of shard remain, none is."""
        shards = {feed.coverage.shard for feed in (*self.feeds.values(), *self.retired) if not feed.carries}
        return shards.pop() if len(shards) == 1 else None

    def absent_shards(self, partition: Partition) -> list[FeedState]:
        """The feeds that stand for the partition's shard, while that has delivered nothing."""
        near = self.feeds_near(partition.scope)
        return [feed for feed in near if feed.coverage.shard and not feed.readable and feed.covers(partition)]

    def hide(self, name: str, secret: Any) -> Any:
        revealed = any(fnmatchcase(name, pattern) for pattern in self.reveal)
        return secret if revealed and secret != REDACTED else REDACTED

    def carried(self) -> list[SourceState]:
        """The other sources that its feeds carry."""
        others = (other for feed in self.feeds_of_scope(None) for other in feed.carries.values() if other is not self)
        return list(dict.fromkeys(others))

    def feeds_changed(self) -> None:
        self._feeds_by_scope = self._scopes_by_name = None
        self._feeds_without.clear()
        self.reaches.clear()

    def has_bad_items(self) -> bool:
        if self.troubled:
            self.troubled = {feed for feed in self.troubled if feed.bad and not feed.retired}
        return bool(self.troubled)

    def feeds_without(self, kind: Kind[Any]) -> list[FeedState]:
        """The feeds that report the kind's parent in a scope where none reports the kind, as a poll may."""
        if (unseeing := self._feeds_without.get(kind.name)) is None:
            seen = {feed.scope for feed in self.feeds.values() if feed.has_kind(kind.names)}
            unseen = [] if None in seen else [feed for feed in self.feeds.values() if feed.scope not in seen]
            unseeing = self._feeds_without[kind.name] = [feed for feed in unseen if kind.parent in (feed.kinds or ())]
        return unseeing

    def feeds_of_scope(self, scope: str | None) -> list[FeedState]:
        """The feeds bound to exactly this scope; with None, those bound to none, and those that find others."""
        if self._feeds_by_scope is None:
            self._feeds_by_scope = {}
            for feed in self.feeds.values():
                self._feeds_by_scope.setdefault(None if feed.discovers else feed.scope, []).append(feed)
        return self._feeds_by_scope.get(scope, [])

    def feeds_near(self, scope: str) -> list[FeedState]:
        """The feeds that may have to do with a scope."""
        return self.feeds_of_scope(scope) + self.feeds_of_scope(None)

    def partitions_in(self, scope: str) -> list[Partition]:
        return [table.partitions[scope] for table in self.tables.values() if scope in table.partitions]

    def rows(self, kind: str, scope: str) -> Mapping[str, Row]:
        """By name, whatever the health of their feeds. Empty if it lacks the kind or the scope."""
        table = self.tables.get(kind)
        partition = None if table is None else table.partitions.get(scope)
        return {} if partition is None else partition.rows

    def scope_name(self, scope: str) -> str | None:
        """What people call a scope, known from its owner or from a feed that has yet to deliver it."""
        return self.scope_names.get(scope) or next((f.scope_name for f in self.feeds_of_scope(scope)), None)

    def name_or_id(self, scope: str) -> str:
        return self.scope_name(scope) or scope

    def name_scope(self, scope: str, name: str | None) -> None:
        if name is None:
            del self.scope_names[scope]
            self.readings.pop(scope, None)
        else:
            self.scope_names[scope] = name
        self._scopes_by_name = None

    def note_removed(self, scope: str) -> None:
        name = self.scope_names[scope]
        self.former_scopes |= dict.fromkeys((scope, name, name.rpartition("/")[2]))
        while len(self.former_scopes) > _MAX_FORMER_SCOPES:
            del self.former_scopes[next(iter(self.former_scopes))]

    def scopes_called(self, text: str) -> dict[str, str]:
        """The scopes that `[OWNER/]NAME` may mean, with their full names."""
        if self._scopes_by_name is None:
            self._scopes_by_name = {}
            for scope, name in self.named_scopes().items():
                for spelling in (name, name.rpartition("/")[2]):
                    self._scopes_by_name.setdefault(spelling, {})[scope] = name
        return self._scopes_by_name.get(text, {})

    def named_scopes(self) -> dict[str, str]:
        from_feeds = {f.scope: f.scope_name for f in self.feeds.values() if f.scope and f.scope_name}
        return {**from_feeds, **self.scope_names}


def not_ready(feeds: Sequence[FeedState]) -> NotReady:
    error = NotReady(f"not ready: {some_of(feed.describe() for feed in feeds)}")
    error.feeds = [str(feed) for feed in feeds]
    return error


def describe_bad(key: PartialKey) -> str:
    kind, scope, name = key
    return " ".join(filter(None, [kind or "an item", name, scope and f"in {scope}"]))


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
    health: Any = None  # the `Health` of its value, once a reader has worked it out
    text: str | None = None  # and what a search looks at, where that is costly to make

    @property
    def key(self) -> Key:
        return self.partition.key(self.name)

    @property
    def is_current(self) -> bool:
        return self.partition.rows.get(self.name) is self


class Table:
    """The entities of one kind in one source."""

    #: What its values lack, in words, other than by the coverage of a feed.
    left_out: tuple[str, ...] = ()

    def __init__(self, source: SourceState, kind: Kind[Any]) -> None:
        self.source = source
        self.kind = kind
        self.partitions: dict[str, Partition] = {}
        self.revision = 0  # of its last change
        self.size = 0
        self._scopes: list[str] | None = None
        self.indexes: dict[str, IndexFunction[Any]] = {}
        self.indexed_paths: dict[str, str] = {}
        self.failed_indexes: set[str] = set()
        self.describe(kind)

    def __len__(self) -> int:
        return self.size

    def add_partition(self, scope: str) -> Partition:
        self.partitions[scope], self._scopes = Partition(self, scope), None
        return self.partitions[scope]

    def drop_partition(self, scope: str) -> None:
        del self.partitions[scope]
        self._scopes = None

    def reporters(self, scope: str | None) -> list[FeedState]:
        """The feeds that report the kind in a scope; with None, those that report it in every scope."""
        near = self.source.feeds_of_scope(None) if scope is None else self.source.feeds_near(scope)
        feeds = [feed for feed in near if not (feed.discovers or feed.carries) and feed.has_kind(self.kind.names)]
        # Another kind may go by one of this one's aliases.
        others = self.kind.names - {self.kind.name}
        return [feed for feed in feeds if not any(n in others and n in self.source.tables for n in feed.kinds or ())]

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
        self.source.deriver = kind.__deriver__
        self.needs_no_hooks = kind.trusted and not kind.owns_scope  # to add an entity
        self.add_index(LABEL_INDEX, lambda value: [f"{key}={text}" for key, text in kind.labels(value).items()])
        for name, index in kind.indexes.items():
            self.add_index(name, index)

    def add_index(self, name: str, index: str | IndexFunction[Any]) -> None:
        for partition in self.partitions.values() if name in self.indexes else ():
            partition.drop_index(name)
        self.indexes[name] = self.kind.index_function(index)
        if isinstance(index, str):
            self.indexed_paths[index] = name

    def require_index(self, index: str, parameter: str) -> None:
        if index not in self.indexes:
            raise BadQuery(parameter, f'{self.kind.name} has no index "{index}"{suggest(index, self.indexes)}')

    def index_keys(self, index: str, value: object) -> Collection[Hashable]:
        try:
            keys = self.indexes[index](value)
            return () if keys is None else (keys,) if isinstance(keys, _ONE_KEY) else set(keys)
        except Exception:
            if index not in self.failed_indexes:
                self.failed_indexes.add(index)
                log.exception("index %r of %s failed; such entities are left out of it", index, self.kind.name)
            return ()

    def redacted(self, value: object) -> Any:
        """The value as it may be served, printed or logged."""
        return self.kind.redact(value, self.source.hide)

    def encoded(self, value: object) -> Any:
        """The value redacted, as the plain data that columns read. None if it is nested too deeply."""
        try:
            return self.kind.encode(self.redacted(value))
        except RecursionError:
            return None


@attrs.define(eq=False, repr=False)
class Partition(Derived):
    """The entities of one table in one scope."""

    table: Table
    scope: str
    rows: dict[str, Row] = attrs.Factory(lambda: keep_hashes({}))
    feeds: set[FeedState] = attrs.Factory(set)
    revision: int = 0  # of its last change

    def key(self, name: str) -> Key:
        return Key(self.table.source.name, self.table.kind.name, self.scope, name)
