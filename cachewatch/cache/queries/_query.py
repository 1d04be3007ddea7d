"""Queries: what a reader asks for, with label selectors in the full syntax of Kubernetes."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import attrs

from cachewatch.base import BadQuery, is_async
from cachewatch.cache.fields import CelTest, Clause, Test, parse_expr, parse_where, same_item_tests

from .._state import KindRef

_KEY = r"[A-Za-z0-9][A-Za-z0-9._/-]*+"
_VALUE = r"(?:[A-Za-z0-9][A-Za-z0-9._-]*+)?+"
_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
_REQUIREMENT = re.compile(
    rf"""\s*+(?:
        !\s*+(?P<absent>{_KEY})
      | (?P<key>{_KEY})(?:
            \s*+(?P<equality>==|!=|=)\s*+(?P<value>{_VALUE})
          | \s*+(?P<order>[<>])\s*+(?P<bound>[0-9]{{1,18}})
          | \s++(?P<membership>in|notin)\s*+\((?P<members>\s*+{_VALUE}\s*+(?:,\s*+{_VALUE}\s*+)*+)\)
        )?
    )\s*+(?:,(?=\s*+\S)|\Z)""",
    re.VERBOSE,
)


@attrs.frozen
class Requirement:
    key: str
    operator: Literal["in", "notin", "exists", "absent", "<", ">"]
    values: frozenset[str] = frozenset()
    bound: int = 0

    def matches(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        match self.operator:
            case "in":
                return value in self.values
            case "notin":
                return value not in self.values
            case "exists":
                return value is not None
            case "absent":
                return value is None
        if not isinstance(value, str) or not _INTEGER.fullmatch(value):
            return False
        return int(value) < self.bound if self.operator == "<" else int(value) > self.bound


def parse_labels(selector: str | Mapping[str, str] | None) -> tuple[Requirement, ...]:
    """Parse a selector, or take a mapping as equalities. An empty one selects everything."""
    if selector is None:
        return ()
    if isinstance(selector, Mapping):
        if not all(isinstance(part, str) for pair in selector.items() for part in pair):
            raise BadQuery("labels", f"expected keys and values that are text, got {selector!r:.80}")
        return tuple(Requirement(key, "in", frozenset({value})) for key, value in selector.items())
    if not isinstance(selector, str):
        raise BadQuery("labels", f"expected a selector or a mapping, got {selector!r:.80}")
    text = selector.strip()
    requirements, position = [], 0
    while position < len(text):
        match = _REQUIREMENT.match(text, position)
        if not match:
            forms = "key=value, key!=value, key in (a,b), key notin (a,b), key, !key, key>1 or key<1"
            raise BadQuery("labels", f"expected {forms}, got {text[position:]!r:.200}")
        requirements.append(_requirement(match))
        position = match.end()
    return tuple(requirements)


def _requirement(match: re.Match[str]) -> Requirement:
    if match["absent"]:
        return Requirement(match["absent"], "absent")
    key = match["key"]
    if match["equality"]:
        return Requirement(key, "notin" if match["equality"] == "!=" else "in", frozenset({match["value"]}))
    if match["order"]:
        return Requirement(key, "<" if match["order"] == "<" else ">", bound=int(match["bound"]))
    if match["membership"]:
        members = frozenset(member.strip() for member in match["members"].split(","))
        return Requirement(key, "in" if match["membership"] == "in" else "notin", members)
    return Requirement(key, "exists")


class Filters(TypedDict, total=False):
    """The keyword arguments by which every list, watch and wait selects. All of them must hold.

    Args:
        source: Only the source of this name.
        scope: A namespace, or a model by its UUID or as `[SOURCE:][OWNER/]NAME`.
        name: Only the entities of exactly this name.
        labels: A mapping, or a selector: `a=b`, `a!=b`, `a in (b,c)`, `a notin (b)`, `a`, `!a`, `a>1` or `a<1`, joined
            by commas. Equalities use an index.
        where: A clause such as `"path=value"` or `"path!=value"`, or several. One on an indexed path uses the index.
        expr: A CEL expression, or several.
        index: The key to look up in each index, by the index's name.
        predicate: A function of the value. If it raises, that entity is unknown.
    """

    source: str | None
    scope: str | None
    name: str | None
    labels: str | Mapping[str, str] | None
    where: str | Iterable[str] | None
    expr: str | Iterable[str] | None
    index: Mapping[str, Hashable] | None
    predicate: Callable[[Any], object] | None


def _kinds(kinds: KindRef | Sequence[KindRef] | None) -> tuple[KindRef, ...]:
    listed = tuple(kinds) if isinstance(kinds, list | tuple) else () if kinds is None else (kinds,)
    for kind in listed:
        if not isinstance(kind, str | type):
            raise BadQuery("kind", f"expected a class or a name, got {kind!r:.80}")
    return listed


def _pairs(index: Mapping[str, Hashable] | None) -> tuple[tuple[str, Hashable], ...]:
    return tuple(index.items()) if index else ()


def check_function(parameter: str, function: object) -> None:
    """What an `async def` returns is always true."""
    if not callable(function) or is_async(function):
        raise BadQuery(parameter, f"expected a plain function, got {function!r:.80}")


@attrs.frozen
class Query:
    """Parsed filters. No kinds means every kind."""

    kinds: tuple[KindRef, ...] = attrs.field(default=None, converter=_kinds)
    source: str | None = None
    scope: str | None = None
    name: str | None = None
    labels: tuple[Requirement, ...] = attrs.field(default=None, converter=parse_labels)
    where: tuple[Clause, ...] = attrs.field(default=None, converter=parse_where)
    index: tuple[tuple[str, Hashable], ...] = attrs.field(default=None, converter=_pairs)
    predicate: Callable[[Any], object] | None = None
    expr: tuple[CelTest, ...] = attrs.field(default=None, converter=parse_expr, kw_only=True)
    more_tests: tuple[Test, ...] = attrs.field(default=(), kw_only=True)

    def __attrs_post_init__(self) -> None:
        if self.predicate is not None:
            check_function("predicate", self.predicate)

    @property
    def tests(self) -> tuple[Test, ...]:
        joint = same_item_tests(self.where) if len(self.where) > 1 else ()
        return (*self.where, *joint, *self.expr, *self.more_tests)

    @property
    def uses_time(self) -> bool:
        return any(test.uses_time for test in self.tests)

    @property
    def looks_at_values(self) -> bool:
        return bool(self.labels or self.tests or self.index or self.predicate)

    @property
    def only_lookup(self) -> tuple[str, Hashable] | None:
        """The index and key, if they give the whole answer, so that no value needs a look."""
        is_alone = len(self.index) == 1 and self.name is None and not (self.labels or self.tests or self.predicate)
        return self.index[0] if is_alone else None

    def describe(self) -> str:
        """The selection in a few words, for messages."""
        kinds = " or ".join(kind if isinstance(kind, str) else kind.__name__ for kind in self.kinds) or "entity"
        name = f' "{self.name}"' if self.name else ""
        return kinds + name + (f" in {self.scope}" if self.scope else "")
