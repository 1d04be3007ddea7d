"""An expression that is ready to run: it takes from an entity what it names, and gives that to the engine."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Mapping
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any

import msgspec

from cachewatch.base import BadQuery

from ._cel import CelError, parse, program, time_value
from ._cel_analysis import MAX_TURNS, Cost, Field, Reads
from ._clauses import Unknown
from ._paths import LazyView, field_names

#: For an entity of the usual size, and for any one entity: about a millisecond, and fifty.
_MAX_USUAL_COST = 200_000
_MAX_COST = 10_000_000
_USUAL_ITEMS, _USUAL_BYTES = 5, 200
#: The engine converts its input by recursion in C++, where an overflow would end the process.
_MAX_DEPTH = 100

_TOO_COSTLY = "it costs too much; use fewer nested macros, shorter lists or a simpler pattern"
_ABSENT = re.compile(r'(?:Key not found in map :|No value with name) "(?:cachewatch\.)?(.*)"')
_USE_OF_NULL = re.compile("null_type|<iter_range>|non-message")
_SCALARS = frozenset({int, float, bool, type(None)})


class Program:
    def __init__(self, text: str, gives: str = "true or false") -> None:
        self._gives = gives
        try:
            tree = parse(text)
            reads = Reads(tree)
            self._run = program(text, reads.names, gives)
            if (usual := Cost(tree, _USUAL_ITEMS, _USUAL_BYTES)).total > _MAX_USUAL_COST:
                raise CelError(_TOO_COSTLY)
            usual.check_patterns()
        except CelError as error:
            raise BadQuery("expr", f"{error!s:.300}") from None
        self._root, self._fields = reads.root, reads.root.walk()
        self._cost = lru_cache(maxsize=64)(lambda items, size: Cost(tree, 2**items, 2**size).total)
        self._uses_self = "self" in reads.names
        self.uses_time = "now" in reads.names
        self._ends = [each for each in self._fields if each.whole or (each.parent and not each.below())]
        self.paths = tuple(dict.fromkeys(each.path for each in self._ends))
        self.texts = tuple((each.path, text) for each in self._ends for text in each.literals if isinstance(text, str))
        starts = {path[:2] for path in self.paths}
        self._starts = [start for start in starts if not any(start[:n] in starts for n in range(len(start)))]
        self._lookalikes = {each: alike for each in self._ends if (alike := _lookalikes(each.literals))}

    def verdict(self, view: object, unknown: Mapping[tuple[str, ...], str], now: float) -> Any:
        """What is unknown is left out. To read it is then an error, which CEL's `&&` and `||` treat as Kleene would."""
        hidden = {_hiding(each): unknown[each.path] for each in self._ends if each.path in unknown} if unknown else {}
        if self._root in hidden:
            return Unknown(hidden[self._root])
        extract = _Extract(hidden, self._lookalikes)
        try:
            values = extract.take(self._decode(view) if isinstance(view, LazyView) else view, self._root)
            if self._cost((extract.items - 1).bit_length(), extract.size.bit_length()) > _MAX_COST:
                raise CelError("the expression costs too much for an entity of this size")
            names = dict(values) if isinstance(values, dict) else {}
            if self._uses_self:
                names["self"] = values
            if self.uses_time:
                names["now"] = time_value(datetime.fromtimestamp(now, UTC))
            result = self._run(names)
        except CelError as error:
            return Unknown(self._reason(str(error), hidden, extract.nulls))
        if self._gives != "true or false":
            return result
        return result if isinstance(result, bool) else Unknown(f"the expression gives {result!r:.80}, not a bool")

    def _decode(self, view: LazyView) -> object:
        if self._starts == [()]:
            return view.along(())
        merged: dict[str, Any] = {}
        for start in self._starts:
            found: Any = view.along(start)
            if (name := start[0]) in found:
                part, earlier = found[name], merged.get(name)
                merged[name] = earlier | part if isinstance(earlier, dict) else part
        return merged

    def _reason(self, error: str, hidden: Mapping[Field, str], nulls: list[Field]) -> str:
        if absent := _ABSENT.match(error):
            for field in (*hidden, *self._fields):
                if field.path[-1:] == (absent[1],):
                    return hidden.get(field) or _needs_guard(field, "absent")
        if nulls and _USE_OF_NULL.search(error):
            return _needs_guard(nulls[0], "null")
        if "Iteration budget" in error:
            return f"the expression's macros take more than {MAX_TURNS:,} turns"
        return f"{error:.200}"


