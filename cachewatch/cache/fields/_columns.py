"""A kind's columns and health: what the command line, HTTP and the page show of a value, read as plain data."""

import re
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import Any, Literal, NamedTuple, TypeAlias

import attrs

Level: TypeAlias = Literal["red", "yellow", "unknown", "busy", "green", "plain"]
#: A cell that shows elapsed time is `{"since": UNIX_TIME, "text": "3 ({} ago)"}`, so that a row never grows old.
Cell: TypeAlias = str | int | float | bool | dict[str, Any] | None
Read: TypeAlias = Callable[[Any], Cell]

#: What reading a value raises if it lacks the shape that its kind suggests.
_MISSHAPEN = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError)
_MOST_FIELDS = 5
_STATE_FIELDS = ("state", "status", "phase")
_MESSAGE_FIELDS = ("error", "message", "reason")
_WORDS: dict[Level, str] = {
    "red": "red stale error failed failure lost down dead",
    "yellow": "yellow blocked broken suspended degraded warning",
    "busy": "pending waiting maintenance allocating executing working queued starting syncing provisioning rebooting "
    "terminating dying destroying joining",
    "green": "green live active idle available bound completed done joined ready running started succeeded success",
}
_LEVELS = {word: level for level, words in _WORDS.items() for word in words.split()}
#: Up to how many seconds each way of rounding is used, as kubectl rounds.
_ROUNDINGS = (
    *((120, "s"), (600, "ms"), (3 * 3600, "m"), (8 * 3600, "hm"), (48 * 3600, "h"), (8 * 86400, "dh")),
    *((730 * 86400, "d"), (8 * 365 * 86400, "yd")),
)
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "y": 365 * 86400}
_NUMBER = re.compile(r"([0-9]{1,18})")


class Health(NamedTuple):
    level: Level = "plain"
    status: str = ""
    reason: str = ""


def level_of(word: str) -> Level:
    return _LEVELS.get(word.lower().rpartition(" ")[2], "plain")


def health(status: object, reason: object = None, level: Level | None = None) -> Health:
    """Without a `level`, the status word decides."""
    return Health(level or level_of(text_of(status)), text_of(status), text_of(reason))


def unreadable(reason: str) -> Health:
    return Health("unknown", "unreadable", reason)


def usual_health(data: Any) -> Health:
    """From the fields that usually hold a status, in a value of any kind."""
    parts = [data, at(data, "status"), at(data, "spec")]

    def find(names: Sequence[str]) -> str:
        found = (part.get(name) for part in parts if isinstance(part, dict) for name in names)
        return next((text for text in found if text and isinstance(text, str)), "")

    return health(at(data, "status.current") or find(_STATE_FIELDS), find(_MESSAGE_FIELDS))


@attrs.frozen
class Column:
    name: str
    #: None for the column that holds the entity's name.
    read: Read | None = None
    #: As in a Kubernetes Table: string, integer, number, boolean or date.
    type: str = "string"
    #: Shown only on request.
    wide: bool = False
    #: Its cells are status words, which have colours.
    is_status: bool = False

    def describe(self) -> dict[str, Any]:
        form = "name" if self.read is None else "status" if self.is_status else ""
        return {"name": self.name, "type": self.type, "format": form, "priority": int(self.wide)}


def _with_name(columns: Iterable[Column]) -> tuple[Column, ...]:
    listed = tuple(columns)
    return listed if any(column.read is None for column in listed) else (Column("Name"), *listed)


