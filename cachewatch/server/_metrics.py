"""`/metrics`."""

import gzip
import re

import trio
from prometheus_client import CollectorRegistry, generate_latest

from cachewatch.pipeline._metrics import CacheCollector

from ._context import Context
from ._messages import Request, Response
from ._router import Access, Route

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_ACCEPTS_GZIP = re.compile(r"\bgzip\b(?!\s*;\s*q=0(\.0*)?\s*(,|$))")


def metrics_routes(context: Context) -> list[Route]:
    registry = context.registry
    if registry is None:
        registry = CollectorRegistry()
        registry.register(CacheCollector(context.engine))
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
        compress = bool(_ACCEPTS_GZIP.search(request.header("accept-encoding")))
        # In a thread, since a large fleet has enough series to hold up the probes.
        return await trio.to_thread.run_sync(scrape, compress, limiter=one_at_a_time)

    access = Access.OPEN if context.settings.anonymous_metrics else Access.READ
    return [Route("GET", "/metrics", metrics, access=access, parameters=None)]
