"""Search: the entities that match every word, and an expression if one follows, with exact matches first."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import attrs

from cachewatch.base import BadQuery, some_of
from cachewatch.cache import (
    CelTest,
    Level,
    Partition,
    Query,
    Row,
    Selection,
    SourceState,
    Table,
    Unknown,
    describe_key,
    narrowing,
    natural_order,
    selection_doubts,
)
from cachewatch.history import PastState

from ._answers import Data, Look, Steps
from ._rows import (
    JOB_WORDS,
    WORST_FIRST,
    chosen_level,
    clip,
    entity_row,
    health_of,
    is_bookkeeping,
    is_job,
    page_of,
    scope_label,
    shown_row,
    shown_rows,
)

_MOST_WORDS = 64
_MOST_LISTED = 2000
_SCOPES_SHOWN = 8
_GAPS_SHOWN = 5
#: With more entities than this, exact names are given first, and the tab then asks for the rest.
_MOST_AT_ONCE = 20_000
#: The past has to be loaded to be searched.
_MOST_LOADED = 200_000
_LONGEST_KEPT_TEXT = 2000

# What a word scores, by what it is of the entity.
_NAME = 10_000
_ADDRESS = 100
_PLACE = 20  # its kind or scope
_STEM = 15  # as "web" is of "web/0"
_WHOLE = 10  # a whole word of its text
_START, _PART = 5, 3  # of its name

_OPERATOR = re.compile(r"==|!=|&&|\|\||[\w)\]]\s*[<>]=?\s*[-\w\"']|\w\(|(?:^|\s)![\w(]|\sin\s*\[|[\"']\s+in\s")
_LEADING_WORDS = re.compile(r"(?:[\w./:=-]++(?<![=-])\s++(?=[\w\"'(]|!(?!=))(?!in\b))*+")
_POSITION = re.compile(r"line 1, column (\d+): ")


class _PlaceMatch(NamedTuple):
    """What a partition's kind and scope make of the words."""

    #: Those that each entity must still match.
    unmet: list[str]
    #: Those that are just its kind or scope.
    exact: list[str]


def _words(text: str) -> list[str]:
    words = list(dict.fromkeys(filter(None, (word.strip("\"'") for word in text.lower().split()))))
    if len(words) > _MOST_WORDS:
        raise BadQuery("q", f"a search has at most {_MOST_WORDS} words")
    return words


def _names_kind(word: str, table: Table) -> bool:
    """Both kinds of job record go by "job"."""
    names = {*table.kind.names, "job"} if is_job(table) else table.kind.names
    return any(word.removesuffix("s") == name.lower().removesuffix("s") for name in names)


def _text_of(row: Row) -> str:
    """All that is searched but its name and place. It comes from the redacted value, so no secret can be guessed."""
    if row.text is not None:
        return row.text
    table, shown = row.partition.table, row.partition.table.redacted(row.value)
    kind, data = table.kind, table.encoded(row.value)
    _, status, reason = kind.columns.rate(data)
    parts = [status, reason, *kind.columns.brief(data, wide=True).values(), *kind.__addresses__(shown)]
    parts += [f"{key}={value}" for key, value in kind.labels(shown).items()]
    parts += [JOB_WORDS.get(status, "")] if is_job(table) else []
    text = " ".join(parts).lower()
    if shown is row.value and len(text) <= _LONGEST_KEPT_TEXT:  # what is revealed may change
        row.text = text
    return text


def _is_address(word: str, row: Row) -> int:
    """Of a unit and the machine that it is on, the one that has no other address comes first."""
    addresses = {each.lower() for each in row.partition.table.kind.__addresses__(row.value)}
    return _ADDRESS + (len(addresses) == 1) if word in addresses else 0


