"""Routes, and finding the one that a request is for."""

import enum
import re
from collections.abc import Collection, Iterable
from urllib.parse import unquote

import attrs

from cachewatch.cache import suggest

from ._connection import Handler
from ._messages import HTTPError, Request


class Access(enum.Enum):
    OPEN = enum.auto()
    """Needs no token, and so must give no names unless the request is `trusted`."""
    READ = enum.auto()
    """Needs a token if the server has any."""
    WRITE = enum.auto()
    """Always needs a token."""


@attrs.frozen
class Route:
    method: str
    path: str
    """May hold placeholders: `{name}` takes one segment, and `{name...}` the rest of the path."""
    handler: Handler
    parameters: Collection[str] | None = attrs.field(default=(), kw_only=True)
    """The query parameters it takes; any other is refused. None accepts all."""
    access: Access = attrs.field(kw_only=True)

    @access.default
    def _access_by_method(self) -> Access:
        return Access.READ if self.method == "GET" else Access.WRITE


class Router:
    def __init__(self, routes: Iterable[Route]) -> None:
        by_path: dict[str, dict[str, Route]] = {}
        for route in routes:
            methods = by_path.setdefault(route.path, {})
            if route.method in methods:
                raise ValueError(f"two routes for {route.method} {route.path}")
            methods[route.method] = route
            if route.method == "GET":
                methods["HEAD"] = route
        self._paths = list(by_path)
        self._fixed = {path: methods for path, methods in by_path.items() if "{" not in path}
        self._patterns = [(_compile(path), methods) for path, methods in by_path.items() if "{" in path]

    def find(self, request: Request) -> Route:
        """Return the request's route, and fill in its `arguments`."""
        methods = self._fixed.get(request.path) or self._match(request)
        route = methods.get(request.method)
        if route is None:
            allowed = ", ".join(methods)
            message = f"{request.path} takes {allowed}, not {request.method}"
            raise HTTPError(405, "bad_method", message, [("Allow", allowed)])
        return route

    def _match(self, request: Request) -> dict[str, Route]:
        for pattern, methods in self._patterns:
            if match := pattern.fullmatch(request.path):
                request.arguments = {name: unquote(value) for name, value in match.groupdict().items()}
                return methods
        path = request.path[:200]
        raise HTTPError(404, "not_found", f"no route {path}{suggest(path, self._paths)}")


def _compile(path: str) -> re.Pattern[str]:
    def segment_pattern(segment: str) -> str:
        if not segment.startswith("{"):
            return re.escape(segment)
        name = segment.strip("{}")
        return f"(?P<{name[:-3]}>.+)" if name.endswith("...") else f"(?P<{name}>[^/]+)"

    return re.compile("/".join(map(segment_pattern, path.split("/"))))
