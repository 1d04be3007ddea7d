r"""Field paths, as people write them for kubectl and jq, the values that they lead to, and templates made of them.

The JSONPath libraries follow RFC 9535 or their own dialects. None takes kubectl's `a.k\.x/y`, or walks typed values.
"""

from __future__ import annotations

import dataclasses
import json
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from itertools import takewhile
from typing import Any, NoReturn, TypeAlias

import attrs
import msgspec

from cachewatch.base import BadQuery

MAX_PATH_DEPTH = 32
SEQUENCES = (tuple, list, frozenset)
QUOTED = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""

_KEY = re.compile(
    r"""(?: \\. | [^.\[\]{}()"'\\=!<>|&,?*\s]
          # These belong to a key where they can mean nothing else.
          | (?<=[^.\s])\* | [ ]++(?=\w) | (?<=\w)["'&,?](?=\w) | (?<=\.)["'](?=!?=)
    )++""",
    re.DOTALL | re.VERBOSE,
)
_QUOTED = re.compile(QUOTED, re.DOTALL)
_NUMBER = r"-?[0-9]{1,9}"
_SLICE = re.compile(rf"({_NUMBER})?:({_NUMBER})?(?::([1-9][0-9]{{0,8}})?)?|({_NUMBER})|\*")
_COMPARISON = re.compile(rf"(==|!=|<=|>=|=|<|>)\s*+({QUOTED}|true|false|null|-?[0-9]{{1,30}}(?:\.[0-9]++)?)")
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)", re.DOTALL)
_CONTROLS = {"n": "\n", "t": "\t", "r": "\r"}
_TEMPLATE_WORD = re.compile(rf"range(?=[\s.}}])|(?:end|{QUOTED})(?=\s*+\}})", re.DOTALL)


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


@attrs.frozen
class Items:
    """`[1]`, `[1:3]` or, with no bounds, `[*]`, which also gives the values of a mapping."""

    start: int | None = None
    stop: int | None = None
    stride: int | None = None

    def pick(self, value: object) -> list[object]:
        if isinstance(value, SEQUENCES):
            return list(value)[self.start : self.stop : self.stride]
        return _parts(value) if self == Items() else []


@attrs.frozen
class Matching:
    """`[?(@.type=="Ready")]` or, with no sign, the items that have the path."""

    path: Path
    sign: str = ""
    literal: str = ""

    def pick(self, value: object) -> list[object]:
        items = value if isinstance(value, SEQUENCES) else ()
        return [item for item in items if any(map(self._holds, values_at(item, self.path)))]

    def _holds(self, found: object) -> bool:
        if self.sign not in _ORDERS:
            return not self.sign or (as_text(found) == self.literal) != (self.sign == "!=")
        bound = float(self.literal) if isinstance(found, int | float) else self.literal
        return isinstance(found, int | float | str) and bool(_ORDERS[self.sign](found, bound))


@attrs.frozen
class Several:
    """`['a','b']` or `[0,2]`."""

    choices: tuple[Step, ...]

    def pick(self, value: object) -> list[object]:
        return [found for choice in self.choices for found in values_at(value, Path((choice,)))]


@attrs.frozen
class Below:
    """`.*`, a value's parts, or `..`, the value and all that have parts within it."""

    deep: bool

    def pick(self, value: object) -> list[object]:
        parts = _parts(value)
        return [value, *(each for part in parts for each in self.pick(part))] if self.deep and parts else parts


Step: TypeAlias = str | Items | Matching | Several | Below


@attrs.frozen
class Path:
    steps: tuple[Step, ...]
    text: str = attrs.field(default="", eq=False)
    #: The names before the first step of any other sort.
    head: tuple[Any, ...] = attrs.field(init=False, eq=False)

    @head.default
    def _head(self) -> tuple[Step, ...]:
        return tuple(takewhile(lambda step: isinstance(step, str), self.steps))

    def reads(self) -> Iterator[tuple[tuple[str, ...], str | None]]:
        """Each run of field names that is read, with any text that a filter looks for there. Its own is the last."""
        names: tuple[str, ...] = ()
        for step in self.steps:
            if isinstance(step, str):
                names += (step,)
            elif isinstance(step, Items) and step != Items():
                names += ("0",)  # any position: only a list has one
            elif isinstance(step, Matching):
                names += ("0",)
                *inner, (last, _) = step.path.reads()
                yield from ((names + each, text) for each, text in inner)
                yield names + last, step.literal if "=" in step.sign and step.sign not in _ORDERS else None
            elif _hides_names(step):
                break
        yield names, None

    @property
    def is_named(self) -> bool:
        """Whether it names every field on its way."""
        return not any(map(_hides_names, self.steps))


