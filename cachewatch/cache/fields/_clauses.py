"""What a test on an entity is, its three verdicts, and the tests that are written as clauses.

Those are `path=value`, `path!=value`, `condition=Ready` and `jsonpath=`.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import combinations
from typing import Literal, Protocol, TypeAlias

import attrs

from cachewatch.base import BadQuery, one_or_several, some_of

from ._paths import (
    SEQUENCES,
    Items,
    Path,
    Scanner,
    as_text,
    flat,
    is_position,
    parse_path,
    texts_at,
    unquote,
    values_at,
)
from ._schemas import Claim


class Test(Protocol):
    """A question about one entity. It sees the kind's view of the value, redacted. Only `Selection` asks it."""

    @property
    def parameter(self) -> str:
        """The argument that it was given as, for errors."""

    @property
    def paths(self) -> Sequence[tuple[str, ...]]:
        """The fields that it reads, each with all that is below it. An empty path is the whole entity."""

    @property
    def uses_time(self) -> bool:
        """Whether its answer may change while the entity does not."""

    def passes(self, view: object) -> bool:
        """If this raises, the verdict on this entity is unknown."""

    def explain(self, view: object) -> str:
        """What it found, for a blocker."""


@attrs.frozen
class Unknown:
    """Neither yes nor no. It is false, so that only a yes selects; to act on a no, ask `is False`."""

    reason: str
    #: For a question that must not be asked, such as one about a secret: what a read raises.
    refusal: BadQuery | None = None

    def __bool__(self) -> Literal[False]:
        return False


Verdict: TypeAlias = bool | Unknown


_JSONPATH = re.compile(r"""\s*+jsonpath=(['"]?)(?=[{.])""")
_CONDITION, _CONDITIONS = parse_path("condition"), parse_path("status.conditions")
_GENERATION, _OBSERVED = parse_path("metadata.generation"), parse_path("status.observedGeneration")


@attrs.frozen
class Clause:
    """`=` holds if any value at the path is the text, and `!=` if none is."""

    at: Path
    written: str
    negated: bool = False
    #: What must be there for `!=` to hold.
    needs: Path | None = None

    parameter = "where"
    uses_time = False

    @cached_property
    def text(self) -> str:
        return unquote(self.written)

    @property
    def path(self) -> tuple[str, ...]:
        """Joined with dots, this names an index that serves the clause. A trigger's stored identity holds it."""
        return self.at.head if self.at.head == self.at.steps else (self.at.text,)

    @cached_property
    def paths(self) -> tuple[tuple[str, ...], ...]:
        return tuple(names for names, _ in self.at.reads())

    def claims(self, has: Callable[[tuple[str, ...]], bool]) -> list[Claim]:
        """What must be possible in the kind for the clause to make sense. `has` says if it is known to have a path."""
        *filters, (names, _) = self.at.reads()
        return [*filters, (names, self.text if self.at.is_named else None)]

    def passes(self, view: object) -> bool:
        found = texts_at(view, self.at)
        return (self.text in found or self.written in found) != self.negated and not self._lacks(view)

    def explain(self, view: object) -> str:
        if self.needs and self._lacks(view):
            return f"there is nothing yet to hold {self.at.text}"
        return f"{self.at.text} is {','.join(texts_at(view, self.at))}"

    def _lacks(self, view: object) -> bool:
        return self.needs is not None and all(each is None for each in flat(values_at(view, self.needs)))


@attrs.frozen
class Condition(Clause):
    """`condition=Ready[=False]`, as for `kubectl wait`. On a value with a field of that name, a plain clause."""

    @cached_property
    def paths(self) -> tuple[tuple[str, ...], ...]:
        return _CONDITION.head, _CONDITIONS.head

    def claims(self, has: Callable[[tuple[str, ...]], bool]) -> list[Claim]:
        return super().claims(has) if has(_CONDITION.head) else [(_CONDITIONS.head, None)]

    def passes(self, view: object) -> bool:
        return super().passes(view) if values_at(view, _CONDITION) else not self._unmet(view)

    def explain(self, view: object) -> str:
        return super().explain(view) if values_at(view, _CONDITION) else self._unmet(view)

    def _unmet(self, view: object) -> str:
        name, has_status, wanted = self.text.partition("=")
        conditions = [each for each in flat(values_at(view, _CONDITIONS)) if isinstance(each, Mapping)]
        conditions = [each for each in conditions if each.get("status") is not None]
        found = next((each for each in conditions if str(each.get("type")).casefold() == name.casefold()), None)
        if found is None:
            others = some_of(str(each.get("type")) for each in conditions)
            return f"there is no condition {name}" + (f", only {others}" if others else "")
        generation = _integer(values_at(view, _GENERATION))
        observed = _integer([found.get("observedGeneration"), *values_at(view, _OBSERVED)])
        if generation is not None and observed is not None and observed < generation:
            return f"condition {found['type']} is of generation {observed}, not yet {generation}"
        if (status := as_text(found["status"])).casefold() == (unquote(wanted) if has_status else "true").casefold():
            return ""
        return f"condition {found['type']} is {status}" + (f" ({found['reason']})" if found.get("reason") else "")