@attrs.define
class _Search:
    look: Look
    text: str
    words: list[str]
    #: With an expression, only these tables are searched.
    tests: dict[Table, Selection] | None = None
    found: defaultdict[int, list[Row]] = attrs.Factory(lambda: defaultdict(list))  # by score
    #: Of all that match, if a level was chosen.
    levels: Counter[Level] = attrs.Factory(Counter)
    gaps: list[str] = attrs.Factory(list)
    untested: int = 0
    why_untested: str = ""
    show: str | None = attrs.field(init=False)
    _kind_words: dict[Table, list[str]] = attrs.Factory(dict)

    @show.default
    def _chosen_level(self) -> str | None:
        return chosen_level(self.look)

    def kind_words(self, table: Table) -> list[str]:
        if table not in self._kind_words:
            self._kind_words[table] = [word for word in self.words if _names_kind(word, table)]
        return self._kind_words[table]

    def tables(self) -> list[Table]:
        every = self.look.state.tables(None, None) if self.tests is None else self.tests
        return [table for table in every if self.kind_words(table) or is_job(table) or not is_bookkeeping(table)]

    def in_scope(self, source: SourceState, scope: str) -> _PlaceMatch:
        name = source.name_or_id(scope).lower()
        whole = f"{source.name.lower()}:{name}"
        exact = [word for word in self.words if word in (scope, name, name.rpartition("/")[2], whole)]
        return _PlaceMatch([word for word in self.words if word not in whole and word not in exact], exact)

    def place(self, partition: Partition) -> _PlaceMatch:
        unmet, exact = self.in_scope(partition.table.source, partition.scope)
        kinds = self.kind_words(partition.table)
        return _PlaceMatch([word for word in unmet if word not in kinds], exact + kinds)

    def partitions(self) -> Steps[list[Partition]]:
        partitions: list[Partition] = []
        for table in self.tables():
            partitions += table.partitions.values()
            yield
        return partitions

    def by_name(self) -> Steps[None]:
        """It needs no look at the other entities."""
        names = {self.text, *self.text.split(), *self.words}
        for partition in (yield from self.partitions()):
            if rows := [row for name in names if (row := shown_row(partition, name))]:
                yield from self.scan(rows, self.place(partition))
            if self.look.is_due():
                yield

    def everything(self) -> Steps[None]:
        """The partitions that the words point to come first, in case it cannot get to all."""
        places = []
        for partition in (yield from self.partitions()):
            places.append((self.place(partition), partition))
            if self.look.is_due():
                yield
        places.sort(key=lambda each: -len(each[0].exact))
        room = _MOST_LOADED if self.look.is_past else math.inf
        for place, partition in places:
            if room <= 0:
                self.gaps.append(f"all but {_MOST_LOADED:,} entities of the past; name a kind, model or namespace")
                break
            room -= len(rows := shown_rows(partition))
            yield from self.scan(rows, place)

    def scan(self, rows: list[Row], place: _PlaceMatch) -> Steps[None]:
        quick = rows[0].partition.table.kind.__search_text__ if rows else None
        for position, row in enumerate(rows):
            text = f" {row.name} {quick(row.value) if quick else _text_of(row)} ".lower()
            for word in place.unmet:
                if word not in text:
                    is_slow = not quick
                    break
            else:
                is_slow = True
                if self.passes(row):
                    self.found[self.score(row, text, place)].append(row)
            if (is_slow or not position % 256) and self.look.is_due():
                yield

    def passes(self, row: Row) -> bool:
        if self.tests is not None:
            table, scope = row.partition.table, row.partition.scope
            verdict = (selection := self.tests[table]).verdict(table, row.value, scope)
            if isinstance(verdict, Unknown) and not selection.warnings:
                self.untested += 1
                self.why_untested = self.why_untested or f"{describe_key(table, scope, row.name)}: {verdict.reason}"
            if verdict is not True:
                return False
        if self.show:
            self.levels[level := health_of(row).level] += 1
            return level == self.show
        return True

    def score(self, row: Row, text: str, place: _PlaceMatch) -> int:
        name = row.name.lower()
        score = _NAME if name == self.text.lower() else 0
        for word in self.words:
            if word == name:
                score += _NAME
            elif word in place.exact:
                score += _PLACE
            elif name.startswith(f"{word}/"):
                score += _STEM
            elif text.find(f" {word} ", len(name)) >= 0:
                score += _is_address(word, row) or _WHOLE
            elif word in name:
                score += _START if name.startswith(word) else _PART
        return score

    def best(self) -> Steps[list[tuple[int, Row]]]:
        """Among equals the worst off come first, and then the latest jobs."""
        ranked: list[tuple[tuple[object, ...], int, Row]] = []
        for score in sorted(self.found, reverse=True):
            for row in self.found[score][: _MOST_LISTED - len(ranked)]:
                table, level = row.partition.table, WORST_FIRST.index(health_of(row).level)
                age = -table.kind.encode(row.value).get("version", 0) if is_job(table) else 0
                ranked.append(((-score, level, age, natural_order(row.name), row.key), score, row))
                if self.look.is_due():
                    yield
        return [(score, row) for _, score, row in sorted(ranked, key=lambda each: each[0])]

    def scopes(self) -> Steps[list[Data]]:
        """The models and namespaces that match."""
        found = []
        for source in list(self.look.state.sources.values()) if self.tests is None and not self.show else ():
            for scope in {scope for table in source.tables.values() for scope in table.partitions if scope}:
                if not (place := self.in_scope(source, scope)).unmet:
                    title = scope_label(source, scope)
                    item = {"source": source.name, "scope": scope, "title": title, "exact": place.exact == self.words}
                    found.append(((not item["exact"], natural_order(title), source.name), item))
                if self.look.is_due():
                    yield
        return [item for _, item in sorted(found, key=lambda each: each[0])]

    def choose_tables(self, test: CelTest) -> Steps[dict[Table, Selection]]:
        """Those of the kinds that the words name, or else all, less those that can't have the expression's fields."""
        tables = self.tables()
        chosen, problems = {}, []
        for table in [table for table in tables if self.kind_words(table)] or tables:
            try:
                if not table.dropped:
                    chosen[table] = Selection(self.look.state, Query(table.kind.name, table.source.name, expr=[test]))
            except BadQuery as error:
                problems.append(f"{table.kind.name}: {error.problem}")
            yield
        if not any(table.partitions and not selection.warnings for table, selection in chosen.items()):
            doubts = [warning for selection in chosen.values() for warning in selection.warnings]
            if problems and not doubts:
                raise BadQuery("expr", min(problems, key=lambda problem: ("did you mean" not in problem, len(problem))))
            self.gaps += doubts[:1] + [problem for problem in problems if "did you mean" in problem][:1]
        return chosen


