"""What the routes of jobs and pools share. Only a daemon that has jobs imports this."""

import functools
from collections.abc import Collection
from typing import Any

from cachewatch.cache import ConfigError, suggest
from cachewatch.control import JobError, PoolError
from cachewatch.store import InvalidRecord, StoreError

from ._connection import Handler
from ._messages import HTTPError, Request, Response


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
            raise HTTPError(503, "store_failed", str(error), [("Retry-After", "1")]) from error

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