def _hides_names(step: Step) -> bool:
    return isinstance(step, Below) or (isinstance(step, Several) and any(isinstance(c, str) for c in step.choices))


def unquote(text: str) -> str:
    """The text within quotes, or the text itself if it has none."""

    def plain(escape: re.Match[str]) -> str:
        return chr(int(escape[1][1:], 16)) if len(escape[1]) > 1 else _CONTROLS.get(escape[1], escape[1])

    return _ESCAPE.sub(plain, text[1:-1]) if _QUOTED.fullmatch(text) else text


@attrs.define
class Scanner:
    """Reads paths from a text that may hold more, and refuses with the place."""

    text: str
    parameter: str
    position: int = 0
    _steps: int = 0

    @property
    def rest(self) -> str:
        return self.text[self.position :]

    def refuse(self, expected: str, hint: str = "") -> NoReturn:
        place = f"at character {self.position + 1}" if self.rest else "at the end"
        raise BadQuery(self.parameter, f"expected {expected} {place} of {self.text!r:.200}{hint}")

    def take(self, *words: str) -> str:
        """Pass the first of the words that comes next, and any space before it."""
        start = self.position
        while self.text[start : start + 1].isspace():
            start += 1
        word = next((word for word in words if self.text.startswith(word, start)), "")
        self.position = start + len(word) if word else self.position
        return word

    def need(self, word: str) -> None:
        if not self.take(word):
            self.refuse(f'"{word}"')

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        self.position = len(self.text) - len(self.rest.lstrip())
        if match := pattern.match(self.text, self.position):
            self.position = match.end()
        return match

    def path(self) -> Path:
        """A path, with or without braces."""
        self._steps = 0
        braced = self.take("{")
        path = self._path()
        if braced:
            self.need("}")
        return path

    def _path(self) -> Path:
        start, steps = self.position, list[Step]()
        if (first := self._key()) not in (None, "$", "@"):
            steps.append(str(first))
        while sign := self.take("..", ".", "[", "?"):
            self._steps += 1
            if self._steps >= MAX_PATH_DEPTH + (first is None):
                raise BadQuery(self.parameter, f"a path has at most {MAX_PATH_DEPTH} parts")
            if sign == "[":
                steps.append(self._bracket())
            elif sign != "?":  # jq's mark for a field that may be absent, as any may here
                steps += [Below(deep=True)] if sign == ".." else []
                if (key := Below(deep=False) if self.take("*") else self._key()) is not None:
                    steps.append(key)
                elif steps and not self.rest.startswith("["):
                    self.refuse("a field's name")
        if self.position == start:
            self.refuse("a path")
        if steps.count(Below(deep=True)) > 2:  # each multiplies the work
            raise BadQuery(self.parameter, 'a path has ".." at most twice')
        return Path(tuple(steps), self.text[start : self.position].strip())

    def _key(self) -> str | None:
        if match := self.match(_QUOTED):
            return unquote(match[0])
        return re.sub(r"\\(.)", r"\1", match[0]) if (match := self.match(_KEY)) else None

    def _bracket(self) -> Step:
        if self.take("]"):
            return Items()
        choices = [self._filter() if self.take("?") else self._choice()]
        while len(choices) < MAX_PATH_DEPTH and not isinstance(choices[0], Matching) and self.take(","):
            choices.append(self._choice())
        self.need("]")
        if len(set(choices)) < len(choices):
            self.refuse("no choice twice")
        return choices[0] if len(choices) == 1 else Several(tuple(choices))

    def _choice(self) -> Step:
        if match := self.match(_QUOTED):
            return unquote(match[0])
        if not (match := self.match(_SLICE)):
            self.refuse("a position, *, a key in quotes or ?(...)", "; a shell removes quotes that are not quoted")
        if match[4]:
            return Items(int(match[4]), int(match[4]) + 1 or None)
        return Items(*(int(bound) if bound else None for bound in match.groups()[:3]))

    def _filter(self) -> Matching:
        bracketed = self.take("(")
        if not self.rest.lstrip().startswith("@"):
            self.refuse('"@"')
        path, comparison = self._path(), self.match(_COMPARISON)
        if bracketed and not self.take(")"):
            self.refuse('")"' if comparison else '")", or a comparison with a number or with text in quotes,')
        return Matching(path, comparison[1], unquote(comparison[2])) if comparison else Matching(path)


def parse_path(text: str, parameter: str = "path") -> Path:
    """Raises `BadQuery` for the parameter."""
    scanner = Scanner(text, parameter)
    path = scanner.path()
    if scanner.rest.strip():
        scanner.refuse('".", "[" or nothing more')
    return path


