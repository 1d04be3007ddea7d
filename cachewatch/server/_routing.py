"""Requests, responses, and the way between: find the route, check access, and turn errors into statuses."""

import contextlib
import enum
import functools
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import unquote, unquote_plus

import attrs
import msgspec
import trio
from prometheus_client import CollectorRegistry

from cachewatch.base import BadQuery, Closed, NotReady, Stale, encode_json, suggest
from cachewatch.cache import Query
from cachewatch.pipeline import Engine
from cachewatch.reading import Reader, engine_of, past_of
from cachewatch.replication import Publisher
from cachewatch.tasks import Turns

from ._settings import Address, Settings, TCPAddress, TokenFile, is_loopback, parse_ip

if TYPE_CHECKING:
    from cachewatch.history import Past

log = logging.getLogger("cachewatch.server")

JSON = "application/json"
TEXT = "text/plain; charset=utf-8"

Headers = Sequence[tuple[str, str]]
Send = Callable[[bytes], Awaitable[None]]
Stream = Callable[[Send], Awaitable[None]]

MAX_BODY_SIZE = 1024 * 1024
_PAST_ANSWERS_AT_ONCE = 4
_ACCEPTS_GZIP = re.compile(r"\bgzip\b(?!\s*;\s*q=0(\.0*)?\s*(,|$))")
RETRY = [("Retry-After", "1")]


class HTTPError(Exception):
    """Raised by a handler to answer `{"error": {"code", "message"}}`, with any `details` beside them."""

    def __init__(self, status: int, code: str, message: str, headers: Headers = (), **details: object) -> None:
        super().__init__(message)
        self.details = details
        self.status = status
        self.code = code
        self.headers = headers

    def response(self) -> "Response":
        error = {"code": self.code, "message": str(self), **self.details}
        return json_response({"error": error}, self.status, self.headers)


@attrs.define
class Response:
    """An answer with a whole `body`, or with a `stream` that writes one piece by piece.

    A stream is called with a `send` function once the head is out. It is cancelled when the client
    leaves or stops reading. If it raises, the connection is cut, so the client cannot take half for all.
    """

    body: bytes = b""
    status: int = 200
    content_type: str = JSON
    headers: Headers = ()
    stream: Stream | None = None
    finite: bool = False
    """The stream ends by itself, so a client that has only closed its own half still gets all of it."""
    close: Callable[[], Awaitable[None]] | None = None
    """Called at the end, even if the stream never began."""


def json_response(data: object, status: int = 200, headers: Headers = ()) -> Response:
    return Response(encode_json(data) + b"\n", status, JSON, headers)


class Parameters:
    """A decoded query string. Every refusal names the parameter."""

    __slots__ = ("_values", "text")

    def __init__(self, text: str) -> None:
        self.text = text
        self._values: dict[str, list[str]] = {}
        for pair in text.split("&"):
            if pair:
                name, _, value = pair.partition("=")
                if "%" in pair or "+" in pair:
                    try:
                        name, value = unquote_plus(name), unquote_plus(value, errors="strict")
                    except UnicodeDecodeError:
                        raise HTTPError(400, "bad_query", f"{name}: expected UTF-8 text") from None
                self._values.setdefault(name, []).append(value)

    def __len__(self) -> int:
        return len(self._values)

    def allow_only(self, names: Collection[str]) -> None:
        """Refuse unknown parameters: ignoring a misspelt filter would give a wrong answer."""
        for name in self._values:
            if name not in names:
                takes = ", ".join(names) or "none"
                raise BadQuery(name, f"unknown parameter (this route takes {takes}){suggest(name, names)}")

    def all(self, name: str) -> Sequence[str]:
        return self._values.get(name, ())

    def one(self, name: str) -> str | None:
        values = self._values.get(name)
        if values is None:
            return None
        if len(values) > 1:
            raise BadQuery(name, "may be given only once")
        return values[0]

    def flag(self, name: str) -> bool:
        value = self.one(name)
        if value in (None, "false", "0"):
            return False
        if value in ("", "true", "1"):
            return True
        raise BadQuery(name, f"expected true or false, got {value!r}")

    def integer(self, name: str, default: int, *, least: int = 0) -> int:
        value = self.one(name)
        if value is None:
            return default
        if value.isascii() and value.isdigit() and len(value) < 20 and int(value) >= least:
            return int(value)
        raise BadQuery(name, f"expected a whole number of {least} or more, got {value!r:.80}")


