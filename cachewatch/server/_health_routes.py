"""`/livez`, `/readyz`, `/v1/sources` and `/metrics`."""

import gzip

import msgspec
import trio
from prometheus_client import CollectorRegistry, generate_latest

from cachewatch.base import printable
from cachewatch.reading import CacheCollector, engine_of

from ._routing import TEXT, Permission, Request, Response, Route, Served, json_response, moment_of

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def health_routes(served: Served) -> list[Route]:
    cache, engine = served.cache, served.engine

    async def livez(request: Request) -> Response:
        return _verdict(not engine.closed, "the cache is closed")

    async def readyz(request: Request) -> Response:
        if request.query.flag("verbose") and request.trusted:
            readiness = cache.readiness()
            return _verdict(readiness.ready, "not ready", readiness.lines)
        return _verdict(engine.is_ready(), "not ready")

    async def sources(request: Request) -> Response:
        async with served.as_asked(request) as asked:
            items = msgspec.to_builtins(asked.health(), enc_hook=dict)
        history = {"history": {"problem": engine.history.trouble()}} if engine.history else {}
        return json_response({**(moment_of(engine_of(asked)) or history), "items": items})

    # Probes take any parameter: load balancers add their own, and a 400 would take a good daemon out of service.
    return [
        Route("GET", "/livez", livez, access=Permission.OPEN, parameters=None),
        Route("GET", "/readyz", readyz, access=Permission.OPEN, parameters=None),
        Route("GET", "/v1/sources", sources, parameters=("at",)),
    ]


def _verdict(passed: bool, failure: str, details: tuple[str, ...] = ()) -> Response:
    text = "".join(f"{printable(line)}\n" for line in (*details, "ok" if passed else failure))
    return Response(text.encode(), 200 if passed else 503, TEXT)


def metrics_routes(served: Served) -> list[Route]:
    registry = served.registry
    if registry is None:
        registry = CollectorRegistry()
        registry.register(CacheCollector(served.engine))
    one_at_a_time = trio.CapacityLimiter(1)

    def scrape(compress: bool) -> Response:
        try:
            text = generate_latest(registry)
        except UnicodeEncodeError as error:  # a lone surrogate in a label; the error holds the whole page
            text = error.object.encode(errors="replace")
        if compress:
            return Response(gzip.compress(text, 1), 200, _CONTENT_TYPE, [("Content-Encoding", "gzip")])
        return Response(text, 200, _CONTENT_TYPE)

    async def metrics(request: Request) -> Response:
        # In a thread, since a large fleet has enough series to hold up the probes.
        return await trio.to_thread.run_sync(scrape, request.accepts_gzip, limiter=one_at_a_time)

    access = Permission.OPEN if served.settings.anonymous_metrics else Permission.READ
    return [Route("GET", "/metrics", metrics, access=access, parameters=None)]
