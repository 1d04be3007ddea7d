"""What the cache knows of each source and feed: what it covers, what it owns and how healthy it is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence, Set
from fnmatch import fnmatchcase
from itertools import product
from typing import Any, ClassVar, Literal, TypeAlias

import attrs

from cachewatch.base import NotReady, some_of

from ._kind import REDACTED, Kind
from ._tables import Partition, Row, Table

Status: TypeAlias = Literal["starting", "syncing", "live", "stale"]
#: Kind, scope and name of an undecodable item; None where that part is unknown.
PartialKey: TypeAlias = tuple[str | None, str | None, str | None]

_MAX_BAD_KEYS = 100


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
    carries: dict[str, SourceState] = attrs.Factory(dict)  # whole sources that it brings, as from another cache

    def __str__(self) -> str:
        return f"{self.source.name}/{self.name}"

    @property
    def only_patches(self) -> bool:
        """It reports no kind, so no read depends on it; yet it may change what others hold."""
        return self.kinds is not None and not self.kinds

    def describe(self) -> str:
        """The feed and its condition, for messages."""
        return f"{self} is {self.status}" + (f" ({self.error})" if self.error else "")

    def concerns(self) -> list[str]:
        """What is amiss with it even while it is live."""
        count = len(self.undecodable())
        return list(filter(None, [self.warning, f"{count} undecodable" if count else None]))

    def undecodable(self) -> dict[PartialKey, str]:
        """Its bad items, or those of the sources that it carries."""
        owners = [source.stand_in for source in self.carries.values() if source.stand_in is not None]
        return {key: why for owner in owners for key, why in owner.bad.items()} if owners else self.bad

    def bad_keys(self) -> tuple[PartialKey, ...]:
        """For other processes. Too many become one that may be anything."""
        return tuple(self.bad) if len(self.bad) <= _MAX_BAD_KEYS else ((None, None, None),)

    def may_be_bad(self, row: Row) -> bool:
        """Whether one of the items that it could not decode may be this entity."""
        if not self.bad:
            return False
        parts = (row.partition.table.kind.name, None), (row.partition.scope, None), (row.name, None)
        return any(key in self.bad for key in product(*parts))

    def covers(self, partition: Partition) -> bool:
        """Whether this feed reports, or may yet find a feed that reports, what is in the partition."""
        return (self.discovers and not self.confirmed) or self.reports(partition)

    def reports(self, partition: Partition) -> bool:
        return self.scope in (None, partition.scope) and self.has_kind(partition.table.kind.names)

    def behind(self, partition: Partition) -> list[FeedState]:
        """The feeds whose health stands for the rows that this one owns in the partition."""
        return [self]

    def proves_deletion(self) -> bool:
        """Whether another object under a name that it holds is the successor, so that the first was deleted."""
        return True

    def shows(self, partition: Partition) -> bool:
        """Whether its rows there may be read: those of half a first snapshot may not."""
        return all(feed.readable or feed.retired for feed in self.behind(partition))

    def may_bring(self, table: Table) -> bool:
        """Whether this feed reports the kind, or may yet find a feed that does."""
        return (self.discovers and not self.confirmed) or self.has_kind(table.kind.names)

    def has_kind(self, names: Set[str]) -> bool:
        return self.kinds is None or not self.kinds.isdisjoint(names)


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
    counters: Counter[str] = attrs.Factory(Counter)
    apply_seconds: float = 0.0
    ignored_kinds: set[str] = attrs.Factory(set)
    carrier: FeedState | None = None  # the feed that brings it, if its own run elsewhere
    stand_in: FeedState | None = None  # and what then owns its rows here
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
        return [*self.feeds.values(), *self.retired, *filter(None, [self.stand_in])]

    def hide(self, name: str, secret: Any) -> Any:
        revealed = any(fnmatchcase(name, pattern) for pattern in self.reveal)
        return secret if revealed and secret != REDACTED else REDACTED

    def carried(self) -> list[SourceState]:
        """The other sources that its feeds carry."""
        return [other for feed in self.feeds_of_scope(None) for other in feed.carries.values() if other is not self]

    def feeds_changed(self) -> None:
        self._feeds_by_scope = self._scopes_by_name = None
        self._feeds_without.clear()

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

    def scope_name(self, scope: str) -> str | None:
        """What people call a scope, known from its owner or from a feed that has yet to deliver it."""
        return self.scope_names.get(scope) or next((f.scope_name for f in self.feeds_of_scope(scope)), None)

    def name_scope(self, scope: str, name: str | None) -> None:
        if name is None:
            del self.scope_names[scope]
        else:
            self.scope_names[scope] = name
        self._scopes_by_name = None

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
        return from_feeds | self.scope_names


def not_ready(feeds: Sequence[FeedState]) -> NotReady:
    error = NotReady(f"not ready: {some_of(feed.describe() for feed in feeds)}")
    error.feeds = [str(feed) for feed in feeds]
    return error


def describe_bad(key: PartialKey) -> str:
    kind, scope, name = key
    return " ".join(filter(None, [kind or "an item", name, scope and f"in {scope}"]))
