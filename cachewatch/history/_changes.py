"""The changes and the gaps that a query selects in a span of history."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec

from cachewatch.base import BadQuery, NotReady, format_time, page_token, read_page_token, some_of
from cachewatch.cache import (
    Key,
    Kind,
    Partition,
    Query,
    Selection,
    State,
    Table,
    Unknown,
    check_covered,
    describe_key,
    narrowing,
)
from cachewatch.reading import Gap, PastChange, PastChanges
from cachewatch.replication import KindFrame

from ._archive import MICROSECONDS, Stored, Transaction, decode
from ._format import EVER, FEEDS, GAPS, KINDS, FeedRecord, GapRecord, KindRecord
from ._moment import PastState, not_live_since, unrecorded

#: A page ends once it has so many bytes of values, or has looked at so many changes.
PAGE_SIZE = 8 * 2**20
_MOST_EXAMINED = 10_000
_MOST_GAPS = 1000
_MOST_DOUBTS = 100
_TYPES: tuple[Literal["added", "updated", "removed", "forgotten"], ...] = ("added", "updated", "removed", "forgotten")
_EPOCH = datetime.fromtimestamp(0, UTC)


def as_datetime(time: int) -> datetime:
    return _EPOCH + timedelta(microseconds=time)


class Span(NamedTuple):
    """Two times, and the numbers of the changes still to be read: after `low`, up to `high`."""

    since: int
    until: int
    low: int
    high: int
    backwards: bool = False

    @staticmethod
    def of_token(text: str) -> Span:
        span = read_page_token(text, Span) if isinstance(text, str) else None
        if span is None or not all(0 <= number < 2**56 for number in span):
            raise BadQuery("page", "expected the token that came with the previous page")
        return span


#: From this time on, this thing was there or was not.
_Mark: TypeAlias = tuple[int, Hashable, bool]


def _absences(marks: list[_Mark], since: int) -> Iterator[tuple[int, int | None]]:
    """The spans from `since` on in which none of the things was there."""
    there: dict[Hashable, bool] = {}
    start: int | None = since
    for time, thing, is_there in sorted(marks, key=lambda mark: mark[0]):
        there[thing] = is_there
        if start is None and not any(there.values()):
            start = max(time, since)
        elif start is not None and is_there:
            if start < time:
                yield start, time
            start = None
    if start is not None:
        yield start, None


class _Course:
    """How the feeds of one name fared in a span. A later scope may have taken over the name."""

    def __init__(self) -> None:
        #: Start, end and reason.
        self.gaps: list[list[Any]] = []
        self.had_bad_items = False
        self.marks: list[_Mark] = []
        self.mid_batch: dict[int, bool] = {}
        self._open: dict[int, list[Any]] = {}

    def follow(self, part: int, time: int, record: FeedRecord | None) -> None:
        self.had_bad_items |= record is not None and bool(record.frame.undecodable)
        if record is None or record.frame.state == "live" or record.mid_batch:
            if part in self._open:
                self._open.pop(part)[1] = time
        elif part in self._open:
            self._open[part][2] = record.frame.error or self._open[part][2]
        else:
            start, reason = not_live_since(time, record), record.frame.error or f"it was {record.frame.state}"
            if len(self.gaps) >= _MOST_GAPS:
                start, reason = min(start, self.gaps.pop()[0]), "it failed again and again"
            self._open[part] = [start, None, reason]
            self.gaps.append(self._open[part])


class Search:
    """A query resolved against a span. It takes in whatever existed at any time of it."""

    def __init__(
        self, file: Transaction, live: State, kind_of: Callable[[KindFrame], Kind[Any]], query: Query, span: Span
    ) -> None:
        self._state = state = PastState(live, kind_of, span.until)
        self._span, self._begins = span, max(span.since, file.begins)
        self._gaps: list[tuple[int, int | None, str | None, str]] = []
        self._mid_batch: set[int] = set()
        self._doubts: dict[str, None] = {}
        self._numbers: dict[str, dict[str, int]] = {KINDS: {}, FEEDS: {}, GAPS: {}}
        self._tables: dict[int, Table] = {}
        ends = max(file.last_change(span.since), file.trimmed), file.last_change(span.until)
        kinds = self._read_kinds(file, ends)
        owner, scopes = self._find_scopes(file, query)
        feeds = self._read_feeds(file, scopes, ends)
        asked: Sequence[str | None] = scopes or (None,)
        selections = [Selection(state, _within(query, owner or query.source, scope)) for scope in asked]
        self._selection = selections[0]
        chosen = [number for number, table in self._tables.items() if table in self._selection.tables]
        parts = file.parts(chosen, scopes)
        self.parts = [part.id for part in parts]
        for part in parts:  # a saved file covers only the scopes that it holds
            table = self._tables[part.kind]
            table.partitions[part.scope] = Partition(table, part.scope, {}, set())
        self.doubt(*check_covered(self._selection))
        self._read_outages(file, ends)
        outages = [(start, end) for start, end, _, _ in self._gaps if end is not None]
        concerned = dict.fromkeys(feed for selection in selections for feed in selection.feeds())
        for feed in concerned:
            course = feeds[feed.source.name, feed.name]
            for start, end, reason in course.gaps:
                # After a restart each feed was last live just before it, which the outage says once for all.
                start = next((ended for began, ended in outages if began - 1 <= start < ended), start)
                if end is None or start < end:
                    self._gaps.append((start, end, str(feed), reason))
            self._mid_batch.update(time for time, was in course.mid_batch.items() if was)
            if course.had_bad_items:
                self.doubt(f"{feed} had items that could not be decoded")
        for source in dict.fromkeys(table.source for table in self._selection.tables):
            tables = [table for table in self._selection.tables if table.source is source]
            self._note_absences(source.name, {table.kind.name: kinds[source.name, table.kind.name] for table in tables})
            # The feed of a scope that was discovered is absent only while the scope is.
            own = [feed for feed in concerned if feed.source is source]
            if query.scope and own and not any(feed.parent for feed in own):
                marks = [mark for feed in own for mark in feeds[source.name, feed.name].marks]
                self._note_absences(source.name, {query.scope: marks})
        self.narrowed = tuple(dict.fromkeys(note for selection in selections for note in narrowing(selection)))
        if names := state.not_kept(query.kinds, owner or query.source):
            self.narrowed += (f"history leaves out {some_of(names)}",)

    def _read_kinds(self, file: Transaction, ends: tuple[int, int]) -> Mapping[tuple[str, str], list[_Mark]]:
        """Give the state every kind as it was kept in the span, and tell when it was."""
        kinds = file.kinds()
        for number, source, name, _ in kinds:
            if name in self._numbers:
                self._numbers[name][source] = number
        for source in self._numbers[FEEDS]:
            self._state.source(source)
        during: defaultdict[tuple[str, str], list[KindRecord]] = defaultdict(list)
        marks: defaultdict[tuple[str, str], list[_Mark]] = defaultdict(list)
        parts = self._sources_of_parts(file, KINDS, [""])
        for part, name, time, record in file.records_during(list(parts), *ends, KindRecord):
            marks[parts[part], name].append((time, name, record is not None and record.kept))
            if record is not None:
                during[parts[part], name].append(record)
        for number, source, name, latest in kinds:
            if latest is not None:
                records = during[source, name] or [msgspec.json.decode(latest, type=KindRecord)]
                ignored = tuple(dict.fromkeys(path for each in records for path in each.ignored))
                merged = KindRecord(frame=records[-1].frame, kept=any(each.kept for each in records), ignored=ignored)
                if (table := self._state.restore_kind(merged)) is not None:
                    self._tables[number] = table
        return marks

    def _sources_of_parts(self, file: Transaction, reserved: str, scopes: list[str] | None) -> dict[int, str]:
        sources = {number: source for source, number in self._numbers[reserved].items()}
        return {part.id: sources[part.kind] for part in file.parts(list(sources), scopes)}

    def _note_absences(self, source: str, marks: Mapping[str, list[_Mark]]) -> None:
        """A gap for each time in which these kinds or scopes were not watched at all, unless others say as much."""
        absent: defaultdict[tuple[int, int | None], list[str]] = defaultdict(list)
        for what, each in marks.items():
            for lapse in _absences(each, self._begins):
                absent[lapse].append(what)
        told = [gap[:2] for gap in self._gaps if gap[2] is None or gap[2].startswith(f"{source}/")] if absent else []
        for (start, end), names in absent.items():
            if not any(
                began <= start and (ended is None or (end is not None and end <= ended)) for began, ended in told
            ):
                self._gaps.append((start, end, source, f"{some_of(names)} of {source} was not watched, or not kept"))

    def _find_scopes(self, file: Transaction, query: Query) -> tuple[str | None, list[str] | None]:
        """As `resolve_scope`, but a name stands for each scope that had it. Also gives the source that it implies."""
        if not (text := query.scope):
            return None, None if text is None else [""]
        state, owner = self._state, None
        prefix, _, rest = text.partition(":")
        if rest and prefix in state.sources and not file.parts(list(self._tables), [text]):
            owner, text = prefix, rest
        kinds = query.kinds or (None,)
        sources = {table.source for kind in kinds for table in state.tables(kind, query.source)}
        named = {
            (table.source.name, part.scope_name, part.scope)
            for part in file.parts_called(text)
            if (table := self._tables.get(part.kind)) is not None
            and table.source in sources
            and owner in (None, table.source.name)
        }
        if len(names := {f"{source}:{name}" for source, name, _ in named}) > 1:
            raise BadQuery("scope", f'"{text}" is ambiguous: it may be {some_of(sorted(names))}')
        if owner is not None and state.sources[owner] not in state.sources_named(query.source):
            raise BadQuery("scope", f'"{query.scope}" is not in the source {query.source}')
        for source, name, scope in named:
            state.sources[source].name_scope(scope, name)
        return (min(named)[0], sorted(scope for *_, scope in named)) if named else (owner, [text])

    def _read_feeds(
        self, file: Transaction, scopes: list[str] | None, ends: tuple[int, int]
    ) -> dict[tuple[str, str], _Course]:
        """Give the state every feed of the span, and tell how each fared."""
        parts = self._sources_of_parts(file, FEEDS, scopes and [*{"", *scopes}])
        latest: dict[tuple[str, str], tuple[int, FeedRecord]] = {}
        courses: defaultdict[tuple[str, str], _Course] = defaultdict(_Course)
        for part, name, time, record in file.records_during(list(parts), *ends, FeedRecord):
            course = courses[parts[part], name]
            course.follow(part, time, record)
            if scopes:
                course.marks.append((time, (part, name), record is not None))
            for end in (self._span.since, self._span.until):
                if time <= end:
                    course.mid_batch[end] = record is not None and record.mid_batch
            if record is not None:
                latest[parts[part], name] = time, record
        self._state.restore_feeds(latest.values())
        return courses

    def _read_outages(self, file: Transaction, ends: tuple[int, int]) -> None:
        parts = [part.id for part in file.parts(list(self._numbers[GAPS].values()), [""])]
        outage: tuple[int, str] | None = None
        for _, _, time, record in file.records_during(parts, *ends, GapRecord):
            if outage is not None:
                self._gaps.append((outage[0], time, None, outage[1]))
            outage = (time, record.reason) if record is not None and record.reason else None
        if outage is None and self._span.until > file.seen:
            outage = file.seen, unrecorded(file.seen)
        if outage is not None:
            self._gaps.append((outage[0], None, None, outage[1]))

    def gaps(self) -> tuple[Gap, ...]:
        """Too many end in one that covers all the rest."""
        gaps = sorted((gap for gap in self._gaps if gap[0] != gap[1]), key=lambda gap: (gap[0], gap[2] or ""))
        if len(gaps) > _MOST_GAPS:
            ends = [end for _, end, _, _ in gaps[_MOST_GAPS - 1 :]]
            last = None if None in ends else max(filter(None, ends))
            gaps[_MOST_GAPS - 1 :] = [(gaps[_MOST_GAPS - 1][0], last, None, f"{len(ends):,} more gaps")]
        return tuple(
            Gap(start=as_datetime(start), end=None if end is None else as_datetime(end), feed=feed, reason=reason)
            for start, end, feed, reason in gaps
        )

    def is_in_gap(self, time: int) -> bool:
        """For an end of the span."""
        lapses = (start <= time and (end is None or time < end) for start, end, _, _ in self._gaps)
        return time in self._mid_batch or any(lapses)

    def doubt(self, *reasons: str) -> None:
        for reason in reasons:
            self._doubts[reason if len(self._doubts) < _MOST_DOUBTS else "and more"] = None

    @property
    def incomplete(self) -> tuple[str, ...]:
        return tuple(self._doubts)

    def change(self, stored: Stored) -> PastChange:
        """Raises NotReady if it can't be decoded."""
        table, scope, name = self._tables[stored.kind], stored.scope, stored.name
        if stored.scope_name and table.source.scope_names.get(scope) != stored.scope_name:
            table.source.name_scope(scope, stored.scope_name)
        old, new = (raw and decode(table, scope, name, raw) for raw in (stored.before, stored.value))
        return PastChange(
            key=Key(table.source.name, table.kind.name, scope, name),
            scope_name=stored.scope_name or scope,
            type="found" if stored.after == EVER and old is None else _TYPES[stored.type],
            old=old,
            new=new,
            time=as_datetime(stored.time),
            after=as_datetime(stored.after) if stored.after else None,
            table=table,
        )

    def selects(self, change: PastChange) -> bool:
        """Whether its old or its new value is known to pass the filters."""
        if not self._selection.filters_values:
            return True
        self._state.as_of = change.time.timestamp()
        table, key = change.__table__, change.key
        verdicts = [
            self._selection.verdict(table, each, key.scope) for each in (change.new, change.old) if each is not None
        ]
        unknown = [each for each in verdicts if isinstance(each, Unknown)]
        for each in unknown:
            if each.refusal is not None:
                raise each.refusal
        if any(each is True for each in verdicts):
            return True
        self.doubt(*(f"{describe_key(table, key.scope, key.name)}: {each.reason}" for each in unknown))
        return False


