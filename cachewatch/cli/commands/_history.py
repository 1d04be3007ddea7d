"""`cachewatch history`."""

from collections.abc import AsyncIterator

import click

from .._client import ServerFlags, server_flags
from .._flags import time_flag
from .._origin import Document
from .._past import Ask, Timeline, asking, form_flag, moment, tell_doubts, until_flag
from .._printers import printer_for
from .._selector import Selector, kinds_argument, selector_flags
from .._terminal import Output, in_trio, local_time, note

_LATEST = 100


@click.command()
@selector_flags(kinds_argument)
@time_flag("--since", "From then on")
@until_flag
@click.option(
    "--limit",
    type=click.IntRange(min=1),
    metavar="COUNT",
    help=f"Only so many of the latest changes.  [default: {_LATEST}, or with --since all]",
)
@form_flag
@server_flags
@in_trio
async def history(
    selector: Selector, since: str | None, until: str | None, limit: int | None, form: str, server: ServerFlags
) -> None:
    """List the changes that a daemon's history has kept.

    The oldest comes first, and times are local. A line marked GAP is a span in which history was not looking.

    \b
    Examples:
      cachewatch history -m shop --since 02:50 --until 03:10
      cachewatch history unit web/0 -m shop --since 2h
      cachewatch history pods,deployments -n default -l app=web -o json
    """
    async with asking(server, "/v1/history", selector, form) as ask:
        if since is None or limit is not None:
            pages = _latest(ask, limit or _LATEST, since=since, until=until)
        else:
            pages = _pages(ask, since=since, until=until)
        await (_print_lines(pages, selector) if form == "table" else _print_data(pages, selector, form))


async def _pages(ask: Ask, **parameters: str | int | None) -> AsyncIterator[Document]:
    """The `incomplete` of each has that of the pages before it too."""
    doubts: dict[str, None] = {}
    while True:
        page = await ask(**parameters)
        doubts |= dict.fromkeys(page["incomplete"])
        yield page | {"incomplete": list(doubts)}
        if not page["continue"]:
            return
        parameters |= {key: page[key] for key in ("since", "until", "continue")}


async def _latest(ask: Ask, count: int, **span: str | None) -> AsyncIterator[Document]:
    """As one page, whose span begins with its first change if there are earlier ones."""
    items: list[Document] = []
    async for page in _pages(ask, **span, order="newest", limit=count + 1):
        items += page["items"]
        if len(items) > count:
            break
    if len(items) > count:
        since = page["since"] = items[count - 1]["time"]
        page["gaps"] = [gap for gap in page["gaps"] if not gap["end"] or moment(gap["end"]) >= moment(since)]
        note(f"these are the latest {count:,} changes; --since or --limit shows earlier ones")
    yield page | {"items": items[:count][::-1]}


async def _print_lines(pages: AsyncIterator[Document], selector: Selector) -> None:
    output, timeline, found = Output(), None, False
    async for page in pages:
        timeline = timeline or Timeline(selector, page["gaps"])
        output.print(timeline.changes(page["items"], lambda item: (item["time"], ())))
        found = found or bool(page["items"])
    assert timeline is not None
    output.print(timeline.gaps())
    if not found:
        span = " and ".join(local_time(moment(page[end])) for end in ("since", "until"))
        note(f"no change was seen between {span}")
    tell_doubts(page)


async def _print_data(pages: AsyncIterator[Document], selector: Selector, form: str) -> None:
    printer = printer_for(form, selector, in_order=True)
    async for page in pages:
        printer.add(page)
    printer.finish({key: page[key] for key in ("since", "until", "gaps", "narrowed", "incomplete")})
