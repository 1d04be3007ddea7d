"""`/v1/pools`."""

from cachewatch.cache import BadQuery
from cachewatch.control import Pools

from ._control import read_fields, refusing
from ._messages import Request, Response, json_response
from ._router import Route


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