def values_at(value: object, path: Path) -> list[Any]:
    """Every value at the path: none if it is absent. A name after a list stands for that field of each item."""
    found: list[object] = []
    _walk(value.along(path.head) if isinstance(value, LazyView) else value, path.steps, found)
    return found


def texts_at(value: object, path: Path) -> list[str]:
    """Every value at the path, as text. A list stands for each of its items; nothing there reads as `null`."""
    values = values_at(value, path)
    return values if len(values) == 1 and type(values[0]) is str else list(map(as_text, flat(values))) or ["null"]


def flat(values: Any) -> Iterator[object]:
    for value in values:
        if isinstance(value, SEQUENCES):
            yield from flat(value)
        else:
            yield value


def as_text(value: object) -> str:
    """Text as it is, and all else as JSON."""
    plain = msgspec.to_builtins(value, enc_hook=str)
    return plain if isinstance(plain, str) else msgspec.json.encode(plain).decode()


def is_position(step: Step) -> bool:
    return isinstance(step, str) and step.isascii() and step.isdigit() and len(step) < 10


def _parts(value: object) -> list[object]:
    if isinstance(value, Mapping):
        return list(value.values())
    return list(value) if isinstance(value, SEQUENCES) else [getattr(value, name) for name in field_names(type(value))]


def _walk(value: object, steps: tuple[Step, ...], found: list[object]) -> None:
    if not steps:
        found.append(value)
    elif not isinstance(step := steps[0], str):
        # `..` comes to a list's items by itself, so a name after it must not enter them again.
        by_name = step == Below(deep=True) and isinstance(steps[1], str)
        for each in step.pick(value):
            if not (by_name and isinstance(each, SEQUENCES)):
                _walk(each, steps[1:], found)
    elif step in field_names(type(value)):  # declared fields only: a path comes from outside
        _walk(getattr(value, step), steps[1:], found)
    elif isinstance(value, SEQUENCES):
        items, rest = (list(value)[int(step) : int(step) + 1], steps[1:]) if is_position(step) else (value, steps)
        for item in items:
            _walk(item, rest, found)
    elif isinstance(value, Mapping):
        # Keys may hold dots themselves, as in `labels.app.kubernetes.io/name`.
        key = ""
        for length, name in enumerate(steps, 1):
            if not isinstance(name, str):
                break
            if (key := f"{key}.{name}" if length > 1 else name) in value:
                _walk(value[key], steps[length:], found)


_Part: TypeAlias = "str | Path | tuple[Path, list[_Part]]"


class Template:
    """kubectl's JSONPath template: text with `{.paths}`, `{"literals"}` and `{range .path}...{end}`.

    Making one raises `BadQuery` for the parameter.
    """

    def __init__(self, text: str, parameter: str = "jsonpath") -> None:
        scanner = Scanner(text, parameter)
        self._parts: list[_Part] = []
        ranges = [self._parts]
        while True:
            literal, brace, _ = scanner.rest.partition("{")
            ranges[-1].append(literal)
            if not brace:
                break  # as in kubectl, the last `{end}` may be left out
            scanner.position += len(literal) + 1
            word = match[0] if (match := scanner.match(_TEMPLATE_WORD)) else ""
            if word == "range":
                if len(ranges) > MAX_PATH_DEPTH:
                    scanner.refuse(f"at most {MAX_PATH_DEPTH} ranges within one another")
                body: list[_Part] = []
                ranges[-1].append((scanner.path(), body))
                ranges.append(body)
            elif word != "end":
                ranges[-1].append(unquote(word) if word else scanner.path())
            elif ranges.pop() is self._parts:
                scanner.refuse("{range ...} before the {end}")
            scanner.need("}")

    def paths(self) -> list[Path]:
        """Each that it reads, from the top of the data."""
        return list(_paths(self._parts, ()))

    def render(self, data: object) -> str:
        """Fill it in from plain data. What is absent prints nothing."""
        return "".join(_render(self._parts, data))


def _paths(parts: list[_Part], above: tuple[Step, ...]) -> Iterator[Path]:
    for part in parts:
        if not isinstance(part, str):
            path, body = (part, []) if isinstance(part, Path) else part
            yield Path(above + path.steps)
            yield from _paths(body, above + path.steps)


def _render(parts: list[_Part], data: object) -> Iterator[str]:
    for part in parts:
        if isinstance(part, str):
            yield part
        elif isinstance(part, Path):
            yield " ".join(map(_printed, values_at(data, part)))
        else:
            for item in values_at(data, part[0]):
                yield from _render(part[1], item)


def _printed(value: object) -> str:
    if isinstance(value, (dict, *SEQUENCES)):
        return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return as_text(value)
