"""`/v1/history` and `/v1/diff`. Each answer is read and encoded in one of history's threads."""

from typing import TYPE_CHECKING, Any

import attrs

from cachewatch.base import BadQuery
from cachewatch.cache import differences, served_entity

from ._entity_routes import FILTERS, read_filters
from ._routing import Parameters, Request, Response, Route, Served, json_response

if TYPE_CHECKING:
    from cachewatch.history import NetChange
    from cachewatch.reading import PastChange

_SPAN = (*FILTERS, "kind", "since", "until", "limit", "values")
_DEFAULT_LIMIT = 1000
_LARGEST_LIMIT = 10_000


def history_routes(served: Served) -> list[Route]:
    async def history(request: Request) -> Response:
        past = served.past
        parameters = request.query
        query, with_values = read_filters(parameters), _wants_values(parameters)
        if (order := parameters.one("order") or "oldest") not in ("oldest", "newest"):
            raise BadQuery("order", f"expected oldest or newest, got {order!r:.80}")

        def answer() -> Response:
            try:
                page = past.changes(query, *_span(parameters), order == "newest", parameters.one("continue") or None)
            except BadQuery as error:
                raise BadQuery("continue", error.problem) if error.parameter == "page" else error from None
            items = [_item(change, change.new, with_values) | {"time": change.time} for change in page]
            return json_response({**_envelope(page), "continue": page.next, "items": items})

        return await past.in_thread(answer)

    async def diff(request: Request) -> Response:
        past = served.past
        parameters = request.query
        query, with_values = read_filters(parameters), _wants_values(parameters)
        since, until, limit = _span(parameters)
        if since is None:
            raise BadQuery("since", "expected the moment to compare with, such as 90m")

        def answer() -> Response:
            net = past.net(query, since, until, limit)
            items = [
                _item(entry, entry.new if entry.between is None else entry.between, with_values)
                | {"first": entry.first, "last": entry.last, "count": entry.count}
                for entry in net.entries
            ]
            totals = {"stale": net.stale_since or net.stale_until, "counts": net.counts, "omitted": net.omitted}
            return json_response({**_envelope(net), **totals, "items": items})

        return await past.in_thread(answer)

    return [
        Route("GET", "/v1/history", history, parameters=(*_SPAN, "order", "continue")),
        Route("GET", "/v1/diff", diff, parameters=_SPAN),
    ]


def _span(parameters: Parameters) -> tuple[str | None, str | None, int]:
    limit = min(parameters.integer("limit", _DEFAULT_LIMIT, least=1), _LARGEST_LIMIT)
    return parameters.one("since"), parameters.one("until"), limit


def _wants_values(parameters: Parameters) -> bool:
    return parameters.one("values") is None or parameters.flag("values")


def _envelope(found: Any) -> dict[str, Any]:
    doubts = {"gaps": list(map(attrs.asdict, found.gaps)), "incomplete": found.incomplete, "narrowed": found.narrowed}
    return {"since": found.since, "until": found.until, **doubts}


def _item(change: "PastChange | NetChange", became: object, with_values: bool) -> dict[str, Any]:
    """`became` is the new value; or for what came and went, or changed back, one from in between."""
    table, key = change.__table__, change.key

    def served(value: object, *, plain: bool = False) -> Any:
        return None if value is None else served_entity(table, key.scope, key.name, value, plain=plain)["value"]

    both = change.old is not None and became is not None
    described = None if both else served(change.old if became is None else became, plain=True)
    return {
        **key._asdict(),
        "scope_name": change.scope_name,
        "type": change.type,
        "after": change.after,
        "changes": differences(table, change.old, became) if both else [],
        "cells": {} if described is None else table.kind.columns.brief(described, wide=True),
        **({"old": served(change.old), "new": served(change.new)} if with_values else {}),
    }
