"""Whether the paths of a query's tests can exist: by the kind's class, its upstream's schema, or what is cached."""

import logging
import math
from collections.abc import Iterable, Sequence
from itertools import islice

from cachewatch.base import BadQuery, NotReady

from ._clauses import Clause
from ._expression import CelTest
from ._paths import Path, field_names, texts_at, values_at
from ._query import Query
from ._schemas import Claim, Learnt
from ._state import State
from ._tables import Table
from ._verdict import Test

log = logging.getLogger("cachewatch.paths")

#: A schema is fetched again by a query that finds it this old, or that it would refuse and finds it not just fetched.
_SCHEMA_LIFE = 30.0
JUST_FETCHED = 0.25
# Looking for a path holds the lock, so it is bounded, and a search in vain is not repeated at once.
_MOST_SEARCHED = 10_000
_ROWS_WORTH_A_REST = 100
_SEARCH_REST = 5.0
_MOST_REMEMBERED = 256


def check_paths(state: State, tests: Sequence[Test], tables: Sequence[Table], *, patient: bool) -> list[str]:
    """Refuse a test that makes sense in none of the tables, and return warnings about paths that may not.

    If `patient`, as a wait always is, raise NotReady while a schema that matters is being fetched.
    """
    warnings: list[str] = []
    for test in tests if tables else ():
        checks = [_Check(state, table, test, patient) for table in tables]
        if awaited := [f"{each.table.source.name}/{each.table.kind.name}" for each in checks if each.awaits_schema]:
            raise NotReady(f"the schema of {', '.join(awaited)} has yet to be fetched")
        if all(each.problem for each in checks):
            raise BadQuery(test.parameter, str(checks[0].problem))
        checks = [each for each in checks if not each.problem and len(each.table)]
        if checks and all(each.doubt for each in checks) and checks[0].doubt not in warnings:
            warnings.append(checks[0].warn())
    return warnings


def schemas_are_coming(state: State, query: Query) -> bool:
    """Whether a schema for the query is being fetched from an upstream that answers."""
    tables = (table for kind in query.kinds or [None] for table in state.tables(kind, None))
    tables = (table for table in tables if query.source in (None, table.source.name))
    return bool(query.tests) and any(_learnt(state, table).fetching and is_reachable(table) for table in tables)


def is_reachable(table: Table) -> bool:
    return any(feed.status == "live" for feed in table.source.feeds.values())


def _learnt(state: State, table: Table, before: float = -math.inf) -> Learnt:
    return state.schemas.renew(table.source.name, table.kind.name, before if table.kind.has_schema else -math.inf)


class _Check:
    """One test against one table."""

    def __init__(self, state: State, table: Table, test: Test, patient: bool) -> None:
        self.table, self._now = table, state.clock()
        self.problem: str | None = None
        self.doubt = ""
        asked_at = state.read_set.began if state.read_set else self._now
        self._learnt = learnt = _learnt(state, table, asked_at - _SCHEMA_LIFE if any(test.paths) else -math.inf)
        claims = test.claims(self._has_field) if isinstance(test, Clause) else [(path, None) for path in test.paths]
        claims = [claim for claim in (*claims, *(test.texts if isinstance(test, CelTest) else ())) if claim[0]]
        self._judge(claims)
        if self.problem:  # the definition may have changed since
            _learnt(state, table, asked_at - JUST_FETCHED)
        outdated = learnt.tried_at < asked_at - _SCHEMA_LIFE if state.read_set else learnt.tried_at == -math.inf
        waits = patient or state.read_set is not None
        self.awaits_schema = bool(waits and claims and learnt.fetching and (self.problem or outdated))

    def _has_field(self, path: tuple[str, ...]) -> bool:
        if (schema := self._learnt.schema) and (found := schema.check(path, None)):
            return found is True
        return path[0] in field_names(self.table.kind.cls) or self._is_seen((path, None))

    def _judge(self, claims: Iterable[Claim]) -> None:
        kind, schema = self.table.kind, self._learnt.schema
        for path, text in claims:
            for claim in ((path, None), (path, text)):
                found = kind.check_path(*claim) or (
                    schema.check(*claim) if schema else not (kind.has_schema or kind.cls is dict)
                )
                # What is cached outranks a list of names, which a later release or definition may add to.
                if found is not True and not self._is_seen(claim if found else (path, None)):
                    if found:
                        self.problem = found
                        return
                    some = "no cached" if len(self.table) <= _MOST_SEARCHED else f"none of {_MOST_SEARCHED} cached"
                    self.doubt = f"{some} {kind.name} have {'.'.join(path)}, and no schema says that they may"

    def warn(self) -> str:
        logged = self._learnt.logged
        if self.doubt not in logged and not self._learnt.fetching:
            if len(logged) >= _MOST_REMEMBERED:
                logged.clear()
            logged.add(self.doubt)
            log.warning("%s", self.doubt)
        return self.doubt

    def _is_seen(self, claim: Claim) -> bool:
        memory = self._learnt.seen
        seen, when = memory.get(claim, (False, -math.inf))
        if self._now >= when + _SEARCH_REST or (not seen and len(self.table) < _ROWS_WORTH_A_REST):
            rows = (row for partition in self.table.partitions.values() for row in partition.rows.values())
            seen = any(self._has(row.value, Path(claim[0]), claim[1]) for row in islice(rows, _MOST_SEARCHED))
            if len(memory) >= _MOST_REMEMBERED:
                memory.clear()
            memory[claim] = seen, self._now
        return seen

    def _has(self, value: object, path: Path, text: str | None) -> bool:
        try:
            view = self.table.kind.view(self.table.redacted(value))
            return bool(values_at(view, path)) if text is None else text in texts_at(view, path)
        except Exception:  # the test itself will report this value
            return False
