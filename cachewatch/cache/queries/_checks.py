"""Whether a test may be made: its paths must be able to exist, and its fields be known and not redacted."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import islice

from cachewatch.base import BadQuery, NotReady
from cachewatch.cache.fields import (
    CelTest,
    Claim,
    Clause,
    Learnt,
    Path,
    Test,
    field_names,
    flat,
    is_position,
    parse_path,
    texts_at,
    values_at,
)

from .._kind import REDACTED
from .._state import State
from .._tables import Partition, Table
from ._query import Query

log = logging.getLogger("cachewatch.paths")

#: A schema is fetched again by a query that finds it this old, or that it would refuse and finds it not just fetched.
_SCHEMA_LIFE = 30.0
JUST_FETCHED = 0.25
# Looking for a path holds the lock, so it is bounded, and a search in vain is not repeated at once.
_MOST_SEARCHED = 10_000
_ROWS_WORTH_A_REST = 100
_SEARCH_REST = 5.0
_MOST_REMEMBERED = 256


class PathChecks:
    """Making one refuses a test that makes sense in none of the tables.

    If `patient`, as all that acts is, it raises NotReady while a schema that matters is being fetched.
    """

    def __init__(self, state: State, tests: Sequence[Test], tables: Sequence[Table], *, patient: bool) -> None:
        #: About paths that may be misspelt.
        self.warnings: list[str] = []
        self.undeclared: dict[Table, list[_Check]] = {}
        patient = patient or state.read_set is not None
        for test in tests if tables else ():
            checks = [_Check(state, table, test, patient) for table in tables]
            self._review(test, checks)
            for check in checks:
                if patient and check.undeclared:
                    self.undeclared.setdefault(check.table, []).append(check)

    def slips(self, table: Table, test: Test, view: object) -> dict[tuple[str, ...], str]:
        """The test's paths that look misspelt for this entity, with why. Nothing may act on their being absent."""
        checks = (each for each in self.undeclared.get(table, ()) if each.test is test)
        return {path: why for each in checks for path in each.undeclared if (why := each.slip(path, view))}

    def _review(self, test: Test, checks: list[_Check]) -> None:
        if awaited := [f"{each.table.source.name}/{each.table.kind.name}" for each in checks if each.awaits_schema]:
            raise NotReady(f"the schema of {', '.join(awaited)} has yet to be fetched")
        if all(each.problem for each in checks):
            raise BadQuery(test.parameter, str(checks[0].problem))
        checks = [each for each in checks if not each.problem and each.table.partitions]
        if checks and all(each.doubt for each in checks) and checks[0].doubt not in self.warnings:
            self.warnings.append(checks[0].warn())


def schemas_are_coming(state: State, query: Query) -> bool:
    """Whether a schema for the query is being fetched from an upstream that answers."""
    tables = (table for kind in query.kinds or [None] for table in state.tables(kind, None))
    tables = (table for table in tables if query.source in (None, table.source.name))
    return bool(query.tests) and any(_learnt(state, table).fetching and is_reachable(table) for table in tables)


def is_reachable(table: Table) -> bool:
    return any(feed.status == "live" for feed in table.source.feeds.values())


def _learnt(state: State, table: Table, before: float = -math.inf) -> Learnt:
    return state.schemas.renew(table.source.name, table.kind.name, before if table.kind.has_schema else -math.inf)


def _is_slip(written: str, key: str) -> bool:
    """Whether they differ only in case, by one letter, or by two that are swapped."""
    if abs(len(written) - len(key)) > 1:
        return False
    one, other = written.lower(), key.lower()
    for _ in ("start", "end"):
        while one and one[0] == other[:1]:
            one, other = one[1:], other[1:]
        one, other = one[::-1], other[::-1]
    is_near = max(len(one), len(other)) <= 1 or (len(one) == 2 and one == other[::-1])
    return is_near and len(key) > 3 and not any(map(str.isdigit, one + other))


