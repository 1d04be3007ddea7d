"""Which paths a kind's values can have: by the annotations of its class, or by its upstream's schema."""

from __future__ import annotations

import math
import types
import typing
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import TypeAlias

import attrs
import msgspec

from cachewatch.base import some_of, suggest

from ._paths import SEQUENCES, field_names, is_position

_LEAVES = (str, int, float, bool, type(None))


def check_annotation(annotation: object, path: tuple[str, ...], text: str | None = None) -> str | None:
    """Say why no value of the annotated type has the path, or this text at its end, as far as the annotations tell."""
    origin = typing.get_origin(annotation)
    arguments = [item for item in typing.get_args(annotation) if item not in (type(None), ...)]
    if arguments and origin in (typing.Union, types.UnionType, *SEQUENCES):
        rest = path[1:] if origin in SEQUENCES and path and is_position(path[0]) else path
        problems = [check_annotation(argument, rest, text) for argument in arguments]
        return problems[0] if all(problems) else None
    if not path:
        return None if text in (None, "null") else _check_text_by_type(annotation, str(text))
    if annotation in _LEAVES:
        return f'"{path[0]}" follows a field that has no parts'
    if not isinstance(annotation, type) or not (names := field_names(annotation)):
        return None
    if path[0] not in names:
        return f'unknown field "{path[0]}"{suggest(path[0], names)}'
    return check_annotation(_hints(annotation).get(path[0]), path[1:], text)


def _check_text_by_type(annotation: object, text: str) -> str | None:
    """A clause that can never hold would end a wait for `gone` at once."""
    if annotation is bool and text not in ("true", "false"):
        return f"expected true, false or null, got {text!r:.80}"
    if isinstance(annotation, type) and (names := field_names(annotation)) and not text.startswith("{"):
        return f"{text!r:.80} is compared with a whole {annotation.__name__}; add one of its fields: {some_of(names)}"
    return None


@lru_cache(maxsize=256)
def _hints(cls: type) -> Mapping[str, object]:
    try:
        return typing.get_type_hints(cls)
    except (NameError, TypeError):
        return {}


#: A path that a test reads, and the text that it looks for there, if any.
Claim: TypeAlias = tuple[tuple[str, ...], str | None]


class Node(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """One type. It names others by their place in the schema. Replicas read it, so only add to it."""

    fields: dict[str, int] | None = None
    #: The type of a list's items, or of a mapping's values.
    items: int | None = None
    values: int | None = None
    choices: tuple[str, ...] = ()
    #: It may have fields that are not listed.
    open: bool = False


class Schema(msgspec.Struct, frozen=True):
    nodes: tuple[Node, ...]
    root: int

    def __post_init__(self) -> None:
        places = [self.root, *(p for n in self.nodes for p in (n.items, n.values, *(n.fields or {}).values()))]
        if not all(place is None or 0 <= place < len(self.nodes) for place in places):
            raise ValueError("the schema names a type that it lacks")

    def check(self, path: tuple[str, ...], text: str | None) -> str | bool:
        """Why no value has the path, or the text at it. Otherwise, whether the schema knows the path."""
        return self._check(self.nodes[self.root], path, text, "")

    def _check(self, node: Node, path: tuple[str, ...], text: str | None, place: str) -> str | bool:
        for _ in self.nodes:  # a list's type may name itself
            if node.items is None:
                break
            node, path = self.nodes[node.items], path[1:] if path and is_position(path[0]) else path
        if not path:
            return _check_text(node, text, place) or True
        results = []
        for length in range(len(path), 0, -1):  # a key may hold dots
            key = ".".join(path[:length])
            if (inner := (node.fields or {}).get(key, node.values)) is not None:
                results.append(self._check(self.nodes[inner], path[length:], text, f"{place}.{key}".lstrip(".")))
        if results:
            return next((result for result in reversed(results) if isinstance(result, bool)), results[-1])
        if node.open:
            return False
        if not node.fields:
            return f'"{path[0]}" follows {place}, which has no parts'
        hint = suggest(path[0], node.fields) or f"; it has {some_of(node.fields)}"
        return f'unknown field "{path[0]}"{place and " in "}{place}{hint}'


def _check_text(node: Node, text: str | None, place: str) -> str | None:
    if text is None or text in ("", "null", *node.choices):
        return None
    if node.choices:
        return f"{place} is never {text!r:.80}{suggest(text, node.choices) or '; it is ' + some_of(node.choices)}"
    if node.fields and not text.startswith("{"):
        return f"{text!r:.80} is compared with the whole of {place}; add one of its fields: {some_of(node.fields)}"
    return None


@attrs.define(eq=False)
class Learnt:
    """What is known of one table's paths."""

    schema: Schema | None = None
    #: When the last attempt to fetch the schema ended.
    tried_at: float = -math.inf
    fetching: bool = False
    #: Whether a cached value bore a claim out, and when that was looked at.
    seen: dict[Claim, tuple[bool, float]] = attrs.Factory(dict)
    #: The warnings that have been logged.
    logged: set[str] = attrs.Factory(set)


class Schemas(dict[tuple[str, str], Learnt]):
    """By the names of source and kind."""

    #: Starts a fetch, from any thread. The engine sets it.
    fetch: Callable[[str, str], object] | None = None

    def renew(self, source: str, kind: str, before: float) -> Learnt:
        """Start a fetch if the last ended before this time."""
        learnt = self.setdefault((source, kind), Learnt())
        if self.fetch is not None and not learnt.fetching and learnt.tried_at < before:
            learnt.fetching = True
            self.fetch(source, kind)
        return learnt
