"""The page at `/` and `/openapi.json`. Their files hold no data, so they need no token; what the page shows does."""

import functools
from importlib import resources
from typing import Any

import trio

from cachewatch.base import __version__, load_yaml

from ._routing import Handler, HTTPError, Permission, Request, Response, Route, Served, json_response

_MEDIA_TYPES = {
    "html": "text/html; charset=utf-8",
    "css": "text/css; charset=utf-8",
    "js": "text/javascript; charset=utf-8",
    "svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",  # so that the browser refuses to parse any string as markup
)
_HEADERS = (
    ("Content-Security-Policy", "; ".join(_POLICY)),
    ("Referrer-Policy", "no-referrer"),
    ("Cross-Origin-Resource-Policy", "same-origin"),
)


@functools.cache
def _files() -> dict[str, tuple[bytes, str]]:
    """All are read together, so that an upgrade under a running daemon cannot mix two releases."""
    return {
        file.name: (file.read_bytes(), media_type)
        for file in resources.files("cachewatch.server").joinpath("page").iterdir()
        if (media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]))
    }


async def _serve(request: Request) -> Response:
    name = request.arguments.get("name", "index.html")
    files = await trio.to_thread.run_sync(_files)
    if name not in files:
        raise HTTPError(404, "not_found", f"the page has no file {name!r:.200}")
    body, media_type = files[name]
    return Response(body, content_type=media_type, headers=_HEADERS)


def page_routes(served: Served) -> list[Route]:
    served.publisher.log.keeps_tail = served.engine.history is None

    @functools.cache
    def answers() -> Handler:
        from .views import VIEWS, Answers  # so that a daemon which no one looks at never loads it

        return Answers(served, {**VIEWS, **(served.job_views() if served.job_views else {})}).handle

    async def view(request: Request) -> Response:
        return await answers()(request)

    # Portals and sign-in proxies add parameters of their own to a link.
    return [
        Route("GET", "/", _serve, access=Permission.OPEN, parameters=None),
        Route("GET", "/page/{name}", _serve, access=Permission.OPEN),
        Route("GET", "/page/api/{view}", view, parameters=None),
    ]


@functools.cache
def description() -> dict[str, Any]:
    text = resources.files("cachewatch.server").joinpath("openapi.yaml").read_text("utf-8")
    document: dict[str, Any] = load_yaml(text, strict=True)
    document["info"]["version"] = __version__
    return document


def openapi_routes(served: Served) -> list[Route]:
    async def openapi(request: Request) -> Response:
        return json_response(await trio.to_thread.run_sync(description))

    return [Route("GET", "/openapi.json", openapi, access=Permission.OPEN)]
