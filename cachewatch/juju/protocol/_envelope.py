"""Requests, replies and errors as they go over the wire."""

from collections.abc import Iterable
from itertools import chain

import msgspec

from cachewatch.base import encode_json

from ._release import Json

# An object, or pieces of one that is already encoded.
Response = Json | Iterable[bytes]


class Request(msgspec.Struct, rename="kebab"):
    request_id: int = 0
    type: str = ""
    version: int = 0
    id: str = ""
    request: str = ""
    params: Json = {}

    def tagged(self, kind: str) -> list[str]:
        """The names in the tags of its `entities`."""
        try:
            return [each.get("tag", "").removeprefix(f"{kind}-") for each in self.params.get("entities") or ()]
        except (AttributeError, TypeError):
            raise Refusal("entities: expected a list of tags", "bad request") from None


class Refusal(Exception):
    """A refusal, as the client will see it."""

    def __init__(self, message: str, code: str = "", info: Json | None = None) -> None:
        super().__init__(message)
        self.message, self.code, self.info = message, code, info


def denied() -> Refusal:
    return Refusal("permission denied", "unauthorized access")


def unknown_model(uuid: str | None) -> Refusal:
    return Refusal(f'unknown model: "{uuid}"', "model not found")


def wrong_password() -> Refusal:
    return Refusal("invalid entity name or password", "unauthorized access")


def redirected(whereabouts: Json | None) -> Refusal:
    return Refusal("redirection to alternative server required", "redirection required", whereabouts)


def unimplemented(message: str) -> Refusal:
    return Refusal(message, "not implemented")


def decode_request(message: str) -> Request | None:
    """None for anything that is not a current envelope."""
    try:
        # Go matches keys in any case, and python-libjuju counts on it.
        fields = msgspec.json.decode(message, type=Json)
        request = msgspec.convert({key.lower(): value for key, value in fields.items() if value is not None}, Request)
    except (msgspec.DecodeError, RecursionError):
        return None
    return request if request.request_id > 0 else None


def encode_reply(request: Request, response: Response | Refusal) -> Iterable[bytes]:
    if isinstance(response, Refusal):
        fields = {"error": response.message, "error-code": response.code, "error-info": response.info}
        present = {key: value for key, value in fields.items() if value}
        return [encode_json({"request-id": request.request_id, **present, "response": {}})]
    pieces = [encode_json(response)] if isinstance(response, dict) else response
    return chain([b'{"request-id":%d,"response":' % request.request_id], pieces, [b"}"])
