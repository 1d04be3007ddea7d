"""What `cachewatch status MODEL` shows. It needs a cache, which the status of a daemon's fleet does without."""

import contextlib
from collections.abc import Iterable, Iterator
from datetime import datetime

import attrs
import msgspec

from cachewatch.base import BadQuery, NotReady, Stale
from cachewatch.cache import FeedState, describe_bad, natural_order
from cachewatch.juju import COLUMNS
from cachewatch.juju.model import Application, Machine, Unit
from cachewatch.juju.views import ModelData, ModelView, find_model, summarise
from cachewatch.reading import WaitTimeout

from .._client import Refused
from .._errors import BadUsage, CommandError
from .._local import LocalOrigin
from .._origin import Document, Origin, in_plain_words
from .._selector import Selector
from .._terminal import (
    Cell,
    Line,
    Styled,
    model_colour,
    note,
    past_banner,
    separated,
    shown_cells,
    stale_banner,
    trimmed_table,
)

_MOST_UNDECODABLE = 3
_PATIENCE = 5.0


async def _find(origin: LocalOrigin, selector: Selector) -> ModelData:
    assert selector.model is not None
    if (data := find_model(origin.state, selector.model, selector.source)) is None:
        doubts = origin.described_doubts(selector)
        caveat = f" (but this is STALE: {doubts[0]})" if doubts else ""
        raise BadUsage(await origin.no_such_model(selector.model) + caveat)
    return data


async def model_document(
    origin: Origin, local: LocalOrigin, selector: Selector, *, utc: bool, allow_stale: bool
) -> Document:
    """What `juju status` prints."""
    view = ModelView(local.engine, await _find(local, selector), fresh=False)
    if view.source not in local.files and not view.stale and not origin.at:
        await _read_afresh(local, view, is_copy=origin is not local)
    document = _trusted_status(view, utc=utc, allow_stale=allow_stale)
    if origin is not local:  # the copy of one model lacks its controller
        with contextlib.suppress(Refused, NotReady, BadQuery):
            for item in (await origin.page(Selector(kinds=("controller",), source=view.source)))["items"]:
                document["model"]["controller"] = item["value"]["name"]
    return document


async def _read_afresh(local: LocalOrigin, view: ModelView, *, is_copy: bool) -> None:
    """A daemon's reading of status may be a minute old, and our own first one may be yet to come."""
    if not is_copy:
        with contextlib.suppress(Stale):
            view.juju_status()
            return
    try:
        await local.cache.wait_for(lambda _: view.juju_status(), timeout=_PATIENCE)
    except WaitTimeout:
        note(f"no new reading of status came within {_PATIENCE:g}s")


def _trusted_status(view: ModelView, *, utc: bool, allow_stale: bool) -> Document:
    try:
        return view.juju_status(utc=utc)
    except Stale as error:
        if not allow_stale:
            raise CommandError(f"{in_plain_words(str(error))}; --allow-stale prints it anyway") from None
        note(in_plain_words(str(error)))
    return view.juju_status(utc=utc, allow_stale=True)


async def model_lines(origin: LocalOrigin, selector: Selector) -> list[Line]:
    data, doubts = await _find(origin, selector), origin.described_doubts(selector)
    banners = [past_banner(origin.at)] if origin.at else []
    if doubts:
        since = min(feed.not_live_since for feed in origin.doubts(selector))
        banners.append(stale_banner(origin.state.clock() - since, "; ".join(doubts)))
    warnings: list[Line] = [[Styled(text, "yellow")] for text in _concerns(data.feeds(origin.state), data.uuid)]
    return separated([[*banners, *warnings], _tables(data, bool(doubts), origin.at)])


def _concerns(feeds: Iterable[FeedState], model_uuid: str) -> Iterator[str]:
    """An entity that can't be decoded may be the failing one, so a model that looks green must name it."""
    for feed in feeds:
        if feed.warning:
            yield f"{feed}: {feed.warning}"
        bad = [
            (kind, name, why) for (kind, scope, name), why in feed.undecodable().items() if scope in (None, model_uuid)
        ]
        for kind, name, why in bad[:_MOST_UNDECODABLE]:
            yield f"{describe_bad((kind, None, name))} could not be decoded, and is missing or out of date: {why}"
        if len(bad) > _MOST_UNDECODABLE:
            yield f"nor could {len(bad) - _MOST_UNDECODABLE:,} more"


def _tables(data: ModelData, stale: bool, at: datetime | None) -> list[Line]:
    summary, model = attrs.asdict(summarise(data, stale)), data.model
    place = "/".join(filter(None, [model.cloud, model.cloud_region]))
    life = model.life if model.life != "alive" else None
    head: list[Cell] = [data.name, model_colour(summary), data.source.name, place, model.version or "", life or ""]
    machines = sorted(data.values(Machine), key=lambda machine: natural_order(machine.id))
    sections = [
        trimmed_table(["model", "status", "source", "cloud", "version", "life"], [head]),
        _application_lines(data, at),
        _unit_lines(data, at),
        _table("machine", [_cells("machine", each.id, each, at) for each in machines]),
    ]
    return separated(sections)


def _application_lines(data: ModelData, at: datetime | None) -> list[Line]:
    rows = []
    for application in data.values(Application):
        units = data.values(Unit, data.names_under(Unit, "application", application.name))
        active = sum(unit.workload_status.current == "active" for unit in units)
        derived = attrs.evolve(application, status=data.application_status(application))
        name, status, *rest = _cells("application", application.name, derived, at).items()
        rows.append(dict([name, status, ("Active", f"{active}/{len(units)}"), *rest]))
    return _table("app", rows)


def _unit_lines(data: ModelData, at: datetime | None) -> list[Line]:
    """Subordinates stand under their principals, and a star marks the leader, as in `juju status`."""
    names = data.rows(Unit)
    placed = [
        ((unit.principal, unit.name) if unit.principal in names else (unit.name,), unit) for unit in data.values(Unit)
    ]
    placed.sort(key=lambda each: [natural_order(name or "") for name in each[0]])
    rows = [_cells("unit", "  " * (len(path) - 1) + it.name + "*" * bool(it.leader), it, at) for path, it in placed]
    return _table("unit", rows)


def _cells(kind: str, name: str, entity: object, at: datetime | None) -> dict[str, Cell]:
    """No column shows config, so there is nothing to redact."""
    columns = COLUMNS[kind]
    return shown_cells(
        columns.describe()["columns"], columns.row(name, msgspec.to_builtins(entity, enc_hook=str)), at=at
    )


def _table(heading: str, rows: list[dict[str, Cell]]) -> list[Line]:
    return trimmed_table([heading, *list(rows[0])[1:]], [list(row.values()) for row in rows]) if rows else []
