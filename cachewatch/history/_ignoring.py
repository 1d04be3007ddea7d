"""The paths that history ignores: what a stored value has there may be out of date, so it is never shown."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import msgspec

from cachewatch.cache import Kind, as_json_has_it, is_position
from cachewatch.cache.fields import Path, field_names, parse_path

IGNORED = "<ignored>"


@lru_cache(maxsize=256)
def _parsed(ignored: tuple[str, ...]) -> list[Path]:
    return [parse_path(text) for text in ignored]


def plain_without(kind: Kind[Any], value: Any, ignored: tuple[str, ...]) -> Any:
    """The value as plain data, less all that the paths lead to."""
    paths = _parsed(ignored)
    if isinstance(value, tuple):  # its JSON has no names
        value = _without_all(value, paths)
    return _without_all(as_json_has_it(kind, value), paths)


def ignoring(kind: Kind[Any], ignored: tuple[str, ...]) -> Kind[Any]:
    """The kind, with the paths taken out of what it unpacks, and whatever leads to, through or above them unknown."""
    paths = _parsed(ignored)
    texts = [".".join(name for name in [*path.reads()][-1][0] if not is_position(name)) + "." for path in paths]

    def unknown_field(value: Any, path: tuple[str, ...]) -> str | None:
        asked = "".join(f"{name}." for name in path if not is_position(name))
        for text in texts:
            if text.startswith(asked) or asked.startswith(text):
                return f"history ignores changes to {text[:-1]}"
        return kind.unknown_field(value, path)

    def unpack(data: Any) -> Any:
        value = kind.unpack(data)
        if kind.view(value) is value:
            return _without_all(value, paths)
        return kind.decode(plain_without(kind, value, ignored))

    copied = copy.copy(kind)
    vars(copied).update(unknown_field=unknown_field, unpack=unpack)
    return copied


def _without_all(node: Any, paths: Iterable[Path]) -> Any:
    for path in paths:
        node = _without(node, path.steps)
    return node


def _without(node: Any, steps: tuple[Any, ...]) -> Any:
    """A copy. A field of a class can't be left out, so it is `IGNORED` if it was text, and otherwise None."""
    step, rest = steps[0], steps[1:]
    if not isinstance(step, str):
        picked = {id(part) for part in step.pick(node)}
        if not picked:
            return node
        if isinstance(node, Mapping):
            return {key: _without(part, rest) for key, part in node.items() if rest}
        if isinstance(node, list | tuple):
            kept = (part for part in node if rest or id(part) not in picked)
            return type(node)(_without(part, rest) if id(part) in picked else part for part in kept)
    elif isinstance(node, Mapping):
        node, key = dict(node), ""
        for length, step in enumerate(steps, 1):
            if not isinstance(step, str):
                break
            key = f"{key}.{step}" if length > 1 else step  # keys may hold dots themselves
            if length == len(steps):
                node.pop(key, None)
            elif key in node:
                node[key] = _without(node[key], steps[length:])
    elif step in field_names(type(node)):
        part = getattr(node, step)
        part = _without(part, rest) if rest else IGNORED if isinstance(part, str) else None
        if isinstance(node, msgspec.Struct):
            return msgspec.structs.replace(node, **{step: part})
        if hasattr(node, "_replace"):
            return node._replace(**{step: part})
        object.__setattr__(node := copy.copy(node), step, part)
    elif isinstance(node, list | tuple):
        return type(node)(_without(part, steps) for part in node)
    return node
