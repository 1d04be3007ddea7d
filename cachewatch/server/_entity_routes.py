"""The routes that read the cache and its history, and the ways to Juju's views and Kubernetes' API."""

import functools
from typing import TYPE_CHECKING, Any

import attrs
import msgspec
import trio

from cachewatch.base import BadQuery, ConfigError, encode_json, page_token, parse_duration, read_page_token
from cachewatch.cache import (
    JUST_FETCHED,
    Key,
    Query,
    ask_for_reading,
    differences,
    is_reachable,
    layouts,
    reach_of,
    served_entity,
    served_row,
)
from cachewatch.pipeline import Engine
from cachewatch.reading import engine_of
from cachewatch.replication import JSON_LINES, MSGPACK, Publisher

from ._long_lists import rows_response
from ._routing import (
    Handler,
    HTTPError,
    Parameters,
    Permission,
    Request,
    Response,
    Route,
    Send,
    Served,
    json_response,
    moment_of,
)

if TYPE_CHECKING:
    from cachewatch.history import NetChange
    from cachewatch.reading import PastChange

_FILTERS = ("source", "scope", "name", "labels", "where", "expr")
_SPAN = (*_FILTERS, "kind", "since", "until", "limit", "values")

_DEFAULT_LIMIT = 1000
_LARGEST_PAGE = 100_000
_MOST_CHANGES = 10_000
_FRESH = {"stale": False, "incomplete": (), "narrowed": ()}

_SHORTEST_HEARTBEAT = 0.05
_LONGEST_HEARTBEAT = 300.0


def _read_filters(parameters: Parameters, kind: str | None = None) -> Query:
    """The query that the `_FILTERS` parameters stand for, with `kind` if the path names none."""
    one, every = parameters.one, parameters.all
    kinds = kind or [each for text in every("kind") for each in text.split(",")]
    return Query(kinds, one("source"), one("scope"), one("name"), one("labels"), every("where"), expr=every("expr"))


def entity_routes(served: Served) -> list[Route]:
    engine = served.engine

    async def entities(request: Request) -> Response:
        kind, parameters = request.arguments["kind"], request.query
        if (response := _look_up(engine, kind, parameters)) is not None:
            return response
        async with served.as_asked(request) as cache:
            page = await engine_of(cache).page(
                _read_filters(parameters, kind),
                after=_decode_position(parameters.one("continue")),
                limit=min(parameters.integer("limit", _DEFAULT_LIMIT, least=1), _LARGEST_PAGE),
                fresh=parameters.flag("fresh"),
            )
        with_rows = parameters.flag("rows")
        envelope = {
            **moment_of(engine_of(cache)),
            "revision": engine_of(cache).quote_revision(page.revision),
            "stale": page.freshness.stale,
            "incomplete": page.freshness.incomplete,
            **({"warnings": page.warnings} if page.warnings else {}),
            "narrowed": page.freshness.narrowed,
            **({"tables": layouts(page.rows)} if with_rows else {}),
            "total": page.total,
            "continue": page_token(page.rows[-1].key) if page.more else None,
        }
        start = encode_json(envelope)[:-1] + b',"items":['
        return rows_response(served, start, page.rows, lambda row: encode_json(served_row(row, with_cells=with_rows)))

    async def schema(request: Request) -> Response:
        state, kind = engine.state, request.arguments["kind"]
        with state.lock:
            tables = [table for table in state.tables(kind, request.query.one("source")) if table.kind.has_schema]
            if len(tables) != 1:
                raise HTTPError(404, "not_found", f"{len(tables)} sources have a schema for {kind!r:.80}")
            learnt = state.schemas.renew(tables[0].source.name, tables[0].kind.name, state.clock() - JUST_FETCHED)
        await engine.until(lambda: not (learnt.fetching and is_reachable(tables[0])))
        if learnt.schema is None:
            raise HTTPError(404, "not_found", f"the upstream gave no schema for {kind!r:.80}")
        return Response(msgspec.json.encode(learnt.schema))

    async def readings(request: Request) -> Response:
        if not request.header("content-type").startswith("application/json"):  # which no foreign web page can send
            raise HTTPError(415, "bad_body", "expected the type application/json")
        try:
            wanted = msgspec.convert(await request.read_json(), list[tuple[str, str]])
        except msgspec.ValidationError as error:
            raise HTTPError(400, "bad_body", f"expected a list of [source, scope]: {error}") from None
        with engine.state.lock:
            for name, scope in wanted:
                if (source := engine.state.sources.get(name)) is not None:
                    ask_for_reading(source, scope)
        return Response(b"{}\n", 202)

    return [
        Route("POST", "/v1/readings", readings, access=Permission.READ),
        Route("GET", "/v1/schemas/{kind}", schema, parameters=("source",)),
        Route(
            "GET", "/v1/entities/{kind}", entities, parameters=(*_FILTERS, "at", "limit", "continue", "fresh", "rows")
        ),
    ]


def _look_up(engine: Engine, kind: str, parameters: Parameters) -> Response | None:
    """One entity by its exact key while every feed is live needs no query. None if this is not such a case."""
    scope, name, source = parameters.one("scope"), parameters.one("name"), parameters.one("source")
    if not scope or name is None or len(parameters) != (2 if source is None else 3):
        return None
    state = engine.state
    with state.lock:
        tables = () if state.not_live else state.tables(kind, source)
        if len(tables) != 1 or (partition := tables[0].partitions.get(scope)) is None:
            return None
        if tables[0].source.has_bad_items() or not reach_of(tables[0]).is_whole:
            return None
        items = [served_row(partition.rows[name])] if name in partition.rows else []
        revision = engine.quote_revision(state.revision)
    return json_response({"revision": revision, **_FRESH, "total": len(items), "continue": None, "items": items})