class _Check:
    """One test against one table."""

    def __init__(self, state: State, table: Table, test: Test, patient: bool) -> None:
        self.table, self.test, self._clock = table, test, state.clock
        self.problem: str | None = None
        self.doubt = ""
        #: The paths of which neither class nor schema says that they may be there.
        self.undeclared: set[tuple[str, ...]] = set()
        asked_at = state.read_set.began if state.read_set else state.clock()
        self._learnt = learnt = _learnt(state, table, asked_at - _SCHEMA_LIFE if any(test.paths) else -math.inf)
        claims = test.claims(self._has_field) if isinstance(test, Clause) else [(path, None) for path in test.paths]
        claims = [claim for claim in (*claims, *(test.texts if isinstance(test, CelTest) else ())) if claim[0]]
        self._judge(claims)
        if self.problem:  # the definition may have changed since
            _learnt(state, table, asked_at - JUST_FETCHED)
        outdated = learnt.tried_at < asked_at - _SCHEMA_LIFE if state.read_set else learnt.tried_at == -math.inf
        self.awaits_schema = bool(patient and claims and learnt.fetching and (self.problem or outdated))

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
                if found is False:
                    self.undeclared.add(path)
                # What is cached outranks a list of names, which a later release or definition may add to.
                if found is not True and not self._is_seen(claim if found else (path, None)):
                    if found:
                        self.problem = found
                        return
                    some = "no cached" if len(self.table) <= _MOST_SEARCHED else f"none of {_MOST_SEARCHED} cached"
                    self.doubt = f"{some} {kind.name} have {'.'.join(path)}, and no schema says that they may"

    def slip(self, path: tuple[str, ...], view: object) -> str | None:
        """A field may be optional, so being absent everywhere is not enough: one that is there must be nearly it."""
        if self._is_seen((path, None)):
            return None
        for length, name in enumerate(path):
            holders = flat(values_at(view, Path(path[:length])))
            keys = [key for each in holders if isinstance(each, Mapping) for key in each]
            if name not in keys and (meant := next((key for key in keys if _is_slip(name, str(key))), None)):
                return f'no cached {self.table.kind.name} have {".".join(path)}; did you mean "{meant}"?'
        return None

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
        if self._clock() >= when + _SEARCH_REST or (not seen and len(self.table) < _ROWS_WORTH_A_REST):
            rows = (row for partition in self.table.partitions.values() for row in partition.rows.values())
            seen = any(self._has(row.value, Path(claim[0]), claim[1]) for row in islice(rows, _MOST_SEARCHED))
            if len(memory) >= _MOST_REMEMBERED:
                memory.clear()
            memory[claim] = seen, self._clock()
        return seen

    def _has(self, value: object, path: Path, text: str | None) -> bool:
        try:
            view = self.table.kind.view(self.table.redacted(value))
            return bool(values_at(view, path)) if text is None else text in texts_at(view, path)
        except Exception:  # the test itself will report this value
            return False


def redacted_path(table: Table, value: object, shown: object, paths: Iterable[tuple[str, ...]]) -> str | None:
    """The first path that leads to, through or above a secret. `shown` is the value, redacted."""
    if shown is value:
        return None
    view = table.kind.view(shown)
    fields = field_names(type(value)) if view is shown else ()
    for path in paths:
        if path and path[0] in fields and getattr(shown, path[0]) is getattr(value, path[0]):
            continue
        names = tuple(name for name in path if not is_position(name))
        if any(REDACTED in text for text in texts_at(view, Path(names))) or any(
            REDACTED in texts_at(view, Path(names[:length])) for length in range(1, len(names))
        ):
            return ".".join(names) or "the whole entity"
    return None


def index_doubt(table: Table, index: str, value: object) -> str | None:
    """Why the keys that an index has for a value may not be its real ones."""
    try:
        for path in _paths_of(table, index):
            if why := table.kind.unknown_field(value, path):
                return why
        if index in table.failed_indexes:
            table.indexes[index](value)
    except Exception as error:
        return f'the index "{index}" failed: {error!s:.200}'
    return None


def unindexed(partition: Partition, index: str) -> set[str]:
    """The names that a lookup in the index can't rule out. They are kept as an index of their own."""
    table, name = partition.table, f"{index} (unknown)"
    if index not in table.failed_indexes and index not in table.indexed_paths.values():
        return set()
    if name not in table.indexes:
        paths = _paths_of(table, index)

        def needs_a_look(value: object) -> bool | None:
            doubt = index_doubt(table, index, value) or redacted_path(table, value, table.redacted(value), paths)
            return True if doubt else None

        table.add_index(name, needs_a_look)
    return partition.members(name).get(True, set())


def _paths_of(table: Table, index: str) -> list[tuple[str, ...]]:
    texts = [text for text, name in table.indexed_paths.items() if name == index]
    return [path for text in texts for path in _reads(text)]


@cache
def _reads(text: str) -> list[tuple[str, ...]]:
    return [names for names, _ in parse_path(text).reads()]
