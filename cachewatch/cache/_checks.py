"""Whether the paths of a query's tests can exist in the kinds that it selects."""

from collections.abc import Sequence

from cachewatch.base import BadQuery

from ._clauses import Claim, Clause
from ._expression import CelTest
from ._state import State
from ._tables import Table
from ._verdict import Test


def check_paths(state: State, tests: Sequence[Test], tables: Sequence[Table]) -> list[str]:
    """Refuse a test that makes sense in none of the tables, and return warnings about those that may not."""
    for test in tests:
        problems = [_problem(test, table) for table in tables]
        if problems and all(problems):
            raise BadQuery(test.parameter, str(problems[0]))
    return []


def _claims(test: Test, table: Table) -> list[Claim]:
    claims = test.claims(table.kind) if isinstance(test, Clause) else [(path, None) for path in test.paths]
    if isinstance(test, CelTest):
        claims = [*claims, *test.texts]
    return [claim for claim in claims if claim[0]]


def _problem(test: Test, table: Table) -> str | None:
    return next(filter(None, (table.kind.check_path(*claim) for claim in _claims(test, table))), None)