async def search(look: Look) -> Data:
    """What looks like an expression but is none may be a pasted message, so it is then searched for as words."""
    text = (look.text("q") or "").strip()
    work, mistake = _Search(look, text, []), None
    if _OPERATOR.search(text):
        start = next(_LEADING_WORDS.finditer(text)).end()
        try:
            work.words, test = _words(text[:start]), CelTest(text[start:])
            await look.engine.learn(Query(expr=[test]))
            work.tests = await look.read(work.choose_tables(test))
        except BadQuery as error:
            mistake = _mistake(text[start:], error.problem)
    if work.tests is None:
        work = _Search(look, text, _words(text))
    return await look.read(_answer(work)) | {"mistake": mistake}


def _mistake(expression: str, problem: str) -> Data:
    position = _POSITION.match(problem)
    column = position and int(position[1]) - 1
    return {"expression": expression, "column": column, "problem": clip(_POSITION.sub("", problem), 1000)}


def _answer(work: _Search) -> Steps[Data]:
    look, is_empty = work.look, not work.words and work.tests is None
    is_large = look.is_past or sum(map(len, work.tables())) > _MOST_AT_ONCE
    is_partial = is_large and not is_empty and not look.text("all")
    if not is_empty:
        yield from work.by_name() if is_partial else work.everything()
    ranked = yield from work.best()
    scopes = [] if is_empty else (yield from work.scopes())
    total = sum(map(len, work.found.values()))
    is_counted = work.show or total == len(ranked)
    counts = work.levels if work.show else Counter(health_of(row).level for _, row in ranked)
    return page_of(look, ranked, lambda each: entity_row(each[1])) | {
        "matches": total,
        "counts": counts if is_counted else None,
        "partial": is_partial,
        "best": _to_open(scopes, ranked),
        "scopes": scopes[:_SCOPES_SHOWN],
        "scope_count": len(scopes),
        "untested": work.untested and {"count": work.untested, "why": clip(work.why_untested)},
        **_unsearched(work),
    }


def _to_open(scopes: list[Data], ranked: list[tuple[int, Row]]) -> Data | None:
    """An entity's key, or a scope."""
    if ranked and not (scopes and (scopes[0]["exact"] or ranked[0][0] < _ADDRESS)):
        return ranked[0][1].key._asdict() | {"exact": ranked[0][0] >= _NAME}
    return scopes[0] if scopes else None


def _unsearched(work: _Search) -> Data:
    """`gaps` is what could not be looked at, and `narrowed` what is left out on purpose."""
    state = work.look.state
    selection = Selection(state, Query())
    missing = sorted(feed.describe() for feed in state.not_live if not (feed.readable or feed.only_patches))
    gaps = [*missing, *selection_doubts(selection)]
    gaps.sort(key=lambda gap: -sum(word in gap.lower() for word in work.words))
    narrowed: Iterable[str] = narrowing(selection)
    if isinstance(state, PastState) and (kinds := state.not_kept((), None)):
        narrowed = [f"history leaves out {some_of(kinds)}", *narrowed]
    gaps = work.gaps + gaps
    return {
        "gaps": [clip(gap) for gap in gaps[:_GAPS_SHOWN]],
        "more_gaps": max(len(gaps) - _GAPS_SHOWN, 0),
        "narrowed": clip(some_of(narrowed, 2)),
    }
