"""`cachewatch diff`."""

from collections.abc import Iterator

import click

from .._client import ServerFlags, server_flags
from .._flags import time_flag
from .._origin import Document
from .._past import Timeline, asking, form_flag, moment, tell_doubts, until_flag
from .._selector import Selector, kinds_argument, selector_flags
from .._terminal import Line, Styled, banner, in_trio, local_time, separated, show, warn

_MOST_ENTITIES = 10_000
_MEANINGS = {
    "transient": "came and went",
    "reverted": "and changed back",
    "replaced": "removed, and added again",
}
_COUNTED = {"touched": "with only bookkeeping changed (not shown)"}


@click.command()
@selector_flags(kinds_argument)
@time_flag("--since", "The earlier moment", required=True)
@until_flag
@form_flag
@server_flags
@in_trio
async def diff(selector: Selector, since: str, until: str | None, form: str, server: ServerFlags) -> None:
    """Show the net difference between a past moment and now, or another.

    Each entity stands once, in the order in which they first changed. So does one that came and went, or that
    changed and changed back.

    \b
    Examples:
      cachewatch diff --since 02:50 --until 03:10
      cachewatch diff applications -m shop --since 1d
    """
    async with asking(server, "/v1/diff", selector, form) as ask:
        answer = await ask(since=since, until=until, limit=_MOST_ENTITIES)
    show(form, answer, _lines(answer, selector))
    if answer["omitted"]:
        warn(f"{answer['omitted']:,} more entities changed later; name a kind or a scope, or a shorter span")
    tell_doubts(answer)


def _lines(answer: Document, selector: Selector) -> Iterator[Line]:
    head: list[Line] = [["From ", " to ".join(local_time(moment(answer[end])) for end in ("since", "until"))]]
    if answer["stale"]:
        head.append(banner("STALE", "an end of this span lies in a gap, and stands for what was last seen before it"))
    timeline = Timeline(selector, answer["gaps"])
    telling = [item for item in answer["items"] if item["type"] != "touched"]
    body = [*timeline.changes(telling, _when), *timeline.gaps()]
    counts = ", ".join(f"{count:,} {_COUNTED.get(word, word)}" for word, count in sorted(answer["counts"].items()))
    yield from separated([head, body, [[Styled(counts or "No difference was seen", "bold")]]])


def _when(item: Document) -> tuple[str, list[str]]:
    remarks = [_MEANINGS[item["type"]]] if item["type"] in _MEANINGS else []
    if item["count"] > 1:
        last, first = moment(item["last"]), moment(item["first"])
        remarks.append(f"{item['count']:,} changes, the last at {last:{'%F ' * (last.date() != first.date())}%T}")
    return item["first"], remarks
