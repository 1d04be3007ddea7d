"""`cachewatch get`. It reads a page at a time."""

import functools
import gc
import json
from collections.abc import Sequence

import attrs
import click

from cachewatch.base import BadQuery
from cachewatch.cache import Path, parse_path

from .._errors import BadUsage, CommandError, ExitCode
from .._origin import DaemonOrigin, Document, Origin
from .._printers import FORMS, Printer, fields_read, printer_for, sort_key
from .._selector import (
    Selector,
    kind_argument,
    one_kind,
    selector_flags,
)
from .._target import Target, dated_target_flags
from .._terminal import in_trio, note


@click.command()
@selector_flags(kind_argument)
@click.option(
    "--output",
    "-o",
    "form",
    metavar="FORM",
    default="table",
    show_default=True,
    shell_complete=lambda context, parameter, start: [
        form for each in FORMS if (form := "".join(each.partition("=")[:2])).startswith(start)
    ],
    help=f"One of {', '.join(FORMS)}.",
)
@click.option("--sort-by", metavar="PATH", help="Sort by a field, such as .metadata.creationTimestamp.")
@dated_target_flags
@in_trio
async def get(selector: Selector, form: str, sort_by: str | None, target: Target) -> None:
    """List the entities of a kind, or show one.

    \b
    Examples:
      cachewatch get units --where workload_status.current=error
      cachewatch get unit mysql/0 -m shop -o yaml
      cachewatch get units -m shop --at 03:00
      cachewatch get pods -n default -l app=web --kube pods      (without a daemon)
    """
    one_kind(selector)
    gc.disable()  # it would walk every row again and again, in a process that is about to end
    order = None if sort_by is None else parse_path(sort_by, "--sort-by")
    printer = printer_for(form, selector, in_order=order is not None)
    async with target.open(selector) as origin:
        try:
            await _print(origin, selector, printer, order)
        except BadQuery as error:
            if error.parameter != "rows":
                raise
            from .._local import open_synced  # it loads the engine

            async with open_synced(origin, selector) as copy:  # an older daemon gives no rows, and knows no JSONPath
                await _print(copy, selector, printer, order)


async def _first_page(origin: Origin, selector: Selector, *, rows: bool) -> Document:
    return await origin.when_synced(functools.partial(origin.page, selector, rows=rows))


async def _check_paths(origin: Origin, selector: Selector, flag: str, paths: Sequence[tuple[str, ...]]) -> None:
    """Have them checked as a filter's are, by a query that selects nothing."""
    texts = ("".join(f"[{json.dumps(name)}]" for name in names) for names in paths if names)
    if where := tuple(dict.fromkeys(f"jsonpath={{{text}}}" for text in texts)):
        try:
            await _first_page(origin, attrs.evolve(selector, name=" ", where=where), rows=True)
        except BadQuery as error:
            if error.parameter != "where":
                raise
            raise BadUsage(f"{flag}: {error.problem}") from None


async def _print(origin: Origin, selector: Selector, printer: Printer, order: Path | None) -> None:
    if selector.where and not printer.needs_rows and isinstance(origin, DaemonOrigin):
        # An older daemon reads a path that it can't parse as null. It refuses rows, which gives it away.
        await _first_page(origin, attrs.evolve(selector, name=" ", where=(), expr=()), rows=True)
    await _check_paths(origin, selector, "--output", printer.paths)
    await _check_paths(origin, selector, "--sort-by", fields_read(order) if order else ())
    page = await _first_page(origin, selector, rows=printer.needs_rows)
    origin.note_moment()
    if not page["items"]:
        await _refuse_absent(origin, selector, page)
    stale, incomplete, held = False, set[str](), list[Document]()
    while True:
        stale, incomplete = stale or page["stale"], incomplete.union(page["incomplete"])
        (printer.add if order is None else held.append)(page)
        if not page["continue"]:
            break
        page = await origin.page(selector, page["continue"], rows=printer.needs_rows)
    if order is not None:
        whole = {key: [each for page in held for each in page.get(key, ())] for key in ("items", "tables")}
        whole["items"].sort(key=lambda item: sort_key(item["value"], order))
        printer.add(page | whole)
    narrowed = list(page.get("narrowed", ()))  # older daemons don't say
    flags = {"stale": stale, "incomplete": sorted(incomplete)} | ({"narrowed": narrowed} if narrowed else {})
    printer.finish(flags | ({"at": page["at"]} if origin.at else {}))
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
        code = ExitCode.FAILED if selector.is_of_models else ExitCode.BAD_USAGE
        raise CommandError(await origin.no_such_model(selector.model), code)
    if selector.name and (doubts := page["incomplete"]):
        raise CommandError(f"it is not known whether there is a {selector.describe()}: {'; '.join(doubts[:3])}")
    if selector.name:
        filtered = " that passes the filters" if selector.query().looks_at_values else ""
        limits = "".join(f"; {each}" for each in page.get("narrowed", ()))
        raise CommandError(f"found no {selector.describe()}{filtered}{limits}")
