"""`/livez`, `/readyz` and `/v1/sources`."""

import msgspec

from cachewatch._text import printable

from ._context import Context
from ._messages import TEXT, Request, Response, json_response
from ._router import Access, Route


def health_routes(context: Context) -> list[Route]:
    cache, engine = context.cache, context.engine

    async def livez(request: Request) -> Response:
        return _verdict(not engine.closed, "the cache is closed")

    async def readyz(request: Request) -> Response:
        if request.query.flag("verbose") and request.trusted:
            readiness = cache.readiness()
            return _verdict(readiness.ready, "not ready", readiness.lines)
        return _verdict(engine.is_ready(), "not ready")

    async def sources(request: Request) -> Response:
        return json_response({"items": msgspec.to_builtins(cache.health(), enc_hook=dict)})

    # Probes take any parameter: load balancers add their own, and a 400 would take a good daemon out of service.
    return [
        Route("GET", "/livez", livez, access=Access.OPEN, parameters=None),
        Route("GET", "/readyz", readyz, access=Access.OPEN, parameters=None),
        Route("GET", "/v1/sources", sources),
    ]


def _verdict(passed: bool, failure: str, details: tuple[str, ...] = ()) -> Response:
    text = "".join(f"{printable(line)}\n" for line in (*details, "ok" if passed else failure))
    return Response(text.encode(), 200 if passed else 503, TEXT)
