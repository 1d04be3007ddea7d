"""Expressions in CEL, as tests on entities."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING

import attrs

from cachewatch.base import BadQuery, one_or_several

from ._clauses import Unknown, Verdict
from ._paths import Path, texts_at

if TYPE_CHECKING:
    from ._cel_program import Program


_MAX_LENGTH = 4096
_MAX_EXPRESSIONS = 16


@attrs.frozen
class Expression:
    """A CEL expression as the test of a wait: `all_of(Unit, Expression('life == "alive"'))`. Raises `BadQuery`.

    Attributes:
        source: Its text.
    """

    source: str

    def __attrs_post_init__(self) -> None:
        CelTest(self.source)


@attrs.frozen
class CelTest:
    source: str
    #: Values of these classes pass unasked.
    spares: tuple[type, ...] = ()
    #: With "a number" or "text" it is no test, and its verdict is whatever it comes to.
    gives: str = "true or false"
    _program: Program = attrs.field(init=False, eq=False, repr=False)

    parameter = "expr"

    @_program.default
    def _compile(self) -> Program:
        text = self.source
        if not isinstance(text, str) or not text.strip() or re.search("[\ud800-\udfff]", text):
            raise BadQuery("expr", f"expected a CEL expression, got {text!r:.80}")
        if len(text) > _MAX_LENGTH:
            raise BadQuery("expr", f"an expression has at most {_MAX_LENGTH:,} characters")
        return _program(text, self.gives)

    @property
    def paths(self) -> tuple[tuple[str, ...], ...]:
        return self._program.paths

    @property
    def texts(self) -> tuple[tuple[tuple[str, ...], str], ...]:
        """Each path that is tested to equal a text, with that text."""
        return self._program.texts

    @property
    def uses_time(self) -> bool:
        return self._program.uses_time

    def verdict(self, view: object, unknown: Mapping[tuple[str, ...], str], now: float) -> Verdict:
        """`unknown` has the paths that can't be known, with why. The others may decide without them."""
        return isinstance(view, self.spares) or self._program.verdict(view, unknown, now)

    def passes(self, view: object) -> bool:
        if isinstance(verdict := self.verdict(view, {}, time.time()), Unknown):
            raise ValueError(verdict.reason)
        return verdict

    def explain(self, view: object) -> str:
        found = [f"{'.'.join(path)} is {','.join(texts_at(view, Path(path))):.80}" for path in self.paths[:4] if path]
        return " and ".join(found) or "the expression is false"


@lru_cache(maxsize=256)
def _program(text: str, gives: str) -> Program:
    try:
        from ._cel_program import Program
    except ImportError as error:
        raise BadQuery(
            "expr", f"expressions need the package cel-expr-python, which can't be loaded: {error}"
        ) from None
    return Program(text, gives)


def cel_program(text: str, names: Iterable[str]) -> Callable[[Mapping[str, object]], object]:
    """Plain CEL over these variables, with no bound on its cost: for text that is the program's own."""
    from ._cel import program

    return program(text, names)


def parse_expr(expr: str | Expression | Iterable[str | Expression | CelTest] | None) -> tuple[CelTest, ...]:
    """Compile one expression or several, all of which must hold."""
    if expr is None:
        return ()
    given = one_or_several(expr)
    if len(given) > _MAX_EXPRESSIONS:
        raise BadQuery("expr", f"expected at most {_MAX_EXPRESSIONS} expressions; join them with &&")
    texts = [each.source if isinstance(each, Expression) else each for each in given]
    return tuple(each if isinstance(each, CelTest) else CelTest(each) for each in texts)