def _decode_position(text: str | None) -> Key | None:
    """The last key that was given out."""
    if not text:
        return None
    if (parts := read_page_token(text, tuple[str, str, str, str])) is None:
        raise BadQuery("continue", "expected the `continue` value of the previous page")
    return Key(*parts)


def watch_routes(served: Served) -> list[Route]:
    async def watch(request: Request) -> Response:
        parameters = request.query
        binary = "msgpack" in request.header("accept")
        query = _read_filters(parameters)
        await served.engine.learn(query)
        async with served.as_asked(request, load=query) as cache:
            is_past = cache is not served.cache
            publisher = Publisher(engine_of(cache)) if is_past else served.publisher
            stream = publisher.open(
                query,
                since=parameters.one("since") or None,
                heartbeat=_heartbeat(parameters.one("heartbeat") or "10s"),
                binary=binary,
                packed=parameters.all("packed"),
            )

        async def send_state(send: Send) -> None:
            async def end(until: float) -> None:
                nursery.cancel_scope.cancel()  # the past has no news
                await trio.lowlevel.checkpoint()

            async with trio.open_nursery() as nursery:
                nursery.start_soon(publisher.run)
                await stream.run(send, end)

        return Response(
            content_type=MSGPACK if binary else JSON_LINES,
            headers=[("X-Accel-Buffering", "no")],  # or nginx holds the stream back
            stream=send_state if is_past else functools.partial(publisher.serve, stream),
            finite=is_past,
        )

    return [Route("GET", "/v1/watch", watch, parameters=(*_FILTERS, "kind", "at", "since", "heartbeat", "packed"))]


def _heartbeat(text: str) -> float:
    try:
        seconds = parse_duration(text, "heartbeat")
    except ConfigError as error:
        raise BadQuery("heartbeat", error.problem) from None
    if not _SHORTEST_HEARTBEAT <= seconds <= _LONGEST_HEARTBEAT:
        raise BadQuery("heartbeat", f"expected 50ms to 5m, got {text!r:.80}")
    return seconds


def kubernetes_routes(served: Served) -> list[Route]:
    @functools.cache
    def handler() -> Handler:
        from .kubernetes import KubernetesAPI  # so that a daemon which is not asked never loads it

        return KubernetesAPI(served).handle

    async def answer(request: Request) -> Response:
        return await handler()(request)

    return [Route("*", "/k8s/{source}/{path...}", answer, parameters=None, access=Permission.OWN)]


def juju_routes(served: Served) -> list[Route]:
    async def answer(request: Request) -> Response:
        from ._juju_routes import report, summaries  # so that a daemon without Juju never loads it

        if request.path == "/v1/report":
            return await report(served.engine, request)
        async with served.as_asked(request) as cache:
            return await summaries(engine_of(cache), request)

    return [
        Route("GET", "/v1/summaries", answer, parameters=("source", "scope", "user", "fresh", "at")),
        Route("GET", "/v1/report", answer, parameters=("source", "scope", "fresh")),
    ]


def history_routes(served: Served) -> list[Route]:
    """Each answer is read and encoded in one of history's threads."""

    async def history(request: Request) -> Response:
        past = served.past
        parameters = request.query
        query, with_values = _read_filters(parameters), _wants_values(parameters)
        if (order := parameters.one("order") or "oldest") not in ("oldest", "newest"):
            raise BadQuery("order", f"expected oldest or newest, got {order!r:.80}")

        def answer() -> Response:
            try:
                page = past.changes(query, *_span(parameters), order == "newest", parameters.one("continue") or None)
            except BadQuery as error:
                raise BadQuery("continue", error.problem) if error.parameter == "page" else error from None
            items = [_change_item(change, change.new, with_values) | {"time": change.time} for change in page]
            return json_response({**_span_envelope(page), "continue": page.next, "items": items})

        return await past.in_thread(answer)

    async def diff(request: Request) -> Response:
        past = served.past
        parameters = request.query
        query, with_values = _read_filters(parameters), _wants_values(parameters)
        since, until, limit = _span(parameters)
        if since is None:
            raise BadQuery("since", "expected the moment to compare with, such as 90m")

        def answer() -> Response:
            net = past.net(query, since, until, limit)
            items = [
                _change_item(entry, entry.new if entry.between is None else entry.between, with_values)
                | {"first": entry.first, "last": entry.last, "count": entry.count}
                for entry in net.entries
            ]
            totals = {"stale": net.stale_since or net.stale_until, "counts": net.counts, "omitted": net.omitted}
            return json_response({**_span_envelope(net), **totals, "items": items})

        return await past.in_thread(answer)

    return [
        Route("GET", "/v1/history", history, parameters=(*_SPAN, "order", "continue")),
        Route("GET", "/v1/diff", diff, parameters=_SPAN),
    ]


def _span(parameters: Parameters) -> tuple[str | None, str | None, int]:
    limit = min(parameters.integer("limit", _DEFAULT_LIMIT, least=1), _MOST_CHANGES)
    return parameters.one("since"), parameters.one("until"), limit


def _wants_values(parameters: Parameters) -> bool:
    return parameters.one("values") is None or parameters.flag("values")


def _span_envelope(found: Any) -> dict[str, Any]:
    doubts = {"gaps": list(map(attrs.asdict, found.gaps)), "incomplete": found.incomplete, "narrowed": found.narrowed}
    return {"since": found.since, "until": found.until, **doubts}


def _change_item(change: "PastChange | NetChange", became: object, with_values: bool) -> dict[str, Any]:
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