@attrs.frozen
class Columns:
    """The name comes first, unless it is given a place."""

    columns: tuple[Column, ...] = attrs.field(converter=_with_name)
    health: Callable[[Any], Health] = usual_health
    #: The heading over the entities' scopes; empty if those would only repeat the names.
    scope: str = "Scope"
    #: What it was made of, if that is plain data.
    fields: tuple["FieldColumn", ...] = ()

    @classmethod
    def of_fields(cls, fields: Iterable["FieldColumn"]) -> "Columns":
        """With none, as for a kind whose fields are not known beforehand, one column lists what a value has."""
        listed = tuple(fields)
        return cls([each.column() for each in listed] or [Column("Fields", _simple_fields)], fields=listed)

    def describe(self) -> dict[str, Any]:
        return {"scope": self.scope, "columns": [column.describe() for column in self.columns]}

    def rate(self, data: Any) -> Health:
        """None stands for a value that is nested too deeply to be encoded."""
        if data is None:
            return unreadable("it is nested too deeply")
        try:
            return self.health(data)
        except _MISSHAPEN:
            return unreadable("it does not have the shape of its kind")

    def row(self, name: str, data: Any, doubt: str | None = None) -> dict[str, Any]:
        """`doubt` says why the entity may no longer be as the data has it."""
        found = self.rate(data) if doubt is None else unreadable(doubt)
        cells = [name if column.read is None else _cell(column.read, data) for column in self.columns]
        return {"cells": cells, "level": found.level, "status": found.status, "reason": found.reason}

    def brief(self, data: Any, *, wide: bool = False) -> dict[str, str]:
        """The cells that tell something at any time, by heading: not the name, ages or blanks."""
        cells = ((each, _cell(each.read, data)) for each in self.columns if each.read and (wide or not each.wide))
        texts = ((each.name, cell_text(cell)) for each, cell in cells if each.name not in ("Since", "Age"))
        return {heading: text for heading, text in texts if text not in ("", "<none>")}


def _cell(read: Read, data: Any) -> Cell:
    try:
        return read(data)
    except _MISSHAPEN:
        return "?"


class FieldColumn(NamedTuple):
    """A column as plain data, so that a replica has it without the kind's class."""

    name: str
    #: The first that has a value is shown.
    paths: tuple[str, ...]
    format: Literal["", "status", "age"] = ""
    wide: bool = False

    def column(self) -> Column:
        read = (age if self.format == "age" else field)(*self.paths)
        return Column(self.name, read, wide=self.wide, is_status=self.format == "status")


def columns_named(names: Iterable[str]) -> Columns:
    return Columns.of_fields(
        FieldColumn(name.capitalize(), (name,), "status" if name in _STATE_FIELDS else "", position >= _MOST_FIELDS)
        for position, name in enumerate(name for name in names if name != "name")
    )


def _simple_fields(data: Any) -> str:
    if not isinstance(data, dict):
        return text_of(data)
    simple = [
        (name, item) for name, item in data.items() if name != "name" and not isinstance(item, dict | list | tuple)
    ]
    return text_of(dict(simple[:_MOST_FIELDS]))


def at(data: Any, path: str, default: Any = None) -> Any:
    """The field at a path of names and dots, in plain data."""
    for key in path.split("."):
        data = data.get(key) if isinstance(data, dict) else None
    return default if data is None else data


def text_of(data: Any) -> str:
    if isinstance(data, str):
        return data
    if isinstance(data, list | tuple):
        return ",".join(map(text_of, data))
    if isinstance(data, dict):
        return ",".join(f"{key}={text_of(item)}" for key, item in data.items())
    return "" if data is None else ("yes" if data else "no") if isinstance(data, bool) else str(data)


def field(*paths: str, default: str = "") -> Callable[[Any], str]:
    """Reads the first of these fields that has a value."""

    def read(data: Any) -> str:
        for path in paths:
            if text := text_of(at(data, path)):
                return text
        return default

    return read


def age(*paths: str, default: str = "") -> Read:
    return lambda data: next((since(moment) for path in paths if (moment := at(data, path))), default)


def unix_time(moment: str | float) -> float:
    return datetime.fromisoformat(moment).timestamp() if isinstance(moment, str) else float(moment)


def since(moment: str | float, text: str = "{}") -> Cell:
    return {"since": unix_time(moment), "text": text}


def cell_text(cell: Cell, at: datetime | None = None) -> str:
    """An age is as of the moment `at`, or of now."""
    if isinstance(cell, dict):
        now = time.time() if at is None else at.timestamp()
        return str(cell["text"]).replace("{}", rough_duration(now - cell["since"]))
    return "" if cell is None else str(cell).lower() if isinstance(cell, bool) else str(cell)


def rough_duration(seconds: float) -> str:
    if seconds <= -2:
        return "<invalid>"
    first, *finer = list(next((units for limit, units in _ROUNDINGS if seconds < limit), "y"))
    whole, rest = divmod(max(int(seconds), 0), _UNITS[first])
    return f"{whole}{first}" + "".join(f"{rest // _UNITS[unit]}{unit}" for unit in finer if rest >= _UNITS[unit])


def natural_order(name: str) -> list[str | int]:
    """So that mysql/2 comes before mysql/10."""
    return [int(part) if n % 2 else part for n, part in enumerate(_NUMBER.split(name))]
