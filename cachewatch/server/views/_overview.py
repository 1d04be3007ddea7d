"""The whole fleet: a tile for each Juju model and for each kind of the other sources; and the tiles of one source."""

import functools
import heapq
import math
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from cachewatch.base import BadQuery
from cachewatch.cache import (
    FeedState,
    Level,
    Partition,
    Row,
    SourceState,
    Table,
    bad_items,
    describe_bad,
    natural_order,
    reach_of,
)

from ._answers import Data, Look, Steps
from ._feeds import source_line
from ._rows import (
    WORST_FIRST,
    clip,
    colour_of,
    doubt_of,
    full_name,
    health_of,
    holds_jobs,
    is_bookkeeping,
    is_job,
    page_by_level,
    page_of,
    scope_label,
    tally,
    title_of,
    was_tallied,
)

_TILES_PER_PAGE = 24  # few enough that the other sources stay within reach
_KINDS_SHOWN = 12
_SOURCES_SHOWN = 8
_TROUBLES_SHOWN = 2
#: A first look at a very large fleet takes longer. It is then shown as far as it has come.
_PATIENCE = 0.15
_IN_MODELS = ("model", "application", "unit", "machine")

_name_order = functools.lru_cache(maxsize=2**14)(natural_order)


class _Model(NamedTuple):
    source: SourceState
    scope: str
    level: Level
    doubt: str | None


class _Budget:
    """For work that is done only once. What is already known is not held against it."""

    def __init__(self, look: Look) -> None:
        self.left = math.inf if look.is_past else _PATIENCE
        self.ran_out = False

    def allows(self) -> bool:
        self.ran_out |= self.left <= 0
        return self.left > 0


def overview(look: Look) -> Steps[Data]:
    sources = [source for _, source in sorted(look.state.sources.items())]
    models = defaultdict[Level, list[_Model]](list)
    budget, others = _Budget(look), []
    for source in sources:
        is_juju = holds_models(source)
        found = (yield from _models(look, source, budget)) if is_juju else []
        for model in found:
            models[model.level].append(model)
        tables = [] if is_juju else [table for _, table in sorted(source.tables.items())]
        if not found and (section := (yield from _kinds(look, source, tables, budget))):
            others.append(section)
    several = len({model.source.name for group in models.values() for model in group}) > 1
    yield
    lines = sorted(map(source_line, sources), key=lambda line: WORST_FIRST.index(line["level"]))
    is_counted = not look.is_past and doubt_of(list(look.state.not_live)) != "incomplete"
    return {
        "models": page_by_level(look, models, functools.partial(_model_tile, with_source=several), _TILES_PER_PAGE),
        "others": others,
        "sources": lines[:_SOURCES_SHOWN],
        "source_count": len(lines),
        "entities": sum(map(len, look.state.tables(None, None))) if is_counted else None,
        "unfinished": budget.ran_out,
    }


def source_tiles(look: Look, sources: list[SourceState]) -> Steps[Data]:
    """A page of the scopes of a source and of those that it carries, and a page of their kinds."""
    budget, kinds = _Budget(look), []
    scopes = defaultdict[Level, list[_Model | Data]](list)
    for source in sources:
        tables = [table for _, table in sorted(source.tables.items())]
        if holds_models(source):
            for model in (yield from _models(look, source, budget)):
                scopes[model.level].append(model)
        else:
            for scope in sorted({scope for table in tables for scope in table.partitions if scope}, key=_name_order):
                tile = yield from _scope_tile(look, source, scope, budget)
                scopes[tile["level"]].append(tile)
        for table in tables:
            kinds.append((yield from _kind_tile(look, table, budget)))
    kinds.sort(key=lambda tile: WORST_FIRST.index(tile["level"]))
    nouns = Counter(table.kind.columns.scope for source in sources for table in source.tables.values())

    def draw(each: _Model | Data) -> Data:
        return _model_tile(each, with_source=len(sources) > 1) if isinstance(each, _Model) else each

    return {
        "noun": f"{max(nouns, key=nouns.__getitem__, default='') or 'Scope'}s",
        "scopes": page_by_level(look, scopes, draw, _TILES_PER_PAGE),
        "kinds": page_of(look, kinds, dict, 2 * _TILES_PER_PAGE, "kinds"),
        "unfinished": budget.ran_out,
    }