def _within(query: Query, source: str | None, scope: str | None) -> Query:
    """Not by `attrs.evolve`, which would parse its filters again."""
    query = copy.copy(query)
    object.__setattr__(query, "source", source)
    object.__setattr__(query, "scope", scope)
    return query


def read_changes(file: Transaction, search: Search, query: Query, span: Span, limit: int) -> PastChanges:
    found, size = PastChanges(), 0
    if span.low < file.trimmed or span.since < file.begins:
        search.doubt(f"history begins at {format_time(file.begins / MICROSECONDS)}")
    most = _MOST_EXAMINED if query.looks_at_values else min(limit, _MOST_EXAMINED)
    low = max(span.low, file.trimmed)
    numbers = file.numbers(search.parts, query.name, low, span.high, most + 1, backwards=span.backwards)
    found.next = None
    for position, number in enumerate(numbers):
        if position == most or len(found) == limit or size >= PAGE_SIZE:
            found.next = page_token(span._replace(high=number) if span.backwards else span._replace(low=number - 1))
            break
        stored = file.change(number)
        try:
            change = search.change(stored)
        except NotReady as error:
            search.doubt(str(error))
            continue
        if search.selects(change):
            found.append(change)
            size += len(stored.before or b"") + len(stored.value or b"")
    found.since, found.until = as_datetime(max(span.since, file.begins)), as_datetime(span.until)
    found.gaps, found.incomplete, found.narrowed = search.gaps(), search.incomplete, search.narrowed
    return found
