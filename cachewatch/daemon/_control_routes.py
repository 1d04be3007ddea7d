"""`/v1/jobs`, `/v1/pools` and `/v1/reconcilers`. Only a daemon that has a control imports this."""

import functools
from collections.abc import Collection
from typing import Any

from cachewatch.base import BadQuery, ConfigError, NotReady, encode_json, parse_duration, suggest
from cachewatch.control.jobs import Job, JobClaim, JobError, Jobs, job_fields, not_found
from cachewatch.control.pools import PoolError, Pools
from cachewatch.control.reconcile import MAX_ERRORS, Reconcilers
from cachewatch.reading import Cache
from cachewatch.server import RETRY, Handler, HTTPError, Request, Response, Route, Send, json_response, list_response
from cachewatch.store import InvalidRecord, StoreError
from cachewatch.tasks import Turns

_FILTERS = ("action", "subject", "state")
_DEFAULT_LIMIT = 1000
_FAILING_KEYS_SHOWN = 20
_LONGEST_WAIT = 300


def refusing(handler: Handler) -> Handler:
    """Turn the errors of jobs, pools and the store into answers."""

    @functools.wraps(handler)
    async def handle(request: Request) -> Response:
        try:
            return await handler(request)
        except ConfigError as error:
            code = "bad_body" if request.method in ("POST", "PATCH") else "bad_query"
            raise HTTPError(400, code, f"{error.setting}: {error.problem}") from error
        except InvalidRecord as error:
            raise HTTPError(400, "bad_body", str(error)) from error
        except (JobError, PoolError) as error:
            raise HTTPError(404 if error.code == "not_found" else 409, error.code, str(error)) from error
        except StoreError as error:
            raise HTTPError(503, "store_failed", str(error), RETRY) from error

    return handle


async def read_fields(request: Request, required: Collection[str], optional: Collection[str]) -> dict[str, Any]:
    """The body, which must be an object with just these fields. What they hold is for the operation to check."""
    body, known = await request.read_json(), [*required, *optional]
    if not isinstance(body, dict):
        raise ConfigError("body", f"expected an object with {', '.join(known)}")
    for field in body:
        if field not in known:
            raise ConfigError(field[:80], f"unknown field{suggest(field, known)}")
    for field in required:
        if field not in body:
            raise ConfigError(field, "this field is missing")
    return body


def job_routes(jobs: Jobs) -> list[Route]:
    turns, jobs = Turns(), jobs.__for_json__()

    async def unfinished(request: Request) -> Response:
        limit = request.query.integer("limit", _DEFAULT_LIMIT, least=1)
        return _page(turns, await jobs.list(**_filters(request, "pool"), limit=limit + 1), limit)

    async def history(request: Request) -> Response:
        limit = request.query.integer("limit", _DEFAULT_LIMIT, least=1)
        return _page(turns, await jobs.history(**_filters(request, "name"), limit=limit + 1), limit)

    async def show(request: Request) -> Response:
        if (job := await jobs.get(request.arguments["job"])) is None:
            raise not_found(request.arguments["job"])
        return json_response(job_fields(job))

    async def submit(request: Request) -> Response:
        fields = await read_fields(request, ("action", "subject"), ("input", "again", "priority", "pool"))
        job = await jobs.submit(**fields)
        return json_response(job_fields(job), 201, [("Location", f"/v1/jobs/{job.id}")])

    async def cancel(request: Request) -> Response:
        return json_response(job_fields(await jobs.cancel(request.arguments["job"])))

    async def retry(request: Request) -> Response:
        return json_response(job_fields(await jobs.retry(request.arguments["job"])))

    return [
        Route("GET", "/v1/jobs", refusing(unfinished), parameters=(*_FILTERS, "pool", "limit")),
        Route("POST", "/v1/jobs", refusing(submit)),
        Route("GET", "/v1/jobs/history", refusing(history), parameters=(*_FILTERS, "name", "limit")),
        Route("GET", "/v1/jobs/{job}", refusing(show)),
        Route("POST", "/v1/jobs/{job}/cancel", refusing(cancel)),
        *_worker_routes(jobs),
        Route("POST", "/v1/jobs/{job}/retry", refusing(retry)),
    ]