@attrs.define
class Request:
    method: str
    path: str
    query: Parameters
    raw_headers: Sequence[tuple[bytes, bytes]]
    read_body: Callable[[int], Awaitable[bytes]]
    """Read the body, once, up to a size. It is not read before the request has been let in."""
    arguments: Mapping[str, str] = attrs.field(factory=dict)
    """The `{placeholders}` of the route's path, decoded."""
    trusted: bool = False
    """Whether the client may see names. Only a route that needs no token ever sees False."""
    admit: Callable[[], None] = lambda: None
    """For a route that guards itself: raises `HTTPError` unless the client may read."""
    has_own_token: bool = False
    """For a route that guards itself: whether the token is one of this server's."""

    @property
    def token(self) -> str:
        scheme, _, token = self.header("authorization").partition(" ")
        return token.strip() if scheme.lower() == "bearer" else ""

    @property
    def impersonates(self) -> bool:
        return any(name.startswith(b"impersonate-") for name, _ in self.raw_headers)

    @property
    def accepts_gzip(self) -> bool:
        return bool(_ACCEPTS_GZIP.search(self.header("accept-encoding")))

    def header(self, name: str) -> str:
        """The value of the header with this lower-case name, or an empty string."""
        wanted = name.encode()
        return ", ".join([value.decode("latin-1") for key, value in self.raw_headers if key == wanted])

    async def read_json(self) -> Any:
        try:
            return msgspec.json.decode(await self.read_body(MAX_BODY_SIZE))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise HTTPError(400, "bad_body", f"the body is not valid JSON: {error}") from error


Handler = Callable[[Request], Awaitable[Response]]


@attrs.frozen
class Served:
    """What the routes of one server are made from."""

    cache: Reader
    registry: CollectorRegistry | None
    settings: Settings
    nursery: trio.Nursery
    """For tasks that live as long as the server."""
    job_views: Callable[[], Mapping[str, Any]] | None = None
    """Loads the page's views of jobs, which only a daemon has."""
    past_places: trio.Semaphore = attrs.field(init=False, factory=lambda: trio.Semaphore(_PAST_ANSWERS_AT_ONCE))
    """An answer about the past keeps its moment in memory, so the routes and the page take turns at these few."""
    publisher: Publisher = attrs.field(init=False)
    """The one log of changes, with the snapshots and encodings that its readers share."""

    @publisher.default
    def _start_publisher(self) -> Publisher:
        publisher = Publisher(self.engine, self.settings.change_log_size)
        self.nursery.start_soon(publisher.run)
        return publisher

    @property
    def past(self) -> "Past":
        """Raises `BadQuery` if no history is kept."""
        return cast("Past", past_of(self.cache))

    @property
    def engine(self) -> Engine:
        return engine_of(self.cache)

    @contextlib.asynccontextmanager
    async def as_asked(self, request: Request, load: Query | None = None) -> AsyncIterator[Reader]:
        """The cache, or with `at=` the cache as it was then. `load` is what the block reads on the event loop."""
        if (at := request.query.one("at")) is None:
            yield self.cache
            return
        try:
            yield await self.past.open(at, parameter="at", load=load)
        except (NotReady, Stale) as error:  # asking again would not help
            raise BadQuery("at", f"at that moment the cache was {error}") from None


def moment_of(engine: Engine) -> dict[str, datetime]:
    """What marks an answer as one about the past."""
    return {} if engine.state.as_of is None else {"at": datetime.fromtimestamp(engine.state.as_of, UTC)}


class Permission(enum.Enum):
    OPEN = enum.auto()
    """Needs no token, and so must give no names unless the request is `trusted`."""
    READ = enum.auto()
    """Needs a token if the server has any."""
    WRITE = enum.auto()
    """Always needs a token."""
    OWN = enum.auto()
    """The handler decides, with `Request.admit` or otherwise, and again while it streams."""


@attrs.frozen
class Route:
    method: str
    """`*` takes any."""
    path: str
    """May hold placeholders: `{name}` takes one segment, and `{name...}` the rest of the path."""
    handler: Handler
    parameters: Collection[str] | None = attrs.field(default=(), kw_only=True)
    """The query parameters it takes; any other is refused. None accepts all."""
    access: Permission = attrs.field(kw_only=True)

    @access.default
    def _access_by_method(self) -> Permission:
        return Permission.READ if self.method == "GET" else Permission.WRITE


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
        route = methods.get(request.method) or methods.get("*")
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


