"""Field paths such as `workload_status.current`, and the `where` clauses that test them."""

import dataclasses
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache

import attrs
import msgspec

from cachewatch.base import BadQuery, some_of, suggest

MAX_PATH_DEPTH = 32

_CLAUSE = re.compile(r"([^=!<>]+)(==|!=|=)(.*)", re.DOTALL)
_SEQUENCES = (tuple, list, frozenset)
_LEAVES = (str, int, float, bool, type(None))


def _field_names(cls: type) -> tuple[str, ...]:
    """The fields of an attrs class, dataclass, msgspec struct or named tuple; none for any other class."""
    if attrs.has(cls):
        return tuple(field.name for field in attrs.fields(cls))
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    if issubclass(cls, msgspec.Struct):
        return cls.__struct_fields__
    return tuple(getattr(cls, "_fields", ())) if issubclass(cls, tuple) else ()


field_names: Callable[[type], tuple[str, ...]] = lru_cache(maxsize=1024)(_field_names)


class LazyView:
    """A value that is costly to decode whole, so is asked for each path."""

    __slots__ = ()

    def along(self, path: tuple[str, ...]) -> object:
        """As much of the value as the path may reach."""
        raise NotImplementedError


def split_path(path: str) -> tuple[str, ...]:
    return tuple(path.removeprefix(".").split("."))


def texts_at(value: object, path: tuple[str, ...]) -> list[str]:
    """Every value at the path, as text. A list stands for each of its items; nothing there reads as `null`."""
    found: list[str] = []
    _walk(value.along(path) if isinstance(value, LazyView) else value, path, found)
    return found or ["null"]


def _walk(value: object, path: tuple[str, ...], found: list[str]) -> None:
    if not path and isinstance(value, str) and type(value) is str:
        found.append(value)
    elif path and path[0] in field_names(type(value)):  # declared fields only: a path comes from outside
        _walk(getattr(value, path[0]), path[1:], found)
    elif isinstance(value, _SEQUENCES):
        _walk_items(list(value), path, found)
    elif not path:
        plain = msgspec.to_builtins(value, enc_hook=str)
        found.append(plain if isinstance(plain, str) else msgspec.json.encode(plain).decode())
    elif isinstance(value, Mapping):
        # Keys may hold dots themselves, as in `labels.app.kubernetes.io/name`.
        for length in range(1, len(path) + 1):
            if (key := ".".join(path[:length])) in value:
                _walk(value[key], path[length:], found)


def _walk_items(items: list[object], path: tuple[str, ...], found: list[str]) -> None:
    if path and _is_position(path[0]):
        position = int(path[0])
        items, path = items[position : position + 1], path[1:]
    for item in items:
        _walk(item, path, found)


def _is_position(segment: str) -> bool:
    return segment.isascii() and segment.isdigit() and len(segment) < 10


def check_path(annotation: object, path: tuple[str, ...], text: str | None = None) -> str | None:
    """Say why no value of the annotated type has the path, or this text at its end, as far as the annotations tell."""
    origin = typing.get_origin(annotation)
    arguments = [item for item in typing.get_args(annotation) if item not in (type(None), ...)]
    if arguments and origin in (typing.Union, types.UnionType, *_SEQUENCES):
        rest = path[1:] if origin in _SEQUENCES and path and _is_position(path[0]) else path
        problems = [check_path(argument, rest, text) for argument in arguments]
        return problems[0] if all(problems) else None
    if not path:
        return None if text in (None, "null") else _check_text(annotation, str(text))
    if annotation in _LEAVES:
        return f'"{path[0]}" follows a field that has no parts'
    if not isinstance(annotation, type) or not (names := field_names(annotation)):
        return None
    if path[0] not in names:
        return f'unknown field "{path[0]}"{suggest(path[0], names)}'
    return check_path(_hints(annotation).get(path[0]), path[1:], text)


def _check_text(annotation: object, text: str) -> str | None:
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


@attrs.frozen
class Clause:
    path: tuple[str, ...]
    text: str
    negated: bool

    parameter = "where"
    uses_time = False

    @property
    def paths(self) -> tuple[tuple[str, ...], ...]:
        return (self.path,)

    def passes(self, view: object) -> bool:
        return (self.text in texts_at(view, self.path)) != self.negated

    def explain(self, view: object) -> str:
        return f"{'.'.join(self.path)} is {','.join(texts_at(view, self.path))}"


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