def scope_tiles(look: Look, places: Iterable[tuple[SourceState, str]]) -> Steps[list[Data]]:
    """Each names its source, and is rated however long that takes."""
    tiles, budget = [], _Budget(look)
    budget.left = math.inf
    for source, scope in places:
        if holds_models(source):
            [model] = yield from _models(look, source, budget, only=scope)
            tiles.append(_model_tile(model, with_source=True))
        else:
            tile = yield from _scope_tile(look, source, scope, budget)
            tiles.append(tile | {"title": f"{source.name}:{tile['title']}"})
    return tiles


def holds_models(source: SourceState) -> bool:
    """Whether it is Juju's, with every kind that a model's colour rests on."""
    if not all(kind in source.tables for kind in _IN_MODELS):
        return False
    from cachewatch.juju.views import is_juju  # so that a daemon without Juju never loads it

    return is_juju(source)


def _model_feeds(source: SourceState, scope: str) -> list[FeedState]:
    near = source.feeds_near(scope)
    return [feed for feed in near if feed.has_kind({"unit"}) and not feed.discovers and feed.may_share(scope)]


def _models(look: Look, source: SourceState, budget: _Budget, only: str | None = None) -> Steps[list[_Model]]:
    """One whose feed has delivered nothing has a tile too: it must not look as if it did not exist."""
    from cachewatch.juju.views import UNIT_TROUBLES, ModelData

    lagging = [feed for feed in look.state.not_live if feed.source is source]
    scopes = {scope for kind in _IN_MODELS for scope in source.tables[kind].partitions}
    scopes.update(feed.scope for feed in lagging if feed.scope and not feed.readable)
    models, units = [], source.tables["unit"]
    for scope in sorted(scopes, key=lambda scope: _name_order(source.name_or_id(scope))) if only is None else [only]:
        doubt = doubt_of(_model_feeds(source, scope)) if lagging else None
        level: Level = "unknown"
        partition = units.partitions.get(scope)
        is_new = partition is not None and not partition.has_counts(UNIT_TROUBLES.index.name)
        if doubt != "incomplete" and is_new and not budget.allows():
            doubt = "checking"
        elif doubt != "incomplete":
            began = time.perf_counter()
            level = ModelData(source, scope).troubles().colour()
            budget.left -= is_new * (time.perf_counter() - began)
            if level == "green" and _undecodable(source, _IN_MODELS, scope):
                level = "unknown"
        models.append(_Model(source, scope, level, doubt))
        if look.is_due():
            yield
    return models


def _undecodable(source: SourceState, kinds: Collection[str], scope: str | None = None) -> str:
    """Says so if an item of these kinds could not be read, since that one may be failing."""
    keys = bad_items(source, source.troubled, scope) if source.has_bad_items() else []
    named = (describe_bad((kind, None, name)) for kind, _, name in keys if kind is None or kind in kinds)
    return next((f"Cannot read {clip(each, 200)}" for each in named), "")


def _model_tile(model: _Model, *, with_source: bool) -> Data:
    from cachewatch.juju.views import CONTAINER_COUNT, ModelData

    source, scope = model.source, model.scope
    title = (f"{source.name}:" if with_source else "") + scope_label(source, scope)
    tile = {"title": title, "source": source.name, "scope": scope, "level": model.level, "doubt": model.doubt}
    if model.doubt == "checking":
        return tile
    if model.doubt == "incomplete":
        return tile | {"note": _waiting(_model_feeds(source, scope))}
    data = ModelData(source, scope)
    try:
        said, containers = data.troubles().messages(), data.tally(CONTAINER_COUNT)
    except BadQuery:  # the source went between two slices
        return tile
    apps, units, machines = (len(source.rows(kind, scope)) for kind in _IN_MODELS[1:])
    worst = heapq.nsmallest(_TROUBLES_SHOWN, said, key=lambda each: each.status == "blocked")
    counts = {"app": apps, "unit": units, "machine": machines - containers, "container": containers}
    return tile | {
        "troubles": [
            {
                "title": clip(full_name("machine", each.agent), 120),
                "status": clip(each.status, 80),
                "reason": clip(each.message, 200),
            }
            for each in worst
        ],
        "more": len(said) - len(worst),
        "counts": {noun: count for noun, count in counts.items() if count or noun != "container"},
        "note": _undecodable(source, _IN_MODELS, scope),
    }


def _waiting(feeds: list[FeedState]) -> str:
    feed = next((feed for feed in feeds if not feed.readable), None)
    return "" if feed is None else clip(feed.error or f"Its feed is {feed.status}", 200)