def _integer(values: list[object]) -> int | None:
    return next((value for value in values if isinstance(value, int)), None)


@attrs.frozen
class Present(Clause):
    """`jsonpath={.path}`: something is there."""

    @property
    def path(self) -> tuple[str, ...]:
        return "jsonpath", self.at.text

    def claims(self, has: Callable[[tuple[str, ...]], bool]) -> list[Claim]:
        return list(self.at.reads())

    def passes(self, view: object) -> bool:
        return any(each is not None for each in values_at(view, self.at))


@attrs.frozen
class Single(Clause):
    """`jsonpath={.path}=value`. kubectl fails on several values; here they must agree."""

    def passes(self, view: object) -> bool:
        verdicts = {text.strip() == self.text for text in texts_at(view, self.at)}
        if len(verdicts) > 1:
            raise ValueError(f"{self.explain(view):.100}, and jsonpath= takes one value; pick an item, or use expr")
        return verdicts.pop()


@attrs.frozen
class SameItem:
    """Clauses that enter one list with no position. If each holds of a different item, what was meant is not known."""

    at: Path
    #: Each clause, and the same from within an item.
    clauses: tuple[tuple[Clause, Clause], ...]

    parameter = "where"
    uses_time = False
    paths = ()  # the clauses give them

    def passes(self, view: object) -> bool:
        if not all(whole.passes(view) for whole, _ in self.clauses):
            return True  # that clause says no
        lists = [each for each in values_at(view, self.at) if isinstance(each, SEQUENCES)]
        if lists and not any(all(inner.passes(item) for _, inner in self.clauses) for item in flat(lists)):
            raise ValueError(self.explain(view))
        return True

    def explain(self, view: object) -> str:
        first, second = (inner for _, inner in self.clauses[:2])
        one = f'{self.at.text}[?(@.{first.at.text}=="{first.text}")].{second.at.text}={second.text}'
        if self.at == _CONDITIONS and "type" in (named := {each.at.text: each.text for each in (first, second)}):
            one = f"condition={named['type']}={named['status']}" if "status" in named else one
        return f"the clauses hold of different items; for one item write {one}, or else use an expression"


def same_item_tests(clauses: Sequence[Clause]) -> list[Test]:
    groups: dict[Path, list[tuple[Clause, Clause]]] = defaultdict(list)
    for clause in clauses:
        plain = Path(tuple(step for step in clause.at.steps if step != Items()))
        names = plain.head if type(clause) in (Clause, Single) and not clause.negated else ()
        for length in range(1, len(names)):
            if not is_position(names[length]) and clause.text != "null":
                inner = Path(plain.steps[length:], ".".join(names[length:]))
                groups[Path(names[:length], ".".join(names[:length]))].append((clause, Clause(inner, clause.written)))
    tests: list[Test] = []
    for at, each in groups.items():
        # The same field twice can only mean two items, and either may be the one that another field is meant of.
        sets = [tuple(each)] if _are_distinct(each) else filter(_are_distinct, combinations(each, 2))
        tests += [SameItem(at, chosen) for chosen in sets if len(chosen) > 1]
    return tests


def _are_distinct(clauses: Sequence[tuple[Clause, Clause]]) -> bool:
    return len({inner.at for _, inner in clauses}) == len(clauses)


def parse_where(where: str | Iterable[str | Clause] | None) -> tuple[Clause, ...]:
    """Parse one clause or several, all of which must hold."""
    if where is None:
        return ()
    return tuple(each if isinstance(each, Clause) else _parse_clause(each) for each in one_or_several(where))


def parse_goal(test: str | Iterable[str] | None) -> tuple[Clause, ...]:
    """The clauses of a wait's test, in which `!=` does not hold of an item or a status that is yet to come."""
    return tuple(attrs.evolve(each, needs=_holder(each.at)) if each.negated else each for each in parse_where(test))


def _holder(path: Path) -> Path | None:
    steps = path.steps
    picks = [count for count, step in enumerate(steps[:-1], 1) if not isinstance(step, str) or is_position(step)]
    if picks:
        return Path(steps[: picks[-1]])
    return Path(steps[: min(2, len(steps) - 1)]) if len(steps) > 1 and steps[0] == "status" else None


def _parse_clause(clause: str) -> Clause:
    if not isinstance(clause, str):
        raise BadQuery("where", f"expected path=value or path!=value, got {clause!r:.200}")
    jsonpath = _JSONPATH.match(clause)
    scanner = Scanner(clause, "where", jsonpath.end() if jsonpath else 0)
    path = scanner.path()
    if jsonpath:
        scanner.take(jsonpath[1])
        if not scanner.rest.strip():
            return Present(path, "")
    if not path.steps or not (sign := scanner.take("==", "!=", "=")):
        ordered = scanner.rest.lstrip().startswith(("<", ">", "|", "("))
        hint = "; for <, > and functions, use an expression (--expr or --for-expr)" if ordered else ""
        scanner.refuse("path=value or path!=value, with its sign", hint)
    written = scanner.rest.strip()
    if sign == "!=":
        return Clause(path, written, negated=True)
    if jsonpath:
        return Single(path, written)
    return (Condition if path.text == "condition" and written not in ("", "null") else Clause)(path, written)
