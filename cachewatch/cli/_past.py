"""What `history` and `diff` share: their flags, the daemon that they ask, and how they show times and gaps."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from datetime import date, datetime, timedelta
from typing import Any, TypeAlias

import msgspec

from cachewatch.base import BadQuery, format_duration, some_of
from cachewatch.cache import Difference

from ._changes import change_lines, lead
from ._client import DaemonClient, Refused, ServerFlags
from ._flags import output_flag, time_flag
from ._origin import DaemonOrigin, Document
from ._selector import Selector
from ._terminal import Line, Styled, note, warn

Ask: TypeAlias = Callable[..., Awaitable[Document]]

_RESYNC = timedelta(seconds=5)
#: A longer run of changes that are no news takes one line.
_LONGEST_DULL_RUN = 5

until_flag = time_flag("--until", "Up to then, and not to now")
form_flag = output_flag("table", "json", "yaml", help="json and yaml have the old and new values too.")


@contextlib.asynccontextmanager
async def asking(server: ServerFlags, path: str, selector: Selector, form: str) -> AsyncIterator[Ask]:
    """Gives a function of the remaining parameters. If it finds nothing, a name may have been misspelt."""
    until, found = None, False
    fixed = {**selector.parameters(), "kind": list(selector.kinds), "values": "false" if form == "table" else None}

    async def ask(**parameters: Any) -> Document:
        nonlocal until, found
        with client.needing_history():
            answer: Document = await client.get(path, **fixed, **parameters)
        until, found = moment(answer["until"]), found or bool(answer["items"])
        return answer

    async with DaemonClient(server) as client:
        await client.greet()
        yield ask
        if not found:
            with contextlib.suppress(BadQuery, Refused):
                await _warn_if_absent(DaemonOrigin(client, until), selector)


async def _warn_if_absent(origin: DaemonOrigin, selector: Selector) -> None:
    async def is_absent(**named: Any) -> bool:
        page = await origin.page(Selector(source=selector.source, **named))
        return not (page["items"] or page["incomplete"])

    if selector.model and await is_absent(kinds=("model",), model=selector.model):
        warn(f"at the end of that span, {await origin.no_such_model(selector.model)}")
    elif selector.name and len(selector.kinds) == 1:
        place = {"model": selector.model, "namespace": selector.namespace}
        if await is_absent(kinds=selector.kinds, name=selector.name, **place):
            warn(f'at the end of that span, there is no {selector.kinds[0]} "{selector.name}"')


def tell_doubts(answer: Document) -> None:
    if answer["incomplete"]:
        warn(f"this is INCOMPLETE: {some_of(answer['incomplete'], 3)}")
    for limit in answer["narrowed"]:
        note(limit)


def moment(text: str) -> datetime:
    return datetime.fromisoformat(text).astimezone()


class Timeline:
    """Changes and gaps as lines in order of time, under a heading for each day."""

    def __init__(self, selector: Selector, gaps: Iterable[Document]) -> None:
        self._with_scope = selector.scope is None
        self._sources: set[str] = set()
        self._gaps = _merged(gaps)
        self._day: date | None = None

    def changes(self, items: list[Document], when: Callable[[Document], tuple[str, Sequence[str]]]) -> Iterator[Line]:
        """`when` gives an item's time, and remarks on it."""
        self._sources.update(item["source"] for item in items)
        for dull, group in itertools.groupby(items, _why_no_news):
            if len(run := list(group)) > _LONGEST_DULL_RUN and dull:
                seen = moment(when(run[0])[0])
                yield from (*self.gaps(before=seen), *self._heading(seen))
                yield [*lead(self._clock(seen), run[0]["type"]), Styled(f"{len(run):,} {dull}", "dim")]
            else:
                yield from (line for item in run for line in self._change(item, *when(item)))

    def _change(self, item: Document, time: str, remarks: Sequence[str]) -> list[Line]:
        seen = moment(time)
        lines = [*self.gaps(before=seen), *self._heading(seen)]
        if item["after"]:
            remarks = [f"between {self._clock(moment(item['after']))} and {self._clock(seen)}", *remarks]
        differences = msgspec.convert(item["changes"], list[Difference])
        return lines + change_lines(
            self._clock(seen),
            item["type"],
            item,
            differences,
            cells=item["cells"],
            with_source=len(self._sources) > 1,
            with_scope=self._with_scope,
            note="; ".join(remarks),
        )

    def gaps(self, before: datetime | None = None) -> list[Line]:
        """Those that have yet to be told."""
        lines: list[Line] = []
        while self._gaps and (before is None or moment(self._gaps[0]["start"]) < before):
            gap = self._gaps.pop(0)
            start, end = moment(gap["start"]), gap["end"] and moment(gap["end"])
            lines += self._heading(start)
            span = f"until {self._clock(end)} ({_length(start, end)})" if end else "still"
            what = f"no news from {some_of(gap['feeds'], 3)}" if gap["feeds"] else "nothing was recorded"
            lines.append([*lead(self._clock(start), "gap"), Styled(f"{what} {span}: {gap['reason']}", "red")])
        return lines

    def _heading(self, time: datetime) -> list[Line]:
        if time.date() == self._day:
            return []
        self._day = time.date()
        return [[Styled(f"{time:%A %Y-%m-%d} ({time:%Z})", "bold")]]

    def _clock(self, time: datetime) -> str:
        return f"{time:%H:%M:%S}" if time.date() == self._day else f"{time:%Y-%m-%d %H:%M:%S}"


def _why_no_news(item: Document) -> str:
    if item["type"] == "found":
        return "entities, there when history first looked"
    is_noise = item["type"] == "updated" and item["changes"] and item["changes"][0].get("noise")
    return "times, in bookkeeping only" if is_noise else ""


def _length(start: datetime, end: datetime) -> str:
    seconds = (end - start).total_seconds()
    return format_duration(round(seconds) or seconds)


def _merged(gaps: Iterable[Document]) -> list[Document]:
    """An outage leaves a gap in each of many feeds. Those that would read alike share a line.

    The quick resync that follows a restart counts as part of it.
    """
    alike: dict[tuple[object, ...], Document] = {}
    outage: Document | None = None
    for gap in gaps:
        if outage and outage["end"] and gap["feed"] and gap["end"]:
            restarted = moment(outage["restarted"])
            if moment(gap["start"]) >= moment(outage["start"]) and moment(gap["end"]) <= restarted + _RESYNC:
                outage["end"] = max(outage["end"], gap["end"], key=moment)
                continue
        key = (gap["start"][:19], (gap["end"] or "")[:19], gap["reason"], not gap["feed"])
        alike.setdefault(key, gap | {"feeds": []})["feeds"] += filter(None, [gap["feed"]])
        if not gap["feed"]:
            outage = alike[key]
            outage["end"] = outage["restarted"] = gap["end"]
    return list(alike.values())