def _kinds(look: Look, source: SourceState, tables: list[Table], budget: _Budget) -> Steps[Data | None]:
    """A source that has yet to tell of its kinds or models has a tile of its own, so that it does not vanish."""
    tiles, has_jobs = [], bool(look.served.job_views) and holds_jobs(source)
    for table in tables:
        tile = yield from _kind_tile(look, table, budget)
        if has_jobs and is_job(table):
            title = "Jobs under way" if is_bookkeeping(table) else "Finished jobs"
            counts = tile["counts"] and {"job": tile["counts"]["entity"]}
            tiles.append(tile | {"title": title, "view": "jobs", "counts": counts})
        elif not (has_jobs and is_bookkeeping(table)):
            tiles.append(tile)
    feeds = [feed for feed in source.feeds.values() if not feed.only_patches]
    if not tiles and not source.carried() and (note := _waiting(feeds)):
        tile = {"title": source.name, "source": source.name, "level": "unknown", "doubt": "incomplete"}
        tiles.append(tile | {"note": note})
    if not tiles or not (source.feeds or any(source.tables.values())):
        return None
    tiles.sort(key=lambda tile: WORST_FIRST.index(tile["level"]))
    rest = (
        f"All {len(tiles):,} kinds" if len(tiles) > _KINDS_SHOWN else "Namespaces" if _is_cluster(source) else "Browse"
    )
    return {"source": source.name, "tiles": tiles[:_KINDS_SHOWN], "rest": rest}


def _is_cluster(source: SourceState) -> bool:
    return any(table.kind.origin == "kubernetes" for table in source.tables.values())


def _kind_tile(look: Look, table: Table, budget: _Budget) -> Steps[Data]:
    source = table.source
    feeds = [feed for feed in look.state.not_live if feed.source is source and feed.may_bring(table)]
    partitions = [table.partitions[scope] for scope in table.sorted_scopes()]
    tile = yield from _tile(look, source, partitions, feeds, _undecodable(source, table.kind.names), budget)
    narrowed = clip("; ".join(reach_of(table).notes(None)), 200)
    return tile | {"title": table.kind.name, "kind": table.kind.name, "note": tile["note"] or narrowed}


def _scope_tile(look: Look, source: SourceState, scope: str, budget: _Budget) -> Steps[Data]:
    """Of a scope that is no model."""
    near = source.feeds_near(scope) if look.state.not_live else []
    feeds = [feed for feed in near if not feed.only_patches and feed.may_share(scope)]
    tile = yield from _tile(
        look, source, source.partitions_in(scope), feeds, _undecodable(source, source.tables, scope), budget
    )
    troubles = [each | {"in": ""} for each in tile["troubles"]]
    return tile | {"title": scope_label(source, scope), "scope": scope, "troubles": troubles}


def _tile(
    look: Look, source: SourceState, partitions: list[Partition], feeds: list[FeedState], unread: str, budget: _Budget
) -> Steps[Data]:
    doubt, troubled, counts = doubt_of(feeds), list[Row](), Counter[Level]()
    for partition in partitions:
        if not (yield from _rate(look, partition, budget)):
            doubt = doubt or "checking"
            continue
        found = yield from tally(look, partition)
        counts += found.counts
        troubled += filter(None, map(partition.rows.get, found.troubled))
        if look.is_due():
            yield
    worst = heapq.nsmallest(_TROUBLES_SHOWN, troubled, key=lambda row: health_of(row).level != "red")
    noun = "object" if _is_cluster(source) else "entity"
    return {
        "source": source.name,
        "level": colour_of({**counts, "unknown": 1} if unread or doubt in ("incomplete", "checking") else counts),
        "doubt": doubt,
        "troubles": [
            {"title": title_of(row), "in": scope_label(source, row.partition.scope), **health_of(row)._asdict()}
            for row in worst
        ],
        "more": counts["red"] + counts["yellow"] - len(worst),
        "counts": {} if doubt == "checking" or (doubt == "incomplete" and not counts) else {noun: counts.total()},
        "note": _waiting(feeds) or unread,
    }


def _rate(look: Look, partition: Partition, budget: _Budget) -> Steps[bool]:
    """Work out the health of those that lack it, and say whether the budget lasted."""
    if was_tallied(partition):  # or a kind that changes fast would be "checking" for ever
        return True
    for row in [row for row in partition.rows.values() if row.health is None]:
        if not budget.allows():
            return False
        began = time.perf_counter()
        health_of(row)
        budget.left -= time.perf_counter() - began
        if look.is_due():
            yield
    return True
