"""The forms in which `get` prints. A table keeps no more of an entity than its row."""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from cachewatch.base import printable, read_quantity
from cachewatch.cache import Path, Template, as_text, natural_order, parse_path, values_at

from ._errors import BadUsage
from ._origin import Document
from ._selector import Selector
from ._terminal import Cell, Output, json_text, note, shown_cells, table, yaml_text

FORMS = ("table", "wide", "json", "yaml", "name", "jsonpath=TEMPLATE", "custom-columns=NAME:PATH,...")

_JSON_START = '{\n  "items": ['
_COLUMN = re.compile(r"(?:\[[^\]]*+\]|[^,])*+")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


class Printer:
    """Is given the items a page at a time, and then the flags, since a feed may fail between two pages."""

    #: Whether the items must come with their rows.
    needs_rows = False
    #: The fields of an entity that it prints.
    paths: Sequence[tuple[str, ...]] = ()

    def __init__(self) -> None:
        self._output = Output()
        self._started = False

    def add(self, page: Document) -> None:
        raise NotImplementedError

    def finish(self, flags: Document) -> None:
        pass


class _Table(Printer):
    needs_rows = True

    def __init__(self, selector: Selector, *, wide: bool, in_order: bool) -> None:
        super().__init__()
        self._selector, self._wide, self._in_order = selector, wide, in_order
        self._scope_heading = ""
        self._rows: list[tuple[str, str, str, dict[str, Cell]]] = []

    def add(self, page: Document) -> None:
        layouts = {(each["source"], each["kind"]): each for each in page["tables"]}
        at = datetime.fromisoformat(page["at"]) if "at" in page else None
        for item in page["items"]:
            layout = layouts[item["source"], item["kind"]]
            self._scope_heading = layout["scope"]
            cells = shown_cells(layout["columns"], item["row"], wide=self._wide, at=at)
            self._rows.append((item["source"], item["scope_name"], item["name"], cells))

    def finish(self, flags: Document) -> None:
        rows = self._rows
        if not rows:
            note(f"found no {self._selector.describe()}")
            return
        if not self._in_order:
            rows.sort(key=lambda row: (row[0], row[1], natural_order(row[2])))
        places = {"source": 0} if len({row[0] for row in rows}) > 1 else {}
        if self._selector.scope is None and self._scope_heading and any(row[1] for row in rows):
            places[self._scope_heading] = 1
        headings = list(dict.fromkeys(heading for row in rows for heading in row[3]))  # sources may differ in theirs
        lines = ([*(row[:2][n] for n in places.values()), *(row[3].get(it, "") for it in headings)] for row in rows)
        self._output.print(table([*places, *headings], lines))


class _Names(Printer):
    def add(self, page: Document) -> None:
        self._output.print([item["name"]] for item in page["items"])


class _JSON(Printer):
    def add(self, page: Document) -> None:
        if page["items"]:
            inside = json_text({"items": page["items"]}, indent=2).removeprefix(_JSON_START).removesuffix("\n  ]\n}")
            self._output.write(("," if self._started else _JSON_START) + inside)
            self._started = True

    def finish(self, flags: Document) -> None:
        self._output.write(("\n  ]," if self._started else _JSON_START + "],") + json_text(flags, indent=2)[1:] + "\n")


class _YAML(Printer):
    def add(self, page: Document) -> None:
        if page["items"]:
            self._output.write(("" if self._started else "items:\n") + yaml_text(page["items"]))
            self._started = True

    def finish(self, flags: Document) -> None:
        self._output.write(("" if self._started else "items: []\n") + yaml_text(flags))


class _Templated(Printer):
    """As in kubectl, the template sees the one value that was named, or else a list of values under `items`."""

    def __init__(self, selector: Selector, text: str) -> None:
        super().__init__()
        self._selector, self._template = selector, Template(text, "--output")
        self._is_named = bool(selector.name or (selector.model and selector.is_of_models))
        self._values: list[Any] = []
        paths = [names for path in self._template.paths() for names in fields_read(path)]
        self.paths = paths if self._is_named else list(map(_within_items, paths))

    def add(self, page: Document) -> None:
        self._values += [item["value"] for item in page["items"]]

    def finish(self, flags: Document) -> None:
        if self._is_named and len(self._values) != 1:
            count, what = len(self._values), self._selector.describe()
            raise BadUsage(f"{count} entities are {what}; choose one with --namespace, --model or --source")
        data = self._values[0] if self._is_named else {"apiVersion": "v1", "kind": "List", "items": self._values}
        unsafe = re.compile(r"[^\t\n]+") if self._output.is_terminal else _CONTROL
        self._output.write(unsafe.sub(lambda found: printable(found[0]), self._template.render(data)))


def _within_items(names: tuple[str, ...]) -> tuple[str, ...]:
    if names[:1] not in ((), ("items",), ("kind",), ("apiVersion",)):
        raise BadUsage(f'--output: a list has no "{names[0]}"; did you mean {{.items[*].{".".join(names)}}}?')
    return names[2:] if names[1:2] == ("0",) else names[1:]


class _CustomColumns(Printer):
    def __init__(self, text: str) -> None:
        super().__init__()
        self._columns: list[tuple[str, Path]] = []
        for column in filter(None, _COLUMN.findall(text)):
            heading, colon, path = column.partition(":")
            if not colon:
                raise BadUsage(f"--output: expected a column as NAME:PATH, got {column!r:.80}")
            self._columns.append((heading, parse_path(path, "--output")))
        self.paths = [names for _, path in self._columns for names in fields_read(path)]
        self._rows: list[list[str]] = []

    def add(self, page: Document) -> None:
        for item in page["items"]:
            found = (values_at(item["value"], path) for _, path in self._columns)
            self._rows.append([",".join(map(_as_kubectl_prints, values)) if values else "<none>" for values in found])

    def finish(self, flags: Document) -> None:
        self._output.print(table([heading for heading, _ in self._columns], self._rows, upper_case=False))


def _as_kubectl_prints(value: object) -> str:
    if isinstance(value, dict):
        return f"map[{' '.join(f'{key}:{_as_kubectl_prints(value[key])}' for key in sorted(value))}]"
    if isinstance(value, list):
        return f"[{' '.join(map(_as_kubectl_prints, value))}]"
    return "<nil>" if value is None else as_text(value)


def printer_for(form: str, selector: Selector, *, in_order: bool) -> Printer:
    """`in_order` says that the items will come sorted as the user wants them."""
    name, _, argument = form.partition("=")
    if form in ("table", "wide"):
        return _Table(selector, wide=form == "wide", in_order=in_order)
    if name == "jsonpath" and argument:
        return _Templated(selector, argument)
    if name == "custom-columns" and argument.strip(","):
        return _CustomColumns(argument)
    if (plain := {"json": _JSON, "yaml": _YAML, "name": _Names}.get(form)) is None:
        raise BadUsage(f"--output: expected one of {', '.join(FORMS)}; got {form!r:.80}")
    return plain()


def fields_read(path: Path) -> list[tuple[str, ...]]:
    return [names for names, _ in path.reads()]


def sort_key(value: object, path: Path) -> tuple[int, Any]:
    """What is absent comes first; numbers and quantities such as 500Mi go by size, and other text in natural order."""
    found = next(iter(values_at(value, path)), None)
    if found is None or isinstance(found, int | float):
        return (0, 0) if found is None else (1, found)
    if (amount := read_quantity(text := as_text(found))) is not None:
        return 1, float(amount)
    return 2, natural_order(text)
