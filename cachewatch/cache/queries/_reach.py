"""How far the feeds of a source reach for one kind: which scopes they cover, and how they are narrowed within them."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from shlex import quote

from cachewatch.base import BadQuery, some_of, suggest
from cachewatch.cache.fields import parse_where

from .._coverage import FILTERED, Coverage, admits
from .._tables import UUID, Table
from ._query import Query, Requirement, parse_labels

log = logging.getLogger("cachewatch")


class Reach:
    """It holds until the source's feeds change. Dicts serve as ordered sets."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._bound: dict[str, dict[Coverage, None]] = {}
        self._unbound: dict[Coverage, None] = {}
        self._finders: dict[Coverage, None] = {}
        names = table.kind.names
        for feed in table.source.feeds.values():
            coverage = feed.coverage
            if feed.discovers and (coverage.kinds is None or not names.isdisjoint(coverage.kinds)):
                self._finders[coverage] = None
            if feed.has_kind(names) and not feed.carries:
                (self._unbound if feed.scope is None else self._bound.setdefault(feed.scope, {}))[coverage] = None
        self._all = [*dict.fromkeys(coverage for each in (self._unbound, *self._bound.values()) for coverage in each)]
        shards = {each.shard for each in self._finders if each.shard}
        #: The shards that it has, unless that is all of them.
        self._shards = sorted(shards) if any(len(shards) < each.of for each in shards) else []
        self._limits = self._scope_limits()
        self._has_warned = False
        #: Whether its feeds leave out nothing on purpose.
        self.is_whole = self._limits is None and not self._shards
        self.is_whole &= not any(each.within or any(_selectors(each)) for each in self._all)

    def coverages(self, scope: str | None) -> list[Coverage]:
        """Of the feeds that report the kind in one scope, or in any."""
        if scope is None:
            return self._all
        bound = [each for each in self._bound.get(scope, ()) if not each.unscoped]
        return bound + [each for each in self._unbound if self._admits(each, scope)]

    def covers(self, scope: str) -> bool:
        """Whether the scope would be reported if it had any of the kind."""
        if self._lacks_names() and not (self._holds(scope) or UUID.fullmatch(scope)):
            return False
        return bool(self.coverages(scope)) or any(self._admits(each, scope) for each in self._finders)

    def may_grow_to(self, scope: str) -> bool:
        return self._is_in_share(scope) and any(each.growing for each in (*self._unbound, *self._finders))

    def blind_spot(self, scope: str) -> str | None:
        """Why the scope may exist though the source has never reported it."""
        reasons = (each.blind_spot for each in self._finders if each.blind_spot and self._admits(each, scope))
        if (reason := next(reasons, None)) is None or self._holds(scope):
            return None
        return f'nothing is known of "{scope}": {reason}'

    def describe(self, asked: str) -> str:
        """What it does cover, for one who asked for a scope that it does not."""
        source, kind = self._table.source, self._table.kind
        if any(each.unscoped for each in self._all):
            return f"{kind.name} of {source.name} belong to no scope or namespace"
        if not self._is_in_share(asked):
            return self._only_shard()
        if self._lacks_names():
            return f'{source.name} is copied without the kind "{kind.parent}", which gives scopes their names'
        known = [name.rpartition("/")[2] for name in (*source.named_scopes().values(), *self._bound)]
        return self._only_in() + suggest(asked, known)

    def notes(self, scope: str | None) -> Iterator[str]:
        """How an answer about one scope, or about all, is narrowed."""
        if self._limits is not None and (scope is None or not self.covers(scope)):
            yield self._only_in()
        if self._shards and not (scope or any(each.unscoped for each in self._all)):
            yield self._only_shard()
        for coverage in self.coverages(scope):
            if coverage.within and coverage.unscoped:
                yield self._outside(coverage)
            for selector in _selectors(coverage):
                yield f"{self._table.source.name} has only {self._table.kind.name} {selector}"

    def hides(self, query: Query, scope: str | None) -> BadQuery | None:
        """Why entities that the query selects may have been filtered out on their way here."""
        start = f"{self._table.source.name} has only {self._table.kind.name}"
        end = "so nothing is known of the others"
        if self._shards and any(self._table.kind.name in each.left_to_first for each in self._finders):
            return BadQuery("kind", f"{self._only_shard()}, and the first shard holds {self._table.kind.name}")
        for coverage in self.coverages(scope):
            if not all(any(_implies(own, each) for own in query.labels) for each in parse_labels(coverage.labels)):
                advice = f"-l {quote(coverage.labels)} (in Python, labels={coverage.labels!r})"
                return BadQuery("labels", f"{start} with the labels {coverage.labels}, {end}; add {advice}")
            if lacking := [each for each in coverage.where if not _has_clause(query, each)]:
                flags = " ".join(f"--where {quote(each)}" for each in lacking)
                advice = "ask its upstream" if FILTERED in lacking else f"add {flags} (in Python, where={lacking!r})"
                return BadQuery("where", f"{start} that pass {','.join(coverage.where)}, {end}; {advice}")
            if coverage.within and coverage.unscoped:
                return BadQuery("scope", self._outside(coverage))
        named = query.name if self._table.kind.owns_scope and scope is None else None
        if named and not self._is_in_share(named):
            return BadQuery("scope", self._only_shard())
        if named and self._limits and not self.covers(named):
            return BadQuery("scope", self._only_in())
        return BadQuery("scope", reason) if named and (reason := self.blind_spot(named)) else None

    def warn_of_miss(self, query: Query, scope: str | None) -> None:
        """For an answer of None, which has no room to say that it is narrowed."""
        if not self._has_warned and (refusal := self.hides(query, scope)):
            self._has_warned = True
            log.warning("get found no %s, but %s", query.describe(), refusal.problem.partition(";")[0])

    def _admits(self, coverage: Coverage, scope: str) -> bool:
        return admits(coverage, scope, held=self._holds(scope)) and self._is_in_share(scope)

    def _is_in_share(self, scope: str) -> bool:
        """Shards go by name, so nothing tells where an identifier that was never seen belongs."""
        if not self._shards or self._holds(scope):
            return True
        kind = self._table.kind
        if (kind.parent or kind.owns_scope) and UUID.fullmatch(scope):
            return False
        return any(shard.takes(scope) for shard in self._shards)

    def _only_shard(self) -> str:
        return f"only shard {some_of(map(str, self._shards))} of {self._table.source.name} is here"

    def _holds(self, scope: str) -> bool:
        table, source = self._table, self._table.source
        if scope in table.partitions or scope in source.former_scopes or source.scope_name(scope):
            return True
        return bool(table.kind.parent and source.partitions_in(scope))

    def _lacks_names(self) -> bool:
        """Whether it is a copy without the entities that name its scopes, so that a name would find nothing."""
        source, kind = self._table.source, self._table.kind
        if source.carrier is None or not kind.parent or not kind.origin:
            return False
        return not any(table.kind.owns_scope for table in source.tables.values())

    def _scope_limits(self) -> list[str] | None:
        """The rules by which scopes are chosen, in words; None if all are."""
        limits: list[str] = []
        for each in (*self._unbound, *self._finders):
            if each.unscoped or (each.scopes is None and not each.within):
                return None
            limits += each.within[-1:] or [*(each.scopes or ()), *filter(None, [each.rule])]
        return limits

    def _outside(self, coverage: Coverage) -> str:
        source, kind = self._table.source.name, self._table.kind.name
        return f"only {coverage.within[-1]} of {source} is copied, so nothing is known of {kind}, which are in no scope"

    def _only_in(self) -> str:
        source = self._table.source
        held = [source.name_or_id(scope) for scope in (*self._bound, *self._table.partitions)]
        places = some_of(sorted(filter(None, set(self._limits or (*held, *source.scope_names.values())))))
        return f"{source.name} has {self._table.kind.name} only in {places or 'no scope'}"