def _needs_guard(field: Field, state: str) -> str:
    path = ".".join(field.path)
    guard = f"has(self.{path})" if len(field.path) == 1 else "has()"
    return f"{path} is {state}; to allow for that, test it with {guard} first"


def _hiding(field: Field) -> Field:
    """What to leave out, for the expression to fail on reading an unknown field and never to take it as absent."""
    hidden = field
    while parent := field.parent:
        if field.probed or field is parent.items or parent.whole:
            hidden = parent
        field = parent
    return hidden


def _lookalikes(literals: list[object]) -> set[str]:
    """The reprs of the values that read like one of the literals and equal none, as "0" does 0."""
    alike = set()
    for literal in literals:
        if isinstance(literal, int):
            alike |= {repr(str(literal)), repr(str(literal).lower())}
        elif isinstance(literal, str):
            with contextlib.suppress(ValueError):
                alike.add(repr(msgspec.json.decode(literal.lower(), type=bool | int)))
    return alike.difference(map(repr, literals))


class _Extract:
    """Copies the fields that an expression reaches as plain data, and measures them."""

    def __init__(self, hidden: Collection[Field], lookalikes: Mapping[Field, set[str]]) -> None:
        self._hidden = hidden
        self._lookalikes = lookalikes
        self.items = 1
        self.size = 0
        self.nulls: list[Field] = []

    def take(self, value: Any, field: Field | None, depth: int = 0, whole: bool = False) -> Any:
        """`field` is None below all that the expression names."""
        cls = type(value)
        self.size += 8
        if cls is str or cls in _SCALARS:
            self.size += len(value) if cls is str else 0
            if field and field in self._lookalikes and repr(value) in self._lookalikes[field]:
                raise CelError(f"{'.'.join(field.path)} is {value!r}, but is compared with a value of another type")
            return value
        if depth > _MAX_DEPTH:
            raise CelError(f"what the expression reads is nested more than {_MAX_DEPTH} deep")
        whole = whole or field is None or field.whole
        if cls is not dict and (names := field_names(cls)):
            wanted = names if whole or not field or field.items else field.parts.keys() & names
            value = {name: getattr(value, name) for name in wanted}
        if isinstance(value, dict | Mapping):
            return self._take_mapping(value, field or Field(), depth + 1, whole)
        if isinstance(value, list | tuple | set | frozenset):
            self.items = max(self.items, len(value))
            items = field and field.items
            return [self.take(item, items, depth + 1, whole) for item in value] if whole or items else []
        if isinstance(value, datetime | timedelta):
            return time_value(value)
        plain = str.__str__(value) if isinstance(value, str) else msgspec.to_builtins(value, enc_hook=str)
        return self.take(plain, field, depth + 1, whole)

    def _take_mapping(self, value: Mapping[Any, Any], field: Field, depth: int, whole: bool) -> dict[str, Any]:
        taken = {}
        if whole := whole or field.items is not None:  # a macro goes through its keys
            self.items = max(self.items, len(value))
            self.size += sum(len(str(key)) for key in value)
            taken = {str(key): self.take(item, None, depth) for key, item in value.items() if key not in field.parts}
        for name, part in field.parts.items():
            if part in self._hidden:
                continue
            if (item := value.get(name)) is not None:
                taken[name] = self.take(item, part, depth, whole)
            elif part.probed:  # as in Kubernetes, has() takes a null as absent
                continue
            elif not whole and _only_leads_to_probes(part):
                taken[name] = self.take({}, part, depth)
            elif name in value:
                taken[name] = None
                self.nulls.append(part)
        return taken


def _only_leads_to_probes(field: Field) -> bool:
    """Then it may be taken as empty, so that `has(a.b.c)` is false, not an error, where there is no `a.b`."""
    parts = field.parts.values()
    return not (field.whole or field.items) and any(part.probed or _only_leads_to_probes(part) for part in parts)