def _worker_routes(jobs: Jobs) -> list[Route]:
    async def claim(request: Request) -> Response:
        fields = await read_fields(request, ("actions", "worker"), ("wait", "lease"))
        if (wait := parse_duration(fields.pop("wait", 0), "wait", allow_zero=True)) > _LONGEST_WAIT:
            raise ConfigError("wait", f"expected at most {_LONGEST_WAIT} seconds")
        if (taken := await jobs.claim(**fields)) is not None or not wait:
            return json_response(_claimed(taken))

        # As a stream, so that a worker that hangs up stops waiting, and is given no job.
        async def answer_later(send: Send) -> None:
            try:
                taken = await jobs.claim(**fields, wait=wait)
            except (StoreError, NotReady) as error:
                raise HTTPError(503, "store_failed", str(error)) from error
            await send(json_response(_claimed(taken)).body)

        return Response(stream=answer_later)

    def under_claim(verb: str, required: Collection[str], optional: Collection[str]) -> Handler:
        async def act(request: Request) -> Response:
            fields = await read_fields(request, ("token", *required), optional)
            held = await jobs.__claim_by_token__(request.arguments["job"], fields.pop("token"))
            return json_response(job_fields(await getattr(held, verb)(**fields)))

        return refusing(act)

    return [
        Route("POST", "/v1/jobs/claim", refusing(claim)),
        Route("POST", "/v1/jobs/{job}/renew", under_claim("renew", (), ("message", "progress"))),
        Route("POST", "/v1/jobs/{job}/complete", under_claim("complete", (), ("message",))),
        Route("POST", "/v1/jobs/{job}/fail", under_claim("fail", ("message",), ("final",))),
        Route("POST", "/v1/jobs/{job}/release", under_claim("release", (), ())),
    ]


def _claimed(claim: JobClaim | None) -> dict[str, Any]:
    return (
        {"job": None} if claim is None else {"job": job_fields(claim.job), "token": claim.token, "lease": claim.lease}
    )


def _filters(request: Request, another: str) -> dict[str, Any]:
    return {name: request.query.one(name) for name in (*_FILTERS, another)}


def _page(turns: Turns, jobs: list[Job], limit: int) -> Response:
    start = b'{"more":%b,"items":[' % encode_json(len(jobs) > limit)
    return list_response(turns, start, jobs[:limit], lambda job: encode_json(job_fields(job)))


def pool_routes(pools: Pools) -> list[Route]:
    async def query(request: Request) -> Response:
        path, parent = request.query.one("path"), request.query.one("parent")
        if path is None:
            return json_response({"items": await pools.query(parent=parent)})
        if parent is not None:
            raise BadQuery("parent", "give either this or path")
        return json_response({"items": [await pools.get(await pools.lookup(path))]})

    async def show(request: Request) -> Response:
        return json_response(await pools.get(request.arguments["pool"]))

    async def create(request: Request) -> Response:
        pool = await pools.create(**await read_fields(request, ("path", "resources"), ("controller_limit", "policy")))
        return json_response(pool, 201, [("Location", f"/v1/pools/{pool.id}")])

    async def update(request: Request) -> Response:
        fields = await read_fields(
            request, (), ("name", "resources", "controller_limit", "capacity", "version", "force")
        )
        return json_response(await pools.update(request.arguments["pool"], **fields))

    async def delete(request: Request) -> Response:
        await pools.delete(request.arguments["pool"])
        return json_response({})

    return [
        Route("GET", "/v1/pools", refusing(query), parameters=("path", "parent")),
        Route("POST", "/v1/pools", refusing(create)),
        Route("GET", "/v1/pools/{pool}", refusing(show)),
        Route("PATCH", "/v1/pools/{pool}", refusing(update)),
        Route("DELETE", "/v1/pools/{pool}", refusing(delete)),
    ]


def reconciler_routes(reconcilers: Reconcilers, cache: Cache) -> list[Route]:
    async def reports(request: Request) -> Response:
        name, limit = request.query.one("name"), request.query.integer("limit", _FAILING_KEYS_SHOWN, least=0)
        if limit > MAX_ERRORS:
            raise BadQuery("limit", f"expected at most {MAX_ERRORS}")
        if name is not None and name not in (names := reconcilers.queries()):
            raise HTTPError(404, "not_found", f'no reconciler is named "{name:.80}"{suggest(name, names)}')
        return json_response(
            {"items": [each for each in reconcilers.reports(cache, limit) if name in (None, each.name)]}
        )

    return [Route("GET", "/v1/reconcilers", reports, parameters=("name", "limit"))]