def reach_of(table: Table) -> Reach:
    known = table.source.reaches
    if (reach := known.get(table.kind)) is None:
        reach = known[table.kind] = Reach(table)
    assert isinstance(reach, Reach)
    return reach


def _selectors(coverage: Coverage) -> Iterator[str]:
    if coverage.labels:
        yield f"with the labels {coverage.labels}"
    if coverage.where:
        yield f"that pass {','.join(coverage.where)}"
    if coverage.fields is not None:
        yield f"cut down to {', '.join(coverage.fields)}"


def _implies(own: Requirement, other: Requirement) -> bool:
    if own.key != other.key:
        return False
    match own.operator:
        case "in":
            return all(other.matches({own.key: value}) for value in own.values)
        case "absent":
            return other.matches({})
        case "notin":
            return other.operator == "notin" and other.values <= own.values
    return own == other or other.operator == "exists"


def _has_clause(query: Query, text: str) -> bool:
    try:
        (clause,) = parse_where(text)
    except BadQuery:
        return False
    if (clause.at.text, clause.text, clause.negated) == ("metadata.name", query.name, False):
        return True
    same = [(own.text == clause.text, own.negated) for own in query.where if own.at == clause.at]
    return (True, clause.negated) in same or (clause.negated and (False, False) in same)
