"""`/v1/watch`."""

import functools

from cachewatch.cache import BadQuery, ConfigError, parse_duration
from cachewatch.replication import JSON_LINES, MSGPACK, Publisher

from ._context import Context
from ._entities import FILTERS, read_filters
from ._messages import Request, Response
from ._router import Route

_SHORTEST_HEARTBEAT = 0.05
_LONGEST_HEARTBEAT = 300.0


def watch_routes(context: Context) -> list[Route]:
    publisher = Publisher(context.engine)
    context.nursery.start_soon(publisher.run)

    async def watch(request: Request) -> Response:
        parameters = request.query
        kinds = [kind for text in parameters.all("kind") for kind in text.split(",")]
        binary = "msgpack" in request.header("accept")
        stream = publisher.open(
            read_filters(parameters, kinds),
            since=parameters.one("since") or None,
            heartbeat=_heartbeat(parameters.one("heartbeat") or "10s"),
            binary=binary,
            packed=parameters.all("packed"),
        )
        return Response(
            content_type=MSGPACK if binary else JSON_LINES,
            headers=[("X-Accel-Buffering", "no")],  # or nginx holds the stream back
            stream=functools.partial(publisher.serve, stream),
        )

    return [Route("GET", "/v1/watch", watch, parameters=(*FILTERS, "kind", "since", "heartbeat", "packed"))]


def _heartbeat(text: str) -> float:
    try:
        seconds = parse_duration(text, "heartbeat")
    except ConfigError as error:
        raise BadQuery("heartbeat", error.problem) from None
    if not _SHORTEST_HEARTBEAT <= seconds <= _LONGEST_HEARTBEAT:
        raise BadQuery("heartbeat", f"expected 50ms to 5m, got {text!r:.80}")
    return seconds
