"""The one YAML reader. It gives only what JSON can hold.

A general loader would turn the password 0123 or the version 1.10 into a number, follow aliases into gigabytes, and
overflow the C stack on deep nesting. This one builds values from the parser's events, and measures as it goes.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ._text import syntax_hint

_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
# YAML 1.2, less what surprises people: `no`, `0123` and `12:30` stay text.
_BOOLEANS = {"true": True, "True": True, "TRUE": True, "false": False, "False": False, "FALSE": False}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,18})")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]{0,99})\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
_TAG = "tag:yaml.org,2002:"
_ROOM_FOR_ALIASES = 16 * 2**20
_SLIPS = {r"^ *\t": "indent with spaces, not tabs"}


def load_yaml(
    text: str,
    *,
    strict: bool = False,
    first_only: bool = False,
    every: bool = False,
    first_line: int = 1,
    max_depth: int = 64,
    max_size: int | None = None,
) -> Any:
    """The document, or None. Raises `ValueError` naming the line, but never quoting it: it may hold a password.

    Scalars other than null stay text, for a schema to convert, and of a repeated name the last counts. `strict` is for
    data without a schema: it reads numbers and booleans, and refuses tags and repeated names. A second document is
    refused, unless `first_only`, or `every`, which gives a list of those that are not empty. Aliases and `<<` count
    towards both limits as if written out.
    """
    import yaml  # slow to import, and most programs never need it

    events = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    builder = _Builder(events, strict, max_depth, max_size or 2 * len(text) + _ROOM_FOR_ALIASES)
    try:
        return builder.documents() if every else builder.document(first_only)
    except yaml.MarkedYAMLError as error:
        line, column = (mark.line + 1, mark.column + 1) if (mark := error.problem_mark) else (1, 1)
        problem = f"not valid YAML at column {column}: {error.problem}{syntax_hint(text, line, _SLIPS)}"
        raise ValueError(f"line {line + first_line - 1}: {problem}") from None
    except yaml.YAMLError:
        raise ValueError("not valid YAML: it holds control characters") from None
    except ValueError as error:
        raise ValueError(f"line {builder.event.start_mark.line + first_line}: {error}") from None


class _Anchor(NamedTuple):
    value: Any
    size: int
    height: int
    #: A scalar as it was written, which is how it serves as a name.
    text: str | None


class _Builder:
    def __init__(self, events: Iterator[Any], strict: bool, max_depth: int, max_size: int) -> None:
        self._events, self._strict, self._max_depth, self._max_size = events, strict, max_depth, max_size
        self._anchors: dict[str, _Anchor] = {}
        self._size = self._deepest = 0
        #: Where an error is.
        self.event: Any = None

    def documents(self) -> list[Any]:
        starts = (event for event in self._events if type(event).__name__ == "DocumentStartEvent")
        return [value for _ in starts if (value := self._value(next(self._events), 1)) is not None]

    def document(self, first_only: bool) -> Any:
        found = None
        for event in self._events:
            if type(event).__name__ == "DocumentStartEvent":
                value = self._value(next(self._events), 1)
                if first_only:
                    return value
                if value is not None and found is not None:
                    self.event = event
                    raise ValueError("a second document starts here; expected one in a file")
                found = found if value is None else value
        return found

    def _value(self, event: Any, depth: int) -> Any:
        self.event, kind = event, type(event).__name__
        if kind == "AliasEvent":
            if (anchor := self._anchors.get(event.anchor)) is None:
                raise ValueError("an alias must come after the end of its anchor")
            self._count(anchor.size, depth + anchor.height)
            return anchor.value
        if self._strict and event.tag and event.tag.removeprefix(_TAG) not in ("!", "str", "map", "seq"):
            raise ValueError("tags other than !!str are not supported")
        if not event.anchor:
            return self._build(event, kind, depth)
        size, deepest, self._deepest = self._size, self._deepest, 0
        value = self._build(event, kind, depth)
        text = getattr(event, "value", None)
        self._anchors[event.anchor] = _Anchor(value, self._size - size, self._deepest - depth, text)
        self._deepest = max(deepest, self._deepest)
        return value

    def _count(self, size: int, depth: int) -> None:
        self._size += size
        if self._size > self._max_size:
            raise ValueError(f"with its aliases written out, it is larger than {self._max_size // 2**10} KiB")
        if depth > self._deepest:
            self._deepest = depth
            if depth > self._max_depth:
                raise ValueError(f"it is nested more than {self._max_depth} levels deep")

    def _build(self, event: Any, kind: str, depth: int) -> Any:
        if kind == "ScalarEvent":
            self._count(len(text := event.value) + 1, depth)
            if event.style or event.tag:
                return None if event.tag == f"{_TAG}null" else text
            return None if text in _NULLS else _typed(text) if self._strict else text
        self._count(1, depth)
        if kind == "MappingStartEvent":
            return self._mapping(depth + 1)
        items = []
        while type(event := next(self._events)).__name__ != "SequenceEndEvent":
            items.append(self._value(event, depth + 1))
        return items

    def _mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        merged: set[str] = set()  # names that came by `<<`, and may be given again
        while (kind := type(event := next(self._events)).__name__) != "MappingEndEvent":
            self._value(event, depth)
            name = self._anchors[event.anchor].text if kind == "AliasEvent" else getattr(event, "value", None)
            if name is None:
                raise ValueError("expected a name; text that starts with { or [ needs quotes")
            if self._strict and name in mapping and name not in merged:
                raise ValueError(f"the name {name!r:.80} is given twice")
            value = self._value(next(self._events), depth)
            merges = name == "<<" and kind == "ScalarEvent" and not event.style and not event.tag
            if not merges or not (self._strict or isinstance(value, dict | list)):
                mapping[name] = value
                merged.discard(name)
                continue
            for other in value if isinstance(value, list) else [value]:
                if not isinstance(other, dict):
                    raise ValueError("expected a mapping to merge after <<")
                new = {key: item for key, item in other.items() if key not in mapping}
                mapping |= new
                merged.update(new)
        return mapping


def _typed(text: str) -> bool | int | float | str:
    if _INTEGER.fullmatch(text) and abs(int(text)) < 2**63:
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else _BOOLEANS.get(text, text)
