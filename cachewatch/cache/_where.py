"""`where` clauses: `path=value` and `path!=value`."""

import re
from collections.abc import Iterable

import attrs

from ._errors import BadQuery
from ._paths import split_path, texts_at

MAX_PATH_DEPTH = 32

_CLAUSE = re.compile(r"([^=!<>]+)(==|!=|=)(.*)", re.DOTALL)


@attrs.frozen
class Clause:
    path: tuple[str, ...]
    text: str
    negated: bool

    def matches(self, view: object) -> bool:
        return (self.text in texts_at(view, self.path)) != self.negated


def parse_where(where: str | Iterable[str] | None) -> tuple[Clause, ...]:
    """Parse one clause or several, all of which must hold."""
    if where is None:
        return ()
    return tuple(map(_parse_clause, where if isinstance(where, Iterable) and not isinstance(where, str) else [where]))


def _parse_clause(clause: str) -> Clause:
    match = _CLAUSE.fullmatch(clause) if isinstance(clause, str) else None
    path = split_path(match[1].strip()) if match else ()
    if not match or not all(path):
        raise BadQuery("where", f"expected path=value or path!=value, got {clause!r:.200}")
    if len(path) > MAX_PATH_DEPTH:
        raise BadQuery("where", f"a path has at most {MAX_PATH_DEPTH} parts")
    return Clause(path, match[3].strip(), negated=match[2] == "!=")
