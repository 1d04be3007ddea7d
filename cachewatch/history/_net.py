"""The net difference between two moments, in which what came and went between them still shows."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from datetime import datetime
from typing import Any, Literal, TypeAlias

import attrs

from cachewatch.base import NotReady
from cachewatch.cache import Key, Query, Table, differences
from cachewatch.reading import Gap, PastChange

from ._archive import Run, Transaction
from ._changes import PAGE_SIZE, Search, Span, as_datetime

#: `replaced`: deleted, and made again. `transient`: it came and went. `reverted`: it changed, and changed back.
#: `touched`: only its bookkeeping changed. The others are as for a `PastChange`.
Outcome: TypeAlias = Literal[
    "found", "added", "removed", "forgotten", "changed", "replaced", "transient", "reverted", "touched"
]

_RUNS_PER_TRANSACTION = 500
_NUMBERS_AT_ONCE = 100


@attrs.frozen(kw_only=True)
class NetChange:
    key: Key
    scope_name: str
    type: Outcome
    old: Any
    new: Any
    #: A value from within the span: the last of one that came and went, or the first other one of one that reverted.
    between: Any
    #: How many changes it had.
    count: int
    first: datetime
    last: datetime
    #: If a resync found its first change: the earliest time at which that may have happened.
    after: datetime | None
    __table__: Table = attrs.field(eq=False, repr=False, alias="table")


@attrs.frozen(kw_only=True)
class Net:
    since: datetime
    until: datetime
    #: In the order of their first changes. If some must be omitted, the `found` and `touched` go first.
    entries: list[NetChange]
    omitted: int
    #: Of all, whether listed or not.
    counts: dict[Outcome, int]
    gaps: tuple[Gap, ...]
    #: That end lies in a gap, so the values there are the last that were known.
    stale_since: bool
    stale_until: bool
    incomplete: tuple[str, ...]
    narrowed: tuple[str, ...]


def read_net(
    reading: Callable[[], AbstractContextManager[Transaction]], search: Search, query: Query, span: Span, limit: int
) -> Net:
    """It holds the names of one partition at a time, and only the values of the entries that it lists."""
    counts: Counter[Outcome] = Counter()

    def ranked() -> Iterator[tuple[bool, int, int, Run]]:
        for part in search.parts:
            with reading() as file:
                runs = file.runs(part, query.name, span.low, span.high)
            for start in range(0, len(runs), _RUNS_PER_TRANSACTION):
                with reading() as file:
                    for run in runs[start : start + _RUNS_PER_TRANSACTION]:
                        try:
                            if query.looks_at_values and not any(map(search.selects, _each(file, search, part, run))):
                                continue
                            outcome = _entry(file, search, part, run)[0].type
                        except NotReady as error:
                            search.doubt(str(error))
                            continue
                        counts[outcome] += 1
                        yield outcome in ("found", "touched"), run.first, part, run

    listed: dict[int, NetChange] = {}
    chosen, size = heapq.nsmallest(limit, ranked()), 0
    with reading() as file:
        for _, first, part, run in chosen:
            listed[first], weight = _entry(file, search, part, run)
            if (size := size + weight) >= PAGE_SIZE:
                break
    return Net(
        since=as_datetime(span.since),
        until=as_datetime(span.until),
        entries=[listed[first] for first in sorted(listed)],
        omitted=counts.total() - len(listed),
        counts=dict(counts),
        gaps=search.gaps(),
        stale_since=search.is_in_gap(span.since),
        stale_until=search.is_in_gap(span.until),
        incomplete=search.incomplete,
        narrowed=search.narrowed,
    )


def _each(file: Transaction, search: Search, part: int, run: Run) -> Iterator[PastChange]:
    low = run.first - 1
    while numbers := file.numbers([part], run.name, low, run.last, _NUMBERS_AT_ONCE):
        yield from (search.change(file.change(number)) for number in numbers)
        low = numbers[-1]


def _entry(file: Transaction, search: Search, part: int, run: Run) -> tuple[NetChange, int]:
    """With about how many bytes its values take."""
    stored = [file.change(number) for number in dict.fromkeys((run.first, run.last))]
    ends = [search.change(each) for each in stored]
    first, last = ends[0], ends[-1]
    table, old, new, between = first.__table__, first.old, last.new, None

    def differs(value: Any) -> bool:
        return value is not None and value != old and any(not each.noise for each in differences(table, old, value))

    outcome: Outcome
    if new is None and old is None and first.type != "found":
        outcome, between = "transient", last.old
    elif new is None:
        outcome, old = "forgotten" if last.type == "forgotten" else "removed", last.old if old is None else old
    elif old is None:
        outcome = "found" if first.type == "found" and run.changes == 1 else "added"
        if first.type == "found" and run.changes > 1:  # what it was when first seen stands for the earlier end
            old = first.new
    if old is not None and new is not None:
        if run.was_removed or table.kind.identity(old) != table.kind.identity(new):
            outcome = "replaced"
        elif differs(new):
            outcome = "changed"
        else:
            between = next(filter(differs, (each.new for each in _each(file, search, part, run))), None)
            outcome = "touched" if between is None else "reverted"
    entry = NetChange(
        key=first.key,
        scope_name=first.scope_name,
        type=outcome,
        old=old,
        new=new,
        between=between,
        count=run.changes,
        first=first.time,
        last=last.time,
        after=first.after,
        table=table,
    )
    return entry, sum(len(raw or b"") for each in stored for raw in (each.before, each.value))
