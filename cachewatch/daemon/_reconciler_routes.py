"""`/v1/reconcilers`. Only a daemon that has a control imports this."""

from cachewatch.base import BadQuery, suggest
from cachewatch.control.reconcile import MAX_ERRORS, Reconcilers
from cachewatch.reading import Cache
from cachewatch.server import HTTPError, Request, Response, Route, json_response

_DEFAULT_LIMIT = 20


def reconciler_routes(reconcilers: Reconcilers, cache: Cache) -> list[Route]:
    async def reports(request: Request) -> Response:
        name, limit = request.query.one("name"), request.query.integer("limit", _DEFAULT_LIMIT, least=0)
        if limit > MAX_ERRORS:
            raise BadQuery("limit", f"expected at most {MAX_ERRORS}")
        if name is not None and name not in (names := reconcilers.queries()):
            raise HTTPError(404, "not_found", f'no reconciler is named "{name:.80}"{suggest(name, names)}')
        return json_response(
            {"items": [each for each in reconcilers.reports(cache, limit) if name in (None, each.name)]}
        )

    return [Route("GET", "/v1/reconcilers", reports, parameters=("name", "limit"))]
