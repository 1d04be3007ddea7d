"""One model as `juju status` prints it, and why that may not be so."""

from functools import cache
from typing import Any

from cachewatch.base import Stale, some_of
from cachewatch.cache import State
from cachewatch.juju.status import render_status, unread_entities

from ._data import ModelData


def juju_status(state: State, data: ModelData, *, utc: bool, allow_stale: bool) -> dict[str, Any]:
    if not allow_stale and (doubt := status_doubt(state, data)):
        raise Stale(doubt)
    return render_status(data.model, data.controller(), cache(data.values), utc=utc)


def status_doubt(state: State, data: ModelData) -> str | None:
    freshness = data.freshness(state)
    if freshness.stale:
        return f"{data.name} is stale: {some_of(feed.describe() for feed in freshness.lagging)}"
    reasons = list(freshness.incomplete)
    if unread := some_of(unread_entities(data.model, data.values), 3):
        reasons.append(f"Juju's status has not been read for {unread}")
    if (reading := data.source.readings.get(data.uuid)) and reading.problem:
        reasons.append(f"its status could not be read: {reading.problem}")
    return f"{data.name} is partly unknown: {some_of(reasons, 3)}" if reasons else None
