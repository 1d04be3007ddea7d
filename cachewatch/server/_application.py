"""From a request to its answer: find the route, check access, and turn errors into statuses."""

import logging
from collections.abc import Awaitable, Callable, Iterable

import trio

from cachewatch.cache import BadQuery, Closed, NotReady, Stale

from ._guard import Guard
from ._messages import HTTPError, Request, Response, Send
from ._router import Access, Route, Router

log = logging.getLogger("cachewatch.server")

_RETRY = [("Retry-After", "1")]
_UNAVAILABLE = {NotReady: "not_ready", Stale: "stale", Closed: "closed"}


class Application:
    def __init__(self, routes: Iterable[Route], guard: Guard) -> None:
        self._router = Router(routes)
        self._guard = guard

    async def __call__(self, request: Request) -> Response:
        try:
            response = await self._dispatch(request)
        except HTTPError as error:
            response = error.response()
        except BadQuery as error:
            response = HTTPError(400, "bad_query", str(error)).response()
        except (NotReady, Stale, Closed) as error:
            code = next(code for cls, code in _UNAVAILABLE.items() if isinstance(error, cls))
            response = HTTPError(503, code, str(error), _RETRY).response()
        except trio.BrokenResourceError:
            raise  # The client left while sending its body.
        except Exception:
            log.exception("%s %s failed", request.method, request.path)
            response = HTTPError(500, "internal", "an unexpected error; the server's log has the details").response()
        log.debug("%s %s: %d", request.method, request.path, response.status)
        return response

    async def _dispatch(self, request: Request) -> Response:
        route = self._router.find(request)
        self._guard.admit(request, route.access)
        if route.parameters is not None:
            request.query.allow_only(route.parameters)
        response = await route.handler(request)
        if response.stream is not None:
            response.stream = self._while_admitted(response.stream, request, route.access)
        return response

    def _while_admitted(
        self, stream: Callable[[Send], Awaitable[None]], request: Request, access: Access
    ) -> Callable[[Send], Awaitable[None]]:
        """A stream can outlive its token, so look again once a second."""

        async def guarded_stream(send: Send) -> None:
            admitted_at = trio.current_time()

            async def guarded_send(data: bytes) -> None:
                nonlocal admitted_at
                if (now := trio.current_time()) - admitted_at >= 1:
                    self._guard.admit(request, access)
                    admitted_at = now
                await send(data)

            await stream(guarded_send)

        return guarded_stream