class Guard:
    """Lets requests in at one address, or raises `HTTPError`."""

    def __init__(
        self,
        address: Address,
        tokens: TokenFile | None,
        write_tokens: TokenFile | None,
        allowed_hosts: Iterable[str],
        *,
        allow_anonymous: bool = False,
    ) -> None:
        self._address = address
        self._tokens = tokens
        self._trusts_strangers = address.is_local or allow_anonymous
        self._write_tokens = write_tokens or tokens
        self._allowed_hosts = {_host_name(host) for host in allowed_hosts}
        self._is_own_host = functools.lru_cache(maxsize=16)(self._judge_host)

    def admit(self, request: Request, access: Permission) -> None:
        if self._tokens is None:
            self._check_host(request.header("host"))
            if access is not Permission.WRITE:
                request.trusted = self._trusts_strangers  # else only the probes and metrics are here
                return
        token = request.token
        if access is Permission.WRITE:
            self._check_writer(token)
        request.trusted = self.knows(token)
        if access is Permission.READ and not request.trusted:
            raise _unauthorized(token)

    def knows(self, token: str) -> bool:
        return bool(token) and (_accepts(self._tokens, token) or _accepts(self._write_tokens, token))

    def _check_writer(self, token: str) -> None:
        if self._write_tokens is None:
            raise HTTPError(403, "forbidden", "writing needs a token, and this server has none (write_token_file)")
        if self._write_tokens.accepts(token):
            return
        if _accepts(self._tokens, token):
            raise HTTPError(403, "forbidden", "this token may only read")
        raise _unauthorized(token)

    def _check_host(self, host: str) -> None:
        """Stop a web page from reading the cache by pointing its own domain name at our address."""
        if not self._is_own_host(host):
            message = f"the Host header {host[:200]!r} is not one of this server's; add it to allowed_hosts"
            raise HTTPError(403, "foreign_host", message)

    def _judge_host(self, host: str) -> bool:
        # No browser reaches a Unix socket, and none leaves the header out.
        if not isinstance(self._address, TCPAddress) or not host:
            return True
        name = _host_name(host)
        if name in self._allowed_hosts or name == self._address.host.lower() or is_loopback(name):
            return True
        return not self._address.is_local and parse_ip(name) is not None


def _host_name(host: str) -> str:
    name, colon, port = host.rpartition(":")
    if not (colon and port.isdigit()) or parse_ip(host) is not None:
        name = host
    return name.strip("[]").removesuffix(".").lower()


def _accepts(tokens: TokenFile | None, token: str) -> bool:
    return tokens is not None and tokens.accepts(token)


def _unauthorized(token: str) -> HTTPError:
    message = "the token is not valid" if token else "send a token in the header 'Authorization: Bearer TOKEN'"
    return HTTPError(401, "unauthorized", message, [("WWW-Authenticate", 'Bearer realm="cachewatch"')])


class Application:
    def __init__(self, routes: Iterable[Route], guard: Guard, past_places: trio.Semaphore) -> None:
        self._router = Router(routes)
        self._guard = guard
        self._turns = Turns(0.002)
        self._past_places = past_places

    async def __call__(self, request: Request) -> Response:
        try:
            response = await self._dispatch(request)
        except HTTPError as error:
            response = error.response()
        except BadQuery as error:
            details = {"parameter": error.parameter, "problem": error.problem}
            response = HTTPError(400, "bad_query", str(error), (), **details).response()
        except NotReady as error:
            response = HTTPError(503, "not_ready", str(error), RETRY, feeds=error.feeds).response()
        except (Stale, Closed) as error:
            code = "stale" if isinstance(error, Stale) else "closed"
            response = HTTPError(503, code, str(error), RETRY).response()
        except trio.BrokenResourceError:
            raise  # The client left while sending its body.
        except Exception:
            log.exception("%s %s failed", request.method, request.path)
            response = HTTPError(500, "internal", "an unexpected error; the server's log has the details").response()
        log.debug("%s %s: %d", request.method, request.path, response.status)
        return response

    async def _dispatch(self, request: Request) -> Response:
        route = self._router.find(request)
        if route.access is Permission.OWN:
            request.admit = functools.partial(self._guard.admit, attrs.evolve(request), Permission.READ)
            request.has_own_token = self._guard.knows(request.token)
        else:
            self._guard.admit(request, route.access)
        if route.parameters is not None:
            request.query.allow_only(route.parameters)
        if route.access is not Permission.OPEN:  # so a probe never queues
            await self._turns.take()
        is_past = "at" in (route.parameters or ()) and request.query.all("at")
        response = await (self._answer_past(route, request) if is_past else route.handler(request))
        if response.stream is not None and route.access is not Permission.OWN:
            response.stream = self._while_admitted(response.stream, request, route.access)
        return response

    async def _answer_past(self, route: Route, request: Request) -> Response:
        """The answer keeps its place until it has been sent."""
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(self._past_places)
            response = await route.handler(request)
            if response.stream is not None:
                response.close = stack.pop_all().aclose
            return response

    def _while_admitted(self, stream: Stream, request: Request, access: Permission) -> Stream:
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
