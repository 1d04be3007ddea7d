"""What an expression's syntax tree tells before it is run: the fields that it reads, and the most that it can cost."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import attrs

from ._cel import BUILT_IN, Call, CelError, Literal, Loop, Name, Node, Select, program

#: The engine ends an evaluation after so many turns of all its loops together.
MAX_TURNS = 10_000

_TIME_FORMS = {"duration": 'such as "90s" or "48h"', "timestamp": 'such as "2026-01-31T09:00:00Z"'}
_COMPARISONS = frozenset({"_==_", "_!=_", "_<_", "_<=_", "_>_", "_>=_", "startsWith", "endsWith"})
_SEARCHES = frozenset({"@in", "contains", "matches", "size"})
_LOGIC = frozenset({"_&&_", "_||_", "!_"})
_INDEXING = frozenset({"_[_]", "_[?_]", "_?._"})


@attrs.define(eq=False)
class Field:
    """A place in an entity that the expression reaches. The root is the entity, and a list's items share one."""

    parent: Field | None = None
    #: Without positions in lists.
    path: tuple[str, ...] = ()
    parts: dict[str, Field] = attrs.Factory(dict)
    items: Field | None = None
    #: Its value is used, with all that is below it.
    whole: bool = False
    #: The expression asks whether it is there.
    probed: bool = False
    #: What it is tested to equal.
    literals: list[object] = attrs.Factory(list)

    def part(self, name: str) -> Field:
        return self.parts.setdefault(name, Field(self, (*self.path, name)))

    def item(self) -> Field:
        self.items = self.items or Field(self, self.path)
        return self.items

    def below(self) -> list[Field]:
        return [*self.parts.values(), *filter(None, [self.items])]

    def walk(self) -> list[Field]:
        return [self, *(each for field in self.below() for each in field.walk())]


_Scope: TypeAlias = Mapping[str, Field | None]


class Reads:
    """The top-level `names` in an expression, and under `root` the fields that it reaches through them."""

    def __init__(self, tree: Node) -> None:
        self.names: set[str] = set()
        self.root = Field()
        self._use(tree, {})

    def _use(self, node: Node, scope: _Scope) -> Field | None:
        if field := self._locate(node, scope):
            field.whole = True
        return field

    def _locate(self, node: Node, scope: _Scope) -> Field | None:
        """The field that the node stands for, if it is one."""
        match node:
            case Name(name) if name in scope:
                return scope[name]
            case Name(name) if name not in BUILT_IN:
                self.names.add(name := name.removeprefix("."))
                return None if name == "now" else self.root if name == "self" else self.root.part(name)
            case Select(operand, name, is_has) if holder := self._locate(operand, scope):
                holder.part(name).probed |= is_has
                return None if is_has else holder.part(name)
            case Call():
                return self._call(node, scope)
            case Loop():
                return self._loop(node, scope)
        return None

    def _call(self, call: Call, scope: _Scope) -> Field | None:
        match call:
            case Call(function, (operand, Literal(key))) if function in _INDEXING:
                if not (holder := self._locate(operand, scope)):
                    return None
                field = holder.part(key) if isinstance(key, str) else holder.item()
                field.probed |= "?" in function
                return field
            case Call("orValue", (optional, default)):
                self._use(default, scope)
                return self._locate(optional, scope)
            case Call("duration" | "timestamp" as function, (Literal(str(text)),)):
                _try_literal(f"{function}(text) != {function}(text)", text, f"a {function}, {_TIME_FORMS[function]}")
        fields = [self._use(argument, scope) for argument in call.arguments]
        match call:
            case Call("_==_" | "_!=_", (Literal(value), _) | (_, Literal(value))):
                for compared in filter(None, fields):
                    compared.literals.append(value)
            case Call("@in", (_, Call("[]", members))) if fields[0]:
                fields[0].literals += [member.value for member in members if isinstance(member, Literal)]
        return None

    def _loop(self, loop: Loop, scope: _Scope) -> Field | None:
        over = self._locate(loop.over, scope)
        self._use(loop.start, scope)
        inner = {**scope, loop.accumulator: None}
        self._use(loop.step, {**inner, loop.variable: over and over.item()})
        self._use(loop.result, inner)
        match loop.step:
            case Call("_?_:_", (_, Call("_+_", (_, Call("[]", (Name(loop.variable),)))), _)):  # filter
                return over
        return None


def _try_literal(expression: str, text: str, expected: str) -> None:
    try:
        program(expression, ["text"])({"text": text})
    except CelError:
        raise CelError(f"expected {expected}, got {text!r:.80}") from None


class _Size(NamedTuple):
    #: The length of the longest list or map in a value.
    items: float
    bytes: float


class Cost:
    """A bound on the work for an entity of a given size, in units of a few nanoseconds.

    The engine can't be interrupted, and counts only turns: it would let a loop double a text thirty times.
    """

    def __init__(self, tree: Node, items: int, size: int) -> None:
        self.total = 0.0
        self.patterns: set[str] = set()
        self._field = _Size(items, size)
        self._add(tree, {}, times=1)

    def check_patterns(self) -> None:
        """Only for an expression that is cheap enough, since this compiles them."""
        for pattern in self.patterns:
            _try_literal('"".matches(text)', pattern, "a regular expression in RE2's syntax")

    def _add(self, node: Node, scope: Mapping[str, _Size], times: float) -> _Size:
        """Count the node as run so many times, and bound its value."""
        self.total += 10 * min(times, MAX_TURNS)
        match node:
            case Literal():
                return _Size(0, node.size)
            case Name(name):
                return scope.get(name, self._field)
            case Select(operand):
                return self._add(operand, scope, times)
            case Call():
                return self._call(node, [self._add(each, scope, times) for each in node.arguments], times)
        over, start = self._add(node.over, scope, times), self._add(node.start, scope, times)
        turns = max(over.items, 1)
        # The items share the list's bytes, so one that is larger than this leaves less for the others.
        inner = {**scope, node.variable: _Size(over.items, over.bytes / turns), node.accumulator: _Size(0, 0)}
        step = self._add(node.step, inner, times * turns)
        built = _Size(max(turns, step.items, start.items), start.bytes + turns * step.bytes)
        return self._add(node.result, {**scope, node.accumulator: built}, times)

    def _call(self, call: Call, sizes: list[_Size], times: float) -> _Size:
        function = call.function
        items, size = [each.items for each in sizes], [each.bytes for each in sizes]
        if function in _INDEXING:
            return sizes[0]
        if function == "matches":
            self.total += self._pattern(call.arguments[-1]) * min(times, MAX_TURNS)
        if function not in _LOGIC:
            self.total += times * (min(size) if function in _COMPARISONS else sum(size)) / 2
        if function in _LOGIC or function in _COMPARISONS or function in _SEARCHES:
            return _Size(0, 1)
        return _Size(sum(items) if function == "_+_" else max([len(sizes), *items]), sum(size) + 1)

    def _pattern(self, node: Node) -> float:
        """The engine compiles a pattern at each use, which takes long for repeats and for Unicode's classes."""
        if not isinstance(node, Literal) or not isinstance(pattern := node.value, str):
            raise CelError("matches() takes its pattern as one text in quotes")
        self.patterns.add(pattern)
        repeats = re.findall(r"(\)?)\{(?:\d*,)?(\d{1,4}),?\}", pattern)
        length = len(pattern) + sum(int(count) for group, count in repeats if not group)
        length *= min(1000, math.prod(max(int(count), 1) for group, count in repeats if group))  # RE2's own limit
        return 500 + length * (30_000 if re.search(r"\\[pP]|\\x\{", pattern) else 100)
