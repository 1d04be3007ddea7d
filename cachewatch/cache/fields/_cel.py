"""The CEL engine, and its syntax trees as plain values. Only a process that is given an expression loads this."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any, NamedTuple, TypeAlias

from cel_expr_python import cel
from cel_expr_python.ext import ext_optional
from google.protobuf import duration_pb2, empty_pb2, timestamp_pb2, unknown_fields

#: Names that stand for types and namespaces, so a field of such a name is reached through `self`.
BUILT_IN = frozenset({"bool", "bytes", "double", "int", "list", "map", "null_type", "optional", "string", "uint"})

# `type` is built in too, but too common a field to give up. A name in the container is found first.
_CONTAINER = "cachewatch"
_SHADOWING = {"type": f"{_CONTAINER}.type"}


class CelError(Exception):
    """What the engine said, on one line and without its status codes."""

    def __init__(self, said: object) -> None:
        line = str(said).partition("\n")[0]
        line = re.sub(r"^[A-Z_]+: (ERROR: )?| \[[A-Z_]+\]$| \(in container '\w*'\)", "", line)
        super().__init__(re.sub(r"^<input>:(\d+):(\d+)", r"line \1, column \2", line))


class Literal(NamedTuple):
    """`value` is None for all but texts, bools and integers."""

    value: str | bool | int | None
    size: int = 1


class Name(NamedTuple):
    name: str


class Select(NamedTuple):
    operand: Node
    field: str
    is_has: bool


class Call(NamedTuple):
    """A method's target is its first argument. Lists and maps are calls of `[]` and `{}`."""

    function: str
    arguments: tuple[Node, ...]


class Loop(NamedTuple):
    """What a macro such as `all` expands to."""

    variable: str
    over: Node
    accumulator: str
    start: Node
    step: Node
    result: Node


Node: TypeAlias = Literal | Name | Select | Call | Loop


def parse(text: str) -> Node:
    packed = _compile(text, (), check=False).serialize()
    return _node(_fields(_fields(packed)[2][0])[2][0])  # Any.value, then ParsedExpr.expr


#: What an expression may be asked for, and the types that will do.
_RESULTS = {
    "true or false": {"BOOL"},
    "a number": {"BOOL", "INT", "UINT", "DOUBLE", "TIMESTAMP", "DURATION"},
    "text": {"BOOL", "INT", "UINT", "DOUBLE", "STRING"},
}


def program(text: str, names: Iterable[str], wanted: str = "true or false") -> Callable[[Mapping[str, object]], object]:
    """Check the expression's functions and types. What is returned takes the names' values, as plain data."""
    compiled = _compile(text, names, check=True)
    try:
        gives = compiled.return_type().name()
    except RuntimeError:
        gives = "optional"
    if gives != "DYN" and gives not in _RESULTS[wanted]:
        raise CelError(f"expected an expression that is {wanted}, got one of type {gives.lower()}")

    def run(values: Mapping[str, object]) -> object:
        try:
            result = compiled.eval(data={_SHADOWING.get(name, name): value for name, value in values.items()})
            if result.type() == cel.Type.ERROR:
                raise CelError(result.value())
            return result.value()
        except RuntimeError as error:
            raise CelError(error) from None

    return run


def time_value(value: datetime | timedelta) -> object:
    """The engine takes these only as messages."""
    if isinstance(value, timedelta):
        duration = duration_pb2.Duration()
        duration.FromTimedelta(value)
        return duration
    return timestamp_pb2.Timestamp(seconds=int(value.timestamp() // 1), nanos=value.microsecond * 1000)


def _compile(text: str, names: Iterable[str], *, check: bool) -> cel.Expression:
    variables = {_SHADOWING.get(name, name): cel.Type.TIMESTAMP if name == "now" else cel.Type.DYN for name in names}
    environment = cel.NewEnv(container=_CONTAINER, variables=variables, extensions=[ext_optional.ExtOptional()])
    try:
        return environment.compile(text, disable_check=not check)
    except RuntimeError as error:
        raise CelError(error) from None


def _fields(message: bytes) -> dict[int, list[Any]]:
    """The engine ships no classes for its trees, so their fields are read by the numbers in CEL's `syntax.proto`."""
    fields: dict[int, list[Any]] = {}
    for field in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message)):
        fields.setdefault(field.field_number, []).append(field.data)
    return fields


def _node(message: bytes) -> Node:
    kind, (body,) = max(_fields(message).items())  # the other field is the node's id
    fields = _fields(body)

    def text(number: int) -> str:
        return str(fields[number][0].decode())

    def nodes(*numbers: int) -> tuple[Node, ...]:
        return tuple(_node(each) for number in numbers for each in fields.get(number, ()))

    match kind:
        case 3 if 6 in fields:
            return Literal(text(6), len(body))
        case 3:
            return Literal(bool(fields[2][0]) if 2 in fields else fields.get(3, [None])[0], len(body))
        case 4:
            return Name(text(1))
        case 5:
            return Select(nodes(1)[0], text(2), is_has=3 in fields)
        case 6:
            return Call(text(2), nodes(1, 3))
        case 7:
            return Call("[]", nodes(1))
        case 8:
            entries = map(_fields, fields.get(2, ()))
            return Call("{}", tuple(_node(part) for entry in entries for part in entry.get(3, []) + entry[4]))
    over, start, step, result = nodes(2, 4, 6, 7)
    return Loop(text(1), over, text(3), start, step, result)
