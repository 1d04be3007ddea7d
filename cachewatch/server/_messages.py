"""Requests and responses, as route handlers see them."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any
from urllib.parse import unquote_plus

import attrs
import msgspec

from cachewatch.base import BadQuery, encode_json, suggest

JSON = "application/json"
TEXT = "text/plain; charset=utf-8"

Headers = Sequence[tuple[str, str]]
Send = Callable[[bytes], Awaitable[None]]


class HTTPError(Exception):
    """Raised by a handler to answer `{"error": {"code", "message"}}`, with any `details` beside them."""

    def __init__(self, status: int, code: str, message: str, headers: Headers = (), **details: object) -> None:
        super().__init__(message)
        self.details = details
        self.status = status
        self.code = code
        self.headers = headers

    def response(self) -> "Response":
        return json_response(
            {"error": {"code": self.code, "message": str(self), **self.details}}, self.status, self.headers
        )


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
    stream: Callable[[Send], Awaitable[None]] | None = None
    finite: bool = False
    """The stream ends by itself, so a client that has only closed its own half still gets all of it."""


def json_response(data: object, status: int = 200, headers: Headers = ()) -> Response:
    return Response(encode_json(data) + b"\n", status, JSON, headers)


class Parameters:
    """A decoded query string. Every refusal names the parameter."""

    __slots__ = ("_values",)

    def __init__(self, text: str) -> None:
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
    read_body: Callable[[], Awaitable[bytes]]
    """Read the body, once. It is not read before the request has been let in."""
    arguments: Mapping[str, str] = attrs.field(factory=dict)
    """The `{placeholders}` of the route's path, decoded."""
    trusted: bool = False
    """Whether the client may see names. Only a route that needs no token ever sees False."""

    def header(self, name: str) -> str:
        """The value of the header with this lower-case name, or an empty string."""
        wanted = name.encode()
        return ", ".join([value.decode("latin-1") for key, value in self.raw_headers if key == wanted])

    async def read_json(self) -> Any:
        try:
            return msgspec.json.decode(await self.read_body())
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise HTTPError(400, "bad_body", f"the body is not valid JSON: {error}") from error
