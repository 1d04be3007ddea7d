"""`cachewatch get`. It reads a page at a time, and keeps no more of an entity than its row of the table."""

import functools
import gc
import itertools
from typing import Any

import click

from .._columns import JUJU_COLUMNS, Cell, Columns, cells, columns_for, is_kubernetes, natural_order
from .._errors import CommandError, ExitCode
from .._flags import output_flag
from .._origin import Document, Origin
from .._selector import Selector, all_namespaces_flag, filter_flags, kind_argument, name_argument, one_kind, select
from .._target import Target, target_flags
from .._terminal import Output, ProgressDisplay, Styled, in_trio, json_text, note, table, yaml_text

_JSON_START = '{\n  "items": ['


class _Printer:
    """Is given the items a page at a time, and then the flags, since a feed may fail between two pages."""

    def __init__(self, selector: Selector) -> None:
        self._output = Output()
        self._started = False

    def add(self, items: list[Document]) -> None:
        raise NotImplementedError

    def finish(self, flags: Document) -> None:
        pass


class _Table(_Printer):
    def __init__(self, selector: Selector) -> None:
        super().__init__(selector)
        self._shows_scope = selector.scope is None
        self._scope_heading = "scope"
        self._columns: Columns | None = None
        self._rows: list[tuple[str, str, str, list[Cell]]] = []

    def add(self, items: list[Document]) -> None:
        for item in items:
            value = item["value"]
            if self._columns is None:
                self._columns = columns_for(item["kind"], value)
                self._shows_scope &= item["kind"] != "model"
                if is_kubernetes(value):
                    self._scope_heading = "namespace"
                elif isinstance(value, dict) and "model_uuid" in value:
                    self._scope_heading = "model"
            self._rows.append((item["source"], item["scope_name"], item["name"], cells(self._columns, value)))

    def finish(self, flags: Document) -> None:
        if self._columns is None:
            return
        rows = sorted(self._rows, key=lambda row: (row[0], row[1], natural_order(row[2])))
        shown = [len({row[0] for row in rows}) > 1, self._shows_scope and any(row[1] for row in rows), True]
        headings = [*itertools.compress(("source", self._scope_heading, "name"), shown), *self._columns]
        self._output.print(table(headings, ([*itertools.compress(row[:3], shown), *row[3]] for row in rows)))
        if self._columns is JUJU_COLUMNS["application"] and any(row[3][0] == Styled("unset") for row in rows):
            note('"unset": the charm sets no status, so its units decide; `cachewatch status MODEL` shows the result')


class _Names(_Printer):
    def add(self, items: list[Document]) -> None:
        self._output.print([item["name"]] for item in items)


class _JSON(_Printer):
    def add(self, items: list[Document]) -> None:
        if items:
            inside = json_text({"items": items}, indent=2).removeprefix(_JSON_START).removesuffix("\n  ]\n}")
            self._output.write(("," if self._started else _JSON_START) + inside)
            self._started = True

    def finish(self, flags: Document) -> None:
        self._output.write(("\n  ]," if self._started else _JSON_START + "],") + json_text(flags, indent=2)[1:] + "\n")


class _YAML(_Printer):
    def add(self, items: list[Document]) -> None:
        if items:
            self._output.write(("" if self._started else "items:\n") + yaml_text(items))
            self._started = True

    def finish(self, flags: Document) -> None:
        self._output.write(("" if self._started else "items: []\n") + yaml_text(flags))


_PRINTERS: dict[str, type[_Printer]] = {"table": _Table, "json": _JSON, "yaml": _YAML, "name": _Names}


@click.command()
@kind_argument
@name_argument
@filter_flags
@all_namespaces_flag
@output_flag(*_PRINTERS, help="How to print them.")
@target_flags
@in_trio
async def get(
    kind: str, name: str | None, filters: dict[str, Any], all_namespaces: bool, form: str, target: Target
) -> None:
    """List the entities of a kind, or show one.

    \b
    Examples:
      cachewatch get units --where workload_status.current=error
      cachewatch get unit mysql/0 -m shop -o yaml
      cachewatch get pods -n default -l app=web --kube pods      (without a daemon)
    """
    selector = select(kind, name, all_namespaces=all_namespaces, **filters)
    one_kind(selector)
    gc.disable()  # it would walk every row again and again, in a process that is about to end
    printer = _PRINTERS[form](selector)
    async with target.open(selector) as origin:
        async with ProgressDisplay("Syncing").shown() as progress:
            page = await origin.when_ready(functools.partial(origin.page, selector), progress)
        stale, incomplete = page["stale"], set(page["incomplete"])
        if empty := not page["items"]:
            await _refuse_absent(origin, selector, page)
        printer.add(page["items"])
        while page["continue"]:
            page = await origin.page(selector, page["continue"])
            stale, incomplete = stale or page["stale"], incomplete.union(page["incomplete"])
            printer.add(page["items"])
        flags = {"stale": stale, "incomplete": sorted(incomplete)}
        narrowed = list(page.get("narrowed", ()))  # older daemons don't say
        printer.finish(flags | ({"narrowed": narrowed} if narrowed else {}))
        if empty and form == "table":
            note(f"found no {selector.describe()}")
        await origin.warn_of_doubts(stale, sorted(incomplete))
        for limit in narrowed:
            note(limit)
        origin.note_unread_status()


async def _refuse_absent(origin: Origin, selector: Selector, page: Document) -> None:
    """Something that was named, and is not there, is an error. An empty list is none."""
    in_model = selector.model and selector.names_juju_kind
    model = Selector(kinds=("model",), model=selector.model, source=selector.source)
    unknown_model = in_model and not (await origin.page(model))["items"]
    if unknown_model or selector.name:
        await origin.warn_of_doubts(page["stale"], page["incomplete"])
    if selector.model and unknown_model:
        asked_for_model = selector.kinds[0] in ("model", "models")
        code = ExitCode.FAILED if asked_for_model else ExitCode.BAD_USAGE
        raise CommandError(await origin.no_such_model(selector.model), code)
    if selector.name and (doubts := page["incomplete"]):
        raise CommandError(f"it is not known whether there is a {selector.describe()}: {'; '.join(doubts[:3])}")
    if selector.name:
        filtered = " that passes the filters" if selector.query().looks_at_values else ""
        limits = "".join(f"; {each}" for each in page.get("narrowed", ()))
        raise CommandError(f"found no {selector.describe()}{filtered}{limits}")
