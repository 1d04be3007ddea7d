"""Goes back through the changes to a selection: in history where it is kept, and else in the server's change log."""

import math
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, Literal

import attrs

from cachewatch.base import BadQuery, some_of
from cachewatch.cache import Added, FeedState, Forgotten, Health, Query, Selection, Table, Updated
from cachewatch.reading import Entry, PastChange

from ._answers import Data, Look, Steps
from ._rows import clip, health_of_value, is_bookkeeping, is_job

if TYPE_CHECKING:
    from cachewatch.history import Past

_CHUNK = 200
_MOST_GAPS = 100
_MOST_DOUBTS = 5
#: A gap that ends so soon after the beginning is only the first sync.
_FIRST_SYNC = 2
_CHATTER = ("events", "leases", "endpoints", "endpointslices", "controllerrevisions")
_TICK = timedelta(microseconds=1)

#: Takes each change, newest first, and says whether it had room for it. With history, it is called in a thread.
Visit = Callable[[PastChange], bool]
#: Start, end if any, feed and reason.
_Lapse = tuple[float, float | None, str | None, str]


@attrs.define
class Trail:
    """How far a walk got, and what it may have missed on the way."""

    is_history: bool
    #: Every change that was seen after this time has been visited.
    since: float
    #: Where to go on from, unless nothing older is kept or was asked for.
    older: str | None = None
    lapses: list[_Lapse] = attrs.Factory(list)
    doubts: tuple[str, ...] = ()

    def gaps(self) -> list[Data]:
        """Those that reach past `since`, newest first. Feeds that failed together make one."""
        merged: list[tuple[float, float, dict[str | None, str]]] = []
        for start, end, feed, reason in sorted(self.lapses, key=lambda lapse: lapse[0]):
            end = math.inf if end is None else end
            if end <= self.since + (_FIRST_SYNC if self.older is None else 0):
                continue
            if not merged or (start > merged[-1][1] + 1 and len(merged) < _MOST_GAPS):
                merged.append((start, end, {}))
            began, ended, reasons = merged[-1]
            merged[-1] = began, max(ended, end), reasons
            reasons.setdefault(feed, reason)
        return [
            {"start": start, "end": None if end == math.inf else end, "why": _why(reasons)}
            for start, end, reasons in reversed(merged)
        ]


def _why(reasons: dict[str | None, str]) -> str:
    if None in reasons:
        return clip(f"Nothing was recorded: {reasons[None]}")
    return clip(f"No news from {some_of(map(str, reasons), 3)}: {next(iter(reasons.values()))}")


def healths(change: PastChange) -> tuple[Health | None, Health | None]:
    """Before and after. None where it was not there."""
    before, after = (None if v is None else health_of_value(change.__table__, v) for v in (change.old, change.new))
    return before, after


def last_value(change: PastChange) -> object:
    return change.old if change.new is None else change.new


def is_chatter(table: Table) -> bool:
    """Whether the kind only echoes or administers others."""
    if table.kind.origin == "kubernetes":
        return table.kind.name.partition(".")[0] in _CHATTER
    return is_bookkeeping(table) or is_job(table)


def _as_time(moment: float) -> datetime:
    return datetime.fromtimestamp(moment, UTC)


async def walk(
    look: Look,
    query: Query,
    visit: Visit,
    *,
    most: int,
    since: float | None = None,
    until: float | None = None,
    start: str | None = None,
) -> Trail:
    """It looks at `most` changes or so, up to `until` or the moment shown. `start` is the `older` of another walk."""
    until = until or look.state.as_of
    if look.served.engine.history is None:
        return await look.read(_walk_log(look, query, visit, most, since, until, start))
    past = look.served.past
    return await past.in_thread(_walk_history, past, query, visit, most, since, until, start)


