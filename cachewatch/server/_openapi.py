"""`/openapi.json`: the description in openapi.yaml."""

import functools
from importlib import resources
from typing import Any

import trio

import cachewatch

from ._context import Context
from ._messages import Request, Response, json_response
from ._router import Access, Route


@functools.cache
def description() -> dict[str, Any]:
    import yaml  # Few daemons are ever asked.

    document: dict[str, Any] = yaml.safe_load(resources.files(__package__).joinpath("openapi.yaml").read_bytes())
    document["info"]["version"] = cachewatch.__version__
    return document


def openapi_routes(context: Context) -> list[Route]:
    async def openapi(request: Request) -> Response:
        return json_response(await trio.to_thread.run_sync(description))

    return [Route("GET", "/openapi.json", openapi, access=Access.OPEN)]
