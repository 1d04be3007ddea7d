"""`/v1/jobs`."""

from datetime import UTC, datetime
from typing import Any

import msgspec

from cachewatch.control import Job, Jobs
from cachewatch.control.jobs._jobs import not_found

from ._control import read_fields, refusing
from ._messages import Request, Response, json_response
from ._router import Route

_FILTERS = ("action", "subject", "state")
_DEFAULT_LIMIT = 1000


def job_routes(jobs: Jobs) -> list[Route]:
    async def unfinished(request: Request) -> Response:
        limit = request.query.integer("limit", _DEFAULT_LIMIT, least=1)
        return _page(await jobs.list(**_filters(request, "pool"), limit=limit + 1), limit)

    async def history(request: Request) -> Response:
        limit = request.query.integer("limit", _DEFAULT_LIMIT, least=1)
        return _page(await jobs.history(**_filters(request, "name"), limit=limit + 1), limit)

    async def show(request: Request) -> Response:
        if (job := await jobs.get(request.arguments["job"])) is None:
            raise not_found(request.arguments["job"])
        return json_response(_item(job))

    async def submit(request: Request) -> Response:
        fields = await read_fields(request, ("action", "subject"), ("input", "again", "priority", "pool"))
        job = await jobs.submit(**fields)
        return json_response(_item(job), 201, [("Location", f"/v1/jobs/{job.id}")])

    async def cancel(request: Request) -> Response:
        return json_response(_item(await jobs.cancel(request.arguments["job"])))

    return [
        Route("GET", "/v1/jobs", refusing(unfinished), parameters=(*_FILTERS, "pool", "limit")),
        Route("POST", "/v1/jobs", refusing(submit)),
        Route("GET", "/v1/jobs/history", refusing(history), parameters=(*_FILTERS, "name", "limit")),
        Route("GET", "/v1/jobs/{job}", refusing(show)),
        Route("POST", "/v1/jobs/{job}/cancel", refusing(cancel)),
    ]


def _filters(request: Request, another: str) -> dict[str, Any]:
    return {name: request.query.one(name) for name in (*_FILTERS, another)}


def _page(jobs: list[Job], limit: int) -> Response:
    return json_response({"more": len(jobs) > limit, "items": [_item(job) for job in jobs[:limit]]})


def _item(job: Job) -> dict[str, Any]:
    item = msgspec.structs.asdict(job)
    for field in ("submitted_at", "started_at", "finished_at"):
        if item[field] is not None:
            item[field] = datetime.fromtimestamp(item[field], UTC)
    return item