def _walk_history(
    past: "Past", query: Query, visit: Visit, most: int, since: float | None, until: float | None, start: str | None
) -> Trail:
    """A place is the end of a span, the token of one of its pages, and how many changes of that page are done."""
    end, token, done = None if until is None else _as_time(until), "", 0
    if start is not None:
        try:
            text, token, count = start.split("~")
            end, done = _as_time(float(text)), int(count)
        except (ValueError, OverflowError, OSError):
            raise _lost_place() from None
    begin = None if since is None or since <= past.begins() else _as_time(since)
    trail = Trail(True, (end or datetime.now(UTC)).timestamp())
    while True:
        page = past.changes(query, begin, end, _CHUNK, True, token or None)
        if not trail.lapses:
            trail.lapses = [
                (gap.start.timestamp(), gap.end.timestamp() if gap.end else None, gap.feed, gap.reason)
                for gap in page.gaps
            ]
        trail.doubts = tuple(dict.fromkeys(map(clip, (*trail.doubts, *page.incomplete, *page.narrowed))))[:_MOST_DOUBTS]
        end = page.until
        for position, change in enumerate(page[done:], done):
            if not visit(change):
                return attrs.evolve(trail, older=f"{end.timestamp()}~{token}~{position}")
            trail.since = change.time.timestamp()
        if page.next is None:
            return attrs.evolve(trail, since=page.since.timestamp())
        token, done, most = page.next, 0, most - _CHUNK
        is_baseline = all(change.type == "found" and change.time == page[0].time for change in page)
        if page and is_baseline:  # it may be a million entities long
            if page[0].time - _TICK < page.since:
                return trail
            end, token = page[0].time - _TICK, ""
        if most <= 0:
            return attrs.evolve(trail, older=f"{end.timestamp()}~{token}~0")


def _lost_place() -> BadQuery:
    return BadQuery("before", "this place in the list is no longer known; go back to the newest changes")


def _walk_log(
    look: Look, query: Query, visit: Visit, most: int, since: float | None, until: float | None, start: str | None
) -> Steps[Trail]:
    """A place is a position in the log of this run."""
    log, state, run = look.served.publisher.log, look.state, look.engine.run_id
    if look.engine.gate.opened.is_set():
        log.start()
    offset, selection = time.time() - state.clock(), Selection(state, query)
    trail = Trail(False, max(since or 0, min(log.begins, state.clock()) + offset))
    entries, first = log.read(log.first, log.end - log.first), log.first
    trail.lapses = [each for each in _lapses(entries, selection, offset) if until is None or each[0] <= until]
    if start is not None:
        prefix, _, number = start.partition("~")
        if prefix != run or not (number.isascii() and number.isdigit() and len(number) < 19):
            raise _lost_place()
        del entries[max(0, int(number) - first) :]
    reached = trail.since
    for position in reversed(range(len(entries))):
        entry = entries[position]
        if entry.change is not None and selection.table_of(entry.change.key) is not None:
            change = _as_past(entry, offset)
            if since is not None and change.time.timestamp() <= since:
                break
            if until is None or change.time.timestamp() <= until:
                if (most := most - 1) < 0 or not visit(change):
                    return attrs.evolve(trail, since=reached, older=f"{run}~{first + position + 1}")
                reached = change.time.timestamp()
        if look.is_due():
            yield
    return trail


def _lapses(entries: list[Entry], selection: Selection, offset: float) -> list[_Lapse]:
    lapses: list[_Lapse] = []
    feeds, down = set(selection.feeds()), dict[FeedState, FeedState]()

    def note(then: FeedState, end: float | None) -> None:
        reason = then.error or f"it was {then.status}"
        lapses.append((round(then.not_live_since + offset, 2), end and round(end, 2), str(then), reason))

    for entry in entries:
        if entry.health is None or entry.feed not in feeds or entry.feed is None:
            continue
        if entry.health.status == "live":
            if entry.feed in down:
                note(down.pop(entry.feed), entry.at + offset)
        elif entry.health.readable or entry.health.error:
            down.setdefault(entry.feed, entry.health)
    for feed in feeds:
        if feed.status != "live":
            note(feed, None)
    return lapses


def _as_past(entry: Entry, offset: float) -> PastChange:
    change: Any = entry.change
    assert entry.table is not None
    how: Literal["found", "added", "updated", "removed", "forgotten"]
    if isinstance(change, Updated):
        how, old, new = "updated", change.old, change.new
    elif isinstance(change, Added):
        how, old, new = "found" if entry.is_first_sight else "added", None, change.value
    else:
        how, old, new = "forgotten" if isinstance(change, Forgotten) else "removed", change.value, None
    return PastChange(
        key=change.key,
        scope_name=entry.scope_name,
        type=how,
        old=old,
        new=new,
        time=_as_time(change.time or round(entry.at + offset, 2)),
        after=None if entry.after is None else _as_time(round(max(0, entry.after + offset), 2)),
        table=entry.table,
    )
